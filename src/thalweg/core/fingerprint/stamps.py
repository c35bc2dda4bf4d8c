"""Telling values that differ at each start of a script: times, and names made from times or ids."""

import datetime
import os
import re
import time
from contextlib import suppress
from typing import Any

_STAMP = re.compile(r"\d{8}|\d{4}\D\d\d\D\d\d|\d\d\D\d\d\D\d\d|(?=[a-f]*\d)[0-9a-f]{8}|tmp\w{8}")
_CLOCK_OR_ID = re.compile(r"\d\d:\d\d:\d\d|(?=\d{0,7}[a-f])(?=[a-f]*\d)[0-9a-f]{8}|tmp\w{8}")
_YEAR, _DAY, _MINUTE = 3e7, 86400, 60  # seconds
_UNITS = (1, 1e3, 1e6, 1e9)  # of a second, in which clocks count
_ROUND = 100_000
_STARTED = time.time()


def is_stamp(value: Any) -> bool:
    """Tell a recent time, or a text that holds a time or a random id and names no older file."""
    if type(value) is tuple:  # of numbers, which a walk takes whole
        return bool(value) and all(type(v) in (int, float) and is_stamp(v) for v in value)
    if type(value) in (int, float):
        return any(abs(value - _STARTED * unit) < _YEAR * unit for unit in _UNITS)
    if not isinstance(value, str | os.PathLike):
        return isinstance(value, datetime.datetime | time.struct_time)
    if not _STAMP.search(text := os.fsdecode(value)):
        return False
    with suppress(OSError, ValueError):
        return os.stat(text).st_mtime >= _STARTED - _MINUTE  # noqa: PTH116
    return True


def is_stamp_of_this_start(value: Any) -> bool:
    """Tell the stamps that nobody would type as a setting.

    This is stricter than `is_stamp`, for where no step is repeated to show that a value mattered.
    """
    if not is_stamp(value):
        return False
    if type(value) is tuple:
        return all(map(is_stamp_of_this_start, value))
    if isinstance(value, datetime.datetime | time.struct_time):
        return _is_near(time.mktime(value) if isinstance(value, tuple) else value.timestamp())
    if type(value) in (int, float):
        return bool(value % _ROUND) and any(_is_near(value / unit) for unit in _UNITS)
    text = os.fsdecode(value)
    days = (time.localtime(moment) for moment in (_STARTED, time.time()))
    has_date = any(re.search(time.strftime(r"%y\D?%m\D?%d", day), text) for day in days)
    has_time = any(_is_near(int(digits)) for digits in re.findall(r"\d{10}", text))
    # A file that was just downloaded, under its checksum, will have the same name next time.
    is_input = os.path.isfile(text) and os.path.getsize(text) > 0  # noqa: PTH113, PTH202
    return has_date or has_time or (bool(_CLOCK_OR_ID.search(text)) and not is_input)


def _is_near(seconds: float) -> bool:
    """Tell a time from a day before this start to a week from now, which may be a deadline."""
    return _STARTED - _DAY < seconds < time.time() + 7 * _DAY


def is_text_or_stamp(value: Any) -> bool:
    """Tell what may be the name of an output, however it was made."""
    return isinstance(value, str | os.PathLike) or is_stamp(value)
