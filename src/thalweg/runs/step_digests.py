"""`digests.bin` and `samples.bin`: a row of digests for each step."""

import struct
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from thalweg.engine.result import StepResult

_WIDTH = 8  # bytes of a digest


class StepDigests(NamedTuple):
    """One row of `digests.bin`. A step that was not recorded has zeros."""

    batches: int
    outcome: int
    metrics: int

    @classmethod
    def of(cls, batches: int, result: StepResult) -> "StepDigests":
        # The loss and the gradient's norm depend on every weight, so they stand for the weights.
        outcome = result.loss, result.grad_norm, result.lr, result.loss_scale, result.skipped
        spelled = repr([float(value) for value in outcome]), repr(sorted(result.metrics.items()))
        return cls(batches, *(xxh3_64_intdigest(text.encode()) for text in spelled))


class DigestWriter:
    """Appends rows, after giving the file the length of this many steps."""

    def __init__(self, path: Path, steps: int, columns: int = len(StepDigests._fields)) -> None:
        self._file, self._row = path.open("ab", buffering=0), struct.Struct(f"<{columns}Q")
        size = self._row.size
        self._file.truncate(min(steps, self._file.tell() // size) * size)  # a cut row
        self._file.truncate(steps * size)

    def append(self, digests: Sequence[int]) -> None:
        self._file.write(self._row.pack(*digests))

    def close(self) -> None:
        self._file.close()


def digests_of(path: Path, step: int) -> StepDigests:
    """Return one step's row."""
    return StepDigests(*read_digests(path, step, step)[0].tolist())


def read_digests(
    path: Path, first: int, last: int, columns: int = len(StepDigests._fields)
) -> NDArray[np.uint64]:
    """Return the rows of these steps, counted from 1. Those that the file lacks are zeros."""
    row, content = columns * _WIDTH, b""
    size = (last - first + 1) * row
    if path.is_file():
        with path.open("rb") as file:
            file.seek((first - 1) * row)
            content = file.read(size)
    whole = content[: len(content) - len(content) % row]
    return np.frombuffer(whole.ljust(size, b"\0"), "<u8").reshape(-1, columns)
