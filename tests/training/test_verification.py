"""A job that differs from a run only in its code makes the run's steps again, to compare them."""

import itertools
import json
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support.jobs import (
    Stop,
    assert_same_bits,
    fit,
    loader,
    loss,
    noisy_net,
    only_run,
    samples,
    stop_at,
)
from support.ranks import on_ranks

import thalweg as tw
from thalweg.training import examination

X, _ = samples(96)
RECIPES = {
    "plain": tw.Recipe(epochs=1, lr=0.05),
    "accumulated": tw.Recipe(epochs=2, lr=0.05, accumulate=2, clip=0.5),
    "steered": tw.Recipe(epochs=2, lr=0.05, keep_best=True, schedule="warmup_cosine"),
}


def train(objective=loss, recipe=RECIPES["plain"], **options):
    """Twelve steps in each epoch, in the order of the samples."""
    return fit(noisy_net, objective, loader(96), recipe, val=loader(16, seed=1), **options)


def interrupt(objective=loss, at=11, **options):
    with pytest.raises(Stop):
        train(objective, hooks=[stop_at(at)], checkpoint_every=2, **options)


def rewritten(model, batch):
    inputs, labels = batch
    scores = model(inputs)
    hits = scores.argmax(1) == labels
    return {"loss": F.cross_entropy(scores, labels), "accuracy": hits.float().mean()}


def doubled_at(step):
    def objective(model, batch):
        factor = 2 if torch.equal(batch[0][0], X[8 * (step - 1)]) else 1
        return factor * loss(model, batch)["loss"]

    return objective


def assert_equals_an_unbroken_run(run, *job, **options):
    unbroken = train(*job, root="unbroken", **options)
    assert_same_bits(run.model, unbroken.model)
    assert run.history["train/loss"].tolist() == unbroken.history["train/loss"].tolist()


@pytest.fixture
def long_run(monkeypatch):
    """Treat every run as one that takes too long to make again."""
    monkeypatch.setattr(examination, "FULL_CHECK_SECONDS", 0.0)


@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
def test_code_that_makes_the_same_steps_continues_the_run(recipe, capsys):
    interrupt(recipe=recipe)
    run = train(rewritten, recipe)
    assert (run.id, run.steps_trained) == (only_run().id, len(run.history["step"]) - 10)
    assert "Each of its 10 steps came out the same" in capsys.readouterr().err
    assert_equals_an_unbroken_run(run, rewritten, recipe)
    assert train(rewritten, recipe).steps_trained == 0
    assert "Making steps" not in capsys.readouterr().err


@pytest.mark.parametrize("step", [2, 6, 10])
def test_code_that_changes_any_kept_step_gets_a_run_of_its_own(step, capsys):
    interrupt()
    old = only_run().path
    before = {path: path.read_bytes() for path in old.rglob("*") if path.is_file()}
    run = train(doubled_at(step))
    assert f"in loss, and step {step} comes out otherwise" in capsys.readouterr().err
    assert run.steps_trained == 12
    assert_equals_an_unbroken_run(run, doubled_at(step))
    assert {path: path.read_bytes() for path in old.rglob("*") if path.is_file()} == before


def test_code_that_changes_only_steps_to_come_continues_the_run():
    interrupt()
    run = train(doubled_at(12))
    assert run.steps_trained == 2
    assert_equals_an_unbroken_run(run, doubled_at(12))


def test_a_change_that_only_the_weights_show_is_found():
    def opposed(model, batch):
        value = loss(model, batch)["loss"]
        # The same loss and the same norm of the gradient, in the last step before the checkpoint.
        return 2 * value.detach() - value if torch.equal(batch[0][0], X[72]) else value

    interrupt()
    run = train(opposed)
    assert run.steps_trained == 12
    assert_equals_an_unbroken_run(run, opposed)


def test_a_check_that_fails_leaves_no_trace_in_the_users_variables():
    def annealed(factor):
        calls, seen = 0, []

        def objective(model, batch):
            nonlocal calls
            calls += 1
            seen.append(calls)
            return loss(model, batch)["loss"] * (1 + factor * (calls > 5) * len(seen))

        return objective

    interrupt(annealed(0.1))
    run = train(annealed(0.2))
    assert run.steps_trained == 12
    assert_equals_an_unbroken_run(run, annealed(0.2))


def test_a_job_with_an_iterator_is_not_checked_since_that_could_not_be_undone(capsys):
    def annealed(factor):
        calls = itertools.count()
        return lambda model, batch: loss(model, batch)["loss"] * (1 + factor * (next(calls) // 5))

    interrupt(annealed(0.1))
    assert_equals_an_unbroken_run(train(annealed(0.2)), annealed(0.2))
    assert "would use up an iterator" in capsys.readouterr().err


def test_a_long_run_is_checked_at_both_ends_and_says_what_was_left_out(long_run, capsys):
    interrupt()
    run = train(doubled_at(5))
    assert run.steps_trained == 2
    caveat = "Steps 1 to 10 were made by the old code, before a change to loss."
    said = capsys.readouterr().err
    assert caveat in said
    assert "steps 2 to 8 were not checked" in said
    assert "resume=False" in said
    (check,) = json.loads((run.path / "run.json").read_text())["verified"]
    assert (check["changes"], check["repeated"]) == (["loss"], [[1, 1], [9, 10]])

    assert train(doubled_at(5)).steps_trained == 0
    assert caveat in capsys.readouterr().err
    assert_equals_an_unbroken_run(train(doubled_at(5), resume=False), doubled_at(5))


def test_a_long_run_is_not_continued_by_code_that_changes_its_last_interval(long_run):
    interrupt()
    run = train(doubled_at(9))
    assert run.steps_trained == 12
    assert_equals_an_unbroken_run(run, doubled_at(9))


@pytest.mark.parametrize("is_long", [False, True])
def test_a_finished_run_is_never_skipped_for_edited_code(is_long, request):
    if is_long:
        request.getfixturevalue("long_run")
    train()
    run = train(doubled_at(5))
    assert run.steps_trained == 12
    assert_equals_an_unbroken_run(run, doubled_at(5))


@pytest.mark.parametrize("shard", [False, True])
def test_two_ranks_check_a_run_together(shard):
    def steps_and_weights():
        interrupt(shard=shard)
        runs = [train(doubled_at(4), shard=shard), train(rewritten, shard=shard)]
        runs += [train(f, shard=shard, root="unbroken") for f in (doubled_at(4), rewritten)]
        return [run.steps_trained for run in runs], [run.model.state_dict() for run in runs]

    steps, weights = on_ranks(2, steps_and_weights)[0]
    assert steps == [12, 2, 12, 12]
    assert_same_bits(weights[:2], weights[2:])


def clamped(bound, *, hooks=(), **options):
    torch.manual_seed(0)
    model = noisy_net()

    def clamp(result):
        if result.step > 3:
            model[0].weight.data.clamp_(-bound, bound)

    return fit(model, loss, loader(96), RECIPES["plain"], hooks=[clamp, *hooks], **options)


def test_a_hook_that_changes_the_weights_belongs_to_the_job():
    clamped(0.3)
    assert clamped(0.3).steps_trained == 0
    run = clamped(0.1)
    assert run.steps_trained == 12
    assert_same_bits(run.model, clamped(0.1, root="unbroken").model)


@pytest.mark.parametrize(("bound", "steps"), [(0.3, 2), (0.1, 12)])
def test_an_interrupted_run_goes_on_only_with_the_same_hook(bound, steps):
    with pytest.raises(Stop):
        clamped(0.3, hooks=[stop_at(11)], checkpoint_every=2)
    run = clamped(bound)
    assert run.steps_trained == steps
    assert_same_bits(run.model, clamped(bound, root="unbroken").model)


def test_a_hook_that_only_takes_notes_is_not_called_for_a_skip_or_a_check():
    interrupt()
    seen = []
    for _ in range(2):
        train(rewritten, hooks=[lambda result: seen.append(result.step)])
    assert seen == [11, 12]


def test_a_long_finished_run_with_another_hook_is_trained_and_names_the_way_out(long_run, capsys):
    first = clamped(5.0)
    assert clamped(6.0).steps_trained == 12
    assert f"If you know that it does not, pass resume={first.id!r}" in capsys.readouterr().err


def test_a_value_that_differs_at_each_start_and_reaches_no_weight_makes_one_run():
    def logged(stamp, model, batch):
        Path(f"{stamp}.log").touch()
        return loss(model, batch)

    stamps = itertools.count()
    interrupt(partial(logged, next(stamps)))
    runs = [train(partial(logged, next(stamps))) for _ in range(2)]
    assert [(run.id, run.steps_trained) for run in runs] == [(only_run().id, n) for n in (2, 0)]
    assert_equals_an_unbroken_run(runs[1])
