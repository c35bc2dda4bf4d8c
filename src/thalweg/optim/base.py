"""What the optimizers written here share: groups, state and steps on many tensors at once."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from thalweg.core.norms import tensor_norms
from thalweg.core.torch_compat import foreach
from thalweg.optim.ranges import checked

Params = Iterable[Tensor] | Iterable[dict[str, Any]]
ParamGroup = dict[str, Any]
Tensors = Sequence[Tensor]


@dataclass(frozen=True)
class Bucket:
    """Parameters of one group that share a device, a dtype and the update count `t`, from 1."""

    weights: list[Tensor]
    grads: list[Tensor]
    states: list[dict[str, Any]]
    t: int

    def slots(self, name: str, start: float = 0.0) -> list[Tensor]:
        """Return a state tensor for each weight, of its shape, filled with `start` at first."""
        for weight, state in zip(self.weights, self.states, strict=True):
            if name not in state:
                state[name] = torch.full_like(weight, start)
        return [state[name] for state in self.states]

    def average(self, name: str, values: Tensors, keep: float) -> list[Tensor]:
        """Update and return a running mean of `values` that keeps this share of its past."""
        means = self.slots(name)
        foreach.lerp_(means, values, 1 - keep)
        return means

    def average_square(
        self, name: str, values: Tensors, keep: float, start: float = 0.0
    ) -> list[Tensor]:
        """Update and return a running mean of the squares of `values`."""
        means = self.slots(name, start)
        foreach.mul_(means, keep)
        foreach.addcmul_(means, values, values, value=1 - keep)
        return means

    def with_momentum(self, values: Tensors, group: ParamGroup) -> Tensors:
        """Pass `values` through the group's heavy-ball or Nesterov momentum, if it has any."""
        if not (momentum := group["momentum"]):
            return values
        traces = self.slots("momentum_buffer")
        foreach.mul_(traces, momentum)
        foreach.add_(traces, values)
        if group["nesterov"]:
            return list(foreach.add(values, traces, alpha=momentum))
        return traces

    def descend(self, direction: Tensors, rate: float) -> None:
        """Subtract `rate` times the direction from the weights."""
        foreach.add_(self.weights, direction, alpha=-rate)


class BucketOptimizer(Optimizer, ABC):
    """An optimizer that states its rule for a `Bucket`. It never changes `.grad`."""

    # If false, `_update` gets the gradient plus `weight_decay` times the weight.
    decoupled_decay = False

    def __init__(self, params: Params, **defaults: Any) -> None:
        super().__init__(params, checked(defaults))

    def add_param_group(self, param_group: ParamGroup) -> None:
        super().add_param_group(checked(self.defaults | param_group))
        if any(parameter.is_complex() for parameter in self.param_groups[-1]["params"]):
            raise ValueError(f"{type(self).__name__} is for real parameters. Use adam or sgd.")

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else torch.enable_grad()(closure)()
        for group in self.param_groups:
            for bucket in self._buckets(group):
                self._update(bucket, group)
        return loss

    @abstractmethod
    def _update(self, bucket: Bucket, group: ParamGroup) -> None: ...

    def _gradient(self, parameter: Tensor) -> Tensor | None:
        return None if parameter.grad is None else parameter.grad.to_dense()

    def _buckets(self, group: ParamGroup) -> Iterable[Bucket]:
        members = defaultdict(list)
        for parameter in group["params"]:
            if parameter.numel() and (grad := self._gradient(parameter)) is not None:
                state = self.state[parameter]
                state["step"] = state.get("step", 0) + 1
                key = parameter.device, parameter.dtype, state["step"]
                members[key].append((parameter, grad, state))
        for (_, _, t), rows in members.items():
            weights, grads, states = map(list, zip(*rows, strict=True))
            if group["weight_decay"] and not self.decoupled_decay:
                grads = list(foreach.add(grads, weights, alpha=group["weight_decay"]))
            yield Bucket(weights, grads, states, t)


def adam_direction(first: Tensors, second: Tensors, t: int, group: ParamGroup) -> list[Tensor]:
    """Return m̂ / (√v̂ + eps) in new tensors, from the moments before their bias correction."""
    beta1, beta2 = group["betas"]
    roots = foreach.div(second, 1 - beta2**t)
    foreach.sqrt_(roots)
    foreach.add_(roots, group["eps"])
    foreach.mul_(roots, 1 - beta1**t)
    return list(foreach.div(first, roots))


def trust_ratios(weights: Tensors, norms: Tensor, coefficient: float, offset: Any) -> Tensor:
    """Return coefficient · ‖w‖ / (norm + offset) for each weight, or 1 where a norm is 0."""
    own = tensor_norms(weights)
    return torch.where((own > 0) & (norms > 0), coefficient * own / (norms + offset), 1.0)


def scaled(values: Tensors, factors: Tensor) -> list[Tensor]:
    """Multiply each tensor by its entry of a vector, without waiting for the device."""
    return list(foreach.mul(values, factors.unbind()))
