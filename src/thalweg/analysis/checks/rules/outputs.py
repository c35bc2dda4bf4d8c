"""Outputs that are not what their criterion expects: logits, log-probabilities or free values."""

import math
from collections.abc import Iterator

from torch import Tensor

from thalweg.analysis.checks.job import CheckedJob
from thalweg.analysis.checks.tracing.graph import Call, Trace, Value
from thalweg.runs.finding import Finding
from thalweg.runs.wording import number

# The functions that take logits, and whether their second argument is the axis of the classes.
_TAKE_LOGITS = {
    "cross_entropy": False,
    "binary_cross_entropy_with_logits": False,
    "multilabel_soft_margin_loss": False,
    "log_sigmoid": False,
    "sigmoid": False,
    "log_softmax": True,
    "logsumexp": True,
    "softmax": True,
}
_TAKE_LOGS = ("nll_loss", "kl_div", "ctc_loss")
_RANGES = {
    "relu": (0, math.inf),
    "softplus": (0, math.inf),
    "exp": (0, math.inf),
    "sigmoid": (0, 1),
    "softmax": (0, 1),
    "tanh": (-1, 1),
}
_ROUNDING = 0.02  # of a sum in bfloat16
_OUT_OF_RANGE = 0.05


def double_softmax(job: CheckedJob) -> Iterator[Finding]:
    """Find probabilities that are taken for logits, in training or else in validation."""
    yield from [*_softmax_twice(job, job.training)] or _softmax_twice(job, job.validation)


def _softmax_twice(job: CheckedJob, trace: Trace) -> Iterator[Finding]:
    for call in trace.head:
        if call.name not in _TAKE_LOGITS or not call.inputs[0].is_learnt:
            continue
        maker = _unscaled(call.inputs[0]).maker()
        first = maker.name if maker and maker.name in ("softmax", "sigmoid") else None
        if first is None and not _are_probabilities(call):
            continue
        what = f"the result of a {first}" if first else "values that are positive and sum to 1"
        yield Finding(
            kind="double_softmax",
            severity="problem",
            title=f"The {'' if trace is job.training else 'validation '}loss takes probabilities "
            "for logits.",
            evidence=f"{call.name} expects logits, and gets {what}. Those lie between 0 and 1, so "
            "the model can never be confident, and its gradients are weak.",
            next_step=f"Remove the {first or 'normalisation'} before {call.name}. Apply it only "
            "where you need probabilities, as in prediction.",
            **job.at(maker or call),
        )


def missing_log_softmax(job: CheckedJob) -> Iterator[Finding]:
    """Find logits or probabilities that are taken for log-probabilities."""
    for call in job.training.head:
        if call.name not in _TAKE_LOGS or not call.inputs[0].is_learnt:
            continue
        if (largest := float(call.operands[0].detach().max())) <= _ROUNDING / 20:
            continue
        maker = call.inputs[0].maker()
        is_softmax = maker is not None and maker.name == "softmax"
        yield Finding(
            kind="missing_log_softmax",
            severity="problem",
            title=f"{call.name} does not get log-probabilities.",
            evidence=f"A log-probability is never positive, but its input reaches "
            f"{number(largest, 3)}. So the loss is no likelihood, and may fall below 0.",
            next_step="Use log_softmax in place of softmax."
            if is_softmax
            else f"Apply log_softmax over the classes before {call.name}.",
            **job.at(maker if maker and is_softmax else call),
        )


def output_activation(job: CheckedJob) -> Iterator[Finding]:
    """Find a last activation that keeps the outputs from their targets."""
    for prediction in job.require_predictions():
        if (maker := prediction.output.maker()) is None or maker.name not in _RANGES:
            continue
        (low, high), targets = _RANGES[maker.name], prediction.targets.float()
        share = float(((targets < low - _ROUNDING) | (targets > high + _ROUNDING)).float().mean())
        span = f"below {low}" if math.isinf(high) else f"outside {low} to {high}"
        if prediction.is_regression and share > _OUT_OF_RANGE:
            harm = (
                f"but {share:.0%} of the first batch's targets are. They run from "
                f"{number(float(targets.min()), 3)} to {number(float(targets.max()), 3)}"
            )
        elif prediction.call.name in _TAKE_LOGITS and maker.name in ("relu", "tanh"):
            harm = f"but {prediction.call.name} needs logits that can take any value"
        else:
            continue
        yield Finding(
            kind="output_activation",
            severity="problem",
            title=f"A {maker.name} after the last layer keeps the outputs from their targets.",
            evidence=f"Its result is never {span}, {harm}.",
            next_step=f"Remove that {maker.name}"
            + (", or scale the targets into its range." if prediction.is_regression else "."),
            **job.at(maker),
        )


def _unscaled(value: Value) -> Value:
    """Look through a division by a temperature."""
    call = value.maker()
    if call and call.name in ("mul", "div") and not any(one.shape for one in call.inputs[1:]):
        return call.inputs[0]
    return value


def _are_probabilities(call: Call) -> bool:
    values: Tensor = call.operands[0].detach().float()
    if call.name == "cross_entropy":
        axis = min(1, values.ndim - 1)
    elif not _TAKE_LOGITS[call.name] or not isinstance(axis := call.argument(1, "dim"), int):
        return False
    has_choice = values.ndim > 0 and values.shape[axis] > 1 and values.numel() > values.shape[axis]
    sums = values.sum(axis)
    return has_choice and bool((values >= 0).all()) and bool((sums - 1).abs().max() < _ROUNDING)
