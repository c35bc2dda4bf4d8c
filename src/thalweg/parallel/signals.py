"""Stopping between steps on Ctrl-C, SIGTERM or a hang, rather than in the middle of an update."""

import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from types import FrameType
from typing import Any, NoReturn, Self

from thalweg.core.notices import logger
from thalweg.parallel.context import DistContext
from thalweg.parallel.shared_notes import SharedNotes
from thalweg.parallel.signal_listener import SignalListener

HANG = 255  # in place of a signal's number, when the watchdog asks for the stop

# All in seconds.
_SIGNAL_DELAY = 0.2  # by which a scheduler's signal may reach a worker before its parent
_POLL = 0.25
_LOADING_GRACE = 1.0  # for a batch to come, or for workers to end, once a stop is requested
_WAITING = 20.0  # of the 30 between SIGTERM and SIGKILL that Slurm and torchrun allow
_RAISING = 4.0  # for the main thread to return from compiled code
_UNWINDING = 120.0  # for it to complete its writes after that
_RELEASING = 600.0  # for the last uploads of a process whose main thread is lost


class StopRequested(BaseException):
    """A signal has arrived, and this is a safe place to save."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.number = number


class Aborted(BaseException):
    """Raised wherever the main thread is, so the state is not fit to be saved."""


class Stopper:
    """Turns Ctrl-C and SIGTERM on any rank into `KeyboardInterrupt` and `SystemExit(143)` on all.

    It does so at once, until `deferring` is entered. From then on, `watch` raises `StopRequested`
    in place of a batch, also of one that does not come, and the rest waits for the block's end.
    Its thread sees to this, since the main thread may be waiting for a worker or for a rank.

    Args:
        kill_workers: Ends the DataLoaders' workers. It is called from any thread.
        held: The run's lock, whose release completes the uploads to a store. The caller enters it
            within this block. It is released here if the main thread cannot get there.

    Attributes:
        reason: The number of the first signal, or `HANG`.
        is_loading: The main thread is waiting for a batch.
        notes: Through which the ranks tell each other.
    """

    def __init__(
        self, ranks: DistContext, kill_workers: Callable[[], None], held: ExitStack
    ) -> None:
        self.reason: int | None = None
        self.is_loading = False
        self._ranks, self._kill_workers, self._pid = ranks, kill_workers, os.getpid()
        self._held = held
        self._previous: dict[int, Any] = {}
        self._requested_at = self._aborted_at = self._trained_at = math.inf
        self._is_deferring = self._has_raised = self._is_shared = self._is_done = False

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self.notes = stack.enter_context(closing(SharedNotes(self._ranks)))
            self._listener = stack.enter_context(SignalListener())
            self._handlers = stack.enter_context(ExitStack())
            for number in (signal.SIGINT, signal.SIGTERM) if _is_main_thread() else ():
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._previous[number] = self._handle(number, self._receive)
            thread = threading.Thread(target=self._supervise, name="thalweg-stopper", daemon=True)
            thread.start()
            stack.callback(thread.join)
            stack.callback(self._listener.wake)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._is_deferring = self._is_done = True
        self._aborted_at = math.inf
        with self._stack:
            if isinstance(error, StopRequested):  # it may come from another rank's signal
                self.request(error.number)
            if error is not None:
                self._share()
            if self.reason is not None:
                self._kill_workers()
            if any(isinstance(own, StopRequested) for own in (error, error and error.__cause__)):
                with suppress(RuntimeError):  # a launcher may kill rank 0 once another has exited
                    self._ranks.gather(None)
        if self.reason not in (None, HANG):
            self._act_on_signal(error if isinstance(error, Exception) else None)

    @contextmanager
    def deferring(self) -> Iterator[None]:
        """Enclose the training and its last writes. What follows them is never aborted."""
        self._is_deferring = True
        if self.reason is not None:  # the user's code has swallowed the exception
            raise Aborted
        self._tolerate_dead_workers()
        try:
            yield
        finally:
            self._aborted_at, self._trained_at = math.inf, time.monotonic()

    def watch(self, batches: Iterable[Any]) -> Iterator[Any]:
        """Pass batches on, until `StopRequested` takes the place of one."""
        remaining, end = iter(batches), object()
        while True:
            self._check()
            try:
                self.is_loading = True
                batch = next(remaining, end)
            except Exception:
                self._check()
                raise
            finally:
                self.is_loading = False
            self._check()  # a dataset may have caught the interruption, and made do without a file
            if batch is end:
                return
            yield batch

    def request(self, reason: int) -> None:
        """Have all ranks stop before their next batch. Only the first reason counts."""
        if self.reason is None:
            self._requested_at, self.reason = time.monotonic(), reason
        if not self._is_deferring:
            self.abort()

    def deadline(self) -> float:
        """Return the `time.monotonic()` after which nothing optional should be waited for."""
        if self.reason == signal.SIGINT and self._requested_at > self._trained_at:
            return self._requested_at  # it is the wait itself that the user has interrupted
        return self._requested_at + _WAITING if self.reason == signal.SIGTERM else math.inf

    def raise_if_signalled(self) -> None:
        """Have the enclosing blocks end as after a signal, if one has come since the last batch."""
        if self.reason not in (None, HANG):
            raise Aborted

    def abort(self) -> None:
        """Raise `Aborted` in the main thread. If that cannot be done, end the process."""
        self._aborted_at = min(self._aborted_at, time.monotonic())

    def raise_if_aborted(self) -> None:
        if self._aborted_at < math.inf:
            self._has_raised = True
            self._tolerate_dead_workers()
            raise Aborted

    def _check(self) -> None:
        if self.reason is not None:
            raise StopRequested(self.reason)

    def _is_overdue(self) -> bool:
        return time.monotonic() - self._requested_at > _LOADING_GRACE

    def _act_on_signal(self, cause: Exception | None) -> NoReturn:
        assert self.reason is not None
        own = self._previous.get(self.reason)
        if callable(own) and own is not signal.default_int_handler:
            own(self.reason, None)  # such as a scheduler's, which queues the job again
        if cause is not None:
            logger.info(f"While stopping: {cause!r}")  # an exit shows no traceback
        if self.reason == signal.SIGINT:
            raise KeyboardInterrupt from cause
        raise SystemExit(128 + self.reason) from cause

    def _handle(self, number: int, handler: Callable[[int, FrameType | None], None]) -> Any:
        previous = signal.signal(number, handler)
        self._handlers.callback(signal.signal, number, previous)
        return previous

    def _is_handling(self, number: int) -> bool:
        return number in self._previous and signal.getsignal(number) == self._receive

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._pid:  # a forked child, which has nothing to save
            signal.signal(number, self._previous[number])
            signal.raise_signal(number)
            return
        self.request(number)
        if number == signal.SIGINT:
            # The system ends a script even inside a long kernel. A notebook has to live on.
            interactive = hasattr(sys, "ps1") or "ipykernel" in sys.modules
            signal.signal(number, self._previous[number] if interactive else signal.SIG_DFL)
        if not self._has_raised:
            self.raise_if_aborted()
        if self.is_loading and self._is_overdue():
            self._check()

    def _tolerate_dead_workers(self) -> None:
        """Ignore workers that die during a stop, since a terminal and Slurm signal them too."""
        is_possible = hasattr(signal, "SIGCHLD") and _is_main_thread()
        if is_possible and callable(handler := signal.getsignal(signal.SIGCHLD)):
            self._handle(signal.SIGCHLD, partial(self._child_ended, handler))

    def _child_ended(self, handler: Any, number: int, frame: FrameType | None) -> None:
        try:
            handler(number, frame)  # torch's, which raises if a worker was killed
        except RuntimeError:
            if self.reason is None:
                time.sleep(_SIGNAL_DELAY)
            if self.reason is None:
                raise

    def _supervise(self) -> None:
        while not self._is_done:
            for number in filter(self._is_handling, self._listener.wait(_POLL)):
                self.request(number)
            if self._is_done:
                return
            self._share()
            if self._is_overdue():
                self._kill_workers()  # torch would wait 5 seconds for each one that is stuck
            must_raise = self._aborted_at < math.inf and not self._has_raised
            if must_raise or (self.is_loading and self._is_overdue()):
                self._interrupt()
            self._escalate(time.monotonic() - self._aborted_at)

    def _share(self) -> None:
        """Tell the other ranks of a request, or learn of theirs."""
        if self._is_shared:
            return
        if self.reason is not None:
            self._is_shared = True
            self.notes.write("stop", self.reason)
        elif (found := self.notes.read(["stop"])) and found[0]:
            self._is_shared = True
            self.request(found[0])

    def _interrupt(self) -> None:
        """Wake the main thread from a system call, and have it run `_receive`."""
        if hasattr(signal, "pthread_kill") and self._is_handling(signal.SIGTERM):
            self._listener.send_to_main_thread(signal.SIGTERM)
            time.sleep(_POLL)  # this signal ends the listener's next wait at once

    def _escalate(self, waited: float) -> None:
        """Take the last resorts for a main thread that has been aborted for so many seconds."""
        if waited > _RAISING / 2:
            self._ranks.kill_others()  # which fails the collectives that wait for them
        if waited <= (_UNWINDING if self._has_raised else _RAISING):
            return
        if self.reason == signal.SIGINT:  # that is left to a second Ctrl-C
            return
        logger.warning(f"Rank {self._ranks.rank} cannot be interrupted, so its process is ended.")
        self._kill_workers()
        code = 1 if self.reason in (None, HANG) else 128 + self.reason
        # In yet another thread, since the disk may be what hangs.
        release = partial(self._held.pop_all().__exit__, SystemExit, SystemExit(code), None)
        (thread := threading.Thread(target=release, daemon=True)).start()
        thread.join(_RELEASING)
        os._exit(code)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
