"""Runs whose root is a URL. The rest of Thalweg works on their local copies.

Each function here takes local paths too, for which it has nothing to do.
"""

import os
import shutil
import uuid
from contextlib import suppress
from itertools import compress
from pathlib import Path

from thalweg.core import files
from thalweg.core.notices import logger, warn
from thalweg.runs.errors import RunBusyError
from thalweg.runs.remote import cache, lease, urls
from thalweg.runs.remote.commits import RECORD, is_hidden
from thalweg.runs.remote.store import concurrently
from thalweg.runs.remote.working_copy import WorkingCopy

_SERIES = ("checkpoints", "snapshots")


def local_root(root: str | os.PathLike[str]) -> Path:
    """Return the folder in which the runs of this root are worked on."""
    if not files.is_url(root):
        files.refuse_url(Path(root))
        return Path(root).expanduser()
    if any((mistaken := Path(str(root))).glob(f"*/{RECORD}")):
        warn(
            f"An earlier release has written runs to the local folder {mistaken.parts[0]}. To go "
            "on with them, copy them into the store, and then move that folder away."
        )
    return cache.root_for(str(root))


def local_run(run: str | os.PathLike[str]) -> Path:
    """Return the folder of a run, with the store's present records if it is given by a URL."""
    if not files.is_url(run):
        return Path(run).expanduser()
    root, name = urls.split(str(run))
    update(folder := local_root(root) / name)
    return folder


def local_folder(place: str | os.PathLike[str]) -> Path:
    """Return the folder of a run, or else of a root, with its runs listed."""
    folder = local_run(place)
    if files.is_url(place) and not (folder / RECORD).is_file():
        list_runs(folder := local_root(place))
    return folder


def copy_of(run: Path) -> WorkingCopy | None:
    """Return the working copy that a run's folder is, if it is one."""
    store = cache.store_of(run.parent)
    return WorkingCopy(store, run) if store and not is_hidden(run.name) else None


def same_run_here(theirs: Path, copy_id: str) -> Path:
    """Return this machine's folder for another rank's working copy, and bring it up to date."""
    own = cache.folder() / theirs.parent.name / theirs.name
    if (copy := copy_of(own)) is None:  # this rank was started by the other, on its machine
        return theirs
    if copy.state().id != copy_id:
        copy.pull(has_no_weights)
    return own


def url_of(folder: Path) -> str | None:
    """Return the URL that a root or a run stands for, without credentials."""
    if copy := copy_of(folder):
        return copy.log.url
    return store.url if (store := cache.store_of(folder)) else None


def shown(folder: Path) -> str:
    """Name a root or a run as the user knows it."""
    return url_of(folder) or str(folder)


def check_writable(root: Path) -> None:
    """Make sure that the root's store takes new runs."""
    if store := cache.store_of(root):
        store.check_writable()


def list_runs(root: Path) -> None:
    """Give a root the runs that its store has now, each with its `run.json` at least."""
    if (store := cache.store_of(root)) is None:
        return
    # Looked at first, so that a run which starts meanwhile is not taken for a deleted one.
    local = [copy for path in root.iterdir() if (copy := copy_of(path)) and copy.state().files]
    listed = [copy for name in store.names(kind="directory") if (copy := copy_of(root / name))]
    stored = {copy.path for copy in compress(listed, concurrently(_pull_record, listed))}
    for copy in local:
        if copy.path not in stored:
            _drop(copy)


def update(run: Path) -> None:
    """Get the run's present state from the store, with all files that hold no weights."""
    if (copy := copy_of(run)) and not copy.pull(has_no_weights) and copy.state().files:
        _drop(copy)


def fetch_records(run: Path) -> None:
    """Download the missing files that hold no weights, as of a run that was only listed."""
    if copy := copy_of(run):
        copy.fetch(has_no_weights)


def fetch(run: Path, *paths: Path) -> None:
    """Download what is missing under these paths, and of all but checkpoints and snapshots."""
    if copy := copy_of(run):
        names = [path.relative_to(run).parts for path in paths]

        def is_wanted(name: str) -> bool:
            parts = tuple(name.split("/"))
            return parts[0] not in _SERIES or any(parts[: len(own)] == own for own in names)

        copy.fetch(is_wanted)


def unfetched_bytes(run: Path, path: Path) -> int:
    """Return the size of the stored files at or under `path` that are not downloaded."""
    known = copy.unfetched() if (copy := copy_of(run)) else {}
    return sum(file.size for name, file in known.items() if (run / name).is_relative_to(path))


def wait_out_lease(run: Path) -> None:
    """Find out whether another machine that has the run's lease is still alive."""
    if (copy := copy_of(run)) and (state := copy.state()).is_leased:
        with suppress(RunBusyError):
            lease.wait_for_expiry(copy.log, state.id)
        update(run)


def has_no_weights(name: str) -> bool:
    """Tell whether a run's file is a small one, and no checkpoint, snapshot or result."""
    is_result = name.endswith(".safetensors") and "/" not in name and name != "layers.safetensors"
    return not is_result and name.partition("/")[0] not in _SERIES


def _pull_record(copy: WorkingCopy) -> bool:
    try:
        return copy.pull(RECORD.__eq__)
    except ValueError as error:  # one damaged run must not stop the listing
        logger.warning(str(error))
        copy.path.mkdir(exist_ok=True)
        return True


def _drop(copy: WorkingCopy) -> None:
    """Remove the copy of a run that was deleted from the store, but keep what it never sent."""
    if copy.state().is_writing:
        kept = copy.path.replace(copy.path.with_name(f".{copy.path.name}-{uuid.uuid4().hex[:6]}"))
        logger.info(f"{copy.log.url} is gone from the store. Its local copy is moved to {kept}.")
    else:
        shutil.rmtree(copy.path, ignore_errors=True)
