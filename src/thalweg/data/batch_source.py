"""The user's DataLoader as a pure function of seed, epoch and position."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from typing import Any

from torch.utils.data import DataLoader

from thalweg.core.fingerprint import generators_in
from thalweg.core.seeding import RNGState
from thalweg.data.observation import Loaded, LoadObserver, Observations
from thalweg.data.sample_caches import SampleCaches
from thalweg.data.sharding import BatchShard
from thalweg.data.workers import WorkerProcesses
from thalweg.parallel.context import DistContext
from thalweg.parallel.lockstep import in_lockstep

Watch = Callable[[Iterable[Any]], Iterable[Any]]


class BatchSource(ABC):
    """Reads this rank's shard of any range of batches of any epoch, bitwise the same each time.

    All ranks must read together. Reading reseeds `rng`, so a caller that needs it must preserve it.

    Attributes:
        length: Batches in an epoch, if the loader knows.
        divides_itself: The loader gives each rank other samples. Set by `resolve_sharding`.
        observed: What the loading has read and made, if `observe` was asked for.
        indices: What the sampler has given for the last batch, on all ranks. None for a stream.
    """

    divides_itself = False
    indices: Any = None

    def __init__(
        self,
        loader: DataLoader[Any],
        seed: int,
        name: str,
        ranks: DistContext,
        shard: BatchShard,
        observe: bool,
    ) -> None:
        self.loader, self.workers = loader, WorkerProcesses()
        self.observed, self._observer = Observations(), LoadObserver(enabled=observe)
        self._generators = generators_in(self._rng_holders())
        self.rng = RNGState(held=self._generators)
        self._caches = SampleCaches((loader.dataset, loader.batch_sampler))
        self._seed, self._name = seed, name
        self._ranks, self._shard = ranks, shard
        self._is_settled = ranks.size == 1
        try:
            self.length: int | None = len(loader)
        except (TypeError, ValueError, NotImplementedError):  # samplers say so with any of these
            self.length = None
        if self.length == 0 and ranks.size == 1:  # one of several ranks may well have nothing
            raise self._empty()

    def read(
        self, epoch: int, start: int = 0, stop: int | None = None, *, watch: Watch = iter
    ) -> Generator[Any]:
        """Yield the batches of `epoch` from position `start` up to `stop`, or to its end.

        Args:
            watch: Passes the batches on, and may raise `StopRequested` between them.
        """
        self.resolve_sharding()
        empty = start == 0
        with closing(self._read(epoch, start, stop)) as loaded:
            batches = map(self.observed.unpack, self._noting_workers(loaded))
            for batch in in_lockstep(watch(batches), self._ranks, self.observed):
                empty = False
                yield batch
        if empty:
            raise self._empty()

    def preserving_rng(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Yield the batches of `read`, and restore the random streams after loading each."""
        while True:
            with self.rng.preserved():
                try:
                    batch = next(batches)
                except StopIteration:
                    return
            yield batch

    def first(self) -> Any:
        """Return the first batch of the first epoch."""
        (batch,) = self.read(0, stop=1)
        return batch

    def resolve_sharding(self) -> None:
        """Find out how the ranks divide the data, which may load a batch and change `length`."""
        if not self._is_settled:
            self._is_settled = True
            self._detect_sharding()

    @property
    def trusts_state(self) -> bool:
        """Whether a resume goes on from the dataset's own `state_dict`."""
        return False

    def replays(self, start: int) -> bool:
        """Tell whether starting at this position would load and discard the batches before it."""
        return start > 0

    def state_dict(self) -> dict[str, Any] | None:
        """Return the state needed to resume after the last batch, if its position is not enough."""
        return None

    def load_state_dict(self, state: dict[str, Any] | None) -> None:  # noqa: B027
        """Prepare to resume from a `state_dict`."""

    def rewind(self) -> None:  # noqa: B027
        """Put a dataset that has a state back where it started."""

    def close(self) -> None:
        """Restore caches, and end persistent workers, which garbage collection does slowly."""
        self._caches.restore()

    def _rng_holders(self) -> Any:
        """Return the user's objects that load samples, and may hold random generators."""
        return self.loader.dataset, self.loader.collate_fn

    @abstractmethod
    def _detect_sharding(self) -> None: ...

    @abstractmethod
    def _read(self, epoch: int, start: int, stop: int | None) -> Generator[Loaded]: ...

    def _noting_workers(self, loaded: Iterator[Loaded]) -> Iterator[Loaded]:
        return self.workers.noting(loaded) if self.loader.num_workers else loaded

    def _ranks_differ_in_first_batch(self) -> bool:
        with closing(self._read(0, 0, 1)) as loaded:
            return self._ranks_differ_in([*map(self.observed.unpack, self._noting_workers(loaded))])

    def _ranks_differ_in(self, value: Any) -> bool:
        return self._ranks.differ_in(value, "The first batch")

    def _sampler_divides(self) -> ValueError:
        return ValueError(
            f"The {self._name} loader's sampler gives each rank other indices, but Thalweg splits "
            "each batch among the ranks itself. Replace a DistributedSampler with shuffle=True and "
            "the global batch_size, and seed a generator alike on all ranks."
        )

    def _empty(self) -> ValueError:
        dataset, size = self.loader.dataset, self.loader.batch_size
        samples = len(dataset) if hasattr(dataset, "__len__") else None
        if samples == 0:
            cause = "its dataset has 0 samples. Check the path or the filter that made it"
        elif self.loader.drop_last:
            cause = (
                f"drop_last=True drops a batch of fewer than batch_size={size} samples"
                f"{f', and the dataset has {samples}' if samples else ''}. Lower batch_size"
            )
        else:
            cause = "it yields no batch. Its dataset and sampler must start over in each epoch"
        return ValueError(f"The {self._name} loader is empty: {cause}.")
