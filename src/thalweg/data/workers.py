"""Loading whole batches in the workers that the user's DataLoader asks for."""

import multiprocessing
import os
import pickle
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from multiprocessing.process import BaseProcess
from multiprocessing.reduction import ForkingPickler
from typing import Any, TypeVar

import torch
from torch.utils import data

from thalweg.core import torch_compat
from thalweg.core.fingerprint import generators_in
from thalweg.core.seeding import RNGState
from thalweg.data.observation import LoadObserver
from thalweg.data.sharding import BatchShard

T = TypeVar("T")

_POLL = 1.0  # seconds between a worker's checks that the training process is alive
_DYING = 1.0  # seconds for workers that have been killed


class WorkerDataset:
    """Base of the datasets that workers get: the user's dataset, `collate_fn` and set-up."""

    def __init__(
        self, loader: data.DataLoader[Any], rng: RNGState, shard: BatchShard, observer: LoadObserver
    ) -> None:
        self._dataset: Any = loader.dataset
        self._collate = loader.collate_fn
        self._worker_init = loader.worker_init_fn
        self._rng, self._shard, self._observer = rng, shard, observer
        self._owner = os.getpid()
        self._is_remote = shard.rank > 0

    def start_worker(self, worker: int) -> None:
        """Show the user's code its own dataset in `get_worker_info()`, and run its set-up."""
        threading.Thread(target=_exit_with_owner, args=(self._owner,), daemon=True).start()
        for name, value in {"dataset": self._dataset, "id": worker}.items():
            object.__setattr__(data.get_worker_info(), name, value)
        if self._worker_init is not None:
            with self._observer.observing:
                self._worker_init(worker)

    def __getstate__(self) -> Any:
        # A spawned worker imports a module's generator afresh, so it finds its generators itself.
        state = vars(self) | {"_rng": self._rng.salts}
        if not self._is_remote:
            return state
        from thalweg.parallel.pickling import dumps  # a spawned worker cannot import such classes

        return dumps(state)

    def __setstate__(self, state: Any) -> None:
        vars(self).update(pickle.loads(state) if isinstance(state, bytes) else state)
        salts = vars(self)["_rng"]
        held = generators_in((self._dataset, self._collate)) if salts else []
        self._rng = RNGState(held=held, salts=salts if len(salts) == len(held) else None)


class WorkerProcesses:
    """Finds a loader's workers among this process's children, to kill them if they are stuck."""

    def __init__(self) -> None:
        self._known: set[BaseProcess] = set()
        self._unrelated: set[BaseProcess] | None = None

    def noting(self, batches: Iterator[T]) -> Iterator[T]:
        """Pass batches on. The workers are the processes that start before the first has come."""
        self._unrelated = set(multiprocessing.active_children())
        try:
            first = list(islice(batches, 1))
        finally:
            self._known, self._unrelated = self._running(), None
        while first:
            yield first.pop()
        yield from batches

    def kill(self) -> None:
        """End the workers with SIGKILL, and have nothing wait for those that outlast it."""
        workers, deadline = self._running(), time.monotonic() + _DYING
        for worker in workers:
            worker.kill()
        for worker in workers:
            worker.join(max(deadline - time.monotonic(), 0))
            # It is stuck in the kernel, as on a dead file server. DataLoader and Python's exit
            # would wait for it, and multiprocessing has no public way to declare it dead.
            if worker.exitcode is None and (handle := getattr(worker, "_popen", None)):
                handle.returncode = -signal.SIGKILL

    def _running(self) -> set[BaseProcess]:
        unrelated, children = self._unrelated, set(multiprocessing.active_children())
        return children & self._known | (set() if unrelated is None else children - unrelated)


def loader_of(
    source: Any, like: data.DataLoader[Any], seed: int, sampler: Any = None
) -> data.DataLoader[Any]:
    """Return a loader of the source's batches, with the workers and settings of the user's."""
    return data.DataLoader(
        source,
        batch_size=None,
        sampler=sampler,
        collate_fn=_unchanged,
        num_workers=like.num_workers,
        pin_memory=like.pin_memory,
        timeout=like.timeout,
        worker_init_fn=source.start_worker,
        multiprocessing_context=like.multiprocessing_context,
        generator=torch.Generator().manual_seed(seed),
        prefetch_factor=like.prefetch_factor,
        persistent_workers=like.persistent_workers,
    )


def end_workers(loader: data.DataLoader[Any] | None) -> None:
    """End a loader's persistent workers, if it has any. Its next pass starts new ones."""
    torch_compat.forget_workers(loader)()


@contextmanager
def one_thread() -> Iterator[None]:
    """Compute as a worker does: the last bits of an image's mean depend on the thread count."""
    threads = torch.get_num_threads()
    if threads == 1:
        yield
        return
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _exit_with_owner(owner: int) -> None:
    """Exit when `owner` dies. Torch's watchdog misses an early death, and hangs on a full pipe."""
    parent = os.getppid()
    with suppress(ProcessLookupError):
        while os.getppid() == parent:
            if os.name == "posix":
                os.kill(owner, 0)
            time.sleep(_POLL)
    os._exit(1)


def _unchanged(batch: Any) -> Any:
    return batch


# Torch would share the state as a tensor, which is freed before a spawned worker can read it.
ForkingPickler.register(torch.Generator, lambda value: (pickle.loads, (pickle.dumps(value),)))
