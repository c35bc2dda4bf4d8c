"""The part "checks" of `diagnose`: made once for the same inputs, and stored in the run."""

import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from thalweg.analysis.checks.budget import USED_UP, Budget
from thalweg.analysis.checks.catalogue import borrowed
from thalweg.analysis.checks.job import CheckedJob, Given
from thalweg.analysis.checks.loading import Dataset, training_set, validation_sets
from thalweg.analysis.checks.source import is_current
from thalweg.analysis.checks.trained import TrainedChecks
from thalweg.analysis.previews import MOST_PREVIEWS, preview_of
from thalweg.analysis.storing import store_for_report
from thalweg.core.notices import logger
from thalweg.core.objective import Losses
from thalweg.data.eval_data import Data
from thalweg.parallel.devices import Devices, count_of, listed
from thalweg.parallel.launch import launch
from thalweg.runs import identity
from thalweg.runs.explanations import Preview
from thalweg.runs.finding import Findings
from thalweg.runs.run import Run, arguments_of
from thalweg.runs.stored_checks import StoredChecks
from thalweg.runs.wording import counted
from thalweg.training.recorded_run import RecordedRun, has_several_losses

_LEAST_BUDGET = 30.0  # seconds
_PLANNED = 0.9  # of the budget. The rest is for work that is under way when that ends


def check_run(
    run: Run,
    loss: Losses,
    data: Data,
    train: DataLoader[Any],
    seconds: float | None,
    devices: Devices,
) -> Findings:
    """Check a run whose weights are in its model. Of several ranks, the first does it alone."""
    device = None if devices is None or count_of(devices) == devices else listed(devices)[0]

    @torch.inference_mode(False)
    def work() -> Findings:
        started, recorded = time.monotonic(), RecordedRun(run)
        time_of_run = float(np.nanmax(recorded.history.get("seconds", [0]), initial=0))
        budget = Budget(_PLANNED * (seconds or max(_LEAST_BUDGET, time_of_run / 2)))
        given = _given(run, recorded, loss, data, train, budget)
        sets = [dataset.data for dataset in given.val]
        job = run.model, given.loss, train, data, sets
        inputs = identity.cache_key((job, recorded.last, seconds))
        if stored := _reusable(run.path, inputs):
            return stored.outcome

        with borrowed(given, device) as own:
            checks = TrainedChecks(run, recorded, own, data)
            outcome = checks.outcome()
            previews = dict(_previews(checks.jobs[0], outcome))
        stored = StoredChecks(
            step=recorded.last,
            inputs="" if checks.lacking or USED_UP in outcome.untested.values() else inputs,
            findings=list(outcome),
            passed=outcome.passed,
            untested=outcome.untested,
            previews=previews,
        )
        store_for_report(stored, run.path)
        logger.info(
            f"The checks: {counted(len(outcome), 'finding')}, {len(outcome.passed)} passed and "
            f"{len(outcome.untested)} not made, in {time.monotonic() - started:.1f} s."
        )
        return outcome

    return launch(None, lambda ranks: ranks.on_rank_zero(work))


def _given(
    run: Run, recorded: RecordedRun, loss: Losses, data: Data, train: Any, budget: Budget
) -> Given:
    remembered, recipe = arguments_of(run), recorded.record.recipe
    loss = remembered.get("loss", loss)  # the caller's may be another, for a landscape
    has_several = has_several_losses(run.model, recorded.history)
    val = validation_sets(remembered.get("val"))
    is_other = isinstance(data, DataLoader) and data.dataset is not getattr(train, "dataset", None)
    if not val and is_other:  # the diagnosed data may be a validation set
        val = [Dataset(data, "data", 0, is_sure=False)]
    return Given(
        model=run.model,
        factory=remembered.get("model"),
        loss=loss,
        is_whole_loss=isinstance(loss, Mapping) or not has_several,
        precision=getattr(remembered.get("recipe"), "precision", None) or _precision(recipe),
        accumulate=recipe["accumulate"],
        train=training_set(train, recipe["seed"], max(recorded.last, 2) * recipe["accumulate"]),
        val=val,
        reading=budget.left / 4,
        budget=budget,
    )


def _precision(recipe: Mapping[str, Any]) -> str:
    """Return a recorded precision that autocast can give, since a record holds no classes."""
    return recipe["precision"] if recipe["precision"] in ("bf16", "fp16") else "fp32"


def _previews(job: CheckedJob, outcome: Findings) -> Iterator[tuple[str, list[Preview]]]:
    """Yield the worst samples of each finding that has some, those of the gravest last."""
    for finding in reversed([one for one in outcome if one.samples]):
        dataset = job.datasets_of.get(finding, job.given.train)
        batches = dataset.samples_at(finding.samples[:MOST_PREVIEWS], job.axes)
        yield finding.kind, [preview_of(dataset.data, *pair) for pair in batches.items()]


def _reusable(run: Path, inputs: str) -> StoredChecks | None:
    try:
        stored = StoredChecks.read(run)
    except ValueError:
        return None  # all that it costs is making them again
    if stored is None or stored.inputs != inputs:
        return None
    # The digest covers neither the places of lines, nor files that the dataset opens by itself.
    return stored if all(is_current(one) and not one.samples for one in stored.findings) else None
