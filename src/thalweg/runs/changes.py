"""How a job differs from a run: for the notice of a new run, and for `resume=` of another."""

import dataclasses
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from thalweg.core.notices import logger, warn
from thalweg.runs import identity, remote
from thalweg.runs.directory import RunDirectory
from thalweg.runs.lookup import first_losses, first_losses_agree, holds_last_weights, records_in
from thalweg.runs.part_names import FROZEN, worth_naming
from thalweg.runs.record import Record

_MOST_LISTED = 5
_MAIN_PARTS = ("model", "loss", "dataset")
_SEED_THE_DATA = (
    "If you did not change that, look for a `random_split` or a generator without a seed."
)
_SEED_IT = (
    "pass the model's class or a factory, as in tw.fit(Net, ...), or call torch.manual_seed before "
    "building it"
)
# These decide what a checkpoint holds, so no other value can go on from one.
_STRUCTURAL = {FROZEN, "val", identity.FORK} | {
    f"recipe.{name}"
    for name in (
        *("optimizer", "decay_groups", "no_decay", "precision", "scaler", "accumulate"),
        *("spike_guard", "boost", "boost.less_bn", "boost.dim_reduce", "boost.loss_scale_group"),
        *("keep_best", "keep_best.metric", "keep_best.mode"),
        *("early_stopping.metric", "early_stopping.mode"),
        "groups",
    )
}
_OF_A_GROUP = re.compile(r"recipe\.groups\.\d+\.(patterns|optimizer)")


def announce(
    folder: Path, job: Record, refusals: Mapping[Path, str], *, instance: bool, unseeded: bool
) -> None:
    """Say that a new run starts, and how it differs from the nearest one that is related.

    Args:
        refusals: How the runs that were examined have turned out to differ.
        instance: The model was built by the user, not under the recipe's seed.
        unseeded: This process has drawn random numbers that the next would not repeat.
    """
    shown = remote.shown(folder)
    if job.parent:
        logger.info(f"New run {shown}, a fork of {job.parent.id} after step {job.parent.step}.")
        return
    related = [run for run in records_in(folder.parent) if _is_related(run[1], job)]
    if refusals:
        other, reason = next(iter(refusals.items()))
        logger.info(f"New run {shown}. It differs from {other.name} in {reason}.")
    elif not related:
        logger.info(f"New run {shown}.")
    else:
        other, nearest = max(related, key=lambda run: _nearness(run[1], job))
        changed = identity.differences(nearest.fingerprint, job.fingerprint)
        logger.info(
            f"New run {shown}. It differs from {other.name} in {_reason(changed, nearest, job)}."
        )
        if changed and set(changed) <= {"dataset", "sampler", "val"}:
            logger.info(_SEED_THE_DATA)
        if instance and identity.WEIGHTS in changed and holds_last_weights(nearest, job):
            which = "final weights of" if nearest.status == "finished" else "weights left by"
            logger.info(
                f"The model holds the {which} {other.name}, so the new run starts from them. "
                "To get that run back instead, pass a fresh model, or its class."
            )
            return
        if instance and list(changed) == [identity.WEIGHTS]:
            warn(
                f"Only the initial weights keep this job from finding {other.name}. If they are "
                f"random, no start will find its run again: {_SEED_IT}."
            )
            return
    if instance and unseeded:
        logger.info(
            f"If any of the model's weights are random, no start will find this run: {_SEED_IT}."
        )


def between(record: Record, job: Record) -> dict[str, str]:
    """Describe each part in which a job differs from a run that it is told to continue."""
    changed = identity.differences(record.fingerprint, job.fingerprint)
    if job.parent is None:  # a fork that goes on need not name its parent again
        changed.pop(identity.FORK, None)
    if holds_last_weights(record, job):  # the very model that the run was training
        changed.pop(identity.WEIGHTS, None)
    elif not changed and not first_losses_agree(record.first_loss, job):
        changed["first loss"] = first_losses(record, job)
    if record.name != job.name:
        changed["name"] = f"name ({record.name!r} -> {job.name!r})"
    return changed


def take_over(
    directory: RunDirectory, record: Record, job: Record, changed: dict[str, str]
) -> Record:
    """Return the record with which `job` continues another job's run, or raise if it cannot."""
    run, steps = directory.path.name, directory.checkpoints.steps()
    if not steps:
        raise ValueError(
            f"{run} cannot be continued: it has not reached a checkpoint, or its checkpoints have "
            "been removed. For a new run, name none to resume."
        )
    if record.parameters != job.parameters:
        raise ValueError(
            f"{run} has a model of {record.parameters:,} parameters, and this one has "
            f"{job.parameters:,}. For a new run, name none to resume."
        )
    if refused := [text for name, text in changed.items() if _is_structural(name, record, job)]:
        raise ValueError(
            f"{run} cannot be continued with another {_listed(refused)}, since its checkpoints "
            "hold the state of the old one. To start from its weights, pass "
            "Run.open(path, model=Net).model as the model of a new run."
        )
    unused = [text for name, text in changed.items() if name.startswith("recipe.")]
    if unused and job.planned_steps == steps[-1]:
        raise ValueError(
            f"{run} has made all {steps[-1]} steps, so it would show {_listed(unused)} without "
            "having trained with that. Give it more epochs or steps, or name no run to resume."
        )
    taken = dataclasses.replace(
        job,
        starts=record.starts,
        nondeterministic=record.nondeterministic,
        verified=record.verified,
        parent=record.parent,
        evidence=job.evidence and dataclasses.replace(job.evidence, since=steps[-1]),
    )
    if holds_last_weights(record, job):  # then they are not the job's initial weights
        initial = {identity.WEIGHTS: record.fingerprint[identity.WEIGHTS]}
        taken.fingerprint = job.fingerprint | initial
        taken.first_loss = job.first_loss | {"platform": "unknown"}
    return taken


def _is_structural(part: str, record: Record, job: Record) -> bool:
    if part == "recipe.ema":  # its decay may change
        return (part in record.fingerprint) != (part in job.fingerprint)
    return part in _STRUCTURAL or _OF_A_GROUP.fullmatch(part) is not None


def _is_related(record: Record, job: Record) -> bool:
    """Tell whether the job could be an edit of the run's, rather than other work in the root."""
    shared = {
        name for name, part in job.fingerprint.items() if record.fingerprint.get(name) == part
    }
    return (
        len(shared.intersection(_MAIN_PARTS)) >= 2
        or identity.WEIGHTS in shared
        or holds_last_weights(record, job)
        or (job.name is not None and job.name == record.name)
    )


def _nearness(record: Record, job: Record) -> tuple[int, bool, bool, str]:
    changed = identity.differences(record.fingerprint, job.fingerprint)
    same_name = record.name == job.name
    return -len(changed), holds_last_weights(record, job), same_name, record.last_started


def _reason(changed: dict[str, str], nearest: Record, job: Record) -> str:
    if changed:
        names = worth_naming(changed, (nearest.parameters, job.parameters))
        return _listed(changed[name] for name in names)
    return "its name" if nearest.name != job.name else "nothing that its fingerprint shows"


def _listed(texts: Iterable[str]) -> str:
    entries = list(texts)
    more = len(entries) - _MOST_LISTED
    return ", ".join(entries[:_MOST_LISTED]) + (f" and {more} more" if more > 0 else "")
