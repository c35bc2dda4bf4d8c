"""Choosing the `BatchSource` for a DataLoader."""

from collections.abc import Mapping

from torch.utils.data import DataLoader, Dataset, IterableDataset, IterDataPipe

from thalweg.core import torch_compat
from thalweg.data.batch_source import BatchSource
from thalweg.data.indexed import IndexedSource
from thalweg.data.replayed import ReplayedSource
from thalweg.data.sharding import BatchShard
from thalweg.data.streamed import StreamedSource
from thalweg.parallel.context import ALONE, DistContext


def batch_source_for(
    loader: object,
    *,
    seed: int,
    name: str,
    ranks: DistContext = ALONE,
    least: int = 1,
    observe: bool = False,
) -> BatchSource:
    """Return the batch source that suits `loader`.

    Args:
        name: The name of the user's argument, for error messages.
        least: The fewest samples that the model can take in a batch.
        observe: Digest each batch, and note what its loading reads.
    """
    if not isinstance(loader, DataLoader):
        raise TypeError(
            f"{name} must be a DataLoader, got {type(loader).__name__}. {_hint(loader, name)}"
        )
    if not loader.in_order:
        raise ValueError(
            f"The {name} loader has in_order=False, so its batches come in an order that no run "
            "can repeat. Use in_order=True."
        )
    methods = [name for name in torch_compat.LOADER_ITERATION if hasattr(DataLoader, name)]
    custom = any(getattr(type(loader), m) is not getattr(DataLoader, m) for m in methods)
    kind = StreamedSource if isinstance(loader.dataset, IterableDataset) else IndexedSource
    arguments = loader, seed, name, ranks, BatchShard(ranks.rank, ranks.size, least), observe
    if custom or isinstance(loader.dataset, IterDataPipe):  # which DataLoader itself shards
        return ReplayedSource(*arguments)
    return kind(*arguments)


def _hint(given: object, name: str) -> str:
    if isinstance(given, Mapping):
        return "Pass a single one. Only the val= of fit takes a dict of several."
    if isinstance(given, Dataset) or hasattr(given, "__getitem__"):
        size = "None" if isinstance(given, list) else "128"
        return f"Wrap it: DataLoader({name}, batch_size={size})."
    return "Pass the DataLoader behind it, or make it the __iter__ of an IterableDataset."
