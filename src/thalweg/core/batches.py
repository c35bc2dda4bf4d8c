"""Batches: tensors inside any nesting of the usual containers."""

import copy
import dataclasses
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from thalweg.core.registry import REGISTERED

Flatten = Callable[[Any], Iterable[Any]]
Rebuild = Callable[[Any, list[Any]], Any]

_CONTAINERS: dict[type, tuple[Flatten, Rebuild]] = REGISTERED.setdefault("batch type", {})
# Told at once, since a checkpoint has over a thousand in the states of Python's generators.
_SCALARS = frozenset({int, float, bool, str, type(None)})


@dataclasses.dataclass(frozen=True)
class PaddingBatch:
    """Another rank's batch, on which a rank without samples keeps in step. It has no weight."""

    batch: Any


class Layout(NamedTuple):
    """How a batch holds its samples.

    Attributes:
        samples: Their number, or None if the batch does not say.
        kind: "rows" if each tensor has a row for each, and "uneven" if the tensors disagree.
            "lists" if they may be listed one by one, as images of unequal sizes are. "ragged" if
            they are joined end to end, as packed sequences and graphs are.
    """

    samples: int | None
    kind: Literal["rows", "uneven", "lists", "ragged"]


def register_batch_type(kind: type, flatten: Flatten, rebuild: Rebuild) -> None:
    """Let Thalweg move, count, copy and check the tensors in a container of your own.

    Lists, tuples, mappings, dataclasses and PyTorch Geometric's graphs need no registering.

    Args:
        flatten: Returns the things in a container, which may be containers themselves.
        rebuild: `rebuild(container, things)` returns a new one like it, with these in it.
    """
    if not (isinstance(kind, type) and callable(flatten) and callable(rebuild)):
        raise TypeError(f"register_batch_type takes a class and two functions, got {kind!r}.")
    if kind in _CONTAINERS or kind in (list, tuple, dict, Tensor):
        raise ValueError(f"The batch type {kind.__qualname__} is registered already.")
    _CONTAINERS[kind] = flatten, rebuild


def children(value: Any) -> Iterable[Any] | None:
    """Return the things in a container, or None for anything else."""
    if type(value) is Tensor or type(value) in _SCALARS:
        return None
    if registered := _registered(value):
        return registered[0](value)
    if isinstance(value, list | tuple):
        return value
    if isinstance(value, Mapping):
        return list(value.values())
    if _is_record(value):
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    if _is_graph(value):
        return [part for store in value.stores for part in store.values()]
    return None


def leaves(batch: Any) -> Iterator[Any]:
    """Yield everything in `batch` that is not itself a container, in order."""
    if (parts := children(batch)) is None:
        yield batch
    else:
        for part in parts:
            yield from leaves(part)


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
    if type(batch) in _SCALARS or isinstance(batch, Tensor | PackedSequence):
        return function(batch)
    if is_leaf and is_leaf(batch):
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
    if _is_graph(batch):
        graph = copy.copy(batch)  # which has stores of its own
        for store in graph.stores:
            for key, value in list(store.items()):
                store[key] = map_leaves(function, value, is_leaf)
        return graph
    return function(batch)


def to_device(batch: Any, device: torch.device) -> Any:
    """Move every leaf that has a `to` method."""

    def move(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            if device.type == "mps" and leaf.dtype in (torch.float64, torch.complex128):
                raise TypeError(
                    f"A batch holds a tensor of {leaf.dtype}, which MPS lacks. Convert it to "
                    'float32 in the dataset, or pass devices="cpu".'
                )
            return leaf.to(device, non_blocking=device.type == "cuda")
        return leaf.to(device) if callable(getattr(leaf, "to", None)) else leaf

    return map_leaves(move, batch)


def clone(batch: Any) -> Any:
    """Return a batch that in-place operations can change without harm to this one."""

    def cloned(leaf: Any) -> Any:
        if isinstance(leaf, PackedSequence):
            return PackedSequence(leaf.data.clone(), *leaf[1:])
        return leaf.clone() if isinstance(leaf, Tensor) else leaf

    return map_leaves(cloned, batch)


def cpu_copy(state: Any) -> Any:
    """Return a copy in the CPU's memory that shares no tensor or array with `state`."""

    def copied(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.detach().to("cpu", copy=True)
        if isinstance(leaf, PackedSequence):
            return PackedSequence(*map(copied, leaf))
        return leaf.copy() if isinstance(leaf, np.ndarray | set) else leaf

    return map_leaves(copied, state)


def sample_count(batch: Any) -> int | None:
    """Return how many rows, listed samples, sequences or graphs a batch holds, if it says."""
    return len(batch) if is_lazy_view(batch) else layout_of(batch).samples


def first_rows(batch: Any) -> int | None:
    """Return the first dimension of the first tensor, or else of an array or a list of texts."""
    for kind in (Tensor, np.ndarray):
        for leaf in leaves(batch):
            if isinstance(leaf, kind):
                return int(leaf.shape[0]) if leaf.ndim else 1
    return len(batch) if is_texts(batch) else None


def layout_of(batch: Any) -> Layout:
    """Find how a batch holds its samples, from its containers and shapes alone."""
    if type(batch) in (list, tuple, dict):  # most batches, and at every step
        parts = batch.values() if type(batch) is dict else batch
        sizes = {part.shape[0] if type(part) is Tensor and part.ndim else None for part in parts}
        if len(sizes) == 1 and None not in sizes:
            return Layout(sizes.pop(), "rows")
    columns = _columns(batch)
    for column in columns:
        if (joined := _joined_in(column)) is not None:
            return Layout(joined, "ragged")
    if any(map(_is_graph, columns)):
        return Layout(first_rows([c for c in columns if not _is_graph(c)]) or 1, "ragged")
    if listed := _listed(columns):
        return listed
    found = [tensor for tensor in tensors(batch) if tensor.ndim]
    if len({tensor.size(0) for tensor in found}) <= 1:
        return Layout(first_rows(batch), "rows")
    return Layout(first_rows(batch), "ragged" if any(map(_is_edges, found)) else "uneven")


def rows_of(batch: Any, rows: slice) -> Any | None:
    """Return some of a batch's samples, or None unless each part has a row for every sample."""
    if is_lazy_view(batch):
        return batch[rows]
    (size, kind), misfits = layout_of(batch), []
    columns = _columns(batch) if kind == "lists" else []
    lists = {id(column) for column in columns if _is_list(column) and len(column) == size}

    def is_column(value: Any) -> bool:
        return is_texts(value) or id(value) in lists

    def cut(leaf: Any) -> Any:
        is_array = isinstance(leaf, Tensor | np.ndarray) and leaf.ndim > 0
        if (is_array or is_column(leaf)) and len(leaf) == size:
            return leaf[rows]
        misfits.append(leaf)
        return leaf

    if size is None or kind == "ragged":
        return None
    part = map_leaves(cut, batch, is_column)
    return part if all(leaf is None for leaf in misfits) else None


def joined_rows(parts: Sequence[Any]) -> Any | None:
    """Return the batch that `rows_of` would cut into these, or None if they do not fit together."""
    columns = [[*leaves(part)] for part in parts]
    are_tensors = all(isinstance(leaf, Tensor) and leaf.ndim for own in columns for leaf in own)
    if not are_tensors or any(layout_of(part).kind != "rows" for part in parts):
        return None
    if len({tuple(leaf.shape[1:] for leaf in own) for own in columns}) > 1:
        return None
    joined = map(torch.cat, zip(*columns, strict=True))
    return map_leaves(lambda leaf: next(joined), parts[0])


def is_texts(value: Any) -> bool:
    """Tell a list of texts, which is what collating makes of a text in each sample."""
    return isinstance(value, list | tuple) and all(isinstance(item, str) for item in value)


def is_lazy_view(value: Any) -> bool:
    """Tell a batch of AnnData's `AnnLoader`, which reads its rows when the loss asks for them."""
    module = sys.modules.get("anndata.experimental.multi_files._anncollection")
    return isinstance(value, getattr(module, "AnnCollectionView", ()))


def _columns(batch: Any) -> list[Any]:
    """Take a batch apart, down to its tensors, its graphs and its lists of like things."""

    def within(value: Any) -> list[Any]:
        is_whole = _joined_in(value) is not None or _is_graph(value) or _is_uniform(value)
        parts = None if is_whole else children(value)
        return [value] if parts is None else [column for part in parts for column in within(part)]

    # At the top, like tensors are inputs and targets, and like lists are a column each.
    if _is_uniform(batch) and (children(batch[0]) is None or _is_uniform(batch[0])):
        return [column for part in batch for column in within(part)]
    return within(batch)


def _listed(columns: list[Any]) -> Layout | None:
    """Return the layout of a batch whose lists may have an entry for each sample."""
    lists = [c for c in columns if _is_list(c) and _arrays(c)]
    others = [c for c in columns if (len(c) and not _arrays(c) if _is_list(c) else _has_rows(c))]
    if not lists or len({len(column) for column in (*lists, *others)}) > 1:
        return None
    length, arrays = len(lists[0]), _arrays(lists)
    shapes = {array.shape[:1] for array in arrays}
    are_images = all(array.ndim == 3 and len(array) in (1, 3) for array in arrays)
    if others:  # if all sizes agree, the lists are several views of each sample, or it is all one
        return None if shapes == {(length,)} and not are_images else Layout(length, "lists")
    are_pairs = type(lists[0]) is list and type(lists[0][0]) is tuple  # collating makes lists
    are_samples = len(shapes) > 1 or shapes == {()} or are_images or are_pairs
    return Layout(length if are_samples else len(arrays[0]), "lists")


def _joined_in(value: Any) -> int | None:
    """Count the sequences in a packed batch, or the graphs in a batch of graphs."""
    if isinstance(value, PackedSequence):
        return int(value.batch_sizes.numpy()[0])  # always in the CPU's memory
    count = (
        value.get("num_graphs") if isinstance(value, dict) else getattr(value, "num_graphs", None)
    )
    return count if isinstance(count, int) else None


def _is_edges(tensor: Tensor) -> bool:
    is_index = tensor.dtype is torch.int64 and tensor.ndim == 2 and len(tensor) == 2
    return is_index or tensor.layout is not torch.strided


def _is_uniform(value: Any) -> bool:
    """Tell a list whose entries differ only in their sizes and values."""
    if not _is_list(value) or not value or _joined_in(value[0]) is not None:
        return False
    return len({_outline(item) for item in value}) == 1


def _outline(value: Any) -> object:
    if isinstance(value, Tensor | np.ndarray):
        return value.ndim, value.dtype
    is_open = not isinstance(value, Mapping) and not _is_graph(value)
    parts = children(value) if is_open else None
    return type(value), frozenset(map(_outline, parts or ()))


def _arrays(value: Any) -> list[Any]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, Tensor | np.ndarray)]


def _has_rows(value: Any) -> bool:
    return isinstance(value, Tensor | np.ndarray) and value.ndim > 0


def _is_list(value: Any) -> bool:
    return type(value) in (list, tuple)


def _is_graph(value: Any) -> bool:
    module = sys.modules.get("torch_geometric.data.data")
    return isinstance(value, getattr(module, "BaseData", ()))


def _registered(value: Any) -> tuple[Flatten, Rebuild] | None:
    if not _CONTAINERS:
        return None
    return next((_CONTAINERS[kind] for kind in type(value).__mro__ if kind in _CONTAINERS), None)


def _is_record(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)
