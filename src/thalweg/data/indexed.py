"""The batch source for map-style datasets, which can start at any batch."""

from collections.abc import Generator, Iterator
from itertools import islice
from typing import Any

from thalweg.core.fingerprint.origin import library_name
from thalweg.core.notices import logger, warn
from thalweg.data.batch_source import BatchSource
from thalweg.data.fetching import Fetcher, Key
from thalweg.data.observation import Loaded
from thalweg.data.sampler_order import SamplerOrder
from thalweg.data.workers import end_workers, loader_of

# These collate the subgraph that a batch's indices span.
_SUBGRAPH_LOADERS = {"torch_geometric.RandomNodeLoader", "torch_geometric.ClusterLoader"}


class IndexedSource(BatchSource):
    """Sends a `Key` with each batch's indices, from which the loading process seeds its RNGs."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._order = SamplerOrder(self.loader, self._seed, self._generators)
        self._checks_length = self._name == "train" and self.length is not None
        self._requests = _Requests()
        self._fetcher = Fetcher(self.loader, self.rng, self._shard, self._observer)
        self._batches = None  # without workers or pinning, a DataLoader only slows small steps
        if self.loader.num_workers or self.loader.pin_memory:
            self._batches = loader_of(self._fetcher, self.loader, self._seed, self._requests)

    def replays(self, start: int) -> bool:
        return False

    def indices_in(self, epoch: int) -> Iterator[Any]:
        """Yield the indices of each of an epoch's batches, without loading any."""
        for position, indices in self._order.batches(epoch, 0):
            self._order.release(position)
            yield indices

    def close(self) -> None:
        super().close()
        end_workers(self._batches)

    def _detect_sharding(self) -> None:
        if self._ranks_differ_in([*islice(self._order.batches(0, 0), 1)]):
            raise self._sampler_divides()
        if _SUBGRAPH_LOADERS.intersection(map(library_name, type(self.loader).__mro__)):
            warn(
                f"Each of the {self._ranks.size} ranks makes a subgraph of its share of a batch of "
                f"the {self._name} loader, so the edges between the shares are left out. For the "
                "subgraphs of one device, pass devices=1."
            )

    def _read(self, epoch: int, start: int, stop: int | None) -> Generator[Loaded]:
        wanted = islice(self._order.batches(epoch, start), None if stop is None else stop - start)
        self._requests.pending = ((Key(self._seed, epoch, at), indices) for at, indices in wanted)
        fetched = map(self._fetcher.__getitem__, self._requests.pending)
        position = start
        for batch in fetched if self._batches is None else self._batches:
            self._order.release(position)
            self.indices = self._order.indices_at(position)
            position += 1
            yield batch
        if self._checks_length and stop is None and position not in (0, self.length):
            self._checks_length = False
            logger.warning(
                f"Epoch {epoch + 1} has {position} batches, but len() of the train loader is "
                f"{self.length}. Recipe(epochs=...) plans its schedule by that length: correct it, "
                "or use Recipe(steps=...)."
            )


class _Requests:
    """The one sampler that persistent workers are bound to, refilled for each read."""

    pending: Iterator[tuple[Key, Any]]

    def __iter__(self) -> Iterator[tuple[Key, Any]]:
        return self.pending
