"""Putting the tensors that do not change into a run's base."""

from collections.abc import Callable
from typing import Any

from torch import nn

from thalweg.runs.constant_tensors import UnchangedTensors, presumed_constant, referable_tensors
from thalweg.runs.directory import RunDirectory
from thalweg.runs.snapshots import snapshot_of
from thalweg.runs.writer import BackgroundWriter
from thalweg.weights import references

_REVIEW_STEPS = (4, 64)  # the second is for a run whose first steps are skipped
_FEWEST_UPDATES = 3  # a layer before one that starts at zero does not move in the first


class BaseRecorder:
    """Serves one start of a run, from its checkpoint's `step` on. Needs the run's lock.

    Only initial values enter the base, so the job can always make a lost one again.

    Args:
        model: Returns the model with its present weights.
    """

    def __init__(
        self,
        directory: RunDirectory,
        writer: BackgroundWriter,
        model: Callable[[], nn.Module],
        step: int,
    ) -> None:
        self._directory, self._writer, self._model = directory, writer, model
        self._watched: UnchangedTensors | None = None
        if step == 0:
            constant = presumed_constant(initial := model())
            directory.base.add(constant.values())
            others = {n: t for n, t in referable_tensors(initial).items() if n not in constant}
            self._watched = UnchangedTensors(others)

    def snapshot(self, step: int) -> dict[str, Any]:
        """Return what the snapshot of the present weights stores."""
        weights = dict(snapshot_of(self._model()))
        # One that is about to train stays in the file, even if it starts equal to a frozen one.
        idle = {name: t for name, t in weights.items() if step or not t.requires_grad}
        return weights | dict(self._directory.base.refer(idle))

    def wants(self, step: int) -> bool:
        """Tell whether the weights may be looked at after this step."""
        return bool(self._watched) and step in _REVIEW_STEPS

    def after_step(self, step: int, updates: int) -> None:
        """Add what the first updates have left as it was, and take it out of the snapshots."""
        if self._watched is None or not self.wants(step) or updates < _FEWEST_UPDATES:
            return
        unchanged, self._watched = self._watched.in_model(self._model()), None
        if unchanged:
            self._writer.wait()
            base = self._directory.base
            base.add(unchanged.values())
            self._directory.snapshots.rewrite(lambda path: base.refer(references.load(path)))
