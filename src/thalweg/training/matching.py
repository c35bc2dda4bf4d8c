"""Deciding whether a stored run is the job's own, from what it has read and made."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from thalweg.core.notices import logger, warn
from thalweg.runs import changes, identity, lookup
from thalweg.runs.directory import RunDirectory
from thalweg.runs.inputs import Inputs, Review
from thalweg.runs.record import Record, now
from thalweg.training.description import Description
from thalweg.training.job import Job
from thalweg.training.replay import Replay

FULL_CHECK_SECONDS = 60.0
_SPOT_CHECK_SECONDS = 1.0
_MOST_REPLAYED = 3  # runs of other code, for one start

_UNSEEDED = (
    "so the data, model or loss has randomness that Thalweg cannot seed (a clock, or "
    "`default_rng()` without a seed). The job's run is used, but a resumed run will not repeat its "
    "bits."
)


@dataclass
class Match:
    """The folder for a job, and what was found out about the run in it.

    Attributes:
        record: The run as it was examined. None for a new one.
        step: The last that it had kept by then.
        inputs: What the run has read, in its present state.
        verified: The entry for `Record.verified`, if steps were made again.
        has_other_val: The files of the validation data have changed.
        changes: By name, all in which the job differs from a run that the user has chosen.
    """

    folder: Path
    record: Record | None = None
    step: int = 0
    inputs: Inputs = field(default_factory=Inputs)
    verified: dict[str, Any] | None = None
    has_other_val: bool = False
    changes: dict[str, str] = field(default_factory=dict)


class _NotTheJobsError(Exception):
    """The run is another job's. The message completes "It differs from the run in"."""


class Matcher:
    """For rank 0, within `replay.rank_zero.run`.

    Attributes:
        refusals: For each run that looked like the job's, how it has turned out to differ.
    """

    def __init__(self, job: Job, replay: Replay, described: Description) -> None:
        self._job, self._replay, self._described = job, replay, described
        self.refusals: dict[Path, str] = {}

    def find(self, root: Path) -> Match:
        """Return the job's run that was started last, or else a folder for a new one."""
        own, others = lookup.candidates(root, self._described.record, self._described.format_1)
        tried = [*own, *filter(self._is_worth_replaying, others)][: len(own) + _MOST_REPLAYED]
        for folder, record in tried:
            try:
                return self._examine(RunDirectory(folder), record)
            except _NotTheJobsError as refusal:
                self.refusals[folder] = str(refusal)
        return Match(lookup.new_folder(root, self._described.record, self.refusals))

    def choose(self, folder: Path) -> Match:
        """Describe a run that the job is told to continue, whatever it differs in."""
        directory, record, described = RunDirectory(folder), Record.read(folder), self._described
        match = Match(folder, record, directory.last_step(record))
        match.changes = changes.between(record, described.as_for(record))
        if record.evidence:
            accesses = self._job.accesses()
            match.inputs, review = described.review(directory, record, accesses, thorough=True)
            match.has_other_val = bool(review.doubts.pop("val", None))
            names = [name for name in ("hooks", "workers") if described.differs_in(name, record)]
            match.changes |= {n: n for n in (*names, review.changed, *review.doubts.values()) if n}
        return match

    def _is_worth_replaying(self, run: tuple[Path, Record]) -> bool:
        directory, record, job = RunDirectory(run[0]), run[1], self._described.record
        if record.status != "finished":
            return bool(directory.checkpoints.steps()) and directory.is_abandoned()
        # Checking takes as long as training, so edited code gets a run of its own. But a script
        # whose values differ at each start must not make a new one each time.
        assert record.evidence
        assert job.evidence
        is_unedited = all(record.evidence[n] == job.evidence[n] for n in ("sources", "content"))
        return is_unedited and _seconds_of(record) < FULL_CHECK_SECONDS

    def _examine(self, directory: RunDirectory, record: Record) -> Match:
        job = self._described.as_for(record)
        is_borrowed = record.fingerprint[identity.WEIGHTS] != job.fingerprint[identity.WEIGHTS]
        match = Match(directory.path, record, directory.last_step(record))
        review = self._review(match, directory) if record.evidence and match.step else None
        is_repeatable = is_borrowed or self._check_first_loss(record, job)
        if review is None:
            return match
        code = self._code_differences(record, review)
        if is_borrowed:  # the model has left its initial weights, so no step can be made again
            code = []
        if code:
            match.verified = self._check_steps(directory, match, code)
        if not (match.verified and match.verified["complete"]):
            self._check_batches(directory, match, review, is_repeatable)
        if match.verified:
            _announce(directory.path.name, match.verified)
        return match

    def _check_first_loss(self, record: Record, job: Record) -> bool:
        """Raise if it differs, and return whether the job can repeat its own."""
        if lookup.first_losses_agree(record.first_loss, job):
            return True
        if lookup.first_losses_agree(self._on_all(self._replay.measure_start), job):
            losses = lookup.first_losses(record, job)
            raise _NotTheJobsError(f"{losses}, though not in its fingerprint")
        warn(f"The first batch's loss changes each time that it is measured, {_UNSEEDED}")
        return False

    def _review(self, match: Match, directory: RunDirectory) -> Review:
        assert match.record
        match.inputs, review = self._described.review(directory, match.record, self._job.accesses())
        if review.changed:
            raise _NotTheJobsError(review.changed)
        match.has_other_val = "val" in review.doubts
        return review

    def _code_differences(self, record: Record, review: Review) -> list[str]:
        """Name all that only making steps again can show to be harmless."""
        names = [*identity.differences(record.fingerprint, self._described.record.fingerprint)]
        names += ["hooks"] * self._described.differs_in("hooks", record)
        names += filter(None, [review.doubts.get("step")])
        if record.status == "finished" and not self._job.is_vouched_for("step"):
            names += (f"what it gets from {s}" for s in [review.external.get("step")] if s)
        return names

    def _check_steps(
        self, directory: RunDirectory, match: Match, code: list[str]
    ) -> dict[str, Any]:
        record, run, listed = match.record, directory.path, ", ".join(code)
        assert record
        if record.status == "finished":
            last = match.step
            if _seconds_of(record) >= FULL_CHECK_SECONDS:
                raise _NotTheJobsError(
                    f"{listed}. Only training again can show if that matters; if it does not, "
                    f"pass resume={run.name!r}"
                )
            intervals, weights = [(0, last)], (record.weights or {})["fingerprint"]
            check: Any = self._replay.compare_result, run, last, weights
        else:
            intervals = _intervals(directory, listed)
            check = self._replay.compare_steps, run, intervals
        verified = {
            "time": now(),
            "changes": code,
            "step": intervals[-1][1],
            "repeated": [[start + 1, end] for start, end in intervals],
            "complete": len(intervals) == 1,
        }
        logger.info(f"Making steps of {run.name} again, since the job differs from it in {listed}.")
        if step := self._on_all(*check):
            raise _NotTheJobsError(f"{listed}, and makes another step {step}")
        return verified

    def _check_batches(
        self, directory: RunDirectory, match: Match, review: Review, is_repeatable: bool
    ) -> None:
        """Load batches again: all if the data is in doubt, and some if its reading is unseen."""
        record, run = match.record, directory.path
        assert record
        assert record.evidence
        doubt, seconds = self._data_doubt(match, review), math.inf
        if doubt is None:
            if not is_repeatable or not (seconds := self._spot_check_seconds(record, review)):
                return
        else:
            logger.info(f"Loading the batches of {run.name} again, to check {doubt}.")
        steps = record.evidence["since"] + 1, match.step
        found = self._on_all(self._replay.compare_batches, run, *steps, seconds)
        if found.differing_step and found.is_repeatable:
            batches = f"the batches of step {found.differing_step}"
            raise _NotTheJobsError(f"{doubt}, which changes {batches}" if doubt else batches)
        if doubt and not found.is_complete:
            raise _NotTheJobsError(f"{doubt}, which its record of batches cannot check")
        if found.differing_step:
            warn(f"Step {found.differing_step} has other batches at each loading, {_UNSEEDED}")

    def _data_doubt(self, match: Match, review: Review) -> str | None:
        record, described = match.record, self._described
        assert record
        if doubt := review.doubts.get("data"):
            return doubt
        if unread := match.inputs.lacks("data", self._job.accesses()["data"]):
            return unread
        if match.verified and described.differs_in("content", record):
            return "the data"
        if record.status == "finished":
            if described.differs_in("workers", record):
                return "the loader's workers"
            if (source := review.external.get("data")) and not self._job.is_vouched_for("data"):
                return f"what it gets from {source}"
        return None

    def _spot_check_seconds(self, record: Record, review: Review) -> float:
        job = self._described.record
        assert record.evidence
        assert job.evidence
        if not self._described.is_on_platform_of(record):  # where other bits prove nothing
            return 0
        if self._described.differs_in("workers", record):
            return FULL_CHECK_SECONDS
        is_unseen = record.evidence["blind_spot"] or job.evidence["blind_spot"]
        has_other_start = record.first_loss["batch"] != job.first_loss["batch"]
        return _SPOT_CHECK_SECONDS * bool(is_unseen or has_other_start or "data" in review.external)

    def _on_all(self, method: Any, *arguments: Any) -> Any:
        return self._replay.rank_zero.call_on_all(method, *arguments)


def _intervals(directory: RunDirectory, differences: str) -> list[tuple[int, int]]:
    """Choose all steps up to the last checkpoint, or else the first and the last interval."""
    checkpoints = directory.checkpoints
    good = [step for step in checkpoints.steps() if not checkpoints.damage(step)]
    if not good:
        raise _NotTheJobsError(f"{differences}, and has no good checkpoint")
    seconds = checkpoints.read(good[-1], whole=False)["position"]["seconds"]
    if seconds < FULL_CHECK_SECONDS or len(good) == 1 or good[-2] == 1:
        return [(0, good[-1])]
    return [(0, 1), (good[-2], good[-1])]


def _seconds_of(finished: Record) -> float:
    return finished.summary.get("seconds", math.inf)


def _announce(run: str, verified: dict[str, Any]) -> None:
    if verified["complete"]:
        logger.info(f"All {verified['step']} steps came out the same, so {run} is this job's run.")
    else:
        logger.warning(partial_check(verified))


def partial_check(verified: dict[str, Any]) -> str:
    """Say which steps of a run other code has made, without this job's having repeated them."""
    first, last = verified["repeated"][-1]
    return (
        f"Steps 1 to {last} were made before a change to {', '.join(verified['changes'])}. Step 1 "
        f"and steps {first} to {last} came out the same with the change, and steps 2 to "
        f"{first - 1} were not checked. If it acts only there, start afresh with resume=False."
    )
