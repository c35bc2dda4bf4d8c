"""The tensors in other libraries' checkpoints, found without reading them or running any code."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from thalweg.core import files, tensor_files
from thalweg.core.torch_compat import STATE_METADATA
from thalweg.weights import pickles, references
from thalweg.weights.entries import Entry, OnDisk, entries_in
from thalweg.weights.names import prefix_of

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


def state_in(path: Path) -> Mapping[Any, Any]:
    """Open a file, an index of shards or a checkpoint's folder, as dicts of entries."""
    files.refuse_url(path)
    if path.is_dir():
        path = weights_in(path)
    if not path.is_file():
        raise FileNotFoundError(f"There is no checkpoint file {path}.")
    if path.name.endswith(INDEX):
        return {name: one for shard in _shards(path) for name, one in tensors_in(_file(shard))}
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


def tensors_in(state: Mapping[Any, Any]) -> Iterator[tuple[str, Any]]:
    """Yield the tensors, entries and arrays in nested dicts, under their keys joined by dots."""
    for key, value in _nested(state):
        if isinstance(value, Tensor | OnDisk):
            yield key, value
        elif isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
            yield key, torch.as_tensor(value)


def metadata_in(state: Mapping[Any, Any]) -> dict[str, Any]:
    """Return what `state_dict` noted of each module, by the prefix of the module's keys."""
    found: dict[str, Any] = {}
    for key, value in [("", state), *_nested(state)]:
        notes = getattr(value, "__dict__", {}).get(STATE_METADATA)  # a config answers any getattr
        if isinstance(value, Mapping) and isinstance(notes, Mapping):
            found |= {prefix_of(key) + prefix_of(name): note for name, note in notes.items()}
    return found


def _nested(state: Mapping[Any, Any], depth: int = 0) -> Iterator[tuple[str, Any]]:
    for key, value in state.items():
        yield str(key), value
        if isinstance(value, Mapping) and depth < _DEEPEST:
            yield from ((f"{key}.{name}", one) for name, one in _nested(value, depth + 1))


def _shards(index: Path) -> list[Path]:
    try:
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        shards = [index.with_name(name) for name in names]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{index} does not list shards that lie beside it ({error!r}).") from error
    if missing := [shard.name for shard in shards if not shard.is_file()]:
        raise FileNotFoundError(f"{index} lists {missing[0]}, which is missing. Copy it there.")
    return shards


def _file(path: Path) -> Mapping[Any, Any]:
    path = path.absolute()  # it is read later, maybe from another working directory
    return _safetensors(path) if path.suffix == ".safetensors" else _pickled(path)


def _safetensors(path: Path) -> dict[str, Entry]:
    state = tensor_files.load(path, resolve=references.finder(path))  # which reads no tensor
    places = {name.replace("/", "."): place for name, place in entries_in(path).items()}
    entries: dict[str, Entry] = {}
    for name, tensor in tensors_in(state if isinstance(state, Mapping) else {}):
        if (place := places.get(name)) and tensor.dtype.is_floating_point:
            # Not so for an array, which is stored as bytes.
            is_as_stored = (place.dtype, place.shape) == (tensor.dtype, tuple(tensor.shape))
            entries[name] = place if is_as_stored else tensor
        entries.setdefault(name, tensor)
    return entries


def _pickled(path: Path) -> Mapping[Any, Any]:
    refusal = (
        f"{path} is not a plain state dict, or is damaged. Nothing else is loaded, since it could "
        "run code. Save the weights with torch.save(model.state_dict(), path)."
    )
    try:
        state = pickles.load(path)
    except PermissionError:
        raise
    except Exception as error:  # damage can raise almost anything
        raise ValueError(refusal) from error
    if not isinstance(state, Mapping) or not any(tensors_in(state)):
        raise ValueError(refusal)
    return state
