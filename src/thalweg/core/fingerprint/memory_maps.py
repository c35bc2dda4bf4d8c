"""Arrays and tensors that lie in a mapped file, and so count by their place in it."""

import os
import stat
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.lib.array_utils import byte_bounds
from torch import Tensor

from thalweg.core.fingerprint.anatomy import Parts
from thalweg.core.fingerprint.bulk import LARGE
from thalweg.core.fingerprint.stand_ins import DataFile

_MAPS, _MOUNTS = Path("/proc/self/maps"), Path("/proc/self/mountinfo")
# These never write pages back, so a write through a map need not move the file's time.
_IN_MEMORY = {"tmpfs", "devtmpfs", "ramfs", "hugetlbfs"}


@dataclass(frozen=True)
class _Region:
    """One line of the kernel's list of this process's maps."""

    start: int
    end: int
    access: str
    offset: int
    device: str
    inode: int
    path: str


def dissect(value: Any) -> tuple[str, Parts] | None:
    """Describe a large array or tensor without reading it. None unless a file holds its values."""
    if isinstance(value, np.ndarray) and value.nbytes > LARGE and not value.flags.owndata:
        first, (low, high) = value.ctypes.data, byte_bounds(value)
        label = f"array {value.dtype} {value.shape} {value.strides}"
    elif isinstance(value, Tensor) and _is_dense(value) and value.nbytes > LARGE:
        steps = sum((n - 1) * step for n, step in zip(value.shape, value.stride(), strict=True))
        first = low = value.data_ptr()
        high = low + (steps + 1) * value.itemsize
        label = f"tensor {value.dtype} {tuple(value.shape)} {value.stride()}"
    else:
        return None
    if (found := locate(low, high)) is None:
        return None
    file, offset = found
    return f"mapped {label} {offset + first - low}", [("file", file)]


def locate(low: int, high: int) -> tuple[DataFile, int] | None:
    """Return the file that holds the bytes between two addresses, and their offset in it.

    Returns None unless every later change to those bytes will show in the file and its times.
    """
    try:
        regions = [_region(line) for line in os.fsdecode(_MAPS.read_bytes()).split("\n")[:-1]]
        region = next((r for r in regions if r.start <= low and high <= r.end), None)
        if region is None or not region.inode or region.access in ("rw-p", "rwxp"):
            return None
        status = Path(region.path).stat()  # fails for a deleted file, whose name is marked
        if status.st_ino != region.inode or not stat.S_ISREG(status.st_mode):
            return None
        if any(r.path == region.path and r.access[1::2] == "ws" for r in regions):
            if _file_system(region.device) in _IN_MEMORY:
                return None
            # Only the first write to a clean page moves the time, so clean them all.
            with Path(region.path).open("rb") as file:
                os.fsync(file.fileno())
    except OSError:
        return None
    return DataFile(region.path), region.offset + low - region.start


def _is_dense(tensor: Tensor) -> bool:
    if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.layout is not torch.strided:
        return False
    return tensor.is_cpu and not (
        tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg()
    )


def _region(line: str) -> _Region:
    span, access, offset, device, inode, *path = line.split(maxsplit=5)
    start, end = (int(address, 16) for address in span.split("-"))
    return _Region(start, end, access, int(offset, 16), device, int(inode), "".join(path))


def _file_system(device: str) -> str | None:
    numbers = ":".join(str(int(number, 16)) for number in device.split(":"))
    for line in os.fsdecode(_MOUNTS.read_bytes()).splitlines():
        if line.split()[2] == numbers:
            return line.partition(" - ")[2].split()[0]
    return None
