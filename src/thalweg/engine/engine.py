"""`Engine`: start a step on the device, read its numbers, and deal with a bad one."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch.optim import Optimizer

from thalweg.core import models
from thalweg.core.batches import clone, cpu_copy
from thalweg.core.checks import check_nonnegative
from thalweg.core.norms import all_finite
from thalweg.core.objective import Loss, Objective
from thalweg.core.scores import HostCopy, weighted_means
from thalweg.core.seeding import RNGState
from thalweg.engine import build
from thalweg.engine.amp.precision import MixedPrecision
from thalweg.engine.amp.registry import create_scaler
from thalweg.engine.amp.scalers import Scaler
from thalweg.engine.attempt import Attempt, untouched_copy
from thalweg.engine.attributes import Attributes
from thalweg.engine.boost.adasum import nodes_for
from thalweg.engine.boost.dim_reduce import DimReduceOptimizer
from thalweg.engine.boost.freezing import Freeze, Freezer
from thalweg.engine.clipping import apply_clip, as_clip
from thalweg.engine.compiled.step import CompiledStep
from thalweg.engine.line_search import search
from thalweg.engine.module_state import Buffers, Weights
from thalweg.engine.nonfinite import explain, from_gradients
from thalweg.engine.optimizers import Optimizers
from thalweg.engine.recipe import Recipe, boost_of, require_recipe
from thalweg.engine.result import Overflow, StepResult
from thalweg.engine.spikes import SpikeDetector, SpikeGuard
from thalweg.engine.state import Attribute, ForwardSnapshot, Scope, StateRegistry, Unused
from thalweg.engine.step import SQUARE_OVERFLOWS, Step
from thalweg.engine.strategies import selection
from thalweg.engine.strategies.base import Components, NoGradientError
from thalweg.engine.strategies.sharded_model import ShardedModel
from thalweg.engine.unfreezing import Unfreezing
from thalweg.optim.catalogue import needs_closure
from thalweg.optim.noisy import DPSGD
from thalweg.parallel.context import DistContext


@dataclass
class _Counts:
    steps: int = 0
    updates: int = 0
    overflows_in_a_row: int = 0


class Engine:
    """One guarded step at a time, for people who keep their own loop.

    A step whose loss, gradient or running statistics are non-finite changes no parameter,
    buffer, optimizer state or schedule position. The model's device and mode, and the random
    streams, are the loop's to set.

    Args:
        distributed: Step together with the other ranks under torchrun, each on batches of its own.
            They all start from the weights of rank 0. A model that is wrapped in DDP implies it.

    Attributes:
        model: The module that is trained in place. A factory is called under the recipe's seed.
        recipe: As it was given.
        precision: A context in which the model computes as in training, for validation.

    Example:
        >>> import torch
        >>> engine = Engine(torch.nn.Linear(4, 1), "l2_loss", Recipe(steps=100, clip=1.0))
        >>> result = engine.step((torch.ones(8, 4), torch.zeros(8, 1)))
        >>> result.step, result.skipped
        (1, False)
    """

    def __init__(
        self,
        model: models.ModelSource | ShardedModel,
        loss: Loss,
        recipe: Recipe,
        *,
        distributed: bool | DistContext = False,
    ) -> None:
        self.recipe = require_recipe(recipe)
        if recipe.early_stopping or recipe.keep_best:
            raise ValueError(
                "early_stopping and keep_best follow validation, which an Engine does not do. "
                "Use tw.fit, or leave them out."
            )
        objective, boost = Objective(loss, "train"), boost_of(recipe)
        shards = model if isinstance(model, ShardedModel) else None
        self._schedule = build.schedule_for(recipe, recipe.steps)
        self.model = (
            model.local if isinstance(model, ShardedModel) else models.build(model, recipe.seed)
        )
        self._ranks = selection.ranks_for(self.model, distributed)
        self._objective = objective
        objective.weigher.is_pooled = recipe.accumulate > 1 or self._ranks.size > 1
        build.prepare_model(self.model, recipe)
        self._device = models.device_of(self.model)
        trainable = [p for p in self.model.parameters() if p.requires_grad]
        members = build.optimizers_for(self.model, recipe, trainable)
        self._optimizers = Optimizers(members, self._schedule(0) if boost.dim_reduce else recipe.lr)
        self._scaler = create_scaler(
            recipe.scaler, recipe.scaler_args, recipe.precision, self.model
        )
        self.precision = MixedPrecision(self.model, recipe.precision)

        freeze, guard = boost.grad_freeze, recipe.spike_guard
        self._freezer = (
            Freezer(self.model, freeze, seed=recipe.seed) if isinstance(freeze, Freeze) else None
        )
        self._spikes = SpikeDetector(guard) if isinstance(guard, SpikeGuard) else None
        self._nodes = nodes_for(boost.nodes, self._ranks)
        self._clip, self._counts = as_clip(recipe.clip), _Counts()
        self._searches = any(needs_closure(type(member)) for member in self._optimizers.members)
        self._rng = objective.rng(self.model) if recipe.accumulate > 1 else None

        self._aux_modules = objective.aux_modules(self.model)
        self._unfreezing = Unfreezing(self.model, recipe, self._optimizers, self._fixed_by())
        computing = shards.computing if shards else self.model
        self._attributes = Attributes(computing, objective.loss, self._aux_modules)
        self._state = self._register_state(is_sharded=shards is not None)
        components = Components(
            objective=objective,
            optimizers=self._optimizers,
            unfreezing=self._unfreezing,
            precision=self.precision,
            scaler=self.scaler,
            state=self._state,
            ranks=self._ranks,
        )
        self._strategy = selection.strategy_for(
            shards or self.model, recipe, components, self._nodes
        )
        modules = [*self.model.modules(), *self._aux_modules.modules()]
        step = CompiledStep if recipe.compile else Step
        self._step = step(self._strategy, components, recipe, modules)

    @property
    def optimizer(self) -> Optimizer:
        """Built from the recipe. It may be changed in place, but not replaced."""
        return self._optimizers.members[0]

    @optimizer.setter
    def optimizer(self, optimizer: Optimizer) -> None:
        raise AttributeError(
            "An Engine's optimizer cannot be replaced. Give Recipe(optimizer=...) its class or a "
            "name from tw.optim.register, or change engine.optimizer.param_groups in place."
        )

    @property
    def scaler(self) -> Scaler:
        """The loss scaler, built from the recipe. It cannot be replaced."""
        return self._scaler

    @scaler.setter
    def scaler(self, scaler: Scaler) -> None:
        raise AttributeError(
            "An Engine's scaler cannot be replaced. Choose it with Recipe(scaler=..., "
            "scaler_args=...), after tw.amp.register_scaler for a class of your own."
        )

    @property
    def steps(self) -> int:
        """Attempts so far."""
        return self._counts.steps

    @steps.setter
    def steps(self, count: int) -> None:
        self._counts.steps = count

    @property
    def updates(self) -> int:
        """Steps that were applied, which is what the schedule counts."""
        return self._counts.updates

    @updates.setter
    def updates(self, count: int) -> None:
        self._counts.updates = count

    def step(self, *batches: Any) -> StepResult:
        """Attempt one update from 1 to `recipe.accumulate` batches.

        Raises:
            FloatingPointError: `recipe.max_skipped` steps in a row were non-finite, or the spike
                guard has run out of tries.
        """
        if not 1 <= len(batches) <= self.recipe.accumulate:
            raise ValueError(
                f"step takes 1 to accumulate={self.recipe.accumulate} batches, got {len(batches)}. "
                "A batch of inputs and targets is one argument: step((x, y))."
            )
        self._unfreezing.check()
        if self._freezer:
            # A plan may freeze all that the loss depends on, where the last layers are unused.
            with suppress(NoGradientError), self._freezer.frozen(self.updates):
                return self._finish(self._launch(batches, guarded=self._step.can_guard))
        return self._finish(self._launch(batches, guarded=self._step.can_guard))

    def state_dict(self) -> dict[str, Any]:
        """Return all that the next step depends on, the global random streams included.

        As with torch's own, the tensors are the live ones: save or copy them before stepping on.
        """
        return self._state.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from a `state_dict`, which may come from another device."""
        self._state.load_state_dict(state)

    def _fixed_by(self) -> str | None:
        """Name what needs to know all trainable parameters from the start."""
        if self._ranks.size > 1:
            return "several ranks"
        is_fixed = self._searches or isinstance(self.optimizer, DPSGD | DimReduceOptimizer)
        return type(self.optimizer).__name__ if is_fixed else None

    def _register_state(self, *, is_sharded: bool) -> StateRegistry:
        rollback, forward, per_rank = Scope.ROLLBACK, Scope.FORWARD, Scope.PER_RANK
        own_weights = per_rank if is_sharded else Scope.CHECKPOINT
        own_moments = per_rank if is_sharded or self._nodes else Scope.CHECKPOINT
        state = StateRegistry(self._device)
        register = state.register
        register("model", Weights(self.model), rollback | own_weights)
        register("buffers", Buffers(self.model, persistent=False), rollback | forward | per_rank)
        register("attributes", self._attributes, forward | per_rank | Scope.OPTIONAL)
        register("unfrozen", self._unfreezing, forward | Scope.OPTIONAL)
        register("optimizer", self._optimizers, rollback | own_moments)
        register("loss_buffers", Buffers(self._aux_modules, persistent=True), forward | per_rank)
        register("scaler", self.scaler)
        register("spike_guard", self._spikes or Unused(), own_moments)
        register("random", RNGState(self._device))
        register("steps", Attribute(self._counts, "steps"))
        register("updates", Attribute(self._counts, "updates"), rollback)
        register("overflows_in_a_row", Attribute(self._counts, "overflows_in_a_row"))
        return state

    def _launch(
        self,
        batches: Sequence[Any],
        *,
        guarded: bool,
        ahead: int = 0,
        reseed: Callable[[], None] | None = None,
    ) -> Attempt:
        """Queue a step on the device, without waiting for it.

        Args:
            ahead: How many steps are queued before it. They are taken to be healthy.
        """
        lr = check_nonnegative("The schedule's rate", self._schedule(self.updates + ahead))
        if self._rng and guarded and reseed is None:  # a weight may turn out to be 0
            reseed = partial(self._rng.load_state_dict, self._rng.state_dict())
        kept = untouched_copy(batches, self._device) if reseed else batches
        scale, start = self.scaler.get_scale(), ForwardSnapshot(self._state)
        restore_optimizers = self._optimizers.backup_for_skip() if guarded else None
        try:
            tensors = self._step.guarded(batches, lr) if guarded else self._step.gradient(batches)
            extra = tensors.norms if tensors.refused is None else [*tensors.norms, tensors.refused]
            numbers = HostCopy(tensors.scores, extra)
        except BaseException:
            start.restore()  # a loop may catch an out-of-memory error and go on
            raise
        return Attempt(
            batches=kept,
            lr=lr,
            scale=scale,
            start=start,
            numbers=numbers,
            reseed=reseed,
            restore_optimizers=restore_optimizers,
        )

    def _finish(self, attempt: Attempt) -> StepResult:
        """Wait for the step. Unless the device has made its update, the host decides on it."""
        if attempt.was_refused:
            self._resume_after(attempt)
        try:
            scores = attempt.numbers.scores()
        except ValueError:
            attempt.start.restore()
            raise
        weights = [weight for _, weight in scores]
        if attempt.was_refused and len(attempt.batches) > 1 and not all(weights):
            return self._finish(self._repeat(attempt))

        means, has_weight = weighted_means(scores), any(weights)
        loss, spikes = means.pop("loss"), self._spikes
        grad_norm, finite = self._gradient_norm(attempt)
        finite &= math.isfinite(loss)
        overflow = rolled_back_to = None
        if attempt.is_guarded and not attempt.was_refused:
            self.updates += 1
        elif not has_weight:
            attempt.start.restore()
            self._strategy.zero_grad()
            grad_norm = 0.0
        elif spikes and spikes.is_spike(loss):
            rolled_back_to = self._roll_back(spikes, loss, attempt.start)
        elif finite:
            if spikes:
                self._keep_if_due(spikes, loss, attempt.start)
            overflow = self._update(attempt, grad_norm, loss)
        else:
            overflow = explain(self.model, self._strategy, attempt.batches, attempt.start, loss)
            if spikes and spikes.is_stuck(overflow, self._counts.overflows_in_a_row + 1):
                rolled_back_to = self._roll_back(spikes, loss, attempt.start)

        self.steps += 1
        if has_weight and rolled_back_to is None:
            self.scaler.update(finite)
            self._count(overflow)
        return StepResult(
            step=self.steps,
            loss=loss,
            metrics=means,
            lr=attempt.lr,
            grad_norm=grad_norm,
            loss_scale=attempt.scale,
            skipped=not has_weight or overflow is not None or rolled_back_to is not None,
            culprit=overflow.layer if overflow else None,
            phase=overflow.phase if overflow else None,
            bad_batch=overflow.batch if overflow else None,
            bad_rank=overflow.rank if overflow else None,
            rolled_back_to=rolled_back_to,
        )

    def _resume_after(self, refused: Attempt) -> None:
        assert refused.restore_optimizers
        refused.restore_optimizers()
        self._step.resume()

    def _repeat(self, refused: Attempt) -> Attempt:
        """Compute a refused step's gradient again, since the one in place is not its own."""
        assert refused.reseed
        refused.start.restore()
        refused.reseed()
        return self._launch(refused.batches, guarded=False, reseed=refused.reseed)

    def _gradient_norm(self, attempt: Attempt) -> tuple[float, bool]:
        """Return the norm, and whether the gradient and the running statistics are finite."""
        norms = attempt.norms
        finite = all(map(math.isfinite, norms))
        if self._nodes:  # each has a gradient of its own, and all must take the same path
            finite = not self._ranks.any(not finite)
        if finite:
            return norms[0], True
        grads = self._strategy.gradients()
        if self._ranks.any(not all_finite([*grads, *self._step.statistics()])):
            return norms[0], False
        return self._strategy.wide_norm(grads), True  # only the squares overflowed

    def _update(self, attempt: Attempt, grad_norm: float, loss: float) -> Overflow | None:
        """Clip and update from a finite gradient. If that overflows, undo it and say where."""
        if self._clip:
            apply_clip(self._clip, self._strategy.gradients(), grad_norm)
        self._optimizers.set_lr(attempt.lr)
        update: Callable[[], None] = self._optimizers.step
        if self._searches:
            closure = self._strategy, attempt.batches, attempt.start, loss
            update = partial(search, self.optimizer, *closure)
        # Finite gradients can still spoil the weights: by a search, or as their squares overflow.
        risky = self._searches or not (self._clip or grad_norm < SQUARE_OVERFLOWS)
        risky |= self._optimizers.computes_in_float16
        if self._nodes:
            update = partial(self._nodes.step, self._optimizers.parameters, update)
            risky = self._ranks.any(risky)
        before = clone(self._state.state_dict(Scope.ROLLBACK)) if risky else None
        update()
        if before and self._ranks.any(not self._optimizers.are_finite()):
            self._state.load_state_dict(before, Scope.ROLLBACK)
            attempt.start.restore()
            found = Overflow("loss", None) if self._searches else from_gradients(self.model)
            return self._ranks.broadcast(found)
        self.updates += 1
        return None

    def _roll_back(self, spikes: SpikeDetector, loss: float, start: ForwardSnapshot) -> int:
        """Go back to the last good state, and return the step that left it."""
        start.restore()
        good = spikes.roll_back(self.steps + 1, loss)
        self._state.load_state_dict(good, Scope.ROLLBACK)
        self._counts.overflows_in_a_row = 0
        return int(good["steps"])

    def _keep_if_due(self, spikes: SpikeDetector, loss: float, start: ForwardSnapshot) -> None:
        """An ordinary loss shows that the last update did no harm, so copy what it left."""
        good = None
        if spikes.wants_copy(self.updates):
            with start.revisited():
                good = cpu_copy(self._state.state_dict(Scope.ROLLBACK)) | {"steps": self.steps}
        spikes.accept(loss, good)

    def _count(self, overflow: Overflow | None) -> None:
        in_a_row = self._counts.overflows_in_a_row + 1 if overflow else 0
        self._counts.overflows_in_a_row = in_a_row
        if in_a_row >= self.recipe.max_skipped:
            raise FloatingPointError(
                f"{in_a_row} steps in a row were non-finite, the last (step {self.steps}) in "
                f"{overflow}. None of them changed the model. Check the data and that place, "
                "lower lr, or raise Recipe(max_skipped=...)."
            )
