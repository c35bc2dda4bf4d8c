"""Runs of models that are mostly frozen: their size, and that nothing is lost for it."""

import shutil
import signal
from copy import deepcopy
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support import jobs
from support.jobs import Stop, assert_same_bits, flip_bit, loader, loss, only_run, stop_at
from support.ranks import on_ranks
from torch import nn

import thalweg as tw
from thalweg.runs import maintenance
from thalweg.runs.base_weights import BaseWeights
from thalweg.runs.checkpoints import CheckpointFiles
from thalweg.runs.maintenance import size_of
from thalweg.runs.record import Record
from thalweg.runs.tied_copies import with_ties
from thalweg.training import checkpoint_schedule, checkpointer

WIDTH = 256
FROZEN_BYTES = 4 * WIDTH * WIDTH


class Net(nn.Module):
    """Its body stays as it is, or does not, in one of several ways."""

    def __init__(self, kind="frozen"):
        super().__init__()
        self.kind = kind
        self.stem, self.body = nn.Linear(6, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, 3)
        self.register_buffer("passes", torch.tensor(0))
        if kind == "buffer":
            weight = self.body.weight.detach()
            del self.body.weight
            self.body.register_buffer("weight", weight)
        elif kind not in ("no_grad", "late"):
            self.stem.requires_grad_(False), self.body.requires_grad_(False)

    def forward(self, x):
        if self.training:
            self.passes += 1
            if self.kind == "momentum" and self.passes > 6:
                self.body.weight.data[-1, -1] += 0.01  # unseen by torch's count of writes
            if self.kind == "unfrozen" and self.passes == 7:
                self.body.requires_grad_(True)
        x = self.stem(x).tanh()
        x = self.body(x.detach() if self.kind == "late" else x)
        is_idle = self.kind == "no_grad" or (self.kind == "late" and self.passes < 7)
        return self.head(x.detach() if is_idle else x)


def fit(kind="frozen", steps=12, recipe=None, **options):
    model = partial(Net, kind) if isinstance(kind, str) else kind
    recipe = tw.Recipe(steps=steps, lr=0.01, **recipe or {})
    return jobs.fit(model, recipe=recipe, **{"checkpoint_every": 2} | options)


def snapshots_of(run):
    return {step: tw.load(path) for step, path in run.snapshots.items()}


def assert_same_runs(first, second):
    assert_same_bits(*(load_file(run.path / "model.safetensors") for run in (first, second)))
    assert_same_bits(snapshots_of(first), snapshots_of(second))
    assert maintenance.damage(first.path) == []


def stopped(*args, at=9, **options):
    with pytest.raises(Stop):
        fit(*args, hooks=[stop_at(at)], **options)
    return only_run()


def backbone():
    """Has frozen weights that are tied, and statistics that move."""
    model = nn.Sequential(nn.Linear(6, WIDTH), nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH))
    model.append(model[1]).requires_grad_(False)
    return model.append(nn.Linear(WIDTH, 3))


class Table(nn.Linear):
    """Nothing is frozen, but nearly all of it is a constant buffer."""

    def __init__(self):
        super().__init__(WIDTH, 3)
        self.register_buffer("table", torch.randn(2 * WIDTH, WIDTH))

    def forward(self, x):
        return super().forward(x @ self.table[:6])


def half_frozen():
    """Holds its frozen weights in 16 bits, as a large model does."""
    model = Net()
    model.stem.bfloat16(), model.body.bfloat16()
    return model


@pytest.mark.many_cases
@pytest.mark.parametrize(
    ("model", "precision"),
    [
        *((model, "fp32") for model in ("frozen", "no_grad", backbone, Table)),
        *(("frozen", "bf16"), (half_frozen, "bf16")),
    ],
)
def test_a_finished_run_is_its_weights_and_a_hundred_times_what_trains(model, precision):
    recipe = {"keep_best": True, "spike_guard": True, "precision": precision}
    run = fit(model, 60, recipe, val=loader(), checkpoint_every=20)
    final = run.path / "model.safetensors"
    assert len(run.snapshots) == 40
    first, last = (tw.load(run.snapshots[step]) for step in (0, 60))
    moved = sum(last[name].nbytes for name in last if not torch.equal(first[name], last[name]))
    assert moved < size_of(final) / 20
    assert size_of(run.path) < 1.2 * size_of(final) + 100 * moved
    assert final.read_bytes() == tw.save(dict(run.model.state_dict()), "plain").read_bytes()
    assert maintenance.damage(run.path) == []


def test_frozen_weights_that_a_hook_overwrites_and_puts_back_are_stored_as_they_were():
    model = Net()
    initial = model.body.weight.clone()

    def overwrite(result):
        model.body.weight.data = initial + (4 <= result.step < 8)

    run = fit(model, hooks=[overwrite])
    for step, path in run.snapshots.items():
        assert torch.equal(tw.load(path)["body.weight"], initial + (4 <= step < 8))
        assert ("body.weight" in load_file(path)) == (4 <= step < 8)


@pytest.mark.many_cases
@pytest.mark.parametrize("kind", ["frozen", "no_grad", "buffer", "momentum", "unfrozen", "late"])
def test_each_snapshot_and_a_resumed_run_have_the_true_weights(kind):
    model = Net(kind)
    seen, twin = {0: deepcopy(model.state_dict())}, deepcopy(model)
    keep = [lambda result: seen.update({result.step: deepcopy(model.state_dict())})]
    whole = fit(model, root="whole", hooks=keep)
    assert_same_bits(snapshots_of(whole), seen)
    assert all("body.weight" not in load_file(whole.snapshots[step]) for step in range(7))
    has_moved = not torch.equal(seen[0]["body.weight"], seen[12]["body.weight"])
    assert has_moved == (kind in ("momentum", "unfrozen", "late"))

    unfinished = stopped(deepcopy(twin))
    assert_same_bits(tw.Run.open(unfinished.path, Net(kind)).model, seen[8])
    resumed = fit(twin)
    assert resumed.steps_trained == 4
    assert_same_runs(resumed, whole)


def test_a_job_with_nothing_frozen_has_files_that_stand_alone():
    run = jobs.fit(lambda: nn.Sequential(nn.Linear(6, 2000), nn.BatchNorm1d(2000)))
    for path in (*run.snapshots.values(), *run.path.glob("checkpoints/*/model.safetensors")):
        assert load_file(path).keys() == run.model.state_dict().keys()
    assert tw.load(run.path / "layers.safetensors")["format"] == 1


def test_what_trains_is_in_the_first_snapshot_even_if_it_equals_a_frozen_tensor():
    model = nn.Sequential(nn.Linear(6, 99), nn.Linear(99, 99).requires_grad_(False))
    model.append(deepcopy(model[1]).requires_grad_(True))
    stored = load_file(jobs.fit(model).snapshots[0])
    assert stored.keys() == {"0.weight", "0.bias", "2.weight", "2.bias"}


def tied():
    model = nn.Sequential(nn.Linear(6, 600), nn.Linear(600, 600), nn.Linear(600, 600))
    model[2].weight = model[1].weight
    return model


def test_tied_weights_are_once_in_a_checkpoint_and_twice_in_the_final_file():
    (checkpoint,) = stopped(tied, 4, at=3).path.glob("checkpoints/*/model.safetensors")
    assert load_file(checkpoint).keys() == tied().state_dict().keys() - {"2.weight"}
    assert tw.load(checkpoint).keys() == tied().state_dict().keys()
    run = fit(tied, 4)
    assert load_file(run.path / "model.safetensors").keys() == tied().state_dict().keys()
    assert_same_runs(run, fit(tied, 4, root="whole"))


def test_tied_weights_are_once_among_the_best_weights_and_in_the_spike_guards_copy():
    job = partial(fit, tied, recipe={"keep_best": True, "spike_guard": True}, val=loader())
    with pytest.raises(Stop):
        job(hooks=[stop_at(9)])
    run = job()
    state = max(run.path.glob("checkpoints/*/state.safetensors"))
    assert sum(name.endswith("/1.weight") for name in load_file(state)) == 2
    assert not any(name.endswith("/2.weight") for name in load_file(state))
    assert_same_runs(run, job(root="whole"))


def test_other_values_under_the_names_of_tied_weights_stay_apart():
    state = [{"1.weight": torch.zeros(3), "2.weight": -torch.zeros(3)}, {"2.weight": 1}]
    differing, alone = with_ties(state, tied())
    assert differing["2.weight"].signbit().all()
    assert alone == {"2.weight": 1}


def test_automatic_checkpoints_count_the_time_of_comparing_frozen_weights(monkeypatch):
    """Each step takes 3 seconds, and each comparison 1, so 50 lie between two checkpoints."""
    clock, refer, saved = [0.0], BaseWeights.refer, []

    def wait(seconds):
        clock[0] += seconds

    for module in checkpointer, checkpoint_schedule:
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    monkeypatch.setattr(BaseWeights, "refer", lambda *args: wait(1) or refer(*args))
    monkeypatch.setattr(CheckpointFiles, "drop", lambda self, steps: saved.extend(self.steps()))
    fit(steps=30, checkpoint_every="auto", checkpoints=2, snapshots=0, hooks=[lambda _: wait(3)])
    assert 2 <= len({*saved}) <= 4


KILLED = """
import itertools, os, signal, sys
sys.path.insert(0, {tests!r})
from runs.test_frozen_storage import fit

def fsync(descriptor, calls=itertools.count(1)):
    if next(calls) == int(sys.argv[2]):
        os.kill(os.getpid(), signal.SIGKILL)

os.fsync = fsync
fit("late", 8, root=sys.argv[1], checkpoint_every=5, snapshots=3, histograms=0)
"""


@pytest.mark.slow
def test_a_kill_during_any_write_changes_no_bit(script):
    """This job writes its early snapshots again after step 4, and its base at the end."""
    train = script(KILLED.format(tests=str(Path(__file__).parents[1])))
    train.run("whole", 0)
    whole, sync = only_run("whole"), 1
    assert load_file(whole.snapshots[0]).keys() == {"head.weight", "head.bias", "passes"}
    assert len(load_file(whole.path / "base.safetensors")) == 2  # the body's, and not the stem's
    while train.start(sync, sync).wait().code == -signal.SIGKILL:
        train.run(sync, 0)
        assert_same_runs(run := only_run(str(sync)), whole)
        assert size_of(run.path) < size_of(whole.path) + FROZEN_BYTES / 2
        sync += 1
    assert only_run(str(sync)).status == "finished"
    assert sync > 30


@pytest.mark.parametrize("kind", ["frozen", "momentum", "no_grad"])
def test_a_finished_run_goes_on_after_a_move_and_keeps_its_early_snapshots(kind):
    short = fit(kind, 6, root="old")
    moved = Path(shutil.move(short.path, "moved")).absolute()
    assert_same_runs(fit(kind, resume=moved), fit(kind, root="whole"))


@pytest.mark.parametrize("harm", [flip_bit, Path.unlink, lambda path: path.write_bytes(b"cut")])
class TestDamage:
    def test_the_final_weights_are_made_again(self, harm):
        run, whole = fit(), fit(root="whole")
        final = run.path / "model.safetensors"
        harm(final)
        assert str(final) in maintenance.damage(run.path)[0]
        with pytest.warns(UserWarning, match="Making it again"):
            assert_same_runs(fit(), whole)

    def test_an_unfinished_run_gets_its_base_back_from_the_job(self, harm):
        path = stopped().path
        harm(path / "base.safetensors")
        assert "base.safetensors" in maintenance.damage(path)[0]
        with pytest.raises(ValueError, match=r"base\.safetensors.*missing or damaged"):
            tw.Run.open(path, Net)
        run = fit()
        assert run.steps_trained == 4
        assert_same_runs(run, fit(root="whole"))

    def test_a_finished_runs_lost_base_costs_only_the_files_that_need_it(self, harm):
        run = fit("momentum")
        harm(run.path / "base.safetensors")
        of_checkpoint, of_snapshot = maintenance.damage(run.path)
        assert str(min(run.path.glob("checkpoints/*"))) in of_checkpoint
        assert str(run.snapshots[0]) in of_snapshot
        assert_same_bits(tw.load(run.snapshots[12]), fit("momentum").model)


def test_cleaning_frees_the_base_with_the_last_file_that_needs_it():
    run = fit("momentum")
    for kind, has_base in (("checkpoints", True), ("snapshots", False)):
        before = size_of(run.path)
        assert maintenance.clean(run.path, [kind]) == before - size_of(run.path)
        assert (run.path / "base.safetensors").exists() == has_base
        assert maintenance.damage(run.path) == []


def test_checkpoints_on_other_storage_find_the_base():
    path = stopped().path
    shutil.move(path / "checkpoints", "scratch")
    (path / "checkpoints").symlink_to(Path("scratch").absolute())
    assert fit().steps_trained == 4


def test_the_budget_counts_what_is_stored(capsys):
    keep = tw.Snapshots(budget=int(4.5 * FROZEN_BYTES))
    assert len(fit(steps=30, snapshots=keep, root="frozen").snapshots) == 31
    whole = fit("momentum", 30, snapshots=keep, root="whole")
    assert "At most 4 are kept" in capsys.readouterr().err
    assert (len(whole.snapshots), min(whole.snapshots), max(whole.snapshots)) == (4, 0, 30)
    stopped("momentum", 30, snapshots=keep)
    assert_same_runs(fit("momentum", 30, snapshots=keep), whole)


def test_snapshots_that_outgrow_their_budget_end_with_a_warning():
    with pytest.warns(UserWarning, match="have grown.*Only named ones"):
        run = fit("momentum", snapshots=tw.Snapshots(budget=2 * FROZEN_BYTES, steps=[10]))
    assert list(run.snapshots) == [*range(7), 10]


def test_diagnostics_see_whole_weights_also_in_a_model_with_other_frozen_ones():
    run = fit("unfrozen")
    states, model = list(snapshots_of(run).values()), Net("unfrozen")
    landscape = partial(tw.landscape, model, loss, loader(), size=3)
    expected = landscape(along=states)
    for along in (run, run.path / "snapshots", list(run.snapshots.values())):
        plane = landscape(along=along)
        np.testing.assert_allclose(plane.path_loss, expected.path_loss, rtol=1e-6)
        np.testing.assert_allclose(plane.loss, expected.loss, rtol=1e-5)
    checkpoint = max(run.path.glob("checkpoints/*"))
    line = tw.line(model, loss, loader(), between=(run.snapshots[0], checkpoint))
    assert line.loss[[0, -1]] == pytest.approx(expected.path_loss[[0, -1]], rel=1e-4)


def test_a_copied_run_is_diagnosed_without_the_original():
    run = fit("unfrozen")
    expected = tw.landscape(run.model, loss, loader(), along=[*snapshots_of(run).values()], size=3)
    shutil.copytree(run.path, "copy")
    shutil.rmtree(run.path)
    copy = tw.Run.open("copy", partial(Net, "unfrozen"))
    found = tw.diagnose(copy, loss, loader(), parts=["pca"], size=3, progress=False)
    np.testing.assert_allclose(found["pca"].path_loss, expected.path_loss, rtol=1e-5)


def test_a_frozen_tensors_statistics_are_stored_once_and_read_for_each_step():
    run = fit("momentum")
    assert tw.load(run.path / "layers.safetensors")["constant"].sum() == 3
    for name, history in run.layers.items():
        norms = [tw.load(run.snapshots[step])[name].norm() for step in history.steps]
        np.testing.assert_allclose(history.weights.norm, norms, rtol=1e-6)
        assert history.weights.counts.sum(1).all()


@pytest.mark.slow
@pytest.mark.parametrize("shard", [False, True])
def test_two_ranks_store_the_base_once_and_resume_on_any_number(shard):
    def train():
        job = partial(fit, recipe={"keep_best": True}, val=loader(), devices=["cpu"], shard=shard)
        with pytest.raises(Stop):
            job(hooks=[stop_at(9)])
        if torch.distributed.get_rank() == 0:
            shutil.copytree("runs", "copy")
            (only_run().path / "base.safetensors").unlink()
        return job().path, job(root="whole").path

    resumed, whole = map(tw.Run.open, on_ranks(2, train)[0])
    assert_same_runs(resumed, whole)
    assert size_of(only_run("copy").path / "checkpoints") < FROZEN_BYTES / 2
    assert size_of(resumed.path) < 2 * FROZEN_BYTES
    assert [start["step"] for start in Record.read(resumed.path).starts] == [0, 8]
    alone = fit(recipe={"keep_best": True}, val=loader(), root="copy")
    assert alone.steps_trained == 4
    torch.testing.assert_close(snapshots_of(alone), snapshots_of(whole), rtol=0, atol=1e-4)


@pytest.mark.slow
def test_shards_that_start_to_train_late_or_are_tied_resume_with_the_same_bits():
    def tied_late():
        model = Net("late")
        model.alias = model.body
        return model

    def train():
        job = partial(fit, tied_late, devices=["cpu"], shard=True)
        with pytest.raises(Stop):
            job(hooks=[stop_at(7)])
        return job().path, job(root="whole").path

    resumed, whole = map(tw.Run.open, on_ranks(2, train)[0])
    assert_same_runs(resumed, whole)
    stored = ["body.weight" in load_file(path) for path in resumed.snapshots.values()]
    assert stored == [False] * 7 + [True] * 6
    # The weight and Adam's two moments.
    assert size_of(max(resumed.path.glob("checkpoints/*"))) < 3.5 * FROZEN_BYTES
