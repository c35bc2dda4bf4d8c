"""The batch source for loaders with an `__iter__` of their own, and for DataPipes."""

import copy
from collections.abc import Generator
from itertools import count, islice
from typing import Any

from torch.utils.data import DistributedSampler

from thalweg.core import torch_compat
from thalweg.core.notices import logger
from thalweg.data.batch_source import BatchSource
from thalweg.data.fetching import Key, set_epoch_on
from thalweg.data.observation import Loaded
from thalweg.data.sharding import UNSHARDED


class ReplayedSource(BatchSource):
    """Runs the loader's own iteration, which reaches a batch only by loading all before it.

    Nothing is known of what it does to a batch, so every rank loads all of it and cuts its shard.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        if self.loader.num_workers:
            unobserved = "the workers of a loader with its own __iter__"
            self.observed.accesses["external", unobserved] = None
        if self.loader.persistent_workers:
            logger.info(
                f"The {self._name} loader has an iteration of its own, so it gets new workers in "
                "each epoch: persistent ones would keep random streams that no checkpoint holds."
            )

    def _rng_holders(self) -> Any:
        return self.loader, self.loader.generator

    def _detect_sharding(self) -> None:
        sampler = getattr(self.loader.batch_sampler, "sampler", self.loader.sampler)
        if isinstance(sampler, DistributedSampler) and self._ranks_differ_in(sampler.rank):
            raise self._sampler_divides()  # it repeats samples to fill the last round
        shard, self._shard = self._shard, UNSHARDED
        if not self._ranks_differ_in_first_batch():
            self._shard = shard
            return
        self.divides_itself = True
        lengths = self._ranks.gather(self.length)
        self.length = None if None in lengths else max(filter(None, lengths), default=0)
        logger.info(
            f"The {self._name} loader gives each rank other batches, so they are not split: each "
            f"step takes one from each of the {self._ranks.size} ranks."
        )

    def _read(self, epoch: int, start: int, stop: int | None) -> Generator[Loaded]:
        loader = copy.copy(self.loader)
        torch_compat.forget_workers(loader)
        self.rng.seed(self._seed, "epoch", epoch)
        with self._observer.observing:
            set_epoch_on(epoch, loader.sampler, loader.dataset)
            batches = iter(loader)
        for position in islice(count(), stop):
            # Ranks start alike, since a loader may shuffle all samples before it takes its own.
            salt = self._ranks.salt if self.divides_itself and position else ()
            self.rng.seed("batch", *Key(self._seed, epoch, position), *salt)
            try:
                with self._observer.observing:
                    batch = next(batches)
            except StopIteration:
                return
            if position >= start:
                yield self._observer.loaded(self._shard.of_collated(batch))
