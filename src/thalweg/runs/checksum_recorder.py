"""Which of a run's files have checksums at each moment of its training.

Snapshots and the base keep their own entries in step with their writes. All here needs the lock.
"""

from pathlib import Path

from thalweg.runs import throughput
from thalweg.runs.directory import RunDirectory
from thalweg.runs.media import MediaFiles
from thalweg.runs.record import Record
from thalweg.runs.snapshots import NAMED


def before_cutting_back(directory: RunDirectory, step: int, *, keeps_inputs: bool) -> None:
    """Unlist the files that a start from `step` changes. Those that are damaged stay named."""
    checksums, media = directory.checksums, MediaFiles(directory.path).path
    of_steps = [*_growing(directory), directory.layers, directory.path / throughput.FILE]
    steps = {p: _media_step(p) for p in checksums.paths() if p.is_relative_to(media)}
    anew = [path for path in steps if steps[path] > step]
    anew += ([] if step else of_steps) + ([] if keeps_inputs else [directory.inputs])
    checksums.drop(anew)
    # A callback may save this step's media again.
    checksums.release([*of_steps, directory.inputs, *(p for p in steps if steps[p] == step)])


def after_cutting_back(directory: RunDirectory, record: Record, step: int) -> None:
    """List what has no entry, such as the files of an earlier release or of a fork's parent."""
    checksums = directory.checksums
    is_new = checksums.start()
    checksums.add(path for own, path in directory.snapshots.paths().items() if own <= step)
    checksums.add([directory.snapshots.folder / NAMED])
    checksums.add(path for path in _media(directory) if _media_step(path) < step)
    flush(directory)
    if is_new:  # only now, since from here on a missing index is damage
        record.write(directory.path, has_checksums=True)


def flush(directory: RunDirectory) -> None:
    """Put the growing files on the disk, and store the checksums so far."""
    directory.checksums.extend(_growing(directory))
    directory.checksums.save()


def close(directory: RunDirectory, *, is_finished: bool) -> None:
    """List all that stays as it is until the next start."""
    checksums = directory.checksums
    checksums.extend([*_growing(directory), directory.path / throughput.FILE], grows=False)
    checksums.add([directory.layers, directory.inputs, *_media(directory)])
    if is_finished:  # before that it can be huge, and a process that must stop has little time
        checksums.add([directory.base.path])
    checksums.save()


def _growing(directory: RunDirectory) -> list[Path]:
    """Return the files that each step appends to and a resume cuts back. A run may lack any."""
    return [directory.metrics, directory.digests, directory.samples]


def _media(directory: RunDirectory) -> list[Path]:
    return MediaFiles(directory.path).all_files()


def _media_step(path: Path) -> int:
    """Return -1 for the file with a folder's name, which is written once."""
    return int(path.stem) if path.stem.isdecimal() else -1
