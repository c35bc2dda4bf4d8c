"""The checks that need no training, and making them without leaving a trace."""

import copy
import dataclasses
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from thalweg.analysis.checks.budget import USED_UP
from thalweg.analysis.checks.job import CheckedJob, Given
from thalweg.analysis.checks.rules import (
    architecture,
    axes,
    broadcasting,
    gradients,
    labels,
    leakage,
    mixing,
    outliers,
    outputs,
    overlap,
    randomness,
    scale,
    targets,
)
from thalweg.core import models, torch_compat
from thalweg.core.notices import muted
from thalweg.core.objective import Objective
from thalweg.core.seeding import RNGState
from thalweg.diagnostics.weight_backup import backup_of
from thalweg.parallel.context import single_process
from thalweg.parallel.devices import choose_device, moved_to
from thalweg.runs.finding import CheckSkippedError, Finding, Findings
from thalweg.training.user_state import UserState

Rule = Callable[[CheckedJob], Iterable[Finding]]

# Keyed by the text that the report shows when a check passes.
RULES: dict[str, Rule] = {
    "No softmax twice": outputs.double_softmax,
    "Log-probabilities where the loss needs them": outputs.missing_log_softmax,
    "Outputs can reach their targets": outputs.output_activation,
    "Softmax over the classes": axes.softmax_axis,
    "Outputs and targets in order": targets.swapped_arguments,
    "Targets suit the criterion": targets.target_range,
    "The loss has the right sign": targets.loss_sign,
    "No broadcasting in the loss": broadcasting.broadcast_loss,
    "Samples do not mix": mixing.mixes_samples,
    "No reshape in place of a transpose": axes.scrambled_axes,
    "Targets are hidden from the model": leakage.sees_future,
    "Targets are shifted only once": leakage.double_shift,
    "Gradients reach all weights": gradients.no_gradient,
    "Units start out different": architecture.symmetric_init,
    "Activations between the layers": architecture.missing_activation,
    "Inputs on a usual scale": scale.input_scale,
    "Targets on a usual scale": scale.target_scale,
    "Padding is not scored": labels.padding_in_loss,
    "Padding is not attended to": labels.unmasked_padding,
    "Evaluation is not random": randomness.random_in_eval,
    "Training data is shuffled": labels.unshuffled_data,
    "Samples differ": outliers.repeated_samples,
    "No corrupt samples": outliers.outliers,
    "Validation is apart from training": overlap.val_overlap,
    "Validation is preprocessed alike": scale.preprocessing_mismatch,
}

_NOISE = 0.02  # the usual scale of a transformer's weights
_HOW_LOSSES_ARE_CALLED = "Thalweg was trying the loss on the first batch, as loss(model, batch)."


@contextmanager
def borrowed(given: Given, device: torch.device | None = None) -> Iterator[Given]:
    """Let a block run the job's code and change its model, and undo all of that afterwards."""
    model = given.model
    if models.has_lazy_layers(model):
        model = copy.deepcopy(model)  # a pass would give its layers their shapes and weights
    objective = Objective(given.loss, "train", several=True)
    everything = nn.ModuleList([model, objective.aux_modules(model)])
    data = [dataset.data for dataset in (given.train, *given.val)]
    with ExitStack() as stack:
        device = stack.enter_context(moved_to(everything, choose_device(device, model)))
        stack.enter_context(RNGState(device).preserved())
        stack.enter_context(objective.rng(model).preserved())
        own = {id(tensor) for tensor in (*everything.parameters(), *everything.buffers())}
        stack.callback(UserState([model, objective.loss, *data]).backup(skip=own))
        if model is given.model:
            stack.callback(backup_of(everything).restore)
        stack.enter_context(single_process())
        stack.enter_context(torch_compat.eagerly())
        # The job's own warnings are for training to give. One that is an error would end a check.
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(muted(True))
        yield dataclasses.replace(given, model=model)


def jobs_of(given: Given) -> list[CheckedJob]:
    """Return a job for each loss, and raise what the user's code raises on the first batch."""
    batches, zeros = given.train.first(2), set[Tensor]()
    children = Objective(given.loss, "train", several=True).children
    jobs = [CheckedJob(given, child, batches, zeros) for child in children or [""]]
    try:
        for job in jobs:
            job.loss(batches[0].content)
    except Exception as error:
        error.add_note(_HOW_LOSSES_ARE_CALLED)
        raise
    # Weights that start at 0 would hide all that lies before them.
    generator = torch.Generator().manual_seed(0)
    for name, parameter in models.parameters_of(given.model).items():
        is_weight = not (models.is_bias(name) or nn.parameter.is_lazy(parameter))
        if is_weight and parameter.requires_grad and not parameter.any():
            parameter.data.copy_(_NOISE * torch.randn(parameter.shape, generator=generator))
            zeros.add(parameter)
    return jobs


def apply(name: str, rule: Rule, jobs: Sequence[CheckedJob], outcome: Findings) -> None:
    """Add a rule's result to `outcome`. It counts as untested only if skipped for every loss."""
    found: dict[tuple[str, str], Finding] = {}
    reasons = []
    for job in jobs:
        try:
            if not job.given.budget.left:
                raise CheckSkippedError(USED_UP)
            found |= {(one.title, one.location): one for one in rule(job)}
        except CheckSkippedError as reason:
            reasons.append(str(reason))
        except Exception as error:  # as from a model that cannot be differentiated by its inputs
            message = re.split(r"\.\s|\n", str(error))[0].rstrip(".")
            reasons.append(f"its experiment raised {type(error).__name__}: {message}")
    outcome += found.values()
    if len(reasons) == len(jobs):
        outcome.untested[name] = reasons[0]
    elif not found:
        outcome.passed.append(name)


def check_jobs(jobs: Sequence[CheckedJob]) -> Findings:
    """Apply every rule."""
    outcome = Findings()
    for name, rule in RULES.items():
        apply(name, rule, jobs, outcome)
    for name, count in (pair for job in jobs for pair in job.partly_read.items()):
        outcome.untested[f"The rest of {name}"] = f"only {count:,} samples could be read in time"
    return Findings(outcome, outcome.passed, outcome.untested)  # which sorts them
