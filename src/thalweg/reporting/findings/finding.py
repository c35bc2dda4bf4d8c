"""One thing that is wrong with a run."""

from dataclasses import dataclass
from typing import Literal

from thalweg.core.notices import printable


@dataclass(frozen=True, kw_only=True)
class Finding:
    """A fault, the evidence for it, and what to try next.

    Attributes:
        kind: For programs: "failure", "overflow", "collapsing_scale", "spike", "no_progress",
            "clipping", "idle_layers", "spoilt_validation", "overfitting" or "weak_plane".
        severity: "problem" if the result is probably harmed, else "warning".
        steps: Where it shows, if it has a place.
        layers: The names of the layers that it is about, if any.

    Example:
        >>> print(Finding(kind="spike", title="It spiked.", evidence="To 9.", next_step="Clip."))
        It spiked. To 9. Clip.
    """

    kind: str
    severity: Literal["problem", "warning"] = "warning"
    title: str
    evidence: str
    next_step: str
    steps: tuple[int, ...] = ()
    layers: tuple[str, ...] = ()

    def __str__(self) -> str:
        return printable(f"{self.title} {self.evidence} {self.next_step}")


class CheckSkippedError(Exception):
    """A check does not apply, or lacks its data. The message says why, for the page."""
