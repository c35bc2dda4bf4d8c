"""Starting worker ranks on this machine, and making sure that none outlives the call."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from multiprocessing.connection import Pipe
from pathlib import Path

import torch
import torch.distributed as dist

from thalweg.core import torch_compat
from thalweg.core.notices import printable
from thalweg.parallel import pickling, process_group
from thalweg.parallel.context import DistContext
from thalweg.parallel.worker import Failure, WorkerConfig

_POLL = 0.05  # seconds, as are the next two
_EXIT_DELAY = 2.0  # how long after its connection breaks a rank's process may take to exit
_GRACE = 3.0  # for rank 0 to notice by itself
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_ABORTING = threading.Lock()
# Not `-m`: the path must be the caller's before anything is imported.
_START = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "from thalweg.parallel.worker import main; main(int(sys.argv[1]))"
)


class _WorkerLostError(RuntimeError):
    """Another rank has ended, and this one had not noticed."""


class LocalLauncher:
    """Makes the caller rank 0, and starts fresh interpreters as the others.

    So the user's model is trained in place, hooks and progress run where they were made, and
    nothing needs a `__main__` guard. If a rank ends, all do, and its error is raised here.
    """

    def __init__(
        self, devices: Sequence[torch.device], work: Callable[[DistContext], object]
    ) -> None:
        if os.name != "posix" or dist.is_initialized():
            raise ValueError(
                "Thalweg starts ranks on Linux and macOS, from a process that is in no process "
                "group yet. Start the script with torchrun, and leave devices out."
            )
        self._devices, self._work = devices, work
        self._workers: list[_Worker] = []
        self._done, self._given_up = threading.Event(), threading.Event()
        self._stack = ExitStack()

    @contextmanager
    def running(self) -> Iterator[DistContext]:
        """Start the other ranks, and end them with the block."""
        try:
            ranks = self._start()
            yield ranks
            ranks.gather(None)
            for worker in self._workers:
                with suppress(subprocess.TimeoutExpired):
                    worker.process.wait(_GRACE)  # for its output
        except BaseException as error:
            self._end(error)
            raise
        self._end(None)

    def _start(self) -> DistContext:
        stack, size, threads = self._stack, len(self._devices), torch.get_num_threads()
        payload = pickling.packed(self._work)
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="thalweg-")))
        stack.enter_context(_environment(_variables(0, size)))
        stack.callback(torch.set_num_threads, threads)
        if self._devices[0].type == "cuda":
            stack.callback(torch.cuda.set_device, torch.cuda.current_device())
        stack.callback(setattr, sys, "excepthook", sys.excepthook)  # torch's adds "[rank0]:"
        stack.callback(process_group.end_group)

        each, pid = max(threads // size, 1), os.getpid()
        own, *others = (
            WorkerConfig(rank, size, device, each, folder, pid, sys.argv)
            for rank, device in enumerate(self._devices)
        )
        for config in others:
            self._workers.append(_Worker(config))
        self._start_watching()
        for worker in self._workers:
            worker.send_work(payload)
        for worker in self._workers:  # first, since the rendezvous would wait for a dead one
            worker.await_readiness()
        return replace(own.connect(), cause_of=self._cause_of, kill_others=self._given_up.set)

    def _end(self, error: BaseException | None) -> None:
        self._done.set()
        try:
            cause = error and self._cause_of(error)
        finally:
            for worker in self._workers:
                worker.kill()
            if error is not None and self._devices[0].type == "cuda":
                _abort_collectives()
            self._stack.close()
        if cause is not None and cause is not error:
            raise cause from None

    def _cause_of(self, error: BaseException) -> BaseException:
        """Return the error of the rank that failed first, if `error` only follows from it."""
        if not _is_secondary_error(error):
            return error
        deadline = time.monotonic() + _EXIT_DELAY
        while not (failed := self._failed()) and time.monotonic() < deadline:
            time.sleep(_POLL)
        return min(failed, key=_Worker.failure_time).error() if failed else error

    def _failed(self) -> list["_Worker"]:
        return [w for w in self._workers if w.process.poll() and not w.was_killed_by_us]

    def _start_watching(self) -> None:
        if can_wake := threading.current_thread() is threading.main_thread():
            # A signal that is ignored by default, and that wakes the main thread from a sleep.
            previous = signal.signal(signal.SIGURG, self._wake)
            self._stack.callback(signal.signal, signal.SIGURG, previous or signal.SIG_DFL)
        watcher = threading.Thread(target=self._watch, args=(can_wake,), daemon=True)
        watcher.start()
        self._stack.callback(watcher.join)

    def _watch(self, can_wake: bool) -> None:
        while not (self._failed() or self._given_up.is_set()):
            if self._done.wait(_POLL):
                return
        for worker in self._workers:
            worker.kill()
        if self._devices[0].type == "cuda":
            _abort_collectives()
        while can_wake and not self._done.wait(_GRACE):
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGURG)

    def _wake(self, number: int, frame: object) -> None:
        is_unwinding = sys.exception() is not None  # and perhaps completing its writes
        if self._failed() and not self._done.is_set() and not is_unwinding:
            raise _WorkerLostError


class _Worker:
    """A rank's process. It starts a new session, so one signal also kills its loader workers."""

    def __init__(self, config: WorkerConfig) -> None:
        self._rank = config.rank
        self._failure: Failure | None = None
        self._killing, self._is_gone = threading.Lock(), False
        self.was_killed_by_us = False
        self._pipe, theirs = Pipe()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-c", _START, str(theirs.fileno()), *map(str, sys.path)],
                env=os.environ | _variables(config.rank, config.size),
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._pipe.send(config)

    def send_work(self, payload: bytes) -> None:
        try:
            self._pipe.send_bytes(payload)
        except OSError:
            raise _WorkerLostError from None

    def await_readiness(self) -> None:
        with suppress(EOFError, OSError):
            if (failure := self._pipe.recv()) is None:
                return
            self._failure = failure
        raise _WorkerLostError

    def kill(self) -> None:
        with self._killing:
            if not self._is_gone:  # or its pid might be another process's by now
                self._is_gone, self.was_killed_by_us = True, self.process.poll() is None
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(self.process.pid, signal.SIGKILL)
                self.process.wait()

    def failure_time(self) -> float:
        """Return when the rank failed. One that died silently counts as the first to fail."""
        with suppress(EOFError, OSError):
            while self._failure is None and self._pipe.poll():
                self._failure = self._pipe.recv()
        return self._failure.time if self._failure else 0.0

    def error(self) -> BaseException:
        if self._failure is None:
            code = self.process.returncode
            how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited ({code})"
            hint = " The system does that when memory runs out." if code == -signal.SIGKILL else ""
            return RuntimeError(f"Rank {self._rank} {how}, so all ranks were stopped.{hint}")
        lines = self._failure.traceback.rstrip().splitlines()
        error: BaseException = RuntimeError(f"Rank {self._rank} failed.")
        with suppress(Exception):
            own = pickle.loads(self._failure.error)
            if not isinstance(own, SystemExit) or own.code == 128 + signal.SIGTERM:
                error = own
        error.add_note("\n".join([f"Raised on rank {self._rank}:", *map(printable, lines)]))
        return error


def _is_secondary_error(error: BaseException) -> bool:
    """Tell an error that another rank's death may have caused."""
    said = str(error).lower() if type(error) is RuntimeError else ""
    is_transport = any(word in said for word in ("gloo", "nccl", "connection"))
    return is_transport or isinstance(error, _WorkerLostError | dist.DistError)


def _abort_collectives() -> None:
    """End the pending collectives, since NCCL, unlike gloo, waits for a rank that is gone."""
    with _ABORTING, suppress(RuntimeError, ValueError, AssertionError):
        if dist.is_initialized():
            torch_compat.abort_collectives()


def _variables(rank: int, size: int) -> dict[str, str]:
    """Return torchrun's variables, which the user's code may read, and keep sockets on loopback."""
    numbers = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    sockets = {"GLOO_SOCKET_IFNAME": _LOOPBACK, "NCCL_SOCKET_IFNAME": _LOOPBACK}
    numbers["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = 0  # its watchdog would end the caller's process
    return {name: str(number) for name, number in numbers.items()} | sockets


@contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
