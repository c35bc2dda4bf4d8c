"""What `explain` has stored, cut down to fit a page."""

from collections.abc import Sequence
from dataclasses import dataclass

from thalweg.reporting.page.galleries import Sample, preview_sample
from thalweg.reporting.run_data import RunData
from thalweg.runs import wording
from thalweg.runs.explanations import TITLES

_MOST_STEPS = 20
_MOST_NAMED = 12  # samples or layers
_MOST_PREVIEWS = 8  # of each step
_BUDGET = 1_500_000  # bytes, for all previews together


@dataclass(frozen=True)
class Block:
    """One explained step.

    Attributes:
        suspects: The samples and the layers, as text under their headings.
    """

    step: int
    title: str
    evidence: str
    next_step: str
    suspects: dict[str, str]
    previews: Sequence[Sample]


def explanation_blocks(run: RunData) -> tuple[list[Block], str]:
    """Return the first explained steps, and a note on any that are left out."""
    steps = sorted(run.explanations)
    chosen = {step: run.explanations[step] for step in steps[:_MOST_STEPS]}
    count = sum(min(len(stored.previews), _MOST_PREVIEWS) for stored in chosen.values())
    blocks = []
    for step, stored in chosen.items():
        layers = [f"“{name}”" for name in stored.layers]
        named = {"Samples, by index": [*map(str, stored.samples)], "Layers": layers}
        suspects = {
            f"{heading}, worst first" if items[1:] else heading: wording.listed(items, _MOST_NAMED)
            for heading, items in named.items()
            if items
        }
        shown = stored.previews[:_MOST_PREVIEWS]
        previews = [preview_sample(one, _BUDGET // count) for one in shown]
        title, evidence = f"Step {step:,}: {TITLES[stored.cause]}", " ".join(stored.evidence)
        blocks.append(Block(step, title, evidence, stored.next_step, suspects, previews))
    if rest := steps[_MOST_STEPS:]:
        return blocks, f"The run's folder also has explanations of {wording.at_steps(rest)}."
    return blocks, run.explanations_error
