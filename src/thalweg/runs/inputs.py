"""`inputs.jsonl`: the files, folders and variables that a run has read, and their state then."""

import hashlib
import json
import os
import threading
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

from thalweg.core import files
from thalweg.core.access_log import Access, Kind
from thalweg.runs.file_hashing import BackgroundHasher, Stamp, content_digest, stamp_of

# Who has read an input: "data" is the loading of training data, "step" the model, the loss, hooks
# and validation that steers training, and "val" any other validation.
Reader = Literal["data", "step", "val"]
READERS: tuple[Reader, ...] = get_args(Reader)
Key = tuple[Reader, str, str]  # the reader, "file", "folder", "variable" or "external", and a name

HASHING_SECONDS = 1.0
_DISTINCT = 5  # characters, below which a text may occur in a path by chance


class Entry(NamedTuple):
    """What is known of one input.

    Attributes:
        kind: As observed, or "cache" for a file that the job both writes and reads.
        digest: Of a file's content, a folder's names or a variable's value, if it is known.
    """

    kind: Kind | Literal["cache"]
    stamp: Stamp = None
    digest: str | None = None


@dataclass
class Review:
    """How a run's inputs stand now.

    Attributes:
        changed: A file that the run has read has other content.
        doubts: By reader, what is not as it was, but may not matter.
        external: By reader, a source that cannot be looked at.
    """

    changed: str | None = None
    doubts: dict[Reader, str] = field(default_factory=dict)
    external: dict[Reader, str] = field(default_factory=dict)


class Inputs:
    """A run's inputs. Each line of the file lists entries, which replace earlier ones by key.

    Args:
        replaces: What the file holds so far is dropped at the first `save`.
    """

    def __init__(self, *, replaces: bool = True) -> None:
        self._replaces = replaces
        self._entries: dict[Key, Entry] = {}
        self._unsaved: dict[Key, Entry | None] = {}
        self._lock = threading.Lock()  # the hasher and the writer have threads of their own
        self._hasher = BackgroundHasher(self._hashed)

    @classmethod
    def read(cls, path: Path, least_size: int = 0) -> "Inputs | None":
        """Return what is stored, or None if some of it is missing or damaged."""
        inputs = cls(replaces=False)
        with suppress(OSError, ValueError, TypeError):
            content = path.read_bytes()
            for line in content.split(b"\n")[:-1]:  # the last is empty, or was cut by a kill
                for reader, sort, name, *entry in json.loads(line):
                    if entry:
                        inputs._entries[reader, sort, name] = Entry(*entry)
                    else:
                        inputs._entries.pop((reader, sort, name), None)
            return inputs if len(content) >= least_size else None
        return None

    @property
    def is_saved(self) -> bool:
        return not self._unsaved

    @property
    def is_blank(self) -> bool:
        """Whether it starts anew, and not from a stored record."""
        return self._replaces

    def add_all(self, accesses: Mapping[Reader, Iterable[Access]]) -> None:
        """Note each reader's accesses, and work on the digests that files lack."""
        for reader, own in accesses.items():
            self.add(reader, own)
        self._hasher.start()

    def add(self, reader: Reader, accesses: Iterable[Access]) -> None:
        """Note the present state of the inputs that are new, or are now used in another way."""
        for kind, name in accesses:
            key = _key(reader, kind, name)
            old = self._entries.get(key)
            if old is None:
                self._observe(key, kind)
            elif old.kind == kind:
                continue
            elif old.kind == "named" and kind == "read":
                self._set(key, old._replace(kind="read"))
            elif old.kind == "named" and kind == "written":
                self._observe(key, kind)
            elif (old.kind == "written") != (kind == "written") and kind != "named":
                self._observe(key, "cache")

    def lacks(self, reader: Reader, accesses: Iterable[Access]) -> str | None:
        """Name a file that `accesses` read but did not write, and that the run has never read."""
        listed = [*accesses]
        own = {name for kind, name in listed if kind == "written"}
        read = (name for kind, name in listed if kind == "read" and name not in own)
        new = (name for name in read if (reader, "file", name) not in self._entries)
        return next((f"the file {name}" for name in new), None)

    def forget(self, reader: Reader) -> None:
        """Treat what this reader has read as if it were no input."""
        for key in [key for key in self._entries if key[0] == reader]:
            self._set(key, None)

    def review(
        self, moved: Mapping[str, str], outputs: Iterable[str], *, thorough: bool, is_final: bool
    ) -> Review:
        """Compare each input with its present state, and take that state over.

        Args:
            moved: The present paths of files that a job knows by their content alone.
            outputs: Files that the job writes now. A variable that names their place is no input.
            thorough: Go on past the first file that has changed.
            is_final: The run is finished. Otherwise it may have written on after its last record.
        """
        review, written = Review(), [*outputs]
        kept_by_job = set() if is_final else self._folders_written_to()
        for key, old in [*self._entries.items()]:
            reader, sort, name = key
            if old.kind == "external":
                review.external.setdefault(reader, name)
            elif sort == "file" and old.kind != "written":
                counts = is_final or old.kind != "cache"
                self._review_file(key, old, moved.get(name, name), review if counts else Review())
                if review.changed and not thorough:
                    return review
            elif sort != "file" and (now := _present(sort, name, old.kind)) != old:
                self._set(key, now)
                if sort == "variable":
                    value = os.environ.get(name, "")
                    is_output = len(value) >= _DISTINCT and any(value in path for path in written)
                else:
                    is_output = os.path.abspath(name) in kept_by_job  # noqa: PTH100
                if not is_output:
                    review.doubts.setdefault(reader, f"the {sort} {name}")
        return review

    def close(self, path: Path, patience: float = HASHING_SECONDS) -> int:
        """Wait at most so many seconds for the files' digests, and then `save`."""
        self._hasher.stop(patience)
        kept_by_job = self._folders_written_to()
        for key in [key for key in self._entries if key[1] == "folder"]:
            if os.path.abspath(key[2]) in kept_by_job:  # noqa: PTH100
                self._observe(key, "folder")
        return self.save(path)

    def resume_hashing(self) -> None:
        """Queue the stored files that have no digest yet."""
        for key, entry in self._entries.items():
            self._hash(key, entry)

    def save(self, path: Path) -> int:
        """Append what has changed, wait for the disk, and return the file's size."""
        with self._lock:
            unsaved, self._unsaved = self._unsaved, {}
        if unsaved or self._replaces:
            with path.open("w+b" if self._replaces else "a+b") as file:
                self._replaces = False
                if file.tell() and _last_byte(file) != b"\n":  # a kill has cut the last line
                    file.truncate(path.read_bytes().rfind(b"\n") + 1)
                rows = [[*key, *(entry or ())] for key, entry in unsaved.items()]
                file.write(json.dumps(rows, separators=(",", ":")).encode() + b"\n")
            files.sync(path)
        return path.stat().st_size

    def _review_file(self, key: Key, old: Entry, path: str, review: Review) -> None:
        reader, stamp = key[0], stamp_of(path)
        if stamp == old.stamp and path == key[2]:
            return
        is_resized = stamp is not None and old.stamp is not None and stamp[0] != old.stamp[0]
        digest = old.digest
        if stamp != old.stamp:
            digest = content_digest(path, stamp) if old.digest and not is_resized else None
        self._set(key, None)
        self._set((reader, "file", path), Entry(old.kind, stamp, digest))
        if stamp == old.stamp or (digest and digest == old.digest):
            return
        if old.kind == "read" and reader != "val" and (is_resized or digest):
            review.changed = review.changed or f"the file {path}"
        else:
            review.doubts.setdefault(reader, f"the file {path}")

    def _folders_written_to(self) -> set[str]:
        own = (key[2] for key, e in self._entries.items() if e.kind in ("written", "cache"))
        folders = {Path(folder).absolute() for folder in set(map(os.path.dirname, own))}
        return {os.path.normpath(above) for f in folders for above in (f, *f.parents)}

    def _observe(self, key: Key, kind: Any) -> None:
        self._set(key, entry := _present(key[1], key[2], kind))
        self._hash(key, entry)

    def _hash(self, key: Key, entry: Entry) -> None:
        if entry.stamp and not entry.digest:
            self._hasher.add(key, key[2], entry.stamp)

    def _hashed(self, key: Key, stamp: Stamp, digest: str) -> None:
        if (entry := self._entries.get(key)) and entry.stamp == stamp:
            self._set(key, entry._replace(digest=digest))

    def _set(self, key: Key, entry: Entry | None) -> None:
        with self._lock:
            self._unsaved[key] = entry
            if entry is None:
                self._entries.pop(key, None)
            else:
                self._entries[key] = entry


def _key(reader: Reader, kind: Kind, name: str) -> Key:
    return reader, "file" if kind in ("read", "named", "written") else kind, name


def _present(sort: str, name: str, kind: Any) -> Entry:
    if sort == "file":
        return Entry(kind, None if kind == "written" else stamp_of(name))
    content: object = None
    if sort == "variable":
        content = os.environ.get(name)
    elif sort == "folder":
        with suppress(OSError, ValueError):
            content = sorted(os.listdir(name))  # noqa: PTH208
    return Entry(kind, digest=hashlib.sha256(ascii(content).encode()).hexdigest()[:32])


def _last_byte(file: Any) -> bytes:
    file.seek(-1, os.SEEK_END)
    return bytes(file.read(1))
