"""A folder of pictures, under safe names."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from matplotlib.figure import Figure

from thalweg.core import files
from thalweg.core.checks import check_bool, known_name

_FORMATS = ("png", "svg", "pdf")
_LONGEST_NAME = 80


class PictureFolder:
    """Checks its settings at once, and then writes figures."""

    def __init__(self, folder: str | os.PathLike[str], format: str, transparent: bool) -> None:
        self._folder = Path(folder).expanduser()
        self._format = known_name("format", format, _FORMATS)
        self._transparent = check_bool("transparent", transparent)
        if self._folder.is_file():
            raise ValueError(f"{self._folder} is a file. Name a folder for the pictures.")

    def write(self, figure: Figure, stem: str) -> Path:
        """Replace the picture of this name in one move."""
        path = self._folder / f"{stem}.{self._format}"
        with files.atomic(path) as temporary:
            figure.savefig(temporary, dpi=150, transparent=self._transparent)
        return path


def stems(names: Iterable[str]) -> list[str]:
    """Return file names that any system takes. Their numbers keep them apart, and in order."""
    safe = [re.sub(r"[^A-Za-z0-9_.-]+", "_", name)[-_LONGEST_NAME:].strip(".") for name in names]
    digits = max(3, len(str(len(safe))))
    return [f"{number:0{digits}}-{name}".rstrip("-") for number, name in enumerate(safe, 1)]
