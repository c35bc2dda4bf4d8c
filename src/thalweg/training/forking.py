"""Starting a run from the state that another had after some step."""

import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn
from torch.utils.data import DataLoader

from thalweg.core.notices import logger
from thalweg.core.objective import Losses
from thalweg.engine.deferred.building import fill_placeholders
from thalweg.parallel.context import DistContext
from thalweg.parallel.launch import launch
from thalweg.runs import identity, remote
from thalweg.runs.checkpoints import CheckpointFiles
from thalweg.runs.constant_tensors import presumed_constant
from thalweg.runs.directory import RunDirectory
from thalweg.runs.forks import Fork, copy_records
from thalweg.runs.part_names import FROZEN
from thalweg.runs.record import FILE, Record
from thalweg.runs.run import arguments_of
from thalweg.runs.snapshots import Snapshots
from thalweg.training.checkpointer import state_to_store
from thalweg.training.claim import Claim
from thalweg.training.job import Job
from thalweg.training.loop import Loop
from thalweg.training.position import Position
from thalweg.training.recorded_recipe import CodeInRecipeError, recipe_of_run
from thalweg.training.recorded_run import INEXACT_HINT, RecordedRun, ReplayError
from thalweg.training.rerun import RunJob, load_initial_weights, maker_of
from thalweg.training.whole_weights import readable_model

_OPTIMIZER = (
    rf"{FROZEN}|recipe\.(optimizer|decay_groups|no_decay|boost\.dim_reduce.*"
    r"|groups(\.\d+\.(patterns|optimizer))?)"
)
_BEST = r"val|recipe\.(keep_best.*|early_stopping(\.metric|\.mode)?)"
# For each part of the state: its name in a notice, and the changes that make it start afresh.
_RESTARTED = {
    "optimizer": ("the optimizer", _OPTIMIZER),
    "unfrozen": ("", FROZEN),
    "scaler": ("the loss scale", r"recipe\.(precision.*|scaler|boost\.loss_scale_group)"),
    "steering": ("early stopping and the best weights", _BEST),
    "spike_guard": ("", rf"{_OPTIMIZER}|recipe\.(spike_guard|ema|schedule)|callbacks.*"),
    "ema": ("", FROZEN),
}
_SCRATCH = ".fork-"
_FIXED = r"batch_size|recipe\.(accumulate|boost\.less_bn.*)"


@dataclass(frozen=True)
class Origin:
    """Where a fork starts.

    Attributes:
        checkpoints: The parent's, or temporary ones. They include `step`, unless that is 0.
    """

    parent: RunDirectory
    record: Record
    checkpoints: CheckpointFiles
    step: int

    def check(self, job: Job, described: Record) -> None:
        """Refuse a job that could not go on from there, before it gets a folder."""
        if described.parameters != self.record.parameters:
            raise ValueError(
                f"{self.parent.path.name} has a model of {self.record.parameters:,} parameters, "
                f"and this one has {described.parameters:,}. A fork needs the same model."
            )
        if self.step and (fixed := self._changes(described, _FIXED)):
            raise ValueError(
                f"A fork cannot change {fixed}, since it goes on at its parent's place in the "
                "data. Pass tw.replay(...).model as the model of a new run."
            )
        if self.step:
            position = self.checkpoints.read(self.step, whole=False)["position"]
            Position(**position).check(self.step, job.recipe, job.source.length)

    def start(
        self,
        job: Job,
        loop: Loop,
        directory: RunDirectory,
        claimed: Claim | None,
        snapshots: int | Snapshots,
    ) -> None:
        """Put the job at that state, and give its folder the parent's records. For all ranks."""
        if not self.step:
            load_initial_weights(job, self.parent, self.record)
            return
        without = job.rank_zero.run(partial(self._prepare, job, directory, claimed))
        loop.load(self.checkpoints, self.step, without=without)
        copy = partial(
            copy_records,
            self.parent,
            directory,
            self.step,
            is_validated=loop.at.validated_step == self.step,
            snapshots=bool(snapshots.count if isinstance(snapshots, Snapshots) else snapshots),
        )
        job.ranks.gather(None)  # all have loaded it
        if job.ranks.is_rank_zero and self.checkpoints.folder.parent.name.startswith(_SCRATCH):
            self.checkpoints.drop([self.step])
        job.rank_zero.run(copy)
        loop.at.metrics_size = job.rank_zero.run(lambda: directory.metrics.stat().st_size)

    def _prepare(self, job: Job, directory: RunDirectory, claimed: Claim | None) -> list[str]:
        """Write the record and the base weights, and return the state's parts that start afresh."""
        assert claimed
        record = claimed.record
        record.nondeterministic = [*self.record.nondeterministic]
        record.write(directory.path)  # first, or a kill would leave files that are no run
        directory.base.add(presumed_constant(readable_model(job)).values())
        has_averages = [own.recipe.get("ema") is not None for own in (record, self.record)]
        without = ["ema", "steering"] if len(set(has_averages)) > 1 else []
        for part, (description, pattern) in _RESTARTED.items():
            if changes := self._changes(record, pattern):
                without.append(part)
                if description:
                    logger.info(f"The fork starts {description} afresh, as it changes {changes}.")
        return without

    def _changes(self, job: Record, pattern: str) -> str:
        changes = identity.differences(self.record.fingerprint, job.fingerprint)
        if self.record.evidence is None:  # its digests are of another kind, so names must tell
            old, new = self.record.recipe, job.recipe
            same = {f"recipe.{name}" for name in old if old[name] == new.get(name)}
            changes = {part: changes[part] for part in changes.keys() - same - {"val"}}
        return ", ".join(text for part, text in changes.items() if re.fullmatch(pattern, part))


@contextmanager
def origin_of(
    fork: Fork,
    model: nn.Module,
    loss: Losses,
    train: DataLoader[Any],
    arguments: Mapping[str, Any],
    root: Path,
    *,
    progress: bool,
) -> Iterator[Origin]:
    """Yield the parent's state after the step, for which its last steps may be made again.

    Args:
        arguments: The fork's recipe, val, callbacks and hooks, in case the parent's are unknown.
    """
    if not ((parent := fork.run).path / FILE).is_file():
        raise FileNotFoundError(
            f"There is no run {remote.shown(parent.path)} to fork, and {remote.shown(root)} holds "
            "no such fork of it."
        )
    recorded = RecordedRun(parent)
    step = recorded.checked_step(fork.parent.step, least=0)
    origin = partial(Origin, recorded.directory, recorded.record, step=step)
    if step == 0 or recorded.good_checkpoint_up_to(step) == step:
        yield origin(recorded.directory.checkpoints)
        return
    with ExitStack() as stack:
        checkpoints = RunDirectory(launch(None, partial(_shared_scratch, root, stack))).checkpoints
        theirs = {**arguments, **arguments_of(parent)}
        try:
            maker, recipe = maker_of(
                recorded, step, recipe_of_run(parent, like=arguments["recipe"])
            )
            if not maker.start_of(step).get("sharded"):
                fill_placeholders(model)  # before it is copied to ranks that could not
            given = RunJob(
                recorded=maker,
                step=step,
                model=model,
                loss=loss,
                train=train,
                recipe=recipe,
                val=theirs["val"],
                callbacks=theirs["callbacks"] if maker.has_callbacks else (),
                hooks=theirs["hooks"],
                progress=progress,
            )
            given.launch(partial(_save_state, checkpoints))
        except (CodeInRecipeError, ReplayError) as error:
            steps = ", ".join(map(str, [0, *recorded.directory.checkpoints.steps()]))
            raise ReplayError(
                f"A fork after step {step} needs the parent's own job to reach that step. A fork "
                f"after any of {steps} does not, and may differ in code, data and hardware. "
                f"{str(error).partition(INEXACT_HINT)[0].rstrip()}",
                getattr(error, "step", None),
            ) from None
        yield origin(checkpoints)


def _shared_scratch(root: Path, stack: ExitStack, ranks: DistContext) -> Path:
    """Return rank 0's temporary folder, or on a machine that cannot see it, one of its own."""
    theirs = ranks.on_rank_zero(partial(_scratch_folder, root, stack))
    is_shared = remote.url_of(root) is None or (theirs.parent == root and theirs.is_dir())
    return theirs if is_shared else _scratch_folder(root, stack)


def _scratch_folder(root: Path, stack: ExitStack) -> Path:
    """Make a folder that `stack` locks and removes. Remove those that killed forks have left."""
    root.mkdir(parents=True, exist_ok=True)
    for old in root.glob(f"{_SCRATCH}*/checkpoints"):
        if RunDirectory(old.parent).is_abandoned():
            shutil.rmtree(old.parent, ignore_errors=True)  # another fork may be at it too
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=_SCRATCH, dir=root)))
    stack.enter_context(RunDirectory(folder).locked())
    return folder


def _save_state(checkpoints: CheckpointFiles, given: RunJob, ranks: DistContext) -> None:
    with given.opened(ranks) as rerun:
        rerun.go_to(given.step)
        rerun.loop.at.seconds = given.recorded.value("seconds", given.step) or 0.0
        state, is_sharded = state_to_store(rerun.job), bool(rerun.job.shards)
        checkpoints.save(given.step, state, ranks, sharded=is_sharded)
        checkpoints.share(given.step, ranks)
