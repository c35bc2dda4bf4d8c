"""The file of a diagnostic's result, such as a landscape or a spectrum."""

import dataclasses
import math
import mmap
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from thalweg.core import tensor_files
from thalweg.core.batches import children, map_leaves
from thalweg.core.checks import too_new

_FOLDED = "expanded"
_LARGE = 2**14  # entries


@dataclass(frozen=True, eq=False, repr=False)
class SavedResult:
    """A result whose fields go into a file."""

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write everything to one safetensors file, and return its path."""
        target = Path(path).expanduser()
        fields = map_leaves(_folded, vars(self))
        version = {f"{type(self).__name__.lower()}_format": _format_of(fields)}
        tensor_files.save(version | fields, target)
        return target

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read what `save` wrote."""
        content, noun = tensor_files.load(Path(path).expanduser()), cls.__name__.lower()
        version = content.get(f"{noun}_format") if isinstance(content, dict) else None
        if not isinstance(version, int):
            one = f"{'an' if noun[0] in 'aeiou' else 'a'} {noun}"
            raise ValueError(f"{path} is not {one}. Give a file from {cls.__name__}.save.")
        if version > (known := _format_of(content)):
            raise too_new(path, version, known)
        content = map_leaves(_unfolded, content, _is_folded)
        names = {entry.name for entry in dataclasses.fields(cls)}
        try:
            return cls(**{name: content[name] for name in names & content.keys()})
        except TypeError as error:  # a field without a default is missing
            raise ValueError(f"{path} is damaged: {error}") from None


def untouched_zeros(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Return zeros that take no memory until they are written. Torch's own take it at once."""
    if (count := math.prod(shape)) < _LARGE:
        return torch.zeros(shape, dtype=dtype, device="cpu")
    memory = mmap.mmap(-1, count * dtype.itemsize, access=mmap.ACCESS_COPY)
    return torch.frombuffer(memory, dtype=dtype).view(*shape)


def _format_of(stored: Any) -> int:
    """Return 2 if a tensor is folded, and else 1, which more releases can open."""
    return 2 if _is_folded(stored) else max(map(_format_of, children(stored) or ()), default=1)


def _folded(leaf: Any) -> Any:
    """Replace a large tensor of zeros, as for a frozen weight, by one 0 and the shape."""
    if tensor_files.is_dense(leaf) and leaf.numel() >= _LARGE and not leaf.count_nonzero():
        return {_FOLDED: (leaf.new_zeros(()), tuple(leaf.shape))}
    return leaf


def _is_folded(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get(_FOLDED), tuple)


def _unfolded(leaf: Any) -> Any:
    if not _is_folded(leaf):
        return leaf
    zero, shape = leaf[_FOLDED]
    return untouched_zeros(shape, zero.dtype)
