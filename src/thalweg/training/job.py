"""The user's objects, checked and made ready before anything is written."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from thalweg.core import models, modes
from thalweg.core.batches import to_device
from thalweg.core.fingerprint import generators_in
from thalweg.core.losses import LOSSES
from thalweg.core.notices import logger
from thalweg.core.objective import Loss, Objective
from thalweg.core.seeding import RNGState
from thalweg.core.settings import fields_of
from thalweg.core.thinned import thinning_of
from thalweg.core.torch_compat import BatchNorm
from thalweg.data.batch_source import Watch
from thalweg.data.eval_data import Data, EvalData
from thalweg.data.selection import batch_source_for
from thalweg.engine.determinism import Determinism
from thalweg.engine.queued import QueuedEngine
from thalweg.engine.recipe import Recipe, identity_of
from thalweg.engine.strategies.sharded_model import ShardedModel
from thalweg.parallel import devices
from thalweg.parallel.context import DistContext
from thalweg.parallel.rank_zero import RankZero
from thalweg.runs import identity
from thalweg.runs.data_files import DataFiles
from thalweg.runs.directory import RunDirectory
from thalweg.runs.record import Record, model_name, plain
from thalweg.training.best_tracker import BestTracker
from thalweg.training.evaluation import Evaluator
from thalweg.training.unstored_state import UnstoredState

_HOW_LOSSES_ARE_CALLED = (
    "Thalweg was trying the loss on the first batch. It calls a function as loss(model, batch); "
    "with loss=None it gives the whole batch to the model. Validation runs without gradients, so "
    "a loss that differentiates needs torch.enable_grad()."
)


class Job:
    """A model on its device, with its loss, its data and its recipe. Use it within `running`.

    Every rank has one, and calls its methods together with the others.

    Attributes:
        model: The user's own. If it is sharded, it is current only after `collect`.
        rank_zero: For what rank 0 does on behalf of all.
    """

    engine: QueuedEngine
    planned_steps: int | None
    unstored: UnstoredState

    def __init__(
        self,
        model: nn.Module,
        loss: Loss,
        train: Any,
        recipe: Recipe,
        val: Data | None,
        ranks: DistContext,
        *,
        shard: bool,
        deterministic: bool,
    ) -> None:
        self.model, self.recipe, self.ranks = model, recipe, ranks
        self.rank_zero = RankZero(ranks, self)
        self.device = devices.choose_device(ranks.device, model)
        self.determinism = Determinism(self.device, ranks, enabled=deterministic)
        self.shards: ShardedModel | None = None
        self._will_shard = shard and ranks.size > 1
        if shard and not self._will_shard:
            logger.info("There is one device, so shard=True has nothing to divide.")
        if not self._will_shard and self.device != models.device_of(model):
            model.to(self.device)
        self._objective = Objective(loss, "validate")
        # BatchNorm cannot train on one sample.
        normalises = any(isinstance(module, BatchNorm) for module in model.modules())
        least = 2 if normalises and not recipe.sync_batch_norm else 1
        self.source = batch_source_for(
            train, seed=recipe.seed, name="train", ranks=ranks, least=least
        )
        self._val = None if val is None else EvalData(val, name="val", ranks=ranks)
        if self._val is not None:
            self._val.warn_of_dropped_samples()
        if isinstance(loss, nn.Module):
            loss.to(self.device)
        self.aux_modules = self._objective.aux_modules(model)
        self.rng = RNGState(self.device, generators_in((model, self._objective.loss)))
        self.best_tracker = BestTracker(recipe)
        self.val_key: str | None = None
        follows_val = recipe.early_stopping or recipe.keep_best
        loss_with_code = LOSSES.with_code(self._objective.loss)
        self._identity = identity.Objects(
            model, loss_with_code, train, val if follows_val else None
        )

    @contextmanager
    def running(self) -> Iterator[None]:
        """Set the modes and build the engine. Afterwards, put back all but the model's weights."""
        with ExitStack() as stack:
            stack.enter_context(self.rng.preserved())
            stack.enter_context(self.source.rng.preserved())
            stack.enter_context(modes.training(self.model))
            stack.enter_context(self.determinism.applied())
            stack.callback(self._identity.record_mutations)
            stack.callback(self.source.rewind)
            stack.callback(self.source.close)
            if self._val is not None:
                stack.callback(self._val.close)
            stack.enter_context(models.keeping_buffers(self.aux_modules))

            if any(map(nn.parameter.is_lazy, [*self.model.parameters(), *self.model.buffers()])):
                with modes.evaluating(self.model):  # to give lazy layers their shapes
                    batch = to_device(self.source.first(), models.device_of(self.model))
                    self.rng.seed(self.recipe.seed, "evaluation", 0)
                    self._objective(self.model, batch)
            self._identity.digest_data()
            self.source.resolve_sharding()
            self._build_engine()
            self.unstored = UnstoredState(self._objective.loss, self.source.loader.dataset)
            yield

    def describe(self, name: str | None, config: Mapping[str, Any], factory: str | None) -> Record:
        """Fingerprint the job, and try its loss on the first batch of each loader."""
        # Before any of the user's code runs, since that may fill caches or open files.
        parts, paths = self._identity.parts()
        data_files = DataFiles(paths)
        parts = identity.setting_parts(identity_of(self.recipe), config) | parts
        parts[identity.WEIGHTS] = identity.weights_digest(self.model)
        if self._val is not None:
            self.val_key = self.rank_zero.run(partial(self._identity.key_of, self._val.data))

        try:
            first_loss, metrics = self.first_loss(), {}
            if self._val is not None:
                with closing(iter(self._val)) as batches, self.engine.preserved():
                    metrics = self._evaluate([next(batches)])
        except Exception as error:
            error.add_note(_HOW_LOSSES_ARE_CALLED)
            raise
        self.best_tracker.check(metrics)

        removed, head = thinning_of(self.model)
        kind = "cpu" if self.device.type == "cpu" else devices.describe(self.device)
        kind += f", {self.ranks.size} ranks" if self.ranks.size > 1 else ""  # their noise differs
        return Record(
            name=name,
            model=model_name(self.model, factory),
            parameters=sum(p.numel() for p in self.model.parameters()),
            thinned={"removed": removed, "head": head} if removed or head else None,
            recipe=plain(fields_of(self.recipe, defaults=True)),
            config=plain(dict(config)),
            batch_size=getattr(self.source.loader.batch_sampler, "batch_size", None),
            fingerprint=parts | data_files.parts(),
            first_loss={
                "loss": str(first_loss),
                "platform": f"{kind}, torch {torch.__version__}, numpy {np.__version__}",
                "device": devices.describe(self.device),
            },
            planned_steps=self.planned_steps,
            val=self.val_key,
        )

    def first_loss(self) -> float:
        """Return the loss of the first batch, leaving no trace in the model."""
        return self.engine.trial(self.source.first())

    def validate(self, watch: Watch = iter) -> dict[str, float]:
        """Return the "val/" metrics; none if there is no `val`."""
        if self._val is None:
            return {}
        with closing(self._val.read(watch)) as batches, self.engine.validating():
            return self._evaluate(batches)

    def collect(self, gradients: bool = False) -> None:
        """Bring a sharded model's weights, and perhaps its gradients, into `model`."""
        if self.shards:
            self.shards.collect(gradients=gradients)

    def load_result(self, run: Path) -> None:
        """Take over the weights of a finished run."""
        RunDirectory(run).load_weights(self.model, own=True)
        if self.shards:
            self.shards.distribute()

    def _build_engine(self) -> None:
        recipe, length = self.recipe, self.source.length
        self.planned_steps = recipe.steps
        if recipe.epochs is not None and length is not None:
            self.planned_steps = recipe.epochs * math.ceil(length / recipe.accumulate)
        # The engine needs the run's length for its schedule, and leaves validation to us.
        recipe = dataclasses.replace(recipe, early_stopping=None, keep_best=None)
        if self.planned_steps:
            recipe = dataclasses.replace(recipe, epochs=None, steps=self.planned_steps)
        if self._will_shard:
            self.shards = ShardedModel(self.model, self.ranks, self.device)
        model = self.shards or self.model
        self.engine = QueuedEngine(
            model, self._objective.loss, recipe, self.ranks, self.rng, self.determinism
        )
        self._evaluator = Evaluator(model, self._objective, self.ranks)

    def _evaluate(self, batches: Iterable[Any]) -> dict[str, float]:
        with self.engine.precision:
            means = self._evaluator.means(batches)
        return {f"val/{name}": value for name, value in means.items()}
