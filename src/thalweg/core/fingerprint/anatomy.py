"""What one object is made of: a label that says what it is, and the objects inside it.

This defines the digests of format 1, which stored runs have. Changes belong in `revisions`.
"""

import copyreg
import functools
import inspect
import io
import itertools
import logging
import os
import sys
import weakref
from collections.abc import Iterable, MappingView
from types import (
    BuiltinFunctionType,
    FunctionType,
    MappingProxyType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from thalweg.core import torch_compat
from thalweg.core.fingerprint import code
from thalweg.core.fingerprint.origin import is_library_file, is_library_module
from thalweg.core.models import gradient_hooks, unwrap
from thalweg.core.seeding import is_global
from thalweg.core.settings import outside_identity

Parts = Iterable[tuple[str | int, Any]]

_NUMBERS = {int, float, bool}
# Plumbing, whose state differs between processes and does not reach the numbers.
_INERT_TYPES = (logging.Logger, logging.LoggerAdapter, torch.device, type(os.environ))
_INERT_MODULES = {"_thread", "threading", "queue", "multiprocessing.synchronize"}
_INERT_MODULES |= {"multiprocessing.queues", "tqdm.std", "rich.console"}
# Libraries stamp objects with these, which differ between versions or even between processes.
_STAMPS = {"_original_object_hash", "_commit_hash", "transformers_version", "_sklearn_version"}
_NOT_BEHAVIOUR = {"__repr__", "__str__", "__annotate__", "__annotate_func__", "_abc_impl"}


class Behaviour:
    """The class of an existing object. What its `__init__` did shows in the object itself."""

    def __init__(self, cls: type) -> None:
        self.cls = cls


def dissect(value: Any) -> tuple[str, Parts]:
    """Return the label and the named parts of `value`. Raises if it does not show them."""
    kind = type(value)
    if kind in (list, tuple):
        if set(map(type, value)) <= _NUMBERS:
            return repr(value), ()  # indices and token ids come by the million
        return kind.__name__, enumerate(value)
    if kind in (dict, MappingProxyType):
        return "dict", _entries(value)
    if isinstance(value, _INERT_TYPES) or kind.__module__ in _INERT_MODULES or is_global(value):
        return "inert", ()

    match value:
        case Behaviour():
            return _class(value.cls, skip={"__init__", "__post_init__"})
        case type():
            return _class(value, skip=set())
        case FunctionType():
            return _function(value)
        case ModuleType():
            return _namespace(value)
        case nn.Module():
            return _module(unwrap(value))
        case Tensor():
            return _tensor(value)
        case np.ndarray() | np.generic():
            # A record's bytes include padding, which holds whatever was in memory.
            items = [(name, value[name]) for name in value.dtype.names or ()]  # type: ignore[index]
            items = items or ([("items", value.tolist())] if value.dtype.hasobject else [])
            return f"array {value.dtype} {value.shape}", items
        case np.lib.npyio.NpzFile():
            return "dict", _entries(value)
        case MappingView() if kind.__module__ == "builtins":
            return "list", enumerate(value)  # type: ignore[arg-type]
        case bytes() | bytearray() | memoryview():
            return "bytes", ()
        case DataLoader():
            order = value.sampler if value.batch_sampler is None else value.batch_sampler
            parts = {"dataset": value.dataset, "sampler": order, "collate_fn": value.collate_fn}
            return "loader", [class_of(value), *parts.items()]
        case MethodType():
            return "method", [("__func__", value.__func__), ("__self__", value.__self__)]
        case BuiltinFunctionType():
            owner = None if isinstance(value.__self__, ModuleType) else value.__self__
            return f"{value.__module__}.{value.__name__}", [("__self__", owner)]
        case property():
            return "property", [("fget", value.fget), ("fset", value.fset)]
        case functools.cached_property():
            return "property", [("func", value.func)]
        case staticmethod() | classmethod():
            return kind.__name__, [("__func__", value.__func__)]
        case weakref.ref():
            return "weakref", [("target", value())]
        case io.IOBase() if not isinstance(value, io.BytesIO | io.StringIO):
            is_input = not value.closed and not value.writable()
            return "file", [("name", getattr(value, "name", None))] if is_input else []
        case os.PathLike() if is_library_module(kind.__module__):
            return f"path {os.fsdecode(value)!r}", ()
    return _instance(value)


def class_of(value: Any) -> tuple[str, Behaviour]:
    """Return the part that stands for an object's methods and class attributes."""
    return "__class__", Behaviour(type(value))


def key_of(value: Any) -> object:
    """Return what tells one object from another, for as long as both live."""
    return (Behaviour, value.cls) if type(value) is Behaviour else id(value)


def _entries(mapping: Any) -> Parts:
    for index, (key, item) in enumerate(mapping.items()):
        yield index, key
        yield key if type(key) is str else index, item


def _library_name(thing: type | FunctionType) -> str:
    # Thalweg's modules are internal, and moving code between them must not orphan runs.
    module = str(thing.__module__)
    return f"{'thalweg' if module.startswith('thalweg.') else module}.{thing.__qualname__}"


def _class(cls: type, skip: set[str]) -> tuple[str, Parts]:
    if is_library_module(cls.__module__):
        return _library_name(cls), ()
    members = {
        name: member
        for name, member in sorted(vars(cls).items())
        if name not in skip | _NOT_BEHAVIOUR
        and (not name.startswith("__") or inspect.isroutine(member))
    }
    bases = [("__base__", Behaviour(base) if skip else base) for base in cls.__bases__]
    return f"class {cls.__name__}", [*members.items(), *bases]


def _function(function: FunctionType) -> tuple[str, Parts]:
    bytecode = function.__code__
    defaults = [("defaults", function.__defaults__), ("defaults", function.__kwdefaults__)]
    if not is_library_file(bytecode.co_filename):
        attributes = {k: v for k, v in vars(function).items() if not k.startswith("__")}
        return code.outline(bytecode), [*defaults, *(code.reads(function) | attributes).items()]
    name = _library_name(function)
    if wrapped := getattr(function, "__wrapped__", None):
        return "decorated", [("__wrapped__", wrapped), *_decorator_settings(function)]
    if "<locals>" in function.__qualname__:  # made by a library from the user's arguments
        return name, [*defaults, *inspect.getclosurevars(function).nonlocals.items()]
    return name, ()


def _decorator_settings(wrapper: FunctionType) -> Parts:
    """Yield what tells `vmap(f, 0)` from `vmap(f, 1)`, but none of a library's machinery."""
    if torch_compat.is_compiler_code(wrapper.__code__.co_filename):  # it changes no mathematics
        return
    for name, value in inspect.getclosurevars(wrapper).nonlocals.items():
        context = getattr(value, "__self__", value)
        if isinstance(value, int | float | str | tuple | None):
            yield name, value
        elif hasattr(type(context), "__enter__"):  # such as no_grad
            yield name, type(context)


def _namespace(module: ModuleType) -> tuple[str, Parts]:
    if is_library_module(module.__name__):
        return f"module {module.__name__}", ()
    return "module", [item for item in sorted(vars(module).items()) if item[0][:2] != "__"]


def _module(module: nn.Module) -> tuple[str, Parts]:
    # A library's private attributes follow from its public ones, and change with its version.
    private = not is_library_module(type(module).__module__)
    attributes = {
        name: value
        for name, value in sorted(vars(module).items())
        if name not in torch_compat.MODULE_INTERNALS and (private or not name.startswith("_"))
    }
    if isinstance(module, torch.jit.ScriptModule | torch.fx.GraphModule):  # their code is data
        attributes = {"code": getattr(module, "code", None)}
    hooks, parameters = torch_compat.module_hooks(module), torch_compat.own_parameters(module)
    for name, parameter in parameters.items():
        hooks += [(f"{name}.{key}", item) for key, item in _attached_to(parameter)]
    members = parameters, torch_compat.own_buffers(module), torch_compat.children(module)
    parts = attributes | {name: member for kind in members for name, member in kind.items()}
    return f"layer training={module.training}", [class_of(module), *parts.items(), *hooks]


def _attached_to(parameter: Tensor | None) -> list[tuple[str, Any]]:
    """Return its hooks, and marks such as `p.no_decay`. Libraries' own marks are private."""
    marks = [item for item in getattr(parameter, "__dict__", {}).items() if item[0][:1] != "_"]
    return [*gradient_hooks(parameter), *sorted(marks)]


def _tensor(tensor: Tensor) -> tuple[str, Parts]:
    label = f"tensor {tensor.dtype} {tuple(tensor.shape)}"
    if tensor.is_quantized:
        return label, [("values", tensor.dequantize())]
    if tensor.layout is torch.strided:
        return label, ()
    entries = tensor.to_sparse_coo().coalesce()
    return label, [("indices", entries.indices()), ("values", entries.values())]


def _instance(value: Any) -> tuple[str, Parts]:
    kind = type(value)
    library = is_library_module(kind.__module__)
    if library and (wrapped := inspect.getattr_static(value, "__wrapped__", None)):
        return "decorated", [("__wrapped__", wrapped)]
    if library and hasattr(kind, "__get__") and (name := getattr(value, "__name__", None)):
        return f"compiled {name}", [("__self__", getattr(value, "__self__", None))]
    if kind.__module__ == "multiprocessing.sharedctypes":
        return "shared", [("content", bytes(value.get_obj()))]
    if kind is itertools.count and sys.version_info >= (3, 14):  # which no longer pickles it
        return repr(value), ()

    # Pickle's protocol is how any object, however it is built, lists its own content.
    reduced = copyreg.dispatch_table.get(kind, lambda v: v.__reduce_ex__(4))(value)
    if isinstance(reduced, str):
        return f"global {reduced}", [class_of(value)]
    maker, arguments, state, items, entries = (*reduced, None, None, None)[:5]
    parts: list[tuple[str, Any]] = [class_of(value)]
    if maker is not kind and getattr(maker, "__module__", None) != "copyreg":
        parts.append(("maker", maker))
    parts.append(
        ("arguments", tuple(argument for argument in arguments or () if argument is not kind))
    )
    if type(state) is dict and all(type(name) is str for name in state):
        left_out = _STAMPS | outside_identity(value)
        parts += sorted(item for item in state.items() if item[0] not in left_out)
    else:
        parts.append(("state", state))
    return "object", [*parts, ("items", list(items or ())), ("entries", list(entries or ()))]
