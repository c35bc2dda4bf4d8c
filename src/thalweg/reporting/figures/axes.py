"""Checking or creating the Matplotlib axes that a figure is drawn on."""

from typing import Any

from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.figure import Figure

AS_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}


def checked_axes(ax: object) -> Axes | None:
    """Refuse what `pyplot.subplots` returns besides one pair of axes."""
    if ax is not None and not isinstance(ax, Axes):
        raise TypeError(
            f"ax must be one Matplotlib Axes, got {type(ax).__name__}. Of several, pass one, "
            "such as axes[0]."
        )
    return ax


def axes_or_new(ax: object, width: float, height: float) -> Axes:
    """Return `ax`, or else those of a new figure of this many inches."""
    return checked_axes(ax) or pyplot.subplots(figsize=(width, height), layout="constrained")[1]


def note(ax: Axes, text: str) -> None:
    """Write a note in the middle of empty axes."""
    ax.text(0.5, 0.5, text, ha="center", va="center", transform=ax.transAxes)


def figure_of(ax: Axes) -> Figure:
    """Return the whole figure, also if `ax` is in a subfigure."""
    return ax.figure.figure
