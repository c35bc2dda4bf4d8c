"""Directions in the space of weights: the user's, and random ones that compare between models."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from thalweg.core import models, torch_compat
from thalweg.core.checks import unknown
from thalweg.core.seeding import generator_for
from thalweg.diagnostics.result_file import untouched_zeros

NORMALIZATIONS = ("filter", "layer", "none")

Direction = dict[str, Tensor]


def random_directions(
    model: nn.Module, normalization: str, seed: int, output_axis: int | None = None
) -> Iterator[Direction]:
    """Draw Gaussian directions without end, scaled to the weights. Frozen parameters get 0."""
    generator = torch.Generator().manual_seed(seed)
    # A stream of their own, so that complex parameters do not change what the real ones get.
    for_complex = generator_for(torch.device("cpu"), seed, "complex directions")
    # Reversed, so that a tied parameter goes by the first layer that uses it.
    layers = {p: m for m in reversed(list(model.modules())) for p in m.parameters(recurse=False)}

    def draw(parameter: nn.Parameter) -> Tensor:
        source = for_complex if parameter.is_complex() else generator
        # Also for a frozen one, so that freezing it does not change what the others get.
        noise = torch.randn(parameter.shape, generator=source, dtype=_wide(parameter))
        if not parameter.requires_grad:
            return _zeros_for(parameter)
        weight = widened_on_cpu(parameter)
        if normalization == "filter" and weight.ndim < 2:
            noise.zero_()
        elif normalization == "filter":
            _match_norms(*(_filters(t, layers[parameter], output_axis) for t in (noise, weight)))
        elif normalization == "layer":
            _match_norms(*(t.view(1, 1, 1, t.numel()) for t in (noise, weight)))
        return noise

    while True:
        yield {name: draw(parameter) for name, parameter in movable(model).items()}


def given_direction(model: nn.Module, given: Mapping[str, Any], label: str) -> Direction:
    """Match a direction to the model, with 0 for the parameters that it leaves out."""
    direction = completed({}, model)
    for name, value in given.items():
        if name not in direction:
            raise unknown(f"parameter in {label}:", name, direction)
        tensor = value.detach() if isinstance(value, Tensor) else torch.tensor(np.asarray(value))
        if tensor.shape != direction[name].shape:
            raise ValueError(
                f"{label} has {name!r} with shape {tuple(tensor.shape)}, but the model's has "
                f"shape {tuple(direction[name].shape)}."
            )
        if not tensor.any():
            continue
        if not direction[name].copy_(tensor).isfinite().all():
            raise ValueError(f"{label} has non-finite numbers in {name!r}.")
    if not any(tensor.any() for tensor in direction.values()):
        raise ValueError(f"{label} is 0 everywhere, so nothing would move along it.")
    return direction


def completed(direction: Direction, model: nn.Module) -> Direction:
    """Return the direction with 0 for the parameters that it leaves out, in the model's order."""
    named = movable(model).items()
    return {name: direction[name] if name in direction else _zeros_for(p) for name, p in named}


def movable(model: nn.Module) -> dict[str, nn.Parameter]:
    """Return the parameters that a direction has a part for."""
    return {name: p for name, p in models.parameters_of(model).items() if models.is_continuous(p)}


def widened_on_cpu(tensor: Tensor) -> Tensor:
    """Return the tensor on the CPU, in float32 or wider. It may be the same tensor."""
    return tensor.detach().to("cpu", _wide(tensor)).contiguous()


def _wide(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def _zeros_for(parameter: Tensor) -> Tensor:
    return untouched_zeros(parameter.shape, _wide(parameter))


def _filters(tensor: Tensor, layer: nn.Module, output_axis: int | None) -> Tensor:
    """View a weight in four axes, so that the second and the fourth run within one filter."""
    if not tensor.numel():
        return tensor.view(0, 1, 1, 1)
    if isinstance(layer, torch_compat.ConvTranspose):
        return tensor.view(layer.groups, len(tensor) // layer.groups, tensor.shape[1], -1)
    if output_axis == -1 or type(layer).__name__ == "Conv1D":  # Hugging Face's is (in, out)
        return tensor.view(1, -1, tensor.shape[-1], 1)
    return tensor.view(len(tensor), 1, 1, -1)


def _match_norms(noise: Tensor, weight: Tensor) -> None:
    have, want = (torch.linalg.vector_norm(t, dim=(1, 3), keepdim=True) for t in (noise, weight))
    noise.mul_(torch.where(have > 0, want / have, 0))
