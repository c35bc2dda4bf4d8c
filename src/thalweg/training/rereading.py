"""Rebuilding a dataset's attributes, which no checkpoint holds, by loading batches again."""

import math
from contextlib import closing
from itertools import islice
from pathlib import Path

from thalweg.core.notices import logger
from thalweg.data.observation import UNKNOWN
from thalweg.runs.step_digests import digests_of, read_digests
from thalweg.training.job import Job
from thalweg.training.position import Position
from thalweg.training.step_reader import groups_of


def rebuild_dataset_state(job: Job, at: Position, digests: Path) -> None:
    """Load earlier batches again, if the next depend on them. For all ranks, after a resume."""
    if not job.unstored.has_dataset_changed or job.source.state_dict() is not None:
        return
    restore = job.back_up_variables()
    is_needed = not _repeats_last_step(job, at, digests)
    restore()
    if is_needed:
        logger.info("The dataset's batches depend on earlier ones, so those are loaded again.")
        if not _reread(job, at, digests):
            restore()
            logger.warning("They are not those of the run, which may end with other bits.")
    job.source.close()


def _repeats_last_step(job: Job, at: Position, digests: Path) -> bool:
    if at.batch == 0:  # where the last epoch's last step began is not recorded
        return False
    size, recorded = job.recipe.accumulate, digests_of(digests, job.engine.steps).batches
    with closing(groups_of(job.source, at.epoch, (at.batch - 1) // size * size, size)) as groups:
        group = next(groups, None)
    return bool(job.ranks.broadcast(group and recorded in (group.digest, UNKNOWN)))


def _reread(job: Job, at: Position, digests: Path) -> bool:
    """Load the batches before the position, and tell whether they are the recorded ones."""
    rows = job.rank_zero.run(lambda: read_digests(digests, 1, job.engine.steps)[:, 0].tolist())
    recorded, source = iter(rows), job.source
    # A source that cannot seek reads the present epoch again by itself.
    for epoch in range(at.epoch + (not source.replays(at.batch))):
        wanted = math.ceil(at.batch / job.recipe.accumulate) if epoch == at.epoch else None
        with closing(groups_of(source, epoch, 0, job.recipe.accumulate)) as groups:
            if any(group.digest != next(recorded, None) for group in islice(groups, wanted)):
                return False
    return True
