"""Committing a working copy's changes, so that the store always holds a run that can go on.

No object that the newest commit relies on is ever overwritten, and no name is touched before a
commit has announced it. So a kill leaves the last commit whole, and a holder that has lost its
lease without knowing can spoil nothing that its successor relies on.
"""

import shutil
import uuid
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path

from thalweg.runs.remote.commits import RECORD, VERSIONS, StoredFile
from thalweg.runs.remote.lease import Lease
from thalweg.runs.remote.store import concurrently
from thalweg.runs.remote.working_copy import Known, Stamp, WorkingCopy

CHECKPOINTS = "checkpoints/"
_STAGING = ".uploading"
_TENSORS = ".safetensors"  # such a file is replaced whole, and never changed in place
_MEDIA = "media/"


class Pusher:
    """Uploads a working copy's changes and commits them. Only one thread may use it.

    Args:
        writing: Held by whoever writes several files that belong together, as a checkpoint does.
    """

    def __init__(
        self, copy: WorkingCopy, lease: Lease, writing: AbstractContextManager[object]
    ) -> None:
        self._copy, self._lease, self._writing = copy, lease, writing
        self._store, self._key = copy.log.store, copy.log.key
        self._staging = copy.path / _STAGING
        self._untidy = set(lease.head.pending)  # names whose plain object may be out of date
        self._sent_again: set[str] = set()

    def push(self) -> bool:
        """Commit all changes except older checkpoints, and tell whether any of those are left."""
        try:
            stamps, removed, has_more = self._stage()
            if stamps or removed or self._untidy:
                self._commit(stamps, removed)
            return has_more
        finally:
            shutil.rmtree(self._staging, ignore_errors=True)

    def release(self) -> bool:
        """Give up the lease once all is pushed. Return false if the store has lost a file."""
        head, listed = self._lease.head, self._store.find(self._copy.log.name)
        lost = {name for name, file in head.files.items() if file.key not in listed}
        if lost := (lost & self._copy.stamps().keys()) - self._sent_again:
            self._sent_again |= lost
            with self._copy.editing() as state:
                state.files |= {name: state.files[name]._replace(stamp=[]) for name in lost}
            return False
        # Each plain name now has the content too, so the second object can go.
        plain = {name for name in head.files.keys() - head.unsafe if name in listed}
        files = {n: f._replace(key=n) if n in plain else f for n, f in head.files.items()}
        self._lease.commit(files=files, pending=frozenset(), holder=None)
        with self._copy.editing() as state:
            state.is_writing = False
        # Listed before that commit, so none of these can be the next holder's.
        unused = {key for key in listed if key.startswith(VERSIONS)} | (head.unsafe & listed.keys())
        self._delete(unused - files.keys() - {file.key for file in files.values()})
        return True

    def _stage(self) -> tuple[dict[str, Stamp], set[str], bool]:
        """Link the changed files as they are at one moment, since training goes on deleting."""
        while True:
            shutil.rmtree(self._staging, ignore_errors=True)
            with self._writing:
                stamps = self._copy.stamps()
                changed, removed = self._copy.changes(stamps)
                # On a slow line, the checkpoint that a resume needs must not wait for the others.
                older = sorted({_checkpoint_of(name) for name in changed} - {""})[:-1]
                changed = {name for name in changed if _checkpoint_of(name) not in older}
                is_whole = all(self._link(name) for name in changed)
                if is_whole and _inodes(stamps) == _inodes(self._copy.stamps()):
                    break
        for path in (self._staging / name for name in changed if not name.endswith(_TENSORS)):
            shutil.copyfile(path, fixed := self._staging / ".copy")  # it may still be growing
            fixed.replace(path)
        removed |= self._lease.head.files.keys() - self._copy.state().files.keys() - stamps.keys()
        return {name: stamps[name] for name in changed}, removed, bool(older)

    def _link(self, name: str) -> bool:
        source, target = self._copy.path / name, self._staging / name
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            _link_or_copy(source, target)
        except FileNotFoundError:
            return False
        return True

    def _commit(self, stamps: Mapping[str, Stamp], removed: set[str]) -> None:
        self._untidy |= stamps.keys() | removed
        self._lease.commit(pending=frozenset(self._untidy))
        old = self._lease.head.files
        sent = dict(zip(stamps, concurrently(self._upload, stamps), strict=True))
        files = {name: file for name, file in old.items() if name not in removed} | sent
        self._lease.commit(files=files)
        with self._copy.editing() as state:
            state.files = {name: own for name, own in state.files.items() if name not in removed}
            state.files |= {n: Known(f.version, f.size, stamps[n]) for n, f in sent.items()}

        replaced = {file.key for file in old.values()} - {file.key for file in files.values()}
        self._delete((replaced | self._untidy) - files.keys())
        copied = [name for name in self._untidy & files.keys() if files[name].key != name]
        # The record is last, so that whoever reads the plain files can trust its status.
        concurrently(self._copy_to_plain_name, set(copied) - {RECORD})
        concurrently(self._copy_to_plain_name, set(copied) & {RECORD})
        self._untidy.clear()
        self._lease.settle()

    def _upload(self, name: str) -> StoredFile:
        head, version = self._lease.head, uuid.uuid4().hex[:16]
        is_free = name.endswith(_TENSORS) and name not in head.files and name not in head.unsafe
        key = name if is_free else f"{VERSIONS}/{version}"
        self._store.upload(source := self._staging / name, self._key(key))
        return StoredFile(key, source.stat().st_size, version)

    def _copy_to_plain_name(self, name: str) -> None:
        self._store.copy(self._key(self._lease.head.files[name].key), self._key(name))

    def _delete(self, keys: Iterable[str]) -> None:
        concurrently(self._store.delete, map(self._key, keys))


def _link_or_copy(source: Path, target: Path) -> None:
    try:
        target.hardlink_to(source)
    except OSError:  # the file system has no links
        shutil.copyfile(source, target)


def _checkpoint_of(name: str) -> str:
    return name.rpartition("/")[0] if name.startswith(CHECKPOINTS) else ""


def _inodes(stamps: Mapping[str, Stamp]) -> dict[str, int]:
    """Return what shows a replaced file. Growth and media, which change often, are left out."""
    return {name: stamp[0] for name, stamp in stamps.items() if not name.startswith(_MEDIA)}
