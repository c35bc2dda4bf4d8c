"""Choosing the points to measure, so that a grid is filled as cheaply as its tolerance allows.

A spline through the measured points predicts the rest, and points are added where it is most
uncertain. Where it pays, most points are measured on a subset of the samples, and corrected by a
few anchors on all of them. The result stands once fresh random points on all samples confirm it.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import compress, pairwise

import numpy as np
from numpy.typing import NDArray

from thalweg.diagnostics.landscape.interpolation import Interpolant, has_one_sign
from thalweg.diagnostics.landscape.known_points import HeadOf, KnownPoints, losses
from thalweg.diagnostics.landscape.point_results import (
    Floats,
    Metrics,
    PointResult,
    columns,
    relative_error,
    stacked,
)
from thalweg.diagnostics.landscape.queries import Measurement
from thalweg.diagnostics.landscape.spacing import Indices, apart, in_gaps, scattered
from thalweg.diagnostics.landscape.subset import choose_subset

Errors = dict[str, float]

FEWEST_POINTS = 55  # about what the first nodes and the checks come to
_FIRST_NODES = np.array([0, 0.3, 0.7, 1])  # denser at the edges, where splines err most
_FIRST_ON_PATH = 0.25  # the distance between the path's first nodes
_GROWTH = 0.2
_EXPECTED_MISSES = 0.002  # the share of the grid that may be off when the checks start
# If 5% of the grid were off, 59 random points would all pass less than one time in 20. Fewer are
# enough if they pass with a margin. Each round: further points, and the share of the tolerance.
_CHECKS = ((20, 0.5), (16, 0.75), (23, 1.0))
_FEWEST_LEFT = 90
_CANDIDATES = 2000
_MOST_NODES = 2500  # a surface that needs more is noise, and the spline's cost is cubic

# A subset's noise makes the checks harder to pass, so it pays only for a long path or a rough
# surface: one on which the number of nodes, times the share of the grid that is off, gets so high.
_LONG_PATH, _ROUGH = 20, 35
_SUBSET_SHARE = 0.6  # of the tolerance, for the subset's own spline. The correction errs too.
_PER_ANCHOR = 4  # points on the subset for each on all samples. More would only fit its noise.


@dataclass(frozen=True)
class FilledGrid:
    """Surfaces indexed [y, x], and the largest errors at fresh points.

    Attributes:
        measured: Where the surfaces were measured on all the samples.
        errors: Relative for the loss. Absolute for the metrics, which may well be 0.
    """

    surfaces: Metrics
    measured: NDArray[np.bool_]
    errors: Errors
    path_loss: Floats
    used_subset: bool = False


class AdaptiveGrid:
    """Fills a grid so that 95% of its loss is within `tolerance` of the truth.

    Args:
        path: Further points whose loss is wanted, of shape (n, 2), each near the one before. The
            first is always measured on all the samples, and so are the rest without a subset.
        head_of: Gives the head of the loss, on a subset or on all the samples, if it has one.
    """

    def __init__(
        self,
        x: Floats,
        y: Floats,
        path: Floats,
        tolerance: float,
        seed: int,
        head_of: HeadOf = lambda subset: None,
    ) -> None:
        self._known, self._tolerance = KnownPoints(x, y, path, head_of), tolerance
        self._random = np.random.default_rng(seed)
        self._has_tried_subset = False

    def fill(self) -> Measurement[FilledGrid]:
        known = self._known
        if self._tolerance > 0:
            yield from known.measure(self._first_nodes())
            if len(known.path) > _LONG_PATH:
                yield from self._try_subset()
        while self._tolerance > 0 and self._is_worth_predicting():
            if (fit := (yield from self._fit())) is None:
                continue
            misses, uncertain = self._most_uncertain(fit, known.on_all, self._tolerance)
            if misses > 0.5 and known.measured.mean() > 0.25:
                break  # it is noise at this tolerance
            if misses * len(known.on_all) > _ROUGH and not self._has_tried_subset:
                yield from self._try_subset()
            elif len(uncertain):
                yield from known.measure(uncertain)
            elif errors := (yield from self._check(fit)):
                predicted = known.predict(fit)
                # Only a measurement may put a value that is not finite into the surface.
                yield from known.measure(np.flatnonzero(~np.isfinite(predicted["loss"])))
                surfaces, used_subset = known.surfaces(predicted), known.subset is not None
                return FilledGrid(surfaces, known.measured, errors, known.path_loss(), used_subset)
        yield from known.measure([*known.path, *range(known.size)])
        surfaces = known.surfaces({})
        return FilledGrid(surfaces, known.measured, dict.fromkeys(surfaces, 0.0), known.path_loss())

    def _first_nodes(self) -> list[int]:
        known = self._known
        rows, columns = (np.unique(np.rint(_FIRST_NODES * (side - 1))) for side in known.shape)
        on_grid = np.add.outer(rows * known.shape[1], columns).astype(np.intp).ravel()
        return [*apart(known.places.numpy(), known.path, _FIRST_ON_PATH), *on_grid]

    def _is_worth_predicting(self) -> bool:
        # A spline needs finite losses, and the checks must cost less than they save.
        count, is_finite = self._known.measured.sum(), np.isfinite(losses(self._known.on_all)).all()
        return bool(is_finite and self._known.size - count > _FEWEST_LEFT and count <= _MOST_NODES)

    def _fit(self) -> Measurement[Interpolant | None]:
        """Fit what is known, or else measure something that the fit needs, and return None."""
        known = self._known
        if known.subset is None:
            if all(index in known.on_all for index in known.path):
                return known.fit()
            yield from known.measure(known.path)
        elif known.on_all.keys() - known.on_subset.keys():
            yield from known.measure_subset(known.on_all)
        else:
            fine = known.fit(known.subset)
            _, uncertain = self._most_uncertain(
                fine, known.on_subset, _SUBSET_SHARE * self._tolerance
            )
            room = min(_PER_ANCHOR * len(known.on_all), _MOST_NODES) - len(known.on_subset)
            if len(uncertain) == 0 or room <= 0:
                return known.correct(fine)
            yield from known.measure_subset(uncertain[:room])
        return None

    def _most_uncertain(
        self, fit: Interpolant, taken: Mapping[int, PointResult], tolerance: float
    ) -> tuple[float, Indices]:
        """Return the share of the other points that may be off, and which to measure next."""
        size = self._known.size
        others = np.setdiff1d(np.arange(size), list(taken))
        candidates = self._random.permutation(others)[:_CANDIDATES]
        uncertainty = fit.uncertainty(self._known.places[candidates])
        misses = uncertainty.share_beyond(tolerance)
        count = max(8, round(_GROWTH * (size - len(others)))) * (2 if misses > 0.2 else 1)
        is_needed = misses * len(others) > _EXPECTED_MISSES * size
        return misses, candidates[uncertainty.largest(count if is_needed else 0)]

    def _try_subset(self) -> Measurement[None]:
        """Choose a subset by the samples' losses so far, and keep it if it reproduces them."""
        known, self._has_tried_subset = self._known, True
        sample_losses = stacked([result.sample_losses for result in known.on_all.values()])
        if sample_losses is None or not self._is_worth_predicting():
            return
        if not has_one_sign(losses(known.on_all)):
            return  # the correction is a ratio
        known.subset = subset = choose_subset(sample_losses, self._random)
        yield from known.measure_subset(known.on_all)
        # The samples' losses change if they depend on the rest of their batch. A constant factor
        # is that of batches which weigh their samples unequally, as by their tokens.
        factors = losses(known.on_subset) / subset.mean(sample_losses)
        if known.subset and np.ptp(factors) <= abs(factors.mean()) * self._tolerance / 10:
            yield from self._follow_path()
        else:
            known.subset = None

    def _follow_path(self) -> Measurement[None]:
        """Measure the path on the subset, and halve each stretch whose correction is not linear."""
        known, path = self._known, self._known.path
        yield from known.measure_subset(path)
        yield from known.measure(path[-1:])
        stretches = list(pairwise(np.flatnonzero(np.isin(path, list(known.on_all)))))
        while known.subset and (stretches := [(a, b) for a, b in stretches if b - a > 1]):
            middles = np.sum(stretches, axis=1) // 2
            guess = known.path_loss()[middles]
            yield from known.measure(path[middles])
            is_close = relative_error(guess, known.path_loss()[middles]) <= self._tolerance / 2
            failed = compress(zip(stretches, middles, strict=True), ~is_close)
            stretches = [half for (a, b), middle in failed for half in ((a, middle), (middle, b))]

    def _check(self, fit: Interpolant) -> Measurement[Errors | None]:
        """Measure fresh points, and return the fit's largest errors at them if it passes."""
        known, errors = self._known, Errors()
        for count, share in _CHECKS:
            fresh = scattered(~known.measured, count, self._random)
            errors = yield from self._largest_errors(fit, fresh, errors)
            if not errors["loss"] <= self._tolerance:
                return None
            if errors["loss"] <= share * self._tolerance:
                break
        # A margin says nothing of a sharp-edged region that all the fresh points missed.
        places = known.places.numpy()
        if len(fresh := in_gaps(places[: known.size], places[list(known.on_all)])):
            errors = yield from self._largest_errors(fit, fresh, errors)
        return errors if errors["loss"] <= self._tolerance else None

    def _largest_errors(
        self, fit: Interpolant, fresh: Indices, so_far: Errors
    ) -> Measurement[Errors]:
        known, errors = self._known, dict(so_far)
        yield from known.measure(fresh)
        truths = columns([known.on_all[index].values for index in fresh])
        for name, guess in fit.predict(known.places[fresh]).items():
            truth = truths.get(name, guess * np.nan)
            with np.errstate(invalid="ignore"):
                error = relative_error(guess, truth) if name == "loss" else abs(guess - truth)
            errors[name] = float(np.max(error, initial=errors.get(name, 0.0)))
        return errors
