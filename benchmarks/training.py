"""The time of a whole `fit` as a share of a plain loop's, beside other trainers.

Thalweg runs with all its defaults: the overflow guard, a row of metrics for each step,
checkpoints, snapshots and histograms. Each round runs every trainer in turn, so that a slow spell
of the machine falls on all of them, and each figure is the median of the rounds' ratios, with their
range. It takes about twenty minutes on two cores.
"""

import argparse
import io
import tempfile
from collections.abc import Callable, Mapping
from contextlib import redirect_stderr
from functools import partial
from statistics import median
from typing import Any

import torch
from measuring import timed
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from trainers import (
    DEBIAN,
    MODELS,
    TRAINERS,
    Augmented,
    Factory,
    Transformer,
    dataset,
    hugging_face,
    plain,
    thalweg,
)

Trainer = Callable[[Factory, DataLoader[Any], int], None]
Job = tuple[Factory, DataLoader[Any], int]


def seconds(trainer: Trainer, *job: Any) -> float:
    with redirect_stderr(io.StringIO()):
        return timed(trainer, *job)[0]


def row(title: str, job: Job, base: Trainer, others: Mapping[str, Trainer], rounds: int) -> None:
    # The base stands beside the first of the others, and the order is reversed in each round.
    trainers = [("base", base), *others.items()]
    times = [
        {name: seconds(trainer, *job) for name, trainer in trainers[:: -1 if turn % 2 else 1]}
        for turn in range(rounds)
    ]
    cells = [title, f"{len(job[1]) * job[2]:,}", f"{median(t['base'] for t in times):.1f} s"]
    for name in others:
        ratios = [t[name] / t["base"] for t in times]
        cells.append(f"{name} {median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")
    print(f"| {' | '.join(cells)} |", flush=True)


def changed(change: Callable[[nn.Module], Any]) -> Trainer:
    return lambda net, *rest: thalweg(lambda: change(net()), *rest)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default=DEBIAN)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--options", action="store_true", help="time options against the default")
    parser.add_argument("--only", default="", help="time only the cases whose title has this text")
    args = parser.parse_args()
    images = dataset(args.data, "train")

    def loader(samples: int) -> DataLoader[Any]:
        return DataLoader(TensorDataset(*(t[:samples].clone() for t in images.tensors)), 128, True)

    def case(title: str, job: Job, base: Trainer, others: Mapping[str, Trainer]) -> None:
        if args.only in title:
            net, train, _ = job
            # So that no figure holds an import, a compilation or the making of a database.
            sample = loader(128 + len(train.dataset) % 128)
            for trainer in (base, *others.values()):
                seconds(trainer, net, sample, 1)
            row(title, job, base, others, args.rounds)

    whole, mlp = loader(len(images)), MODELS["mlp"]
    convolutional = {"LeNet": (MODELS["lenet"], whole, 2), "ResNet": (MODELS["resnet"], whole, 1)}
    print("| Case | Steps | Base | Share of its time |\n|---|---|---|---|")
    if args.options:
        options = {
            "bf16": partial(thalweg, precision="bf16"),
            "two ranks": partial(thalweg, devices=2),
            "channels_last": changed(partial(nn.Module.to, memory_format=torch.channels_last)),
            "compile=True": partial(thalweg, compile=True),
        }
        for title, job in convolutional.items():
            case(title, job, thalweg, options)
        return

    augmented = DataLoader(Augmented(images), 128, shuffle=True)
    case("MLP, tensors in memory", (mlp, whole, 3), plain, TRAINERS)
    short = mlp, loader(12_800), 1
    case("MLP, a short job", short, plain, TRAINERS)
    storing_less = {"Thalweg": partial(thalweg, checkpoints=2, snapshots=0, histograms=0)}
    case("MLP, a short job that stores only its end", short, plain, storing_less)
    case("MLP, augmented", (mlp, augmented, 3), plain, TRAINERS)
    for title, job in convolutional.items():
        case(title, job, plain, TRAINERS)
    case("Transformer", (Transformer, whole, 1), plain, TRAINERS | {"HF Trainer": hugging_face})
    with tempfile.TemporaryDirectory() as folder:
        tracked = {"Thalweg": partial(thalweg, mlflow=f"sqlite:///{folder}/mlflow.db")}
        case("MLP, to MLflow", (mlp, whole, 5), plain, tracked)
        case("MLP, to MLflow for longer", (mlp, whole, 15), plain, tracked)


if __name__ == "__main__":
    main()
