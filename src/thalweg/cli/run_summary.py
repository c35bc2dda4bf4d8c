"""The summary of a run that `thalweg runs`, `show` and `diff` print."""

import dataclasses
import json
import os
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

from thalweg.core.settings import dotted
from thalweg.runs import remote
from thalweg.runs.throughput import overall, read_throughput

RunSummary = dict[str, Any]

FORK_FACTS = ("parent", "fork_step")

_FACTS = ("name", "status", "error", "model", "parameters", "batch_size", "planned_steps")
_TABLES = ("recipe", "config", "summary", "fingerprint")
_THROUGHPUT = "throughput"
_TAIL = 2**16  # bytes


def summarize(folder: Path) -> RunSummary:
    """Describe a run in JSON's types. If that fails, its status is "unreadable"."""
    found: RunSummary = {"id": folder.resolve().name, "path": str(folder.absolute())}
    if url := remote.url_of(folder):
        found["url"] = url
    try:
        remote.fetch_records(folder)
        record = _read_record(folder)
        parent = record.get("parent")
        return found | {
            **{name: record[name] for name in _FACTS},
            "step": _last_step(folder / "metrics.jsonl"),
            "started": str(record["starts"][0]["time"]) if record["starts"] else None,
            "nondeterministic": record.get("nondeterministic") or None,
            "parent": str(parent["id"]) if parent else None,
            "fork_step": int(parent["step"]) if parent else None,
            **{name: dict(record[name]) for name in _TABLES},
            _THROUGHPUT: overall(read_throughput(folder)),
        }
    except (OSError, ValueError) as error:
        problem = str(error)
    except (TypeError, LookupError, RecursionError) as error:
        problem = f"{folder / 'run.json'} is damaged ({error!r})."
    found |= dict.fromkeys((*_FACTS, "step", "started", "nondeterministic", *FORK_FACTS))
    found |= {name: {} for name in (*_TABLES, _THROUGHPUT)}
    return found | {"status": "unreadable", "error": problem}


def facts_of(run: RunSummary) -> dict[str, Any]:
    """Return the summary's plain entries, such as the status and the step."""
    return {name: value for name, value in run.items() if name not in (*_TABLES, _THROUGHPUT)}


def settings_of(run: RunSummary) -> dict[str, Any]:
    """Return the recipe and the config under dotted names."""
    return dotted({"recipe": run["recipe"], "config": run["config"]})


def metrics_of(run: RunSummary) -> dict[str, Any]:
    """Return the summary, less `lr`, which would be taken for the recipe's."""
    return {name: value for name, value in run["summary"].items() if name != "lr"}


def throughput_of(run: RunSummary) -> dict[str, Any]:
    """Return the whole run's speed and memory, under the names that trackers have for them."""
    return {f"{_THROUGHPUT}/{name}": value for name, value in run[_THROUGHPUT].items()}


def record_of(run: RunSummary) -> dict[str, Any]:
    """Return a finished run's `run.json`, and of any other run only the status."""
    if run["status"] != "finished":
        return {"status": run["status"]}
    return _read_record(Path(run["path"]))


def forks_of(folder: Path) -> list[tuple[int, str]]:
    """Return the step and the id of each run in the same root that names this one as its parent."""
    folder, found = folder.resolve(), []
    for path in folder.parent.glob("*/run.json"):
        with suppress(OSError, ValueError, RecursionError):
            match json.loads(path.read_bytes()):
                case {"parent": {"id": folder.name, "step": int(step)}}:
                    found.append((step, path.parent.name))
    return sorted(found)


def _read_record(folder: Path) -> dict[str, Any]:
    """Read `run.json`. For a finished run, that is done without torch's slow import."""
    with suppress(OSError, ValueError):
        match json.loads((folder / "run.json").read_bytes(), parse_constant=str):
            case {"format": 1, "status": "finished"} as record:
                return dict(record)

    from thalweg.runs.record import Record, plain
    from thalweg.runs.run import as_run

    run = as_run(folder)
    with warnings.catch_warnings(action="ignore"):  # damaged metrics are for `verify` to name
        now = {"status": run.status, "summary": run.summary}
    return dict(plain(dataclasses.asdict(Record.read(folder)) | now))


def _last_step(metrics: Path) -> int | None:
    with suppress(OSError), metrics.open("rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - _TAIL, 0))
        for line in reversed(file.readlines()):
            with suppress(ValueError, LookupError, TypeError):
                return int(json.loads(line)["step"])
    return None
