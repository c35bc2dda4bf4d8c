"""Charts of loss landscapes, of lines, and of the Hessian's spectrum."""

import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from thalweg.diagnostics.curvature.results import Spectrum
from thalweg.diagnostics.landscape.lines import Line
from thalweg.diagnostics.landscape.plotting import PATH_COLOUR, is_logarithmic
from thalweg.diagnostics.landscape.result import Landscape, axis_titles
from thalweg.reporting.charts.chart import (
    BLUE,
    GREY,
    PINK,
    RED,
    STEPS,
    Axis,
    Chart,
    Events,
    Field,
    Series,
    finite,
)
from thalweg.runs.wording import counted, number

_PATH_COLOURS = (PATH_COLOUR, "#56b4e9", PINK, "#b5b5b5")  # which stand out from viridis
_SHARE = re.compile(r"accuracy|(?<![a-z])(acc|top_?\d+)(?![a-z])", re.IGNORECASE)


def plane_charts(plane: Landscape, metric: str, *, log: bool) -> list[Chart]:
    """Draw the loss or a metric as a contour map and as a surface, with the paths on them."""
    values = plane.loss if metric == "loss" else plane.metrics[metric]
    field = Field(plane.x, plane.y, values, Axis(metric, log), "contour")
    x, y = (
        Axis(title, limits=(ends.min(), ends.max()))
        for title, ends in zip(axis_titles(plane), (plane.x, plane.y), strict=True)
    )
    rows, columns = plane.measured.nonzero()
    measured = Series("measured points", plane.x[columns], plane.y[rows], "#ffffff", "specks")
    overlays = [*_paths(plane)]
    if plane.kind != "models":  # whose first model is the centre
        overlays.append(_centre(plane))
    flat = [replace(one, z=None) for one in overlays]
    on_map = flat if plane.measured.all() else [measured, *flat]
    on_surface = overlays if metric == "loss" else []  # a metric is not measured along the path
    short_x, short_y = (Axis(axis.title.partition(" (")[0]) for axis in (x, y))
    surface = replace(field, style="surface")
    return [
        Chart("Contour map", x, y, on_map, field=field, tall=True),
        Chart("Surface", short_x, short_y, on_surface, field=surface, tall=True),
    ]


def path_charts(plane: Landscape, *, log: bool | None = None) -> list[Chart]:
    """Draw how faithful the plane is to the paths on it: by the loss, and by distance."""
    steps, true, shown = plane.path_steps, plane.path_loss, plane.path_plane_loss
    if steps is None or true is None or shown is None or plane.path_distance is None:
        return []
    paths = {name: rows for name, rows in plane.paths().items() if len(rows) > 1}
    losses, distances = [], []
    for place, (name, rows) in enumerate(paths.items()):
        colour, variant = _path_style(place)
        one = Series(f"{name}, true" if name else "true loss", steps[rows], true[rows], colour)
        other = f"{name}, on the plane" if name else "loss on the plane"
        losses += [one, Series(other, one.x, shown[rows], colour if name else BLUE, variant=2)]
        distances.append(Series(name, one.x, plane.path_distance[rows], colour, variant=variant))
    scale = Axis("loss", is_logarithmic(np.array([true, shown])) if log is None else log)
    note = "Where the two differ, the map does not show the loss that training met."
    charts = [
        Chart("Loss along the path", STEPS, scale, losses, note=note),
        Chart("Distance from the plane", STEPS, Axis("Euclidean distance"), distances),
    ]
    return charts if paths else []


def replay_stops(plane: Landscape) -> dict[int, str]:
    """Say, for each step that has a snapshot, where the paths are."""
    stops: dict[int, list[str]] = {}
    for name, rows in plane.paths().items():
        for row in rows if len(rows) > 1 else ():
            step, losses = _snapshot(plane, row)
            stops.setdefault(step, []).append(f"{losses} ({name})" if name else losses)
    return {step: f"Step {step:,}: {'; '.join(stops[step])}" for step in sorted(stops)}


def describe_plane(plane: Landscape, metric: str) -> str:
    """Say what the charts show, and how far to trust them."""
    sentences, samples = [], counted(plane.samples, "sample")
    if plane.explained_variance is not None and plane.path is not None:
        share, count = plane.explained_variance.sum(), len(plane.path)
        sentences.append(f"The plane holds {share:.0%} of the variance of {count} snapshots.")
    elif plane.normalization is not None:
        sentences.append(f"Two random directions, with normalisation “{plane.normalization}”.")
    sentences.append(
        f"The loss is {number(plane.centre_loss)} at the centre, on {samples}"
        + ("." if plane.batch_norm == "frozen" else f", with batch_norm “{plane.batch_norm}”.")
    )
    measured, points = int(plane.measured.sum()), plane.measured.size
    if measured == points:
        sentences.append(f"All {points:,} points were measured.")
    else:
        sentences.append(
            f"Of the {points:,} points, {measured:,} were measured and the rest predicted. "
            f"Checked at fresh points, the largest error was {_error(plane, metric)}."
        )
    if plane.precision_error is not None:
        change = f"up to {plane.precision_error:.2%} of its value"
        sentences.append(f"Computing in {plane.precision} changed the loss by {change}.")
    if gaps := int((~np.isfinite(plane.loss)).sum()):
        sentences.append(f"The loss is not finite at {counted(gaps, 'point')}, drawn as gaps.")
    return " ".join(sentences)


def line_chart(line: Line, metric: str, *, log: bool) -> Chart:
    """Draw the loss or a metric along each direction and, if there are several, their mean."""
    rows = line.losses if metric == "loss" else line.metrics[metric]
    series = [Series(metric, line.x, rows[0])]
    if len(rows) > 1:
        series = [
            Series("each direction", line.x, row, style="faint", listed=place == 0)
            for place, row in enumerate(rows)
        ]
        with np.errstate(invalid="ignore"):
            series.append(Series("mean", line.x, rows.mean(axis=0), style="mean"))
    between = "from the first model (0) to the second (1)"
    x = between if line.kind == "models" else "distance along a random direction"
    return Chart("Along the line", Axis(x), Axis(metric, log), series)


def describe_line(line: Line) -> str:
    """Say what the line is, and what it was measured on."""
    samples = counted(line.samples, "sample")
    if line.barrier is not None:
        return f"The barrier between the ends is {number(line.barrier)}, on {samples}."
    return f"The loss along {counted(len(line.losses), 'random direction')}, on {samples}."


def spectrum_chart(spectrum: Spectrum) -> Chart:
    """Draw the density of the Hessian's eigenvalues, and mark those that were solved for."""
    x, density = spectrum.density()
    # Down to well below the bump of a single eigenvalue, and no further into the Gaussians' tails.
    peak = float(density.max())
    floor = peak / spectrum.parameters / 30
    return Chart(
        "Hessian spectrum",
        Axis("eigenvalue"),
        Axis("density", log=True, limits=(floor, 2 * peak)),
        [Series("density", x, np.maximum(density, floor / 2), style="area", listed=False)],
        [
            Events(name, values, "cross", colour, [number(value) for value in values])
            for name, values, colour in (
                ("largest eigenvalues", spectrum.top, RED),
                ("lowest eigenvalue", spectrum.lowest, GREY),
            )
        ],
    )


def describe_spectrum(spectrum: Spectrum) -> str:
    """Give the figures that sum the spectrum up."""
    return (
        f"The sharpness, which is the Hessian's largest eigenvalue, is {number(spectrum.top[0])} "
        f"on {counted(spectrum.samples, 'sample')}. The lowest of its {spectrum.parameters:,} "
        f"eigenvalues is {number(spectrum.lowest[0], 3)}, and their sum, the trace, is "
        f"{number(spectrum.trace, 3)} ± {number(spectrum.trace_error, 2)}."
    )


def _error(plane: Landscape, metric: str) -> str:
    """Spell the plane's error with its unit: relative for the loss, and absolute for a metric."""
    if metric == "loss":
        return f"{plane.error:.2%} of the loss there"
    error, values = plane.metric_errors.get(metric, np.nan), finite(plane.metrics[metric])
    if not np.isfinite(error):
        return f"not found for {metric}"
    text = f"{number(error, 2)}, in the units of {metric}"
    # With some room, since an interpolated share may overshoot.
    if _SHARE.search(metric) and values.size and values.min() > -5 and values.max() < 110:
        points = error if values.max() > 1.5 else 100 * error
        text = f"{number(float(f'{points:.2g}'))} percentage points of {metric}"
    return f"{text}. The tolerance holds only for the loss"


def _paths(plane: Landscape) -> Iterator[Series]:
    for place, (name, rows) in enumerate(plane.paths().items()):
        assert plane.path is not None
        assert plane.path_plane_loss is not None
        steps, losses = zip(*(_snapshot(plane, row) for row in rows), strict=True)
        colour, variant = _path_style(place)
        x, y = plane.path[rows].T
        series = Series(name or "training path", x, y, colour, z=plane.path_plane_loss[rows])
        if len(rows) == 1:  # a model, which has a place and no path
            yield replace(series, style="star", notes=[f"{name}: {losses[0]}"])
        else:
            notes = [f"step {step:,}: {text}" for step, text in zip(steps, losses, strict=True)]
            yield replace(series, style="path", variant=variant, notes=notes, steps=np.array(steps))


def _centre(plane: Landscape) -> Series:
    origin, note = np.zeros(1), f"loss {number(plane.centre_loss)}"
    height = np.array([plane.centre_loss])
    return Series("centre", origin, origin, "#ffffff", "star", z=height, notes=[note])


def _snapshot(plane: Landscape, row: int) -> tuple[int, str]:
    """Return a snapshot's step, and its two losses in words."""
    columns = plane.path_steps, plane.path_loss, plane.path_plane_loss
    step, true, shown = (np.asarray(column)[row] for column in columns)
    return int(step), f"true loss {number(true, 3)}, on the plane {number(shown, 3)}"


def _path_style(place: int) -> tuple[str, int]:
    return _PATH_COLOURS[place % len(_PATH_COLOURS)], place // len(_PATH_COLOURS)
