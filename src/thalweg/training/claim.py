"""What a job has left to do in its run's folder."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import get_args

from thalweg.core.notices import logger, warn
from thalweg.runs import changes, lookup
from thalweg.runs.directory import RunBusyError, RunDirectory
from thalweg.runs.inputs import Inputs, Reader
from thalweg.runs.record import Record
from thalweg.training.description import Description
from thalweg.training.format_1 import warn_of_faults
from thalweg.training.job import Job
from thalweg.training.matching import Match, partial_check


class OvertakenError(Exception):
    """Another process has trained in the folder since it was examined."""


@dataclass(frozen=True)
class Claim:
    """The record to train under, and what the job changes if it takes over another's run."""

    record: Record
    inputs: Inputs
    changes: list[str]

    @property
    def is_new(self) -> bool:
        return not self.record.starts


@contextmanager
def claim(job: Job, described: Description, match: Match) -> Iterator[Claim | None]:
    """Yield the claim under the run's lock, or None once a finished result is in the model.

    It is for rank 0, within `job.rank_zero.run`.
    """
    directory, seen = RunDirectory(match.folder), match.record
    if seen and seen.evidence is None and (seen.weights or directory.checkpoints.steps()):
        warn_of_faults(directory.path.name, job, described, seen)

    # A result that needs no writing needs no lock, so any number of processes can load it at once.
    is_done = seen is not None and seen.status == "finished" and not match.changes
    if seen and is_done and not _has_other_val(job, match, seen) and _load(job, directory, seen):
        if match.verified or not match.inputs.is_saved or described.has_news_for(seen):
            # Storing what was checked only saves the next start that work.
            with suppress(OSError, RunBusyError), directory.locked():
                if directory.record() == seen:
                    _store(_updated(job, described, match, seen), match.inputs, directory)
        yield None
        return

    lookup.check_root(directory.path.parent)
    with directory.locked():
        stored = directory.record()
        if stored is None or (stored.status != "finished" and not directory.checkpoints.steps()):
            yield _from_the_start(job, described, match, directory, stored)
            return
        if seen is None or (stored.starts, directory.last_step(stored)) != (
            seen.starts,
            match.step,
        ):
            raise OvertakenError
        if match.changes:
            record = changes.take_over(directory, stored, described.record, match.changes)
            _watch(job, described, match.inputs, *get_args(Reader))
            yield Claim(record, match.inputs, [*match.changes.values()])
            return
        needs_evaluation = _has_other_val(job, match, stored)
        record = _updated(job, described, match, stored)
        if needs_evaluation:
            match.inputs.forget("val")
            _watch(job, described, match.inputs, "val")
        if record.status == "finished" and _load(job, directory, record):
            if needs_evaluation:
                _evaluate_again(job, directory, record)
            match.inputs.add_all(job.accesses())
            _store(record, match.inputs, directory)
            yield None
            return
        if record.status == "finished":
            _announce_repair(directory, record)
        record.val = job.val_key
        match.inputs.resume_hashing()
        yield Claim(record, match.inputs, [])


def _from_the_start(
    job: Job, described: Description, match: Match, directory: RunDirectory, stored: Record | None
) -> Claim:
    """Claim a run that has kept no step, so that nothing of what it has read counts."""
    if stored and match.changes:
        changes.take_over(directory, stored, described.record, match.changes)  # which refuses
    inputs, record = Inputs(), described.record
    _watch(job, described, inputs, *get_args(Reader))
    return Claim(dataclasses.replace(record, starts=stored.starts if stored else []), inputs, [])


def _updated(job: Job, described: Description, match: Match, stored: Record) -> Record:
    """Return the run's record with the evidence of the job, which has been found to be its own."""
    own, record = described.record, dataclasses.replace(stored)
    if stored.evidence and own.evidence:
        kept = {name: stored.evidence[name] for name in ("since", "steps", "inputs_size")}
        blind_spot = stored.evidence["blind_spot"] or own.evidence["blind_spot"]
        record.evidence = own.evidence | kept | {"blind_spot": blind_spot}
    if match.verified:
        record.fingerprint, record.first_loss = own.fingerprint, own.first_loss
        record.verified = [*stored.verified, match.verified]
    if match.verified or match.inputs.is_blank:
        _watch(job, described, match.inputs, "data", "step")
    return record


def _watch(job: Job, described: Description, inputs: Inputs, *readers: Reader) -> None:
    observed = job.accesses()
    for reader in readers:
        inputs.add(reader, observed[reader])
        inputs.add(reader, described.named_inputs(reader, observed[reader]))


def _store(finished: Record, inputs: Inputs, directory: RunDirectory) -> None:
    if finished.evidence:
        inputs.stop_hashing(0)
        finished.evidence["inputs_size"] = inputs.save(directory.inputs)
    finished.write(directory.path)


def _has_other_val(job: Job, match: Match, stored: Record) -> bool:
    """Tell whether the stored validation may not be this job's. Other code may score otherwise."""
    is_other = job.val_key != stored.val or match.has_other_val or match.verified is not None
    return job.val_key is not None and is_other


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
    for verified in record.verified:
        if not verified["complete"]:
            logger.info(partial_check(verified))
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
    logger.info("The validation data has changed, so it is evaluated again.")
    others = {name: v for name, v in record.summary.items() if not name.startswith("val/")}
    record.summary, record.val = others | job.rank_zero.call_on_all(job.validate), job.val_key
    directory.mark_report_outdated()


def _announce_repair(directory: RunDirectory, record: Record) -> None:
    problem = directory.weights_damage(record)
    if not directory.checkpoints.steps():
        raise ValueError(
            f"{problem}, and the run's checkpoints have been removed. Restore it from a backup, or "
            "train again with resume=False or --fresh."
        )
    warn(f"{problem}. Making it again from the run's last checkpoint.")
