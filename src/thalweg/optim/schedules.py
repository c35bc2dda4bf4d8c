"""Learning rates as functions of the number of updates made so far."""

import inspect
import math
import numbers
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from thalweg.core.checks import check_bool, check_int, check_nonnegative, known_arguments, takes
from thalweg.core.registry import Registry
from thalweg.core.settings import Settings
from thalweg.optim.plateau import Plateau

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


def warmup_stable_decay(
    lr: float, updates: int, *, warmup: float = 0.1, decay: float = 0.2, end: float = 0.0
) -> Schedule:
    """Rise straight to `lr`, stay there, and fall straight to `end` (Hu et al., 2024).

    Neither the first update nor the last has a rate of 0.

    Args:
        warmup: The length of the rise: a whole number of updates, or a share of them below 1.
        decay: That of the fall, likewise.

    Example:
        >>> schedule = warmup_stable_decay(1.0, updates=8, warmup=2, decay=0.5)
        >>> [schedule(update) for update in range(8)]
        [0.5, 1.0, 1.0, 1.0, 1.0, 0.75, 0.5, 0.25]
    """
    check_int("updates", updates, least=1)
    rise, fall = _updates_in("warmup", warmup, updates), _updates_in("decay", decay, updates)
    if rise + fall > updates:
        raise ValueError(
            f"A warm-up of {rise} and a decay of {fall} updates do not fit in a run of {updates}. "
            "Shorten them in schedule_args."
        )
    peak, end = check_nonnegative("lr", lr), check_nonnegative("end", end)
    return _Trapezoid(peak=peak, end=end, rise=rise, fall=fall, updates=updates)


def warmup_linear(lr: float, updates: int, *, warmup: float = 0.1, end: float = 0.0) -> Schedule:
    """Rise straight to `lr`, then fall straight to `end`: `warmup_stable_decay` without a rest.

    Example:
        >>> [warmup_linear(1.0, updates=6, warmup=2)(update) for update in range(6)]
        [0.5, 1.0, 1.0, 0.75, 0.5, 0.25]
    """
    rise = _updates_in("warmup", warmup, check_int("updates", updates, least=1))
    return warmup_stable_decay(lr, updates, warmup=rise, decay=max(updates - rise, 0), end=end)


@dataclass(frozen=True, kw_only=True)
class Lowered(Settings):
    """Another schedule's rates times `factor`, and at most `ceiling`.

    Args:
        peak: The peak of `schedule`, so that groups with their own rate fall in proportion.
    """

    schedule: Schedule
    factor: float = 1.0
    ceiling: float | None = None
    peak: float | None = None

    def __call__(self, update: int) -> float:
        rate = self.factor * self.schedule(update)
        return rate if self.ceiling is None else min(rate, self.ceiling)


@dataclass(frozen=True, kw_only=True)
class _Trapezoid(Settings):
    peak: float
    end: float
    rise: int
    fall: int
    updates: int

    def __call__(self, update: int) -> float:
        if update + 1 < self.rise:
            return self.peak * (update + 1) / self.rise
        if (left := max(self.updates - update, 0)) >= self.fall:
            return self.peak
        return self.end + (self.peak - self.end) * left / self.fall


def _updates_in(name: str, length: float, updates: int) -> int:
    if isinstance(length, numbers.Integral):
        return check_int(name, length, least=0)
    if check_nonnegative(name, length) >= 1:
        raise ValueError(
            f"{name} must be a whole number of updates or a share below 1, got {length}."
        )
    return math.floor(round(length * updates, 9))  # rounded, since 0.29 * 100 is a hair below 29


SCHEDULES: Registry[Callable[..., Schedule]] = Registry(
    "schedule",
    {"constant": constant, "warmup_cosine": warmup_cosine},
    later={"linear": warmup_linear, "plateau": Plateau, "wsd": warmup_stable_decay},
)


def length_argument(name: str, args: Collection[str]) -> str | None:
    """Check a named schedule's arguments, and name the one that takes the run's length, if any."""
    factory = SCHEDULES[name]
    if not (parameters := inspect.signature(factory).parameters):
        raise TypeError(f"The factory of the schedule {name!r} must take the recipe's lr.")
    first, *others = parameters.values()
    named = [p for p in others if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    free = [p.name for p in named if p.default is p.empty and p.name not in args]
    length = "updates" if takes(factory, "updates") else next(iter(free), None)
    known_arguments(f"schedule={name!r}", factory, args, (first.name, length or ""))
    return length


def create_schedule(name: str, lr: float, args: Mapping[str, Any]) -> Schedule:
    """Call a named schedule's factory, which may take its arguments only by position."""
    factory, named = SCHEDULES[name], dict(args)
    _, *others = inspect.signature(factory).parameters.values()
    placed = [named.pop(p.name, p.default) for p in others if p.kind is p.POSITIONAL_ONLY]
    return factory(lr, *placed, **named)


def register_schedule(name: str, factory: Callable[..., Schedule]) -> None:
    """Make a schedule available to `Recipe` by name.

    Args:
        factory: Takes the recipe's `lr` and its `schedule_args`. A further argument without a
            default, or one named `updates`, gets the run's length. It returns a function from the
            number of updates so far to the rate.
    """
    SCHEDULES.register(name, factory)
