"""Several runs side by side: opening them, grouping them by seed, and the tables of both."""

import csv
import io
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, cast

from thalweg.core.notices import as_cell
from thalweg.reporting import overview
from thalweg.reporting.abbreviation import abbreviated
from thalweg.reporting.ending import stop_reason
from thalweg.reporting.findings.verdict import verdict_on
from thalweg.reporting.labels import by_settings, run_labels
from thalweg.reporting.run_data import RunData
from thalweg.runs import wording
from thalweg.runs.finding import Findings
from thalweg.runs.part_names import FORK, differing_keys, worth_naming
from thalweg.runs.run import RunSource, as_run
from thalweg.runs.seed_groups import seed_groups, shared_settings, spread
from thalweg.runs.throughput import MEASURES, overall

Runs = RunSource | Iterable[RunSource]
Groups = dict[str, list[RunData]]

_SETTINGS = "Settings that differ"


@dataclass(frozen=True)
class Cell:
    """A value, which may be missing, and how the table shows it. `tone` is a verdict's."""

    value: Any
    text: str
    tone: str = ""

    @property
    def order(self) -> float | None:
        """The number to sort by, if it is one."""
        is_number = isinstance(self.value, int | float) and not isinstance(self.value, bool)
        return self.value if is_number else None

    @property
    def is_missing(self) -> bool:
        """Whether it sorts last, in either direction."""
        return self.value is None or (isinstance(self.value, float) and math.isnan(self.value))


@dataclass(frozen=True)
class Column:
    """A cell for each run. `group` is the heading that it shares with its neighbours."""

    group: str
    name: str
    cells: list[Cell]

    @cached_property
    def shown(self) -> list[str]:
        """The cells' texts, of which long ones are cut down to where they differ."""
        is_setting = self.group == _SETTINGS
        return abbreviated((cell.text for cell in self.cells), 40 if is_setting else 80)


def open_runs(run_or_runs: Runs) -> list[RunData]:
    """Open each run once, under a label that tells it from the others."""
    if isinstance(run_or_runs, Mapping):
        raise TypeError("Expected runs, got a dict. Pass its values; fit(name=) names a run.")
    is_many = isinstance(run_or_runs, Iterable) and not isinstance(run_or_runs, str)
    listed = cast(Iterable[object], run_or_runs) if is_many else [run_or_runs]
    runs = [RunData(run) for run in {run.path: run for run in map(as_run, listed)}.values()]
    if not runs:
        raise ValueError("Got an empty list of runs. Give at least one.")
    if len(runs) > 1:
        for run, label in zip(runs, run_labels(runs), strict=True):
            run.label = label
    return runs


def common_settings(runs: Sequence[RunData]) -> dict[str, Any]:
    """Return the settings that are the same in all of the runs."""
    tables = [overview.settings(run) for run in runs]
    differing = differing_keys(tables)
    return {name: value for name, value in tables[0].items() if name not in differing}


def differing_code(runs: Sequence[RunData]) -> list[str]:
    """Name the parts of the runs' identities that differ, and that no setting shows."""
    parts = differing_keys([run.record.fingerprint for run in runs])
    unseen = [name for name in parts if not name.startswith(("recipe.", "config.", "batch_size"))]
    unseen = [name for name in unseen if name != FORK]  # which has its own columns
    return worth_naming(unseen, (run.record.parameters for run in runs))


def table(runs: Sequence[RunData], checks_by_run: Sequence[Findings]) -> list[Column]:
    """Lay out the runs' differing settings, their results and their state."""
    columns = [
        Column("", "run", [_text(run.label) for run in runs]),
        *_parent_columns(runs),
        *_setting_columns([overview.settings(run) for run in runs]),
    ]
    results = [overview.results(run) for run in runs]
    for name in overview.headline(dict.fromkeys(name for result in results for name in result)):
        columns.append(Column("Results", name, [_number(result.get(name)) for result in results]))
    verdicts = map(verdict_on, runs, checks_by_run)
    state = {
        "verdict": [Cell(verdict.short, verdict.short, verdict.tone) for verdict in verdicts],
        "findings": [_number(len(checks)) for checks in checks_by_run],
        "status": [_text(run.status) for run in runs],
    }
    if any(reasons := [*map(stop_reason, runs)]):
        state["stopped early since"] = [_text(reason or None) for reason in reasons]
    if not all(exact := [not run.record.nondeterministic for run in runs]):
        state["exact"] = [Cell(is_exact, str(is_exact)) for is_exact in exact]
    state |= {
        "last step": [_number(run.steps) for run in runs],
        "seconds": [_number(run.seconds, 3) for run in runs],
        "id": [_text(run.id) for run in runs],
    }
    columns += [Column("State", name, cells) for name, cells in state.items()]
    measured = [overall(run.throughput) for run in runs]
    return columns + [
        Column("Throughput", name, [_number(values.get(name), 3) for values in measured])
        for name in MEASURES
        if any(name in values for values in measured)
    ]


def grouped_by_seed(runs: Sequence[RunData]) -> Groups:
    """Return the runs in labelled groups, or nothing if no two differ only by seed."""
    places = seed_groups([asdict(run.record) for run in runs])
    groups = [[runs[place] for place in group] for group in places]
    if len(groups) == len(runs):
        return {}
    names = [{run.record.name or "" for run in group} for group in groups]
    by_name = [found.pop() if len(found) == 1 else "" for found in names]
    several = [group for group in groups if len(group) > 1]
    # An unfinished run is a group of one with another group's settings, so it keeps its label.
    of_several = iter(by_settings([*map(_settings_of, several)]))
    mixed = [
        _label_of_seeds(g, next(of_several), len(several)) if g[1:] else g[0].label for g in groups
    ]
    by_setting = by_settings([*map(_settings_of, groups)])
    has_forks = any(run.record.parent for run in runs)
    for labels in (by_name, mixed, by_setting) if has_forks else (by_name, by_setting, mixed):
        if all(labels) and len(set(labels)) == len(groups):
            return dict(zip(labels, groups, strict=True))
    return {g[0].label + (f" and {len(g) - 1} more" if g[1:] else ""): g for g in groups}


def group_table(groups: Groups, *, for_csv: bool = False) -> list[Column]:
    """Lay out each group's settings, and the mean and standard deviation of its results."""
    columns = [
        Column("", "group", [_text(label) for label in groups]),
        Column("", "runs", [_number(len(group)) for group in groups.values()]),
        *_parent_columns([group[0] for group in groups.values()]),
        *_setting_columns([*map(_settings_of, groups.values())]),
    ]
    results = [[overview.results(run) for run in group] for group in groups.values()]
    heading = "Mean ± standard deviation"
    for name in overview.headline(dict.fromkeys(n for g in results for one in g for n in one)):
        spreads = [spread(result.get(name) for result in group) for group in results]
        cells = [Cell(s.mean, s.spelled(wording.number)) if s else _number(None) for s in spreads]
        columns.append(Column(heading, name, cells))
        if for_csv:
            columns.append(
                Column(heading, f"{name} std", [_number(s.std if s else None) for s in spreads])
            )
    columns.append(Column("State", "status", [_text(group[0].status) for group in groups.values()]))
    if for_csv:
        ids = [_text(" ".join(run.id for run in group)) for group in groups.values()]
        columns.append(Column("State", "ids", ids))
    return columns


def as_csv(columns: Sequence[Column]) -> str:
    """Write the table with its numbers in full."""
    text = io.StringIO()
    rows = zip(*(column.cells for column in columns), strict=True)
    writer = csv.writer(text)
    writer.writerow(as_cell(column.name) for column in columns)
    for row in rows:
        writer.writerow(
            as_cell(c.text) if isinstance(c.value, str | list) else c.value for c in row
        )
    return f"\ufeff{text.getvalue()}"  # without the byte order mark, Excel does not assume UTF-8


def _text(value: str | None) -> Cell:
    return Cell(value, "–" if value is None else value)


def _count(value: int | None) -> Cell:
    return Cell(value, "–" if value is None else f"{value:,}")


def _number(value: float | None, figures: int = 4) -> Cell:
    return Cell(value, "–" if value is None else wording.number(value, figures))


def _settings_of(group: Sequence[RunData]) -> dict[str, Any]:
    return shared_settings([overview.settings(run) for run in group])


def _setting_columns(tables: Sequence[Mapping[str, Any]]) -> list[Column]:
    return [
        Column(_SETTINGS, name, [Cell(t.get(name), overview.spelled(t.get(name))) for t in tables])
        for name in differing_keys(tables)
    ]


def _parent_columns(runs: Sequence[RunData]) -> list[Column]:
    parents = [run.record.parent for run in runs]
    if not any(parents):
        return []
    return [
        Column("Fork of", "parent", [_text(p.id if p else None) for p in parents]),
        Column("Fork of", "fork step", [_count(p.step if p else None) for p in parents]),
    ]


def _label_of_seeds(group: Sequence[RunData], settings: str, count: int) -> str:
    if parent := group[0].record.parent:
        return ", ".join(filter(None, (f"forks at {parent.step:,}", settings)))
    return settings if count > 1 else "mean"
