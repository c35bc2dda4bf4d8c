"""Whole landscape calls on Fashion-MNIST, beside the plain loop and `fast=False`.

Prints a Markdown table. Each repeat has its own seed, and runs the plain loop right after each
call. A row's ratio is the median over the repeats, and its errors are against the plain loop.

To fit into ten minutes on two cores, the plain loop is timed and compared at some random points,
since it costs the same at each, and `fast=False` runs in the first repeat only. `--every-point`
compares `tolerance=0` with PyPI's `loss-landscapes` instead, on a smaller grid for all but the MLP.
`--full` scales nothing, and takes hours.
"""

import argparse
import copy
import statistics
import sys
import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from measuring import timed
from torch import nn
from torch.utils.data import DataLoader
from trainers import Transformer

import thalweg as tw

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
from fashion_mnist import DEBIAN, dataset, loss
from fashion_mnist_models import MODELS as TUNED_ON

SIZE, SMALLER, SAMPLES, COMPARED = 41, 11, 2048, 40
COLUMNS = "Model", "Call", "Times faster", "Than `fast=False`", "Seconds", "Grid", "Measured"
COLUMNS += "Subset", "Compared at", "Within 1%", "95% of errors", "Largest"
NOTE = f"""Each call is timed whole, setup included, on {SAMPLES:,} samples. The plain loop is \
timed at random points of the grid, and scaled to all of them. The errors are at those points, \
over all repeats. Seconds, Measured and Subset are of the median repeat."""


def convnet():
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3, 2, padding=1), nn.ReLU()),
        *(nn.Conv2d(16, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(32 * 3 * 3, 10)),
    )


MODELS = TUNED_ON | {"transformer": Transformer, "convnet": convnet}


class Repeat(NamedTuple):
    ratio: float
    seconds: float
    plane: tw.Landscape
    errors: np.ndarray
    without_shortcuts: float | None = None


@torch.no_grad()
def mean_loss(model, batches):
    return sum(loss(model, batch)["loss"].item() * len(batch[0]) for batch in batches) / SAMPLES


@torch.no_grad()
def placed(model, centre, plane, x, y):
    u, v = plane.directions
    for name, parameter in model.named_parameters():
        parameter.copy_(centre[name] + float(x) * u[name] + float(y) * v[name])
    return model


def plain_loop(model, batches, plane, indices):
    twin, centre = copy.deepcopy(model).eval(), model.state_dict()
    rows, columns = np.unravel_index(indices, plane.loss.shape)
    points = zip(plane.x[columns], plane.y[rows], strict=True)
    return np.array([mean_loss(placed(twin, centre, plane, x, y), batches) for x, y in points])


def pypi(model, batches, plane):
    """Give it the same grid and the same cached batches, without gradients.

    Its error is its own: it measures every other row one step away from the rest.
    """
    import loss_landscapes

    def corner(x, y):
        return placed(copy.deepcopy(model).eval(), model.state_dict(), plane, x, y)

    # It walks from its first corner in steps of a side over their number.
    (x, y), step, side = (plane.x[0], plane.y[0]), plane.x[1] - plane.x[0], len(plane.x)
    corners = (
        corner(x, y - step),
        corner(x + side * step, y - step),
        corner(x, y + (side - 1) * step),
    )
    with torch.no_grad():
        found = loss_landscapes.planar_interpolation(
            *corners, lambda wrapper: mean_loss(wrapper.modules[0], batches), steps=side
        )
    return found.T


def compare(run, batches, side, args):
    """Yield each contender's name and a `Repeat`, for each seed."""
    model, files = run.model, list(run.snapshots.values())
    path = [files[i] for i in np.linspace(0, len(files) - 1, args.snapshots).round().astype(int)]
    contenders = {f"PCA plane of {len(path)} snapshots": {"along": path}, "random plane": {}}
    if args.every_point:
        contenders = {"every point (`tolerance=0`)": {"tolerance": 0, "size": side}}
    if args.bf16:
        contenders["every point, bf16"] = {"tolerance": 0, "size": side, "precision": "bf16"}
    call = partial(tw.landscape, model, loss, batches, progress=False)
    call(along=path[-3:], size=11, samples=8)  # imports
    for seed in range(args.repeats):
        for name, options in contenders.items():
            seconds, plane = timed(call, seed=seed, **options)
            indices = np.random.default_rng(seed).permutation(plane.loss.size)
            indices = indices if args.full else indices[:COMPARED]
            plain, truth = timed(plain_loop, model, batches, plane, indices)
            plain *= plane.loss.size / len(indices)
            results = {name: (seconds, plane.loss, None)}
            if name.endswith("`tolerance=0`)"):
                results["`loss-landscapes`"] = (*timed(pypi, model, batches, plane), None)
            elif seed == 0 or args.full:
                slow, _ = timed(call, seed=seed, fast=False, **options)
                results[name] = seconds, plane.loss, slow / seconds
            for label, (seconds, values, gain) in results.items():
                errors = np.abs(values.ravel()[indices] / truth - 1)
                yield label, Repeat(plain / seconds, seconds, plane, errors, gain)


def cells(repeats):
    middle = sorted(repeats, key=lambda repeat: repeat.ratio)[(len(repeats) - 1) // 2]
    gains = [repeat.without_shortcuts for repeat in repeats if repeat.without_shortcuts]
    errors, plane = np.concatenate([repeat.errors for repeat in repeats]), middle.plane
    return (
        f"{statistics.median(repeat.ratio for repeat in repeats):.3g}",
        f"{statistics.median(gains):.3g}" if gains else "",
        f"{middle.seconds:.2f}",
        f"{len(plane.x)}×{len(plane.y)}",
        f"{plane.measured.sum()}",
        "yes" if "subset of the samples" in plane.fast_paths else "no",
        f"{len(errors)}",
        f"{np.mean(errors <= 0.01):.1%}",
        f"{np.quantile(errors, 0.95):.2g}",
        f"{errors.max():.2g}",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default=DEBIAN)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--snapshots", type=int, default=40, choices=range(3, 41), metavar="3..40")
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--root", help="a folder that keeps the trained models for the next time")
    parser.add_argument("--every-point", action="store_true", help="in place of the default calls")
    parser.add_argument("--bf16", action="store_true", help="slow on CPUs without bf16 units")
    parser.add_argument("--full", action="store_true", help="measure all that is otherwise scaled")
    args = parser.parse_args()
    train = DataLoader(dataset(args.data, "train"), batch_size=128, shuffle=True)
    images, labels = dataset(args.data, "test")[:SAMPLES]
    batches = list(zip(images.split(args.batch_size), labels.split(args.batch_size), strict=True))
    recipe = tw.Recipe(epochs=args.epochs, lr=3e-3, schedule="warmup_cosine", clip=1.0)

    print(f"{torch.get_num_threads()} threads, torch {torch.__version__}. {NOTE}\n")
    print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
    for name in args.models:
        rows = defaultdict(list)
        with tempfile.TemporaryDirectory() as scratch:
            root = args.root or scratch
            run = tw.fit(MODELS[name], loss, train, recipe, root=root, progress=False)
            side = SIZE if args.full or name == "mlp" else SMALLER
            for label, repeat in compare(run, batches, side, args):
                rows[label].append(repeat)
        for label, repeats in rows.items():
            print(f"| {' | '.join([name, label, *cells(repeats)])} |", flush=True)


if __name__ == "__main__":
    main()
