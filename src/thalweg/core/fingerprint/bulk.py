"""The bytes of tensors and arrays. A large one is read once, on several threads, and not copied."""

import hashlib
import weakref
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor

from thalweg.core.torch_compat import write_count

Bulk = Tensor | np.ndarray[Any, Any]

# In bytes. Stored digests depend on the first two.
LARGE = 2**24
_BLOCK = 2**22
_SAMPLE = 2**18


def bulk_of(value: Any) -> Bulk | None:
    """Return a dense tensor, an array or a byte string as bulk; None for other values."""
    if isinstance(value, Tensor):
        is_dense = value.layout is torch.strided and not (value.is_quantized or value.is_meta)
        return value if is_dense else None
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.hasobject or value.dtype.names:
            return None
        # Subclasses such as `matrix` index in their own way. A `Reader` knows a map by its id.
        return value if isinstance(value, np.memmap) else np.asarray(value)
    if isinstance(value, bytes | bytearray | memoryview):
        return np.frombuffer(bytes(value) if isinstance(value, memoryview) else value, np.uint8)
    return None


class Reader:
    """Reads bulk, and remembers what is large, as training and validation data often share it."""

    def __init__(self) -> None:
        self._digests: dict[tuple[int, bytes], tuple[weakref.ref[Bulk], bytes]] = {}

    def read(self, bulk: Bulk) -> bytes | memoryview:
        """Return the bytes that stand for the values: their own, or the digests of their blocks."""
        if bulk.nbytes <= LARGE:
            return bytes_of(bulk)
        key = id(bulk), hashlib.sha256(glimpse(bulk)).digest()
        if key not in self._digests or self._digests[key][0]() is not bulk:  # ids are reused
            with ThreadPoolExecutor(torch.get_num_threads()) as pool:
                # Metal aborts the process if two threads copy from it at once.
                is_on_mps = isinstance(bulk, Tensor) and bulk.device.type == "mps"
                digests = b"".join((map if is_on_mps else pool.map)(_digest, _blocks(bulk)))
            self._digests[key] = weakref.ref(bulk), digests
        return self._digests[key][1]


def glimpse(bulk: Bulk) -> bytes | memoryview:
    """Return something cheap that a write in this process is likely, but not sure, to change."""
    if type(bulk) is Tensor and not bulk.is_inference():
        return b"%d %d" % (id(bulk), write_count(bulk))
    # NumPy counts no writes, and parameters are often written through `.data`.
    step = (bulk.nbytes // _SAMPLE) | 1
    if step == 1:
        return bytes_of(bulk)
    flat = bulk.detach().flatten() if isinstance(bulk, Tensor) else bulk.flat
    return bytes_of(flat[::step])


def _blocks(bulk: Bulk) -> Iterator[Bulk]:
    """Cut along the first axes, so that no digest depends on strides, devices or threads."""
    if bulk.nbytes <= _BLOCK or bulk.ndim == 0:
        yield bulk
    elif rows := _BLOCK // (bulk.nbytes // len(bulk)):
        yield from (bulk[start : start + rows] for start in range(0, len(bulk), rows))
    else:
        for index in range(len(bulk)):
            yield from _blocks(bulk[index, ...])


def _digest(block: Bulk) -> bytes:
    return hashlib.sha256(bytes_of(block)).digest()


def byte_tensor(tensor: Tensor) -> Tensor:
    """Return a dense tensor's entries in row-major order, as bytes on its device."""
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    # Not `flatten`, which leaves a tensor of one entry its stride.
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def bytes_of(bulk: Bulk) -> memoryview:
    """Return the values in row-major order."""
    if isinstance(bulk, Tensor):
        flat = byte_tensor(bulk.detach().cpu())
        # `numpy()` forbids resizing a tensor for good, and quantization resizes small buffers.
        return (flat.clone() if len(flat) <= _SAMPLE else flat).numpy().data
    return np.ascontiguousarray(bulk).reshape(-1).view(np.uint8).data
