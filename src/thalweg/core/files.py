"""Writes that a kill or a power cut leaves whole or absent, never half done."""

import errno
import hashlib
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from thalweg.core.locks import check_leases
from thalweg.core.notices import logger

OWN_THREAD = "thalweg-store"  # starts the name of a thread whose file accesses are never the job's
_PARTIAL = ".partial-"
# Two letters at least, since "C://" is a drive. fsspec chains protocols with "::".
_PROTOCOL = r"(?:\w+::)*[A-Za-z][\w+.-]+:"
# Some network and FUSE file systems cannot sync, most often a folder. Other errors lose data.
_NO_SYNC = {errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOTSUP}


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a temporary name for a file or folder, which becomes `path` once it is on disk."""
    # In a folder of its own, which also catches the temporary files of whoever writes it.
    with scratch_folder(path) as scratch:
        yield scratch / path.name
        sync(scratch / path.name)
        check_leases(path)
        (scratch / path.name).replace(path)
    sync(path.parent)


@contextmanager
def scratch_folder(beside: Path) -> Iterator[Path]:
    """Yield a new folder, which is deleted afterwards, or after a kill by `remove_partial`."""
    refuse_url(beside)
    scratch = _temporary(beside)
    scratch.mkdir(parents=True)
    try:
        yield scratch
    finally:
        _delete(scratch)


def write_text(path: Path, text: str) -> None:
    """Replace the file's content in one move."""
    with atomic(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


def remove(path: Path) -> None:
    """Delete a file or folder. It is renamed first, so nobody meets half of it."""
    _delete(path.replace(_temporary(path)))


def discard(path: Path) -> None:
    """Delete a file or folder if that is possible, as on Windows it is not while one is open."""
    with _tolerating_failure(path):
        (remove if path.is_dir() else _delete)(path)


def remove_partial(folder: Path) -> None:
    """Delete what killed writers left in `folder`. The caller must be its only writer."""
    for path in folder.glob(f"{_PARTIAL}*"):
        _delete(path)


def sync(path: Path) -> None:
    """Wait until a file's content, or a folder's list of names, is on the disk."""
    if path.is_dir() and os.name == "nt":
        return  # Windows cannot open a folder
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _NO_SYNC:
            raise
    finally:
        os.close(descriptor)


def checksum(path: Path) -> str:
    """Return the file's SHA-256, as `sha256sum` prints it."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def is_url(place: object) -> bool:
    """Tell whether a root or a run is named by a URL."""
    return re.match(f"{_PROTOCOL}//", str(place)) is not None


def refuse_url(path: Path) -> None:
    """Raise if a URL has been made a path, and would become a folder with a name such as "s3:"."""
    for index, part in enumerate(path.parts[:-1] if ":" in str(path) else ()):
        if re.fullmatch(_PROTOCOL, part) and not Path(*path.parts[: index + 1]).is_dir():
            raise ValueError(
                f"A path on this machine is needed here, but {part}//... is a URL. Only a root or "
                "a run can be one, and it must be given as text, not as a Path."
            )


def _temporary(path: Path) -> Path:
    return path.with_name(f"{_PARTIAL}{uuid.uuid4().hex[:12]}")


def _delete(path: Path) -> None:
    # NFS keeps a file that is still open or mapped under another name, and so its folder too.
    with _tolerating_failure(path):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)


@contextmanager
def _tolerating_failure(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        folder = next(parent for parent in path.parents if _PARTIAL not in str(parent))
        _mention_once(folder, error.strerror or str(error))


@cache
def _mention_once(folder: Path, cause: str) -> None:
    logger.warning(f"Files in {folder} that are no longer needed could not be deleted: {cause}.")
