"""The checks that need a trained run, each on the weights that it needs."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from torch import nn

from thalweg.analysis.checks.catalogue import Rule, apply, check_jobs, jobs_of
from thalweg.analysis.checks.job import CheckedJob, Given
from thalweg.analysis.checks.loading import Dataset
from thalweg.analysis.checks.rules import label_noise
from thalweg.analysis.checks.rules.rates import RateSearch
from thalweg.core import models
from thalweg.core.batches import sample_count
from thalweg.core.objective import Objective
from thalweg.data.eval_data import Data, draw_samples
from thalweg.diagnostics.weight_backup import watching_writes
from thalweg.parallel.context import ALONE
from thalweg.runs.directory import RunDirectory
from thalweg.runs.finding import CheckSkippedError, Finding, Findings
from thalweg.runs.run import Run, arguments_of
from thalweg.runs.wording import listed
from thalweg.training.evaluation import Evaluator
from thalweg.training.recorded_recipe import CodeInRecipeError, recipe_of_run
from thalweg.training.recorded_run import RecordedRun
from thalweg.training.rerun import job_of_run
from thalweg.weights.bits import has_value
from thalweg.weights.files import read_weights

_RATE = "Learning rate and weight decay suit"
_MOST_HELD_OUT, _MOST_SNAPSHOTS, _FEWEST_STEPS = 1024, 8, 30
# These leave the training loss and the margins as a sound job has them.
_HARMLESS_TO_TRAINING = ("val_overlap", "random_in_eval")


class TrainedChecks:
    """Makes all checks of a run, causes before their effects. Use it within `borrowed`.

    Attributes:
        lacking: What a fork needs and `run` does not remember, such as its callbacks.
    """

    def __init__(self, run: Run, recorded: RecordedRun, given: Given, data: Data) -> None:
        self._run, self._recorded, self._given, self._data = run, recorded, given, data
        self._snapshots = run.snapshots
        self.lacking = [*self._lacking()]
        # Training kills units and learns shortcuts, which would hide what the code does.
        self._load(0 if 0 in self._snapshots else None)
        self.jobs = jobs_of(given)

    def outcome(self) -> Findings:
        """Apply the rules of `check`, and then those of the rate and the labels."""
        outcome = check_jobs(self.jobs)
        rules: dict[str, Rule] = {
            _RATE: self._rates,
            "Labels belong to their inputs": partial(self._relation, outcome),
            "No wrong labels": self._labels,
        }
        for name, rule in rules.items():
            problems = (one.kind for one in outcome if one.severity == "problem")
            causes = [kind for kind in problems if kind not in _HARMLESS_TO_TRAINING]
            if self.jobs[0].child or not self._given.is_whole_loss:
                outcome.untested[name] = "there are several losses, which may be meant to compete"
            elif causes:
                outcome.untested[name] = f"the finding {causes[0]} must be mended first"
            elif self._recorded.last < _FEWEST_STEPS:
                outcome.untested[name] = "there are too few steps"
            else:
                apply(name, rule, self.jobs, outcome)
        return Findings(outcome, outcome.passed, outcome.untested)  # which sorts them

    def _lacking(self) -> Iterator[str]:
        remembered, recorded = arguments_of(self._run), self._recorded
        try:
            recipe_of_run(self._run)
        except CodeInRecipeError as error:
            yield from (f"its recipe's {field}" for field in error.args[1])
        if recorded.follows_val and remembered.get("val") is None:
            yield "its validation data"
        if recorded.has_callbacks and not remembered.get("callbacks"):
            yield "its callbacks"

    def _rates(self, job: CheckedJob) -> Iterator[Finding]:
        given, start = self._given, self._recorded.record.fork_step
        if start:  # its first state may have been thinned away
            later = (step for step in self._recorded.directory.checkpoints.steps() if step >= start)
            start = next(later, self._recorded.last)
        if self.lacking:
            raise CheckSkippedError(
                f"a fork needs {listed(self.lacking)}, which only the Run that fit returns has"
            )
        model: Any = given.model
        if not start and 0 not in self._snapshots:
            if (model := given.factory) is None or isinstance(model, nn.Module):
                raise CheckSkippedError("the run has no snapshot of its initial weights")
        elif start >= self._recorded.last:
            raise CheckSkippedError("the run is a fork, and has no early checkpoint of its own")

        batches, objective = self._held_out(job), Objective(given.loss, "validate")
        objective.step = self._recorded.last

        def evaluate(model: nn.Module) -> float:
            with job.precision:
                return Evaluator(model, objective, ALONE).means(batches)["loss"]

        self._load(None)
        train: Any = given.train.data
        forked = job_of_run(
            self._run, model, given.loss, train, start + 1, exact=False, progress=False
        )
        search = RateSearch(forked, models.device_of(given.model), evaluate, given.budget.part(0.6))
        return search.findings(evaluate(given.model), _share_beyond_the_mean(job))

    def _held_out(self, job: CheckedJob) -> list[Any]:
        """Draw so few samples that scoring them is a small part of a fork."""
        trained_on = self._recorded.last * max(job.positions.count, 1)
        (first,) = Dataset(self._data, "data", 0).first()
        count = max(min(_MOST_HELD_OUT, trained_on // 10), sample_count(first.content) or 1)
        return draw_samples(self._data, count, seed=0)

    def _relation(self, outcome: Findings, job: CheckedJob) -> Iterator[Finding]:
        if _RATE not in outcome.passed or self._recorded.last < 3 * _FEWEST_STEPS:
            raise CheckSkippedError("the run may only be too short, or have a poor rate")
        self._load(None)
        return label_noise.misaligned_labels(job, self._given.budget.part(0.2))

    def _labels(self, job: CheckedJob) -> Iterator[Finding]:
        loads = [partial(self._load, step) for step in self._early_steps()]
        return label_noise.suspect_samples(job, loads, self._given.budget)

    def _early_steps(self) -> list[int | None]:
        """Return snapshots from before the model learns wrong labels by heart, the latest first."""
        history, end = self._recorded.history, self._recorded.last / 2
        columns = [name for name in history if name.startswith("val/") and name.endswith("/loss")]
        if columns and np.isfinite(losses := history[columns[0]]).sum() > 1:
            end = history["step"][np.nanargmin(losses)]
        steps = [step for step in self._snapshots if end / 5 < step <= end]
        return [*steps[:: -max(len(steps) // _MOST_SNAPSHOTS, 1)][:_MOST_SNAPSHOTS]] or [None]

    @watching_writes()
    def _load(self, step: int | None) -> None:
        """Give the model a snapshot's weights, or with None the run's own."""
        model = self._given.model
        if step is None:
            RunDirectory(self._run.path).load_latest(model)
            return
        stored = read_weights(self._snapshots[step], model, "")
        own = models.parameters_of(model) | models.buffers_of(model)
        for name, value in (stored.parameters | stored.buffers).items():
            if not has_value(own[name], value):  # which spares a copy of a frozen weight
                models.overwrite(own[name], value)


def _share_beyond_the_mean(job: CheckedJob) -> float:
    """Return the share of a regression's first loss that is left once it has learnt the mean."""
    if len(job.predictions) != 1 or not (one := job.predictions[0]).is_regression:
        return 1.0
    power = 2 if one.call.name in ("mse_loss", "sub") else 1
    targets = one.targets.detach().float()
    mean, first = (
        (targets - own).abs().pow(power).mean() for own in (targets.mean(0), one.outputs.detach())
    )
    return float(mean / first) if 0 < mean < first else 1.0
