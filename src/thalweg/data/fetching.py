"""Loading one batch so that its bits depend on its key alone, not on the process that loads it."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils import data

from thalweg.core.seeding import RNGState
from thalweg.data.observation import Loaded, LoadObserver
from thalweg.data.sharding import BatchShard
from thalweg.data.workers import WorkerDataset, one_thread
from thalweg.parallel.context import DistContext
from thalweg.parallel.lockstep import NO_BATCH


class Key(NamedTuple):
    """The position of a batch in a run, from which its random streams are seeded."""

    seed: int
    epoch: int
    position: int


def set_epoch_on(epoch: int, *targets: Any) -> None:
    """Call `set_epoch` on the samplers and datasets that have it."""
    for target in targets:
        if hasattr(target, "set_epoch"):
            target.set_epoch(epoch)


class Fetcher(WorkerDataset, data.Dataset[Any]):
    """A dataset of whole batches. Its index is a key for the random streams, and the indices."""

    def __init__(
        self, loader: data.DataLoader[Any], rng: RNGState, shard: BatchShard, observer: LoadObserver
    ) -> None:
        super().__init__(loader, rng, shard, observer)
        self._batched = loader.batch_sampler is not None
        self._salt = DistContext(rank=shard.rank).salt
        self._epoch: int | None = None
        stacks = self._batched and self._collate is data.default_collate
        self._columns = _columns(self._dataset) if stacks else None

    def __getitem__(self, request: tuple[Key, Any]) -> Loaded:
        with self._observer.observing:
            batch = self._fetch(*request)
        return self._observer.loaded(batch)

    def _fetch(self, key: Key, indices: Any) -> Any:
        if self._batched and (indices := self._shard.of(indices)) is NO_BATCH:
            return NO_BATCH
        if self._columns is not None:
            tensors, rows = self._columns
            chosen = torch.from_numpy(rows[np.asarray(indices, dtype=np.int64)])
            return [tensor.index_select(0, chosen.to(tensor.device)) for tensor in tensors]
        if key.epoch != self._epoch:  # here, so that it also reaches persistent workers
            self._epoch = key.epoch
            self._rng.seed(key.seed, "epoch", key.epoch)
            set_epoch_on(key.epoch, self._dataset)
        # An item that is a whole batch must come out alike on all ranks, which then shard it.
        self._rng.seed("batch", *key, *(self._salt if self._batched else ()))
        with one_thread():
            if not self._batched:
                return self._shard.of_collated(self._collate(self._dataset[indices]))
            if fetch_all := getattr(self._dataset, "__getitems__", None):
                return self._collated(key, fetch_all(indices))
            return self._collated(key, [self._dataset[index] for index in indices])

    def _collated(self, key: Key, samples: Any) -> Any:
        try:
            return self._collate(samples)
        except Exception as error:
            if isinstance(samples, list) and not samples:
                error.add_note(
                    f"Batch {key.position + 1} of epoch {key.epoch + 1} has no samples. A batch "
                    "sampler must not yield an empty list, as one that skips large samples may: "
                    "take those out of the dataset instead."
                )
            raise


def _columns(dataset: Any) -> tuple[tuple[Tensor, ...], np.ndarray] | None:
    """Return the tensors behind a dataset and its rows in them, if it is nothing but that.

    Indexing each tensor once gives what stacking the samples gives, many times faster.
    """
    if type(dataset) is data.TensorDataset:
        dense = all(tensor.layout is torch.strided for tensor in dataset.tensors)
        return (dataset.tensors, np.arange(len(dataset))) if dense else None
    if type(dataset) is data.Subset and (inner := _columns(dataset.dataset)):
        return inner[0], inner[1][torch.as_tensor(dataset.indices, dtype=torch.long).cpu().numpy()]
    return None
