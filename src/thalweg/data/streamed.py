"""The batch source for iterable datasets, which can resume in the middle of an epoch."""

import copy
import sys
from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace
from itertools import count, islice
from typing import Any

import torch
from torch.utils import data

from thalweg.core import tensor_files
from thalweg.core.fingerprint import found_in
from thalweg.core.notices import logger
from thalweg.core.seeding import RNGState
from thalweg.data.batch_source import BatchSource
from thalweg.data.fetching import Key, set_epoch_on
from thalweg.data.observation import Loaded, LoadObserver
from thalweg.data.sharding import BatchShard
from thalweg.data.workers import WorkerDataset, end_workers, loader_of, one_thread

# How far one worker is: the "epoch", the "batches" that were full, the dataset's "state" and the
# "held" generators after the last of those, and whether a shorter one has "ended" the epoch.
# A state from after the end would not do: some datasets start over from it, and others stay there.
Cursor = dict[str, Any]


@dataclass(frozen=True)
class _Sharding:
    """Either all ranks read the same samples and keep a shard, or each reads its own samples.

    Attributes:
        reading: The suffix of the seed keys for reading samples. `collating` is for `collate_fn`.
    """

    shard: BatchShard
    batch_size: int | None
    reading: tuple[int | str, ...] = ()
    collating: tuple[int | str, ...] = ()


class StreamedSource(BatchSource):
    """Resumes from the dataset's `state_dict` if it has one, and otherwise skips batches."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._sharding = _Sharding(self._shard, self.loader.batch_size, (), self._ranks.salt)
        self._initial = _storable_state(self.loader.dataset)
        self._progress: dict[str, Any] | None = None
        self._running: data.DataLoader[Any] | None = None  # with its persistent workers
        self._latest: data.DataLoader[Any] | None = None
        self._exhausted: int | None = None  # the epoch at whose end the live datasets stand

    @property
    def trusts_state(self) -> bool:
        return self._initial is not None

    def replays(self, start: int) -> bool:
        return start > 0 and self._progress is None

    def state_dict(self) -> dict[str, Any] | None:
        return self._progress

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        self.resolve_sharding()
        fits = state is not None and self._initial is not None and state["layout"] == self._layout
        self._progress, self._exhausted = state if fits else None, None

    def rewind(self) -> None:
        if self._initial is not None and not self.loader.num_workers:
            _load(self.loader.dataset, self._initial)

    def close(self) -> None:
        super().close()
        end_workers(self._latest)
        self._running = None

    @property
    def _layout(self) -> list[int]:
        return [self.loader.num_workers, self._ranks.size if self.divides_itself else 1]

    def _detect_sharding(self) -> None:
        shared, size = self._sharding, self.loader.batch_size
        whole = replace(self._shard, size=1)
        self._sharding = _Sharding(whole, size)
        differ = self._ranks_differ_in_first_batch()
        self._sharding, self._running = shared, None
        if not differ:
            return
        if size is not None and size < self._shard.size * self._shard.least:
            raise ValueError(
                f"The {self._name} dataset gives each rank samples of its own, and batch_size="
                f"{size}, which is the global batch, is too small for {self._shard.size} ranks."
            )
        own = None if size is None else len(range(size)[self._shard.rows(size)])
        self._sharding = _Sharding(whole, own, self._ranks.salt, self._ranks.salt)
        self.divides_itself = True
        self.length = None  # its len() may be a rank's or all's
        logger.info(
            f"The {self._name} dataset gives each rank other samples, so it is taken to divide "
            "them among the ranks itself."
        )

    def _read(self, epoch: int, start: int, stop: int | None) -> Generator[Loaded]:
        if (epoch, start) == (0, 0):
            self._progress = None
        position = 0 if self._progress is None else start
        batches, cursors = self._begin(epoch)
        wanted = None if stop is None else stop - position
        for worker, cursor, batch in islice(self._with_batches(batches), wanted):
            if cursor is not None:
                cursors = cursors | {worker: cursor}
                self._progress = {"layout": self._layout, "cursors": cursors, "worker": worker}
            position += 1
            if position > start:
                yield batch
        self._exhausted = epoch if stop is None else None

    def _with_batches(self, items: Iterator[Any]) -> Iterator[Any]:
        """Pass on the workers' items, but for the last of each, which has only a note."""
        for item in items:
            if item[0] is None:
                self.observed.keep(item[2])
            else:
                yield item

    def _begin(self, epoch: int) -> tuple[Iterator[Any], dict[int, Cursor]]:
        """Start the workers, and return their batches with the cursors that they start from."""
        loader, place = self.loader, self._progress or {"cursors": {}}
        cursors: dict[int, Cursor] = place["cursors"]
        midway = any(cursor["epoch"] == epoch for cursor in cursors.values())
        if loader.num_workers and not loader.persistent_workers:  # each epoch has new copies
            cursors = {worker: c for worker, c in cursors.items() if c["epoch"] == epoch}
        is_live = self._exhausted == epoch - 1 or not cursors
        self._exhausted = None

        running = self._running if is_live else None
        # DataLoader always starts with worker 0, so the ids are rotated to the one that is next.
        turn = (place["worker"] + 1) % max(loader.num_workers, 1) if midway else 0
        if running is None:
            given = {} if is_live and not loader.num_workers else cursors
            reader = _Reader(
                loader, self.rng, self._sharding, self._observer, self._seed, self._initial
            )
            reader.cursors, reader.turn = dict(given), turn
            end_workers(self._latest)
            self._latest = running = loader_of(reader, loader, self._seed)
        self._running = running if loader.persistent_workers and not turn else None
        running.dataset.epoch.fill_(epoch)  # type: ignore[attr-defined]
        return iter(running), cursors


class _Reader(WorkerDataset, data.IterableDataset[Any]):
    """Yields whole batches, each with its worker and that worker's cursor."""

    def __init__(
        self,
        loader: data.DataLoader[Any],
        rng: RNGState,
        sharding: _Sharding,
        observer: LoadObserver,
        seed: int,
        initial: Any,
    ) -> None:
        super().__init__(loader, rng, sharding.shard, observer)
        self._sharding, self._seed, self._initial = sharding, seed, initial
        self._drop_last, self._workers = loader.drop_last, loader.num_workers
        self._worker = 0
        self.cursors: dict[int, Cursor] = {}
        self.turn = 0
        self.epoch = torch.zeros((), dtype=torch.long, device="cpu")
        if loader.persistent_workers:
            self.epoch.share_memory_()

    def start_worker(self, worker: int) -> None:
        self._worker = (worker + self.turn) % self._workers
        if hasattr(self._dataset, "set_epoch"):
            _unshare_epochs(self._dataset)
        super().start_worker(self._worker)

    def __getstate__(self) -> Any:
        return super().__getstate__(), self.epoch  # which only plain pickling keeps shared

    def __setstate__(self, state: Any) -> None:
        super().__setstate__(state[0])
        self.epoch = state[1]

    def __iter__(self) -> Iterator[tuple[int | None, Cursor | None, Loaded]]:
        observer, batches = self._observer, self._epoch_batches()
        while True:
            with observer.observing:
                worker, cursor, batch = next(batches, (None, None, None))
            yield worker, cursor, observer.loaded(batch)
            if worker is None:  # it may have read files since its last batch
                return

    def _epoch_batches(self) -> Iterator[tuple[int, Cursor | None, Any]]:
        epoch, cursor = int(self.epoch), self.cursors.pop(self._worker, None)
        if cursor is not None and cursor["epoch"] < epoch:
            for _ in self._batches(cursor["epoch"], cursor):  # for the side effects of its end
                pass
            cursor = None
        elif cursor is None and epoch == 0 and self._initial is not None:
            _load(self._dataset, self._initial)
        yield from self._batches(epoch, cursor)

    def _batches(self, epoch: int, cursor: Cursor | None) -> Iterator[Any]:
        # The dataset's generators are seeded alike everywhere: they may shuffle before sharding.
        self._rng.seed(self._seed, "epoch", epoch)
        set_epoch_on(epoch, self._dataset)
        if cursor is not None:
            _load(self._dataset, cursor["state"])
            self._rng.load_held(cursor["held"])
        has_ended, size = bool(cursor and cursor["ended"]), self._sharding.batch_size
        cursor, samples = cursor or self._cursor(epoch, 0), iter(self._dataset)
        for number in count(cursor["batches"] if cursor else 0):
            self._seed_batch(epoch, number)
            with one_thread():
                chunk = list(islice(samples, size or 1))
                is_full = len(chunk) == (size or 1)
                if not is_full and (not chunk or self._drop_last or has_ended):
                    return
                batch = self._collated(chunk, Key(self._seed, epoch, number))
            if is_full:
                cursor = self._cursor(epoch, number + 1)
            yield self._worker, cursor and cursor | {"ended": not is_full}, batch
            if not is_full:
                return

    def _seed_batch(self, epoch: int, number: int) -> None:
        # Ranks start alike, since a dataset may shuffle all samples before it takes its own.
        salt = self._sharding.reading if number else ()
        worker = ("worker", self._worker) if self._worker else ()
        self._rng.seed_globals("batch", *Key(self._seed, epoch, number), *worker, *salt)

    def _collated(self, chunk: list[Any], key: Key) -> Any:
        if self._sharding.batch_size is None:
            return self._shard.of_collated(self._collate(chunk[0]))
        own = self._shard.of(chunk)
        if salt := self._sharding.collating:  # samples may be drawn alike, but masks must not be
            self._rng.seed_globals("collate", *key, self._worker, *salt)
        return self._collate(own) if isinstance(own, list) else own

    def _cursor(self, epoch: int, batches: int) -> Cursor | None:
        if self._initial is None:
            return None
        state, held = copy.deepcopy(self._dataset.state_dict()), self._rng.held_states()
        return {"epoch": epoch, "batches": batches, "state": state, "held": held, "ended": False}


def _unshare_epochs(dataset: Any) -> None:
    """Give this worker its own epoch in Hugging Face's streams, whose `set_epoch` would race."""
    if stream := getattr(sys.modules.get("datasets"), "IterableDataset", None):
        for found in found_in(dataset, stream):
            found._epoch = found.epoch


def _storable_state(dataset: Any) -> Any:
    methods = (getattr(dataset, name, None) for name in ("state_dict", "load_state_dict"))
    if not all(map(callable, methods)):
        return None
    state = copy.deepcopy(dataset.state_dict())
    try:
        tensor_files.check_storable(state, f"{type(dataset).__name__}.state_dict()")
    except TypeError as error:
        error.add_note(
            "A checkpoint has to hold it. Without the method, a run skips ahead instead."
        )
        raise
    return state


def _load(dataset: Any, state: Any) -> None:
    dataset.load_state_dict(copy.deepcopy(state))
