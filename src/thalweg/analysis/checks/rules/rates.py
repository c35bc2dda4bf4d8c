"""A learning rate or a weight decay that a short fork with another shows to be far off."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import nn

from thalweg.analysis.checks.budget import USED_UP, Budget
from thalweg.engine.recipe import Recipe, boost_of
from thalweg.parallel.context import DistContext
from thalweg.runs.explanations import Remedy
from thalweg.runs.finding import CheckSkippedError, Finding
from thalweg.runs.incidents import Floats, start_of
from thalweg.runs.wording import number
from thalweg.training.recorded_run import ReplayError
from thalweg.training.rerun import RunJob

_FEWEST_STEPS, _SHORTEST_FORK = 20, 10
_BETTER = 0.7  # of the run's loss
_LOWER, _HIGHER = (0.1, 0.01, 1e-3, 1e-4), (10, 100, 1e3, 1e4, 1e5, 1e6)


@dataclass(frozen=True)
class _Direction:
    """The forks to one side of one of the run's settings.

    Attributes:
        length: The length of each fork, as a share of the run.
        gain: The share of a fork's fall that the run must have missed. Most sound runs would be
            faster at a higher rate, so more is asked of that.
        large: A gain, as a share of the first loss, that counts although the fork stays above
            `_BETTER`, as it must if the loss has a high floor.
    """

    kind: str
    title: str
    setting: str
    factors: tuple[float, ...]
    length: float
    gain: float
    large: float

    def applied_to(self, recipe: Recipe, factor: float) -> Recipe:
        if self.setting == "lr":
            return Remedy(fork_step=0, factor=factor).applied_to(recipe)
        return replace(recipe, weight_decay=factor * (recipe.weight_decay or 0))

    def described(self, recipe: Recipe, factor: float) -> str:
        if self.setting == "lr" and callable(recipe.schedule):
            return f"{factor:g} times the schedule's rates"
        own = getattr(recipe, self.setting)
        return f"{self.setting}={factor * own:.3g} in place of {own:.3g}"


# The decay comes first, since a run that it holds back also does better at another rate.
_DIRECTIONS = (
    _Direction(
        "decay_too_high", "The weight decay is too high.", "weight_decay", (1e-3,), 1 / 3, 0.3, 0.15
    ),
    _Direction("lr_too_high", "The learning rate is too high.", "lr", _LOWER, 1 / 2, 0.1, 0.08),
    _Direction("lr_too_low", "The learning rate is too low.", "lr", _HIGHER, 1 / 3, 0.5, 0.15),
)


@dataclass(frozen=True)
class _Fork:
    factor: float
    steps: int
    loss: float
    held_out: float


@dataclass
class RateSearch:
    """Forks a run at its start, with the same batches and schedule, and one setting scaled.

    Attributes:
        evaluate: Returns a model's loss on data that the caller has held out.
    """

    job: RunJob
    device: torch.device
    evaluate: Callable[[nn.Module], float]
    budget: Budget

    def findings(self, held_out: float, share: float) -> Iterator[Finding]:
        """Yield a finding if a fork that is shorter than the run ends far lower.

        Args:
            held_out: What `evaluate` gives for the run's weights, which the fork must beat too.
            share: Measure a fall from this share of the first loss, as any rate learns the mean.
        """
        losses = self._losses_of_run()
        if len(losses) < _FEWEST_STEPS:
            raise CheckSkippedError("there are too few steps")
        if boost_of(self.job.recipe).dim_reduce or not self.job.recipe.lr:
            raise CheckSkippedError("the recipe has no rate that could be scaled")
        first, end = max(float(losses[0]), start_of(np.nan_to_num(losses))), _level(losses)
        start = share * first
        for direction in _DIRECTIONS:
            # A loss that is never negative can only be beaten by what is left of it.
            is_low = losses.min() >= 0 and end < direction.gain * start
            if is_low or not getattr(self.job.recipe, direction.setting):
                continue
            forks = [*self._forks(direction, losses, start)]
            lowest = min(fork.loss for fork in forks)
            # The mildest change that does about as well, since the boldest may not last.
            best = next(one for one in forks if not one.loss > lowest + 0.1 * abs(end - lowest))
            gain, fall = end - best.loss, start - best.loss
            is_large = 0 < best.loss < _BETTER * end or gain > direction.large * abs(start)
            if is_large and gain > direction.gain * fall > 0 and not best.held_out >= held_out:
                yield self._finding(direction, best, _Fork(1, len(losses), end, held_out), first)
                return

    def _losses_of_run(self) -> Floats:
        recorded = self.job.recorded
        history, is_own = recorded.history, recorded.history["step"] >= self.job.step
        losses = np.where(history["phase"] == "forward", np.inf, history["train/loss"])
        return np.asarray(losses[is_own & ~np.isnan(losses)])

    def _forks(self, direction: _Direction, of_run: Floats, start: float) -> Iterator[_Fork]:
        """Go on from factor to factor, until the loss gets clearly worse."""
        steps = math.ceil(direction.length * len(of_run))
        best, margin = math.inf, 0.05 * abs(start)
        for factor in direction.factors:
            left = self.budget.left
            fork = self._fork(direction, factor, steps)
            yield fork
            # Later ones are as long, or they could not be compared.
            steps, best = fork.steps, min(best, _level(of_run[: fork.steps]))
            # Rates that are all too high do equally badly, so lower ones go on until one learns.
            is_past_best = factor > 1 or best < start - margin
            is_worse = is_past_best and fork.loss > best + margin
            if is_worse or self.budget.left < 2 * (left - self.budget.left):
                return
            best = min(best, fork.loss)

    def _fork(self, direction: _Direction, factor: float, steps: int) -> _Fork:
        job, first, budget = self.job, self.job.step, self.budget.part(1 / 3)
        recipe = direction.applied_to(job.recipe, factor)
        losses: list[float] = []
        ranks = DistContext(device=self.device)
        with job.opened(ranks, recipe) as rerun, suppress(FloatingPointError):
            rerun.go_to(first - 1)
            engine = rerun.job.engine
            while len(losses) < steps and budget.left and (result := rerun.next_step()):
                if result.step == first:
                    self._check_first_loss(result.loss)
                if result.phase == "forward" or not math.isnan(result.loss):
                    losses.append(math.inf if result.phase == "forward" else result.loss)
            if len(losses) < min(steps, _SHORTEST_FORK):
                raise CheckSkippedError(USED_UP)
            with engine.all_optimizers.evaluating():
                held_out = self.evaluate(job.model)
            return _Fork(factor, len(losses), _level(np.array(losses)), held_out)
        return _Fork(factor, steps, math.inf, math.inf)

    def _check_first_loss(self, loss: float) -> None:
        """Make sure that the job is the run's. The rate cannot have changed this loss."""
        recorded, step, tolerance = self.job.recorded, self.job.step, 1e-3
        try:
            recorded.check_hardware(step, self.device, 1)
        except ReplayError:
            tolerance = 0.1  # other hardware has other noise
        own = recorded.value("train/loss", step)
        if own is not None and abs(loss - own) > tolerance * abs(own):
            raise CheckSkippedError(
                f"this loss and data are not the run's: step {step} gives {loss:.4g}, not {own:.4g}"
            )

    def _finding(self, direction: _Direction, fork: _Fork, run: _Fork, start: float) -> Finding:
        change, first = direction.described(self.job.recipe, fork.factor), self.job.step - 1
        return Finding(
            kind=direction.kind,
            severity="problem",
            title=direction.title,
            evidence=f"A fork at step {first:,} with {change} took the training loss from "
            f"{number(start, 3)} to {number(fork.loss, 3)} in {fork.steps:,} steps. The run ends "
            f"near {number(run.loss, 3)} after {run.steps:,}. On the diagnosed data, the fork has "
            f"{number(fork.held_out, 3)} and the run {number(run.held_out, 3)}.",
            next_step=f"Train with {change}.",
        )


def _level(losses: Floats) -> float:
    """Return where some losses end."""
    return float(np.median(losses[-max(len(losses) // 10, 5) :]))
