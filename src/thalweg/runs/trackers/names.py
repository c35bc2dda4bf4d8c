"""Turning the user's names and values into ones that every tracker accepts."""

import hashlib
import json
import re
from collections import Counter
from functools import cache
from typing import Any

from thalweg.core.settings import flattened

MEDIA = "media/"

_LONGEST_KEY = 250
_LONGEST_MEDIA_KEY = 50  # it becomes part of a file's name, which has at most 255 bytes


@cache
def legal(name: str) -> str:
    """Return `name` if MLflow takes it as a key, and otherwise a similar key that is unique.

    Example:
        >>> legal("val/top-1"), legal("val/f1@5"), legal("val/f1#5")
        ('val/top-1', 'val/f1_5-2e6c80', 'val/f1_5-d0e983')
    """
    # MLflow reads a key as a path, and on Windows refuses the colon.
    parts = re.sub(r"[^\w./ -]", "_", name).split("/")
    sanitized = "/".join(re.sub(r"^\.\.|^\.?$", "_", part) for part in parts)
    longest = _LONGEST_MEDIA_KEY if name.startswith(MEDIA) else _LONGEST_KEY
    if sanitized == name and len(name) <= longest:
        return name
    return f"{sanitized[: longest - 7]}-{digest(name)[:6]}"


def flat_params(settings: dict[str, Any]) -> dict[str, str]:
    """Give each value in nested settings a legal key of its own, and write it as text."""
    leaves = dict(flattened(settings))
    uses = Counter(".".join(path) for path in leaves)
    params = {}
    for path, value in leaves.items():
        name = ".".join(path)
        if uses[name] > 1:  # {"a.b": 1, "a": {"b": 2}}
            name += f"-{digest(path)[:6]}"
        params[legal(name)] = storable(str(value))
    return params


def storable(text: str) -> str:
    """Escape what databases refuse: NUL, and the lone surrogates of undecodable file names."""
    return text.encode(errors="backslashreplace").decode().replace("\0", r"\x00")


def digest(value: object) -> str:
    """Return a checksum of plain values."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]
