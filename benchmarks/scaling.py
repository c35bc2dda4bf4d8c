"""What checkpoints and resuming cost, and how time and memory grow with a job.

Each measurement has a process of its own, since peak memory never falls. Each figure is the
median of three rounds through all the cases, or through those whose titles contain the argument.
"""

import io
import multiprocessing
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import chdir, redirect_stderr, suppress
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
from measuring import peak_memory, timed
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, TensorDataset
from trainers import MODELS, loss, plain, thalweg

import thalweg as tw

WIDTH, DEPTH = 2000, 20  # 80 million parameters


def large() -> nn.Module:
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(DEPTH)))


def small() -> nn.Module:
    return nn.Linear(8, 10)


def noise(samples: int, *shape: int, batch_size: int = 128) -> DataLoader[Any]:
    inputs = torch.randn(samples, *shape, generator=torch.Generator().manual_seed(0))
    return DataLoader(TensorDataset(inputs, torch.arange(samples) % 10), batch_size, True)


def pause(step: int) -> float:
    """Return the time from the end of a step to the start of the next, if each is saved."""
    moments: list[float] = []

    def ended(result: tw.StepResult) -> None:
        # Checkpoints are usually far enough apart for the write before to have ended.
        while len([*Path("runs").glob("*/checkpoints/step-*")]) < min(result.step - 1, 2):
            time.sleep(0.1)
        moments.append(time.perf_counter())

    def noted(model: nn.Module, batch: Any) -> Tensor:
        moments.append(time.perf_counter())
        return loss(model, batch)

    options: dict[str, Any] = {"snapshots": 0, "histograms": 0, "checkpoint_every": 1}
    train = noise(6, WIDTH, batch_size=2)
    tw.fit(large, noted, train, tw.Recipe(steps=step + 1), hooks=[ended], **options)
    return moments[-2] - moments[-3]


def torch_save() -> float:
    model = large()
    optimizer = torch.optim.AdamW(model.parameters())
    loss(model, next(iter(noise(2, WIDTH)))).backward()
    optimizer.step()
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    return timed(torch.save, state, "checkpoint.pt")[0]


class Slow(Dataset[tuple[Tensor, int]]):
    """A million samples, each of which takes some work."""

    def __len__(self) -> int:
        return 1_000_000

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return torch.randn(8), index % 10


def resume(step: int) -> float:
    """Return the time from the call of `fit` to the end of the first step after this one."""

    def stop(result: tw.StepResult) -> None:
        if result.step > step:
            raise InterruptedError

    def attempt() -> None:
        train = DataLoader(Slow(), 128, shuffle=True)
        with suppress(InterruptedError):
            tw.fit(small, loss, train, tw.Recipe(epochs=1), checkpoint_every=step, hooks=[stop])

    attempt()
    return timed(attempt)[0]


def grown(steps: int = 1000, samples: int = 500_000, snapshots: int = 40, runs: int = 0) -> float:
    train = noise(samples, 8)
    if runs:
        other = tw.fit(small, loss, noise(8, 8), tw.Recipe(steps=1), snapshots=0).path
        for number in range(runs - 1):
            shutil.copytree(other, other.with_name(f"other-{number}"))
    return timed(tw.fit, small, loss, train, tw.Recipe(steps=steps), snapshots=snapshots)[0]


def bare(net: Callable[[], nn.Module], train: DataLoader[Any], epochs: int) -> None:
    """Store only what every run must: one checkpoint and the final weights."""
    options: dict[str, Any] = {"snapshots": 0, "histograms": 0, "checkpoint_every": "1h"}
    tw.fit(net, loss, train, tw.Recipe(epochs=epochs, clip=1.0), **options)


def whole_job(trainer: Callable[..., None], name: str, steps: int = 6) -> float:
    if name == "large":
        return timed(trainer, large, noise(2 * steps, WIDTH, batch_size=2), 1)[0]
    return timed(trainer, MODELS[name], noise(6000, 1, 28, 28), 1)[0]


def _measured(function: Callable[[], float]) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder, chdir(folder), redirect_stderr(io.StringIO()):
        tw.fit(small, loss, noise(8, 8), tw.Recipe(steps=1), root="warm-up")
        result = function()
    return result, peak_memory() / 1e6


CASES: dict[str, Callable[[], float]] = {
    "Pause for the first checkpoint, 80 million parameters": partial(pause, 1),
    "Pause for the second": partial(pause, 2),
    "torch.save of the same state": torch_save,
    "Resume at step 10 of 7,813": partial(resume, 10),
    "Resume at step 7,000 of 7,813": partial(resume, 7000),
    "Plain loop, ResNet": partial(whole_job, plain, "resnet"),
    "Thalweg, ResNet": partial(whole_job, thalweg, "resnet"),
    "Plain loop, 80 million parameters": partial(whole_job, plain, "large"),
    "Thalweg, 80 million parameters": partial(whole_job, thalweg, "large"),
    "100 steps of those in a plain loop": partial(whole_job, plain, "large", 100),
    "100 steps of those in a plain loop with Thalweg's fused AdamW": partial(
        whole_job, partial(plain, fused=True), "large", 100
    ),
    "100 steps of those with the defaults": partial(whole_job, thalweg, "large", 100),
    "100 steps of those, storing only the end": partial(whole_job, bare, "large", 100),
    "1,000 steps, 500,000 samples, 40 snapshots, 100 stored runs": partial(grown, runs=100),
    "Ten times the steps": partial(grown, steps=10_000, runs=100),
    "Ten times the data": partial(grown, samples=5_000_000, runs=100),
    "Ten times the snapshots": partial(grown, snapshots=400, runs=100),
    "Ten times the stored runs": partial(grown, runs=1000),
}

if __name__ == "__main__":
    cases = {title: case for title, case in CASES.items() if " ".join(sys.argv[1:]) in title}
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        rounds = [[pool.apply(_measured, [case]) for case in cases.values()] for _ in range(3)]
    print("| Case | Time | Peak memory |\n|---|---|---|")
    for title, *results in zip(cases, *rounds, strict=True):
        seconds, megabytes = map(median, zip(*results, strict=True))
        print(f"| {title} | {seconds:.2f} s | {megabytes:,.0f} MB |")
