import sys

import pytest
from support.processes import Ended, Script

from thalweg.cli import main

CODE = """
import os, signal, time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, random_split

from shapes import FEATURES


class Points(Dataset):
    def __init__(self, table):
        self.x, self.table = torch.randn(20, FEATURES), table

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index], self.x[index, :1] * float(Path(self.table).read_text())


def network(width=4):
    return nn.Sequential(nn.Linear(FEATURES, width), nn.Tanh(), nn.Linear(width, 1))


def loss(model, batch, scale=1.0, shift=0.0):
    return scale * (model(batch[0]) - batch[1] - shift).square().mean()


def loaders(table, batch_size=4, num_workers=0, context=None):
    train, val = random_split(Points(table), [16, 4])
    options = dict(num_workers=num_workers, multiprocessing_context=context)
    return DataLoader(train, batch_size, shuffle=True, **options), DataLoader(val, 4)


STEPS = []


def send(result, name, after):
    STEPS.append(result.step)
    if len(STEPS) == after:
        os.kill(os.getpid(), getattr(signal, name))


def hold(result):
    if result.step == 2:
        Path("holding").touch()
        deadline = time.monotonic() + 60
        while not Path("go").exists() and time.monotonic() < deadline:
            time.sleep(0.01)
"""
JOB = """
name = "toy"
progress = false
checkpoint_every = 1
snapshots = 3
loss = "my code.py:loss"

[model]
from = "my code.py:network"

[data]
from = "my code.py:loaders"
table = "données.txt"

[recipe]
steps = 4
lr = 0.01
"""


@pytest.fixture
def job(tmp_path):
    """A job file with its code and data, in a folder that is not the working directory."""
    folder = tmp_path / "mon été"
    folder.mkdir()
    files = {"my code.py": CODE, "shapes.py": "FEATURES = 3", "données.txt": "2", "job.toml": JOB}
    for name, text in files.items():
        (folder / name).write_text(text, encoding="utf-8")
    return folder / "job.toml"


@pytest.fixture
def command(tmp_path):
    """The `thalweg` command, in processes of its own."""
    path = tmp_path / "bin" / "entry.py"
    path.parent.mkdir()
    path.write_text("from thalweg.cli import main\nif __name__ == '__main__':\n    main()\n")
    return Script(path)


@pytest.fixture
def here(monkeypatch, capsys):
    """The `thalweg` command, in this process."""

    def run(*args, code=0):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["thalweg", *map(str, args)])
        monkeypatch.setattr(sys, "path", list(sys.path))
        try:
            main()
            ended = Ended(0, *capsys.readouterr())
        except SystemExit as stop:
            ended = Ended(stop.code, *capsys.readouterr())
        assert ended.code == code, ended
        return ended

    return run


@pytest.fixture(autouse=True)
def _forgetting_the_jobs_modules():
    yield
    for name in ("my code", "shapes"):
        sys.modules.pop(name, None)
