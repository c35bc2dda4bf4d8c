"""Comparing large tensors bit for bit, without a copy of either."""

from collections.abc import Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn

from thalweg.core import models
from thalweg.core.tensor_files import is_dense, view_of
from thalweg.weights.entries import Entry, read

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_PIECE = 2**20  # entries that are converted at a time


def has_value(tensor: Tensor, value: Tensor) -> bool:
    """Tell whether copying `value` into `tensor` would change no bit. False if not dense.

    Example:
        >>> nan, zero = torch.tensor([float("nan")]), torch.zeros(1)
        >>> has_value(nan, nan.clone()), has_value(zero, zero.double()), has_value(zero, -zero)
        (True, True, False)
    """
    if not (is_dense(tensor) and is_dense(value)) or tensor.shape != value.shape:
        return False
    if view_of(tensor) == view_of(value):
        return True
    rows = max(_PIECE // tensor.shape[1:].numel(), 1)
    ours, theirs = (torch.atleast_1d(one.detach()).split(rows) for one in (tensor, value))
    pairs = zip(ours, theirs, strict=True)
    return all(torch.equal(_integers(own), _integers(other.to(own))) for own, other in pairs)


def bit_sum(tensor: Tensor) -> int:
    """Return a checksum of a dense tensor, computed on its device."""
    integers = _integers(tensor.detach())
    return int(integers.sum(dtype=integers.dtype))  # a wider sum would convert the tensor first


def share_frozen(
    state: MutableMapping[str, Any], model: nn.Module, entries: Mapping[str, Entry] | None = None
) -> None:
    """Put into `state` each frozen parameter that has its value already, so loading spares it.

    Args:
        entries: The same tensors in their file. A state that is mapped as a whole keeps in memory
            every page that has been read, so these are compared in its place.
    """
    for name, parameter in models.every_name_of(model).items():
        if parameter.requires_grad or name not in state:
            continue
        if has_value(parameter, read((entries or {}).get(name, state[name]))):
            state[name] = parameter.detach()


def _integers(tensor: Tensor) -> Tensor:
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    return tensor.resolve_neg().view(_INTEGERS[tensor.itemsize])
