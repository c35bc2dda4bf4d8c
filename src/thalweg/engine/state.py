"""The state that updates change: weights, buffers and the optimizer's moments."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from thalweg.core import models
from thalweg.core.batches import clone, tensors
from thalweg.core.norms import all_finite
from thalweg.parallel.context import DistContext


def learned_state(model: nn.Module, optimizer: Optimizer) -> dict[str, Any]:
    """Return the live tensors. The optimizer's settings are left to the recipe."""
    weights = models.weights_of(model)
    return {
        "model": weights,
        "buffers": {name: b for name, b in models.buffers_of(model).items() if name not in weights},
        "optimizer": optimizer.state_dict()["state"],
    }


def load_learned_state(model: nn.Module, optimizer: Optimizer, state: Mapping[str, Any]) -> None:
    """Copy what `learned_state` returned, from any device."""
    models.load_weights(model, state["model"])
    models.load_buffers(model, state["buffers"])
    parameters = models.optimized_by(optimizer)
    moments = {
        index: {name: _copy_for(parameters[index], value) for name, value in own.items()}
        for index, own in state["optimizer"].items()
    }
    optimizer.load_state_dict(optimizer.state_dict() | {"state": moments})


def undone_unless_finite(
    model: nn.Module, optimizer: Optimizer, update: Callable[[], object], ranks: DistContext
) -> bool:
    """Make an update. If it leaves a weight or a moment non-finite, undo it and return False."""
    before = clone(learned_state(model, optimizer))
    update()
    parameters = models.optimized_by(optimizer)
    if not ranks.any(not all_finite([*parameters, *tensors(list(optimizer.state.values()))])):
        return True
    load_learned_state(model, optimizer, before)
    return False


def _copy_for(parameter: Tensor, value: Any) -> Any:
    """Copy a piece of optimizer state, in the parameter's own memory layout.

    Fused kernels walk both through raw memory, so contiguous moments beside channels-last weights
    would be paired with the wrong entries.
    """
    if isinstance(value, Tensor) and value.ndim and value.shape == parameter.shape:
        return torch.empty_like(parameter, dtype=value.dtype).copy_(value)
    return clone(value)
