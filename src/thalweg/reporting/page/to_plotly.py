"""A chart as Plotly's traces and layout. The page adds the colours of its theme."""

import html
import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from thalweg.core.notices import printable
from thalweg.diagnostics.landscape.plotting import LEVELS
from thalweg.reporting.charts.chart import (
    BLUE,
    FAULTS,
    GREY,
    RED,
    Axis,
    Chart,
    Events,
    Field,
    Series,
    brief,
    finite,
    row_labels,
    rows_height,
)

Json = dict[str, Any]

_DASHES = ("solid", "dash", "dot", "dashdot")
_SHAPES = ("circle", "triangle-up", "square", "cross", "diamond", "triangle-down")
# Plotly's name for each symbol of an event, and its height in the strip above the chart.
_SYMBOLS = {
    "cross": ("x-thin", 0.75),
    "ring": ("circle-open", 0.75),
    "back": ("triangle-left", 0.25),
}
_OUTLINE = {"color": "black", "width": 1}
_UNIT = {"range": [0, 1], "visible": False, "fixedrange": True}


def figure(chart: Chart) -> Json:
    """Return the chart in JSON's types."""
    field = chart.field
    traces = [_field(field, chart)] if field else []
    traces += [_blank_cells(field, chart)] if field and field.reasons is not None else []
    traces += [_series(series, chart) for series in chart.series]
    traces += [_events(events) for events in chart.events]

    layout: Json = {"showlegend": False}  # the page draws a key, which wraps and can be shared
    if field and chart.is_3d:
        layout["scene"] = _scene(chart, field)
    else:
        marked = [events.x for events in chart.events]  # which may go on where a curve has ended
        layout["xaxis"] = _axis(chart.x, [series.x for series in chart.series] + marked)
        layout["yaxis"] = _axis(chart.y, [series.y for series in chart.series])
        if chart.y.like_x:
            layout["yaxis"]["scaleanchor"] = "x"
        if field:
            layout["xaxis"]["showgrid"] = layout["yaxis"]["showgrid"] = False
        if any(events.symbol == "rule" for events in chart.events):
            layout["yaxis2"] = _UNIT | {"overlaying": "y"}
        if any(events.symbol != "rule" for events in chart.events):
            layout["yaxis"]["domain"] = [0, 0.9]
            layout["yaxis3"] = _UNIT | {"domain": [0.9, 1], "anchor": "x"}
    words = {"title": printable(chart.title), "note": chart.note}
    size = {"tall": chart.tall, "rows": _rows(field, chart.y) if field and chart.y.names else None}
    return words | size | {"key": _key(chart), "traces": traces, "layout": layout}


def _rows(field: Field, axis: Axis) -> Json:
    """Describe the rows of cells. The page lays them out, since it can search and sort them."""
    # Rows sort by their later half, which the findings use too. No gradient counts as zeros.
    late = slice(len(field.x) // 2, None)
    reasons, levels = np.asarray(field.reasons)[:, late], []
    for values, own in zip(field.values[:, late], reasons, strict=True):
        known = np.r_[values[own == ""], np.zeros(np.isin(own, FAULTS[:2]).sum())]
        levels.append(np.median(known) if known.size else np.nan)
    return {
        "names": [printable(name) for name in axis.names],
        "labels": [_text(label) for label in row_labels(axis)],
        "levels": _numbers(levels),
        "height": rows_height(axis),
    }


def _key(chart: Chart) -> list[Json]:
    """List the marks that have a name, by the `legendgroup` of their traces."""
    entries = [(s.name, s.colour, _shape(s)) for s in chart.series if s.listed]
    entries += [(events.name, events.colour, events.symbol + "-event") for events in chart.events]
    names = chart.short_names
    return [
        {"group": name, "name": names[name], "colour": colour, "shape": shape}
        for name, colour, shape in (entries if chart.has_legend else [])
    ]


def _shape(series: Series) -> str:
    if series.style in ("star", "specks", "faint"):
        return series.style
    if series.style == "branch":
        return "diamond"
    shapes = _SHAPES if series.style == "points" else _DASHES
    return shapes[series.variant % len(shapes)]


def _series(series: Series, chart: Chart) -> Json:
    dash, shape = (cycle[series.variant % len(cycle)] for cycle in (_DASHES, _SHAPES))
    line = {"color": series.colour, "width": 2, "dash": dash}
    marker = {"color": series.colour, "size": 5}
    styles: dict[str, Json] = {
        "line": {"mode": "lines+markers" if series.is_sparse else "lines"},
        "mean": {"mode": "lines"},
        "faint": {"mode": "lines", "opacity": 0.35, "line": line | {"width": 1}},
        "area": {"mode": "lines", "fill": "tozeroy"},
        "path": {"mode": "lines+markers"},
        "points": {"marker": marker | {"symbol": shape, "size": 5 if shape == "circle" else 7}},
        "specks": {"marker": marker | {"size": 2.5}, "opacity": 0.6, "hoverinfo": "skip"},
        "star": {"marker": marker | {"symbol": "star", "size": 13, "line": _OUTLINE}},
        "branch": {"marker": marker | {"symbol": "diamond", "size": 9, "line": _OUTLINE}},
        "names": {"mode": "text", "textfont": {"size": 15, "weight": 700}},
    }
    trace = {
        "type": "scatter",
        "mode": "markers",
        "name": _text(chart.short_names[series.name]),
        "legendgroup": series.name,
        "x": _numbers(series.x),
        "y": _numbers(series.y),
        "line": line,
        "marker": marker,
    } | styles[series.style]
    if series.style == "names":
        trace |= {"text": [_text(brief(note, 20)) for note in series.notes], "hoverinfo": "skip"}
    elif series.notes:
        trace |= {"text": [_text(note) for note in series.notes], "hoverinfo": "text"}
    if series.shades is not None:
        shades = {"color": _numbers(series.shades), "colorscale": "Viridis"}
        trace["marker"] = marker | shades | {"colorbar": _colour_bar("label")}
    if series.owners:
        trace["owners"] = series.owners
    if series.steps is not None:
        trace["customdata"] = _numbers(series.steps)
    if chart.field and series.z is not None:
        is_star = series.style == "star"
        trace |= {
            "type": "scatter3d",
            "z": _numbers(chart.field.height_of(series.z) + np.ptp(chart.field.span) / 100),
            "line": line | {"width": 5},
            "marker": marker | ({"line": _OUTLINE} if is_star else {"size": 2.5}),
        }
    return trace


def _events(events: Events) -> Json:
    trace: Json = {"type": "scatter", "name": events.name, "legendgroup": events.name}
    if events.owners:  # of each point, and a rule has three
        count = 3 if events.symbol == "rule" else 1
        trace["owners"] = [own for own in events.owners for _ in range(count)]
    trace |= {"yaxis": "y2" if events.symbol == "rule" else "y3", "hoverinfo": "text"}
    places = _numbers(events.x)
    notes = [_text(note) for note in events.notes]
    if events.symbol == "rule":
        return trace | {
            "mode": "lines",
            "line": {"color": events.colour, "dash": "dash", "width": 1},
            "x": [x for place in places for x in (place, place, None)],
            "y": [0, 1, None] * len(places),
            "text": [note for note in notes for _ in range(3)],
        }
    symbol, height = _SYMBOLS[events.symbol]
    outline = {"color": events.colour, "width": 1.8}
    return trace | {
        "mode": "markers",
        "marker": {"symbol": symbol, "size": 6, "color": events.colour, "line": outline},
        "x": places,
        "y": [height] * len(places),
        "text": notes,
    }


def _field(field: Field, chart: Chart) -> Json:
    low, high = field.span
    # More figures, since the bins of weights that have hardly left 1 would coincide.
    rows = [_text(name) for name in chart.y.names] or _numbers(field.y, figures=9)
    trace = {"type": "heatmap", "x": _numbers(field.x), "y": rows, "hoverongaps": False}
    if field.style == "density":
        shades = [[0, _translucent(BLUE, 0)], [0.01, _translucent(BLUE, 0.12)], [1, BLUE]]
        hover = "step %{x}<br>near %{y:.3g}: %{z}% of the fullest bin<extra></extra>"
        style = {"colorscale": shades, "showscale": False, "hovertemplate": hover}
        return trace | style | {"z": _numbers(field.values), "zmin": 0, "zmax": 100}

    trace |= {
        "z": _numbers(field.heights),
        "text": _numbers(field.values),
        "colorscale": "Viridis",
        "colorbar": _colour_bar(field.scale.title) | _ticks(field.ticks()),
        "hovertemplate": "%{text:.4~g} at (%{x:.3~g}, %{y:.3~g})<extra></extra>",
    }
    if field.style == "surface":
        del trace["hoverongaps"]
        lighting = {"ambient": 0.85, "diffuse": 0.5, "specular": 0.02}
        style = {"type": "surface", "showscale": False, "lighting": lighting}
        return trace | style | {"cmin": low, "cmax": high}
    trace |= {"zmin": low, "zmax": high}
    if field.style == "cells":
        hover = "%{hovertext}<br>step %{x}: %{text:.3~g}<extra></extra>"
        return trace | {"hovertemplate": hover}
    size = (high - low) / LEVELS
    return trace | {
        "type": "contour",
        "contours": {"start": low + size, "end": high - size / 2, "size": size},
        "line": {"width": 0.4, "color": "rgba(255,255,255,0.3)"},
    }


def _blank_cells(field: Field, chart: Chart) -> Json:
    """Fill the gaps among the cells, so that those too can be seen, pointed at and clicked."""
    reasons = np.asarray(field.reasons)
    return {
        "type": "heatmap",
        "name": "without a value",
        "x": _numbers(field.x),
        "y": [_text(name) for name in chart.y.names],
        "z": _numbers(np.where(reasons == "", np.nan, np.isin(reasons, FAULTS))),
        "text": reasons.tolist(),
        "colorscale": [[0, _translucent(GREY, 0.3)], [1, RED]],
        "zmin": 0,
        "zmax": 1,
        "showscale": False,
        "hoverongaps": False,
        "hovertemplate": "%{hovertext}<br>step %{x}: %{text}<extra></extra>",
    }


def _axis(axis: Axis, shown: list[Any]) -> Json:
    layout: Json = {"title": {"text": _text(brief(axis.title)), "standoff": 8}, "type": "linear"}
    if axis.bare:
        return layout | {"showticklabels": False, "showgrid": False, "showline": True}
    if axis.names:
        return layout | {"type": "category", "fixedrange": True}  # a zoom would lose its labels
    values = finite(axis.limits or np.concatenate([*shown, ()]))
    if axis.counts:
        layout |= {"hoverformat": ",d", "tickangle": 0}
        if values.size and np.ptp(values) < 8:
            layout["dtick"] = 1
    else:
        layout |= {"hoverformat": ".4~g", "tickformat": ".6~g"}
    if axis.log and (values := values[values > 0]).size:
        is_long = values.min() < 1e-4 or values.max() >= 1e6
        layout |= {"type": "log", "tickformat": "~e" if is_long else ",.8~g"}
    elif values.size and values.min() == values.max() > 0 and not axis.counts:
        layout["range"] = [0, 2 * float(values.max())]  # Plotly's own would be the value ± 1
    if axis.limits:
        layout["range"] = _numbers(np.log10(axis.limits) if axis.log else axis.limits, figures=9)
    return layout


def _scene(chart: Chart, field: Field) -> Json:
    x, y, z = (
        {"title": {"text": _text(brief(axis.title))}, "nticks": 5, "tickfont": {"size": 11}}
        for axis in (chart.x, chart.y, field.scale)
    )
    # From the lowest corner, so that no wall stands between the camera and the valley.
    heights = np.nan_to_num(field.heights, nan=field.span[0])
    east, north = (1 if h[-1].sum() <= h[0].sum() else -1 for h in (heights.T, heights))
    return {
        "xaxis": x,
        "yaxis": y,
        "zaxis": z | _ticks(field.ticks()),
        "aspectratio": {"x": 1, "y": 1, "z": 0.65},
        "camera": {"eye": {"x": 1.2 * east, "y": 1.3 * north, "z": 1.1}, "center": {"z": -0.2}},
    }


def _colour_bar(title: str) -> Json:
    size = {"thickness": 10, "outlinewidth": 0, "xpad": 4, "ypad": 0}
    return size | {"title": {"text": _text(brief(title)), "side": "right"}}


def _ticks(labels: dict[Any, str]) -> Json:
    texts = [_text(label) for label in labels.values()]
    return {"tickvals": list(labels), "ticktext": texts} if labels else {}


def _translucent(colour: str, opacity: float) -> str:
    return "rgba({},{},{},{})".format(*bytes.fromhex(colour[1:]), opacity)


def _numbers(values: ArrayLike, figures: int = 6) -> Any:
    """Return nested lists of rounded numbers, with None, a gap, for what is not finite."""
    array = np.asarray(values)
    if array.dtype.kind in "iu":
        return array.tolist()
    if array.ndim > 1:
        return [_numbers(row, figures) for row in array]
    return [float(f"{v:.{figures}g}") if math.isfinite(v) else None for v in array.tolist()]


def _text(text: str) -> str:
    """Keep text from being read as Plotly's subset of HTML."""
    return html.escape(printable(text), quote=False)
