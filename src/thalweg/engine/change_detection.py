"""Telling cheaply whether a value has been replaced or changed in place."""

from collections import deque
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from thalweg.core import torch_compat

_BY_VALUE = (type(None), int, float, complex, str, bytes, np.generic, torch.device)
_CONTAINERS = (list, tuple, dict, set, deque)
# A whole dataset may hang on an attribute, so only its beginning is looked at.
_MOST_PARTS, _MOST_ENTRIES, _DEEPEST = 1000, 100, 8


class Watched:
    """A value as it is now.

    Attributes:
        parts: The value and what is in it. Holding them keeps their ids from being used again.
    """

    def __init__(self, value: Any) -> None:
        self.value, self.parts = value, parts_of(value)
        self._signature = [*map(_signature, self.parts)]

    def differs_from(self, value: Any) -> bool:
        """Compare with what has taken its place, which may be the same object."""
        return [*map(_signature, parts_of(value))] != self._signature


def parts_of(value: Any) -> list[Any]:
    """Return the value, and the items of its containers at any depth."""
    return [*islice(_walk(value, _DEEPEST), _MOST_PARTS)]


def items_of(container: Any) -> Iterator[Any]:
    """Yield what a container holds, keys included. Anything else holds nothing."""
    if isinstance(container, dict):
        return chain.from_iterable(container.items())
    return iter(container if isinstance(container, _CONTAINERS) else ())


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
    is_dense = part.layout is torch.strided and not (part.is_meta or part.is_quantized)
    entries = part.detach().flatten()[:_MOST_ENTRIES].tolist() if is_dense else None
    return id(part), torch_compat.write_count(part), repr(entries)
