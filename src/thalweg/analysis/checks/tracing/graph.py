"""The record of one pass of the loss: each call of torch, and the values that join them."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from thalweg.analysis.checks.tracing.operations import REARRANGEMENTS


class Line(NamedTuple):
    """A line of the user's code."""

    file: str
    number: int


@dataclass(eq=False, repr=False)
class Value:
    """A tensor as it was at one moment, and what it was computed from.

    Attributes:
        call: The call that made it. None for the batch's tensors, parameters and constants.
        leaf: The tensor itself, if it is a parameter or is trained like one.
        places: The batch's tensors that it comes from, as indices into `tensors(batch)`.
        is_learnt: It comes from a parameter.
        is_hidden: It has passed a layer.
        edge: Where autograd can be asked for its gradient.
    """

    shape: torch.Size
    dtype: torch.dtype
    call: "Call | None" = None
    leaf: Tensor | None = None
    places: frozenset[int] = frozenset()
    is_learnt: bool = False
    is_hidden: bool = False
    is_random: bool = False
    edge: Any = None
    uses: list["Call"] = field(default_factory=list)

    @property
    def is_data(self) -> bool:
        """Whether it comes from the batch, and from no parameter."""
        return bool(self.places) and not self.is_learnt

    @property
    def is_weight(self) -> bool:
        """Whether it comes from parameters alone, as a transposed or normalised one does."""
        return self.is_learnt and not (self.places or self.is_hidden)

    def maker(self) -> "Call | None":
        """Return the call that computed its entries, however they were moved about since."""
        call = self.call
        while call and call.name in REARRANGEMENTS and not call.is_layer and call.inputs:
            call = call.inputs[0].call
        return call


@dataclass(eq=False, repr=False, kw_only=True)
class Call:
    """One call of a function of torch.

    Attributes:
        operands: The tensors behind `inputs`. With `args` and `result`, they are dropped between
            two layers, so that a record holds little more than a training step does.
        line: The innermost line of the user's code.
        module: The innermost of the model's modules. None if the loss itself made the call.
        is_layer: It applies a matrix of weights, as a convolution or an embedding does.
        is_inner: A layer follows it.
        draws: It has used torch's random generator.
        cuts_gradient: An operand needs a gradient, but the result does not.
        is_under_no_grad: The user has switched autograd off.
    """

    name: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    operands: list[Tensor]
    inputs: list[Value]
    outputs: list[Value] = field(default_factory=list)
    line: Line | None
    module: nn.Module | None
    is_layer: bool
    is_inner: bool = False
    draws: bool
    cuts_gradient: bool
    is_under_no_grad: bool

    @property
    def is_first_layer(self) -> bool:
        """Whether it is a layer that gets some of the batch before any other has."""
        return self.is_layer and any(v.places and not v.is_hidden for v in self.inputs)

    def argument(self, position: int, name: str) -> Any:
        """Return an argument, however it was passed."""
        return self.args[position] if position < len(self.args) else self.kwargs.get(name)

    def release(self) -> None:
        """Drop its tensors."""
        self.args, self.kwargs, self.result, self.operands = (), {}, None, []


class Entry(NamedTuple):
    """Where some of the batch first becomes floating point, and so can have a gradient."""

    value: Value
    leaf: Tensor


@dataclass(eq=False, repr=False)
class Trace:
    """The calls of a pass, in order.

    Attributes:
        batch: Its tensors, as they were before the pass.
        returned: What the model's own `forward` has returned. None if the loss has not called it.
        entries: Only if the recorder was asked to differentiate by the batch.
    """

    calls: list[Call]
    loss: Tensor
    loss_value: Value
    batch: list[Tensor]
    returned: set[Value] | None
    entries: list[Entry]

    @cached_property
    def used(self) -> list[Call]:
        """The calls that the loss depends on. Those of metrics are not among them."""
        return self.behind([self.loss_value])

    @cached_property
    def head(self) -> list[Call]:
        """The `used` calls that come after the last layer."""
        return [call for call in self.used if not (call.is_inner or call.is_layer)]

    @cached_property
    def input_places(self) -> frozenset[int]:
        """The places of the batch's tensors that go into a layer."""
        layers = (call for call in self.calls if call.is_layer)
        return frozenset(p for call in layers for value in call.inputs for p in value.places)

    def behind(self, values: Iterable[Value]) -> list[Call]:
        """Return the calls that these values depend on, in order."""
        found = set(_reached((v.call for v in values), lambda call: (v.call for v in call.inputs)))
        return [call for call in self.calls if call in found]

    def after(self, values: Iterable[Value]) -> list[Call]:
        """Return the calls that depend on these values, in order."""
        found = set(_reached(uses_of(values), lambda call: uses_of(call.outputs)))
        return [call for call in self.calls if call in found]


def uses_of(values: Iterable[Value]) -> list[Call]:
    """Return the calls that take any of these values."""
    return [call for value in values for call in value.uses]


def consumers(values: Iterable[Value], passes_on: Callable[[Call], bool]) -> list[Call]:
    """Return the calls that take these values, beyond those that only pass them on."""
    return [
        call
        for use in uses_of(values)
        for call in (consumers(use.outputs, passes_on) if passes_on(use) else [use])
    ]


def _reached(
    start: Iterable[Call | None], neighbours: Callable[[Call], Iterable[Call | None]]
) -> Iterator[Call]:
    waiting, seen = list(start), set()
    while waiting:
        if (call := waiting.pop()) is not None and call not in seen:
            seen.add(call)
            waiting += neighbours(call)
            yield call
