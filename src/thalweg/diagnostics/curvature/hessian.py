"""A model's Hessian as an operator: Hessian-vector products, without forming the matrix."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from functools import cached_property
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from thalweg.core import models, modes
from thalweg.core.backups import keeping_weights
from thalweg.core.batches import sample_count, to_device
from thalweg.core.checks import check_int, unknown
from thalweg.core.objective import Loss, Objective, at_step_of
from thalweg.core.seeding import MAX_SEED, generator_for
from thalweg.data.eval_data import Data, EvalData, draw_samples
from thalweg.diagnostics.curvature.double_backward import (
    NoCurvatureError,
    NotFiniteError,
    entries_of,
    require_second_derivative,
    translating_autograd_errors,
    twice_differentiable,
    widened,
)
from thalweg.diagnostics.curvature.eval_mode import evaluating_with_gradients
from thalweg.diagnostics.model_state import unmerged
from thalweg.parallel.devices import Devices, count_of, moved_to

Vector = dict[str, Tensor]

_KEPT_ENTRIES = 2**27  # of the tensors in the graphs that are kept between products


class Hessian:
    """The Hessian of the weighted mean loss in the trainable parameters. See `hessian_of`.

    Attributes:
        size: The number of rows.
        samples: How many samples the loss is a mean over.
    """

    def __init__(
        self, model: nn.Module, objective: Objective, batches: Iterable[Any], seed: int
    ) -> None:
        self._model, self._objective, self._batches, self._seed = model, objective, batches, seed
        self._rng = objective.rng(model)
        self._named = _trainable(model)
        self._parameters = list(self._named.values())
        self.device = models.device_of(model)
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
        pieces, sums = (list(self.split(flat).values()) for flat in (vector.to(product), product))
        for weight, gradient in zip(self._weights, self._gradients(), strict=True):
            if gradient:
                along = [pieces[index].to(part) for index, part in gradient.items()]
                found = self._differentiate(list(gradient.values()), along, retain_graph=True)
                for index, part in found.items():
                    sums[index].add_(part.to(product), alpha=weight)
            del gradient  # before the next graph is built
        if not product.norm().isfinite():
            raise NotFiniteError(
                "The loss is finite, but its second derivative is not. Look for a square root, "
                "norm or logarithm of zero, and add a small constant there."
            )
        return product.div_(sum(self._weights))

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
        generator = generator_for(torch.device("cpu"), self._seed, "curvature", *key)
        return torch.randn(self.size, generator=generator).to(self.device, self.dtype)

    def split(self, flat: Tensor) -> Vector:
        """Return views of a flat vector, shaped and named like the parameters."""
        pieces = flat.split([p.numel() for p in self._parameters])
        return {n: t.view(p.shape) for (n, p), t in zip(self._named.items(), pieces, strict=True)}

    def join(self, vector: Mapping[str, Tensor]) -> Tensor:
        """Flatten the user's vector, in which a parameter that is left out counts as zero."""
        flat = torch.zeros(self.size, dtype=self.dtype, device=self.device)
        pieces, known = self.split(flat), models.parameters_of(self._model)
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
        for position, batch in enumerate(self._batches):
            self.samples += sample_count(batch) or 1
            weight, gradient = self._gradient(position, batch)
            self._weights.append(weight)
            require_second_derivative(gradient.values())
            if entries <= _KEPT_ENTRIES:
                entries += entries_of(gradient.values())
                if entries <= _KEPT_ENTRIES:
                    self._kept.append(gradient)
            del gradient
        if not sum(self._weights):
            raise NoCurvatureError("Every batch has the weight 0, so there is no mean loss.")

    def _gradients(self) -> Iterator[dict[int, Tensor]]:
        yield from self._kept
        if len(self._kept) < len(self._weights):
            for position, batch in enumerate(self._batches):
                if position >= len(self._kept):
                    yield self._gradient(position, batch)[1]

    def _gradient(self, position: int, batch: Any) -> tuple[float, dict[int, Tensor]]:
        """Return a batch's weight, and those parts of its gradient that are not constant."""
        self._rng.seed(0, "evaluation", position)  # the noise that `evaluate` sees
        score = self._objective(self._model, widened(to_device(batch, self.device)))
        if not score.weight:
            return 0.0, {}
        if not math.isfinite(value := score.loss.item()):
            raise NotFiniteError(f"The loss is {value} on batch {position}: it has no curvature.")
        if not score.loss.requires_grad:
            raise NoCurvatureError(
                "The loss has no gradient with respect to the model's parameters. Compute it "
                "with torch operations, without no_grad(), detach() or item()."
            )
        gradient = self._differentiate([score.loss], None, create_graph=True)
        return score.weight, {index: g for index, g in gradient.items() if g.requires_grad}

    def _differentiate(
        self, outputs: list[Tensor], along: list[Tensor] | None, **options: Any
    ) -> dict[int, Tensor]:
        with translating_autograd_errors():
            found = torch.autograd.grad(
                outputs, self._parameters, along, allow_unused=True, **options
            )
        return {index: part for index, part in enumerate(found) if part is not None}


@contextmanager
def hessian_of(
    model: nn.Module, loss: Loss, data: Data, samples: int | None, seed: int, devices: Devices
) -> Iterator[Hessian]:
    """Yield the Hessian in eval mode, then restore the model's state and the random streams."""
    model = models.unwrap(models.require_module(model))
    objective = Objective(at_step_of(model, loss), "validate")
    seed = check_int("seed", seed, least=0, most=MAX_SEED)
    if count_of(devices) > 1:
        raise ValueError(
            f"Curvature is computed on one device, got devices={devices!r}. Name one, as in "
            'devices="cuda:0".'
        )
    if samples is not None:
        data = draw_samples(data, check_int("samples", samples, least=1), seed)
    batches = EvalData(data, seed=seed)
    if not any(p.numel() for p in _trainable(model).values()):
        raise NoCurvatureError(
            f"{type(model).__name__} has no trainable parameter, so it has no Hessian. "
            "Call model.requires_grad_() first."
        )
    aux = objective.aux_modules(model)
    everything = nn.ModuleList([model, aux])
    with (
        torch.inference_mode(False),
        unmerged(model),
        moved_to(model, devices),
        (rng := objective.rng(model)).preserved(),
        modes.evaluating(aux),
        models.keeping_buffers(everything),
        keeping_weights(model),  # which a layer may constrain as it runs
        twice_differentiable(everything),
    ):

        def total(count: int | None) -> float:
            losses = []
            with closing(batches.read()) as each:
                for position, batch in enumerate(islice(each, count)):
                    rng.seed(0, "evaluation", position)
                    score = objective(model, widened(to_device(batch, models.device_of(model))))
                    losses.append(score.loss.item() if score.weight else 0.0)
            return sum(losses)

        with evaluating_with_gradients(model, total, list(_trainable(model).values())):
            yield Hessian(model, objective, batches, seed)


def _trainable(model: nn.Module) -> dict[str, nn.Parameter]:
    named = models.parameters_of(model).items()
    trainable = {name: parameter for name, parameter in named if parameter.requires_grad}
    if name := next((name for name, p in trainable.items() if p.is_complex()), None):
        raise NoCurvatureError(f"{name!r} is complex. Store it as real pairs, or freeze it.")
    return trainable
