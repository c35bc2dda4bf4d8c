"""A checkpoint's tensors, as places in files that are read when they are used."""

import json
import math
import os
import tempfile
import weakref
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from thalweg.core.fingerprint.bulk import bytes_of

_SMALL = 2**16  # bytes that are cheaper to read than to map


@dataclass(frozen=True)
class OnDisk:
    """Where a tensor lies in a file.

    The pages of a mapped file count as the process's memory until it is unmapped. So each `read`
    maps it afresh, for as long as the tensor that it returns is kept.
    """

    path: Path
    version: tuple[int, int]
    start: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def size(self) -> int:
        """The bytes from the tensor's first element to the end of its last."""
        last = sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))
        return (last + 1) * self.dtype.itemsize if math.prod(self.shape) else 0

    def read(self) -> Tensor:
        """Return the tensor. Writing to it does not change the file."""
        if not (size := self.size):
            return torch.empty(self.shape, dtype=self.dtype)
        if version_of(self.path) != self.version:
            raise ValueError(f"{self.path} has changed while it was being read. Use a copy of it.")
        if size < _SMALL or self.start % self.dtype.itemsize:
            content = torch.empty(size, dtype=torch.uint8)
            with self.path.open("rb") as file:
                file.seek(self.start)
                if file.readinto(content.numpy().data) < size:
                    raise ValueError(f"{self.path} is damaged: it ends within a tensor.")
        else:
            whole = torch.from_file(str(self.path), False, self.start + size, dtype=torch.uint8)
            content = whole[self.start :]
        return content.view(self.dtype).as_strided(self.shape, self.strides)


Entry = Tensor | OnDisk


def entries_in(path: Path) -> dict[str, OnDisk]:
    """Return where each tensor of a safetensors file lies."""
    version = version_of(path)
    try:
        with safe_open(path, framework="pt") as stored:  # which checks the header
            tensors = {name: stored.get_tensor(name) for name in stored.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged, or is not a safetensors file: {error}") from error
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
    starts = {name: 8 + length + header[name]["data_offsets"][0] for name in tensors}
    return {
        name: OnDisk(path, version, starts[name], t.dtype, tuple(t.shape), t.stride())
        for name, t in tensors.items()
    }


def read(entry: Entry) -> Tensor:
    """Return the entry's tensor."""
    return entry.read() if isinstance(entry, OnDisk) else entry


def writable(entry: Entry) -> Tensor:
    """Return the entry's tensor on the CPU, for code that may change it in place."""
    return entry.read() if isinstance(entry, OnDisk) else entry.detach().to("cpu", copy=True)


def spill(tensor: Tensor) -> Entry:
    """Copy a tensor that no checkpoint holds to a temporary file, which ends with the entry."""
    if tensor.layout is not torch.strided or tensor.nbytes < _SMALL:
        return writable(tensor)
    tensor = tensor.detach().cpu().contiguous()
    descriptor, name = tempfile.mkstemp(prefix="thalweg-")
    path = Path(name)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(bytes_of(tensor))
    except OSError as error:
        path.unlink()
        error.add_note(f"Converted weights are kept in {path.parent}. Set TMPDIR to move them.")
        raise
    entry = OnDisk(path, version_of(path), 0, tensor.dtype, tuple(tensor.shape), tensor.stride())
    weakref.finalize(entry, path.unlink, missing_ok=True)
    return entry


def version_of(path: Path) -> tuple[int, int]:
    """Return a value that changes when the file is written."""
    status = path.stat()
    return status.st_size, status.st_mtime_ns
