"""The edge of stability of SGD and Adam (Cohen et al., 2021 and 2022)."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, optim

_ADAMS = (optim.Adam, optim.AdamW)


def threshold_of(optimizer: optim.Optimizer, group: Mapping[str, Any]) -> float | None:
    """Return the rate times the preconditioned sharpness above which a quadratic diverges.

    At that edge the gradient changes its sign at each step, so the threshold is 2 divided by the
    momentum's gain on such a gradient. None for any other optimizer, and for subclasses.
    """
    if type(optimizer) in _ADAMS:
        beta = float(group["betas"][0])
        return (2 + 2 * beta) / (1 - beta)
    if type(optimizer) is not optim.SGD:
        return None
    if not (momentum := float(group["momentum"] or 0)):
        return 2.0
    gain = (1 - float(group["dampening"])) / (1 + momentum)
    gain = 1 + momentum * gain if group["nesterov"] else gain
    return 2 / gain if gain else None


def preconditioner_of(
    optimizer: optim.Optimizer, group: Mapping[str, Any], parameter: Tensor
) -> Tensor | float:
    """Return what the last step has multiplied a parameter's momentum by, apart from the rate."""
    if type(optimizer) not in _ADAMS:
        return 1.0
    state = optimizer.state[parameter]
    first, second = (1 - float(beta) ** float(state["step"]) for beta in group["betas"])
    squares: Tensor = state["max_exp_avg_sq" if group["amsgrad"] else "exp_avg_sq"]
    return squares.div(second).sqrt_().add_(group["eps"]).mul_(first).reciprocal_()
