"""The file of a diagnostic's result, such as a landscape or a spectrum."""

import dataclasses
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from thalweg.core import tensor_files
from thalweg.core.checks import too_new

FORMAT = 1


@dataclass(frozen=True, eq=False, repr=False)
class SavedResult:
    """A result whose fields go into a file."""

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write everything to one safetensors file, and return its path."""
        target = Path(path).expanduser()
        tensor_files.save({f"{type(self).__name__.lower()}_format": FORMAT} | vars(self), target)
        return target

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read what `save` wrote."""
        content, noun = tensor_files.load(Path(path).expanduser()), cls.__name__.lower()
        version = content.get(f"{noun}_format") if isinstance(content, dict) else None
        if not isinstance(version, int):
            one = f"{'an' if noun[0] in 'aeiou' else 'a'} {noun}"
            raise ValueError(f"{path} is not {one}. Give a file from {cls.__name__}.save.")
        if version > FORMAT:
            raise too_new(path, version, FORMAT)
        names = {entry.name for entry in dataclasses.fields(cls)}
        try:
            return cls(**{name: content[name] for name in names & content.keys()})
        except TypeError as error:  # a field without a default is missing
            raise ValueError(f"{path} is damaged: {error}") from None
