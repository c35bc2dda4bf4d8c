"""Recognising tensors by their content, without copying them off their device."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import xxhash
from torch import Tensor

from thalweg.core.fingerprint.bulk import byte_tensor
from thalweg.core.tensor_files import Reference, is_dense
from thalweg.weights.entries import OnDisk
from thalweg.weights.references import digest_of

OwnRows = Callable[[Any], Any]

_PREFIX = 16  # entries, by which nearly all other tensors are ruled out
_ROW = 4096  # 32-bit words that give two sums
_CHUNK = 2**24  # bytes that are widened at a time


class ContentIndex:
    """Tells which stored tensor, if any, has the same dtype, shape and bits as a live one.

    Args:
        stored: The tensors of the base, by their digests.
        own_rows: Returns a rank's rows of a sharded tensor, which are then recognised too.
    """

    def __init__(self, stored: Mapping[str, OnDisk], own_rows: OwnRows | None = None) -> None:
        self._by_digest: dict[str, tuple[str, tuple[int, int] | None]] = {}
        self._by_checksum: dict[str, str] = {}
        self._prefixes: dict[object, set[bytes]] = {}
        for digest, entry in stored.items():
            tensor = entry.read()
            if own_rows and tensor.ndim and (rows := own_rows(range(len(tensor)))):
                self._add(own := own_rows(tensor), digest_of(own), digest, (rows.start, rows.stop))
            self._add(tensor, digest, digest, None)

    def find(self, tensor: Tensor) -> Reference | None:
        """Return a new reference to the stored tensor that equals this one."""
        prefixes = self._prefixes.get((tensor.dtype, tensor.shape))
        if not (prefixes and is_referable(tensor) and _prefix(tensor) in prefixes):
            return None
        checksum = checksum_of(tensor)
        digest = checksum if _is_on_host(tensor) else self._by_checksum.get(checksum)
        digest = digest or digest_of(tensor)  # a device's tensor is copied the first time
        if digest not in self._by_digest:
            return None
        self._by_checksum[checksum] = digest
        return Reference(*self._by_digest[digest])

    def _add(self, tensor: Tensor, own: str, whole: str, rows: tuple[int, int] | None) -> None:
        self._prefixes.setdefault((tensor.dtype, tensor.shape), set()).add(_prefix(tensor))
        self._by_digest[own] = whole, rows


def is_referable(value: object) -> bool:
    """Tell whether a value is a tensor that a file holds just as it lies in memory."""
    return is_dense(value) and not (value.is_complex() or value.is_neg())


def checksum_of(tensor: Tensor) -> str:
    """Return a text that changes with any bit of the tensor, computed where the tensor is."""
    if _is_on_host(tensor):
        return digest_of(tensor)
    # Multilinear hashing. Two rows of 32-bit words that differ have the same sum under random
    # 64-bit factors with a probability of at most 2**-33, and each row gives two sums.
    seeded = torch.Generator().manual_seed(0)
    factors = torch.empty(2, _ROW, dtype=torch.int64, device="cpu")
    factors = factors.random_(-(2**63), None, generator=seeded).to(tensor.device)
    sums: list[Tensor] = []
    for chunk in byte_tensor(tensor).split(_CHUNK):
        padded = torch.cat([chunk, chunk.new_zeros(-len(chunk) % (4 * _ROW))])
        words = padded.view(torch.int32).view(-1, _ROW).long()
        sums += ((words * row).sum(1) for row in factors)
    checksum = xxhash.xxh3_128(f"sums of {tensor.dtype} {tuple(tensor.shape)}".encode())
    checksum.update(torch.cat(sums).cpu().numpy().tobytes())
    return checksum.hexdigest()


def _is_on_host(tensor: Tensor) -> bool:
    return tensor.is_cpu


def _prefix(tensor: Tensor) -> bytes:
    return bytes(byte_tensor(tensor.detach().reshape(-1)[:_PREFIX]).tolist())
