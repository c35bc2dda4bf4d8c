"""Plain text for standard output: what users wrote is never markup, and is never cut short."""

import json
from collections.abc import Sequence
from typing import Any

from rich.cells import cell_len

from thalweg.core.notices import printable


def print_line(text: str) -> None:
    """Write one line, with its control characters escaped."""
    print(printable(text), flush=True)


def print_table(rows: Sequence[Sequence[str]]) -> None:
    """Write rows in aligned columns, leaving out those that are empty throughout."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (c + " " * (w - cell_len(c)) for c, w in zip(row, widths, strict=True) if w)
        print_line("  ".join(padded).rstrip())


def print_json(value: Any) -> None:
    """Write JSON in ASCII, which escapes every control character."""
    print(json.dumps(value, indent=2), flush=True)


def heading(name: str) -> str:
    """Spell a setting as a job file does."""
    is_argument = name.startswith(("config.model.", "config.loss.", "config.data."))
    return name.removeprefix("config.") if is_argument else name


def spelled(value: Any, figures: int | None = None) -> str:
    """Spell a value for a cell, rounding a float to `figures` if they are given."""
    if value is None:
        return "-"
    if isinstance(value, float) and figures:
        return f"{value:.{figures}g}"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
