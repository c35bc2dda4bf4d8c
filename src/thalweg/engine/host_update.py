"""The host's part in a step: reading its numbers, and making an update that the device has not."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch import nn

from thalweg.core.batches import clone
from thalweg.core.norms import all_finite
from thalweg.core.scores import weighted_means
from thalweg.engine.attempt import Attempt
from thalweg.engine.boost.adasum import Nodes
from thalweg.engine.clipping import Clip, apply_clip
from thalweg.engine.line_search import search
from thalweg.engine.nonfinite import explain, from_gradients
from thalweg.engine.result import Overflow
from thalweg.engine.state import Scope
from thalweg.engine.step import SQUARE_OVERFLOWS, Step
from thalweg.engine.strategies.base import Components, Strategy


@dataclass
class Outcome:
    """What has become of a step.

    Attributes:
        means: The loss and the metrics.
        weight: The sum of its batches' weights. At 0 there is nothing to learn from.
        is_finite: Whether the loss, the gradient and the running statistics are all finite.
    """

    means: dict[str, float]
    weight: float
    grad_norm: float
    is_finite: bool
    overflow: Overflow | None = None
    rolled_back_to: int | None = None

    @property
    def loss(self) -> float:
        return self.means["loss"]


@dataclass(frozen=True)
class HostUpdate:
    """Reads a step, and updates from the host. All ranks call it together, and agree."""

    model: nn.Module
    strategy: Strategy
    components: Components
    step: Step
    clip: Clip | None
    nodes: Nodes | None

    def read(self, attempt: Attempt) -> Outcome:
        """Wait for a step's numbers."""
        try:
            scores = attempt.numbers.scores()
        except ValueError:
            attempt.start.restore()
            raise
        means, (grad_norm, is_finite) = weighted_means(scores), self._gradient_norm(attempt)
        weight = sum(weight for _, weight in scores)
        is_finite &= math.isfinite(means["loss"])
        return Outcome(means, weight, grad_norm if weight else 0.0, is_finite)

    def apply(self, attempt: Attempt, outcome: Outcome) -> Overflow | None:
        """Clip and update. If the step is not finite, or becomes so, undo it and say where."""
        if not outcome.is_finite:
            return explain(self.model, self.strategy, attempt.batches, attempt.start, outcome.loss)
        optimizers, state = self.components.optimizers, self.components.state
        ranks = self.strategy.ranks
        if self.clip:
            apply_clip(self.clip, self.strategy.gradients(), outcome.grad_norm)
        optimizers.set_lr(attempt.lr)
        update: Callable[[], None] = optimizers.step
        if optimizers.searches:
            closure = self.strategy, attempt.batches, attempt.start, outcome.loss
            update = partial(search, optimizers.members[0], *closure)
        # Finite gradients can still spoil the weights: by a search, or as their squares overflow.
        risky = optimizers.searches or not (self.clip or outcome.grad_norm < SQUARE_OVERFLOWS)
        risky |= optimizers.computes_in_float16
        if self.nodes:
            update = partial(self.nodes.step, optimizers.parameters, update)
            risky = ranks.any(risky)
        before = clone(state.state_dict(Scope.ROLLBACK)) if risky else None
        update()
        if before and ranks.any(not optimizers.are_finite()):
            state.load_state_dict(before, Scope.ROLLBACK)
            attempt.start.restore()
            found = Overflow("loss", None) if optimizers.searches else from_gradients(self.model)
            return ranks.broadcast(found)
        return None

    def _gradient_norm(self, attempt: Attempt) -> tuple[float, bool]:
        """Return the norm, and whether the gradient and the running statistics are finite."""
        norms, ranks = attempt.norms, self.strategy.ranks
        finite = all(map(math.isfinite, norms))
        if self.nodes:  # each has a gradient of its own, and all must take the same path
            finite = not ranks.any(not finite)
        if finite:
            return norms[0], True
        grads = self.strategy.gradients()
        if ranks.any(not all_finite([*grads, *self.step.statistics()])):
            return norms[0], False
        return self.strategy.wide_norm(grads), True  # only the squares overflowed
