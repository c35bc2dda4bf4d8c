"""An output that depends on other samples of its batch than its own."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from thalweg.analysis.checks.job import CheckedJob
from thalweg.analysis.checks.tracing import operations
from thalweg.analysis.checks.tracing.graph import Call, Trace, Value
from thalweg.analysis.checks.tracing.influence import Influence
from thalweg.core.torch_compat import BatchNorm
from thalweg.runs.finding import CheckSkippedError, Finding
from thalweg.runs.wording import percent

_SEQUENCE_LAYERS = ("multi_head_attention_forward", "lstm", "gru", "rnn_tanh", "rnn_relu")
_PAIRINGS = ("flip", "roll", "getitem", "index_select")


class _Output(NamedTuple):
    """Entries that each belong to one sample.

    Attributes:
        criterion: Holds them against their targets. Without one, their axis is a guess.
    """

    value: Value
    entries: Tensor
    samples: Tensor
    criterion: Call | None


def mixes_samples(job: CheckedJob) -> Iterator[Finding]:
    """Differentiate half of the samples' outputs by the inputs of the other half, in eval mode."""
    influence, is_tested = job.influence, False
    if influence.positions.count < 2:
        raise CheckSkippedError("a batch cannot be divided into samples")
    job.require_samples()
    for output in _outputs(influence, guessing=not job.child):
        own, other = influence.between_halves(output.entries, output.samples)
        if not own + other or (output.criterion is None and own < 1.1 * other):
            continue
        if not other:
            is_tested = True
            continue
        mixer = influence.last_shared(output.value, output.entries, output.samples)
        if mixer and isinstance(mixer.module, BatchNorm):
            raise CheckSkippedError("a BatchNorm without running statistics mixes them on purpose")
        if mixer is None or not _is_deliberate(influence.trace, mixer, influence.positions.count):
            yield _finding(job, output, mixer, other / (own + other))
            return
    if not is_tested:
        raise CheckSkippedError("no output could be traced back to a sample of its own")


def _outputs(influence: Influence, *, guessing: bool) -> Iterator[_Output]:
    positions = influence.positions
    for one in influence.predictions:
        yield _Output(one.output, one.scores, positions.samples(one.scored), one.call)
    # What the model returns, for a loss that has no targets, or pairs the samples itself.
    for call in influence.trace.head if guessing else ():
        for value, tensor in zip(call.inputs, call.operands, strict=True):
            is_returned = call.module is None and value.call and value.call.module is not None
            sides = [size % positions.count == 0 for size in value.shape]
            if is_returned and value.shape[:1] == (positions.count,) and not any(sides[1:]):
                rows = torch.arange(positions.count, device=tensor.device)
                yield _Output(value, tensor, rows.view(-1, *[1] * (tensor.ndim - 1)), None)


def _is_deliberate(trace: Trace, call: Call, count: int) -> bool:
    if call.name in _PAIRINGS:  # as mixup does, with the targets too
        of_targets = (c for c in trace.head if c is not call and c.inputs and c.inputs[0].is_data)
        is_random = any(value.is_random for value in call.inputs[1:])
        return is_random or any(_pairs_rows(other, call.name) for other in of_targets)
    fixed = [value.shape for value in call.inputs if not value.is_learnt]
    if call.name in operations.PRODUCTS and (count, count) in fixed:  # a graph's adjacency
        return True
    if call not in trace.head:
        return False
    if call.name in ("softmax", "log_softmax", "normalize"):  # over pairs, or over a ranked list
        return sum(size > 1 for size in call.inputs[0].shape) < 2 or _has_pairs(call, count)
    hidden = sum(value.is_hidden for value in call.inputs)
    is_product = hidden > 1 and (call.name in operations.PRODUCTS or _has_pairs(call, count))
    return call.module is None or is_product


def _pairs_rows(call: Call, name: str) -> bool:
    return call.name == name and (name in ("flip", "roll") or len(call.inputs) > 1)


def _has_pairs(call: Call, count: int) -> bool:
    return sum(size % count == 0 for size in call.outputs[0].shape) > 1


def _finding(job: CheckedJob, output: _Output, mixer: Call | None, share: float) -> Finding:
    influence = job.influence
    reshape = _scrambling(influence.trace, output.value, influence.positions.count)
    if reshape:
        before, after = tuple(reshape.inputs[0].shape), tuple(reshape.outputs[0].shape)
        cause = f"{reshape.name} turns the shape {before} into {after}, but moves no entry."
        fix = "Move the axes with transpose or permute, and reshape only after that."
    elif mixer is None:
        cause = "The outputs and the targets are in different orders."
        fix = "Sort, transpose and flatten both in the same way."
    elif mixer.name in _SEQUENCE_LAYERS:
        cause = "A layer for sequences takes the axis of the samples for that of time."
        fix = "Change its batch_first, or transpose its input."
    else:
        mixer = _reduction_behind(mixer)
        cause = f"They meet in {mixer.name}."
        fix = "Check the axis of each softmax, mean or normalisation on that line."
    call = reshape or mixer or output.criterion
    assert call
    return Finding(
        kind="mixes_samples",
        severity="problem",
        title="A sample's output depends on the other samples of its batch.",
        evidence=f"In eval mode, {percent(share)} of the gradient of half of the outputs goes to "
        f"the other half's inputs, where none should. {cause}",
        next_step=fix,
        **job.at(call),
    )


def _reduction_behind(call: Call) -> Call:
    """Go back from `x - mean` to the call that has computed the mean."""
    first = call
    while operations.is_pointwise(call.name) or (
        call is not first and call.name in operations.REARRANGEMENTS
    ):
        smallest = min((v for v in call.inputs if v.places), key=lambda value: value.shape.numel())
        if smallest.call is None:
            break
        call = smallest.call
    return call


def _scrambling(trace: Trace, output: Value, count: int) -> Call | None:
    """Return a reshape after which the axis of the samples has another place in memory."""

    def strides(shape: torch.Size) -> set[int]:
        return {math.prod(shape[:axis]) for axis, size in enumerate(shape) if size == count}

    for call in trace.behind([output]):
        if call.name in operations.RESHAPES and call.inputs[0].places:
            before, after = strides(call.inputs[0].shape), strides(call.outputs[0].shape)
            if before and after and not before & after:
                return call
    return None
