"""Telling plain data from other objects, for a whole column of values at a time."""

import dataclasses
import datetime
from decimal import Decimal
from itertools import chain, compress, repeat
from operator import attrgetter, is_
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from uuid import UUID

import numpy as np
import torch

from thalweg.core.fingerprint.bulk import LARGE
from thalweg.core.fingerprint.origin import is_library_module

Column = list[Any]

ATOMS = {type(None), bool, int, float, complex, str, bytes}
SPELLED = {datetime.date, datetime.time, datetime.datetime, datetime.timedelta, Decimal, UUID}
WIDEST = 32  # rows of one length up to this are records. Stored digests depend on it.

_FIELDS = ATOMS | {type(Path())}
_HIDING = {"__fingerprint__", "__reduce__", "__reduce_ex__", "__getattr__", "__getattribute__"}
_ACTIVE = {"__call__", "__getitem__", "__iter__"}  # datasets and transforms are no records
_FORM = attrgetter("dtype", "layout", "device", "is_nested")


def are_flat(values: Column) -> bool:
    """Tell whether these are atoms, paths, or tuples of such, which `ascii` spells in full."""
    kinds = {kind for kind in set(map(type, values)) - ATOMS if kind.__module__[:7] != "pathlib"}
    if kinds != {tuple}:
        return not kinds
    tuples = compress(values, map(is_, map(type, values), repeat(tuple)))
    return are_flat(list(chain.from_iterable(tuples)))


def are_atomic_records(rows: Column) -> bool:
    """Tell whether rows are short and hold only atoms and paths, as a path with its label does."""
    is_first = len(rows[0]) <= WIDEST and set(map(type, rows[0])) <= _FIELDS
    return is_first and set(map(type, chain.from_iterable(rows))) <= _FIELDS


def are_numbers(rows: Column) -> bool:
    """Tell whether rows hold Python numbers only. Adding them is faster than asking their types."""
    if not rows[0] or not set(map(type, rows[0])) <= {int, float, bool}:
        return False
    try:
        with np.errstate(all="ignore"):
            return set(map(type, map(sum, rows))) <= {int, float}
    except Exception:
        return False


def are_small_and_dense(column: Column) -> bool:
    """Tell whether these tensors, or arrays, are described by dtype, shape and a few bytes."""
    if type(column[0]) is np.ndarray:
        odd = (dtype.hasobject or dtype.names for dtype in set(map(attrgetter("dtype"), column)))
    else:
        odd = (
            layout is not torch.strided or is_nested or device.type == "meta" or ".q" in str(dtype)
            for dtype, layout, device, is_nested in set(map(_FORM, column))
        )
    return not any(odd) and max(map(attrgetter("nbytes"), column)) <= LARGE


def is_record(kind: Any) -> bool:
    """Tell whether the class's objects are data, all of which lies in their dict or their slots."""
    if kind is SimpleNamespace:
        return True
    is_named_tuple = issubclass(kind, tuple) and hasattr(kind, "_fields")
    bases = [base for base in kind.__mro__[:-1] if not (base is tuple and is_named_tuple)]
    if not bases or any(is_library_module(base.__module__) for base in bases):
        return False
    members = {name for base in bases for name in vars(base)}
    if kind.__dictoffset__ and (is_named_tuple or "__slots__" in members):
        return False
    # A frozen dataclass with slots is given a `__getstate__` that returns every field.
    has_state = "__getstate__" in members and not (
        dataclasses.is_dataclass(kind) and "__slots__" in members
    )
    return not (has_state or members & (_HIDING | _ACTIVE))
