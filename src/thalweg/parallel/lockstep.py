"""Keeping ranks in lockstep over batches, although some have no samples or are asked to stop."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Protocol

from thalweg.core.batches import PaddingBatch, cpu_copy
from thalweg.parallel.context import DistContext
from thalweg.parallel.signals import StopRequested

NO_BATCH: Any = ...  # unlike `object()`, Ellipsis is the same object in a DataLoader's worker


class Exchange(Protocol):
    """A message from each rank to all, before each batch. It needs no round of its own."""

    def outgoing(self) -> Any: ...
    def receive(self, messages: Sequence[Any], /) -> None: ...


def in_lockstep(
    batches: Iterable[Any], ranks: DistContext, exchange: Exchange | None = None
) -> Iterator[Any]:
    """Yield something on every rank for as long as any rank has a batch.

    A rank with `NO_BATCH`, or at its end, gets a `PaddingBatch`, so that it takes part in the
    collectives of the model and the loss. A `StopRequested` on one rank is raised on all.
    """
    remaining = iter(batches)
    while True:
        try:
            batch, stop = next(remaining, NO_BATCH), None
        except StopRequested as request:
            batch, stop = NO_BATCH, request.number
        own = stop, batch is not NO_BATCH, exchange and exchange.outgoing()
        stops, has_batch, messages = zip(*ranks.gather(own), strict=True)
        if exchange:
            exchange.receive(messages)
        if stop := next(filter(None, stops), None):
            raise StopRequested(stop)
        if not any(has_batch):
            return
        if not all(has_batch):
            source = has_batch.index(True)
            template = ranks.broadcast(cpu_copy(batch) if ranks.rank == source else None, source)
            batch = PaddingBatch(template) if batch is NO_BATCH else batch
        yield batch
