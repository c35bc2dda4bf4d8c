"""The guarded step."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from torch import Tensor

from thalweg.core import models
from thalweg.core.batches import cpu_copy
from thalweg.core.checks import check_nonnegative
from thalweg.core.norms import all_finite, global_norm
from thalweg.core.notices import warn
from thalweg.core.objective import Loss, Objective, Score, means_and_floats, pooled
from thalweg.core.seeding import RNGState
from thalweg.engine import build
from thalweg.engine.amp.precision import MixedPrecision
from thalweg.engine.boost.adasum import nodes_for
from thalweg.engine.boost.freezing import Freeze, Freezer
from thalweg.engine.clipping import apply_clip, as_clip
from thalweg.engine.forward_snapshot import ForwardSnapshot
from thalweg.engine.line_search import search
from thalweg.engine.nonfinite import Overflow, explain, from_gradients, running_statistics
from thalweg.engine.recipe import Recipe, require_recipe
from thalweg.engine.result import StepResult
from thalweg.engine.spikes import SpikeDetector, SpikeGuard
from thalweg.engine.state import learned_state, load_learned_state, undone_unless_finite
from thalweg.engine.strategies import selection
from thalweg.engine.strategies.fsdp import FSDP
from thalweg.engine.strategies.sharded_model import ShardedModel
from thalweg.engine.strategies.single import NoGradientError, Parts, mean_loss
from thalweg.optim.fused import lean_step
from thalweg.parallel.context import DistContext

_SQUARE_OVERFLOWS = 1e18  # in float32, with some room for sums of squares


class Engine:
    """One guarded step at a time, for people who keep their own loop.

    A step whose loss, gradient or running statistics are non-finite changes no parameter,
    buffer, optimizer state or schedule position. The model's device and mode, and the random
    streams, are the loop's to set.

    Args:
        distributed: Step together with the other ranks under torchrun, each on batches of its own.
            They all start from the first one's weights. A model that is wrapped in DDP implies it.

    Attributes:
        model: The module that is trained in place. A factory is called under the recipe's seed.
        recipe: As it was given.
        optimizer: Built from the recipe.
        scaler: The loss scaler, likewise.
        precision: A context in which the model computes as in training, for validation.
        steps: Attempts so far.
        updates: Steps that were applied, which is what the schedule counts.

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
        objective = Objective(loss, "train")
        self._schedule = build.schedule_for(recipe, recipe.steps)
        self.model = (
            model.local if isinstance(model, ShardedModel) else models.build(model, recipe.seed)
        )
        self._ranks = selection.ranks_for(self.model, distributed)
        build.prepare_model(self.model, recipe)
        self.optimizer = build.optimizer_for(self.model, recipe)
        self.scaler = build.scaler_for(self.model, recipe)
        self.precision = MixedPrecision(self.model, recipe.precision)
        self.steps = self.updates = self._overflows_in_a_row = 0

        self._aux_modules = objective.aux_modules(self.model)
        self._buffer_owners = models.BufferBackup.owners(self.model, self._aux_modules)
        self._nodes = nodes_for(build.boost_of(recipe).nodes, self._ranks)
        tools = objective, self.optimizer, self.precision, self.scaler
        self._strategy = selection.strategy_for(
            model if isinstance(model, ShardedModel) else self.model,
            recipe,
            Parts(*tools, self._buffer_owners, self._ranks),
            self._nodes,
        )
        freeze, guard = build.boost_of(recipe).grad_freeze, recipe.spike_guard
        self._freezer = (
            Freezer(self.model, freeze, seed=recipe.seed) if isinstance(freeze, Freeze) else None
        )
        self._spikes = SpikeDetector(guard) if isinstance(guard, SpikeGuard) else None
        self._clip = as_clip(recipe.clip)
        self._step_optimizer = lean_step(self.optimizer)
        self._searches = build.needs_closure(type(self.optimizer))
        self._device = models.device_of(self.model)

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
        if self._freezer:
            # A plan may freeze all that the loss depends on, where the last layers are unused.
            with suppress(NoGradientError), self._freezer.frozen(self.updates):
                return self._attempt(batches)
        return self._attempt(batches)

    def _attempt(self, batches: Sequence[Any]) -> StepResult:
        lr = check_nonnegative("The schedule's rate", self._schedule(self.updates))
        scale, start = self.scaler.get_scale(), ForwardSnapshot(self._buffer_owners, self._device)
        try:
            scores, grads = self._strategy.gradients(batches)
            means, grad_norm, finite = self._measure(scores, grads)
        except BaseException:
            start.restore_buffers()  # a loop may catch an out-of-memory error and go on
            raise
        loss, spikes = means.pop("loss"), self._spikes
        has_weight = any(score.weight for score in scores)

        overflow = rolled_back_to = None
        if not has_weight:
            start.restore_buffers()
            self._strategy.clear()
            grad_norm = 0.0
        elif spikes and spikes.is_spike(loss):
            rolled_back_to = self._roll_back(spikes, loss, start)
        elif finite:
            if spikes:
                self._note_good_state(spikes, loss, start)
            overflow = self._update(batches, grads, grad_norm, lr, loss, start)
        else:
            overflow = explain(self.model, self._strategy, batches, start, loss)
            if spikes and spikes.is_stuck(overflow, self._overflows_in_a_row + 1):
                rolled_back_to = self._roll_back(spikes, loss, start)

        self.steps += 1
        if has_weight and rolled_back_to is None:
            self.scaler.update(finite)
            self._count(overflow)
        return StepResult(
            step=self.steps,
            loss=loss,
            metrics=means,
            lr=lr,
            grad_norm=grad_norm,
            loss_scale=scale,
            skipped=not has_weight or overflow is not None or rolled_back_to is not None,
            culprit=overflow.layer if overflow else None,
            phase=overflow.phase if overflow else None,
            bad_batch=overflow.batch if overflow else None,
            bad_rank=overflow.rank if overflow else None,
            rolled_back_to=rolled_back_to,
        )

    def state_dict(self) -> dict[str, Any]:
        """Return all that the next step depends on, the global random streams included.

        As with torch's own, the tensors are the live ones: save or copy them before stepping on.
        """
        return learned_state(self.model, self.optimizer) | {
            "loss_buffers": models.buffers_of(self._aux_modules),
            "scaler": self.scaler.state_dict(),
            "spike_guard": self._spikes.state_dict() if self._spikes else None,
            "random": RNGState(self._device).state_dict(),
            "steps": self.steps,
            "updates": self.updates,
            "overflows_in_a_row": self._overflows_in_a_row,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from a `state_dict`, which may come from another device."""
        load_learned_state(self.model, self.optimizer, state)
        models.load_buffers(self._aux_modules, state["loss_buffers"])
        self.scaler.load_state_dict(state["scaler"])
        if self._spikes:
            self._spikes.load_state_dict(state["spike_guard"])
        RNGState(self._device).load_state_dict(state["random"])
        self.steps, self.updates = state["steps"], state["updates"]
        self._overflows_in_a_row = state["overflows_in_a_row"]

    def _measure(
        self, scores: list[Score], grads: list[Tensor]
    ) -> tuple[dict[str, float], float, bool]:
        """Return the means, the gradient's norm, and whether the step is finite."""
        statistics = [s for module in self._buffer_owners for s in running_statistics(module)]
        extra = [self._strategy.norm(grads), *([global_norm(statistics)] if statistics else [])]
        means, norms = means_and_floats(scores, extra)
        healthy = all(map(math.isfinite, norms))
        if self._nodes:  # each has a gradient of its own, and all must take the same path
            healthy = not self._ranks.any(not healthy)
        if healthy:
            return means, norms[0], math.isfinite(means["loss"])
        if not self._ranks.any(not all_finite([*grads, *statistics])):  # only squares overflowed
            return means, self._strategy.wide_norm(grads), math.isfinite(means["loss"])
        return means, norms[0], False

    def _update(
        self,
        batches: Sequence[Any],
        grads: list[Tensor],
        grad_norm: float,
        lr: float,
        loss: float,
        start: ForwardSnapshot,
    ) -> Overflow | None:
        if self._clip:
            apply_clip(self._clip, grads, grad_norm)
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        update = self._step_optimizer
        if self._searches:
            update = partial(search, self.optimizer, self._strategy, batches, start, loss)
        # Finite gradients can still spoil the weights: by a search, or as their squares overflow.
        risky = self._searches or not (self._clip or grad_norm < _SQUARE_OVERFLOWS)
        if self._nodes:
            update = partial(self._nodes.step, models.optimized_by(self.optimizer), update)
            risky = self._ranks.any(risky)
        if not risky:
            update()
        elif not undone_unless_finite(self.model, self.optimizer, update, self._ranks):
            start.restore_buffers()
            found = Overflow("loss", None) if self._searches else from_gradients(self.model)
            return self._ranks.broadcast(found)
        self.updates += 1
        return None

    def _roll_back(self, spikes: SpikeDetector, loss: float, start: ForwardSnapshot) -> int:
        """Go back to the last good state, and return the step that left it."""
        start.restore_buffers()
        good = spikes.roll_back(self.steps + 1, loss)
        load_learned_state(self.model, self.optimizer, good)
        self.updates, self._overflows_in_a_row = good["updates"], 0
        return int(good["steps"])

    def _note_good_state(self, spikes: SpikeDetector, loss: float, start: ForwardSnapshot) -> None:
        """Only now is it known that the last update did no harm, so copy what it left."""
        copy = None
        if spikes.wants_copy(self.updates):
            with start.revisited():
                copy = cpu_copy(learned_state(self.model, self.optimizer))
            copy |= {"steps": self.steps, "updates": self.updates}
        spikes.accept(loss, copy)

    def _count(self, overflow: Overflow | None) -> None:
        self._overflows_in_a_row = self._overflows_in_a_row + 1 if overflow else 0
        if self._overflows_in_a_row >= self.recipe.max_skipped:
            raise FloatingPointError(
                f"{self._overflows_in_a_row} steps in a row were non-finite, the last (step "
                f"{self.steps}) in {overflow}. None of them changed the model. Check the data and "
                "that place, lower lr, or raise Recipe(max_skipped=...)."
            )


def try_loss(engine: Engine, batch: Any) -> float:
    """Return a batch's loss, with the checks of a step and some more, but change nothing."""
    strategy = engine._strategy
    with ForwardSnapshot(engine._buffer_owners, engine._device).revisited(), strategy.computing():
        if (score := strategy.score(batch)).weight > 0:
            strategy.check(score)
    if external_params := strategy.external_params(score):
        warn(
            f"The loss depends on {len(external_params)} trainable parameters outside the model, "
            "which will not be trained. Make them part of the model, or call "
            "requires_grad_(False) on them."
        )
    if strategy.ranks.size == 1:
        return float(score.loss.detach())
    return mean_loss(pooled([score.detach()], strategy.ranks.gather))


def own_entries(engine: Engine) -> set[str]:
    """Name the entries of the engine's `state_dict` that may differ between its ranks."""
    own = {"buffers", "loss_buffers"}
    if engine._nodes or isinstance(engine._strategy, FSDP):
        own |= {"optimizer", "spike_guard"}
    return own | ({"model"} if isinstance(engine._strategy, FSDP) else set())
