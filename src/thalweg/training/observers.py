"""All that only watches the training: snapshots, statistics of the layers, and probes."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial, wraps
from typing import Any, Concatenate, ParamSpec

from torch import nn

from thalweg.core import models
from thalweg.core.backups import keeping_buffers
from thalweg.core.notices import logger
from thalweg.core.probes import Probe, is_probed
from thalweg.engine.result import StepResult
from thalweg.runs.base_recorder import BaseRecorder
from thalweg.runs.directory import RunDirectory
from thalweg.runs.layer_recorder import LayerRecorder
from thalweg.runs.snapshot_recorder import SnapshotRecorder, listed
from thalweg.runs.writer import BackgroundWriter
from thalweg.training.job import Job
from thalweg.training.storage_plan import StoragePlan
from thalweg.training.whole_weights import gathered_model, readable_model

_FURTHEST = 10_000  # steps that rank 0 looks ahead

Log = Callable[[Mapping[str, Any]], None]
Arguments = ParamSpec("Arguments")
Method = Callable[Concatenate["Observers", Arguments], None]


def _on_rank_zero(method: Method[Arguments]) -> Method[Arguments]:
    """The other ranks take part only if they hold shards of the model."""

    @wraps(method)
    def on_rank_zero(
        self: "Observers", /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> None:
        if self._job.shards:
            self._job.rank_zero.run(lambda: method(self, *args, **kwargs))
        elif self._job.ranks.is_rank_zero:
            method(self, *args, **kwargs)

    return on_rank_zero


class Observers:
    """Writes nothing until `start`, and changes no bit of the job."""

    def __init__(self, job: Job, plan: StoragePlan, probes: Sequence[Probe]) -> None:
        self._job, self.plan, self._probes = job, plan, probes
        self._owners: dict[str, int] = {}
        self._is_started, self._idle_until = False, 0

    def mention_missing(self, directory: RunDirectory) -> None:
        """Say what was asked of a run that has finished without it."""
        record, named = directory.record(), self.plan.snapshots.steps
        stored = directory.snapshots.paths() if named else {}  # which may download them
        missing = []
        has_groups = bool(self._job.recipe.groups)
        probed = (is_probed(n, has_groups=has_groups) for n in (record.summary if record else ()))
        if self._probes and record and not any(probed):
            missing.append("values of probes")
        if steps := {s for s in named - {*stored} if s <= max(stored, default=s)}:
            missing.append(f"snapshot of {listed(steps)}")
        if missing:
            logger.info(
                f"It has no {' and no '.join(missing)}. For those, train again with resume=False."
            )

    @_on_rank_zero
    def start(
        self, directory: RunDirectory, writer: BackgroundWriter, log: Log | None, epoch: int
    ) -> None:
        """Cut the files back to the job's present step, which is in `epoch`, counted from 1.

        Args:
            writer: The one that writes checkpoints, which must not overtake a snapshot.
            log: Appends a row to the history.
        """
        assert log is not None
        job, step, self._log = self._job, self._job.engine.steps, log
        self._layers = LayerRecorder(directory.layers, self.plan.moments, step)
        self._is_started = True
        self._base = BaseRecorder(directory, writer, self._model, step)
        self._snapshots = SnapshotRecorder(
            directory.snapshots, self.plan.snapshots, writer, self._base.snapshot, step
        )
        ends = job.planned_steps or math.inf, job.recipe.epochs or math.inf
        self._snapshots.rule_out(step, epoch, *ends)
        if step == 0 or step in self.plan.snapshots.steps:
            self._snapshots.after_step(step)

    def wants(self, step: int) -> bool:
        """Tell whether the model must be seen between this step and the next. For rank 0."""
        measures = self._layers.wants(step) or self._layers.wants(step + 1)
        probes = any(_is_due(probe, step) for probe in self._probes)
        return measures or probes or self._snapshots.wants(step) or self._base.wants(step)

    def before_step(self, step: int) -> None:
        """Call right before the engine starts this step."""
        if step >= self._idle_until:
            self._before_step(step)

    def after_step(self, result: StepResult) -> None:
        """Call after the step's row is logged and before its checkpoint, with `.grad` intact."""
        if result.step < self._idle_until:
            return
        self._after_step(result)
        if self._job.shards:  # so that the steps in between need no messages
            self._idle_until = self._job.rank_zero.run(partial(self._next_wanted, result.step))

    def _next_wanted(self, step: int) -> int:
        return next(filter(self.wants, range(step + 1, step + _FURTHEST)), step + _FURTHEST)

    @_on_rank_zero
    def _before_step(self, step: int) -> None:
        if self._layers.wants(step):
            self._layers.before_step(models.parameters_of(self._model()))

    @_on_rank_zero
    def _after_step(self, result: StepResult) -> None:
        step = result.step
        if self._layers.wants(step):
            weights = models.parameters_of(self._model(gradients=True))
            gradients = {name: tensor.grad for name, tensor in weights.items()}
            self._layers.after_step(step, weights, gradients, skipped=result.skipped)
        self._base.after_step(step, self._job.engine.updates)
        self._snapshots.after_step(step)
        if self._probes:
            self._probe(step, due=True)

    @_on_rank_zero
    def after_epoch(self, epoch: int) -> None:
        """Call when the batches of `epoch`, counted from 1, or the recipe's steps have run out."""
        if (step := self._job.engine.steps) != self._job.recipe.steps:
            self._snapshots.after_epoch(epoch, step)

    @_on_rank_zero
    def finish(self) -> None:
        """Call after the last checkpoint, so that a run that goes on from it has no extra row."""
        self._snapshots.finish(self._job.engine.steps)
        self._probe(self._job.engine.steps, due=False)

    def save(self) -> None:
        """Write what is held in memory. Call before each checkpoint, from any one thread."""
        if self._is_started:
            self._layers.save()

    def _model(self, *, gradients: bool = False) -> nn.Module:
        return readable_model(self._job, gradients=gradients)

    def _probe(self, step: int, *, due: bool) -> None:
        """Run the probes that are due at this step, or else all the others."""
        row: dict[str, float] = {}
        for index, probe in enumerate(self._probes):
            if _is_due(probe, step) == due:
                row |= self._measure(index, step)
        if row:
            self._log({"step": step} | row)

    def _measure(self, index: int, step: int) -> dict[str, float]:
        job = self._job
        try:
            with (
                job.source.rng.preserved(),
                job.rng.seeded(job.recipe.seed, "probe", step),
                keeping_buffers(job.aux_modules),
                gathered_model(job) as model,
            ):
                values = self._probes[index](model)
        except Exception as error:
            error.add_note(f"This was probes[{index}], after step {step}.")
            raise
        for name in values:
            if name in (f"lr/{group.name}" for group in job.recipe.groups):
                raise ValueError(f"probes[{index}] returns {name!r}, a group's rate. Rename it.")
            if (owner := self._owners.setdefault(name, index)) != index:
                raise ValueError(
                    f"probes[{owner}] and probes[{index}] both return {name!r}. Rename one."
                )
        return values


def _is_due(probe: Probe, step: int) -> bool:
    return step == 1 or step % probe.every == 0
