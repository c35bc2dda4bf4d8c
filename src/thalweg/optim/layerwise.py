"""Optimizers that size each tensor's step by that tensor's own norm."""

import math

from thalweg.core.norms import tensor_norms
from thalweg.core.torch_compat import foreach
from thalweg.optim.base import (
    Bucket,
    BucketOptimizer,
    ParamGroup,
    Params,
    adam_direction,
    scaled,
    trust_ratios,
)


class Lamb(BucketOptimizer):
    """AdamW's direction, at the length of the weights (You et al., 2020)."""

    decoupled_decay = True

    def __init__(
        self,
        params: Params,
        lr: float,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)

    def _update(self, bucket: Bucket, group: ParamGroup) -> None:
        beta1, beta2 = group["betas"]
        first = bucket.average("exp_avg", bucket.grads, beta1)
        second = bucket.average_square("exp_avg_sq", bucket.grads, beta2)
        direction = adam_direction(first, second, bucket.t, group)
        if group["weight_decay"]:
            foreach.add_(direction, bucket.weights, alpha=group["weight_decay"])
        ratios = trust_ratios(bucket.weights, tensor_norms(direction), 1.0, 0.0)
        bucket.descend(scaled(direction, ratios), group["lr"])


class LARS(BucketOptimizer):
    """Momentum on a gradient at a fixed share of the weights' length (You et al., 2017)."""

    def __init__(
        self,
        params: Params,
        lr: float,
        *,
        trust_coefficient: float = 0.001,
        eps: float = 0.0,
        momentum: float | None = 0.9,
        nesterov: bool = False,
        weight_decay: float = 0.0,
    ) -> None:
        settings = {"trust_coefficient": trust_coefficient, "eps": eps, "nesterov": nesterov}
        super().__init__(params, lr=lr, momentum=momentum, weight_decay=weight_decay, **settings)

    def _update(self, bucket: Bucket, group: ParamGroup) -> None:
        norms = tensor_norms(bucket.grads)
        ratios = trust_ratios(bucket.weights, norms, group["trust_coefficient"], group["eps"])
        steps = scaled(bucket.grads, group["lr"] * ratios)
        bucket.descend(bucket.with_momentum(steps, group), 1.0)


class Fromage(BucketOptimizer):
    """A step of relative size `lr`, less the growth that it causes (Bernstein et al., 2020)."""

    def __init__(
        self, params: Params, lr: float, *, min_norm: float = 1e-6, weight_decay: float = 0.0
    ) -> None:
        super().__init__(params, lr=lr, min_norm=min_norm, weight_decay=weight_decay)

    def _update(self, bucket: Bucket, group: ParamGroup) -> None:
        own, grads = (
            tensor_norms(tensors).clamp(min=group["min_norm"])
            for tensors in (bucket.weights, bucket.grads)
        )
        bucket.descend(scaled(bucket.grads, own / grads), group["lr"])
        foreach.div_(bucket.weights, math.hypot(1, group["lr"]))
