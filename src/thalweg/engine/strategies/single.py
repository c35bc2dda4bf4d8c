"""From a step's batches to their mean gradient."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from thalweg.core import models
from thalweg.core.batches import PaddingBatch, to_device
from thalweg.core.norms import densify, global_norm, gradients_of, wide_norm
from thalweg.core.objective import Objective, Score, means_and_floats, pooled
from thalweg.core.torch_compat import foreach
from thalweg.engine.amp.precision import MixedPrecision
from thalweg.engine.amp.scalers import Scaler
from thalweg.optim.noisy import DPSGD
from thalweg.optim.per_example import check_separable, differentiate
from thalweg.parallel.context import DistContext


class NoGradientError(ValueError):
    """No trainable parameter is behind the loss."""


@dataclass(frozen=True)
class Parts:
    """What the passes work with, besides the model."""

    objective: Objective
    optimizer: Optimizer
    precision: MixedPrecision
    scaler: Scaler
    buffer_owners: list[nn.Module]
    ranks: DistContext


class SingleDevice:
    """The forward and backward passes, in the recipe's precision and under its loss scale."""

    def __init__(self, model: nn.Module, parts: Parts) -> None:
        self.model, self.ranks = model, parts.ranks
        self._objective, self._optimizer = parts.objective, parts.optimizer
        self._precision, self._scaler = parts.precision, parts.scaler
        self._device = models.device_of(model)
        self._parameters = models.optimized_by(parts.optimizer)
        self._buffer_owners = parts.buffer_owners

    @contextmanager
    def computing(self) -> Iterator[None]:
        """Enclose one batch's `score` and `backward`."""
        with torch.enable_grad(), self._precision, self._scaler.marking():
            yield

    def score(self, batch: Any) -> Score:
        """Run the forward pass."""
        return self._objective(self.model, to_device(batch, self._device))

    def check(self, score: Score) -> Tensor:
        """Refuse a loss that training could not lower, and return it scaled."""
        if not score.loss.requires_grad:
            raise NoGradientError(
                "The loss does not depend on any trainable parameter. Compute it from the model's "
                "output, without .item(), .detach() or torch.no_grad()."
            )
        return self._scaler.scale(score.loss)

    def backward(self, score: Score, share: float = 1.0) -> None:
        """Add `share` of the score's scaled gradient to the parameters'."""
        # A weight that is still on the device is not waited for: the step's end will tell.
        if (isinstance(score.count, Tensor) and score.loss.requires_grad) or score.weight > 0:
            scaled = self.check(score)
            self._precision.backward(scaled if share == 1 else scaled * share)

    def gradients(self, batches: Sequence[Any]) -> tuple[list[Score], list[Tensor]]:
        """Return the scores, and their unscaled, weighted mean gradient."""
        self.clear()
        if len(batches) == 1:
            with self.computing():
                self.backward(score := self.score(batches[0]))
            return [score.detach()], self._unscaled()

        scores: list[Score] = []
        total = 0.0
        for batch in batches:
            buffers = models.BufferBackup(self._buffer_owners)
            with self.computing():
                if (score := self.score(batch)).weight == 0:
                    buffers.restore()
                    continue
                scores.append(score.detach())
                # The total weight is known only at the end, so keep the gradient a running mean.
                total += score.weight
                if len(scores) > 1:
                    self._multiply(1 - score.weight / total)
                self.backward(score, score.weight / total)
        return scores, self._unscaled()

    def loss(self, batches: Sequence[Any]) -> float:
        """Return the weighted mean loss, without a gradient."""
        with torch.no_grad(), self._precision:
            return mean_loss(pooled([*map(self.score, batches)], self.ranks.gather))

    def norm(self, grads: Sequence[Tensor]) -> Tensor:
        """Return the norm of the whole gradient, without waiting for the device."""
        return global_norm(grads)

    def wide_norm(self, grads: Sequence[Tensor]) -> float:
        """Return the same in float64, for finite entries whose squares overflow."""
        return wide_norm(grads)

    def external_params(self, score: Score) -> set[Tensor]:
        """Return the trainable parameters behind a loss that are not the model's."""
        return parameters_behind(score.loss) - set(self.model.parameters())

    def settle(self, batch: Any) -> None:
        """Wipe out what the passes of a replay have left, besides gradients and buffers."""

    def clear(self) -> None:
        """Drop the gradients, so that a parameter that gets none is not updated."""
        for parameter in self._parameters:
            parameter.grad = None

    def _unscaled(self) -> list[Tensor]:
        if not isinstance(self._optimizer, torch.optim.SparseAdam):
            densify(self._parameters)
        self._scaler.unscale_(self._parameters)
        return gradients_of(self._parameters)

    def _multiply(self, factor: float) -> None:
        if grads := gradients_of(self._parameters):
            foreach.mul_(grads, factor)


class PerExample(SingleDevice):
    """Gives dpsgd each example's own gradient. Examples count alike, whatever their weight."""

    _optimizer: DPSGD

    def __init__(self, model: nn.Module, parts: Parts) -> None:
        check_separable(model)
        super().__init__(model, parts)

    def gradients(self, batches: Sequence[Any]) -> tuple[list[Score], list[Tensor]]:
        self.clear()
        scores = []
        for batch in batches:
            if isinstance(batch, PaddingBatch):
                continue
            with self._precision:
                moved = to_device(batch, self._device)
                score, gradients = differentiate(self.model, self._objective, moved)
            if score.weight > 0:
                scores.append(score)
                self._optimizer.accumulate(gradients)
        if self.ranks.size > 1:
            scores = pooled(scores, self.ranks.gather)
            self._optimizer.pool(self.ranks.gather, torch.distributed.all_reduce)
        return scores, list(self._optimizer.mean_gradients())

    def clear(self) -> None:
        self._optimizer.zero_grad()


def mean_loss(scores: Sequence[Score]) -> float:
    """Return the scores' weighted mean loss."""
    return means_and_floats(scores, ())[0]["loss"]


def nodes_behind(loss: Tensor) -> set[Any]:
    """Return the autograd nodes that a backward pass from `loss` would run."""
    nodes, seen = [loss.grad_fn], set()
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            nodes += (earlier for earlier, _ in node.next_functions)
    return seen


def parameters_behind(loss: Tensor) -> set[Tensor]:
    """Return the parameters that a backward pass from `loss` would reach."""
    leaves = (getattr(node, "variable", None) for node in nodes_behind(loss))
    return {leaf for leaf in leaves if isinstance(leaf, nn.Parameter)}
