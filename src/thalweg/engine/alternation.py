"""A step of several losses, each of which updates one child of the model in its turn."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from thalweg.core import models
from thalweg.core.scores import summed
from thalweg.engine.attempt import Attempt, untouched_copy
from thalweg.engine.host_update import HostUpdate, Outcome
from thalweg.engine.state import Restore
from thalweg.engine.strategies.base import NoGradientError


def take_turns(
    host: HostUpdate,
    launch: Callable[[Sequence[Any], str], Attempt],
    batches: Sequence[Any],
    undo: list[Restore],
) -> tuple[Attempt, Outcome]:
    """Make each child's update in order, up to the first that overflows.

    Args:
        launch: Computes the gradient of a child's loss.
        undo: For each update, a function that takes it back is appended to this.

    Returns:
        The last attempt, and the outcome of all. Each child has its own loss's gradient in place.
    """
    model, optimizers = host.model, host.components.optimizers
    children, device = host.components.objective.children, models.device_of(model)
    outcomes: dict[str, Outcome] = {}
    gradients: dict[Tensor, Tensor] = {}
    for child in children:
        own = batches if child == children[-1] else untouched_copy(batches, device)
        outcome = host.read(attempt := launch(own, child))
        if not outcome.weight:
            attempt.start.restore()
            continue
        outcomes[child] = outcome
        if optimizers.active_parameters and not host.strategy.gradients():
            raise not_reached(child)
        undo.append(optimizers.backup())
        outcome.overflow = host.apply(attempt, outcome)
        if outcome.overflow:
            break
        gradients |= {p: p.grad for p in optimizers.active_parameters if p.grad is not None}
    for parameter in model.parameters():
        parameter.grad = gradients.get(parameter)
    return attempt, Outcome(
        summed({child: one.means for child, one in outcomes.items()}),
        max((one.weight for one in outcomes.values()), default=0.0),
        math.hypot(*(one.grad_norm for one in outcomes.values())),
        all(one.is_finite for one in outcomes.values()),
        outcome.overflow,
    )


def not_reached(child: str) -> NoGradientError:
    """Return the error for a loss that gives its child no gradient."""
    return NoGradientError(
        f"The loss of {child!r} does not depend on that child's trainable parameters. Check the "
        "order of the dict's keys and values, and where it calls .detach(). To leave a child out "
        'of a step, return {"loss": 0.0, "weight": 0}.'
    )
