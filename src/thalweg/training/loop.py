"""The order of a job's steps and validations, for training and for making steps again."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from itertools import count
from typing import Any

from thalweg.data.batch_source import Watch
from thalweg.engine.result import StepResult
from thalweg.engine.state import Attribute, Scope
from thalweg.runs.checkpoints import Checkpoints
from thalweg.runs.step_digests import StepDigests
from thalweg.training.job import Job
from thalweg.training.position import Position
from thalweg.training.step_reader import StepReader


class Loop:
    """Moves a job on from any state, and writes nothing. Every rank has one.

    Attributes:
        at: The position after the last finished step.
        digests: Of that step.
        first_batch: The place of that step's first batch in the epoch.
    """

    digests: StepDigests
    first_batch: int

    def __init__(self, job: Job) -> None:
        self._job = job
        self.at = Position(epoch_length=job.source.length)
        self.reader = StepReader(job.source, self.at, job.recipe.accumulate)
        register, own = job.engine.state.register, Scope.PER_RANK | Scope.OPTIONAL
        register("position", self.at)
        register("steering", job.best_tracker)
        register("stream", self.reader, own)
        register("stream_anchors", self.reader.anchors, own)
        register("dataset_changed", Attribute(job.unstored, "has_dataset_changed"), Scope.OPTIONAL)

    @property
    def is_in_last_epoch(self) -> bool:
        recipe = self._job.recipe
        return self.at.epoch + 1 == recipe.epochs or self._job.engine.steps == recipe.steps

    @property
    def needs_validation(self) -> bool:
        """Whether the epoch that has just ended has yet to be validated."""
        is_outdated = self.is_in_last_epoch and self.at.validated_on != self._job.val_key
        return self.at.validated_step < self._job.engine.steps or is_outdated

    def load(self, checkpoints: Checkpoints, step: int) -> None:
        """Go to the state after this step."""
        job = self._job
        state = checkpoints.read(step, job.ranks, whole=not job.shards)
        Position(**state["position"]).check(state["steps"], job.recipe, job.source.length)
        if job.shards:
            state = job.engine.state.map_rows(job.shards.own_rows, state)
        job.engine.state.load_state_dict(state)

    def epochs(self) -> Iterator[int]:
        """Yield each remaining epoch, counted from 1. The caller makes its steps and validates."""
        while not self._job.best_tracker.has_run_out_of_patience:
            yield self.at.epoch + 1
            if self.is_in_last_epoch:
                return
            self.at.epoch, self.at.batch = self.at.epoch + 1, 0

    def steps(
        self,
        watch: Watch = iter,
        *,
        wait_after: Callable[[int], bool],
        before_step: Callable[[int], object] = int,
    ) -> Generator[StepResult]:
        """Make the steps that are left in this epoch.

        Args:
            wait_after: Tells the steps after which the caller looks at the model.
        """
        with (
            closing(self._batches(watch, before_step)) as batches,
            closing(self._job.engine.run(batches, wait_after)) as results,
        ):
            while True:
                with self._job.step_log:
                    result = next(results, None)
                if result is None:
                    return
                self.first_batch = self.at.batch
                self.digests = StepDigests.of(self.reader.finish_step(), result)
                yield result

    def validate(self, watch: Watch = iter) -> dict[str, float]:
        """Return the "val/" metrics, and let them steer the run."""
        job, step = self._job, self._job.engine.steps
        metrics = job.validate(watch)
        self.at.validated_step, self.at.validated_on = step, job.val_key
        if job.recipe.keep_best:
            job.collect()
        job.best_tracker.observe(step, metrics, job.model)
        return metrics

    def _batches(self, watch: Watch, before_step: Callable[[int], object]) -> Generator[list[Any]]:
        """Yield each step's batches, until the epoch or the recipe's steps run out."""
        first, last = self._job.engine.steps + 1, self._job.recipe.steps
        steps = count(first) if last is None else range(first, last + 1)
        with closing(self.reader.rest_of_epoch(watch)) as groups:
            for step, batches in zip(steps, groups, strict=False):
                before_step(step)
                yield batches
