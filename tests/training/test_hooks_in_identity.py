"""A hook that can change the job counts by its code and settings, and not by what it logs to."""

import copy
import multiprocessing
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from support.jobs import Stop, assert_same_bits, fit, loader, loss, mlp, samples, stop_at
from torch.utils.data import DataLoader, Dataset

from thalweg.training import examination

X, Y = samples(40)


def with_hook(make_hook, *others, **options):
    torch.manual_seed(0)
    model = mlp()
    return fit(model, loss, loader(), hooks=[make_hook(model), *others], **options)


def shrinking(is_due, setting):
    def make(model):
        def shrink(result):
            if is_due(result.step, setting):
                model[0].weight.data.mul_(0.5)

        return shrink

    return make


SETTINGS = {
    "a list": (lambda step, steps: step in steps, [4, 8], [4, 9]),
    "a range": (lambda step, steps: step in steps, range(4, 6), range(4, 7)),
    "a dict": (lambda step, table: step == table["at"], {"at": 4}, {"at": 5}),
    "a NumPy number": (lambda step, at: step == at, np.float64(4), np.float64(5)),
    "a text with a slash": (lambda step, text: step == int(text[2]), "1/4", "1/5"),
}


@pytest.mark.parametrize(("is_due", "old", "new"), SETTINGS.values(), ids=SETTINGS)
def test_another_setting_is_another_job(is_due, old, new):
    trained = [with_hook(shrinking(is_due, old)).steps_trained for _ in range(2)]
    run = with_hook(shrinking(is_due, new))
    assert [*trained, run.steps_trained] == [10, 0, 10]
    assert_same_bits(run.model, with_hook(shrinking(is_due, new), root="unbroken").model)


@pytest.mark.parametrize(("bound", "steps"), [(4, 2), (5, 10)])
def test_an_interrupted_run_goes_on_only_with_the_same_hook(bound, steps):
    def from_step(first):
        return shrinking(lambda step, first: step >= first, first)

    with pytest.raises(Stop):
        with_hook(from_step(4), stop_at(9), checkpoint_every=2)
    run = with_hook(from_step(bound))
    assert run.steps_trained == steps
    assert_same_bits(run.model, with_hook(from_step(bound), root="unbroken").model)


def test_a_notebooks_model_does_not_go_on_under_another_hook():
    model, (is_due, old, new) = mlp(), SETTINGS["a list"]
    with pytest.raises(Stop):
        fit(model, hooks=[shrinking(is_due, old)(model), stop_at(9)], checkpoint_every=2)
    assert fit(model, hooks=[shrinking(is_due, new)(model)]).steps_trained == 10


def test_a_notebooks_model_goes_on_under_the_hook_that_has_counted_its_steps():
    model, best = mlp(), float("inf")

    def keep_best(result):
        nonlocal best
        if result.loss < best:
            best = result.loss
            torch.save(model.state_dict(), "best.pt")

    with pytest.raises(Stop):
        fit(model, hooks=[keep_best, stop_at(9)], checkpoint_every=2)
    assert fit(model, hooks=[keep_best]).steps_trained == 2


def test_a_check_that_fails_leaves_no_trace_in_a_module_that_only_the_hook_holds():
    def looking_ahead(share):
        def make(model):
            slow = copy.deepcopy(model)

            def pull(result):
                for behind, ahead in zip(slow.parameters(), model.parameters(), strict=True):
                    ahead.data.copy_(behind.data.lerp_(ahead.data, share))

            return pull

        return make

    with_hook(looking_ahead(0.5))
    run = with_hook(looking_ahead(0.8))
    assert_same_bits(run.model, with_hook(looking_ahead(0.8), root="unbroken").model)


def test_a_hook_that_reaches_the_data_through_shared_memory_counts():
    def train(slope, **options):
        level = multiprocessing.Value("d", 0.0)

        class Ramped(Dataset):
            __fingerprint__ = "rows"

            def __len__(self):
                return len(X)

            def __getitem__(self, index):
                return X[index] * (1 + level.value), Y[index]

        def ramp(result):
            level.value = slope * result.step

        return fit(train=DataLoader(Ramped(), 8), hooks=[ramp], **options)

    train(0.1)
    assert train(0.5).steps_trained == 10


def test_times_and_logs_do_not_make_a_long_run_train_again(monkeypatch):
    monkeypatch.setattr(examination, "FULL_CHECK_SECONDS", 0.0)
    history = []

    def logging(model):
        began, path = time.time(), Path(f"weights-{time.time_ns()}.pt")

        def log(result):
            history.append((time.time() - began, model[0].weight.norm().item()))
            torch.save(model.state_dict(), path)

        return log

    assert [with_hook(logging).steps_trained for _ in range(2)] == [10, 0]


def test_a_long_finished_run_with_another_hook_is_trained_and_names_the_way_out(
    monkeypatch, capsys
):
    monkeypatch.setattr(examination, "FULL_CHECK_SECONDS", 0.0)
    first = with_hook(shrinking(int.__eq__, 20))
    assert with_hook(shrinking(int.__eq__, 30)).steps_trained == 10
    assert f"If you know that it does not, pass resume={first.id!r}" in capsys.readouterr().err
