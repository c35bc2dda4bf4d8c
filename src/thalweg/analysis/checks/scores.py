"""How a model's present weights do on each sample of a dataset."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from thalweg.analysis.checks.budget import USED_UP, Budget
from thalweg.analysis.checks.job import CheckedJob
from thalweg.analysis.checks.loading import Dataset, numbered
from thalweg.analysis.checks.tracing import operations
from thalweg.analysis.checks.tracing.positions import Positions
from thalweg.analysis.checks.tracing.predictions import Prediction, predictions_in
from thalweg.runs.finding import CheckSkippedError

Task = Literal["classes", "values", "structures"]

_FEWEST = 50  # samples
_MOST_COLUMNS = 64


@dataclass(frozen=True)
class Scores:
    """An entry or a row for each sample that was scored.

    Attributes:
        task: A sample has one of some "classes", or "values" that are regressed, or "structures"
            of labels, such as a text or a mask.
        errors: By task: the largest other logit less that of the label, the mean absolute
            residual, or the mean loss.
        labels: Empty unless there are classes.
        outputs: A few columns of the outputs. Empty for structures.
        targets: The same columns of the targets, which are one-hot for classes.
    """

    task: Task
    indices: list[Any]
    errors: Tensor
    labels: Tensor
    outputs: Tensor
    targets: Tensor


def scores_of(job: CheckedJob, dataset: Dataset, limit: Budget | int) -> Scores:
    """Score the samples, for as long as a budget allows, or as many as a number says."""
    parts: list[Scores] = []
    count = 0
    with dataset.reading() as batches:
        for batch, indices in numbered(batches, job.axes):
            if count >= limit if isinstance(limit, int) else not limit.left:
                break
            # A model that is not made for batches of one may squeeze their axis away.
            if indices[1:] or job.positions.count == 1:
                parts.append(_of_batch(job, batch, indices))
                count += len(parts[-1].indices)
    if count < _FEWEST:
        is_late = isinstance(limit, Budget) and not limit.left
        raise CheckSkippedError(USED_UP if is_late else f"there are fewer than {_FEWEST} samples")
    names = "errors", "labels", "outputs", "targets"
    columns = (torch.cat([getattr(part, name).cpu() for part in parts]) for name in names)
    return Scores(parts[0].task, [index for part in parts for index in part.indices], *columns)


def _of_batch(job: CheckedJob, batch: Any, indices: list[Any]) -> Scores:
    trace = job.trace(batch, validating=True)
    positions = Positions(trace.batch, job.axes)
    for prediction in predictions_in(trace, positions):
        samples = positions.samples(prediction.numbers)
        for score in (_of_rows, _of_losses):
            if found := score(prediction, samples, indices):
                return found
    raise CheckSkippedError("the loss does not hold each sample against a target of its own")


def _of_rows(prediction: Prediction, samples: Tensor, indices: list[Any]) -> Scores | None:
    """Score outputs that have a row for each sample."""
    rows = samples.reshape(len(samples), -1)[:, 0] if samples.ndim else samples[None]
    if not rows.sort().values.cpu().equal(torch.arange(len(indices))):
        return None
    if classes := prediction.classes():
        is_scored = (classes[1] >= 0) & (classes[1] < classes[0].shape[1])
        logits, labels, rows = (one[is_scored] for one in (*classes, rows))
        is_label = torch.arange(logits.shape[1], device=logits.device) == labels[:, None]
        errors = logits.masked_fill(is_label, -torch.inf).amax(1) - logits[is_label]
        few = _few(logits.log_softmax(1).clamp(min=-20)), _few(is_label)
        return Scores("classes", [indices[row] for row in rows.tolist()], errors, labels, *few)
    if not prediction.is_regression:
        return None
    outputs, targets = (t.reshape(len(t), -1) for t in (prediction.outputs, prediction.targets))
    errors = (outputs.float() - targets).abs().mean(1)
    own = [indices[row] for row in rows.tolist()]
    return Scores("values", own, errors, rows[:0], _few(outputs), _few(targets))


def _of_losses(prediction: Prediction, samples: Tensor, indices: list[Any]) -> Scores | None:
    """Average a criterion's own losses over each sample's labels."""
    call = prediction.call
    if call.name not in operations.CLASS_CRITERIA | operations.BINARY_CRITERIA:
        return None
    unreduced = {"reduction": "none", "size_average": None, "reduce": None}
    losses = call.function(*call.args, **call.kwargs | unreduced).float()
    samples = samples.select(1, 0) if samples.ndim > losses.ndim else samples
    is_scored = samples >= 0
    if prediction.has_class_indices:
        is_scored &= prediction.targets != call.kwargs.get("ignore_index")
    sums, counts = (samples[is_scored].bincount(w, len(indices)) for w in (losses[is_scored], None))
    nothing = losses.new_empty(0)
    return Scores("structures", indices, sums / counts, nothing, nothing, nothing)


def _few(columns: Tensor) -> Tensor:
    return columns[:, :: math.ceil(columns.shape[1] / _MOST_COLUMNS)].float()
