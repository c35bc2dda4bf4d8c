"""Stopping between steps on Ctrl-C or SIGTERM, rather than in the middle of an update."""

import os
import signal
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any, Self

from thalweg.core.notices import logger

_SIGNAL_DELAY = 0.2  # seconds by which a scheduler's signal may reach a worker before its parent


class StopRequested(BaseException):
    """A signal has arrived, and this is a safe place to save."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.number = number


class DeferredSignals:
    """Holds the first Ctrl-C or SIGTERM back until the block ends, and then acts on it.

    Ctrl-C then raises `KeyboardInterrupt`, and SIGTERM `SystemExit(143)`. A terminal and Slurm
    signal the DataLoader's workers too, so from then on their death is no error.
    """

    def __init__(self) -> None:
        self._received: int | None = None
        self._previous: dict[int, Any] = {}
        self._pid = os.getpid()

    def __enter__(self) -> Self:
        if threading.current_thread() is not threading.main_thread():  # it gets no signals
            return self
        for number in (signal.SIGINT, signal.SIGTERM):
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                self._previous[number] = signal.signal(number, self._receive)
        if hasattr(signal, "SIGCHLD") and callable(signal.getsignal(signal.SIGCHLD)):
            self._previous[signal.SIGCHLD] = signal.signal(signal.SIGCHLD, self._child_ended)
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
        # The request may come from another rank's signal.
        received = self._received or (error.number if isinstance(error, StopRequested) else None)
        if received is None:
            return
        own, cause = self._previous.get(received), error if isinstance(error, Exception) else None
        if callable(own) and own is not signal.default_int_handler:
            own(received, None)  # such as a scheduler's, which queues the job again
        if cause is not None:
            logger.info(f"While stopping: {cause!r}")  # an exit shows no traceback
        if received == signal.SIGINT:
            raise KeyboardInterrupt from cause
        raise SystemExit(128 + received) from cause

    def watch(self, batches: Iterable[Any]) -> Iterator[Any]:
        """Pass batches on, and raise `StopRequested` in place of the first after a signal."""
        try:
            self._check()
            for batch in batches:
                yield batch
                self._check()
        except Exception:
            self._check()
            raise

    def _check(self) -> None:
        if self._received is not None:
            raise StopRequested(self._received)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._pid:  # a forked child, which has nothing to save
            signal.signal(number, self._previous[number])
            signal.raise_signal(number)
            return
        self._received = self._received or number
        if number == signal.SIGINT:
            # The system ends a script even inside a long kernel. A notebook has to live on.
            interactive = hasattr(sys, "ps1") or "ipykernel" in sys.modules
            signal.signal(number, self._previous[number] if interactive else signal.SIG_DFL)

    def _child_ended(self, number: int, frame: FrameType | None) -> None:
        try:
            self._previous[number](number, frame)  # torch's, which raises if a worker was killed
        except RuntimeError:
            time.sleep(_SIGNAL_DELAY)
            if self._received is None:
                raise
