"""The files in the fingerprint of a run of format 1, which has no record of what it read."""

import os
import stat
from pathlib import Path

from thalweg.core import files
from thalweg.core.fingerprint import Paths, fingerprint

_BUDGET = 2 * 10**9  # beyond this many bytes, files count by their sizes alone
_MOST_NAMED = 8


class DataFiles:
    """The existing files among some texts, watched from now on.

    One that changes while data is loaded is a log or a cache, not data, and is left out.

    Attributes:
        hashed: The files whose content `parts` has read.
    """

    def __init__(self, paths: Paths) -> None:
        # As text, since there may be millions, and a `Path` costs more than the look at its file.
        folders = ["", *(text for text in paths.folders if os.path.isdir(text))]  # noqa: PTH112
        self._before = {}
        self.hashed: set[str] = set()
        for name in paths.files:
            for path in (os.path.join(folder, name) for folder in folders):  # noqa: PTH118
                if status := _size_and_time(path):
                    self._before[path] = status

    def parts(self) -> dict[str, str]:
        """Return the parts of the identity that stand for the files' content."""
        sizes = {path: s[0] for path, s in self._before.items() if _size_and_time(path) == s}
        small = sum(sizes.values()) <= _BUDGET
        self.hashed = set(map(os.path.normpath, sizes)) if small else set()
        content = {p: files.checksum(Path(p)) if small else size for p, size in sizes.items()}
        if len(content) > _MOST_NAMED:
            return {"data files": fingerprint([*content.values()], "", format_1=True).digest}
        return {f"the file {p}": fingerprint(value, "file").digest for p, value in content.items()}


def _size_and_time(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)  # noqa: PTH116
    except (OSError, ValueError):
        return None
    return (status.st_size, status.st_mtime_ns) if stat.S_ISREG(status.st_mode) else None
