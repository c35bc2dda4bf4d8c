"""Keeping ranks in step over batches, although some have no samples or are asked to stop."""

from collections.abc import Iterable, Iterator
from typing import Any

from thalweg.core.batches import PaddingBatch, cpu_copy
from thalweg.parallel.context import DistContext
from thalweg.parallel.signals import StopRequested

NOTHING: Any = ...  # in a batch's place; unlike `object()`, it is the same in a DataLoader's worker


def in_step(batches: Iterable[Any], ranks: DistContext) -> Iterator[Any]:
    """Yield something on every rank for as long as any rank has a batch.

    A rank with `NOTHING`, or at its end, gets a `PaddingBatch`, so that it takes part in the
    collectives of the model and the loss. A `StopRequested` on one rank is raised on all.
    """
    if ranks.size == 1:
        yield from batches
        return
    remaining = iter(batches)
    while True:
        try:
            batch, stop = next(remaining, NOTHING), None
        except StopRequested as request:
            batch, stop = NOTHING, request.number
        stops, holders = zip(*ranks.gather((stop, batch is not NOTHING)), strict=True)
        if stop := next(filter(None, stops), None):
            raise StopRequested(stop)
        if not any(holders):
            return
        if not all(holders):
            lender = holders.index(True)
            lent = ranks.broadcast(cpu_copy(batch) if ranks.rank == lender else None, lender)
            batch = PaddingBatch(lent) if batch is NOTHING else batch
        yield batch
