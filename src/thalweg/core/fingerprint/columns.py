"""Digesting many plain values at C speed, by taking them apart into columns of one type.

Python code runs once for each column and not for each value. Version 2 of `marshal` writes the
columns: it is frozen, tells `1` from `1.0` and `True`, and knows nothing of interning or sharing.
"""

import marshal
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, compress, repeat
from operator import attrgetter, contains, is_
from pathlib import PurePath, PurePosixPath
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from thalweg.core.fingerprint.bulk import bytes_of
from thalweg.core.fingerprint.origin import is_library_module
from thalweg.core.fingerprint.plain_data import (
    ATOMS,
    SPELLED,
    WIDEST,
    Column,
    are_atomic_records,
    are_flat,
    are_numbers,
    are_small_and_dense,
    is_record,
)

# Stored digests depend on these.
_LONG = 1024  # rows of this mean length are digested one by one, and a shared one only once
_JOINED = 2**12  # the bytes up to which tensors and arrays are copied together
_DEEPEST, _MOST = 12, 2**22  # levels, and values in a column, beyond which we suspect a cycle


class TangledError(Exception):
    """The values nest too deeply or hold themselves, so they are no table."""


class Packer:
    """Digests columns, and sets aside what is not plain data.

    Args:
        known: Objects, by `id`, that must be set aside although they look like records.
        read: False to leave out the digest, and only find what to set aside.

    Attributes:
        others: The objects that were set aside, by `id`, each after its number.
        classes: The classes of the records, whose code the caller must see.
    """

    def __init__(self, known: Container[Any], *, read: bool) -> None:
        self.others: dict[int, tuple[int, Any]] = {}
        self.classes: dict[type, None] = {}
        self._known, self._read = known, read
        self._hash = xxhash.xxh3_128()
        self._large: dict[int, tuple[bytes, Any]] = {}

    def digest(self) -> bytes:
        """Return the digest of the columns so far."""
        return self._hash.digest()

    def add(self, column: Column, depth: int = 0) -> None:
        """Take in values of any types."""
        if depth > _DEEPEST:
            raise TangledError
        present = set(map(type, column))
        if present <= ATOMS:
            self._write(column)
        elif len(present) == 1:
            self._add_alike(present.pop(), column, depth + 1)
        else:
            self._add_mixed(column, depth + 1)

    def _add_mixed(self, column: Column, depth: int) -> None:
        types = list(map(type, column))
        kinds = {kind: number for number, kind in enumerate(dict.fromkeys(types))}
        self._write("mixed", list(map(kinds.__getitem__, types)))
        for kind in kinds:
            self._add_alike(kind, list(compress(column, map(is_, types, repeat(kind)))), depth)

    def _add_alike(self, kind: Any, column: Column, depth: int) -> None:
        if kind in ATOMS:
            self._write(column)
        elif kind in (list, tuple, dict):
            self._add_containers(kind, column, depth)
        elif kind in (set, frozenset) and are_flat(list(chain.from_iterable(column))):
            self._write_each("set", (sorted(map(ascii, items)) for items in column))
        elif kind in SPELLED:
            self._write_each("spelled", map(repr, column))
        elif issubclass(kind, PurePath) and is_library_module(kind.__module__):
            self._write_each("path", _texts(column))
        elif issubclass(kind, np.number | np.bool_ | np.character):
            self._write_each(kind.__name__, map(_scalar, column))
        elif kind in (np.ndarray, Tensor) and are_small_and_dense(column):
            self._add_bulk(column)
        elif (fields := self._fields(kind, column)) is not None:
            self._write("record", list(self.classes).index(kind))
            self.add(fields, depth)
        else:
            others = self.others
            self._write("other", [others.setdefault(id(v), (len(others), v))[0] for v in column])

    def _add_containers(self, kind: type, rows: Column, depth: int) -> None:
        if not self._read and kind is tuple and are_atomic_records(rows):
            return
        lengths = list(map(len, rows))
        self._write(kind.__name__, lengths)
        total = sum(lengths) if len(rows) > 1 else 0
        if total > _LONG * len(rows):
            self._add_singly(rows, lambda row: self._add_containers(kind, [row], depth))
            return
        if kind is not dict and are_numbers(rows):
            with suppress(ValueError):  # they include an enum, say
                self._write(rows)
                return
        if total > _MOST:
            raise TangledError
        if kind is dict:
            self.add(list(chain.from_iterable(rows)), depth)
            rows = list(map(dict.values, rows))
        values = list(chain.from_iterable(rows))
        width = lengths[0] if lengths[0] <= WIDEST and len(set(lengths)) == 1 else 1
        for field in range(width):
            self.add(values[field::width], depth)

    def _add_singly(self, values: Column, add: Callable[[Any], object]) -> None:
        """Give each of these large values a digest of its own, since many rows may share one."""
        for value in values:
            if id(value) not in self._large:
                outer, self._hash = self._hash, xxhash.xxh3_128()
                add(value)
                self._large[id(value)], self._hash = (self.digest(), value), outer
            self._hash.update(self._large[id(value)][0])

    def _add_bulk(self, column: Column) -> None:
        """Take in tensors, or arrays."""
        if not self._read:
            return
        shapes = list(map(tuple, map(attrgetter("shape"), column)))
        dtypes = list(map(attrgetter("dtype"), column))
        names = {dtype: str(dtype) for dtype in set(dtypes)}
        self._write("bulk", list(map(names.get, dtypes)), shapes)
        if max(map(attrgetter("nbytes"), column)) > _JOINED:
            self._add_singly(column, lambda bulk: self._hash.update(bytes_of(bulk)))
        elif type(column[0]) is np.ndarray:
            self._hash.update(b"".join(map(np.ndarray.tobytes, column)))
        else:
            if len(names) == len({(len(shape), shape[1:]) for shape in set(shapes)}) == 1:
                with torch.no_grad(), suppress(RuntimeError):  # they lie on several devices
                    column = [torch.cat(column) if shapes[0] else torch.stack(column)]
            self._hash.update(b"".join(map(bytes_of, column)))

    def _fields(self, kind: Any, records: Column) -> Column | None:
        """Return the fields of each record, or None if these are no records."""
        if not is_record(kind) or any(map(partial(contains, self._known), map(id, records))):
            return None
        fields: Column
        if kind.__dictoffset__:
            fields = list(map(vars, records))
            if any(map(contains, fields, repeat("__fingerprint__"))):
                return None
        elif issubclass(kind, tuple):
            fields = list(map(tuple, records))
        elif names := [name for base in kind.__mro__ for name in vars(base).get("__slots__", ())]:
            try:
                fields = list(map(attrgetter(*names), records))
            except AttributeError:  # a slot is empty
                return None
        else:
            return None
        self.classes[kind] = None
        return fields

    def _write(self, *values: Any) -> None:
        if self._read:
            self._hash.update(marshal.dumps(values, 2))

    def _write_each(self, tag: str, values: Iterable[Any]) -> None:
        if self._read:
            self._write(tag, list(values))


def _texts(paths: Column) -> Iterator[str]:
    """Return `str` of each path. On Python 3.11, joining their parts is five times as fast."""
    if isinstance(paths[0], PurePosixPath) and hasattr(paths[0], "_parts"):
        joined = list(map("/".join, map(attrgetter("_parts"), paths)))
        if min(map(len, joined)) > 2:
            return map(str.removeprefix, joined, repeat("/"))  # the root is a part too
    return map(str, paths)


def _scalar(value: np.generic) -> Any:
    # An extended float has padding, which holds whatever was in memory.
    return repr(value) if value.itemsize > 8 or value.dtype.kind == "m" else value.item()
