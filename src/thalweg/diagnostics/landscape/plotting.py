"""Landscapes and lines as Matplotlib figures, and the choices that any picture shares."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from thalweg.diagnostics.landscape.lines import Line
    from thalweg.diagnostics.landscape.point_results import Floats
    from thalweg.diagnostics.landscape.result import Landscape

PATH_COLOUR = "#ff7f41"  # stands out from all of viridis, also for colour-blind readers
LEVELS = 24
_PATH_COLOURS = (PATH_COLOUR, "#ff5fd2", "#ffffff", "#e0182d", "#9ad9ff", "#000000")
_LINE_COLOUR = "#31688e"


def axis_titles(landscape: Landscape) -> list[str]:
    """Name the x and the y axis."""
    if landscape.eigenvalues is not None:
        values = enumerate(landscape.eigenvalues, 1)
        return [f"Hessian eigenvector {number} (λ = {value:.3g})" for number, value in values]
    if landscape.explained_variance is None:
        word = "random direction" if landscape.kind == "random" else "direction"
        return [f"{word} {number}" for number in (1, 2)]
    shares = enumerate(landscape.explained_variance, 1)
    return [f"principal axis {number} ({share:.0%} of the variance)" for number, share in shares]


def is_logarithmic(loss: Floats) -> bool:
    """Tell whether a linear scale would hide the valley under its walls."""
    finite = loss[np.isfinite(loss)]
    return bool(finite.size and finite.min() > 0 and finite.max() > 5 * finite.min())


def draw(
    landscape: Landscape,
    values: Floats,
    ax: Axes | None,
    metric: str,
    log: bool | None,
    *,
    surface: bool,
    measured: bool,
) -> Figure:
    """Draw filled contours or a surface, with gaps where the values are not finite."""
    log = _choose_scale(values, metric, log)
    figure, axes = _figure_and_axes(ax, surface=surface)
    if surface:
        _plot_surface(landscape, values, axes, metric, log, measured)
    else:
        _plot_contours(landscape, values, axes, metric, log, measured)
    x_title, y_title = (t.replace(" (", "\n(") if surface else t for t in axis_titles(landscape))
    axes.set(xlabel=x_title, ylabel=y_title)
    if landscape.title:
        axes.set_title(landscape.title)
    if len(paths := landscape.paths()) > 1:
        handles = axes.lines[: len(paths)]  # named here, since labels that start with _ are hidden
        axes.legend(handles, map(_literal, paths), fontsize="small", facecolor="0.85")
    return figure


def draw_line(line: Line, values: Floats, ax: Axes | None, metric: str, log: bool | None) -> Figure:
    """Draw one curve with its barrier, or several with their mean and spread."""
    log = _choose_scale(values, metric, log if line.kind == "random" else bool(log))
    figure, axes = _figure_and_axes(ax, surface=False)
    x, values = line.x, np.where(np.isfinite(values), values, np.nan)
    mean, spread = values.mean(0), values.std(0)
    label = f"mean of {len(values)} directions" if line.kind == "random" else None
    axes.plot(x, mean, color=_LINE_COLOUR, label=label)
    if line.kind == "random":
        axes.plot(x, values.T, color=_LINE_COLOUR, linewidth=0.5, alpha=0.4)
        low = np.maximum(mean - spread, values.min(0)) if log else mean - spread
        band = {"color": _LINE_COLOUR, "alpha": 0.2, "linewidth": 0}
        axes.fill_between(x, low, mean + spread, label="± one standard deviation", **band)
        axes.legend(frameon=False)
    elif metric == "loss" and x[0] <= 0 and x[-1] >= 1:
        way = np.linspace(0, 1, 65)  # so that it bends on a logarithmic scale
        chord = np.interp(way, [0, 1], np.interp([0, 1], x, mean))
        label = f"chord; the barrier is {line.barrier:.3g}"
        axes.plot(way, chord, "--", color=PATH_COLOUR, label=label)
        axes.legend(frameon=False)
    between = "from the first model (0) to the second (1)"
    axes.set(
        xlabel="distance along a random direction" if line.kind == "random" else between,
        ylabel=_literal(metric),
        yscale="log" if log else "linear",
    )
    return figure


def _plot_contours(
    landscape: Landscape, values: Floats, ax: Any, metric: str, log: bool, measured: bool
) -> None:
    from matplotlib import colors, ticker

    grid = landscape.x, landscape.y, np.ma.masked_invalid(values)
    if grid[2].count():
        spaced = np.geomspace if log else np.linspace
        levels = np.unique(spaced(grid[2].min(), grid[2].max(), LEVELS + 1))
        filled = ax.contourf(
            *grid,
            levels=levels if len(levels) > 1 else None,
            norm=colors.LogNorm() if log else None,
            cmap="viridis",
        )
        filled.set_edgecolor("face")  # or viewers of PDF show seams between the bands
        if len(levels) > 2:
            style = {"colors": "white", "linewidths": 0.3, "alpha": 0.4, "linestyles": "solid"}
            ax.contour(*grid, levels=levels[1:-1], **style)
        ticks = _round_values(levels[0], levels[-1]) if log else ticker.AutoLocator()
        bar = ax.figure.colorbar(filled, ax=ax, label=_literal(metric), ticks=ticks, format="%g")
        bar.minorticks_off()
    if measured:
        rows, columns = landscape.measured.nonzero()
        ax.scatter(grid[0][columns], grid[1][rows], s=4, color="white", linewidths=0)
    _paths(landscape, ax, [])
    if landscape.kind != "models":
        ax.plot(0, 0, "*", color="white", markeredgecolor="black", markersize=13, label="centre")
    ax.set(xlim=grid[0][[0, -1]], ylim=grid[1][[0, -1]])


def _plot_surface(
    landscape: Landscape, values: Floats, ax: Any, metric: str, log: bool, measured: bool
) -> None:
    from scipy.interpolate import RegularGridInterpolator

    finite = np.where(np.isfinite(values), values, np.nan)
    heights = np.log10(finite) if log else finite  # Matplotlib has no logarithmic z axis
    x, y = np.meshgrid(landscape.x, landscape.y)
    ax.computed_zorder = False  # or the surface would hide the path
    if np.isfinite(heights).any():
        ax.plot_surface(x, y, heights, cmap="viridis", rcount=96, ccount=96, antialiased=False)
        if log:
            ticks = _round_values(np.nanmin(finite), np.nanmax(finite))
            ax.set_zticks(np.log10(ticks), [f"{tick:g}" for tick in ticks])
    if measured:
        at = landscape.measured
        ax.scatter(x[at], y[at], heights[at], s=3, color="white", linewidths=0, zorder=3)
    if landscape.path is not None:
        height = RegularGridInterpolator((landscape.y, landscape.x), heights, bounds_error=False)
        _paths(landscape, ax, [height(landscape.path[:, ::-1])])
    ax.set_zlabel(_literal(metric))
    ax.locator_params(nbins=5, axis="x")
    ax.locator_params(nbins=5, axis="y")
    ax.xaxis.labelpad = ax.yaxis.labelpad = 10
    ax.view_init(elev=35)
    ax.set_box_aspect(None, zoom=0.88)  # room for the axes' titles


def _paths(landscape: Landscape, ax: Any, heights: list[Floats]) -> None:
    for number, (name, rows) in enumerate(landscape.paths().items()):
        assert landscape.path is not None
        lone = len(rows) == 1
        ax.plot(
            *(column[rows] for column in (*landscape.path.T, *heights)),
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
        kind = {"projection": "3d"} if surface else {}
        _, ax = pyplot.subplots(layout="constrained", subplot_kw=kind)
    elif (ax.name == "3d") != surface:
        raise ValueError(
            "surface=True goes with an ax that has projection='3d', and only with one."
        )
    figure = ax.get_figure(root=True)
    assert figure is not None
    return figure, ax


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
