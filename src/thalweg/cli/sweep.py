"""Expanding a job file's `[sweep]` into experiments."""

import itertools
import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from thalweg.cli.job_file import DEEPEST, JobError, Key, Table, assign, leaves, parse_override, read

_MOST_EXPERIMENTS = 1000

Changes = Sequence[tuple[Key, Any]]


@dataclass(frozen=True)
class Experiment:
    """The settings of one run, and a label that lists those that the sweep gave it."""

    settings: Table
    label: str


def read_experiments(
    path: Path, overrides: Sequence[str], devices: int | list[int | str] | None = None
) -> list[Experiment]:
    """Read a job file and expand it, with a command's `key=value` overrides and `--devices`."""
    try:
        changes = [parse_override(text) for text in overrides]
        if devices is not None:
            if any(key[0] == "devices" for key, _ in changes):
                raise ValueError("--devices and devices=... say the same thing. Give one.")
            changes.append((("devices",), devices))
        return experiments(read(path), changes)
    except JobError as error:
        raise ValueError(f"{path}: {error}") from None


def experiments(job: Table, overrides: Changes = ()) -> list[Experiment]:
    """Expand `[sweep]`, a grid, or `[[sweep]]`, a list. An override wins over the sweep.

    Example:
        >>> grid = {"recipe": {"lr": [0.1, 0.2], "seed": [0, 1]}}
        >>> [e.label for e in experiments({"sweep": grid}, [(("recipe", "seed"), 7)])]
        ['recipe.lr=0.1', 'recipe.lr=0.2']
    """
    for key, value in overrides:
        if key[0] == "sweep":
            job = _with_axis(job, key, value)
    axes = [key[1:] for key, _ in overrides if key[0] == "sweep"]
    overrides = [(key, value) for key, value in overrides if key[0] != "sweep"]
    pinned = [
        leaf for key, value in overrides for leaf, v in leaves({".".join(key): value}) if v != {}
    ]
    for axis, pin in itertools.product(axes, pinned):
        if axis[: len(pin)] == pin:
            problem = f"The override of {'.'.join(pin)} would replace this axis. Give one of them"
            raise JobError(f"sweep.{'.'.join(axis)}", f"{problem}, or override only its `from`.")
    base = {name: value for name, value in job.items() if name != "sweep"}

    found: dict[str, Experiment] = {}
    for changes in _points(job.get("sweep", {}), pinned):
        settings = base
        for key, value in (*changes, *overrides):
            settings = assign(settings, key, value)
        label = " ".join(f"{'.'.join(key)}={_spelled(value)}" for key, value in changes)
        found.setdefault(label, Experiment(settings, label))
    return list(found.values())


def _with_axis(job: Table, key: Key, value: Any) -> Table:
    grid = job.get("sweep", {})
    if len(key) == 1:
        return job | {"sweep": value}
    if not isinstance(grid, dict):
        raise JobError(".".join(key), "The file's sweep is a list, so it has no axis to set.")
    axes = {".".join(name): values for name, values in leaves(grid)}
    return job | {"sweep": axes | {".".join(key[1:]): value}}


def _points(sweep: Any, pinned: Sequence[Key]) -> Iterable[Changes]:
    if isinstance(sweep, dict):
        axes = _free(sweep, pinned)
        for key, values in axes.items():
            if not isinstance(values, list) or not values:
                raise JobError(
                    f"sweep.{'.'.join(key)}",
                    f"A grid needs a list of values, such as [0.1, 0.01], got {values!r}.",
                )
        _check_length(math.prod(map(len, axes.values())))
        return (list(zip(axes, point, strict=True)) for point in itertools.product(*axes.values()))
    if isinstance(sweep, list) and sweep and all(isinstance(entry, dict) for entry in sweep):
        _check_length(len(sweep))
        return (list(_free(entry, pinned).items()) for entry in sweep)
    raise JobError(
        "sweep", f"Write [sweep] for a grid, or [[sweep]] before each experiment, got {sweep!r}."
    )


def _free(table: Table, pinned: Sequence[Key]) -> dict[Key, Any]:
    """Return the entries that no override sets, with each table before the keys within it."""
    found: dict[Key, Any] = {}
    for key, value in leaves(table):
        if key in found or len(key) > DEEPEST:
            problem = "It is given twice." if key in found else "It has too many parts."
            raise JobError(f"sweep.{'.'.join(key)}", problem)
        found[key] = value
    free = [key for key in found if all(key[: len(pin)] != pin for pin in pinned)]
    outer_first = sorted(free, key=lambda key: sum(key[:n] in found for n in range(len(key))))
    return {key: found[key] for key in outer_first}


def _check_length(count: int) -> None:
    if count > _MOST_EXPERIMENTS:
        size = f"{count:,}" if count < 10**15 else f"about 1e{math.log10(count):.0f}"
        problem = f"It has {size} experiments, and the limit is {_MOST_EXPERIMENTS:,}."
        raise JobError("sweep", f"{problem} Split it up.")


def _spelled(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
