"""Where the digest departs from that of format 1, which `anatomy` alone defines.

An object that no revision touches is dissected as it was, so that its runs keep their ids.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from thalweg.core.fingerprint import (
    anatomy,
    hidden_code,
    hugging_face,
    large_collections,
    library_state,
    memory_maps,
    open_files,
)
from thalweg.core.fingerprint.anatomy import Parts
from thalweg.core.fingerprint.origin import is_library_module, library_name
from thalweg.core.fingerprint.stand_ins import DataFile, Rows

_DISSECTORS = {
    "numpy.MaskedArray": library_state.masked_array,
    "torch_geometric.SQLiteDatabase": library_state.graph_database,
    "transformers.PreTrainedTokenizerBase": hugging_face.tokenizer,
    "wandb.Run": library_state.tracked_run,
}


@dataclass(frozen=True)
class Revisions:
    """The revised way to take objects apart.

    Attributes:
        known: Objects, by `id`, that are digested elsewhere.
        read: Digest the rows of large collections. A search or an outline does without.
        map_files: Let a `DataFile` stand for content that lies in a file.
    """

    known: Mapping[Any, str]
    read: bool
    map_files: bool

    def replaced(self, value: Any) -> tuple[str, Parts] | None:
        """Return the label and the parts that stand for all of `value`, if a revision has them."""
        kind: type = type(value)
        if kind in (list, tuple, dict, set, frozenset):
            return large_collections.dissect(value, self.known, read=self.read)
        if kind in (Rows, DataFile):
            return kind.__name__, ()
        for name in _library_bases(kind):
            if name in library_state.SINKS:
                return "inert", ()
            if name in library_state.CACHES:
                return library_state.without(value, library_state.CACHES[name])
            if name in _DISSECTORS:
                return _DISSECTORS[name](value)
            if name == "scipy._cs_matrix":
                return library_state.compressed_matrix(value, read=self.read)
            if name == "datasets.Dataset":
                return hugging_face.dataset(value, read=self.read, map_files=self.map_files)
            if self.map_files and name in open_files.DISSECTORS:
                return open_files.DISSECTORS[name](value)
        mapped = memory_maps.dissect(value) if self.map_files else None
        return mapped or hidden_code.dissect(value)

    def extended(self, value: Any) -> tuple[str, Parts]:
        """Dissect `value` as format 1 does, and add the code that this misses."""
        label, parts = anatomy.dissect(value)
        return label, [*parts, *hidden_code.missed_in(value)]


@lru_cache(maxsize=1024)
def _library_bases(kind: type) -> list[str]:
    return [library_name(base) for base in kind.__mro__ if is_library_module(base.__module__)]
