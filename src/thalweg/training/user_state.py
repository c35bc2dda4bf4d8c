"""The Python state that a job's code can change: variables, containers and plain attributes."""

import copy
import functools
import hashlib
import os
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from io import IOBase
from types import CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, Sampler

from thalweg.core import models
from thalweg.core.fingerprint import DIGEST, code, fingerprint, found_in
from thalweg.core.fingerprint.origin import is_library_file, is_library_module

_CONTAINERS = (list, dict, set, deque)
_RECORDS = (Namespace, SimpleNamespace, Dataset, DataLoader, Sampler, nn.Module)
_PLAIN = (bool, int, float, str, type(None))
_NUMBERS = {int, float}
_MOST_ITEMS = 1000  # a larger container holds data, and is not entered
_MOST_BYTES = 2**20

# The globals of a module or the cell of a closure, by `id`, and the variable's name.
Variable = tuple[int, str]


class UserState:
    """All that can be reached from some objects through the user's own code and containers."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self._objects: dict[int, Any] = {}
        waiting = list(roots)
        while waiting:
            value = waiting.pop()
            if not isinstance(value, _PLAIN) and id(value) not in self._objects:
                self._objects[id(value)] = value
                waiting += _within(value)
        self._functions = [*filter(_is_users_function, self._objects.values())]

    @property
    def has_iterator(self) -> bool:
        """Whether some of it is used up by reading, which no backup can undo."""
        iterators = (value for value in self._objects.values() if isinstance(value, Iterator))
        return any(not isinstance(value, IOBase) for value in iterators)

    def is_reached_by(self, hook: Callable[..., Any]) -> bool:
        """Tell whether calling `hook` could change any of it."""
        reached = found_in(hook, object)
        functions = [*filter(_is_users_function, reached)]
        assigned = {variable for f in functions for variable in _variables(f, assigned=True)}
        if any(variable in assigned for f in self._functions for variable in _variables(f)):
            return True
        sets_attributes = any("STORE_ATTR" in _operations(f) for f in functions)
        shared = (value for value in reached if id(value) in self._objects)
        return any(_is_mutable(v) or (sets_attributes and _is_users_code(v)) for v in shared)

    def digest_of_hook(self, hook: Callable[..., Any], known: Mapping[int, str]) -> str:
        """Digest a hook's code and settings, without the writers and paths that it logs to."""
        if hasattr(hook, "__fingerprint__"):
            return fingerprint(hook, "hook", known=known).digest
        reached = found_in(hook, object, known=known)
        foreign = {id(value): type(value).__name__ for value in reached if _is_foreign(value)}
        names = {name for f in filter(_is_users_function, reached) for name in code.mentions(f)}
        digest = hashlib.sha256()
        for value in found_in(hook, object, known={**foreign, **known}):
            if _is_users_function(value):
                digest.update(code.outline(value.__code__).encode(errors="backslashreplace"))
            elif isinstance(value, Tensor | np.ndarray) or _is_large(value):
                digest.update(fingerprint(value, "hook").digest.encode())
            elif isinstance(value, _PLAIN) and os.sep not in str(value):
                digest.update(ascii(value).encode())
            else:
                digest.update(ascii(_name_of(value)).encode())
        for holder in filter(_has_attributes, self._objects.values()):  # which only it may read
            read = {k: v for k, v in vars(holder).items() if k in names and isinstance(v, _PLAIN)}
            digest.update(ascii({k: v for k, v in read.items() if os.sep not in str(v)}).encode())
        return DIGEST + digest.hexdigest()

    def backup(self) -> Callable[[], None]:
        """Return a function that puts it all back. Modules are left to the engine."""
        restores = [restore for value in self._objects.values() if (restore := _backup(value))]
        for function in self._functions:
            table, assigned = function.__globals__, _assigned_globals(function)
            restores += (
                functools.partial(table.update, {n: table[n]}) for n in assigned if n in table
            )

        def restore_all() -> None:
            for restore in restores:
                restore()

        return restore_all

    @contextmanager
    def undoing_counts(self, undone: set[str]) -> Iterator[None]:
        """Undo a block that changes nothing but numbers, such as a count of steps.

        Anything else may be a set-up, which cannot be undone in part.

        Args:
            undone: Gets the names of those numbers.
        """
        before, restore = dict(self._places()), self.backup()
        yield
        after = dict(self._places())
        changed = [p for p in before | after if before.get(p, p) is not after.get(p, p)]
        if changed and all({type(before.get(p)), type(after.get(p))} <= _NUMBERS for p in changed):
            restore()
            undone |= {f"the loss's variable {name}" for _, name in changed}

    def _places(self) -> Iterator[tuple[tuple[int, Any], Any]]:
        """Yield each variable, attribute and item, by the `id` of its holder and its name."""
        tables: dict[int, Any] = {}
        for key, value in self._objects.items():
            if isinstance(value, dict | list | deque | set) and not _is_large(value):
                tables[key] = value if isinstance(value, dict) else dict(enumerate(value))
            elif _has_attributes(value) or (isinstance(value, type) and _is_users_code(value)):
                tables[key] = vars(value)
        yield from (((key, name), v) for key, table in tables.items() for name, v in table.items())
        for function in self._functions:
            table, assigned = function.__globals__, _assigned_globals(function)
            yield from (((id(table), name), table.get(name)) for name in assigned)
            for name, cell in _cells(function).items():
                yield from (((id(cell), name), content) for content in _within(cell))


def _within(value: Any) -> Iterable[Any]:
    if isinstance(value, (*_CONTAINERS, tuple)):
        items = value.values() if isinstance(value, dict) else value
        return () if _is_large(value) else items
    if isinstance(value, CellType):
        with suppress(ValueError):  # it is not assigned yet
            return [value.cell_contents]
    if _is_users_function(value):
        table = value.__globals__
        names = sorted(code.mentions(value))
        used = [table[name] for name in names if name in table]
        modules = [v for v in used if isinstance(v, ModuleType) and _is_users_code(v)]
        used += [vars(module)[n] for module in modules for n in names if n in vars(module)]
        defaults = value.__defaults__, value.__kwdefaults__
        return [*used, *(value.__closure__ or ()), *defaults, vars(value)]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, type):
        return [*vars(value).values(), *value.__bases__] if _is_users_code(value) else ()
    if isinstance(value, staticmethod | classmethod | property):
        return [value.fget if isinstance(value, property) else value.__func__]
    if isinstance(value, FunctionType):
        return [vars(value).get("__wrapped__")]
    if _has_attributes(value) or "transforms" in getattr(value, "__dict__", ()):
        return [type(value), *vars(value).values()]
    return ()


def _backup(value: Any) -> Callable[[], None] | None:
    if isinstance(value, _CONTAINERS):
        return functools.partial(models.refill, value, copy.copy(value))
    if isinstance(value, CellType):
        with suppress(ValueError):
            return functools.partial(setattr, value, "cell_contents", value.cell_contents)
    elif type(value) is Tensor and not value.is_sparse and value.numel() <= _MOST_BYTES:
        return functools.partial(models.overwrite, value, value.detach().clone())
    elif type(value) is np.ndarray and value.flags.writeable and value.nbytes <= _MOST_BYTES:
        return functools.partial(np.copyto, value, value.copy())
    elif isinstance(value, type) and _is_users_code(value):
        fields = {k: v for k, v in vars(value).items() if type(v) in (int, float, bool)}
        return functools.partial(_reset_class, value, fields)
    elif _has_attributes(value) and not isinstance(value, nn.Module):
        return functools.partial(models.refill, vars(value), vars(value).copy())
    return None


def _reset_class(cls: type, fields: Mapping[str, Any]) -> None:
    for name, value in fields.items():
        if vars(cls).get(name) is not value:
            setattr(cls, name, value)


def _variables(function: FunctionType, *, assigned: bool = False) -> Iterator[Variable]:
    """Yield the globals and closure variables that a function uses, or only those it assigns."""
    cells = _cells(function)
    for instruction in code.all_instructions(function):
        action, _, scope = instruction.opname.partition("_")
        if action == "STORE" or (action == "LOAD" and not assigned):
            if scope == "GLOBAL":
                yield id(function.__globals__), instruction.argval
            elif scope == "DEREF" and instruction.argval in cells:
                yield id(cells[instruction.argval]), ""


def _cells(function: FunctionType) -> dict[str, CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def _assigned_globals(function: FunctionType) -> list[str]:
    table = id(function.__globals__)
    return [name for holder, name in _variables(function, assigned=True) if holder == table]


def _operations(function: FunctionType) -> set[str]:
    return {instruction.opname for instruction in code.all_instructions(function)}


def _is_users_function(value: Any) -> bool:
    return type(value) is FunctionType and not is_library_file(value.__code__.co_filename)


def _is_users_code(value: Any) -> bool:
    if isinstance(value, ModuleType):
        return not is_library_module(value.__name__)
    return (
        not is_library_module(value.__module__)
        if isinstance(value, type)
        else _is_users_function(value)
    )


def _has_attributes(value: Any) -> bool:
    is_ours = isinstance(value, _RECORDS) or not is_library_module(type(value).__module__)
    return is_ours and not isinstance(value, type) and hasattr(value, "__dict__")


def _is_large(value: Any) -> bool:
    return isinstance(value, (*_CONTAINERS, tuple)) and len(value) >= _MOST_ITEMS


def _is_mutable(value: Any) -> bool:
    return isinstance(value, (*_CONTAINERS, Tensor, np.ndarray)) or _has_attributes(value)


def _is_foreign(value: Any) -> bool:
    """Tell an object of a library, such as a writer of logs, whose state differs at each start."""
    is_library = is_library_module(type(value).__module__) and type(value).__module__ != "builtins"
    return is_library and not _is_mutable(value) and not isinstance(value, functools.partial)


def _name_of(value: Any) -> object:
    is_named = isinstance(value, type | ModuleType) or type(value).__name__.endswith(
        ("function", "method")
    )
    return getattr(value, "__name__", None) if is_named else None
