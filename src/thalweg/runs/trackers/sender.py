"""The process that sends one run to one tracker.

It reads a `SendRequest` from its input, and follows the run until a second line says "finish".
From then on it answers in lines of JSON: `["working", ""]` as a heartbeat, and in the end
"done", "busy", "unreachable", "refused" or "failed", with a text. Before that, "attributes" brings
what a user's own tracker has gathered.
"""

import gc
import json
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from filelock import Timeout

from thalweg.core.locks import Lock
from thalweg.core.notices import printable
from thalweg.runs.trackers import names, uris
from thalweg.runs.trackers.custom import CustomCopy
from thalweg.runs.trackers.protocol import Point, RunInfo
from thalweg.runs.trackers.run_reader import BEST, RunTail, read_run_state
from thalweg.runs.trackers.settings import BuiltIn, MLflow, prepared, tracker_at, writer_of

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
        uri: MLflow's, with its credentials, which is why the request is not on the command line.
        pickled: A user's own tracker.
        count: The file that says what earlier senders have given that tracker.
        follow: The parent is training the run. Otherwise it is sent once, as it is.
        ended_starts: How many starts the run had, if nobody is training it.
    """

    run: str
    report: str
    salt: str
    place: dict[str, str]
    label: str
    uri: str | None
    pickled: str | None
    count: str | None
    lock: str
    timeout: float
    follow: bool
    ended_starts: int | None


class MirrorUpdater:
    """Brings a mirror up to date, as often as asked."""

    def __init__(self, request: SendRequest, ping: Callable[[], None]) -> None:
        self._request, self._run, self._ping = request, Path(request.run), ping
        self.tracker: BuiltIn | CustomCopy | None = None
        self._tail: RunTail | None = None
        self._last_step, self._last_steps = -1, dict[str, int]()
        self._values, self._reported = 0, False

    def send(self, *, last: bool) -> str:
        """Send what is missing, and describe all that has been sent so far."""
        request = self._request
        # Read before the metrics, so that a run never shows as finished without its last steps.
        state = read_run_state(self._run, request.salt, request.ended_starts)
        tracker = self.tracker = self.tracker or self._make_tracker()
        # After a failure nobody knows what arrived, so the next try connects anew and asks.
        tail, self._tail = self._tail, None
        tail = tail or self._start(tracker, state.info)
        batch: list[Point] = []
        for points in tail.points(state):
            batch += filter(self._is_new, points)
            # A file is slow to send, and only a batch's end shows that this process is alive.
            if len(batch) >= _BATCH or (batch and not isinstance(batch[-1].value, float)):
                self._log(tracker, batch)
            self._ping()
        self._log(tracker, batch)
        if isinstance(tracker, MLflow):
            self._reported |= writer_of(tracker).send_report(Path(request.report))
        if last:
            tracker.finish(state.info)
        self._tail = tail
        sent = f"{self._values:,} values" + (" and the report" if self._reported else "")
        where = (
            "of the run" if isinstance(tracker, CustomCopy) else f"to {writer_of(tracker).where}"
        )
        return f"sent {sent} {where}, which is {state.info.status}"

    def _make_tracker(self) -> BuiltIn | CustomCopy:
        request = self._request
        if request.pickled is not None:
            return CustomCopy(request.pickled, Path(request.count) if request.count else None)
        tracker = tracker_at(request.place | {"uri": request.uri}, request.timeout)
        prepared(tracker)
        self._ping()  # from here on, silence is the tracker's
        return tracker

    def _start(self, tracker: BuiltIn | CustomCopy, info: RunInfo) -> RunTail:
        held = tracker.start(info)
        self._last_step, by_name = (-1, held) if isinstance(held, Mapping) else (held, {})
        self._last_steps = {names.legal(name): step for name, step in by_name.items()}
        return RunTail(self._run)

    def _is_new(self, point: Point) -> bool:
        """Steps after a checkpoint are trained again, and may have been sent before."""
        key = names.legal(point.name)
        # The best step is known only at the end, long after it has been passed.
        if point.step <= self._last_steps.get(key, -1 if key.startswith(BEST) else self._last_step):
            return False
        self._last_steps[key] = point.step
        return True

    def _log(self, tracker: BuiltIn | CustomCopy, batch: list[Point]) -> None:
        if batch:
            tracker.log(batch)
            self._values += len(batch)
            batch.clear()


class ParentProcess:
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

    def show_prints(self) -> None:
        """Let what a user's own tracker prints reach the terminal."""
        self._terminal.reconfigure(line_buffering=True)  # type: ignore[attr-defined]
        sys.stdout = sys.stderr = self._terminal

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
    parent = ParentProcess(parent_pid)
    if not request.follow:
        parent.finishing.set()
    if request.pickled is not None:
        parent.show_prints()
    updater = MirrorUpdater(request, parent.ping)
    outcome = _serve(request, updater, parent)
    if isinstance(updater.tracker, CustomCopy):
        parent.answer("attributes", json.dumps(updater.tracker.changes()))
    parent.answer(*outcome)
    os._exit(0)  # libraries' threads and exit handlers have nothing left to send


def _serve(request: SendRequest, updater: MirrorUpdater, parent: ParentProcess) -> tuple[str, str]:
    lock = Lock(request.lock)
    try:
        lock.acquire(timeout=-1 if request.follow else 0)
    except Timeout:
        if request.ended_starts is None:
            return "busy", "the job that is training the run is sending it too"
        parent.ping()
        lock.acquire()

    pause, tries_left, told = _INTERVAL, _LAST_TRIES, False
    while True:
        last = parent.finishing.is_set()
        try:
            sent = updater.send(last=last)
        except (Exception, SystemExit) as error:
            kind, reason = _explain(error, request)
            if last and not (tries_left := tries_left - 1):
                return kind, reason
            if not (told or parent.finishing.is_set()):
                told = True
                parent.notify_user(
                    f"Cannot send to {request.label} ({reason}). Training goes on, and sending "
                    "is tried again."
                )
            pause = min(2 * pause, _LONGEST_PAUSE)
            time.sleep(0.3)
        else:
            if last:
                return "done", sent
            pause = _INTERVAL
        parent.finishing.wait(pause)


def _explain(error: BaseException, request: SendRequest) -> tuple[str, str]:
    """Return the kind of a failure, and a reason that fits in a line and is safe to show."""
    causes = [error]
    while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
        causes.append(cause)
    if network := [e for e in causes if isinstance(e, ConnectionError | TimeoutError)]:
        kind, error = "unreachable", network[-1]
    else:
        kind = "refused" if isinstance(error, ValueError) else "failed"
    reason = str(error) or type(error).__name__
    if request.uri is not None:
        reason = uris.scrubbed(reason, request.uri)
    if key := os.environ.get("WANDB_API_KEY"):
        reason = reason.replace(key, "***")
    if request.pickled is not None and (frames := traceback.extract_tb(error.__traceback__)):
        place = f"{Path(frames[-1].filename).name}:{frames[-1].lineno}"
        reason = f"{type(error).__name__} at {place}: {reason}"
    return kind, " ".join(reason.split())[:_LONGEST_REASON].rstrip(".")


def _reserve(stream: TextIO) -> TextIO:
    """Keep a standard stream for ourselves. What libraries print there may quote credentials."""
    ours = os.fdopen(os.dup(stream.fileno()), "w", errors="backslashreplace")
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    return ours
