"""Libraries' caches of samples, which loading fills and a dataset's fingerprint covers."""

import sys
from typing import Any

from thalweg.core.fingerprint import found_in


class SampleCaches:
    """Notes which graphs each `InMemoryDataset` of PyTorch Geometric in `holders` has cached.

    A dataset shares its cache with its slices. A run that left it filled would give the next job
    of a script another fingerprint than that job has once the run is skipped.
    """

    def __init__(self, holders: object) -> None:
        kind = _caching_class()
        self._at_first = [
            (dataset, _cached_indices(dataset))
            for dataset in (found_in(holders, kind) if kind else ())
        ]

    def restore(self) -> None:
        """Drop the graphs that were cached later. None is added, so loaders close in any order."""
        for dataset, kept in self._at_first:
            if kept is None:
                dataset._data_list = None
                continue
            for index in (_cached_indices(dataset) or set()) - kept:
                dataset._data_list[index] = None


def is_sample_cache(dataset: object, attribute: str) -> bool:
    """Tell an attribute whose changes reach no batch."""
    return attribute == "_data_list" and isinstance(dataset, _caching_class() or ())


def _caching_class() -> type | None:
    return getattr(sys.modules.get("torch_geometric.data"), "InMemoryDataset", None)


def _cached_indices(dataset: Any) -> set[int] | None:
    cache = getattr(dataset, "_data_list", None)
    return None if cache is None else {i for i, graph in enumerate(cache) if graph is not None}
