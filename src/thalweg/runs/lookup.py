"""Finding the run that a job belongs to."""

import math
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from thalweg.core.checks import unknown
from thalweg.core.notices import warn
from thalweg.runs import identity
from thalweg.runs.directory import RunDirectory
from thalweg.runs.record import FILE, Record

_LONGEST_NAME = 48
_MOST_REMEMBERED = 4096  # records


def check_root(root: Path) -> None:
    """Make sure that runs can be written under `root`, without creating anything."""
    try:
        existing = next(folder for folder in (root, *root.parents) if folder.exists())
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        raise OSError(
            error.errno,
            f"Cannot write runs to {root} ({error.strerror}). Pass a writable folder as root=.",
        ) from None


def named(root: Path, run: str | os.PathLike[str]) -> Path:
    """Return the folder of the run with this id under `root`, or at this path."""
    for folder in (root / run, Path(run).expanduser().absolute()):
        if (folder / FILE).is_file():
            return folder
    ids = [path.parent.name for path in root.glob(f"*/{FILE}")]
    if not ids:
        raise ValueError(f"There is no run {os.fspath(run)!r} to resume, and {root} holds none.")
    raise unknown("run to resume", os.fspath(run), ids)


def locate(root: Path, job: Record, measure_again: Callable[[], float]) -> Path:
    """Return the folder of the job's run that was started last, or else the one to make.

    A run is the job's if the fingerprints agree, and the first batch's loss does too. That is a
    second guard, for whatever the fingerprint cannot see.
    """
    own = _numbered(root, job)
    for folder in own.values():
        RunDirectory(folder).record()  # raises if it is unreadable, rather than train again
    # All are searched, since a run that was renamed or continued on purpose bears another name.
    alike = {folder: record for folder, record in records_in(root) if _is_alike(record, job)}
    for folder in sorted(alike, key=lambda f: (alike[f].last_started, f), reverse=True):
        record = alike[folder]
        if _was_left_with(folder, record, job) or _is_same_job(record, job, measure_again):
            return folder
    for folder in (folder for folder in own.values() if folder not in alike):
        held = {path.name for path in folder.glob("[!.]*")}
        if not held:
            return folder  # being made by another process, or killed before its first step
        if FILE not in held:
            warn(
                f"{folder} has lost its {FILE}, so it is left as it is. Restore it to go on there."
            )
        elif _is_same_job(Record.read(folder), job, measure_again):
            return folder  # another process has made it just now
    return _folder(root, job, max(own, default=0) + 1)


def make_fresh(root: Path, job: Record) -> Path:
    """Make a folder for one more run of the job, whatever runs it has."""
    while True:
        folder = _folder(root, job, max(_numbered(root, job), default=0) + 1)
        with suppress(FileExistsError):  # another process was quicker
            folder.mkdir(parents=True)
            return folder


def records_in(root: Path) -> Iterator[tuple[Path, Record]]:
    """Yield the runs under `root` that can be read. Another's damage must not stop this one.

    The records are shared between calls, so they must not be changed.
    """
    # As text, since with a thousand runs, making a `Path` of each would take most of the time.
    for name in os.listdir(root) if root.is_dir() else ():  # noqa: PTH208
        with suppress(OSError, ValueError):
            status = os.stat(f"{root}/{name}/{FILE}")  # noqa: PTH116
            yield _run_in(root, name, (status.st_ino, status.st_size, status.st_mtime_ns))


@lru_cache(maxsize=_MOST_REMEMBERED)
def _run_in(root: Path, name: str, version: object) -> tuple[Path, Record]:
    """Read each version of a record once, since every experiment of a sweep looks at them all."""
    return root / name, Record.read(root / name)


def holds_last_weights(record: Record, job: Record) -> bool:
    """Tell whether the job's model arrives with the weights that this run ended or stopped at."""
    return (record.weights or {}).get("fingerprint") == job.fingerprint[identity.WEIGHTS]


def first_losses_agree(record: Record, job: Record) -> bool:
    """Tell whether the first batch's losses agree. Across platforms, whose RNGs differ, they do."""
    stored = record.first_loss
    return stored["platform"] != job.first_loss["platform"] or _agree(stored, job)


def _is_alike(record: Record, job: Record) -> bool:
    """Tell whether the name and the fingerprint agree, but perhaps for the initial weights."""
    weights = {identity.WEIGHTS: job.fingerprint[identity.WEIGHTS]}
    return record.name == job.name and record.fingerprint | weights == job.fingerprint


def _was_left_with(folder: Path, record: Record, job: Record) -> bool:
    """Tell whether the model holds an interrupted run's weights, as when a cell is run again."""
    stopped = record.status != "finished" and holds_last_weights(record, job)
    has_moved = record.fingerprint != job.fingerprint
    return stopped and has_moved and bool(RunDirectory(folder).checkpoints.steps())


def _is_same_job(record: Record, job: Record, measure_again: Callable[[], float]) -> bool:
    if (record.name, record.fingerprint) != (job.name, job.fingerprint):
        return False
    if first_losses_agree(record, job):
        return True
    if _agree(job.first_loss | {"loss": str(measure_again())}, job):
        return False
    warn(
        "The first batch's loss changes each time that it is measured, so the data, model or loss "
        "has randomness that Thalweg cannot seed (a clock, or `default_rng()` without a seed). "
        "The job's run is used, but a resumed run will not repeat its bits."
    )
    return True


def _agree(measured: dict[str, str], job: Record) -> bool:
    first, second = float(measured["loss"]), float(job.first_loss["loss"])
    tolerance = 1e-5 if measured["device"] == job.first_loss["device"] else 1e-4
    if job.recipe["precision"] != "fp32":
        tolerance = 1e-2
    return math.isclose(first, second, rel_tol=tolerance) or str(first) == str(second)


def _numbered(root: Path, job: Record) -> dict[int, Path]:
    """Return the folders that bear the job's name, by their number, ascending."""
    first = _folder(root, job, 1)
    endings = {
        path.name.removeprefix(f"{first.name}-"): path for path in root.glob(f"{first.name}-*")
    }
    found = {int(ending): path for ending, path in endings.items() if ending.isdecimal()}
    return dict(sorted((found | ({1: first} if first.exists() else {})).items()))


def _folder(root: Path, job: Record, number: int) -> Path:
    encoding = sys.getfilesystemencoding()  # which may be ASCII, on a cluster without locales
    text = (job.name or job.model.lower()).encode(encoding, "replace").decode(encoding)
    label = re.sub(r"[^\w.-]+", "-", text)[:_LONGEST_NAME].strip("-.")
    # Names that a folder cannot tell apart must still be different runs.
    exact_name = {"name": job.name} if job.name and job.name != label.lower() else {}
    stem = f"{label or 'run'}-{identity.run_key(job.fingerprint | exact_name)}"
    return root / (stem if number == 1 else f"{stem}-{number}")
