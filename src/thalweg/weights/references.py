"""Reading a run's files, in which a tensor that has not changed is only named by its digest.

The tensor itself is in the run's base file, or in its final weights. It is found by hashing what
those hold, so damage to them can make a file unreadable, but never gives it other values.
"""

import ctypes
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import xxhash
from torch import Tensor

from thalweg.core import tensor_files
from thalweg.core.fingerprint.bulk import byte_tensor
from thalweg.core.tensor_files import Reference
from thalweg.weights.entries import OnDisk, entries_in

BASE = "base.safetensors"
MODEL = "model.safetensors"
_DEEPEST = 3  # folders from a checkpoint's file up to the run's


def load(path: Path, place: Callable[[Tensor], Tensor] = lambda tensor: tensor) -> Any:
    """Return what `tensor_files.load` does, with the tensors that the file refers to."""
    find = finder(path)
    return tensor_files.load(path, place, lambda reference: place(find(reference).read()))


def finder(path: Path) -> Callable[[Reference], OnDisk]:
    """Return a function that tells where a tensor lies that this file refers to."""
    found: dict[str, OnDisk] = {}
    sources = _sources_of(path)

    def find(reference: Reference) -> OnDisk:
        while reference.digest not in found:
            if (source := next(sources, None)) is None:
                raise ValueError(lacking(path))
            found.update(by_digest(source))
        entry = found[reference.digest]
        if reference.rows is None:
            return entry
        first, end = reference.rows
        start = entry.start + first * entry.strides[0] * entry.dtype.itemsize
        return replace(entry, start=start, shape=(end - first, *entry.shape[1:]))

    return find


def lacking(path: Path) -> str:
    """Say that this file's references lead nowhere."""
    return (
        f"{path} leaves out weights that are kept in its run's {BASE} or {MODEL}, and that file "
        "is missing or damaged"
    )


def by_digest(path: Path) -> Mapping[str, OnDisk]:
    """Return a file's tensors by their digests; none if it is missing or has no header."""
    with suppress(FileNotFoundError, ValueError):
        status = path.stat()
        return _hashed(path.absolute(), (status.st_ino, status.st_size, status.st_ctime_ns))
    return {}


def digest_of(tensor: Tensor) -> str:
    """Digest a dense tensor's dtype, shape and bits."""
    digest = xxhash.xxh3_128(f"{tensor.dtype} {tuple(tensor.shape)}".encode())
    content = byte_tensor(tensor).cpu()
    # Not `numpy()`, which forbids resizing the model's own tensor for good.
    digest.update(memoryview((ctypes.c_char * len(content)).from_address(content.data_ptr())))
    return digest.hexdigest()


@lru_cache(maxsize=8)
def _hashed(path: Path, version: object) -> Mapping[str, OnDisk]:
    return {digest_of(entry.read()): entry for entry in entries_in(path).values()}


def _sources_of(path: Path) -> Iterator[Path]:
    # Both spellings, since the file may be a link into a run, or a run's folder a link out of it.
    for spelling in (Path(os.path.abspath(path)), path.resolve()):  # noqa: PTH100
        for folder in spelling.parents[:_DEEPEST]:
            yield folder / BASE
            if (folder / "run.json").is_file():
                yield folder / MODEL
