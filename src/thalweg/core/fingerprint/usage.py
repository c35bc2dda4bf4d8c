"""Which plain values of a job's objects its code provably never reads."""

from collections.abc import Mapping
from typing import Any


class Usage:
    """What the code that some objects hold can read of them.

    Args:
        roots: Every object whose code can reach what is digested, by the name of its part. The
            one named "loss" is taken to be called with the one named "model".
        known: Objects, by `id`, that are not entered unless they are roots.
    """

    def __init__(self, roots: Mapping[str, Any], known: Mapping[int, str] | None = None) -> None:
        self._roots = roots
