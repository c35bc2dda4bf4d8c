"""Evaluating the loss at snapshots and at points of a plane, in one process."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple, cast

import numpy as np
from torch import Tensor

from thalweg.core import models
from thalweg.diagnostics.landscape.basis import Plan
from thalweg.diagnostics.landscape.directions import Direction
from thalweg.diagnostics.landscape.eager_loss import EagerLoss, batch_norms
from thalweg.diagnostics.landscape.options import Options
from thalweg.diagnostics.landscape.point_results import Floats, PointResult
from thalweg.diagnostics.landscape.queries import Place
from thalweg.diagnostics.landscape.subset import Subset
from thalweg.diagnostics.landscape.traced.loss_head import LossHead
from thalweg.diagnostics.landscape.traced.program import TraceError
from thalweg.diagnostics.landscape.traced.traced_loss import MOST_AT_ONCE, TracedLoss
from thalweg.diagnostics.landscape.trajectory import Snapshot
from thalweg.diagnostics.landscape.weight_plane import WeightPlane


class PointRequest(NamedTuple):
    """One place, on a subset or on all the samples."""

    precision: str
    place: Place
    subset: Subset | None = None

    @property
    def key(self) -> str:
        """Its name in a `PointCache`."""
        return f"{self.precision} {self.place}" + (f" {self.subset.digest}" if self.subset else "")


class PointEvaluator:
    """Evaluates with the traced loss where that is verified, and else eagerly.

    Use it within `eager.preserved()`, and request all snapshots before any point of the plane.

    Args:
        reach: About the largest coordinate along each direction.
    """

    def __init__(
        self,
        eager: EagerLoss,
        plan: Plan,
        directions: Sequence[Direction],
        reach: Floats,
        options: Options,
    ) -> None:
        self._eager, self._plan, self._options = eager, plan, options
        self._reach = reach
        self._recompute = plan.batch_norm == "recompute" and bool(batch_norms(eager.model))
        self._buffers = {name: b.clone() for name, b in models.buffers_of(eager.model).items()}
        self._loaded: Mapping[str, Tensor] = self._buffers
        self._on_plane = False
        self._traced: dict[Subset | None, TracedLoss | None] = {None: None}
        self._trace_failure: str | None = None
        self._load_snapshot(plan.centre)
        # Before the first call, since a layer may constrain its own weights as it runs.
        self._plane = WeightPlane(eager.own, directions)
        eager.enter_eval_mode(self._loaded if plan.snapshots else self._plane.moving)
        if options.fast and not self._recompute:
            with self._falling_back(None):
                self._traced[None] = TracedLoss(eager, options.points_at_once)

    @property
    def fast_paths(self) -> tuple[str, ...]:
        return tuple(traced.applied) if (traced := self._traced[None]) else ()

    def notices(self) -> Iterator[str]:
        """Yield a message for each option that could not be honoured."""
        wanted, traced = self._options.points_at_once or 1, self._traced[None]
        if self._trace_failure:
            yield f"The loss is computed without shortcuts, since {self._trace_failure}."
        elif self._on_plane and traced and traced.at_once < wanted:
            yield f"points_at_once={wanted} is not used, since torch.vmap cannot run this loss."

    def head(self, subset: Subset | None) -> LossHead | None:
        """Return the part of the loss that follows the model's outputs, if it is known."""
        return traced.head if (traced := self._traced_on_plane(subset)) else None

    def chunk_size(self, request: PointRequest) -> int:
        """Count the requests like this one that are best evaluated together."""
        if not isinstance(request.place, tuple):
            return 1
        at_once = traced.at_once if (traced := self._traced_on_plane(request.subset)) else 1
        return max(at_once, MOST_AT_ONCE) if self._eager.device.type == "cuda" else at_once

    def evaluate(self, requests: Sequence[PointRequest]) -> list[PointResult]:
        """Evaluate requests that differ only in their places: all points or all snapshots."""
        if not requests:
            return []
        precision, first, subset = requests[0]
        if not isinstance(first, tuple):
            return [self._at_snapshot(cast(int, request.place), precision) for request in requests]
        points = np.array([request.place for request in requests])
        found: list[PointResult | None] = [None] * len(points)
        if traced := self._traced_on_plane(subset):
            with self._falling_back(subset), self._eager.autocast(precision):
                found = traced.at(points)
        results = []
        for point, result in zip(points, found, strict=True):
            if result is None and subset is None:
                with self._eager.writing():
                    self._plane.write(point, self._eager.own)
                with self._eager.autocast(precision):
                    scalars = self._eager.scalars(recompute=self._recompute)
                result = PointResult(self._eager.means(scalars))
            results.append(result or PointResult({"loss": np.nan}))  # a subset needs its trace
        return results

    def _at_snapshot(self, number: int, precision: str) -> PointResult:
        assert not self._on_plane
        with self._eager.writing():
            self._load_snapshot(self._plan.snapshots[number])
        if traced := self._traced[None]:
            with self._falling_back(None):
                if result := traced.off_plane(precision):
                    return result
        with self._eager.autocast(precision):
            return PointResult(self._eager.means(self._eager.scalars()))

    def _traced_on_plane(self, subset: Subset | None) -> TracedLoss | None:
        """Return the trace for points of the plane, which is prepared on first use."""
        if not self._on_plane:
            self._on_plane = True
            with self._eager.writing():
                self._load_snapshot(self._plan.centre)
            if traced := self._traced[None]:
                with self._falling_back(None):
                    self._specialize(traced)
        if subset not in self._traced:
            self._traced[subset] = None
            if subset and self._traced[None]:
                # The user's code has never seen such batches, and may fail on them in any way.
                with suppress(Exception), self._falling_back(subset):
                    traced = TracedLoss(self._eager, self._options.points_at_once, subset)
                    self._traced[subset] = self._specialize(traced)
        return self._traced[subset]

    def _specialize(self, traced: TracedLoss) -> TracedLoss:
        traced.specialize(self._plane, self._reach, to_predict=self._options.tolerance > 0)
        return traced

    def _load_snapshot(self, snapshot: Snapshot | None) -> None:
        if snapshot is not None:  # which may lack buffers
            weights = snapshot.weights
            self._loaded = self._buffers | weights.parameters | weights.buffers
            self._eager.load(self._loaded)

    @contextmanager
    def _falling_back(self, subset: Subset | None) -> Iterator[None]:
        """Give up the trace for these samples if it fails within the block."""
        try:
            yield
        except TraceError as error:
            self._traced[subset] = None
            if subset is None:
                self._trace_failure = str(error)
            # The trace runs on the model's own buffers, and may have failed by changing them.
            self._eager.load({name: self._loaded[name] for name in self._buffers})
