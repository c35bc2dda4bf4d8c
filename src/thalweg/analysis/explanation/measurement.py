"""The loss and the gradient that any batches give in a job's present state."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from thalweg.analysis.explanation.baseline import Measure
from thalweg.core import models
from thalweg.core.norms import gradients_of, wide_norm
from thalweg.training.job import Job


@dataclass(frozen=True)
class Measurement:
    """What a step on some batches would report. Infinite stands for any value that is not finite.

    Attributes:
        layers: The norm of each layer's gradient, if that was asked for.
    """

    loss: float
    grad_norm: float
    layers: dict[str, float]

    def of(self, measure: Measure) -> float:
        return self.loss if measure == "loss" else self.grad_norm


def measured(job: Job, batches: Sequence[Any], *, layers: bool = False) -> Measurement:
    """Make the next step's passes, on all ranks together, and no update."""
    loss, squares, by_layer = 0.0, 0.0, defaultdict[str, float](float)
    for outcome in job.engine.passes(batches):
        if outcome.weight:
            loss += outcome.loss if math.isfinite(outcome.loss) else math.inf
            squares += outcome.grad_norm**2 if outcome.is_finite else math.inf
        if layers:
            job.collect(gradients=True)
            for name, parameter in models.parameters_of(job.model).items():
                if grads := gradients_of([parameter]):
                    by_layer[_layer_of(name)] += wide_norm(grads) ** 2
    return Measurement(loss, math.sqrt(squares), {n: math.sqrt(v) for n, v in by_layer.items()})


def relative_changes(job: Job, old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, float]:
    """Return by layer how far the weights have moved, as a share of their norm.

    Args:
        old: With `new`, this rank's weights, which may be shards.
    """
    sums = defaultdict[str, list[float]](lambda: [0.0, 0.0])
    for name, before in old.items():
        # Running statistics follow a change in any layer before them.
        is_statistic = name.rpartition(".")[2].startswith("running_")
        is_float = isinstance(before, Tensor) and before.is_floating_point()
        if is_float and not is_statistic and before.shape == new[name].shape:
            own = sums[_layer_of(name)]
            own[0] += wide_norm([new[name].cpu().double() - before.cpu()]) ** 2
            own[1] += wide_norm([before]) ** 2
    everyone = job.ranks.gather(dict(sums))
    totals = {n: [sum(theirs[n][i] for theirs in everyone) for i in (0, 1)] for n in sums}
    return {name: math.sqrt(moved / size) for name, (moved, size) in totals.items() if size}


def _layer_of(name: str) -> str:
    """Name the layer that holds a tensor. One that the model holds itself stands for itself."""
    return name.rpartition(".")[0] or name
