"""A step's batches from all ranks, with the indices of their samples."""

from dataclasses import dataclass
from typing import Any

from thalweg.core.batches import PaddingBatch, joined_rows, sample_count
from thalweg.data.observation import flat
from thalweg.training.job import Job
from thalweg.training.loop import Loop


@dataclass(frozen=True)
class Batch:
    """One of the loader's batches.

    Attributes:
        parts: The batch, or the ranks' shards of it if they cannot be joined.
        samples: Their indices in the dataset. Those of a stream are their places in the epoch.
    """

    parts: list[Any]
    samples: list[Any]


def whole_batches(job: Job, loop: Loop, own: list[Any]) -> list[Batch]:
    """Join this rank's batches of the step that was just made with those of the other ranks."""
    found = []
    by_batch = zip(*job.ranks.gather(own), strict=True)
    for place, (shards, indices) in enumerate(zip(by_batch, loop.indices, strict=True)):
        parts = [shard for shard in shards if not isinstance(shard, PaddingBatch)]
        if len(parts) > 1 and (joined := joined_rows(parts)) is not None:
            parts = [joined]
        if indices is None:
            indices = _places(job, loop.first_batch + place, parts)
        found.append(Batch(parts, flat([indices])))
    return found


def _places(job: Job, position: int, parts: list[Any]) -> range | int:
    if (size := job.source.loader.batch_size) is None:  # each of the stream's items is a batch
        return position
    count = sum(sample_count(part) or 0 for part in parts) or size
    return range(first := position * max(size, count), first + count)
