"""Optimizers that divide each entry's step by a running size of its gradient."""

import math

from thalweg.core.torch_compat import foreach
from thalweg.optim.base import Bucket, BucketOptimizer, ParamGroup, Params, adam_direction


class AdaBelief(BucketOptimizer):
    """Adam on the gradient's distance from its mean (Zhuang et al., 2020)."""

    def __init__(
        self,
        params: Params,
        lr: float,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-16,
        eps_root: float = 1e-16,
        weight_decay: float = 0.0,
    ) -> None:
        settings = {"betas": betas, "eps": eps, "eps_root": eps_root}
        super().__init__(params, lr=lr, weight_decay=weight_decay, **settings)

    def _update(self, bucket: Bucket, group: ParamGroup) -> None:
        beta1, beta2 = group["betas"]
        first = bucket.average("exp_avg", bucket.grads, beta1)
        second = bucket.average_square("exp_avg_sq", foreach.sub(bucket.grads, first), beta2)
        foreach.add_(second, group["eps_root"])
        bucket.descend(adam_direction(first, second, bucket.t, group), group["lr"])


class RAdam(BucketOptimizer):
    """Adam that uses its second moment only once that is reliable (Liu et al., 2020)."""

    def __init__(
        self,
        params: Params,
        lr: float,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        threshold: float = 5.0,
        weight_decay: float = 0.0,
    ) -> None:
        settings = {"betas": betas, "eps": eps, "threshold": threshold}
        super().__init__(params, lr=lr, weight_decay=weight_decay, **settings)

    def _update(self, bucket: Bucket, group: ParamGroup) -> None:
        (beta1, beta2), t = group["betas"], bucket.t
        first = bucket.average("exp_avg", bucket.grads, beta1)
        second = bucket.average_square("exp_avg_sq", bucket.grads, beta2)
        limit = 2 / (1 - beta2) - 1
        rho = limit - 2 * t * beta2**t / (1 - beta2**t)
        if rho < group["threshold"]:
            bucket.descend(first, group["lr"] / (1 - beta1**t))
            return
        rectifier = math.sqrt((rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho))
        bucket.descend(adam_direction(first, second, t, group), group["lr"] * rectifier)


class Yogi(BucketOptimizer):
    """Adam whose second moment moves by bounded, additive steps (Zaheer et al., 2018)."""

    _START = 1e-6

    def __init__(
        self,
        params: Params,
        lr: float,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-3,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)

    def _update(self, bucket: Bucket, group: ParamGroup) -> None:
        beta1, beta2 = group["betas"]
        first = bucket.average("exp_avg", bucket.grads, beta1)
        second = bucket.slots("exp_avg_sq", self._START)
        squares = foreach.mul(bucket.grads, bucket.grads)
        signs = foreach.sign(foreach.sub(second, squares))
        foreach.addcmul_(second, signs, squares, value=beta2 - 1)
        bucket.descend(adam_direction(first, second, bucket.t, group), group["lr"])


class RMSProp(BucketOptimizer):
    """RMSProp (Tieleman and Hinton, 2012). The rate is applied before the momentum."""

    def __init__(
        self,
        params: Params,
        lr: float,
        *,
        decay: float = 0.9,
        eps: float = 1e-8,
        initial_scale: float = 0.0,
        eps_in_sqrt: bool = True,
        centered: bool = False,
        momentum: float | None = None,
        nesterov: bool = False,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            decay=decay,
            eps=eps,
            initial_scale=initial_scale,
            eps_in_sqrt=eps_in_sqrt,
            centered=centered,
            momentum=momentum,
            nesterov=nesterov,
            weight_decay=weight_decay,
        )

    def _update(self, bucket: Bucket, group: ParamGroup) -> None:
        decay, eps, inside = group["decay"], group["eps"], group["eps_in_sqrt"]
        spread = bucket.average_square("square_avg", bucket.grads, decay, group["initial_scale"])
        if group["centered"]:
            mean = bucket.average("grad_avg", bucket.grads, decay)
            spread = list(foreach.addcmul(spread, mean, mean, value=-1))
            foreach.clamp_min_(spread, 0)  # rounding takes a steady gradient's below 0
        roots = foreach.sqrt(foreach.add(spread, eps) if inside else spread)
        if not inside:
            foreach.add_(roots, eps)
        steps = foreach.div(bucket.grads, roots)
        foreach.mul_(steps, group["lr"])
        bucket.descend(bucket.with_momentum(steps, group), 1.0)
