"""What a function's bytecode does with each value that it loads.

A few harmless patterns are recognised. Anything else, such as an instruction of a newer Python,
counts as handing the value to code that may read all of it.
"""

import dis
import sys
from collections import defaultdict
from collections.abc import Iterator
from enum import Flag, auto
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

from thalweg.core.fingerprint.code import with_nested


class Use(Flag):
    """The things that code does with a value."""

    NONE = 0
    FIELD = auto()  # takes an attribute that it names
    KEY = auto()  # takes an item under a constant key
    RUN = auto()  # calls, measures, iterates or indexes it, which runs its class's code
    ITEM_HANDED = auto()  # hands on one of its items
    HANDED = auto()  # anything else


_SKIPPED = {"NOP", "EXTENDED_ARG", "RESUME", "NOT_TAKEN"}
_ATTRIBUTE = {"LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"}
_VARIABLE = {"LOAD_FAST", "LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF"}
_GLOBAL = {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS", "IMPORT_FROM"}
# These take their operands off the stack and leave one result, or only add to it.
_EXPRESSION = (
    "LOAD_",
    "BINARY_",
    "UNARY_",
    "BUILD_",
    "LIST_",
    "DICT_",
    "CALL",
    "PRECALL",
    "KW_NAMES",
)
_CALL = "PRECALL" if "PRECALL" in dis.opmap else "CALL"
_NULL_FOLLOWS_CALLEE = sys.version_info >= (3, 13)

# Members of `nn.Module` and `Namespace` that return the object, and that show what it holds.
_RETURN_SELF = {"train", "eval", "to", "to_empty", "type", "cpu", "cuda", "xpu", "requires_grad_"}
_RETURN_SELF |= {"float", "double", "half", "bfloat16", "share_memory"}
_SHOW_ALL = {"modules", "named_modules", "children", "named_children", "apply", "get_submodule"}
_SHOW_ALL |= {"_modules", "_get_kwargs", "values", "items", "pop"}
_SHOW_ALL |= {f"register_{k}_hook" for k in ("forward", "forward_pre", "full_backward")}


class _Op(NamedTuple):
    name: str
    arg: int
    value: Any
    effect: int


class Loads:
    """The loads of one function, with those of the functions and comprehensions in it.

    Attributes:
        named: The uses of attributes, constant keys, globals and closure variables, by name.
        globals: The names of the globals and builtins that it loads.
    """

    def __init__(self, code: CodeType) -> None:
        self._code = code
        self._ops = [op for nested in with_nested(code) for op in _ops(nested)]
        self._variables: dict[str, Use] = {}
        self._places: dict[str, list[int]] = defaultdict(list)
        self.named: dict[str, Use] = defaultdict(lambda: Use.NONE)
        self.globals = {op.value for op in self._ops if op.name in _GLOBAL}
        for index, op in enumerate(self._ops):
            if op.name in _VARIABLE:
                self._places[op.value].append(index)
        for index, op in enumerate(self._ops):
            if op.name in _ATTRIBUTE or op.name in _GLOBAL:
                self.named[op.value] |= Use.RUN if _is_callee(op) else self._use(index)
            elif op.name == "LOAD_CONST" and isinstance(op.value, str):
                self.named[op.value] |= self._use_of_item(index)
        for name in code.co_freevars:
            self.named[name] |= self._variable(name)

    def parameter(self, position: int) -> Use:
        """Return the uses of a positional parameter."""
        if position >= self._code.co_argcount:
            return Use.HANDED
        reflects = any(map(_shows_all, self.named.keys() - {"__class__"}))
        if position == 0 and "super" in self.globals and reflects:
            return Use.HANDED  # `super()` takes the object without loading it
        return self._variable(self._code.co_varnames[position])

    def _variable(self, name: str) -> Use:
        if name not in self._variables:
            self._variables[name] = Use.HANDED  # the answer if it is assigned from itself
            use = Use.NONE
            for index in self._places[name]:
                use |= self._use(index)
            self._variables[name] = use
        return self._variables[name]

    def _use(self, index: int) -> Use:
        """Return what becomes of the value that an instruction leaves on the stack."""
        op = self._ops[index + 1]
        if op.name in _ATTRIBUTE:
            if op.value == "get" and self._is_key(index + 2):
                return Use.KEY | _as_item(self._result(index + 2))
            if op.value in _RETURN_SELF:
                return Use.FIELD | self._result(index + 2)
            return Use.HANDED if _shows_all(op.value) else Use.FIELD
        if op.name == "STORE_FAST":
            return self._variable(op.value)
        if op.name in ("STORE_ATTR", "POP_TOP") or op.name.endswith("_NONE"):
            return Use.NONE
        if op.name.startswith(("POP_JUMP", "TO_BOOL", "UNARY_NOT")):
            return Use.RUN
        if op.name == "PUSH_NULL" and _NULL_FOLLOWS_CALLEE:
            # In `f(*value)`, a null stands for the keywords.
            return Use.HANDED if self._follow(index + 1, "CALL_FUNCTION_EX") else Use.RUN
        if self._follow(index, "GET_ITER", "FOR_ITER"):
            return Use.RUN | _as_item(self._use(index + 2))
        return self._use_as_operand(index)

    def _use_as_operand(self, index: int) -> Use:
        """Follow the stack up to the instruction that takes the value off it."""
        above = 0
        for place in range(index + 1, len(self._ops)):
            op = self._ops[place]
            if op.name == "BINARY_SUBSCR" and above == 1:
                is_constant = place == index + 2 and self._is_text(index + 1)
                return (Use.KEY if is_constant else Use.RUN) | _as_item(self._use(place))
            if op.name == _CALL and above == op.arg - 1:
                return self._use_as_first_argument(index, place + (_CALL == "PRECALL"))
            arguments = {_CALL: op.arg, "CALL_FUNCTION_EX": 1 + op.arg % 2}.get(op.name)
            if above == arguments and not _NULL_FOLLOWS_CALLEE:
                return Use.RUN
            above += op.effect
            if above <= 0 or not op.name.startswith((*_EXPRESSION, "PUSH_NULL")):
                break
        return Use.HANDED

    def _use_as_first_argument(self, index: int, call: int) -> Use:
        match self._builtin_before(index):
            case "len" | "isinstance":
                return Use.RUN
            case "getattr" | "hasattr" if self._is_key(index + 1):
                name = self._ops[index + 1].value
                if not _shows_all(name) and name not in _RETURN_SELF:
                    return Use.FIELD
            case "enumerate":
                if self._follow(call, "GET_ITER", "FOR_ITER", "UNPACK_SEQUENCE", "STORE_FAST"):
                    return Use.RUN | _as_item(self._use(call + 4))
        return Use.HANDED

    def _use_of_item(self, index: int) -> Use:
        """Return the use of what a text selects in `x["a"]`, `x.get("a")` or `getattr(x, "a")`."""
        if self._follow(index, "BINARY_SUBSCR"):
            return self._use(index + 1)
        before = self._ops[index - 1]
        is_get = before.name in _ATTRIBUTE and before.value == "get"
        if is_get or self._builtin_before(index - 1) == "getattr":
            return self._result(index)
        return Use.NONE

    def _result(self, index: int) -> Use:
        """Return the use of a call's result, given the place of its first argument."""
        end = self._end_of_call(index)
        return Use.HANDED if end is None else self._use(end)

    def _end_of_call(self, index: int) -> int | None:
        """Find the call that takes the constants from `index` on, and no later arguments."""
        first = index
        while self._ops[index].name == "LOAD_CONST":
            index += 1
        op = self._ops[index]
        if op.name != _CALL or op.arg < index - first:
            return None
        return index + (_CALL == "PRECALL")

    def _builtin_before(self, index: int) -> str | None:
        """Name the global whose first argument starts with the dotted name that ends here."""
        while self._ops[index].name in _ATTRIBUTE:
            index -= 1
        before = self._ops[index - 1]
        is_name = self._ops[index].name in _VARIABLE | _GLOBAL
        return before.value if is_name and before.name == "LOAD_GLOBAL" and before.arg % 2 else None

    def _follow(self, index: int, *names: str) -> bool:
        return tuple(op.name for op in self._ops[index + 1 : index + 1 + len(names)]) == names

    def _is_key(self, index: int) -> bool:
        """Tell whether a text is an argument by itself, followed at most by a simple default."""
        defaults = ("LOAD_CONST", "LOAD_FAST")
        ends = self._follow(index, _CALL) or any(self._follow(index, d, _CALL) for d in defaults)
        return ends and self._is_text(index)

    def _is_text(self, index: int) -> bool:
        return self._ops[index].name == "LOAD_CONST" and isinstance(self._ops[index].value, str)


@lru_cache(maxsize=4096)
def loads_of(code: CodeType) -> Loads:
    """Return the loads of a function's code."""
    return Loads(code)


def _as_item(use: Use) -> Use:
    return Use.ITEM_HANDED if use & (Use.HANDED | Use.ITEM_HANDED) else Use.NONE


def _shows_all(attribute: str) -> bool:
    return attribute in _SHOW_ALL or (attribute.startswith("__") and attribute.endswith("__"))


def _is_callee(op: _Op) -> bool:
    if op.name == "LOAD_GLOBAL":
        return _NULL_FOLLOWS_CALLEE and op.effect == 2
    return op.name in ("LOAD_ATTR", "LOAD_METHOD") and op.effect == 1


def _ops(code: CodeType) -> Iterator[_Op]:
    """Yield the instructions in one form for all versions, with fused ones taken apart."""
    cells = {*code.co_cellvars, *code.co_freevars}
    for entry in dis.get_instructions(code):
        name, value = entry.opname, entry.argval
        if "_FAST" in name:
            variables = value if isinstance(value, tuple) else (value,)
            verbs = [word for word in name.split("_") if word in ("LOAD", "STORE", "DELETE")]
            for verb, variable in zip(verbs, variables, strict=False):
                is_cell = verb == "LOAD" and variable in cells  # on its way into a closure
                kind = "LOAD_CLOSURE" if is_cell else f"{verb}_FAST"
                yield _Op(kind, 0, variable, 1 if verb == "LOAD" else -1)
        elif name not in _SKIPPED:
            name = "BINARY_SUBSCR" if name == "BINARY_OP" and entry.argrepr == "[]" else name
            name = "LOAD_CONST" if name == "LOAD_SMALL_INT" else name
            yield _Op(name, entry.arg or 0, value, dis.stack_effect(entry.opcode, entry.arg))
