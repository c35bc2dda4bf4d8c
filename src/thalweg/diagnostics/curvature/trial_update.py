"""The direction of the optimizers' next update, found by stepping copies of them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.optim import Optimizer, SparseAdam

from thalweg.core.models import optimized_by
from thalweg.core.next_update import NextUpdate, NoUpdateError
from thalweg.diagnostics.curvature.double_backward import upcast_halves
from thalweg.diagnostics.curvature.edge import preconditioner_of, threshold_of
from thalweg.diagnostics.curvature.gradient_noise import norm_of
from thalweg.diagnostics.curvature.optimizer_copy import copy_of
from thalweg.optim.catalogue import needs_closure
from thalweg.optim.noisy import DPSGD

_TRIES = 3
_RESOLUTION = 1000  # the least size of an update, in rounding errors of the weights
_ANY_RATE = 1e-3  # for the first try, where the rate is 0


@dataclass(frozen=True)
class TrialUpdate:
    """What an update would do. A parameter that it leaves alone is in neither dict.

    Attributes:
        direction: The change of each parameter, divided by the rate.
        threshold: The rate times the edge of stability. None if it is not known.
        preconditioner: The diagonal that multiplies each gradient, if the threshold is known.
    """

    direction: dict[Tensor, Tensor]
    threshold: float | None
    preconditioner: dict[Tensor, Tensor | float]


def update_of(optimizer: object, model: nn.Module) -> NextUpdate:
    """Describe the optimizer of a user's own loop, whose rate is its first that is not 0."""
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            f"optimizer must be a torch optimizer that is built, got {optimizer!r}. For the model "
            "of an Engine or of a running fit, leave it out."
        )
    if not any(p.requires_grad for p in set(optimized_by(optimizer)) & set(model.parameters())):
        raise ValueError(
            "The optimizer has none of the model's trainable parameters. Pass the one that was "
            "built from model.parameters()."
        )
    groups = optimizer.param_groups
    if any(group.get("lr") is None for group in groups):
        raise NoUpdateError(f"{type(optimizer).__name__} has no rate.")
    rates = [float(group["lr"]) for group in groups]
    # At the end of a schedule, only the rates that it began with still tell the ratios.
    shares = rates if any(rates) else [float(group.get("initial_lr", 1)) for group in groups]
    lr, unit = next(filter(None, rates), 0.0), next(filter(None, shares), 1.0)
    return NextUpdate(lr, {optimizer: [share / unit for share in shares]})


def try_update(
    update: NextUpdate, gradient: Mapping[Tensor, Tensor], homes: Mapping[Tensor, torch.device]
) -> TrialUpdate:
    """Find the update that follows from this gradient.

    Args:
        homes: The device of each parameter's moments, which the model may have left.
    """
    for optimizer in update.ratios:
        if needs_closure(type(optimizer)) or isinstance(optimizer, DPSGD):
            raise NoUpdateError(f"{type(optimizer).__name__} needs more than the mean gradient.")
    rate = update.lr or _ANY_RATE
    for _ in range(_TRIES - 1):
        trial = _step_copies(update, rate, gradient, homes)
        # The update is a difference of weights, in whose rounding a small one is lost.
        rounding = math.hypot(*(torch.finfo(p.dtype).eps * norm_of([p]) for p in trial.direction))
        size = rate * norm_of(trial.direction.values())
        if not size < _RESOLUTION * rounding:
            return trial
        rate *= 10 * _RESOLUTION * rounding / max(size, rounding / 100)
    return _step_copies(update, rate, gradient, homes)


def _step_copies(
    update: NextUpdate,
    rate: float,
    gradient: Mapping[Tensor, Tensor],
    homes: Mapping[Tensor, torch.device],
) -> TrialUpdate:
    stand_ins: dict[Tensor, Tensor] = {}
    for parameter in (p for optimizer in update.ratios for p in optimized_by(optimizer)):
        weight = upcast_halves(parameter.detach()).to(homes.get(parameter), copy=True)
        own: Tensor = nn.Parameter(weight, parameter.requires_grad)
        stand_ins[parameter] = own
        if parameter in gradient:  # in the weight's layout, since fused kernels walk raw memory
            own.grad = torch.empty_like(weight).copy_(gradient[parameter])
    if update.clip:
        update.clip(stand_ins.values())

    thresholds = [threshold_of(o, group) for o in update.ratios for group in o.param_groups]
    trial = TrialUpdate({}, thresholds[0] if thresholds and all(thresholds) else None, {})
    for optimizer, ratios in update.ratios.items():
        twin, changes = _step_copy(optimizer, [rate * ratio for ratio in ratios], stand_ins)
        for group, ratio in zip(optimizer.param_groups, ratios, strict=True):
            for parameter in (p for p in group["params"] if p in gradient):
                own = stand_ins[parameter]
                trial.direction[parameter] = changes[own].div_(rate)
                if trial.threshold and (threshold := threshold_of(optimizer, group)):
                    # A group with another momentum acts, at the edge, as if it had another rate.
                    factor = ratio * trial.threshold / threshold
                    trial.preconditioner[parameter] = factor * preconditioner_of(twin, group, own)
    return trial


def _step_copy(
    optimizer: Optimizer, rates: list[float], stand_ins: Mapping[Tensor, Tensor]
) -> tuple[Optimizer, dict[Tensor, Tensor]]:
    """Return the stepped copy, and the change of each of its parameters."""
    try:
        twin = copy_of(optimizer, stand_ins)
        for group, rate in zip(twin.param_groups, rates, strict=True):
            group["lr"] = rate
        if callable(train := getattr(twin, "train", None)):  # a schedule-free one
            train()
        before = {own: own.detach().clone() for own in optimized_by(twin)}
        for own in before if isinstance(twin, SparseAdam) else ():
            own.grad = None if own.grad is None else own.grad.to_sparse(1)
        twin.step()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # another package's optimizer may need anything, such as a closure
        name = type(optimizer).__name__
        raise NoUpdateError(f"A copy of {name} cannot make a step: {error!r}.") from error
    return twin, {own: start.neg_().add_(own.detach()) for own, start in before.items()}
