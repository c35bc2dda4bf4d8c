"""A suspect sample as a picture or a text, with the ranges of its values."""

import base64
import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from thalweg.analysis.explanation.suspects import Suspect
from thalweg.core.batches import leaves
from thalweg.core.fingerprint import found_in
from thalweg.data.indexed import IndexedSource
from thalweg.runs.explanations import Preview
from thalweg.runs.images import as_png
from thalweg.training.job import Job

_LONGEST_TEXT, _LARGEST_SIDE, _SMALLEST_SIDE, _MOST_TENSORS = 2000, 256, 8, 4


def preview_of(job: Job, suspect: Suspect) -> Preview:
    """Show what the sample was in its batch."""
    parts, (index,) = [*leaves(suspect.sample.batches)], suspect.sample.indices
    arrays = [p.to_dense() for p in parts if isinstance(p, Tensor) and p.numel()]
    arrays = [array for array in arrays if not array.is_complex()]
    image = next((found for array in arrays if (found := _as_image(array)) is not None), None)
    text = _texts(parts) or (None if image is not None else _hidden_text(job, index, arrays))
    ranges = "; ".join(map(_range_of, arrays[:_MOST_TENSORS]))
    return Preview(
        index=str(index),
        caption=f"Its own loss is {suspect.own.loss:.4g}.{f' It holds {ranges}.' * bool(ranges)}",
        text=text and text[:_LONGEST_TEXT].encode(errors="backslashreplace").decode(),
        image=None if image is None else base64.b64encode(as_png("sample", image)).decode(),
    )


def _as_image(array: Tensor) -> Tensor | None:
    """Return a batch of one as (C, H, W), stretched to 0..1, if it has the shape of an image."""
    if len(array.shape) not in (3, 4) or len(array) != 1:
        return None
    image = array if array.ndim == 3 else array[0]
    image = image.movedim(-1, 0) if len(image) not in (1, 3) else image
    is_square = array.ndim == 4 or array.shape[1] == array.shape[2]  # or it may be a sequence
    is_pixels = array.is_floating_point() or array.dtype is torch.uint8
    if (
        not (is_pixels and is_square and len(image) in (1, 3))
        or min(image.shape[1:]) < _SMALLEST_SIDE
    ):
        return None
    image = image.double()
    known = image[image.isfinite()]
    low, high = (known.min().item(), known.max().item()) if len(known) else (0.0, 0.0)
    image = ((image - low) / ((high - low) or 1)).nan_to_num(0, 1, 0)
    if (scale := _LARGEST_SIDE / max(image.shape)) < 1:
        image = F.interpolate(image[None], scale_factor=scale, mode="area")[0]
    return image.clamp(0, 1)


def _hidden_text(job: Job, index: Any, arrays: list[Tensor]) -> str | None:
    """Return the text behind tokens: from the dataset's item, or else from its tokenizer."""
    loader = job.source.loader
    if not (tokens := [array for array in arrays if array.dtype is torch.long and array.ndim == 2]):
        return None
    if isinstance(job.source, IndexedSource) and (text := _texts(leaves(loader.dataset[index]))):
        return text
    kind = getattr(sys.modules.get("transformers"), "PreTrainedTokenizerBase", ())
    for tokenizer in found_in((loader.collate_fn, loader.dataset), kind)[:1] if kind else ():
        return str(tokenizer.decode([token for token in tokens[0][0].tolist() if token >= 0]))
    return None


def _texts(parts: Any) -> str:
    return "\n".join(part for part in parts if isinstance(part, str))


def _range_of(array: Tensor) -> str:
    if array.numel() == 1:
        return f"the value {array.item():.6g}"
    finite = array[array.isfinite()].double()
    known = f" from {finite.min():.4g} to {finite.max():.4g}" if len(finite) else ""
    bad = array.numel() - len(finite)
    return f"{array.numel():,} values{known}{f', of which {bad:,} are not finite' * bool(bad)}"
