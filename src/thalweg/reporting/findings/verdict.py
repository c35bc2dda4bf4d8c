"""A run's checks in a few sentences, which claim no more than was checked."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from thalweg.reporting.findings.losses import FEWEST_FOR_A_TREND
from thalweg.reporting.findings.stored import DIAGNOSE, when_checked
from thalweg.reporting.run_data import RunData
from thalweg.runs.finding import Findings
from thalweg.runs.wording import counted, listed

Tone = Literal["problem", "warning", "neutral", "clear"]


@dataclass(frozen=True)
class Verdict:
    """What the top of a report says.

    Attributes:
        tone: "clear" only if nothing was found, and nothing has kept the checks from finding it.
        short: For a table's cell.
        text: What was checked, and what was not.
    """

    tone: Tone
    short: str
    title: str
    text: str


def verdict_on(run: RunData, checks: Findings) -> Verdict:
    """Sum up the findings if there are any, else the gravest gap in the checks, else the passes."""
    in_curves = [*_gaps_in_curves(run)]
    gaps = [*in_curves, *_gaps_in_job(run)]
    caveats = " ".join(gap.text for gap in gaps)
    if checks:
        counts = Counter(finding.severity for finding in checks)
        found = listed([counted(count, severity) for severity, count in counts.items()])
        text = caveats or "The curves, code and data were checked."
        return Verdict(checks[0].severity, found, f"The checks found {found}.", text)
    passed = f"{counted(len(checks.passed), 'check')} passed"
    if gaps:
        return replace(gaps[0], text=caveats if in_curves else f"{passed}. {caveats}")
    rest = f" {len(checks.untested):,} more could not be made." if checks.untested else ""
    text = f"They cover the curves, the code and the data.{rest} Other mistakes are possible."
    return Verdict("clear", passed, f"{passed}.", text)


def _gaps_in_curves(run: RunData) -> Iterator[Verdict]:
    """Yield the reason, if there is one, why a lack of findings in the curves proves little."""
    updates = int((~run.history["skipped"]).sum())
    if damage := run.metrics_damage:
        text = f"The file {damage}, so the curves cannot be trusted."
        yield Verdict("warning", "metrics damaged", "The metrics are missing or damaged.", text)
    elif not run.steps:
        text = "No step is recorded."
        yield Verdict("neutral", "nothing to judge", "There is nothing to judge yet.", text)
    elif updates < FEWEST_FOR_A_TREND:
        text = f"Judging the curves takes {FEWEST_FOR_A_TREND} updates, and the run has {updates}."
        yield Verdict("neutral", "too short to judge", "The run is too short to judge.", text)
    elif run.status != "finished":
        text = f"The curves were checked up to step {run.steps:,}."
        yield Verdict("neutral", "unfinished", "The run has not finished.", text)


def _gaps_in_job(run: RunData) -> Iterator[Verdict]:
    stored = run.stored_checks
    title = "Only the curves were checked."
    only_curves = partial(Verdict, "neutral", "only curves checked", title)
    if run.checks_error:
        yield only_curves(f"The checks of the code and data are lost: {run.checks_error}")
    elif stored is None:
        yield only_curves(f"The code and the data are unchecked: {DIAGNOSE} checks them.")
    elif when := when_checked(run):
        text = f"The code and the data were checked {when}. Call {DIAGNOSE} again."
        yield Verdict("neutral", "checked earlier", "The checks are out of date.", text)
    elif not stored.passed and not stored.findings:
        yield only_curves("No check of the code and the data could be made.")
    elif stored.untested and not stored.inputs:
        text = f"{counted(len(stored.untested), 'check')} of the code and data could not be made."
        yield Verdict("neutral", "partly checked", "The checks are incomplete.", text)
