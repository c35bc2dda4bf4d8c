"""The set-up that `landscape` and `line` share: the samples, the ranks and the store."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn

from thalweg.core import models
from thalweg.core.batches import sample_count
from thalweg.core.notices import logger
from thalweg.core.objective import Loss, Objective, at_step_of
from thalweg.data.eval_data import Data, draw_samples
from thalweg.diagnostics.landscape import arrays
from thalweg.diagnostics.landscape.basis import Basis, Plan, blended_buffers
from thalweg.diagnostics.landscape.cache import PointCache
from thalweg.diagnostics.landscape.distributed import DistributedEvaluator
from thalweg.diagnostics.landscape.eager_loss import EagerLoss
from thalweg.diagnostics.landscape.evaluator import PointEvaluator
from thalweg.diagnostics.landscape.options import Options
from thalweg.diagnostics.landscape.point_results import Floats
from thalweg.diagnostics.landscape.progress import PointProgress
from thalweg.diagnostics.landscape.queries import Measurement
from thalweg.diagnostics.landscape.store import PlaneStore, Result, open_store
from thalweg.parallel.context import ALONE, DistContext
from thalweg.parallel.devices import moved_to
from thalweg.parallel.launch import launch

T = TypeVar("T")
AnyModel = nn.Module | Mapping[Any, Any]

_FLAT = (
    "The loss is the same at every point. Does it use the model that it is passed? A copy of that, "
    "or a cache that train() does not clear, does not follow the weights."
)


class LandscapeSession:
    """A model, a loss and the samples to measure it on. Plan and run within `unmerged(model)`."""

    def __init__(self, model: AnyModel, loss: Loss, data: Data | None, options: Options) -> None:
        self._has_data = data is not None
        if isinstance(model, Mapping):
            if options.precision != "fp32" or options.batch_norm or options.points_at_once:
                raise ValueError(
                    "precision, batch_norm and points_at_once need a torch model. With a dict of "
                    "arrays, leave them out."
                )
            model, loss, data = arrays.adapt(model, loss, data)
            options = replace(options, fast=False)
        self.model, self.options = models.require_module(model), options
        if data is None:
            raise TypeError("data is missing. Give a DataLoader or a list of batches.")
        self.objective = Objective(at_step_of(self.model, loss), "validate")
        self._data: Any = data
        self.batches: list[Any] = []  # until `run` draws them
        self._ranks = ALONE
        self._store = PlaneStore(options)  # of the plan that is being measured
        self._logged: set[str] = set()

    @property
    def samples(self) -> int:
        """How many samples the loss is a mean over. 0 if it takes no data."""
        return sum(sample_count(batch) or 1 for batch in self.batches) * self._has_data

    def run(
        self,
        plans: Sequence[Plan],
        kind: type[Result],
        measure: Callable[["LandscapeSession", Plan], Result],
    ) -> list[Result]:
        """Return each plan's stored result, or else have every rank call `measure` for it."""
        self.batches = draw_samples(self._data, self.options.samples, self.options.seed)
        self._data = None  # which the other ranks need no copy of

        def on_rank(ranks: DistContext) -> list[Result]:
            self._ranks, results = ranks, []
            with moved_to(self.model, ranks.device):
                for plan in plans:
                    store = self._store = ranks.on_rank_zero(partial(self._open_store, plan))
                    if (result := ranks.on_rank_zero(partial(store.load, kind))) is None:
                        result = measure(self, plan)
                        ranks.on_rank_zero(partial(store.save, result))
                    results.append(result)
            return results

        return launch(self.options.devices, on_rank)

    def basis(self, plan: Plan) -> Basis:
        """Compute the plan's basis on rank 0, and give it to every rank."""
        find = partial(plan.find, self.model, self.objective.loss, self.batches)
        return self._ranks.on_rank_zero(find)

    def evaluate(
        self,
        plan: Plan,
        basis: Basis,
        ranges: Floats,
        choose: Callable[[PointEvaluator], Measurement[T]],
        progress: PointProgress,
    ) -> T:
        """Evaluate the points that a measurement chooses. Every rank gets its result."""
        options, ranks, directions = self.options, self._ranks, basis.directions
        if plan.batch_norm == "blend":
            assert basis.path is not None
            buffers = blended_buffers(plan.snapshots, basis.path, self.model)
            directions = [d | b for d, b in zip(directions, buffers, strict=True)]
        cache = self._store.points(directions) if ranks.is_rank_zero else PointCache(None)
        reach = np.abs(ranges).max(axis=1)
        with self._eager.preserved():
            evaluator = PointEvaluator(self._eager, plan, directions, reach, options)
            self._log_once(evaluator.notices() if options.progress else ())
            with progress.displayed(shown=options.progress and ranks.is_rank_zero):
                distributed = DistributedEvaluator(evaluator, ranks, cache, progress)
                result = distributed.run(choose(evaluator), options.precision)
        if options.progress or options.points_at_once:
            self._log_once(evaluator.notices())
        self._log_once([_FLAT] * cache.is_flat)
        return result

    @cached_property
    def _eager(self) -> EagerLoss:
        """One for all planes and lines, so that the model goes through one `ModeTrial`."""
        return EagerLoss(self.model, self.objective, self.batches)

    def _open_store(self, plan: Plan) -> PlaneStore:
        if any(snapshot.weights.unchecked for snapshot in plan.snapshots):
            self._check_missing(plan)
        if self.options.store is None:
            return PlaneStore(self.options)
        return open_store(self._eager, self.batches, plan, self.options)

    def _check_missing(self, plan: Plan) -> None:
        """Refuse a checkpoint that lacks a parameter which the loss reads."""
        eager = self._eager
        with eager.preserved(), torch.no_grad():
            for weights in (s.weights for s in plan.snapshots if s.weights.unchecked):
                eager.load(weights.parameters | weights.buffers)
                before = eager.means(eager.scalars())
                for name, error in weights.unchecked.items():
                    eager.load({name: torch.full_like(eager.own[name], torch.nan)})
                    # As text, so that a metric which was NaN before equals itself.
                    if repr(eager.means(eager.scalars())) != repr(before):
                        raise ValueError(error)

    def _log_once(self, notices: Iterable[str]) -> None:
        for notice in notices:
            if notice not in self._logged:
                self._logged.add(notice)
                logger.info(notice)
