"""Which checkpoints a run keeps."""

import math
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import incidents
from support.jobs import Stop, only_run, stop_at

import thalweg as tw
from thalweg.runs.maintenance import clean
from thalweg.runs.retention import Retention


def kept_by(run):
    return sorted(int(path.name[5:]) for path in run.path.glob("checkpoints/step-*"))


def simulated(last, is_due, bad=(), *, is_known=True, count=12):
    """Yield the kept steps after each checkpoint, and at the end."""
    retention, kept = Retention(tw.Checkpoints(count=count), last if is_known else None), []
    for step in range(1, last + 1):
        retention.note(step, 1.0, "loss" if step in bad else None, 1.0, is_rolled_back=False)
        if is_due(step, retention) or step == last:
            dropped = retention.surplus([*kept, step], 1, is_finished=step == last)
            yield (kept := [own for own in [*kept, step] if own not in dropped])


def longest_gap(steps):
    return max(b - a for a, b in pairwise([0, *steps]))


@given(st.integers(50, 600), st.integers(2, 90), st.sets(st.integers(1, 600), max_size=6))
def test_no_step_is_more_than_a_tenth_from_one_of_a_dozen_checkpoints(last, timed, bad):
    def is_due(step, retention):
        return step % timed == 0 or retention.wants(step)

    for kept in simulated(last, is_due, bad):
        assert len(kept) <= 12
        assert longest_gap(kept) <= math.ceil(last / 10)


@given(st.integers(50, 2000))
def test_without_a_length_no_step_is_more_than_a_fifth_from_one(last):
    for kept in simulated(last, lambda step, retention: retention.wants(step), is_known=False):
        assert len(kept) <= 12
        assert longest_gap(kept) <= max(kept[-1] / 5, 5)


@given(st.integers(3, 30))
def test_any_count_is_kept_to_and_the_newest_always_stay(count):
    *running, _ = simulated(200, lambda step, _: step % 3 == 0, {50, 100, 150}, count=count)
    assert max(map(len, running)) <= count
    assert [kept[-1] for kept in running] == list(range(3, 200, 3))


def test_by_default_each_tenth_is_kept_and_clean_frees_them():
    run = incidents.fit()
    assert kept_by(run) == list(range(8, 81, 8))
    clean(run.path, ["checkpoints"])
    assert kept_by(run) == []


@pytest.mark.slow
@pytest.mark.parametrize("label", [1e3, math.nan])
@pytest.mark.parametrize("stop", [None, 58])
def test_the_last_checkpoint_before_a_bad_step_is_kept_also_across_a_resume(label, stop):
    job = {"train": incidents.loader(label), "checkpoint_every": 1}
    if stop:
        with pytest.raises(Stop):
            incidents.fit(**job, hooks=[stop_at(stop)])
        assert kept_by(only_run())[-3:] == [53, 56, 57]
    assert kept_by(incidents.fit(**job)) == sorted([*range(8, 81, 8), incidents.BAD_STEP - 1])


def test_a_budget_lowers_the_count_with_a_notice(capsys):
    size = sum(p.stat().st_size for p in incidents.fit().path.glob("checkpoints/*80/*"))
    budget = tw.Checkpoints(budget=int(6.5 * size))
    run = incidents.fit(checkpoints=budget, checkpoint_every=2, root="tight")

    assert kept_by(run) == [20, 40, 60, 80]
    assert "6 checkpoints of" in capsys.readouterr().err


@pytest.mark.parametrize("checkpoints", [2, tw.Checkpoints(budget=1)])
def test_the_two_newest_stay_whatever_the_budget_and_a_finished_run_keeps_one(checkpoints):
    with pytest.raises(Stop):
        incidents.fit(checkpoints=checkpoints, checkpoint_every=3, hooks=[stop_at(31)])
    assert kept_by(only_run()) == [27, 30]
    assert kept_by(incidents.fit(checkpoints=checkpoints)) == [80]


@pytest.mark.parametrize("settings", [{"count": 1}, {"count": 2.5}, {"budget": "lots"}])
def test_bad_settings_are_refused(settings):
    with pytest.raises((TypeError, ValueError), match=next(iter(settings))):
        tw.Checkpoints(**settings)
