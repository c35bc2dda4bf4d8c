"""A copy of an optimizer, which can be stepped without a trace in the original or its model."""

import copy
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from thalweg.core import torch_compat
from thalweg.core.batches import leaves, tensors
from thalweg.diagnostics.curvature.double_backward import upcast_halves


def copy_of(optimizer: Optimizer, stand_ins: Mapping[Tensor, Tensor]) -> Optimizer:
    """Copy an optimizer without its hooks, with 16-bit moments in float32.

    Args:
        stand_ins: The tensor that the copy updates in place of each parameter.
    """
    memo: dict[int, Any] = {id(parameter): own for parameter, own in stand_ins.items()}
    for moment in tensors(list(optimizer.state.values())):
        if (wide := upcast_halves(moment)) is not moment:
            memo.setdefault(id(moment), wide)
    return _copy(optimizer, memo)


def _copy(optimizer: Optimizer, memo: dict[int, Any]) -> Optimizer:
    # Not `deepcopy` itself: torch leaves out the attributes in which other packages keep state.
    kind = type(optimizer)
    twin = memo[id(optimizer)] = object.__new__(kind)
    attributes = {
        name: type(value)() if name in torch_compat.OPTIMIZER_HOOKS else value
        for name, value in vars(optimizer).items()
        # A scheduler's wrapper around `step` would step the original.
        if not (callable(value) and callable(getattr(kind, name, None)))
    }
    for inner in leaves(attributes):
        if isinstance(inner, Optimizer) and id(inner) not in memo:
            _copy(inner, memo)
    vars(twin).update(copy.deepcopy(attributes, memo))
    return twin
