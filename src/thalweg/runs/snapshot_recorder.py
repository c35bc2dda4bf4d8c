"""Taking the snapshots that a plan calls for, and saying which named ones there will not be."""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

from thalweg.core.checks import TooNewError
from thalweg.core.notices import logger, warn
from thalweg.runs.constant_tensors import bytes_in
from thalweg.runs.snapshots import SnapshotFiles, SnapshotPlan
from thalweg.runs.writer import BackgroundWriter

_MOST_LISTED = 5


class SnapshotRecorder:
    """Serves one start of a run, from its checkpoint's `step` on. Needs the run's lock.

    Args:
        weights: Given the present step, returns its weights or references to them. It is called
            only when they are to be stored.
    """

    def __init__(
        self,
        files: SnapshotFiles,
        plan: SnapshotPlan,
        writer: BackgroundWriter,
        weights: Callable[[int], Mapping[str, Any]],
        step: int,
    ) -> None:
        self._files, self._plan, self._writer, self._weights = files, plan, writer, weights
        self._steps, self._epochs = set(plan.steps), set(plan.epochs)
        self._taken: int | None = None

        files.truncate(step)
        stored = set(files.paths())
        plan.make_room(files.largest())
        try:
            # Those that were cut back are among them, and so will be taken again.
            self._named = files.named()
        except TooNewError:
            raise
        except ValueError as error:
            warn(f"{error} All the run's present snapshots now count as named ones.")
            files.protect(stored)
            self._named = set(stored)
        if late := (self._steps & stored) - self._named:
            self._protect(late)
        if plan.shortfall:
            logger.info(plan.shortfall)
        if 0 < plan.even.count < len(stored - self._named):
            logger.info(
                f"The run's snapshots will be thinned to {plan.even.count}, as snapshots= asks."
            )

    def give_up(self, reason: str, steps: Collection[int], epochs: Collection[int] = ()) -> None:
        """Warn that these named snapshots will be missing, and expect them no longer."""
        if steps or epochs:
            warn(f"No snapshot of {listed(steps, epochs)} is taken: {reason}.")
        self._steps.difference_update(steps)
        self._epochs.difference_update(epochs)

    def rule_out(self, step: int, epoch: int, last_step: float, last_epoch: float) -> None:
        """Give up what lies behind the present `step` and `epoch`, or beyond the last ones."""
        passed = {s for s in self._steps - self._named if s < step}
        # A checkpoint does not say where earlier epochs ended, but only named ones were protected.
        ended = {e for e in self._epochs if e < epoch}
        if len(self._named - self._steps) >= len(ended):
            self._epochs -= ended
        self.give_up(f"the run resumes at step {step}", passed, ended & self._epochs)
        beyond = {s for s in self._steps if s > last_step}
        self.give_up("the recipe ends before", beyond, {e for e in self._epochs if e > last_epoch})

    def wants(self, step: int) -> bool:
        """Tell whether this step is to have a snapshot."""
        return step in self._steps or step in self._named or self._plan.even.wants(step, now=step)

    def after_step(self, step: int) -> None:
        """Start writing the snapshot of this step, if it is to have one."""
        if step in self._steps or step in self._named:
            self._take_named(step)
        elif self._plan.even.wants(step, now=step):
            self._take(step)

    def after_epoch(self, epoch: int, step: int) -> None:
        """Start writing the snapshot of this epoch's end, if it is named and has none yet."""
        if epoch in self._epochs:
            self._epochs.remove(epoch)
            self._take_named(step)

    def finish(self, step: int) -> None:
        """Start writing the last weights."""
        if self._plan.even.count:
            self._take(step)
        self.give_up(f"the run ended at step {step}", self._steps - self._named, [*self._epochs])

    def _take_named(self, step: int) -> None:
        if step not in self._named:
            self._protect({step})
        self._take(step)

    def _protect(self, steps: set[int]) -> None:
        self._named = self._named | steps  # a new set, since a write may be reading the old
        self._writer.submit(self._files.protect, self._named)

    def _take(self, step: int) -> None:
        if step == self._taken:
            return
        self._taken, weights = step, self._weights(step)
        # Stored even if the new spacing passes over it, so that a resumed run learns its size.
        self._plan.make_room(bytes_in(weights.values()))
        if self._plan.even.count or step in self._named:
            save = partial(self._files.save, step, self._plan.even, self._named)
            self._writer.submit(save, weights)


def listed(steps: Collection[int], epochs: Collection[int] = ()) -> str:
    """Name a few steps and epochs, as in "step 5, 9 or epoch 2"."""

    def some(kind: str, numbers: Collection[int]) -> str:
        shown = ", ".join(map(str, sorted(numbers)[:_MOST_LISTED]))
        return f"{kind} {shown}{' and later' * (len(numbers) > _MOST_LISTED)}"

    kinds = {"step": steps, "epoch": epochs}
    return " or ".join(some(kind, numbers) for kind, numbers in kinds.items() if numbers)
