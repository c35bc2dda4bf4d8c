from copy import deepcopy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from support.jobs import (
    Stop,
    Unsized,
    assert_same_bits,
    fit,
    loader,
    noisy_net,
    only_run,
    stop_at,
)
from torch.utils.data import DataLoader

import thalweg as tw
from thalweg.runs import maintenance
from thalweg.runs.snapshots import SnapshotPlan

MLP_BYTES = 4 * (6 * 12 + 12 + 12 * 3 + 3)


def test_forty_snapshots_run_from_the_initial_weights_to_the_last():
    run = fit(noisy_net, recipe=tw.Recipe(steps=78))
    assert list(run.snapshots) == list(range(0, 79, 2))
    torch.manual_seed(0)
    assert_same_bits(load_file(run.snapshots[0]), noisy_net())
    assert_same_bits(load_file(run.snapshots[78]), run.model)


def test_the_budget_lowers_the_count_and_says_so(capsys):
    tight = tw.Snapshots(budget=5 * MLP_BYTES)
    assert list(fit(recipe=tw.Recipe(steps=12), snapshots=tight).snapshots) == [0, 3, 6, 9, 12]
    assert "are kept instead of 40" in capsys.readouterr().err
    fit(recipe=tw.Recipe(steps=12), snapshots=tight)  # which trains nothing
    assert len(fit(recipe=tw.Recipe(steps=4), snapshots=tight).snapshots) == 5
    assert "instead of" not in capsys.readouterr().err


def test_a_budget_too_small_for_a_plane_says_so():
    with pytest.warns(UserWarning, match="exceed their budget of 1 kB"):
        assert fit(snapshots=tw.Snapshots(budget="1kB")).snapshots == {}


def test_a_run_of_unknown_length_stays_within_the_count():
    counts, run = [], fit(train=DataLoader(Unsized(37), 1), snapshots=8, root="first")

    def count(result):
        counts.append(len(list(run.path.parents[1].glob("runs/*/snapshots/step-*"))))

    fit(train=DataLoader(Unsized(37), 1), snapshots=8, hooks=[count])
    assert max(counts) == 8
    assert {0, 16, 32, 48, 64, 74} <= set(run.snapshots)


@given(st.integers(3, 60), st.integers(1, 3000))
def test_a_plan_is_even_and_has_both_ends(count, steps):
    plan = SnapshotPlan(tw.Snapshots(count=count), MLP_BYTES, steps).even
    chosen = [step for step in range(steps + 1) if plan.wants(step, now=step)]
    gaps = torch.tensor(chosen).diff()
    assert (chosen[0], chosen[-1], len(chosen)) == (0, steps, min(count, steps + 1))
    assert gaps.max() - gaps.min() <= 1


def test_named_steps_and_epochs_come_on_top_of_the_count():
    model, seen = noisy_net(), {}
    keep = [lambda result: seen.update({result.step: deepcopy(model.state_dict())})]
    named = tw.Snapshots(count=3, steps=[7, 1], epochs=[1, 3])
    run = fit(model, recipe=tw.Recipe(epochs=4, accumulate=2), snapshots=named, hooks=keep)
    assert list(run.snapshots) == [0, 1, 3, 6, 7, 9, 12]
    assert_same_bits(load_file(run.snapshots[7]), seen[7])


def test_a_count_of_zero_keeps_the_named_alone():
    assert list(fit(snapshots=tw.Snapshots(count=0, epochs=[0, 1])).snapshots) == [0, 5]


def test_a_later_start_with_other_settings_keeps_the_named_ones():
    recipe, named = tw.Recipe(steps=30), tw.Snapshots(count=31, steps=[1, 2, 13])
    with pytest.raises(Stop):
        fit(recipe=recipe, snapshots=named, hooks=[stop_at(15)], checkpoint_every=10)
    # Step 13 lies after the checkpoint, and step 7 is named only now.
    run = fit(recipe=recipe, snapshots=tw.Snapshots(count=3, steps=[7]))
    assert list(run.snapshots) == [0, 1, 2, 7, 13, 15, 30]


def test_a_loader_without_a_length_keeps_them_too_across_a_resume():
    def train(**options):
        named = tw.Snapshots(count=4, steps=[3], epochs=[1, 2])
        data, recipe = DataLoader(Unsized(37), 3), tw.Recipe(epochs=4)
        return fit(train=data, recipe=recipe, snapshots=named, checkpoint_every=5, **options)

    with pytest.raises(Stop):
        train(hooks=[stop_at(17)])
    steps = set(train().snapshots)
    assert {0, 3, 13, 26, 52} <= steps
    assert len(steps) == 4 + 3


def test_named_ones_use_the_budget_first():
    run = fit(snapshots=tw.Snapshots(budget=5 * MLP_BYTES, steps=[1, 2]))
    assert list(run.snapshots) == [0, 1, 2, 5, 10]
    with pytest.warns(UserWarning, match="only the named ones are kept"):
        run = fit(snapshots=tw.Snapshots(budget=3 * MLP_BYTES, steps=[1, 2]), root="less")
    assert list(run.snapshots) == [1, 2]
    with pytest.raises(ValueError, match=f"2 named snapshots .* never thinned.*={2 * MLP_BYTES}"):
        fit(snapshots=tw.Snapshots(budget=MLP_BYTES, steps=[1, 2]), root="least")


def test_names_that_cannot_be_met_are_mentioned(capsys):
    with pytest.warns(UserWarning, match="step 11, 15 is taken: the recipe ends") as caught:
        fit(snapshots=tw.Snapshots(steps=[10, 11], epochs=[3]))
    assert len(caught) == 1
    with pytest.warns(UserWarning, match="step 99 is taken: the run ended at step 10"):
        fit(train=DataLoader(Unsized(37), 8), snapshots=tw.Snapshots(steps=[99]))
    with pytest.raises(Stop):
        fit(root="late", snapshots=3, hooks=[stop_at(8)], checkpoint_every=7)
    with pytest.warns(UserWarning, match="step 2 is taken: the run resumes at step 7"):
        fit(root="late", snapshots=tw.Snapshots(steps=[2]))
    fit(root="late", snapshots=tw.Snapshots(steps=[2]))
    assert "It has no snapshot of step 2." in capsys.readouterr().err


def test_a_damaged_list_of_names_is_reported_and_costs_no_snapshot():
    with pytest.raises(Stop):
        fit(snapshots=tw.Snapshots(steps=[2]), hooks=[stop_at(5)], checkpoint_every=4)
    (only_run().path / "snapshots/named.json").write_text("{")
    assert "named.json is damaged" in maintenance.damage(only_run().path)[0]
    with pytest.warns(UserWarning, match="now count as named"):
        assert {1, 2, 3} <= set(fit(snapshots=3).snapshots)


def test_a_run_that_stops_early_still_has_a_path():
    recipe = tw.Recipe(epochs=1000, lr=0.0, early_stopping=tw.EarlyStopping(patience=1))
    run = fit(recipe=recipe, val=loader())
    assert len(run.snapshots) == run.steps_trained + 1 > 3


@pytest.mark.parametrize("bad", [{"steps": 5}, {"steps": [-1]}, {"epochs": [1.5]}, {"epochs": "1"}])
def test_names_are_lists_of_whole_numbers(bad):
    with pytest.raises((TypeError, ValueError), match=next(iter(bad))):
        tw.Snapshots(**bad)
