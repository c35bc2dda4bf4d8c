"""Converting TOML values to the arguments of a function or a class, by its annotations."""

import copy
import dataclasses
import inspect
import re
import types
import typing
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from thalweg.cli.job_file import FROM, JobError, Table
from thalweg.cli.user_code import is_reference, resolve
from thalweg.core.checks import unknown
from thalweg.engine.boost.dim_reduce import DimReduce
from thalweg.optim.schedules import Schedule, WarmupCosine
from thalweg.runs.run import Run

_WANTED = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
_NUMBERS: dict[type, TypeAdapter[Any]] = {int: TypeAdapter(int), float: TypeAdapter(float)}
_NONE = type(None)
# For these keys None chooses a default and switches nothing off, so `false` may not stand for it.
_NEVER_OFF = re.compile(r"recipe\.(weight_decay|scaler|groups\.\d+\.\w+)")


@dataclass(frozen=True)
class Call:
    """The user's function or class, with the arguments that the job file gives it."""

    reference: str
    function: Callable[..., Any]
    arguments: Table

    @property
    def __name__(self) -> str:
        """The function's name, which a run takes if the job gives it none."""
        return self.reference.rpartition(":")[2].rpartition(".")[2].strip()

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The user's function, in which a finding looks for the line that builds a layer."""
        return self.function

    def __call__(self) -> Any:
        try:
            # A copy, since experiments share their lists and the function may change them.
            return self.function(**copy.deepcopy(self.arguments))
        except Exception as error:
            for name, value in self.arguments.items():
                if isinstance(value, str) and not isinstance(_unquoted(value), str):
                    error.add_note(
                        f"{self.reference} got {name}={value!r} as text. For a number, remove "
                        "the quotes or annotate the parameter."
                    )
            raise

    def bound(self) -> Any:
        """Return what Thalweg is to call: an instance of the class, or else the function."""
        if isinstance(self.function, type):
            return self()
        arguments = copy.deepcopy(self.arguments)
        return partial(self.function, **arguments) if arguments else self.function


def call_of(
    value: Any, key: str, *, supplied: Sequence[str] = (), by_name: Collection[str] = ()
) -> Call:
    """Read "file.py:function", or a table with that under `from` and the arguments beside it.

    Args:
        supplied: What Thalweg passes to a function first, such as the model and the batch.
        by_name: What it passes to a function that has such a parameter, unless the file does.
    """
    table = dict(value) if isinstance(value, dict) else {FROM: value}
    if FROM not in table:
        raise JobError(
            f"{key}.{FROM}",
            f'It is missing. Name the code, as in {FROM} = "file.py:function". '
            f"The table has the keys {list(table)}.",
        )
    reference = table.pop(FROM)
    function = resolve(reference, f"{key}.{FROM}" if isinstance(value, dict) else key)
    try:
        signature = inspect.signature(function)
    except ValueError:  # a built-in that does not show its signature
        return Call(reference, function, table)
    try:
        first = () if isinstance(function, type) else supplied
        taken = signature.bind_partial(*first).arguments
    except TypeError:
        raise JobError(key, f"It must take ({', '.join(supplied)}), not {signature}.") from None
    parameters = [p for name, p in signature.parameters.items() if name not in taken]
    _check_arguments(table, parameters, key, optional=by_name if first else ())
    named = {parameter.name: parameter for parameter in parameters}
    # Sorted, so that the order of the lines is no part of the run's identity.
    arguments = {n: _argument(table[n], named.get(n), f"{key}.{n}") for n in sorted(table)}
    return Call(reference, function, arguments)


def build(kind: Any, table: Any, key: str) -> Any:
    """Make one of Thalweg's settings from its table."""
    parameters = [*inspect.signature(kind).parameters.values()]
    listed = [p.name for p in parameters if p.kind is p.VAR_POSITIONAL]  # a Group's patterns
    named = [p.replace(kind=p.KEYWORD_ONLY) if p.name in listed else p for p in parameters]
    _check_arguments(table_at(table, key), named, key)
    hints = typing.get_type_hints(kind)
    arguments = {name: convert(item, hints[name], f"{key}.{name}") for name, item in table.items()}
    with errors_at(key, table):
        if kind is DimReduce and isinstance(arguments["source"], str):
            arguments["source"] = Run.open(arguments["source"])
        positional = [item for name in listed for item in arguments.pop(name)]
        return kind(*positional, **arguments)


def convert(value: Any, annotation: Any, key: str) -> Any:
    """Return `value` as one of the annotation's types.

    A number may be quoted. TOML has no None, so `false` stands for it.
    """
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    options = typing.get_args(annotation) if is_union else (annotation,)
    kinds = {typing.get_origin(option) or option: option for option in options}
    table_class = next(filter(_is_dataclass, kinds), WarmupCosine if Schedule in options else None)

    if Any in kinds:
        return value
    if type in kinds and (is_reference(value) or str not in kinds):
        return resolve(value, key)
    is_call = is_reference(value) or (type(value) is dict and FROM in value)
    if is_call and Callable in kinds and type not in kinds:
        return call_of(value, key, supplied=["update"]).bound()
    if isinstance(value, dict) and Mapping in kinds:
        return {name: _number_or_flag(item) for name, item in value.items()}
    if isinstance(value, dict) and table_class:
        return build(table_class, value, key)
    if Sequence in kinds:
        (inner,) = typing.get_args(kinds[Sequence])
        if value is False and len(kinds) == 1:
            return []
        if _is_dataclass(inner):
            items = enumerate(as_list(value))
            return [build(inner, item, f"{key}.{index}") for index, item in items]
        if isinstance(value, list) or (isinstance(value, str) and str not in kinds):
            return [convert(item, inner, key) for item in as_list(value)]
    if (scalar := _scalar(value, kinds)) is not None:
        return scalar
    if (
        _NONE in kinds
        and not _NEVER_OFF.fullmatch(key)
        and (value is False or str(value).lower() == "none")
    ):
        return None
    wanted = [words for kind, words in _WANTED.items() if kind in kinds]
    wanted += ["a list"] * (Sequence in kinds) + ["a table"] * bool(table_class or Mapping in kinds)
    raise JobError(key, f"It must be {' or '.join(wanted)}, got {value!r}.")


def as_list(value: Any) -> list[Any]:
    """Let a single entry stand for a list of it."""
    return value if isinstance(value, list) else [value]


def table_at(value: Any, key: str) -> Table:
    """Return `value`, which must be a table."""
    if not isinstance(value, dict):
        raise JobError(key, f"It must be a table, under the heading [{key}], got {value!r}.")
    return value


def check_keys(table: Table, known: Collection[str], key: str) -> None:
    """Refuse a key that is not known, and name the nearest that is."""
    for name in table:
        if name not in known:
            problem = unknown("key", name, known) if known else "The function takes no arguments."
            raise JobError(f"{key}.{name}" if key else name, problem)


@contextmanager
def errors_at(key: str, table: Table | None = None) -> Iterator[None]:
    """Re-raise a failed check as a `JobError` for `key`, or for the one entry that it mentions."""
    try:
        yield
    except (ValueError, TypeError, OSError, ImportError, NotImplementedError) as error:
        words = set(re.findall(r"\w+", re.split(r"\. [A-Z]", str(error))[0]))
        entries = (table or {}).items()
        named = [n for n, v in entries if words & {n, *(v if isinstance(v, dict) else ())}]
        raise JobError(f"{key}.{named[0]}" if len(named) == 1 else key, error) from None


def _is_dataclass(kind: Any) -> bool:
    return isinstance(kind, type) and dataclasses.is_dataclass(kind)


def _check_arguments(
    table: Table,
    parameters: Collection[inspect.Parameter],
    key: str,
    optional: Collection[str] = (),
) -> None:
    named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    if all(p.kind is not p.VAR_KEYWORD for p in parameters):
        check_keys(table, [p.name for p in named], key)
    for parameter in named:
        if parameter.default is parameter.empty and parameter.name not in (*table, *optional):
            raise JobError(f"{key}.{parameter.name}", "It is missing, and has no default.")


def _argument(value: Any, parameter: inspect.Parameter | None, key: str) -> Any:
    """Convert a value to its simple annotation. Without one, the default says how to read text."""
    if parameter is None:
        return value
    # Annotations may be text, and TOML cannot give the None of an optional one.
    spelled = parameter.annotation
    spelled = spelled if isinstance(spelled, str) else inspect.formatannotation(spelled)
    spelled = re.sub(r"^(?:typing\.)?Optional\[(.+)\]$|^(.+) \| None$", r"\1\2", spelled)
    if spelled.rpartition(".")[2] == "Path" and "|" not in spelled:
        return Path(convert(value, str, key)).expanduser()
    for kind in _WANTED:
        if spelled == kind.__name__:
            return convert(value, kind, key)
    if isinstance(value, str) and isinstance(parameter.default, int | float):
        read = _number_or_flag(value)
        if isinstance(read, str) and parameter.annotation is parameter.empty:
            wanted = _WANTED[bool if isinstance(parameter.default, bool) else float]
            raise JobError(key, f"It must be {wanted}, got {value!r}. To allow text, annotate it.")
        return read
    return value


def _scalar(value: Any, kinds: Collection[Any]) -> Any:
    """Return `value` as the first of the kinds that it fits, or None."""
    if isinstance(value, bool):
        return value if bool in kinds else None
    if isinstance(value, str) and bool in kinds and value.lower() in ("true", "false"):
        return value.lower() == "true"
    for kind, adapter in _NUMBERS.items():
        if kind in kinds:
            with suppress(ValidationError):
                return adapter.validate_python(_unquoted(value))
    return str(value) if str in kinds and isinstance(value, str | int) else None


def _number_or_flag(value: Any) -> Any:
    """Read text that spells a number, true or false. As text, "false" would count as true."""
    flag = _scalar(value, [bool])
    return _unquoted(value) if flag is None else flag


def _unquoted(value: Any) -> Any:
    if isinstance(value, list):
        return [_unquoted(item) for item in value]
    for kind in (int, float) if isinstance(value, str) else ():
        with suppress(ValueError):
            return kind(value)
    return value
