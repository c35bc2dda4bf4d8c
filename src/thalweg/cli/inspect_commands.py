"""`thalweg runs`, `show` and `diff`."""

from collections.abc import Sequence
from pathlib import Path

from thalweg.cli import query, seed_tables
from thalweg.cli.run_summary import (
    FORK_FACTS,
    RunSummary,
    facts_of,
    forks_of,
    metrics_of,
    settings_of,
    summarize,
    throughput_of,
)
from thalweg.cli.selection import runs_in, shown_root
from thalweg.cli.text import heading, print_json, print_line, print_table, spelled
from thalweg.core.notices import logger
from thalweg.core.units import format_bytes
from thalweg.runs import remote
from thalweg.runs.listing import is_main_result
from thalweg.runs.part_names import FORK, differing_keys, worth_naming

_FIGURES = 4  # significant ones, of a metric in a table


def list_runs(
    root: str, *, sort: str, reverse: bool, filters: Sequence[str], group: bool, as_json: bool
) -> None:
    """Print a row for each run, with the settings that tell them apart, and for each group."""
    runs = {run["path"]: run for run in map(summarize, runs_in(root))}
    rows: list[query.Fields] = [
        throughput_of(r) | metrics_of(r) | settings_of(r) | facts_of(r) for r in runs.values()
    ]
    asked = []
    if names := {name for row in rows for name in row}:
        for text in filters:
            name, holds = query.condition(text, names)
            rows = list(filter(holds, rows))
            asked.append(name)
        asked.append(query.field_named(sort, names))
        rows = query.order(rows, asked[-1], reverse=reverse)

    shown = [runs[row["path"]] for row in rows]
    groups = seed_tables.groups_of(shown, asked, reverse=reverse)
    if as_json:
        print_json([seed_tables.as_json(found) for found in groups] if group else shown)
    elif not shown:
        logger.info(f"No run in {shown_root(root)}{' passes the filters' if runs else ''}.")
    elif group:
        seed_tables.print_groups(groups, asked, with_ids=True)
    else:
        readable = [run for run in shown if run["status"] != "unreadable"]
        metrics = sorted({name for run in readable for name in metrics_of(run)})
        results = [*filter(is_main_result, metrics)]
        settings = differing_keys([settings_of(run) for run in readable])
        origin = FORK_FACTS if any(run["parent"] for run in shown) else ()
        columns = [*dict.fromkeys(["id", "status", "step", *origin, *settings, *results, *asked])]
        cells = [
            [spelled(row.get(name), _FIGURES if name in metrics else None) for name in columns]
            for row in rows
        ]
        print_table([[heading(name) for name in columns], *cells])
        if several := [found for found in groups if len(found) > 1]:
            print_line("")
            print_line("Runs that differ only by seed, with mean ± standard deviation:")
            seed_tables.print_groups(several, asked, with_ids=False)
    for run in shown:
        if run["status"] == "unreadable":
            logger.info(run["error"])


def show_run(folder: Path, *, as_json: bool) -> None:
    """Print all that a run's record says, and its forks in the same root."""
    run = _readable(folder)
    if as_json:
        print_json(run)
        return
    rows = []
    for section in (facts_of(run), settings_of(run), metrics_of(run), _throughput(run)):
        rows += [[name, spelled(value)] for name, value in section.items() if value is not None]
        rows += [["", ""]] if section else []
    remote.list_runs(folder.parent)
    forks = [["fork", f"{name}, after step {step}"] for step, name in forks_of(folder)]
    print_table(rows + forks if forks else rows[:-1])


def diff_runs(first: Path, second: Path) -> None:
    """Print the settings, the parts of the identity and the results that differ, and since when."""
    runs = _readable(first), _readable(second)
    facts = ("name", "status", "model", "parameters", "batch_size", "step", *FORK_FACTS)
    rows = []
    for sides in (
        [{name: run[name] for name in facts} | settings_of(run) for run in runs],
        [{n: value for n, value in metrics_of(run).items() if "/" in n} for run in runs],
    ):
        rows += [[n, *(spelled(side.get(n)) for side in sides)] for n in differing_keys(sides)]
    parts = differing_keys([run["fingerprint"] for run in runs])
    parts = worth_naming(parts, (run["parameters"] for run in runs))
    listed = [row[0] for row in rows if row[0] != "model"] + [FORK]
    parts = [part for part in parts if not any(f"{n}.".startswith(f"{part}.") for n in listed)]
    if rows:
        print_table([["", *(run["id"] for run in runs)], *rows])
    if parts:
        print_line(f"Their fingerprints differ in: {', '.join(parts)}.")
    if not rows and not parts:
        print_line("They have the same settings, fingerprint and results.")
    print_line(_where_they_part(runs))


def diff_groups(first: Path, second: Path) -> None:
    """Print how two runs differ, each averaged with the other seeds in its folder."""
    sides = []
    for folder in (first, second):
        _readable(folder)
        remote.list_runs(folder.parent)
        runs = [*map(summarize, runs_in(str(folder.resolve().parent)))]
        groups = seed_tables.groups_of(runs)
        sides += [g for g in groups if any(run["id"] == folder.resolve().name for run in g)]
    if sides[0] == sides[1]:
        raise ValueError("Both runs are in one group of seeds. To compare them, leave out --group.")
    seed_tables.print_difference(sides)


def _where_they_part(runs: Sequence[RunSummary]) -> str:
    from thalweg.runs.first_difference import first_difference  # which imports torch

    if not (shared := min(run["step"] or 0 for run in runs)):
        return "There is no step that both have made."
    try:
        found = first_difference(*(run["path"] for run in runs))
    except (OSError, ValueError) as error:
        return f"Their steps cannot be compared: {error}"
    return (
        str(found)
        if found
        else f"Their steps are the same up to {shared:,}, the last that both have made."
    )


def _throughput(run: RunSummary) -> dict[str, str]:
    forms = {"throughput/data_wait": "{:.1%}".format, "throughput/peak_memory": format_bytes}
    return {
        name: forms[name](value) if name in forms else f"{value:.6g}"
        for name, value in throughput_of(run).items()
    }


def _readable(folder: Path) -> RunSummary:
    run = summarize(folder)
    if run["status"] == "unreadable":
        raise ValueError(run["error"])
    return run
