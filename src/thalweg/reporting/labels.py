"""What a chart or a table calls each of several runs."""

from collections.abc import Mapping, Sequence
from typing import Any

from thalweg.reporting import overview
from thalweg.reporting.run_data import RunData
from thalweg.runs.part_names import differing_keys

_LONGEST_LABEL = 36


def run_labels(runs: Sequence[RunData]) -> list[str]:
    """Choose the first of names, forks, differing settings, ids and paths that tells them apart."""
    for labels in (
        [run.record.name or "" for run in runs],
        _by_family(runs),
        by_settings([overview.settings(run) for run in runs]),
        [run.id for run in runs],
    ):
        if all(labels) and len(set(labels)) == len(runs):
            return labels
    return [str(run.path) for run in runs]


def by_settings(tables: Sequence[Mapping[str, Any]]) -> list[str]:
    """Label each table by as few of its settings as will do, or by "" if that is too long."""
    labels: list[tuple[str, ...]] = [()] * len(tables)
    columns = [(name, [table.get(name) for table in tables]) for name in differing_keys(tables)]
    # The most varied setting first, and then only those that part some runs that are still alike.
    for name, values in sorted(columns, key=lambda column: -len(set(map(repr, column[1])))):
        longer = [(*label, _pair(name, value)) for label, value in zip(labels, values, strict=True)]
        if len(set(longer)) > len(set(labels)):
            labels = longer
    return [label if len(label) <= _LONGEST_LABEL else "" for label in map(", ".join, labels)]


def changed_settings(fork: RunData, parent: RunData) -> list[str]:
    """Spell each of a fork's settings that is not its parent's."""
    tables = overview.settings(fork), overview.settings(parent)
    return [_pair(name, tables[0].get(name)) for name in differing_keys(tables)]


def _pair(name: str, value: Any) -> str:
    return f"{name.removeprefix('config.')}={overview.spelled(value)}"


def _by_family(runs: Sequence[RunData]) -> list[str]:
    """Label each fork by its step and its changes, and the other runs among themselves."""
    forks = [run for run in runs if run.record.parent]
    if not forks:
        return [""] * len(runs)
    by_id, names = {run.id: run for run in runs}, [run.record.name for run in runs]
    parents = {run: by_id.get(run.record.parent.id) for run in runs if run.record.parent}
    originals = [run for run in runs if run not in parents]
    if len(originals) == 1:
        (run,) = originals
        labels = {run: run.record.name or ("parent" if run in parents.values() else run.id)}
    else:
        labels = dict(zip(originals, run_labels(originals), strict=True))
    apart = by_settings([overview.settings(run) for run in forks])
    for run, change in zip(forks, apart, strict=True):
        if parent := parents[run]:
            changes = ", ".join(changed_settings(run, parent))
            change = changes if len(changes) <= _LONGEST_LABEL else change
        label = ", ".join(filter(None, (f"fork at {run.record.fork_step:,}", change)))
        labels[run] = name if (name := run.record.name) and names.count(name) == 1 else label
    found = [labels[run] for run in runs]
    return [labels[run] if found.count(labels[run]) == 1 else run.id for run in runs]
