"""The user's objects, checked and made ready before anything is written."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import (
    AbstractContextManager,
    ExitStack,
    closing,
    contextmanager,
    nullcontext,
    suppress,
)
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from thalweg.core import models, modes
from thalweg.core.access_log import Access, AccessLog
from thalweg.core.batches import to_device
from thalweg.core.fingerprint import UnfingerprintableError, generators_in
from thalweg.core.losses import LOSSES
from thalweg.core.notices import logger
from thalweg.core.objective import Loss, Objective
from thalweg.core.seeding import RNGState
from thalweg.core.torch_compat import BatchNorm
from thalweg.data.batch_source import Watch
from thalweg.data.eval_data import Data, EvalData
from thalweg.data.selection import batch_source_for
from thalweg.engine.determinism import Determinism
from thalweg.engine.queued import QueuedEngine
from thalweg.engine.recipe import Recipe
from thalweg.engine.result import StepResult
from thalweg.engine.state import Restore, in_turn
from thalweg.engine.strategies.sharded_model import ShardedModel
from thalweg.parallel import devices
from thalweg.parallel.context import DistContext
from thalweg.parallel.rank_zero import RankZero
from thalweg.runs import identity
from thalweg.runs.directory import RunDirectory
from thalweg.runs.identity import DATA_PARTS
from thalweg.runs.inputs import Reader
from thalweg.training.best_tracker import BestTracker
from thalweg.training.evaluation import Evaluator
from thalweg.training.unstored_state import UnstoredState
from thalweg.training.user_state import UserState

_BACKUP_BYTES = 2**30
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
        format_1_identity: For finding a run without evidence, if `format_1` asks for it.
        hooks: Those of the user's hooks that can change the job, and so belong to it.
        step_log: Observes the model, the loss and those hooks.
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
        format_1: bool = False,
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
        self.objective = Objective(loss, "validate")
        # BatchNorm cannot train on one sample.
        normalises = any(isinstance(module, BatchNorm) for module in model.modules())
        least = 2 if normalises and not recipe.sync_batch_norm else 1
        self.source = batch_source_for(
            train, seed=recipe.seed, name="train", ranks=ranks, least=least, observe=True
        )
        self._val = None if val is None else EvalData(val, name="val", ranks=ranks, observe=True)
        if self._val is not None:
            self._val.warn_of_dropped_samples()
        if isinstance(loss, nn.Module):
            loss.to(self.device)
        self.aux_modules = self.objective.aux_modules(model)
        self.rng = RNGState(self.device, generators_in((model, self.objective.loss)))
        self.best_tracker = BestTracker(recipe)
        self.val_key: str | None = None
        self.follows_val = bool(recipe.early_stopping or recipe.keep_best)
        objects = model, LOSSES.with_code(self.objective.loss), train
        steering = val if self.follows_val else None
        self.identity = identity.Objects(*objects, steering)
        self.format_1_identity = (
            identity.Objects(*objects, steering, format_1=True) if format_1 else None
        )
        self.hooks: list[Callable[[StepResult], object]] = []
        self.step_log = AccessLog(libraries=False)
        self._step_accesses: dict[Access, None] = {}

    @contextmanager
    def running(self) -> Iterator[None]:
        """Set the modes and build the engine. Afterwards, put back all but the model's weights."""
        with ExitStack() as stack:
            stack.enter_context(self.rng.preserved())
            stack.enter_context(self.source.rng.preserved())
            stack.enter_context(modes.training(self.model))
            stack.enter_context(self.determinism.applied())
            stack.callback(self.identity.record_mutations)
            if self.format_1_identity:
                stack.callback(self.format_1_identity.record_mutations)
            stack.callback(self.source.rewind)
            stack.callback(self.source.close)
            if self._val is not None:
                stack.callback(self._val.close)
            stack.enter_context(models.keeping_buffers(self.aux_modules))

            if any(map(nn.parameter.is_lazy, [*self.model.parameters(), *self.model.buffers()])):
                with modes.evaluating(self.model):  # to give lazy layers their shapes
                    batch = to_device(self.source.first(), models.device_of(self.model))
                    self.rng.seed(self.recipe.seed, "evaluation", 0)
                    self.objective(self.model, batch)
            self.identity.digest_data()
            if self.format_1_identity:
                with suppress(UnfingerprintableError):  # then that release has refused the job
                    self.format_1_identity.digest_data()
            self.source.resolve_sharding()
            self._build_engine()
            self.unstored = UnstoredState(self.objective.loss, self.source.loader.dataset)
            yield

    def digest_val(self) -> list[str]:
        """Set `val_key`, and return the files whose content it leaves out."""
        if self._val is None:
            return []
        self.val_key, mapped = self.rank_zero.run(partial(self.identity.key_of, self._val.data))
        return mapped

    def try_first_batches(self) -> dict[str, str]:
        """Try the loss on the first batch of each loader, and return what `measure_start` does."""
        try:
            start, metrics = self.measure_start(), {}
            if self._val is not None:
                with (
                    self._uncounted(),
                    closing(iter(self._val)) as batches,
                    self.engine.preserved(),
                ):
                    metrics = self._evaluate([next(batches)])
        except Exception as error:
            error.add_note(_HOW_LOSSES_ARE_CALLED)
            raise
        self.best_tracker.check(metrics)
        return start

    def measure_start(self) -> dict[str, str]:
        """Return the first batch's loss and digest with the platform, leaving no trace."""
        batch = self.source.first()
        with self._uncounted(), self.step_log:
            loss = self.engine.trial(batch)
        kind = "cpu" if self.device.type == "cpu" else devices.describe(self.device)
        kind += f", {self.ranks.size} ranks" if self.ranks.size > 1 else ""  # their noise differs
        start = {
            "loss": str(loss),
            "batch": f"{self.source.observed.digest:016x}",
            "platform": f"{kind}, torch {torch.__version__}, numpy {np.__version__}",
            "device": devices.describe(self.device),
        }
        is_exact = self.ranks.size == 1 and not self.determinism.causes
        return start | {"exact_on": devices.processor()} if is_exact else start

    def validate(self, watch: Watch = iter) -> dict[str, float]:
        """Return the "val/" metrics; none if there is no `val`."""
        if self._val is None:
            return {}
        with (
            self.step_log if self.follows_val else nullcontext(),
            closing(self._val.read(watch)) as batches,
            self.engine.validating(),
        ):
            return self._evaluate(batches)

    def objects_of(self, reader: Reader) -> tuple[list[Any], dict[int, str]]:
        """Return the user's objects behind a reader of inputs, and those not to enter."""
        if reader == "val":
            return [] if self._val is None else [self._val.data], {}
        is_data = reader == "data"
        own = [v for part, v in self.identity.objects.items() if (part in DATA_PARTS) == is_data]
        own += [self.source.loader.worker_init_fn] if is_data else self.hooks
        roots = {id(value) for value in own}
        return own, {key: label for key, label in self.identity.known().items() if key not in roots}

    def is_vouched_for(self, reader: Reader) -> bool:
        """Tell whether the user has given a version to one of a reader's objects."""
        return any(hasattr(value, "__fingerprint__") for value in self.objects_of(reader)[0])

    def user_state(self) -> UserState:
        """Find the Python state that the job's code can change."""
        return UserState([*self.identity.objects.values(), *self.hooks])

    def back_up_variables(self, *, for_steps: bool = False) -> Restore:
        """Return a function that puts the `user_state` back. Steps may write to large tensors."""
        skip = self._engines_tensors()
        restores = [self.user_state().backup(skip=skip)]
        if for_steps:
            of_steps = UserState([self.objective.loss, *self.hooks])
            restores.insert(0, of_steps.backup(_BACKUP_BYTES, skip=skip))
        return in_turn(restores)

    def accesses(self, *, clear: bool = False) -> dict[Reader, list[Access]]:
        """Return what has been observed since it was last cleared."""
        self._step_accesses |= dict.fromkeys(self.step_log.take())
        of_val = self._val.observed.accesses if self._val else {}
        tables = self.source.observed.accesses, self._step_accesses, of_val
        data, step, val = map(list, tables)
        for table in tables if clear else ():
            table.clear()
        if self.follows_val:
            step, val = step + val, []
        return {"data": data, "step": step, "val": val}

    def collect(self, gradients: bool = False) -> None:
        """Bring a sharded model's weights, and perhaps its gradients, into `model`."""
        if self.shards:
            self.shards.collect(gradients=gradients)

    def take_result(self) -> None:
        """Put the last weights into `model`, or the best if the recipe keeps those."""
        self.collect()
        if best := self.best_tracker.best:
            models.load_weights(self.model, best["weights"], own=True)

    def load_result(self, run: Path) -> None:
        """Take over the weights of a finished run."""
        RunDirectory(run).load_weights(self.model, own=True)
        if self.shards:
            self.shards.distribute()

    def _engines_tensors(self) -> set[int]:
        return {id(tensor) for tensor in (*self.model.parameters(), *self.model.buffers())}

    def _uncounted(self) -> AbstractContextManager[None]:
        """Keep a trial pass out of a count of steps in a global or a closure."""
        state = UserState([self.objective.loss])
        return state.undoing_counts(self.engine.undone.attributes, self._engines_tensors())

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
            model, self.objective.loss, recipe, self.ranks, self.rng, self.determinism
        )
        self._evaluator = Evaluator(model, self.objective, self.ranks)

    def _evaluate(self, batches: Iterable[Any]) -> dict[str, float]:
        with self.engine.precision:
            means = self._evaluator.means(batches)
        return {f"val/{name}": value for name, value in means.items()}
