"""Landscapes and lines as Matplotlib figures, and the colours and scales that reports share."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from thalweg.diagnostics.landscape.point_results import Floats

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

PATH_COLOUR = "#ff7f41"  # stands out from all of viridis, also for colour-blind readers
LEVELS = 24
_PATH_COLOURS = (PATH_COLOUR, "#ff5fd2", "#ffffff", "#e0182d", "#9ad9ff", "#000000")
_LINE_COLOUR = "#31688e"


class Grid(NamedTuple):
    """The values to plot, indexed [y, x], with the points to dot and each path's coordinates."""

    x: Floats
    y: Floats
    values: Floats
    dotted: NDArray[np.bool_] | None
    paths: dict[str, Floats]
    has_centre: bool


def is_logarithmic(loss: Floats) -> bool:
    """Tell whether a linear scale would hide the valley under its walls."""
    finite = loss[np.isfinite(loss)]
    return bool(finite.size and finite.min() > 0 and finite.max() > 5 * finite.min())


def plot_plane(
    grid: Grid, ax: Axes | None, metric: str, log: bool | None, *, surface: bool, **labels: str
) -> Figure:
    """Draw filled contours or a surface, with gaps where the values are not finite."""
    log = _choose_scale(grid.values, metric, log)
    figure, axes = _figure_and_axes(ax, surface=surface)
    (_plot_surface if surface else _plot_contours)(grid, axes, metric, log)
    axes.set(**labels)
    if len(paths := grid.paths) > 1:
        handles = axes.lines[: len(paths)]  # named here, since labels that start with _ are hidden
        axes.legend(handles, map(_literal, paths), fontsize="small", facecolor="0.85")
    return figure


def plot_line(
    x: Floats, values: Floats, ax: Axes | None, metric: str, log: bool | None, barrier: float | None
) -> Figure:
    """Draw one curve with its barrier or, without one, random lines with their mean and spread."""
    is_random = barrier is None
    log = _choose_scale(values, metric, log if is_random else bool(log))
    figure, axes = _figure_and_axes(ax, surface=False)
    values = np.where(np.isfinite(values), values, np.nan)
    mean, spread = values.mean(0), values.std(0)
    label = f"mean of {len(values)} directions" if is_random else None
    axes.plot(x, mean, color=_LINE_COLOUR, label=label)
    if is_random:
        axes.plot(x, values.T, color=_LINE_COLOUR, linewidth=0.5, alpha=0.4)
        low = np.maximum(mean - spread, values.min(0)) if log else mean - spread
        band = {"color": _LINE_COLOUR, "alpha": 0.2, "linewidth": 0}
        axes.fill_between(x, low, mean + spread, label="± one standard deviation", **band)
        axes.legend(frameon=False)
    elif metric == "loss" and x[0] <= 0 and x[-1] >= 1:
        way = np.linspace(0, 1, 65)  # so that it bends on a logarithmic scale
        chord = np.interp(way, [0, 1], np.interp([0, 1], x, mean))
        label = f"chord; the barrier is {barrier:.3g}"
        axes.plot(way, chord, "--", color=PATH_COLOUR, label=label)
        axes.legend(frameon=False)
    between = "from the first model (0) to the second (1)"
    axes.set(
        xlabel="distance along a random direction" if is_random else between,
        ylabel=_literal(metric),
        yscale="log" if log else "linear",
    )
    return figure


def _plot_contours(grid: Grid, ax: Any, metric: str, log: bool) -> None:
    from matplotlib import colors, ticker

    x, y, values = grid.x, grid.y, np.ma.masked_invalid(grid.values)
    if values.count():
        spaced = np.geomspace if log else np.linspace
        levels = np.unique(spaced(values.min(), values.max(), LEVELS + 1))
        filled = ax.contourf(
            *(x, y, values),
            levels=levels if len(levels) > 1 else None,
            norm=colors.LogNorm() if log else None,
            cmap="viridis",
        )
        filled.set_edgecolor("face")  # or viewers of PDF show seams between the bands
        if len(levels) > 2:
            style = {"colors": "white", "linewidths": 0.3, "alpha": 0.4, "linestyles": "solid"}
            ax.contour(x, y, values, levels=levels[1:-1], **style)
        ticks = _round_values(levels[0], levels[-1]) if log else ticker.AutoLocator()
        bar = ax.figure.colorbar(filled, ax=ax, label=_literal(metric), ticks=ticks, format="%g")
        bar.minorticks_off()
    if grid.dotted is not None:
        rows, columns = grid.dotted.nonzero()
        ax.scatter(x[columns], y[rows], s=4, color="white", linewidths=0)
    _plot_paths(ax, grid.paths)
    if grid.has_centre:
        ax.plot(0, 0, "*", color="white", markeredgecolor="black", markersize=13, label="centre")
    ax.set(xlim=x[[0, -1]], ylim=y[[0, -1]])


def _plot_surface(grid: Grid, ax: Any, metric: str, log: bool) -> None:
    from scipy.interpolate import RegularGridInterpolator

    finite = np.where(np.isfinite(grid.values), grid.values, np.nan)
    heights = np.log10(finite) if log else finite  # Matplotlib has no logarithmic z axis
    x, y = np.meshgrid(grid.x, grid.y)
    ax.computed_zorder = False  # or the surface would hide the path
    if np.isfinite(heights).any():
        ax.plot_surface(x, y, heights, cmap="viridis", rcount=96, ccount=96, antialiased=False)
        if log:
            ticks = _round_values(np.nanmin(finite), np.nanmax(finite))
            ax.set_zticks(np.log10(ticks), [f"{tick:g}" for tick in ticks])
    if (at := grid.dotted) is not None:
        ax.scatter(x[at], y[at], heights[at], s=3, color="white", linewidths=0, zorder=3)
    if grid.paths:
        height = RegularGridInterpolator((grid.y, grid.x), heights, bounds_error=False)
        _plot_paths(ax, {name: np.c_[xy, height(xy[:, ::-1])] for name, xy in grid.paths.items()})
    ax.set_zlabel(_literal(metric))
    ax.locator_params(nbins=5, axis="x")
    ax.locator_params(nbins=5, axis="y")
    ax.xaxis.labelpad = ax.yaxis.labelpad = 10
    ax.view_init(elev=35)
    ax.set_box_aspect(None, zoom=0.88)  # room for the axes' titles


def _plot_paths(ax: Any, paths: dict[str, Floats]) -> None:
    for number, (name, points) in enumerate(paths.items()):
        lone = len(points) == 1
        ax.plot(
            *points.T,
            "o" if lone else "o-",
            color=_PATH_COLOURS[number % len(_PATH_COLOURS)],
            markersize=8 if lone else 3,
            markeredgecolor="black" if lone else None,
            label=_literal(name) or "training path",
            zorder=4,
        )


def _figure_and_axes(ax: Axes | None, *, surface: bool) -> tuple[Figure, Any]:
    from matplotlib import pyplot

    if ax is None:
        # Matplotlib 3.9 lays out a z axis before projecting it, and may find no room for it.
        figure = pyplot.figure(layout="none" if surface else "constrained")
        ax = figure.add_axes((0, 0.05, 1, 0.92), projection="3d") if surface else figure.subplots()
    elif (ax.name == "3d") != surface:
        raise ValueError(
            "surface=True goes with an ax that has projection='3d', and only with one."
        )
    return ax.figure.figure, ax  # the whole figure, also if `ax` is in a subfigure


def _choose_scale(values: Floats, metric: str, log: bool | None) -> bool:
    if log and (values[np.isfinite(values)] <= 0).any():
        raise ValueError(f"log=True needs positive values, but {metric} has others. Leave it out.")
    return metric == "loss" and is_logarithmic(values) if log is None else log


def _round_values(low: float, high: float) -> Floats:
    """Return a few round numbers to mark a logarithmic scale with."""
    from matplotlib import ticker

    subs = (1, 2, 3, 5, 7) if high < 20 * low else (1, 2, 5) if high < 1000 * low else (1,)
    locator = ticker.LogLocator(subs=subs, numticks=9)
    chosen = locator if high > 5 * low else ticker.MaxNLocator(6)
    ticks = np.asarray(chosen.tick_values(low, high), dtype=np.float64)
    return ticks[(ticks >= low) & (ticks <= high)]


def _literal(name: str) -> str:
    return name.replace("$", r"\$")  # which would start a formula
