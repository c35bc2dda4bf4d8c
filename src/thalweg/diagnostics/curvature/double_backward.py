"""Getting autograd to differentiate twice, and noticing when it cannot."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from thalweg.core import torch_compat
from thalweg.core.batches import map_leaves
from thalweg.core.models import device_of

_HALF = (torch.float16, torch.bfloat16)
_AUTOGRAD_ERRORS = ("derivative for", "differentiate twice", "use_reentrant", "double backward")


class NoCurvatureError(ValueError):
    """The loss has no finite second derivative that autograd can find."""


class NotFiniteError(NoCurvatureError):
    """The loss or its second derivative is not finite at these weights, but may be at others."""


@contextmanager
def twice_differentiable(model: nn.Module) -> Iterator[None]:
    """Run `model` with gradients, in at least float32, on kernels that have a double backward."""
    with ExitStack() as stack:
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.autocast(device_of(model).type, enabled=False))
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        stack.enter_context(torch_compat.eagerly())
        for module in model.modules():
            if isinstance(module, nn.RNNBase):  # cuDNN's have no backward in eval mode
                _set_temporarily(stack, torch.backends.cudnn, "enabled", False)
            if isinstance(module, nn.Embedding | nn.EmbeddingBag):
                _set_temporarily(stack, module, "sparse", False)
        for parameter in model.parameters():
            # Gradient hooks would scale or mask each derivative.
            if hooks := torch_compat.tensor_hooks(parameter)["register_hook"]:
                stack.callback(hooks.update, dict(hooks))
                hooks.clear()
        for tensor in chain(model.parameters(), model.buffers()):
            if tensor.dtype in _HALF:  # whose rounding would drown all but the top eigenvalue
                _set_temporarily(stack, tensor, "data", tensor.data.float())
        yield


def upcast_halves(batch: Any) -> Any:
    """Return `batch` with its 16-bit floats in float32, to match `twice_differentiable`."""
    return map_leaves(
        lambda t: t.float() if isinstance(t, Tensor) and t.dtype in _HALF else t, batch
    )


def differentiate(
    outputs: list[Tensor], parameters: Sequence[Tensor], along: list[Tensor] | None, **options: Any
) -> dict[Tensor, Tensor]:
    """Return the derivatives that exist, by parameter. The options are `autograd.grad`'s."""
    try:
        found = torch.autograd.grad(outputs, parameters, along, allow_unused=True, **options)
    except RuntimeError as error:
        if any(sign in str(error) for sign in _AUTOGRAD_ERRORS):
            raise NoCurvatureError(
                f"PyTorch cannot differentiate this loss twice: {error}"
            ) from error
        raise
    return {p: part for p, part in zip(parameters, found, strict=True) if part is not None}


def require_second_derivative(nodes: Iterable[Any]) -> None:
    """Refuse a `once_differentiable` function, which `autograd.grad` passes over in silence."""
    if any(node.name() == "torch::autograd::Error" for node in nodes):
        raise NoCurvatureError(
            "The loss uses an autograd.Function that is marked once_differentiable. Measure a "
            "version of the model that is written in ordinary torch operations."
        )


def require_symmetry(difference: float, square: float) -> None:
    """Refuse a matrix for which vᵀH(Hv) has this `difference` from the `square` |Hv|²."""
    if abs(difference) > 0.05 * square:
        raise NoCurvatureError(
            "Differentiating the loss twice gives a matrix that is not symmetric, so it is no "
            "Hessian. A custom backward pass, a gradient hook or a detach() cuts or bends the "
            "gradient. Measure a version of the model without it."
        )


def entries_of(nodes: Iterable[Any]) -> int:
    """Count the entries of every tensor in an autograd graph: a bound on what it keeps alive."""
    return sum(sum(map(math.prod, torch_compat.gradient_shapes(node))) for node in nodes)


def _set_temporarily(stack: ExitStack, owner: object, name: str, value: object) -> None:
    stack.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)
