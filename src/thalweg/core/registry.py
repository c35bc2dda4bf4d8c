"""Things that are chosen by name, to which users can add their own."""

from collections import ChainMap
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from thalweg.core.checks import known_name

T = TypeVar("T")

# By kind, and apart from the registries, so that another process can be given them as one value.
REGISTERED: dict[str, dict[Any, Any]] = {}


class Registry(Mapping[str, T]):
    """Entries of one kind, by a name in any letter case.

    Args:
        later: Built-in entries of later releases. A program may have taken such a name already,
            so its own entry wins.
    """

    def __init__(
        self, kind: str, built_in: Mapping[str, T], *, later: Mapping[str, T] | None = None
    ) -> None:
        self._kind, self._reserved = kind, set(built_in)
        self._own = REGISTERED.setdefault(kind, {})
        self._entries = ChainMap(self._own, dict(built_in), dict(later or {}))

    def register(self, name: str, entry: T) -> None:
        """Add an entry. Replacing one would change what old recipes mean, so it is refused."""
        if not isinstance(name, str) or not name or not callable(entry):
            raise TypeError(
                f"Registering a {self._kind} takes a name and a callable, got {name!r}, {entry!r}."
            )
        if name.lower() in self._own or name.lower() in self._reserved:
            raise ValueError(f"The {self._kind} {name!r} is registered already. Use another name.")
        self._entries[name.lower()] = entry

    def spelled(self, name: object) -> str:
        """Return the registered spelling of `name`, or raise with the nearest."""
        return known_name(self._kind, name, self._entries)

    def with_code(self, name: object) -> object:
        """Return what stands for `name` in a fingerprint: a user's entry brings its code along."""
        is_users = isinstance(name, str) and name in self._own
        return (name, self._entries[str(name)]) if is_users else name

    def __getitem__(self, name: str) -> T:
        return self._entries[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)
