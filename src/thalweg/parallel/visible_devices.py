"""`CUDA_VISIBLE_DEVICES`, whose entries are indices or UUIDs."""

import os
import re
from typing import Any

import torch

VARIABLE = "CUDA_VISIBLE_DEVICES"


def map_device(
    device: int | str | torch.device, *, original: str | None, output: type = int
) -> Any:
    """Find a GPU again after a launcher has narrowed or reordered `CUDA_VISIBLE_DEVICES`.

    Args:
        device: An index into the original list, as 3 or "cuda:3". "cpu" passes through.
        original: The variable's value as the user set it, such as "4,5,6,7".
        output: `int` for the position in the present list, or `str` for "cuda:1".

    Example:
        >>> from unittest import mock
        >>> with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES="6,7"):
        ...     map_device(3, original="4,5,6,7", output=str)
        'cuda:1'
    """
    if output not in (int, str):
        raise TypeError(f"output must be int or str, got {output!r}.")
    if str(device) == "cpu":
        return "cpu"
    if not (named := re.fullmatch(r"cuda|(?:cuda:)?(-?\d+)", str(device))):
        raise ValueError(f'device must be an index, "cuda:i", "cuda" or "cpu", got {device!r}.')
    current = os.environ.get(VARIABLE)
    if original is None or current is None:
        which = "The original list" if original is None else VARIABLE
        raise ValueError(f"{which} is not set, so there is nothing to map {device!r} through.")
    before, now, index = _entries(original), _entries(current), int(named[1] or 0)
    if not 0 <= index < len(before):
        raise ValueError(f"{device!r} is not in the original list {original!r}, counted from 0.")
    if before[index] not in now:
        raise ValueError(f"{device!r} is GPU {before[index]}, which {VARIABLE}={current} hides.")
    position = now.index(before[index])
    return position if output is int else f"cuda:{position}"


def position_of(uuid: str) -> int | None:
    """Return the index of the one visible GPU whose UUID starts like this, as CUDA allows."""
    found = [index for index, own in enumerate(uuids()) if own.startswith(uuid)]
    return found[0] if len(found) == 1 else None


def uuids() -> list[str]:
    """Return the UUID of each visible GPU."""
    listed, count = _entries(os.environ.get(VARIABLE, "")), torch.cuda.device_count()
    if listed and listed[0].startswith("MIG-"):  # a slice reports its card's UUID
        return listed[:count]
    return [f"GPU-{torch.cuda.get_device_properties(index).uuid}" for index in range(count)]


def _entries(listed: str) -> list[str]:
    return [entry.strip() for entry in listed.split(",") if entry.strip()]
