"""What a job has left to do in its run's folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from thalweg.core.notices import logger, warn
from thalweg.runs import changes
from thalweg.runs.directory import RunDirectory
from thalweg.runs.record import Record
from thalweg.training.job import Job


@dataclass(frozen=True)
class Claim:
    """The record to train under, and what the job changes if it takes over another's run."""

    record: Record
    changes: list[str]

    @property
    def is_new(self) -> bool:
        return not self.record.starts


@contextmanager
def claim(
    job: Job, directory: RunDirectory, described: Record, *, chosen: bool
) -> Iterator[Claim | None]:
    """Yield the claim under the run's lock, or None once a finished result is in the model.

    It is for rank 0, within `job.rank_zero.run`.

    Args:
        chosen: The user named the run, so it may be another job's.
    """

    def look() -> tuple[Record | None, dict[str, str], bool]:
        stored = directory.record()
        changed = changes.between(stored, described) if stored and chosen else {}
        finished = stored is not None and stored.status == "finished" and not changed
        return stored, changed, finished

    # A result that needs no writing needs no lock, so any number of processes can load it at once.
    stored, changed, finished = look()
    if stored and finished and job.val_key in (None, stored.val) and _load(job, directory, stored):
        yield None
        return

    with directory.locked():
        stored, changed, finished = look()
        if stored is None:
            yield Claim(described, [])
        elif changed:
            yield Claim(
                changes.take_over(directory, stored, described, changed), [*changed.values()]
            )
        elif finished and _load(job, directory, stored):
            _evaluate_again(job, directory, stored)
            yield None
        else:
            if finished:
                _announce_repair(directory, stored)
            stored.val = job.val_key
            yield Claim(stored, [])


def _load(job: Job, directory: RunDirectory, record: Record) -> bool:
    """Load a finished run's weights, unless they are damaged."""
    if directory.weights_damage(record):
        return False
    job.rank_zero.call_on_all(job.load_result, directory.path)
    logger.info(f"Run {directory.path.name} is finished: loaded its weights and trained nothing.")
    if steps := [str(start["step"]) for start in record.starts if "changes" in start]:
        logger.info(
            f"It began as another job, and was continued on purpose at step {', '.join(steps)}."
        )
    if (counts := {start.get("ranks", 1) for start in record.starts}) != {job.ranks.size}:
        logger.info(
            f"It was trained on {' and '.join(map(str, sorted(counts)))} rank"
            f"{'s' * (counts != {1})}. On {job.ranks.size} the samples would be the same, but the "
            "bits may differ, as may BatchNorm and random draws."
        )
    if any(start.get("compiled", False) != job.recipe.compile for start in record.starts):
        logger.info(
            f"It was trained with compile={not job.recipe.compile}, which changes only the last "
            "bits. To train it again, pass resume=False."
        )
    return True


def _evaluate_again(job: Job, directory: RunDirectory, record: Record) -> None:
    if job.val_key not in (None, record.val):
        logger.info("The validation data has changed, so it is evaluated again.")
        others = {name: v for name, v in record.summary.items() if not name.startswith("val/")}
        record.summary, record.val = others | job.rank_zero.call_on_all(job.validate), job.val_key
        record.write(directory.path)
        directory.mark_report_outdated()


def _announce_repair(directory: RunDirectory, record: Record) -> None:
    problem = directory.weights_damage(record)
    if not directory.checkpoints.steps():
        raise ValueError(
            f"{problem}, and the run's checkpoints have been removed. Restore it from a backup, or "
            "train again with resume=False or --fresh."
        )
    warn(f"{problem}. Making it again from the run's last checkpoint.")
