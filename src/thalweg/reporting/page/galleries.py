"""Text and images, from callbacks or of suspect samples, cut down to fit a page."""

import base64
import io
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from PIL import Image

from thalweg.reporting.run_data import RunData
from thalweg.runs.explanations import Preview
from thalweg.runs.media import IMAGE, read_text

_MOST_NAMES = 40
_MOST_STEPS = 8  # of each name
_BUDGET = 2_000_000  # bytes, for all samples together
_LONGEST_TEXT = 10_000  # characters
_LARGEST_SIDE = 960  # pixels
_SMALLEST_SIDE = 192  # to which a small image is enlarged on the page
_UNREADABLE = (OSError, ValueError, SyntaxError, Image.DecompressionBombError)


@dataclass(frozen=True)
class Sample:
    """The lines of a text, or an image as a data URI with the width to show it at."""

    caption: str
    lines: Sequence[str] = ()
    image: str = ""
    width: int = 0
    note: str = ""


@dataclass(frozen=True)
class Gallery:
    """What has been saved under one name."""

    name: str
    samples: Sequence[Sample]
    note: str = ""


def galleries(runs: Sequence[RunData]) -> list[Gallery]:
    """Show some steps of each name, the newest first. Of several runs, show each one's newest."""
    names = [*dict.fromkeys(name for run in runs for name in run.media)]
    chosen = {name: _chosen(runs, name) for name in names[:_MOST_NAMES]}
    share = _BUDGET // max(sum(map(len, chosen.values())), 1)
    found = []
    for name, paths in chosen.items():
        note = ""
        if len(runs) == 1 and (count := len(runs[0].media[name])) > len(paths):
            note = f"{len(paths)} of {count:,} steps. All are in run.media."
        samples = [_sample(caption, path, share) for caption, path in paths.items()]
        found.append(Gallery(name, samples, note))
    if rest := len(names) - len(chosen):
        found.append(Gallery(f"{rest:,} more", [], "The other names are in run.media."))
    return found


def _chosen(runs: Sequence[RunData], name: str) -> dict[str, Path]:
    """Return the files to show, by their captions."""
    if len(runs) > 1:
        newest = {run.label: max(run.media[name].items()) for run in runs if name in run.media}
        return {f"{label}, step {step:,}": path for label, (step, path) in newest.items()}
    saved = [*runs[0].media[name].items()]
    places = np.linspace(len(saved) - 1, 0, min(len(saved), _MOST_STEPS)).round().astype(int)
    return {f"step {step:,}": path for step, path in (saved[place] for place in places)}


def _sample(caption: str, path: Path, size: int) -> Sample:
    try:
        if path.suffix == IMAGE:
            return _image_sample(caption, path.read_bytes(), size)
        return _text_sample(caption, read_text(path), size)
    except _UNREADABLE:
        return Sample(caption, note=f"{path.parent.name}/{path.name} cannot be read.")


def preview_sample(preview: Preview, size: int) -> Sample:
    """Show a suspect sample's image and text, each in at most `size` bytes."""
    shown = Sample(f"sample {preview.index}")
    if preview.image is not None:
        try:
            content = base64.b64decode(preview.image, validate=True)
            shown = _image_sample(shown.caption, content, size)
        except _UNREADABLE:
            shown = replace(shown, note="Its image cannot be read.")
    text = _text_sample(shown.caption, preview.text, size) if preview.text else Sample("")
    note = " ".join(filter(None, (preview.caption, shown.note, text.note)))
    return replace(shown, lines=text.lines, note=note)


def _text_sample(caption: str, text: str, size: int) -> Sample:
    """Show at most `size` characters of a text."""
    most = min(size, _LONGEST_TEXT)
    note = f"The first {most:,} of {len(text):,} characters." if len(text) > most else ""
    lines = text[:most].replace("\r\n", "\n").expandtabs(4).split("\n")
    return Sample(caption, lines=lines, note=note)


def _image_sample(caption: str, content: bytes, size: int) -> Sample:
    """Show a PNG file in at most `size` bytes. Anything else raises one of `_UNREADABLE`."""
    with Image.open(io.BytesIO(content), formats=["PNG"]) as original:
        original.load()
        width, height = original.size
        side = max(width, height)
        shown = width * math.ceil(_SMALLEST_SIDE / side)
        if len(content) <= size:
            return Sample(caption, image=_uri("png", content), width=shown)
        picture, side = original.convert("RGB"), min(side, _LARGEST_SIDE)
    while len(content) > size and side:
        picture.thumbnail((side, side))
        picture.save(buffer := io.BytesIO(), "JPEG", quality=85)
        content, side = buffer.getvalue(), side * 2 // 3
    note = f"A compressed copy of {width} × {height} pixels."
    return Sample(caption, image=_uri("jpeg", content), width=shown, note=note)


def _uri(kind: str, content: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
