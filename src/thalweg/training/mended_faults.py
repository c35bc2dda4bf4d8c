"""Faults in the training of format 1's release, and whether each may have touched a stored run."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

import torch
from torch import nn

from thalweg.core import models
from thalweg.optim import fused
from thalweg.runs.checkpoints import step_path
from thalweg.runs.directory import RunDirectory
from thalweg.runs.layers import read_layers
from thalweg.runs.record import Record
from thalweg.training.job import Job
from thalweg.weights import references
from thalweg.weights.references import MODEL


def mended_faults(job: Job, record: Record, directory: RunDirectory | None = None) -> list[str]:
    """Return a phrase for each fault that may have touched the run, to follow "That release".

    It runs no pass and no collective, so rank 0 can call it alone.

    Args:
        job: After `describe`, and at step 0.
        directory: The run's. Only its files show a layer or a buffer that changed after step 1.
    """
    return [
        *_in_the_optimizer(job, record),
        *_in_the_modes(job.model),
        *_in_the_trial(job, record),
        *_in_the_weighing(job, record),
        *(_in_the_files(job, record, directory) if directory else ()),
    ]


def _in_the_optimizer(job: Job, record: Record) -> Iterator[str]:
    optimizer = getattr(job.engine.optimizer, "inner", job.engine.optimizer)
    trained = {n: p for n, p in models.parameters_of(job.engine.model).items() if p.requires_grad}
    is_ours = fused.is_ours(optimizer)
    was_on_cpu = any(str(start.get("device")).startswith("cpu") for start in record.starts)
    narrow = [name for name, p in trained.items() if p.element_size() < 4]
    halves = [name for name, p in trained.items() if p.dtype is torch.float16]

    if narrow and is_ours and was_on_cpu and isinstance(optimizer, torch.optim.SGD):
        yield f"did not move 16-bit weights under SGD on the CPU ({_some(narrow)})"
    elif halves and not optimizer.defaults.get("fused"):
        yield f"kept updates that made float16 weights non-finite ({_some(halves)})"
    if is_ours and (sliced := [name for name, p in trained.items() if fused.has_gaps(p)]):
        yield f"gave a sliced parameter the updates of other entries ({_some(sliced)})"
    if job.engine.all_optimizers.has_group_rates:
        yield "overwrote the learning rates of the optimizer's own groups"


def _in_the_modes(model: nn.Module) -> Iterator[str]:
    for module in model.modules():
        if type(module).__module__.startswith("peft.peft_model"):
            base = module.get_submodule("base_model")
            if base.training and not any(p.requires_grad for p in base.parameters()):
                yield "left the frozen model that peft wraps in eval mode, if it came that way"
                return


def _in_the_trial(job: Job, record: Record) -> Iterator[str]:
    undone = job.engine.undone
    if places := [*undone.parameters, *undone.buffers, *undone.attributes]:
        passes = "its trial pass" + " and validation" * (record.val is not None)
        yield f"trained on from what {passes} had changed ({_some(places)})"
    if undone.buffers:
        yield f"kept what a skipped step wrote to a new or resized buffer ({_some(undone.buffers)})"
    if undone.attributes and is_resumed(record):
        yield f"left plain attributes out of its checkpoints ({_some(undone.attributes)})"


def _in_the_weighing(job: Job, record: Record) -> Iterator[str]:
    had_ranks = any(start.get("ranks", 1) > 1 for start in record.starts)
    if (job.recipe.accumulate > 1 or had_ranks) and job.engine.weigher.is_unusual:
        yield "gave batches the wrong weights in a step's gradient"
    if record.val is not None and job.objective.weigher.is_unusual:
        yield "gave batches the wrong weights in validation"


def _in_the_files(job: Job, record: Record, directory: RunDirectory) -> Iterator[str]:
    parameters = models.parameters_of(job.model)
    with suppress(ValueError, OSError):  # damage is reported where a file is needed
        layers = {n: h.frozen for n, h in read_layers(directory.layers).items() if n in parameters}
        thawed = [n for n in layers if not (parameters[n].requires_grad or layers[n].all())]
        if thawed:
            yield f"never trained a layer that was unfrozen after the start ({_some(thawed)})"
        frozen = [n for n in layers if parameters[n].requires_grad and layers[n].any()]
        if frozen and is_resumed(record):
            yield f"forgot at a resume that a layer had been frozen ({_some(frozen)})"
    with suppress(ValueError, OSError):
        if late := _late_buffers(job, directory):
            yield f"let validation and skipped steps alter a buffer made in a pass ({_some(late)})"


def _late_buffers(job: Job, directory: RunDirectory) -> list[str]:
    """Name the stored tensors that have appeared or changed their shape after the first pass."""
    checkpoints = directory.checkpoints
    folders = [directory.path, *(step_path(checkpoints.folder, s, "") for s in checkpoints.steps())]
    path = next((folder / MODEL for folder in folders if (folder / MODEL).is_file()), None)
    own, seen = models.weights_of(job.model), job.engine.undone.buffers
    return [
        name
        for name, value in (references.load(path) if path else {}).items()
        if isinstance(value, torch.Tensor)
        and value.shape != getattr(own.get(name), "shape", None)
        and f"model.{name}" not in seen
    ]


def is_resumed(record: Record) -> bool:
    """Tell whether the run has gone on from a checkpoint, or is about to."""
    return record.status != "finished" or any(start.get("step") for start in record.starts)


def _some(names: Iterable[str]) -> str:
    first, *others = sorted(names)
    return f"{first} and {len(others)} more" if others else first
