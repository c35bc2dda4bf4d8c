"""What the step needs of a strategy, and what a strategy is built from."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor, nn

from thalweg.core.objective import Objective
from thalweg.core.scores import Score
from thalweg.engine.activation_checkpointing import ActivationCheckpointing
from thalweg.engine.amp.precision import MixedPrecision
from thalweg.engine.amp.scalers import Scaler
from thalweg.engine.optimizers import Optimizers
from thalweg.engine.state import StateRegistry
from thalweg.engine.unfreezing import Unfreezing
from thalweg.parallel.context import DistContext


class NoGradientError(ValueError):
    """The loss depends on no trainable parameter."""


@dataclass(frozen=True)
class Components:
    """What a strategy works with, besides the model."""

    objective: Objective
    optimizers: Optimizers
    unfreezing: Unfreezing
    precision: MixedPrecision
    scaler: Scaler
    state: StateRegistry
    ranks: DistContext
    checkpointing: ActivationCheckpointing | None


class Strategy(Protocol):
    """Turns a step's batches into their weighted mean gradient. All ranks call it together.

    Attributes:
        model: The module that the loss is given.
        works_alone: Whether one rank can make passes without the others, and without a trace.
    """

    model: nn.Module
    ranks: DistContext
    works_alone: bool

    def forward_backward(self, batches: Sequence[Any], *, wait: bool = True) -> list[Score]:
        """Compute the unscaled mean gradient, and return the scores of all ranks' batches.

        Args:
            wait: If false, a weight that is a tensor need not be read. Should it be 0 in one of
                several batches, that batch's score is returned, and the gradient is void.
        """

    def gradients(self) -> list[Tensor]:
        """Return this rank's tensors of that gradient."""

    def norm(self, grads: Sequence[Tensor]) -> Tensor:
        """Return the norm of the whole gradient, without waiting for the device."""

    def wide_norm(self, grads: Sequence[Tensor]) -> float:
        """Return the norm in float64, for finite entries whose squares overflow."""

    def zero_grad(self) -> None:
        """Drop the gradients, so that a parameter that gets none is not updated."""

    def abandon(self) -> None:
        """Drop the gradients, and forget a step that an error has cut short."""

    def loss(self, batches: Sequence[Any]) -> float:
        """Return the weighted mean loss, without a gradient."""

    # The passes one by one, for the trial pass and for the replay of a non-finite step.

    def computing(self) -> AbstractContextManager[None]:
        """Enclose one batch's `forward` and `backward`."""

    def forward(self, batch: Any) -> Score:
        """Move the batch to the device, and call the loss."""

    def scaled_loss(self, score: Score) -> Tensor:
        """Return the loss times its scale, or raise if training could not lower it."""

    def backward(self, score: Score, share: float | Tensor = 1.0) -> None:
        """Add `share` of the score's scaled gradient to the parameters' gradients."""

    def discard(self, batch: Any) -> None:
        """Remove what such passes on `batch` have left, apart from buffers."""

    def external_params(self, score: Score) -> set[Tensor]:
        """Return the trainable parameters behind a loss that are not the model's."""
