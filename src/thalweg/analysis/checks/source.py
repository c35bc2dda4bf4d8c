"""The line of the user's code that a finding is about."""

import ast
import inspect
import linecache
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from types import CodeType
from typing import Any

from torch import nn

from thalweg.analysis.checks.tracing.graph import Line
from thalweg.core import models
from thalweg.core.fingerprint.origin import is_library_file
from thalweg.runs.finding import Finding

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


def location_of(line: Line | None) -> dict[str, Any]:
    """Return the fields of a `Finding` for a line."""
    if line is None:
        return {}
    return {"location": f"{line.file}:{line.number}", "code": _text_of(line)}


def is_current(finding: Finding) -> bool:
    """Tell whether a finding's line, if it has one, is still where it was."""
    file, _, number = finding.location.rpartition(":")
    return not file or _text_of(Line(file, int(number))) == finding.code


class Definitions:
    """Finds where the user's code builds a layer. A pass only shows where it is called.

    Args:
        factory: What has built the model, if that is known.
        files: Where to look if the factory is not known.
    """

    def __init__(self, model: nn.Module, factory: object, files: Iterable[str]) -> None:
        layers = models.unwrap(model).named_modules()
        self._layers = {models.plain_name(name): layer for name, layer in layers}
        self._names = {id(layer): name for name, layer in self._layers.items()}
        self._factory, self._files = _code_of(factory), [*dict.fromkeys(files)]

    def name_of(self, layer: nn.Module | None) -> str:
        """Return a layer's name. That of the model itself is empty."""
        return self._names.get(id(layer), "")

    def is_in_users_module(self, layer: nn.Module | None) -> bool:
        """Tell whether the nearest module around a layer, containers aside, is the user's own."""
        parts = self.name_of(layer).split(".")
        owners = (
            self._layers.get(".".join(parts[:depth])) for depth in reversed(range(len(parts)))
        )
        owner = next((one for one in owners if not isinstance(one, _CONTAINERS)), None)
        return _code_of(type(owner)) is not None

    def of_layer(self, name: str) -> Line | None:
        """Return the line that builds the layer, or else the nearest layer around it."""
        while name in self._layers:
            if line := self._construction(name):
                return line
            if not name:
                break
            name = name.rpartition(".")[0]
        return None

    def of_attribute(self, owner: nn.Module, attribute: str) -> Line | None:
        """Return the line of the owner's constructor that assigns the attribute."""
        found = _assignment(owner, attribute)
        return Line(found[0], found[1].lineno) if found else None

    def _construction(self, name: str) -> Line | None:
        layer = self._layers[name]
        if isinstance(layer, _CONTAINERS):
            return None
        kind = type(layer).__name__
        for file, scope, prefix in self._scopes(name):
            calls = sorted(_calls_of(kind, scope), key=lambda call: (call.lineno, call.col_offset))
            alike = [
                other
                for other, module in self._layers.items()
                if type(module) is type(layer) and f"{other}.".startswith(prefix)
            ]
            if len(calls) in (1, len(alike)):
                return Line(file, calls[min(alike.index(name), len(calls) - 1)].lineno)
        return None

    def _scopes(self, name: str) -> Iterator[tuple[str, ast.AST, str]]:
        """Yield code that may build the layer, narrowest first, with the names that it covers."""
        parts = name.split(".") if name else []
        for depth in reversed(range(len(parts))):
            owner = self._layers.get(".".join(parts[:depth]))
            if owner is not None and (found := _assignment(owner, parts[depth])):
                yield *found, ".".join(parts[: depth + 1]) + "."
        if self._factory and (definition := _definition(self._factory)):
            yield self._factory.co_filename, definition, ""
        for file in [self._factory.co_filename] if self._factory else self._files:
            yield file, _parsed(file), ""


def _text_of(line: Line) -> str:
    return linecache.getline(line.file, line.number).strip()


def _code_of(function: Any) -> CodeType | None:
    """Return the user's code that a call of `function` runs first."""
    function = inspect.unwrap(function.func if isinstance(function, partial) else function)
    if inspect.isclass(function):
        function = inspect.getattr_static(function, "__init__")
    code = getattr(function, "__code__", None)
    return code if code and not is_library_file(code.co_filename) else None


def _parsed(file: str) -> ast.AST:
    with suppress(SyntaxError, ValueError):  # a notebook's cell may hold magics
        return ast.parse("".join(linecache.getlines(file)))
    return ast.Module([], [])


def _definition(code: CodeType) -> ast.AST | None:
    for node in ast.walk(_parsed(code.co_filename)):
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
            if first == code.co_firstlineno:
                return node
    return None


def _assignment(owner: nn.Module, attribute: str) -> tuple[str, ast.stmt] | None:
    if not (code := _code_of(type(owner))) or not (constructor := _definition(code)):
        return None
    for node in ast.walk(constructor):
        if isinstance(node, ast.Assign | ast.AnnAssign):
            stored = (n for n in ast.walk(node) if isinstance(n, ast.Attribute))
            if any(one.attr == attribute and isinstance(one.ctx, ast.Store) for one in stored):
                return code.co_filename, node
    return None


def _calls_of(kind: str, scope: ast.AST) -> Iterator[ast.Call]:
    for node in ast.walk(scope):
        if isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] == kind:
            yield node
