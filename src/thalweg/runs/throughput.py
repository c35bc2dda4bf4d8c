"""`throughput.jsonl`: speed and memory, which differ each time and so stay out of the history.

`thalweg show` reads it, so importing this module must not import torch.
"""

import json
import math
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import torch

T = TypeVar("T")
Throughput = dict[str, NDArray[Any]]

FILE = "throughput.jsonl"
MEASURES = ("items_per_second", "data_wait", "peak_memory")

_COLUMNS = ("step", "time", "seconds", *MEASURES)


class ThroughputRecorder:
    """Appends a row every `interval` seconds of training, after cutting the file back to `step`.

    It reads only the host's clock. The host is never more than a few steps ahead of a GPU, so
    over seconds the two agree.
    """

    def __init__(
        self, run_folder: Path, step: int, device: "torch.device", *, interval: float = 5.0
    ) -> None:
        self._device, self._interval, self._peak = device, interval, 0
        self._waited = 0.0
        # The last step, and the time and the waiting of this row up to it.
        self._latest: tuple[int, float, float] | None = None
        self._file = (run_folder / FILE).open("a+b")
        self._file.seek(0)
        size = 0
        for line in self._file:
            if (row := _parse_row(line)) is None or row["step"] > step:
                break
            size += len(line)
        self._file.truncate(size)
        self._file.seek(size)
        self._begin_row(perf_counter())

    def watch(self, batches: Iterable[T]) -> Iterator[T]:
        """Pass batches on, and count the time that each takes to come as waiting."""
        asked = perf_counter()
        for batch in batches:
            self._waited += perf_counter() - asked
            yield batch
            asked = perf_counter()
        self._waited += perf_counter() - asked

    def add(self, step: int, items: float) -> None:
        """Count a finished step, and the samples or tokens in it."""
        now = perf_counter()
        self._items += items
        self._latest = step, now - self._began, self._waited
        if now - self._began >= self._interval:
            self._write_row()
            self._begin_row(now)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leave the block's time out, as for a validation."""
        since, waited = perf_counter(), self._waited
        try:
            yield
        finally:
            self._began += perf_counter() - since
            self._waited = waited

    def close(self) -> None:
        """Write the row of the last steps."""
        with self._file:
            self._write_row()

    def _begin_row(self, now: float) -> None:
        self._began, self._items, self._waited = now, 0.0, 0.0

    def _write_row(self) -> None:
        if self._latest is None:
            return
        (step, seconds, waited), self._latest = self._latest, None
        seconds = max(seconds, 1e-6)
        self._peak = max(self._peak, _memory(self._device))
        speed = self._items / seconds
        row = {
            "step": step,
            "time": round(time.time(), 3),
            "seconds": round(seconds, 6),
            "items_per_second": float(f"{speed:.6g}") if math.isfinite(speed) else None,
            "data_wait": round(min(waited / seconds, 1.0), 4),
            "peak_memory": self._peak or None,
        }
        self._file.write(f"{json.dumps(row)}\n".encode())
        self._file.flush()


def _parse_row(line: bytes) -> dict[str, float] | None:
    """Read a line of the file, unless it is damaged or still being written."""
    with suppress(ValueError, KeyError, TypeError, OverflowError):
        if line.endswith(b"\n"):
            row = json.loads(line)
            values = {
                name: math.nan if row[name] is None else float(row[name]) for name in _COLUMNS
            }
            return values | {"step": int(row["step"])}
    return None


def read_throughput(run_folder: Path) -> Throughput:
    """Return a column for each name, empty if the run has no file."""
    rows = []
    with suppress(FileNotFoundError), (run_folder / FILE).open("rb") as file:
        rows = list(filter(None, map(_parse_row, file)))
    return {
        name: np.array([row[name] for row in rows], np.int64 if name == "step" else float)
        for name in _COLUMNS
    }


def overall(throughput: Throughput) -> dict[str, float]:
    """Return the whole run's speed, share of waiting and peak memory, as far as they are known."""
    found = {}
    for name in MEASURES:
        known = np.isfinite(throughput[name]) & (throughput["seconds"] > 0)
        values, seconds = throughput[name][known], throughput["seconds"][known]
        if values.size:
            is_peak = name == "peak_memory"
            found[name] = int(values.max()) if is_peak else float(values @ seconds / seconds.sum())
    return found


def _memory(device: "torch.device") -> int:
    """Return the peak in bytes, or 0 if it is unknown. No call here waits for the device."""
    import torch

    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if device.type == "mps":  # which keeps no peak, but whose cache stays near it
        return torch.mps.driver_allocated_memory()
    if device.type != "cpu" or sys.platform == "win32":
        return 0
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
