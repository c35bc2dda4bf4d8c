"""Faults that show in the losses: spikes, a lack of progress, and a bad validation."""

import re
from collections.abc import Iterator
from typing import Literal

import numpy as np

from thalweg.reporting.charts.chart import Array, finite
from thalweg.reporting.run_data import RunData
from thalweg.runs.finding import CheckSkippedError, Finding
from thalweg.runs.incidents import FEWEST, Spike, noise_of, start_of
from thalweg.runs.wording import at_steps, counted, number

FEWEST_FOR_A_TREND = 50
_STRETCH = 20  # losses needed for a median that can be compared with another
_ROUNDING = 0.01  # of a sum in bfloat16


def spikes(run: RunData) -> Iterator[Finding]:
    """Find the spikes that a guard rolled back, and those that training went through."""
    history = run.history
    if (rows := np.isfinite(targets := run.column("rolled_back_to")).nonzero()[0]).size:
        steps = history["step"][rows]
        yield Finding(
            kind="spike",
            title=f"The spike guard rolled back {counted(len(rows), 'time')}.",
            evidence=f"It acted at {at_steps(steps)}. The first time, it met a loss of "
            f"{number(history['train/loss'][rows[0]])} and went back to step "
            f"{targets[rows[0]]:.0f}.",
            next_step="Look at the batches of those steps. If they are sound, lower lr.",
            steps=tuple(steps.tolist()),
        )

    if run.spikes:
        yield _spikes_gone_through(run)
    elif len(_training_losses(run)[0]) < FEWEST and not rows.size:
        raise CheckSkippedError("there are too few updates")


def _spikes_gone_through(run: RunData) -> Finding:
    steps, losses, skipped = (run.history[name] for name in ("step", "train/loss", "skipped"))
    worst = max(run.spikes, key=lambda spike: losses[spike.peak])
    peaks, known = steps[[spike.peak for spike in run.spikes]], finite(losses)
    end, start = _end(known), start_of(known)
    has_recovered = end <= worst.level + max(abs(worst.level) / 2, abs(start) / 10)
    evidence = (
        f"At step {steps[worst.peak]:,} it reached {number(losses[worst.peak])}, from about "
        f"{number(worst.level, 3)}. It {'came' if has_recovered else 'did not come'} back down, "
        f"and ends near {number(end, 3)}."
    )
    if skipped[worst.peak]:
        evidence += " That step overflowed and was skipped, so it changed no weights."
    guard = "" if run.record.recipe.get("spike_guard") else " spike_guard=True undoes a spike."
    return Finding(
        kind="spike",
        severity="warning" if has_recovered else "problem",
        title=f"The loss spiked at {at_steps(peaks)}.",
        evidence=evidence,
        next_step="A spike of one step points to a bad batch. For a longer one, lower lr, "
        f"warm it up or clip.{guard}",
        steps=tuple(peaks.tolist()),
    )


def no_progress(run: RunData) -> Iterator[Finding]:
    """Find a training loss that ends no lower than it began, or has lost most of its fall."""
    steps, losses = _training_losses(run)
    tried = run.steps - int(run.passed_over.sum())
    if tried and not len(losses) and not run.history["phase"].astype(bool).any():
        yield Finding(
            kind="no_progress",
            severity="problem",
            title="No step made an update.",
            evidence=f"The batches of all {counted(tried, 'step')} had weight 0.",
            next_step='Check the "weight" that the loss returns, and that some labels are scored.',
        )
        return
    if len(losses) < FEWEST_FOR_A_TREND:
        raise CheckSkippedError("there are too few updates")
    _require_one_loss(run)
    tenth = len(losses) // 10
    # The first tenth as well, since a slow fall in much noise shows only between long stretches.
    start, end = max(start_of(losses), start_of(losses, tenth)), float(np.median(losses[-tenth:]))
    levels = np.median(losses[: 10 * tenth].reshape(10, tenth), axis=1)
    best = int(levels.argmin())
    fall, rise = start - levels[best], end - levels[best]
    has_risen = end > start + abs(start) / 2
    severity: Literal["problem", "warning"] = "problem" if has_risen else "warning"

    # The fall and the rise must both exceed the noise, and each tenth must be long, since the
    # lowest of ten medians is low by chance.
    has_relapsed = tenth >= _STRETCH and rise > fall / 2
    has_relapsed = has_relapsed and min(rise, fall) > noise_of(losses[-2 * tenth :])
    if not has_relapsed and end < start - abs(start) / 100:
        return
    for spike in run.spikes:
        after = losses[steps > run.history["step"][spike.peak]][:FEWEST]
        had_fallen = spike.level < start - max(fall / 2, abs(start) / 10)
        if had_fallen and after.size and np.median(after) > (spike.level + end) / 2:
            raise _blamed_on(run, spike, "training loss")
    if has_relapsed:
        step = int(steps[best * tenth + tenth // 2])
        yield Finding(
            kind="no_progress",
            severity=severity,
            title="The training loss fell, and then rose again.",
            evidence=f"It began near {number(start, 3)}, was near {number(levels[best], 3)} around "
            f"step {step:,}, and ends near {number(end, 3)}.",
            next_step="Lower lr, or let a schedule decay it. If the data is not shuffled, its "
            "later part may just be harder.",
            steps=(step,),
        )
    else:
        yield Finding(
            kind="no_progress",
            severity=severity,
            title=f"The training loss {'rose' if has_risen else 'did not fall'}.",
            evidence=f"It began near {number(start, 3)}, and its median over the last "
            f"{tenth:,} updates is {number(end, 3)}.",
            next_step="Try a tenth of this lr, and ten times it. Then check that the model can "
            "fit a single batch, and that the labels belong to the inputs.",
        )


def bad_validation_loss(run: RunData) -> Iterator[Finding]:
    """Find a validation loss that is not finite, or far worse than that of the untrained model."""
    if not run.val_sets:
        raise CheckSkippedError("there has been no validation")
    for column, subject in _validation_losses(run).items():
        yield from _bad_validation_loss(run, column, subject)


def _bad_validation_loss(run: RunData, column: str, subject: str) -> Iterator[Finding]:
    result = run.summary.get(column, 0.0)
    last = run.latest.get(column, 0.0) if np.isfinite(result) else result
    if not np.isfinite(last):
        yield Finding(
            kind="spoilt_validation",
            severity="warning" if np.isfinite(result) else "problem",
            title=f"{subject} is not finite.",
            evidence=f"The last validation gave {last}.",
            next_step="If training overflowed too, mend that first. Else look for NaN or infinite "
            "values in the validation data, and for a layer that overflows only in eval mode.",
        )
        return
    _, losses = _training_losses(run)
    if len(losses) < FEWEST or _has_several_losses(run):
        return
    start, end = start_of(losses), _end(losses)
    best = finite(run.column(column)).min(initial=result)
    if 0 < 2 * start < best and end < start / 2:
        yield Finding(
            kind="spoilt_validation",
            title=f"{subject} is far above the loss before training.",
            evidence=f"At best it was {number(best, 3)}, while the training loss fell from "
            f"{number(start, 3)} to {number(end, 3)}.",
            next_step="Check that both sets are preprocessed and labelled alike, and that the "
            "model, with its BatchNorm statistics, works in eval mode.",
        )


def overfitting(run: RunData) -> Iterator[Finding]:
    """Find a validation loss that has left its best behind while the training loss fell."""
    subjects = _validation_losses(run)
    if not (columns := [name for name in subjects if len(finite(run.column(name))) >= 3]):
        raise CheckSkippedError("there are fewer than three validations")
    _require_one_loss(run)
    found, spike = [], None
    for column in columns:
        for finding in _overfitting(run, column, subjects[column]):
            if cause := _spike_behind_rise(run, column):
                spike = cause
            else:
                found.append(finding)
    if spike and not found:
        raise _blamed_on(run, spike, "validation loss")
    yield from found


def _validations(run: RunData, column: str) -> tuple[Array, Array, float]:
    """Return the validations' steps and losses, and the least rise that is more than noise."""
    known = np.isfinite(val := run.column(column))
    when, val = run.history["step"][known], val[known]
    return when, val, max(abs(val.min()) / 10, (val[0] - val.min()) / 20)


def _spike_behind_rise(run: RunData, column: str) -> Spike | None:
    """Return a spike across which the validation loss jumps, if it rises on neither side."""
    when, val, margin = _validations(run, column)
    for spike in run.spikes:
        first, last = run.history["step"][[spike.first, spike.last]]
        before, after = val[when < first], val[when >= min(last, when[-1])]
        if not before.size or first > when[-1] or run.history["skipped"][spike.peak]:
            continue
        is_level = before[-1] <= val.min() + margin and after[-1] <= after.min() + margin
        if is_level and after[0] > before[-1] + margin:
            return spike
    return None


def _blamed_on(run: RunData, spike: Spike, curve: str) -> CheckSkippedError:
    """Skip a check whose symptom comes from a spike, which has its own finding."""
    step = run.history["step"][spike.peak]
    return CheckSkippedError(f"the spike at step {step:,} has raised the {curve}")


def _overfitting(run: RunData, column: str, subject: str) -> Iterator[Finding]:
    when, val, margin = _validations(run, column)
    best = int(val.argmin())
    # The last two, since one high validation may be noise.
    if val[-1] <= val[best] + margin or val[-2] <= val[best] + margin / 2:
        return
    # A spike in the earlier stretch would pass for a fall of the training loss.
    steps, losses = _training_losses(run, with_spikes=False)
    since = np.r_[0, when[:-1]]
    if run.record.val_every:  # a few steps, unlike an epoch, are a noisy sample
        since = np.minimum(since, when - _STRETCH)
    spans = [losses[(since[i] < steps) & (steps <= when[i])] for i in (best, len(val) - 1)]
    # The training loss must also be below its start: coming back from a blow-up is not fitting.
    if not all(map(len, spans)) or spans[1].mean() >= min(spans[0].mean(), start_of(losses)):
        return
    kept = run.record.best_step
    yield Finding(
        kind="overfitting",
        title=f"{subject} rose while the training loss fell.",
        evidence=f"From step {when[best]:,} to step {when[-1]:,}, validation went from "
        f"{number(val[best], 3)} to {number(val[-1], 3)} and training from "
        f"{number(spans[0].mean(), 3)} to {number(spans[1].mean(), 3)}.",
        next_step=(
            "Keep the best weights with keep_best=True, or stop there with early_stopping=True."
            if kept is None
            else f"The result is that of step {kept:,}, so a shorter run would do."
        )
        + " More data, augmentation, dropout or weight decay would put off the rise.",
        steps=(int(when[best]),),
    )


def _validation_losses(run: RunData) -> dict[str, str]:
    """Return the column of each validation set's loss, with the words that a sentence calls it."""
    return {
        f"{prefix}loss": "The validation loss" + (f" on “{name}”" if name else "")
        for name, prefix in run.val_sets.items()
    }


def _has_several_losses(run: RunData) -> bool:
    """Tell whether the loss is the sum of those that children of the model are updated by."""
    found = (re.fullmatch("train/([^/]+)/loss", name) for name in run.history)
    parts = {match[1]: run.column(match[0]) for match in found if match}
    if len(parts) > 1 and run.layers:  # since one loss may also report its own terms
        children = {name.partition(".")[0] for name in run.layers}
        parts = {child: part for child, part in parts.items() if child in children}
    if len(parts) < 2:
        return False
    total, terms = run.column("train/loss"), np.array([*parts.values()])
    rows = np.isfinite(total) & np.isfinite(terms).all(axis=0)
    error = np.abs(terms[:, rows].sum(axis=0) - total[rows])
    return bool((error <= _ROUNDING * np.abs(terms[:, rows]).sum(axis=0)).all())


def _require_one_loss(run: RunData) -> None:
    if _has_several_losses(run):
        raise CheckSkippedError("there are several losses, which may be meant to compete")


def _training_losses(run: RunData, *, with_spikes: bool = True) -> tuple[Array, Array]:
    losses = run.column("train/loss")
    updates = np.isfinite(losses) & ~run.history["skipped"]
    for spike in () if with_spikes else run.spikes:
        updates[spike.first : spike.last + 1] = False
    return run.history["step"][updates], losses[updates]


def _end(losses: Array) -> float:
    return float(np.median(losses[-FEWEST:]))
