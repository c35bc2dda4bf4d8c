"""Finding a run's bad steps: spikes of the loss, and steps that were not finite."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thalweg.runs.metrics import History

Floats = NDArray[np.float64]

FEWEST = 10  # losses needed to estimate their level
WINDOW = 100  # losses that make the recent level
LOW_SCALE = 8  # at which small gradients vanish in float16


@dataclass(frozen=True)
class Spike:
    """The indices of a spike's first, highest and last loss, and the level that it rose from."""

    first: int
    peak: int
    last: int
    level: float


@dataclass(frozen=True)
class Incident:
    """Bad steps that follow each other closely.

    Attributes:
        rise: How far the highest loss lies above its level. Infinite if a step was not finite.
    """

    first: int
    last: int
    rise: float


def incidents_in(history: History, *, is_scale_static: bool = False) -> list[Incident]:
    """Return the incidents by step. Overflows in a loss scaler's search do not count."""
    steps, losses = history["step"], history["train/loss"]
    is_searching = is_scale_search(history["phase"], history["loss_scale"]) & (not is_scale_static)
    overflows = steps[history["phase"].astype(bool) & ~is_searching].tolist()
    found = [Incident(step, step, np.inf) for step in overflows]
    steps, rolled_back, losses = (
        column[np.isfinite(losses)] for column in (steps, history["rolled_back_to"], losses)
    )
    for row in np.isfinite(rolled_back).nonzero()[0]:
        level = np.median(losses[max(row - WINDOW, 0) : row + 1])
        found.append(Incident(int(steps[row]), int(steps[row]), float(losses[row] - level)))
    for spike in find_spikes(losses) if len(losses) >= FEWEST else ():
        rise = float(losses[spike.peak] - spike.level)
        found.append(Incident(int(steps[spike.first]), int(steps[spike.last]), rise))

    merged: list[Incident] = []
    for one in sorted(found, key=lambda incident: incident.first):
        if merged and one.first <= (earlier := merged[-1]).last + FEWEST:
            last, rise = max(earlier.last, one.last), max(earlier.rise, one.rise)
            merged[-1] = Incident(earlier.first, last, rise)
        else:
            merged.append(one)
    return merged


def is_scale_search(phase: Any, loss_scale: Any) -> Any:
    """Tell whether the loss scaler may have caused an overflow. It takes values or columns."""
    return (phase == "backward") & (loss_scale > LOW_SCALE)


def find_spikes(losses: Floats, *, since: int = 0, most_windows: int = 2000) -> list[Spike]:
    """Find losses far above their recent level, by its noise and by the loss at the start.

    A fitted model's batches differ by large factors, so a rise counts only if it also undoes much
    of the progress: all of it for a single step, or a tenth for three steps in a row.

    Args:
        since: The index from which to look.
        most_windows: How often the level is taken, which is what costs time.

    Example:
        >>> find_spikes(np.array([2.0] * 5 + [1.0] * 60 + [4.0, 9.0] + [1.0] * 5))
        [Spike(first=65, peak=66, last=66, level=1.0)]
    """
    start, stride = start_of(losses), max(5, (len(losses) - since) // most_windows)
    padded = np.pad(losses, 1, constant_values=-np.inf)
    sustained = np.minimum(np.minimum(padded[:-2], padded[2:]), losses)
    levels, is_high = np.empty(len(losses)), np.zeros(len(losses), bool)
    is_raised = np.zeros(len(losses), bool)
    for first in range(since, len(losses), stride):
        now = slice(first, first + stride)
        if first < FEWEST:  # too early for a level, so only an explosion counts
            level, noise, tail = start, max(abs(start), noise_of(losses)), 0.0
        else:
            recent = slice(max(first - max(WINDOW, stride), 0), first)
            level, noise = float(np.median(losses[recent])), noise_of(losses[recent])
            # Small batches have long tails. Spikes are left out, or they would hide the next one.
            usual = np.where(is_high[recent], level, losses[recent])
            tail = np.partition(usual, -2)[-2] - level if first >= WINDOW else 0.0
        single = losses[now] > level + max(abs(start), abs(level), 6 * noise, 4 * tail)
        raised = level + max(abs(start) / 10, abs(level) / 2, 4 * noise)
        levels[now], is_high[now] = level, single | (sustained[now] > raised)
        is_raised[now] = losses[now] > raised

    (rows,) = is_high.nonzero()
    spikes = []
    for burst in np.split(rows, (np.diff(rows) > FEWEST).nonzero()[0] + 1) if rows.size else ():
        first = int(burst[0]) - bool(burst[0] and is_raised[burst[0] - 1])  # the first of three
        peak = burst[losses[burst].argmax()]
        spikes.append(Spike(first, int(peak), int(burst[-1]), float(levels[burst[0]])))
    return spikes


def noise_of(losses: Floats) -> float:
    """Return a large difference between neighbours, which neither trend nor spike inflates."""
    return float(np.quantile(np.abs(np.diff(losses)), 0.85, method="lower"))


def start_of(losses: Floats, count: int = 5) -> float:
    """Return the loss before training: of the first few batches, unless it blew up at once."""
    first, early = losses[0], losses[:count]
    has_blown_up = early.mean() > first + max(abs(first), noise_of(losses[len(losses) // 2 :]))
    return float(first if has_blown_up else np.median(early))
