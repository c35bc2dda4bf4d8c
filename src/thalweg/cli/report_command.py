"""The work of `thalweg report`, which is also the last step of `thalweg diagnose`."""

from collections.abc import Sequence
from pathlib import Path

from thalweg.cli.text import print_line
from thalweg.core.notices import logger
from thalweg.reporting.findings import findings
from thalweg.reporting.report import report


def write_report(folders: Sequence[Path], out: Path | None = None) -> None:
    """Write the page and say what it finds. Only its path goes to standard output, for scripts."""
    path = report(folders, path=out)
    for folder in folders:
        for finding in findings(folder):
            # Among several runs, the evidence and the advice are left to the page.
            text = f"{folder.resolve().name}: {finding.title}" if len(folders) > 1 else finding
            logger.info(f"{finding.severity.capitalize()}: {text}")
    print_line(str(path))
