"""Turning tensors, arrays and PIL images into PNG files."""

import io
import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

_CHANNELS = (1, 3, 4)
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
_GAP = 2  # pixels between the images of a grid
_ROUNDING = 0.01  # by which floats may leave [0, 1]; bfloat16's next number above 1 is 1.008


def as_png(name: str, image: object) -> bytes:
    """Encode an image, or a batch of them as a grid. `name` is for errors."""
    if isinstance(image, Image.Image):
        if image.mode in ("F", "I"):
            return as_png(name, np.asarray(image))
        picture = image if image.mode in _PNG_MODES else image.convert("RGB")
    elif isinstance(image, torch.Tensor | np.ndarray):
        batch = _as_nhwc(name, _as_bytes(name, image), isinstance(image, torch.Tensor))
        pixels = _grid(batch)
        picture = Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
    else:
        raise TypeError(
            f"The image {name!r} must be a tensor, an array or a PIL image, got "
            f"{type(image).__name__}. For a grid of several tensors, pass torch.stack(images)."
        )
    picture.save(content := io.BytesIO(), "PNG")
    return content.getvalue()


def _as_bytes(name: str, image: torch.Tensor | NDArray[Any]) -> NDArray[np.uint8]:
    if isinstance(image, torch.Tensor):
        image = image.detach().cpu().resolve_conj()
        image = (image.float() if image.is_floating_point() else image).numpy()
    if image.dtype.kind not in "biuf":
        raise TypeError(f"The image {name!r} must hold real numbers, got {image.dtype}.")
    if not image.size:
        raise ValueError(f"The image {name!r} is empty: its shape is {image.shape}.")
    top, slack = (255, 0.0) if image.dtype.kind in "iu" else (1, _ROUNDING)
    low, high = float(image.min()), float(image.max())
    if not -slack <= low <= high <= top + slack:
        raise ValueError(
            f"The image {name!r} must hold floats from 0 to 1 or integers from 0 to 255, got "
            f"{image.dtype} from {low:.4g} to {high:.4g}. Rescale it, as with (image + 1) / 2, or "
            "pass image.nan_to_num().clamp(0, 1)."
        )
    scaled = image.astype(np.float32).clip(0, top) * (255 / top)
    return np.asarray(scaled.round(), np.uint8)


def _as_nhwc(name: str, pixels: NDArray[np.uint8], is_tensor: bool) -> NDArray[np.uint8]:
    batch = pixels[None, ..., None] if pixels.ndim == 2 else pixels
    batch = batch[None] if batch.ndim == 3 else batch
    if batch.ndim == 4:
        first, last = pixels.ndim > 2 and batch.shape[1] in _CHANNELS, batch.shape[3] in _CHANNELS
        # Where both would do, the custom of each library decides.
        if first and (is_tensor or not last):
            return batch.transpose(0, 2, 3, 1)
        if last:
            return batch
    raise ValueError(
        f"The image {name!r} has the shape {pixels.shape}. It must be (H, W), (C, H, W), "
        "(H, W, C) or a batch (N, C, H, W), with 1, 3 or 4 channels. For a batch of grey images, "
        "pass images[:, None]."
    )


def _grid(batch: NDArray[np.uint8]) -> NDArray[np.uint8]:
    count, height, width, channels = batch.shape
    columns = math.ceil(math.sqrt(count))
    rows = math.ceil(count / columns)
    padded = np.pad(batch, ((0, rows * columns - count), (0, _GAP), (0, _GAP), (0, 0)))
    cells = padded.reshape(rows, columns, height + _GAP, width + _GAP, channels).swapaxes(1, 2)
    return cells.reshape(rows * (height + _GAP), -1, channels)[:-_GAP, :-_GAP]
