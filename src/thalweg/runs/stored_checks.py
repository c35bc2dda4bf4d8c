"""`diagnostics/checks.json`: what the checks of `diagnose` have found in a run's job."""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter

from thalweg.core import files
from thalweg.core.checks import too_new
from thalweg.runs.directory import RunDirectory
from thalweg.runs.explanations import Preview
from thalweg.runs.finding import Finding, Findings
from thalweg.runs.record import plain

_FORMAT, _FILE = 1, "checks.json"


@dataclass(frozen=True, kw_only=True)
class StoredChecks:
    """The content of the file.

    Attributes:
        step: The run's last step when it was checked.
        inputs: A digest of what the outcome depends on. Empty if a further call could add to it.
        previews: For each kind of finding that is about samples, the worst of them.
    """

    step: int
    inputs: str = ""
    findings: list[Finding]
    passed: list[str]
    untested: dict[str, str]
    previews: dict[str, list[Preview]]

    @property
    def outcome(self) -> Findings:
        """What `diagnose` returns."""
        return Findings(self.findings, self.passed, self.untested)

    def save(self, run: Path) -> None:
        """Write the file into the run's folder."""
        content = {"format": _FORMAT} | plain(dataclasses.asdict(self))
        files.write_text(_path(run), json.dumps(content, indent=2))

    @classmethod
    def read(cls, run: Path) -> "StoredChecks | None":
        """Return a run's stored checks, or None if it has not been checked.

        Raises:
            ValueError: The file is damaged, or from a later release.
        """
        path = _path(run)
        try:
            content = json.loads(path.read_bytes())
            if content["format"] <= _FORMAT:
                return TypeAdapter(cls).validate_python(content)
        except FileNotFoundError:
            return None
        except (ValueError, KeyError, TypeError, RecursionError):
            raise ValueError(f"{path} is damaged. Diagnose the run again, with train=.") from None
        raise too_new(path, content["format"], _FORMAT)


def _path(run: Path) -> Path:
    return RunDirectory(run).diagnostics / _FILE
