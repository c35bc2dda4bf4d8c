"""What callables do with an argument, and what a class's methods do with `self`."""

import functools
from types import FunctionType, GetSetDescriptorType, MemberDescriptorType, MethodType
from typing import Any

from torch import nn

from thalweg.core.fingerprint.loads import Use, loads_of
from thalweg.core.fingerprint.origin import is_library_file, is_library_module

# These have run already, or run only for code that was handed the object.
_NOT_RUN = {"__new__", "__init__", "__post_init__", "__repr__", "__str__", "__annotate_func__"}


def is_generated(function: FunctionType) -> bool:
    """Tell whether `dataclass` wrote it. It then only runs for code that is handed the object."""
    return function.__code__.co_qualname.startswith("__create_fn__")


def use_of_argument(function: Any, position: int = 0) -> Use:
    """Return what a callable does with a positional argument."""
    match function:
        case MethodType():
            return use_of_argument(function.__func__, position + 1)
        case functools.partial():
            return use_of_argument(function.func, position + len(function.args))
        case FunctionType() if is_generated(function):
            return Use.NONE
        case FunctionType() if not is_library_file(function.__code__.co_filename):
            return loads_of(function.__code__).parameter(position)
        case nn.Module() if type(function).__call__ is nn.Module.__call__:
            return use_of_argument(function.forward, position)
    if is_library_module(type(function).__module__):
        wrapped = getattr(function, "__dict__", {}).get("__wrapped__")
        return Use.HANDED if wrapped is None else use_of_argument(wrapped, position)
    return use_of_argument(function.__call__, position) if callable(function) else Use.HANDED


def use_of_self(cls: type) -> Use:
    """Return what the methods that the user wrote do with their object."""
    use = Use.NONE
    for base in cls.__mro__:
        if not is_library_module(base.__module__):
            for name in vars(base).keys() - _NOT_RUN:
                use |= _use_by_member(vars(base)[name])
    return use


def _use_by_member(member: Any) -> Use:
    match member:
        case staticmethod() | GetSetDescriptorType() | MemberDescriptorType():
            return Use.NONE
        case property():
            return _use_by_member(member.fget) | _use_by_member(member.fset)
        case functools.cached_property():
            return use_of_argument(member.func)
        case classmethod():
            return use_of_argument(member.__func__)
        case FunctionType() if member.__module__ == "dataclasses":  # such as `__replace__`
            return Use.NONE
    if not hasattr(type(member), "__get__"):
        return Use.NONE
    is_function = isinstance(member, FunctionType) or is_library_module(type(member).__module__)
    return use_of_argument(member) if is_function else Use.HANDED
