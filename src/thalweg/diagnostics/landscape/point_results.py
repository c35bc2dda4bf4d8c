"""The loss and the metrics at points, as plain numbers."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from thalweg.core import scores

Floats = NDArray[np.float64]
Metrics = dict[str, Floats]  # of the loss and of each metric, one for each point


class PointResult(NamedTuple):
    """The loss and each metric at one point, and what helps to predict them at others.

    Attributes:
        outputs: The model's, such as its logits, flattened.
        sample_losses: One for each sample. Their mean is the loss.
    """

    values: dict[str, float]
    outputs: NDArray[np.float32] | None = None
    sample_losses: NDArray[np.float32] | None = None


def weighted_means(names: Sequence[Sequence[str]], numbers: Iterable[float]) -> dict[str, float]:
    """Average packed scalars, given each batch's names. With no weight at all, the loss is NaN."""
    numbers = iter(numbers)
    batches = [dict(zip(keys, numbers, strict=False)) for keys in names]
    weights = [scores.checked_weight(batch.pop("weight")) for batch in batches]
    return scores.weighted_means(zip(batches, weights, strict=True))


def columns(rows: Sequence[dict[str, float]]) -> Metrics:
    """Gather each name's values. A metric is NaN at the points that lack it."""
    names = dict.fromkeys(["loss", *(name for row in rows for name in row)])
    return {name: np.array([row.get(name, np.nan) for row in rows]) for name in names}


def stacked(rows: Sequence[NDArray[np.float32] | None]) -> Tensor | None:
    """Stack the points' outputs or sample losses, if all of them have some."""
    present = [row for row in rows if row is not None]
    return torch.from_numpy(np.stack(present)) if len(present) == len(rows) else None


def relative_error(guess: Floats, truth: Floats) -> Floats:
    """Return |guess − truth| / |truth|, which is 0 where both are 0."""
    with np.errstate(all="ignore"):
        return np.where(guess == truth, 0.0, np.abs(guess - truth) / np.abs(truth))
