"""The user's sampler, addressed by epoch and position."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import count, islice
from typing import Any

import torch
from torch.utils import data

from thalweg.core.fingerprint import generators_in
from thalweg.core.fingerprint.origin import library_name
from thalweg.core.seeding import Generator, RNGState
from thalweg.data.fetching import set_epoch_on

_CHUNK = 256  # batches drawn for each swap of the random streams
_STATELESS = {
    data.BatchSampler,
    data.DistributedSampler,
    data.RandomSampler,
    data.SequentialSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
    list,
    range,
}
# These load every sample to learn its size, and remember nothing of earlier epochs.
_LOADING = {"torch_geometric.DynamicBatchSampler"}


class SamplerOrder:
    """Gives the indices of any batch of any epoch, whatever was asked before.

    The sampler runs on random streams of its own. If it remembers earlier epochs, as one with a
    generator does, a jump ahead draws their indices first; no batch is loaded for that.

    Args:
        of_dataset: The dataset's generators, from which a sampler draws if it loads samples.
    """

    def __init__(
        self, loader: data.DataLoader[Any], seed: int, of_dataset: Iterable[Generator]
    ) -> None:
        self._seed = seed
        self._generator = loader.generator
        self._sampler: Any = index_sampler(loader)
        self._samplers = [self._sampler]
        while hasattr(inner := getattr(self._samplers[-1], "sampler", None), "__iter__"):
            self._samplers.append(inner)
        held = generators_in((self._sampler, self._generator), known={id(loader.dataset): "data"})
        others = {library_name(kind) for kind in set(map(type, self._samplers)) - _STATELESS}
        self._is_stateful = bool(held or others - _LOADING)
        self._chunk = 1 if others & _LOADING else _CHUNK
        shared = [own for own in of_dataset if not any(own is other for other in held)]
        self._rng, self._reseeded = RNGState(held=held + shared), RNGState(held=shared)
        self._initial = self._rng.state_dict()
        self._released = 0
        self._rewind()

    def batches(self, epoch: int, start: int) -> Iterator[tuple[int, Any]]:
        """Yield the position and the indices of each batch of `epoch`, from `start` on."""
        if (epoch, start) < (self._epoch, self._released):
            self._rewind()
        while self._epoch < epoch:
            while self._is_stateful and self._draw():
                self.release(self._drawn)
            self._begin(self._epoch + 1 if self._is_stateful else epoch)
        for position in count(start):
            while position >= self._drawn:
                if not self._draw():
                    return
                self.release(min(start, self._drawn))
            yield position, self._window[position]

    def indices_at(self, position: int) -> Any:
        """Return the indices of a batch that has been drawn and not yet released."""
        return self._window[position]

    def release(self, before: int) -> None:
        """Forget the batches before this position. Those that workers only prefetched remain."""
        for position in range(self._released, before):
            del self._window[position]
        self._released = max(self._released, before)

    def _rewind(self) -> None:
        self._state = self._initial
        self._begin(0)

    def _begin(self, epoch: int) -> None:
        self._epoch, self._drawn, self._released = epoch, 0, 0
        self._window: dict[int, Any] = {}
        self._indices = self._sample(epoch)

    def _draw(self) -> bool:
        with self._own_rng():
            # Copied, since a batch sampler may refill the list that it has just yielded.
            chunk = [copy.copy(indices) for indices in islice(self._indices, self._chunk)]
        self._window.update(enumerate(chunk, self._drawn))
        self._drawn += len(chunk)
        return bool(chunk)

    def _sample(self, epoch: int) -> Iterator[Any]:
        self._reseeded.seed(self._seed, "order", epoch)
        set_epoch_on(epoch, *self._samplers)
        if self._generator is not None:
            # The draw that DataLoader makes for its workers, so the order is a plain loop's.
            torch.empty((), dtype=torch.int64).random_(generator=self._generator)
        yield from self._sampler

    @contextmanager
    def _own_rng(self) -> Iterator[None]:
        with self._rng.preserved():
            self._rng.load_state_dict(self._state)
            yield
            self._state = self._rng.state_dict()


def index_sampler(loader: data.DataLoader[Any]) -> Any:
    """Return what yields the indices of each batch."""
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler
