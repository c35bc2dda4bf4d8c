"""Learning rates as functions of the number of updates made so far."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from thalweg.core.checks import check_bool, check_int, check_nonnegative
from thalweg.core.registry import Registry
from thalweg.core.settings import Settings

Schedule = Callable[[int], float]


@dataclass(frozen=True, kw_only=True)
class WarmupCosine(Settings):
    """A straight rise from `start` to `peak`, then half a cosine down to `end`, where it stays.

    Args:
        warmup_steps: Updates of the rise. It may be 0.
        decay_steps: Updates of the fall.
        includes_warmup: `decay_steps` counts the rise too, as optax's does.
        offset: Added to the update count, to go on from where another run stopped.

    Example:
        >>> schedule = WarmupCosine(peak=1.0, warmup_steps=2, decay_steps=4)
        >>> [schedule(update) for update in (0, 1, 2, 4, 9)]
        [0.0, 0.5, 1.0, 0.5, 0.0]
    """

    peak: float
    warmup_steps: int
    decay_steps: int
    start: float = 0.0
    end: float = 0.0
    includes_warmup: bool = False
    offset: int = 0

    def __post_init__(self) -> None:
        warmup = check_int("warmup_steps", self.warmup_steps, least=0)
        shortest = 1 + (warmup if check_bool("includes_warmup", self.includes_warmup) else 0)
        self._set(
            start=check_nonnegative("start", self.start),
            peak=check_nonnegative("peak", self.peak),
            end=check_nonnegative("end", self.end),
            warmup_steps=warmup,
            decay_steps=check_int("decay_steps", self.decay_steps, least=shortest),
            offset=check_int("offset", self.offset, least=0),
        )

    def __call__(self, update: int) -> float:
        t, warmup = update + self.offset, self.warmup_steps
        if t < warmup:
            return self.start + (self.peak - self.start) * t / warmup
        decay = self.decay_steps - (warmup if self.includes_warmup else 0)
        height = (1 + math.cos(math.pi * min(t - warmup, decay) / decay)) / 2
        return self.end + (self.peak - self.end) * height


def constant(lr: float) -> Schedule:
    """Keep the rate at `lr`."""
    rate = check_nonnegative("lr", lr)
    return lambda update: rate


def warmup_cosine(lr: float, updates: int) -> WarmupCosine:
    """Rise from a third of `lr` over the first fifth of the updates, then fall to zero.

    Example:
        >>> schedule = warmup_cosine(0.75, updates=10)
        >>> [schedule(update) for update in (0, 2, 6, 10)]
        [0.25, 0.75, 0.375, 0.0]
    """
    warmup = check_int("updates", updates, least=1) // 5
    return WarmupCosine(start=lr / 3, peak=lr, warmup_steps=warmup, decay_steps=updates - warmup)


SCHEDULES: Registry[Callable[..., Schedule]] = Registry(
    "schedule", {"constant": constant, "warmup_cosine": warmup_cosine}
)


def register_schedule(name: str, factory: Callable[..., Schedule]) -> None:
    """Make a schedule available to `Recipe` by name.

    Args:
        factory: Takes the recipe's `lr`, and the run's length if it has an argument `updates`.
            It returns a function from the number of updates so far to the rate.
    """
    SCHEDULES.register(name, factory)
