"""Nearest neighbours and the trustworthiness score, computed once for all t-SNE settings."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from openTSNE.affinity import joint_probabilities_nn
from sklearn.decomposition import PCA
from sklearn.metrics import pairwise_distances_chunked
from sklearn.neighbors import NearestNeighbors

Floats = NDArray[np.float64]

_SCORED_NEIGHBOURS = 10
_MOST_RANKS = 2**24  # which is every pair of 4,096 samples
_FEWEST_SCORED = 256


class Neighbours:
    """Each sample's exact nearest neighbours: enough for any perplexity up to `perplexity`."""

    def __init__(self, values: Floats, perplexity: float) -> None:
        search = NearestNeighbors(n_neighbors=_k_for(perplexity)).fit(values)
        self._distances, self._indices = search.kneighbors()

    def affinities(self, perplexity: float) -> Any:
        """Return the sparse, symmetric P, which sums to 1."""
        indices, distances = (a[:, : _k_for(perplexity)] for a in (self._indices, self._distances))
        # A shift cancels in each row's softmax, and keeps a far sample's row from underflowing.
        shifted = np.sqrt(np.square(distances) - np.square(distances[:, :1]))
        return joint_probabilities_nn(indices.copy(), shifted, [perplexity])


class Trustworthiness:
    """Scores embeddings on all samples or, if there are very many, on a subset."""

    def __init__(self, values: Floats, seed: int) -> None:
        count = len(values)
        scored = max(_MOST_RANKS // count, _FEWEST_SCORED)
        self._rows = np.sort(np.random.default_rng(seed).permutation(count)[:scored])
        self._k = min(_SCORED_NEIGHBOURS, (count - 1) // 2)

        def ranks(distances: Floats, first: int) -> NDArray[np.int32]:
            own = self._rows[first : first + len(distances)]
            distances[np.arange(len(own)), own] = -1  # rank 0, also among duplicates
            found = np.empty(distances.shape, np.int32)
            np.put_along_axis(found, distances.argsort(axis=1), np.arange(count), axis=1)
            return found

        chunks = pairwise_distances_chunked(
            values[self._rows], values, reduce_func=ranks, working_memory=32
        )
        self._ranks = np.concatenate([*chunks])

    def __call__(self, points: NDArray[np.float32]) -> float:
        search = NearestNeighbors(n_neighbors=self._k, algorithm="kd_tree").fit(points)
        near = search.kneighbors(return_distance=False)[self._rows]
        excess = np.take_along_axis(self._ranks, near, axis=1) - self._k
        worst = self._k * (2 * len(points) - 3 * self._k - 1) / 2
        return 1 - float(excess.clip(min=0).sum(axis=1).mean()) / worst


def initial_embedding(values: Floats, seed: int) -> Floats:
    """Return the two principal components, shrunk to 1e-4, which keeps the global layout."""
    # The noise separates duplicates, and gives a second axis to features that lie on a line.
    points = np.random.default_rng(seed).normal(0, 1e-6, (len(values), 2))
    components = PCA(min(2, values.shape[1]), random_state=seed).fit_transform(values)
    points[:, : components.shape[1]] += components * (1e-4 / components[:, 0].std())
    return points


def _k_for(perplexity: float) -> int:
    return round(3 * perplexity)
