"""A step between its start on the device and the host's reading of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from thalweg.core.batches import map_leaves
from thalweg.core.scores import HostCopy
from thalweg.engine.state import ForwardSnapshot, Restore


@dataclass(kw_only=True)
class Attempt:
    """All that the host needs to report a step, or to undo it and start it again.

    Attributes:
        numbers: The scores. Its extra scalars are the `norms` and `refused` of `StepTensors`.
        reseed: Puts the random streams back at the step's start. None if it will not be repeated.
        restore_optimizers: Removes the traces of a refused update. None if the host updates.
    """

    step: int
    batches: Sequence[Any]
    lr: float
    scale: float
    start: ForwardSnapshot
    numbers: HostCopy
    reseed: Callable[[], None] | None
    restore_optimizers: Restore | None

    @property
    def is_guarded(self) -> bool:
        return self.restore_optimizers is not None

    @cached_property
    def was_refused(self) -> bool:
        """Whether the device was to make the update, and did not. Waits for the step."""
        return self.is_guarded and bool(self.numbers.extra()[-1])

    @property
    def norms(self) -> list[float]:
        return self.numbers.extra()[: -1 if self.is_guarded else None]


def untouched_copy(batches: Sequence[Any], device: torch.device) -> Sequence[Any]:
    """Copy what a loss on `device` could change in place. The other tensors reach it as copies."""

    def copied(leaf: Any) -> Any:
        return leaf.clone() if isinstance(leaf, Tensor) and leaf.device == device else leaf

    return [map_leaves(copied, batch) for batch in batches]
