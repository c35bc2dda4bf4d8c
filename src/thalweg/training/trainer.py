"""Training a job, with all that is written and shown on the way."""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext
from functools import partial
from typing import Any

from thalweg.core.notices import logger
from thalweg.data.batch_source import Watch
from thalweg.engine.result import StepResult
from thalweg.parallel.signals import Stopper, StopRequested
from thalweg.parallel.watchdog import Watchdog
from thalweg.runs import checksum_recorder
from thalweg.runs.directory import RunDirectory, WriteAccess
from thalweg.runs.inputs import Inputs
from thalweg.runs.metrics import read_history
from thalweg.runs.step_digests import digests_of
from thalweg.runs.writer import BackgroundWriter
from thalweg.training.checkpointer import Checkpointer
from thalweg.training.claim import Claim
from thalweg.training.disk_space import check_space
from thalweg.training.forking import Origin
from thalweg.training.job import Job
from thalweg.training.loop import EpochEnd, Loop, ValidationDue
from thalweg.training.observers import Observers
from thalweg.training.options import FitOptions
from thalweg.training.progress import Progress
from thalweg.training.rereading import rebuild_dataset_state
from thalweg.training.run_logger import RunLogger


class Trainer:
    """Puts a job at its newest good checkpoint, and trains it from there. Every rank has one.

    Args:
        claimed: What rank 0 has claimed, with the run's lock. None on the other ranks.
        origin: Where a fork starts, if it has no checkpoint of its own yet.

    Attributes:
        first_step: Steps that had been made before this start.
    """

    def __init__(
        self,
        job: Job,
        loop: Loop,
        directory: RunDirectory,
        claimed: Claim | None,
        options: FitOptions,
        observers: Observers,
        origin: Origin | None,
    ) -> None:
        self._job, self._directory, self._observers = job, directory, observers
        self._access = claimed.access if claimed else WriteAccess()
        self._hooks, self._writer = options.hooks, BackgroundWriter(self._access.writing)
        self._hang_timeout = options.hang_timeout
        self._loop, self._at = loop, (at := loop.at)
        flush = partial(_flush, directory, observers, claimed.inputs) if claimed else lambda: None
        plan, retention = observers.plan, observers.plan.retention
        options.schedule.expect(plan.checkpoint_size // (job.ranks.size if job.shards else 1))
        self._checkpointer = Checkpointer(
            job,
            directory.checkpoints,
            options.schedule,
            retention,
            self._writer,
            self._note_inexactness,
            flush,
        )
        if not self._checkpointer.resume(loop) and origin:
            origin.start(job, loop, directory, claimed, options.snapshots)
        self.first_step = job.engine.steps
        plan.mention_limits()
        job.rank_zero.run(partial(check_space, job, plan, options, directory))
        evidence = claimed and claimed.record.evidence
        if job.ranks.broadcast(bool(evidence and evidence.since == self.first_step)):
            job.callbacks.has_stopped = False  # another job was told to go on from here
        rebuild_dataset_state(job, at, directory.digests)
        loop.reader.next_digest = job.rank_zero.run(
            lambda: digests_of(directory.digests, self.first_step + 1).batches
        )
        self._run_logger = RunLogger(job, directory, claimed, loop) if claimed else None
        if claimed and self.first_step:
            record = claimed.record
            retention.resume(read_history(directory.metrics), record.fork_step, record.switches)
        if job.ranks.any(job.source.replays(at.batch)):
            logger.info(
                f"This loader cannot seek, so {at.batch} batches are read and passed over. "
                "The run ends with the same bits only if num_workers and the data are unchanged."
            )
        shown = options.progress and job.ranks.is_rank_zero
        self._progress = Progress(shown, self.first_step, job.planned_steps, job.recipe.epochs)

    def train(self, stopper: Stopper) -> None:
        """Train to the end, or to the step at which a signal arrives or the job hangs."""
        watchdog = Watchdog(self._job.ranks, stopper, self._hang_timeout, self.first_step)
        with (
            stopper.deferring(),
            watchdog,
            self._recording(),
            watchdog.ending_hangs(),
            self._progress,
        ):
            try:
                self._checkpointer.save()  # a fork's first, after which it needs no parent
                self._run(stopper.watch, watchdog)
            except StopRequested:
                step = self._job.engine.steps
                logger.info(f"Saving step {step} and stopping. Start the job again to go on.")
                self._checkpointer.save()
                raise
            finally:
                self._job.model.zero_grad()
            self._checkpointer.save(is_last=True)
            self._observers.finish()

    def _run(self, watch: Watch, watchdog: Watchdog) -> None:
        loop, run_logger = self._loop, self._run_logger
        timed: Watch = (
            (lambda batches: watch(run_logger.throughput.watch(batches))) if run_logger else watch
        )

        def before_step(step: int, batches: object) -> None:
            with watchdog.doing(step=False):
                self._observers.before_step(step)

        loop.in_step = partial(watchdog.doing, step=True)
        events = loop.run(timed, wait_after=self._needs_weights, before_step=before_step)
        with closing(events):
            for event in events:
                match event:
                    case StepResult():
                        watchdog.step = event.step
                        self._after_step(self._at.epoch + 1, event)
                    case EpochEnd():
                        watchdog.start_epoch()
                        self._observers.after_epoch(self._at.epoch + 1)
                    case ValidationDue():
                        self._validate(lambda own: watchdog.watch(watch(own)), event.is_last)
        if loop.stop_reason:
            logger.info(
                f"Stopping early at step {self._job.engine.steps}, since {loop.stop_reason}."
            )

    def _validate(self, watch: Watch, is_last: bool) -> None:
        run_logger = self._run_logger
        with run_logger.throughput.paused() if run_logger else nullcontext():
            metrics = self._loop.validate(watch)
        if metrics and run_logger:
            run_logger.append({"step": self._job.engine.steps} | metrics)
        self._progress.validation(self._at.epoch + 1, metrics, last=is_last)

    def _after_step(self, epoch: int, result: StepResult) -> None:
        job = self._job
        self._access.check()
        if self._run_logger:
            self._run_logger.log_step(result)
        self._progress.step(epoch, result, job.engine.scaler.get_scale())
        for hook in self._hooks:
            with job.step_log if hook in job.hooks else nullcontext():
                hook(result)
        self._observers.after_step(result)
        self._checkpointer.save_if_due(result)

    def _needs_weights(self, step: int) -> bool:
        """Tell whether anything looks at the model between this step and the next."""
        return bool(self._hooks) or self._observers.wants(step) or self._checkpointer.wants(step)

    @contextmanager
    def _recording(self) -> Iterator[None]:
        """Enclose the training. However it ends, the writes complete and the status is true."""
        job, run_logger = self._job, self._run_logger
        try:
            with closing(run_logger) if run_logger else nullcontext(), self._writer:
                log = run_logger.append if run_logger else None
                self._observers.start(self._directory, self._writer, log, self._at.epoch + 1)
                yield
            job.rank_zero.run(partial(self._finish, job.results.take(job.best_tracker.best)))
        except BaseException as error:
            try:
                if run_logger:
                    run_logger.stop(error)
                    self._observers.save()
                    checksum_recorder.close(self._directory, is_finished=False)
            except (OSError, RuntimeError) as second:  # a full disk or a lost GPU must not hide it
                error.add_note(f"The run's status could not be stored either: {second}")
            raise

    def _note_inexactness(self) -> None:
        """Say what could keep a run that resumes from the next checkpoint from the same bits."""
        self._job.unstored.mention_changes()
        self._job.determinism.share_causes()
        if self._run_logger:
            self._run_logger.note_nondeterminism()

    def _finish(self, results: Mapping[str, Any]) -> None:
        assert self._run_logger is not None
        self._observers.save()
        self._run_logger.finish(results)
        self._checkpointer.thin(is_finished=True)


def _flush(directory: RunDirectory, observers: Observers, inputs: Inputs) -> None:
    checksum_recorder.flush(directory)
    inputs.save(directory.inputs)
    observers.save()
