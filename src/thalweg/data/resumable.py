"""A loader with a `state_dict`, for people who keep their own loop."""

from collections.abc import Iterator, Mapping
from contextlib import closing
from typing import Any

from torch.utils.data import DataLoader

from thalweg.core.checks import check_int
from thalweg.core.seeding import MAX_SEED
from thalweg.data.selection import batch_source_for


class ResumableLoader:
    """Yields a DataLoader's batches so that the same position always gives the same bits.

    That covers shuffling, and augmentation from torch, NumPy or `random`, with any number of
    workers. Each iteration finishes the current epoch. The global random streams are untouched.

    Attributes:
        epoch: Epochs that were read to their end.
        batch: Batches handed out in the current epoch. Prefetched ones do not count.

    Example:
        >>> plain = DataLoader(range(6), batch_size=2, shuffle=True)
        >>> loader, resumed = ResumableLoader(plain), ResumableLoader(plain)
        >>> first = next(iter(loader))
        >>> resumed.load_state_dict(loader.state_dict())
        >>> [batch.tolist() for batch in resumed] == [batch.tolist() for batch in loader]
        True
    """

    def __init__(self, loader: DataLoader[Any], *, seed: int = 0) -> None:
        self._seed = check_int("seed", seed, least=0, most=MAX_SEED)
        self._source = batch_source_for(loader, seed=self._seed, name="data")
        self.epoch = 0
        self.batch = 0

    def __len__(self) -> int:
        return len(self._source.loader)

    def __iter__(self) -> Iterator[Any]:
        with closing(self._source.read(self.epoch, self.batch)) as batches:
            for batch in self._source.preserving_rng(batches):
                self.batch += 1
                yield batch
        self.epoch, self.batch = self.epoch + 1, 0

    def state_dict(self) -> dict[str, Any]:
        """Return the position, with the state of an iterable dataset that has a `state_dict`."""
        position = {"seed": self._seed, "epoch": self.epoch, "batch": self.batch}
        return position | ({"stream": state} if (state := self._source.state_dict()) else {})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go to a position, from which the next iteration starts."""
        if state["seed"] != self._seed:
            raise ValueError(
                f"The state is of a loader with seed={state['seed']}, but this one has "
                f"seed={self._seed}. Make it with the same seed."
            )
        self.epoch, self.batch = state["epoch"], state["batch"]
        self._source.load_state_dict(state.get("stream"))
