"""Checking a run's files, and dropping those that its results do not need."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from thalweg.core import files, tensor_files
from thalweg.core.checks import known_name
from thalweg.runs import checked_json, checksums, remote
from thalweg.runs.directory import RunDirectory
from thalweg.runs.inputs import Inputs
from thalweg.runs.layers import load_layer_stats
from thalweg.runs.record import FILE, Record
from thalweg.runs.snapshots import NAMED
from thalweg.runs.step_digests import digests_of

KINDS = ("checkpoints", "snapshots")


class StillNeededError(ValueError):
    """The run could not be finished, or mended, without the files to be dropped."""


def damage(folder: Path) -> list[str]:
    """Name each of the run's files that is damaged or missing. Nothing is written or locked."""
    if copy := remote.copy_of(folder):  # it is the store's files that count
        with copy.downloaded_afresh() as fresh:
            return [problem.replace(str(fresh), copy.log.url) for problem in _damage(fresh)]
    before = checked_json.read(folder / FILE)
    problems = _damage(folder)
    # If the run has started or finished meanwhile, it was checked against an outdated record.
    return _damage(folder) if problems and checked_json.read(folder / FILE) != before else problems


def clean(folder: Path, kinds: Sequence[str], *, force: bool = False) -> int:
    """Drop a run's "checkpoints", its "snapshots" or both, and return the bytes freed.

    Raises:
        RunBusyError: A process is training the run. `force` does not change this.
        StillNeededError: The run is unfinished or its final weights are damaged, without `force`.
    """
    targets = [folder / known_name("kind of file", kind, KINDS) for kind in kinds]
    directory = RunDirectory(folder)
    record = _record(folder)  # before the lock, which would leave a file in a folder that is no run
    # And before the lease, which would void the steps of a machine that is only cut off.
    if not force and remote.url_of(folder):
        _require_finished(record)
    with directory.locked():
        record = _record(folder)
        if not force:
            _require_finished(record)
            if problem := directory.weights_damage(record):
                raise StillNeededError(f"{problem}, and only a checkpoint can restore it.")
        changing = [*targets, directory.base.path, directory.checksums.path]
        before = sum(size_in_run(folder, path) for path in changing)
        if directory.snapshots.folder in targets:
            directory.snapshots.forget()
        for path in filter(Path.exists, targets):
            # A link leads to scratch space, say, which may hold more than this run.
            own = [*path.glob("step-*"), *path.glob(NAMED)]
            for entry in own if path.is_symlink() else [path]:
                files.remove(entry)
        directory.base.prune()
        if record.status == "finished":
            directory.checksums.add([directory.base.path])
            directory.checksums.save()
        files.remove_partial(folder)
    return before - sum(size_in_run(folder, path) for path in changing)


def size_of(path: Path) -> int:
    """Return the bytes of a file, or of the files under a folder."""
    return sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())


def size_in_run(run: Path, path: Path) -> int:
    """Return `size_of(path)`, plus the bytes under it that are only in the run's store."""
    return size_of(path) + remote.unfetched_bytes(run, path)


def _damage(folder: Path) -> list[str]:
    directory, record = RunDirectory(folder), None
    problems: list[str] = []
    try:
        record = _record(folder)
        problems += filter(None, [checked_json.damage(folder / FILE)])
    except (OSError, ValueError) as error:
        problems.append(str(error))
    finished = record if record and record.status == "finished" else None
    checks = _weights(directory, finished), _checkpoints(directory), _snapshots(directory)
    others = _base(directory), _side_files(directory), _metrics(directory.metrics, finished)
    for check in (*checks, *others, _evidence(directory, finished), _listed(directory, problems)):
        try:
            problems += check
        except (OSError, ValueError) as error:
            problems.append(str(error))
    return list(dict.fromkeys(problems))


def _require_finished(record: Record) -> None:
    if record.status != "finished":
        raise StillNeededError("It is unfinished, and would have to start over.")


def _record(folder: Path) -> Record:
    if (record := RunDirectory(folder).record()) is None:
        raise ValueError(f"{folder / FILE} is missing.")
    return record


def _listed(directory: RunDirectory, known: Sequence[str]) -> Iterator[str]:
    """Yield the files that fail their checksums, unless a `known` problem says as much."""
    for path, problem in checksums.damaged_files(directory.path).items():
        # A base counts as lost only if a file needs it, which its own check finds out.
        if path == directory.base.path and (not path.exists() or directory.base.damage()):
            continue
        if not any(other.startswith(f"{path} is ") for other in known):
            yield problem


def _weights(directory: RunDirectory, finished: Record | None) -> Iterator[str]:
    if finished and (problem := directory.weights_damage(finished)):
        yield problem


def _checkpoints(directory: RunDirectory) -> Iterator[str]:
    checkpoints = directory.checkpoints
    for step in checkpoints.steps():
        # A run that is training drops its old checkpoints, which is no damage.
        try:
            problem = checkpoints.manifest_damage(step) or checkpoints.damage(step)
        except OSError as error:
            problem = str(error)
        if problem and step in checkpoints.steps():
            yield problem


def _snapshots(directory: RunDirectory) -> Iterator[str]:
    for path in directory.snapshots.paths().values():
        try:
            tensor_files.load(path)
        except (OSError, ValueError) as error:
            if path.exists():
                yield str(error)


def _base(directory: RunDirectory) -> Iterator[str]:
    """Yield the first problem only, since all snapshots would have it."""
    if problem := directory.base.damage():
        yield problem


def _side_files(directory: RunDirectory) -> Iterator[str]:
    for read in (directory.snapshots.named, lambda: load_layer_stats(directory.layers)):
        try:
            read()
        except (OSError, ValueError) as error:
            yield str(error)


def _evidence(directory: RunDirectory, finished: Record | None) -> Iterator[str]:
    if finished and (evidence := finished.evidence):
        if Inputs.read(directory.inputs, evidence.inputs_size) is None:
            yield f"{directory.inputs} is missing or damaged"
        if not any(digests_of(directory.digests, evidence.steps)):
            yield f"{directory.digests} is missing or has lost its end"


def _metrics(path: Path, finished: Record | None) -> Iterator[str]:
    """Yield the first problem only, since one lost block would give thousands."""
    if not path.is_file():
        if finished:
            yield f"{path} is missing"
        return
    last = 0
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if not line.endswith(b"\n") and not finished:
                return  # being written, or cut by a kill: a resume drops it
            try:
                row = json.loads(line)
                step = int(row["step"])
            except (ValueError, KeyError, TypeError, OverflowError):
                yield f"Line {number} of {path} is damaged"
                return
            # A validation's row repeats the step before it.
            if step != last + ("train/loss" in row):
                yield f"Line {number} of {path} has step {step} after step {last}"
                return
            last = step
    if finished:
        may_be_shorter = finished.stop_reason or finished.recipe.get("early_stopping")
        planned = None if may_be_shorter else finished.planned_steps
        if last < (planned or 1):
            yield f"{path} has lost its end: it stops at step {last}"
