"""Telling whether a file has changed: quickly by its stamp, and surely by its content."""

import os
import stat
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from xxhash import xxh3_128

# The size, both times and the inode. Copying or touching a file changes it too. None if absent.
Stamp = list[int] | None
Hashed = Callable[[Any, Stamp, str], None]

_CHUNK = 2**22
_FREE_SECONDS, _SHARE = 1.0, 0.01


def stamp_of(path: str) -> Stamp:
    """Return a file's stamp, without reading the file."""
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
    """Digests files in a thread, so that a large one delays neither the start nor a step.

    After its first second of work, it takes a hundredth of the time. What it has not reached then
    belongs to a run that is short enough to be checked by its batches.

    Args:
        then: Gets the key, the stamp and the digest of each file that could be read.
    """

    def __init__(self, then: Hashed) -> None:
        self._then = then
        self._waiting: deque[tuple[Any, str, Stamp]] = deque()
        self._thread: threading.Thread | None = None
        self._is_ending, self._is_stopped = threading.Event(), False
        self._born, self._worked = time.monotonic(), 0.0

    def add(self, key: Any, path: str, stamp: Stamp) -> None:
        """Queue a file."""
        self._waiting.append((key, path, stamp))

    def start(self) -> None:
        """Work on what has been added, unless that is under way."""
        if self._waiting and not (self._thread and self._thread.is_alive()):
            self._thread = threading.Thread(target=self._work, name="thalweg-hasher", daemon=True)
            self._thread.start()

    def stop(self, patience: float) -> None:
        """Go on at full speed for at most so many seconds. Files that are left get no digest."""
        self._is_ending.set()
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
        def should_stop() -> bool:
            worked = self._worked + time.thread_time()
            ahead = (worked - _FREE_SECONDS) / _SHARE - (time.monotonic() - self._born)
            if ahead > 1:
                self._is_ending.wait(ahead)
            return self._is_stopped

        while self._waiting and not should_stop():
            key, path, stamp = self._waiting.popleft()
            if digest := content_digest(path, stamp, should_stop):
                self._then(key, stamp, digest)
        self._worked += time.thread_time()
