"""`resume=`: a fresh run, or a given run continued by another job."""

import os
import shutil
from contextlib import nullcontext

import numpy as np
import pytest
from support.comparing import files_in
from support.jobs import Stop, assert_same_bits, fit, loader, loss, noisy_net, only_run, stop_at

import thalweg as tw


def reworded(model, batch):
    return dict(loss(model, batch))


def test_a_fresh_run_leaves_the_old_one_and_becomes_the_jobs_own():
    first = fit()
    before = (first.path / "run.json").read_bytes()
    with pytest.raises(Stop):
        fit(resume=False, checkpoint_every=3, hooks=[stop_at(5)])
    second, third = fit(), fit(resume=False)
    assert (second.id, second.steps_trained) == (f"{first.id}-2", 7)
    assert (third.id, third.steps_trained) == (f"{first.id}-3", 10)
    assert (first.path / "run.json").read_bytes() == before
    shutil.rmtree(first.path)
    assert fit().id == third.id


def test_a_run_goes_on_after_a_harmless_edit_and_is_then_found_by_the_new_job(capsys):
    unbroken = fit(noisy_net, root="unbroken")
    with pytest.raises(Stop):
        fit(noisy_net, checkpoint_every=4, hooks=[stop_at(6)])
    run = fit(noisy_net, reworded, resume=only_run().id)
    assert "which differs in loss" in capsys.readouterr().err
    assert (run.id, run.steps_trained) == (unbroken.id, 6)
    assert_same_bits(run.model, unbroken.model)
    for resume in (True, run, run.path):
        again = fit(noisy_net, reworded, resume=resume)
        assert (again.id, again.steps_trained) == (run.id, 0)


@pytest.mark.parametrize(("unit", "short", "long"), [("epochs", 2, 5), ("steps", 7, 23)])
def test_training_longer_equals_one_long_run(unit, short, long):
    def train(length, **options):
        recipe = tw.Recipe(**{unit: length})
        return fit(noisy_net, recipe=recipe, val=loader(seed=1), snapshots=6, **options)

    unbroken, first = train(long, root="unbroken"), train(short)
    longer = train(long, resume=first)
    assert (longer.id, longer.recipe[unit]) == (first.id, long)
    assert first.steps_trained + longer.steps_trained == unbroken.steps_trained
    assert_same_bits(longer.model, unbroken.model)
    np.testing.assert_array_equal(longer.history["train/loss"], unbroken.history["train/loss"])
    assert len(longer.snapshots) == 6
    assert {0, unbroken.steps_trained} <= set(longer.snapshots)
    # The short job's result is gone, so that job must not be given the long one's.
    assert train(short).steps_trained == first.steps_trained


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        (tw.Recipe(epochs=1, lr=0.05), "at step 10, in epoch 2, which is past the end"),
        (tw.Recipe(steps=9, lr=0.05), "past the end"),
        (tw.Recipe(epochs=2, lr=0.5), r"made all 10 steps, so it would show recipe.lr"),
        (tw.Recipe(epochs=9, accumulate=2), "another recipe.accumulate"),
        (tw.Recipe(epochs=3, optimizer="sgd"), r"another recipe.optimizer \(default -> 'sgd'\)"),
    ],
)
def test_a_job_that_cannot_go_on_from_the_run_leaves_it_untouched(recipe, message):
    run = fit()
    before = files_in("runs")
    with pytest.raises(ValueError, match=message):
        fit(recipe=recipe, resume=run)
    assert files_in("runs") == before


def test_a_run_without_its_checkpoints_is_not_trained_again_in_silence():
    run = fit()
    shutil.rmtree(run.path / "checkpoints")
    assert fit().steps_trained == 0
    with pytest.raises(ValueError, match="checkpoints have been removed"):
        fit(recipe=tw.Recipe(epochs=3, lr=0.05), resume=run)


def test_a_misspelt_run_gets_the_nearest():
    run = fit()
    with pytest.raises(ValueError, match=f"Did you mean '{run.id}'"):
        fit(resume=run.id[:-1])


LONGER = tw.Recipe(epochs=3, lr=0.05)


@pytest.mark.parametrize(
    ("job", "message"),
    [
        ({"train": loader(batch_size=4)}, "epochs have 5 batches and this loader has 10"),
        ({"model": noisy_net}, "a model of 123 parameters, and this one has 147"),
    ],
)
def test_another_batch_size_or_model_is_refused(job, message):
    run = fit()
    with pytest.raises(ValueError, match=message):
        fit(recipe=LONGER, resume=run, **job)
    assert fit().steps_trained == 0


@pytest.mark.parametrize(
    "job", [{"recipe": LONGER}, {"recipe": tw.Recipe(epochs=3, seed=1)}, {"name": "renamed"}]
)
def test_a_continued_run_is_found_before_one_that_the_new_job_had_begun(job):
    run = fit()
    with pytest.raises(Stop):
        fit(hooks=[stop_at(2)], **job)
    fit(resume=run, **job)
    again = fit(**job)
    assert (again.id, again.steps_trained) == (run.id, 0)


def test_a_change_that_only_the_first_loss_shows_hands_the_run_over(monkeypatch):
    def scaled(model, batch):
        return loss(model, batch)["loss"] * float(os.environ["SCALE"])

    monkeypatch.setenv("SCALE", "1")
    with pytest.raises(Stop):
        fit(loss=scaled, checkpoint_every=2, hooks=[stop_at(5)])
    monkeypatch.setenv("SCALE", "2")
    assert [fit(loss=scaled, resume=r).steps_trained for r in (only_run(), True)] == [6, 0]
    monkeypatch.setenv("SCALE", "1")
    assert fit(loss=scaled).steps_trained == 10


@pytest.mark.parametrize("repair", [False, True])
def test_a_run_that_is_opened_again_is_validated_on_the_present_data(repair):
    run, val = fit(val=loader(seed=1)), loader(seed=2)
    if repair:
        (run.path / "model.safetensors").unlink()
    with pytest.warns(UserWarning, match="is missing") if repair else nullcontext():
        run = fit(loss=loss if repair else reworded, val=val, resume=run)
    assert run.steps_trained == 0
    assert run.summary["val/loss"] == pytest.approx(tw.evaluate(run.model, loss, val)["loss"])


def test_the_data_that_steers_a_run_cannot_change():
    run = fit(recipe=tw.Recipe(epochs=1, keep_best=True), val=loader(seed=1))
    with pytest.raises(ValueError, match="with another val"):
        fit(recipe=tw.Recipe(epochs=2, keep_best=True), val=loader(seed=2), resume=run)


def test_a_folder_that_lost_its_record_is_not_written_over():
    first = fit()
    (first.path / "run.json").unlink()
    with pytest.warns(UserWarning, match=r"has lost its run\.json"):
        assert fit().id == f"{first.id}-2"
    assert not (first.path / "run.json").exists()
