"""A run's checkpoints, and the order in which all else is written around them."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict
from typing import Any

from thalweg.core import files, models
from thalweg.core.notices import logger
from thalweg.engine.engine import own_entries
from thalweg.engine.result import StepResult
from thalweg.runs.directory import RunDirectory
from thalweg.runs.sharded_rows import ROWS_KEY
from thalweg.runs.writer import BackgroundWriter
from thalweg.training.checkpoint_schedule import CheckpointSchedule
from thalweg.training.claim import Work
from thalweg.training.job import Job
from thalweg.training.observers import Observers
from thalweg.training.position import Position
from thalweg.training.run_logger import RunLogger


class Checkpointer:
    """Puts the job at its newest good checkpoint, and records what follows. Every rank has one.

    Args:
        work: What the first rank has claimed, with the run's lock. None on the others.

    Attributes:
        at: The position, which the loop moves on.
        first_step: Steps that had been made before this start.
        observers: Started by `recording`. The loop tells them of its steps and epochs.
    """

    def __init__(
        self,
        job: Job,
        directory: RunDirectory,
        work: Work | None,
        schedule: CheckpointSchedule,
        observers: Observers,
    ) -> None:
        self._job, self._directory = job, directory
        self._schedule, self.observers = schedule, observers
        self._writer = BackgroundWriter()
        self._due = False

        self.at = Position(epoch_length=job.source.length)
        if (step := job.rank_zero.lead(directory.checkpoints.newest_good)) is not None:
            self._resume(step)
        self._stream = job.source.state_dict()
        self.first_step = self._saved_step = job.engine.steps
        self._run_logger = RunLogger(job, directory, work, self.at) if work else None
        if job.ranks.any(job.source.replays(self.at.epoch, self.at.batch)):
            logger.info(
                f"This loader cannot seek, so {self.at.batch} batches are read and passed over. "
                "The run ends with the same bits only if num_workers and the data are unchanged."
            )

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Enclose the training. However it ends, the writes complete and the status is true."""
        job, run_logger = self._job, self._run_logger
        try:
            with ExitStack() as stack:
                log = (
                    stack.enter_context(closing(run_logger.metrics)).append if run_logger else None
                )
                stack.enter_context(self._writer)
                self.observers.start(self._directory, self._writer, log, self.at.epoch + 1)
                yield
            job.collect()
            if job.best_tracker.best:
                models.load_weights(job.model, job.best_tracker.best["weights"])
            job.rank_zero.lead(self._finish)
        except BaseException as error:
            try:
                if run_logger:
                    run_logger.stop(error)
                    self.observers.save()
            except (OSError, RuntimeError) as second:  # a full disk or a lost GPU must not hide it
                error.add_note(f"The run's status could not be stored either: {second}")
            raise

    def log_step(self, result: StepResult, batches: int) -> None:
        """Record a step, and move the position past its batches."""
        if self._run_logger:
            self._run_logger.log_step(result)
        self.at.batch += batches
        self._stream = self._job.source.state_dict()  # now, since a stop may come with more fetched

    def log_validation(self, metrics: dict[str, float]) -> None:
        """Append the validation of the present step."""
        self.at.validated_step, self.at.validated_on = self._job.engine.steps, self._job.val_key
        if metrics and self._run_logger:
            self._run_logger.metrics.append({"step": self.at.validated_step} | metrics)

    def save_if_due(self, result: StepResult) -> None:
        """Start the checkpoint that this step calls for, if any."""
        self._writer.check()
        due = self._schedule.is_due(result.step)
        self._due |= self._job.ranks.broadcast(due) if self._schedule.is_timed else due
        # Overflows may come from spoilt weights, whose checkpoints would push out the good ones.
        if self._due and result.phase is None:
            self._due = False
            self.checkpoint()

    def checkpoint(self) -> None:
        """Start writing the present state, unless this step has a checkpoint."""
        job = self._job
        if self._saved_step == job.engine.steps:
            return
        state = job.engine.state_dict()
        state = job.shards.marked(state, ROWS_KEY) if job.shards else state
        if self._run_logger:
            self._run_logger.note_progress()
            state |= {"position": asdict(self.at), "steering": job.best_tracker.state_dict()}
        else:
            state = {name: state[name] for name in own_entries(job.engine)}
        self._writer.submit(self._write, (job.engine.steps, state | {"stream": self._stream}))
        self._saved_step = job.engine.steps
        self._schedule.restart()

    def _resume(self, step: int) -> None:
        job = self._job
        state = self._directory.checkpoints.read(step, job.ranks, whole=not job.shards)
        self.at = Position(**state["position"])
        self.at.check(state["steps"], job.recipe, job.source.length)
        job.engine.load_state_dict(job.shards.cut(state) if job.shards else state)
        job.best_tracker.load_state_dict(state["steering"])
        job.source.load_state_dict(state.get("stream"))

    def _write(self, checkpoint: tuple[int, dict[str, Any]]) -> None:
        job = self._job
        with self._schedule.timing():
            if self._run_logger:
                files.sync(self._directory.metrics)  # first, as the checkpoint counts on its rows
                self.observers.save()
            ranks = job.ranks.for_a_thread()
            self._directory.checkpoints.save(*checkpoint, ranks, sharded=bool(job.shards))

    def _finish(self) -> None:
        assert self._run_logger is not None
        self.observers.save()
        self._run_logger.finish()
