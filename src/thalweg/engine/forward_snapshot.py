"""The start of a step, to which a second look at its batches goes back."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from thalweg.core.models import BufferBackup
from thalweg.core.seeding import RNGState, set_torch_state, torch_state


class ForwardSnapshot:
    """What a forward pass changes: the buffers, and the position of torch's generators."""

    def __init__(self, buffer_owners: list[nn.Module], device: torch.device) -> None:
        self._owners, self._device = buffer_owners, device
        self._buffers = BufferBackup(buffer_owners)
        self._randomness = torch_state(device)

    def restore_buffers(self) -> None:
        """Undo the forward passes since the mark."""
        self._buffers.restore()

    @contextmanager
    def revisited(self) -> Iterator[None]:
        """Run a block from the mark, with the same dropout, then come back to the present."""
        present = BufferBackup(self._owners)
        self._buffers.restore()
        try:
            with RNGState(self._device).preserved():
                set_torch_state(self._randomness, self._device)
                yield
        finally:
            present.restore()
