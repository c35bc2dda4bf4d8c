"""The Python state that a job's code can change: variables, containers and plain attributes."""

import functools
from argparse import Namespace
from collections import deque
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from io import IOBase
from itertools import accumulate
from types import CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, Sampler

from thalweg.core.fingerprint import code, found_in
from thalweg.core.fingerprint.origin import is_library_module, is_users_function
from thalweg.core.notices import logger
from thalweg.engine.change_detection import Contents, Watched, is_dense
from thalweg.engine.state import Restore, in_turn

_CONTAINERS = (list, dict, set, deque)
_RECORDS = (Namespace, SimpleNamespace, Dataset, DataLoader, Sampler, nn.Module)
_PLAIN = (bool, int, float, str, type(None))
_NUMBERS = {int, float}
_MOST_ITEMS = 1000  # a larger container holds data, and is not entered
_FEW_BYTES = 2**24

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
        self._functions = [*filter(is_users_function, self._objects.values())]

    @property
    def has_iterator(self) -> bool:
        """Whether it includes an iterator, whose progress no backup can undo."""
        iterators = (value for value in self._objects.values() if isinstance(value, Iterator))
        return any(not isinstance(value, IOBase) for value in iterators)

    def is_reached_by(self, hook: object) -> bool:
        """Tell whether calling `hook` could change any of it."""
        reached = found_in(hook, object)
        functions = [*filter(is_users_function, reached)]
        assigned = {variable for f in functions for variable in _variables(f, assigned=True)}
        if any(variable in assigned for f in self._functions for variable in _variables(f)):
            return True
        sets_attributes = any("STORE_ATTR" in _operations(f) for f in functions)
        shared = (value for value in reached if id(value) in self._objects)
        return any(_is_mutable(v) or (sets_attributes and _is_users_code(v)) for v in shared)

    def holders(self) -> list[Any]:
        """Return the objects that have plain attributes."""
        return [*filter(_has_attributes, self._objects.values())]

    def backup(self, budget: int = _FEW_BYTES, *, skip: Container[int] = ()) -> Restore:
        """Return a function that puts back what has changed, and warns of what it cannot.

        Args:
            budget: The bytes for copies of tensors and arrays, of which the smallest go first.
            skip: By `id`, tensors that the engine restores.
        """
        values = [value for key, value in self._objects.items() if key not in skip]
        bulk = sorted(filter(_is_bulk, values), key=lambda value: value.nbytes)
        copied = sum(total <= budget for total in accumulate(value.nbytes for value in bulk))
        tables = [*map(vars, self.holders()), *(v for v in values if isinstance(v, _CONTAINERS))]
        arrays = (v.data if isinstance(v, Tensor) else v for v in bulk[:copied])
        restores = [Contents([*tables, *arrays], on_cpu=True).restore]
        restores += filter(None, map(_backup, values))
        restores += (functools.partial(_warn_if_changed, Watched(value)) for value in bulk[copied:])
        for function in self._functions:
            table, assigned = function.__globals__, _assigned_globals(function)
            saved = {name: table[name] for name in assigned if name in table}
            restores.append(functools.partial(table.update, saved))
        return in_turn(restores)

    @contextmanager
    def undoing_counts(self, undone: set[str], skip: Container[int]) -> Iterator[None]:
        """Undo the block's changes if they are only to numbers and tensors' entries.

        Any other change may be a lazy set-up, which cannot be undone in part, so all then stays.

        Args:
            undone: Gets the names of those numbers.
            skip: As for `backup`.
        """
        before, restore = dict(self._places()), self.backup(skip=skip)
        yield
        after = dict(self._places())
        changed = [p for p in before | after if before.get(p, p) is not after.get(p, p)]
        if all({type(before.get(p)), type(after.get(p))} <= _NUMBERS for p in changed):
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
    if is_users_function(value):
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


def _backup(value: Any) -> Restore | None:
    if isinstance(value, CellType):
        with suppress(ValueError):
            return functools.partial(setattr, value, "cell_contents", value.cell_contents)
    elif isinstance(value, type) and _is_users_code(value):
        fields = {k: v for k, v in vars(value).items() if type(v) in (int, float, bool)}
        return functools.partial(_reset_class, value, fields)
    return None


def _is_bulk(value: Any) -> bool:
    if type(value) is np.ndarray:
        return value.flags.writeable
    return type(value) in (Tensor, nn.Parameter) and is_dense(value.data) and not value.is_nested


def _warn_if_changed(watched: Watched) -> None:
    if watched.differs_from(value := watched.value):
        logger.warning(
            f"Trying the job has changed a {type(value).__name__} of shape {tuple(value.shape)}, "
            "which is too large to put back. If training depends on it, make it a module's buffer."
        )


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


def _is_users_code(value: Any) -> bool:
    if isinstance(value, ModuleType):
        return not is_library_module(value.__name__)
    if isinstance(value, type):
        return not is_library_module(value.__module__)
    return is_users_function(value)


def _has_attributes(value: Any) -> bool:
    is_ours = isinstance(value, _RECORDS) or not is_library_module(type(value).__module__)
    return is_ours and not isinstance(value, type) and hasattr(value, "__dict__")


def _is_large(value: Any) -> bool:
    return isinstance(value, (*_CONTAINERS, tuple)) and len(value) >= _MOST_ITEMS


def _is_mutable(value: Any) -> bool:
    is_shared = type(value).__module__.startswith("multiprocessing")  # which reaches workers
    return (
        is_shared or isinstance(value, (*_CONTAINERS, Tensor, np.ndarray)) or _has_attributes(value)
    )
