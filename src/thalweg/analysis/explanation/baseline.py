"""What was ordinary before a bad step, and so what counts as bad in an experiment."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from thalweg.runs.incidents import FEWEST, WINDOW, Floats, Incident, incidents_in, noise_of
from thalweg.training.recorded_run import RecordedRun

Measure = Literal["loss", "gradient norm"]

_LONGEST_DRIFT = 35  # steps before the bad one that are searched for its beginning
_MARGIN = 5  # further steps back to a state that is taken for healthy
_SHARE = 0.25  # of the recorded rise, which an experiment must show to count as bad
_GRADIENT_SPIKE = 5  # times the level


@dataclass(frozen=True, kw_only=True)
class Baseline:
    """The recorded step against the steps before it.

    Attributes:
        measure: What is bad in the step.
        value: The recorded value of that measure. Infinite stands for any that is not finite.
        level: Its ordinary size. NaN if the run has no ordinary step.
        noise: How much it ordinarily differs from step to step.
        losses: The losses of the ordinary steps before it.
        drift: The first of the steps up to this one whose loss, gradient or rate stands out.
        earliest: The step after which this job, on this hardware, has taken over.
    """

    step: int
    measure: Measure
    value: float
    level: float
    noise: float
    losses: Floats
    drift: int
    earliest: int

    @property
    def calm(self) -> int:
        """A step whose result is safely before the drift."""
        return max(self.drift - 1 - _MARGIN, self.earliest)

    def is_bad(self, value: float, level: float | None = None) -> bool:
        """Tell a rise that is a fair share of the recorded one, or a spike in its own right.

        Args:
            level: The ordinary size in another state, if the value was measured there.
        """
        level = self.level if level is None else level
        rise = self.value - self.level
        times = _GRADIENT_SPIKE if self.measure == "gradient norm" else 1
        spike = max(times * abs(level), 6 * self.noise)
        margin = max(min(spike, _SHARE * rise), min(2 * self.noise, rise / 2))
        return value == math.inf or value - level > margin

    def is_spike(self, loss: float) -> bool:
        """Tell a loss that a run which has got past the step would not have."""
        if not math.isfinite(loss) or not len(self.losses):
            return not math.isfinite(loss)
        level = _level(self.losses)
        is_beyond_the_tail = loss - level > 1.5 * (self.losses.max() - level)
        if self.measure == "loss":
            return self.is_bad(loss) and (is_beyond_the_tail or loss >= self.value)
        return is_beyond_the_tail and loss - level > abs(level)


def incidents_of(run: RecordedRun) -> list[Incident]:
    """Return the run's spikes and non-finite steps."""
    return incidents_in(run.history, is_scale_static=run.record.recipe["scaler"] == "static")


def gravest_step(run: RecordedRun) -> int:
    """Return the step at which the gravest incident began."""
    if not (incidents := incidents_of(run)):
        raise ValueError(
            f"{run.id} has no spike and no non-finite step, so there is nothing to explain. To "
            "look into a smaller rise, name its step."
        )
    first = max(incidents, key=lambda one: (one.rise, one.last - one.first)).first
    # A batch with an ordinary loss may have had the gradient that has done the harm.
    largest = _ordinary(run, "grad_norm", first - 1).max(initial=0)
    is_earlier = 0 < 10 * largest < (run.value("grad_norm", first - 1) or 0) < math.inf
    return first - 1 if first > FEWEST and is_earlier else first


def baseline_of(run: RecordedRun, step: int) -> Baseline:
    """Describe a step, or refuse one in which nothing stands out."""
    incidents = incidents_of(run)
    around = next((one for one in incidents if one.first <= step <= one.last), None)
    first = around.first if around else step
    loss, norm = (_or_infinite(run.value(name, step)) for name in ("train/loss", "grad_norm"))
    losses, norms = (_ordinary(run, name, first) for name in ("train/loss", "grad_norm"))
    has_overflowed = bool(run.history["phase"][run.history["step"] == step].astype(bool).any())
    level, noise = _level(losses), _noise(losses)

    measure: Measure | None = None
    if has_overflowed if loss == math.inf else loss - level > max(3 * noise, abs(level) / 4):
        measure = "loss"
    elif has_overflowed or norm > _GRADIENT_SPIKE * _level(norms) > 0:
        measure, norm = "gradient norm", math.inf if has_overflowed else norm
    elif step == first and around:
        measure = "loss"
    if measure is None:
        others = ", ".join(str(one.first) for one in incidents[:5])
        hint = f"Bad steps begin at {others}." if others else f"{run.id} has no bad step."
        raise ValueError(
            f"Neither the loss nor the gradient of step {step} stands out, so there is nothing to "
            f"explain. {hint}"
        )
    ordinary = losses if measure == "loss" else norms
    return Baseline(
        step=step,
        measure=measure,
        value=loss if measure == "loss" else norm,
        level=_level(ordinary),
        noise=_noise(ordinary),
        losses=losses,
        drift=_drift(run, first, level + 2 * noise, 3 * _level(norms)),
        earliest=max(s for s in (0, run.record.fork_step, *run.record.switches) if s < step),
    )


def _drift(run: RecordedRun, first: int, high_loss: float, high_norm: float) -> int:
    high_rate = 1.5 * float(np.median(rates)) if len(rates := _ordinary(run, "lr", first)) else 0
    limits = {"train/loss": high_loss, "grad_norm": high_norm, "lr": high_rate}
    drift = first
    for step in range(first - 1, max(first - _LONGEST_DRIFT, 0), -1):
        if any((run.value(name, step) or 0) > limit for name, limit in limits.items()):
            drift = step
        elif drift - step > 2:  # an oscillation has ordinary steps between its high ones
            break
    return drift


def _ordinary(run: RecordedRun, column: str, before: int) -> Floats:
    """Return the values of the last updates before a step, or else of the first after it."""
    history = run.history
    is_update = ~history["skipped"] & np.isfinite(history["train/loss"])
    earlier = history[column][is_update & (history["step"] < before)][-WINDOW:]
    later = history[column][is_update & (history["step"] > before)][:FEWEST]
    values: Floats = earlier if len(earlier) else later
    return values


def _level(values: Floats) -> float:
    """Return the lower of two medians: a long one lags behind a fall, a short one drifts up."""
    return float(min(np.median(values), np.median(values[-FEWEST:]))) if len(values) else math.nan


def _noise(values: Floats) -> float:
    return noise_of(values) if len(values) > 1 else 0.0


def _or_infinite(value: float | None) -> float:
    return value if value is not None and math.isfinite(value) else math.inf
