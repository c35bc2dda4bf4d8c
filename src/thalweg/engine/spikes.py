"""Rolling back when the loss jumps far above its recent level."""

import math
import statistics
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from thalweg.core.batches import cpu_copy
from thalweg.core.checks import check_int, check_positive
from thalweg.core.settings import Settings
from thalweg.engine.result import Overflow
from thalweg.engine.state import RowFunction, StateRegistry

_FEWEST = 10  # losses from which a median is taken
_STUCK = 3  # non-finite losses in a row that count as a spike


@dataclass(frozen=True, kw_only=True)
class SpikeGuard(Settings):
    """On a spike, go back to the last good state and pass over the batches since then.

    A spike is a loss that exceeds the recent median by `factor` times the median's size, and by
    `factor` times as much as any recent loss did. So is the third non-finite loss in a row, unless
    the input was to blame.

    Args:
        window: How many recent losses to compare with. The first ten steps are never spikes.
        every: Updates between copies of the good state, which is kept in the CPU's memory.
        max_rollbacks: One spike more than this raises an error. `window` ordinary steps in a row
            reset the count.
    """

    factor: float = 3.0
    window: int = 100
    every: int = 20
    max_rollbacks: int = 5

    def __post_init__(self) -> None:
        self._set(
            factor=check_positive("factor", self.factor),
            window=check_int("window", self.window, least=_FEWEST),
            every=check_int("every", self.every, least=1),
            max_rollbacks=check_int("max_rollbacks", self.max_rollbacks, least=1),
        )


class SpikeDetector:
    """The recent losses, and a copy of the last state that gave an ordinary one."""

    def __init__(self, guard: SpikeGuard) -> None:
        self._guard = guard
        self._losses: list[float] = []
        self._rollbacks = 0
        self._calm = 0  # ordinary steps since the last rollback
        self._good: dict[str, Any] = {}

    def is_spike(self, loss: float) -> bool:
        """Tell whether this loss is far above the recent ones."""
        if len(self._losses) < _FEWEST or not math.isfinite(loss):
            return False
        level = statistics.median(self._losses)
        usual = max(abs(level), max(self._losses) - level)
        return loss - level > self._guard.factor * usual > 0

    def is_stuck(self, overflow: Overflow, in_a_row: int) -> bool:
        """Tell whether overflows come from the weights, which no skipping will mend."""
        return bool(self._good) and in_a_row >= _STUCK and overflow.phase in ("forward", "loss")

    def wants_copy(self, updates: int) -> bool:
        """Tell whether the state after this many updates should be kept, if it proves good."""
        return updates % self._guard.every == 0 or not self._good  # a fork may start with none

    def accept(self, loss: float, copy: dict[str, Any] | None) -> None:
        """Note an ordinary loss, and perhaps the state that gave it."""
        if copy is not None:
            self._good = copy
        self._losses = [*self._losses, loss][-self._guard.window :]
        self._calm += 1
        if self._calm >= self._guard.window:
            self._rollbacks = 0

    def roll_back(self, step: int, loss: float) -> dict[str, Any]:
        """Return the last good state, or raise if there have been too many spikes."""
        if self._rollbacks >= self._guard.max_rollbacks:
            raise FloatingPointError(
                f"The loss spiked to {loss:.4g} at step {step}, from about "
                f"{statistics.median(self._losses):.4g}, after {self._rollbacks} rollbacks. Lower "
                "lr, check the data, or raise SpikeGuard's factor or max_rollbacks."
            )
        self._rollbacks, self._calm = self._rollbacks + 1, 0
        return self._good

    def state_dict(self) -> dict[str, Any]:
        return {
            "losses": self._losses,
            "rollbacks": self._rollbacks,
            "calm": self._calm,
            "good": self._good,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._losses, self._rollbacks = list(state["losses"]), state["rollbacks"]
        self._calm, self._good = state["calm"], cpu_copy(state["good"])

    def map_rows(self, function: RowFunction, state: Any, registry: StateRegistry) -> Any:
        return state | {"good": registry.map_rows(function, state["good"])}
