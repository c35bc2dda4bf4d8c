"""Batches with the indices of their samples, and the axis along which each tensor holds those."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice, zip_longest
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, default_collate

from thalweg.core.batches import clone, layout_of, map_leaves, sample_count, tensors
from thalweg.core.fingerprint import generators_in
from thalweg.core.seeding import RNGState
from thalweg.data.eval_data import Data, EvalData
from thalweg.data.observation import flat
from thalweg.data.selection import batch_source_for
from thalweg.training.user_state import UserState
from thalweg.training.validation import Val, labelled

Axes = list[int | None]


@dataclass(frozen=True)
class Batch:
    """A batch as it was loaded.

    Attributes:
        given: The indices that the sampler has given for it. None for a stream or a list.
    """

    content: Any
    given: list[Any] | None


@dataclass(frozen=True)
class Dataset:
    """A loader or a list of batches, which can be read without leaving a trace.

    Attributes:
        name: The name of the user's argument, for messages.
        most_batches: Ends a stream that may have no end of its own.
        is_sure: False for data that is only presumed to be what `name` says.
    """

    data: Data
    name: str
    seed: int
    most_batches: int | None = None
    is_sure: bool = True

    @cached_property
    def loader(self) -> DataLoader[Any] | None:
        """The loader, if it collates samples that can be loaded by their indices."""
        loader = self.data
        if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
            return None
        return None if loader.batch_sampler is None else loader

    @property
    def is_collated(self) -> bool:
        """Whether a loader puts the samples together, so that their number is known."""
        return isinstance(self.data, DataLoader) and self.data.batch_sampler is not None

    @property
    def is_used_up_by_reading(self) -> bool:
        """Whether it is a stream that is read from an iterator which it keeps, in this process."""
        if not isinstance(self.data, DataLoader) or self.data.num_workers:
            return False
        dataset = self.data.dataset
        is_rewound = not isinstance(dataset, IterableDataset) or hasattr(dataset, "load_state_dict")
        return not is_rewound and UserState([dataset]).has_iterator

    @contextmanager
    def reading(self) -> Iterator[Iterator[Batch]]:
        """Give the batches of the first epoch, as training has them."""
        if isinstance(self.data, list | tuple):
            yield (Batch(clone(batch), None) for batch in self.data)
            return
        source = batch_source_for(self.data, seed=self.seed, name=self.name)
        most = self.most_batches if isinstance(source.loader.dataset, IterableDataset) else None
        try:
            with closing(source), closing(source.read(0)) as batches:
                yield (
                    Batch(batch, None if source.indices is None else flat([source.indices]))
                    for batch in islice(source.preserving_rng(batches), most)
                )
        finally:
            source.rewind()

    def first(self, count: int = 1) -> list[Batch]:
        """Return the first batches."""
        with self.reading() as batches:
            return [*islice(batches, count)]

    def load(self, indices: Sequence[Any], seed: int = 0) -> Any:
        """Return a batch of these samples. It needs a `loader`."""
        loader = self.loader
        assert loader is not None
        with RNGState(held=generators_in((loader.dataset, loader.collate_fn))).seeded(seed, "load"):
            return loader.collate_fn([loader.dataset[index] for index in indices])

    def samples_at(self, indices: Sequence[Any], axes: Axes) -> dict[Any, Any]:
        """Return a batch of one for each index, with its samples along the first axis."""
        if self.loader is not None:
            return {index: _row(self.load([index]), axes, 0) for index in indices}
        found: dict[Any, Any] = {}
        with self.reading() as batches:
            for batch, own in numbered(batches, axes):
                for index in set(indices).intersection(own).difference(found):
                    found[index] = _row(batch, axes, own.index(index))
                if len(found) == len(indices):
                    break
        return {index: found[index] for index in indices if index in found}

    def varying_places(self) -> set[int] | None:
        """Return the places of the tensors that differ when the same samples are loaded again."""
        if self.loader is None or not (indices := self.first()[0].given):
            return None
        pairs = zip_longest(*(tensors(self.load(indices, seed)) for seed in (0, 1)))
        return {place for place, pair in enumerate(pairs) if not _are_equal(*pair)}

    def possible_axes(self, batch: Batch) -> list[Axes]:
        """Return the readings of a batch's axes that fit, the likeliest first."""
        found = [*tensors(batch.content)]
        if layout_of(batch.content).kind in ("ragged", "lists"):
            return [[None] * len(found)]
        readings = [
            [_axis_of(tensor, count, last) for tensor in found]
            for count in self._possible_counts(batch, found)
            for last in (False, True)
        ]
        readings = [list(axes) for axes in dict.fromkeys(map(tuple, readings))]
        if not readings[1:] or not self.is_collated:
            return readings or [[None] * len(found)]
        if getattr(self.data, "collate_fn", None) is default_collate:
            return readings[:1]
        if self.loader is not None and batch.given and batch.given[1:]:
            # The axis of the samples is the one that shrinks with the batch.
            fewer = [*tensors(self.load(batch.given[:-1]))]
            shrunk = partial(_shrunk_axis, len(batch.given))
            return [[*map(shrunk, found, fewer)]] if len(fewer) == len(found) else readings
        return readings

    def _possible_counts(self, batch: Batch, found: list[Tensor]) -> list[int]:
        if self.is_collated:
            return [len(batch.given) if batch.given else getattr(self.data, "batch_size", 0)]
        leading = [tensor.shape[:2] for tensor in found if tensor.ndim] or [torch.Size()]
        return [size for size in leading[0] if all(size in sizes for sizes in leading)]


def training_set(train: Any, seed: int, most_batches: int | None) -> Dataset:
    """Check the user's argument `train`."""
    batch_source_for(train, seed=seed, name="train").close()
    return Dataset(train, "train", seed, most_batches)


def validation_sets(val: Val | None) -> list[Dataset]:
    """Check the user's argument `val`."""
    sets = [Dataset(data, label, 0) for label, data in labelled(val).items()]
    for one in sets:
        EvalData(one.data, name=one.name).close()
    return sets


def numbered(batches: Iterable[Batch], axes: Axes) -> Iterator[tuple[Any, list[Any]]]:
    """Yield each batch with its samples' indices. Those of a stream are their places in it."""
    start = 0
    for batch in batches:
        pairs = zip(tensors(batch.content), axes, strict=False)
        sizes = (t.shape[axis] for t, axis in pairs if axis is not None and axis < t.ndim)
        count = next(sizes, None) or sample_count(batch.content) or 1
        if batch.given is None:
            yield batch.content, [*range(start, start + count)]
        else:  # an item of the dataset may hold several rows
            each, rest = divmod(count, len(batch.given))
            indices = [index for index in batch.given for _ in range(each)]
            yield batch.content, [None] * count if rest else indices
        start += count


def _axis_of(tensor: Tensor, count: int, last: bool) -> int | None:
    if tensor.layout is not torch.strided or tensor.is_nested or not tensor.numel():
        return None
    matching = [axis for axis, size in enumerate(tensor.shape[:2]) if size == count]
    return matching[-last] if matching else None


def _shrunk_axis(count: int, whole: Tensor, fewer: Tensor) -> int | None:
    sizes = enumerate(zip(whole.shape, fewer.shape, strict=False))
    return next((axis for axis, pair in sizes if pair == (count, count - 1)), None)


def _are_equal(first: Tensor | None, second: Tensor | None) -> bool:
    if first is None or second is None or first.shape != second.shape:
        return False
    return first.to_dense().nan_to_num().equal(second.to_dense().nan_to_num())


def _row(batch: Any, axes: Axes, row: int) -> Any:
    pairs = zip(tensors(batch), axes, strict=False)
    known = {id(tensor): axis for tensor, axis in pairs if axis is not None and axis < tensor.ndim}
    return map_leaves(
        lambda leaf: leaf.movedim(known[id(leaf)], 0)[row : row + 1] if id(leaf) in known else leaf,
        batch,
    )
