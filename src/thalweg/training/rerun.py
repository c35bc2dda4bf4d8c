"""A job that makes a stored run's steps again, and writes nothing. The base of replay and forks."""

import dataclasses
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn
from torch.utils.data import DataLoader

from thalweg.core import models
from thalweg.core.batches import cpu_copy
from thalweg.core.checks import check_bool
from thalweg.core.notices import logger, muted
from thalweg.core.objective import Losses
from thalweg.engine.recipe import Recipe
from thalweg.engine.result import StepResult
from thalweg.parallel.context import DistContext, single_process
from thalweg.parallel.devices import Devices
from thalweg.parallel.launch import launch
from thalweg.parallel.process_group import is_a_rank
from thalweg.runs import identity, remote
from thalweg.runs.directory import RunDirectory
from thalweg.runs.record import FILE, Record
from thalweg.runs.run import Run, arguments_of
from thalweg.runs.step_digests import digests_of
from thalweg.training.callback_identity import callback_parts
from thalweg.training.callbacks import checked_callbacks
from thalweg.training.job import Job
from thalweg.training.loop import Loop
from thalweg.training.options import Hook
from thalweg.training.progress import Progress
from thalweg.training.recorded_recipe import CodeInRecipeError, differing_fields, recipe_of_run
from thalweg.training.recorded_run import RecordedRun, ReplayError
from thalweg.training.rereading import rebuild_dataset_state
from thalweg.training.validation import Val
from thalweg.training.whole_weights import weights_digest
from thalweg.weights import references

T = TypeVar("T")
OnStep = Callable[[StepResult, list[Any]], object]


@dataclass(frozen=True, kw_only=True)
class RunJob:
    """A run, and the user's objects that make its steps.

    Attributes:
        step: The step of interest. The devices and settings that made it are used again.
        exact: Refuse other hardware, and steps that differ from the record.
    """

    recorded: RecordedRun
    step: int
    model: nn.Module
    loss: Losses
    train: DataLoader[Any]
    recipe: Recipe
    val: Val | None
    callbacks: Sequence[Any]
    hooks: Sequence[Hook]
    devices: Devices = None
    exact: bool = True
    progress: bool

    def __post_init__(self) -> None:
        lacking = []
        if self.recorded.follows_val and self.val is None:
            lacking.append("val=, since validation has steered it")
        if self.recorded.has_callbacks and not self.callbacks:
            lacking.append("callbacks=")
        if lacking:
            raise ReplayError(
                f"The folder of {self.recorded.id} holds no code and no data, so pass its "
                f"{' and its '.join(lacking)}."
            )

    def launch(self, work: Callable[["RunJob", DistContext], T]) -> T:
        """Call `work` on as many ranks as have made the step, and return this process's result."""
        start = self.recorded.start_of(self.step)
        devices = _devices_like(start) if self.devices is None else self.devices
        without_hooks = dataclasses.replace(self, hooks=())
        return launch(devices, partial(work, self), partial(work, without_hooks))

    @contextmanager
    def opened(self, ranks: DistContext, recipe: Recipe | None = None) -> Iterator["Rerun"]:
        """Yield the job before its first step. Afterwards the model and callbacks are as they were.

        Args:
            recipe: In place of the run's own.
        """
        record, start = self.recorded.record, self.recorded.start_of(self.step)
        is_steered = self.recorded.follows_val
        with ExitStack() as stack:
            with muted(True):  # the run has had these notices
                job = Job(
                    self.model,
                    self.loss,
                    self.train,
                    dataclasses.replace(
                        recipe or self.recipe, compile=start.get("compiled", False)
                    ),
                    self.val if is_steered else None,
                    ranks,
                    shard=start.get("sharded", False),
                    deterministic="deterministic=False" not in record.nondeterministic,
                    val_every=record.val_every if is_steered else None,
                    callbacks=self.callbacks,
                )
                if self.exact:
                    self.recorded.check_hardware(self.step, job.device, ranks.size)
                stack.enter_context(job.running())
                stack.enter_context(single_process())
                states = cpu_copy(job.callbacks.states.state_dict())
                parts = stack.enter_context(callback_parts(job))
                stack.callback(job.callbacks.states.load_state_dict, states)
                job.identity.parts()  # so that a later `fit` knows the objects as they were
                job.select_hooks(self.hooks)
                job.measure_start()
            yield stack.enter_context(Rerun(self, job, parts).running())


class Rerun:
    """Goes to any step of the run, from the nearest checkpoint. Every rank has one.

    Attributes:
        differs_at: The first step that has differed from the record without raising an error.
        forgiven: The steps that may differ, although the job is to be exact.
        has_other_callbacks: The job's callbacks have other digests than the run's.
    """

    def __init__(self, given: RunJob, job: Job, callback_parts: Mapping[str, str]) -> None:
        self.job, self.loop, self.recorded = job, Loop(job), given.recorded
        self.differs_at: tuple[int, str] | None = None
        self.forgiven, self._is_exact = range(0), given.exact
        stored = given.recorded.record.fingerprint
        self.has_other_callbacks = any(stored.get(n) != p for n, p in callback_parts.items())
        self._shows_progress = given.progress and job.ranks.is_rank_zero
        self._restart = job.engine.restart_point()
        self._results: Generator[StepResult] | None = None
        self._batches: dict[int, list[Any]] = {}
        self._is_placed = False
        self._target, self._kept_steps = 0, range(0)

    @contextmanager
    def running(self) -> Iterator["Rerun"]:
        """Yield this, and afterwards put the job back at its start."""
        try:
            yield self
            if self.differs_at and not self._is_exact:
                logger.warning("Step {} is the first that differs: {}.".format(*self.differs_at))
        finally:
            self._stop()
            self._restart()
        self.job.collect()

    def go_to(self, step: int, on_step: OnStep | None = None, *, last: int = 1) -> None:
        """Reach the state after `step`, and check each step on the way against the record.

        Args:
            on_step: Gets the result and this rank's batches, for those of the `last` so many steps
                that are made. With it, `step` itself is always made.
        """
        newest = step - bool(on_step)
        now = self.job.engine.steps if self._is_placed else -1
        known = self.job.ranks.on_rank_zero(partial(self.recorded.checkpoint_up_to, newest))
        if not known <= now <= newest:
            self._load_up_to(newest)
        self.go_on(step, on_step, last=last)

    def go_on(self, end: int, on_step: OnStep | None = None, *, last: int = 1) -> None:
        """Like `go_to`, but make every step from the present one, and load no checkpoint."""
        job, self._target = self.job, end
        self._kept_steps = range(end - last + 1, end + 1) if on_step else range(0)
        with Progress(self._shows_progress, job.engine.steps, end, None, quiet=True) as progress:
            while job.engine.steps < end:
                if (result := self.next_step()) is None:
                    step = job.engine.steps + 1
                    raise self.recorded.error(step, "the job ends before it", job.device)
                self._check(result)
                progress.step(self.loop.at.epoch + 1, result, result.loss_scale)
                if on_step and result.step in self._batches:
                    on_step(result, self._batches.pop(result.step))
        self._target, self._kept_steps = 0, range(0)

    def next_step(self) -> StepResult | None:
        """Make one step, unchecked. None says that the job has ended."""
        self._results = self._results or self.loop.run_again(self._is_looked_at, self._keep_batches)
        return next(self._results, None)

    def require_exactness(self) -> None:
        """Raise for a step that has differed, although it was forgiven at the time."""
        if self.differs_at and self._is_exact:
            raise self.recorded.error(*self.differs_at, self.job.device)

    def state(self) -> dict[str, Any]:
        """Return a copy of this rank's state, for `restore`."""
        return dict(cpu_copy(self.job.engine.state.state_dict()))

    def restore(self, state: Mapping[str, Any]) -> None:
        """Go back to a `state`, which may be from this rank's job under another rate."""
        self._stop()
        self._restart()
        self.job.engine.state.load_state_dict(cpu_copy(state))
        self._continue_data()

    def _load_up_to(self, step: int) -> None:
        job, recorded = self.job, self.recorded
        self._stop()
        while True:
            self._restart()
            job.source.rewind()
            start = job.ranks.on_rank_zero(partial(recorded.good_checkpoint_up_to, step))
            if not job.ranks.any(not self._load(start)):
                return self._continue_data()

    def _load(self, step: int) -> bool:
        """Load a step's state. Return False if a live run has just dropped its checkpoint."""
        directory = self.recorded.directory
        try:
            if step:
                self.loop.load(directory.checkpoints, step)
            else:
                load_initial_weights(self.job, directory, self.recorded.record)
        except (OSError, RuntimeError, KeyError, ValueError) as error:
            if step and step not in directory.checkpoints.steps():
                return False
            raise ReplayError(
                f"Making {self.recorded.id} again, step {step + 1} cannot start, since the job "
                f"does not fit the state before it. {error}",
                step + 1,
            ) from error
        return True

    def _continue_data(self) -> None:
        digests, step = self.recorded.directory.digests, self.job.engine.steps
        self._is_placed = True
        if step:
            rebuild_dataset_state(self.job, self.loop.at, digests)
        self.loop.reader.next_digest = digests_of(digests, step + 1).batches

    def _stop(self) -> None:
        if self._results:
            self._results.close()
        self._results = None
        self._batches.clear()

    def _is_looked_at(self, step: int) -> bool:
        return step >= self._target or step in self._kept_steps

    def _keep_batches(self, step: int, batches: list[Any]) -> None:
        if step in self._kept_steps:
            self._batches[step] = cpu_copy(batches)  # now, since a loss may change them

    def _check(self, result: StepResult) -> None:
        if self.differs_at:
            return
        job, loop = self.job, self.loop
        compare = partial(self.recorded.difference, result, loop.digests, loop.indices)
        if difference := job.ranks.on_rank_zero(compare):
            if self._is_exact and result.step not in self.forgiven:
                raise self.recorded.error(result.step, difference, job.device)
            self.differs_at = result.step, difference


def job_of_run(
    run: Run,
    model: models.ModelSource,
    loss: Losses,
    train: DataLoader[Any],
    step: object,
    recipe: Recipe | None = None,
    val: Val | None = None,
    callbacks: Iterable[object] | None = None,
    *,
    devices: Devices = None,
    exact: bool,
    progress: bool,
) -> RunJob:
    """Check a step, and complete the arguments with what the run remembers or has recorded."""
    check_bool("exact", exact)
    recorded, remembered = RecordedRun(run), arguments_of(run)
    number = recorded.checked_step(step)
    try:
        own = recipe_of_run(run, recipe)
        recorded, own = maker_of(recorded, number, own)
    except CodeInRecipeError as error:
        raise ReplayError(f"{error} Pass it as recipe=.") from None
    return RunJob(
        recorded=recorded,
        step=number,
        model=models.build(model, own.seed),
        loss=loss,
        train=train,
        recipe=own,
        val=remembered.get("val") if val is None else val,
        callbacks=checked_callbacks(
            remembered.get("callbacks", ()) if callbacks is None else callbacks
        ),
        hooks=remembered.get("hooks", ()),
        devices=devices,
        exact=exact,
        progress=progress,
    )


def maker_of(recorded: RecordedRun, step: int, recipe: Recipe) -> tuple[RecordedRun, Recipe]:
    """Return the run that has made a step, and its recipe. A fork's parent made the early ones."""
    while (parent := recorded.record.parent) and step <= parent.step:
        remote.update(folder := recorded.directory.path.with_name(parent.id))
        if not (folder / FILE).is_file() or (theirs := RecordedRun(Run(folder))).last < step:
            break
        if repr(theirs.value("train/loss", step)) != repr(recorded.value("train/loss", step)):
            break
        if differing_fields(theirs.record, recipe):
            recipe = recipe_of_run(Run(folder), like=recipe)
        recorded = theirs
    return recorded, recipe


def load_initial_weights(job: Job, directory: RunDirectory, record: Record) -> None:
    """Give the model the weights that the run has started from, if it has others."""
    snapshot = directory.snapshots.paths().get(0)
    is_initial = weights_digest(job) == record.fingerprint[identity.WEIGHTS]
    if is_initial and not (record.parent and snapshot):
        return
    if snapshot is None:
        raise ValueError(
            f"The model's weights are not those that {directory.path.name} has started from, and "
            "it has no snapshot of them. Pass the model's class or factory, as it was given to fit."
        )
    stored, named = references.load(snapshot), models.parameters_of(job.model)
    aliases = {id(parameter): name for name, parameter in named.items()}
    tied = {n: stored[aliases[id(p)]] for n, p in models.every_name_of(job.model).items()}
    if job.shards:
        tied = {name: job.shards.own_rows(whole) for name, whole in tied.items()}
    model = job.engine.model
    models.load_weights(model, models.weights_of(model) | stored | tied, own=True)
    job.collect()
    if job.engine.average:
        job.engine.average.load_state_dict({})


def _devices_like(start: Mapping[str, Any]) -> Devices:
    """Choose the devices that an entry of `Record.starts` had, or one if GPUs are lacking."""
    ranks: int = start.get("ranks", 1)
    if is_a_rank() and ranks > 1:
        return None  # which joins the ranks that are running
    if start["device"].startswith("cpu"):
        return ["cpu"] * ranks if torch.accelerator.is_available() else ranks
    return ranks if torch.cuda.is_available() and torch.cuda.device_count() >= ranks else 1
