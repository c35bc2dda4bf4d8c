"""Charts as Matplotlib figures. Landscapes, lines and embeddings have their own drawing code."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colors, pyplot, ticker
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis as MplAxis
from matplotlib.figure import Figure

from thalweg.reporting.charts.chart import (
    BLUE,
    FAULTS,
    GREY,
    RED,
    Array,
    Axis,
    Chart,
    Events,
    Field,
    Series,
    brief,
    log_ticks,
    named_ticks,
    rows_height,
)
from thalweg.reporting.figures.axes import axes_or_new, figure_of, note

_DASHES = ("-", "--", ":", "-.")
_SYMBOLS = {"cross": ("x", 0.97), "ring": ("o", 0.97), "back": ("<", 0.9)}  # and how high each sits
_DENSITY = colors.LinearSegmentedColormap.from_list(
    "density", colors.to_rgba_array([BLUE] * 2, [0.12, 1])
)
_BLANKS = colors.ListedColormap([colors.to_rgba(GREY, 0.3), colors.to_rgba(RED)])


class _RoundLogTicks(ticker.Locator):
    """Ticks for whatever range is in view, also one with few powers of ten or none."""

    def __call__(self) -> Sequence[float]:
        assert self.axis is not None
        return log_ticks(*np.log10(sorted(self.axis.get_view_interval())))


def figure(chart: Chart, ax: Axes | None) -> Figure:
    """Draw a chart on `ax`, or in a new figure."""
    if chart.y.log and chart.series and not any((s.y > 0).any() for s in chart.series):
        raise ValueError(f"log=True would hide all of {chart.y.title!r}, which is never above 0.")
    ax = axes_or_new(ax, 6, 0.6 + rows_height(chart.y) / 100 if chart.y.names else 3.6)
    if chart.field and not _field(ax, chart.field):
        note(ax, chart.note)
    entries = [(_series(ax, series), series) for series in chart.series]
    legend = [(artist, series.name) for artist, series in entries if series.listed]
    legend += [(_events(ax, events), events.name) for events in chart.events]
    if chart.has_legend:
        artists, names = zip(*legend, strict=True)
        # The names are set afterwards, since a legend drops those that start with "_".
        box = ax.legend(artists, ["-"] * len(names), fontsize="small", ncols=1 + len(names) // 12)
        for text, name in zip(box.get_texts(), names, strict=True):
            text.set_text(_literal(chart.short_names[name]))

    ax.set(xscale="log" if chart.x.log else "linear", yscale="log" if chart.y.log else "linear")
    if any(events.symbol != "rule" for events in chart.events):
        ax.margins(y=0.16)  # room for the symbols
    if chart.x.limits:
        ax.set_xlim(chart.x.limits)
    if chart.y.limits:
        low, high = chart.y.limits
        ax.set_ylim(low, high * (high / low) ** 0.16 if chart.events and chart.y.log else high)
    _axis(ax.xaxis, chart.x)
    _axis(ax.yaxis, chart.y)
    ax.spines[["top", "right"]].set_visible(False)
    return figure_of(ax)


def grid(charts: Sequence[Chart], title: str = "") -> Figure:
    """Draw charts side by side in a new figure, each under its title."""
    columns = min(len(charts), 2 if len(charts) == 4 else 3)
    rows = math.ceil(len(charts) / columns)
    fig = pyplot.figure(figsize=(4.4 * columns, 3.1 * rows), layout="constrained")
    if title:
        fig.suptitle(_text(title))
    for place, chart in enumerate(charts, 1):
        ax = fig.add_subplot(rows, columns, place)
        ax.set_title(_text(chart.title), loc="left", fontsize="medium")
        figure(chart, ax)
    return fig


def _series(ax: Axes, series: Series) -> Artist:
    line = {"linestyle": _DASHES[series.variant % len(_DASHES)], "linewidth": 1.5}
    styles: dict[str, dict[str, Any]] = {
        "line": line | {"marker": "o" if series.is_sparse else "", "markersize": 3},
        "faint": {"linewidth": 0.6, "alpha": 0.3},
        "branch": {"linestyle": "", "marker": "D", "markersize": 5, "markeredgecolor": "black"},
    }
    (drawn,) = ax.plot(series.x, series.y, color=series.colour, **styles.get(series.style, line))
    if series.style == "area":
        ax.fill_between(series.x, series.y, color=series.colour, alpha=0.3, linewidth=0)
    return drawn


def _events(ax: Axes, events: Events) -> Artist:
    style: dict[str, Any] = {"color": events.colour, "transform": ax.get_xaxis_transform()}
    if events.symbol == "rule":
        heights = np.tile([0, 1, np.nan], len(events.x))
        return ax.plot(np.repeat(events.x, 3), heights, "--", linewidth=0.8, **style)[0]
    symbol, height = _SYMBOLS[events.symbol]
    style |= {"fillstyle": "none"} if events.symbol == "ring" else {}
    return ax.plot(events.x, np.full(len(events.x), height), symbol, markersize=5, **style)[0]


def _field(ax: Axes, field: Field) -> bool:
    """Draw the cells, and tell whether any is to be seen."""
    x, y = _borders(field.x), _borders(field.y)
    # As an image within the file, since a PDF of this many rectangles is slow to open.
    if field.style == "density":
        shares = np.ma.masked_equal(field.values, 0)
        ax.pcolormesh(x, y, shares, cmap=_DENSITY, vmin=0, vmax=100, rasterized=True)
        return bool(field.values.any())
    low, high = field.span
    cells = ax.pcolormesh(x, y, field.heights, cmap="viridis", vmin=low, vmax=high, rasterized=True)
    if field.reasons is not None:
        blanks = np.ma.masked_array(np.isin(field.reasons, FAULTS), field.reasons == "")
        ax.pcolormesh(x, y, blanks, cmap=_BLANKS, vmin=0, vmax=1, rasterized=True)
    bar = ax.figure.colorbar(cells, ax=ax, label=_text(field.scale.title))
    ticks = field.ticks()
    bar.set_ticks(list(ticks), labels=list(ticks.values()))
    return bool(np.isfinite(field.heights).any())


def _borders(centres: Array) -> Array:
    """Return the cells' edges. Matplotlib can find them too, but gives a lone cell no width."""
    first, last = np.diff(centres)[[0, -1]] if len(centres) > 1 else (1, 1)
    middles = (centres[1:] + centres[:-1]) / 2
    return np.concatenate([[centres[0] - first / 2], middles, [centres[-1] + last / 2]])


def _axis(target: MplAxis, axis: Axis) -> None:
    target.set_label_text(_text(axis.title))
    if axis.names:
        ticks = named_ticks(axis)
        target.set_ticks(list(ticks), [*map(_literal, ticks.values())], fontsize="x-small")
        target.set_inverted(True)
    elif axis.log:
        if np.ptp(np.log10(target.get_view_interval())) <= 2.5:  # powers of ten are too few
            target.set_major_locator(_RoundLogTicks())
            target.set_major_formatter("{x:g}")
            target.set_minor_formatter(ticker.NullFormatter())
    elif axis.counts:
        whole = ticker.MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True, min_n_ticks=1)
        target.set_major_locator(whole)


def _text(text: str) -> str:
    return _literal(brief(text))


def _literal(text: str) -> str:
    """Keep text from being read as mathematics."""
    return text.replace("$", r"\$")
