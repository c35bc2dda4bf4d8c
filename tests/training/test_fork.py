"""Forks, and `skip_steps`."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from support import frozen_job
from support.comparing import assert_same_history, files_in
from support.jobs import (
    Stop,
    assert_same_bits,
    fit,
    flip_bit,
    loader,
    loss,
    mlp,
    noisy_net,
    only_run,
    stop_at,
)
from support.ranks import on_ranks
from support.real_jobs import CASES

import thalweg as tw
from thalweg.engine import queued
from thalweg.runs.maintenance import clean, damage
from thalweg.training import progress

RECIPE = tw.Recipe(steps=18, lr=0.05)
LOWER = replace(RECIPE, lr=0.01)


def assert_same_run(first, second):
    assert_same_bits(first.model, second.model)
    assert_same_bits(first.ema, second.ema)
    assert_same_history(first, second)


def by_hand(optimizer_at):
    """Train for 18 steps. `optimizer_at(step, model, optimizer)` gives each step's, or None."""
    torch.manual_seed(0)
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters(), 0.05, weight_decay=0, fused=True)
    for step, batch in enumerate([*loader()] * 4, 1):
        if step <= 18 and (own := optimizer_at(step, model, optimizer)):
            (optimizer := own).zero_grad()
            loss(model, batch)["loss"].backward()
            optimizer.step()
    return model


def plain(**settings):
    return replace(RECIPE, weight_decay=0, **settings)


@pytest.mark.many_cases
@pytest.mark.parametrize("step", [0, 3, 5, 6, 10, 17, 18])
@pytest.mark.parametrize("val_every", [None, 3])
def test_an_unchanged_fork_ends_with_its_parents_bits_and_history(step, val_every):
    job = {"model": noisy_net, "recipe": RECIPE, "val": loader(seed=1), "val_every": val_every}
    parent = fit(**job)
    before = files_in(parent.path)
    fork = fit(**job, fork=(parent, step))

    assert (fork.parent, parent.parent, fork.steps_trained) == ((parent.id, step), None, 18 - step)
    assert_same_run(fork, parent)
    assert fork.snapshots.keys() == parent.snapshots.keys()
    assert before == files_in(parent.path)
    assert {path.name for path in Path("runs").iterdir()} == {parent.id, fork.id}
    assert damage(fork.path) == []


@pytest.mark.many_cases
@pytest.mark.parametrize("name", CASES)
def test_each_feature_of_real_jobs_forks(name):
    case = CASES[name]
    parent = case.fit()
    assert_same_run(case.fit(fork=(parent, 8)), parent)


@pytest.mark.slow
def test_workers_accumulation_and_float16_fork():
    recipe = replace(RECIPE, accumulate=2, precision="fp16", scaler_args={"window": 3})
    job = noisy_net, loss, loader(shuffle=True, num_workers=2), recipe
    parent = fit(*job)
    assert_same_run(fit(*job, fork=(parent.id, 8)), parent)


def test_a_lower_rate_acts_from_the_fork_on_with_the_parents_moments():
    def lowered(step, model, optimizer):
        optimizer.param_groups[0]["lr"] = 0.05 if step <= 7 else 0.01
        return optimizer

    parent = fit(train=loader(), recipe=plain())
    fork = fit(train=loader(), recipe=plain(lr=0.01), fork=(parent.path, 7))
    assert_same_bits(fork.model, by_hand(lowered))


@pytest.mark.parametrize("shown", [False, True])
def test_the_parents_steps_show_progress_only_if_the_fork_does(shown, monkeypatch, capsys):
    parent = fit(recipe=RECIPE, checkpoint_every=6)
    monkeypatch.setattr(progress, "_LINE_SECONDS", 0.0)
    fit(recipe=LOWER, fork=(parent, 8), progress=shown)
    assert ("step 7/8" in capsys.readouterr().err) == shown


def test_another_optimizer_starts_afresh_with_a_notice(capsys):
    def switched(step, model, optimizer):
        is_new = step == 8
        return torch.optim.SGD(model.parameters(), 0.05, 0.9, fused=True) if is_new else optimizer

    parent = fit(train=loader(), recipe=plain())
    sgd = plain(optimizer="sgd", optimizer_args={"momentum": 0.9}, ema=0.0, spike_guard=True)
    fork = fit(train=loader(), recipe=sgd, fork=(parent, 7))

    assert_same_bits(fork.model, by_hand(switched))
    torch.testing.assert_close(fork.ema, dict(fork.model.state_dict()))
    assert "starts the optimizer afresh, as it changes recipe.optimizer" in capsys.readouterr().err


def test_an_average_that_a_fork_adds_starts_from_the_weights_there():
    parent = fit(recipe=tw.Recipe(steps=4))
    fork = fit(recipe=tw.Recipe(steps=5, ema=0.5), fork=(parent, 4))
    halfway = {
        n: (w + parent.model.state_dict()[n]) / 2 for n, w in fork.model.state_dict().items()
    }
    torch.testing.assert_close(fork.ema, halfway)


def test_a_cool_down_branches_off_a_constant_rate():
    arguments = {"warmup": 0, "decay": 4}
    cooling = replace(RECIPE, steps=12, schedule="wsd", schedule_args=arguments)
    assert_same_run(fit(recipe=cooling, fork=(fit(recipe=RECIPE), 8)), fit(recipe=cooling))


@pytest.mark.parametrize("is_fork", [False, True])
def test_skip_steps_pass_over_their_batches(is_fork):
    fork = (fit(train=loader(), recipe=plain()), 6) if is_fork else None
    run = fit(train=loader(), recipe=plain(skip_steps=[18, 7, 8]), fork=fork)

    assert run.history["step"][run.history["skipped"]].tolist() == [7, 8, 18]
    assert_same_bits(run.model, by_hand(lambda step, _, own: step not in (7, 8, 18) and own))
    assert run.summary["train/loss"] == run.history["train/loss"][16]


def test_skip_steps_hold_in_an_engine_and_for_a_host_that_runs_ahead(monkeypatch):
    recipe = replace(RECIPE, skip_steps=[1, 6], schedule="linear")
    engine = tw.Engine(mlp, loss, recipe)
    skipped = [engine.step(batch).skipped for batch in ([*loader()] * 4)[:18]]
    monkeypatch.setitem(queued.LOOKAHEAD, "cpu", 2)

    assert np.flatnonzero(skipped).tolist() == [0, 5]
    assert_same_bits(fit(train=loader(), recipe=recipe, snapshots=0).model, engine.model)


@pytest.mark.parametrize("steps", [[0], [19], [1.5], 3, "3"])
def test_skip_steps_outside_the_run_are_refused(steps):
    with pytest.raises((TypeError, ValueError), match="skip_steps"):
        replace(RECIPE, skip_steps=steps)


@pytest.mark.parametrize("stop", [8, 13])
def test_a_fork_resumes_and_is_skipped_after_its_parent_is_deleted(stop):
    parent = fit(noisy_net, recipe=RECIPE)
    job = {"model": noisy_net, "recipe": LOWER, "fork": (parent, 7)}
    unbroken = fit(**job, root="unbroken")
    with pytest.raises(Stop):
        fit(**job, hooks=[stop_at(stop)])
    shutil.rmtree(parent.path)
    resumed, skipped = fit(**job), fit(**job | {"fork": (parent.id, 7)})

    assert (resumed.steps_trained, skipped.steps_trained) == (11 if stop == 8 else 8, 0)
    assert_same_run(resumed, unbroken)
    made = tw.replay(resumed, noisy_net, loss, loader(shuffle=True), step=9)
    assert made.result.loss == resumed.history["train/loss"][8]
    with pytest.raises(FileNotFoundError, match=f"no run .*{parent.id}"):
        fit(**job | {"fork": (parent, 6)})


def test_a_fork_with_frozen_weights_has_its_own_copy_of_them():
    job = {"model": frozen_job.net, "loss": frozen_job.LOSS, "train": frozen_job.TRAIN}
    parent = fit(**job, recipe=RECIPE)
    fork, initial = fit(**job, recipe=LOWER, fork=(parent, 7)), tw.load(parent.snapshots[0])
    shutil.rmtree(parent.path)

    assert damage(fork.path) == []
    assert_same_bits(tw.load(fork.snapshots[0]), initial)
    assert fork.snapshots[7].stat().st_size < (fork.path / "model.safetensors").stat().st_size / 4


def test_the_step_the_parent_and_the_recipe_each_make_another_fork():
    first, second = fit(recipe=RECIPE), fit(recipe=replace(RECIPE, lr=0.02))
    jobs = [(LOWER, (first, 7)), (LOWER, (first, 8)), (LOWER, (second, 7)), (RECIPE, (first, 7))]
    runs = [fit(recipe=recipe, fork=fork) for recipe, fork in [*jobs, (LOWER, None), jobs[0]]]
    assert [run.steps_trained for run in runs] == [11, 10, 11, 11, 18, 0]


def test_a_parent_that_was_trained_anew_under_its_id_gets_another_fork():
    def reading(model, batch, step):
        return loss(model, batch)["loss"] * (float(Path("factor").read_text()) if step == 2 else 1)

    forks = []
    for factor in "12":
        Path("factor").write_text(factor)
        parent = fit(loss=reading, recipe=RECIPE)
        forks.append(fit(loss=reading, recipe=LOWER, fork=(parent, 10)))
        shutil.rmtree(parent.path)
    assert forks[0].parent == forks[1].parent
    assert [fork.steps_trained for fork in forks] == [8, 8]


def test_the_parents_own_module_can_be_passed_again_and_again():
    parent = fit(recipe=RECIPE)
    wanted = fit(recipe=LOWER, fork=(parent, 3), root="wanted")
    runs = [fit(parent.model, recipe=LOWER, fork=(parent, 3)) for _ in range(2)]

    assert [run.steps_trained for run in runs] == [15, 0]
    assert_same_bits(parent.model, wanted.model)


def test_forks_of_forks_and_their_early_steps_follow_the_recipe_that_made_them():
    train = loader()
    child = fit(train=train, recipe=LOWER, fork=(fit(train=train, recipe=RECIPE), 7))
    for step in (3, 12):
        made = tw.replay(child.path, mlp, loss, train, step=step)
        assert made.result.lr == (0.05 if step == 3 else 0.01)
        grandchild = fit(train=train, recipe=LOWER, fork=(child.path, step))
        assert (tw.first_difference(child, grandchild) is None) == (step == 12)


def test_an_edit_that_changes_no_step_finds_an_unfinished_fork(capsys):
    job = {"recipe": LOWER, "fork": (fit(recipe=RECIPE), 7)}
    with pytest.raises(Stop):
        fit(**job, hooks=[stop_at(13)])
    assert fit(**job, loss=lambda model, batch: loss(model, batch)).steps_trained == 8
    assert "came out the same" in capsys.readouterr().err


def test_a_fork_goes_on_for_longer_and_stays_a_fork():
    parent = fit(recipe=RECIPE)
    longer = fit(recipe=replace(LOWER, steps=20), resume=fit(recipe=LOWER, fork=(parent, 7)))
    assert (longer.steps_trained, longer.parent) == (2, (parent.id, 7))


def test_other_code_forks_at_a_checkpoint_and_is_told_so_elsewhere():
    def doubled(model, batch):
        return 2 * loss(model, batch)["loss"]

    parent = fit(recipe=RECIPE)
    with pytest.raises(tw.ReplayError, match=r"after any of 0, 5, 10, 15, 18 .*step 6 "):
        fit(loss=doubled, recipe=RECIPE, fork=(parent, 7))
    assert list(Path("runs").iterdir()) == [Path("runs") / parent.id]
    fork = fit(loss=doubled, recipe=RECIPE, fork=(parent, 5))
    assert fork.history["train/loss"][5] == 2 * parent.history["train/loss"][5]


@pytest.mark.parametrize(
    ("options", "step", "message"),
    [
        ({}, 19, "steps=18 would end before step 19"),
        ({"recipe": tw.Recipe(epochs=9)}, 19, "Step 19 is not among.*0 to 18"),
        ({"recipe": tw.Recipe(epochs=1)}, 10, "past the end"),
        ({}, -1, "step to fork after"),
        ({"model": noisy_net}, 5, "needs the same model"),
        ({"recipe": replace(RECIPE, accumulate=2)}, 5, "cannot change recipe.accumulate"),
        ({"train": loader(batch_size=4, shuffle=True)}, 5, "cannot change batch_size"),
    ],
)
def test_a_fork_that_cannot_start_leaves_nothing(options, step, message):
    parent = fit(recipe=RECIPE)
    with pytest.raises(ValueError, match=message):
        fit(**{"recipe": RECIPE} | options, fork=(parent, step))
    assert list(Path("runs").iterdir()) == [Path("runs") / parent.id]


def test_a_parents_damaged_snapshot_is_named_and_not_copied():
    parent = fit(recipe=RECIPE)
    flip_bit(parent.snapshots[3])
    with pytest.warns(UserWarning, match="so the fork lacks that snapshot"):
        fork = fit(recipe=LOWER, fork=(parent, 7))
    assert parent.snapshots.keys() - fork.snapshots.keys() == {3}


def test_a_run_alone_is_no_fork_and_a_cleaned_one_says_what_is_left():
    parent = fit(recipe=RECIPE)
    with pytest.raises(TypeError, match=r"fork=\(run, 100\)"):
        fit(recipe=RECIPE, fork=parent)
    clean(parent.path, ["checkpoints"])
    with pytest.raises(tw.ReplayError, match="cleaned away"):
        fit(recipe=RECIPE, fork=(parent, 10))


KILLED = """
import os, signal, sys
from support.jobs import fit, noisy_net
import thalweg as tw

left, replace = [int(sys.argv[2])], os.replace

def counting(*paths):
    left[0] -= 1
    if not left[0]:
        os.kill(os.getpid(), signal.SIGKILL)
    replace(*paths)

os.replace = counting
fit(noisy_net, recipe=tw.Recipe(steps=18, lr=0.01), fork=(sys.argv[1], 7), snapshots=3)
"""


@pytest.mark.slow
def test_a_fork_that_is_killed_while_it_starts_ends_with_the_same_bits(script):
    parent = fit(noisy_net, recipe=RECIPE, snapshots=3, root="parent")
    job = {"model": noisy_net, "recipe": LOWER, "fork": (parent, 7), "snapshots": 3}
    unbroken = fit(**job, root="unbroken")
    for renames in range(2, 20, 2):
        script(KILLED).run(parent.path, renames, code=-9)
        resumed = fit(**job)
        assert_same_run(resumed, unbroken)
        assert (damage(resumed.path), resumed.id) == ([], unbroken.id)
        assert not any(Path("runs").glob(".fork-*/checkpoints/step-*"))
        shutil.rmtree("runs")


@pytest.mark.slow
@pytest.mark.parametrize("shard", [False, True])
def test_two_ranks_fork(shard):
    def on_each():
        case = CASES["groups"]
        job = {"recipe": case.recipe(ema=0.9), "shard": shard}
        parent = case.fit(**job)
        fork = case.fit(**job, fork=(parent, 8))
        return [(run.model.state_dict(), run.ema) for run in (parent, fork)], fork.steps_trained

    for runs, steps in on_ranks(2, on_each):
        assert_same_bits(*runs)
        assert steps == 12


@pytest.mark.slow
def test_one_device_forks_a_run_of_two():
    parent = fit(recipe=RECIPE, devices=2)
    fork = fit(recipe=RECIPE, fork=(parent, 7))
    torch.testing.assert_close(fork.model.state_dict(), parent.model.state_dict())
    assert tw.first_difference(parent, fork).step > 7


@pytest.mark.slow
def test_a_fork_that_starts_its_own_ranks_ends_with_its_parents_bits():
    parent = fit(recipe=RECIPE, devices=2)
    assert_same_bits(fit(recipe=RECIPE, fork=(parent, 7), devices=2).model, parent.model)


def test_a_fork_that_starts_over_takes_its_new_copies_for_no_damage():
    parent = fit(noisy_net, recipe=RECIPE, root="parent")
    job = {"model": noisy_net, "recipe": LOWER, "fork": (parent, 7)}
    with pytest.raises(Stop):
        fit(**job, hooks=[stop_at(12)])
    clean(only_run().path, ["checkpoints"], force=True)

    again = fit(**job)
    assert damage(again.path) == []
    assert_same_run(again, fit(**job, root="unbroken"))
