"""What a chart shows, in terms that both Plotly and Matplotlib can draw.

All text here is plain. Each renderer keeps it from being read as its own markup.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from thalweg.core.notices import printable
from thalweg.reporting.abbreviation import abbreviated

Array = NDArray[Any]
Symbol = Literal["cross", "ring", "back", "rule"]
Style = Literal[
    "line", "mean", "faint", "area", "path", "points", "specks", "star", "names", "branch"
]

# Okabe and Ito's palette, which colour-blind readers can tell apart, less its black and yellow.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00")
BLUE, ORANGE, GREEN, PINK, _, RED = COLOURS
GREY = "#7b8594"
# The reasons for a cell without a value that are drawn in red. Others are no fault, and grey.
FAULTS = ("exactly 0", "no gradient", "not finite")


@dataclass(frozen=True)
class Axis:
    """A scale of position or of colour.

    Attributes:
        limits: None fits the data.
        counts: Its values are whole numbers, such as steps.
        names: What the positions 0, 1, 2... stand for, from the top down.
        bare: Its values mean nothing, so it has no ticks.
        like_x: A unit is as long as on the x axis.
    """

    title: str
    log: bool = False
    limits: tuple[float, float] | None = None
    counts: bool = False
    names: Sequence[str] = ()
    bare: bool = False
    like_x: bool = False


STEPS = Axis("step", counts=True)


@dataclass(frozen=True)
class Series:
    """Points, joined or not. Those that are not finite are gaps.

    Attributes:
        name: Its entry in the legend, unless it is not `listed`.
        variant: Chooses a dash, or a shape of points, where colours alone would not do.
        z: Heights, above a surface.
        shades: A quantity that colours each point.
        notes: What to say about each point: under the pointer or, as "names", in its place.
        steps: The step of each point, by which a replay reveals them.
        owners: For each point, the names of the series that it belongs to, and is hidden with.
    """

    name: str
    x: Array
    y: Array
    colour: str = BLUE
    style: Style = "line"
    variant: int = 0
    listed: bool = True
    z: Array | None = None
    shades: Array | None = None
    notes: Sequence[str] = ()
    steps: Array | None = None
    owners: Sequence[Sequence[str]] = ()

    @property
    def is_sparse(self) -> bool:
        """Whether a line has so few points that each deserves a dot."""
        return len(self.x) <= 50


@dataclass(frozen=True)
class Events:
    """Places on the x axis: a rule across the chart, or a symbol along its top.

    Attributes:
        owners: For each, the names of the series that it belongs to, and is hidden with.
    """

    name: str
    x: Array
    symbol: Symbol
    colour: str
    notes: Sequence[str] = ()
    owners: Sequence[Sequence[str]] = ()


@dataclass(frozen=True)
class Field:
    """Values on a grid, indexed [y, x]. Those that are not finite are gaps.

    A "density" runs from 0, which is left blank, to 100.

    Attributes:
        reasons: For "cells": why each has no colour on the scale, and "" where it has one.
    """

    x: Array
    y: Array
    values: Array
    scale: Axis
    style: Literal["contour", "surface", "cells", "density"]
    reasons: Array | None = None

    @property
    def heights(self) -> Array:
        """The values as they are drawn."""
        return self.height_of(self.values)

    def height_of(self, values: ArrayLike) -> Array:
        """Return logarithms on a logarithmic scale, which neither renderer has in 3-D."""
        with np.errstate(all="ignore"):
            heights = np.log10(values) if self.scale.log else np.asarray(values)
        return np.where(np.isfinite(heights), heights, np.nan)

    @property
    def span(self) -> tuple[float, float]:
        """The heights at which the colours start and end. They differ even on a flat field."""
        shown = finite(self.height_of(self.scale.limits) if self.scale.limits else self.heights)
        low, high = (float(shown.min()), float(shown.max())) if shown.size else (0.0, 1.0)
        if math.isclose(low, high, rel_tol=1e-6, abs_tol=1e-30):
            return low - max(abs(low), 1) / 20, high + max(abs(high), 1) / 20
        return low, high

    def ticks(self) -> dict[float, str]:
        """Return a few round values, by their heights."""
        ticks = (log_ticks if self.scale.log else _even_ticks)(*self.span)
        return {float(self.height_of(tick)): f"{tick:g}".replace("e-0", "e-") for tick in ticks}


@dataclass(frozen=True)
class Chart:
    """One pair of axes, or a surface, with all that is drawn on it.

    Attributes:
        note: A sentence on how to read it.
        tall: It needs more height than a curve does.
        compares: Its series stand for runs, so even a lone one needs its name.
    """

    title: str
    x: Axis
    y: Axis
    series: Sequence[Series] = ()
    events: Sequence[Events] = ()
    field: Field | None = None
    note: str = ""
    tall: bool = False
    compares: bool = False

    @property
    def is_3d(self) -> bool:
        """Whether it is a surface."""
        return self.field is not None and self.field.style == "surface"

    @cached_property
    def short_names(self) -> dict[str, str]:
        """What a legend calls each series and each kind of event."""
        names = dict.fromkeys([*(one.name for one in self.series), *(e.name for e in self.events)])
        return dict(zip(names, abbreviated(names, 48), strict=True))

    @property
    def has_legend(self) -> bool:
        """Whether its marks need telling apart."""
        is_plain = self.field is None and not self.events and not self.compares
        entries = sum(series.listed for series in self.series) + len(self.events)
        return entries > (1 if is_plain else 0) and not self.is_3d


def finite(values: ArrayLike) -> Array:
    """Return the finite values, flattened."""
    array = np.asarray(values)
    return np.asarray(array[np.isfinite(array)])


def _even_ticks(low: float, high: float) -> list[float]:
    """Return a few round numbers from `low` to `high`.

    Example:
        >>> _even_ticks(0.13, 0.9)
        [0.2, 0.4, 0.6, 0.8]
    """
    power = 10.0 ** math.floor(math.log10((high - low) / 6))
    gap = next(digit * power for digit in (1, 2, 5, 10) if high - low <= 6.1 * digit * power)
    multiples = range(math.ceil(low / gap), math.floor(high / gap) + 1)
    return [float(f"{multiple * gap:.12g}") for multiple in multiples]


def log_ticks(low: float, high: float) -> list[float]:
    """Return a few round numbers between 10 to the power of `low` and of `high`.

    Example:
        >>> log_ticks(-1.1, 0.5)
        [0.1, 0.2, 0.5, 1.0, 2.0]
    """
    if high - low < 0.8:
        return _even_ticks(10**low, 10**high)
    leading = (1, 2, 5) if high - low <= 2.5 else (1,)
    powers = range(math.floor(low), math.ceil(high) + 1, 1 + int(high - low) // 7)
    ticks = (float(f"{digit}e{power}") for power in powers for digit in leading)
    return [tick for tick in ticks if tick > 0 and low <= math.log10(tick) <= high]


def rows_height(axis: Axis) -> int:
    """Return the pixels for an axis of names: a line of text each, or enough to see every row."""
    return max(min(24 * len(axis.names), 480), 2 * len(axis.names), 120)


def row_labels(axis: Axis) -> list[str]:
    """Return an axis's names, short enough to stand beside their rows."""
    return abbreviated(axis.names, 24)


def named_ticks(axis: Axis) -> dict[int, str]:
    """Return as many of an axis's names as can be read, by their positions."""
    stride = math.ceil(15 * len(axis.names) / rows_height(axis))
    return dict([*enumerate(row_labels(axis))][::stride])


def brief(text: str, most: int = 48) -> str:
    """Fit text on one short line. Both ends stay, since names tend to differ at one of them.

    Example:
        >>> brief("encoder.layers.11.attention.weight", 20)
        'encoder.la…on.weight'
    """
    text = printable(text)
    return text if len(text) <= most else f"{text[: most // 2]}…{text[1 - most // 2 :]}"


def colour_and_variant(number: int) -> tuple[str, int]:
    """Style the nth of many series: the colours come round again with another dash or shape."""
    return COLOURS[number % len(COLOURS)], number // len(COLOURS)
