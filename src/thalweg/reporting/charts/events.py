"""The marks on a curve: skipped steps, those passed over, rollbacks, restarts and the fork."""

from collections.abc import Callable, Mapping

import numpy as np

from thalweg.reporting.charts.chart import GREEN, GREY, PINK, RED, Array, Events, Symbol
from thalweg.reporting.charts.downsampling import spread_out
from thalweg.reporting.family import Branch
from thalweg.reporting.run_data import RunData
from thalweg.runs import wording

Marks = list[tuple[int, str]]

_MOST_EVENTS = 300


def events_of(runs: Mapping[RunData, Branch]) -> list[Events]:
    """Mark those of all the runs together. A step that several share is marked once."""
    kinds: list[tuple[str, Symbol, str, Callable[[RunData, Branch], Marks]]] = [
        ("skipped step", "cross", RED, _skips),
        ("passed over", "ring", GREY, _passed_over),
        ("rollback", "back", PINK, _rollbacks),
        ("restart", "rule", GREY, _restarts),
        ("fork", "rule", GREEN, _fork),
    ]
    found, several = [], len(runs) > 1
    for name, symbol, colour, find in kinds:
        labelled = [
            (step, f"{run.label}: {note}" if several else note, (run.label,))
            for run, branch in runs.items()
            for step, note in find(run, branch)
        ]
        if labelled:
            x, notes, owners = zip(*labelled, strict=True)
            found.append(
                Events(name, np.array(x), symbol, colour, notes, owners if several else ())
            )
    return found


def _skips(run: RunData, branch: Branch) -> Marks:
    history, ranks = run.history, run.column("bad_rank")

    def why(row: int) -> str:
        if (phase := history["phase"][row]) is None:
            return "its batches had weight 0"
        rank = f", on rank {ranks[row]:.0f}" if np.isfinite(ranks[row]) else ""
        return f"non-finite in {wording.place(phase, history['culprit'][row])}{rank}"

    chosen = history["skipped"] & np.isnan(run.column("rolled_back_to")) & ~run.passed_over
    return _labelled(run, branch, chosen, why)


def _passed_over(run: RunData, branch: Branch) -> Marks:
    return _labelled(run, branch, run.passed_over, lambda row: "passed over, as skip_steps asks")


def _rollbacks(run: RunData, branch: Branch) -> Marks:
    targets = run.column("rolled_back_to")
    return _labelled(
        run, branch, np.isfinite(targets), lambda row: f"rolled back to step {targets[row]:.0f}"
    )


def _restarts(run: RunData, _: Branch) -> Marks:
    starts = run.record.starts[1:]
    return [(s["step"], f"step {s['step']}: restarted on {wording.machine(s)}") for s in starts]


def _fork(run: RunData, branch: Branch) -> Marks:
    """Mark the step, unless the curves branch there, which shows it."""
    parent = run.record.parent
    if parent is None or parent.step in (branch.start or None, *branch.splits):
        return []
    return [(parent.step, f"step {parent.step}: forked from {parent.id}")]


def _labelled(run: RunData, branch: Branch, chosen: Array, note: Callable[[int], str]) -> Marks:
    steps = run.history["step"]
    (rows,) = (chosen & (steps > branch.start)).nonzero()
    rows = rows[spread_out(steps[rows], _MOST_EVENTS)]
    return [(int(steps[row]), f"step {steps[row]}: {note(row)}") for row in rows.tolist()]
