"""Holding a stored run's lease, and uploading its changes while training goes on."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from types import FrameType
from typing import Self

from thalweg.core.files import OWN_THREAD
from thalweg.core.notices import logger
from thalweg.core.units import format_bytes
from thalweg.runs.errors import RunBusyError
from thalweg.runs.remote.commits import RECORD
from thalweg.runs.remote.lease import Lease
from thalweg.runs.remote.push import CHECKPOINTS, Pusher
from thalweg.runs.remote.store import StoreError
from thalweg.runs.remote.working_copy import WorkingCopy

_POLL = 0.2  # seconds between looks for a new checkpoint
_LONGEST_GAP = 60.0  # seconds after which changes are uploaded without a new checkpoint
_LARGE = 10**8  # bytes
_LONGEST_PAUSE = 10.0  # seconds between tries in an outage
# At the end, an outage is waited out for this share of the work's time, within these seconds.
_PATIENCE_SHARE, _LEAST_PATIENCE, _MOST_PATIENCE = 0.1, 20.0, 3600.0


class Uploader:
    """Uploads changes during the block. A second thread renews the lease, even in a long upload.

    However the block ends, the rest is uploaded and the lease is given up. If that fails, the
    working copy stays ahead of the store, and its next user uploads it.
    """

    def __init__(
        self, copy: WorkingCopy, lease: Lease, writing: AbstractContextManager[object]
    ) -> None:
        self._copy, self._lease, self._pusher = copy, lease, Pusher(copy, lease, writing)
        self._has_ended, self._is_released = threading.Event(), threading.Event()
        self._began, self._is_failing = time.monotonic(), False
        self._uploading, self._renewing = map(_thread, (self._upload, self._renew))

    def __enter__(self) -> Self:
        self._uploading.start()
        self._renewing.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        with _noting_signals(deliver_later=error is None) as signals:
            is_stopping = error is not None and not isinstance(error, Exception)
            try:
                self._has_ended.set()
                self._announce_rest()
                self._uploading.join()
                self._finish(lambda: is_stopping or bool(signals))
            except (OSError, ValueError) as failure:
                message = (
                    f"{failure} The run is not stored yet, but its local copy {self._copy.path} "
                    "has everything. Start the job again on this machine to upload it."
                )
                if error is not None or signals:  # the process may end before it is shown
                    logger.warning(message)
                if error is None:
                    raise StoreError(message) from None
            except RunBusyError:
                with self._copy.editing() as state:
                    state.is_writing = True  # so that the next pull drops what was not sent
                if error is None:
                    raise
            finally:
                self._is_released.set()

    def _upload(self) -> None:
        seen, last, pause, has_more = None, time.monotonic(), _POLL, False
        while not self._has_ended.wait(pause):
            progress = self._progress()
            if has_more or progress != seen or time.monotonic() - last > _LONGEST_GAP:
                try:
                    has_more = self._push()
                except RunBusyError:
                    return  # training learns of it from the lease
                except (OSError, ValueError) as error:
                    self._announce_outage(error, "Training goes on, and the upload is tried again.")
                    pause = min(2 * pause, _LONGEST_PAUSE)
                else:
                    seen, last, pause = progress, time.monotonic(), _POLL

    def _renew(self) -> None:
        while not self._is_released.wait(self._lease.interval):
            with suppress(OSError, ValueError, RunBusyError):  # the uploads announce an outage
                self._lease.renew()

    def _finish(self, is_stopping: Callable[[], bool]) -> None:
        """Upload the rest. A process that has been told to stop has no time for an outage."""
        share = _PATIENCE_SHARE * (time.monotonic() - self._began)
        patience = min(max(share, _LEAST_PATIENCE), _MOST_PATIENCE)
        deadline, pause = None, _POLL
        while True:
            try:
                if not self._push() and self._pusher.release():
                    return
                deadline = None
            except OSError as error:
                if not self._lease.head.holder:
                    return  # only objects that nothing needs are left
                deadline = deadline or time.monotonic() + patience
                if is_stopping() or time.monotonic() >= deadline:
                    raise
                self._announce_outage(error, f"Trying again for {patience:.0f} s.")
                next_try = time.monotonic() + (pause := min(2 * pause, _LONGEST_PAUSE))
                while time.monotonic() < next_try and not is_stopping():
                    time.sleep(_POLL)

    def _push(self) -> bool:
        has_more = self._pusher.push()
        if self._is_failing:
            logger.info(f"{self._copy.log.url} is being stored again.")
        self._is_failing = False
        return has_more

    def _announce_rest(self) -> None:
        changed, _ = self._copy.changes(stamps := self._copy.stamps())
        if (size := sum(stamps[name][1] for name in changed)) > _LARGE:
            logger.info(f"Uploading the last {format_bytes(size)} to {self._copy.log.url}.")

    def _announce_outage(self, error: Exception, consequence: str) -> None:
        if not self._is_failing:
            logger.warning(f"{error} {consequence}")
        self._is_failing = True

    def _progress(self) -> list[object]:
        """Return what changes with the run's status and with each new checkpoint."""
        found: list[object] = []
        with suppress(OSError):
            found.append((self._copy.path / RECORD).stat().st_mtime_ns)
            found += sorted((self._copy.path / CHECKPOINTS).glob("step-*"))
        return found


@contextmanager
def _noting_signals(*, deliver_later: bool) -> Iterator[list[int]]:
    """Yield the list of signals that arrive, so that a wait for the store can end early.

    SIGTERM and SIGURG are held back, since a launcher sends them to rank 0 once another rank has
    exited, and the last uploads must still end. Ctrl-C reaches its handler at once. `Stopper`
    cannot do this job, since a run is also locked outside training, as by `clean` and `report`.

    Args:
        deliver_later: Raise the first signal that was held back when the block ends.
    """
    received: list[int] = []
    on_ctrl_c = signal.getsignal(signal.SIGINT)

    def note(number: int, frame: FrameType | None) -> None:
        received.append(number)
        if number == signal.SIGINT and callable(on_ctrl_c):
            on_ctrl_c(number, frame)

    names = ["SIGTERM", "SIGURG", "SIGINT"] if callable(on_ctrl_c) else ["SIGTERM", "SIGURG"]
    previous = {}
    try:
        if threading.current_thread() is threading.main_thread():
            for number in (own for own in signal.Signals if own.name in names):
                previous[number] = signal.signal(number, note)
        yield received
    finally:
        for number, handler in previous.items():
            if signal.getsignal(number) is note:  # or Ctrl-C's handler has set another
                signal.signal(number, handler or signal.SIG_DFL)
        held_back = [number for number in received if number != signal.SIGINT]
        if held_back and deliver_later:
            signal.raise_signal(held_back[0])


def _thread(target: Callable[[], None]) -> threading.Thread:
    return threading.Thread(target=target, name=OWN_THREAD, daemon=True)
