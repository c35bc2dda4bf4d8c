"""Optimizers that save memory by keeping statistics for each axis rather than each entry.

Their reductions differ with each tensor's shape, so only the rest runs on many tensors at once.
"""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from thalweg.core.norms import tensor_norms
from thalweg.core.torch_compat import foreach
from thalweg.optim.base import Bucket, BucketOptimizer, ParamGroup, Params, Tensors, scaled


class Adafactor(BucketOptimizer):
    """A second moment that is the product of a row and a column (Shazeer and Stern, 2018).

    Its decay is subtracted as it is, not scaled by the rate.
    """

    decoupled_decay = True
    _LEAST_SCALE = 1e-3

    def __init__(
        self,
        params: Params,
        lr: float,
        *,
        min_dim_size_to_factor: int = 128,
        decay_rate: float = 0.8,
        multiply_by_parameter_scale: bool = True,
        clipping_threshold: float | None = 1.0,
        momentum: float | None = None,
        eps: float = 1e-30,
        weight_decay: float | None = None,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            min_dim_size_to_factor=min_dim_size_to_factor,
            decay_rate=decay_rate,
            multiply_by_parameter_scale=multiply_by_parameter_scale,
            clipping_threshold=clipping_threshold,
            momentum=momentum,
            eps=eps,
            weight_decay=weight_decay,
        )

    def _update(self, bucket: Bucket, group: ParamGroup) -> None:
        squares = foreach.mul(bucket.grads, bucket.grads)
        foreach.add_(squares, group["eps"])
        fresh, least = bucket.t ** -group["decay_rate"], group["min_dim_size_to_factor"]
        roots = [_root(*pair, fresh, least) for pair in zip(squares, bucket.states, strict=True)]
        steps: Tensors = foreach.div(bucket.grads, roots)

        factors = steps[0].new_full((len(steps),), group["lr"])
        if (threshold := group["clipping_threshold"]) is not None:
            factors /= (_rms(steps) / threshold).clamp(min=1)
        if group["multiply_by_parameter_scale"]:
            factors *= _rms(bucket.weights).clamp(min=self._LEAST_SCALE)
        steps = scaled(steps, factors)
        if group["momentum"]:
            steps = bucket.average("exp_avg", steps, group["momentum"])
        if group["weight_decay"]:
            foreach.mul_(bucket.weights, 1 - group["weight_decay"])
        bucket.descend(steps, 1.0)


class SM3(BucketOptimizer):
    """Adagrad with one accumulator for each slice of each axis (Anil et al., 2019)."""

    def __init__(
        self,
        params: Params,
        lr: float,
        *,
        momentum: float | None = 0.9,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(params, lr=lr, momentum=momentum, eps=eps, weight_decay=weight_decay)

    def _update(self, bucket: Bucket, group: ParamGroup) -> None:
        sums = list(foreach.mul(bucket.grads, bucket.grads))
        for total, state in zip(sums, bucket.states, strict=True):
            _accumulate(torch.atleast_1d(total), state)
        foreach.add_(sums, max(group["eps"], torch.finfo(sums[0].dtype).tiny))  # 0/√0 is 0
        foreach.sqrt_(sums)
        steps = foreach.div(bucket.grads, sums)
        bucket.descend(bucket.average("exp_avg", steps, group["momentum"]), group["lr"])


def _root(squares: Tensor, state: dict[str, Any], fresh: float, least: int) -> Tensor:
    """Update Adafactor's running means of the squares, and return the root of its estimate."""

    def average(name: str, values: Tensor) -> Tensor:
        if name not in state:
            state[name] = torch.zeros_like(values)
        mean: Tensor = state[name].lerp_(values, fresh)
        return mean

    axes = sorted(range(squares.ndim), key=squares.size)
    if len(axes) < 2 or squares.size(axes[-2]) < least:
        return average("exp_avg_sq", squares).sqrt()
    second, longest = axes[-2:]
    rows = average("rows", squares.mean(longest, keepdim=True))
    columns = average("columns", squares.mean(second, keepdim=True))
    # Roots first: the product of two means near eps underflows.
    return (rows / rows.mean(second, keepdim=True)).sqrt() * columns.sqrt()


def _rms(tensors: Tensors) -> Tensor:
    roots = [math.sqrt(tensor.numel()) for tensor in tensors]
    return torch.stack(foreach.div(tensor_norms(tensors).unbind(), roots))


def _accumulate(squares: Tensor, state: dict[str, Any]) -> None:
    """Add to each square the least of SM3's accumulators that cover it, and renew those."""
    names = [f"axis_{axis}" for axis in range(squares.ndim)]
    if names[0] in state:
        squares += functools.reduce(torch.minimum, (state[name] for name in names))
    for axis, name in enumerate(names):
        others = [other for other in range(squares.ndim) if other != axis]
        state[name] = squares.amax(others, keepdim=True) if others else squares.clone()
