"""The set-up that `landscape` and `line` share: the samples, the ranks and the store."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn

from thalweg.core import models, modes, torch_compat
from thalweg.core.batches import sample_count
from thalweg.core.fingerprint import DIGEST
from thalweg.core.notices import logger, warn
from thalweg.core.objective import Loss, Objective, at_step_of
from thalweg.data.eval_data import Data, draw_samples
from thalweg.diagnostics.landscape import arrays
from thalweg.diagnostics.landscape.basis import Basis, Plan, blended_buffers
from thalweg.diagnostics.landscape.cache import FORMAT, PointCache
from thalweg.diagnostics.landscape.eager_loss import EagerLoss
from thalweg.diagnostics.landscape.evaluator import DistributedEvaluator, PointEvaluator
from thalweg.diagnostics.landscape.options import Options
from thalweg.diagnostics.landscape.point_results import Floats
from thalweg.diagnostics.landscape.progress import point_progress
from thalweg.diagnostics.model_state import overriding, undoing_switches
from thalweg.diagnostics.result_file import SavedResult
from thalweg.parallel.context import ALONE, DistContext
from thalweg.parallel.devices import moved_to
from thalweg.parallel.launch import launch
from thalweg.runs.identity import cache_key
from thalweg.runs.snapshots import snapshot_of

T = TypeVar("T")
Result = TypeVar("Result", bound=SavedResult)
AnyModel = nn.Module | Mapping[Any, Any]

_FLAT = (
    "The loss is the same at every point. Does it use the model that it is passed? A copy of that, "
    "or a cache that train() does not clear, does not follow the weights."
)


class LandscapeSession:
    """A model, a loss and the samples to measure it on. Plan and run within `unmerged(model)`."""

    def __init__(self, model: AnyModel, loss: Loss, data: Data | None, options: Options) -> None:
        self._counted = data is not None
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
        self._key: str | None = None
        self._logged: set[str] = set()

    @property
    def samples(self) -> int:
        """How many samples the loss is a mean over. 0 if it takes no data."""
        return sum(sample_count(batch) or 1 for batch in self.batches) * self._counted

    def run(self, work: Callable[["LandscapeSession"], T]) -> T:
        """Draw the samples, and call `work` on every rank, with the model on that rank's device."""
        self.batches = draw_samples(self._data, self.options.samples, self.options.seed)
        self._data = None  # which the other ranks need no copy of

        def on_rank(ranks: DistContext) -> T:
            self._ranks = ranks
            with moved_to(self.model, ranks.device):
                return work(self)

        return launch(self.options.devices, on_rank)

    def stored(self, kind: type[Result], plan: Plan, compute: Callable[[], Result]) -> Result:
        """Return the result that the store holds for these inputs, or compute and store it."""
        if any(snapshot.weights.unchecked for snapshot in plan.snapshots):
            self._ranks.on_rank_zero(lambda: self._check_missing(plan))
        options = self.options
        if options.store is None:
            return compute()
        self._key = self._ranks.on_rank_zero(lambda: self._digest(plan))
        extent = options.sides, options.span, options.tolerance, options.precision
        path = self._file((kind.__name__, extent), ".safetensors")

        def find() -> Result | None:
            with suppress(ValueError):  # damaged, so it is computed again
                return kind.load(path) if path and path.is_file() else None
            return None

        if (found := self._ranks.on_rank_zero(find)) is None:
            found = compute()
            self._ranks.on_rank_zero(lambda: path and found.save(path))
        return found

    def basis(self, plan: Plan) -> Basis:
        """Compute the plan's basis, bitwise identical on every rank."""
        inputs = self.model, self.objective.loss, self.batches
        if plan.kind == "hessian":  # which the ranks may share
            return self._ranks.broadcast(plan.find(*inputs))
        return self._ranks.on_rank_zero(lambda: plan.find(*inputs))

    def measure(
        self,
        plan: Plan,
        basis: Basis,
        ranges: Floats,
        work: Callable[[DistributedEvaluator], T],
        *,
        title: str,
        most: int,
    ) -> T:
        """Call `work` on rank 0 with an evaluator for the basis. Every rank gets its result."""
        options, ranks, directions = self.options, self._ranks, basis.directions
        if plan.batch_norm == "blend":
            assert basis.path is not None
            buffers = blended_buffers(plan.snapshots, basis.path, self.model)
            directions = [d | b for d, b in zip(directions, buffers, strict=True)]
        eager = self._eager
        with eager.preserved():
            evaluator = PointEvaluator(eager, plan, directions, np.abs(ranges).max(axis=1), options)
            cache = PointCache(self._file(directions, ".jsonl") if ranks.is_rank_zero else None)
            with point_progress(title, most, shown=options.progress and ranks.is_rank_zero) as show:
                self._log_once(evaluator.notices() if options.progress else ())
                distributed = DistributedEvaluator(evaluator, ranks, cache, options.precision, show)
                result = distributed.rank_zero.run(lambda: work(distributed))
                if options.progress or options.points_at_once:
                    self._log_once(evaluator.notices())
                self._log_once([_FLAT] * distributed.is_flat)
        return result

    @cached_property
    def _eager(self) -> EagerLoss:
        """One for all planes and lines, so that the model is observed once."""
        return EagerLoss(self.model, self.objective, self.batches)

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

    def _digest(self, plan: Plan) -> str | None:
        """Digest what the value at a point depends on."""
        options, eager = self.options, self._eager
        with eager.preserved():
            if plan.centre is not None:  # then the weights that the model came with do not count
                eager.load(plan.centre.weights.parameters | plan.centre.weights.buffers)
            choice = plan.identity, options.seed, options.fast
            inputs = FORMAT, self.batches, choice
            with undoing_switches(self.model), modes.evaluating(self.model):
                key = measurement_key(self.model, self.objective.loss, inputs)
        if not key.startswith(DIGEST):
            warn(
                "The model, the loss or the data hides its content, so nothing is stored. To "
                'vouch for it, give it a version, as in `loss.__fingerprint__ = "v1"`.'
            )
            return None
        return key

    def _file(self, inputs: Sequence[Any], suffix: str) -> Path | None:
        if self._key is None:
            return None
        name = cache_key((self._key, inputs)).removeprefix(DIGEST)[:24]
        return self.options.folder / f"{name}{suffix}"


def measurement_key(model: nn.Module, loss: Loss, inputs: Any) -> str:
    """Digest all that a measurement of the model depends on, given its other inputs."""
    frozen = [name for name, p in models.parameters_of(model).items() if not p.requires_grad]
    if overriding(model) or any(tensor.is_complex() for tensor in snapshot_of(model).values()):
        inputs = inputs, "revised"  # what earlier releases stored for such a model may be wrong
    return cache_key((model, loss, inputs, frozen, torch_compat.global_forward_hooks()))
