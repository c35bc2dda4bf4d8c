"""Finding the runs that a command's arguments name, by path, URL, id or part of an id."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from thalweg.core.checks import unknown
from thalweg.core.files import is_url
from thalweg.runs import remote
from thalweg.runs.remote.urls import public

ROOT = "runs"

# A run that has lost its run.json is still a run, and `verify` has to say so.
_RUN_FILES = ("run.json", "metrics.jsonl")


def root_of_job(job: Path, settings: Mapping[str, object]) -> str:
    """Return the root that a job file names. A relative path starts at the file's folder."""
    root = str(settings.get("root", ROOT))
    return root if is_url(root) else str(job.parent / Path(root).expanduser())


def runs_in(root: str) -> list[Path]:
    """Return the runs in a folder, or the folder itself if it is one."""
    return _runs_under(remote.local_folder(root))


def one_run(name: str, root: str) -> Path:
    """Return the run with this path or id, or the only one whose id has this in it."""
    if name and is_run(path := remote.local_run(name)):
        return path
    if is_url(name):
        raise ValueError(f"There is no run {remote.shown(path)}.")
    runs = {folder.name: folder for folder in runs_in(root)}
    matches = [name] if name in runs else [found for found in runs if name and name in found]
    if len(matches) == 1:
        return runs[matches[0]]
    if matches:
        listed = ", ".join(matches[:5]) + (" and more" if len(matches) > 5 else "")
        raise ValueError(f"{name!r} fits {len(matches)} runs: {listed}. Give more of the id.")
    if runs:
        raise unknown("run", name, runs)
    raise ValueError(f"{shown_root(root)} has no run {name!r}.")


def chosen_runs(names: Sequence[str], root: str) -> dict[Path, bool]:
    """Return the runs named, or all under `root`, each with whether it was named on its own."""
    chosen: dict[Path, bool] = {}
    for name in names:
        folder = remote.local_folder(name)
        if name and folder.is_dir() and not is_run(folder) and (inside := _runs_under(folder)):
            chosen = dict.fromkeys(inside, False) | chosen
        else:
            chosen[one_run(name, root)] = True
    if not (chosen := chosen or dict.fromkeys(runs_in(root), False)):
        raise ValueError(
            f"{shown_root(root)} has no runs. Name the folder that holds them: --root."
        )
    return chosen


def shown_root(root: str) -> str:
    """Name a root in a message. A URL loses its credentials."""
    return public(root) if is_url(root) else root


def is_run(folder: Path) -> bool:
    """Tell whether a folder holds a run, whole or damaged."""
    try:
        return any((folder / sign).is_file() for sign in _RUN_FILES)
    except PermissionError:  # such as lost+found
        return False


def _runs_under(root: Path) -> list[Path]:
    if not root.is_dir():
        raise FileNotFoundError(f"There is no folder {root}. Name the one with the runs: --root.")
    return [root] if is_run(root) else sorted(filter(is_run, root.iterdir()))
