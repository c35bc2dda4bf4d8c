"""Following each entry of the batch through the slicing and reshaping that a pass does."""

import math
from collections.abc import Sequence
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from thalweg.analysis.checks.tracing import operations
from thalweg.analysis.checks.tracing.graph import Call, Value
from thalweg.core.batches import map_leaves


class Positions:
    """Numbers the entries of a batch from 1, and finds those numbers for what is made of them.

    Within each tensor the numbers run sample by sample, so that a tensor is a table with a row
    for each sample, wherever its axis of samples lies. 0 stands for no entry of the batch.

    Args:
        axes: For each of the batch's tensors, the axis of its samples, if it has one.
    """

    def __init__(self, batch: Sequence[Tensor], axes: Sequence[int | None]) -> None:
        self.batch, self.axes = batch, axes
        sizes = [0 if a is None else t.numel() for t, a in zip(batch, axes, strict=True)]
        counts = [t.shape[a] for t, a in zip(batch, axes, strict=True) if a is not None]
        self.count = counts[0] if counts else 0
        self._starts = [*accumulate(sizes, initial=1)]
        self._known: dict[Value, Tensor | None] = {}

    def of(self, value: Value) -> Tensor | None:
        """Return the number behind each of its entries, or None if they have no single source."""
        if value not in self._known:
            found = self._find(value) if value.places else None
            self._known[value] = found if found is not None and found.any() else None
        return self._known[value]

    def samples(self, numbers: Tensor) -> Tensor:
        """Return the sample that each number belongs to, or -1."""
        starts = torch.tensor(self._starts, device=numbers.device)
        places = (torch.bucketize(numbers.contiguous(), starts, right=True) - 1).clamp(min=0)
        widths = (starts.diff() // self.count).clamp(min=1)
        return torch.where(numbers > 0, (numbers - starts[places]) // widths[places], -1)

    def place(self, numbers: Tensor) -> int:
        """Return the place of the batch's tensor that the last of these numbers is in."""
        last = int(numbers.max())
        return sum(start <= last for start in self._starts) - 1

    def columns(self, numbers: Tensor) -> Tensor:
        """Return each number's column in the table of their tensor. It is negative for others."""
        place = self.place(numbers)
        own = numbers - self._starts[place]
        return torch.where(own >= 0, own % (self.batch[place].numel() // self.count), -1)

    def table(self, numbers: Tensor, values: Tensor, empty: float = math.nan) -> Tensor:
        """Put values at their numbers in the table of their tensor, on the CPU."""
        place = self.place(numbers)
        own = (numbers - self._starts[place]).cpu()
        flat = torch.full((self.batch[place].numel(),), empty, dtype=torch.float64)
        flat[own[own >= 0]] = values.detach().cpu().expand(own.shape)[own >= 0].double()
        return flat.view(self.count, -1)

    def mask(self, numbers: Tensor) -> Tensor:
        """Mark these numbers in the table of their tensor."""
        return self.table(numbers, torch.ones(())) == 1

    def rows(self, place: int) -> Tensor:
        """Return the table of one of the batch's tensors."""
        moved = self.batch[place].movedim(self.axes[place] or 0, 0)
        return moved.reshape(self.count, -1).cpu().double()

    def _find(self, value: Value) -> Tensor | None:
        if (call := value.call) is None:
            return None if value.is_learnt else self._numbered(min(value.places))
        first = call.inputs[0]
        if call.name in operations.LOOKUPS and (call.name == "one_hot" or not first.places):
            return self._of_index(call, value)
        if call.name == "embedding" or call.name.startswith("scatter"):
            return self._of_index(call, value)
        if value.is_learnt:
            return None
        if call.name in operations.RESHAPES:
            numbers = self.of(first)
            return None if numbers is None else numbers.reshape(value.shape)
        if call.name in operations.MOVES:
            return self._moved(call, value)
        if call.name == "setitem":
            return self._assigned(call)
        if call.name == "argmax" and first.shape[:-1] == value.shape:  # of one-hot labels
            numbers = self.of(first)
            return None if numbers is None else numbers[..., 0]
        return self._joined(call, value) if operations.is_pointwise(call.name) else None

    def _numbered(self, place: int) -> Tensor | None:
        tensor, axis = self.batch[place], self.axes[place]
        if axis is None:
            return None
        numbers = torch.arange(*self._starts[place : place + 2], device=tensor.device)
        return numbers.view(tensor.movedim(axis, 0).shape).movedim(0, axis)

    def _of_index(self, call: Call, value: Value) -> Tensor | None:
        numbers = self.of(next(one for one in call.inputs if one.places))
        if numbers is None or (further := len(value.shape) - numbers.ndim) < 0:
            return None
        return _expanded(numbers[(..., *[None] * further)], value.shape)

    def _moved(self, call: Call, value: Value) -> Tensor | None:
        if not call.args:
            return None
        inputs = iter(call.inputs)
        numbers = map_leaves(lambda tensor: self._or_zeros(next(inputs), tensor), call.args[0])
        if call.name == "pad":
            return F.pad(numbers, call.argument(1, "pad"))
        moved = call.function(numbers, *call.args[1:], **call.kwargs)
        return moved if isinstance(moved, Tensor) else moved[call.outputs.index(value)]

    def _assigned(self, call: Call) -> Tensor:
        target, index, source = call.args
        numbers = self._or_zeros(call.inputs[0], target).clone()
        if isinstance(source, Tensor) and (new := self.of(call.inputs[-1])) is not None:
            numbers[index] = new
        return numbers

    def _joined(self, call: Call, value: Value) -> Tensor | None:
        """Return the numbers of the operand that gives the values, if all agree on the samples."""
        masks_last = sorted(call.inputs, key=lambda one: one.dtype == torch.bool)
        known = (numbers for numbers in map(self.of, masks_last) if numbers is not None)
        found = [one for numbers in known if (one := _expanded(numbers, value.shape)) is not None]
        samples = [*map(self.samples, found)] if found[1:] else []
        for other in samples[1:]:
            if ((other != samples[0]) & (other >= 0) & (samples[0] >= 0)).any():
                return None
        return found[0] if found else None

    def _or_zeros(self, value: Value, like: Tensor) -> Tensor:
        numbers = self.of(value)
        zeros = torch.zeros((), dtype=torch.long, device=like.device).expand(value.shape)
        return zeros if numbers is None else numbers


def _expanded(numbers: Tensor, shape: torch.Size) -> Tensor | None:
    sizes = zip(reversed(numbers.shape), reversed(shape), strict=False)
    fits = numbers.ndim <= len(shape) and all(own in (1, size) for own, size in sizes)
    return numbers.expand(shape) if fits else None
