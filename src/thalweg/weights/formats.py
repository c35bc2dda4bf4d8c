"""The tensors in other libraries' checkpoints, found without reading them or running any code."""

import json
import math
import zipfile
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from thalweg.core import tensor_files, torch_compat

INDEX = ".index.json"
SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt", ".bin", ".pth.tar", INDEX)
# What Hugging Face's libraries and Accelerate call the weights in a checkpoint's folder.
USUAL_NAMES = [
    f"{stem}{suffix}{ending}"
    for stem in ("model", "pytorch_model", "diffusion_pytorch_model")
    for suffix in (".safetensors", ".bin", ".pt", ".pth")
    for ending in ("", INDEX)
]

_DEEPEST = 4  # dicts within dicts, in which to look for tensors
_SMALL = 2**16  # bytes that are cheaper to read than to map


@dataclass(frozen=True)
class OnDisk:
    """Where a tensor lies in a file.

    The pages of a mapped file count as the process's memory until it is unmapped. So each `read`
    maps it afresh, for as long as the tensor that it returns is kept.
    """

    path: Path
    version: tuple[int, int]
    start: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def read(self) -> Tensor:
        """Return the tensor. Writing to it does not change the file."""
        if not math.prod(self.shape):
            return torch.empty(self.shape, dtype=self.dtype)
        if _version(self.path) != self.version:
            raise ValueError(f"{self.path} has changed while it was being read. Use a copy of it.")
        last = sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))
        size = (last + 1) * self.dtype.itemsize
        if size < _SMALL or self.start % self.dtype.itemsize:
            content = torch.empty(size, dtype=torch.uint8)
            with self.path.open("rb") as file:
                file.seek(self.start)
                if file.readinto(content.numpy().data) < size:
                    raise ValueError(f"{self.path} is damaged: it ends within a tensor.")
        else:
            whole = torch.from_file(str(self.path), False, self.start + size, dtype=torch.uint8)
            content = whole[self.start :]
        return content.view(self.dtype).as_strided(self.shape, self.strides)


Entry = Tensor | OnDisk


def entries_in(path: Path) -> dict[str, Entry]:
    """List the tensors of a file, an index of shards or a checkpoint's folder, by dotted name."""
    if path.is_dir():
        path = weights_in(path)
    if not path.is_file():
        raise FileNotFoundError(f"There is no checkpoint file {path}.")
    if path.name.endswith(INDEX):
        return {name: one for shard in _shards(path) for name, one in _file(shard).items()}
    return _file(path)


def weights_in(folder: Path) -> Path:
    """Return the file in a checkpoint's folder that holds the weights, or lists their shards."""
    for name in USUAL_NAMES:
        if (folder / name).is_file():
            return folder / name
    if any(folder.glob("adapter_model.*")):
        hint = "It holds only an adapter: load each into the model, and pass state dicts."
    elif any(folder.rglob("*.distcp")):
        hint = "Join its ranks' shards first, with torch.distributed.checkpoint.format_utils."
    else:
        hint = "Name the file in it that holds the weights."
    raise ValueError(f"{folder} has no model.safetensors or pytorch_model.bin. {hint}")


def tensors_in(state: Mapping[Any, Any], depth: int = 0) -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors and arrays in nested dicts, under their keys joined by dots."""
    for key, value in state.items():
        is_array = isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc"
        if is_array or isinstance(value, Tensor):
            yield str(key), torch.as_tensor(value)
        elif isinstance(value, Mapping) and depth < _DEEPEST:
            yield from ((f"{key}.{name}", one) for name, one in tensors_in(value, depth + 1))


def _shards(index: Path) -> list[Path]:
    try:
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        shards = [index.with_name(name) for name in names]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{index} does not list shards that lie beside it ({error!r}).") from error
    if missing := [shard.name for shard in shards if not shard.is_file()]:
        raise FileNotFoundError(f"{index} lists {missing[0]}, which is missing. Copy it there.")
    return shards


def _file(path: Path) -> dict[str, Entry]:
    path = path.absolute()  # it is read later, maybe from another working directory
    return _safetensors(path) if path.suffix == ".safetensors" else _pickled(path)


def _safetensors(path: Path) -> dict[str, Entry]:
    version = _version(path)
    state = tensor_files.load(path)  # which checks the header, and reads no tensor
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = {k.replace("/", "."): v for k, v in json.loads(file.read(length)).items()}
    entries: dict[str, Entry] = {}
    for name, tensor in tensors_in(state if isinstance(state, Mapping) else {}):
        place = header.get(name, {})
        if place.get("shape") == list(tensor.shape) and tensor.is_floating_point():
            begin, end = place["data_offsets"]
            if end - begin == tensor.nbytes:  # not so for an array, which is stored as bytes
                entries[name] = _like(tensor, path, version, 8 + length + begin)
        entries.setdefault(name, tensor)
    return entries


def _pickled(path: Path) -> dict[str, Entry]:
    version = _version(path)
    if not zipfile.is_zipfile(path):  # the format before torch 1.6, which cannot be mapped
        return dict(_unpickled(path, map_location="cpu"))
    entries: dict[str, Entry] = {}
    for name, tensor in _unpickled(path, map_location="meta"):
        storage = tensor.untyped_storage() if tensor.layout is torch.strided else None
        if (start := torch_compat.checkpoint_offset(storage)) is None:
            return dict(_unpickled(path, map_location="cpu", mmap=True))
        start += int(tensor.storage_offset()) * tensor.element_size()
        entries[name] = _like(tensor, path, version, start)
    return entries


def _unpickled(path: Path, **options: Any) -> list[tuple[str, Tensor]]:
    """Load with torch's restricted unpickler, giving it a dummy for each class that it refuses.

    Trainers store settings of any class beside the weights, and none of those is needed.
    """
    refusal = (
        f"{path} is not a plain state dict, or is damaged. Nothing else is loaded, since it could "
        "run code. Save the weights with torch.save(model.state_dict(), path)."
    )
    try:
        zipped = zipfile.is_zipfile(path)
        refused = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipped else []
        dummies = [(_DummyDict if n.lower().endswith("dict") else _Dummy, n) for n in refused]
        with torch.serialization.safe_globals(list(dummies)):
            state = torch.load(path, weights_only=True, **options)
    except PermissionError:
        raise
    except Exception as error:  # damage can raise almost anything
        raise ValueError(refusal) from error
    if not (found := list(tensors_in(state)) if isinstance(state, Mapping) else []):
        raise ValueError(refusal)
    return found


class _Dummy:
    def __init__(self, *arguments: object) -> None: ...

    def __setstate__(self, state: object) -> None: ...


class _DummyDict:
    def __new__(cls, *arguments: object) -> Any:
        return OrderedDict()  # the unpickler puts items only into the kinds of dict that it knows


def _like(tensor: Tensor, path: Path, version: tuple[int, int], start: int) -> OnDisk:
    return OnDisk(path, version, start, tensor.dtype, tuple(tensor.shape), tensor.stride())


def _version(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns
