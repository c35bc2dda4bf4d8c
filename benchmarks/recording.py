"""What the record for replays costs: the digests of each step, and the checkpoints that are kept.

python benchmarks/recording.py
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from statistics import median
from typing import Any
from unittest.mock import patch

from torch.utils.data import DataLoader
from trainers import DEBIAN, MODELS, dataset

import thalweg as tw
from thalweg.data import observation
from thalweg.runs.retention import Retention
from thalweg.runs.step_digests import DigestWriter, StepDigests
from thalweg.training import run_logger

RECORDING = [
    *((observation, "batch_digest"), (run_logger, "indices_digest"), (StepDigests, "of")),
    *((DigestWriter, "append"), (Retention, "note"), (Retention, "wants")),
]


def fit(job: tuple[Any, ...], **options: Any) -> tuple[float, float]:
    """Return the seconds of a whole `fit`, and the bytes of digests for each step."""
    with tempfile.TemporaryDirectory() as root:
        start = time.perf_counter()
        run = tw.fit(*job, root=root, progress=False, **options)
        seconds = time.perf_counter() - start
        return seconds, sum(p.stat().st_size for p in run.path.glob("*.bin")) / run.steps_trained


def seconds_of_recording(job: tuple[Any, ...]) -> tuple[float, float, float]:
    """Return the time within the functions that record a step, and what `fit` returns."""
    spent = [0.0]

    def timed(function: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            start = time.perf_counter()
            result = function(*args, **kwargs)
            spent[0] += time.perf_counter() - start
            return result

        return wrapper

    with ExitStack() as stack:
        for owner, name in RECORDING:
            stack.enter_context(patch.object(owner, name, timed(getattr(owner, name))))
        whole, size = fit(job)
    return spent[0], whole, size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default=DEBIAN)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    train = DataLoader(dataset(args.data, "train"), 128, shuffle=True)

    print("| Model | A step | Recording it | Bytes | `fit` against `checkpoints=2` |")
    print("|---|---|---|---|---|")
    for name, epochs in (("mlp", 3), ("lenet", 1)):
        job = MODELS[name], "softmax_cross_entropy", train, tw.Recipe(epochs=epochs, clip=1.0)
        fit((*job[:3], tw.Recipe(steps=2)))  # so that no figure holds an import
        spent, whole, size = seconds_of_recording(job)
        ratios = []
        for turn in range(args.rounds):
            times = {count: fit(job, checkpoints=count)[0] for count in (12, 2)[:: (-1) ** turn]}
            ratios.append(times[12] / times[2])
        step = f"{1000 * whole / (epochs * len(train)):.1f} ms"
        spread = f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"| {name} | {step} | {spent / whole:.1%} | {size:.0f} | {spread} |", flush=True)


if __name__ == "__main__":
    main()
