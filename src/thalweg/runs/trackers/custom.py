"""A user's own tracker: copying it to its sender, and keeping count of what it has received."""

import base64
import inspect
import json
import pickle
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any

from thalweg.core import checks, files
from thalweg.core.notices import warn
from thalweg.runs.trackers.protocol import Point, RunInfo

# Attributes of other types, such as connections, belong to the process that made them.
_PLAIN = (list, deque, dict, set, tuple, str, int, float, type(None), Path, RunInfo)
_VARIABLE = "variable "  # starts the name of a global or a closure's, which no attribute has


@dataclass(frozen=True)
class Custom:
    """A user's tracker, in the process that was given it.

    Attributes:
        name: Its class's name, numbered if a call has several. It names its `count_file`.
        pickled: The copy for the sender, as Base64.
    """

    original: Any
    name: str
    timeout: float
    pickled: str

    @classmethod
    def of(cls, tracker: Any, name: str) -> "Custom":
        """Check a tracker, before any training."""
        from thalweg.parallel.pickling import dumps  # late, since it imports torch

        for method, argument in (("start", "run"), ("log", "points"), ("finish", "run")):
            if hasattr(tracker, method) and not checks.takes_one_argument(getattr(tracker, method)):
                raise TypeError(
                    f"The tracker {name} must define {method}(self, {argument}), with that one "
                    "argument. See tw.trackers.Tracker."
                )
        timeout = getattr(tracker, "timeout", None)
        timeout = 30.0 if timeout is None else checks.check_positive(f"{name}.timeout", timeout)
        try:
            return cls(tracker, name, timeout, base64.b64encode(dumps(tracker)).decode())
        except Exception as error:
            raise TypeError(
                f"The tracker {name} cannot be copied to the process that calls it ({error}). "
                "Open its files and connections in its method start(self, run)."
            ) from error

    def take_back(self, attributes: Mapping[str, str]) -> None:
        """Give the original what its copy has gathered."""
        for name, pickled in attributes.items():
            if name.startswith(_VARIABLE):
                warn(
                    f"The tracker {self.name} has changed the {name} only in the process that "
                    "calls it. To get it back, make it an attribute of the tracker."
                )
                continue
            with suppress(Exception):  # of a class that only the sender can import, say
                old, new = vars(self.original).get(name), pickle.loads(base64.b64decode(pickled))
                # In place, since the caller may hold the list that it gave to the tracker.
                if isinstance(old, list | deque) and isinstance(new, list | deque):
                    old.clear()
                    old.extend(new)
                elif isinstance(old, dict | set) and type(new) is type(old):
                    old.clear()
                    old.update(new)
                else:
                    vars(self.original)[name] = new


class CustomCopy:
    """The copy in the sender, with all the methods of a `Tracker`.

    Args:
        count: The file that keeps each name's last step between starts, if any does.
    """

    def __init__(self, pickled: str, count: Path | None) -> None:
        self._tracker, self._count = pickle.loads(base64.b64decode(pickled)), count
        self._initial = self._attributes()
        self._last_steps: dict[str, int] = {}
        if count and count.exists():
            self._last_steps = json.loads(count.read_bytes())

    def start(self, run: RunInfo) -> int | Mapping[str, int]:
        held = self._tracker.start(run) if hasattr(self._tracker, "start") else None
        if isinstance(held, Integral):
            return int(held)
        if not isinstance(held, Mapping | None):
            raise TypeError(
                f"start must return a step, a dict of steps or None, got {type(held).__name__}"
            )
        return self._last_steps if held is None else held

    def log(self, points: Sequence[Point]) -> None:
        self._tracker.log(list(points))
        self._last_steps |= {point.name: point.step for point in points}
        if self._count:
            files.write_text(self._count, json.dumps(self._last_steps))

    def finish(self, run: RunInfo) -> None:
        if hasattr(self._tracker, "finish"):
            self._tracker.finish(run)

    def changes(self) -> dict[str, str]:
        """Return the plain attributes and variables that have changed, for `Custom.take_back`."""
        return {k: v for k, v in self._attributes().items() if v != self._initial.get(k)}

    def _attributes(self) -> dict[str, str]:
        import cloudpickle

        found, values = {}, dict(getattr(self._tracker, "__dict__", {}))
        with suppress(TypeError, ValueError):  # `log` may be no function
            variables = inspect.getclosurevars(self._tracker.log)
            for name, value in {**variables.globals, **variables.nonlocals}.items():
                if not any(value is own for own in values.values()):
                    values[_VARIABLE + name] = value
        for name, value in values.items():
            if isinstance(value, _PLAIN):
                with suppress(Exception):  # a list of open files, say
                    found[name] = base64.b64encode(cloudpickle.dumps(value)).decode()
        return found
