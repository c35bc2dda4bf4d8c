"""`thalweg check`: the findings of each experiment of a job file, before training."""

from collections.abc import Sequence
from pathlib import Path

from thalweg.analysis.check import check
from thalweg.analysis.checks.budget import seconds_of
from thalweg.cli.errors import print_error
from thalweg.cli.job_file import CALLS
from thalweg.cli.plan import checked_plan
from thalweg.cli.sweep import Experiment
from thalweg.cli.text import print_line
from thalweg.cli.user_code import in_job_folder
from thalweg.runs.finding import Findings
from thalweg.runs.wording import counted, listed

_MOST_SAMPLES = 20


def check_all(path: Path, experiments: Sequence[Experiment], budget: str | None) -> bool:
    """Print the findings, and tell whether every experiment was checked and has no problem."""
    seconds, is_sound = None if budget is None else seconds_of(budget), True
    with in_job_folder(path):
        try:
            # A sweep over the recipe alone runs the same code on the same data.
            plans = {
                repr([one.settings.get(name) for name in CALLS]): (one.label, checked_plan(one))
                for one in experiments
            }
            for label, plan in plans.values():
                (train, val), loss = plan.loaders(), plan.built_loss()
                found = check(plan.model, loss, train, plan.recipe, val=val, budget=seconds)
                _print(found, label if len(plans) > 1 else "")
                is_sound &= all(finding.severity != "problem" for finding in found)
        except Exception as error:
            print_error(error, path)
            return False
    return is_sound


def _print(found: Findings, label: str) -> None:
    if label:
        print_line(f"{label}:")
    for finding in found:
        print_line(f"{finding.severity.capitalize()} ({finding.kind}): {finding.title}")
        details = [f"{finding.location}: {finding.code}"] if finding.location else []
        details += [finding.evidence, finding.next_step]
        for name, own in (("Layers", finding.layers), ("Samples", finding.samples)):
            details += [f"{name}: {listed([*map(str, own)], _MOST_SAMPLES)}"] if own else []
        for line in details:
            print_line(f"  {line}")
    for name, reason in found.untested.items():
        print_line(f"Not checked: {name}, since {reason}.")
    print_line(f"{counted(len(found), 'finding')}. {counted(len(found.passed), 'check')} passed.")
