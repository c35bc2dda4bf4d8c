"""The order of a job's steps, validations and callbacks, for training and for making them again."""

from collections.abc import Callable, Collection, Generator, Iterator
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass
from itertools import count
from typing import Any

from thalweg.core.batches import cpu_copy
from thalweg.data.batch_source import Watch
from thalweg.engine.result import StepResult
from thalweg.engine.state import Attribute, Scope
from thalweg.runs.checkpoints import CheckpointFiles
from thalweg.runs.record import OUT_OF_PATIENCE
from thalweg.runs.step_digests import StepDigests
from thalweg.training.job import Job
from thalweg.training.position import Position
from thalweg.training.step_reader import StepReader

# The large parts of a state, each of which copies what it keeps of a checkpoint.
_COPYING = ("model", "optimizer", "ema", "spike_guard", "steering")


@dataclass(frozen=True)
class EpochEnd:
    """The epoch's batches, or the recipe's steps, have run out."""


@dataclass(frozen=True)
class ValidationDue:
    """The caller may now call `Loop.validate`, and must if validation steers the run."""

    is_last: bool


Event = StepResult | EpochEnd | ValidationDue
BeforeStep = Callable[[int, list[Any]], object]


class Loop:
    """Moves a job on from any state, and writes nothing. Every rank has one.

    Attributes:
        at: The position after the last finished step.
        digests: That step's digests.
        indices: The indices of the samples in each of that step's batches.
        first_batch: The place of that step's first batch in the epoch.
        in_step: Gives the context in which each step is loaded and made.
    """

    digests: StepDigests
    indices: list[Any]
    first_batch: int
    in_step: Callable[[], AbstractContextManager[None]] = nullcontext

    def __init__(self, job: Job) -> None:
        self._job = job
        self.at = Position(epoch_length=job.source.length)
        self.reader = StepReader(job.source, self.at, job.recipe.accumulate)
        register, own = job.engine.state.register, Scope.PER_RANK | Scope.OPTIONAL
        register("position", self.at)
        register("steering", job.best_tracker, Scope.PER_RANK if job.shards else Scope.CHECKPOINT)
        register("stream", self.reader, own)
        register("stream_anchors", self.reader.anchors, own)
        register("dataset_changed", Attribute(job.unstored, "has_dataset_changed"), Scope.OPTIONAL)
        job.callbacks.register(job.engine.state)

    @property
    def stop_reason(self) -> str | None:
        """Why the run ends before its recipe says, if it does."""
        if self._job.best_tracker.has_run_out_of_patience:
            return OUT_OF_PATIENCE
        return "a callback has called stop()" if self._job.callbacks.has_stopped else None

    def load(
        self, checkpoints: CheckpointFiles, step: int, *, without: Collection[str] = ()
    ) -> None:
        """Go to the state after this step, but leave the parts in `without` as they are."""
        job = self._job
        state = checkpoints.read(step, job.ranks, whole=not job.shards)
        Position(**state["position"]).check(state["steps"], job.recipe, job.source.length)
        state = {name: part for name, part in state.items() if name not in without}
        if job.shards:
            state = job.engine.state.map_rows(job.shards.own_rows, state)
        # The tensors are mapped from files that will be deleted, and a user's object may keep them.
        state |= {name: cpu_copy(part) for name, part in state.items() if name not in _COPYING}
        if without:
            state = job.engine.state.state_dict() | state
        job.engine.state.load_state_dict(state)
        if job.engine.average and "ema" in without:
            job.engine.average.load_state_dict({})  # so that it starts from these weights

    def run(
        self,
        watch: Watch = iter,
        *,
        wait_after: Callable[[int], bool],
        before_step: BeforeStep = lambda step, batches: None,
    ) -> Generator[Event]:
        """Make the steps that are left, and yield each one's result after its callbacks.

        Args:
            wait_after: Tells the steps after which the caller looks at the model.
        """
        job = self._job

        def needs_weights(step: int) -> bool:
            return job.callbacks.follow_steps or job.val.is_due(step) or wait_after(step)

        yield from self._validation(job.val.is_due(job.engine.steps))  # its checkpoint precedes it
        while not self.stop_reason:
            with closing(self._rest_of_epoch(watch, needs_weights, before_step)) as results:
                while not self.stop_reason and (result := next(results, None)):
                    job.callbacks.after_step(result, job.between_steps)
                    yield result
                    yield from self._validation(job.val.is_due(result.step))
            if self.stop_reason:
                break
            yield EpochEnd()
            if self.at.epoch + 1 == job.recipe.epochs or job.engine.steps == job.recipe.steps:
                break
            yield from self._validation(job.val.every is None)
            if not self.stop_reason:
                self.at.epoch, self.at.batch = self.at.epoch + 1, 0
        if self.at.validated_step < job.engine.steps or self.at.validated_on != job.val_key:
            yield ValidationDue(is_last=True)

    def run_again(
        self,
        wait_after: Callable[[int], bool],
        before_step: BeforeStep = lambda step, batches: None,
    ) -> Generator[StepResult]:
        """Run, with only those validations and hooks that can change the weights."""
        job = self._job
        waits = (lambda step: True) if job.hooks else wait_after
        with closing(self.run(wait_after=waits, before_step=before_step)) as events:
            for event in events:
                if isinstance(event, ValidationDue) and job.follows_val:
                    self.validate()
                elif isinstance(event, StepResult):
                    with job.step_log:
                        for hook in job.hooks:
                            hook(event)
                    yield event

    def validate(self, watch: Watch = iter) -> dict[str, float]:
        """Return the "val/" metrics, and let them steer the run."""
        job, step = self._job, self._job.engine.steps
        metrics, is_first_time = job.validate(watch), self.at.validated_step < step
        self.at.validated_step, self.at.validated_on = step, job.val_key
        if is_first_time:
            job.best_tracker.observe(step, metrics, job.results.copy_weights)
            if plateau := job.plateau:
                plateau.step(metrics[plateau.metric])
            job.callbacks.after_validation(metrics, job.between_steps)
        return metrics

    def _validation(self, is_wanted: bool) -> Iterator[ValidationDue]:
        steps = self._job.engine.steps
        if is_wanted and self.at.validated_step < steps:
            yield ValidationDue(is_last=steps == self._job.planned_steps)

    def _rest_of_epoch(
        self, watch: Watch, wait_after: Callable[[int], bool], before_step: BeforeStep
    ) -> Generator[StepResult]:
        with (
            closing(self._batches(watch, before_step)) as batches,
            closing(self._job.engine.run(batches, wait_after)) as results,
        ):
            while True:
                with self.in_step(), self._job.step_log:
                    result = next(results, None)
                if result is None:
                    return
                self.first_batch = self.at.batch
                self.indices, digest = self.reader.finish_step()
                self.digests = StepDigests.of(digest, result)
                yield result

    def _batches(self, watch: Watch, before_step: BeforeStep) -> Generator[list[Any]]:
        """Yield each step's batches, until the epoch or the recipe's steps run out."""
        first, last = self._job.engine.steps + 1, self._job.recipe.steps
        steps = count(first) if last is None else range(first, last + 1)
        with closing(self.reader.rest_of_epoch(watch)) as groups:
            for step, batches in zip(steps, groups, strict=False):
                before_step(step, batches)
                yield batches
