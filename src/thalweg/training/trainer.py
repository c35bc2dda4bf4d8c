"""The training loop."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from itertools import islice
from typing import Any

from thalweg.core.notices import logger
from thalweg.engine.result import StepResult
from thalweg.parallel.signals import DeferredSignals, StopRequested
from thalweg.training.checkpointer import Checkpointer
from thalweg.training.job import Job
from thalweg.training.progress import Progress

Hook = Callable[[StepResult], object]


def train(job: Job, checkpointer: Checkpointer, hooks: Sequence[Hook], progress: Progress) -> None:
    """Train from the journal's position to the end, or to the step at which a signal arrives."""
    with DeferredSignals() as signals, checkpointer.recording(), progress:
        try:
            _run_epochs(job, checkpointer, hooks, progress, signals)
        except StopRequested:
            logger.info(
                f"Saving step {job.engine.steps} and stopping. Start the job again to go on."
            )
            checkpointer.checkpoint()
            raise
        finally:
            job.model.zero_grad()
        checkpointer.checkpoint()
        checkpointer.observers.finish()


def _run_epochs(
    job: Job,
    checkpointer: Checkpointer,
    hooks: Sequence[Hook],
    progress: Progress,
    signals: DeferredSignals,
) -> None:
    engine, recipe, at, observers = job.engine, job.recipe, checkpointer.at, checkpointer.observers
    while not job.best_tracker.has_run_out_of_patience:
        steps_left = None if recipe.steps is None else recipe.steps - engine.steps
        with closing(job.source.read(at.epoch, at.batch, watch=signals.watch)) as rest_of_epoch:
            for batches in islice(_groups(rest_of_epoch, recipe.accumulate), steps_left):
                observers.before_step()
                job.seed_step(engine.steps)
                result = engine.step(*batches)
                checkpointer.log_step(result, len(batches))

                rescaled = engine.scaler.get_scale() < result.loss_scale
                progress.step(at.epoch + 1, result, rescaled=rescaled)
                for hook in hooks:
                    hook(result)
                observers.after_step(result)
                checkpointer.save_if_due(result)
        observers.after_epoch(at.epoch + 1)

        last = at.epoch + 1 == recipe.epochs or engine.steps == recipe.steps
        if at.validated_step < engine.steps or (last and at.validated_on != job.val_key):
            metrics = job.validate(signals.watch)
            checkpointer.log_validation(metrics)
            if recipe.keep_best:
                job.collect()
            job.best_tracker.observe(engine.steps, metrics, job.model)
            progress.epoch(at.epoch + 1, metrics, last=last)
        if last:
            return
        at.epoch, at.batch = at.epoch + 1, 0
    logger.info(f"Stopping early at step {engine.steps}, since validation no longer improves.")


def _groups(batches: Iterable[Any], size: int) -> Iterator[list[Any]]:
    remaining = iter(batches)
    while group := list(islice(remaining, size)):
        yield group
