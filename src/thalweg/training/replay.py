"""`replay`: any step of a run, made again and checked against its record."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.utils.data import DataLoader

from thalweg.core import models
from thalweg.core.batches import cpu_copy
from thalweg.core.fingerprint import fingerprint
from thalweg.core.objective import Losses, note_step
from thalweg.engine.recipe import Recipe
from thalweg.engine.result import StepResult
from thalweg.parallel.context import DistContext
from thalweg.parallel.devices import Devices
from thalweg.runs.run import RunSource, as_run
from thalweg.training.recorded_recipe import differing_fields
from thalweg.training.rerun import Rerun, RunJob, job_of_run
from thalweg.training.step_batches import whole_batches
from thalweg.training.validation import Val
from thalweg.weights import references


@dataclass(frozen=True, kw_only=True, eq=False)
class Replay:
    """A step that was made again.

    Attributes:
        model: A module of its own, with the weights after the step.
        result: The step's `StepResult`.
        batches: As they were loaded, on the CPU. With `accumulate` there are several.
        samples: Their indices in the dataset, in order. Those of a stream are their places in
            the epoch.
    """

    model: nn.Module
    result: StepResult
    batches: list[Any]
    samples: list[Any]

    def __repr__(self) -> str:
        step, loss = self.result.step, self.result.loss
        return f"<Replay of step {step}: loss {loss:.4g} on {len(self.samples)} samples>"


def replay(
    run: RunSource,
    model: models.ModelSource,
    loss: Losses,
    train: DataLoader[Any],
    *,
    step: int,
    recipe: Recipe | None = None,
    val: Val | None = None,
    callbacks: Iterable[object] | None = None,
    devices: Devices = None,
    exact: bool = True,
    progress: bool = True,
) -> Replay:
    """Make a step of a run again, bit for bit, from the last checkpoint before it.

    The run may be finished, failed or still training. It is not changed, nor is a module that you
    pass. A `Run` that `fit` has returned remembers `recipe`, `val` and `callbacks`.

    Args:
        model: With `loss` and `train`, as for `fit`. Its own weights do not matter.
        step: Counted from 1.
        recipe: Needed only if the run's holds code, such as a schedule that is a function.
        val: Needed only if validation has steered the run.
        devices: None takes as many as have made the step.
        exact: False goes on, with a notice, on other hardware or where a step differs.

    Raises:
        ReplayError: A step differs from the record, or this one is out of reach.

    Example:
        >>> import tempfile, torch, thalweg as tw
        >>> pairs = torch.utils.data.TensorDataset(torch.eye(6), torch.ones(6, 1))
        >>> job = (lambda: torch.nn.Linear(6, 1)), "l2_loss", DataLoader(pairs, 2)
        >>> with tempfile.TemporaryDirectory() as root:
        ...     run = tw.fit(*job, Recipe(epochs=4), root=root)
        ...     replay(run, *job, step=8).samples
        [2, 3]
    """
    arguments = as_run(run), model, loss, train, step, recipe, val, callbacks
    given = job_of_run(*arguments, devices=devices, exact=exact, progress=progress)
    weights, result, batches = given.launch(_replay_on_rank)
    module = copy.deepcopy(given.model) if isinstance(model, nn.Module) else given.model
    models.load_weights(module, weights, own=True)
    note_step(module, result.step)
    return Replay(
        model=module,
        result=result,
        batches=[part for batch in batches for part in batch.parts],
        samples=[index for batch in batches for index in batch.samples],
    )


def _replay_on_rank(given: RunJob, ranks: DistContext) -> tuple[Any, StepResult, Sequence[Any]]:
    made: list[Any] = []
    with given.opened(ranks) as rerun:
        job = rerun.job

        def keep(result: StepResult, batches: list[Any]) -> None:
            made.extend((result, whole_batches(job, rerun.loop, batches)))

        rerun.go_to(given.step, keep)
        job.collect()
        weights = cpu_copy(models.weights_of(job.model))
        if given.exact:
            _check_update(rerun, given.recipe, weights)
    return weights, *made


def _check_update(rerun: Rerun, recipe: Recipe, weights: dict[str, Any]) -> None:
    """Check the weights after the last step made, which that step's own numbers do not show."""
    job, recorded, step = rerun.job, rerun.recorded, rerun.job.engine.steps
    if snapshot := job.ranks.on_rank_zero(lambda: recorded.directory.snapshots.paths().get(step)):
        stored = references.load(snapshot)
        own = {name: weights.get(name) for name in stored}
        if job.ranks.broadcast(fingerprint(own, "").digest != fingerprint(stored, "").digest):
            raise recorded.error(step, "it leaves other weights", job.device)
    elif step < recorded.last:
        is_suspect = rerun.has_other_callbacks or differing_fields(recorded.record, recipe)
        if is_suspect and step != job.planned_steps and step not in recorded.record.switches:
            rerun.go_on(step + 1)
