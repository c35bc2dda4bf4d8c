"""The optimizers that torch has already, with optax's defaults and torch's fused kernels."""

from typing import Any, TypeVar

import torch
from torch import Tensor, optim

from thalweg.core.models import optimized_by
from thalweg.core.norms import densify
from thalweg.core.torch_compat import foreach, fused_adam_kernel, step_hooks
from thalweg.optim.ranges import checked

Groups = list[dict[str, Any]]
Made = TypeVar("Made", bound=optim.Optimizer)

_EVERYWHERE = ("cpu", "cuda", "mps")
_ADAM_STATE = ("exp_avg", "exp_avg_sq", "step")


def sgd(
    params: Groups,
    lr: float,
    *,
    momentum: float | None = None,
    nesterov: bool = False,
    weight_decay: float = 0.0,
) -> optim.SGD:
    """Gradient descent, with or without momentum."""
    settings = {"momentum": momentum, "nesterov": nesterov, "weight_decay": weight_decay}
    optimizer = _make(optim.SGD, params, _EVERYWHERE, lr=lr, **settings)
    # The fused kernel wants all momentum buffers or none, which a layer that joins late upsets.
    for group in optimizer.param_groups:
        for parameter in group["params"] if group["momentum"] else ():
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer


def adam(
    params: Groups,
    lr: float,
    *,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.0,
) -> optim.Adam:
    """Adam (Kingma and Ba, 2015), with the decay added to the gradient."""
    settings = {"betas": betas, "eps": eps, "weight_decay": weight_decay}
    return _make(optim.Adam, params, _EVERYWHERE, lr=lr, **settings)


def adamw(
    params: Groups,
    lr: float,
    *,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 1e-4,
) -> optim.AdamW:
    """Adam with decoupled decay (Loshchilov and Hutter, 2019)."""
    settings = {"betas": betas, "eps": eps, "weight_decay": weight_decay}
    return _make(optim.AdamW, params, _EVERYWHERE, lr=lr, **settings)


def adagrad(
    params: Groups,
    lr: float,
    *,
    initial_accumulator_value: float = 0.1,
    eps: float = 1e-7,
    weight_decay: float = 0.0,
) -> optim.Adagrad:
    """Adagrad (Duchi et al., 2011), with `eps` under the root."""
    settings = {"initial_accumulator_value": initial_accumulator_value, "eps": eps}
    optimizer = _make(optim.Adagrad, params, ("cpu",), lr=lr, weight_decay=weight_decay, **settings)
    # Torch adds its eps after the root, so ours goes into the accumulator's start instead.
    for group in optimizer.param_groups:
        start, group["eps"] = group["initial_accumulator_value"] + group["eps"], 0.0
        for parameter in group["params"]:
            tiny = torch.finfo(parameter.dtype).tiny  # so that 0 / √0 is 0
            optimizer.state[parameter]["sum"].fill_(max(start, tiny))
    return optimizer


def is_ours(optimizer: optim.Optimizer) -> bool:
    """Tell whether a function of this module has made the optimizer."""
    return densify_gradients in (step_hooks(optimizer) or ())


def has_gaps(parameter: Tensor) -> bool:
    """Tell a slice of a larger tensor, whose entries are not side by side in memory."""
    if parameter.layout is not torch.strided or parameter.is_contiguous():
        return False
    return torch.empty_like(parameter).stride() != parameter.stride()


def is_plain_adam(optimizer: optim.Optimizer) -> bool:
    """Tell whether this is the Adam or AdamW of this module, on one device and in one dtype."""
    places = {(p.device, p.dtype) for p in optimized_by(optimizer)}
    return is_ours(optimizer) and type(optimizer) in (optim.Adam, optim.AdamW) and len(places) == 1


def direct_adam_step(optimizer: optim.Optimizer, found_inf: Tensor | None) -> bool:
    """Call the fused kernel of an optimizer that `is_plain_adam`. False means: call `step`.

    The bits are those of `step`, without its hooks and its checks, which take a noticeable part of
    a small model's step: see `benchmarks/adam_step.py`.
    """
    kernel = fused_adam_kernel(decoupled=type(optimizer) is optim.AdamW)
    reached = [[p for p in g["params"] if p.grad is not None] for g in optimizer.param_groups]
    states = [[optimizer.state.get(weight, {}) for weight in weights] for weights in reached]
    if kernel is None or not all(map(all, states)):
        return False
    counts = [state["step"] for own in states for state in own]
    if counts:
        foreach.add_(counts, 1 if found_inf is None else [1 - found_inf] * len(counts))
    with torch.no_grad():
        for group, weights, own in zip(optimizer.param_groups, reached, states, strict=True):
            if weights:
                means, squares, steps = ([state[name] for state in own] for name in _ADAM_STATE)
                kernel(
                    *(weights, [weight.grad for weight in weights], means, squares, [], steps),
                    **{name: group[name] for name in ("lr", "weight_decay", "eps", "maximize")},
                    **dict(zip(("beta1", "beta2"), group["betas"], strict=True)),
                    amsgrad=False,
                    found_inf=found_inf,
                )
    return True


def _make(kind: type[Made], groups: Groups, fused_on: tuple[str, ...], **settings: Any) -> Made:
    fused = all(can_fuse(kind, p, fused_on) for group in groups for p in group["params"])
    arguments: dict[str, Any] = checked(settings) | {"fused": fused}
    optimizer = kind([checked(group) for group in groups], **arguments)
    optimizer.register_step_pre_hook(densify_gradients)
    return optimizer


def can_fuse(kind: type, parameter: object, devices: tuple[str, ...] = _EVERYWHERE) -> bool:
    """Tell whether this optimizer's fused kernel takes the parameter."""
    if not isinstance(parameter, Tensor) or parameter.layout is not torch.strided:
        return False
    if not parameter.is_floating_point() or parameter.device.type not in devices:
        return False
    if kind is optim.SGD and parameter.is_cpu and parameter.element_size() < 4:
        return False  # torch's kernel leaves such weights as they are
    # The kernels walk through raw memory, so a slice's gaps would get other entries' updates.
    return not has_gaps(parameter)


def densify_gradients(optimizer: optim.Optimizer, *arguments: Any) -> None:
    """A hook before each step, since the fused kernels take no sparse gradient."""
    densify(optimized_by(optimizer))
