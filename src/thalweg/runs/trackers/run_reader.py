"""Reading a run for a tracker, while it is being written, and without torch."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from thalweg.runs.trackers import names

_NOT_METRICS = {"step", "seconds", "culprit", "phase"}


class Point(NamedTuple):
    """One value of a metric. `time` is in seconds since 1970."""

    key: str
    value: float
    step: int
    time: float


@dataclass(frozen=True, kw_only=True)
class RunInfo:
    """What `run.json` says at one moment.

    Attributes:
        identity: The same across restarts and moves, and different for each training of a job.
        starts: The step and the time of each start.
        best: The step and the metrics of the result, under `keep_best`.
    """

    name: str
    identity: str
    status: str
    starts: list[tuple[int, float]]
    written: float
    params: dict[str, str]
    notes: dict[str, str]
    best: tuple[int, dict[str, float]] | None


def read_run_info(run: Path, salt: str, ended_starts: int | None) -> RunInfo:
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
    return RunInfo(
        name=names.storable(run.name),
        identity=names.digest([salt, starts[0]["time"], starts[0]["host"], starts[0]["pid"]]),
        status=status,
        starts=[(s["step"], datetime.fromisoformat(s["time"]).timestamp()) for s in starts],
        written=path.stat().st_mtime,
        params=names.flat_params(record["recipe"] | sizes | {"config": record["config"]}),
        notes={key: names.storable(str(value)) for key, value in notes.items()},
        best=best,
    )


class MetricsTail:
    """Follows `metrics.jsonl` from its first line."""

    def __init__(self, run: Path) -> None:
        self._path = run / "metrics.jsonl"
        self._rewind([])

    def points(self, info: RunInfo) -> Iterator[list[Point]]:
        """Yield the points of each line that is new since the last call."""
        if not self._path.exists():
            return
        size = self._path.stat().st_size
        if info.starts != self._starts or size < self._offset:  # cut back to a checkpoint
            self._rewind(info.starts)
        with self._path.open("rb") as file:
            file.seek(self._offset)
            for line in file:
                # Stopping at `size` ends the call, even if training is faster than sending.
                if not line.endswith(b"\n") or self._offset >= size:
                    break
                self._offset += len(line)
                try:
                    points = self._parse(json.loads(line))
                except (ValueError, KeyError, TypeError):
                    continue  # `Run.history` warns of damaged lines
                yield points
        if info.best:
            step, val = info.best
            yield [Point(names.legal(f"best/{k}"), v, step, self._time) for k, v in val.items()]

    def _rewind(self, starts: list[tuple[int, float]]) -> None:
        self._starts, self._offset = starts, 0
        self._start: tuple[int, float] | None = None
        self._step, self._seconds, self._time = 0, 0.0, 0.0

    def _parse(self, row: dict[str, Any]) -> list[Point]:
        step = int(row["step"])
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
        return [Point(names.legal(name), v, step, self._time) for name, v in values.items()]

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
