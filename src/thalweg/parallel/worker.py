"""The entry point of a worker rank that `LocalLauncher` has started."""

import os
import shutil
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

import torch
import torch.distributed as dist

from thalweg.core.seeding import reset_seed
from thalweg.parallel import pickling, process_group
from thalweg.parallel.context import DistContext
from thalweg.parallel.rank_zero import picklable
from thalweg.parallel.signals import StopRequested

_POLL = 0.2  # seconds between looks at the parent


@dataclass(frozen=True)
class WorkerConfig:
    """What a rank needs to know before it gets its work."""

    rank: int
    size: int
    device: torch.device
    threads: int
    folder: Path
    parent: int
    argv: list[str]

    def connect(self) -> DistContext:
        """Join the process group. A `FileStore` needs no port, so launches cannot collide."""
        torch.set_num_threads(self.threads)
        store = dist.FileStore(str(self.folder / "store"), self.size)  # type: ignore[attr-defined]
        process_group.start_group(store, self.rank, self.size, self.device)
        return DistContext.connected(self.device)


@dataclass(frozen=True)
class Failure:
    """The exception that a failing rank sends to rank 0 before it exits."""

    time: float
    error: bytes
    traceback: str


def main(descriptor: int) -> None:
    """Do the work that arrives through the pipe, and report a failure there."""
    pipe, code = Connection(descriptor), 0
    try:
        config: WorkerConfig = pipe.recv()
        threading.Thread(target=_exit_with_parent, args=(config,), daemon=True).start()
        sys.argv = config.argv
        work = pickling.unpacked(pipe.recv_bytes(), config.device)
        reset_seed()
        pipe.send(None)
        with (ranks := config.connect()).activated():
            work(ranks)
        ranks.gather(None)  # a barrier, so that no rank exits while another still receives
    except BaseException as error:
        code = 0 if isinstance(error.__context__, StopRequested) else 1  # all ranks stop too
        failure = Failure(time.monotonic(), _pickled_error(error), traceback.format_exc())
        with suppress(OSError):
            pipe.send(failure)
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)  # an orderly exit could wait for ranks or workers that are gone


def _pickled_error(error: BaseException) -> bytes:
    try:
        return pickling.dumps(error)  # in this way, a class from a script is the same class again
    except Exception:
        return pickling.dumps(picklable(error))


def _exit_with_parent(config: WorkerConfig) -> None:
    """End this rank and its DataLoader's workers once the parent is gone, even by SIGKILL."""
    while os.getppid() == config.parent:
        time.sleep(_POLL)
    shutil.rmtree(config.folder, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)
