"""Keeping an old name working after a rename. Each use of it names its successor.

The old names are noted in `__renamed__`, where the test that freezes the public API finds them.
"""

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from types import ModuleType
from typing import Any, TypeVar

from thalweg.core.notices import logger, warn

F = TypeVar("F", bound=Callable[..., Any])


def renamed(owner: str | type, /, **successors: str) -> None:
    """Keep old names of a module, or of a class's methods and attributes.

    Call it at the end of the module: `renamed(__name__, old="new")` or `renamed(Run, old="new")`.
    """
    holder: Any = sys.modules[owner] if isinstance(owner, str) else owner
    holder.__renamed__ = getattr(holder, "__renamed__", {}) | successors
    if isinstance(owner, type):
        for old, new in successors.items():
            setattr(owner, old, _Alias(old, new))
        return
    earlier = vars(holder).get("__getattr__")

    def resolve(name: str) -> Any:
        if name in successors:
            _deprecate(f"{owner}.{name}", f"{owner}.{successors[name]}")
            return getattr(holder, successors[name])
        if earlier is None:
            raise AttributeError(f"module {owner!r} has no attribute {name!r}")
        return earlier(name)

    holder.__getattr__ = resolve


def moved_module(old: str, new: str) -> None:
    """Let pickles that name the module `old` find their classes in `new`."""

    def resolve(name: str) -> Any:
        if name.startswith("__"):  # `inspect` asks every module for its `__file__`
            raise AttributeError(name)
        return getattr(import_module(new), name)

    sys.modules[old] = ModuleType(old)
    vars(sys.modules[old])["__getattr__"] = resolve


def renamed_arguments(**successors: str) -> Callable[[F], F]:
    """Keep old keyword arguments of a function or a class: `@renamed_arguments(old="new")`."""

    def decorate(target: Any) -> Any:
        is_class = isinstance(target, type)
        function = target.__init__ if is_class else target

        @functools.wraps(function)
        def forward(*args: Any, **kwargs: Any) -> Any:
            for old, new in successors.items():
                if old in kwargs:
                    if new in kwargs:
                        raise TypeError(f"{old}= is the old name of {new}=. Give only {new}=.")
                    _deprecate(f"{target.__name__}({old}=)", f"{new}=")
                    kwargs[new] = kwargs.pop(old)
            return function(*args, **kwargs)

        vars(forward)["__renamed__"] = getattr(function, "__renamed__", {}) | successors
        if not is_class:
            return forward
        target.__init__ = forward
        return target

    return decorate


def with_new_flags(words: Sequence[str], renames: Mapping[str, Mapping[str, str]]) -> list[str]:
    """Put successors in place of old flags, with a notice, since Python would hide a warning.

    Args:
        words: A command and its arguments.
        renames: For each command, its old flags and their successors.
    """
    current = list(words)
    successors = renames.get(words[0], {}) if words else {}
    for place, word in enumerate(words):
        if word == "--":
            break
        old, equals, value = word.partition("=")
        if old in successors:
            logger.info(_message(old, successors[old]))
            current[place] = successors[old] + equals + value
    return current


class _Alias:
    """Stands in a class for the member that has taken an old name's place."""

    def __init__(self, old: str, new: str) -> None:
        self._old, self._new = old, new

    def __get__(self, instance: object, owner: type) -> Any:
        self._deprecate(owner)
        return getattr(owner if instance is None else instance, self._new)

    def __set__(self, instance: object, value: object) -> None:
        self._deprecate(type(instance))
        setattr(instance, self._new, value)

    def _deprecate(self, owner: type) -> None:
        _deprecate(f"{owner.__name__}.{self._old}", f"{owner.__name__}.{self._new}")


def _deprecate(old: str, new: str) -> None:
    warn(_message(old, new), DeprecationWarning)


def _message(old: str, new: str) -> str:
    return f"{old} is deprecated. Use {new} instead."
