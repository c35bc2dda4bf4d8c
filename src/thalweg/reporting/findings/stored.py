"""What the checks of `diagnose` have found in a run's code and data."""

from dataclasses import replace

from thalweg.reporting.run_data import RunData
from thalweg.runs.finding import Findings

DIAGNOSE = "tw.diagnose(run, loss, data, train=train)"


def job_checks(run: RunData) -> Findings:
    """Return the stored outcome, or else one untested check that stands for them all."""
    if (stored := run.stored_checks) is None:
        reason = run.checks_error or f"{DIAGNOSE} checks them"
        return Findings(untested={"The code and the data": reason})
    found = stored.findings
    if when := when_checked(run):
        found = [replace(one, evidence=f"{one.evidence} This was checked {when}.") for one in found]
    return Findings(found, stored.passed, stored.untested)


def when_checked(run: RunData) -> str:
    """Say when the job was checked, unless that was at the run's last step."""
    last = run.last_step
    if run.stored_checks is None or run.stored_checks.step == last:
        return ""
    return f"at step {run.stored_checks.step:,}, and the run is now at step {last:,}"
