"""Sorting and filtering runs by their fields."""

import fnmatch
import math
import operator
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Any

from thalweg.cli.text import spelled
from thalweg.core.checks import unknown

Fields = Mapping[str, Any]

_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


def field_named(name: str, names: Collection[str]) -> str:
    """Return the field with this name, or the only one that ends in it.

    Example:
        >>> field_named("width", ["recipe.lr", "config.model.width"])
        'config.model.width'
    """
    matches = [name] if name in names else sorted(n for n in names if n.endswith(f".{name}"))
    # "lr" means the recipe's rate, even if its parameter groups have their own.
    matches = [n for n in matches if not n.startswith("recipe.groups.")] or matches
    if len(matches) > 1:
        raise ValueError(f"{name!r} could be {' or '.join(matches)}. Give the whole name.")
    if not matches:
        raise unknown("field", name, names)
    return matches[0]


def condition(text: str, names: Collection[str]) -> tuple[str, Callable[[Fields], bool]]:
    """Read a filter such as "val/loss<0.3", and return its field and its test."""
    if not (match := re.fullmatch(r"([^<>=!]+)(<=|>=|!=|==|=|<|>)(.+)", text, re.DOTALL)):
        raise ValueError(f"A filter looks like status=finished or 'val/loss<0.3', got {text!r}.")
    name, sign, wanted = field_named(match[1].strip(), names), match[2], match[3].strip()
    if sign not in _ORDERS:
        return name, lambda fields: _equals(fields.get(name), wanted) != (sign == "!=")
    # Times are in ISO format, so they compare as text.
    read: Callable[[Any], Any] = (lambda time: time) if name == "started" else _number
    if read(wanted) is None:
        raise ValueError(f"{sign} compares numbers, got {wanted!r} in the filter {text!r}.")

    def holds(fields: Fields) -> bool:
        value = read(fields.get(name))
        return value is not None and bool(_ORDERS[sign](value, read(wanted)))

    return name, holds


def order(runs: list[Fields], name: str, *, reverse: bool) -> list[Fields]:
    """Sort by a field. Runs that lack it, or have NaN, come last either way."""

    def key(fields: Fields) -> tuple[bool, float, str]:
        number = _number(fields[name])
        return number is None, number or 0.0, spelled(fields[name])

    def has_value(fields: Fields) -> bool:
        return fields.get(name) not in (None, "nan")

    ranked = sorted(filter(has_value, runs), key=key, reverse=reverse)
    return ranked + [fields for fields in runs if not has_value(fields)]


def _equals(value: Any, wanted: str) -> bool:
    if _number(value) is not None and _number(wanted) is not None:
        return _number(value) == _number(wanted)
    text = "none" if value is None else spelled(value).lower()
    return text == wanted.lower() or fnmatch.fnmatchcase(text, wanted.lower())


def _number(value: Any) -> float | None:
    with suppress(TypeError, ValueError, OverflowError):
        if not isinstance(value, bool) and not math.isnan(number := float(value)):
            return number
    return None
