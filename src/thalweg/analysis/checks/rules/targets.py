"""Targets that are not what their criterion expects, or that the loss steers away from."""

from collections.abc import Iterator

import torch
from torch import Tensor

from thalweg.analysis.checks.job import CheckedJob
from thalweg.analysis.checks.tracing import operations
from thalweg.analysis.checks.tracing.predictions import Prediction
from thalweg.runs.finding import CheckSkippedError, Finding
from thalweg.runs.wording import number

_ASYMMETRIC = operations.BINARY_CRITERIA | {"cross_entropy"}
_TAKE_SIGNS = {
    "soft_margin_loss": 1,
    "hinge_embedding_loss": 1,
    "margin_ranking_loss": 2,
    "cosine_embedding_loss": 2,
}
_ROUNDING = 0.02


def swapped_arguments(job: CheckedJob) -> Iterator[Finding]:
    """Find a criterion that gets the targets as its predictions."""
    for call in job.training.head:
        if call.name in _ASYMMETRIC and call.inputs[0].is_data and call.operands[1].requires_grad:
            yield Finding(
                kind="swapped_arguments",
                severity="problem",
                title=f"{call.name} gets its arguments the wrong way round.",
                evidence="Its input comes from the batch, and its target from the model.",
                next_step="Pass the model's output first, and the target second.",
                **job.at(call),
            )


def target_range(job: CheckedJob) -> Iterator[Finding]:
    """Find targets for which a criterion is not defined, although it computes something."""
    for call in job.training.head:
        if call.name not in _ASYMMETRIC and call.name not in _TAKE_SIGNS:
            continue
        targets = call.operands[_TAKE_SIGNS.get(call.name, 1)]
        is_whole = call.result.ndim == 0 and call.kwargs.get("weight") is None  # none is masked
        if is_whole and not targets.requires_grad and (wanted := _expected(call.name, targets)):
            low, high = (number(float(end), 3) for end in targets.aminmax())
            yield Finding(
                kind="target_range",
                severity="problem",
                title=f"The targets do not suit {call.name}.",
                evidence=f"It expects {wanted}. These are not, and run from {low} to {high}.",
                next_step="Encode the targets as it expects: divide a mask by 255, or map the "
                "labels. Several labels for one sample need binary_cross_entropy_with_logits.",
                **job.at(call),
            )


def loss_sign(job: CheckedJob) -> Iterator[Finding]:
    """Find a loss that falls as the outputs move away from their targets."""
    if len(job.predictions) != 1 or job.child or not job.training.loss.requires_grad:
        raise CheckSkippedError("the loss has no single pair of outputs and targets")
    (prediction,) = job.predictions
    if job.training.loss_value.places - prediction.output.places - prediction.target.places:
        raise CheckSkippedError("the loss has weights or rewards, which may be negative")
    slopes = _slopes(prediction)
    if int((slopes > 0).sum()) > 0.95 * int(slopes.count_nonzero()):
        yield Finding(
            kind="loss_sign",
            severity="problem",
            title="The loss rewards wrong outputs.",
            evidence="In the first batch, it rises as the outputs move towards their targets.",
            next_step="Negate it: a similarity, an overlap or a log-likelihood is to be maximised.",
            **job.at(prediction.call),
        )


def _expected(name: str, targets: Tensor) -> str | None:
    """Say what the criterion expects, if the targets are something else."""
    if name in _TAKE_SIGNS:
        return None if (targets.abs() == 1).all() or (targets < 0).any() else "1 and -1"
    if not targets.is_floating_point():
        return None
    if name == "cross_entropy":
        sums = targets.float().sum(min(1, targets.ndim - 1))
        is_multilabel = ((targets == 0) | (targets == 1)).all() and (sums > 1).any()
        return "probabilities that sum to 1" if is_multilabel or (targets < 0).any() else None
    is_inside = (targets >= -_ROUNDING) & (targets <= 1 + _ROUNDING)
    return None if (is_inside | targets.isnan()).all() else "probabilities, from 0 to 1"


def _slopes(prediction: Prediction) -> Tensor:
    """Return how the loss changes as each row of the outputs gets better."""
    call, scores, maker = prediction.call, prediction.scores, prediction.output.maker()
    is_likelihood = maker is not None and maker.name in ("log_softmax", "softmax", "log")
    towards: Tensor | int
    if call.name in operations.CRITERIA:
        scores, towards = call.result, -1
    elif prediction.is_regression:
        towards = prediction.targets - scores.detach()
    elif is_likelihood and call.name in ("gather", "getitem"):  # those of the right classes
        towards = 1
    elif call.name == "cosine_similarity" or (is_likelihood and call.name == "mul"):
        towards = prediction.targets
    else:
        raise CheckSkippedError("the loss is of no known form")
    (gradient,) = torch.autograd.grad(prediction.loss, scores, retain_graph=True)
    slopes: Tensor = torch.atleast_1d(gradient * towards)
    return slopes.reshape(len(slopes), -1).sum(1)
