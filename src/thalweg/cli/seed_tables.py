"""Printing the runs that differ only by seed as groups, with mean and standard deviation."""

import math
from collections.abc import Sequence
from typing import Any

from thalweg.cli import query
from thalweg.cli.run_summary import (
    FORK_FACTS,
    RunSummary,
    metrics_of,
    record_of,
    settings_of,
    throughput_of,
)
from thalweg.cli.text import heading, print_table, spelled
from thalweg.runs.listing import is_main_result
from thalweg.runs.part_names import differing_keys
from thalweg.runs.seed_groups import Spread, is_seed, seed_groups, shared_settings, spread

Group = Sequence[RunSummary]

_FACTS = ("name", "model", "parameters", "batch_size")


def groups_of(
    runs: Sequence[RunSummary], asked: Sequence[str] = (), *, reverse: bool = False
) -> list[Group]:
    """Group runs. If the last field `asked` is a result, its means give the order."""
    groups = [[runs[n] for n in places] for places in seed_groups([*map(record_of, runs)])]
    means = [_spreads(group).get(asked[-1]) if asked else None for group in groups]
    if not any(means):
        return [*groups]
    rows: list[query.Fields] = [
        {"group": group, "mean": _json_number(found.mean) if found else None}
        for group, found in zip(groups, means, strict=True)
    ]
    return [row["group"] for row in query.order(rows, "mean", reverse=reverse)]


def print_groups(groups: Sequence[Group], asked: Sequence[str], *, with_ids: bool) -> None:
    """Print a row for each group, with the settings that tell them apart."""
    rows = [_cells(group) for group in groups]
    readable = [group for group in groups if group[0]["status"] != "unreadable"]
    settings = differing_keys([_shared(group) for group in readable])
    metrics = sorted({name for group in readable for name in _spreads(group)})
    results = [*filter(is_main_result, metrics), *(name for name in asked if name in metrics)]
    first = ["runs", "seeds", "status"] if with_ids else ["runs", "seeds"]
    first += FORK_FACTS if any(group[0]["parent"] for group in groups) else ()
    columns = [*dict.fromkeys([*first, *settings, *results, "ids" if with_ids else "first id"])]
    cells = [[row.get(name, "-") for name in columns] for row in rows]
    print_table([[heading(name) for name in columns], *cells])


def print_difference(groups: Sequence[Group]) -> None:
    """Print a column for each group, with the settings that differ and all the results."""
    sides = [_cells(group) for group in groups]
    metrics = dict.fromkeys(name for g in groups for run in g for name in metrics_of(run))
    results = [name for name in metrics if name.startswith(("train/", "val/"))]
    names = ["runs", "seeds", "status", *differing_keys([*map(_shared, groups)]), *results]
    rows = [[name, *(side.get(name, "-") for side in sides)] for name in names]
    print_table([["", *(side["first id"] for side in sides)], *rows])


def as_json(group: Group) -> dict[str, Any]:
    """Describe a group in JSON's types."""
    return {
        "ids": [run["id"] for run in group],
        "seeds": _seeds(group),
        "status": group[0]["status"],
        "settings": _shared(group),
        "summary": {
            name: {"mean": _json_number(found.mean), "std": _json_number(found.std)}
            for name, found in _spreads(group).items()
        },
    }


def _cells(group: Group) -> dict[str, str]:
    return {
        **{name: spelled(value) for name, value in _shared(group).items()},
        **{name: found.spelled(spelled) for name, found in _spreads(group).items()},
        "runs": str(len(group)),
        "seeds": ",".join(sorted(map(spelled, _seeds(group)), key=lambda text: (len(text), text))),
        "status": group[0]["status"],
        "ids": " ".join(run["id"] for run in group),
        "first id": group[0]["id"],
    }


def _shared(group: Group) -> dict[str, Any]:
    tables = [{name: run[name] for name in _FACTS} | settings_of(run) for run in group]
    origin = {name: group[0][name] for name in FORK_FACTS if group[0][name] is not None}
    return origin | shared_settings(tables)


def _seeds(group: Group) -> list[Any]:
    """Return each run's value of the first seed that varies, or else of the recipe's."""
    tables = [settings_of(run) for run in group]
    name = next(filter(is_seed, differing_keys(tables)), "recipe.seed")
    return [table.get(name) for table in tables]


def _spreads(group: Group) -> dict[str, Spread]:
    tables = [throughput_of(run) | metrics_of(run) for run in group]
    names = dict.fromkeys(name for table in tables for name in table)
    found = {name: spread(table.get(name) for table in tables) for name in names}
    return {name: value for name, value in found.items() if value}


def _json_number(value: float | None) -> float | str | None:
    """Spell a number that is not finite as `run.json` does."""
    return value if value is None or math.isfinite(value) else str(value)
