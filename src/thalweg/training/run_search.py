"""Finding the job's run among all under a root, and claiming it."""

import platform
from contextlib import ExitStack, suppress
from pathlib import Path

from thalweg.core.notices import logger
from thalweg.runs import changes, lookup, remote
from thalweg.runs.directory import RunDirectory
from thalweg.runs.errors import RunBusyError
from thalweg.runs.inputs import READERS
from thalweg.runs.record import Record
from thalweg.training.claim import Claim, Claimant, OvertakenError
from thalweg.training.comparison import Comparison
from thalweg.training.description import Description
from thalweg.training.examination import Examination, Match, OtherJobError, is_short
from thalweg.training.job import Job
from thalweg.training.loop import Loop
from thalweg.training.options import FitOptions

_MOST_REPLAYED = 3  # runs of other code, for one start


class RunSearch:
    """Finds the job's run or a folder for it. Rank 0 searches, and the others join its checks.

    Attributes:
        claimed: On rank 0, the claim to train the run that `open` has returned, if it needs that.
    """

    def __init__(self, job: Job, loop: Loop, described: Description, options: FitOptions) -> None:
        self._job, self._described, self._options = job, described, options
        self._comparison = Comparison(job, loop)
        self._match = Match(options.root)
        self._has_other_machines = job.ranks.differ_in((platform.node(), str(options.root)), "root")
        self._refusals: dict[Path, str] = {}
        self.claimed: Claim | None = None

    def open(self, held: ExitStack, *, may_start: bool) -> tuple[RunDirectory, bool] | None:
        """Return the run's folder, and whether its result is in the model. `held` gets the lock.

        Args:
            may_start: If false, return None in place of a run that has kept no step.
        """
        while True:
            if not may_start and self._options.resume is False:
                return None
            if not self._comparison.rank_zero.run(self._find) and not may_start:
                return None
            # Two machines may pick the same folder for a fresh run.
            with suppress(OvertakenError, *[RunBusyError] * (self._options.resume is False)):
                return self._job.rank_zero.run(lambda: self._claim(held))

    def _find(self) -> bool:
        """Find the folder, and tell whether its run has kept a step."""
        root, resume = self._options.root, self._options.resume
        if isinstance(resume, Path):
            self._match = self._examination(resume, Record.read(resume)).accept()
        elif resume:
            self._match = self._own_run()
        else:
            lookup.check_root(root)
            self._match = Match(lookup.make_fresh(root, self._described.record))
        return self._match.step > 0

    def _own_run(self) -> Match:
        """Return the job's run that was started last, or else a folder for a new one."""
        root, described = self._options.root, self._described
        own, others = lookup.candidates(root, described.record, described.format_1)
        others = [run for run in others if self._is_worth_replaying(*run)][:_MOST_REPLAYED]
        for folder, record in own + others:
            try:
                return self._examination(folder, record).verify()
            except OtherJobError as refusal:
                self._refusals[folder] = str(refusal)
        return Match(lookup.new_folder(root, described.record, self._refusals))

    def _is_worth_replaying(self, folder: Path, record: Record) -> bool:
        directory, own, old = RunDirectory(folder), self._described.evidence, record.evidence
        if record.status != "finished":
            if not directory.checkpoints.steps():
                return False
            remote.wait_out_lease(folder)
            return directory.is_abandoned()
        # Checking takes as long as training, so edited code gets a run of its own. But a script
        # whose outputs are named anew at each start must not make a new one each time.
        is_unedited = old is not None and old.sources == own.sources
        has_version = any(map(self._job.is_vouched_for, READERS))  # which the user may have raised
        return is_unedited and is_short(record) and not has_version

    def _examination(self, folder: Path, record: Record) -> Examination:
        remote.fetch_records(folder)
        if self._has_other_machines:  # which can read only what the store has
            RunDirectory(folder).store_steps()
        return Examination(self._job, self._comparison, self._described, folder, record)

    def _claim(self, held: ExitStack) -> tuple[RunDirectory, bool]:
        self.claimed = held.enter_context(Claimant(self._job, self._described, self._match).claim())
        if self.claimed and self.claimed.is_new:
            self._announce(self._match.folder)
        return RunDirectory(self._match.folder), self.claimed is None

    def _announce(self, folder: Path) -> None:
        options, job = self._options, self._described.record
        if options.resume is False:
            logger.info(f"New run {remote.shown(folder)}, since a fresh one was asked for.")
        else:
            model = {"instance": options.is_instance, "unseeded": options.is_unseeded}
            changes.announce(folder, job, self._refusals, **model)
