"""What `explain` has stored, cut down to fit a page."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass, replace

from thalweg.reporting import wording
from thalweg.reporting.page.galleries import UNREADABLE, Sample, image_sample, text_sample
from thalweg.reporting.run_data import RunData
from thalweg.runs.explanations import TITLES, Preview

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
        named = {"Samples, by index": stored.samples, "Layers": layers}
        suspects = {
            f"{heading}, worst first" if items[1:] else heading: _listed(items)
            for heading, items in named.items()
            if items
        }
        previews = [_preview(one, _BUDGET // count) for one in stored.previews[:_MOST_PREVIEWS]]
        title, evidence = f"Step {step:,}: {TITLES[stored.cause]}", " ".join(stored.evidence)
        blocks.append(Block(step, title, evidence, stored.next_step, suspects, previews))
    if rest := steps[_MOST_STEPS:]:
        return blocks, f"The run's folder also has explanations of {wording.at_steps(rest)}."
    return blocks, run.explanations_error


def _listed(items: Sequence[object]) -> str:
    return wording.listed([*map(str, items)], _MOST_NAMED)


def _preview(preview: Preview, size: int) -> Sample:
    shown = Sample(f"sample {preview.index}")
    if preview.image is not None:
        try:
            content = base64.b64decode(preview.image, validate=True)
            shown = image_sample(shown.caption, content, size)
        except UNREADABLE:
            shown = replace(shown, note="Its image cannot be read.")
    text = text_sample(shown.caption, preview.text, size) if preview.text else Sample("")
    note = " ".join(filter(None, (preview.caption, shown.note, text.note)))
    return replace(shown, lines=text.lines, note=note)
