"""Storing a result in a run whose folder may be read-only."""

from pathlib import Path

from thalweg.core.notices import warn
from thalweg.runs.explanations import StoredExplanation
from thalweg.runs.stored_checks import StoredChecks


def store_for_report(result: StoredChecks | StoredExplanation, run: Path) -> None:
    """Save `result` in the run, or warn. The caller still returns it to the user."""
    try:
        result.save(run)
    except OSError as error:
        warn(f"The result cannot be stored in {run}, so no report will show it: {error}")
