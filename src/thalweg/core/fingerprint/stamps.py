"""Telling values that differ at each start of a script: times, and names made from times or ids."""

import datetime
import os
import re
import time
from contextlib import suppress
from typing import Any

_STAMP = re.compile(r"\d{8}|\d{4}\D\d\d\D\d\d|\d\d\D\d\d\D\d\d|(?=[a-f]*\d)[0-9a-f]{8}|tmp\w{8}")
_YEAR, _MINUTE = 3e7, 60  # seconds
_STARTED = time.time()


def is_stamp(value: Any) -> bool:
    """Tell a recent time, or a text that holds a time or a random id and names no older file."""
    if type(value) is tuple:  # of numbers, which a walk takes whole
        return bool(value) and all(type(v) in (int, float) and is_stamp(v) for v in value)
    if type(value) in (int, float):
        return any(abs(value - _STARTED * unit) < _YEAR * unit for unit in (1, 1e3, 1e6, 1e9))
    if not isinstance(value, str | os.PathLike):
        return isinstance(value, datetime.datetime | time.struct_time)
    if not _STAMP.search(text := os.fsdecode(value)):
        return False
    with suppress(OSError, ValueError):
        return os.stat(text).st_mtime >= _STARTED - _MINUTE  # noqa: PTH116
    return True


def is_text_or_stamp(value: Any) -> bool:
    """Tell what may be the name of an output, however it was made."""
    return isinstance(value, str | os.PathLike) or is_stamp(value)
