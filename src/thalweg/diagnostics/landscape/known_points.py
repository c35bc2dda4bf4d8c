"""What has been measured on a grid and along a path, and what that predicts for the rest."""

import math
from collections.abc import Callable, Iterable, Mapping

import numpy as np
import torch
from numpy.typing import NDArray

from thalweg.diagnostics.landscape.interpolation import (
    Corrected,
    Head,
    Interpolant,
    Splines,
    best,
    has_one_sign,
)
from thalweg.diagnostics.landscape.point_results import Floats, Metrics, PointResult, columns
from thalweg.diagnostics.landscape.queries import Measurement, Query, places_of
from thalweg.diagnostics.landscape.spacing import apart
from thalweg.diagnostics.landscape.splines import Spline
from thalweg.diagnostics.landscape.subset import Subset

HeadOf = Callable[[Subset | None], Head | None]

_CLOSEST = 0.012  # of two nodes off the grid, since their rounding errors would bend the spline
_FARTHEST = 0.6  # of a node from the middle of the grid, along either axis


class KnownPoints:
    """Results by the number of their point: the grid's row by row, and then the path's.

    Attributes:
        places: Of all the points, scaled so that the grid is a unit square around 0.
        path: The numbers of the path's points.
        subset: The samples behind `on_subset`. None while there is none, or after it has failed.
    """

    def __init__(self, x: Floats, y: Floats, path: Floats, head_of: HeadOf) -> None:
        grid = np.stack(np.meshgrid(x, y), axis=-1).reshape(-1, 2)
        self.shape, self.size = (len(y), len(x)), len(grid)
        self._points, self._head_of = np.vstack([grid, path]), head_of
        self.places = torch.from_numpy((self._points - grid.mean(0)) / np.ptp(grid, axis=0))
        self.path = np.arange(len(grid), len(self._points))
        self.subset: Subset | None = None
        self.on_all: dict[int, PointResult] = {}
        self.on_subset: dict[int, PointResult] = {}

    @property
    def measured(self) -> NDArray[np.bool_]:
        """Where the grid has been measured on all the samples."""
        return np.isin(np.arange(self.size), list(self.on_all)).reshape(self.shape)

    def measure(self, indices: Iterable[int]) -> Measurement[None]:
        if wanted := [int(index) for index in indices if index not in self.on_all]:
            results = yield Query(places_of(self._points[wanted]))
            self.on_all.update(zip(wanted, results, strict=True))

    def measure_subset(self, indices: Iterable[int]) -> Measurement[None]:
        """Measure on the subset, and give that up if it fails or the loss changes its sign."""
        if wanted := [int(index) for index in indices if index not in self.on_subset]:
            results = yield Query(places_of(self._points[wanted]), self.subset)
            self.on_subset.update(zip(wanted, results, strict=True))
        both = np.concatenate([losses(self.on_all), losses(self.on_subset)])
        if not (np.isfinite(both).all() and has_one_sign(both)):
            self.subset = None
            # The loss itself may not be finite there, which must be known.
            failed = (i for i in wanted if not math.isfinite(self.on_subset[i].values["loss"]))
            yield from self.measure(failed)

    def fit(self, subset: Subset | None = None) -> Interpolant:
        """Interpolate the results on the subset, or those on all the samples."""
        known = self.on_subset if subset else self.on_all
        nodes = self._nodes(known)
        splines = Splines(self.places[nodes], self.size)
        return best(splines.interpolants([known[i] for i in nodes], self._head_of(subset)))

    def correct(self, fine: Interpolant) -> Interpolant:
        """Correct the subset's interpolant by the anchors, each of which is known both ways."""
        anchors = self._nodes(self.on_all)
        splines = Splines(self.places[anchors], self.size)
        full, coarse = (
            splines.interpolants([known[i] for i in anchors], self._head_of(subset))
            for known, subset in ((self.on_all, None), (self.on_subset, self.subset))
        )
        # Not by the correction's own errors, which are too low: the subset was chosen to fit.
        kind = full.index(best(full[: len(coarse)]))
        return Corrected(full[kind], coarse[kind], fine)

    def predict(self, fit: Interpolant) -> Metrics:
        """Predict every point. The loss is corrected by the points measured since the fit."""
        predicted, nodes = fit.predict(self.places), self._nodes(self.on_all)
        guess = predicted["loss"]
        unit = guess if has_one_sign(guess[: self.size]) else np.ones_like(guess)
        residuals = (losses({i: self.on_all[i] for i in nodes}) - guess[nodes]) / unit[nodes]
        bend = Spline(self.places[nodes], 3).predict(torch.from_numpy(residuals), self.places)
        return predicted | {"loss": guess + unit * bend.numpy()}

    def surfaces(self, predicted: Metrics) -> Metrics:
        """Return the grid, indexed [y, x]: what is measured, and elsewhere what is predicted."""
        surfaces = {}
        for name, known in columns([result.values for result in self.on_all.values()]).items():
            values = predicted.get(name, np.full(len(self.places), np.nan))
            values[list(self.on_all)] = known
            surfaces[name] = values[: self.size].reshape(self.shape)
        return surfaces

    def path_loss(self) -> Floats:
        """Return the loss along the path: measured, or else the subset's with a correction."""
        path = self.path.tolist()
        exact = {index: self.on_all[index] for index in path if index in self.on_all}
        if len(exact) == len(path):
            return losses(exact)
        is_exact = np.isin(path, list(exact))
        loss = losses({index: self.on_subset[index] for index in path})
        loss *= np.interp(path, list(exact), losses(exact) / loss[is_exact])
        loss[is_exact] = losses(exact)
        return loss

    def _nodes(self, known: Mapping[int, PointResult]) -> list[int]:
        """Return the known points that a spline can pass through."""
        on_grid, places = sorted(index for index in known if index < self.size), self.places.numpy()
        is_near = np.abs(places[self.path]).max(axis=1) <= _FARTHEST
        on_path = apart(places, self.path[is_near & np.isin(self.path, list(known))], _CLOSEST)
        gaps = torch.cdist(self.places[on_path], self.places[on_grid]).amin(1)
        return on_grid + [i for i, gap in zip(on_path, gaps, strict=True) if gap > _CLOSEST / 4]


def losses(results: Mapping[int, PointResult]) -> Floats:
    return np.array([result.values["loss"] for result in results.values()])
