"""A stored run's record, against which the steps that are made again are checked."""

import math
from collections.abc import Container, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from thalweg.core import models
from thalweg.core.checks import check_int
from thalweg.core.notices import warn
from thalweg.data.observation import UNKNOWN, indices_digest
from thalweg.engine.result import StepResult
from thalweg.parallel import devices
from thalweg.runs.directory import RunDirectory
from thalweg.runs.record import Record
from thalweg.runs.run import Run
from thalweg.runs.step_digests import StepDigests, digests_of, read_digests
from thalweg.runs.wording import machine

_SHORTEST_GAP = 5  # steps that are made again without a checkpoint, however short the run
INEXACT_HINT = "To go on all the same, unchecked, pass exact=False or --inexact."


class ReplayError(ValueError):
    """A step cannot be made again, or comes out otherwise than the run has recorded.

    Attributes:
        step: The first step that differs, if that is the cause.
    """

    def __init__(self, message: str, step: int | None = None) -> None:
        super().__init__(message)
        self.step = step


class RecordedRun:
    """Reads the run's record and history once, so a run that trains on stays as it was seen.

    Attributes:
        last: The last step that is recorded.
        follows_val: Validation has steered the run, so its steps need the validation data.
        has_callbacks: The run was trained with callbacks, so its steps need them.
    """

    def __init__(self, run: Run) -> None:
        self.id, self.directory = run.id, RunDirectory(run.path)
        self.record, self.history = Record.read(run.path), run.history
        self.last = int(self.history["step"].max(initial=0))
        self.follows_val = "val" in self.record.fingerprint
        self.has_callbacks = "callbacks[0]" in self.record.fingerprint

    def checked_step(self, step: object, *, least: int = 1) -> int:
        """Return `step`, which must be one that the run has made."""
        step = check_int("step", step, least=-(2**63))
        if not least <= step <= self.last:
            possible = f"Choose one from {least} to {self.last}." if self.last else "It has none."
            raise ReplayError(f"Step {step} is not among the steps of {self.id}. {possible}")
        return step

    def value(self, name: str, step: int) -> Any:
        """Return a column's value at a step, or None if the history has lost that row."""
        row = int(np.searchsorted(self.history["step"], step))
        is_there = row < len(self.history["step"]) and self.history["step"][row] == step
        return self.history[name][row].item() if is_there else None

    def start_of(self, step: int) -> dict[str, Any]:
        """Return the entry of `Record.starts` for the process that last made this step."""
        starts = self.record.starts
        return next((start for start in reversed(starts) if start["step"] < step), starts[0])

    def checkpoint_up_to(self, step: int) -> int:
        """Return the last step up to this one that has a checkpoint, or 0."""
        return max((own for own in self.directory.checkpoints.steps() if own <= step), default=0)

    def good_checkpoint_up_to(self, step: int) -> int:
        """Like `checkpoint_up_to`, but skip damaged ones, and raise if all were cleaned away."""
        checkpoints = self.directory.checkpoints
        for own in reversed([own for own in checkpoints.steps() if own <= step]):
            if (problem := checkpoints.damage(own)) is None:
                return own
            if own in checkpoints.steps():  # or a run that is training has just dropped it
                warn(f"{problem}, so the steps before it are made again too.")
        reach = max(math.ceil(self.last / 10), _SHORTEST_GAP)
        if self.record.status == "finished" and not checkpoints.steps() and step >= reach:
            raise ReplayError(
                f"The checkpoints of {self.id} have been cleaned away, so all {step} steps before "
                f"would have to be made again. Steps 1 to {reach} are still within reach, and its "
                "final weights can start a new run. For the others, train the job again with "
                "resume=False or --fresh, which makes the same steps and keeps their checkpoints."
            )
        return 0

    def check_hardware(self, step: int, device: torch.device, ranks: int) -> None:
        """Refuse where the bits cannot match. Other processors and versions are worth a try."""
        start, now = self.start_of(step), devices.describe(device)
        are_cpus = device.type == "cpu" and start["device"].startswith("cpu")
        if start.get("ranks", 1) != ranks or not (are_cpus or start["device"] == now):
            here = machine({"device": now, "ranks": ranks})
            raise ReplayError(
                f"Step {step} of {self.id} was made on {machine(start)}, and this is "
                f"{here}, so the bits cannot match. {INEXACT_HINT}"
            )

    def difference(
        self, result: StepResult, digests: StepDigests, indices: Sequence[Any]
    ) -> str | None:
        """Say in what a step differs from the record, if it does."""
        step, directory = result.step, self.directory
        recorded = digests_of(directory.digests, step)
        samples = read_digests(directory.samples, step, step, columns=1).item()
        if _differ(samples, indices_digest(indices)):
            return "it has other samples, so the sampler, the seed or the dataset's length differs"
        if _differ(recorded.batches, digests.batches):
            return "its batches have other content, so the data or its loading differs"
        numbers = {"loss": ("train/loss", result.loss)}
        if recorded.outcome != UNKNOWN:  # without digests, only the loss is known to keep its bits
            numbers |= {"rate": ("lr", result.lr), "gradient norm": ("grad_norm", result.grad_norm)}
        for name, (column, value) in numbers.items():
            logged = self.value(column, step)
            if logged is not None and repr(logged) != repr(float(value)):  # so that NaN equals NaN
                return f"its {name} is {value!r}, where {logged!r} is recorded"
        return "its loss scale differs" if _differ(recorded.outcome, digests.outcome) else None

    def error(self, step: int, difference: str, device: torch.device) -> ReplayError:
        """Return the error for a step that differs, with all known reasons why it might."""
        record, start = self.record, self.start_of(step)
        here = devices.describe(device), devices.processor(), torch.__version__
        there = start["device"], start.get("processor", here[1]), start["versions"]["torch"]
        reason = "Pass the model, loss, data and recipe that the run was trained with."
        if step <= max(record.fork_step, record.evidence.since if record.evidence else 0):
            reason = "That step is from before this job took over, so pass the earlier job's."
        elif here != there:
            old, new = ("{}, {}, with torch {}".format(*one) for one in (there, here))
            reason = f"It was made on {old}, and this is {new}, where the bits may not match."
        elif record.nondeterministic:
            reason = f"The run is not exact, because of {', '.join(record.nondeterministic)}."
        message = f"Making {self.id} again, step {step} is the first that differs: {difference}."
        return ReplayError(f"{message} {reason} {INEXACT_HINT}", step)


def has_several_losses(model: nn.Module, columns: Container[str]) -> bool:
    """Tell by a run's columns whether it has a dict of losses, each for a part of the model."""
    return any(f"train/{name}/loss" in columns for name, _ in models.unwrap(model).named_modules())


def _differ(recorded: int, made: int) -> bool:
    return recorded != made and UNKNOWN not in (recorded, made)
