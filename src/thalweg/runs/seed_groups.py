"""Finding the runs that differ only by seed, and averaging them. Nothing here needs torch."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from thalweg.core.settings import dotted
from thalweg.runs.part_names import WEIGHTS, differing_keys

_SAMPLER = "sampler"
_DATA = ("dataset", "loader", "val")
# Stored with the recipe, but no part of a job's identity.
_NOT_COMPARED = ("recipe.compile", "recipe.activation_checkpointing")


class Spread(NamedTuple):
    """A mean over runs, and the sample standard deviation: None for a single run."""

    mean: float
    std: float | None

    def spelled(self, number: Callable[[float, int], str]) -> str:
        """Write "mean ± std", each formatted by `number(value, figures)`."""
        return number(self.mean, 4) + ("" if self.std is None else f" ± {number(self.std, 2)}")


@dataclass(frozen=True)
class _Job:
    """What grouping looks at in one run."""

    place: int
    name: str | None
    started: str
    seeds: str
    settings: str
    weights: str | None
    sampler: str | None
    data: str


def is_seed(setting: str) -> bool:
    """Tell whether a dotted name is that of a seed, such as "recipe.seed" or "config.data.seed"."""
    return setting.rpartition(".")[2] == "seed"


def seed_groups(records: Sequence[Mapping[str, Any]]) -> list[list[int]]:
    """Group the indices of finished runs that differ only by seed. Any other stands alone.

    Args:
        records: The content of each run's `run.json`.
    """
    jobs = [_job(n, record) for n, record in enumerate(records) if record["status"] == "finished"]
    # A seed counts once, however often it has been trained.
    repeats = _split(jobs, lambda j: (j.settings, j.seeds, j.name, j.weights, j.sampler, j.data))
    newest = [max(same, key=lambda job: job.started) for same in repeats]
    groups = _split(newest, lambda job: job.settings)
    # Where a seed still occurs twice, something else differs too. One of these tells what.
    for field in ("name", "data", "sampler", "weights"):
        groups = [part for group in groups for part in _split_on_repeat(group, "seeds", field)]
    # A sampler that follows the seed, through its generator, is another in every run.
    groups = [part for group in groups for part in _split_on_repeat(group, "sampler", "sampler")]
    places = [sorted(job.place for job in group) for group in groups]
    grouped = {place for group in places for place in group}
    return sorted(places + [[n] for n in range(len(records)) if n not in grouped])


def shared_settings(tables: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Return the dotted settings that a group's runs have in common, less the seeds."""
    differing = differing_keys(tables)
    return {n: v for n, v in tables[0].items() if not is_seed(n) and n not in differing}


def spread(values: Iterable[float | None]) -> Spread | None:
    """Average the values that are not None. One that is not finite shows in the result.

    Example:
        >>> spread([1.0, None, 2.0, 3.0])
        Spread(mean=2.0, std=1.0)
    """
    if not (known := [float(value) for value in values if value is not None]):
        return None
    mean = statistics.mean(known)  # exact, so that equal values have no spread
    distance = math.hypot(*(value - mean for value in known))
    return Spread(mean, distance / math.sqrt(len(known) - 1) if len(known) > 1 else None)


def _job(place: int, record: Mapping[str, Any]) -> _Job:
    settings = dotted({name: record[name] for name in ("recipe", "config")})
    parts = {"val": record.get("val"), **record["fingerprint"]}
    seeds = {name: value for name, value in settings.items() if is_seed(name)}
    # A job file builds its data under the seed, and a script that records a seed may do so.
    seeds_data = "config.data.from" in settings or any(n.startswith("config.") for n in seeds)
    may_differ = (WEIGHTS, _SAMPLER, *(_DATA if seeds_data else ()))
    same = [(n, v) for n, v in settings.items() if not is_seed(n) and n not in _NOT_COMPARED]
    # A table of the config is one part of the fingerprint, so a seed within it changes that part.
    same += [
        (name, value)
        for name, value in parts.items()
        if name not in may_differ and not any(f"{s}.".startswith(f"{name}.") for s in seeds)
    ]
    # An absent setting is at its default, which a later release records as None or [].
    text = sorted(repr(pair) for pair in same if pair[1] not in (None, []))
    return _Job(
        place=place,
        name=record["name"],
        started=str(record["starts"][0]["time"]) if record["starts"] else "",
        seeds=repr(sorted(seeds.items())),
        settings=repr([text, *(record[name] for name in ("model", "parameters", "batch_size"))]),
        weights=parts.get(WEIGHTS),
        sampler=parts.get(_SAMPLER),
        data=repr([parts.get(name) for name in _DATA]),
    )


def _split(jobs: Iterable[_Job], key: Callable[[_Job], Hashable]) -> list[list[_Job]]:
    found = defaultdict(list)
    for job in jobs:
        found[key(job)].append(job)
    return [*found.values()]


def _split_on_repeat(group: list[_Job], distinct: str, field: str) -> list[list[_Job]]:
    """Split a group by one field, unless each of its runs has its own value of another."""
    if len({getattr(job, distinct) for job in group}) == len(group):
        return [group]
    return _split(group, lambda job: getattr(job, field))
