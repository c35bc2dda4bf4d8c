"""Labels that a trained model contradicts: some of them, or all."""

import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from thalweg.analysis.checks.budget import Budget
from thalweg.analysis.checks.job import NO_VALIDATION, CheckedJob
from thalweg.analysis.checks.rules.outliers import standing_apart
from thalweg.analysis.checks.scores import Scores, scores_of
from thalweg.runs.finding import CheckSkippedError, Finding
from thalweg.runs.wording import counted, number

_FAR, _GAP = 6, 1.7  # as for `standing_apart`, of errors above the median
_LEARNT = 0.55  # of a class's samples that must be right. A rare class may never be learnt
_BAND = 0.5  # of the usual margin
_MOST_OF_VAL = 2000
_RELATED, _TELLING = 2.5, 6  # standard deviations: of a relation, and of the best possible one


def suspect_samples(
    job: CheckedJob, snapshots: Sequence[Callable[[], object]], budget: Budget
) -> Iterator[Finding]:
    """Find the samples with the lowest margins, averaged over training (Pleiss et al., 2020).

    Args:
        snapshots: Each loads some weights into the model. The most telling comes first.
    """
    train, val, count = _averaged(job, snapshots, budget)
    over = f"Averaged over {counted(count, 'snapshot')}"
    if train.task == "classes":
        rows = _contradicted(train, val)
        evidence = (
            f"{over}, the model puts them firmly in another class than their label's, while it has "
            "learnt the rest of that class. Samples that are merely hard lie near the boundary."
        )
    else:
        errors = train.errors.nan_to_num(float(median := train.errors.nanmedian()))
        rows = standing_apart((errors - median).clamp(min=0), _FAR, _GAP)
        if train.task == "values" and _in_the_tail(train)[rows].float().mean() > 0.6:
            rows = rows[:0]
        largest, usual = (number(float(errors.quantile(share)), 3) for share in (1, 0.9))
        measure = "absolute error" if train.task == "values" else "loss"
        evidence = f"{over}, their {measure} is up to {largest}. Nine in ten have under {usual}."
    if len(rows):
        yield Finding(
            kind="suspect_samples",
            severity="problem" if len(rows) > len(train.indices) / 100 else "warning",
            title=f"The {'labels' if train.task == 'classes' else 'targets'} of "
            f"{counted(len(rows), 'training sample')} of {len(train.indices):,} look wrong.",
            evidence=evidence,
            next_step="Look at them, the worst first. Correct them, or leave them out.",
            samples=tuple(dict.fromkeys(train.indices[row] for row in rows.tolist())),
        )


def misaligned_labels(job: CheckedJob, budget: Budget) -> Iterator[Finding]:
    """Find outputs on validation data that are unrelated to its targets, at the model's weights."""
    if not job.given.val:
        raise CheckSkippedError(NO_VALIDATION)
    if any(one.target.places & job.training.input_places for one in job.predictions):
        raise CheckSkippedError("the targets are made from the inputs")
    scores = scores_of(job, dataset := job.given.val[0], budget)
    if scores.task == "structures":
        raise CheckSkippedError("a sample has many labels")
    outputs, targets = (one - one.mean(0) for one in (scores.outputs, scores.targets))
    agreements = (outputs * targets).sum(1).cpu().double()
    if not outputs.norm() > 1e-4 * scores.outputs.norm():
        raise CheckSkippedError("the outputs are the same for all samples")
    if not agreements.abs().sum() > _TELLING * agreements.norm():
        raise CheckSkippedError("too few samples have a target other than the usual one")
    # Without a relation, this is a standard normal variable.
    if (score := float(agreements.sum() / agreements.norm())) < _RELATED:
        yield Finding(
            kind="misaligned_labels",
            title="The model has learnt nothing that holds for new samples.",
            evidence=f"On {len(outputs):,} samples of {dataset.name}, its outputs agree with the "
            f"targets no more than by chance (z = {score:.1f}), and no other rate does better.",
            next_step="Check that each label belongs to its input: look for a shuffle, a sort or a "
            "filter of only one of the two. Check that both sets number the classes alike.",
        )


def _averaged(
    job: CheckedJob, snapshots: Sequence[Callable[[], object]], budget: Budget
) -> tuple[Scores, Scores | None, int]:
    """Return the mean scores of training and of validation, and of how many snapshots they are."""
    given, took = job.given, 0.0
    # Augmentation makes the training samples harder, so that the two could not be compared.
    compares = given.val and given.train.varying_places() == set()
    of_train: list[Scores] = []
    of_val: list[Scores] = []
    for load in snapshots:
        if of_train and budget.left < 1.2 * took:
            break
        before = budget.left
        load()
        limit = len(of_train[0].indices) if of_train else budget.part(0.5)
        of_train.append(scores_of(job, given.train, limit))
        if compares := compares and of_train[0].task == "classes":
            try:
                of_val.append(
                    scores_of(job, given.val[0], min(len(of_train[0].indices), _MOST_OF_VAL))
                )
            except CheckSkippedError:
                compares = False
        took = before - budget.left
    return _mean(of_train), _mean(of_val) if of_val else None, len(of_train)


def _mean(passes: list[Scores]) -> Scores:
    """Average the errors, and keep one entry of a sample that the sampler has drawn again."""
    first, errors = passes[0], torch.stack([one.errors for one in passes]).mean(0)
    once = [*{index: at for at, index in enumerate(first.indices)}.values()]
    if 2 * len(once) < len(errors) and first.indices[0] == first.indices[1]:  # items are batches
        once = [*range(len(errors))]
    columns = errors, first.labels, first.outputs, first.targets
    kept = (column[once] if len(column) else column for column in columns)
    return Scores(first.task, [first.indices[at] for at in once], *kept)


def _in_the_tail(scores: Scores) -> Tensor:
    """Mark the samples whose outputs are large too, and only not yet as far as their targets."""
    outputs = scores.outputs - scores.outputs.mean(0)
    sizes: Tensor = outputs.norm(dim=1)
    falls_short = (outputs * (scores.targets - scores.outputs)).sum(1) > 0
    return (sizes > sizes.quantile(0.75)) & falls_short


def _contradicted(train: Scores, val: Scores | None) -> Tensor:
    """Return the samples that lie deeper on the wrong side than overlapping classes put them.

    Where classes overlap, margins thin out below 0 at least as fast as they do just above it, and
    validation has as many there as training. Wrong labels make a second hump.
    """
    margins, labels = -train.errors.nan_to_num(), train.labels
    sizes, right = (labels.bincount(weights) for weights in (None, (margins > 0).float()))
    learnt = ((sizes >= 10) & (right > _LEARNT * sizes)).nonzero().flatten()
    if not len(learnt):
        return labels[:0]
    usual = margins[margins > 0].median()
    depths = (-margins / usual).where(torch.isin(labels, learnt), -torch.inf)

    def beyond(depth: float) -> int:
        return int((depths > depth).sum())

    above, below = beyond(-_BAND) - beyond(0), beyond(0) - beyond(_BAND) + 2
    decay = below / max(above, 10)

    def natural(depth: float) -> float:
        """Return how many samples sound labels would put beyond this depth, generously."""
        count = below * decay ** (depth / _BAND) / (1 - decay) if decay < 1 else math.inf
        if val is None or not (is_judged := torch.isin(val.labels, learnt)).any():
            return count
        seen = int((val.errors[is_judged] / usual > depth).sum())
        scale = float(depths.isfinite().sum() / is_judged.sum())
        return min(count, (seen + 1.5 * seen**0.5 + 2) * scale)

    tails = ((beyond(depth), natural(depth)) for depth in (_BAND, 2 * _BAND, 3 * _BAND))
    if not any(found > 1.5 * sound + 3 * sound**0.5 + 1 for found, sound in tails):
        return labels[:0]
    least = max((0.4, 0.3, 0.2, 0.1, 0.0), key=lambda depth: beyond(depth) - 1.2 * natural(depth))
    return depths.argsort(descending=True, stable=True)[: beyond(least)]
