"""Splitting a batch among the ranks."""

from dataclasses import dataclass
from typing import Any

from thalweg.core.batches import PaddingBatch, is_lazy_view, rows_of, sample_count
from thalweg.parallel.lockstep import NO_BATCH


@dataclass(frozen=True)
class BatchShard:
    """One rank's consecutive samples of a batch, split evenly. Rank 0 always has some.

    Args:
        least: A small batch goes to fewer ranks rather than give one less than this many samples.

    Example:
        >>> [BatchShard(rank, 3).of(list("abcd")) for rank in range(3)]
        [['a', 'b'], ['c'], ['d']]
    """

    rank: int = 0
    size: int = 1
    least: int = 1

    def rows(self, count: int) -> slice:
        """Return this rank's rows in a batch of `count`."""
        each, extra = divmod(count, max(min(self.size, count // self.least), 1))
        start, stop = (min(r * each + min(r, extra), count) for r in (self.rank, self.rank + 1))
        return slice(start, stop)

    def of(self, items: Any) -> Any:
        """Return this rank's part of a sequence of indices or samples, or `NO_BATCH`."""
        if self.size == 1:
            return items
        part = (items if hasattr(items, "__getitem__") else list(items))[self.rows(len(items))]
        return part if len(part) or self.rank == 0 else NO_BATCH

    def of_collated(self, batch: Any) -> Any:
        """Return this rank's part of a batch that arrives ready-made, or `NO_BATCH`."""
        if self.size == 1:
            return batch
        rows = self.rows(sample_count(batch) or 0)
        if is_lazy_view(batch) and rows.stop == rows.start:
            # Another rank could not send its batch, which holds all the data or an open file.
            return PaddingBatch(
                rows_of(batch, BatchShard(0, self.size, self.least).rows(len(batch)))
            )
        if (part := rows_of(batch, rows)) is None:
            raise ValueError(
                f"This loader makes its batches itself, and they cannot be split among "
                f"{self.size} ranks, since not every part of the {type(batch).__name__} has a row "
                "for each sample. Use a plain DataLoader with batch_size and collate_fn."
            )
        return part if rows.stop > rows.start or self.rank == 0 else NO_BATCH


UNSHARDED = BatchShard()
