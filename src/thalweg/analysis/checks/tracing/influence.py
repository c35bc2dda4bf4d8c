"""Which entries of the batch an output depends on, read from its gradient.

The gradient of an entry that an output does not use is exactly 0, and autograd follows any
sorting, packing or routing on the way. So no axis of a hidden tensor needs to be known.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from thalweg.analysis.checks.tracing import operations
from thalweg.analysis.checks.tracing.graph import Call, Entry, Trace, Value
from thalweg.analysis.checks.tracing.positions import Positions
from thalweg.analysis.checks.tracing.predictions import predictions_in

# Of the largest entry. A convolution through an FFT leaves rounding errors where 0 is meant.
_NEGLIGIBLE = 1e-5


@dataclass(frozen=True, eq=False)
class Input:
    """Some of the batch, where it enters the model.

    Attributes:
        numbers: The numbers that `Positions` gives to its entries.
        tokens: Their values, if they are integers, after any masking that the loss has done.
    """

    entry: Entry
    numbers: Tensor
    tokens: Tensor | None


class Influence:
    """A pass that is differentiable by the batch, under one reading of the batch's axes."""

    def __init__(self, trace: Trace, axes: Sequence[int | None]) -> None:
        self.trace, self.positions = trace, Positions(trace.batch, axes)
        self.predictions = predictions_in(trace, self.positions)
        self.inputs = [one for entry in trace.entries if (one := self._input(entry))]
        order = torch.randperm(self.positions.count, generator=torch.Generator().manual_seed(0))
        self._is_in_first_half = order % 2 == 0

    def on_inputs(self, outputs: Tensor, chosen: Tensor) -> list[Tensor]:
        """Return how much each entry of each input moves the chosen outputs. 0 is not at all."""
        sizes = _gradient_sizes(outputs, chosen, [one.entry.leaf for one in self.inputs])
        return [
            torch.zeros_like(one.numbers, dtype=torch.float)
            if size is None
            else size.reshape(*one.numbers.shape, -1).sum(-1)
            for one, size in zip(self.inputs, sizes, strict=True)
        ]

    def between_halves(self, outputs: Tensor, samples: Tensor) -> tuple[float, float]:
        """Return how much half of the samples' outputs depend on their own inputs, and on others'.

        Args:
            samples: The sample that each output belongs to, or -1.
        """
        own = other = 0.0
        for first in (True, False):
            sizes = self.on_inputs(outputs, self._in_half(samples, first))
            for size, of_input in zip(sizes, self._samples_of_inputs, strict=True):
                own += float(size[self._in_half(of_input, first)].sum())
                other += float(size[self._in_half(of_input, not first)].sum())
        return own, other

    def last_shared(self, output: Value, outputs: Tensor, samples: Tensor) -> Call | None:
        """Return the last call that uses one entry for the outputs of several samples."""
        calls = self.trace.behind([output])
        values = [*{value for call in calls for value in call.inputs if value.edge}]
        halves = (
            _gradient_sizes(outputs, self._in_half(samples, first), [v.edge for v in values])
            for first in (True, False)
        )
        shared = {
            value
            for value, first, second in zip(values, *halves, strict=True)
            if first is not None and second is not None and ((first > 0) & (second > 0)).any()
        }
        users = [call for call in reversed(calls) if shared.intersection(call.inputs)]
        # A residual connection also takes the entries that the layer beside it shares.
        return next((call for call in users if not _keeps_entries_apart(call)), None)

    @contextmanager
    def blocking(self, values: Iterable[Value]) -> Iterator[None]:
        """Let no gradient pass these values within the block."""
        with ExitStack() as hooks:
            for edge in (value.edge for value in values if value.edge):
                hooks.enter_context(edge.node.register_prehook(partial(_zeroed, edge.output_nr)))
            yield

    @cached_property
    def _samples_of_inputs(self) -> list[Tensor]:
        return [self.positions.samples(one.numbers) for one in self.inputs]

    def _in_half(self, samples: Tensor, first: bool) -> Tensor:
        return (samples >= 0) & (self._is_in_first_half.to(samples.device)[samples] == first)

    def _input(self, entry: Entry) -> Input | None:
        if (call := entry.value.call) is None:
            numbers = self.positions.of(entry.value)
            return None if numbers is None else Input(entry, numbers, None)
        place = next(at for at, value in enumerate(call.inputs) if value.is_data)
        numbers = self.positions.of(call.inputs[place])
        if numbers is None or entry.value.shape[: numbers.ndim] != numbers.shape:
            return None
        tokens = call.operands[place] if call.operands else None
        if (source := call.inputs[place].call) and source.name == "one_hot":
            numbers, tokens = numbers[..., 0], source.operands[0]
        return Input(entry, numbers, tokens)


def _keeps_entries_apart(call: Call) -> bool:
    sizes = {value.shape.numel() for value in (*call.inputs, *call.outputs) if value.places}
    return len(sizes) == 1 and (
        operations.is_pointwise(call.name) or call.name in operations.RESHAPES
    )


def _gradient_sizes(outputs: Tensor, chosen: Tensor, by: list[Any]) -> list[Tensor | None]:
    if not (outputs.requires_grad and by):
        return [None] * len(by)
    # Random weights, since a plain sum of probabilities or of normalised outputs is constant.
    generator, weights = torch.Generator().manual_seed(0), chosen.to(outputs.dtype)
    for axis, size in enumerate(outputs.shape):  # a product, which is quick for a large vocabulary
        noise = torch.randn(size, *[1] * (outputs.ndim - axis - 1), generator=generator)
        weights = weights * noise.to(outputs)
    gradients = torch.autograd.grad(outputs, by, weights, retain_graph=True, allow_unused=True)
    return [None if gradient is None else _size(gradient) for gradient in gradients]


def _zeroed(place: int, gradients: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
    return tuple(g * 0 if at == place and g is not None else g for at, g in enumerate(gradients))


def _size(gradient: Tensor) -> Tensor:
    size = gradient.to_dense().abs().float().nan_to_num(0, 0)
    return size * (size > _NEGLIGIBLE * size.max()) if size.numel() else size
