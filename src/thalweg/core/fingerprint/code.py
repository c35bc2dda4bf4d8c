"""What a function does, read from the bytecode that is loaded.

The source will not do: it holds comments, and edits that were never loaded.
"""

import dis
import inspect
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType
from typing import Any

from thalweg.core.fingerprint.origin import is_library_module

# These depend on the layout of the source, or on whether its imports share a notebook cell.
_LAYOUT = {"NOP", "EXTENDED_ARG", "PUSH_NULL", "RESUME", "NOT_TAKEN"}
_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")
_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_STARRED = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
_MISSING = object()


def outline(code: CodeType) -> str:
    """Return the instructions as text that is free of line numbers and docstrings."""
    instructions = _instructions(code)
    offsets = [instruction.offset for instruction in instructions]
    arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    lines = [f"{arguments} {code.co_argcount} {code.co_flags & _STARRED}"]
    for instruction in instructions:
        if instruction.opcode in dis.hasconst:
            argument = _constant(code.co_consts[instruction.arg or 0])
        elif instruction.opcode in _JUMPS:
            argument = str(bisect_left(offsets, instruction.argval))
        else:
            argument = repr(instruction.argval)
        name = _ATTRIBUTE[0] if instruction.opname in _ATTRIBUTE else instruction.opname
        lines.append(f"{name} {argument}")
    for entry in dis.Bytecode(code).exception_entries:  # type: ignore[attr-defined]
        lines.append(f"try {[bisect_left(offsets, offset) for offset in entry[:3]]}")
    return "\n".join(lines)


def reads(function: FunctionType) -> dict[str, Any]:
    """Return the globals, closure variables and imports that `function` reads, by name.

    Where the code only takes one field, as in `args.dropout` or `cfg["dropout"]`, that field is
    returned, so that `args.num_workers` is no part of the result.
    """
    closure = closure_of(function)
    closure.pop("__class__", None)  # only there for super()
    scopes = {"LOAD_GLOBAL": function.__globals__, "LOAD_NAME": function.__globals__}
    scopes["LOAD_DEREF"] = closure

    found: dict[str, Any] = {}
    codes = list(with_nested(function.__code__))
    mentioned = sorted({name for code in codes for name in code.co_names})
    for instructions in map(_instructions, codes):
        for index, instruction in enumerate(instructions):
            name, scope = instruction.argval, scopes.get(instruction.opname, {})
            if instruction.opname == "IMPORT_NAME":
                level, names = (before.argval for before in instructions[index - 2 : index])
                if module := _import(function, name, names, level):
                    found |= _members(module, mentioned)
            elif scope and name in scope:
                name, value = _narrow(name, scope[name], instructions[index + 1 :])
                found[name] = value
    return found


def closure_of(function: FunctionType) -> dict[str, Any]:
    """Return the variables that the function takes from the functions around it, by name."""
    closure = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the variable is not assigned yet
            closure[name] = cell.cell_contents
    return closure


def mentions(function: FunctionType) -> set[str]:
    """Return the names and the texts that occur in the function's code."""
    codes = with_nested(function.__code__)
    words = (word for c in codes for word in (*c.co_names, *c.co_freevars, *c.co_consts))
    return {word for word in words if isinstance(word, str)}


def all_instructions(function: FunctionType) -> Iterator[dis.Instruction]:
    """Yield the instructions of the function, and of the functions and comprehensions in it."""
    for code in with_nested(function.__code__):
        yield from _instructions(code)


def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [entry for entry in dis.get_instructions(code) if entry.opname not in _LAYOUT]


def _constant(value: Any) -> str:
    if isinstance(value, CodeType):
        return f"code({outline(value)})"
    if isinstance(value, frozenset):  # its order changes with the process's hash seed
        return f"set({sorted(map(_constant, value))})"
    return repr(value)


def with_nested(code: CodeType) -> Iterator[CodeType]:
    """Yield the code, and that of the functions and comprehensions in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from with_nested(constant)


def _narrow(name: str, value: Any, rest: Sequence[dis.Instruction]) -> tuple[str, Any]:
    """Follow attributes and constant keys for as long as no code of the value's own is run."""
    if len(rest) < 2 or inspect.getattr_static(value, "__fingerprint__", None) is not None:
        return name, value
    first, second = rest[:2]
    key = first.argval
    if first.opname in _ATTRIBUTE and (field := _field(value, key)) is not _MISSING:
        return _narrow(f"{name}.{key}", field, rest[1:])
    subscript = second.opname == "BINARY_SUBSCR" or second.argrepr == "[]"
    if first.opname == "LOAD_CONST" and subscript and type(value) is dict and key in value:
        return _narrow(f"{name}[{key!r}]", value[key], rest[2:])
    return name, value


def _field(value: Any, name: str) -> Any:
    if isinstance(value, ModuleType) and is_library_module(value.__name__):
        return _MISSING
    # A class's attribute may be a method, and a property may hide the instance's field.
    if isinstance(value, type) or inspect.isdatadescriptor(getattr(type(value), name, None)):
        return _MISSING
    return getattr(value, "__dict__", {}).get(name, _MISSING)


def _import(function: FunctionType, name: str, names: Any, level: int) -> ModuleType | None:
    """Run an import of the user's own code now, since the function may not have run it yet."""
    if level == 0 and is_library_module(name):
        return None
    try:
        return __import__(name, function.__globals__, None, names, level)
    except ImportError:
        return None  # the function has a fallback, or will raise this itself


def _members(module: ModuleType, names: Sequence[str]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name in names:
        value = vars(module).get(name, _MISSING)
        if isinstance(value, ModuleType) and value.__name__.startswith(f"{module.__name__}."):
            found |= _members(value, names)
        elif value is not _MISSING and not name.startswith("__"):
            found[f"{module.__name__}.{name}"] = value
    return found
