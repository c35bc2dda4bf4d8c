"""Where two runs part."""

from dataclasses import replace

import pytest
import torch
from support.incidents import BAD_STEP, fit, loader, loss, net, pairs, recipe
from support.jobs import Stop, only_run, stop_at
from torch.utils.data import DataLoader, TensorDataset

import thalweg as tw


def reordered():
    order = list(range(640))
    order[100], order[300] = order[300], order[100]
    return loader(sampler=order)


def doubled_from_30(model, batch, step):
    return loss(model, batch) * (1 + (step >= 30))


def with_steeper_gradient(model, batch, step):
    value = loss(model, batch)
    return value + (value - value.detach()) * (step == 30)


def other_weights():
    torch.rand(1)
    return net()


class Nudge:
    def __init__(self, step):
        self.step = step

    def after_step(self, state):
        state.model[0].weight.data += 0.01 * (state.step == self.step)


@pytest.mark.many_cases
@pytest.mark.parametrize(
    ("other", "step", "what"),
    [
        ({"train": reordered()}, 13, "samples"),
        ({"own": recipe(skip_steps=[9])}, 9, "samples"),
        ({"train": loader(0.5)}, BAD_STEP, "batch content"),
        ({"own": recipe(schedule=lambda t: 0.01 if t < 20 else 0.02)}, 21, "rate"),
        ({"loss": doubled_from_30}, 30, "loss"),
        ({"loss": with_steeper_gradient}, 30, "weights"),
        ({"model": other_weights}, 1, "weights"),
        ({"callbacks": [Nudge(10)]}, 10, "weights"),
        ({"callbacks": [Nudge(80)], "snapshots": 0}, 80, "weights"),
    ],
)
def test_the_first_cause_is_named_in_either_order(other, step, what):
    runs = fit(), fit(**other)
    for pair in (runs, [run.path for run in runs[::-1]]):
        found = tw.first_difference(*pair)
        assert (found.step, found.what) == (step, what)


def test_a_step_that_a_fork_has_from_its_parent_is_passed_over_whatever_its_recipe_says():
    parent = fit(own=recipe(skip_steps=[9]))
    assert tw.first_difference(parent, fit(own=recipe(skip_steps=[3]), fork=(parent, 16))) is None


def test_a_groups_rate_counts():
    runs = [fit(own=recipe(groups=[tw.Group("0.*", start=start)])) for start in (3, 5)]
    said = str(tw.first_difference(*runs))
    assert said.startswith("They part at step 4, in the learning rate. That of")


def test_runs_with_the_same_steps_do_not_part_however_far_they_are():
    train = loader(torch.nan)
    with pytest.raises(Stop):
        fit(train, hooks=[stop_at(60)], root="stopped")
    workers = loader(torch.nan, num_workers=1)
    others = fit(workers, resume=False), fit(train, recipe(steps=20)), only_run("stopped")
    assert [tw.first_difference(fit(train), other) for other in others] == [None] * 3


def test_a_run_without_digests_is_compared_by_its_history():
    runs = fit(), fit(loader(0.5))
    for name in ("digests.bin", "samples.bin"):
        (runs[0].path / name).unlink()
    found = tw.first_difference(*runs)
    assert (found.step, found.what) == (BAD_STEP, "loss")


def test_keys_that_are_no_numbers_are_told_apart():
    table = dict(zip("abcd", TensorDataset(*pairs(4)), strict=True))
    runs = [
        fit(DataLoader(table, 2, sampler=list(keys)), replace(recipe(), steps=2))
        for keys in ("abcd", "abdc")
    ]
    found = tw.first_difference(*runs)
    assert (found.step, found.what) == (2, "samples")
