"""A model's Hessian as an operator: Hessian-vector products, without forming the matrix."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from thalweg.core import models
from thalweg.core.batches import sample_count
from thalweg.core.checks import unknown
from thalweg.core.objective import Loss
from thalweg.core.seeding import generator_for
from thalweg.data.eval_data import Data
from thalweg.diagnostics.curvature.double_backward import (
    NoCurvatureError,
    NotFiniteError,
    entries_of,
    require_second_derivative,
)
from thalweg.diagnostics.curvature.mean_loss import MeanLoss, mean_loss_of, require_weight
from thalweg.parallel.devices import Devices

Vector = dict[str, Tensor]

_KEPT_ENTRIES = 2**27  # of the tensors in the graphs that are kept between products


class Hessian:
    """The Hessian of the weighted mean loss in the trainable parameters. See `hessian_of`.

    Attributes:
        size: The number of rows.
        samples: How many samples the loss is a mean over.
    """

    def __init__(self, loss: MeanLoss) -> None:
        self._loss, self._named, self._parameters = loss, loss.named, loss.parameters
        self.device = loss.device
        self._root: Tensor | None = None
        double = any(p.dtype == torch.float64 for p in self._parameters)
        self.dtype = torch.float64 if double else torch.float32
        self.size = sum(p.numel() for p in self._parameters)
        self.samples = 0
        self._weights: list[float] = []
        self._kept: list[dict[int, Tensor]] = []
        self._first_pass()

    def __call__(self, vector: Tensor) -> Tensor:
        """Multiply a flat vector (Pearlmutter, 1994)."""
        product = torch.zeros(self.size, dtype=self.dtype, device=self.device)
        vector = vector.to(product) if self._root is None else vector.to(product) * self._root
        pieces, sums = (list(self.split(flat).values()) for flat in (vector, product))
        for weight, gradient in zip(self._weights, self._gradients(), strict=True):
            if gradient:
                along = [pieces[index].to(part) for index, part in gradient.items()]
                found = self._loss.differentiate(list(gradient.values()), along, retain_graph=True)
                for index, part in found.items():
                    sums[index].add_(part.to(product), alpha=weight)
            del gradient  # before the next graph is built
        if self._root is not None:
            product.mul_(self._root)
        if not product.norm().isfinite():
            raise NotFiniteError(
                "The loss is finite, but its second derivative is not. Look for a square root, "
                "norm or logarithm of zero, and add a small constant there."
            )
        return product.div_(sum(self._weights))

    def preconditioned(self, diagonal: Tensor) -> "Hessian":
        """Return √D H √D for a flat diagonal D. It is symmetric, with the eigenvalues of DH."""
        scaled = copy.copy(self)
        scaled._root = diagonal.sqrt()
        vars(scaled).pop("scale", None)
        return scaled

    @cached_property
    def scale(self) -> float:
        """A rough size of the largest eigenvalues, from two products that also test symmetry."""
        probe = self.gaussian("scale")
        once = self(probe)
        if not (length := float(once.norm())):
            return 0.0
        twice = self(once / length)
        if abs(float(probe @ twice) - length) > 0.05 * length:  # vᵀH(Hv) is |Hv|² if H = Hᵀ
            raise NoCurvatureError(
                "Differentiating the loss twice gives a matrix that is not symmetric, so it is no "
                "Hessian. A custom backward pass, a gradient hook or a detach() cuts or bends the "
                "gradient. Measure a version of the model without it."
            )
        return float(twice.norm())

    def gaussian(self, *key: int | str) -> Tensor:
        """Return the Gaussian vector that `key` names, the same on every device."""
        generator = generator_for(torch.device("cpu"), self._loss.seed, "curvature", *key)
        return torch.randn(self.size, generator=generator).to(self.device, self.dtype)

    def split(self, flat: Tensor) -> Vector:
        """Return views of a flat vector, shaped and named like the parameters."""
        pieces = flat.split([p.numel() for p in self._parameters])
        return {n: t.view(p.shape) for (n, p), t in zip(self._named.items(), pieces, strict=True)}

    def join(self, vector: Mapping[str, Tensor]) -> Tensor:
        """Flatten the user's vector, in which a parameter that is left out counts as zero."""
        flat = torch.zeros(self.size, dtype=self.dtype, device=self.device)
        pieces, known = self.split(flat), models.parameters_of(self._loss.model)
        for name, entries in vector.items():
            value = torch.as_tensor(entries)
            if name not in known:
                raise unknown("parameter", name, known)
            if value.shape != known[name].shape:
                raise ValueError(
                    f"The vector's {name!r} has shape {tuple(value.shape)}, but the parameter "
                    f"has shape {tuple(known[name].shape)}."
                )
            if name in pieces:
                pieces[name].copy_(value.detach())
            elif value.any():
                raise ValueError(f"The vector moves {name!r}, which is frozen. Leave it out.")
        return flat

    def _first_pass(self) -> None:
        """Find each batch's weight, and cache the first graphs, which halves their cost later."""
        entries = 0
        for position, batch in enumerate(self._loss.batches):
            self.samples += sample_count(batch) or 1
            weight, gradient = self._gradient(position, batch)
            self._weights.append(weight)
            require_second_derivative(gradient.values())
            if entries <= _KEPT_ENTRIES:
                entries += entries_of(gradient.values())
                if entries <= _KEPT_ENTRIES:
                    self._kept.append(gradient)
            del gradient
        require_weight(sum(self._weights))

    def _gradients(self) -> Iterator[dict[int, Tensor]]:
        yield from self._kept
        if len(self._kept) < len(self._weights):
            for position, batch in enumerate(self._loss.batches):
                if position >= len(self._kept):
                    yield self._gradient(position, batch)[1]

    def _gradient(self, position: int, batch: Any) -> tuple[float, dict[int, Tensor]]:
        """Return a batch's weight, and those parts of its gradient that are not constant."""
        weight, loss = self._loss.of_batch(position, batch)
        if not weight:
            return 0.0, {}
        gradient = self._loss.differentiate([loss], None, create_graph=True)
        return weight, {index: g for index, g in gradient.items() if g.requires_grad}


@contextmanager
def hessian_of(
    model: nn.Module, loss: Loss, data: Data, samples: int | None, seed: int, devices: Devices
) -> Iterator[Hessian]:
    """Yield the Hessian in eval mode, then restore the model's state and the random streams."""
    with mean_loss_of(model, loss, data, samples, seed, devices) as mean_loss:
        yield Hessian(mean_loss)
