"""Noticing a step that hangs, reporting where each rank is, and ending the job if asked to."""

import math
import signal
import statistics
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal, Self

from thalweg.core import torch_compat
from thalweg.core.notices import logger
from thalweg.core.units import format_seconds
from thalweg.parallel.context import DistContext
from thalweg.parallel.hang_report import Status, report_lines
from thalweg.parallel.signals import HANG, Aborted, Stopper, StopRequested

# All in seconds.
_TICK = 0.25
_HEARTBEAT = 5.0
_LEAST_HANG = 60.0
_LEAST_HANG_AFTER_SIGTERM = 15.0  # Slurm and torchrun send SIGKILL after 30
_LONG_WAIT = 1800.0  # after which even work of unknown length is reported
_ORDERLY_STOP = 5.0  # for a wait for a batch to be interrupted, which lets the last step be saved

_TIMES_USUAL, _TIMES_LONGEST = 10, 2
_FRAMES = 20
_LEFT = Status(math.inf, 0.0, is_overdue=False, is_loading=False, collectives=0)

# The first step of a start or an epoch also starts workers and fills buffers.
Kind = Literal["step", "first step", "other work"]


@dataclass(eq=False)
class _Stretch:
    """What the main thread does between two signs of progress. The watchdog's thread times it."""

    kind: Kind
    seconds: float = 0.0
    is_reported: bool = False
    has_hung: bool = False


class Watchdog:
    """Every rank has one. The main thread only marks its progress, and a thread does the rest.

    A rank cannot tell a hang alone, since it may be waiting for another's hook. So each leaves
    its `Status` in the store. The job hangs if the step is overdue on all, or if one falls silent.

    Args:
        timeout: End the job once it has hung for so many seconds. None only reports.
        step: The number of steps that have been made.
    """

    def __init__(
        self, ranks: DistContext, stopper: Stopper, timeout: float | None, step: int
    ) -> None:
        self.step = self._first_step = step
        self._ranks, self._notes, self._stopper = ranks, stopper.notes, stopper
        self._timeout = timeout or math.inf
        self._now = _Stretch("other work")
        self._epoch_start = step
        self._usual: deque[float] = deque(maxlen=100)
        self._longest: dict[Kind, float] = {"step": 0.0, "first step": 0.0, "other work": 0.0}
        self._others: dict[int, Status] = {}
        self._heard_at: dict[int, float] = {}
        self._clock, self._beaten_at, self._stopping_since = 0.0, -math.inf, math.inf
        self._main, self._done = threading.get_ident(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="thalweg-watchdog", daemon=True)

    def __enter__(self) -> Self:
        self._ranks.gather(None)  # or a rank that is yet to come would pass for a silent one
        self._thread.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._done.set()
        self._thread.join()
        self._notes.write(f"status/{self._ranks.rank}", _LEFT)

    @contextmanager
    def ending_hangs(self) -> Iterator[None]:
        """Raise `TimeoutError` in place of whatever ends the block because of a hang."""
        try:
            yield
        except (StopRequested, Aborted, RuntimeError) as error:  # the last is a collective's
            is_saved = isinstance(error, StopRequested)
            reason = error.number if isinstance(error, StopRequested) else self._stopper.reason
            if reason != HANG and not isinstance(error, Aborted):
                raise
            start = f"step {self.step}" if is_saved else "its last checkpoint"
            raise TimeoutError(
                f"The job hung after step {self.step}, and was ended. The log shows where each "
                f"rank was. Start it again to go on from {start}."
            ) from error

    @contextmanager
    def doing(self, *, step: bool) -> Iterator[None]:
        """Enclose a step with its loading, or other work within a step."""
        outer = self._now.kind
        kind: Kind = "first step" if self.step == self._epoch_start else "step"
        self._now = _Stretch(kind if step else "other work")
        try:
            yield
        finally:
            self._now = _Stretch(outer)
        self._stopper.raise_if_aborted()  # an aborted collective may return, with any numbers

    def watch(self, batches: Iterable[Any]) -> Iterator[Any]:
        """Count each of a validation's batches as progress."""
        for batch in batches:
            self._now = _Stretch("other work")
            yield batch

    def start_epoch(self) -> None:
        self._epoch_start = self.step

    def _run(self) -> None:
        timed, before = self._now, time.monotonic()
        while not self._done.wait(_TICK):
            now = time.monotonic()
            # Time in which this thread could not run does not count: the job was suspended, say.
            elapsed, before = min(now - before, 4 * _TICK), now
            self._clock += elapsed
            if self._stopper.reason is not None:
                self._stopping_since = min(self._stopping_since, self._clock)
            if timed is not self._now:
                self._learn(timed)
                timed = self._now
            else:
                timed.seconds = 0.0 if _is_compiling_or_debugged() else timed.seconds + elapsed
            self._exchange(timed)
            self._judge(timed)

    def _learn(self, ended: _Stretch) -> None:
        self._heard_at.clear()
        self._longest[ended.kind] = max(self._longest[ended.kind], ended.seconds)
        if ended.kind == "step":
            self._usual.append(ended.seconds)

    def _allowance(self, kind: Kind) -> float:
        """Return for how long this kind of work may take, to judge by earlier steps."""
        if kind == "other work" or self.step == self._first_step:
            return math.inf
        is_first = kind == "first step" or self.step == self._first_step + 1
        longest = max(self._longest["step"], self._longest["first step"] if is_first else 0.0)
        return max(_TIMES_USUAL * statistics.median(self._usual or [0]), _TIMES_LONGEST * longest)

    def _status(self, timed: _Stretch) -> Status:
        return Status(
            heartbeat=self._clock,
            seconds=timed.seconds,
            is_overdue=timed.seconds > self._allowance(timed.kind),
            is_loading=self._stopper.is_loading,
            collectives=torch_compat.collectives_entered() if self._ranks.size > 1 else 0,
        )

    def _exchange(self, timed: _Stretch) -> None:
        """Give a heartbeat now and then, and without progress also listen to the others'."""
        period = min(_HEARTBEAT if self._stopper.reason is None else 1.0, self._timeout / 8)
        if self._ranks.size == 1 or self._clock - self._beaten_at < period:
            return
        self._beaten_at, own = self._clock, self._ranks.rank
        if timed.seconds:
            self._notes.write(f"stack/{own}", self._stack())
        self._notes.write(f"status/{own}", self._status(timed))
        if not timed.seconds:
            return
        others = [rank for rank in range(self._ranks.size) if rank != own]
        for rank, found in zip(others, self._read("status", others), strict=True):
            self._heard_at.setdefault(rank, self._clock)
            if found and (status := Status(*found)) != self._others.get(rank):
                self._others[rank], self._heard_at[rank] = status, self._clock

    def _judge(self, timed: _Stretch) -> None:
        stopping = self._clock - self._stopping_since
        is_terminated = self._stopper.reason == signal.SIGTERM
        is_late = is_terminated and min(stopping, timed.seconds) > _LEAST_HANG_AFTER_SIGTERM
        if is_late and timed.kind != "other work":
            timed.has_hung |= self._hangs(timed, _LEAST_HANG_AFTER_SIGTERM - 2)
        timed.has_hung |= self._hangs(timed, self._timeout)
        is_notable = timed.has_hung or is_late or timed.seconds > _LONG_WAIT
        if not timed.is_reported and (is_notable or self._hangs(timed, _LEAST_HANG)):
            timed.is_reported = True
            self._report(timed)
        if timed.has_hung and timed is self._now:
            self._stopper.request(HANG)
            if stopping > _ORDERLY_STOP:
                self._stopper.abort()

    def _hangs(self, timed: _Stretch, least: float) -> bool:
        if timed.seconds <= least:
            return False
        if self._silent(max(least, _TIMES_LONGEST * self._longest["step"])):
            return True
        if len(self._others) < self._ranks.size - 1:
            return False
        everyone = [self._status(timed), *self._others.values()]
        return all(status.is_overdue and status.seconds > least for status in everyone)

    def _silent(self, seconds: float) -> list[int]:
        quiet = (rank for rank, at in self._heard_at.items() if self._clock - at > seconds)
        return [rank for rank in quiet if self._others.get(rank) != _LEFT]

    def _report(self, timed: _Stretch) -> None:
        """Log where each rank is. The first rank that is not silent does this for all."""
        own, silent = self._ranks.rank, self._silent(timed.seconds / 2)
        statuses = {r: s for r, s in self._others.items() if r not in silent and s != _LEFT}
        if any(rank < own for rank in statuses):
            return
        stacks = dict(zip(statuses, self._read("stack", [*statuses]), strict=True))
        statuses[own], stacks[own] = self._status(timed), self._stack()
        has_store = not silent or self._notes.read(["stop"]) is not None
        logger.warning(self._headline(timed))
        for line in report_lines(statuses, stacks, silent, has_store=has_store):
            logger.warning(line)

    def _headline(self, timed: _Stretch) -> str:
        waited = format_seconds(timed.seconds)
        if timed.kind == "other work":
            return f"The work after step {self.step} has shown no progress for {waited}."
        usual = statistics.median(self._usual or [0])
        text = f"Step {self.step + 1} has not ended after {waited}."
        if usual >= 1:
            text += f" The usual time is {format_seconds(usual)}."
        if self._timeout == math.inf and self._stopper.reason is None:
            text += ' The job waits on. To have it end, pass hang_timeout="10min", say.'
        return text

    def _read(self, what: str, ranks: list[int]) -> list[Any]:
        return self._notes.read([f"{what}/{rank}" for rank in ranks]) or [None] * len(ranks)

    def _stack(self) -> list[str]:
        """Return the main thread's stack. It reads no source, since the disk may be what hangs."""
        frames = [*traceback.walk_stack(sys._current_frames()[self._main])][:_FRAMES]
        return [
            f'File "{frame.f_code.co_filename}", line {line}, in {frame.f_code.co_name}'
            for frame, line in reversed(frames)
        ]


def _is_compiling_or_debugged() -> bool:
    """Look at every thread, since on a GPU the backward pass has its own."""
    calls = {
        (frame.f_globals.get("__name__"), frame.f_code.co_name)
        for innermost in sys._current_frames().values()
        for frame, _ in traceback.walk_stack(innermost)
    }
    return not calls.isdisjoint({("pdb", "interaction"), *torch_compat.COMPILER_CALLS})
