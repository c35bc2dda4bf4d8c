"""The training loop."""

from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, nullcontext
from functools import partial
from itertools import count
from typing import Any

from thalweg.core import files, models
from thalweg.core.notices import logger
from thalweg.data.batch_source import Watch
from thalweg.engine.state import Scope
from thalweg.parallel.signals import DeferredSignals, StopRequested
from thalweg.runs.directory import RunDirectory
from thalweg.runs.writer import BackgroundWriter
from thalweg.training.checkpointer import Checkpointer
from thalweg.training.claim import Claim
from thalweg.training.job import Job
from thalweg.training.observers import Observers
from thalweg.training.options import FitOptions
from thalweg.training.position import Position, StepReader
from thalweg.training.progress import Progress
from thalweg.training.run_logger import RunLogger


class Trainer:
    """Puts a job at its newest good checkpoint, and trains it from there. Every rank has one.

    Args:
        claimed: What rank 0 has claimed, with the run's lock. None on the other ranks.

    Attributes:
        first_step: Steps that had been made before this start.
    """

    def __init__(
        self,
        job: Job,
        directory: RunDirectory,
        claimed: Claim | None,
        options: FitOptions,
        observers: Observers,
    ) -> None:
        self._job, self._directory, self._observers = job, directory, observers
        self._hooks, self._writer = options.hooks, BackgroundWriter()
        self._at = at = Position(epoch_length=job.source.length)
        self._reader = StepReader(job.source, at, job.recipe.accumulate)
        job.engine.state.register("position", at)
        job.engine.state.register("steering", job.best_tracker)
        job.engine.state.register("stream", self._reader, Scope.PER_RANK | Scope.OPTIONAL)

        flush = partial(_flush, directory, observers) if claimed else lambda: None
        self._checkpointer = Checkpointer(
            job,
            directory.checkpoints,
            options.schedule,
            self._writer,
            self._note_inexactness,
            flush,
        )
        self._checkpointer.resume()
        self.first_step = job.engine.steps
        self._run_logger = RunLogger(job, directory, claimed, at) if claimed else None
        if job.ranks.any(job.source.replays(at.epoch, at.batch)):
            logger.info(
                f"This loader cannot seek, so {at.batch} batches are read and passed over. "
                "The run ends with the same bits only if num_workers and the data are unchanged."
            )
        shown = options.progress and job.ranks.is_rank_zero
        self._progress = Progress(shown, self.first_step, job.planned_steps, job.recipe.epochs)

    def train(self) -> None:
        """Train to the end, or to the step at which a signal arrives."""
        with DeferredSignals() as signals, self._recording(), self._progress:
            try:
                self._loop(signals.watch)
            except StopRequested:
                step = self._job.engine.steps
                logger.info(f"Saving step {step} and stopping. Start the job again to go on.")
                self._checkpointer.save()
                raise
            finally:
                self._job.model.zero_grad()
            self._checkpointer.save()
            self._observers.finish()

    def _loop(self, watch: Watch) -> None:
        job, engine, at = self._job, self._job.engine, self._at
        while not job.best_tracker.has_run_out_of_patience:
            with (
                closing(self._steps_of_epoch(watch)) as steps,
                closing(engine.run(steps, wait_after=self._needs_weights)) as results,
            ):
                for result in results:
                    if self._run_logger:
                        self._run_logger.log_step(result)
                    self._reader.finish_step()
                    self._progress.step(at.epoch + 1, result, engine.scaler.get_scale())
                    for hook in self._hooks:
                        hook(result)
                    self._observers.after_step(result)
                    self._checkpointer.save_if_due(result)
            self._observers.after_epoch(at.epoch + 1)

            last = at.epoch + 1 == job.recipe.epochs or engine.steps == job.recipe.steps
            if at.validated_step < engine.steps or (last and at.validated_on != job.val_key):
                self._progress.epoch(at.epoch + 1, self._validate(watch), last=last)
            if last:
                return
            at.epoch, at.batch = at.epoch + 1, 0
        logger.info(f"Stopping early at step {engine.steps}, since validation no longer improves.")

    def _steps_of_epoch(self, watch: Watch) -> Generator[list[Any]]:
        """Yield each step's batches, until the epoch or the recipe's steps run out."""
        first, last = self._job.engine.steps + 1, self._job.recipe.steps
        steps = count(first) if last is None else range(first, last + 1)
        with closing(self._reader.rest_of_epoch(watch)) as groups:
            for step, batches in zip(steps, groups, strict=False):
                self._observers.before_step(step)
                yield batches

    def _needs_weights(self, step: int) -> bool:
        """Tell whether anything looks at the model between this step and the next."""
        return bool(self._hooks) or self._observers.wants(step) or self._checkpointer.wants(step)

    def _validate(self, watch: Watch) -> dict[str, float]:
        job, step = self._job, self._job.engine.steps
        metrics = job.validate(watch)
        self._at.validated_step, self._at.validated_on = step, job.val_key
        if metrics and self._run_logger:
            self._run_logger.append({"step": step} | metrics)
        if job.recipe.keep_best:
            job.collect()
        job.best_tracker.observe(step, metrics, job.model)
        return metrics

    @contextmanager
    def _recording(self) -> Iterator[None]:
        """Enclose the training. However it ends, the writes complete and the status is true."""
        job, run_logger = self._job, self._run_logger
        try:
            with closing(run_logger) if run_logger else nullcontext(), self._writer:
                log = run_logger.append if run_logger else None
                self._observers.start(self._directory, self._writer, log, self._at.epoch + 1)
                yield
            job.collect()
            if job.best_tracker.best:
                models.load_weights(job.model, job.best_tracker.best["weights"], own=True)
            job.rank_zero.run(self._finish)
        except BaseException as error:
            try:
                if run_logger:
                    run_logger.stop(error)
                    self._observers.save()
            except (OSError, RuntimeError) as second:  # a full disk or a lost GPU must not hide it
                error.add_note(f"The run's status could not be stored either: {second}")
            raise

    def _note_inexactness(self) -> None:
        """Say what could keep a run that resumes from the next checkpoint from the same bits."""
        self._job.unstored.mention_changes()
        self._job.determinism.share_causes()
        if self._run_logger:
            self._run_logger.note_nondeterminism()

    def _finish(self) -> None:
        assert self._run_logger is not None
        self._observers.save()
        self._run_logger.finish()


def _flush(directory: RunDirectory, observers: Observers) -> None:
    files.sync(directory.metrics)
    observers.save()
