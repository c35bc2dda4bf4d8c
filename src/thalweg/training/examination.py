"""Deciding whether one stored run is the job's own, from what it has read and made."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from thalweg.core.notices import logger, warn
from thalweg.runs import changes, identity, lookup
from thalweg.runs.directory import RunDirectory
from thalweg.runs.evidence import Evidence, Verification
from thalweg.runs.inputs import READERS, Inputs, Review
from thalweg.runs.record import Record, now
from thalweg.training.comparison import Comparison
from thalweg.training.description import Description
from thalweg.training.job import Job
from thalweg.training.user_state import UserState

T = TypeVar("T")

FULL_CHECK_SECONDS = 60.0
_SPOT_CHECK_SECONDS = 1.0

_UNSEEDED = (
    "so the data, model or loss has randomness that Thalweg cannot seed (a clock, or "
    "`default_rng()` without a seed). The job's run is used, but a resumed run will not repeat its "
    "bits."
)


class OtherJobError(Exception):
    """The run is another job's. The message completes "It differs from the run in"."""


@dataclass
class Match:
    """The folder for a job, and what was found out about the run in it.

    Attributes:
        record: The run as it was examined. None for a new one.
        step: The last step that the run had kept by then.
        inputs: The files and other inputs that the run has read, in their present state.
        verification: The outcome of making its steps again, if that was needed.
        has_other_val: The files of the validation data have changed.
        changes: How the job differs from a run that the user has named, by fingerprint part.
    """

    folder: Path
    record: Record | None = None
    step: int = 0
    inputs: Inputs = field(default_factory=Inputs)
    verification: Verification | None = None
    has_other_val: bool = False
    changes: dict[str, str] = field(default_factory=dict)


class Examination:
    """Checks one stored run against the job, the cheapest checks first.

    For rank 0, within `comparison.rank_zero.run`.
    """

    def __init__(
        self, job: Job, comparison: Comparison, described: Description, folder: Path, record: Record
    ) -> None:
        self._job, self._comparison, self._described = job, comparison, described
        self._directory, self._stored = RunDirectory(folder), record
        self._own, self._is_finished = described.as_for(record), record.status == "finished"
        self._match = Match(folder, record, self._directory.last_step(record))

    def verify(self) -> Match:
        """Return the run as the job's own, or raise `OtherJobError`."""
        match, stored = self._match, self._stored
        parent = self._own.parent
        if parent and stored.parent and parent.losses not in ("", stored.parent.losses):
            raise OtherJobError("the steps of its parent")
        # A notebook's model may hold the run's own later weights, with which no step repeats.
        has_moved = stored.fingerprint[identity.WEIGHTS] != self._own.fingerprint[identity.WEIGHTS]
        evidence = stored.evidence if match.step else None
        review = self._review_inputs(evidence) if evidence else Review()
        if review.changed:
            raise OtherJobError(review.changed)
        is_repeatable = has_moved or self._check_first_loss()
        if evidence is None:
            return match

        if code := self._code_differences(evidence, review, has_moved):
            if has_moved:
                raise OtherJobError(", ".join(code))
            match.verification = self._check_steps(code)
        if not (match.verification and match.verification.is_complete):
            self._check_data(evidence, review, is_repeatable)
        if match.verification and match.verification.is_complete:
            run = match.folder.name
            logger.info(
                f"Each of its {match.step} steps came out the same, so {run} is this job's."
            )
        elif match.verification:
            logger.warning(match.verification.caveat())
        return match

    def accept(self) -> Match:
        """Return a run that the job is told to continue, with all that the job differs in."""
        match, own = self._match, self._described.evidence
        match.changes = changes.between(self._stored, self._own)
        if evidence := self._stored.evidence:
            review = self._review_inputs(evidence, thorough=True)
            names = [review.changed, review.doubts.get("data"), review.doubts.get("step")]
            names += ["hooks"] * (evidence.hooks != own.hooks)
            names += ["the loader's workers"] * (evidence.workers != own.workers)
            match.changes |= {name: name for name in names if name}
        return match

    def _review_inputs(self, evidence: Evidence, *, thorough: bool = False) -> Review:
        path = self._directory.inputs
        if (inputs := Inputs.read(path, evidence.inputs_size)) is None:
            lost = f"its inputs, as {path} is missing or damaged"
            review = Review(doubts=dict.fromkeys(READERS, lost))
        else:
            old, new = evidence.mapped, self._described.evidence.mapped
            moved = {a: b for who in new for a, b in zip(old[who], new[who], strict=False)}
            accesses = self._job.accesses().values()
            outputs = [name for own in accesses for kind, name in own if kind == "written"]
            review = inputs.review(moved, outputs, thorough=thorough, is_final=self._is_finished)
            self._match.inputs = inputs
        is_external = "val" in review.external and not self._job.is_vouched_for("val")
        self._match.has_other_val = "val" in review.doubts or is_external
        return review

    def _check_first_loss(self) -> bool:
        """Raise if the first loss is not the run's. Return False if it varies by itself."""
        if lookup.first_losses_agree(self._stored.first_loss, self._own):
            return True
        if lookup.first_losses_agree(self._on_all(self._comparison.measure_start), self._own):
            losses = lookup.first_losses(self._stored, self._own)
            raise OtherJobError(f"{losses}, though not in its fingerprint")
        warn(f"The first batch's loss changes each time that it is measured, {_UNSEEDED}")
        return False

    def _code_differences(self, evidence: Evidence, review: Review, has_moved: bool) -> list[str]:
        """Name the differences that are harmless only if the run's steps come out the same."""
        differing = identity.differences(self._stored.fingerprint, self._own.fingerprint)
        names = [name for name in differing if name != identity.WEIGHTS]
        hooks = self._described.evidence.hooks
        if hooks != evidence.hooks and not (has_moved and hooks == evidence.hooks_at_stop):
            names.append("hooks")
        if doubt := review.doubts.get("step"):
            names.append(doubt)
        source = review.external.get("step")
        if source and self._is_finished and not self._job.is_vouched_for("step"):
            names.append(f"what it gets from {source}")
        return names

    def _check_steps(self, differences: list[str]) -> Verification:
        run, listed = self._match.folder, ", ".join(differences)
        if self._is_finished and not is_short(self._stored):
            raise OtherJobError(
                f"{listed}. Only training again can show whether that matters. If you know that it "
                f"does not, pass resume={run.name!r}"
            )
        if self._job.user_state().has_iterator:
            raise OtherJobError(f"{listed}, and a check would use up an iterator that it holds")
        if not self._can_start_again():
            raise OtherJobError(f"{listed}, and the checkpoint that it was forked from is gone")
        first = self._stored.fork_step
        intervals = [(first, self._match.step)] if self._is_finished else self._intervals(listed)
        # Every validation has steered the run, so two intervals cannot clear other val data. If
        # the dataset differs too, val may differ only by sharing its edited class.
        if len(intervals) > 1 and "val" in differences and "dataset" not in differences:
            raise OtherJobError(listed)
        logger.info(f"Making steps of {run.name} again, since the job differs from it in {listed}.")
        if self._is_finished:
            step = self._on_all(
                self._comparison.compare_result, self._directory, self._match.step, self._stored
            )
        else:
            step = self._on_all(self._comparison.compare_steps, self._directory, intervals)
        if step:
            raise OtherJobError(f"{listed}, and step {step} comes out otherwise")
        # The steps before a fork's first are its parent's, whatever its own code is.
        repeated = [[1 if start == first else start + 1, end] for start, end in intervals]
        return Verification(
            time=now(), changes=differences, step=repeated[-1][1], repeated=repeated
        )

    def _intervals(self, differences: str) -> list[tuple[int, int]]:
        """Choose all steps up to the last checkpoint, or else the first and the last interval."""
        checkpoints = self._directory.checkpoints
        good = [step for step in checkpoints.steps() if not checkpoints.damage(step)]
        if not good:
            raise OtherJobError(f"{differences}, and that run has no good checkpoint")
        seconds = checkpoints.read(good[-1], whole=False)["position"]["seconds"]
        first = self._stored.fork_step
        if seconds < FULL_CHECK_SECONDS or len(good) == 1 or good[-2] <= first + 1:
            return [(first, good[-1])]
        return [(first, first + 1), (good[-2], good[-1])]

    def _can_start_again(self) -> bool:
        return not (step := self._stored.fork_step) or not self._directory.checkpoints.damage(step)

    def _check_data(self, evidence: Evidence, review: Review, is_repeatable: bool) -> None:
        if doubt := self._data_doubt(evidence, review):
            logger.info(
                f"Loading the batches of {self._match.folder.name} again, to check {doubt}."
            )
            self._check_batches(evidence, math.inf, doubt)
        elif is_repeatable and (seconds := self._spot_check_seconds(evidence, review)):
            self._check_batches(evidence, seconds)

    def _data_doubt(self, evidence: Evidence, review: Review) -> str | None:
        """Name a difference that is harmless only if all of the run's batches come out the same."""
        own, match = self._described.evidence, self._match
        observed = self._job.accesses()["data"]
        if doubt := review.doubts.get("data") or match.inputs.lacks("data", observed):
            return doubt
        if match.verification and evidence.content != own.content:
            return "the data"
        if self._is_finished and evidence.workers != own.workers:
            return "the loader's workers"
        source = review.external.get("data")
        if source and self._is_finished and not self._job.is_vouched_for("data"):
            return f"what it gets from {source}"
        return None

    def _spot_check_seconds(self, evidence: Evidence, review: Review) -> float:
        """Return for how long to load batches again, where nothing is known to have changed."""
        own = self._described.evidence
        if not self._described.is_on_platform_of(self._stored):  # other bits would prove nothing
            return 0
        if evidence.workers != own.workers:
            return FULL_CHECK_SECONDS
        is_unseen = evidence.blind_spot or own.blind_spot or "data" in review.external
        has_other_start = self._stored.first_loss["batch"] != self._own.first_loss["batch"]
        return _SPOT_CHECK_SECONDS if is_unseen or has_other_start else 0

    def _check_batches(self, evidence: Evidence, seconds: float, doubt: str | None = None) -> None:
        steps = evidence.since + 1, self._match.step
        run, recipe = self._directory, self._job.recipe
        ran_out = self._is_finished and not self._stored.stop_reason
        ends_epoch = ran_out and self._match.step != recipe.steps
        found = self._on_all(self._comparison.compare_batches, run, *steps, seconds, ends_epoch)
        if found.differing_step and found.is_repeatable and self._do_steps_reach_data():
            if doubt:
                self._match.verification = self._check_steps([doubt])
                return
            compare, last = self._comparison.compare_first_steps, found.differing_step
            can_check = last <= self._match.step and self._can_start_again()
            if can_check and not self._on_all(compare, run, last):
                return
        if found.differing_step and found.is_repeatable:
            batches = f"the batches of step {found.differing_step}"
            raise OtherJobError(f"{doubt}, which changes {batches}" if doubt else batches)
        if doubt and not found.is_complete:
            raise OtherJobError(f"{doubt}, which its record of batches cannot check")
        if found.differing_step:
            warn(f"Step {found.differing_step} has other batches at each loading, {_UNSEEDED}")

    def _do_steps_reach_data(self) -> bool:
        """Tell whether batches may depend on earlier steps, as in a curriculum."""
        job = self._job
        data = UserState(job.objects_of("data")[0])
        return any(map(data.is_reached_by, job.step_code))

    def _on_all(self, method: Callable[..., T], *arguments: Any) -> T:
        return self._comparison.rank_zero.call_on_all(method, *arguments)


def is_short(finished: Record) -> bool:
    """Tell whether making all of a run's steps again is quick enough for a check."""
    return finished.summary.get("seconds", math.inf) < FULL_CHECK_SECONDS
