"""The user's objects, checked and made ready before anything is written."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import (
    AbstractContextManager,
    ExitStack,
    contextmanager,
    nullcontext,
    suppress,
)
from functools import partial
from itertools import chain
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from thalweg.core import models, modes
from thalweg.core.access_log import Access, AccessLog
from thalweg.core.backups import keeping_buffers
from thalweg.core.batches import clone, to_device
from thalweg.core.checks import unknown
from thalweg.core.fingerprint import UnfingerprintableError, generators_in
from thalweg.core.losses import LOSSES
from thalweg.core.next_update import forget_updates
from thalweg.core.notices import logger
from thalweg.core.objective import Losses, Objective, step_of
from thalweg.core.seeding import RNGState
from thalweg.core.torch_compat import BatchNorm
from thalweg.data.batch_source import Watch
from thalweg.data.selection import batch_source_for
from thalweg.engine.allocator import releasing_freed_memory
from thalweg.engine.deferred.building import fill_placeholders
from thalweg.engine.determinism import Determinism
from thalweg.engine.queued import QueuedEngine
from thalweg.engine.recipe import Recipe, follows_validation
from thalweg.engine.result import StepResult
from thalweg.engine.state import Restore, in_turn
from thalweg.engine.strategies.sharded_model import ShardedModel
from thalweg.optim.plateau import Plateau
from thalweg.parallel import devices
from thalweg.parallel.context import DistContext
from thalweg.parallel.rank_zero import RankZero
from thalweg.runs import identity
from thalweg.runs.directory import RunDirectory
from thalweg.runs.identity import DATA_PARTS
from thalweg.runs.inputs import Reader
from thalweg.training.best_tracker import BestTracker
from thalweg.training.callbacks import Callbacks, places
from thalweg.training.evaluation import Evaluator
from thalweg.training.results import Results
from thalweg.training.unstored_state import UnstoredState
from thalweg.training.user_state import UserState
from thalweg.training.validation import Val, ValidationSets, Validator

RowKind = Literal["weight", "gradient", "average"]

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
        model: The user's own. If it is sharded, read it through `training/whole_weights.py`.
        rank_zero: For what rank 0 does on behalf of all.
        format_1_identity: For finding a run without evidence, if `format_1` asks for it.
        hooks: Those of the user's hooks that can change the job, and so belong to it.
        follows_val: Validation can change the weights, and so belongs to the job.
        step_log: Observes the model, the loss, the callbacks and those hooks.
    """

    engine: QueuedEngine
    planned_steps: int | None
    results: Results
    unstored: UnstoredState

    def __init__(
        self,
        model: nn.Module,
        loss: Losses,
        train: Any,
        recipe: Recipe,
        val: Val | None,
        ranks: DistContext,
        *,
        shard: bool,
        deterministic: bool,
        val_every: int | None = None,
        callbacks: Sequence[Any] = (),
        format_1: bool = False,
    ) -> None:
        _refuse_meta(model)
        self.model, self.recipe, self.ranks = model, recipe, ranks
        self.rank_zero = RankZero(ranks, self)
        self.device = devices.choose_device(ranks.device, model)
        self.determinism = Determinism(self.device, ranks, enabled=deterministic)
        self.shards: ShardedModel | None = None
        self._will_shard = shard and ranks.size > 1
        if shard and not self._will_shard:
            logger.info("There is one device, so shard=True has nothing to divide.")
        if not self._will_shard:
            fill_placeholders(model)
            if self.device != models.device_of(model):
                model.to(self.device)
        self.objective = Objective(loss, "validate", several=True)
        # BatchNorm cannot train on one sample.
        normalises = any(isinstance(module, BatchNorm) for module in model.modules())
        least = 2 if normalises and not recipe.sync_batch_norm else 1
        self.source = batch_source_for(
            train, seed=recipe.seed, name="train", ranks=ranks, least=least, observe=True
        )
        self.val = ValidationSets(val, val_every, train, ranks)
        self.callbacks = Callbacks(callbacks, model, ranks)
        for own in self.objective.losses.values():
            if isinstance(own, nn.Module):
                own.to(self.device)
        self.aux_modules = self.objective.aux_modules(model)
        self.rng = RNGState(self.device, generators_in((model, self.objective.loss)))
        self.best_tracker = BestTracker(recipe)
        self.val_key: str | None = None
        self.val_metrics: list[str] = []
        self.follows_val = follows_validation(recipe) or self.callbacks.follow_validation
        objects = model, _with_code(self.objective.loss), train
        steering = self.val.data if self.follows_val else None
        self.identity = identity.Objects(*objects, steering)
        self.format_1_identity = (
            identity.Objects(*objects, steering, format_1=True) if format_1 else None
        )
        self.hooks: list[Callable[[StepResult], object]] = []
        self.step_log = AccessLog(libraries=False)
        self._step_accesses: dict[Access, None] = {}

    @property
    def step_code(self) -> list[Any]:
        """The user's objects, besides the model, that run in or between the steps."""
        return [self.objective.loss, *self.hooks, *self.callbacks.members]

    @property
    def plateau(self) -> Plateau | None:
        """The schedule, if it follows validation."""
        schedule = self.engine.schedule
        return schedule if isinstance(schedule, Plateau) else None

    @contextmanager
    def running(self) -> Iterator[None]:
        """Set the modes and build the engine. Afterwards, put back all but the model's weights."""
        with ExitStack() as stack:
            if self._will_shard:
                stack.enter_context(releasing_freed_memory())
            stack.enter_context(self.rng.preserved())
            stack.enter_context(self.source.rng.preserved())
            stack.enter_context(modes.training(self.model))
            stack.enter_context(self.determinism.applied())
            stack.callback(self.identity.record_mutations)
            if self.format_1_identity:
                stack.callback(self.format_1_identity.record_mutations)
            stack.callback(self.source.rewind)
            stack.callback(self.source.close)
            stack.callback(self.val.close)
            stack.callback(forget_updates, self.model)
            stack.enter_context(keeping_buffers(self.aux_modules))

            if models.has_lazy_layers(self.model):
                with modes.evaluating(self.model):  # to give lazy layers their shapes
                    batch = to_device(self.source.first(), models.device_of(self.model))
                    self.rng.seed(self.recipe.seed, "evaluation", 0)
                    for child in self.objective.children or [""]:
                        self.objective.child, self.objective.step = child, 1
                        self.objective(self.model, clone(batch))
            self.identity.digest_data()
            if self.format_1_identity:
                with suppress(UnfingerprintableError):  # then that release has refused the job
                    self.format_1_identity.digest_data()
            self.source.resolve_sharding()
            self._build_engine()
            self.unstored = UnstoredState(
                self.model,
                self.objective.losses.values(),
                self.source.loader.dataset,
                places(self.callbacks.members),
            )
            yield

    def select_hooks(self, hooks: Sequence[Callable[[StepResult], object]]) -> None:
        """Set `hooks` to those that can change the model, the loss or the data."""
        if hooks:
            self.hooks = [*filter(self.user_state().is_reached_by, hooks)]

    def digest_val(self) -> list[str]:
        """Set `val_key`, and return the files whose content it leaves out."""
        if not self.val:
            return []
        self.val_key, mapped = self.rank_zero.run(partial(self.identity.key_of, self.val.data))
        return mapped

    def try_first_batches(self) -> dict[str, str]:
        """Try the loss on the first batch of each loader, and return what `measure_start` does."""
        try:
            start, metrics = self.measure_start(), {}
            if self.val:
                with self._uncounted(), self.engine.preserved():
                    metrics = self._validator.scores(iter, step=1, most_batches=1)
        except Exception as error:
            error.add_note(_HOW_LOSSES_ARE_CALLED)
            raise
        self._check_followed(metrics)
        self.val_metrics = [*metrics]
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
        if not self.val:
            return {}
        with self.step_log if self.follows_val else nullcontext(), self.engine.validating():
            return self._validator.scores(watch, step=step_of(self.model))

    @contextmanager
    def between_steps(self, event: str) -> Iterator[None]:
        """Enclose the callbacks. All ranks give them the whole model, and the same seed."""
        with (
            self.shards.editing() if self.shards else nullcontext(),
            self.source.rng.preserved(),
            self.rng.seeded(self.recipe.seed, event, self.engine.steps),
            self.step_log,
        ):
            yield

    def objects_of(self, reader: Reader) -> tuple[list[Any], dict[int, str]]:
        """Return the user's objects behind a reader of inputs, and by `id` the job's others."""
        if reader == "val":
            return [self.val.data] if self.val else [], {}
        is_data = reader == "data"
        own = [v for part, v in self.identity.objects.items() if (part in DATA_PARTS) == is_data]
        own += [self.source.loader.worker_init_fn] if is_data else self.step_code[1:]
        roots = {id(value) for value in own}
        return own, {key: label for key, label in self.identity.known().items() if key not in roots}

    def is_vouched_for(self, reader: Reader) -> bool:
        """Tell whether one of a reader's objects states its own version, in `__fingerprint__`."""
        return any(hasattr(value, "__fingerprint__") for value in self.objects_of(reader)[0])

    def user_state(self) -> UserState:
        """Find the Python state that the job's code can change."""
        return UserState([*self.identity.objects.values(), *self.step_code])

    def back_up_variables(self, *, for_steps: bool = False) -> Restore:
        """Return a function that puts the `user_state` back. Steps may write to large tensors."""
        skip = self._engines_tensors()
        restores = [self.user_state().backup(skip=skip)]
        if for_steps:
            of_steps = UserState(self.step_code)
            restores.insert(0, of_steps.backup(_BACKUP_BYTES, skip=skip))
        return in_turn(restores)

    def accesses(self, *, clear: bool = False) -> dict[Reader, list[Access]]:
        """Return the files and other inputs that each reader has used since the last `clear`."""
        self._step_accesses |= dict.fromkeys(self.step_log.take())
        tables = self.source.observed.accesses, self._step_accesses, *self.val.accesses()
        data, step, *of_sets = map(list, tables)
        val = [*chain(*of_sets)]
        for table in tables if clear else ():
            table.clear()
        if self.follows_val:
            step, val = step + val, []
        return {"data": data, "step": step, "val": val}

    def collect(self, gradients: bool = False) -> None:
        """Bring a sharded model's weights, and perhaps its gradients, into `model`.

        Its placeholders, which only `fit` makes, stay as they are.
        """
        if self.shards:
            self.shards.collect(gradients=gradients)

    def join(self, kind: RowKind, name: str) -> Tensor:
        """Give rank 0 one whole tensor of a sharded model, by its parameter's name."""
        assert self.shards
        rows: Any = self.shards.local.get_parameter(name)
        if kind == "average" and self.engine.average:
            rows = self.engine.average.state_dict()[name]
        return self.shards.join_on_rank_zero(name, rows.grad if kind == "gradient" else rows)

    def kill_workers(self) -> None:
        """End every loader's workers at once, from any thread."""
        self.source.workers.kill()
        for eval_data in self.val.by_prefix.values():
            eval_data.kill_workers()

    def load_result(self, directory: RunDirectory) -> None:
        """Take over the results of a finished run."""
        self.results.load(directory)

    def _engines_tensors(self) -> set[int]:
        return {id(tensor) for tensor in (*self.model.parameters(), *self.model.buffers())}

    def _uncounted(self) -> AbstractContextManager[None]:
        """Undo what a trial pass adds to a counter that the loss keeps in a global or a closure."""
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
        evaluator = Evaluator(model, self.objective, self.ranks)
        self._validator = Validator(self.val, self.engine, self.objective, evaluator)
        self.results = Results(self.model, self.engine, self.shards, self.callbacks.states)

    def _check_followed(self, metrics: Mapping[str, float]) -> None:
        """Make sure that validation gives every metric that the recipe follows."""
        of_schedule = [self.plateau.metric] if self.plateau else []
        for metric in self.best_tracker.followed + of_schedule:
            if not metrics:
                raise ValueError(f"The recipe follows {metric!r}, so fit needs val=.")
            if metric not in metrics:
                raise unknown("metric", metric, metrics)
        if self.callbacks.follow_validation and not self.val:
            logger.warning("There is no val=, so no callback's after_validation is called.")


def _refuse_meta(model: nn.Module) -> None:
    """Refuse meta tensors. `reset_parameters` would miss any other set-up in an `__init__`."""
    named = chain(model.named_parameters(), model.named_buffers())
    if empty := [name for name, tensor in named if tensor.is_meta]:
        raise ValueError(
            f"The model's {empty[0]!r} is on the meta device, so it has no values to start from. "
            "Pass a factory that builds the model on the CPU, such as `lambda: Net(config)`, or "
            "one that calls `to_empty(device='cpu')` and then initialises it. With shard=True, no "
            "rank then holds all of it."
        )


def _with_code(loss: Losses) -> Any:
    """Return what a loss's identity covers. That includes the order of a dict's losses."""
    if isinstance(loss, Mapping):
        return [(child, LOSSES.with_code(own)) for child, own in loss.items()]
    return LOSSES.with_code(loss)
