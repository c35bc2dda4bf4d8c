"""Several validation sets, and validation by steps."""

import numpy as np
import pytest
import torch
from support.jobs import (
    Stop,
    Unsized,
    assert_same_bits,
    fit,
    loader,
    loss,
    mlp,
    noisy_net,
    only_run,
    samples,
    stop_at,
)
from torch.utils.data import DataLoader

import thalweg as tw


def validated_steps(run, metric="val/loss"):
    return run.history["step"][np.isfinite(run.history[metric])].tolist()


def mislabelled():
    x, y = samples()
    return [(x, (y + 1) % 3)]  # which training makes worse


@pytest.mark.parametrize(
    ("every", "steps"), [(None, [5, 10]), (3, [3, 6, 9, 10]), (5, [5, 10]), (99, [10])]
)
def test_validation_follows_each_nth_step_and_the_last_in_place_of_each_epoch(every, steps):
    run = fit(noisy_net, val=loader(seed=1), val_every=every)

    assert validated_steps(run) == steps
    assert_same_bits(run.model, fit(noisy_net, root="without").model)


def test_each_set_is_scored_on_the_weights_of_its_step():
    sets = {"near": loader(seed=1), "far, far away": mislabelled()}
    run = fit(noisy_net, val=sets, val_every=3)
    model = fit(noisy_net, recipe=tw.Recipe(steps=3, lr=0.05)).model

    for name, data in sets.items():
        for metric, value in tw.evaluate(model, loss, data).items():
            assert run.history[f"val/{name}/{metric}"][2] == value
    assert "val/loss" not in run.history


def test_early_stopping_and_the_best_weights_follow_a_named_set_by_steps():
    stopping = tw.EarlyStopping("val/bad/loss", patience=2)
    recipe = tw.Recipe(epochs=9, lr=0.05, early_stopping=stopping, keep_best="val/bad/loss")
    sets = {"good": loader(), "bad": mislabelled()}
    run = fit(recipe=recipe, val=sets, val_every=3)

    assert validated_steps(run, "val/bad/loss") == [3, 6, 9]
    assert run.steps_trained == 9
    assert_same_bits(run.model, fit(recipe=tw.Recipe(steps=3, lr=0.05)).model)


@pytest.mark.many_cases
@pytest.mark.parametrize("stop", range(2, 10))
def test_a_stop_at_any_step_loses_and_repeats_no_validation(stop):
    stopping = tw.EarlyStopping(patience=2)
    recipe = tw.Recipe(epochs=9, lr=0.05, early_stopping=stopping, keep_best=True)
    job = {"recipe": recipe, "val": mislabelled(), "val_every": 3, "checkpoint_every": 1}
    unbroken = fit(**job, root="unbroken")
    with pytest.raises(Stop):
        fit(**job, hooks=[stop_at(stop)])
    resumed = fit(**job)

    assert resumed.steps_trained == 10 - stop
    assert_same_bits(resumed.model, unbroken.model)
    np.testing.assert_equal(resumed.history["val/loss"], unbroken.history["val/loss"])


def test_the_columns_of_validation_are_there_before_the_first_one():
    with pytest.raises(Stop):
        fit(val={"a": loader()}, hooks=[stop_at(2)])
    np.testing.assert_equal(only_run().history["val/a/accuracy"], [np.nan] * 2)


@pytest.mark.parametrize(("keep_best", "steps"), [(None, 0), (True, 6)])
def test_val_every_is_part_of_the_job_only_if_validation_steers_it(keep_best, steps):
    recipe = tw.Recipe(steps=6, keep_best=keep_best)
    fit(recipe=recipe, val=loader(), val_every=2)
    assert fit(recipe=recipe, val=loader(), val_every=3).steps_trained == steps


def test_a_finished_run_is_scored_on_a_set_that_is_added():
    fit(val={"a": loader(seed=1)})
    run = fit(val={"a": loader(seed=1), "b": loader(seed=2)})

    assert run.steps_trained == 0
    assert run.summary["val/b/loss"] == tw.evaluate(run.model, loss, loader(seed=2))["loss"]


def test_a_schedule_free_optimizer_is_validated_in_its_eval_mode_without_a_trace():
    from schedulefree import AdamWScheduleFree

    def train(steps, **options):
        return fit(recipe=tw.Recipe(steps=steps, optimizer=AdamWScheduleFree, lr=0.05), **options)

    run = train(8, val=loader(seed=1), val_every=4)
    assert run.history["val/loss"][3] == tw.evaluate(train(4).model, loss, loader(seed=1))["loss"]
    assert_same_bits(run.model, train(8, root="without").model)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"val_every": 2}, "val_every=2 has nothing to validate on"),
        ({"val": loader(), "val_every": 0}, "val_every.*0"),
        ({"val": loader(), "val_every": 0.25}, "val_every.*0.25"),
        ({"val": {}}, "empty dict"),
        ({"val": {"a/b": loader()}}, "cannot be named 'a/b'"),
        ({"val": {"ema": loader()}}, "cannot be named 'ema'"),
        ({"val": {"a": loader(), "b": 3}}, r"val\['b'\]"),
        ({"val": {"a": loader()}, "recipe": tw.Recipe(steps=2, keep_best=True)}, "val/a/loss"),
        ({"recipe": tw.Recipe(steps=2, schedule="plateau")}, "follows 'val/loss', so fit needs"),
    ],
)
def test_validation_that_cannot_work_is_refused_before_a_run_is_made(options, message, tmp_path):
    with pytest.raises((TypeError, ValueError), match=message):
        fit(**options)
    assert not any(tmp_path.glob("runs/*"))


def test_a_stream_is_not_read_for_validation_in_the_middle_of_its_epoch():
    train = DataLoader(Unsized(), 8)
    with pytest.raises(ValueError, match="a dataset object of its own"):
        fit(mlp, loss, train, val=train, val_every=2)
    run = fit(mlp, loss, train, val=DataLoader(Unsized(), 8), val_every=4)
    assert validated_steps(run) == [4, 8, 10]
    assert torch.equal(run.model[0].weight, fit(train=loader()).model[0].weight)
