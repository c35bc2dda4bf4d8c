"""Completing DDP's average after a backward pass that has not reached every parameter."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from thalweg.core import torch_compat
from thalweg.core.patching import requiring_grad


class UnusedParameters:
    """Stands in for DDP's search, which costs a walk of the graph and a collective in each step.

    DDP sends its last bucket only once `flag` has a gradient. That gradient tells all ranks
    whether any has left a parameter unused, and takes no collective of its own.

    Args:
        parameters: The model's trainable parameters. DDP waits for the gradient of each.
        flag: A further parameter of DDP's, which comes before those.
        group: The process group that averages them.
    """

    def __init__(self, parameters: Sequence[Tensor], flag: nn.Parameter, group: Any) -> None:
        self._parameters, self._flag, self._group = parameters, flag, group
        self._reached: set[int] = set()
        # A parameter holds its node only weakly, and the hook would go with the node.
        self._nodes = [get_gradient_edge(parameter).node for parameter in parameters]
        self._hooks = ExitStack()
        for place, node in enumerate(self._nodes):
            self._hooks.enter_context(node.register_hook(partial(_note, self._reached, place)))

    def before_backward(self) -> None:
        """Call right before the backward pass that DDP averages."""
        self._reached.clear()

    def complete_average(self) -> bool:
        """Call after that pass. Tell whether any rank has left a parameter unused."""
        missed = [p for place, p in enumerate(self._parameters) if place not in self._reached]
        has_grad = [parameter.grad is not None for parameter in self._parameters]
        self._flag.grad = None
        with torch.enable_grad(), requiring_grad(missed, True), _without_hooks(missed):
            _Reach.apply(bool(missed) or not all(has_grad), self._flag, *missed).backward()
        if not self._flag.grad:
            return False
        # DDP has given zeros to those that no rank has used, which an optimizer would decay.
        users = torch.tensor(has_grad, dtype=torch.int32, device=self._flag.device)
        dist.all_reduce(users, group=self._group)
        for parameter, count in zip(self._parameters, users.tolist(), strict=True):
            if not count:
                parameter.grad = None
        return True

    def close(self) -> None:
        self._hooks.close()


@contextmanager
def _without_hooks(parameters: Sequence[Tensor]) -> Iterator[None]:
    """Take off the user's gradient hooks, which would be called with None."""
    with ExitStack() as undo:
        for parameter in parameters:
            for table in torch_compat.tensor_hooks(parameter).values():
                undo.callback(table.update, dict(table))
                table.clear()
        yield


def _note(reached: set[int], place: int, *gradients: Any) -> None:
    reached.add(place)


class _Reach(torch.autograd.Function):
    """Gives `flag` the gradient `value`, and reaches the other tensors without giving them one."""

    @staticmethod
    def forward(ctx: Any, value: bool, flag: Tensor, *others: Tensor) -> Tensor:
        ctx.gradients = None, torch.full_like(flag, value), *[None] * len(others)
        return flag.new_zeros(())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return ctx.gradients
