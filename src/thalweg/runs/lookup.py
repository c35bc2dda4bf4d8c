"""Finding the run that a job belongs to."""

import math
import os
import re
import sys
import tempfile
from collections.abc import Container, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from thalweg.core.checks import unknown
from thalweg.core.files import is_url
from thalweg.core.fingerprint import DIGEST
from thalweg.core.notices import warn
from thalweg.runs import identity, remote
from thalweg.runs.directory import RunDirectory
from thalweg.runs.record import FILE, Record

Found = tuple[Path, Record]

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
    remote.check_writable(root)


def named(root: Path, run: str | os.PathLike[str]) -> Path:
    """Return the folder of the run with this id under `root`, or at this path."""
    if ((folder := place_of(root, run)) / FILE).is_file():
        return folder
    remote.list_runs(root)
    name, ids = remote.url_of(folder) or str(run), [p.parent.name for p in root.glob(f"*/{FILE}")]
    if not ids:
        shown = remote.shown(root)
        raise ValueError(f"There is no run {name!r} to resume, and {shown} holds none.")
    raise unknown("run to resume", name, ids)


def place_of(root: Path, run: str | os.PathLike[str]) -> Path:
    """Return the folder of the run with this id under `root`, or else that of this path or URL."""
    if not is_url(run):
        remote.update(root / run)
        if (root / run / FILE).is_file():
            return root / run
    return remote.local_run(run).absolute()


def has_format_1_run(root: Path, name: str | None, settings: Mapping[str, str]) -> bool:
    """Tell whether a run without evidence has this name and these parts, and so may be a job's."""
    old = (record for _, record in records_in(root) if record.evidence is None)
    return any(r.name == name and settings.items() <= r.fingerprint.items() for r in old)


def candidates(root: Path, job: Record, format_1: Record | None) -> tuple[list[Found], list[Found]]:
    """Return the runs with the job's fingerprint, and those that differ only in their code.

    Each list starts with the run that was started last.

    Args:
        format_1: The job's record for runs without evidence.
    """
    for record in filter(None, (job, format_1)):
        for folder in _numbered(root, record).values():
            RunDirectory(folder).record()  # raises if it is unreadable, rather than train again
    own, others = [], []
    # All are searched, since a run that was renamed or continued on purpose bears another name.
    same_name = (run for run in records_in(root) if run[1].name == job.name)
    for folder, record in sorted(same_name, key=lambda r: (r[1].last_started, r[0]))[::-1]:
        described = job if record.evidence else format_1
        if described and _is_own(folder, record, described):
            own.append((folder, record))
        elif record.evidence and _differs_only_in_code(record, job):
            others.append((folder, record))
    return own, others


def new_folder(root: Path, job: Record, refused: Container[Path]) -> Path:
    """Return the folder for a job that has no run yet."""
    own = _numbered(root, job)
    for folder in (folder for folder in own.values() if folder not in refused):
        held = {path.name for path in folder.glob("[!.]*")}
        if not held:
            return folder  # being made by another process, or killed before its first step
        if FILE not in held:
            warn(
                f"{folder} has lost its {FILE}, so it is left as it is. Restore it to go on there."
            )
        elif (record := Record.read(folder)).evidence and _is_own(folder, record, job):
            return folder  # another process has made it just now
    return _folder(root, job, max(own, default=0) + 1)


def make_fresh(root: Path, job: Record) -> Path:
    """Make a folder for one more run of the job, whatever runs it has."""
    while True:
        folder = _folder(root, job, max(_numbered(root, job), default=0) + 1)
        with suppress(FileExistsError):  # another process was quicker
            folder.mkdir(parents=True)
            return folder


def records_in(root: Path) -> Iterator[Found]:
    """Yield the runs under `root` that can be read, so that a damaged one stops no other job.

    The records are shared between calls, so they must not be changed.
    """
    # As text, since with a thousand runs, making a `Path` of each would take most of the time.
    for name in os.listdir(root) if root.is_dir() else ():  # noqa: PTH208
        with suppress(OSError, ValueError):
            status = os.stat(f"{root}/{name}/{FILE}")  # noqa: PTH116
            yield _run_in(root, name, (status.st_ino, status.st_size, status.st_mtime_ns))


@lru_cache(maxsize=_MOST_REMEMBERED)
def _run_in(root: Path, name: str, version: object) -> Found:
    """Read each version of a record once, since every experiment of a sweep looks at them all."""
    return root / name, Record.read(root / name)


def holds_last_weights(record: Record, job: Record) -> bool:
    """Tell whether the job's model arrives with the weights that this run ended or stopped at."""
    return (record.weights or {}).get("fingerprint") == job.fingerprint[identity.WEIGHTS]


def first_losses_agree(measured: Mapping[str, str], job: Record) -> bool:
    """Tell whether the first batch's losses agree. Another platform's, with other RNGs, passes."""
    own = job.first_loss
    if measured["platform"] != own["platform"] or measured["loss"] == own["loss"]:
        return True
    is_same_device = measured["device"] == own["device"]
    if is_same_device and "exact_on" in own and measured.get("exact_on") == own["exact_on"]:
        return False
    tolerance = 1e-2 if job.recipe["precision"] != "fp32" else 1e-5 if is_same_device else 1e-4
    return math.isclose(float(measured["loss"]), float(own["loss"]), rel_tol=tolerance)


def first_losses(record: Record, job: Record) -> str:
    """Describe how the first batch's losses differ."""
    return f"the first batch's loss ({record.first_loss['loss']} -> {job.first_loss['loss']})"


def _is_own(folder: Path, record: Record, job: Record) -> bool:
    """Tell whether the fingerprints agree, or would but for the steps that the model has made.

    A model holds an interrupted run's weights when a notebook's cell is run again. A fork takes
    its weights from its parent, whichever the model has.
    """
    weights = {identity.WEIGHTS: job.fingerprint[identity.WEIGHTS]}
    if record.name != job.name or record.fingerprint | weights != job.fingerprint:
        return False
    was_left = record.status != "finished" and holds_last_weights(record, job)
    is_same = record.fingerprint == job.fingerprint or bool(job.fork_step)
    return is_same or (was_left and bool(RunDirectory(folder).checkpoints.steps()))


def _differs_only_in_code(record: Record, job: Record) -> bool:
    """Tell whether the settings and the weights agree, and the first loss to its last bit."""

    def is_code(part: str) -> bool:
        values = record.fingerprint.get(part, ""), job.fingerprint.get(part, "")
        if part.startswith("recipe."):  # such as a schedule of the user's own
            return all(value.startswith(DIGEST) for value in values) and has_same_recipe
        is_object = part in (*identity.CODE_PARTS, *identity.DATA_PARTS, "val")
        return (is_object or part.startswith("callbacks[")) and all(values)

    neutral = {"compile": None, "activation_checkpointing": None}
    has_same_recipe = record.recipe | neutral == job.recipe | neutral
    differing = identity.differences(record.fingerprint, job.fingerprint)
    return record.first_loss["loss"] == job.first_loss["loss"] and all(map(is_code, differing))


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
