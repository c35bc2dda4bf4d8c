"""Recording the statistics of the layers at a bounded number of steps."""

from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from thalweg.core.checks import TooNewError
from thalweg.core.notices import warn
from thalweg.runs import layer_statistics
from thalweg.runs.layers import LayerStats, Shapes, load_layer_stats, save_layer_stats
from thalweg.runs.spacing import Spacing

# A run that fails early would otherwise have one row. The planned steps later replace these.
_EARLY = frozenset(4**power for power in range(1, 12))


class LayerRecorder:
    """Records layer statistics from the checkpoint's `step` on. Needs the run's lock.

    For each step that it `wants`, call `before_step` and then `after_step`.
    """

    def __init__(self, path: Path, spacing: Spacing, step: int) -> None:
        self._path, self._spacing = path, spacing
        self._before: list[Tensor] | None = None
        self._is_on = spacing.count > 0
        self._shapes: Shapes = {}
        stored: list[LayerStats] = []
        try:
            self._shapes, stored = load_layer_stats(path)
        except TooNewError:
            raise
        except ValueError as error:
            warn(f"{error} The statistics of the layers start afresh; training is not affected.")
            path.unlink()
        # Replaced, never changed in place, since `save` runs on another thread.
        self._rows = [row for row in stored if row.step <= step]
        self._saved = self._rows if len(self._rows) == len(stored) else stored
        self.save()

    def wants(self, step: int) -> bool:
        """Tell whether this step is to be measured."""
        is_early = step in _EARLY and self._spacing.is_in_first_gap(step)
        return self._is_on and (is_early or self._spacing.wants(step, now=step))

    def before_step(self, weights: Mapping[str, Tensor]) -> None:
        """Remember enough of the parameters to measure the step's update."""
        try:
            self._before = layer_statistics.before_update(weights)
        except (RuntimeError, TypeError) as error:
            self._disable(error)

    def after_step(
        self,
        step: int,
        weights: Mapping[str, Tensor],
        gradients: Mapping[str, Tensor | None],
        *,
        skipped: bool,
    ) -> None:
        """Record the step. A tensor in `weights` that requires no gradient counts as frozen."""
        before, self._before = None if skipped else self._before, None
        try:
            row = layer_statistics.measure(step, weights, gradients, before)
        except (RuntimeError, TypeError) as error:
            self._disable(error)
            return
        shapes = {name: tuple(tensor.shape) for name, tensor in weights.items()}
        earlier = self._rows if [*shapes] == [*self._shapes] else []
        steps, spacing = [int(m.step) for m in earlier], self._spacing
        if spacing.is_open:  # at once, so that what stays does not depend on the run's starts
            dropped = {s for s in steps if not spacing.wants(s, now=step)}
        else:
            dropped = set(spacing.surplus(steps, step))
        self._shapes = shapes
        self._rows = [*(m for m in earlier if m.step not in dropped), row]

    def save(self) -> None:
        """Write the rows so far, if there are new ones. Do it before each checkpoint."""
        if (rows := self._rows) is not self._saved:
            save_layer_stats(self._path, self._shapes, rows)
            self._saved = rows

    def _disable(self, error: Exception) -> None:
        """Stop measuring, since an operation that a tensor subclass lacks must not end the run."""
        self._is_on = False
        warn(
            f"The layers cannot be measured ({error}), so training goes on without their "
            "statistics. Pass histograms=0 to leave them out."
        )
