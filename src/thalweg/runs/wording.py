"""Formatting numbers, lists and steps for the sentences of findings and reports."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

from thalweg.engine.result import PHASES


def number(value: float, figures: int = 4) -> str:
    """Round a number, and write it out in full while it is short.

    Example:
        >>> [number(value) for value in (0.123456, 65536.0, 3e-7)]
        ['0.1235', '65,536', '3e-07']
    """
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e8 else f"{value:.{figures}g}"


def percent(share: float) -> str:
    """Write a share that is known to be above 0."""
    return f"{share:.0%}" if share >= 0.01 else "under 1%"


def counted(count: int, noun: str) -> str:
    """Put a count before a noun whose plural ends in s."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(items: Sequence[str], most: int = 4) -> str:
    """Join the first few items. A single further one is named, as that is no longer.

    Example:
        >>> listed("abc", most=2), listed("abcd", most=2)
        ('a, b and c', 'a, b and 2 more')
    """
    rest = len(items) - most
    *first, last = items if rest <= 1 else [*items[:most], f"{rest:,} more"]
    return f"{', '.join(first)} and {last}" if first else last


def at_steps(steps: Any) -> str:
    """Name the first few of some steps."""
    if len(steps) == 1:
        return f"step {steps[0]:,}"
    return (
        f"steps {listed([str(step) for step in steps])}"  # no "1,000", as commas separate the steps
    )


def ranges(steps: Sequence[int]) -> str:
    """Write ascending steps, with three or more in a row as a range.

    Example:
        >>> ranges([3, 4, 7, 8, 9, 20])
        '[3, 4, 7–9, 20]'
    """
    parts: list[str] = []
    for _, pairs in groupby(enumerate(steps), lambda pair: pair[1] - pair[0]):
        stretch = [str(step) for _, step in pairs]
        parts += [f"{stretch[0]}–{stretch[-1]}"] if stretch[2:] else stretch
    return f"[{', '.join(parts)}]"


def place(phase: str, layer: str | None) -> str:
    """Say where a step went non-finite."""
    where = PHASES.get(phase, phase)
    return where if layer is None or phase == "input" else f"{where}, at layer “{layer}”"


def machine(start: dict[str, Any]) -> str:
    """Describe the devices of an entry of `Record.starts`."""
    ranks = start.get("ranks", 1)
    # Mended here, since a resume compares the recorded text with that of its own machine.
    device = str(start["device"]).replace(", 1 threads)", ", 1 thread)")
    return device if ranks == 1 else f"{ranks} ranks of {device}"
