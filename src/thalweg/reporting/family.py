"""How runs are related by forking: where their curves branch, and who a run's relatives are."""

import math
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from thalweg.reporting.run_data import RunData
from thalweg.runs import remote
from thalweg.runs.lookup import records_in
from thalweg.runs.record import FILE, Record
from thalweg.runs.remote.store import StoreError
from thalweg.runs.run import as_run

_MOST_DRAWN = 5  # forks, which with their parent have a colour each
_MOST_LISTED = 20
_DAMAGE = (OSError, ValueError, TypeError, LookupError, AttributeError)


@dataclass(frozen=True)
class Branch:
    """The part of a run's curves that no other run of the chart draws.

    Attributes:
        start: The last step that it leaves to another run, or 0.
        splits: The steps after which the curves of others leave it.
        family: The runs whose curves are joined to it, which must all be smoothed alike.
    """

    start: int = 0
    splits: tuple[int, ...] = ()
    family: tuple[RunData, ...] = ()


@dataclass(frozen=True)
class Relative:
    """A run's parent, or one of its forks.

    Attributes:
        step: The last step that the two share.
        run: None if it is not opened, and `absence` then says why.
    """

    id: str
    step: int
    run: RunData | None = None
    absence: str = ""


def branches(runs: Sequence[RunData]) -> dict[RunData, Branch]:
    """Give each stretch of steps that several runs share to one of them, an ancestor if any."""
    lineages = {run: _lineage(run, runs) for run in runs}
    # Of siblings, the one that forks last holds all of the stem that the others need.
    ordered = sorted(runs, key=lambda run: (len(lineages[run]), -run.record.fork_step))
    starts: dict[RunData, int] = {}
    trunks: dict[RunData, RunData] = {}
    roots = {run: run for run in runs}
    for place, run in enumerate(ordered):
        for other in ordered[:place] if run.record.parent else ():
            ours, theirs = lineages[run], lineages[other]
            common = (min(ours[name], theirs[name]) for name in ours.keys() & theirs.keys())
            step = int(min(max(common, default=0), run.record.fork_step))
            if step > starts.get(run, 0) and _share_losses(run, other, step):
                starts[run], trunks[run], roots[run] = step, other, roots[other]
    return {
        run: Branch(
            starts.get(run, 0),
            tuple(sorted({starts[fork] for fork, trunk in trunks.items() if trunk is run})),
            tuple(other for other in runs if roots[other] is roots[run]),
        )
        for run in runs
    }


def parent_of(run: RunData) -> Relative | None:
    """Return a fork's parent, which is opened if it is still in the same root."""
    if (parent := run.record.parent) is None:
        return None
    if (folder := _beside(run.path, parent.id)) is None:
        return Relative(parent.id, parent.step, absence="It is not in this run's root.")
    return _opened(folder, parent.step, run)


def forks_of(run: RunData) -> tuple[list[Relative], int]:
    """Return the newest forks in the run's root by step, and the number of those left out."""
    with suppress(StoreError):  # the forks that are cached here will do
        remote.list_runs(run.path.parent)
    found = [
        (record.last_started, folder, record.fork_step)
        for folder, record in records_in(run.path.parent)
        if record.parent and record.parent.id == run.id and folder != run.path
    ]
    listed: list[Relative] = []
    for _, folder, step in sorted(found, reverse=True)[:_MOST_LISTED]:
        has_room = sum(fork.run is not None for fork in listed) < _MOST_DRAWN
        older = Relative(folder.name, step, absence="It is not drawn, since there are newer ones.")
        listed.append(_opened(folder, step, run) if has_room else older)
    return sorted(listed, key=lambda fork: (fork.step, fork.id)), len(found) - len(listed)


def _opened(folder: Path, step: int, run: RunData) -> Relative:
    try:
        # All that the page uses is read here, so that damage costs only this line.
        with warnings.catch_warnings(action="ignore"):
            other = RunData(as_run(folder))
            _ = other.summary, other.throughput, other.history
        is_related, is_readable = _share_losses(run, other, step), not other.history_error
    except _DAMAGE:
        is_readable = False
    if not is_readable:
        return Relative(folder.name, step, absence="It cannot be read.")
    if not is_related:
        absence = "Its losses up to there are not this run's, so one of them was trained anew."
        return Relative(folder.name, step, absence=absence)
    return Relative(folder.name, step, other)


def _lineage(run: RunData, among: Sequence[RunData]) -> dict[str, float]:
    """Return by id the last step that a run shares with itself and with each known ancestor."""
    found, last = {run.id: math.inf}, math.inf
    folder, parent = run.path, run.record.parent
    while parent and parent.id not in found:
        name = parent.id
        found[name] = last = min(last, parent.step)
        parent = None
        if listed := next((other for other in among if other.id == name), None):
            folder, parent = listed.path, listed.record.parent
        elif beside := _beside(folder, name):
            with suppress(*_DAMAGE):
                parent = Record.read(beside).parent
    return found


def _beside(folder: Path, name: str) -> Path | None:
    """Return the run of this id in the same root. An id that is a path leads nowhere."""
    other = folder.parent / name
    with suppress(OSError):
        if other.name == name != "..":
            remote.update(other)
            return other if (other / FILE).is_file() else None
    return None


def _share_losses(first: RunData, second: RunData, step: int) -> bool:
    """Tell whether two runs have the same losses up to `step`. An id may have been reused."""
    steps, *rows = np.intersect1d(
        first.history["step"], second.history["step"], assume_unique=True, return_indices=True
    )
    ours, theirs = (
        run.column("train/loss")[own[steps <= step]]
        for run, own in zip((first, second), rows, strict=True)
    )
    return min(first.steps, second.steps) >= step and np.array_equal(ours, theirs, equal_nan=True)
