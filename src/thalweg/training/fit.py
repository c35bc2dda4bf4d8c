"""`fit`: check what is asked for, and have every rank carry it out."""

import os
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn
from torch.utils.data import DataLoader

from thalweg.core import models
from thalweg.core.checks import check_bool, takes_one_argument
from thalweg.core.objective import Loss
from thalweg.core.probes import Probe, checked_probes
from thalweg.core.seeding import has_drawn_unseeded
from thalweg.data.eval_data import Data
from thalweg.engine.recipe import Recipe, require_recipe
from thalweg.engine.strategies.selection import check_shardable
from thalweg.parallel.context import ALONE, present
from thalweg.parallel.devices import Devices
from thalweg.parallel.launch import launch
from thalweg.parallel.process_group import is_a_rank, local_size
from thalweg.runs import lookup
from thalweg.runs.record import factory_name
from thalweg.runs.run import Run, RunSource
from thalweg.runs.snapshots import Snapshots
from thalweg.runs.trackers.mirror import checked_trackers
from thalweg.training.checkpoint_schedule import CheckpointSchedule
from thalweg.training.job import Job
from thalweg.training.options import FitOptions, carry_out
from thalweg.training.trainer import Hook


def fit(
    model: models.ModelSource,
    loss: Loss,
    train: DataLoader[Any],
    recipe: Recipe,
    *,
    val: Data | None = None,
    root: str | os.PathLike[str] = "runs",
    name: str | None = None,
    config: Mapping[str, Any] | None = None,
    resume: bool | RunSource = True,
    devices: Devices = None,
    shard: bool = False,
    checkpoint_every: int | str = "auto",
    snapshots: int | Snapshots = 40,
    histograms: int = 20,
    probes: Iterable[Probe] = (),
    hooks: Iterable[Hook] = (),
    trackers: Sequence[object] = (),
    progress: bool = True,
) -> Run:
    """Train a model, once.

    The same job started again continues from its newest checkpoint and ends with the same bits.
    If it is finished, its weights are loaded and nothing is trained. Ctrl-C and SIGTERM save the
    step that is under way, then raise `KeyboardInterrupt` and `SystemExit`.

    Args:
        model: A module, trained in place, or a factory of one, called under the recipe's seed.
        loss: `loss(model, batch)`, which returns the batch's mean loss or a dict with "loss",
            further metrics and perhaps "weight". Or a loss's name, or None to ask the model.
        val: Evaluated after each epoch and at the end.
        root: The folder that holds the runs.
        name: Starts the run's id, in place of the name of the model's class or factory.
        config: Your own hyper-parameters: stored, shown, and part of the job's identity.
        resume: True finds the job's own run. False makes a fresh one beside it. A run, its id or
            its folder continues that run with this job: after a harmless edit, or for longer.
        devices: A count, or a list such as `[0, 2]` or `["cuda:1"]`. For several, this process
            becomes the first rank and starts the others; without accelerators they are CPU
            processes. None picks one of CUDA, MPS and the CPU, or joins the ranks of torchrun.
            The ranks split each of the loaders' batches.
        shard: Divide the weights, gradients and optimizer state among the ranks, with FSDP2.
        checkpoint_every: A number of steps, a duration such as "10min", or "auto": 50 times
            a write's duration apart, but between 2 seconds and 15 minutes.
        snapshots: How many snapshots of the weights to keep for landscapes; 0 for none.
            `Snapshots` also names steps or epochs to keep.
        histograms: At how many moments to record each parameter's statistics, which become
            `Run.layers`; 0 for none.
        probes: Measurements of the model to add to the history, each a `Probe`.
        hooks: Called with each step's `StepResult`, before the next step starts. They run in
            the process that passes them: here alone, or under torchrun on every rank.
        trackers: Mirrors of the run's folder, from `tw.trackers`.
        progress: Show a bar on a terminal, and plain lines elsewhere.

    Example:
        >>> import tempfile, torch
        >>> pairs = torch.utils.data.TensorDataset(torch.eye(4), torch.ones(4, 1))
        >>> job = (lambda: torch.nn.Linear(4, 1)), "l2_loss", DataLoader(pairs, 2), Recipe(epochs=3)
        >>> with tempfile.TemporaryDirectory() as root:
        ...     [fit(*job, root=root).steps_trained for _ in range(2)]
        [6, 0]
    """
    require_recipe(recipe)
    _check_labels(name, config)
    folder = Path(root).expanduser().absolute()
    lookup.check_root(folder)
    if check_bool("shard", shard):
        check_shardable(recipe)
    options = FitOptions(
        root=folder,
        name=name,
        config=config or {},
        resume=resume if isinstance(resume, bool) else _chosen_run(folder, resume),
        schedule=CheckpointSchedule(checkpoint_every),
        snapshots=snapshots,
        histograms=histograms,
        probes=checked_probes(probes),
        hooks=_checked_hooks(hooks),
        trackers=checked_trackers(trackers),
        progress=progress,
        factory=factory_name(model),
        is_instance=isinstance(model, nn.Module),
        is_unseeded=has_drawn_unseeded(),
    )
    job = partial(Job, models.build(model, recipe.seed), loss, train, recipe, val, shard=shard)
    followers = partial(carry_out, job, options.for_followers())
    return launch(_for_all_ranks(devices), partial(carry_out, job, options), followers)


def _for_all_ranks(devices: Devices) -> Devices:
    """Under torchrun, `devices=1` cannot mean that each rank trains the same job by itself."""
    if devices != 1 or not is_a_rank() or present() is ALONE:
        return devices
    if local_size() != 1:
        raise ValueError(
            "devices=1, but this process is one of several ranks. Leave devices out, or start the "
            "script without torchrun."
        )
    return None


def _chosen_run(root: Path, resume: object) -> Path:
    if not isinstance(resume, Run | str | os.PathLike):
        raise TypeError(
            f"resume must be True, False, or a run, its id or its folder, got {resume!r}."
        )
    return lookup.named(root, resume.path if isinstance(resume, Run) else resume)


def _check_labels(name: object, config: object) -> None:
    if name is not None and not (isinstance(name, str) and name.strip()):
        raise ValueError(f"name must be some text, or None for the model's class, got {name!r}.")
    if config is not None and not isinstance(config, Mapping):
        raise TypeError(
            f"config must be a dict, got {type(config).__name__}. "
            "For a namespace or a dataclass, pass vars(config)."
        )


def _checked_hooks(hooks: Iterable[Hook]) -> list[Hook]:
    listed = list(hooks) if isinstance(hooks, Iterable) else None
    if listed is None or not all(map(callable, listed)):
        raise TypeError(f"hooks must be a list of callables, as in hooks=[print], got {hooks!r}.")
    for hook in listed:
        if not takes_one_argument(hook):
            raise TypeError(f"A hook takes one argument, the StepResult, unlike {hook!r}.")
    return listed
