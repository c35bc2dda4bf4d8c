"""When to write a checkpoint."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from thalweg.core.checks import check_int
from thalweg.core.units import parse_seconds

_SHORTEST, _LONGEST = 2.0, 900.0  # seconds between automatic checkpoints
_WORK_PER_SAVE = 50


class CheckpointSchedule:
    """Every so many steps, after a duration, or "auto": so that writing takes 2% of the time."""

    def __init__(self, every: int | str) -> None:
        self.is_automatic = every == "auto"
        self._steps, self._seconds = None, _SHORTEST
        if not isinstance(every, str):
            self._steps = check_int('checkpoint_every (or a duration: "10min")', every, least=1)
        elif not self.is_automatic:
            self._seconds = parse_seconds("checkpoint_every", every)
        self._last: float | None = None

    @property
    def is_timed(self) -> bool:
        """Whether a clock decides, on which ranks would not agree."""
        return self._steps is None

    def is_due(self, step: int) -> bool:
        """Tell whether this step should end with a checkpoint. The first call starts the clock."""
        if self._steps is not None:
            return step % self._steps == 0
        if self._last is None:
            self._last = time.monotonic()
        return time.monotonic() - self._last >= self._seconds

    def restart(self) -> None:
        """Count the time to the next checkpoint from now."""
        self._last = time.monotonic()

    @contextmanager
    def timing(self, spent: float = 0.0) -> Iterator[None]:
        """Time a write, on whichever thread does it, after `spent` seconds of preparing it."""
        start = time.monotonic() - spent
        if self.is_automatic:
            self._seconds = _LONGEST  # a slow write must not make the next one due
        yield
        if self.is_automatic:
            took = time.monotonic() - start
            self._seconds = min(max(_WORK_PER_SAVE * took, _SHORTEST), _LONGEST)
