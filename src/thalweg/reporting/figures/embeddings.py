"""t-SNE pictures as Matplotlib figures: one, a contact sheet of a sweep, or a file for each."""

import math
import os
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.collections import PathCollection
from matplotlib.figure import Figure

from thalweg.diagnostics.embedding.result import Embedding, Sweep
from thalweg.diagnostics.store import DiagnosticsStore
from thalweg.reporting.charts.chart import RED, brief
from thalweg.reporting.charts.embedding import embedding_title, sample_series
from thalweg.reporting.figures.axes import AS_TEXT, axes_or_new, figure_of
from thalweg.reporting.figures.files import PictureFolder, stems
from thalweg.runs.run import Run, RunSource, as_run

_SHAPES = "o^sPDv"  # as in the report
_SIZE, _TILE = (6.4, 5.4), 1.9  # inches

LegendHandles = dict[str, PathCollection]


def embedding(picture: Embedding | RunSource, *, ax: Axes | None = None) -> Figure:
    """Draw the samples, coloured by label, under the settings and the trustworthiness.

    Args:
        picture: An `Embedding`, or a run that `diagnose` has stored one in.

    Example:
        >>> from thalweg.embedding import tsne
        >>> figure = embedding(tsne(np.eye(12), ["cat", "dog"] * 6))
        >>> [text.get_text() for text in figure.axes[0].get_legend().texts]
        ['cat', 'dog']
    """
    if isinstance(picture, Run | str | os.PathLike):
        picture = DiagnosticsStore(as_run(picture).path).require("embedding")
    if not isinstance(picture, Embedding):
        raise TypeError(
            f"Expected an Embedding or a run, got {type(picture).__name__}. Make one with "
            "tw.embedding.embed or tw.embedding.tsne; of a sweep, pass `sweep.best`."
        )
    ax = axes_or_new(ax, *_SIZE)
    _draw(ax, picture, "")
    return figure_of(ax)


def contact_sheet(sweep: Sweep) -> Figure:
    """Draw all of a sweep's pictures small, each with its settings, and frame the best."""
    return _draw_contact_sheet(_checked_sweep(sweep), pyplot.figure())


def sweep_files(
    sweep: Sweep, folder: str | os.PathLike[str], *, format: str = "png", transparent: bool = False
) -> list[Path]:
    """Write a picture for each setting, then `best` and `contact-sheet`. Return those files.

    Args:
        format: "png", "svg" or "pdf".
        transparent: Leave out the background.
    """
    pictures, best = PictureFolder(folder, format, transparent), _checked_sweep(sweep).best
    names = (
        f"perplexity{e.perplexity:g}-exaggeration{e.early_exaggeration:.3g}-rate{e.learning_rate:g}"
        for e in sweep.embeddings
    )
    paths = []
    for picture, stem in zip([*sweep.embeddings, best], [*stems(names), "best"], strict=True):
        figure = Figure(figsize=_SIZE, layout="constrained")
        _draw(figure.add_subplot(), picture, ", the best of the sweep" if picture is best else "")
        paths.append(pictures.write(figure, stem))
    return [*paths, pictures.write(_draw_contact_sheet(sweep, Figure()), "contact-sheet")]


def _checked_sweep(sweep: object) -> Sweep:
    if not isinstance(sweep, Sweep):
        raise TypeError(f"Expected what tw.embedding.sweep returns, got {type(sweep).__name__}.")
    return sweep


def _draw(ax: Axes, picture: Embedding, remark: str) -> None:
    handles = _scatter(ax, picture, area=12000)
    lead = f"{brief(picture.source)}: " if picture.source else ""
    title = f"{lead}trustworthiness {picture.trustworthiness:.4f}{remark}\n{picture.settings}"
    ax.set_title(title, fontsize="medium", **AS_TEXT)
    ax.set(xlabel="t-SNE 1", ylabel="t-SNE 2")
    if handles:
        place = {"loc": "upper left", "bbox_to_anchor": (1, 1)}
        _legend(ax, handles, ncols=math.ceil(len(handles) / 21), **place)
    elif picture.labels is not None:
        ax.figure.colorbar(ax.collections[-1], ax=ax, label="label")


def _draw_contact_sheet(sweep: Sweep, figure: Figure) -> Figure:
    pictures, best = sweep.embeddings, sweep.best
    # Rows hold whole runs of learning rates, so that a column has one rate.
    rates = len({picture.learning_rate for picture in pictures})
    columns = min(len(pictures), rates * max(1, round(1.2 * math.sqrt(len(pictures)) / rates)))
    rows, header, caption = math.ceil(len(pictures) / columns), 0.6, 0.42
    # Placed by hand, in inches, since a layout engine takes long over 175 panels.
    width, height = max(columns, 3) * _TILE + 1.5, rows * (_TILE + caption) + header
    figure.set_size_inches(width, height)
    indent = 0.1 + max(3 - columns, 0) * _TILE / 2
    for place, picture in enumerate(pictures):
        row, column = divmod(place, columns)
        left, bottom = indent + column * _TILE, 0.1 + (rows - 1 - row) * (_TILE + caption)
        side = _TILE - 0.1
        ax = figure.add_axes((left / width, bottom / height, side / width, side / height))
        # Thousands of marks in each of 175 panels would make an SVG that nothing opens.
        handles = _scatter(ax, picture, area=1500, rasterized=True)
        is_best = picture is best
        score = f"{picture.trustworthiness:.4f}" + (", best" if is_best else "")
        ax.set_title(
            f"perplexity {picture.perplexity:.3g}, exaggeration {picture.early_exaggeration:.3g}\n"
            f"rate {picture.learning_rate:.4g}: {score}",
            fontsize=7,
            fontweight="bold" if is_best else "normal",
            y=1,
        )
        ax.spines[:].set(color=RED if is_best else "0.8", linewidth=3 if is_best else 0.8)

    note = ", ".join(f"{perplexity:g}" for perplexity in sweep.left_out)
    note = note and f"\nPerplexity {note} left out: too large for {len(best.points)} samples"
    title = f"{embedding_title(best)}, with trustworthiness{note}"
    figure.suptitle(title, y=1 - 0.1 / height, **AS_TEXT)
    corner = 1 - 1.4 / width, 1 - (header + caption) / height
    if handles:
        _legend(figure, handles, loc="upper left", bbox_to_anchor=corner)
    elif best.labels is not None:
        bar = figure.add_axes(
            (corner[0] + 0.2 / width, corner[1] - 1.5 / height, 0.15 / width, 1.5 / height)
        )
        figure.colorbar(ax.collections[-1], cax=bar, label="label")
    return figure


def _scatter(ax: Axes, picture: Embedding, area: float, rasterized: bool = False) -> LegendHandles:
    """Draw the points, which share `area`, and return a legend handle for each class."""
    size = float(np.clip(area / len(picture.points), area / 4000, area / 300))
    ax.set(xticks=[], yticks=[])
    ax.set_aspect("equal", adjustable="datalim")
    handles = {}
    for series in sample_series(picture):
        look: dict[str, Any] = {"s": size, "linewidths": 0, "rasterized": rasterized}
        if series.shades is None:
            look |= {"color": series.colour, "marker": _SHAPES[series.variant]}
        else:
            look |= {"c": series.shades, "cmap": "viridis"}
        drawn = ax.scatter(series.x, series.y, **look)
        if series.listed:
            handles[series.name] = drawn
    return handles


def _legend(owner: Axes | Figure, handles: LegendHandles, **place: Any) -> None:
    zoom = 6 / math.sqrt(next(iter(handles.values())).get_sizes()[0])
    look: dict[str, Any] = {"frameon": False, "fontsize": "small", "handletextpad": 0.1}
    legend = owner.legend(
        [*handles.values()], ["-"] * len(handles), markerscale=zoom, **look, **place
    )
    # Set afterwards, since a legend drops the names that start with an underscore.
    for text, name in zip(legend.texts, handles, strict=True):
        text.set(text=brief(name, 18), **AS_TEXT)
