"""Advice on a spike or an overflow: what `explain` has found, or else a pointer to `explain`."""

from dataclasses import replace

from thalweg.reporting.run_data import RunData
from thalweg.runs.explanations import TITLES
from thalweg.runs.finding import Finding
from thalweg.runs.wording import at_steps

_KINDS = ("spike", "overflow")


def explained_steps(run: RunData, finding: Finding) -> list[int]:
    """Return the steps of the explanations that are about this finding."""
    if finding.kind not in _KINDS:
        return []
    return [step for step in run.explanations if _covered(run, finding, step)]


def with_advice(run: RunData, finding: Finding) -> Finding:
    """Put an explanation in place of the general advice, or say how to get one."""
    if finding.kind not in _KINDS:
        return finding
    explained = explained_steps(run, finding)
    covered = {own for step in explained for own in _covered(run, finding, step)}
    rest = [step for step in finding.steps if step not in covered]
    sentences = [finding.next_step]
    if explained:
        first, *others = explained
        stored = run.explanations[first]
        sentences = [f"Step {first:,} has been explained.", TITLES[stored.cause], stored.next_step]
        if others:
            sentences.append(f"The run's report also explains {at_steps(others)}.")
    if rest:
        sentences.append(_offer(run, rest, names_them=bool(explained)))
    return replace(finding, next_step=" ".join(filter(None, sentences)).strip())


def _offer(run: RunData, steps: list[int], *, names_them: bool) -> str:
    subject = f"the cause at {at_steps(steps)}" if names_them else "the cause"
    parent = run.record.parent
    where = f", called on the parent {parent.id}," if parent and steps[-1] <= parent.step else ""
    return f"tw.explain{where} finds {subject} by experiment, and tests a remedy."


def _covered(run: RunData, finding: Finding, step: int) -> list[int]:
    """Return the finding's steps that are in the same incident as an explained one."""
    # A finding names a spike's peak, but `explain` takes its first step or the one before that.
    around = (one for one in run.incidents if one.first - 1 <= step <= one.last)
    first, last = next(((one.first - 1, one.last) for one in around), (step, step))
    return [own for own in finding.steps if first <= own <= last]
