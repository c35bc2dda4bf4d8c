"""IDX, the file format of MNIST and Fashion-MNIST."""

import gzip
import math
import os
import struct
import zlib
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from thalweg.core.checks import known_name

_DTYPES = {0x08: ">u1", 0x09: ">i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_PREFIXES = {"train": "train", "test": "t10k"}


def read_idx(path: str | os.PathLike[str]) -> Tensor:
    """Read an IDX file, gzipped or not, as a tensor of its own shape and dtype."""
    raw = Path(path).expanduser().read_bytes()
    if raw.startswith(b"\x1f\x8b"):  # by content, since browsers unpack files and keep the name
        try:
            raw = gzip.decompress(raw)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(f"{path} is a damaged gzip file ({error}). Fetch it again.") from error
    if len(raw) < 4 or raw[:2] != b"\0\0" or raw[2] not in _DTYPES or len(raw) < 4 + 4 * raw[3]:
        raise ValueError(f"{path} is not an IDX file: it starts with {raw[:8]!r}.")
    dtype, shape = np.dtype(_DTYPES[raw[2]]), struct.unpack_from(f">{raw[3]}I", raw, 4)
    start, expected = 4 + 4 * len(shape), math.prod(shape) * dtype.itemsize
    if len(raw) - start != expected:
        raise ValueError(
            f"{path} is damaged: its shape {shape} needs {expected} bytes, but it holds "
            f"{len(raw) - start}. Fetch it again."
        )
    values = np.frombuffer(raw, dtype, offset=start).astype(dtype.newbyteorder("="))
    return torch.from_numpy(values).reshape(shape)


def read_mnist(folder: str | os.PathLike[str], split: str) -> tuple[Tensor, Tensor]:
    """Read one split of MNIST, Fashion-MNIST or any data set with their file names.

    Args:
        folder: Holds `train-images-idx3-ubyte` and the three other files, with or without `.gz`.
        split: "train" or "test".

    Returns:
        The images as uint8, of shape (n, height, width), and the labels as int64.
    """
    prefix = _PREFIXES[known_name("split", split, _PREFIXES)]
    images = read_idx(_find(Path(folder).expanduser(), f"{prefix}-images-idx3-ubyte"))
    labels = read_idx(_find(Path(folder).expanduser(), f"{prefix}-labels-idx1-ubyte"))
    if images.ndim != 3 or labels.shape != images.shape[:1]:
        raise ValueError(
            f"The {split} files in {folder} do not belong together: the images have shape "
            f"{tuple(images.shape)} and the labels {tuple(labels.shape)}."
        )
    return images, labels.long()


def _find(folder: Path, name: str) -> Path:
    for spelling in (name, name.replace("-idx", ".idx")):  # some unpackers write the second
        for path in (folder / spelling, folder / f"{spelling}.gz"):
            if path.is_file():
                return path
    raise FileNotFoundError(
        f"There is no {name} or {name}.gz in {folder}. Name the folder that holds the IDX files; "
        "Debian's dataset-fashion-mnist package puts them in /usr/share/datasets/fashion-mnist."
    )
