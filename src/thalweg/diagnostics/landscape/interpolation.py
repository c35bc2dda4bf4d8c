"""Interpolants that predict the loss between measured points, and the choice of the best."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from thalweg.diagnostics.landscape.point_results import Floats, Metrics, relative_error
from thalweg.diagnostics.landscape.splines import Spline, Uncertainty

_AT_ONCE = 64  # points whose predicted outputs are in memory together
_FINEST_LATTICE = 41


class OutputSource(Protocol):
    """Knows the model's outputs at measured points, and what loss any outputs give."""

    @property
    def cheap_points(self) -> int:
        """How many rows of outputs `finish` can process cheaply."""

    def outputs_at(self, points: Floats) -> Tensor | None: ...

    def finish(self, outputs: Tensor, *, metrics: bool) -> Metrics | None: ...


class Interpolant(Protocol):
    """Predicts the loss and the metrics from their values at some nodes.

    Attributes:
        loo_error: The relative leave-one-out error of the loss at each node.
    """

    loo_error: Tensor

    def uncertainty(self, places: Tensor, tolerance: float) -> tuple[Uncertainty, Tensor]:
        """Return the errors to expect, and those that are allowed, on one scale."""

    def predict(self, places: Tensor) -> Metrics: ...


def best_interpolant(
    nodes: Tensor, points: Floats, known: Metrics, source: OutputSource | None, wanted: int
) -> Interpolant:
    """Return the interpolant with the lowest leave-one-out error.

    Args:
        points: The nodes in the plane's own coordinates.
        wanted: How many points the fit is to predict in the end.
    """
    smooth, rough = Spline(nodes, 5), Spline(nodes, 3)
    loss = torch.from_numpy(known["loss"])
    # Walls that grow exponentially are smooth in the logarithm, and cones in the root.
    scales = (_LOG, _ROOT, _LINEAR) if (loss * loss[0] > 0).all() else (_LINEAR,)
    fits: list[Interpolant] = [
        _LossInterpolant(s, scale, rough, known) for s in (smooth, rough) for scale in scales
    ]
    outputs = source.outputs_at(points) if source and source.cheap_points > 2 * len(nodes) else None
    if (
        source
        and outputs is not None
        and (alone := source.finish(outputs - smooth.leave_one_out(outputs), metrics=False))
    ):
        loo_error = torch.from_numpy(relative_error(alone["loss"], known["loss"])).nan_to_num(1)
        fits.append(_OutputInterpolant(smooth, outputs, source, loo_error, wanted, fits[0]))
    return min(
        fits, key=lambda fit: fit.loo_error.abs().nan_to_num(1).clamp(max=1).sqrt().mean().item()
    )


@dataclass(frozen=True)
class _Scale:
    forward: Callable[[Tensor], Tensor]
    back: Callable[[Tensor], Tensor]
    slope: Callable[[Tensor], Tensor]  # of `forward`, against the logarithm of the loss


_LOG = _Scale(torch.log, torch.exp, torch.ones_like)
_ROOT = _Scale(torch.sqrt, torch.square, lambda loss: loss.sqrt() / 2)
_LINEAR = _Scale(torch.positive, torch.positive, torch.abs)


class _LossInterpolant:
    def __init__(self, spline: Spline, scale: _Scale, rough: Spline, known: Metrics) -> None:
        self._spline, self._scale, self._rough, self._known = spline, scale, rough, known
        self._sign = -1 if known["loss"][0] < 0 else 1
        loss = self._sign * torch.from_numpy(known["loss"])
        self._values = scale.forward(loss)
        self._errors = spline.leave_one_out(self._values)
        self.loo_error = self._errors / scale.slope(loss)

    def uncertainty(self, places: Tensor, tolerance: float) -> tuple[Uncertainty, Tensor]:
        allowed = tolerance * self._scale.slope(self._loss(places))
        return self._spline.uncertainty(self._errors, places), allowed

    def predict(self, places: Tensor) -> Metrics:
        predicted = {"loss": (self._sign * self._loss(places)).numpy()}
        if names := [name for name in self._known if name != "loss"]:
            # Metrics such as accuracy move in steps, and have bounds that a spline would cross.
            known = np.stack([self._known[name] for name in names], axis=1)
            guess = self._rough.predict(torch.from_numpy(known), places).numpy()
            guess = np.where(np.isfinite(known).all(0), guess, np.nan)
            low = np.where(known.min(0) >= 0, 0, -np.inf)
            high = np.where((low == 0) & (known.max(0) <= 1), 1, np.inf)
            predicted |= zip(names, guess.clip(low, high).T, strict=True)
        return predicted

    def _loss(self, places: Tensor) -> Tensor:
        return self._scale.back(self._spline.predict(self._values, places))


@dataclass(eq=False)
class _OutputInterpolant:
    spline: Spline
    outputs: Tensor
    source: OutputSource
    loo_error: Tensor
    wanted: int
    plain: Interpolant

    def uncertainty(self, places: Tensor, tolerance: float) -> tuple[Uncertainty, Tensor]:
        allowed = places.new_full([len(places)], tolerance)
        return self.spline.uncertainty(self.loo_error, places), allowed

    def predict(self, places: Tensor) -> Metrics:
        if self.wanted <= self.source.cheap_points:
            return self._finished(places, metrics=True)
        return self.plain.predict(places) | self._surrogate.predict(places)

    @cached_property
    def _surrogate(self) -> Interpolant:
        """A spline through a lattice of predictions, for when predicting every point is costly."""
        side = min(math.isqrt(self.source.cheap_points), _FINEST_LATTICE)
        steps = torch.linspace(-0.5, 0.5, side, dtype=torch.float64)
        lattice, nodes = torch.cartesian_prod(steps, steps), self.spline.nodes
        places = torch.cat([nodes, lattice[(torch.cdist(lattice, nodes) > 0.4 / side).all(1)]])
        known = self._finished(places, metrics=False)
        scale = _LOG if (known["loss"] > 0).all() else _LINEAR
        spline = Spline(places, 5)
        return _LossInterpolant(spline, scale, spline, known)

    def _finished(self, places: Tensor, *, metrics: bool) -> Metrics:
        guesses = (self.spline.predict(self.outputs, block) for block in places.split(_AT_ONCE))
        blocks = [self.source.finish(guess, metrics=metrics) or {} for guess in guesses]
        if not all(blocks):
            return {"loss": np.full(len(places), np.nan)}  # which fails the check
        return {name: np.concatenate([block[name] for block in blocks]) for name in blocks[0]}
