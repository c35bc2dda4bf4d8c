"""Frozen dataclasses of settings, as a recipe holds them."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

# The metadata of a field that, like the device, changes only how a job is carried out.
NOT_IN_IDENTITY = {"in_identity": False}


@dataclasses.dataclass(frozen=True, eq=False)
class Settings:
    """A base for settings that are checked, and given one spelling, when they are made.

    A run's identity leaves out the fields that have their default, so that new fields can join
    without orphaning old runs. For the same reason, a default can never change.
    """

    def _set(self, **values: Any) -> None:
        for name, value in values.items():
            object.__setattr__(self, name, value)


def outside_identity(value: object) -> set[str]:
    """Name the fields of a `Settings` that are marked `NOT_IN_IDENTITY`."""
    fields = dataclasses.fields(value) if isinstance(value, Settings) else ()
    return {field.name for field in fields if field.metadata == NOT_IN_IDENTITY}


def fields_of(settings: Settings, *, defaults: bool) -> dict[str, Any]:
    """Return the fields, with or without those at their default. Nested ones get dotted names."""
    found: dict[str, Any] = {}
    for field in dataclasses.fields(settings):
        value = getattr(settings, field.name)
        default = field.default_factory() if callable(field.default_factory) else field.default
        if isinstance(value, Settings):
            found[field.name] = type(value).__name__
            found |= _nested(field.name, value, defaults)
        elif isinstance(value, tuple) and value and isinstance(value[0], Settings):
            found[field.name] = len(value)
            for index, entry in enumerate(value):
                found |= _nested(f"{field.name}.{index}", entry, defaults)
        elif defaults or (value is not None if default is None else value != default):
            found[field.name] = dict(value) if isinstance(value, Mapping) else value
    return found


def _nested(prefix: str, settings: Settings, defaults: bool) -> dict[str, Any]:
    return {f"{prefix}.{n}": value for n, value in fields_of(settings, defaults=defaults).items()}


def flattened(table: Mapping[str, Any]) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yield the values in nested dicts, each after the keys that lead to it."""
    for name, value in table.items():
        if isinstance(value, dict):
            yield from (((name, *keys), leaf) for keys, leaf in flattened(value))
        else:
            yield (name,), value


def dotted(table: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values in nested dicts, under names such as "config.model.width"."""
    return {".".join(keys): value for keys, value in flattened(table)}


class Arguments(Mapping[str, Any]):
    """A frozen dict that, unlike `MappingProxyType`, can be hashed, copied and pickled."""

    def __init__(self, name: str, arguments: Mapping[str, Any] | None) -> None:
        if not isinstance(arguments, Mapping | None):
            raise TypeError(f"{name} must be a dict, got {arguments!r}.")
        self._arguments = {
            key: tuple(value) if isinstance(value, list) else value
            for key, value in sorted((arguments or {}).items())
        }

    def __getitem__(self, name: str) -> Any:
        return self._arguments[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._arguments)

    def __len__(self) -> int:
        return len(self._arguments)

    def __hash__(self) -> int:
        return hash(tuple(self._arguments.items()))

    def __repr__(self) -> str:
        return repr(self._arguments)


NO_ARGUMENTS = Arguments("arguments", {})
