"""Optimizers that add noise. It follows from the seed and the update count, and needs no state."""

import math
from collections.abc import Callable, Iterable, Mapping
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from thalweg.core.models import optimized_by
from thalweg.core.seeding import generator_for
from thalweg.core.torch_compat import foreach
from thalweg.optim.base import Bucket, BucketOptimizer, ParamGroup, Params


class _Noisy(BucketOptimizer):
    def _noise(self, bucket: Bucket, group: ParamGroup) -> list[Tensor]:
        """Draw standard normal noise for a bucket, unlike that of any other."""
        first = bucket.weights[0]
        everyone = optimized_by(self)
        place = next(index for index, parameter in enumerate(everyone) if parameter is first)
        generator = generator_for(first.device, group["seed"], "noise", place, bucket.t)
        options: dict[str, Any] = {"dtype": first.dtype, "device": first.device}
        return [torch.randn(w.shape, generator=generator, **options) for w in bucket.weights]


class NoisySGD(_Noisy):
    """Gradient descent with noise of variance eta / t^gamma (Neelakantan et al., 2015)."""

    def __init__(
        self,
        params: Params,
        lr: float,
        *,
        eta: float = 0.01,
        gamma: float = 0.55,
        seed: int = 0,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(params, lr=lr, eta=eta, gamma=gamma, seed=seed, weight_decay=weight_decay)

    def _update(self, bucket: Bucket, group: ParamGroup) -> None:
        deviation = math.sqrt(group["eta"] / bucket.t ** group["gamma"])
        noise = self._noise(bucket, group)
        bucket.descend(foreach.add(bucket.grads, noise, alpha=deviation), group["lr"])


class DPSGD(_Noisy):
    """Descent on clipped per-example gradients, with noise (Abadi et al., 2016).

    Call `accumulate` where you would call `backward`, then `step`. It never reads `.grad`. It does
    no privacy accounting, and whoever knows the seed knows the noise.
    """

    _sums: dict[Tensor, Tensor]
    _examples: int

    def __init__(
        self,
        params: Params,
        lr: float,
        *,
        l2_norm_clip: float,
        noise_multiplier: float,
        momentum: float | None = None,
        nesterov: bool = False,
        seed: int = 0,
        weight_decay: float = 0.0,
    ) -> None:
        settings = {"l2_norm_clip": l2_norm_clip, "noise_multiplier": noise_multiplier}
        rest: dict[str, Any] = {"momentum": momentum, "nesterov": nesterov, "seed": seed}
        super().__init__(params, lr=lr, weight_decay=weight_decay, **settings, **rest)
        if any(group["l2_norm_clip"] != l2_norm_clip for group in self.param_groups):
            raise ValueError(
                "l2_norm_clip bounds a norm over all groups, so none can have its own."
            )
        self._forget()

    @torch.no_grad()
    def accumulate(self, gradients: Mapping[Tensor, Tensor]) -> None:
        """Clip and add up some examples' gradients: for each parameter, one row for each."""
        own = set(optimized_by(self))
        rows = {p: g.reshape(len(g), p.numel()) for p, g in gradients.items() if p in own}
        if not rows:
            raise ValueError("accumulate takes a dict from this optimizer's parameters to tensors.")
        norms = torch.stack([row.norm(dim=1) for row in rows.values()]).norm(dim=0)
        limit = self.defaults["l2_norm_clip"]
        factors = limit / norms.clamp(min=limit)
        for parameter, row in rows.items():
            total = (factors.to(row) @ row).view(parameter.shape)
            self._sums[parameter] = total + self._sums.get(parameter, 0)
        self._examples += len(norms)

    def pool(self, add_up: Callable[[Tensor], object]) -> None:
        """Add the other ranks' examples. All then draw the same noise, once for the whole batch.

        Args:
            add_up: Replaces a tensor with its sum over the ranks.
        """
        parameters = optimized_by(self)
        reached = (parameter in self._sums for parameter in parameters)
        add_up(counts := torch.tensor([self._examples, *reached], device=parameters[0].device))
        own, self._sums, (self._examples, *users) = self._sums, {}, counts.tolist()
        for parameter in compress(parameters, users):
            self._sums[parameter] = own.get(parameter, parameter.new_zeros(parameter.shape))
            add_up(self._sums[parameter])

    def mean_gradients(self) -> Iterable[Tensor]:
        """Return the mean of what was accumulated, before the noise."""
        return (total / self._examples for total in self._sums.values())

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        self._forget()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else torch.enable_grad()(closure)()
        if not self._examples:
            raise RuntimeError(
                "dpsgd needs each example's gradient, which backward() does not give. Before step, "
                "call optimizer.accumulate(tw.optim.per_example_gradients(model, loss, batch))."
            )
        super().step()
        self._forget()
        return loss

    def _gradient(self, parameter: Tensor) -> Tensor | None:
        return self._sums[parameter] / self._examples if parameter in self._sums else None

    def _update(self, bucket: Bucket, group: ParamGroup) -> None:
        deviation = group["noise_multiplier"] * group["l2_norm_clip"] / self._examples
        noisy = foreach.add(bucket.grads, self._noise(bucket, group), alpha=deviation)
        bucket.descend(bucket.with_momentum(noisy, group), group["lr"])

    def _forget(self) -> None:
        self._sums, self._examples = {}, 0
