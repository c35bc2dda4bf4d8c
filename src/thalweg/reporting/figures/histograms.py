"""Histograms of any tensors, as Matplotlib figures."""

import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from torch import Tensor, nn

from thalweg.core import models
from thalweg.core.checks import unknown
from thalweg.reporting.charts.chart import BLUE, brief
from thalweg.reporting.figures.axes import AS_TEXT, checked_axes, figure_of, note
from thalweg.reporting.figures.files import PictureFolder, stems
from thalweg.runs.layer_statistics import real_entries

Panels = list[tuple[str, Tensor]]

_BINS = 60
_COLUMNS = 4
_MOST_PANELS = 64


def histograms(source: Any, *, layer: str | None = None, ax: Axes | None = None) -> Figure:
    """Draw one panel for each tensor, from all of its entries.

    Args:
        source: A model, a state dict, one array, or arrays nested in dicts and lists.
        layer: Draw this layer alone. A tensor's layer is its name up to the last dot.
        ax: Where to draw, if there is just one tensor.

    Example:
        >>> [ax.get_title() for ax in histograms(nn.Sequential(nn.Linear(4, 2))).axes]
        ['0.weight', '0.bias']
    """
    layers = _layers(source)
    if layer is not None and layer not in layers:
        raise unknown("layer", str(layer), layers)
    panels = [p for name, its in layers.items() if layer in (None, name) for p in its]
    if ax := checked_axes(ax):
        if len(panels) > 1:
            raise ValueError(f"ax= has room for one tensor, not {len(panels)}. Leave it out.")
        _panel(ax, *panels[0])
        return figure_of(ax)
    if len(panels) > _MOST_PANELS:
        raise ValueError(
            f"{len(panels)} tensors are too many for one figure. Choose a layer=, or write a file "
            "for each layer with histogram_files."
        )
    return _grid(pyplot.figure(layout="constrained"), panels)


def histogram_files(
    source: Any, folder: str | os.PathLike[str], *, format: str = "png", transparent: bool = False
) -> dict[str, Path]:
    """Write `histograms` of each layer to a file of its own, and return the files by layer.

    Args:
        format: "png", "svg" or "pdf".
        transparent: Leave out the background.

    Example:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     histogram_files({"../head": [np.ones(3)]}, folder)["../head"].name
        '001-_head.png'
    """
    pictures, layers = PictureFolder(folder, format, transparent), _layers(source)
    return {
        name: pictures.write(_grid(Figure(layout="constrained"), panels), stem)
        for (name, panels), stem in zip(layers.items(), stems(layers), strict=True)
    }


def _layers(source: Any) -> dict[str, Panels]:
    if isinstance(source, nn.Module):
        tensors = models.weights_of(source).items()
        source = {
            name: tensor
            for name, tensor in tensors
            if isinstance(tensor, Tensor) and not name.endswith("num_batches_tracked")
        }
    layers: dict[str, Panels] = {}
    for name, tensor in _tensors(source, ""):
        layers.setdefault(name.rpartition(".")[0] or name, []).append((name, tensor))
    if not layers:
        raise ValueError("There is no tensor to draw: the model or the container is empty.")
    return layers


def _tensors(value: Any, name: str) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, list | tuple) and not all(map(np.isscalar, value)):
        value = dict(enumerate(value))
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _tensors(item, f"{name}.{key}" if name else str(key))
    elif isinstance(value, Tensor):
        yield name, value
    elif np.can_cast(array := np.asarray(value), np.complex128):
        yield name, torch.from_numpy(array.astype(np.result_type(array, np.float32), order="C"))
    else:
        raise TypeError(
            f"{name or 'The source'} is a {type(value).__name__}, not numbers. Pass a model "
            "(of a run, `run.model`), an array, or a dict of arrays."
        )


def _grid(figure: Figure, panels: Panels) -> Figure:
    columns = min(len(panels), _COLUMNS)
    rows = math.ceil(len(panels) / columns)
    figure.set_size_inches(3.6 * columns, 2.8 * rows)
    for place, panel in enumerate(panels, 1):
        _panel(figure.add_subplot(rows, columns, place), *panel)
    return figure


def _panel(ax: Axes, name: str, tensor: Tensor) -> None:
    entries = real_entries(tensor).cpu()
    finite = entries[entries.isfinite()].double().numpy()
    facts = "×".join(map(str, tensor.shape)) or "scalar"
    if non_finite := len(entries) - len(finite):
        facts += f", {non_finite:,} not finite"
    ax.set_title(brief(name, 40), fontsize="medium", **AS_TEXT)
    ax.set(xlabel=f"value ({facts})", ylabel="count")
    ax.spines[["top", "right"]].set_visible(False)
    if not len(finite):
        note(ax, "no finite entries")
        return
    low, high = finite.min(), finite.max()
    if np.isclose(low, high, rtol=1e-12, atol=1e-300):  # no room for bins
        low, high = low - (abs(low) or 1) / 2, high + (abs(low) or 1) / 2
    # An odd number, so that a constant stands in the middle of its bin.
    bins = min(_BINS, max(10, round(2 * math.sqrt(len(finite))))) | 1
    ax.stairs(*np.histogram(finite, bins, (low, high)), fill=True, color=BLUE)
    ax.xaxis.set_major_locator(MaxNLocator(5))
    ax.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    ax.ticklabel_format(scilimits=(-3, 4))
