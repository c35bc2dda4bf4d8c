"""Finding the samples that make a step bad, by their own losses and gradients."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import torch

from thalweg.analysis.explanation.baseline import Baseline
from thalweg.analysis.explanation.measurement import Measurement, measured
from thalweg.core.batches import layout_of, rows_of, sample_count, tensors
from thalweg.core.torch_compat import BatchNorm
from thalweg.data.indexed import IndexedSource
from thalweg.training.job import Job
from thalweg.training.step_batches import Batch

_MOST_PASSES = 80
_ALL_ALONE = 64  # samples up to which each is measured. Among more, the worst parts are divided
_FIRST_PARTS, _LATER_PARTS = 24, 4
_OUTLIER = 8  # times the median of the samples' largest values


@dataclass(frozen=True)
class Samples:
    """Some of a step's samples, as batches."""

    batches: list[Any]
    indices: list[Any]


@dataclass(frozen=True)
class Suspect:
    """A sample, and what it gives alone."""

    sample: Samples
    own: Measurement


def suspects_in(job: Job, batches: Sequence[Batch], baseline: Baseline) -> list[Suspect]:
    """Return the samples that stand out, worst first. All ranks measure the same ones."""
    wholes = [part for batch in batches for part in _parts_of(batch)]
    count = sum(len(whole.indices) for whole in wholes)
    each = count if count <= _ALL_ALONE else math.ceil(_FIRST_PARTS / len(wholes))
    outliers = [sample for whole in wholes for sample in _outliers_in(whole)][:_LATER_PARTS]
    with _without_mixing(job) as did_mix:

        def suspect(sample: Samples) -> Suspect:
            return Suspect(sample, measured(job, sample.batches))

        def rise(one: Suspect) -> float:
            return (one.own.of(baseline.measure) - baseline.level) * len(one.sample.indices)

        found = [suspect(part) for whole in wholes for part in _divided(job, whole, each)]
        passes = len(found)
        while passes < _MOST_PASSES and (left := [s for s in found if len(s.sample.indices) > 1]):
            worst = max(left, key=rise)
            found = [one for one in found if one is not worst]
            if len(parts := _divided(job, worst.sample, _LATER_PARTS)) > 1:
                found += map(suspect, parts)
                passes += len(parts)
        extreme = [*map(suspect, outliers)]
    ranked = _ranked([one for one in found if len(one.sample.indices) == 1], baseline)
    # Under BatchNorm a huge input spoils the others' losses, whatever its own is.
    ordered = [*extreme, *ranked] if did_mix else [*ranked, *extreme]
    return [*{repr(one.sample.indices): one for one in ordered}.values()]


def _ranked(singles: list[Suspect], baseline: Baseline) -> list[Suspect]:
    """Keep those that rise at least half as far as the whole step, or else the worst."""
    measure = baseline.measure
    singles = sorted(singles, key=lambda one: (one.own.of(measure), one.own.loss), reverse=True)
    limit = (baseline.value + baseline.level) / 2
    high = [one for one in singles if one.own.of(measure) >= limit] or singles[:1]
    # A float16 gradient of one sample may overflow where that of the whole batch does not.
    if measure == "loss" and all(math.isfinite(one.own.grad_norm) for one in high):
        high.sort(key=lambda one: (one.own.loss - baseline.level) * one.own.grad_norm, reverse=True)
    return high


def _parts_of(batch: Batch) -> list[Samples]:
    counts = [sample_count(part) or 0 for part in batch.parts]
    if sum(counts) != len(batch.samples):  # the dataset's items are batches, or are filtered
        return [Samples(batch.parts, batch.samples)]
    bounds = pairwise(accumulate(counts, initial=0))
    return [Samples([p], batch.samples[a:b]) for p, (a, b) in zip(batch.parts, bounds, strict=True)]


def _divided(job: Job, whole: Samples, parts: int) -> list[Samples]:
    """Cut by rows, or else load the parts again, as for graphs. Failing both, return it whole."""
    count, loader = len(whole.indices), job.source.loader
    size = math.ceil(count / parts)
    if size == count:
        return [whole]
    pieces = [slice(start, start + size) for start in range(0, count, size)]
    first, *others = whole.batches
    if not others and sample_count(first) == count and rows_of(first, pieces[0]) is not None:
        return [Samples([rows_of(first, rows)], whole.indices[rows]) for rows in pieces]
    if not isinstance(job.source, IndexedSource) or loader.batch_sampler is None:
        return [whole]
    with job.source.rng.seeded(job.recipe.seed, "explain"):
        return [
            Samples([loader.collate_fn([loader.dataset[i] for i in own])], own)
            for own in (whole.indices[rows] for rows in pieces)
        ]


def _outliers_in(whole: Samples) -> Iterator[Samples]:
    """Yield the samples with a value far beyond the others', the largest first."""
    batch, count = whole.batches[0], len(whole.indices)
    if layout_of(batch) != (count, "rows") or rows_of(batch, slice(1)) is None or count < 4:
        return
    ratios = torch.zeros(count)
    for tensor in tensors(batch):
        if tensor.is_floating_point() and tensor.ndim > 1 and tensor[0].numel() > 1:
            sizes = tensor.to_dense().flatten(1).abs().amax(1).float().nan_to_num(math.inf)
            ratios = ratios.maximum(sizes / sizes.median()) if sizes.median() > 0 else ratios
    for row in ratios.argsort(descending=True, stable=True).tolist():
        if ratios[row] > _OUTLIER:
            yield Samples([rows_of(batch, slice(row, row + 1))], [whole.indices[row]])


@contextmanager
def _without_mixing(job: Job) -> Iterator[bool]:
    """Have BatchNorm use its running statistics, and tell whether any did not."""
    model = job.shards.computing if job.shards else job.model
    norms = [m for m in model.modules() if isinstance(m, BatchNorm) and m.training]
    for norm in norms:
        norm.training = False
    try:
        yield bool(norms)
    finally:
        for norm in norms:
            norm.training = True
