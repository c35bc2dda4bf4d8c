"""The local folder that stands for a stored run, and how it is brought up to date."""

import json
import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NamedTuple

from thalweg.core import files
from thalweg.core.locks import Lock
from thalweg.runs.remote import lease
from thalweg.runs.remote.commits import Commit, CommitLog, StoredFile, is_hidden
from thalweg.runs.remote.store import Store, concurrently

Stamp = list[int]  # a file's inode, size and time of change
Wanted = Callable[[str], bool]

_STATE = ".stored.json"
_UNSTORED = "diagnostics/points/"  # of landscapes that are being measured
_NO_VERSION = ""


class Known(NamedTuple):
    """A stored file's version, and the stamp of the local file that has it, once downloaded."""

    version: str
    size: int
    stamp: Stamp | None = None


@dataclass
class State:
    """What a working copy knows of the store.

    Attributes:
        is_writing: It has taken the lease and has not given it up, so it may hold unsent steps.
        is_leased: At the last pull, another working copy had the lease.
    """

    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    is_writing: bool = False
    is_leased: bool = False
    files: dict[str, Known] = field(default_factory=dict)


class WorkingCopy:
    """Files are downloaded when they are wanted. Until then, only their folders exist.

    The store is the truth, unless this copy has had the last lease and has not given it up. It is
    then ahead of the store, and no download replaces its files.
    """

    def __init__(self, store: Store, path: Path) -> None:
        self.path, self.log = path, CommitLog(store, path.name)

    def exists(self) -> bool:
        """Tell whether the folder has been in touch with the store."""
        return (self.path / _STATE).is_file()

    def state(self) -> State:
        """Read the state. Without one, the copy knows nothing, and all is downloaded again."""
        with suppress(FileNotFoundError, ValueError, TypeError, KeyError):
            stored = json.loads((self.path / _STATE).read_bytes())
            return State(**stored | {"files": {n: Known(*f) for n, f in stored["files"].items()}})
        return State()

    @contextmanager
    def editing(self) -> Iterator[State]:
        """Change the state, while no other thread or process does."""
        self.path.mkdir(parents=True, exist_ok=True)
        with Lock(self.path / f"{_STATE}.lock"):
            state = self.state()
            try:
                yield state
            finally:
                self._save(state)

    def pull(self, wanted: Wanted) -> bool:
        """Catch up with the store, download the wanted files, and tell whether it has the run."""
        if not self.exists() and self.log.head().is_blank:
            return False
        with self.editing() as state:
            # Read under the lock, or a commit from before this copy's lease could undo its work.
            if not (head := self.log.head()).is_blank:
                self._pull(state, head, wanted)
        return not head.is_blank

    def fetch(self, wanted: Wanted) -> None:
        """Pull only if a wanted file has yet to be downloaded."""
        if any(map(wanted, self.unfetched())):
            self.pull(wanted)

    def take_lease(self, wanted: Wanted) -> lease.Lease:
        """Pull, and become the stored run's writer. The caller must have the run's lock."""
        ended = lease.wait_for_expiry(self.log, self.state().id)
        with self.editing() as state:
            self._pull(state, ended, wanted)
            was_writing, state.is_writing = state.is_writing, True
            self._save(state)
            try:
                return lease.Lease(self.log, state.id, ended)
            except Exception:
                state.is_writing = was_writing
                raise

    def stamps(self) -> dict[str, Stamp]:
        """Return the stamp of each local file that belongs in the store."""
        found = {}
        for folder, below, names in os.walk(self.path):
            below[:] = [name for name in below if not is_hidden(name)]
            for path in (Path(folder, name) for name in names if not is_hidden(name)):
                name = path.relative_to(self.path).as_posix()
                if not name.startswith(_UNSTORED) and (stamp := _stamp_of(path)):
                    found[name] = stamp
        return found

    def unfetched(self, state: State | None = None) -> dict[str, Known]:
        """Return the stored files that are not downloaded. One whose folder is gone was deleted."""
        known = (state or self.state()).files.items()
        paths = ((name, file, self.path / name) for name, file in known if file.stamp is None)
        return {name: f for name, f, path in paths if path.parent.is_dir() and not path.exists()}

    def changes(self, stamps: dict[str, Stamp]) -> tuple[set[str], set[str]]:
        """Return the files that are new or changed here, and those that have been deleted here."""
        state = self.state()
        known = {name: file.stamp for name, file in state.files.items()}
        changed = {name for name, stamp in stamps.items() if known.get(name) != stamp}
        return changed, known.keys() - stamps.keys() - self.unfetched(state).keys()

    def has_changes(self) -> bool:
        """Tell whether any file has been added, changed or deleted here."""
        return any(self.changes(self.stamps()))

    @contextmanager
    def downloaded_afresh(self) -> Iterator[Path]:
        """Yield a temporary folder with all that the store has. This copy may have better files."""
        with files.scratch_folder(self.path) as scratch:
            fresh = WorkingCopy(self.log.store, scratch / self.path.name)
            fresh.pull(lambda name: True)
            yield fresh.path

    def _save(self, state: State) -> None:
        if state != self.state():
            files.write_text(self.path / _STATE, json.dumps(asdict(state)))

    def _pull(self, state: State, head: Commit, wanted: Wanted) -> None:
        while True:
            is_ahead = state.is_writing and head.holder and head.holder.copy == state.id
            outdated = set() if is_ahead else self._catch_up(state, head)
            names = [*outdated, *filter(wanted, self.unfetched(state).keys() & head.files.keys())]
            stored = [(name, head.files[name]) for name in names]
            lost = []
            for (name, file), stamp in zip(stored, concurrently(self._get, stored), strict=True):
                if stamp:
                    state.files[name] = Known(file.version, file.size, stamp)
                else:
                    lost.append(name)
            # An object that is listed but absent may just have been replaced.
            if not lost or (newer := self.log.head()).files == head.files:
                break
            head = newer
        for name in lost:
            (self.path / name).unlink(missing_ok=True)
            state.files[name] = state.files[name]._replace(stamp=None)

    def _catch_up(self, state: State, head: Commit) -> set[str]:
        """Delete what the store has dropped, and return the local files that it has replaced."""
        stamps, known = self.stamps(), state.files
        # If another has gone on from the store, whatever this copy had not sent is void.
        void = self.changes(stamps)[0] if state.is_writing else set()
        for name in (known.keys() | void) - head.files.keys():
            (path := self.path / name).unlink(missing_ok=True)
            with suppress(OSError):  # it is not empty
                path.parent.rmdir()
        state.files = {}
        for name, stored in head.files.items():
            if name not in stamps:
                (self.path / name).parent.mkdir(parents=True, exist_ok=True)
                state.files[name] = Known(stored.version, stored.size)
            elif name in known and name not in void:
                state.files[name] = known[name]
            else:
                state.files[name] = Known(_NO_VERSION, stored.size, stamps[name])
        state.is_writing, state.is_leased = False, lease.is_held(head)
        return {
            name for name, own in state.files.items() if own.version != head.files[name].version
        }

    def _get(self, entry: tuple[str, StoredFile]) -> Stamp | None:
        name, stored = entry
        with suppress(FileNotFoundError):
            with files.atomic(self.path / name) as temporary:
                self.log.store.download(self.log.key(stored.key), temporary)
            return _stamp_of(self.path / name)
        return None


def _stamp_of(path: Path) -> Stamp | None:
    with suppress(FileNotFoundError):
        status = path.stat()
        return [status.st_ino, status.st_size, status.st_mtime_ns]
    return None
