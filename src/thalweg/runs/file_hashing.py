"""Telling whether a file has changed: quickly by its stamp, and surely by its content."""

import os
import stat
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from xxhash import xxh3_128

# The size, both times and the inode. Copying or touching a file changes it too. None if absent.
Stamp = list[int] | None

_CHUNK = 2**22


def stamp_of(path: str) -> Stamp:
    """Look at a file without reading it."""
    try:
        status = os.stat(path)  # noqa: PTH116  (a `Path` for each of millions costs more than this)
    except (OSError, ValueError):
        return None
    size = status.st_size if stat.S_ISREG(status.st_mode) else -1
    return [size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]


def content_digest(path: str, stamp: Stamp, stop: Callable[[], bool] = bool) -> str | None:
    """Digest a regular file, provided that it has this stamp from beginning to end."""
    if stamp is None or stamp[0] < 0:  # reading a pipe would take the job's data away
        return None
    digest = xxh3_128()
    with suppress(OSError), open(path, "rb", buffering=0) as file:  # noqa: PTH123
        while not stop() and (chunk := file.read(min(_CHUNK, stamp[0] + 1))):
            digest.update(chunk)
        if not stop() and stamp_of(path) == stamp:
            return digest.hexdigest()
    return None


class BackgroundHasher:
    """Digests files in a thread, so that a large one delays neither the start nor a step."""

    def __init__(self) -> None:
        self._waiting: deque[tuple[str, Stamp, Callable[[str], None]]] = deque()
        self._thread: threading.Thread | None = None
        self._is_stopped = False

    def add(self, path: str, stamp: Stamp, then: Callable[[str], None]) -> None:
        """Have `then` called with the digest, if one can be taken."""
        self._waiting.append((path, stamp, then))

    def start(self) -> None:
        """Work on what has been added, unless that is under way."""
        if self._waiting and not (self._thread and self._thread.is_alive()):
            self._thread = threading.Thread(target=self._work, name="thalweg-hasher", daemon=True)
            self._thread.start()

    def stop(self, patience: float) -> None:
        """Go on for at most so many seconds. Files that are left get no digest."""
        for _ in range(2):  # the thread may have been ending as the last files were added
            self.start()
            if self._thread:
                self._thread.join(patience)
                if self._thread.is_alive():
                    break
        self._is_stopped = True
        if self._thread:
            self._thread.join()

    def _work(self) -> None:
        while self._waiting and not self._is_stopped:
            path, stamp, then = self._waiting.popleft()
            if digest := content_digest(path, stamp, lambda: self._is_stopped):
                then(digest)
