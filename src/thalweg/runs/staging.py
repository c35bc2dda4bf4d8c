"""A reusable host buffer for the copy of a state that a background thread writes."""

import mmap
from typing import Any

import torch
from torch import Tensor

from thalweg.core.batches import cpu_copy, tensors
from thalweg.core.tensor_files import is_dense, map_distinct, view_of

_LEAST_BYTES = 2**20  # the allocator reuses smaller blocks by itself
_ALIGNMENT = 64


class Staging:
    """Copies each state into the same memory, which grows to hold the largest.

    Getting fresh pages from the system takes several times as long as filling them.
    """

    def __init__(self) -> None:
        self._memory: mmap.mmap | bytes = b""

    def copy(self, state: Any) -> Any:
        """Return what `cpu_copy` would, but with tied tensors tied. Valid until the next call."""
        distinct = {view_of(tensor): tensor for tensor in tensors(state) if is_dense(tensor)}
        size = sum(_room_for(tensor) for tensor in distinct.values() if _is_large(tensor))
        if size > len(self._memory):
            # A shared mapping, which is not copied on writing once DataLoader workers have forked.
            self._memory = mmap.mmap(-1, size)
        offset = 0

        def copied(leaf: Tensor) -> Any:
            nonlocal offset
            if not _is_large(leaf):
                return cpu_copy(leaf)
            place = torch.frombuffer(
                self._memory, dtype=leaf.dtype, count=leaf.numel(), offset=offset
            )
            offset += _room_for(leaf)
            return place.view(leaf.shape).copy_(leaf.detach())

        return map_distinct(copied, state, cpu_copy)

    def release(self) -> None:
        """Give the memory back, once the last copy is no longer used."""
        self._memory = b""


def _is_large(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, torch.nn.Parameter) and tensor.nbytes >= _LEAST_BYTES


def _room_for(tensor: Tensor) -> int:
    return tensor.nbytes + -tensor.nbytes % _ALIGNMENT
