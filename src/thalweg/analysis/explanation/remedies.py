"""Changes to the recipe that may get past a bad step, and the short forks that try them."""

import statistics
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import count, islice
from typing import Any

from thalweg.analysis.explanation.baseline import Baseline, incidents_of
from thalweg.analysis.explanation.experiments import Observations
from thalweg.data.indexed import IndexedSource
from thalweg.data.observation import flat
from thalweg.engine.build import peak_of
from thalweg.engine.recipe import boost_of
from thalweg.optim.plateau import Plateau
from thalweg.parallel.context import DistContext
from thalweg.runs.explanations import Remedy
from thalweg.runs.incidents import is_scale_search
from thalweg.training.job import Job
from thalweg.training.rerun import Rerun, RunJob

_BEYOND = 15  # steps after the bad one that a trial must get through
_MOST_STEPS = 110  # of all trials together
_LAST = 5  # losses whose median is what a trial has reached
_FACTORS = (1 / 3, 1 / 10)


@dataclass(frozen=True)
class Trial:
    """The outcome of a short fork that has tried a remedy.

    Attributes:
        step: The last step that it has made.
        loss: What it has reached, or the loss at which it has failed. None if it made no update.
    """

    remedy: Remedy
    has_passed: bool
    step: int
    loss: float | None


def candidates(rerun: Rerun, baseline: Baseline, found: Observations) -> list[Remedy]:
    """Return the remedies that are worth a trial, the mildest first."""
    if found.cause == "state":
        return [*_lower_rates(rerun, baseline, found.fork_step)]
    recorded, step = rerun.recorded, baseline.step
    bad = {
        one
        for incident in incidents_of(recorded)
        for one in range(incident.first, incident.last + 1)
        if baseline.is_spike(recorded.value("train/loss", one) or 0)
        or recorded.value("skipped", one)
    }
    samples = [one.sample.indices[0] for one in found.suspects]
    own = {step, *_steps_with(rerun.job, samples, bad)}
    following = {one for one in bad if step < one <= step + _BEYOND}
    choices = dict.fromkeys(tuple(sorted(steps)) for steps in (own, own | following))
    # Passing over all that the trial would make shows nothing.
    useful = [steps for steps in choices if len({*steps} & following) < _BEYOND - _LAST]
    return [Remedy(fork_step=found.fork_step, skip_steps=steps) for steps in useful]


def try_in_turn(
    given: RunJob, ranks: DistContext, baseline: Baseline, state: Any, remedies: list[Remedy]
) -> list[Trial]:
    """Try remedies from this rank's `state`, until one passes or the steps for that are used up."""
    trials: list[Trial] = []
    left, end = _MOST_STEPS, baseline.step + _BEYOND
    for remedy in remedies:
        if end - remedy.fork_step > left:
            break
        with given.opened(ranks, remedy.applied_to(given.recipe)) as rerun:
            rerun.restore(state)
            trials.append(trial := _trial(rerun, baseline, remedy, end))
        left -= trial.step - remedy.fork_step
        if trial.has_passed:
            break
    return trials


def _trial(rerun: Rerun, baseline: Baseline, remedy: Remedy, end: int) -> Trial:
    engine, losses = rerun.job.engine, list[float]()
    with suppress(FloatingPointError):
        while engine.steps < end and (result := rerun.next_step()):
            if result.skipped and not result.phase and result.rolled_back_to is None:
                continue
            is_bad = result.phase and not is_scale_search(result.phase, result.loss_scale)
            if is_bad or result.rolled_back_to is not None or baseline.is_spike(result.loss):
                return Trial(remedy, False, result.step, result.loss)
            losses.append(result.loss)
        has_passed = engine.steps >= baseline.step
        return Trial(remedy, has_passed, engine.steps, _median_of_last(losses))
    return Trial(remedy, False, engine.steps, None)


def _median_of_last(losses: list[float]) -> float | None:
    return statistics.median(losses[-_LAST:]) if losses else None


def _lower_rates(rerun: Rerun, baseline: Baseline, fork_step: int) -> Iterator[Remedy]:
    recipe, recorded = rerun.job.engine.recipe, rerun.recorded
    if isinstance(recipe.schedule, Plateau) or boost_of(recipe).dim_reduce:
        return
    is_function = callable(recipe.schedule)
    has_group_rates = any(group.lr is not None for group in recipe.groups)
    peak = peak_of(recipe) if is_function and has_group_rates else None
    before, *later = (recorded.value("lr", s) or 0 for s in range(fork_step + 1, baseline.step + 1))
    if is_function and max(later, default=0) > 1.5 * before > 0:
        yield Remedy(fork_step=fork_step, ceiling=before, peak=peak)
    yield from (Remedy(fork_step=fork_step, factor=factor, peak=peak) for factor in _FACTORS)


def _steps_with(job: Job, samples: list[Any], among: set[int]) -> Iterator[int]:
    """Yield the steps in `among` that hold the worst sample, and most suspects if they are many."""
    if not isinstance(job.source, IndexedSource) or not samples or len(among) < 2:
        return
    for step, indices in enumerate(islice(_indices_by_step(job.source, job), max(among)), 1):
        if step in among:
            own = flat(indices)
            shared = sum(sample in own for sample in samples)
            if samples[0] in own and (len(samples) < len(own) / 2 or shared > len(samples) / 2):
                yield step


def _indices_by_step(source: IndexedSource, job: Job) -> Iterator[list[Any]]:
    for epoch in count():
        batches = source.indices_in(epoch)
        while group := list(islice(batches, job.recipe.accumulate)):
            yield group
