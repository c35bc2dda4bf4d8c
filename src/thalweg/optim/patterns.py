"""Choosing parameters or layers by shell patterns for their names."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import TypeVar

from thalweg.core.checks import suggestion

T = TypeVar("T")


def checked_patterns(owner: str, patterns: object) -> tuple[str, ...]:
    """Return one pattern, or several, as a tuple."""
    listed = [patterns] if isinstance(patterns, str) else patterns
    found = tuple(listed) if isinstance(listed, Iterable) else (listed,)
    if not all(isinstance(pattern, str) for pattern in found):
        raise TypeError(f'{owner} must hold patterns of names, such as "head.*", got {patterns!r}.')
    return found


def matching(named: Mapping[str, T], patterns: Iterable[str], owner: str, kind: str) -> list[T]:
    """Return the values whose names match, and refuse a pattern that matches none.

    Args:
        owner: The setting that holds the patterns.
        kind: What the values are, in a word.

    Example:
        >>> matching({"a.weight": 1, "a.bias": 2, "b.bias": 3}, ["*.bias"], "Group", "parameter")
        [2, 3]
    """
    found: list[T] = []
    for pattern in patterns:
        if not (own := [value for name, value in named.items() if fnmatchcase(name, pattern)]):
            wider = [f"{pattern}.*", f"*.{pattern}", f"*.{pattern}.*"]
            fitting = [one for one in wider if any(fnmatchcase(name, one) for name in named)]
            hint = f" Did you mean {fitting[0]!r}?" if fitting else suggestion(pattern, named)
            raise ValueError(
                f"The {owner} pattern {pattern!r} matches no {kind}. It must match a whole name "
                f"(such as {', '.join([*named][:4])}); * stands for any text.{hint}"
            )
        found += own
    return found
