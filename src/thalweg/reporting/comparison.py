"""Several runs side by side: what to call each, and a table of how they differ."""

import csv
import io
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

from thalweg.core.notices import printable
from thalweg.reporting import overview, wording
from thalweg.reporting.findings import CheckResults
from thalweg.reporting.run_data import RunData
from thalweg.runs.part_names import differing_keys, worth_naming
from thalweg.runs.run import RunSource, as_run

Runs = RunSource | Iterable[RunSource]

_LONGEST_LABEL = 36


@dataclass(frozen=True)
class Cell:
    """A value, which may be missing, and how the table shows it."""

    value: Any
    text: str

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
        for run, label in zip(runs, _labels(runs), strict=True):
            run.label = label
    return runs


def differing_settings(runs: Sequence[RunData]) -> dict[str, list[Any]]:
    """Return each run's value of the settings that are not the same in all of them."""
    tables = [overview.settings(run) for run in runs]
    return {name: [table.get(name) for table in tables] for name in differing_keys(tables)}


def differing_code(runs: Sequence[RunData]) -> list[str]:
    """Name the parts of the runs' identities that differ, and that no setting shows."""
    parts = differing_keys([run.record.fingerprint for run in runs])
    unseen = [name for name in parts if not name.startswith(("recipe.", "config.", "batch_size"))]
    return worth_naming(unseen, (run.record.parameters for run in runs))


def table(runs: Sequence[RunData], checks_by_run: Sequence[CheckResults]) -> list[Column]:
    """Lay out the runs' differing settings, their results and their state."""
    columns = [Column("", "run", [Cell(run.label, run.label) for run in runs])]
    for name, values in differing_settings(runs).items():
        cells = [Cell(value, overview.spelled(value)) for value in values]
        columns.append(Column("Settings that differ", name, cells))
    results = [overview.results(run) for run in runs]
    for name in overview.headline(dict.fromkeys(name for result in results for name in result)):
        columns.append(Column("Results", name, [_figure(result.get(name)) for result in results]))
    state = {
        "findings": [_figure(len(checks.findings)) for checks in checks_by_run],
        "status": [Cell(run.status, run.status) for run in runs],
        "last step": [_figure(run.steps) for run in runs],
        "seconds": [_figure(run.seconds, 3) for run in runs],
        "id": [Cell(run.id, run.id) for run in runs],
    }
    return columns + [Column("State", name, cells) for name, cells in state.items()]


def as_csv(columns: Sequence[Column]) -> str:
    """Write the table with its numbers in full."""
    text = io.StringIO()
    rows = zip(*(column.cells for column in columns), strict=True)
    writer = csv.writer(text)
    writer.writerow(_as_text(column.name) for column in columns)
    for row in rows:
        writer.writerow(
            _as_text(c.text) if isinstance(c.value, str | list) else c.value for c in row
        )
    return text.getvalue()


def _figure(value: float | None, figures: int = 4) -> Cell:
    return Cell(value, "–" if value is None else wording.number(value, figures))


def _as_text(text: str) -> str:
    """Keep a spreadsheet from taking text for a formula."""
    text = printable(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def _labels(runs: Sequence[RunData]) -> list[str]:
    """Choose the first of names, differing settings, ids and paths that tells the runs apart."""
    by_settings: list[tuple[str, ...]] = [()] * len(runs)
    columns = differing_settings(runs).items()
    # The most varied setting first, and then only those that part some runs that are still alike.
    for name, values in sorted(columns, key=lambda column: -len(set(map(repr, column[1])))):
        pairs = (f"{name.removeprefix('config.')}={overview.spelled(value)}" for value in values)
        longer = [(*label, pair) for label, pair in zip(by_settings, pairs, strict=True)]
        if len(set(longer)) > len(set(by_settings)):
            by_settings = longer
    for labels in (
        [run.record.name or "" for run in runs],
        [label if len(label) <= _LONGEST_LABEL else "" for label in map(", ".join, by_settings)],
        [run.id for run in runs],
    ):
        if all(labels) and len(set(labels)) == len(runs):
            return labels
    return [str(run.path) for run in runs]
