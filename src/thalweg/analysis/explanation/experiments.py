"""Crossing a bad step's state and batches with healthy ones, to find which of them is to blame."""

import math
import statistics
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from thalweg.analysis.explanation.baseline import Baseline
from thalweg.analysis.explanation.measurement import Measurement, measured, relative_changes
from thalweg.analysis.explanation.suspects import Suspect, suspects_in
from thalweg.core.notices import muted
from thalweg.diagnostics.curvature.double_backward import NoCurvatureError
from thalweg.diagnostics.curvature.results import Stability
from thalweg.diagnostics.curvature.stability import stability
from thalweg.engine.result import StepResult
from thalweg.runs.explanations import Cause
from thalweg.training.rerun import Rerun
from thalweg.training.step_batches import Batch, whole_batches

_OTHERS, _FEWEST_OTHERS = 6, 3  # steps whose batches stand for healthy ones
_DISTANCE = 20  # steps by which the healthy state precedes the bad one, at least
_WARM_UP = 40  # steps that may be made to get from an early checkpoint to a better trained state
_FORGIVEN = 10  # steps before the bad one in which a fault that happened once may have begun
_MOST_LAYERS = 10


@dataclass
class Observations:
    """What the experiments have shown.

    Attributes:
        again: The step, made again.
        values: The measure, by the state ("bad" or "earlier") and the batches ("own" or "other").
        layers: Worst first, each with how many times its gradient has grown, or for the cause
            "state" how far its weights have moved.
        state: The state that a remedy's fork starts from, after `fork_step`.
    """

    cause: Cause
    again: StepResult
    earlier_step: int = 0
    values: dict[tuple[str, str], float] = field(default_factory=dict)
    suspects: list[Suspect] = field(default_factory=list)
    layers: dict[str, float] = field(default_factory=dict)
    stability: Stability | None = None
    fork_step: int = 0
    state: dict[str, Any] = field(default_factory=dict)


class Experiments:
    """Measures the bad and a healthy state on both kinds of batches. Every rank has one."""

    def __init__(self, rerun: Rerun, baseline: Baseline) -> None:
        self._rerun, self._job, self._baseline = rerun, rerun.job, baseline
        self._others: deque[list[Any]] = deque(maxlen=_OTHERS)
        self._own: list[Any] = []
        self._whole: list[Batch] = []
        self._calm: dict[str, Any] | None = None

    def run(self) -> Observations:
        """Make the bad step again, and if it is still bad, the experiments."""
        rerun, baseline = self._rerun, self._baseline
        earlier, bad, again = self._walk()
        if not self._is_reproduced(again):
            return self._not_reproduced(again)

        found = Observations(
            "both", again, earlier["steps"], fork_step=baseline.step - 1, state=bad
        )
        rerun.restore(earlier)
        own_then, others_then = self._cross(found, "earlier")
        rerun.restore(bad)
        own_now, others_now = self._cross(found, "bad")
        if baseline.is_bad(others_now):
            found.layers = _largest(relative_changes(self._job, earlier["model"], bad["model"]))
            found.stability = self._stability()
            if self._calm is None and not self._is_reproduced(again := self._walk_the_drift()):
                return self._not_reproduced(again)
            assert self._calm
            found.cause, found.fork_step, found.state = "state", baseline.calm, self._calm
            return found
        if baseline.is_bad(own_then.of(baseline.measure), others_then):
            found.cause = "data"
        with self._job.engine.preserved():
            found.layers = self._grown_gradients(own_now)
            found.suspects = suspects_in(self._job, self._whole, baseline)
        return found

    def _walk(self) -> tuple[dict[str, Any], dict[str, Any], StepResult]:
        """Return a healthy state and the bad one, and make the bad step again."""
        rerun, baseline, step = self._rerun, self._baseline, self._baseline.step
        latest = min(baseline.calm, max(step - 1 - _DISTANCE, step // 2, baseline.earliest))
        start = self._checkpoint_up_to(max(latest - _OTHERS, baseline.earliest))
        # A step must have matched before one may differ, or the job may just be another.
        doubtful = max(min(step - _FORGIVEN, baseline.drift), min(start + 2, step))
        rerun.forgiven = range(doubtful, rerun.recorded.last + 1)
        rerun.go_to(start)
        healthy = min(latest, max(start + _OTHERS, min(step // 2, start + _WARM_UP)))
        rerun.go_on(healthy, self._keep_other, last=_OTHERS)
        earlier = rerun.state()

        if (nearest := self._checkpoint_up_to(step - 1)) > healthy:
            rerun.go_to(nearest)
        if nearest <= baseline.calm:
            rerun.go_on(baseline.calm, self._keep_other, last=_OTHERS)
            self._calm = rerun.state()
        rerun.go_on(step - 1, self._keep_other, last=_OTHERS * (len(self._others) < _FEWEST_OTHERS))
        bad, results = rerun.state(), list[StepResult]()

        def keep_own(result: StepResult, batches: list[Any]) -> None:
            self._own, self._whole = batches, whole_batches(self._job, rerun.loop, batches)
            results.append(result)

        rerun.go_on(step, keep_own)
        if len(self._others) < _FEWEST_OTHERS:
            rerun.go_on(min(step + _OTHERS, rerun.recorded.last), self._keep_other, last=_OTHERS)
        return earlier, bad, results[0]

    def _walk_the_drift(self) -> StepResult:
        """Make the bad step from before its drift, as a checkpoint within it may hold a fault."""
        rerun, results = self._rerun, list[StepResult]()
        rerun.go_to(self._baseline.calm)
        self._calm = rerun.state()
        rerun.go_on(self._baseline.step, lambda result, _: results.append(result))
        return results[0]

    def _keep_other(self, result: StepResult, batches: list[Any]) -> None:
        is_later = result.step > self._baseline.step  # and so may be bad by the bad step's fault
        is_ordinary = result.phase is None and not self._baseline.is_spike(result.loss)
        if is_later or is_ordinary:
            self._others.append(batches)

    def _is_reproduced(self, again: StepResult) -> bool:
        rerun, baseline = self._rerun, self._baseline
        value = again.loss if baseline.measure == "loss" else again.grad_norm
        is_finite = math.isfinite(value) and (baseline.measure == "loss" or again.phase is None)
        if not rerun.differs_at or rerun.differs_at[0] > baseline.step:
            return True
        if not baseline.is_bad(value if is_finite else math.inf):
            return False
        rerun.require_exactness()  # as bad in another way, so it is another job
        return True

    def _not_reproduced(self, again: StepResult) -> Observations:
        assert self._rerun.differs_at
        # A fault in an update shows only in the next step, and may be in the checkpoint between.
        fork_step = max(self._rerun.differs_at[0] - 2, self._baseline.earliest)
        return Observations("not_reproduced", again, fork_step=fork_step)

    def _cross(self, found: Observations, state: str) -> tuple[Measurement, float]:
        """Measure the bad step's batches and the others in the present state."""
        job, measure = self._job, self._baseline.measure
        with job.engine.preserved():
            own = measured(job, self._own, layers=state == "bad")
            others = [measured(job, batches).of(measure) for batches in self._others]
        typical = statistics.median_low(others) if others else self._baseline.level
        found.values |= {(state, "own"): own.of(measure), (state, "other"): typical}
        return own, typical

    def _grown_gradients(self, own: Measurement) -> dict[str, float]:
        if not self._others:
            return {}
        usual = measured(self._job, self._others[-1], layers=True).layers
        ratios = {name: norm / usual[name] for name, norm in own.layers.items() if usual.get(name)}
        return _largest({name: ratio for name, ratio in ratios.items() if math.isfinite(ratio)})

    def _stability(self) -> Stability | None:
        """Measure stability on one healthy step's batches, where a single device can."""
        job = self._job
        if job.shards or job.objective.children or not self._others:
            return None
        loss = job.objective.loss

        def measure() -> Stability | None:
            with muted(True), suppress(NoCurvatureError):
                return stability(job.model, loss, self._others[-1], samples=None)
            return None

        return job.ranks.on_rank_zero(measure)

    def _checkpoint_up_to(self, step: int) -> int:
        recorded = self._rerun.recorded
        return self._job.ranks.on_rank_zero(lambda: recorded.checkpoint_up_to(step))


def _largest(by_layer: dict[str, float]) -> dict[str, float]:
    ranked = sorted(by_layer.items(), key=lambda item: (not math.isnan(item[1]), -item[1]))
    return {name: value for name, value in ranked[:_MOST_LAYERS] if value}
