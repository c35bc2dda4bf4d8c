"""A few numbers on each sample of a dataset, from one reading of it."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from thalweg.analysis.checks.budget import Budget
from thalweg.analysis.checks.loading import Axes, Dataset, numbered
from thalweg.core.batches import tensors

_MOST_VALUES = 2**23  # of each tensor, that are kept whole


@dataclass(frozen=True)
class Field:
    """One of the batch's tensors, with an entry or a row for each sample.

    Attributes:
        digests: Equal for equal samples, however much padding follows them.
        means: The mean of each sample's values. `spreads` has their standard deviation.
        values: The whole rows of the first samples. None if their sizes differ.
    """

    digests: Tensor
    means: Tensor
    spreads: Tensor
    values: Tensor | None
    is_floating: bool


@dataclass(frozen=True)
class Summary:
    """The samples that were read, in the order of training, each of them once.

    Attributes:
        fields: By their places in the batch.
        is_whole: There was time to read all.
    """

    indices: list[Any]
    fields: dict[int, Field]
    is_whole: bool

    def digests(self, places: Collection[int]) -> Tensor:
        """Return a digest of these fields together."""
        factors = _factors(max(places) + 1)
        return torch.stack([self.fields[p].digests * factors[p] for p in places]).sum(0)


def summarize(dataset: Dataset, axes: Axes, padding: dict[int, int], budget: Budget) -> Summary:
    """Read as much of a dataset as the budget allows, and at least one batch.

    Args:
        padding: For the place of each tensor that is wanted, the value that may pad it.
    """
    parts: dict[int, list[tuple[Tensor, ...]]] = {place: [] for place in padding}
    kept: dict[int, list[Tensor]] = {place: [] for place in padding}
    indices: list[Any] = []
    is_whole = True
    with dataset.reading() as batches:
        for batch, own in numbered(batches, axes):
            if indices and not (is_whole := budget.left > 0):
                break
            found = [*tensors(batch)]
            if not all(_has_rows(found, place, axes, len(own)) for place in padding):
                continue
            for place, value in padding.items():
                rows = found[place].movedim(axes[place] or 0, 0).reshape(len(own), -1)
                rows = rows.detach().cpu()
                spreads, means = torch.std_mean(rows.float(), dim=1, correction=0)
                parts[place].append((digests_of(rows, value), means, spreads))
                if len(indices) * rows.shape[1] < _MOST_VALUES:
                    kept[place].append(rows)
            indices += own
    # A sampler that draws with replacement makes no duplicates in the dataset.
    firsts = {index: at for at, index in reversed([*enumerate(indices)])}
    is_stream = dataset.loader is None
    chosen = torch.arange(len(indices)) if is_stream else torch.tensor(sorted(firsts.values()))
    fields = {place: _field(parts[place], kept[place], chosen) for place in padding if indices}
    return Summary([indices[at] for at in chosen.tolist()], fields, is_whole)


def _has_rows(found: list[Tensor], place: int, axes: Axes, count: int) -> bool:
    axis = axes[place] or 0
    return place < len(found) and found[place].shape[axis : axis + 1] == (count,)


def _field(parts: list[tuple[Tensor, ...]], kept: list[Tensor], chosen: Tensor) -> Field:
    digests, means, spreads = (torch.cat(column)[chosen] for column in zip(*parts, strict=True))
    values = torch.cat(kept) if len({rows.shape[1] for rows in kept}) == 1 else None
    values = None if values is None else values[chosen[chosen < len(values)]]
    return Field(digests, means, spreads, values, kept[0].is_floating_point())


def digests_of(rows: Tensor, padding: int = 0) -> Tensor:
    """Return a random linear function of each row's bits, modulo 2**64, to which padding adds 0."""
    bits = rows.float().contiguous().view(torch.int32) if rows.is_floating_point() else rows
    factors = _factors(rows.shape[1])
    sums = np.einsum("ij,j->i", bits.numpy(), factors.numpy())  # in one pass, unlike torch
    return torch.from_numpy(sums) - padding * factors.sum()


@lru_cache(maxsize=16)
def _factors(count: int) -> Tensor:
    """Return odd random numbers. A longer list starts with a shorter one."""
    return torch.from_numpy(np.random.PCG64(0).random_raw(count).view(np.int64) | 1)
