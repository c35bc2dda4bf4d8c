"""The result and the settings of a run, as text."""

import dataclasses
import json
from collections.abc import Collection, Mapping
from typing import Any

from thalweg.core.settings import dotted
from thalweg.core.units import format_bytes, format_seconds
from thalweg.engine.recipe import Recipe
from thalweg.reporting.charts.chart import Array, finite
from thalweg.reporting.run_data import RunData
from thalweg.runs import wording
from thalweg.runs.listing import is_main_result
from thalweg.runs.throughput import overall

# Shown even at their defaults, since a reader who does not know those will look for them.
_ALWAYS = ("optimizer", "lr", "schedule", "precision", "seed")
_DEFAULTS = {field.name: field.default for field in dataclasses.fields(Recipe)}
_MOST_AVERAGED = 100
_CUSTOM = "custom"  # shown for a precision that is a `Precision`, and no name such as "fp32"


@dataclasses.dataclass(frozen=True)
class Tile:
    """A headline figure."""

    name: str
    value: str
    detail: str = ""


def results(run: RunData) -> dict[str, float]:
    """Return the validation's metrics, and then those of training over its last updates."""
    found = {name: value for name, value in run.summary.items() if name.startswith("val/")}
    for name, last in run.summary.items():
        if name.startswith("train/"):
            recent = finite(run.column(name)[_last_updates(run)])
            found[name] = float(recent.mean()) if recent.size else last
    return found


def headline(names: Collection[str]) -> list[str]:
    """Choose the results to show: with a validation, its metrics and only the training loss."""
    ordered = sorted(names, key=lambda name: not name.startswith("val/"))
    if not any(name.startswith("val/") for name in names):
        return ordered
    return [*filter(is_main_result, ordered)]


def tiles(run: RunData) -> list[Tile]:
    """Return the results, and what it took to reach them."""
    best, planned = run.record.best_step, run.record.planned_steps
    found, metrics = [], results(run)
    for name in headline(metrics):
        if name.startswith("val/"):
            detail = "last validation" if best is None else f"best weights, of step {best:,}"
        else:
            count = len(_last_updates(run))
            detail = f"mean of the last {count} updates" if count > 1 else "last update"
        found.append(Tile(name, wording.number(metrics[name]), detail))

    remarks = [f"of {planned:,}"] if planned and planned > run.steps else []
    passed_over = int(run.passed_over.sum())
    if skipped := int(run.history["skipped"].sum()) - passed_over:
        remarks.append(f"{skipped:,} skipped")
    if passed_over:
        remarks.append(f"{passed_over:,} passed over")
    if run.steps and not remarks:
        remarks.append(wording.counted(int(run.history["epoch"].max()), "epoch"))
    found.append(Tile("steps", f"{run.steps:,}", ", ".join(remarks)))
    if (seconds := run.seconds) is not None:
        restarts = len(run.record.starts) - 1
        clock = f"{seconds:.2g} s" if seconds < 60 else format_seconds(seconds)
        detail = wording.counted(restarts, "restart") if restarts else "in one go"
        found.append(Tile("training time", clock, detail))
    return found + _throughput_tiles(run)


def settings(run: RunData) -> dict[str, Any]:
    """Return all that describes the job, under dotted names."""
    record = run.record
    facts = {"model": record.model, "parameters": record.parameters}
    facts |= {"batch_size": record.batch_size}
    facts |= {"val_every": record.val_every} if record.val_every else {}
    found = facts | dotted({**record.recipe, "config": record.config})
    for name, value in record.recipe.items():
        # A class such as `SpikeGuard` only repeats the name of its setting.
        if isinstance(value, str) and _repeats(value, name):
            found[name] = _CUSTOM if name == "precision" else True
    if steps := record.recipe.get("skip_steps"):
        found["skip_steps"] = wording.ranges(steps)
    return found


def chosen_and_defaults(table: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Split settings into those to show at first sight, and those that were left alone."""
    parents = {name.rpartition(".")[0] for name in table}
    shown = {n: v for n, v in table.items() if n not in parents or not _is_switch(v)}
    defaults = {name: value for name, value in shown.items() if _is_default(name, value)}
    return {name: value for name, value in shown.items() if name not in defaults}, defaults


def spelled(value: Any) -> str:
    """Write a setting as a script would, less the quotes."""
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list) else str(value)


def _repeats(class_name: str, setting: str) -> bool:
    own = setting.rpartition(".")[2].replace("_", "")
    return class_name[:1].isupper() and own.endswith(class_name.lower())


def _is_switch(value: Any) -> bool:
    return value is True or value == _CUSTOM


def _is_default(name: str, value: Any) -> bool:
    is_field_of_field = "." in name and not name.startswith("config.")
    default = _DEFAULTS.get(name, None if is_field_of_field else dataclasses.MISSING)
    return name not in _ALWAYS and value == ([] if default == () else default)


def _throughput_tiles(run: RunData) -> list[Tile]:
    found, measured = [], overall(run.throughput)
    if (speed := measured.get("items_per_second")) is not None:
        found.append(Tile("speed", wording.number(speed, 3), "samples or tokens a second"))
    if (share := measured.get("data_wait")) is not None:
        found.append(Tile("waiting for data", f"{share:.0%}", "of the steps' time"))
    if (peak := measured.get("peak_memory")) is not None:
        on_cpu = all(str(start["device"]).startswith("cpu") for start in run.record.starts)
        holder = "of the process" if on_cpu else "of the device"
        found.append(Tile("peak memory", format_bytes(peak), holder))
    return found


def _last_updates(run: RunData) -> Array:
    """Return the rows of the last tenth, since one batch is noise and the last is often short."""
    (rows,) = (~run.history["skipped"]).nonzero()
    return rows[-min(max(len(rows) // 10, 1), _MOST_AVERAGED) :]
