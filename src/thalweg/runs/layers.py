"""`layers.safetensors`: how each parameter and its gradient were distributed along the run."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from thalweg.core import tensor_files
from thalweg.core.checks import too_new

BINS = 48
LEVELS = (0.0, 0.01, 0.1, 0.25, 0.5, 0.75, 0.9, 0.99, 1.0)
_FORMAT = 2  # a file without constant tensors is still written as format 1
_OF_VALUES = ("norm", "zeros", "non_finite", "quantiles", "counts")
_LEAST_FROZEN = 4096  # entries, below which the file stays at format 1

Shapes = dict[str, tuple[int, ...]]


class LayerStats(NamedTuple):
    """One step's statistics of T tensors. An axis of 2 is the weights, then their gradient."""

    step: int
    skipped: bool
    frozen: NDArray[np.bool_]  # (T,)
    update_ratio: NDArray[np.float32]  # (T,)
    norm: NDArray[np.float32]  # (T, 2)
    zeros: NDArray[np.float32]  # (T, 2)
    non_finite: NDArray[np.float32]  # (T, 2)
    quantiles: NDArray[np.float32]  # (T, 2, LEVELS)
    counts: NDArray[np.uint16]  # (T, 2, BINS)


@dataclass(frozen=True, eq=False)
class Distributions:
    """A tensor's values at each of M steps. Where it had none, counts are 0 and the rest NaN.

    The norm is that of the whole tensor. The rest describe at most 4,096 entries from all over it.

    Attributes:
        norm: Shape (M,): the Euclidean norm.
        zeros: Shape (M,): the share of the entries that are exactly 0.
        non_finite: Shape (M,): the share that are NaN or infinite.
        quantiles: Shape (M, 9): the finite ones' least, 1, 10, 25, 50, 75, 90, 99% and greatest.
        counts: Shape (M, 48): their histogram, in equal bins from the least to the greatest.
    """

    norm: NDArray[np.float32]
    zeros: NDArray[np.float32]
    non_finite: NDArray[np.float32]
    quantiles: NDArray[np.float32]
    counts: NDArray[np.uint16]

    @property
    def edges(self) -> NDArray[np.float64]:
        """Shape (M, 49): the edges of each step's bins. A constant's all coincide."""
        least, greatest = self.quantiles[:, [0, -1]].T.astype(np.float64)
        return np.linspace(least, greatest, self.counts.shape[1] + 1, axis=1)

    def on_common_bins(self, bins: int = BINS) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Return one set of edges, and shape (M, bins): each step's share in each of those bins.

        The edges span every step's 1% to 99%. The outermost bins also hold what lies beyond.
        """
        present = np.flatnonzero(self.counts.any(axis=1))
        inner = self.quantiles[present][:, [1, -2]].astype(np.float64)
        low, high = (inner.min(), inner.max()) if len(present) else (0.0, 0.0)
        margin = (high - low) / 20 or abs(low) / 2 or 0.5
        common = np.linspace(low - margin, high + margin, bins + 1)

        shares, edges = np.full((len(self.counts), bins), np.nan), self.edges
        for row in present:
            below = np.r_[0.0, self.counts[row].cumsum()] / self.counts[row].sum()
            inside = np.interp(common[1:-1], edges[row], below)
            shares[row] = np.diff(inside, prepend=0, append=1)
        return common, shares


@dataclass(frozen=True, eq=False)
class TensorHistory:
    """One parameter at the end of each of M steps of a run.

    Attributes:
        shape: The parameter's shape.
        steps: Shape (M,), ascending.
        skipped: Shape (M,): the step made no update, so there is no gradient and no ratio.
        frozen: Shape (M,): the parameter did not require a gradient.
        weights: After the update.
        gradients: As the optimizer got them: unscaled, and clipped if the recipe clips.
        update_ratio: Shape (M,): the norm of the step's change over that of the weights before it.
            It is infinite if they moved away from all zeros.
    """

    shape: tuple[int, ...]
    steps: NDArray[np.int64]
    skipped: NDArray[np.bool_]
    frozen: NDArray[np.bool_]
    weights: Distributions
    gradients: Distributions
    update_ratio: NDArray[np.float32]


def read_layers(path: Path) -> dict[str, TensorHistory]:
    """Return each parameter's history, in the model's order; none if there is no file."""
    shapes, rows = load_layer_stats(path)
    if not rows:
        return {}
    table = _stacked(rows)

    def distributions(tensor: int, kind: int) -> Distributions:
        fields = Distributions.__dataclass_fields__
        return Distributions(**{name: table[name][:, tensor, kind] for name in fields})

    return {
        name: TensorHistory(
            shape=shape,
            steps=table["step"],
            skipped=table["skipped"],
            frozen=table["frozen"][:, tensor],
            weights=distributions(tensor, 0),
            gradients=distributions(tensor, 1),
            update_ratio=table["update_ratio"][:, tensor],
        )
        for tensor, (name, shape) in enumerate(shapes.items())
    }


def save_layer_stats(path: Path, shapes: Shapes, rows: list[LayerStats]) -> None:
    """Replace the file, or delete it if there are no rows."""
    if not rows:
        path.unlink(missing_ok=True)
        return
    table = _stacked(rows)
    content: dict[str, Any] = {"format": 1, "shapes": shapes, **table}
    constant = _constant(table)
    sizes = np.array([math.prod(shape) for shape in shapes.values()])
    if constant.any() and sizes[table["frozen"][0]].sum() >= _LEAST_FROZEN:
        once = {name: table[name][0, constant] for name in _OF_VALUES}
        content |= {name: table[name][:, ~constant] for name in _OF_VALUES}
        content |= {"format": _FORMAT, "constant": constant, "once": once}
    tensor_files.save(content, path)


def load_layer_stats(path: Path) -> tuple[Shapes, list[LayerStats]]:
    """Read what `save_layer_stats` wrote."""
    if not path.is_file():
        return {}, []
    stored = tensor_files.load(path)
    try:
        if stored["format"] > _FORMAT:
            raise too_new(path, stored["format"], _FORMAT)
        for name, once in stored.get("once", {}).items():
            constant, others = stored["constant"], stored[name]
            stored[name] = np.empty((len(others), len(constant), *once.shape[1:]), once.dtype)
            stored[name][:, constant], stored[name][:, ~constant] = once, others
        columns = [stored[name] for name in LayerStats._fields]
        return stored["shapes"], [LayerStats(*row) for row in zip(*columns, strict=True)]
    except (LookupError, TypeError):
        raise ValueError(f"{path} is damaged: it does not hold statistics of layers.") from None


def _constant(table: dict[str, NDArray[Any]]) -> NDArray[np.bool_]:
    """Shape (T,): the tensor is frozen throughout, and its statistics keep their bits."""
    constant = np.array(table["frozen"].all(axis=0))
    for name in _OF_VALUES:
        bits = table[name].view(np.uint8).reshape(*table["frozen"].shape, -1)
        constant &= (bits == bits[0]).all(axis=(0, 2))
    return constant


def _stacked(rows: list[LayerStats]) -> dict[str, NDArray[Any]]:
    columns = zip(*rows, strict=True)
    return dict(zip(LayerStats._fields, map(np.array, columns), strict=True))
