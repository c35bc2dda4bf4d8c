"""t-SNE's gradient descent. Worker processes import this module, so it must not import torch."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from openTSNE import TSNEEmbedding
from threadpoolctl import threadpool_limits

Floats = NDArray[np.floating[Any]]

MOST_EXACT = 4000  # samples, above which approximating the far pairs is faster than visiting all
_EARLY_STEPS, _LATER_STEPS = 250, 750  # scikit-learn's max_iter=1000 counts both
_BLOCK = 2**17  # pairs at a time, so that they stay in the processor's cache
_WIDEST_IN_FLOAT32 = 200.0  # squares cancel in a distance, which leaves it an error of 0.01 here


@dataclass(frozen=True)
class Setting:
    """One point of a sweep, in scikit-learn's terms."""

    perplexity: float
    early_exaggeration: float
    learning_rate: float


def descend(affinities: Any, start: Floats, setting: Setting) -> tuple[NDArray[np.float32], float]:
    """Return the points and their KL divergence. `affinities` is a sparse P that sums to 1."""
    gradient = ExactGradient(affinities) if len(start) <= MOST_EXACT else "auto"
    phases = (_EARLY_STEPS, setting.early_exaggeration, 0.5), (_LATER_STEPS, 1.0, 0.8)
    embedding: Any = start
    # The products are too thin to gain from threads, and their bits would depend on the count.
    with threadpool_limits(1, "blas"):
        for steps, exaggeration, momentum in phases:
            # A new optimizer for each phase: gains learned under exaggeration worsen the result.
            embedding = TSNEEmbedding(
                embedding,
                SimpleNamespace(P=affinities.copy()),  # which openTSNE exaggerates in place
                negative_gradient_method=gradient,
                # openTSNE leaves out the gradient's factor of 4, which scikit-learn keeps.
                learning_rate=4 * setting.learning_rate,
            ).optimize(steps, inplace=True, exaggeration=exaggeration, momentum=momentum)
    return np.array(embedding, np.float32), float(embedding.kl_divergence)


class ExactGradient:
    """t-SNE's gradient over all pairs, by matrix products, in the form that openTSNE calls.

    With w = 1 / (1 + |yi − yj|²) and Z = Σw, a quarter of it is Σj (p·w − w²/Z)(yi − yj). On a
    few thousand samples this is faster than a Barnes-Hut tree, and has none of its error.
    """

    def __init__(self, affinities: Any) -> None:
        count = affinities.shape[0]
        height = max(16, min(_BLOCK // count, 96))
        # Both p and w are symmetric, so a band of rows needs only the columns from its own on.
        self._bands = [
            (top, affinities[top : top + height, top:].astype(np.float32).toarray())
            for top in range(0, count, height)
        ]
        self._first = affinities.data.argmax()
        self._unexaggerated = affinities.data[self._first]

    def __call__(
        self, points: Floats, affinities: Any, should_eval_error: bool = False, **_: object
    ) -> tuple[float, Floats]:
        points = np.asarray(points)
        dtype = np.float32 if np.abs(points).max() < _WIDEST_IN_FLOAT32 else np.float64
        ones, squares = np.ones(len(points)), np.einsum("ij,ij->i", points, points)
        left = np.column_stack([points, ones, squares]).astype(dtype)
        right = np.vstack([-2 * points.T, 1 + squares, ones]).astype(dtype)

        # Σj m·(yj, 1, |yj|²), for m = p·w and for m = w².
        sums = np.zeros((2, len(points), 4), dtype)
        space = np.empty(2 * self._bands[0][1].size, dtype)
        for top, p in self._bands:
            height = len(p)
            bottom, both = top + height, space[: 2 * p.size].reshape(2, *p.shape)
            w = np.matmul(left[top:bottom], right[:, top:], out=both[1])
            np.divide(1, w, out=w)
            np.fill_diagonal(w, 0)
            np.multiply(p, w, out=both[0])
            np.square(w, out=w)
            sums[:, top:bottom] += both @ left[top:]
            sums[:, bottom:] += both[:, :, height:].swapaxes(1, 2) @ left[top:bottom]

        total = float(np.sum(sums[1] * right.T, dtype=np.float64))  # since w = w²·(1 + |yi − yj|²)
        pull, push = sums[..., 2:3] * points - sums[..., :2]
        exaggeration = affinities.data[self._first] / self._unexaggerated
        error = _divergence(points, affinities, total) if should_eval_error else 0.0
        return error, exaggeration * pull - push / total


def _divergence(points: Floats, affinities: Any, total: float) -> float:
    pairs = affinities.tocoo()
    squares = np.square(points[pairs.row] - points[pairs.col]).sum(axis=1)
    p = np.maximum(pairs.data, np.finfo(float).tiny)
    return float(p @ np.log(p * (1 + squares) * total))
