"""Picking out, from a walk, the texts that could name a file that the code reads."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from thalweg.core.fingerprint import code
from thalweg.core.fingerprint.origin import is_library_module, is_users_function
from thalweg.core.fingerprint.walk import Trail

_LONGEST = 1024
_MOST_FOLDERS = 16


@dataclass
class Paths:
    """Texts that look like names of files, and texts of attributes that could be their folders."""

    files: list[str] = field(default_factory=list)
    folders: list[str] = field(default_factory=list)


class PathFinder:
    """Keeps the texts under names that some code mentions.

    A dataset that holds all of `args` also holds the paths of logs and results, which change.
    """

    def __init__(self) -> None:
        self._mentioned: set[str] = set()
        self._lone: dict[str, list[str]] = {}
        self._listed: dict[tuple[str, ...], list[str]] = {}

    def visit(self, item: Any, trail: Trail) -> None:
        """Look at one object of the walk."""
        if _is_text(item) and isinstance(trail[0], str):
            self._lone.setdefault(trail[0], []).append(os.fsdecode(item))
        elif names := [os.fsdecode(text) for text in _texts(item) if _is_file(text)]:
            self._listed.setdefault(tuple(_names(trail)), []).extend(names)
        elif is_users_function(item):
            self._mentioned |= code.mentions(item)
        elif type(item) is dict and all(_is_text(v) and _is_file(v) for v in item.values()):
            self._mentioned |= {key for key in item if isinstance(key, str)}  # an index of files
        elif isinstance(item, Dataset) and is_library_module(type(item).__getitem__.__module__):
            self._mentioned |= set(getattr(item, "__dict__", ()))  # its code is not seen

    def paths(self) -> Paths:
        """Return what was found, in the walk's order."""
        found = Paths()
        for name, texts in self._lone.items():
            if self._is_read(name):
                found.files += filter(_is_file, texts)
                found.folders += texts if len(texts) <= _MOST_FOLDERS else ()
        for names, texts in self._listed.items():  # the nearest name may be a library's own
            found.files += texts if any(map(self._is_read, names)) else ()
        return Paths([*dict.fromkeys(found.files)], [*dict.fromkeys(found.folders)])

    def _is_read(self, name: str) -> bool:
        return name in self._mentioned or not name.isidentifier()  # such as "args.data"


def _names(trail: Trail) -> Iterator[str]:
    """Yield the names on the way up, but for the root's."""
    while trail[1]:
        if isinstance(trail[0], str):
            yield trail[0]
        trail = trail[1]


def _texts(item: Any) -> Iterable[Any]:
    """Return a text itself, or those in an array or a table, which the walk sees only as bytes."""
    if type(item).__module__.startswith("pandas") and hasattr(item, "iloc"):
        table = item.to_frame() if item.ndim == 1 else item
        return filter(_is_text, table.select_dtypes(exclude="number").to_numpy().ravel().tolist())
    if isinstance(item, np.ndarray) and item.dtype.kind in "SU":
        return filter(_is_text, map(os.fsdecode, item.ravel().tolist()))
    return [item] if _is_text(item) else ()


def _is_text(item: Any) -> bool:
    return isinstance(item, os.PathLike) or (type(item) is str and 0 < len(item) < _LONGEST)


def _is_file(path: Any) -> bool:
    text = os.fsdecode(path)
    return ("." in text or os.sep in text) and text.isprintable()
