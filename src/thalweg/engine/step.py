"""The step on the device. It takes tensors and gives tensors, and reads no value on the host."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from thalweg.core.norms import global_norm
from thalweg.core.scores import Score
from thalweg.engine.clipping import as_clip, clip_on_device
from thalweg.engine.ema import WeightAverage
from thalweg.engine.nonfinite import running_statistics
from thalweg.engine.recipe import Recipe
from thalweg.engine.strategies.base import Components, Strategy

SQUARE_OVERFLOWS = 1e18  # in float32, with some room for sums of squares


@dataclass(frozen=True)
class StepTensors:
    """What a step has computed, still on the device.

    Attributes:
        norms: The gradient's, and then that of the running statistics if the model has any.
        refused: A scalar: 1 if the update was not made, else 0. None if none was tried.
    """

    scores: list[Score]
    norms: list[Tensor]
    refused: Tensor | None = None


class Step:
    """The passes, and an update that the device makes only if no number is near overflowing.

    Once the device has refused an update, it refuses all later ones until `resume` is called. So
    the host can queue steps without waiting, and still finds the weights that the bad step saw.

    Args:
        modules: The layers that may have running statistics.
        average: Follows each update that the device makes.
    """

    def __init__(
        self,
        strategy: Strategy,
        components: Components,
        recipe: Recipe,
        modules: list[nn.Module],
        average: WeightAverage | None,
    ) -> None:
        self._average = average
        optimizers = components.optimizers
        self._strategy, self._optimizers, self._clip = strategy, optimizers, as_clip(recipe.clip)
        self._needs_host = strategy.ranks.size > 1 or bool(
            recipe.spike_guard or components.objective.children
        )
        self._modules = [module for module in modules if running_statistics(module)]
        self._device = optimizers.parameters[0].device
        with torch.inference_mode(False):  # or no step could write to it
            self._halted = torch.zeros((), dtype=torch.float32, device=self._device)
        self._one = torch.ones_like(self._halted)
        largest = min(torch.finfo(parameter.dtype).max for parameter in optimizers.parameters)
        self._limit = min(SQUARE_OVERFLOWS, math.sqrt(largest))

    @property
    def can_guard(self) -> bool:
        """Whether the device can decide on the update by itself, as `guarded` needs."""
        return not self._needs_host and self._optimizers.can_skip_on_device

    def gradient(self, batches: Sequence[Any]) -> StepTensors:
        """Compute the gradient, and leave the update to the host."""
        scores = self._strategy.forward_backward(batches)
        return StepTensors(scores, self._norms(self._strategy.gradients()))

    def guarded(self, batches: Sequence[Any], lr: float | Tensor) -> StepTensors:
        """Compute the gradient, clip it and update. A refused update leaves it unclipped."""
        scores = self._strategy.forward_backward(batches, wait=False)
        grads = self._strategy.gradients()
        norms = self._norms(grads)
        if grads:
            is_healthy = self._is_healthy(scores, norms)
            torch.where(is_healthy, self._halted, self._one, out=self._halted)
        else:
            self._halted.fill_(1)
        if self._clip and grads:
            clip_on_device(self._clip, grads, norms[0], unless=self._halted)
        self._optimizers.set_lr(lr)
        self._optimizers.step(unless=self._halted)
        if self._average:
            self._average.update(unless=self._halted)
        return StepTensors(scores, norms, self._halted)

    def resume(self) -> None:
        """Let the device make updates again, after it has refused one."""
        self._halted.zero_()

    def statistics(self) -> list[Tensor]:
        """Return the running statistics, which can overflow under a finite loss."""
        return [tensor for module in self._modules for tensor in running_statistics(module)]

    def _norms(self, grads: list[Tensor]) -> list[Tensor]:
        statistics = self.statistics()
        return [self._strategy.norm(grads), *([global_norm(statistics)] if statistics else [])]

    def _is_healthy(self, scores: list[Score], norms: list[Tensor]) -> Tensor:
        """Tell whether every number is far from overflowing, and every weight is positive."""
        logs = [score.count.log() for score in scores if isinstance(score.count, Tensor)]
        numbers = [*norms, *(score.loss for score in scores), *logs]
        stacked = torch.stack(
            [n if n.device == self._device else n.to(self._device) for n in numbers]
        )
        largest: Tensor = torch.linalg.vector_norm(stacked, math.inf)  # NaN if any is
        return largest < self._limit
