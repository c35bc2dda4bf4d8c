"""A job that differs from a run only in its code makes the run's steps again, to compare them."""

import itertools
import json
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from support.comparing import files_in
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
from torch.utils.data import DataLoader, Dataset

import thalweg as tw
from thalweg.training import examination

X, Y = samples(96)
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
    before = files_in(old)
    run = train(doubled_at(step))
    assert f"in loss, and step {step} comes out otherwise" in capsys.readouterr().err
    assert run.steps_trained == 12
    assert_equals_an_unbroken_run(run, doubled_at(step))
    assert files_in(old) == before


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


@pytest.mark.slow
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


def test_a_hook_that_only_takes_notes_is_not_called_for_a_skip_or_a_check():
    interrupt()
    seen = []
    for _ in range(2):
        train(rewritten, hooks=[lambda result: seen.append(result.step)])
    assert seen == [11, 12]


def test_a_value_that_differs_at_each_start_and_reaches_no_weight_makes_one_run():
    def logged(stamp, model, batch):
        Path(f"{stamp}.log").touch()
        return loss(model, batch)

    stamps = iter(time.time_ns, None)
    interrupt(partial(logged, next(stamps)))
    runs = [train(partial(logged, next(stamps))) for _ in range(2)]
    assert [(run.id, run.steps_trained) for run in runs] == [(only_run().id, n) for n in (2, 0)]
    assert_equals_an_unbroken_run(runs[1])


def test_a_job_that_differs_only_in_eval_mode_keeps_its_own_scores():
    def scored(label):
        return lambda model, batch: loss(model, batch)["loss"] * (model.training or len(label))

    runs = [train(scored(label)) for label in ("a", "bb")]
    first, second = (tw.Run.open(run.path).summary["val/loss"] for run in runs)
    assert second == 2 * first


def test_a_check_that_fails_puts_a_large_tensor_of_the_loss_back():
    def remembering(late):
        bank = torch.zeros(2**23)

        def objective(model, batch):
            value = loss(model, batch)["loss"]
            bank[0] += value.detach()
            return value * (1 + late * (bank[0] > 4) * bank[0])

        return objective

    interrupt(remembering(0.1))
    run = train(remembering(0.2))
    assert run.steps_trained == 12
    assert_equals_an_unbroken_run(run, remembering(0.2))


class Frame(Dataset):
    """Has a library that may read files unobserved, so its batches are loaded again at a start."""

    def __init__(self, extra=None):
        self.frame, self.noise, self.extra = pd.DataFrame(X.numpy()), 0.0, extra

    def __len__(self):
        return len(Y)

    def __getitem__(self, index):
        assert self.extra is not self
        return torch.tensor(self.frame.iloc[index].to_numpy()) + self.noise, Y[index]


def test_a_curriculum_is_not_taken_for_other_data():
    def ramped():
        rows = Frame()

        def ramp(result):
            rows.noise = result.step / 100

        return fit(train=DataLoader(rows, 16), hooks=[ramp]).steps_trained

    assert [ramped(), ramped()] == [12, 0]


class Frozen(dict):
    def __setitem__(self, key, value):
        raise TypeError("frozen")


@dataclass
class Linked:
    others: list


def cyclic_records():
    records = [Linked([]) for _ in range(1200)]
    for record in records:
        record.others.append(record)
    return records


def read_only_tensor():
    np.save("labels.npy", np.ones(8))
    return torch.from_numpy(np.load("labels.npy", mmap_mode="r"))


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
@pytest.mark.parametrize("extra", [cyclic_records, read_only_tensor, partial(Frozen, a=1)])
def test_a_check_neither_writes_to_nor_gets_lost_in_what_a_dataset_holds(extra):
    assert [fit(train=DataLoader(Frame(extra()), 16)).steps_trained for _ in range(2)] == [12, 0]


def test_a_long_steered_run_goes_on_though_val_shares_the_edited_class(long_run):
    class Edited(Frame):
        def __getitem__(self, index):
            return super().__getitem__(int(index))

    def steered(rows, **options):
        data = {"train": DataLoader(rows(), 16), "val": DataLoader(rows(), 48)}
        return fit(recipe=RECIPES["steered"], checkpoint_every=2, **data, **options)

    with pytest.raises(Stop):
        steered(Frame, hooks=[stop_at(11)])
    assert steered(Edited).steps_trained == 2
