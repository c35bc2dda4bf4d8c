"""Norms and other arithmetic on many tensors at once, such as gradients or weights."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from thalweg.core.models import parameters_in
from thalweg.core.torch_compat import BatchNorm, foreach

_WITHOUT_FLOAT64 = ("mps",)  # kinds of device


def all_finite(tensors: Tensor | Iterable[Tensor | None]) -> bool:
    """Tell whether no entry is NaN or infinite. Huge values pass, and so does an empty input.

    Example:
        >>> all_finite([torch.full((2,), 3e38)]), all_finite([torch.ones(1) / 0])
        (True, False)
    """
    listed = [tensors] if isinstance(tensors, Tensor) else [t for t in tensors if t is not None]
    stored = [
        t if t.layout is torch.strided else t.to_sparse_coo().coalesce().values() for t in listed
    ]
    flags = [tensor.isfinite().all() for tensor in stored]
    return not flags or bool(_stack(flags).all())


def global_norm(tensors: Iterable[Tensor]) -> Tensor:
    """Return the Euclidean norm of all entries together, without waiting for the device.

    Example:
        >>> global_norm([torch.tensor([3.0]), torch.tensor([4.0])])
        tensor(5.)
    """
    norm: Tensor = torch.linalg.vector_norm(tensor_norms(tensors))
    return norm


def sum_of_norms(tensors: Iterable[Tensor]) -> Tensor:
    """Return the sum of the tensors' Euclidean norms, which is not their global norm.

    Example:
        >>> sum_of_norms([torch.tensor([3.0]), torch.tensor([4.0])])
        tensor(7.)
    """
    return tensor_norms(tensors).sum()


def l2_penalty(model: nn.Module) -> Tensor:
    """Return half the sum of squares of the parameters outside BatchNorm, biases included.

    The caller applies the coefficient, as in `loss + 1e-4 * l2_penalty(model)`.
    """
    exempt = parameters_in(model, BatchNorm)
    squares = [p.abs().square().sum() for p in model.parameters() if p not in exempt]
    return _stack(squares).sum() / 2


def tensor_norms(tensors: Iterable[Tensor]) -> Tensor:
    """Return a vector of each tensor's Euclidean norm."""
    listed = list(tensors)
    return _stack(list(foreach.norm(listed)) if listed else [])


def widened(tensor: Tensor) -> Tensor:
    """Return the tensor in float32, or as it is if it is wider."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def wide_norm(tensors: Iterable[Tensor]) -> float:
    """Return the global norm in float64, for finite entries whose squares overflow."""
    return float(global_norm(tensor.detach().cpu().abs().double() for tensor in tensors))


def gradients_of(parameters: Iterable[Tensor]) -> list[Tensor]:
    """Return the gradients that exist, as dense tensors that can be changed in place."""
    found = []
    for parameter in parameters:
        if parameter.grad is not None and parameter.grad.is_sparse:
            parameter.grad = parameter.grad.coalesce()
            found.append(parameter.grad.detach().values())
        elif parameter.grad is not None:
            found.append(parameter.grad)
    return found


def widest_float(device: torch.device) -> torch.dtype:
    """Return float64, or float32 for a device that lacks it."""
    return torch.float32 if device.type in _WITHOUT_FLOAT64 else torch.float64


def multiply_(tensors: list[Tensor], factor: float | Tensor) -> None:
    """Multiply in place by a number or a scalar tensor, either rounded to each tensor's dtype."""
    for dtype in {tensor.dtype for tensor in tensors}:
        alike = [tensor for tensor in tensors if tensor.dtype is dtype]
        foreach.mul_(alike, factor.to(dtype) if isinstance(factor, Tensor) else factor)


def densify(parameters: Iterable[Tensor]) -> None:
    """Replace sparse gradients with dense ones."""
    for parameter in parameters:
        if parameter.grad is not None and parameter.grad.is_sparse:
            parameter.grad = parameter.grad.to_dense()


def _stack(scalars: list[Tensor]) -> Tensor:
    if len({scalar.device for scalar in scalars}) > 1:
        scalars = [scalar.to(scalars[0].device) for scalar in scalars]
    return torch.stack(scalars) if scalars else torch.zeros(0)
