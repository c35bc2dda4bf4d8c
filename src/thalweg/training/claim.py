"""Claiming a job's run: load it if it is finished, and else lock it for training."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace

from thalweg.core.notices import logger, warn
from thalweg.runs import changes, lookup, remote
from thalweg.runs.directory import RunDirectory, WriteAccess
from thalweg.runs.errors import RunBusyError
from thalweg.runs.inputs import READERS, Inputs, Reader
from thalweg.runs.record import Record
from thalweg.training.description import Description
from thalweg.training.examination import Match
from thalweg.training.format_1 import warn_of_faults
from thalweg.training.job import Job


class OvertakenError(Exception):
    """Another process has trained in the folder since it was examined."""


@dataclass(frozen=True)
class Claim:
    """The record to train under, and what the job changes if it takes over another's run."""

    record: Record
    inputs: Inputs
    changes: list[str]
    access: WriteAccess = field(default_factory=WriteAccess)

    @property
    def is_new(self) -> bool:
        return not self.record.starts


class Claimant:
    """Takes over the run that the search has matched. For rank 0, within `job.rank_zero.run`."""

    def __init__(self, job: Job, described: Description, match: Match) -> None:
        self._job, self._described, self._match = job, described, match
        self._directory, self._inputs = RunDirectory(match.folder), match.inputs

    @contextmanager
    def claim(self) -> Iterator[Claim | None]:
        """Yield the claim under the run's lock, or None once a finished result is in the model."""
        match, seen = self._match, self._match.record
        is_finished = seen is not None and seen.status == "finished"
        if seen and seen.evidence is None and (is_finished or match.step):
            warn_of_faults(self._directory, self._job, self._described, seen)
        # A result that needs no writing needs no lock, so any number of processes can load it.
        is_current = seen and is_finished and not match.changes and not self._has_other_val(seen)
        if seen and is_current and self._load(seen):
            self._directory.store_steps()
            self._store_checks(seen)
            yield None
            return
        lookup.check_root(match.folder.parent)
        with (directory := self._directory).locked() as access:
            if claim := self._under_lock(directory.record()):
                needed = directory.snapshots.folder, *directory.checkpoints.folders()[-1:]
                remote.fetch(directory.path, *needed)
            yield claim and replace(claim, access=access)

    def _under_lock(self, stored: Record | None) -> Claim | None:
        match, directory = self._match, self._directory
        if stored is None:
            return self._from_the_start(self._described.record)
        if stored.status != "finished" and not directory.checkpoints.steps() and not match.changes:
            return self._from_the_start(replace(self._described.record, starts=stored.starts))
        is_as_seen = match.record is not None and stored.starts == match.record.starts
        if not is_as_seen or directory.last_step(stored) != match.step:
            raise OvertakenError
        if match.changes:
            record = changes.take_over(directory, stored, self._described.record, match.changes)
            self._watch(*READERS)
            return Claim(record, self._inputs, [*match.changes.values()])

        record = self._updated(stored)
        if has_other_val := self._has_other_val(stored):
            self._inputs.forget("val")
            self._watch("val")
        if record.status == "finished" and self._load(record):
            if has_other_val:
                self._evaluate_again(record)
            self._store(record)
            return None
        if record.status == "finished":
            self._announce_repair(record)
        record.val = self._job.val_key
        self._inputs.resume_hashing()
        return Claim(record, self._inputs, [])

    def _from_the_start(self, record: Record) -> Claim:
        """Claim a run that has kept no step, so that nothing of what it has read counts."""
        self._inputs = Inputs()
        self._watch(*READERS)
        return Claim(record, self._inputs, [])

    def _updated(self, stored: Record) -> Record:
        """Return the run's record with the evidence of this job, which is known to be its own."""
        record, own, verification = replace(stored), self._described, self._match.verification
        if old := stored.evidence:
            record.evidence = replace(
                own.evidence,
                blind_spot=old.blind_spot or own.evidence.blind_spot,
                since=old.since,
                steps=old.steps,
                inputs_size=old.inputs_size,
            )
        if verification:
            record.fingerprint, record.first_loss = own.record.fingerprint, own.record.first_loss
            record.verified = [*stored.verified, verification]
        if old and (verification or self._inputs.is_blank):
            self._watch("data", "step")
        return record

    def _watch(self, *readers: Reader) -> None:
        """Add to the run's inputs the files that these readers have opened, or may open."""
        observed = self._job.accesses()
        for reader in readers:
            self._inputs.add(reader, observed[reader])
            self._inputs.add(reader, self._described.named_inputs(reader, observed[reader]))

    def _store_checks(self, finished: Record) -> None:
        """Spare the next start the checks that this one has made, if the run can be written."""
        old, own = finished.evidence, self._described.evidence
        is_other = old and (old.hooks, old.workers) != (own.hooks, own.workers)
        if is_other or self._match.verification or not self._inputs.is_saved:
            with suppress(OSError, RunBusyError), self._directory.locked():
                if (stored := self._directory.record()) and stored.starts == finished.starts:
                    self._store(self._updated(stored))

    def _store(self, finished: Record) -> None:
        if finished.evidence:
            self._inputs.add_all(self._job.accesses())
            checksums, path = self._directory.checksums, self._directory.inputs
            unlist = checksums.drop if self._inputs.is_blank else checksums.release
            unlist([path])
            size = self._inputs.close(path)
            checksums.add([path])
            checksums.save()
            finished.evidence = replace(finished.evidence, inputs_size=size)
        finished.write(self._directory.path)

    def _has_other_val(self, stored: Record) -> bool:
        """Tell whether the stored validation may not be this job's. Other code may score anew."""
        match, key = self._match, self._job.val_key
        is_other = key != stored.val or match.has_other_val or match.verification is not None
        return key is not None and is_other

    def _load(self, record: Record) -> bool:
        """Load a finished run's weights, unless they are damaged."""
        if self._directory.weights_damage(record):
            return False
        job, run = self._job, self._directory.path
        job.rank_zero.call_on_all(job.load_result, self._directory)
        logger.info(f"Run {run.name} is finished: loaded its weights and trained nothing.")
        for caveat in _caveats(record, job):
            logger.info(caveat)
        return True

    def _evaluate_again(self, record: Record) -> None:
        job = self._job
        cause = "The job" if self._match.verification else "The validation data"
        logger.info(f"{cause} has changed, so it is evaluated again.")
        others = {name: v for name, v in record.summary.items() if not name.startswith("val/")}
        record.summary, record.val = others | job.rank_zero.call_on_all(job.validate), job.val_key
        self._directory.mark_report_outdated()

    def _announce_repair(self, record: Record) -> None:
        problem = self._directory.weights_damage(record)
        if not self._directory.checkpoints.steps():
            raise ValueError(
                f"{problem}, and the run's checkpoints have been removed. Restore it from a "
                "backup, or train again with resume=False or --fresh."
            )
        warn(f"{problem}. Making it again from the run's last checkpoint.")


def _caveats(record: Record, job: Job) -> Iterator[str]:
    """Say in which ways a finished run is not just what the job would train today."""
    if steps := [str(start["step"]) for start in record.starts if "changes" in start]:
        yield f"It began as another job, and was continued on purpose at step {', '.join(steps)}."
    yield from (check.caveat() for check in record.verified if not check.is_complete)
    if (counts := {start.get("ranks", 1) for start in record.starts}) != {job.ranks.size}:
        yield (
            f"It was trained on {' and '.join(map(str, sorted(counts)))} rank"
            f"{'s' * (counts != {1})}. On {job.ranks.size} the samples would be the same, but the "
            "bits may differ, as may BatchNorm and random draws."
        )
    if job.val and record.val_every != job.val.every:
        yield (
            f"Its history has the validations of val_every={record.val_every}, which does not "
            "change this job's weights. To train it again, pass resume=False."
        )
    if any(start.get("compiled", False) != job.recipe.compile for start in record.starts):
        yield (
            f"It was trained with compile={not job.recipe.compile}, which changes only the last "
            "bits. To train it again, pass resume=False."
        )
