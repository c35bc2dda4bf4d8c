"""The mean gradient, and its noise scale (McCandlish et al., 2018)."""

import math
from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from thalweg.core.batches import clone, rows_of, sample_count
from thalweg.core.norms import wide_norm
from thalweg.diagnostics.curvature.double_backward import NotFiniteError, differentiate
from thalweg.diagnostics.curvature.mean_loss import MeanLoss

_PIECES = 16  # of a lone batch


class GradientMoments:
    """The weighted mean of some batches' gradients, and their spread, by Welford's method.

    Attributes:
        mean: For each parameter that the loss depends on.
        loss: The mean loss.
        weight: Of all batches together.
        count: Of the batches that have a weight.
        samples: In all batches.
    """

    def __init__(self, mean_loss: MeanLoss, batches: Iterable[Any]) -> None:
        self.mean: dict[Tensor, Tensor] = {}
        self.weight, self.count, self.samples = 0.0, 0, 0
        self._squares = total = 0.0
        for position, batch in enumerate(batches):
            self.samples += sample_count(batch) or 1
            weight, loss = mean_loss.of_batch(position, batch)
            if weight:
                total += weight * loss.item()
                # The graph of a weight that a layer has cached serves the next batch too.
                found = differentiate([loss], mean_loss.parameters, None, retain_graph=True)
                self._add(weight, found)
            del loss  # before the next graph is built
        self.loss = total / self.weight if self.weight else math.nan

    def noise_scale(self) -> float:
        """Return S / G², where B is the whole weight and b is the batches' mean weight.

        A batch of weight w has E|g|² = G² + S / w. So the weighted mean of |g|² over k batches
        has G² + S k / B, however unequal they are.
        """
        if self.count < 2:
            return math.nan
        noise = self._squares / (self.count - 1)
        signal = norm_of(self.mean.values()) ** 2 - noise / self.weight
        return noise / signal if signal > 0 else math.inf

    def _add(self, weight: float, gradient: dict[Tensor, Tensor]) -> None:
        before, self.weight, self.count = self.weight, self.weight + weight, self.count + 1
        for parameter in gradient:
            if parameter not in self.mean:
                self.mean[parameter] = torch.zeros_like(parameter)
        for parameter, mean in self.mean.items():
            deviation = -mean + gradient.get(parameter, 0)
            self._squares += weight * before / self.weight * norm_of([deviation]) ** 2
            mean.add_(deviation, alpha=weight / self.weight)
        if not math.isfinite(self._squares):
            raise NotFiniteError("The loss is finite, but its gradient is not.")


def noise_scale(mean_loss: MeanLoss, moments: GradientMoments) -> float:
    """Return the noise scale of the batches behind `moments`, or of the pieces of a lone one."""
    if moments.count > 1:
        return moments.noise_scale()
    pieces = (piece for batch in mean_loss.batches for piece in _pieces(batch))
    try:
        return GradientMoments(mean_loss, pieces).noise_scale()
    except NotFiniteError:  # the loss needs its whole batch
        return math.nan


def norm_of(parts: Iterable[Tensor]) -> float:
    """Return the joint norm of any number of tensors, whose squares may overflow or underflow."""
    return math.hypot(*map(_norm, parts))


def _norm(tensor: Tensor) -> float:
    norm = float(torch.linalg.vector_norm(tensor.detach()))
    underflows = norm * norm < tensor.numel() * torch.finfo(tensor.dtype).tiny and tensor.any()
    return wide_norm([tensor]) if underflows or norm == math.inf else norm


def _pieces(batch: Any) -> list[Any]:
    size = sample_count(batch) or 1
    count = min(size, max(size // 2, 2), _PIECES)  # batch statistics need two rows
    ends = pairwise(size * index // count for index in range(count + 1))
    pieces = [rows_of(batch, slice(*pair)) for pair in ends]
    return [clone(piece) for piece in pieces if piece is not None]
