"""A job file's text, and the `key=value` overrides that edit it. Nothing here needs torch."""

import codecs
import datetime
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_MOST_BYTES = 1_000_000
DEEPEST = 16  # levels of tables and lists
FROM = "from"  # a Python keyword, so it is never the name of an argument

Table = dict[str, Any]
Key = tuple[str, ...]

CALLS = ("model", "loss", "data")  # the keys that name the user's code
_WORDS = {"true": True, "false": False}
_NUMBER = re.compile(r"[+-]?(\d+\.\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE | re.ASCII)
# tomllib's time and memory grow with the square of a dotted key's length.
_OVERLONG_KEY = re.compile(r"(?:\.[^.,=\n]{1,100}){200}")


class JobError(ValueError):
    """A mistake in a job's settings. It gets one line, to which the file's name is added."""

    def __init__(self, key: str, problem: object) -> None:
        super().__init__(f"{key}: {problem}" if key else str(problem))


def read(path: Path) -> Table:
    """Return the file's tables, however an editor has saved it."""
    try:
        with path.open("rb") as file:
            content = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise JobError("", f"Cannot read the job file ({error.strerror}).") from None
    if len(content) > _MOST_BYTES:
        raise JobError(
            "", f"A job file may have {_MOST_BYTES:,} bytes. Keep data in files of their own."
        )
    text = _decoded(content)
    try:
        return _parsed(text)
    except tomllib.TOMLDecodeError as error:
        raise JobError("", f"This is not valid TOML: {error}.{_advice(text, error)}") from None


def parse_override(text: str) -> tuple[Key, Any]:
    """Read `key=value`. The value is TOML, or else text.

    Example:
        >>> parse_override("recipe.lr=3e-4"), parse_override("name=first try")
        ((('recipe', 'lr'), 0.0003), (('name',), 'first try'))
    """
    name, _, value = (part.strip() for part in text.partition("="))
    key = tuple(part.strip() for part in name.split("."))
    if not value or not all(key) or len(key) > DEEPEST:
        raise JobError("", f"Expected key=value, as in recipe.lr=3e-4, got {text!r}.")
    try:
        # In a list, so that a `#` cannot start a comment and cut the value short.
        match _parsed(f"value = [{value}]"):
            case {"value": [datetime.date() | datetime.time()]}:
                return key, value
            case {"value": [int()]} if value[:2] in ("0x", "0o", "0b"):  # more likely a name
                return key, value
            case {"value": [parsed], **rest} if not rest and not value.endswith(","):
                return key, parsed
    except tomllib.TOMLDecodeError:
        pass
    if value[0] in "[{\"'":
        raise JobError(name, f'{value} is not valid TOML. Text in a list needs quotes: ["a", "b"].')
    return key, float(value) if _NUMBER.fullmatch(value) else _WORDS.get(value.lower(), value)


def assign(table: Table, key: Key, value: Any) -> Table:
    """Return a copy with `value` at `key`. A table is merged in; anything else replaces."""
    for part in reversed(key):
        value = {part: value}
    return dict(_merged(table, value, ()))


def leaves(table: Table, within: Key = ()) -> Iterator[tuple[Key, Any]]:
    """Yield each value that is no table, with its key. A quoted "a.b" counts as a.b."""
    for name, value in table.items():
        key = (*within, *name.split("."))
        if isinstance(value, dict) and value:
            yield from leaves(value, key)
        else:
            yield key, value


def _merged(old: Any, new: Any, key: Key) -> Any:
    if not isinstance(new, dict):
        return new
    if isinstance(old, list) and new and all(map(str.isdecimal, new)):
        return _merged_by_index(old, new, key)
    if isinstance(old, str) and _names_code(key, old):
        old = {FROM: old}
    if not isinstance(old, dict):
        return new
    return old | {name: _merged(old.get(name), v, (*key, name)) for name, v in new.items()}


def _merged_by_index(old: list[Any], new: Table, key: Key) -> list[Any]:
    changes = {int(index): value for index, value in new.items()}
    if max(changes) >= len(old):
        problem = f"The list has {len(old)} entries, which are counted from 0."
        raise JobError(".".join((*key, str(max(changes)))), problem)
    return [
        _merged(entry, changes[index], (*key, str(index))) if index in changes else entry
        for index, entry in enumerate(old)
    ]


def _names_code(key: Key, text: str) -> bool:
    """Tell where "file.py:function" is short for a table with that under `from`."""
    is_entry = len(key) == 2 and key[0] in ("loss", "hooks", "callbacks") and ":" in text
    return is_entry or (len(key) == 1 and key[0] in CALLS)


def _decoded(content: bytes) -> str:
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # PowerShell's `>`
    try:
        return re.sub(r"\r\n?", "\n", content.decode("utf-16" if wide else "utf-8-sig"))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise JobError("", f"Line {line} is not UTF-8. Save the file as UTF-8.") from None


def _parsed(text: str) -> Table:
    try:
        if not _OVERLONG_KEY.search(text) and _depth(table := tomllib.loads(text)) <= DEEPEST:
            return table
    except RecursionError:
        pass
    except tomllib.TOMLDecodeError:
        raise
    except ValueError:  # Python's limit on digits
        raise JobError("", "A number has thousands of digits. To keep it, quote it.") from None
    raise JobError("", f"Tables and lists may be nested {DEEPEST} deep. Flatten them.")


def _depth(value: Any) -> int:
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(_depth, value.values() if isinstance(value, dict) else value), default=0)


def _advice(text: str, error: Exception) -> str:
    if not (found := re.search(r"at line (\d+)", str(error))):
        return ""
    line = text.split("\n")[int(found[1]) - 1].strip()
    advice = f" The line is: {line[:100]}"
    if line.startswith("```"):
        return f"{advice} (remove the code fence that was copied with it)"
    if "\N{NO-BREAK SPACE}" in line:
        return f"{advice} (it has a no-break space: type a plain one)"
    if "\\" in line:
        return f"{advice} (write a path with /, or in 'single quotes')"
    if "Invalid value" in str(error):
        return f'{advice} (text needs "straight quotes", and true and false are in lower case)'
    return advice
