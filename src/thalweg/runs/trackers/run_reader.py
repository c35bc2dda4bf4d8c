"""Reading a run for a tracker, while it is being written, and without torch."""

import json
import math
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from thalweg.runs.media import IMAGE, MediaFiles, read_text
from thalweg.runs.trackers import names
from thalweg.runs.trackers.protocol import Point, RunInfo

BEST = "best/"

_NOT_METRICS = {"step", "seconds", "culprit", "phase"}
_DAMAGE = (ValueError, KeyError, TypeError)  # `Run.history` warns of damaged lines


@dataclass(frozen=True, kw_only=True)
class RunState:
    """What `run.json` says at one moment.

    Attributes:
        starts: The step and the time of each start.
        best: The step and the metrics of the result, under `keep_best`.
    """

    info: RunInfo
    starts: list[tuple[int, float]]
    best: tuple[int, dict[str, float]] | None


def read_run_state(run: Path, salt: str, ended_starts: int | None) -> RunState:
    """Read `run.json`.

    Args:
        ended_starts: How many starts the run had when nobody was found to be training it.
    """
    path = run / "run.json"
    record = json.loads(path.read_text(encoding="utf-8-sig"))
    starts, status = record["starts"], record["status"]
    if status == "running" and len(starts) == ended_starts:
        status = "interrupted"
    sizes = {key: record[key] for key in ("model", "parameters", "batch_size")}
    notes = {
        "status": status,
        "error": record.get("error") or "",
        "path": run,
        "starts": len(starts),
        "host": starts[-1]["host"],
        "device": starts[-1]["device"],
    }
    best = None
    if status == "finished" and record.get("best_step") is not None:
        val = {k: float(v) for k, v in record["summary"].items() if k.startswith("val/")}
        best = record["best_step"], val
    times = [(s["step"], datetime.fromisoformat(s["time"]).timestamp()) for s in starts]
    info = RunInfo(
        name=names.storable(run.name),
        identity=names.digest([salt, starts[0]["time"], starts[0]["host"], starts[0]["pid"]]),
        status=status,
        started=times[0][1],
        updated=path.stat().st_mtime,
        params=record["recipe"] | sizes | {"config": record["config"]},
        notes={key: names.storable(str(value)) for key, value in notes.items()},
    )
    return RunState(info=info, starts=times, best=best)


class _Lines:
    """Follows a file of JSON lines."""

    def __init__(self, path: Path) -> None:
        self._path, self.offset = path, 0

    def size(self) -> int:
        return self._path.stat().st_size if self._path.exists() else 0

    def up_to(self, size: int) -> Iterator[bytes]:
        """Yield the new lines. Stopping at `size` ends the call, however fast the file grows."""
        if self.offset >= size:
            return
        with self._path.open("rb") as file:
            file.seek(self.offset)
            for line in file:
                if not line.endswith(b"\n") or self.offset >= size:
                    break
                self.offset += len(line)
                yield line


class RunTail:
    """Follows a run's metrics, throughput and media from their beginning."""

    def __init__(self, run: Path) -> None:
        self._metrics = _Lines(run / "metrics.jsonl")
        self._throughput = _Lines(run / "throughput.jsonl")
        self._media = MediaFiles(run)
        self._others: deque[Point] = deque()  # throughput and media that wait for their step
        self._rewind([])

    def points(self, state: RunState) -> Iterator[list[Point]]:
        """Yield the points that are new since the last call, a few at a time and by step."""
        # Taken first. All else about a step is written before the next step's line, so is found.
        size = self._metrics.size()
        is_cut = size < self._metrics.offset or self._throughput.size() < self._throughput.offset
        if state.starts != self._starts or is_cut:  # back to a checkpoint
            self._rewind(state.starts)
        others = [*self._others, *self._new_throughput(), *self._new_media()]
        self._others = deque(sorted(others, key=lambda point: point.step))
        for line in self._metrics.up_to(size):
            try:
                step = int((row := json.loads(line))["step"])
                points = self._parse(step, row)
            except _DAMAGE:
                continue
            yield from self._others_before(step)
            yield points
        yield from self._others_before(
            self._step + 1 if state.info.status == "running" else math.inf
        )
        if state.best:
            step, val = state.best
            yield [Point(BEST + name, value, step, self._time) for name, value in val.items()]

    def _rewind(self, starts: list[tuple[int, float]]) -> None:
        self._starts, self._metrics.offset, self._throughput.offset = starts, 0, 0
        self._start: tuple[int, float] | None = None
        self._step, self._seconds, self._time = 0, 0.0, starts[0][1] if starts else 0.0
        self._others.clear()
        self._seen: set[Path] = set()

    def _others_before(self, step: float) -> Iterator[list[Point]]:
        while self._others and self._others[0].step < step:
            yield [self._others.popleft()]

    def _new_throughput(self) -> Iterator[Point]:
        for line in self._throughput.up_to(self._throughput.size()):
            with suppress(*_DAMAGE):
                row = json.loads(line)
                step, time = int(row["step"]), float(row["time"])
                for name, value in row.items():
                    if name not in ("step", "time", "seconds") and value is not None:
                        yield Point(f"throughput/{name}", float(value), step, time)

    def _new_media(self) -> Iterator[Point]:
        for name, paths in self._media.paths().items():
            for step, path in paths.items():
                if path not in self._seen:
                    self._seen.add(path)
                    value = path if path.suffix == IMAGE else read_text(path)
                    yield Point(names.MEDIA + name, value, step, path.stat().st_mtime)

    def _parse(self, step: int, row: dict[str, Any]) -> list[Point]:
        values = {
            name: float(value)
            for name, value in row.items()
            if name not in _NOT_METRICS and value is not None
        }
        if "seconds" in row:  # a step, not a validation
            values["overflow"] = float(row.get("phase") is not None)
            if (elapsed := self._advance(step, float(row["seconds"]))) > 0:
                values["steps_per_second"] = (step - self._step) / elapsed
            self._step = step
        return [Point(name, value, step, self._time) for name, value in values.items()]

    def _advance(self, step: int, seconds: float) -> float:
        """Move the clock to a step's end, and return the training time since the step before."""
        # The time comes from the files alone. So a batch that is sent twice, because its answer
        # was lost, is the same both times, and MLflow keeps it once.
        start = next((s for s in reversed(self._starts) if s[0] < step), self._starts[0])
        if start != self._start:
            self._start, self._time = start, max(self._time, start[1])
        elapsed, self._seconds = seconds - self._seconds, seconds
        self._time += elapsed
        return elapsed
