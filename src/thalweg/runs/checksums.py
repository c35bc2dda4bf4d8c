"""`checksums.json`: the size and CRC-32 of a run's files that have no checksum elsewhere."""

import threading
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from thalweg.core import files
from thalweg.core.checks import too_new
from thalweg.runs import checked_json

FILE = "checksums.json"
FLAG = "has_checksums"  # in run.json

_FORMAT = 1
_BLOCK = 2**20  # bytes


class _Entry(NamedTuple):
    """Covers the first `size` bytes of a file, which has no more unless it `grows`."""

    size: int = 0
    crc32: int = 0
    grows: bool = False


@dataclass
class _Index:
    """The content of the file.

    Attributes:
        damaged: Files that did not match their entries when they were about to be changed.
        problem: What is or was wrong with the index itself.
        stored: The entries that the file on the disk has.
    """

    entries: dict[str, _Entry] = field(default_factory=dict)
    damaged: set[str] = field(default_factory=set)
    problem: str | None = None
    stored: set[str] = field(default_factory=set)


class Checksums:
    """Keeps the index of one run. Needs the run's lock, and may be called from any thread.

    A file is listed only once it is on the disk, and is taken off the stored list before it is
    changed. So the stored list may be incomplete after a kill, but is never wrong.
    A run of an earlier release gets no index before `start`.
    """

    def __init__(self, folder: Path) -> None:
        self.path, self._folder = folder / FILE, folder
        self._lock = threading.RLock()
        self._is_changed = False

    def __reduce__(self) -> tuple[type["Checksums"], tuple[Path]]:
        return type(self), (self._folder,)  # another rank reads the index for itself

    def start(self) -> bool:
        """Begin an index unless the run has one, and tell whether it is new."""
        with self._lock:
            if is_new := self._index is None:
                self._index, self._is_changed = _Index(), True
            return is_new

    def paths(self) -> list[Path]:
        """Return the files that are listed, also those that are missing."""
        with self._lock:
            index = self._index or _Index()
            return [self._folder / name for name in index.entries.keys() | index.damaged]

    def add(self, paths: Iterable[Path]) -> None:
        """List those of these files that exist and are not listed. They must be on the disk."""
        with self._lock:
            if index := self._index:
                for path in paths:
                    if (name := self._name(path)) not in index.entries and path.is_file():
                        self._set(index, name, _extended(_Entry(), path))

    def extend(self, paths: Iterable[Path], *, grows: bool = True) -> None:
        """List what has been appended to those of these files that exist, and sync them."""
        with self._lock:
            for path in filter(Path.is_file, paths):
                if index := self._index:
                    # From the old checksum on, so that damage in the earlier part stays visible.
                    old = index.entries.get(name := self._name(path), _Entry())
                    self._set(index, name, _extended(old, path)._replace(grows=grows))
                files.sync(path)  # after the reading, since another thread may be appending

    def drop(self, paths: Iterable[Path]) -> None:
        """Forget these files, which are about to be deleted or made anew."""
        with self._lock:
            if index := self._index:
                names = set(map(self._name, paths))
                self._is_changed |= bool(index.damaged & names)
                index.damaged -= names
                self._unlist(index, names)

    def release(self, paths: Iterable[Path]) -> None:
        """Unlist files that are about to change but keep content, and note any that is damaged."""
        with self._lock:
            if index := self._index:
                names = set(map(self._name, paths))
                listed = names & index.entries.keys()
                index.damaged |= {n for n in listed if _damage(self._folder / n, index.entries[n])}
                self._unlist(index, names)

    def save(self) -> None:
        """Write the index, if it has changed."""
        with self._lock:
            if self._is_changed and (index := self._index):
                content = {
                    "format": _FORMAT,
                    "files": {name: _spelled(e) for name, e in sorted(index.entries.items())},
                    "damaged": sorted(index.damaged),
                }
                checked_json.write(self.path, content, was_damaged=index.problem is not None)
                index.stored, self._is_changed = set(index.entries), False

    @cached_property
    def _index(self) -> _Index | None:
        # Read at the first use, since only then is the run's lock sure to be held.
        return _read(self._folder) if has_checksums(self._folder) else None

    def _name(self, path: Path) -> str:
        return path.relative_to(self._folder).as_posix()

    def _set(self, index: _Index, name: str, entry: _Entry) -> None:
        self._is_changed |= index.entries.get(name) != entry
        index.entries[name] = entry

    def _unlist(self, index: _Index, names: set[str]) -> None:
        for name in names:
            index.entries.pop(name, None)
        if names & index.stored:
            self._is_changed = True
            self.save()


def has_checksums(folder: Path) -> bool:
    """Tell whether the run must have an index.

    An earlier release that trains a run on drops the flag, and leaves the index outdated.
    """
    record, _ = checked_json.read(folder / "run.json")
    return (folder / FILE).is_file() if record is None else record.get(FLAG) is True


def damaged_files(folder: Path, *, only: str | None = None) -> dict[Path, str]:
    """Say what is wrong with the index, and with each file that it lists. It needs no lock.

    Args:
        only: The name of the one file to read.
    """
    if not has_checksums(folder):
        return {}
    index = _read(folder)
    found = {name: "" for name in index.entries if only in (None, name)}
    # A run that is training may unlist and change a file after the index was read, and may even
    # list it again. So a file must fail twice, and each time still be listed afterwards.
    for _ in range(2):
        checked = ((name, _damage(folder / name, index.entries[name])) for name in found)
        if found := {name: problem for name, problem in checked if problem}:
            index = _read(folder)
            found = {name: problem for name, problem in found.items() if name in index.entries}
    own = {FILE: index.problem} if index.problem else {}
    earlier = {name: checked_json.earlier_damage(folder / name) for name in sorted(index.damaged)}
    return {folder / name: problem for name, problem in (own | earlier | found).items()}


def _read(folder: Path) -> _Index:
    content, problem = checked_json.read(path := folder / FILE, required=True)
    if content is None:
        return _Index(problem=problem)
    try:
        if (version := content["format"]) <= _FORMAT:
            entries = {inside_run(name): _parsed(e) for name, e in content["files"].items()}
            return _Index(entries, set(map(inside_run, content["damaged"])), problem, set(entries))
    except (ValueError, KeyError, TypeError, AttributeError):
        return _Index(problem=f"{path} is damaged")
    raise too_new(path, version, _FORMAT)


def inside_run(name: str) -> str:
    """Return a file's name from an index or a commit, unless it leads outside the run's folder."""
    path = Path(name)
    if path.anchor or ".." in path.parts or not path.parts or "\\" in name:
        raise ValueError(f"{name!r} is outside the run")
    return name


def _spelled(entry: _Entry) -> dict[str, Any]:
    grows = {"grows": True} if entry.grows else {}
    return {"size": entry.size, "crc32": f"{entry.crc32:08x}", **grows}


def _parsed(entry: dict[str, Any]) -> _Entry:
    return _Entry(int(entry["size"]), int(entry["crc32"], 16), bool(entry.get("grows")))


def _extended(entry: _Entry, path: Path, end: int | None = None) -> _Entry:
    """Return the entry with the file's further bytes, up to `end` or to its present size."""
    size, crc32, grows = entry
    end = path.stat().st_size if end is None else end
    with path.open("rb", buffering=0) as file:
        file.seek(size)
        while size < end and (block := file.read(min(_BLOCK, end - size))):
            size, crc32 = size + len(block), zlib.crc32(block, crc32)
    return _Entry(size, crc32, grows)


def _damage(path: Path, entry: _Entry) -> str | None:
    if not path.is_file():
        return f"{path} is missing"
    try:
        found = _extended(_Entry(grows=entry.grows), path, entry.size if entry.grows else None)
    except OSError as error:
        return f"{path} cannot be read ({error.strerror})"
    return None if found == entry else f"{path} does not match its checksum"
