"""The places where a pass holds the model's outputs against targets from the batch."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from thalweg.analysis.checks.tracing import operations
from thalweg.analysis.checks.tracing.graph import Call, Trace, Value
from thalweg.analysis.checks.tracing.positions import Positions

_BY_INDEX = ("gather", "getitem")
_BY_HAND = (*_BY_INDEX, "sub", "mul", "xlogy", "cosine_similarity")
_MOST = 4


@dataclass(eq=False)
class Prediction:
    """Outputs and their targets.

    Attributes:
        call: A criterion, or the arithmetic that stands for one.
        scores: The entries that the loss is made from. They are `outputs`, or some of them.
        numbers: The numbers that `Positions` gives to the targets. They broadcast to `scores`.
    """

    call: Call
    output: Value
    target: Value
    outputs: Tensor
    targets: Tensor
    scores: Tensor
    numbers: Tensor
    loss: Tensor

    @cached_property
    def scored(self) -> Tensor:
        """`numbers`, with 0 where the loss ignores or masks the entry."""
        if not (self.scores.requires_grad and self.loss.requires_grad):
            return self.numbers
        (gradient,) = torch.autograd.grad(
            self.loss, self.scores, retain_graph=True, materialize_grads=True
        )
        return self.numbers * (gradient.abs().sum_to_size(self.numbers.shape) != 0)

    @property
    def is_regression(self) -> bool:
        """Whether the outputs are meant to equal the targets."""
        is_distance = self.call.name in operations.REGRESSION_CRITERIA or self.call.name == "sub"
        return is_distance and self.outputs.shape == self.targets.shape

    @property
    def has_class_indices(self) -> bool:
        """Whether each target names one of the outputs."""
        is_choice = self.call.name in (*operations.CLASS_CRITERIA, *_BY_INDEX)
        return is_choice and not self.targets.is_floating_point()

    def classes(self) -> tuple[Tensor, Tensor] | None:
        """Return logits of shape (rows, classes) and each row's label, if it classifies rows."""
        outputs, targets = self.outputs.detach().float(), self.targets.detach()
        name = self.call.name
        if name in operations.BINARY_CRITERIA and outputs.shape[:1] == (outputs.numel(),):
            logits = outputs.flatten() if name.endswith("logits") else outputs.flatten().logit(1e-7)
            return torch.stack([-logits, logits], 1) / 2, (targets.flatten() > 0.5).long()
        if outputs.ndim != 2:
            return None
        if self.has_class_indices:
            return (outputs, targets.flatten()) if targets.numel() == len(outputs) else None
        is_soft = targets.shape == outputs.shape and name in ("cross_entropy", "mul", "kl_div")
        if is_soft and outputs.shape[1] > 1 and (targets.float().sum(1) - 1).abs().max() < 1e-2:
            return outputs, targets.argmax(1)
        return None


def predictions_in(trace: Trace, positions: Positions) -> list[Prediction]:
    """Find the predictions in torch's criteria, or else in a loss that is written by hand."""
    for names in (operations.CRITERIA, _BY_HAND):
        calls = (call for call in trace.head if call.name in names)
        if found := [one for call in calls if (one := _prediction(call, trace, positions))]:
            return found[:_MOST]
    return []


def _prediction(call: Call, trace: Trace, positions: Positions) -> Prediction | None:
    pairs = [*zip(call.inputs, call.operands, strict=True)]
    output = next(((v, t) for v, t in pairs if v.is_learnt and v.places), None)
    target = next(((v, t) for v, t in pairs if v.is_data and positions.of(v) is not None), None)
    if output is None or target is None:
        return None
    scores, numbers = output[1], positions.of(target[0])
    assert numbers is not None
    if call.name in _BY_INDEX:
        scores = call.result
        if scores.shape != numbers.shape or target[1].dtype == torch.bool:
            return None
    elif call.name in operations.CRITERIA and numbers.ndim == scores.ndim - 1 > 0:
        numbers = numbers.unsqueeze(1)  # a label stands for all of its classes
    if numbers.ndim != scores.ndim or any(
        own not in (1, size) for own, size in zip(numbers.shape, scores.shape, strict=True)
    ):
        return None
    return Prediction(call, output[0], target[0], output[1], target[1], scores, numbers, trace.loss)
