"""`fit`: check what is asked for, find the job's run, and hand it to the trainer."""

import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn
from torch.utils.data import DataLoader

from thalweg.core import models
from thalweg.core.checks import check_bool
from thalweg.core.files import is_url
from thalweg.core.lazy_tensors import is_placeholder
from thalweg.core.notices import warn
from thalweg.core.objective import Losses
from thalweg.core.probes import Probe, checked_probes
from thalweg.core.seeding import has_drawn_unseeded
from thalweg.core.units import parse_seconds
from thalweg.data.indexed import IndexedSource
from thalweg.engine.deferred.building import build_deferred, forget_initial_values
from thalweg.engine.recipe import Recipe, require_recipe
from thalweg.engine.strategies.selection import check_shardable
from thalweg.parallel import slurm
from thalweg.parallel.context import ALONE, DistContext, current_context, single_process
from thalweg.parallel.devices import Devices, count_of
from thalweg.parallel.launch import launch
from thalweg.parallel.process_group import is_a_rank, local_size
from thalweg.parallel.signals import Stopper
from thalweg.runs import lookup, remote
from thalweg.runs.forks import Fork
from thalweg.runs.record import FILE, Record, factory_name
from thalweg.runs.retention import Checkpoints
from thalweg.runs.run import Run, RunSource, arguments_of
from thalweg.runs.snapshots import Snapshots
from thalweg.runs.trackers.mirror import catch_up, checked_trackers, mirroring
from thalweg.training.callback_identity import callback_parts
from thalweg.training.callbacks import checked_callbacks
from thalweg.training.checkpoint_schedule import CheckpointSchedule
from thalweg.training.description import describe, may_have_format_1_run
from thalweg.training.forking import Origin, origin_of
from thalweg.training.job import Job
from thalweg.training.loop import Loop
from thalweg.training.observers import Observers
from thalweg.training.options import (
    Default,
    FitOptions,
    Hook,
    check_labels,
    checked_hooks,
    chosen_run,
    without_credentials,
)
from thalweg.training.run_search import RunSearch
from thalweg.training.storage_plan import StoragePlan
from thalweg.training.trainer import Trainer
from thalweg.training.validation import Val

_CHECKPOINTS, _SNAPSHOTS, _HISTOGRAMS = Default(12), Default(40), Default(20)
_FILE_SYSTEM_DELAY = 30.0  # seconds for a network file system to show what another machine made


def fit(
    model: models.ModelSource,
    loss: Losses,
    train: DataLoader[Any],
    recipe: Recipe,
    *,
    val: Val | None = None,
    val_every: int | None = None,
    root: str | os.PathLike[str] = "runs",
    name: str | None = None,
    config: Mapping[str, Any] | None = None,
    resume: bool | RunSource = True,
    fork: tuple[RunSource, int] | None = None,
    devices: Devices = None,
    shard: bool = False,
    deterministic: bool = True,
    checkpoint_every: int | str = "auto",
    checkpoints: int | Checkpoints = _CHECKPOINTS,
    snapshots: int | Snapshots = _SNAPSHOTS,
    histograms: int = _HISTOGRAMS,
    probes: Iterable[Probe] = (),
    hooks: Iterable[Hook] = (),
    callbacks: Iterable[object] = (),
    trackers: Sequence[object] = (),
    progress: bool = True,
    hang_timeout: str | None = None,
) -> Run:
    """Train a model, or resume or load the job's run.

    The same job started again continues from its newest checkpoint and ends with the same bits.
    If it is finished, its weights are loaded and nothing is trained. Ctrl-C and SIGTERM save the
    step that is under way, then raise `KeyboardInterrupt` and `SystemExit`.

    Args:
        model: A module, trained in place, or a factory of one, called under the recipe's seed.
        loss: `loss(model, batch)`, which returns the batch's mean loss or a dict with "loss",
            further metrics and perhaps "weight". Or a loss's name, or None to ask the model.
            One with a parameter `step` gets the step's number, from 1. A dict of losses, by
            the name of the child that each trains, updates those children in turn.
        val: A DataLoader or a list of batches, or a dict of such by name. It is evaluated after
            each epoch and at the end.
        val_every: Evaluate it after each so many steps, in place of each epoch.
        root: The folder that holds the runs, or a URL such as "s3://bucket/runs".
        name: Starts the run's id, in place of the name of the model's class or factory.
        config: Your own hyper-parameters: stored, shown, and part of the job's identity.
        resume: True finds the job's own run. False makes a fresh one beside it. A run, its id or
            its folder continues that run with this job: after a harmless edit, or for longer.
        fork: A run, its id or its folder, and a step. The job starts from that run's state after
            that step, as a run of its own.
        devices: A count, or a list such as `[0, 2]` or `["cuda:1"]`. For several, this process
            becomes rank 0 and starts the others; without accelerators they are CPU
            processes. None picks one of CUDA, MPS and the CPU, or joins the ranks of torchrun
            or srun. The ranks split each of the loaders' batches.
        shard: Divide the weights, gradients and optimizer state among the ranks, with FSDP2.
            No rank then holds all weights of a model that comes as a factory.
        deterministic: Use only kernels that give the same bits each time. False trades that for
            speed, and the run is marked as not `exact`.
        checkpoint_every: A number of steps, a duration such as "10min", or "auto": 50 times
            a write's duration apart, within 2 seconds to 15 minutes, and at each tenth of the run.
        checkpoints: How many to keep for `replay` and forks. `Checkpoints` also sets their budget.
        snapshots: How many snapshots of the weights to keep for landscapes; 0 for none.
            `Snapshots` also names steps or epochs to keep.
        histograms: At how many moments to record each parameter's statistics, which become
            `Run.layers`; 0 for none. Left at their defaults, these three counts are lowered for a
            short run of a large model, with a notice.
        probes: Measurements of the model to add to the history, each a `Probe`.
        hooks: Called with each step's `StepResult`, before the next step starts. They run in
            the process that passes them: here alone, or under torchrun on every rank. One that
            can change the model, the loss or the data belongs to the job, and is also called
            when steps are made again to check a run.
        callbacks: Objects with `after_step(state)` or `after_validation(state)`, which may change
            the model or call `state.stop()`. They belong to the job, run on every rank, and are
            checkpointed if they have `state_dict` and `load_state_dict`.
        trackers: Mirrors of the run's folder, from `tw.trackers`.
        progress: Show a bar on a terminal, and plain lines elsewhere.
        hang_timeout: A duration such as "10min". A step that takes so long, and far longer than
            usual, ends the job with a `TimeoutError`. None only reports it.

    Example:
        >>> import tempfile, torch
        >>> pairs = torch.utils.data.TensorDataset(torch.eye(4), torch.ones(4, 1))
        >>> job = (lambda: torch.nn.Linear(4, 1)), "l2_loss", DataLoader(pairs, 2), Recipe(epochs=3)
        >>> with tempfile.TemporaryDirectory() as root:
        ...     [fit(*job, root=root).steps_trained for _ in range(2)]
        [6, 0]
    """
    require_recipe(recipe)
    check_labels(name, config)
    folder = remote.local_root(root).absolute()
    if not is_url(root):  # a store is asked by rank 0 alone
        _prepare_root(folder)
    check_bool("deterministic", deterministic)
    if check_bool("shard", shard):
        check_shardable(recipe)
    if not isinstance(checkpoints, Checkpoints):
        checkpoints = Checkpoints(count=checkpoints)
    options = FitOptions(
        root=folder,
        name=name,
        config=without_credentials(config or {}, root),
        resume=resume if isinstance(resume, bool) else chosen_run(folder, resume),
        schedule=CheckpointSchedule(checkpoint_every),
        fork=None if fork is None else Fork.of(fork, folder, recipe.steps),
        checkpoints=checkpoints,
        snapshots=snapshots,
        histograms=histograms,
        probes=checked_probes(probes),
        hooks=checked_hooks(hooks),
        trackers=checked_trackers(trackers),
        progress=progress,
        hang_timeout=None if hang_timeout is None else parse_seconds("hang_timeout", hang_timeout),
        factory=factory_name(model),
        is_instance=isinstance(model, nn.Module),
        is_unseeded=has_drawn_unseeded(),
    )
    build = build_deferred if shard and (count_of(devices) > 1 or is_a_rank()) else models.build
    built, listed = build(model, recipe.seed), checked_callbacks(callbacks)
    settings: dict[str, Any] = {"shard": shard, "deterministic": deterministic}
    job = partial(
        Job, built, loss, train, recipe, val, val_every=val_every, callbacks=listed, **settings
    )
    arguments = {"recipe": recipe, "val": val, "callbacks": listed, "hooks": options.hooks}

    def on_all_ranks(origin: Origin | None) -> Run | None:
        work = partial(_fit_on_rank, job, recipe, origin)
        others = partial(work, options.for_other_ranks())
        own = partial(work, options)
        return launch(_for_all_ranks(devices), own, others, deterministic=deterministic)

    # A fork goes back to its parent only if it has no run yet, since the parent may be gone.
    if (run := on_all_ranks(None)) is None and options.fork:
        with origin_of(
            options.fork, built, loss, train, arguments, folder, progress=progress
        ) as origin:
            run = on_all_ranks(origin)
    assert run
    arguments_of(run).update(arguments, model=model, loss=loss)
    return run


def _fit_on_rank(
    make_job: Callable[..., Job],
    recipe: Recipe,
    origin: Origin | None,
    options: FitOptions,
    ranks: DistContext,
) -> Run | None:
    """Find the job's run, and then skip it, resume it or start it.

    Return None for a fork that has no run yet. The caller then calls again, with an `origin`.
    """
    if ranks.broadcast(bool(ranks.is_rank_zero and remote.url_of(options.root))):
        ranks.on_rank_zero(partial(_prepare_root, options.root))
    format_1 = ranks.on_rank_zero(partial(may_have_format_1_run, options, recipe))
    job = make_job(ranks, format_1=format_1)
    stopper = Stopper(ranks, job.kill_workers, held := ExitStack())
    with stopper, job.running(), single_process(), callback_parts(job) as parts, held:
        observers = Observers(job, StoragePlan(job, options), options.probes)
        described = describe(job, options, parts)
        _compare_ranks(job, described.record, options.is_copy)
        loop = Loop(job)
        if origin:
            origin.check(job, described.record)
        search = RunSearch(job, loop, described, options)
        if (found := search.open(held, may_start=bool(origin or not options.fork))) is None:
            return None
        forget_initial_values(job.model)  # which a fork's next job would have needed
        directory, is_finished = found
        path, steps_trained = directory.path, 0
        if not is_finished:
            _require_shared(path, ranks)
            trainer = Trainer(job, loop, directory, search.claimed, options, observers, origin)
            with mirroring(path, options.trackers if ranks.is_rank_zero else (), stopper.deadline):
                trainer.train(stopper)
            stopper.raise_if_signalled()  # so that the last upload waits out no outage
            steps_trained = job.engine.steps - trainer.first_step
        elif ranks.is_rank_zero:
            observers.mention_missing(directory)
            catch_up(path, options.trackers)
            directory.store_additions()
    # Once the result is stored, so that the other machines' copies get it.
    directory = ranks.broadcast(directory)
    if not options.is_copy and any(map(is_placeholder, job.model.parameters())):
        directory.load_weights(job.model, own=True)
    return Run(directory.path, job.model, steps_trained)


def _prepare_root(root: Path) -> None:
    remote.list_runs(root)
    if not any(root.glob(f"*/{FILE}")):  # a finished run needs no writing
        lookup.check_root(root)


def _compare_ranks(job: Job, described: Record, is_copy: bool) -> None:
    """Warn if the ranks are not doing the same job. Under torchrun, code may well read its rank."""
    everyone, copies = zip(*job.ranks.gather((described.fingerprint, is_copy)), strict=True)
    names = ["dataset"] if isinstance(job.source, IndexedSource) else []
    advice = "Ranks split the same batches, so build it alike on all, with any random split seeded."
    if any(copies):
        names = ["model", "loss", "dataset", "collate_fn"]
        advice = (
            "The others import your packages afresh, and miss what this process has changed in "
            "them. Pass such values as arguments, or start the script with torchrun."
        )
    if differing := [name for name in names if len({parts[name] for parts in everyone}) > 1]:
        warn(f"The ranks differ in their {' and '.join(differing)}. {advice}")


def _require_shared(path: Path, ranks: DistContext) -> None:
    deadline = time.monotonic() + _FILE_SYSTEM_DELAY
    while not path.is_dir() and time.monotonic() < deadline:
        time.sleep(0.2)
    if blind := [str(rank) for rank, sees in enumerate(ranks.gather(path.is_dir())) if not sees]:
        raise OSError(
            f"Rank {', '.join(blind)} cannot see {path}, which rank 0 has made. Pass a root= on "
            "a file system that all machines share, under the same path, or a URL such as "
            "s3://bucket/runs."
        )


def _for_all_ranks(devices: Devices) -> Devices:
    """Under torchrun, `devices=1` cannot mean that each rank trains the same job by itself."""
    if devices != 1 or not is_a_rank() or current_context() is ALONE:
        return devices
    if slurm.is_one_of_several_tasks():  # they need not be doing the same job
        return devices
    if local_size() != 1:
        raise ValueError(
            "devices=1, but this process is one of several ranks. Leave devices out, or start the "
            "script without torchrun."
        )
    return None
