"""A walk over everything that an object is made of, in an order that every process repeats."""

import inspect
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from thalweg.core.fingerprint.anatomy import Parts, class_of, dissect, key_of
from thalweg.core.fingerprint.bulk import Bulk, Reader, bulk_of
from thalweg.core.fingerprint.revisions import Revisions
from thalweg.core.fingerprint.stand_ins import Rows
from thalweg.core.fingerprint.usage import Usage
from thalweg.core.lazy_tensors import loaded

# The name of a part and the trail to its owner. Spelled out only for an error.
Trail = tuple[str | int, "Trail | None"]
Step = tuple[Any, Trail, bytes, Bulk | None]

_ATOMS = {type(None), bool, int, float, complex, str, range, type(...)}


class UnfingerprintableError(TypeError):
    """An object hides its content, so a change to it would go unnoticed."""


def walk(
    root: Any,
    name: str,
    known: Mapping[Any, str],
    *,
    lenient: bool = False,
    read: bool = True,
    usage: Usage | None = None,
    map_files: bool = False,
    format_1: bool = False,
) -> Iterator[Step]:
    """Yield each object under `root` once, with its trail, its label and its bulk if it has any.

    A large collection is yielded, but the plain values in it are not. The last three options are
    those of `fingerprint`.

    Args:
        known: Objects, by `id`, that yield a label and are not entered.
        lenient: Enter objects that the user vouches for, and pass over those that hide their
            content. For a search rather than a digest.
        read: Digest large collections into their `Rows`. A lenient walk never does.
    """
    revisions = None if format_1 else Revisions(known, read and not lenient, map_files)
    return _Walker(lenient, revisions, usage).steps(root, name, known, ())


@dataclass(frozen=True)
class _Walker:
    lenient: bool
    revisions: Revisions | None
    usage: Usage | None

    def steps(
        self, root: Any, name: str, known: Mapping[Any, str], outer: tuple[Container[Any], ...]
    ) -> Iterator[Step]:
        """Walk, and stop at `known` objects and at those that the `outer` walks have seen."""
        seen: dict[object, tuple[int, Any]] = {}  # holding an object keeps its id from being reused
        stack: list[tuple[Any, Trail]] = [(root, (name, None))]
        while stack:
            value, trail = stack.pop()
            if type(value) in _ATOMS:
                yield value, trail, _encoded(repr(value)), None
                continue
            key = key_of(value)
            if key in seen:
                yield None, trail, _encoded(f"again {seen[key][0]}"), None
                continue
            if value is not root and (key in known or (outer and any(key in o for o in outer))):
                yield None, trail, _encoded(f"the {known.get(key, 'seen')}"), None
                continue
            if type(value) not in (tuple, bytes, frozenset):  # sharing equal ones is chance
                seen[key] = len(seen), value
            content = loaded(value)
            try:
                label, named, bulk = self._open(content, known, (*outer, seen))
                parts = list(named)
            except UnfingerprintableError:
                raise
            except Exception as error:
                if self.lenient:
                    continue
                raise UnfingerprintableError(_refusal(value, trail, error)) from error
            names = [part for part, _ in parts if type(part) is str]
            yield value, trail, _encoded(f"{label} {len(parts)} {names}"), bulk
            stack += ((part, (part_name, trail)) for part_name, part in reversed(parts))

    def _open(
        self, value: Any, known: Mapping[Any, str], seen: tuple[Container[Any], ...]
    ) -> tuple[str, Parts, Bulk | None]:
        if not self.lenient and (promise := _promise(value)) is not None:
            return "vouched", [class_of(value), ("__fingerprint__", promise)], None
        if self.revisions and (replaced := self.revisions.replaced(value)):
            return *replaced, None
        if type(value) in (set, frozenset):  # whose own order changes between processes
            return "set", enumerate(self._ordered(value, known, seen)), None
        if self.revisions is None:
            return *dissect(value), bulk_of(value)
        label, parts = self.revisions.extended(value)
        return label, self.usage.kept(value, parts) if self.usage else parts, bulk_of(value)

    def _ordered(
        self, items: Any, known: Mapping[Any, str], seen: tuple[Container[Any], ...]
    ) -> list[Any]:
        """Sort by content. Stopping at what the walk has seen breaks cycles."""

        def spelling(item: Any) -> list[bytes]:
            pieces = []
            for part, _, label, bulk in self.steps(item, "an item of a set", known, seen):
                pieces += [label] if bulk is None else [label, bytes(Reader().read(bulk))]
                pieces += [part.sample + part.digest] if type(part) is Rows else []
            return pieces

        return sorted(items, key=repr if all(map(_is_flat, items)) else spelling)


def _is_flat(item: Any) -> bool:
    return type(item) in _ATOMS or (type(item) is tuple and all(map(_is_flat, item)))


def _promise(value: Any) -> Any:
    """Return the `__fingerprint__` with which the user vouches for an object, or None."""
    if type(value) in (list, tuple, dict, set, frozenset) or isinstance(value, type):
        return None
    if inspect.getattr_static(value, "__fingerprint__", None) is None:
        return None
    promise = value.__fingerprint__
    return promise() if callable(promise) else promise


def _encoded(label: str) -> bytes:
    return label.encode(errors="backslashreplace")


def _refusal(value: Any, trail: Trail | None, error: Exception) -> str:
    steps = []
    while trail:
        step, trail = trail
        steps.append(f"[{step}]" if isinstance(step, int) else f".{step}")
    where = "".join(step for step in reversed(steps) if step != ".__class__")[1:]
    return (
        f"Cannot fingerprint {where}, a {type(value).__module__}.{type(value).__qualname__} "
        f"({error}), so a change to it would go unnoticed. To vouch for it, give the object or "
        "function that holds it a `__fingerprint__`: a value, or a method that returns one. It "
        "then stands for all that this holder contains, so it must change whenever any of that "
        "does, such as a file, a subset or a transform. Otherwise an old result is returned for "
        "new data. Derive it from the content: a checksum, with the settings that select from it."
    )
