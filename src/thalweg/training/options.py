"""One rank's part in `fit`: find the job's run, then skip it, resume it or start it."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from thalweg.core.notices import logger, warn
from thalweg.core.probes import Probe
from thalweg.data.indexed import IndexedSource
from thalweg.parallel.context import DistContext, apart
from thalweg.runs import changes, lookup
from thalweg.runs.directory import RunDirectory
from thalweg.runs.record import Record
from thalweg.runs.run import Run
from thalweg.runs.snapshots import Snapshots
from thalweg.runs.trackers.mirror import catch_up, mirroring
from thalweg.training import trainer
from thalweg.training.checkpoint_schedule import CheckpointSchedule
from thalweg.training.checkpointer import Checkpointer
from thalweg.training.claim import Work, claim
from thalweg.training.job import Job
from thalweg.training.observers import Observers
from thalweg.training.progress import Progress

_PATIENCE = 30.0  # seconds for a network file system to show what another machine has made


@dataclass(frozen=True, kw_only=True)
class FitOptions:
    """The arguments of `fit` that are not the job itself, checked.

    Attributes:
        is_copy: This rank was started by Thalweg, with a copy of the first one's objects.
    """

    root: Path
    name: str | None
    config: Mapping[str, Any]
    resume: bool | Path
    schedule: CheckpointSchedule
    snapshots: int | Snapshots
    histograms: int
    probes: Sequence[Probe]
    hooks: Sequence[trainer.Hook]
    trackers: Sequence[Any]
    progress: bool
    factory: str | None
    is_instance: bool
    is_unseeded: bool
    is_copy: bool = False

    def for_followers(self) -> "FitOptions":
        """Leave out what only the caller's process uses, and what may be impossible to copy."""
        return replace(self, config={}, probes=(), hooks=(), trackers=(), is_copy=True)


def carry_out(
    make_job: Callable[[DistContext], Job], options: FitOptions, ranks: DistContext
) -> Run:
    """Do whatever is left of the job."""
    job = make_job(ranks)
    with job.running(), apart(), ExitStack() as held:
        observers = Observers(job, options.snapshots, options.histograms, options.probes)
        described = job.describe(options.name, options.config, options.factory)
        _compare_ranks(job, described, options.is_copy)
        claimed: list[Work | None] = []

        def open_run() -> tuple[Path, bool]:
            directory = RunDirectory(_folder_for(job, options, described))
            chosen = isinstance(options.resume, Path)
            claimed.append(held.enter_context(claim(job, directory, described, chosen=chosen)))
            return directory.path, claimed[0] is None

        path, is_finished = job.rank_zero.lead(open_run)
        directory, work = RunDirectory(path), next(iter(claimed), None)
        if is_finished:
            if ranks.is_rank_zero:
                observers.mention_missing(directory)
                catch_up(path, options.trackers)
            return Run(path, job.model)
        _require_shared(path, ranks)
        if work and work.is_new:
            _announce(path, described, options)

        checkpointer = Checkpointer(job, directory, work, options.schedule, observers)
        shown = options.progress and ranks.is_rank_zero
        progress = Progress(shown, checkpointer.first_step, job.planned_steps, job.recipe.epochs)
        with mirroring(path, options.trackers if ranks.is_rank_zero else ()):
            trainer.train(job, checkpointer, options.hooks, progress)
    return Run(path, job.model, job.engine.steps - checkpointer.first_step)


def _folder_for(job: Job, options: FitOptions, described: Record) -> Path:
    if isinstance(options.resume, Path):
        return options.resume
    if not options.resume:
        return lookup.make_fresh(options.root, described)
    return lookup.locate(options.root, described, partial(job.rank_zero.together, job.first_loss))


def _announce(path: Path, described: Record, options: FitOptions) -> None:
    if options.resume is False:
        logger.info(f"New run {path}, since a fresh one was asked for.")
    else:
        changes.announce(
            path, described, instance=options.is_instance, unseeded=options.is_unseeded
        )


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
    deadline = time.monotonic() + _PATIENCE
    while not path.is_dir() and time.monotonic() < deadline:
        time.sleep(0.2)
    if blind := [str(rank) for rank, sees in enumerate(ranks.gather(path.is_dir())) if not sees]:
        raise OSError(
            f"Rank {', '.join(blind)} cannot see {path}, which the first has made. Pass a root= on "
            "a file system that all machines share, under the same path."
        )
