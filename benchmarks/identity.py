"""How long a job takes to find its run, and what observing costs a step.

Each measurement has a process of its own, in which torch has been imported and used.
"""

import argparse
import io
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from contextlib import chdir, redirect_stderr
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, TypeVar

import numpy as np
import torch
import torch._dynamo  # which each process would import at its first step
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, TensorDataset
from trainers import MODELS, Augmented, loss

import thalweg as tw
import thalweg.training.fit
from thalweg.core.access_log import AccessLog
from thalweg.data import observation
from thalweg.runs.inputs import Inputs
from thalweg.runs.step_digests import DigestWriter, StepDigests

T = TypeVar("T")

GIGABYTE = 10**9
IMAGES = 128 * 600
OBSERVING = (
    (AccessLog, "__enter__"),
    (AccessLog, "__exit__"),
    (observation, "batch_digest"),
    (StepDigests, "of"),
    (DigestWriter, "append"),
    (Inputs, "add_all"),
)


class Holding(Dataset[tuple[Tensor, int]]):
    """Holds any collection, and reads so little of it that only the start takes time."""

    def __init__(self, rows: Any) -> None:
        self.rows = rows

    def __len__(self) -> int:
        return 128

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return torch.full([8], float(bool(len(self.rows)))), index % 10


class Files(Dataset[tuple[Tensor, int]]):
    """Reads the beginning of a file for each sample."""

    def __init__(self, count: int, size: int) -> None:
        self.count, self.size = count, size

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        with Path(f"files/{index}.bin").open("rb", buffering=0) as file:
            return torch.tensor([*file.read(self.size)]) / 255, index % 10


class Images(Files):
    """Takes a file's first bytes as the pixels, or else decodes it."""

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        if self.size:
            pixels = np.fromfile(f"files/{index}.jpg", np.uint8, self.size)
        else:
            with Image.open(f"files/{index}.jpg") as image:
                pixels = np.array(image.convert("L").resize((28, 28)))
        return torch.from_numpy(pixels).reshape(1, 28, 28) / 255, index % 10


def write_images(count: int) -> None:
    """Write copies of a JPEG of ImageNet's usual size."""
    Path("files").mkdir()
    coarse = np.random.default_rng(0).integers(256, size=(12, 16, 3), dtype=np.uint8)
    Image.fromarray(coarse).resize((500, 375)).save(encoded := io.BytesIO(), "JPEG")
    for index in range(count):
        Path(f"files/{index}.jpg").write_bytes(encoded.getvalue())


def write_files(count: int, size: int) -> None:
    """Write files whose first kilobyte is random. The rest is a hole, and takes no room."""
    Path("files").mkdir()
    for index in range(count):
        with Path(f"files/{index}.bin").open("wb") as file:
            file.write(os.urandom(min(size, 1000)))
            file.truncate(size)


def dicts(count: int) -> Dataset[Any]:
    rows = [{"text": f"sample {i}", "ids": [i, 1, 2, 3], "label": i % 10} for i in range(count)]
    return Holding(rows)


def paths(count: int, kind: Callable[[str], object] = str) -> Dataset[Any]:
    return Holding([(kind(f"images/{i % 1000}/{i}.jpg"), i % 1000) for i in range(count)])


def words(count: int) -> Dataset[Any]:
    return Holding({f"word {i}" for i in range(count)})


def mapped(gigabytes: int) -> Dataset[Any]:
    if not Path("files").exists():
        write_files(1, gigabytes * GIGABYTE)
    return Holding(np.memmap("files/0.bin", np.uint16, "r"))


def files(gigabytes: int) -> Dataset[Any]:
    if not Path("files").exists():
        write_files(1000 * gigabytes, GIGABYTE // 1000)
    return Files(1000 * gigabytes, 8)


STARTS: dict[str, tuple[Callable[[int], Dataset[Any]], int]] = {
    "200,000 dicts": (dicts, 200_000),
    "Two million paths as text, with labels": (paths, 2_000_000),
    "200,000 `Path` objects, with labels": (partial(paths, kind=Path), 200_000),
    "A set of a million words": (words, 1_000_000),
    "A memory map of 10 GB": (mapped, 10),
    "10 GB in 10,000 files": (files, 10),
}


def start(make: Callable[[int], Dataset[Any]], size: int) -> float:
    """Return the time from the call of `fit` to the end of its first step, or to its return."""
    tw.fit(partial(nn.Linear, 8, 10), loss, DataLoader(Holding([0]), 128), tw.Recipe(steps=1))
    train, moments = DataLoader(make(size), 128), [time.perf_counter()]
    hook = lambda result: moments.append(time.perf_counter())  # noqa: E731
    tw.fit(partial(nn.Linear, 8, 10), loss, train, tw.Recipe(epochs=1), hooks=[hook])
    return [*moments, time.perf_counter()][1] - moments[0]


def noise() -> TensorDataset:
    return TensorDataset(torch.rand(12_800, 1, 28, 28), torch.arange(12_800) % 10)


STEPS: dict[str, tuple[str, Callable[[], Dataset[Any]]]] = {
    "MLP, tensors in memory": ("mlp", noise),
    "MLP, a `Dataset` with augmentation": ("mlp", lambda: Augmented(noise())),
    "LeNet": ("lenet", noise),
    "ResNet": ("resnet", noise),
    "MLP, a new file for each sample": ("mlp", partial(Images, IMAGES, 784)),
    "ResNet, a new JPEG for each sample": ("resnet", partial(Images, IMAGES, 0)),
}


def steps(title: str) -> tuple[float, list[float]]:
    """Return an unobserved step's time, and the ratio of each observed step to the one before.

    Observing is switched off and on within one run, since the machine's speed drifts.
    """
    name, make = STEPS[title]
    moments: list[float] = []
    real = {(owner, name): vars(owner)[name] for owner, name in OBSERVING}

    def switch(result: tw.StepResult) -> None:
        if result.step % block == 0:
            moments.append(time.perf_counter())
            for (owner, name), function in real.items():
                setattr(owner, name, _nothing if len(moments) % 2 else function)

    train = DataLoader(make(), 128, True)
    # A thread hashes a step's files during the next, so jobs with files switch less often.
    epochs, block = (1, 5) if isinstance(train.dataset, Images) else (15, 1)
    recipe = tw.Recipe(epochs=epochs, clip=1.0)
    quiet: dict[str, Any] = {"snapshots": 0, "histograms": 0, "checkpoint_every": "1h"}
    tw.fit(MODELS[name], loss, train, recipe, resume=False, hooks=[switch], **quiet)
    times = np.diff(moments)
    plain, observed = times[:-1:2], times[1::2]
    return float(np.median(plain)) / block, list(observed / plain)


def _nothing(*_: object) -> int:
    return 0


def _quietly(function: Callable[[], T]) -> T:
    with redirect_stderr(io.StringIO()):
        return function()


def in_a_process(function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(_quietly, [partial(function, *args, **kwargs)])


def two_starts(make: Callable[[int], Dataset[Any]], size: int) -> list[float]:
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        return [in_a_process(start, make, size) for _ in range(2)]


def print_starts(rounds: int) -> None:
    print("| Data | First start | Second | Ten times the size: first | Second |")
    print("|---|---|---|---|---|")
    for title, (make, size) in STARTS.items():
        times = [two_starts(make, size) + two_starts(make, 10 * size) for _ in range(rounds)]
        cells = (f"{median(column):.2f} s" for column in zip(*times, strict=True))
        print(f"| {title} | {' | '.join(cells)} |", flush=True)


def print_steps() -> None:
    print("| Job | A step, unobserved | Observed |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        write_images(IMAGES)
        for title in STEPS:
            plain, ratios = in_a_process(steps, title)
            print(f"| {title} | {1000 * plain:.1f} ms | {median_and_error(ratios)} |", flush=True)


def median_and_error(values: list[float]) -> str:
    drawn = np.random.default_rng(0).choice(values, (1000, len(values)))
    return f"{median(values):.3f} ± {np.median(drawn, axis=1).std():.3f}"


if __name__ == "__main__":
    tables = {"starts": partial(print_starts, 3), "steps": print_steps}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=tables, default=[*tables])
    for table in parser.parse_args().tables:
        tables[table]()
