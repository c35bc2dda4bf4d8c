"""Guessing which of a model's tensors will not change, and so are worth storing once.

A wrong guess only costs disk: each tensor is compared with the base whenever it is stored.
"""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from thalweg.core import models
from thalweg.runs.content_index import checksum_of, is_referable

_LEAST_BYTES = 2**14  # for less, self-contained files are worth more than the space


def referable_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Return the parameters and buffers that a base could hold."""
    named = models.parameters_of(model) | models.buffers_of(model)
    return {name: tensor for name, tensor in named.items() if is_referable(tensor)}


def presumed_constant(model: nn.Module) -> dict[str, Tensor]:
    """Return the frozen parameters and the buffers, unless there is little to gain."""
    tensors = referable_tensors(model)
    untrained = {name: tensor for name, tensor in tensors.items() if not tensor.requires_grad}
    # Most buffers change, so they make a base by themselves only if they are most of the model.
    frozen = (tensor for tensor in untrained.values() if isinstance(tensor, nn.Parameter))
    is_worthwhile = bytes_in(frozen) >= _LEAST_BYTES or _is_most(untrained, tensors)
    return untrained if is_worthwhile else {}


class UnchangedTensors:
    """Finds tensors that stay as they are without being frozen, as under `no_grad` or an lr of 0.

    Args:
        tensors: Those to watch, as they are now.
    """

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        watched = tensors if bytes_in(tensors.values()) >= _LEAST_BYTES else {}
        self._checksums = {name: checksum_of(tensor) for name, tensor in watched.items()}

    def __len__(self) -> int:
        return len(self._checksums)

    def in_model(self, model: nn.Module) -> dict[str, Tensor]:
        """Return the unchanged tensors, if they are most but not all of the watched ones."""
        watched = {n: t for n, t in referable_tensors(model).items() if n in self._checksums}
        same = {n: t for n, t in watched.items() if checksum_of(t) == self._checksums[n]}
        return same if len(same) < len(watched) and _is_most(same, watched) else {}


def bytes_in(values: Iterable[object]) -> int:
    """Return the bytes that a file needs for the tensors among these."""
    total = 0
    for value in values:
        if isinstance(value, Tensor) and value.layout is torch.strided:
            total += value.nbytes
        elif isinstance(value, Tensor):
            entries = value.to_sparse_coo().coalesce()
            total += entries.indices().nbytes + entries.values().nbytes
    return total


def _is_most(part: Mapping[str, Tensor], whole: Mapping[str, Tensor]) -> bool:
    return bytes_in(part.values()) >= max(_LEAST_BYTES, bytes_in(whole.values()) / 2)
