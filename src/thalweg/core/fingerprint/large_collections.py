"""A large list, tuple, dict or set as one item of the walk, however many values it holds."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np
import xxhash

from thalweg.core.fingerprint.anatomy import Behaviour, Parts
from thalweg.core.fingerprint.columns import Packer, TangledError
from thalweg.core.fingerprint.plain_data import are_flat
from thalweg.core.fingerprint.stand_ins import Rows

# In items. Stored digests depend on the first two.
MANY = 1000
_CHUNK = 512  # few enough to stay in the processor's cache between passes
_SAMPLE = 128


def dissect(value: Any, known: Mapping[Any, str], *, read: bool) -> tuple[str, Parts] | None:
    """Return the plain data as `Rows`, and any other objects among it as parts of their own.

    Returns None if the collection is small or has no plain rows.
    """
    kind = type(value)
    if kind not in (list, tuple, dict, set, frozenset) or len(value) < MANY:
        return None
    if kind in (set, frozenset):
        return _set(value, read=read)
    try:
        whole = _packed(value, known, read=read)
        if kind is not dict and all(id(row) in whole.others for row in value):
            return None
        sample = _packed(value, known, read=True, step=(len(value) // _SAMPLE) | 1)
    except TangledError:
        return None
    parts: list[tuple[str, Any]] = [("rows", Rows(whole.digest(), sample.digest()))]
    parts += [("__class__", Behaviour(cls)) for cls in whole.classes]
    parts += [("<an item>", other) for _, other in whole.others.values()]
    return f"large {kind.__name__} {len(value)}", parts


def _packed(value: Any, known: Mapping[Any, str], *, read: bool, step: int = 1) -> Packer:
    packer = Packer(known, read=read)
    for column in (value, value.values()) if type(value) is dict else (value,):
        for chunk in _chunks(column if step == 1 else islice(column, 0, None, step)):
            packer.add(chunk)
    return packer


def _chunks(items: Iterable[Any]) -> Iterator[list[Any]]:
    rest = iter(items)
    while chunk := list(islice(rest, _CHUNK)):
        yield chunk


def _set(items: Any, *, read: bool) -> tuple[str, Parts] | None:
    """Sort the items' hashes, since a set's own order changes between processes."""
    hashes = []
    for chunk in _chunks(items):
        if not are_flat(chunk):
            return None
        if read:
            spelled = map(str.encode, map(ascii, chunk))
            hashes.append(np.fromiter(map(xxhash.xxh3_64_intdigest, spelled), "<u8", len(chunk)))
    digest = xxhash.xxh3_128_digest(np.sort(np.concatenate(hashes)).data) if read else b""
    return f"large set {len(items)}", [("rows", Rows(digest, ordered=False))]
