"""`explain`: the cause of a bad step, found by experiments, and a tested remedy."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader

from thalweg.analysis.explanation import wording
from thalweg.analysis.explanation.baseline import Baseline, baseline_of, gravest_step
from thalweg.analysis.explanation.experiments import Experiments
from thalweg.analysis.explanation.remedies import candidates, try_in_turn
from thalweg.analysis.previews import MOST_PREVIEWS, preview_of
from thalweg.analysis.storing import store_for_report
from thalweg.core import models
from thalweg.core.notices import logger, muted
from thalweg.core.objective import Losses
from thalweg.engine.recipe import Recipe
from thalweg.parallel.context import DistContext
from thalweg.parallel.devices import Devices
from thalweg.runs.explanations import TITLES, Cause, StoredExplanation
from thalweg.runs.run import RunSource, as_run
from thalweg.training.recorded_run import RecordedRun
from thalweg.training.rerun import RunJob, job_of_run
from thalweg.training.validation import Val


@dataclass(frozen=True, kw_only=True)
class Explanation:
    """Why a step was bad. Print it to read the evidence.

    Attributes:
        cause: "data" if its batches are bad in a healthy state too. "state" if other batches are
            bad in its state too. "both" if neither is. "not_reproduced" if it is healthy now.
        samples: The dataset indices of those that stand out, worst first.
        layers: Worst first, by how their gradient has grown, or for "state" their weights moved.
        remedy: A recipe with which a short fork has got past the step, or None.
        fork_step: The step after which that fork has started.
        evidence: With `next_step`, sentences for people, which may change between releases.
    """

    step: int
    cause: Cause
    samples: list[Any]
    layers: list[str]
    remedy: Recipe | None
    fork_step: int
    evidence: str
    next_step: str

    def __str__(self) -> str:
        return f"Step {self.step:,}: {TITLES[self.cause]} {self.evidence} {self.next_step}"


def explain(
    run: RunSource,
    model: models.ModelSource,
    loss: Losses,
    train: DataLoader[Any],
    *,
    step: int | None = None,
    recipe: Recipe | None = None,
    val: Val | None = None,
    callbacks: Iterable[object] | None = None,
    devices: Devices = None,
    exact: bool = True,
    progress: bool = True,
) -> Explanation:
    """Find the cause of a bad step, try remedies, and store the result for the run's report.

    It takes a `replay` and at most 200 further steps. The other arguments are those of `replay`.

    Args:
        step: None takes the step at which the gravest spike or run of non-finite steps began.

    Raises:
        ValueError: There is no bad step, or nothing stands out in this one.
        ReplayError: The steps before it differ from the record, or are out of reach.

    Example:
        >>> import tempfile, torch, thalweg as tw
        >>> targets = torch.ones(200, 1).index_fill(0, torch.tensor(123), 1e3)
        >>> pairs = torch.utils.data.TensorDataset(torch.ones(200, 1), targets)
        >>> job = (lambda: torch.nn.Linear(1, 1)), "l2_loss", DataLoader(pairs, 4)
        >>> with tempfile.TemporaryDirectory() as root:
        ...     found = explain(tw.fit(*job, Recipe(epochs=1), root=root), *job)
        >>> found.step, found.cause, found.samples, found.remedy.skip_steps
        (31, 'data', [123], (31,))
    """
    run = as_run(run)
    recorded = RecordedRun(run)
    step = gravest_step(recorded) if step is None else recorded.checked_step(step)
    baseline = baseline_of(recorded, step)
    arguments = run, model, loss, train, step, recipe, val, callbacks
    given = job_of_run(*arguments, devices=devices, exact=exact, progress=progress)
    stored, fork_step = given.launch(partial(_explain_on_rank, baseline, run.path))
    recorded.directory.store_additions()
    return Explanation(
        step=step,
        cause=stored.cause,
        samples=stored.samples,
        layers=stored.layers,
        remedy=stored.remedy.applied_to(given.recipe) if stored.remedy else None,
        fork_step=fork_step,
        evidence=" ".join(stored.evidence),
        next_step=stored.next_step,
    )


def _explain_on_rank(
    baseline: Baseline, folder: Path, given: RunJob, ranks: DistContext
) -> tuple[StoredExplanation, int]:
    def announce(message: str) -> None:
        with muted(not (given.progress and ranks.is_rank_zero)):
            logger.info(message)

    announce(f"Making step {baseline.step} again, and trying its state and its batches apart.")
    with given.opened(ranks) as rerun:
        found = Experiments(rerun, baseline).run()
        evidence = [*wording.evidence_of(rerun, baseline, found)]
        previews = [
            preview_of(given.train, one.sample.indices[0], one.sample.batches, wording.caption(one))
            for one in found.suspects[:MOST_PREVIEWS]
        ]
        remedies = [] if found.cause == "not_reproduced" else candidates(rerun, baseline, found)
    if remedies:
        announce(f"{TITLES[found.cause]} Trying remedies in short forks.")
    trials = try_in_turn(given, ranks, baseline, found.state, remedies)

    culprit = given.recorded.history["culprit"][given.recorded.history["step"] == baseline.step]
    layers = [*found.layers, *culprit] if found.cause == "state" else [*culprit, *found.layers]
    stored = StoredExplanation(
        step=baseline.step,
        loss=repr(given.recorded.value("train/loss", baseline.step)),
        cause=found.cause,
        samples=[one.sample.indices[0] for one in found.suspects],
        layers=[*dict.fromkeys(filter(None, layers))],
        evidence=evidence,
        next_step=wording.next_step_of(found, trials, given.recipe, exact=given.exact),
        remedy=next((trial.remedy for trial in trials if trial.has_passed), None),
        previews=previews,
    )
    ranks.on_rank_zero(partial(store_for_report, stored, folder))
    return stored, found.fork_step
