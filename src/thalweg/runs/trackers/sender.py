"""The process that sends one run to one tracker.

It reads an `SendRequest` from its input, and follows the run until a second line says "finish".
From then on it answers in lines of JSON: `["working", ""]` as a heartbeat, and in the end
"done", "busy", "unreachable", "refused" or "failed", with a text.
"""

import gc
import json
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Protocol, TextIO

from filelock import Timeout

from thalweg.core.notices import printable
from thalweg.runs.trackers import index, uris
from thalweg.runs.trackers.run_reader import MetricsTail, Point, RunInfo, read_run_info
from thalweg.runs.trackers.settings import MLflow, Tracker, label, tracker_at

_INTERVAL = 1.0  # seconds between looks at the run
_LONGEST_PAUSE = 60.0
_LAST_TRIES = 3
_BATCH = 900  # MLflow takes 1,000 values in a request
_LONGEST_REASON = 300
_ALLOCATIONS_PER_COLLECTION = 100_000  # at Python's 700, collecting takes much of MLflow's time


@dataclass(frozen=True, kw_only=True)
class SendRequest:
    """What to send, and where.

    Attributes:
        place: With its credentials, which is why the request is not on the command line.
        follow: The parent is training the run. Otherwise it is sent once, as it is.
        ended_starts: How many starts the run had, if nobody is training it.
    """

    run: str
    report: str
    salt: str
    place: dict[str, str]
    timeout: float
    follow: bool
    ended_starts: int | None


class Writer(Protocol):
    """A connection to one run's mirror.

    Attributes:
        last_steps: For each metric, the last step that the mirror held on connecting.
    """

    where: str
    last_steps: dict[str, int]

    def begin(self, info: RunInfo) -> None: ...
    def add(self, points: list[Point]) -> None: ...
    def end(self, info: RunInfo, report: Path) -> bool: ...


class Uploader:
    """Brings a mirror up to date, as often as asked."""

    def __init__(self, request: SendRequest, tracker: Tracker, ping: Callable[[], None]) -> None:
        self._request, self._tracker, self._ping = request, tracker, ping
        self._connection: tuple[Writer, MetricsTail] | None = None
        self._values, self._reported = 0, False

    def send(self) -> str:
        """Send what is missing, and describe all that has been sent so far."""
        request = self._request
        # Read before the metrics, so that a run never shows as finished without its last steps.
        info = read_run_info(Path(request.run), request.salt, request.ended_starts)
        # After a failure nobody knows what arrived, so the next try connects anew and asks.
        connection, self._connection = self._connection, None
        writer, tail = connection or self._connect(info)
        writer.begin(info)
        batch: list[Point] = []
        for points in tail.points(info):
            for point in points:
                # Steps after a checkpoint are trained again, and may have been sent before.
                if point.step > writer.last_steps.get(point.key, -1):
                    writer.last_steps[point.key] = point.step
                    batch.append(point)
            if len(batch) >= _BATCH:
                self._add(writer, batch)
            self._ping()
        self._add(writer, batch)
        self._reported |= writer.end(info, Path(request.report))
        self._connection = writer, tail
        sent = f"{self._values:,} values" + (" and the report" if self._reported else "")
        return f"sent {sent} to {writer.where}, which is {info.status}"

    def _connect(self, info: RunInfo) -> tuple[Writer, MetricsTail]:
        backend = import_module(f"thalweg.runs.trackers.to_{self._request.place['kind']}")
        backend.prepare(self._tracker)
        self._ping()
        return backend.Writer(self._tracker, info), MetricsTail(Path(self._request.run))

    def _add(self, writer: Writer, batch: list[Point]) -> None:
        if batch:
            writer.add(batch)
            self._values += len(batch)
            batch.clear()


class Parent:
    """The process that started this one, and which this one does not outlive."""

    def __init__(self, pid: int) -> None:
        self.finishing = threading.Event()
        self._answered = 0.0
        self._answers, self._terminal = _reserve(sys.stdout), _reserve(sys.stderr)
        threading.Thread(target=self._listen, daemon=True).start()
        if os.name == "posix":
            threading.Thread(target=self._watch, args=[pid], daemon=True).start()

    def answer(self, kind: str, text: str = "") -> None:
        print(json.dumps([kind, text]), file=self._answers, flush=True)

    def ping(self) -> None:
        # Until the parent waits, it does not read, and the pipe would fill.
        if self.finishing.is_set() and time.monotonic() - self._answered > 0.1:
            self._answered = time.monotonic()
            self.answer("working")

    def notify_user(self, message: str) -> None:
        with suppress(OSError):
            print(f"thalweg: {printable(message)}", file=self._terminal, flush=True)

    def _listen(self) -> None:
        for _ in sys.stdin:
            self.finishing.set()
        os._exit(1)

    def _watch(self, pid: int) -> None:
        # The pipe is not enough: forked DataLoader workers hold it open after their parent dies.
        while os.getppid() == pid:
            time.sleep(0.1)
        os._exit(1)


def main(parent_pid: int) -> None:
    """Carry out the request on the standard input."""
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    request = SendRequest(**json.loads(sys.stdin.readline()))
    parent = Parent(parent_pid)
    if not request.follow:
        parent.finishing.set()
    parent.answer(*_serve(request, parent))
    os._exit(0)  # libraries' threads and exit handlers have nothing left to send


def _serve(request: SendRequest, parent: Parent) -> tuple[str, str]:
    tracker = tracker_at(request.place, request.timeout)
    lock = index.sending_lock(Path(request.run), tracker)
    try:
        lock.acquire(timeout=-1 if request.follow else 0)
    except Timeout:
        if request.ended_starts is None:
            return "busy", "the job that is training the run is sending it too"
        parent.ping()
        lock.acquire()

    uploader = Uploader(request, tracker, parent.ping)
    pause, tries_left, told = _INTERVAL, _LAST_TRIES, False
    while True:
        last = parent.finishing.is_set()
        try:
            sent = uploader.send()
        except Exception as error:
            kind, reason = _explain(error, tracker)
            if last and not (tries_left := tries_left - 1):
                return kind, reason
            if not (told or parent.finishing.is_set()):
                told = True
                parent.notify_user(
                    f"Cannot send to {label(tracker)} ({reason}). Training goes on, and sending "
                    "is tried again."
                )
            pause = min(2 * pause, _LONGEST_PAUSE)
            time.sleep(0.3)
        else:
            if last:
                return "done", sent
            pause = _INTERVAL
        parent.finishing.wait(pause)


def _explain(error: BaseException, tracker: Tracker) -> tuple[str, str]:
    """Return the kind of a failure, and a reason that fits in a line and is safe to show."""
    causes = [error]
    while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
        causes.append(cause)
    if network := [e for e in causes if isinstance(e, ConnectionError | TimeoutError)]:
        kind, error = "unreachable", network[-1]
    else:
        kind = "refused" if isinstance(error, ValueError) else "failed"
    reason = str(error) or type(error).__name__
    if isinstance(tracker, MLflow):
        reason = uris.scrubbed(reason, tracker.uri)
    return kind, " ".join(reason.split())[:_LONGEST_REASON].rstrip(".")


def _reserve(stream: TextIO) -> TextIO:
    """Keep a standard stream for ourselves. What libraries print there may quote credentials."""
    ours = os.fdopen(os.dup(stream.fileno()), "w", errors="backslashreplace")
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    return ours
