"""Interpolants that predict the loss between measured points, and the choice of the best."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from thalweg.diagnostics.landscape.point_results import (
    Floats,
    Metrics,
    PointResult,
    columns,
    stacked,
)
from thalweg.diagnostics.landscape.splines import Spline, Uncertainty

_AT_ONCE = 64  # points whose predicted outputs are in memory together
_FINEST_LATTICE = 41


class Head(Protocol):
    """The part of a loss that turns the model's outputs into the loss and the metrics."""

    @property
    def cheap_points(self) -> int:
        """How many rows of outputs `finish` can process cheaply."""

    def finish(self, rows: Tensor, *, metrics: bool) -> Metrics: ...


class Interpolant(Protocol):
    """Predicts the loss and the metrics from their values at some nodes.

    Attributes:
        loo_error: At each node, the relative error of the loss that the other nodes predict.
    """

    spline: Spline
    loo_error: Tensor

    def uncertainty(self, places: Tensor) -> Uncertainty:
        """Estimate the relative errors of the loss."""

    def predict(self, places: Tensor) -> Metrics: ...


class Splines:
    """Fits results at `nodes`, in order to predict about `wanted` points."""

    def __init__(self, nodes: Tensor, wanted: int) -> None:
        self._smooth, self._rough, self._wanted = Spline(nodes, 5), Spline(nodes, 3), wanted

    def interpolants(self, results: Sequence[PointResult], head: Head | None) -> list[Interpolant]:
        """List the ways to predict: from the loss on some scale, or from the model's outputs."""
        known = columns([result.values for result in results])
        smooth, rough = self._smooth, self._rough
        # Walls that grow exponentially are smooth in the logarithm, and cones in the root.
        scales = (_LOG, _ROOT, _LINEAR) if has_one_sign(known["loss"]) else (_LINEAR,)
        fits: list[Interpolant] = [
            _LossInterpolant(s, scale, rough, known) for s in (smooth, rough) for scale in scales
        ]
        is_cheap = head is not None and head.cheap_points > 2 * len(results)
        if head and is_cheap and (outputs := stacked([r.outputs for r in results])) is not None:
            alone = head.finish(outputs - smooth.leave_one_out(outputs), metrics=False)["loss"]
            ratio = torch.from_numpy(alone) / torch.from_numpy(known["loss"])
            loo_error = (1 - ratio).nan_to_num(1)
            fits.append(_OutputInterpolant(smooth, outputs, head, loo_error, self._wanted, fits[0]))
        return fits


def best(fits: Iterable[Interpolant]) -> Interpolant:
    """Return the interpolant whose nodes best predict one another."""
    return min(
        fits, key=lambda f: f.loo_error.abs().nan_to_num(1).clamp(max=1).sqrt().mean().item()
    )


def has_one_sign(values: Floats) -> bool:
    return bool((values * values[0] > 0).all())


class Corrected:
    """Predicts all samples from a subset of them, which has been measured at many more points.

    The subset's error is what sets two interpolants through the same few nodes apart, one for all
    samples and one for the subset. So the subset serves as a control variate.

    Args:
        full: Through the anchors, which are the points that were measured on all samples.
        coarse: Through the subset's results at the anchors, and of the same kind as `full`.
        fine: Through all of the subset's results.
    """

    def __init__(self, full: Interpolant, coarse: Interpolant, fine: Interpolant) -> None:
        self._fits = full, coarse, fine
        self.spline, self.loo_error = full.spline, full.loo_error - coarse.loo_error

    def uncertainty(self, places: Tensor) -> Uncertainty:
        """Estimate the errors of the correction alone. Those of `fine` come on top."""
        return self.spline.uncertainty(self.loo_error, places)

    def predict(self, places: Tensor) -> Metrics:
        full, coarse, fine = (fit.predict(places) for fit in self._fits)
        # The subset lacks the metrics that are no mean over the samples.
        shifts = {name: fine[name] - coarse[name] for name in fine.keys() & coarse.keys()}
        if isinstance(self._fits[0], _OutputInterpolant):
            shifts = {}  # an accuracy from all samples' outputs beats the steps of a few samples'
        predicted = {name: _bounded(v + shifts.get(name, 0), v) for name, v in full.items()}
        with np.errstate(all="ignore"):
            return predicted | {"loss": full["loss"] * fine["loss"] / coarse["loss"]}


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
        self.spline, self._scale, self._rough, self._known = spline, scale, rough, known
        self._sign = -1 if known["loss"][0] < 0 else 1
        loss = self._sign * torch.from_numpy(known["loss"])
        self._values = scale.forward(loss)
        self._errors = spline.leave_one_out(self._values)
        self.loo_error = self._errors / scale.slope(loss)

    def uncertainty(self, places: Tensor) -> Uncertainty:
        return self.spline.uncertainty(self._errors, places, self._scale.slope(self._loss(places)))

    def predict(self, places: Tensor) -> Metrics:
        predicted = {"loss": (self._sign * self._loss(places)).numpy()}
        if names := [name for name in self._known if name != "loss"]:
            known = np.stack([self._known[name] for name in names], axis=1)
            # Metrics such as accuracy move in steps, around which a smoother spline would swing.
            guess = self._rough.predict(torch.from_numpy(known), places).numpy()
            guess = np.where(np.isfinite(known).all(0), guess, np.nan)
            predicted |= zip(names, _bounded(guess, known).T, strict=True)
        return predicted

    def _loss(self, places: Tensor) -> Tensor:
        return self._scale.back(self.spline.predict(self._values, places))


@dataclass(eq=False)
class _OutputInterpolant:
    spline: Spline
    outputs: Tensor
    head: Head
    loo_error: Tensor
    wanted: int
    plain: Interpolant

    def uncertainty(self, places: Tensor) -> Uncertainty:
        return self.spline.uncertainty(self.loo_error, places)

    def predict(self, places: Tensor) -> Metrics:
        if self.wanted <= self.head.cheap_points:
            return self._finished(places, metrics=True)
        return self.plain.predict(places) | self._surrogate.predict(places)

    @cached_property
    def _surrogate(self) -> Interpolant:
        """A spline through a lattice of predictions, for when predicting every point is costly."""
        side = min(math.isqrt(self.head.cheap_points), _FINEST_LATTICE)
        steps = torch.linspace(-0.5, 0.5, side, dtype=torch.float64)
        lattice, nodes = torch.cartesian_prod(steps, steps), self.spline.nodes
        places = torch.cat([nodes, lattice[(torch.cdist(lattice, nodes) > 0.4 / side).all(1)]])
        known = self._finished(places, metrics=False)
        scale = _LOG if (known["loss"] > 0).all() else _LINEAR
        spline = Spline(places, 5)
        return _LossInterpolant(spline, scale, spline, known)

    def _finished(self, places: Tensor, *, metrics: bool) -> Metrics:
        guesses = (self.spline.predict(self.outputs, block) for block in places.split(_AT_ONCE))
        blocks = [self.head.finish(guess, metrics=metrics) for guess in guesses]
        names = [name for name in blocks[0] if all(name in block for block in blocks)]
        return {name: np.concatenate([block[name] for block in blocks]) for name in names}


def _bounded(guess: Floats, known: Floats) -> Floats:
    """Keep each column above 0, or between 0 and 1, if its known values are."""
    low = np.where(known.min(0) >= 0, 0, -np.inf)
    return guess.clip(low, np.where((low == 0) & (known.max(0) <= 1), 1, np.inf))
