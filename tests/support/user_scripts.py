"""Projects as users keep them: a training script, its files and its environment.

A case's lines stand between `HEAD` and `TAIL`, and replace any of `make_model`, `objective`,
`loader`, `recipe` and `options`. The script knows nothing of the test: a launcher sets its
environment and kills it.
"""

import io
import json
import shutil
import signal
import wave
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from textwrap import dedent

import numpy as np

from support.processes import Script

STEPS, CHECKPOINT_EVERY, KILLED_IN = 24, 4, 14
LAST_CHECKPOINT = KILLED_IN // CHECKPOINT_EVERY * CHECKPOINT_EVERY

HEAD = f"""\
import hashlib
import json
import os
import random
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

import thalweg as tw

FEATURES = torch.from_numpy(np.random.default_rng(5).normal(size=(48, 4)).astype("float32"))
LABELS = torch.arange(48) % 3


def make_model():
    return nn.Sequential(nn.Linear(4, 12), nn.ReLU(), nn.Dropout(0.1), nn.Linear(12, 3))


def objective(model, batch):
    inputs, targets = batch
    return F.cross_entropy(model(inputs), targets)


class Samples(Dataset):
    def __len__(self):
        return 48


loader = DataLoader(TensorDataset(FEATURES, LABELS), batch_size=6)
recipe = tw.Recipe(steps={STEPS}, lr=0.02)
options = {{}}
"""

TAIL = f"""
run = tw.fit(
    make_model, objective, loader, recipe,
    root="runs", checkpoint_every={CHECKPOINT_EVERY}, progress=False, **options,
)
weights = b"".join(value.numpy().tobytes() for value in run.model.state_dict().values())
print(json.dumps([run.steps_trained, hashlib.sha256(weights).hexdigest()]))
"""

LAUNCHER = f"""\
import collections, json, os, runpy, signal, sys, time
from pathlib import Path

from torch.optim.optimizer import register_optimizer_step_post_hook

folder, environment, arguments, kill = json.loads(sys.argv[1])
updates = collections.Counter()


def count_and_kill(optimizer, *_):
    updates[id(optimizer)] += 1
    if updates[id(optimizer)] == {KILLED_IN}:
        deadline = time.monotonic() + 60
        while not any(Path(folder).glob("runs/*/checkpoints/step-{LAST_CHECKPOINT:08}")):
            assert time.monotonic() < deadline, "no checkpoint was written"
            time.sleep(0.005)
        os.killpg(os.getpid(), signal.SIGKILL)


if kill:
    os.setpgid(0, 0)  # a group of its own, so that the workers die with it
    register_optimizer_step_post_hook(count_and_kill)
os.chdir(folder)
os.environ.update(environment)
sys.dont_write_bytecode = True
sys.path[0] = folder
sys.argv = [os.path.join(folder, "train.py"), *arguments]
runpy.run_path(sys.argv[0], run_name="__main__")
"""

OFFLINE = {"HF_DATASETS_OFFLINE": "1", "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}

# Text, bytes, or a function that writes to the path that it gets.
Content = str | bytes | Callable[[Path], object]


@dataclass
class Case:
    lines: str
    edit: Callable[["Project"], object] | None = None
    files: dict[str, Content] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)
    after_fit: str = ""
    needs: tuple[str, ...] = ()
    resumes_in_new_interpreter: bool = False


@dataclass
class Outcome:
    steps: int
    bits: str


class Project:
    """A case, written to `place/project`."""

    def __init__(self, place, case):
        self.folder = place / "project"
        self.arguments = []
        self.environment = OFFLINE | {"HF_HOME": str(place / "huggingface")} | case.environment
        self.write({"train.py": HEAD + dedent(case.lines) + TAIL + dedent(case.after_fit)})
        self.write(case.files)
        self._launcher = Script(place / "launch.py")
        self._launcher.path.write_text(LAUNCHER)

    def write(self, files):
        for name, content in files.items():
            path = self.folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            if callable(content):
                content(path)
            else:
                path.write_bytes(dedent(content).encode() if isinstance(content, str) else content)

    def train(self, *, new_interpreter=False):
        run = self._launcher.run_in_new_interpreter if new_interpreter else self._launcher.run
        return Outcome(*json.loads(run(self._request(kill=False)).out.splitlines()[-1]))

    def train_afresh(self):
        shutil.rmtree(self.folder / "runs")
        return self.train()

    def train_until_killed(self, python=None):
        launcher = self._launcher
        run = partial(launcher.run_in_new_interpreter, python=python) if python else launcher.run
        run(self._request(kill=True), code=-signal.SIGKILL)

    def _request(self, kill):
        return json.dumps([str(self.folder), self.environment, self.arguments, kill])


def replacing(old, new, file="train.py"):
    def edit(project):
        text = (project.folder / file).read_text()
        assert old in text
        (project.folder / file).write_text(text.replace(old, new))

    return edit


def writing(files):
    return lambda project: project.write(files)


def exporting(**variables):
    return lambda project: project.environment.update(variables)


def table(*, corrected=False):
    """48 rows of 4 features. The correction is to row 40, in an epoch's last batch but one."""
    rows = np.random.default_rng(11).normal(size=(48, 4)).astype("float32")
    rows[40, 2] += 0.25 * corrected
    return rows


def labels():
    return np.arange(48) % 3


def sentences():
    """48 sentences of 3 to 6 of the `WORDS`."""
    rng = np.random.default_rng(12)
    return [" ".join(rng.choice(WORDS, 3 + i % 4)) for i in range(48)]


WORDS = ["the", "a", "film", "plot", "was", "not", "very", "good", "dull", "fine", "long", "cast"]


def npy(array):
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


def png(seed):
    def write(path):
        from PIL import Image

        Image.fromarray(np.random.default_rng(seed).integers(256, size=(8, 8, 3), dtype="u1")).save(
            path
        )

    return write


def wav(seed):
    buffer = io.BytesIO()
    with wave.open(buffer, "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes(np.random.default_rng(seed).integers(-9000, 9000, 96, "<i2").tobytes())
    return buffer.getvalue()


def hdf5(**arrays):
    def write(path):
        import h5py

        with h5py.File(path, "w") as file:
            file.update(arrays)

    return write


def parquet(rows, part):
    def write(path):
        import pyarrow as pa
        import pyarrow.parquet as pq

        pq.write_table(pa.table({"x": rows[part].tolist(), "y": labels()[part]}), path)

    return write


def word_tokenizer(words):
    def write(path):
        from tokenizers import Tokenizer, models, pre_tokenizers

        vocabulary = {word: i for i, word in enumerate(["[PAD]", "[UNK]", "[MASK]", *words])}
        tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="[UNK]"))
        tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
        tokenizer.save(str(path))

    return write
