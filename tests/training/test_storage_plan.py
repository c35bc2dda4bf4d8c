"""The defaults' budget of time, and the check of the disk before training."""

import errno
import shutil
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.jobs import Stop, fit, loader, mlp, only_run, stop_at
from torch import nn

import thalweg as tw
from thalweg.runs.maintenance import size_of
from thalweg.runs.spacing import Pace, Spacing
from thalweg.training import checkpoint_schedule, disk_space, storage_plan
from thalweg.training.checkpoint_schedule import CheckpointSchedule

MLP_BYTES = 4 * (6 * 12 + 12 + 12 * 3 + 3)
HUNDRED = tw.Recipe(steps=100)
OPEN = tw.Recipe(steps=100, early_stopping=tw.EarlyStopping(patience=1000))


@pytest.fixture
def large(monkeypatch):
    """Make the MLP as large, next to the allowance, as a model of 80 million parameters."""
    monkeypatch.setattr(storage_plan, "_ALLOWANCE", int(MLP_BYTES * 1e9 / 320e6))
    monkeypatch.setattr(checkpoint_schedule, "_SHORTEST", 900)


def stored(run):
    checkpoints = sorted(int(path.name[5:]) for path in run.path.glob("checkpoints/step-*"))
    return [*run.snapshots], run.layers["0.weight"].steps.tolist(), checkpoints


def test_a_short_run_of_a_large_model_stores_less_and_says_how_to_get_more(large, capsys):
    snapshots, moments, checkpoints = stored(fit(recipe=HUNDRED))
    assert (snapshots, len(moments), checkpoints) == ([0, 33, 67, 100], 13, [100])
    notice = capsys.readouterr().err
    assert "100 steps get 4 snapshots, histograms at 13 steps, fewer checkpoints" in notice
    assert "pass snapshots=40, histograms=20, checkpoints=12." in notice


@pytest.mark.slow
@pytest.mark.parametrize("recipe", [HUNDRED, OPEN])
def test_the_counts_that_the_notice_names_give_what_a_small_model_gets(request, capsys, recipe):
    small = stored(fit(recipe=recipe, val=loader(8), root="small"))
    request.getfixturevalue("large")
    asked = fit(recipe=recipe, val=loader(8), snapshots=40, histograms=20, checkpoints=12)
    assert stored(asked)[:2] == small[:2]
    assert stored(asked)[2] == [*range(10, 101, 10)]
    assert "to save time" not in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("recipe", [HUNDRED, OPEN])
def test_a_resumed_run_stores_what_an_unbroken_one_does(large, recipe):
    job = {"recipe": recipe, "val": loader(8), "checkpoint_every": 7}
    unbroken = fit(**job, root="unbroken")
    for step in (9, 40, 71):
        with pytest.raises(Stop):
            fit(**job, hooks=[stop_at(step)])
    resumed = fit(**job)
    assert 3 < len(resumed.snapshots) < 12
    for name in [
        "layers.safetensors",
        *(f"snapshots/{p.name}" for p in unbroken.snapshots.values()),
    ]:
        assert (resumed.path / name).read_bytes() == (unbroken.path / name).read_bytes()
    assert stored(resumed)[:2] == stored(unbroken)[:2]


@given(st.integers(1, 3000), st.integers(3, 10))
def test_without_a_length_the_steps_taken_keep_to_the_pace_and_leave_no_long_gap(last, free):
    spacing = Spacing(40, 0, None, Pace(free=free, steps=32))
    taken = [step for step in range(last + 1) if spacing.wants(step, now=step)]
    assert len(taken) <= 4 * free + last // 32
    assert all(b - a <= max(b / 2, 1) for a, b in pairwise([*taken, last]))


def test_the_first_automatic_checkpoint_waits_for_what_its_size_will_cost(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(checkpoint_schedule, "time", clock)

    def first_due(every, size):
        (schedule := CheckpointSchedule(every)).expect(size)
        clock.now = 0
        while not schedule.is_due(1):
            clock.now += 1
        return clock.now

    assert [first_due("auto", size) for size in (10**6, 10**9, 10**12)] == [2, 100, 900]
    assert first_due("5s", 10**12) == 5


WIDE_BYTES = 4 * (6 * 20_000 + 20_000 + 20_000 * 3 + 3)


def wide():
    return nn.Sequential(nn.Linear(6, 20_000), nn.Tanh(), nn.Linear(20_000, 3))


class Probing(nn.Module):
    """Nearly all of its weights are trainable, and yet never train."""

    def __init__(self):
        super().__init__()
        self.body, self.head = wide(), nn.Linear(3, 3)

    def forward(self, x):
        with torch.no_grad():
            features = self.body(x)
        return self.head(features)


@pytest.fixture
def disk(monkeypatch, tmp_path):
    """A disk of `size` bytes that holds the folder "runs"."""

    def usage(path):
        return SimpleNamespace(total=disk.size, free=disk.size - size_of(tmp_path / "runs"))

    disk = SimpleNamespace(size=0)
    monkeypatch.setattr(shutil, "disk_usage", usage)
    return disk


def test_a_run_that_cannot_fit_is_refused_before_its_first_step(disk):
    disk.size, steps = 12 * WIDE_BYTES, []
    # The final weights, two checkpoints with Adam's moments, and eleven snapshots.
    with pytest.raises(OSError, match=r"needs at least 14.4 MB .* only 9.6 MB is free") as caught:
        fit(wide, hooks=[steps.append])
    assert (caught.value.errno, steps) == (errno.ENOSPC, [])
    assert fit(wide, snapshots=0, checkpoints=2).steps_trained == 10


def test_a_run_in_a_store_is_refused_if_its_working_copy_cannot_fit(disk, tmp_path):
    disk.size = WIDE_BYTES
    with pytest.raises(OSError, match=r"needs at least .* set THALWEG_CACHE"):
        fit(wide, root=(root := f"memory://{tmp_path.name}"))
    disk.size = 10**12
    assert fit(wide, root=root).steps_trained == 10


@pytest.mark.parametrize(
    "job",
    [
        {"model": wide},
        {"model": wide, "recipe": tw.Recipe(steps=10, optimizer="sgd"), "checkpoint_every": 20},
        {"model": Probing},
        {"model": wide, "recipe": tw.Recipe(steps=10, groups=[tw.Group("0.*", start=100)])},
    ],
)
@pytest.mark.filterwarnings("ignore:The run may need")
def test_a_run_that_just_fits_is_not_refused_also_when_it_resumes(disk, job):
    disk.size = size_of(fit(**job, root="measured").path)
    with pytest.raises(Stop):
        fit(**job, hooks=[stop_at(9)])
    assert only_run().status == "failed"
    assert fit(**job).status == "finished"


def test_the_need_is_announced_if_it_is_large_and_warned_of_if_it_may_not_fit(
    disk, monkeypatch, capsys
):
    disk.size = 10**12
    fit(mlp, root="small")
    assert "disk" not in capsys.readouterr().err.replace(str(only_run("small").path), "")

    monkeypatch.setattr(disk_space, "_LARGE", WIDE_BYTES)
    run = fit(wide, checkpoint_every=5, root="large")
    assert "may need up to about 14.4 MB of disk, and 1 TB is free" in capsys.readouterr().err
    assert size_of(run.path) == pytest.approx(14.4e6, rel=0.01)

    disk.size = 20 * WIDE_BYTES
    with pytest.warns(UserWarning, match="may need up to about .* but only 16 MB is free"):
        fit(wide)
