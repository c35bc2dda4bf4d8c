"""A model's Hessian as an operator: Hessian-vector products, without forming the matrix."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, partial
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
    NotFiniteError,
    differentiate,
    entries_of,
    require_second_derivative,
    require_symmetry,
)
from thalweg.diagnostics.curvature.inner_products import dot, norm
from thalweg.diagnostics.curvature.mean_loss import MeanLoss, mean_loss_of, require_weight
from thalweg.diagnostics.curvature.progress import Progress
from thalweg.parallel.devices import Devices

Vector = dict[str, Tensor]
Gradient = dict[Tensor, Tensor]  # by parameter

_KEPT_ENTRIES = 2**27  # of the tensors in the graphs that are kept between products
_GRADIENT_COST = 2 / 3  # in products


class Hessian:
    """The Hessian of the weighted mean loss in the trainable parameters. See `hessian_of`.

    Attributes:
        size: The number of rows.
        samples: How many samples the loss is a mean over.
        is_symmetric: Whether this is a block of a matrix that has passed the test of symmetry.
    """

    def __init__(self, loss: MeanLoss, progress: Progress) -> None:
        self._loss, self._progress, self.device = loss, progress, loss.device
        self._named = loss.named
        self._root: Tensor | None = None
        double = any(p.dtype == torch.float64 for p in loss.parameters)
        self.dtype = torch.float64 if double else torch.float32
        self.size = sum(p.numel() for p in loss.parameters)
        self.samples, self.is_symmetric = 0, False
        self._weights: list[float] = []
        self._kept: list[Gradient] = []
        self._first_pass()

    def __call__(self, vector: Tensor) -> Tensor:
        """Multiply a flat vector (Pearlmutter, 1994)."""
        product, total = self.zeros(), sum(self._weights)
        vector = vector if self._root is None else vector * self._root
        pieces, sums = (self._by_parameter(flat) for flat in (vector, product))
        for weight, gradient in zip(self._weights, self._gradients(), strict=True):
            self._add_product(gradient(), pieces, sums, weight / total)
            self._progress.advance(1 / len(self._weights))
        if self._root is not None:
            product.mul_(self._root)
        if not math.isfinite(product @ product):
            raise NotFiniteError(
                "The loss is finite, but its second derivative is not. Look for a square root, "
                "norm or logarithm of zero, and add a small constant there."
            )
        return product

    def column(self, place: int) -> Tensor:
        """Return one column of the matrix."""
        unit = self.zeros()
        unit[place] = 1
        return self(unit)

    def preconditioned(self, diagonal: Tensor) -> "Hessian":
        """Return √D H √D, which has the eigenvalues of DH. The flat diagonal D is overwritten."""
        scaled = self._twin()
        scaled._root = diagonal.sqrt_()
        return scaled

    def block(self, names: Iterable[str]) -> "Hessian":
        """Return the diagonal block of these parameters, which shares this Hessian's graphs."""
        # Test the symmetry of the whole matrix. A block may be nothing but rounding errors, as that
        # of an attention layer's key bias is.
        _ = self.scale
        block = self._twin()
        block.is_symmetric = True
        block._named = {name: self._named[name] for name in names}
        block.size = sum(p.numel() for p in block._named.values())
        return block

    @cached_property
    def scale(self) -> float:
        """A rough size of the largest eigenvalues, from two products that also test symmetry."""
        probe = self.gaussian("scale")
        once = self(probe)
        if not (length := norm(once)):
            return 0.0
        twice = self(once.div_(length))
        if not self.is_symmetric:
            require_symmetry(length * (dot(probe, twice) - length), length**2)
        return norm(twice)

    def zeros(self, *rows: int) -> Tensor:
        """Return a flat vector of zeros, or so many as rows."""
        return torch.zeros(*rows, self.size, dtype=self.dtype, device=self.device)

    def gaussian(self, *key: int | str) -> Tensor:
        """Return the Gaussian vector that `key` names on this kind of device."""
        generator = generator_for(self.device, self._loss.seed, "curvature", *key)
        noise = torch.randn(self.size, generator=generator, dtype=torch.float32, device=self.device)
        return noise.to(self.dtype)

    def split(self, flat: Tensor) -> Vector:
        """Return views of a flat vector, shaped and named like the parameters."""
        pieces = flat.split([p.numel() for p in self._named.values()])
        return {n: t.view(p.shape) for (n, p), t in zip(self._named.items(), pieces, strict=True)}

    def join(self, vector: Mapping[str, Tensor]) -> Tensor:
        """Flatten the user's vector, in which a parameter that is left out counts as zero."""
        flat = self.zeros()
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

    def _twin(self) -> "Hessian":
        twin = copy.copy(self)
        vars(twin).pop("scale", None)
        return twin

    def _by_parameter(self, flat: Tensor) -> dict[Tensor, Tensor]:
        return dict(zip(self._named.values(), self.split(flat).values(), strict=True))

    def _add_product(
        self,
        gradient: Gradient,
        pieces: Mapping[Tensor, Tensor],
        sums: Mapping[Tensor, Tensor],
        share: float,
    ) -> None:
        if curved := [parameter for parameter in pieces if parameter in gradient]:
            outputs, along = [gradient[p] for p in curved], [pieces[p].to(p) for p in curved]
            found = differentiate(outputs, list(pieces), along, retain_graph=True)
            for parameter, part in found.items():
                sums[parameter].add_(part.to(self.device), alpha=share)

    def _first_pass(self) -> None:
        """Find each batch's weight, and cache the first graphs, which halves their cost later."""
        entries, count, gradient = 0, self._loss.batch_count, Gradient()
        self._progress.start()
        for position, batch in enumerate(self._loss.batches):
            del gradient  # before the next graph is built
            self.samples += sample_count(batch) or 1
            weight, gradient = self._gradient(position, batch)
            self._weights.append(weight)
            nodes = models.autograd_nodes(gradient.values())
            require_second_derivative(nodes)
            if entries <= _KEPT_ENTRIES and count != 1:
                entries += entries_of(nodes)
                if entries <= _KEPT_ENTRIES:
                    self._kept.append(gradient)
            del nodes
            if count:
                self._progress.advance(_GRADIENT_COST / count)
        if not count:
            self._progress.advance(_GRADIENT_COST)
        if len(self._weights) == 1:  # each product needs all of this graph at once anyway
            self._kept = [gradient]
        require_weight(sum(self._weights))

    def _gradients(self) -> Iterator[Callable[[], Gradient]]:
        """Yield functions, since `zip` would hold a batch's graph while the next one is built."""
        yield from (gradient.copy for gradient in self._kept)
        if len(self._kept) < len(self._weights):
            for position, batch in enumerate(self._loss.batches):
                if position >= len(self._kept):
                    yield partial(self._rebuilt, position, batch)

    def _rebuilt(self, position: int, batch: Any) -> Gradient:
        return self._gradient(position, batch)[1]

    def _gradient(self, position: int, batch: Any) -> tuple[float, Gradient]:
        """Return a batch's weight, and those parts of its gradient that are not constant."""
        weight, loss = self._loss.of_batch(position, batch)
        if not weight:
            return 0.0, {}
        gradient = differentiate([loss], list(self._named.values()), None, create_graph=True)
        return weight, {p: part for p, part in gradient.items() if part.requires_grad}


@contextmanager
def hessian_of(
    model: nn.Module,
    loss: Loss,
    data: Data,
    samples: int | None,
    seed: int,
    devices: Devices,
    progress: Progress,
) -> Iterator[Hessian]:
    """Yield the Hessian in eval mode, then restore the model's state and the random streams."""
    with mean_loss_of(model, loss, data, samples, seed, devices) as mean_loss:
        yield Hessian(mean_loss, progress)
