"""What a tracker is, and what it is given."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol, runtime_checkable


class Point(NamedTuple):
    """One value that a run has recorded.

    Attributes:
        name: A column of the history, or it starts with "throughput/", "best/" or "media/".
        value: A float. Under "media/", a text, or the path of a PNG file.
        step: The step that it belongs to.
        time: In seconds since 1970.
    """

    name: str
    value: float | str | Path
    step: int
    time: float


@dataclass(frozen=True, kw_only=True)
class RunInfo:
    """What a tracker is told about a run.

    Attributes:
        name: The name of the run's folder.
        identity: 32 hexadecimal digits. The same across restarts and moves, and different for
            each training of a job.
        status: "running", "finished", "failed" or "interrupted".
        started: When the run first started, in seconds since 1970.
        updated: When its record last changed.
        params: The recipe's fields, "model", "parameters", "batch_size", and the "config" dict.
        notes: Its "status", "error", "path", "host", "device" and number of "starts", as text.
    """

    name: str
    identity: str
    status: str
    started: float
    updated: float
    params: dict[str, Any]
    notes: dict[str, str]


@runtime_checkable
class Tracker(Protocol):
    """Receives what a run records. Of these methods, a tracker of your own needs only `log`.

    A copy of it is called in a process of its own, so it cannot slow, change or end the run.

    Example:
        >>> class Printer(Tracker):
        ...     def log(self, points):
        ...         for point in points:
        ...             print(point.step, point.name, point.value)
        >>> Printer().log([Point("train/loss", 0.5, step=1, time=0.0)])
        1 train/loss 0.5
    """

    def start(self, run: RunInfo) -> int | Mapping[str, int] | None:
        """Connect. It is called at each start of the job, and again after an error.

        Returns:
            What need not be sent: the last step that the tracker holds, of all names or of each.
            With None, Thalweg keeps count itself.
        """
        return None

    @abstractmethod
    def log(self, points: Sequence[Point]) -> None:
        """Take new points, about once a second. All but "best/" come in the order of steps."""

    def finish(self, run: RunInfo) -> None:
        """Disconnect, after this start's last points. `run.status` says how it ended."""
        return
