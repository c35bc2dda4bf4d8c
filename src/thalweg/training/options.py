"""The arguments of `fit` that are not the job itself."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from thalweg.core.batches import map_leaves
from thalweg.core.checks import takes_one_argument
from thalweg.core.files import is_url
from thalweg.core.probes import Probe
from thalweg.engine.result import StepResult
from thalweg.runs import lookup
from thalweg.runs.forks import Fork
from thalweg.runs.remote import urls
from thalweg.runs.retention import Checkpoints
from thalweg.runs.run import Run
from thalweg.runs.snapshots import Snapshots
from thalweg.training.checkpoint_schedule import CheckpointSchedule

Hook = Callable[[StepResult], object]


class Default(int):
    """A count that the caller has not chosen, and which may be lowered to save time."""


@dataclass(frozen=True, kw_only=True)
class FitOptions:
    """The checked arguments.

    Attributes:
        is_copy: This rank was started by Thalweg, with a copy of rank 0's objects.
    """

    root: Path
    name: str | None
    config: Mapping[str, Any]
    resume: bool | Path
    schedule: CheckpointSchedule
    fork: Fork | None
    checkpoints: Checkpoints
    snapshots: int | Snapshots
    histograms: int
    probes: Sequence[Probe]
    hooks: Sequence[Hook]
    trackers: Sequence[Any]
    progress: bool
    hang_timeout: float | None
    factory: str | None
    is_instance: bool
    is_unseeded: bool
    is_copy: bool = False

    def for_other_ranks(self) -> "FitOptions":
        """Leave out what only the caller's process uses, and what may be impossible to copy."""
        fork = self.fork and replace(self.fork, run=Run(self.fork.run.path))
        return replace(self, fork=fork, config={}, probes=(), hooks=(), trackers=(), is_copy=True)


def chosen_run(root: Path, resume: object) -> Path:
    if not isinstance(resume, Run | str | os.PathLike):
        raise TypeError(
            f"resume must be True, False, or a run, its id or its folder, got {resume!r}."
        )
    return lookup.named(root, resume.path if isinstance(resume, Run) else resume)


def without_credentials(config: Mapping[str, Any], root: object) -> Mapping[str, Any]:
    """Keep the root's credentials out of a config that holds it too, as `vars(args)` does."""
    if not is_url(root) or urls.public(url := str(root)) == url:
        return config

    def public(leaf: Any) -> Any:
        is_secret = isinstance(leaf, str) and urls.has_credentials_of(leaf, url)
        return urls.public(leaf) if is_secret else leaf

    return dict(map_leaves(public, config))


def check_labels(name: object, config: object) -> None:
    if name is not None and not (isinstance(name, str) and name.strip()):
        raise ValueError(f"name must be some text, or None for the model's class, got {name!r}.")
    if config is not None and not isinstance(config, Mapping):
        raise TypeError(
            f"config must be a dict, got {type(config).__name__}. "
            "For a namespace or a dataclass, pass vars(config)."
        )


def checked_hooks(hooks: Iterable[Hook]) -> list[Hook]:
    listed = list(hooks) if isinstance(hooks, Iterable) else None
    if listed is None or not all(map(callable, listed)):
        raise TypeError(f"hooks must be a list of callables, as in hooks=[print], got {hooks!r}.")
    for hook in listed:
        if not takes_one_argument(hook):
            raise TypeError(f"A hook takes one argument, the StepResult, unlike {hook!r}.")
    return listed
