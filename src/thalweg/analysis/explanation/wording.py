"""An explanation's sentences."""

import math
from collections.abc import Iterator, Sequence

from thalweg.analysis.explanation.baseline import Baseline
from thalweg.analysis.explanation.experiments import Observations
from thalweg.analysis.explanation.measurement import Measurement
from thalweg.analysis.explanation.remedies import Trial
from thalweg.analysis.explanation.suspects import Suspect
from thalweg.diagnostics.curvature.results import Stability
from thalweg.engine.recipe import Recipe
from thalweg.engine.result import Overflow
from thalweg.runs.explanations import Remedy
from thalweg.training.rerun import Rerun

_MOST_NAMED = 3
_WITHOUT_REMEDY = {
    "data": "Mend or remove the samples, or clip the gradient.",
    "both": "Pass over more steps around it, lower the rate or clip the gradient.",
    "state": "Look at those layers, and at what the loss and the callbacks do at that step. A fork "
    "from further back may need less.",
}


def caption(suspect: Suspect) -> str:
    """Start the caption of a sample's preview."""
    return f"Its own loss is {suspect.own.loss:.4g}."


def evidence_of(rerun: Rerun, baseline: Baseline, found: Observations) -> Iterator[str]:
    """Say what was recorded, and what each experiment has given."""
    measure, again, values = baseline.measure, found.again, found.values
    level = baseline.level
    usual = "" if math.isnan(level) else f", after about {_number(level)} in the steps before"
    yield f"Its {measure} was {_number(baseline.value)}{usual}."
    if found.cause == "not_reproduced":
        assert rerun.differs_at
        value = again.loss if measure == "loss" else again.grad_norm
        yield f"Made again from the same state, it gives {_number(value)}."
        yield "Step {} is the first that differs from the record: {}.".format(*rerun.differs_at)
        return
    if again.phase:
        yield f"It went non-finite in {Overflow(again.phase, again.culprit, rank=again.bad_rank)}."
    yield f"In the same state, other batches give {_number(values['bad', 'other'])}."
    yield (
        f"In the state after step {found.earlier_step:,}, its batches give "
        f"{_number(values['earlier', 'own'])} and the others {_number(values['earlier', 'other'])}."
    )
    layers = [*found.layers.items()][:_MOST_NAMED]
    if found.cause == "state":
        yield from _drift(rerun, baseline)
        yield from _stability(found.stability)
        if moves := ", ".join(f"{name!r} by {_percent(share)}" for name, share in layers):
            yield f"Since step {found.earlier_step:,}, these layers' weights moved most: {moves}."
        return
    worst = found.suspects[:_MOST_NAMED]
    if named := ", ".join(f"{s.sample.indices[0]} ({_own(s.own)})" for s in worst):
        more = f", and {count} more" if (count := len(found.suspects) - len(worst)) else ""
        yield f"These samples stand out, each with its own loss and gradient norm: {named}{more}."
    if ratios := ", ".join(f"{name!r} ({_number(ratio)} times)" for name, ratio in layers):
        yield f"Against a healthy batch, the gradient is largest in {ratios}."


def next_step_of(
    found: Observations, trials: Sequence[Trial], recipe: Recipe, *, exact: bool
) -> str:
    """Say what the trials have shown, and what to do."""
    if found.cause == "not_reproduced":
        source = "the hardware, or at something that is not seeded or has changed since"
        return (
            f"That points at {source if exact else 'the other hardware, or at the old one'}. An "
            f"unchanged fork after step {found.fork_step:,} or earlier goes on without it."
        )
    sentences = []
    for trial in trials:
        fork = f"A fork after step {trial.remedy.fork_step:,} with {_change(trial.remedy, recipe)}"
        if not trial.has_passed:
            loss = "" if trial.loss is None else f", with a loss of {_number(trial.loss)}"
            sentences.append(f"{fork} failed at step {trial.step:,}{loss}.")
        else:
            loss = "" if trial.loss is None else f", at a loss of about {_number(trial.loss)}"
            sentences.append(f"{fork} reached step {trial.step:,} without a bad step{loss}.")
    if not (trials and trials[-1].has_passed):
        sentences += ["No remedy was shown to work.", _WITHOUT_REMEDY[found.cause]]
    elif found.cause == "data":
        sentences.append("Mending the samples would spare their batches.")
    return " ".join(sentences)


def _drift(rerun: Rerun, baseline: Baseline) -> Iterator[str]:
    if baseline.drift < baseline.step:
        yield f"The loss, the gradient or the rate has stood out since step {baseline.drift:,}."
    steps = range(baseline.calm + 1, baseline.step + 1)
    before, *rates = (rerun.recorded.value("lr", step) or 0.0 for step in steps)
    if (highest := max(rates, default=before)) > 1.5 * before:
        yield f"The rate rose from {before:.3g} to {highest:.3g} in the steps before."
    else:
        yield f"The rate was about {highest:.3g}."


def _stability(found: Stability | None) -> Iterator[str]:
    if found is None:
        return
    if 0 < found.critical_rate < math.inf and not math.isnan(found.lr):
        yield f"In that state, an update raises the loss from a rate of {found.critical_rate:.3g}."
    if math.isfinite(found.preconditioned_sharpness) and math.isfinite(found.edge):
        yield (
            f"The preconditioned sharpness is {found.preconditioned_sharpness:.4g}, and the edge "
            f"of stability {found.edge:.4g}."
        )
    if math.isfinite(found.noise_scale):
        yield f"The gradient noise scale is {found.noise_scale:.3g}."


def _change(remedy: Remedy, recipe: Recipe) -> str:
    if steps := remedy.skip_steps:
        shown = [*map(str, steps[:10]), *["..."] * (len(steps) > 10)]
        return f"skip_steps=[{', '.join(shown)}]"
    if remedy.ceiling is not None:
        return f"the rate held to at most {remedy.ceiling:.3g}"
    if callable(recipe.schedule):
        return f"the rates divided by {1 / remedy.factor:.3g}"
    groups = " and the groups' rates in proportion" * any(g.lr for g in recipe.groups)
    return f"lr={remedy.applied_to(recipe).lr:g}{groups}"


def _own(own: Measurement) -> str:
    return f"{_number(own.loss)}, {_number(own.grad_norm)}"


def _number(value: float) -> str:
    return f"{value:.4g}" if math.isfinite(value) else "not finite"


def _percent(share: float) -> str:
    return f"{share:,.0%}" if 0.1 <= share < 1e4 else f"{_number(100 * share)}%"
