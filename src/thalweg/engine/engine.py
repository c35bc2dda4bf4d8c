"""`Engine`: start a step on the device, read its numbers, and deal with a bad one."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import nn
from torch.optim import Optimizer

from thalweg.core import models
from thalweg.core.batches import cpu_copy
from thalweg.core.checks import check_nonnegative
from thalweg.core.next_update import NextUpdate, NoUpdateError, note_updates
from thalweg.core.objective import Loss, Losses, Objective, note_step
from thalweg.core.scores import HostCopy
from thalweg.core.seeding import RNGState
from thalweg.engine import build
from thalweg.engine.alternation import take_turns
from thalweg.engine.amp.precision import MixedPrecision
from thalweg.engine.amp.registry import create_scaler
from thalweg.engine.amp.scalers import Scaler
from thalweg.engine.attempt import Attempt, untouched_copy
from thalweg.engine.attributes import Attributes
from thalweg.engine.boost.adasum import nodes_for
from thalweg.engine.boost.dim_reduce import DimReduceOptimizer
from thalweg.engine.boost.freezing import Freeze, Freezer
from thalweg.engine.clipping import as_clip
from thalweg.engine.compiled.step import CompiledStep
from thalweg.engine.ema import WeightAverage
from thalweg.engine.host_update import HostUpdate, Outcome
from thalweg.engine.module_state import Buffers, Weights
from thalweg.engine.optimizers import Optimizers
from thalweg.engine.out_of_memory import BatchSizeSearch, is_out_of_memory
from thalweg.engine.recipe import Recipe, boost_of, require_recipe
from thalweg.engine.result import Overflow, StepResult
from thalweg.engine.spikes import SpikeDetector, SpikeGuard
from thalweg.engine.state import Attribute, ForwardSnapshot, Scope, StateRegistry, Unused, in_turn
from thalweg.engine.step import Step
from thalweg.engine.strategies import selection
from thalweg.engine.strategies.base import Components, NoGradientError
from thalweg.engine.strategies.sharded_model import ShardedModel
from thalweg.engine.unfreezing import SEVERAL_RANKS, Unfreezing
from thalweg.optim.noisy import DPSGD
from thalweg.optim.plateau import Plateau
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
        loss: As for `fit`.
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
        loss: Losses,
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
        self._objective = objective = Objective(loss, "train", several=True)
        shards = model if isinstance(model, ShardedModel) else None
        self._is_sharded = shards is not None
        self._schedule, self._counts = build.schedule_for(recipe), _Counts()
        self.model = (
            model.local if isinstance(model, ShardedModel) else models.build(model, recipe.seed)
        )
        self._ranks = selection.ranks_for(self.model, distributed)
        objective.weigher.is_pooled = recipe.accumulate > 1 or self._ranks.size > 1
        build.prepare_model(self.model, recipe, objective)
        self._note_step_in(self.model)
        self._device, boost = models.device_of(self.model), boost_of(recipe)
        self._optimizers, self._unfreezing = self._build_optimizers()
        self._scaler = create_scaler(
            recipe.scaler, recipe.scaler_args, recipe.precision, self.model
        )
        self.precision = MixedPrecision(self.model, recipe.precision)

        freeze, guard = boost.grad_freeze, recipe.spike_guard
        self._freezer = (
            Freezer(self.model, freeze, seed=recipe.seed) if isinstance(freeze, Freeze) else None
        )
        self._spikes = SpikeDetector(guard) if isinstance(guard, SpikeGuard) else None
        self._skip_steps = frozenset(recipe.skip_steps)
        self._nodes = nodes_for(boost.nodes, self._ranks)
        self._rng = objective.rng(self.model) if recipe.accumulate > 1 else None

        self._aux_modules = objective.aux_modules(self.model)
        computing = shards.computing if shards else self.model
        self._attributes = Attributes(computing, objective.losses, self._aux_modules)
        self._state = self._register_state()
        components = Components(
            objective=objective,
            optimizers=self._optimizers,
            unfreezing=self._unfreezing,
            precision=self.precision,
            scaler=self.scaler,
            state=self._state,
            ranks=self._ranks,
            checkpointing=build.checkpointing_for(computing, recipe, objective),
        )
        self._strategy = strategy = selection.strategy_for(
            shards or self.model, recipe, components, self._nodes
        )
        self._average = self._start_average()
        modules = [*self.model.modules(), *self._aux_modules.modules()]
        step = CompiledStep if recipe.compile else Step
        self._step = step(strategy, components, recipe, modules, self._average)
        clip = as_clip(recipe.clip)
        self._host = HostUpdate(self.model, strategy, components, self._step, clip, self._nodes)
        note_updates(shards.whole if shards else self.model, self._next_update)

    @property
    def optimizer(self) -> Optimizer:
        """Built from the recipe. It may be changed in place, but not replaced.

        With groups or several losses, it is the first of `optimizers`.
        """
        return self._optimizers.members[0]

    @optimizer.setter
    def optimizer(self, optimizer: Optimizer) -> None:
        raise AttributeError(
            "An Engine's optimizer cannot be replaced. Give Recipe(optimizer=...) its class or a "
            "name from tw.optim.register, or change engine.optimizer.param_groups in place."
        )

    @property
    def optimizers(self) -> tuple[Optimizer, ...]:
        """For each loss in turn: that of the parameters in no `Group`, and then each group's."""
        return tuple(self._optimizers.members)

    @property
    def schedule(self) -> Any:
        """The function from updates to the rate. For "plateau", call its `step(val_loss)`."""
        return self._schedule

    @property
    def ema(self) -> dict[str, Any] | None:
        """The averaged weights, as a state dict of live tensors. None without `Recipe(ema=)`."""
        return self._average.weights() if self._average else None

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
        if self.steps + 1 in self._skip_steps:
            return self._pass_over()
        if self._objective.children:
            return self._step_in_turns(batches)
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

    def _note_step_in(self, model: nn.Module) -> None:
        """Let evaluation find the step for a loss that takes it, without keeping this alive."""
        note_step(model, partial(getattr, self._counts, "steps"))

    def _next_update(self, loss: Loss) -> NextUpdate:
        """Describe the next update for diagnostics. Of several losses, it is that of `loss`."""
        if self._is_sharded:
            raise NoUpdateError("With shard=True, no rank has the whole of the optimizer's state.")
        child: str | None = ""
        if self._objective.children:
            child = next((name for name, own in self._objective.loss.items() if own == loss), None)
        if child is None:
            raise NoUpdateError("The loss is none of those in the dict that the model trains on.")
        return NextUpdate(
            build.next_rate(self._schedule, self.updates),
            self._optimizers.rate_ratios(self.steps + 1, child),
            as_clip(self.recipe.clip),
        )

    def _build_optimizers(self) -> tuple[Optimizers, Unfreezing]:
        model, recipe, children = self.model, self.recipe, self._objective.children

        def of(parameters: list[Any]) -> list[Optimizer]:
            return build.optimizers_for(model, recipe, parameters, children)

        members = of([p for p in model.parameters() if p.requires_grad])
        lr = self._schedule(0) if boost_of(recipe).dim_reduce else recipe.lr
        optimizers = Optimizers(members, lr, build.peak_of(recipe))
        # Some need to know all trainable parameters from the start.
        is_fixed = optimizers.searches or isinstance(members[0], DPSGD | DimReduceOptimizer)
        obstacle = type(members[0]).__name__ if is_fixed else None
        obstacle = SEVERAL_RANKS if self._ranks.size > 1 else obstacle
        return optimizers, Unfreezing(model, optimizers, of, obstacle)

    def _start_average(self) -> WeightAverage | None:
        """Call this once every rank has the weights of rank 0."""
        if self.recipe.ema is None:
            return None
        average = WeightAverage(self.model, self.recipe.ema)
        self._unfreezing.on_unfreeze = average.include
        scope = Scope.ROLLBACK | Scope.PER_RANK if self._is_sharded else Scope.ROLLBACK
        self._state.register("ema", average, scope)
        return average

    def _register_state(self) -> StateRegistry:
        rollback, forward, per_rank = Scope.ROLLBACK, Scope.FORWARD, Scope.PER_RANK
        own_weights = per_rank if self._is_sharded else Scope.CHECKPOINT
        own_moments = per_rank if self._is_sharded or self._nodes else Scope.CHECKPOINT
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
        if isinstance(self._schedule, Plateau):
            register("schedule", self._schedule, rollback | Scope.OPTIONAL)
        return state

    def _activate(self, step: int, child: str = "") -> None:
        """Say which step, counted from 1, and which child's loss the next passes are for."""
        self._objective.step, self._objective.child = step, child
        self._optimizers.activate(step, child)

    def _launch(
        self,
        batches: Sequence[Any],
        *,
        guarded: bool,
        ahead: int = 0,
        child: str = "",
        reseed: Callable[[], None] | None = None,
    ) -> Attempt:
        """Queue a step on the device, without waiting for it.

        Args:
            ahead: How many steps are queued before it. They are taken to be healthy.
        """
        lr = check_nonnegative("The schedule's rate", self._schedule(self.updates + ahead))
        self._activate(step := self.steps + ahead + 1, child)
        if self._rng and guarded and reseed is None:  # a weight may turn out to be 0
            reseed = partial(self._rng.load_state_dict, self._rng.state_dict())
        kept = untouched_copy(batches, self._device) if reseed else batches
        scale, start = self.scaler.get_scale(), ForwardSnapshot(self._state)
        restore_optimizers = self._optimizers.backup_for_skip() if guarded else None
        try:
            tensors = self._step.guarded(batches, lr) if guarded else self._step.gradient(batches)
            extra = tensors.norms if tensors.refused is None else [*tensors.norms, tensors.refused]
            numbers = HostCopy(tensors.scores, extra)
        except BaseException as error:
            start.restore()  # a loop may catch an out-of-memory error and go on
            self._advise(error, kept)
            raise
        return Attempt(
            step=step,
            batches=kept,
            lr=lr,
            scale=scale,
            start=start,
            numbers=numbers,
            reseed=reseed,
            restore_optimizers=restore_optimizers,
        )

    def _advise(self, error: BaseException, batches: Sequence[Any]) -> None:
        """Have an out-of-memory error say which `accumulate` would fit."""
        if is_out_of_memory(error):
            BatchSizeSearch(self._strategy, self._optimizers, self._state).advise(
                error, batches, self.recipe.accumulate
            )

    def _finish(self, attempt: Attempt) -> StepResult:
        """Wait for the step. Unless the device has made its update, the host decides on it."""
        if attempt.was_refused:
            self._resume_after(attempt)
        outcome, spikes = self._host.read(attempt), self._spikes
        if attempt.is_guarded and not attempt.was_refused:
            self.updates += 1
            return self._conclude(outcome, attempt.lr, attempt.scale)
        is_void = attempt.was_refused and len(attempt.batches) > 1
        if is_void and not all(weight for _, weight in attempt.numbers.scores()):
            return self._finish(self._repeat(attempt))

        self._activate(attempt.step)
        if not outcome.weight:
            attempt.start.restore()
            self._strategy.zero_grad()
        elif spikes and spikes.is_spike(outcome.loss):
            self._roll_back(spikes, outcome, attempt.start)
        else:
            if spikes and outcome.is_finite:
                spikes.accept(outcome.loss, self._copy_if_due(spikes, attempt.start))
            outcome.overflow = self._update(attempt, outcome)
            self._after_update(outcome, attempt.start)
        return self._conclude(outcome, attempt.lr, attempt.scale)

    def _pass_over(self) -> StepResult:
        self._strategy.zero_grad()
        nothing = Outcome({"loss": math.nan}, weight=0.0, grad_norm=math.nan, is_finite=True)
        return self._conclude(nothing, self._schedule(self.updates), self.scaler.get_scale())

    def _step_in_turns(self, batches: Sequence[Any]) -> StepResult:
        """Make a step of several losses. If one of them is bad, no child keeps its update."""
        start, spikes = ForwardSnapshot(self._state), self._spikes
        good, undo = self._copy_if_due(spikes, start) if spikes else None, [start.restore]

        def launch(batches: Sequence[Any], child: str) -> Attempt:
            return self._launch(batches, guarded=False, child=child)

        try:
            attempt, outcome = take_turns(self._host, launch, batches, undo)
        except BaseException:
            in_turn(undo[::-1])()
            raise
        is_spike = spikes is not None and spikes.is_spike(outcome.loss)
        if is_spike or outcome.overflow:
            in_turn(undo[::-1])()
        if spikes and is_spike:
            self._roll_back(spikes, outcome, start)
        elif outcome.weight:
            if spikes and outcome.is_finite:
                spikes.accept(outcome.loss, good)
            self._after_update(outcome, start)
        return self._conclude(outcome, attempt.lr, attempt.scale)

    def _update(self, attempt: Attempt, outcome: Outcome) -> Overflow | None:
        return self._host.apply(attempt, outcome)

    def _after_update(self, outcome: Outcome, start: ForwardSnapshot) -> None:
        """Count and average the host's update, or roll back from overflows that do not end."""
        spikes, in_a_row = self._spikes, self._counts.overflows_in_a_row + 1
        if outcome.overflow is None:
            self.updates += 1
            if self._average:
                self._average.update()
        elif spikes and not outcome.is_finite and spikes.is_stuck(outcome.overflow, in_a_row):
            self._roll_back(spikes, outcome, start)

    def _conclude(self, outcome: Outcome, lr: float, scale: float) -> StepResult:
        """Count the step, and adjust the loss scale."""
        overflow = outcome.overflow
        tried_update = outcome.weight and outcome.rolled_back_to is None
        self.steps += 1
        if tried_update:
            self.scaler.update(outcome.is_finite)
            self._count_overflow(overflow)
        return StepResult(
            step=self.steps,
            loss=outcome.loss,
            metrics={name: value for name, value in outcome.means.items() if name != "loss"},
            lr=lr,
            grad_norm=outcome.grad_norm,
            loss_scale=scale,
            skipped=not tried_update or overflow is not None,
            culprit=overflow.layer if overflow else None,
            phase=overflow.phase if overflow else None,
            bad_batch=overflow.batch if overflow else None,
            bad_rank=overflow.rank if overflow else None,
            rolled_back_to=outcome.rolled_back_to,
            group_lrs=self._optimizers.group_rates(self.recipe.groups, self.steps, lr),
            weight=outcome.weight,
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

    def _roll_back(self, spikes: SpikeDetector, outcome: Outcome, start: ForwardSnapshot) -> None:
        """Go back to the last good state, and note in `outcome` which step that was."""
        start.restore()
        good = spikes.roll_back(self.steps + 1, outcome.loss)
        self._state.load_state_dict(good, Scope.ROLLBACK)
        self._counts.overflows_in_a_row = 0
        outcome.rolled_back_to = int(good["steps"])

    def _copy_if_due(self, spikes: SpikeDetector, start: ForwardSnapshot) -> dict[str, Any] | None:
        """Copy what the last update has left. An ordinary loss will show that it did no harm."""
        if not spikes.wants_copy(self.updates):
            return None
        with start.revisited():
            return dict(cpu_copy(self._state.state_dict(Scope.ROLLBACK)), steps=self.steps)

    def _count_overflow(self, overflow: Overflow | None) -> None:
        in_a_row = self._counts.overflows_in_a_row + 1 if overflow else 0
        self._counts.overflows_in_a_row = in_a_row
        if in_a_row >= self.recipe.max_skipped:
            raise FloatingPointError(
                f"{in_a_row} steps in a row were non-finite, the last (step {self.steps}) in "
                f"{overflow}. None of them changed the model. Check the data and that place, "
                "lower lr, or raise Recipe(max_skipped=...)."
            )
