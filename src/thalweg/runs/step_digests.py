"""`digests.bin`: for each step, digests of its batches, its outcome and its metrics."""

import struct
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from thalweg.engine.result import StepResult

_ROW = struct.Struct("<3Q")


class StepDigests(NamedTuple):
    """One row of the file. A step that was not recorded has zeros."""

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

    def __init__(self, path: Path, steps: int) -> None:
        self._file = path.open("ab", buffering=0)
        self._file.truncate(min(steps, self._file.tell() // _ROW.size) * _ROW.size)  # a cut row
        self._file.truncate(steps * _ROW.size)

    def append(self, digests: StepDigests) -> None:
        self._file.write(_ROW.pack(*digests))

    def close(self) -> None:
        self._file.close()


def digests_of(path: Path, step: int) -> StepDigests:
    """Return one step's row."""
    return StepDigests(*read_digests(path, step, step)[0].tolist())


def read_digests(path: Path, first: int, last: int) -> NDArray[np.uint64]:
    """Return the rows of these steps, counted from 1. Those that the file lacks are zeros."""
    size, content = (last - first + 1) * _ROW.size, b""
    if path.is_file():
        with path.open("rb") as file:
            file.seek((first - 1) * _ROW.size)
            content = file.read(size)
    whole = content[: len(content) - len(content) % _ROW.size]
    return np.frombuffer(whole.ljust(size, b"\0"), "<u8").reshape(-1, len(StepDigests._fields))
