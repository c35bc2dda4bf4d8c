"""Making a run's batches or steps again with this job, to see whether it is the run's own."""

import math
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import count, islice
from typing import Any

from thalweg.core.batches import cpu_copy
from thalweg.core.fingerprint import fingerprint
from thalweg.data.observation import UNKNOWN
from thalweg.engine.state import Restore
from thalweg.parallel.rank_zero import RankZero
from thalweg.runs.directory import RunDirectory
from thalweg.runs.record import Record
from thalweg.runs.step_digests import digests_of, read_digests
from thalweg.training.job import Job
from thalweg.training.loop import Loop
from thalweg.training.step_reader import groups_of
from thalweg.training.user_state import UserState
from thalweg.training.whole_weights import weights_digest

_FEWEST_STEPS = 16  # of a comparison that has a time limit


@dataclass(frozen=True)
class BatchComparison:
    """The outcome of loading a run's batches again.

    Attributes:
        differing_step: The first step whose batches are not the recorded ones.
        is_repeatable: False if those batches differ even between two loadings.
        is_complete: Every step had a digest, and was compared.
    """

    differing_step: int | None = None
    is_repeatable: bool = True
    is_complete: bool = False


class Comparison:
    """Repeats a stored run's batches or steps with this job, and finds the first that differs.

    Every rank has one, and rank 0 calls its methods on all through `rank_zero`. A comparison that
    fails leaves the job as it was, ready to start a run of its own.
    """

    def __init__(self, job: Job, loop: Loop) -> None:
        self._job, self._loop = job, loop
        self.rank_zero = RankZero(job.ranks, self)

    def measure_start(self) -> dict[str, str]:
        """Measure the first batch and its loss once more."""
        return self._job.measure_start()

    def compare_batches(
        self, directory: RunDirectory, first: int, last: int, seconds: float, ends_epoch: bool
    ) -> BatchComparison:
        """Compare the batches of these steps with the record, for at most so long.

        Args:
            ends_epoch: The run has ended because no batch followed the last.
        """
        recorded = read_digests(directory.digests, 1, last)[:, 0].tolist()
        deadline, is_complete, step = time.monotonic() + seconds, True, 0
        with self._batch_digests() as digests:
            for step, (old, (_, new)) in enumerate(zip(recorded, digests, strict=False), 1):
                if step < first or UNKNOWN in (old, new):
                    is_complete &= step < first
                elif old != new:
                    break
                if step >= _FEWEST_STEPS and self._has_passed(deadline):
                    return BatchComparison(is_complete=is_complete and step == last)
            else:
                goes_on = ends_epoch and next(digests, (0, UNKNOWN))[0] > 0
                differing_step = step + 1 if step < last or goes_on else None
                return BatchComparison(differing_step, is_complete=is_complete)
        with self._batch_digests() as digests:
            _, again = next(islice(digests, step - 1, None), (0, UNKNOWN))
            return BatchComparison(step, is_repeatable=again == new)

    def compare_first_steps(self, directory: RunDirectory, last: int) -> int | None:
        """Make the steps up to this one, leaving no trace, and return the first that differs."""

        def compare(_: Restore) -> int | None:
            self._load(directory, Record.read(directory.path).fork_step)
            return self._first_differing_step(directory, last, is_result=False)

        return self._compare_and_restart(compare, keeps_variables=False)

    def compare_steps(
        self, directory: RunDirectory, intervals: list[tuple[int, int]]
    ) -> int | None:
        """Make the steps after each `start` up to its `end`, and return the first that differs.

        Args:
            intervals: Each starts at 0 or at a checkpoint. The last ends at a checkpoint.
        """

        def compare(restart: Restore) -> int | None:
            for start, end in intervals:
                if start:
                    restart()
                    self._load(directory, start)
                if step := self._first_differing_step(directory, end, is_result=False):
                    return step
            return end if self._job.ranks.any(not self._has_state_of(directory, end)) else None

        return self._compare_and_restart(compare)

    def compare_result(self, directory: RunDirectory, last: int, stored: Record) -> int | None:
        """Make all steps of a finished run, and return the first that differs."""
        job = self._job

        def compare(_: Restore) -> int | None:
            self._load(directory, stored.fork_step)
            if step := self._first_differing_step(directory, last, is_result=True):
                return step
            job.results.take(best := job.best_tracker.best)
            is_same = weights_digest(job) == (stored.weights or {})["fingerprint"]
            if job.val_key == stored.val:  # code may differ in eval mode alone
                scores = best["metrics"] if best else job.validate()
                is_same &= all(repr(stored.summary.get(k, v)) == repr(v) for k, v in scores.items())
            return None if job.ranks.broadcast(is_same) else last

        return self._compare_and_restart(compare)

    def _load(self, directory: RunDirectory, step: int) -> None:
        if step:
            self._loop.load(directory.checkpoints, step)
            self._loop.reader.next_digest = digests_of(directory.digests, step + 1).batches

    def _first_differing_step(
        self, directory: RunDirectory, end: int, *, is_result: bool
    ) -> int | None:
        """Go on to step `end`. For a result, the job must end there, and the metrics count too."""
        job, loop, start = self._job, self._loop, self._job.engine.steps
        # Not the batches: they may hold things, such as paths, that reach no weight.
        columns = slice(1, 3 if is_result else 2)
        recorded = iter(read_digests(directory.digests, start + 1, end)[:, columns].tolist())
        with closing(loop.run_again(lambda step: step == end)) as results:
            for result in results:
                if not job.ranks.broadcast([*loop.digests][columns] == next(recorded, None)):
                    return result.step
                if result.step == end and not is_result:
                    return None
        return None if job.engine.steps == end else job.engine.steps + 1

    def _has_state_of(self, directory: RunDirectory, step: int) -> bool:
        """Tell whether the job's present state equals that of this step's checkpoint."""
        job, loop = self._job, self._loop
        stored = directory.checkpoints.read(step, job.ranks, whole=not job.shards)
        if job.shards:
            stored = job.engine.state.map_rows(job.shards.own_rows, stored)
        if job.follows_val and stored["position"]["validated_step"] == step:
            loop.validate()
        present = job.engine.state.state_dict()
        has_stored_best = job.ranks.is_rank_zero or bool(job.shards)
        parts = ["model", "optimizer", "updates", *["steering"] * has_stored_best]
        parts += {"ema", "schedule", "callbacks"} & stored.keys() & present.keys()
        return all(_digest(stored[part]) == _digest(present[part]) for part in parts)

    def _compare_and_restart(
        self, compare: Callable[[Restore], int | None], *, keeps_variables: bool = True
    ) -> int | None:
        """Run a comparison of steps, which gets the engine's restart, and go back to step 0.

        Args:
            keeps_variables: If no step differs, leave the loss's variables as the steps have left
                them. No checkpoint holds them, and the run goes on from those values.
        """
        job, agrees = self._job, False
        restart = job.engine.restart_point()
        restore_variables = job.back_up_variables(for_steps=True)
        restore_data = UserState(job.objects_of("data")[0]).backup()
        try:
            step = compare(restart)
            agrees = step is None
            return step
        finally:
            (restore_data if agrees and keeps_variables else restore_variables)()
            restart()
            job.source.rewind()
            self._loop.reader.next_digest = UNKNOWN

    @contextmanager
    def _batch_digests(self) -> Iterator[Iterator[tuple[int, int]]]:
        source, restore = self._job.source, self._job.back_up_variables()
        try:
            with closing(self._load_epochs()) as digests:
                yield digests
        finally:
            source.close()
            restore()
            source.load_state_dict(None)
            source.rewind()

    def _load_epochs(self) -> Generator[tuple[int, int]]:
        """Yield each step's place in its epoch, and the digest of its batches."""
        job = self._job
        for epoch in islice(count(), job.recipe.epochs):
            with closing(groups_of(job.source, epoch, 0, job.recipe.accumulate)) as groups:
                yield from enumerate(group.digest for group in groups)

    def _has_passed(self, deadline: float) -> bool:
        return deadline < math.inf and self._job.ranks.broadcast(time.monotonic() > deadline)


def _digest(state: Any) -> str:
    """Digest a part of the state by its values, whether it is live or has been read from a file."""
    return fingerprint(_sorted(cpu_copy(state)), "state").digest


def _sorted(state: Any) -> Any:
    if isinstance(state, dict):
        return [(repr(key), _sorted(state[key])) for key in sorted(state, key=repr)]
    return [*map(_sorted, state)] if isinstance(state, list | tuple) else state
