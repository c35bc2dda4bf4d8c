"""Statistics of any tensors, from a bounded sample of each and with one transfer to the host."""

import math
from collections.abc import Mapping
from functools import lru_cache
from itertools import count, pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from thalweg.runs.layers import BINS, LEVELS, LayerStats

_FOR_HISTOGRAM = 4096
_FOR_UPDATE = 16384  # more, since a step may move only a few rows of a vocabulary
_GOLDEN = (math.sqrt(5) - 1) / 2
_LEVELS = np.array(LEVELS)


def before_update(weights: Mapping[str, Tensor]) -> list[Tensor]:
    """Copy the entries by which `measure` will estimate the update."""
    return [_sample(real_entries(tensor), _FOR_UPDATE).clone() for tensor in weights.values()]


def measure(
    step: int,
    weights: Mapping[str, Tensor],
    gradients: Mapping[str, Tensor | None],
    before: list[Tensor] | None,
) -> LayerStats:
    """Describe the end of a step. `before` is None if it was skipped."""
    nothing = torch.empty(0, dtype=torch.float32, device=next(iter(weights.values())).device)
    samples: list[Tensor] = []
    norms: list[Tensor] = []
    for index, (name, tensor) in enumerate(weights.items()):
        gradient = None if before is None else gradients.get(name)
        now, grad = real_entries(tensor), nothing if gradient is None else real_entries(gradient)
        new, old = _sample(now, _FOR_UPDATE), nothing if before is None else before[index]
        change = new - old if new.shape == old.shape else old * math.nan  # a sparse one may grow
        samples += _sample(now, _FOR_HISTOGRAM), _sample(grad, _FOR_HISTOGRAM)
        norms += _norm(now), _norm(grad), _norm(change), _norm(old)

    def together(tensors: list[Tensor]) -> list[Tensor]:
        return [t if t.device == nothing.device else t.to(nothing.device) for t in tensors]

    fetched = torch.cat([torch.stack(together(norms)), *together(samples)]).float().cpu().numpy()
    lengths = np.array([sample.numel() for sample in samples])
    zeros, finite, quantiles, counts = _describe(fetched[len(norms) :], lengths)
    table, lengths = fetched[: len(norms)].reshape(-1, 4), lengths.reshape(-1, 2)
    moved, was = table[:, 2], table[:, 3]
    with np.errstate(all="ignore"):
        ratio = np.where(moved == 0, 0, moved / was)
        return LayerStats(
            step=step,
            skipped=before is None,
            frozen=np.array([not tensor.requires_grad for tensor in weights.values()]),
            update_ratio=np.where((lengths[:, 0] > 0) & (before is not None), ratio, np.nan),
            norm=np.where(lengths > 0, table[:, :2], np.nan),
            zeros=(zeros.reshape(-1, 2) / lengths).astype(np.float32),
            non_finite=(1 - finite.reshape(-1, 2) / lengths).astype(np.float32),
            quantiles=quantiles.reshape(len(weights), 2, -1),
            counts=counts.reshape(len(weights), 2, -1).astype(np.uint16),
        )


def real_entries(tensor: Tensor) -> Tensor:
    """Return a vector of floats: a sparse tensor's stored values, a complex one's two parts."""
    tensor = tensor.detach()
    if tensor.layout is not torch.strided:
        tensor = tensor.to_sparse_coo().coalesce().values()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    if not tensor.is_floating_point() or tensor.element_size() == 1:
        tensor = tensor.float()
    return tensor.flatten()


def _sample(entries: Tensor, most: int) -> Tensor:
    if (length := entries.numel()) > most:
        entries = entries.index_select(0, _spread(length, most, entries.device))
    return entries.float() if entries.element_size() < 4 else entries


@lru_cache(maxsize=128)
def _spread(length: int, most: int, device: torch.device) -> Tensor:
    """Return distinct places from all over a vector, by golden-ratio strides that wrap around."""
    # A stride that shared a factor with a dimension would keep to a few columns or taps.
    stride = next(s for s in count(round(length * _GOLDEN)) if math.gcd(s, length) == 1)
    return torch.arange(most, device=device) * stride % length


def _norm(entries: Tensor) -> Tensor:
    wide = torch.float32 if entries.element_size() < 4 else None  # squares overflow float16
    norm: Tensor = torch.linalg.vector_norm(entries, dtype=wide)
    return norm


def _describe(values: NDArray[np.float32], lengths: NDArray[Any]) -> tuple[NDArray[Any], ...]:
    """Of each sample: how many are zero, how many finite, the quantiles and the histogram."""
    # The NaN at the end stands for the quantiles of a sample that has none.
    values = np.append(np.where(np.isfinite(values), values, np.inf), np.float32(np.nan))
    starts = np.cumsum([0, *lengths])
    parts = [values[start:end] for start, end in pairwise(starts.tolist())]
    for part in parts:
        part.sort()  # in place, so that the finite ones lead
    thresholds = np.array([0, np.finfo(np.float32).tiny, np.inf], np.float32)
    negative, not_positive, finite = np.array([part.searchsorted(thresholds) for part in parts]).T

    ranks = np.rint(_LEVELS * (finite[:, None] - 1)).astype(int)
    quantiles = values[np.where(finite[:, None] > 0, starts[:-1, None] + ranks, -1)]
    least, greatest = quantiles[:, [0, -1]].T.astype(np.float64)
    edges = np.linspace(least, greatest, BINS + 1, axis=1).astype(np.float32)
    edges[:, -1] = np.inf  # the last bin holds the greatest
    below = np.array([part.searchsorted(row) for part, row in zip(parts, edges, strict=True)])
    return not_positive - negative, finite, quantiles, np.diff(below) * (finite[:, None] > 0)
