"""The user's code where a library holds it: in a registry, a closure or a TorchScript graph."""

import functools
import gc
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import FunctionType, MethodType
from typing import Any

import numpy as np
import torch
from torch import nn

from thalweg.core import torch_compat
from thalweg.core.fingerprint import anatomy, code
from thalweg.core.fingerprint.anatomy import Behaviour, Parts
from thalweg.core.fingerprint.origin import is_library_file, is_library_module
from thalweg.core.models import unwrap

# A graph's text names source lines, and numbers classes in the order in which they were compiled.
_INCIDENTAL = re.compile(r" # [^\n]*:\d+:\d+$|___torch_mangle_\d+\.", re.MULTILINE)


def dissect(value: Any) -> tuple[str, Parts] | None:
    """Describe an object that only runs code which it holds. None for other objects."""
    if isinstance(value, torch.jit.ScriptFunction):
        return "script", _graph(value.inlined_graph)
    if isinstance(value, torch.ScriptMethod):
        return "script", _graph(value.inlined_graph, value.owner)  # type: ignore[attr-defined]
    if isinstance(value, nn.Module) and isinstance(module := unwrap(value), torch.jit.ScriptModule):
        return _scripted(module)
    if isinstance(value, functools.singledispatchmethod):
        return "dispatching method", [("dispatcher", value.dispatcher)]
    if type(value).__module__ == "functools" and _is_bound_dispatcher(value):  # from Python 3.14
        return "bound", [("method", _dispatching_parts(value, vars(value).values()))]
    if isinstance(value, torch.library.CustomOpDef):  # type: ignore[attr-defined]
        return f"operator {value!r}", [("kernel", f) for f in _functions_in(vars(value).values())]
    if isinstance(value, np.ufunc) and (inner := _functions_in(gc.get_referents(value), depth=0)):
        return f"ufunc {value.nin} {value.nout}", [("function", function) for function in inner]
    return None


def missed_in(value: Any) -> Parts:
    """Return the parts to add to those that `anatomy.dissect` finds. Most objects have none."""
    if isinstance(value, FunctionType):
        is_library = is_library_file(value.__code__.co_filename)
        return _behind_wrapper(value) if is_library else _operators_named(value)
    if isinstance(value, Behaviour | type):
        return _patches(value.cls if isinstance(value, Behaviour) else value)
    if isinstance(value, nn.Module):
        return _in_module(unwrap(value))
    if isinstance(value, functools.partial) and "__wrapped__" in vars(value):
        return [("func", value.func), ("args", value.args), ("keywords", value.keywords)]
    return ()


def _is_bound_dispatcher(value: Any) -> bool:
    """Tell what an object returns for its `singledispatchmethod`."""
    owner = getattr(getattr(value, "register", None), "__self__", None)
    return isinstance(owner, functools.singledispatchmethod)


def _dispatching_parts(bound: Any, held: Iterable[Any]) -> list[Any]:
    """Return the `singledispatchmethod`, with the object that it is bound to."""
    method, parts = bound.register.__self__, [p for p in held if not isinstance(p, FunctionType)]
    return parts if any(part is method for part in parts) else [*parts, method]


def _is_users(value: Any) -> bool:
    """Tell whether the user wrote this function, or the one that it wraps."""
    if isinstance(value, MethodType):
        return _is_users(value.__func__)
    if isinstance(value, functools.partial):
        return _is_users(value.func)
    if not isinstance(value, FunctionType):
        return False
    filename, module = value.__code__.co_filename, value.__globals__.get("__name__")
    if is_library_file(filename):
        return _is_users(vars(value).get("__wrapped__"))
    # Libraries generate functions too, as for a dataclass. They have no file of their own.
    is_generated = filename.startswith("<") and module not in sys.modules
    return not is_generated and not is_library_module(module)


def _functions_in(values: Iterable[Any], depth: int = 4) -> list[Any]:
    """Find the user's functions among values, and in the tables and closures among them."""
    found = []
    for value in values:
        if _is_users(value):
            found.append(value)
        elif depth and isinstance(value, dict | FunctionType):
            inner = value if isinstance(value, dict) else code.closure_of(value)
            found += _functions_in(inner.values(), depth - 1)
    return found


def _behind_wrapper(wrapper: FunctionType) -> Parts:
    wrapped = vars(wrapper).get("__wrapped__")
    if wrapped is None or torch_compat.is_compiler_code(wrapper.__code__.co_filename):
        return
    if "dispatch" in vars(wrapper):
        # What a library registers on its own functions depends on what has been imported.
        for kind, function in vars(wrapper).get("registry", {}).items():
            if function is not wrapped and (_is_users(wrapped) or _is_users(function)):
                yield "registered", (kind, function)
        return
    closure = code.closure_of(wrapper).values()
    if _is_bound_dispatcher(wrapper):
        yield "method", _dispatching_parts(wrapper, closure)
        return
    for held in closure:
        if held is not wrapped and _is_users(held):
            yield "argument", held
        elif isinstance(held, torch.autocast):
            yield "autocast", (held.device, held.fast_dtype, vars(held).get("_enabled"))
        elif hasattr(type(held), "__enter__") and _is_users(getattr(held, "func", None)):
            yield "context", (held.func, held.args, held.kwds)  # made by `contextmanager`


def _operators_named(function: FunctionType) -> Parts:
    """Yield the user's operators that a function calls as `torch.ops.namespace.name`."""
    if "ops" in (names := code.mentions(function)):
        for name, operator in sorted(torch_compat.custom_operators().items()):
            if set(name.split("::")) <= names and _functions_in(vars(operator).values()):
                yield name, operator


def _patches(cls: type) -> Parts:
    """Return the methods that the user has put into a library's class."""
    if not is_library_module(cls.__module__):
        return ()
    return sorted((name, member) for name, member in vars(cls).items() if _is_users(member))


def _in_module(module: nn.Module) -> Parts:
    if isinstance(module, torch.fx.GraphModule):
        yield from (("calls", node.target) for node in module.graph.nodes if _is_users(node.target))
    elif is_library_module(type(module).__module__):
        private = sorted(vars(module).keys() - torch_compat.MODULE_INTERNALS)
        for name in private:
            if name.startswith("_") and _is_users(vars(module)[name]):
                yield name, vars(module)[name]


def _scripted(module: nn.Module) -> tuple[str, Parts]:
    """Put every method's graph in place of `code`, which is only the outside of `forward`."""
    label, parts = anatomy.dissect(module)
    methods = torch_compat.script_methods(module).items()
    graphs = [(name, tuple(_graph(method.inlined_graph, module))) for name, method in methods]
    members = [part for part in parts if part[0] != "code" or not isinstance(part[1], str)]
    return label, [*members, *graphs]


def _graph(graph: Any, owner: Any = None) -> Iterator[tuple[str, Any]]:
    """Yield a graph's text, and what that abridges or only names."""
    yield "graph", _INCIDENTAL.sub("", str(graph))
    for node in graph.findAllNodes("prim::Constant"):
        with suppress(RuntimeError):  # a function or a class has no value in Python
            yield "constant", node.output().toIValue()
    for node in graph.findAllNodes("prim::PythonOp"):
        yield "python", node.pyobj()
    for node in graph.findAllNodes("prim::GetAttr"):
        value = _attribute(node, owner)
        if not isinstance(value, nn.Module | torch.ScriptObject):
            yield node.s("name"), value


def _attribute(node: Any, owner: Any) -> Any:
    """Return what a chain of attribute nodes that starts at `owner` leads to."""
    if node.kind() != "prim::GetAttr":
        return owner
    return getattr(_attribute(node.input().node(), owner), node.s("name"), None)
