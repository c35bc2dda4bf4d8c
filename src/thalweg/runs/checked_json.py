"""JSON files that end with a checksum of their own bytes."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from thalweg.core import files

# Two keys, so that a file in which one is damaged cannot pass for a file without a checksum.
_TYPE, _CHECKSUM = "checksum_type", "checksum"
_WAS_DAMAGED = "was_damaged"
_END = b'"\n}\n'
_DIGITS = 8


def write(path: Path, content: Mapping[str, Any], *, was_damaged: bool = False) -> None:
    """Replace the file atomically.

    Args:
        was_damaged: The content comes from a damaged file, which a new checksum must not hide.
    """
    mark = {_WAS_DAMAGED: True} if was_damaged else {}
    text = json.dumps({**content, **mark, _TYPE: "crc32", _CHECKSUM: ""}, indent=2) + "\n"
    with files.atomic(path) as temporary:
        temporary.write_bytes(_completed(text.encode().removesuffix(_END)))


def read(path: Path, *, required: bool = False) -> tuple[dict[str, Any] | None, str | None]:
    """Return the content, or None if it cannot be trusted, and what is wrong with the file.

    Args:
        required: Every release has written this file with a checksum.
    """
    try:
        stored = path.read_bytes()
        content = {**json.loads(stored)}
    except FileNotFoundError:
        return None, f"{path} is missing"
    except (ValueError, TypeError, RecursionError):
        return None, f"{path} is damaged"
    has_checksum = required or _TYPE in content or _CHECKSUM in content
    if has_checksum and stored != _completed(stored[: -_DIGITS - len(_END)]):
        return None, f"{path} does not match its checksum"
    return content, earlier_damage(path) if content.get(_WAS_DAMAGED) else None


def damage(path: Path) -> str | None:
    """Say what is wrong with a file, which an earlier release may have left without a checksum."""
    return read(path)[1]


def earlier_damage(path: Path) -> str:
    """Say that a file was written on from a damaged state."""
    return f"{path} was missing or did not match its checksum before it was last written"


def _completed(start: bytes) -> bytes:
    """Return the whole file, given what comes before the checksum's value."""
    return b"%s%08x%s" % (start, zlib.crc32(start + _END), _END)
