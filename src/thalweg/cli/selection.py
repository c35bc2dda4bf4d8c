"""Finding the runs that a command's arguments name, by path, id or part of an id."""

from collections.abc import Sequence
from pathlib import Path

from thalweg.core.checks import unknown

ROOT = Path("runs")

# A run that has lost its run.json is still a run, and `verify` has to say so.
_RUN_FILES = ("run.json", "metrics.jsonl")


def runs_in(root: Path) -> list[Path]:
    """Return the runs in a folder, or the folder itself if it is one."""
    root = root.expanduser()
    if not root.is_dir():
        raise FileNotFoundError(f"There is no folder {root}. Name the one with the runs: --root.")
    return [root] if is_run(root) else sorted(filter(is_run, root.iterdir()))


def one_run(name: str, root: Path) -> Path:
    """Return the run with this path or id, or the only one whose id has this in it."""
    if name and is_run(path := Path(name).expanduser()):
        return path
    runs = {folder.name: folder for folder in runs_in(root)}
    matches = [name] if name in runs else [found for found in runs if name and name in found]
    if len(matches) == 1:
        return runs[matches[0]]
    if matches:
        listed = ", ".join(matches[:5]) + (" and more" if len(matches) > 5 else "")
        raise ValueError(f"{name!r} fits {len(matches)} runs: {listed}. Give more of the id.")
    raise unknown("run", name, runs) if runs else ValueError(f"{root} has no run {name!r}.")


def chosen_runs(names: Sequence[str], root: Path) -> dict[Path, bool]:
    """Return the runs named, or all under `root`, each with whether it was named on its own."""
    chosen: dict[Path, bool] = {}
    for name in names:
        folder = Path(name).expanduser()
        if name and folder.is_dir() and not is_run(folder) and (inside := runs_in(folder)):
            chosen = dict.fromkeys(inside, False) | chosen
        else:
            chosen[one_run(name, root)] = True
    if not (chosen := chosen or dict.fromkeys(runs_in(root), False)):
        raise ValueError(f"{root} has no runs. Name the folder that holds them: --root.")
    return chosen


def is_run(folder: Path) -> bool:
    """Tell whether a folder holds a run, whole or damaged."""
    try:
        return any((folder / sign).is_file() for sign in _RUN_FILES)
    except PermissionError:  # such as lost+found
        return False
