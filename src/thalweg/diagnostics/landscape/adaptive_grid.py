"""Filling a grid from as few measurements as its tolerance allows.

A spline through the measured points predicts the rest, and points are added where it is most
uncertain. The result stands only once fresh random points confirm it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from thalweg.diagnostics.landscape.interpolation import Interpolant, OutputSource, best_interpolant
from thalweg.diagnostics.landscape.point_results import Floats, Metrics, relative_error
from thalweg.diagnostics.landscape.splines import Spline, Uncertainty

Indices = NDArray[np.intp]

_FIRST_NODES = np.array([0, 0.3, 0.7, 1])  # denser at the edges, where splines err most
_GROWTH = 0.2
_EXPECTED_MISSES = 0.002  # the share of the grid that may be off when the checks start
# If 5% of the grid were off, 59 random points would all pass less than one time in 20. Fewer are
# enough if they pass with a margin. Each round: further points, and the share of the tolerance.
_CHECKS = ((20, 0.5), (16, 0.75), (23, 1.0))
_WIDEST_GAP = math.sqrt(0.05 / math.pi)  # the radius of a disc that covers 5% of the grid
_FEWEST_LEFT = 90
_CANDIDATES = 2000
_MOST_NODES = 2500  # a surface that needs more is noise, and the spline's cost is cubic
_CLOSEST = 0.012  # of two nodes off the grid, since their rounding errors would bend the spline


@dataclass(frozen=True)
class AdaptiveGrid:
    """Surfaces indexed [y, x], and the largest errors at fresh points.

    Attributes:
        errors: Relative for the loss. Absolute for the metrics, which may well be 0.
    """

    surfaces: Metrics
    measured: NDArray[np.bool_]
    errors: dict[str, float]


def fill_grid(
    measure: Callable[[Floats], Metrics],
    x: Floats,
    y: Floats,
    tolerance: float,
    seed: int,
    known: tuple[Floats, Metrics] | None = None,
    source: OutputSource | None = None,
) -> AdaptiveGrid:
    """Fill the grid so that 95% of the loss is within `tolerance` of what `measure` returns.

    Args:
        measure: Takes points of shape (n, 2).
        known: Points off the grid that were measured already, the most important first.
        source: Of the model's outputs at measured points, which may predict the loss better.
    """
    grid, random = _PartialGrid(measure, x, y, known, source), np.random.default_rng(seed)
    if tolerance > 0:
        rows, columns = (np.unique(np.rint(_FIRST_NODES * (len(a) - 1))) for a in (y, x))
        grid.measure(np.add.outer(rows * len(x), columns).astype(np.intp).ravel())
    while tolerance > 0 and grid.worth_predicting():
        fit, unmeasured = grid.fit(), grid.unmeasured()
        candidates = random.permutation(unmeasured)[:_CANDIDATES]
        uncertainty, allowed = fit.uncertainty(grid.places[candidates], tolerance)
        misses = torch.erfc(allowed / uncertainty.deviation / math.sqrt(2)).nan_to_num().mean()
        if misses > 0.5 and grid.measured.mean() > 0.25:
            break  # it is noise at this tolerance
        if misses * len(unmeasured) > _EXPECTED_MISSES * grid.measured.size:
            count = max(8, round(_GROWTH * grid.measured.sum())) * (2 if misses > 0.2 else 1)
            grid.measure(candidates[_most_uncertain(uncertainty, allowed, count)])
        elif errors := _check(grid, fit, tolerance, random):
            return grid.filled(fit, errors)
    grid.measure(grid.unmeasured())
    return grid.filled(None, dict.fromkeys(grid.values, 0.0))


class _PartialGrid:
    """What has been measured, with the grid's points numbered row by row."""

    def __init__(
        self,
        measure: Callable[[Floats], Metrics],
        x: Floats,
        y: Floats,
        known: tuple[Floats, Metrics] | None,
        source: OutputSource | None,
    ) -> None:
        self._measure, self._source, self.shape = measure, source, (len(y), len(x))
        self._points = np.stack(np.meshgrid(x, y), axis=-1).reshape(-1, 2)
        middle, extent = self._points.mean(0), np.ptp(self._points, axis=0)
        self.places = torch.from_numpy((self._points - middle) / extent)
        self.measured = np.zeros(len(self._points), bool)
        self.values: Metrics = {}
        points, arrays = known or (np.zeros((0, 2)), {"loss": np.zeros(0)})
        places = (points - middle) / extent
        kept: list[int] = []
        for index, place in enumerate(places):
            if abs(place).max() <= 0.6 and (np.hypot(*(places[kept] - place).T) > _CLOSEST).all():
                kept.append(index)
        self._known_points = points[kept]
        self._known = places[kept], {name: values[kept] for name, values in arrays.items()}

    def measure(self, indices: Indices) -> None:
        if len(indices):
            for name, values in self._measure(self._points[indices]).items():
                self.values.setdefault(name, np.full(len(self._points), np.nan))[indices] = values
            self.measured[indices] = True

    def unmeasured(self) -> Indices:
        return np.flatnonzero(~self.measured)

    def scattered(self, count: int, random: np.random.Generator) -> Indices:
        """Draw an unmeasured point from each of `count` equal patches."""
        bands = np.array_split(self.unmeasured(), round(math.sqrt(count)))
        order = np.concatenate([b[np.argsort(b % self.shape[1], kind="stable")] for b in bands])
        return np.array([random.choice(patch) for patch in np.array_split(order, count)])

    def in_gaps(self) -> Indices:
        """Choose points that leave no place farther than `_WIDEST_GAP` from a measured one."""
        x, y = self.places.numpy().T
        gaps, chosen = np.full(len(x), np.inf), list[int]()

        def close(a: float, b: float) -> None:
            np.minimum(gaps, np.square(x - a) + np.square(y - b), out=gaps)

        for place in (*self.places[self.measured].tolist(), *self._known[0]):
            close(*place)
        while gaps.max() > _WIDEST_GAP**2:
            chosen.append(index := int(gaps.argmax()))
            close(x[index], y[index])
        return np.array(chosen, np.intp)

    def fit(self) -> Interpolant:
        """Fit every measured place, on the grid or off it."""
        places, known = self._known
        on_grid, off_grid = self.places[self.measured], torch.from_numpy(places)
        apart = (torch.cdist(off_grid, on_grid) > _CLOSEST / 4).all(1).numpy()
        absent = np.full(len(places), np.nan)
        arrays = {
            name: np.concatenate([values[self.measured], known.get(name, absent)[apart]])
            for name, values in self.values.items()
        }
        points = np.vstack([self._points[self.measured], self._known_points[apart]])
        return best_interpolant(
            torch.cat([on_grid, off_grid[apart]]), points, arrays, self._source, len(self._points)
        )

    def worth_predicting(self) -> bool:
        # Nothing can be predicted near a gap, and the checks must cost less than they save.
        finite = np.isfinite([*self.values["loss"][self.measured], *self._known[1]["loss"]]).all()
        return bool(
            finite and len(self.unmeasured()) > _FEWEST_LEFT and self.measured.sum() <= _MOST_NODES
        )

    def filled(self, fit: Interpolant | None, errors: dict[str, float]) -> AdaptiveGrid:
        """Predict the unmeasured points, with a correction by the residuals at the measured."""
        if fit is not None:
            known, unmeasured = self.measured, self.unmeasured()
            guesses = fit.predict(self.places)
            guess, truth = guesses["loss"], self.values["loss"]
            unit = guess if (guess * guess[0] > 0).all() else np.ones_like(guess)
            residuals = torch.from_numpy((truth - guess)[known] / unit[known])
            correction = Spline(self.places[known], 3).predict(residuals, self.places).numpy()
            for name, values in (guesses | {"loss": guess + unit * correction}).items():
                self.values[name][unmeasured] = values[unmeasured]
        surfaces = {name: values.reshape(self.shape) for name, values in self.values.items()}
        return AdaptiveGrid(surfaces, self.measured.reshape(self.shape), errors)


def _most_uncertain(uncertainty: Uncertainty, allowed: Tensor, count: int) -> list[int]:
    chosen: list[int] = []
    for _ in range(min(count, len(allowed))):
        priority = (uncertainty.deviation / allowed).nan_to_num()
        priority[chosen] = -1
        chosen.append(int(priority.argmax()))
        uncertainty.condition_on(chosen[-1])
    return chosen


def _check(
    grid: _PartialGrid, fit: Interpolant, tolerance: float, random: np.random.Generator
) -> dict[str, float] | None:
    """Measure fresh points, and return the fit's largest errors at them if it passes."""
    errors: dict[str, float] = {}

    def passes(fresh: Indices) -> bool:
        grid.measure(fresh)
        for name, guess in fit.predict(grid.places[fresh]).items() if len(fresh) else ():
            truth = grid.values[name][fresh]
            with np.errstate(invalid="ignore"):
                error = relative_error(guess, truth) if name == "loss" else abs(guess - truth)
            errors[name] = float(np.max(error, initial=errors.get(name, 0.0)))
        return errors["loss"] <= tolerance

    for count, share in _CHECKS:
        if not passes(grid.scattered(count, random)):
            return None
        if errors["loss"] <= share * tolerance:
            break
    # A margin says nothing of a sharp-edged region that all the fresh points missed.
    return errors if passes(grid.in_gaps()) else None
