"""Charts of the runs' histories."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from itertools import chain
from typing import TypeVar

import numpy as np

from thalweg.core.probes import is_probed
from thalweg.diagnostics.landscape.plotting import is_logarithmic
from thalweg.reporting.charts.chart import (
    BLUE,
    GREY,
    ORANGE,
    STEPS,
    Array,
    Axis,
    Chart,
    Events,
    Series,
    colour_and_variant,
)
from thalweg.reporting.charts.downsampling import extremes, mean_line, peaks
from thalweg.reporting.charts.events import events_of
from thalweg.reporting.family import Branch, branches
from thalweg.reporting.run_data import RunData

Marks = TypeVar("Marks", Series, Events)

_MOST_POINTS = 2000
_MEANS = 100  # points of the line that is drawn through a noisy curve
_TITLES = {
    "lr": "learning rate",
    "grad_norm": "gradient norm",
    "loss_scale": "loss scale",
    "throughput": "throughput",
    "throughput/items_per_second": "samples or tokens a second",
    "throughput/data_wait": "share of time waiting for data",
    "throughput/peak_memory": "peak memory, GB",
}
# The curves of `stability_probe`, by their titles.
STABILITY = {
    "critical_rate": "critical rate",
    "preconditioned_sharpness": "preconditioned sharpness",
    "edge": "edge of stability",
    "critical_sharpness": "critical sharpness",
    "noise_scale": "gradient noise scale",
}
# For a curve of stability, the column that is drawn with it.
_BESIDE = {"critical_rate": "lr", "preconditioned_sharpness": "edge"}
_SPLITS = {"train": "training", "val": "validation"}


def curve_names(runs: Sequence[RunData]) -> list[str]:
    """Name the curves: each metric, what the optimizer saw, and whatever probes recorded."""
    metrics = [_metric_of(run, name) for run in runs for name in run.history if _split_of(name)]
    probed = [
        name for run in runs for name in run.history if is_probed(name, has_groups=_has_groups(run))
    ]
    # A lone measurement of throughput is no curve, and the report's top has it.
    is_long = any(len(run.throughput["step"]) > 1 for run in runs)
    others = [name for name in _TITLES if is_long or not name.startswith("throughput/")]
    if len(runs) == 1 and columns_of(runs, "preconditioned_sharpness"):
        probed = [name for name in probed if name != "edge"]  # which is drawn beside it
    names = ["loss", *metrics, *others, *probed]
    return [name for name in dict.fromkeys(names) if columns_of(runs, name)]


def columns_of(runs: Sequence[RunData], name: str) -> list[str]:
    """Return the columns behind a curve, leaving out those with nothing to draw."""
    prefixes = ["train/", "val/", *(prefix for run in runs for prefix in _val_prefixes(run))]
    candidates = [*(prefix + name for prefix in dict.fromkeys(prefixes)), name]
    if name == "lr" and len(runs) == 1:
        candidates += _group_rates(runs[0])
    if name in _BESIDE and len(runs) == 1 and len(_points(runs[0], name)[0]):
        candidates.append(_BESIDE[name])
    return [column for column in candidates if any(len(_points(run, column)[0]) for run in runs)]


def curve_chart(runs: Sequence[RunData], name: str, *, log: bool | None = None) -> Chart:
    """Draw a metric of training and validation, or one column, against the step."""
    columns, parts = columns_of(runs, name), branches(runs)
    series: list[Series] = []
    lines = []
    for number, run in enumerate(runs):
        for place, column in enumerate(columns):
            curve, split = Series(column, *_points(run, column)), _split_of(column)
            if len(runs) > 1:
                colour, variant = colour_and_variant(number)
                part = _style_of(run, column)[0] if split else column
                label = f"{run.label}, {part}" if len(columns) > 1 else run.label
                curve = replace(curve, name=label, colour=colour, variant=variant + place)
            elif split:
                label, colour, variant = _style_of(run, column)
                curve = replace(curve, name=label, colour=colour, variant=variant)
            elif column in (rates := _group_rates(run)):
                # Dotted, since the report's curves share one key and their colours.
                colour, _ = colour_and_variant(1 + rates.index(column))
                curve = replace(curve, colour=colour, variant=2)
            elif name in _BESIDE and len(columns) > 1:
                label, (colour, _) = (_TITLES | STABILITY)[column], colour_and_variant(place)
                curve = replace(curve, name=label, colour=colour, variant=place)
            else:
                curve = replace(curve, listed=len(columns) > 1)
            drawn = _downsampled(curve, column, max(_MOST_POINTS // len(runs), 400), parts[run])
            series += drawn
            lines += [(run, parts[run], line) for line in drawn[-1:]]
    series.sort(key=lambda one: one.style != "faint")

    metric = name.partition("/")[2] if _split_of(name) else name
    if log is None:
        is_magnitude = metric in ("grad_norm", "loss_scale", "sharpness") or "loss" in metric
        values = np.concatenate([one.y for one in series])
        # The rates of a sweep span decades, but so does the tail of a cosine, to no purpose.
        is_sweep = name == "lr" and len(series) > 1 and values.min() > values.max() / 1e4
        log = (is_magnitude or is_sweep or name in STABILITY) and is_logarithmic(values)
    title = (_TITLES | STABILITY).get(name) or f"{_split_of(name)} {metric}".strip()
    unit = "steps per second" if name == "throughput" else title
    if any(name in _group_rates(run) for run in runs):
        title, unit = f"learning rate of {name.removeprefix('lr/')}", _TITLES["lr"]
    title = title[:1].upper() + title[1:]
    series += _branch_points(lines)
    return Chart(title, STEPS, Axis(unit, log), series, events_of(parts), compares=len(runs) > 1)


def with_parent(chart: Chart, run: RunData, parent: RunData) -> Chart:
    """Add to a fork's chart of the loss how its parent went on, as far as the fork is to go."""
    steps, losses = _points(parent, "train/loss")
    last = max(run.steps, run.record.planned_steps or 0)
    shown = (run.record.fork_step <= steps) & (steps <= last)
    if not (steps[shown] > run.record.fork_step).any():
        return chart
    kept = shown.nonzero()[0][extremes(losses[shown], _MOST_POINTS)]
    series = [Series("parent, training", steps[kept], losses[kept], GREY, "faint"), *chart.series]
    # The spike that the fork avoids would flatten its own curve on a linear axis.
    log = is_logarithmic(np.concatenate([one.y for one in series]))
    return replace(chart, series=series, y=replace(chart.y, log=log))


def curve_charts(runs: Sequence[RunData]) -> dict[str, Chart]:
    """Draw every curve. Several runs get a chart for each split, which keeps them legible."""
    names = curve_names(runs)
    if len(runs) > 1:
        names += [name for run in runs for name in _group_rates(run)]
        names = list(dict.fromkeys(chain.from_iterable(columns_of(runs, name) for name in names)))
    return {name: curve_chart(runs, name) for name in names}


def over_seeds(chart: Chart, name: str, groups: Mapping[str, Sequence[RunData]]) -> Chart:
    """Draw a comparison's chart again, as each group's mean between faint lines for its runs."""
    series: list[Series] = []
    most = max(_MOST_POINTS // sum(map(len, groups.values())), 400)
    parts, lines = branches([*chain.from_iterable(groups.values())]), []
    for number, (label, runs) in enumerate(groups.items()):
        colour, variant = colour_and_variant(number)
        curves = {run: Series(label, *_points(run, name), colour) for run in runs}
        if not (curves := {run: curve for run, curve in curves.items() if len(curve.x)}):
            continue
        # Only where all runs have a value, or the mean would jump when one of them stops.
        steps = reduce(np.intersect1d, (curve.x for curve in curves.values()))
        if name.startswith("throughput/"):  # measured by the clock, so at other steps in each run
            steps = min((curve.x for curve in curves.values()), key=lambda x: x[-1])
        values = [np.interp(steps, curve.x, curve.y) for curve in curves.values()]
        for run, curve in curves.items():
            for smooth in _downsampled(curve, name, most, parts[run])[-1:]:
                lines.append((run, parts[run], smooth))
                if len(curves) > 1:
                    series.append(replace(smooth, style="faint", listed=False))
        mean = Series(label, steps, np.mean(values, 0), colour, variant=variant)
        longest = min((parts[run] for run in curves), key=lambda branch: branch.start)
        series += _downsampled(mean, name, most, longest)[-1:]
    series.sort(key=lambda one: one.style != "faint")
    group_of = {run.label: label for label, runs in groups.items() for run in runs}
    series += [_regrouped(points, group_of) for points in _branch_points(lines)]
    events = [_regrouped(marks, group_of) for marks in chart.events]
    return replace(chart, series=series, events=events)


def _regrouped(marks: Marks, group_of: Mapping[str, str]) -> Marks:
    return replace(marks, owners=[[group_of[label] for label in own] for own in marks.owners])


def _has_groups(run: RunData) -> bool:
    return bool(run.record.recipe.get("groups"))


def _group_rates(run: RunData) -> list[str]:
    return [name for name in run.history if name.startswith("lr/") and _has_groups(run)]


def _val_prefixes(run: RunData) -> dict[str, tuple[str, str, int]]:
    """Return the name, colour and dashes of each set and of its EMA, by how its columns start."""
    found = {}
    for number, (name, prefix) in enumerate(run.val_sets.items()):
        label, (colour, _) = f"validation {name}".strip(), colour_and_variant(1 + number)
        found[prefix] = label, colour, 0
        if f"{prefix}ema/loss" in run.history and "train/ema/loss" not in run.history:
            found[f"{prefix}ema/"] = f"{label}, EMA", colour, 1
    return found


def _prefix_of(run: RunData, column: str) -> str:
    """Return what comes before the metric in a column of training or validation."""
    known = [prefix for prefix in _val_prefixes(run) if column.startswith(prefix)]
    return max(known, key=len, default=column.partition("/")[0] + "/")


def _metric_of(run: RunData, column: str) -> str:
    return column.removeprefix(_prefix_of(run, column))


def _style_of(run: RunData, column: str) -> tuple[str, str, int]:
    """Return the name, colour and dashes of a curve of training or validation."""
    plain = _split_of(column), BLUE if column.startswith("train/") else ORANGE, 0
    return _val_prefixes(run).get(_prefix_of(run, column), plain)


def _split_of(column: str) -> str:
    split, slash, _ = column.partition("/")
    return _SPLITS.get(split, "") if slash else ""


def _points(run: RunData, column: str) -> tuple[Array, Array]:
    """Return the steps at which a column is finite, and its values there."""
    history, steps = run.history, run.history["step"]
    if column.startswith("throughput/") and column in _TITLES and column not in history:
        steps, values = run.throughput["step"], run.throughput[column.partition("/")[2]]
        values = values / 1e9 if column.endswith("memory") else values
    elif column == "throughput" and column not in history:
        with np.errstate(all="ignore"):
            values = np.diff(steps, prepend=0) / np.diff(history["seconds"], prepend=0)
        values[values <= 0] = np.nan
    elif column in history and history[column].dtype.kind == "f":
        values = history[column]
    else:
        return steps[:0], np.empty(0)
    known = np.isfinite(values)
    return steps[known], values[known]


def _downsampled(series: Series, column: str, most: int, branch: Branch) -> list[Series]:
    """Return a branch's extremes and, if the curve is a noisy one, a line of its means."""
    first, *splits = np.searchsorted(series.x, [branch.start, *branch.splits], "right").tolist()
    if first == len(series.x):
        return []
    joints = sorted({count for count in (first, *splits) if count >= max(first, 1)})
    shared = max(first - 1, 0)  # from the last point that is another run's as well
    kept = shared + extremes(series.y[shared:], most)
    kept = np.union1d(kept, np.array(joints, int) - 1)
    every = replace(series, x=series.x[kept], y=series.y[kept])
    is_noisy = column in ("grad_norm", "throughput") or column.startswith("train/")
    joined = branch.family if len(branch.family) > 1 else ()
    length = max([len(series.x), *(len(_points(run, column)[0]) for run in joined)])
    if not is_noisy or length < _MEANS:
        return [every]
    width = max(length // _MEANS, min(length // 25, 10))
    is_rate = column == "throughput"  # the mean of rates is that of their times
    values, alone = (1 / series.y, []) if is_rate else (series.y, peaks(series.y, width))
    x, y = mean_line(series.x, values, width, first, joints, alone)
    mean = replace(series, x=x, y=1 / y if is_rate else y, style="mean")
    return [replace(every, style="faint", variant=0, listed=False), mean]


def _branch_points(lines: Sequence[tuple[RunData, Branch, Series]]) -> list[Series]:
    """Mark where each of these lines leaves another, if it has a point in common with that."""
    forks: dict[tuple[int, float], dict[str, int]] = defaultdict(dict)
    for run, branch, line in lines:
        if branch.start and line.x[0] <= branch.start:
            forks[line.x[0], line.y[0]][run.label] = branch.start + 1
    if not forks:
        return []
    x, y = map(np.array, zip(*forks, strict=True))
    notes = [
        "; ".join(f"{label}: its own from step {step}" for label, step in own.items())
        for own in forks.values()
    ]
    owners = [[*own] for own in forks.values()]
    return [Series("branch point", x, y, GREY, "branch", notes=notes, owners=owners)]
