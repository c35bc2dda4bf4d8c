"""What a chart or a table calls each of several runs."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from thalweg.reporting import overview
from thalweg.reporting.abbreviation import abbreviated
from thalweg.reporting.run_data import RunData
from thalweg.runs.part_names import differing_keys
from thalweg.runs.seed_groups import is_seed

_LONGEST_LABEL = 80
_LONGEST_VALUE = 24
_LONGEST_CHANGES = 36  # beyond this, a fork's label has only what tells it from other forks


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
    pairs: list[list[str]] = [[] for _ in tables]
    for name in _swept(tables):
        short, texts = _short(name, tables), (overview.spelled(table.get(name)) for table in tables)
        for own, text in zip(pairs, abbreviated(texts, _LONGEST_VALUE), strict=True):
            own.append(f"{short}={text}")
    labels = map(", ".join, pairs)
    return [label if len(label) <= _LONGEST_LABEL else "" for label in labels]


def in_sweep_order(runs: Sequence[RunData]) -> list[RunData]:
    """Sort runs by the settings that tell them apart, unless they have names or are a family."""
    names = {run.record.name for run in runs} - {None}
    if len(names) == len(runs) or any(run.record.parent for run in runs):
        return list(runs)
    tables = {run: overview.settings(run) for run in runs}
    swept = _swept([*tables.values()])
    return sorted(runs, key=lambda run: [_order(tables[run].get(name)) for name in swept])


def changed_settings(fork: RunData, parent: RunData) -> list[str]:
    """Spell each of a fork's settings that is not its parent's."""
    tables = overview.settings(fork), overview.settings(parent)
    return [
        f"{_short(name, tables)}={overview.spelled(tables[0].get(name))}"
        for name in differing_keys(tables)
    ]


def _swept(tables: Sequence[Mapping[str, Any]]) -> list[str]:
    """Choose as few settings as tell the tables apart, and those that a user would have varied."""

    def rank(name: str) -> tuple[bool, bool, bool, int]:
        texts = {overview.spelled(table.get(name)) for table in tables}
        # The number of parameters follows from a setting, as a long text such as a path often does.
        is_long = max(map(len, texts)) > _LONGEST_VALUE
        return name == "parameters", is_long, is_seed(name), -len(texts)

    def count(names: Sequence[str]) -> int:
        return len({repr([table.get(name) for name in names]) for table in tables})

    chosen: list[str] = []
    for name in sorted(differing_keys(tables), key=rank):
        if count([*chosen, name]) > count(chosen):
            chosen.append(name)
    for name in chosen[::-1]:  # which a later one may have made needless
        if count(rest := [other for other in chosen if other != name]) == count(chosen):
            chosen = rest
    return sorted(chosen, key=is_seed)


def _order(value: Any) -> list[tuple[float, str]]:
    """Sort None first, and numbers by size, also within a text or a list."""
    if isinstance(value, int | float):
        return [(value, "")]
    parts = re.findall(r"(\d+(?:\.\d+)?(?:e-?\d+)?)|(\D+)", "" if value is None else str(value))
    return [(float(number) if number else math.inf, text) for number, text in parts]


def _short(name: str, tables: Sequence[Mapping[str, Any]]) -> str:
    """Drop "config.", unless the recipe has a differing setting of that name."""
    short = name.removeprefix("config.")
    return name if short in differing_keys(tables) else short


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
            change = changes if len(changes) <= _LONGEST_CHANGES else change
        label = ", ".join(filter(None, (f"fork at {run.record.fork_step:,}", change)))
        labels[run] = name if (name := run.record.name) and names.count(name) == 1 else label
    found = [labels[run] for run in runs]
    return [labels[run] if found.count(labels[run]) == 1 else run.id for run in runs]
