"""`metrics.jsonl`: a line for each step, and one for each validation."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, suppress
from itertools import chain, takewhile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic_core import from_json

from thalweg.core import files
from thalweg.core.notices import warn
from thalweg.runs.record import plain

History = dict[str, NDArray[Any]]

_BLOCK = 2**16  # bytes
_TEXTS = ("culprit", "phase")
_COLUMNS = {"step": np.int64, "epoch": np.int64, "skipped": np.bool_}
# Every history has these, also where no row does.
_NUMBERS = (
    *("seconds", "lr", "grad_norm", "train/loss", "loss_scale"),
    *("bad_batch", "bad_rank", "rolled_back_to"),
)

_STRICT_JSON = json.JSONEncoder(allow_nan=False)


class MetricsWriter:
    """Appends rows, after cutting the file back to the `size` that a checkpoint recorded."""

    def __init__(self, path: Path, size: int) -> None:
        self._file = path.open("a+b")
        if self._file.tell() < size:
            warn(f"{path} has lost its end, so the history has a gap. Training is not affected.")
            self._file.seek(0)
            size = self._file.read().rfind(b"\n") + 1
        self._file.truncate(size)
        self.size = self._file.seek(size)

    def append(self, row: Mapping[str, Any]) -> None:
        """Write a row, where a report on the running job can see it."""
        try:
            line = _STRICT_JSON.encode(row)
        except ValueError:
            line = json.dumps(plain(row))
        self.size += self._file.write(f"{line}\n".encode())
        self._file.flush()

    def close(self) -> None:
        self._file.close()


def read_history(path: Path, expected: Iterable[str] = ()) -> History:
    """Return a column for each name and a row for each step. Absent values are NaN, or None.

    Args:
        expected: Further names that get a column, even if no row has them.
    """
    # A name at a time for a block of lines, since a cell at a time is slow for a million steps.
    cells: dict[str, list[tuple[NDArray[np.intp], NDArray[Any]]]] = defaultdict(list)
    count, last_step = 0, -1
    for rows in _blocks(path):
        steps = np.array([row["step"] for row in rows])
        places = count - 1 + np.cumsum(np.diff(steps, prepend=last_step) != 0)
        count, last_step = places[-1] + 1, steps[-1]
        for name in dict.fromkeys(chain.from_iterable(rows)):
            values = [row[name] for row in rows if name in row]
            where = places if len(values) == len(rows) else places[[name in row for row in rows]]
            cells[name].append((where, np.array(values, object if name in _TEXTS else float)))

    history: History = {}
    for name in dict.fromkeys([*_COLUMNS, *cells, *_NUMBERS, *_TEXTS, *expected]):
        blank = None if name in _TEXTS else 0 if name in _COLUMNS else math.nan
        history[name] = np.full(count, blank, _COLUMNS.get(name))
        for where, column in cells[name]:
            history[name][where] = column
    return history


def read_summary(path: Path) -> dict[str, float]:
    """Return the last value of each metric. Skipped steps changed nothing, and do not count."""
    last: dict[str, Any] = {}
    for row in chain.from_iterable(_blocks(path)):
        # A validation replaces an earlier one, whatever its sets and metrics were.
        if _is_validation(row):
            last = {name: value for name, value in last.items() if not name.startswith("val/")}
        if not row.get("skipped"):
            last |= row
    return {name: float(value) for name, value in last.items() if name not in _COLUMNS}


def passed_over(history: History) -> NDArray[np.bool_]:
    """Mark the rows of `skip_steps`, which unlike other skipped ones have computed nothing."""
    is_idle = history["skipped"] & ~history["phase"].astype(bool)
    mask: NDArray[np.bool_] = (
        is_idle & np.isnan(history["train/loss"]) & np.isnan(history["grad_norm"])
    )
    return mask


def copy_rows(source: Path, target: Path, last: int, *, with_last_validation: bool) -> None:
    """Write the rows of the steps up to `last` to a new file."""
    with files.atomic(target) as temporary, closing(MetricsWriter(temporary, 0)) as writer:
        rows = chain.from_iterable(_blocks(source))
        for row in takewhile(lambda row: row["step"] <= last, rows):
            if with_last_validation or row["step"] < last or not _is_validation(row):
                writer.append(row)


def _is_validation(row: Mapping[str, Any]) -> bool:
    return "seconds" not in row and any(name.startswith("val/") for name in row)


def _blocks(path: Path) -> Iterator[list[dict[str, Any]]]:
    """Yield the file's rows in lists, none of which is empty."""
    if not path.exists():
        return
    with path.open("rb") as file:
        number, is_whole = 1, True
        while is_whole and (lines := file.readlines(_BLOCK)):
            if not (is_whole := lines[-1].endswith(b"\n")):
                lines.pop()  # being written, or cut by a kill
            if rows := _all_at_once(lines) or list(_one_by_one(lines, number, path)):
                yield rows
            number += len(lines)


def _all_at_once(lines: list[bytes]) -> list[dict[str, Any]] | None:
    with suppress(ValueError, KeyError, TypeError):
        rows: list[dict[str, Any]] = from_json(b"[" + b",".join(lines) + b"]")
        if len(rows) == len(lines) and all(type(row["step"]) is int for row in rows):
            return rows
    return None


def _one_by_one(lines: list[bytes], first: int, path: Path) -> Iterator[dict[str, Any]]:
    for number, line in enumerate(lines, first):
        try:
            row = json.loads(line)
            row["step"] = int(row["step"])
        except (ValueError, KeyError, TypeError):
            warn(f"Line {number} of {path} is damaged, and is left out of the history.")
        else:
            yield row
