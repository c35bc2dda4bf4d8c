"""After an out-of-memory error, finding the batch size that fits."""

import gc
import re
import traceback
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from thalweg.core import torch_compat
from thalweg.core.batches import clone, rows_of, sample_count, tensors
from thalweg.engine.optimizers import Optimizers
from thalweg.engine.state import ForwardSnapshot, StateRegistry
from thalweg.engine.strategies.base import Strategy

_ALLOCATOR_WORDS = re.compile(r"out of memory|can't allocate memory|not enough memory")
_OTHER_WAYS = 'Recipe(activation_checkpointing=[...]), precision="bf16" or fit(shard=True)'


def is_out_of_memory(error: BaseException) -> bool:
    """Tell an allocator's refusal, on any kind of device."""
    is_worded_so = isinstance(error, RuntimeError) and _ALLOCATOR_WORDS.search(str(error))
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or bool(is_worded_so)


@dataclass(frozen=True)
class BatchSizeSearch:
    """Tries equal parts of a batch, the largest first, and leaves no trace."""

    strategy: Strategy
    optimizers: Optimizers
    state: StateRegistry

    def advise(self, error: BaseException, batches: Sequence[Any], accumulate: int) -> None:
        """Add a note to `error` on which `accumulate` gives the same step in less memory."""
        traceback.clear_frames(error.__traceback__)  # they hold the failed pass's activations
        advice = (
            f"Halve the batch size and set Recipe(accumulate={2 * accumulate}), which gives the "
            f"same step; whether that fits was not tried. Or use {_OTHER_WAYS}."
        )
        largest = max(batches, key=lambda batch: sum(t.numel() for t in tensors(batch)))
        if self.strategy.works_alone and rows_of(largest, slice(1)) is not None:
            with suppress(Exception):  # the loss may be unable to take a part of its batch
                advice = self._tried(largest, accumulate)
        error.add_note(advice)

    def _tried(self, batch: Any, accumulate: int) -> str:
        size, ranks = sample_count(batch) or 1, self.strategy.ranks.size
        for parts in range(2, size + 1):
            if size % parts == 0 and self._fits(rows_of(batch, slice(size // parts))):
                smaller = size // parts * ranks
                return (
                    f"A batch of {smaller} samples fits where {size * ranks} did not. For the same "
                    f"step, use batch_size={smaller} with Recipe(accumulate={parts * accumulate})."
                )
        return f"Even one sample does not fit, so accumulating cannot help. Use {_OTHER_WAYS}."

    def _fits(self, batch: Any) -> bool:
        self.strategy.zero_grad()
        gc.collect()
        try:
            self._make_passes(batch)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            return False
        return True

    def _make_passes(self, batch: Any) -> None:
        """Run both passes, with memory reserved for a gradient and for Adam's future moments."""
        strategy, parameters = self.strategy, self.optimizers.parameters
        copies = 1 if self.optimizers.moments() else 3
        reserved = [torch.empty_like(p) for p in parameters for _ in range(copies)]
        with ForwardSnapshot(self.state).revisited(), torch_compat.eagerly(), strategy.computing():
            loss = strategy.forward(clone(batch)).loss
            # Not `backward`, whose hooks would have DDP wait for the other ranks.
            torch.autograd.grad(loss, [p for p in parameters if p.requires_grad], allow_unused=True)
        reserved.clear()
