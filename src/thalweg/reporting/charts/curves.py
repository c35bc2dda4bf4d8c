"""Charts of the runs' histories."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np

from thalweg.core.probes import is_probed
from thalweg.diagnostics.landscape.plotting import is_logarithmic
from thalweg.reporting import wording
from thalweg.reporting.charts.chart import (
    BLUE,
    GREY,
    ORANGE,
    PINK,
    RED,
    STEPS,
    Array,
    Axis,
    Chart,
    Events,
    Series,
    colour_and_variant,
)
from thalweg.reporting.charts.downsampling import extremes, spread_out, window_means
from thalweg.reporting.run_data import RunData

_MOST_POINTS = 2000
_MOST_EVENTS = 300
_MEANS = 100  # points of the line that is drawn through a noisy curve
_TITLES = {
    "lr": "learning rate",
    "grad_norm": "gradient norm",
    "loss_scale": "loss scale",
    "throughput": "throughput",
}
_SPLITS = {"train": "training", "val": "validation"}
_SKIP = Events("skipped step", np.empty(0), "cross", RED)
_ROLLBACK = Events("rollback", np.empty(0), "back", PINK)
_RESTART = Events("restart", np.empty(0), "rule", GREY)


def curve_names(runs: Sequence[RunData]) -> list[str]:
    """Name the curves: each metric, what the optimizer saw, and whatever probes recorded."""
    columns = [name for run in runs for name in run.history]
    metrics = [name.partition("/")[2] for name in columns if _split_of(name)]
    names = ["loss", *metrics, *_TITLES, *filter(is_probed, columns)]
    return [name for name in dict.fromkeys(names) if columns_of(runs, name)]


def columns_of(runs: Sequence[RunData], name: str) -> list[str]:
    """Return the columns behind a curve, leaving out those with nothing to draw."""
    candidates = (*(f"{split}/{name}" for split in _SPLITS), name)
    return [column for column in candidates if any(len(_points(run, column)[0]) for run in runs)]


def curve_chart(runs: Sequence[RunData], name: str, *, log: bool | None = None) -> Chart:
    """Draw a metric of training and validation, or one column, against the step."""
    columns = columns_of(runs, name)
    series: list[Series] = []
    for number, run in enumerate(runs):
        for place, column in enumerate(columns):
            curve, split = Series(column, *_points(run, column)), _split_of(column)
            if len(runs) > 1:
                colour, variant = colour_and_variant(number)
                label = f"{run.label}, {split or column}" if len(columns) > 1 else run.label
                curve = replace(curve, name=label, colour=colour, variant=variant + place)
            elif split:
                curve = replace(curve, name=split, colour=BLUE if split == "training" else ORANGE)
            else:
                curve = replace(curve, listed=len(columns) > 1)
            series += _downsampled(curve, column, most=max(_MOST_POINTS // len(runs), 400))
    series.sort(key=lambda one: one.style != "faint")

    metric = name.partition("/")[2] if _split_of(name) else name
    if log is None:
        is_magnitude = metric in ("grad_norm", "loss_scale", "sharpness") or "loss" in metric
        values = np.concatenate([one.y for one in series])
        # The rates of a sweep span decades, but so does the tail of a cosine, to no purpose.
        is_sweep = name == "lr" and len(runs) > 1 and values.min() > values.max() / 1e4
        log = (is_magnitude or is_sweep) and is_logarithmic(values)
    title = _TITLES.get(name) or f"{_split_of(name)} {metric}".strip()
    unit = "steps per second" if name == "throughput" else title
    title = title[:1].upper() + title[1:]
    return Chart(title, STEPS, Axis(unit, log), series, _events(runs), compares=len(runs) > 1)


def curve_charts(runs: Sequence[RunData]) -> dict[str, Chart]:
    """Draw every curve. Several runs get a chart for each split, which keeps them legible."""
    names = curve_names(runs)
    if len(runs) > 1:
        names = list(dict.fromkeys(chain.from_iterable(columns_of(runs, name) for name in names)))
    return {name: curve_chart(runs, name) for name in names}


def _split_of(column: str) -> str:
    split, slash, _ = column.partition("/")
    return _SPLITS.get(split, "") if slash else ""


def _points(run: RunData, column: str) -> tuple[Array, Array]:
    """Return the steps at which a column is finite, and its values there."""
    history, steps = run.history, run.history["step"]
    if column == "throughput" and column not in history and "seconds" in history:
        with np.errstate(all="ignore"):
            values = np.diff(steps, prepend=0) / np.diff(history["seconds"], prepend=0)
        values[values <= 0] = np.nan
    elif column in history and history[column].dtype.kind == "f":
        values = history[column]
    else:
        return steps[:0], np.empty(0)
    known = np.isfinite(values)
    return steps[known], values[known]


def _downsampled(series: Series, column: str, most: int) -> Iterator[Series]:
    """Yield a curve's extremes and, if it is a noisy one, a line of its means."""
    if not len(series.x):
        return
    kept = extremes(series.y, most)
    every = replace(series, x=series.x[kept], y=series.y[kept])
    is_noisy = column in ("grad_norm", "throughput") or column.startswith("train/")
    if not is_noisy or len(series.x) < _MEANS:
        yield every
        return
    yield replace(every, style="faint", variant=0, listed=False)
    width = max(len(series.x) // _MEANS, min(len(series.x) // 25, 10))
    if column == "throughput":  # the mean of rates is that of their times
        means = 1 / window_means(1 / series.y, width)
    else:
        means = window_means(series.y, width)
    middles = window_means(series.x, width).round().astype(int)
    yield replace(series, x=middles, y=means, style="mean")


def _events(runs: Sequence[RunData]) -> list[Events]:
    """Mark the skipped steps, the rollbacks and the restarts, of all the runs together."""
    found = []
    for kind, find in ((_SKIP, _skips), (_ROLLBACK, _rollbacks), (_RESTART, _restarts)):
        labelled = [
            (step, f"{run.label}: {note}" if len(runs) > 1 else note)
            for run in runs
            for step, note in find(run)
        ]
        if labelled:
            steps, notes = zip(*labelled, strict=True)
            found.append(replace(kind, x=np.array(steps), notes=notes))
    return found


def _skips(run: RunData) -> list[tuple[int, str]]:
    history, ranks = run.history, run.column("bad_rank")

    def why(row: int) -> str:
        if (phase := history["phase"][row]) is None:
            return "its batches had weight 0"
        rank = f", on rank {ranks[row]:.0f}" if np.isfinite(ranks[row]) else ""
        return f"non-finite in {wording.place(phase, history['culprit'][row])}{rank}"

    return _labelled(run, history["skipped"] & np.isnan(run.column("rolled_back_to")), why)


def _rollbacks(run: RunData) -> list[tuple[int, str]]:
    targets = run.column("rolled_back_to")
    return _labelled(
        run, np.isfinite(targets), lambda row: f"rolled back to step {targets[row]:.0f}"
    )


def _restarts(run: RunData) -> list[tuple[int, str]]:
    starts = run.record.starts[1:]
    return [(s["step"], f"step {s['step']}: restarted on {wording.machine(s)}") for s in starts]


def _labelled(run: RunData, chosen: Array, note: Callable[[int], str]) -> list[tuple[int, str]]:
    steps, (rows,) = run.history["step"], chosen.nonzero()
    rows = rows[spread_out(steps[rows], _MOST_EVENTS)]
    return [(int(steps[row]), f"step {steps[row]}: {note(row)}") for row in rows.tolist()]
