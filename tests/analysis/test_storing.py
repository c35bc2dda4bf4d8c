"""A result that cannot be stored costs a warning, and not the result."""

import pytest

from thalweg.analysis.storing import store_for_report
from thalweg.runs.directory import RunDirectory
from thalweg.runs.stored_checks import StoredChecks


def test_a_folder_that_cannot_be_written_gives_a_warning(tmp_path):
    RunDirectory(tmp_path).diagnostics.touch()
    checks = StoredChecks(step=1, findings=[], passed=[], untested={}, previews={})
    with pytest.warns(UserWarning, match="cannot be stored in .* no report will show it"):
        store_for_report(checks, tmp_path)
