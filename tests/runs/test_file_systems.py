"""File systems without `flock` or `fsync`, and those on which a mapped file cannot be deleted."""

import errno
import fcntl
import gc
import os
import signal
import stat
from pathlib import Path

import pytest
import torch
from support.comparing import files_in
from support.jobs import Stop, assert_same_bits, fit, loader, only_run, samples, stop_at
from support.processes import wait_until
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import thalweg as tw
from thalweg.core import locks
from thalweg.runs import maintenance

WITHOUT_FLOCK = """
import fcntl, gc, os, socket, sys, time
from pathlib import Path
import torch
import thalweg as tw
from thalweg.core import locks
from thalweg.runs.writer import BackgroundWriter

number, host, pause, root = sys.argv[1:]

def flock(*arguments):
    raise OSError(int(number), os.strerror(int(number)))

fcntl.flock, socket.gethostname = flock, lambda: host
locks._LEASE, locks._HEARTBEAT = 3.0, 0.2

def hook(result):
    if result.step == int(pause):
        for found in gc.get_objects():  # or the test could stop it in the middle of a write
            if type(found) is BackgroundWriter:
                found.wait()
        Path("waiting").touch()
        while not Path("go").exists():
            time.sleep(0.05)

x = torch.linspace(-1, 1, 80).view(40, 2)
data = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, x), 8, shuffle=True)
run = tw.fit(
    lambda: torch.nn.Linear(2, 2), "l2_loss", data, tw.Recipe(epochs=2), root=root,
    hooks=[hook], checkpoint_every=4,
)
print(run.steps_trained)
"""


def failing_with(number):
    def fail(*arguments):
        raise OSError(number, os.strerror(number))

    return fail


@pytest.fixture
def holder(script, monkeypatch):
    """Start the job on the machine "first", and return it once it waits after step 6."""
    monkeypatch.setattr(locks, "_LEASE", 3.0)
    job, started = script(WITHOUT_FLOCK), []

    def start(number):
        started.append(job.start(number, "first", 6, "runs"))
        wait_until(lambda: Path("waiting").exists() and [*Path().glob("runs/*/checkpoints/step*")])
        return job, started[0]

    yield start
    for one in started:
        one.process.kill()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "host"),
    [(errno.ENOSYS, "second"), (errno.ENOLCK, "first")],
)
def test_without_flock_there_is_one_writer_and_a_killed_run_resumes(holder, number, host):
    job, first = holder(number)
    assert "RunBusyError" in job.run(number, host, 0, "runs", code=1).err
    assert only_run().status == "running"  # seen from a machine that has flock

    first.process.kill()
    first.wait()
    assert job.run(number, host, 0, "runs").out == "6\n"
    job.run(number, host, 0, "unbroken")
    resumed, unbroken = (only_run(root).path / "model.safetensors" for root in ("runs", "unbroken"))
    assert resumed.read_bytes() == unbroken.read_bytes()


@pytest.mark.slow
def test_a_suspended_writer_whose_lease_was_taken_over_writes_nothing_more(holder):
    job, first = holder(errno.ENOSYS)
    os.kill(first.process.pid, signal.SIGSTOP)
    wait_until(lambda: only_run().status == "interrupted")
    job.run(errno.ENOSYS, "second", 0, "runs")
    finished = files_in("runs")
    Path("go").touch()
    os.kill(first.process.pid, signal.SIGCONT)
    assert "no longer holds" in first.wait().err
    assert files_in("runs") == finished


def test_trackers_and_diagnostics_work_without_flock(monkeypatch):
    monkeypatch.setattr(fcntl, "flock", failing_with(errno.EOPNOTSUPP))
    run = fit(trackers=[tw.trackers.TensorBoard("boards", timeout=100)])
    tw.diagnose(run, data=loader(8), loss="softmax_cross_entropy", parts=["spectrum"])
    assert [*Path("boards").glob("*/*")]
    assert [*run.path.glob("diagnostics/*.safetensors")]
    assert not [*run.path.rglob("*.lease")]


def test_a_folder_that_cannot_be_synced_is_no_error_but_a_failing_disk_is(monkeypatch):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            failing_with(errno.EINVAL)()

    monkeypatch.setattr(os, "fsync", fsync)
    assert maintenance.damage(fit(checkpoint_every=2).path) == []
    monkeypatch.setattr(os, "fsync", failing_with(errno.EIO))
    with pytest.raises(OSError, match="Input/output error"):
        fit(root="failing")


class Keeping(nn.Module):
    """Keeps its extra state as it is given, and has a layer that stays as it is."""

    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(6, 9000), nn.Linear(9000, 1)
        self.norm, self.table = nn.BatchNorm1d(3), torch.ones(3)

    def forward(self, x):
        with torch.no_grad():
            features = self.body(x)
        return self.norm(self.head(features) + x[:, :3]) * self.table

    def get_extra_state(self):
        return {"table": self.table}

    def set_extra_state(self, state):
        self.table = state["table"]


class Stream(IterableDataset):
    """Keeps a tensor of its state as it is given."""

    def __init__(self):
        self.order, self.place = torch.arange(400), 0

    def __iter__(self):
        x, y = samples(400)
        while self.place < len(self.order):
            self.place += 1
            yield x[self.order[self.place - 1]], y[self.order[self.place - 1]]

    def state_dict(self):
        return {"order": self.order, "place": self.place}

    def load_state_dict(self, state):
        self.order, self.place = state["order"], state["place"]


def mapped_files():
    lines = Path("/proc/self/maps").read_text().splitlines()
    return {line.split(maxsplit=5)[-1] for line in lines if str(Path.cwd()) in line}


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux")
def test_no_file_is_mapped_when_it_is_deleted_or_replaced_or_once_it_is_loaded(monkeypatch):
    mapped, replace = [], os.replace

    def noting(source, target):
        own = (str(Path(source).absolute()), str(Path(target).absolute()))
        mapped.extend(name for name in mapped_files() if name.startswith(own))
        replace(source, target)

    def train(**options):
        recipe = tw.Recipe(steps=20, ema=0.9, spike_guard=True, keep_best=True)
        data = {"train": DataLoader(Stream(), 4), "val": loader(8), "val_every": 2}
        return fit(Keeping, recipe=recipe, checkpoint_every=3, checkpoints=2, **data, **options)

    monkeypatch.setattr(os, "replace", noting)
    gc.disable()  # so that a cycle which holds a mapping shows
    try:
        with pytest.raises(Stop):
            train(hooks=[stop_at(8)])
        kept = [tw.Run.open(only_run().path, model=Keeping).model, tw.load(only_run().snapshots[0])]
        kept += train(), train(fork=(only_run(), 20), root="fork", resume=False)
        assert (mapped, mapped_files()) == ([], set())
    finally:
        gc.enable()


@pytest.mark.slow
@pytest.mark.parametrize("refused", ["rmdir", "unlink", "replace"])
def test_a_failed_delete_does_not_end_a_run(monkeypatch, capsys, refused):
    """NFS cannot remove a folder with a file that is in use, and Windows not even rename it."""
    recipe = tw.Recipe(epochs=4, early_stopping=tw.EarlyStopping(patience=9))
    job = {"recipe": recipe, "val": loader(8), "checkpoint_every": 1, "checkpoints": 2}
    expected, real = fit(**job, snapshots=3, root="expected"), getattr(os, refused)

    def refusing(path, *others, **options):
        is_stored = ".partial" not in str(path) and Path(path).name.startswith("step-")
        if is_stored or (refused == "rmdir" and "checkpoints" in str(path)):
            raise OSError(errno.EBUSY, "Device or resource busy")
        real(path, *others, **options)

    with monkeypatch.context() as patch:
        patch.setattr(os, refused, refusing)
        with pytest.raises(Stop):
            fit(**job, snapshots=3, hooks=[stop_at(9)])
        run = fit(**job, snapshots=3)
    assert_same_bits(run.model, expected.model)
    assert maintenance.damage(run.path) == []
    assert capsys.readouterr().err.count("could not be deleted: Device or resource busy") == 1
