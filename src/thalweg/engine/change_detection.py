"""Telling cheaply whether a value has been replaced or changed in place, and undoing that."""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from thalweg.core import models, torch_compat
from thalweg.core.backups import refill
from thalweg.core.fingerprint.bulk import byte_tensor

_BY_VALUE = (type(None), int, float, complex, str, bytes, np.generic, torch.device)
_CONTAINERS = (list, tuple, dict, set, deque)
# A whole dataset may hang on an attribute, so only its beginning is looked at.
_MOST_PARTS, _MOST_ENTRIES, _DEEPEST = 1000, 100, 8


class Watched:
    """Remembers a value as it is now, to tell later whether it has changed.

    Attributes:
        parts: The value and what is in it. Holding them keeps their ids from being used again.
    """

    def __init__(self, value: Any) -> None:
        self.value, self.parts = value, parts_of(value)
        self._signature = [*map(_signature, self.parts)]

    def differs_from(self, value: Any) -> bool:
        """Compare with what has taken its place, which may be the same object."""
        return [*map(_signature, parts_of(value))] != self._signature


class Contents:
    """Copies of what these containers, arrays and tensors hold, to undo changes in place."""

    def __init__(self, values: Iterable[Any], *, on_cpu: bool = False) -> None:
        self._containers: list[tuple[Any, Any]] = []
        self._arrays: list[tuple[np.ndarray, np.ndarray]] = []
        self._tensors: list[tuple[Watched, Tensor]] = []
        for value in values:
            if isinstance(value, list | dict | set | deque):
                content = {**value} if isinstance(value, dict) else [*value]
                self._containers.append((value, content))
            elif isinstance(value, np.ndarray) and value.flags.writeable:
                self._arrays.append((value, value.copy()))
            elif type(value) is Tensor and not value.is_meta:
                saved = value.detach().to("cpu" if on_cpu else None, copy=True)
                self._tensors.append((Watched(value), saved))

    def restore(self) -> None:
        """Write back only what has changed, since the rest may be read-only."""
        for container, content in self._containers:
            if [*map(id, items_of(container))] != [*map(id, items_of(content))]:
                refill(container, content)
        for array, entries in self._arrays:
            if array.tobytes() != entries.tobytes():
                array[...] = entries
        for watched, saved in self._tensors:
            tensor = watched.value
            has_changed = is_dense(tensor) and not have_same_bits(tensor, saved)
            if has_changed or watched.differs_from(tensor):
                models.overwrite(tensor, saved)


def parts_of(value: Any) -> list[Any]:
    """Return the value, and the items of its containers at any depth."""
    return [*islice(_walk(value, _DEEPEST), _MOST_PARTS)]


def items_of(container: Any) -> Iterator[Any]:
    """Yield what a container holds, keys included. Anything else holds nothing."""
    if isinstance(container, dict):
        return chain.from_iterable(container.items())
    return iter(container if isinstance(container, _CONTAINERS) else ())


def have_same_bits(first: Tensor, second: Tensor) -> bool:
    """Compare dense tensors of any dtype, such that NaN equals itself."""
    return torch.equal(byte_tensor(first), byte_tensor(second).to(first.device))


def is_dense(value: Any) -> bool:
    """Tell a plain tensor whose entries can be read."""
    is_strided = type(value) is Tensor and value.layout is torch.strided
    return is_strided and not (value.is_meta or value.is_quantized)


def _walk(value: Any, depth: int) -> Iterator[Any]:
    yield value
    for item in items_of(value) if depth else ():
        yield from _walk(item, depth - 1)


def _signature(part: Any) -> object:
    if isinstance(part, _BY_VALUE):
        return repr(part)
    if isinstance(part, _CONTAINERS):
        return len(part)
    if isinstance(part, np.ndarray):
        return id(part), part.flat[: _MOST_ENTRIES**2].tobytes()
    if type(part) is not Tensor or part.is_inference():
        return id(part)
    # Torch does not count writes through `.data`.
    entries = part.detach().flatten()[:_MOST_ENTRIES].tolist() if is_dense(part) else None
    return id(part), torch_compat.write_count(part), repr(entries)
