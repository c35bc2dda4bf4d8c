"""The snapshots of a training trajectory, from runs, files or state dicts, matched to a model."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from thalweg.core import models
from thalweg.core.batches import map_leaves
from thalweg.core.files import is_url
from thalweg.diagnostics.landscape import arrays
from thalweg.diagnostics.landscape.directions import movable
from thalweg.diagnostics.landscape.planes import PCA, Model, Series
from thalweg.diagnostics.model_state import overriding, unmerged
from thalweg.runs.record import FILE
from thalweg.runs.run import Run
from thalweg.runs.snapshots import FEWEST
from thalweg.weights.bits import has_value
from thalweg.weights.entries import OnDisk, read
from thalweg.weights.files import Tensors, Weights, read_weights
from thalweg.weights.references import MODEL
from thalweg.weights.series import find_checkpoints


class NoPlaneError(ValueError):
    """The snapshots or models do not span a plane."""


@dataclass(frozen=True)
class Snapshot:
    """A snapshot or a model, whose tensors are read when they are used.

    Attributes:
        name: The name of the run that it belongs to.
        origin: Changes whenever the weights do, and is cheap to digest.
    """

    weights: Weights
    step: int
    name: str
    origin: Any


def read_snapshot(source: Model, model: nn.Module, label: str, step: int, name: str) -> Snapshot:
    """Open one model's weights, for `detached` to finish. A run gives its last."""
    if isinstance(source, Run):
        final = source.path / MODEL
        if not (stored := [final] if final.is_file() else [*source.snapshots.values()]):
            raise NoPlaneError(f"Run {source.id} has neither final weights nor a snapshot yet.")
        source = stored[-1]
    if isinstance(source, nn.Module):
        with unmerged(source):
            state = models.weights_of(source)
            source = _unshared(state, source) if overriding(source) else state
    if isinstance(source, Mapping) and isinstance(model, arrays.Holder):
        source = arrays.as_tensors(source)
    weights = read_weights(source, model, label, strict=False)  # the session checks them
    return Snapshot(weights, step, name, _origin(source, weights))


def read_series(
    plane: PCA, model: nn.Module, name: str = "", fewest: int = FEWEST
) -> list[Snapshot]:
    """Open the snapshots within the plane's interval."""
    source = as_run_if_one(plane.source)
    sources, owner, hint = _sources(source)
    if interval := plane.steps or (plane.epochs and _steps_of(source, *plane.epochs)):
        sources = {step: s for step, s in sources.items() if interval[0] <= step <= interval[1]}
        hint = "Widen the interval, or name the steps to keep in tw.Snapshots."
    if len(sources) < fewest:
        within = f" in {title_of(plane)}" if interval else ""
        raise NoPlaneError(
            f"A PCA plane needs at least {fewest} snapshot{'s' * (fewest > 1)}, but {owner} has "
            f"{len(sources)}{within}. {hint}"
        )
    return [read_snapshot(s, model, f"along[{step}]", step, name) for step, s in sources.items()]


def detached(snapshots: Sequence[Snapshot], model: nn.Module) -> list[Snapshot]:
    """Return the snapshots with only the tensors that must be written into the model.

    A frozen parameter that has the model's value in all of them is left out of each. A tensor that
    shares memory with the model is copied.
    """
    all_weights = [snapshot.weights for snapshot in snapshots]

    def is_unchanged(name: str, parameter: Tensor) -> bool:
        if parameter.requires_grad or any(name in w.unchecked for w in all_weights):
            return False
        entries = {w.parameters.data[name] for w in all_weights}  # one, if it is in a run's base
        return all(has_value(parameter, read(entry)) for entry in entries)

    unchanged = {name for name, p in movable(model).items() if is_unchanged(name, p)}

    def of(snapshot: Snapshot) -> Snapshot:
        weights, origin = snapshot.weights, snapshot.origin
        changed = {n: entry for n, entry in weights.parameters.data.items() if n not in unchanged}
        parameters, buffers = map(Tensors, _unshared([changed, weights.buffers.data], model))
        if isinstance(origin, dict):
            origin = origin | dict(parameters | buffers)
        return replace(
            snapshot, weights=Weights(parameters, buffers, weights.unchecked), origin=origin
        )

    return [of(snapshot) for snapshot in snapshots]


def title_of(plane: PCA) -> str:
    """Name the plane's interval, if it has one."""
    unit, interval = ("steps", plane.steps) if plane.steps else ("epochs", plane.epochs)
    return f"{unit} {interval[0]} to {interval[1]}" if interval else ""


def as_run_if_one(source: Series) -> Series:
    """Open a run that is given by its folder or its URL."""
    if isinstance(source, str | os.PathLike) and (
        is_url(source) or (Path(source).expanduser() / FILE).is_file()
    ):
        return Run.open(source)
    return source


def _sources(source: Series) -> tuple[Mapping[int, Model], str, str]:
    """Return the snapshots by step, their owner's name, and a hint for when they are too few."""
    if isinstance(source, Run):
        hint = "They are taken while training: train afresh for more steps, with snapshots on."
        return source.snapshots, f"run {source.id}", hint
    if isinstance(source, str | os.PathLike):
        return find_checkpoints(source), os.fspath(source), "Give more checkpoints."
    if isinstance(source, list | tuple):
        return dict(enumerate(source)), "along", "Give more checkpoints."
    raise TypeError(
        "along must be None, a Run, a folder of checkpoints, a list of checkpoint paths or state "
        f"dicts, or one of tw.planes, got {type(source).__name__}."
    )


def _steps_of(source: Series, first: int, last: int) -> tuple[int, int]:
    """Return the steps at which epoch `first` starts and epoch `last` ends."""
    if not isinstance(source, Run):
        raise ValueError("Only a run knows its epochs. For checkpoints, give steps=(first, last).")
    history = source.history
    steps = history["step"][(history["epoch"] >= first) & (history["epoch"] <= last)]
    if not len(steps):
        reached = history["epoch"].max(initial=0)
        raise NoPlaneError(f"Run {source.id} has {reached} epochs, and so no epoch {first}.")
    return int(steps.min()) - 1, int(steps.max())


def _unshared(state: Any, model: nn.Module) -> Any:
    """Copy what shares memory with the model, since other weights will be written into that."""

    def memory(tensor: Tensor) -> int | None:  # a sparse tensor does not show it
        return tensor.untyped_storage().data_ptr() if tensor.layout is torch.strided else None

    own = set(map(memory, (*model.parameters(), *model.buffers())))

    def copied(leaf: Any) -> Any:
        shared = isinstance(leaf, Tensor) and memory(leaf) in own
        return leaf.detach().clone() if shared else leaf

    return map_leaves(copied, state, lambda leaf: isinstance(leaf, OnDisk))


def _origin(source: Any, weights: Weights) -> Any:
    if isinstance(source, Mapping):
        return dict(weights.parameters | weights.buffers)
    path = Path(source).expanduser().resolve()
    # An index names the shards beside it.
    folder = path.parent if path.suffix == ".json" else path
    found = [
        (file, file.stat()) for file in (sorted(folder.iterdir()) if folder.is_dir() else [path])
    ]
    return [(bytes(file), status.st_size, status.st_mtime_ns) for file, status in found]
