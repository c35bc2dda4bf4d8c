"""Finding the checkpoints of one training run, and their order, from their names."""

import glob
import os
import re
from collections.abc import Sequence
from pathlib import Path

from thalweg.core.files import refuse_url
from thalweg.core.notices import logger
from thalweg.weights.formats import SUFFIXES, USUAL_NAMES

_SHARD = re.compile(r"-\d+-of-\d+\.")
_NUMBER = re.compile(r"([0-9]+)")
_LABELS = [re.compile(rf"{word}[-_= ]?([0-9]+)", re.I) for word in ("(?:step|iter)", "epoch")]
_HINT = "Give a narrower pattern, such as 'out/model-*.pt', or a list of files."


def find_checkpoints(source: str | os.PathLike[str]) -> dict[int, Path]:
    """Return the checkpoints in a folder, or those that fit a pattern, in the order of training.

    The keys are the steps or epochs in their names, or else their places in natural order, in
    which 2 comes before 10. Beside numbered checkpoints, one such as `last.ckpt` is left out.
    """
    refuse_url(path := Path(source).expanduser())
    if path.is_dir():
        found = _inside(path)
    elif path.is_file():
        found = [path]
    else:
        matches = map(Path, glob.glob(str(path), recursive=True))  # noqa: PTH207
        found = [match for match in matches if _is_file(match) or _is_folder(match)]
    if not found:
        raise FileNotFoundError(
            f"Found no checkpoints at {source}. Give a folder or a pattern of .safetensors, .pt "
            "or .ckpt files, or of folders such as checkpoint-500."
        )
    common = Path(os.path.commonpath([one.absolute().parent for one in found]))
    named = {str(one.absolute().relative_to(common)): one for one in found}
    names = sorted(named, key=natural)
    if len(numbered := _numbered(names)) < len(names):
        others = ", ".join(name for name in names if name not in numbered)
        logger.info(
            f"Left out {others}: without a step, its place among the checkpoints is unknown."
        )
        names = numbered
    steps = _steps(names)
    by_step: dict[int, str] = {}
    for step, name in zip(steps, names, strict=True):
        if by_step.setdefault(step, name) != name:
            raise ValueError(
                f"{named[by_step[step]]} and {named[name]} both have the number {step}, so they "
                f"are not one run's checkpoints. {_HINT}"
            )
    return {step: named[by_step[step]] for step in sorted(by_step)}


def _inside(folder: Path) -> list[Path]:
    if (folder / "run.json").is_file() and (folder / "snapshots").is_dir():
        folder = folder / "snapshots"
    folders = [path for path in folder.glob("[!.]*") if _is_folder(path)]
    files = [path for path in folder.glob("[!.]*") if _is_file(path)]
    # Folders first: beside those, a trainer leaves the final model and its settings.
    for paths in (folders, files):
        if any(_NUMBER.search(path.name) for path in paths):
            return paths
    if (folder / "checkpoints").is_dir():
        return _inside(folder / "checkpoints")
    return folders or ([folder] if _is_folder(folder) else files)


def _is_file(path: Path) -> bool:
    return path.name.endswith(SUFFIXES) and not _SHARD.search(path.name) and path.is_file()


def _is_folder(path: Path) -> bool:
    """Tell a checkpoint's folder, also one of a kind that gets an explanation when it is read."""
    names = [*USUAL_NAMES, "adapter_model.safetensors", "adapter_model.bin", ".metadata"]
    return any((path / name).is_file() for name in names)


def natural(name: str) -> list[int | str]:
    """Return a key that sorts 2 before 10."""
    return [int(part) if at % 2 else part for at, part in enumerate(_NUMBER.split(name))]


def _numbered(names: list[str]) -> list[str]:
    """Return the names that say when they were saved, or all if none does."""
    # A number that all start with does not count, as in resnet18_best.
    shared = len(os.path.commonprefix(names).rstrip("0123456789"))  # noqa: RUF071
    for pattern, start in (*((label, 0) for label in _LABELS), (_NUMBER, shared)):
        if numbered := [name for name in names if pattern.search(name, start)]:
            return numbered
    return names


def _steps(names: Sequence[str]) -> list[int]:
    for label in _LABELS:
        found = [label.search(name) for name in names]
        if all(found):
            return [int(match[1]) for match in found if match]
    numbers = [[int(digits) for digits in _NUMBER.findall(name)] for name in names]
    if len(set(map(len, numbers))) == 1:
        columns = list(zip(*numbers, strict=True))
        changing = [column for column in columns if len(set(column)) > 1] or columns[-1:]
        if len(changing) == 1:
            return list(changing[0])
    return list(range(len(names)))
