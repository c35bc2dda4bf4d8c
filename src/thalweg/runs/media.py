"""`media/`: the text and images that callbacks save. A folder for each name, a file for each step.

Trackers' processes read it, so importing this module must not import torch.
"""

import hashlib
import json
import re
from contextlib import suppress
from pathlib import Path

from thalweg.core import files

Media = dict[str, dict[int, Path]]

TEXT, IMAGE = ".txt", ".png"

_NAME = "name.json"
_FILE = re.compile(r"([0-9]+)\.(txt|png)")


class MediaFiles:
    """A run's text and images. Each file is whole or absent, and on the disk once it is saved."""

    def __init__(self, run_folder: Path) -> None:
        self.path = run_folder / "media"

    def save_text(self, step: int, name: str, text: str) -> None:
        """Store text, in place of whatever this step has saved under that name."""
        if not isinstance(text, str):
            raise TypeError(
                f"The text {name!r} must be a str, got {type(text).__name__}. "
                'Join several with "\\n".join(texts), or save each under a name of its own.'
            )
        # A tokenizer's lone surrogates have no form in UTF-8.
        self._save(step, name, TEXT, text.encode(errors="backslashreplace"))

    def save_image(self, step: int, name: str, image: object) -> None:
        """Store an image, or a batch as a grid, in place of what this step has under that name."""
        from thalweg.runs.images import as_png  # late, since it imports torch

        self._save(step, name, IMAGE, as_png(name, image))

    def copy_from(self, other: "MediaFiles", last_step: int) -> None:
        """Store another run's files up to this step."""
        for name, paths in other.paths().items():
            for step, path in paths.items():
                if step <= last_step:
                    self._save(step, name, path.suffix, path.read_bytes())

    def truncate(self, last_step: int) -> None:
        """Delete the later steps, and what a kill left half written. Needs the run's lock."""
        files.remove_partial(self.path)
        for folder in self._folders():
            files.remove_partial(folder)
            if later := [path for step, path in _steps(folder) if step > last_step]:
                for path in later:
                    files.discard(path)
                files.sync(folder)

    def paths(self) -> Media:
        """Return the files by name and step, both in order."""
        found: Media = {}
        for folder in self._folders():
            with suppress(OSError, ValueError):  # a folder that is not ours, or is damaged
                if steps := dict(_steps(folder)):
                    found[str(json.loads((folder / _NAME).read_bytes()))] = steps
        return dict(sorted(found.items()))

    def all_files(self) -> list[Path]:
        """Return each text and image, and the file with each folder's name."""
        folders = self._folders()
        names = filter(_is_own, (folder / _NAME for folder in folders))
        return [*names, *(path for folder in folders for _, path in _steps(folder))]

    def _folders(self) -> list[Path]:
        return [path for path in self.path.glob("[!.]*") if _is_own(path) and path.is_dir()]

    def _save(self, step: int, name: str, suffix: str, content: bytes) -> None:
        if not (isinstance(name, str) and name.strip()):
            kind = ValueError if isinstance(name, str) else TypeError
            raise kind(f'A text or an image needs a name such as "samples", got {name!r}.')
        folder = self.path / _folder_name(name)
        if not (folder / _NAME).exists():
            files.write_text(folder / _NAME, json.dumps(name))
            files.sync(self.path)
            files.sync(self.path.parent)
        path = folder / f"{step:09}{suffix}"
        path.with_suffix(IMAGE if suffix == TEXT else TEXT).unlink(missing_ok=True)
        with files.atomic(path) as temporary:
            temporary.write_bytes(content)


def read_text(path: Path) -> str:
    """Return a saved text, with its line endings as they were."""
    return path.read_bytes().decode(errors="replace")


def _folder_name(name: str) -> str:
    """Spell a name for any file system. The checksum tells apart names that are spelt alike."""
    readable = re.sub(r"[^A-Za-z0-9]+", "_", name)[:40]
    return f"{readable}-{hashlib.sha256(json.dumps(name).encode()).hexdigest()[:12]}"


def _steps(folder: Path) -> list[tuple[int, Path]]:
    named = ((_FILE.fullmatch(path.name), path) for path in folder.iterdir())
    return sorted((int(match[1]), path) for match, path in named if match and _is_own(path))


def _is_own(path: Path) -> bool:
    """Refuse links: in someone else's run, one could lead a report or a tracker to any file."""
    return not path.is_symlink()
