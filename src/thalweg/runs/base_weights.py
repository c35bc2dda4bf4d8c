"""`base.safetensors`: the tensors that do not change, which a run's other files refer to."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import Tensor

from thalweg.core import files, tensor_files
from thalweg.core.lazy_tensors import LazyTensor
from thalweg.core.tensor_files import map_distinct
from thalweg.runs import remote
from thalweg.runs.checksums import Checksums
from thalweg.runs.content_index import ContentIndex, OwnRows
from thalweg.runs.remote.store import StoreError
from thalweg.weights.entries import OnDisk, entries_in, version_of
from thalweg.weights.references import BASE, MODEL, by_digest, digest_of, lacking


class BaseWeights:
    """Holds each tensor under its digest. Most runs have no such file.

    While a run trains, the file has all that is referred to, so the final weights can be replaced.
    Once those are written, it is pruned to what they lack. Changing it needs the run's lock.
    """

    def __init__(self, folder: Path, checksums: Checksums | None = None) -> None:
        self.path, self._folder = folder / BASE, folder
        self._checksums = checksums or Checksums(folder)
        self._indices: dict[OwnRows | None, tuple[object, ContentIndex]] = {}

    def refer(self, state: Any, own_rows: OwnRows | None = None) -> Any:
        """Return `state`, with a reference in place of each tensor that the file holds."""
        try:
            index = self._index(own_rows)
        except (FileNotFoundError, ValueError):  # whole tensors are always right
            return state
        return map_distinct(lambda tensor: index.find(tensor) or tensor, state)

    def add(self, tensors: Iterable[Tensor]) -> None:
        """Add these tensors to the file, unless it holds them already."""
        self._add({digest_of(tensor): tensor for tensor in tensors})

    def restore(self, initial: Iterable[Tensor]) -> None:
        """Get back the tensors that were pruned, from the final weights or else from `initial`."""
        if not (missing := self._referred() - by_digest(self.path).keys()):
            return
        found = _read(by_digest(self._folder / MODEL), missing)
        if missing := missing - found.keys():
            found |= {digest: t for t in initial if (digest := digest_of(t)) in missing}
        self._add(found)

    def prune(self) -> None:
        """Drop what the final weights hold too, and what no file refers to."""
        remote.fetch(self._folder)
        if not self.path.exists():
            return
        try:
            remote.fetch(self._folder, self._folder)  # any of its files may refer to the base
        except StoreError:
            return  # an outage must not fail the run, and a larger base does no harm
        stored = by_digest(self.path)
        needed = self._referred() - by_digest(self._folder / MODEL).keys()
        if not needed:
            self._checksums.drop([self.path])
            files.discard(self.path)
        elif needed < stored.keys():  # a damaged file stays as it is
            self._save(_read(stored, needed))

    def damage(self, paths: Iterable[Path] | None = None) -> str | None:
        """Name the first of these files, or of all, that refers to a tensor which is lost."""
        for path in self._referring() if paths is None else paths:
            missing = _digests_in(path)
            for source in (self.path, self._folder / MODEL):
                missing = missing and missing - by_digest(source).keys()
            if missing:
                return lacking(path)
        return None

    def _index(self, own_rows: OwnRows | None) -> ContentIndex:
        version = version_of(self.path)  # rank 0 may have added to the file
        if own_rows not in self._indices or self._indices[own_rows][0] != version:
            self._indices[own_rows] = version, ContentIndex(entries_in(self.path), own_rows)
        return self._indices[own_rows][1]

    def _add(self, tensors: Mapping[str, Tensor]) -> None:
        if tensors and not tensors.keys() <= (stored := by_digest(self.path)).keys():
            self._save(_read(stored, stored) | dict(tensors))

    def _save(self, tensors: Mapping[str, Tensor]) -> None:
        # This hides no damage, since a damaged tensor no longer has the digest that is referred to.
        self._checksums.drop([self.path])
        tensor_files.save(tensors, self.path)

    def _referring(self) -> Iterator[Path]:
        yield from sorted(self._folder.glob("snapshots/step-*.safetensors"))
        for checkpoint in sorted(self._folder.glob("checkpoints/step-*")):
            with suppress(FileNotFoundError):  # a run that is training drops old ones
                yield from sorted(checkpoint.glob("*.safetensors"))

    def _referred(self) -> set[str]:
        return {digest for path in self._referring() for digest in _digests_in(path)}


def _digests_in(path: Path) -> set[str]:
    with suppress(FileNotFoundError, tensor_files.DamagedFileError):  # its own check reports that
        return tensor_files.digests_in(path)
    return set()


def _read(stored: Mapping[str, OnDisk], digests: Iterable[str]) -> dict[str, Tensor]:
    entries = {digest: stored[digest] for digest in sorted(digests) if digest in stored}
    return {digest: LazyTensor.like(entry, entry.read) for digest, entry in entries.items()}
