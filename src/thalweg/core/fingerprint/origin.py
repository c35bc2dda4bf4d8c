"""Telling the user's code, whose every edit counts, from libraries, which count by name."""

import importlib.metadata
import importlib.util
import os
import site
import sys
import sysconfig
from collections.abc import Iterable
from functools import cache
from itertools import filterfalse
from pathlib import Path
from types import FunctionType
from typing import TypeGuard

_THALWEG = Path(__file__).resolve().parents[2]


@cache
def is_library_file(filename: str) -> bool:
    """Tell whether a source file came with Python, with Thalweg or from a package index."""
    if filename.startswith("<"):
        return filename.startswith("<frozen ")  # others are notebook cells and the like
    path = Path(os.path.realpath(filename))
    if path.is_relative_to(_THALWEG):
        return True
    if any(map(path.is_relative_to, _library_folders())):
        return path not in _own_installed_files()
    folders = (Path(entry).resolve() for entry in sys.path)  # as `pip install --target` fills
    return any(path in _installed_in(folder) for folder in folders if path.is_relative_to(folder))


def is_users_function(value: object) -> TypeGuard[FunctionType]:
    """Tell a Python function that is no library's."""
    return type(value) is FunctionType and not is_library_file(value.__code__.co_filename)


def is_library_module(name: str | None) -> bool:
    """Tell the same of a module, without importing it."""
    package = (name or "__main__").partition(".")[0]
    if package == "__main__":
        return False
    if package in sys.builtin_module_names:
        return True
    if module := sys.modules.get(package):
        places = [vars(module).get("__file__"), *vars(module).get("__path__", ())]
    elif spec := importlib.util.find_spec(package):
        places = [spec.origin if spec.has_location else None]
        places += spec.submodule_search_locations or ()
    else:
        return False
    place = next(filter(None, places), None)
    return place is not None and is_library_file(place)


@cache
def _library_folders() -> list[Path]:
    folders = [sysconfig.get_path(key) for key in ("stdlib", "platstdlib", "purelib", "platlib")]
    folders += [*site.getsitepackages(), site.getusersitepackages()]
    folders += [entry for entry in sys.path if entry.endswith(("site-packages", "dist-packages"))]
    return [Path(folder).resolve() for folder in folders]


@cache
def _own_installed_files() -> set[Path]:
    return _sources(filter(_is_from_a_folder, importlib.metadata.distributions()))


@cache
def _installed_in(folder: Path) -> set[Path]:
    found = map(importlib.metadata.PathDistribution, folder.glob("*.dist-info"))
    return _sources(filterfalse(_is_from_a_folder, found))


def _is_from_a_folder(distribution: importlib.metadata.Distribution) -> bool:
    """Tell whether it came from `pip install .`, and so is the user's own."""
    return '"dir_info"' in (distribution.read_text("direct_url.json") or "")


def _sources(distributions: Iterable[importlib.metadata.Distribution]) -> set[Path]:
    listed = (file for distribution in distributions for file in distribution.files or ())
    return {Path(str(file.locate())).resolve() for file in listed if file.suffix == ".py"}


def library_name(kind: type) -> str:
    """Name a class as "package.Class", which needs no import and survives its moves."""
    return f"{kind.__module__.partition('.')[0]}.{kind.__name__}"
