"""Batches: tensors inside any nesting of the usual containers."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from thalweg.core.registry import REGISTERED

Flatten = Callable[[Any], Iterable[Any]]
Rebuild = Callable[[Any, list[Any]], Any]

_CONTAINERS: dict[type, tuple[Flatten, Rebuild]] = REGISTERED.setdefault("batch type", {})


@dataclasses.dataclass(frozen=True)
class PaddingBatch:
    """Another rank's batch, on which a rank without samples keeps in step. It has no weight."""

    batch: Any


def register_batch_type(kind: type, flatten: Flatten, rebuild: Rebuild) -> None:
    """Let Thalweg move, count, copy and check the tensors in a container of your own.

    Lists, tuples, mappings and dataclasses need no registering.

    Args:
        flatten: Returns the things in a container, which may be containers themselves.
        rebuild: `rebuild(container, things)` returns a new one like it, with these in it.
    """
    if not (isinstance(kind, type) and callable(flatten) and callable(rebuild)):
        raise TypeError(f"register_batch_type takes a class and two functions, got {kind!r}.")
    if kind in _CONTAINERS or kind in (list, tuple, dict, Tensor):
        raise ValueError(f"The batch type {kind.__qualname__} is registered already.")
    _CONTAINERS[kind] = flatten, rebuild


def leaves(batch: Any) -> Iterator[Any]:
    """Yield everything in `batch` that is not itself a container, in order."""
    if registered := _registered(batch):
        batch = list(registered[0](batch))
    elif isinstance(batch, Mapping):
        batch = list(batch.values())
    elif _is_record(batch):
        batch = [getattr(batch, field.name) for field in dataclasses.fields(batch)]
    if isinstance(batch, list | tuple):
        for item in batch:
            yield from leaves(item)
    else:
        yield batch


def tensors(batch: Any) -> Iterator[Tensor]:
    """Yield the tensors in `batch`, in order."""
    return (leaf for leaf in leaves(batch) if isinstance(leaf, Tensor))


def map_leaves(
    function: Callable[[Any], Any], batch: Any, is_leaf: Callable[[Any], bool] | None = None
) -> Any:
    """Return new containers of the same types, holding `function` of each leaf.

    Args:
        is_leaf: Tells the containers that `function` takes whole.
    """
    if isinstance(batch, Tensor | PackedSequence) or (is_leaf and is_leaf(batch)):
        return function(batch)
    if registered := _registered(batch):
        flatten, rebuild = registered
        return rebuild(batch, [map_leaves(function, item, is_leaf) for item in flatten(batch)])
    if isinstance(batch, list | tuple):
        items = [map_leaves(function, item, is_leaf) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    if isinstance(batch, Mapping):
        mapped = copy.copy(batch) if isinstance(batch, MutableMapping) else {}
        for key, value in batch.items():
            mapped[key] = map_leaves(function, value, is_leaf)
        return mapped
    if _is_record(batch):
        record = copy.copy(batch)
        for field in dataclasses.fields(batch):
            value = map_leaves(function, getattr(batch, field.name), is_leaf)
            object.__setattr__(record, field.name, value)  # it may be frozen
        return record
    return function(batch)


def to_device(batch: Any, device: torch.device) -> Any:
    """Move every leaf that has a `to` method."""

    def move(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.to(device, non_blocking=device.type == "cuda")
        return leaf.to(device) if callable(getattr(leaf, "to", None)) else leaf

    return map_leaves(move, batch)


def clone(batch: Any) -> Any:
    """Return a batch that in-place operations can change without harm to this one."""
    return map_leaves(lambda leaf: leaf.clone() if isinstance(leaf, Tensor) else leaf, batch)


def cpu_copy(state: Any) -> Any:
    """Return a copy in the CPU's memory that shares no tensor or array with `state`."""

    def copied(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.detach().to("cpu", copy=True)
        return leaf.copy() if isinstance(leaf, np.ndarray | set) else leaf

    return map_leaves(copied, state)


def sample_count(batch: Any) -> int | None:
    """Return the first dimension of the first tensor, or None if the batch does not say.

    Without tensors, an array's first dimension or the length of a list of texts will do.
    """
    for kind in (Tensor, np.ndarray):
        for leaf in leaves(batch):
            if isinstance(leaf, kind):
                return int(leaf.shape[0]) if leaf.ndim else 1
    return len(batch) if is_texts(batch) else None


def rows_of(batch: Any, rows: slice) -> Any | None:
    """Return some of a batch's samples, or None unless each part has a row for every sample."""
    size, misfits = sample_count(batch), []

    def cut(leaf: Any) -> Any:
        is_array = isinstance(leaf, Tensor | np.ndarray) and leaf.ndim > 0
        if (is_array or is_texts(leaf)) and len(leaf) == size:
            return leaf[rows]
        misfits.append(leaf)
        return leaf

    part = map_leaves(cut, batch, is_texts)
    return part if size is not None and all(leaf is None for leaf in misfits) else None


def is_texts(value: Any) -> bool:
    """Tell a list of texts, which is what collating makes of a text in each sample."""
    return isinstance(value, list | tuple) and all(isinstance(item, str) for item in value)


def _registered(value: Any) -> tuple[Flatten, Rebuild] | None:
    if not _CONTAINERS:
        return None
    return next((_CONTAINERS[kind] for kind in type(value).__mro__ if kind in _CONTAINERS), None)


def _is_record(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)
