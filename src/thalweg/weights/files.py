"""Weights from a file, a checkpoint's folder or a state dict, matched to a model."""

import os
import re
import sys
from collections import Counter, UserDict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from thalweg.core import models
from thalweg.core.torch_compat import EXTRA_STATE, WRAPPED_CHILDREN
from thalweg.weights.formats import Entry, OnDisk, entries_in, tensors_in

Checkpoint = str | os.PathLike[str] | Mapping[str, Any]

# Parts of a name that wrappers put in at any depth, and those that usually lead to the model.
_WRAPPERS = {*WRAPPED_CHILDREN, "_forward_module"}  # the last is Lightning's
_USUAL = {"", "state_dict", "model_state_dict", "model_state", "state", "model", "module", "net"}
_HINT = "Is it this model's?"


class Tensors(UserDict[str, Any]):
    """Tensors by name. One from a file takes memory only while the caller keeps it."""

    def __getitem__(self, name: str) -> Tensor:
        entry: Entry = self.data[name]
        return entry.read() if isinstance(entry, OnDisk) else entry


@dataclass(frozen=True)
class Weights:
    """All of a model's real and complex parameters, and its buffers, under their plain names."""

    parameters: Tensors
    buffers: Tensors


def read_weights(source: Checkpoint, model: nn.Module, label: str) -> Weights:
    """Match a checkpoint to `model`. Its tensors keep their dtype, and are read when used.

    Args:
        label: What to call `source` in an error, if it is not a file.
    """
    if isinstance(source, str | os.PathLike):
        origin, entries = os.fspath(source), entries_in(Path(source).expanduser())
    elif isinstance(source, Mapping):
        origin, entries = label, dict(tensors_in(source))
    else:
        raise TypeError(f"{label} must be a state dict or a path, got {type(source).__name__}.")
    entries = {_bare(name): one for name, one in entries.items() if EXTRA_STATE not in name}
    state = tensors_in(models.unwrap(model).state_dict(keep_vars=True))
    own = {_bare(name): tensor for name, tensor in state if EXTRA_STATE not in name}
    buffers, parameters = models.buffers_of(model), models.parameters_of(model)
    own |= {_bare(name): buffer for name, buffer in buffers.items()}  # some were once persistent
    if entries.keys() - own.keys():
        own = _as_transformers_saves(model, own) | own

    theirs, ours = _prefixes(entries, own, origin)
    found: dict[int, Entry] = {}  # by the model's tensor, so any name of a tied one will do
    for key, entry in entries.items():
        if not key.startswith(theirs):
            continue  # of the optimizer, a teacher or whatever else was saved with the model
        if (name := ours + key.removeprefix(theirs)) in own:
            _check(entry, own[name], f"{origin} has {key!r}")
            found[id(own[name])] = entry
        elif not _is_obsolete(name, model):
            raise ValueError(f"{origin} has {key!r}, which the model lacks. {_HINT}")
    if missing := [name for name, p in parameters.items() if id(p) not in found]:
        raise ValueError(f"{origin} lacks the parameter {missing[0]!r}. {_HINT}")
    moving = {name: p for name, p in parameters.items() if p.is_floating_point() or p.is_complex()}
    return Weights(
        Tensors({name: found[id(p)] for name, p in moving.items()}),
        Tensors({name: found[id(b)] for name, b in buffers.items() if id(b) in found}),
    )


def _bare(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def _prefixes(keys: Collection[str], names: Collection[str], origin: str) -> tuple[str, str]:
    """Return what to take off the checkpoint's keys, and what to put on, to get the model's."""
    if all(key in names for key in keys):
        return "", ""
    endings: dict[str, list[str]] = {}
    for name in names:
        for start, rest in _splits(name):
            endings.setdefault(rest, []).append(start)
    matches = Counter(
        (theirs, ours)
        for key in keys
        for theirs, rest in _splits(key)
        for ours in endings.get(rest, ())
        # Taking a layer's name off both sides would match any weight with any other.
        if not ours or _is_usual(theirs)
    )
    most = max(matches.values(), default=0)
    best = [pair for pair, count in matches.items() if count == most]
    best = [pair for pair in best if not pair[1]] or best
    best = [pair for pair in best if _is_usual(pair[0])] or best
    if len({theirs for theirs, _ in best}) > 1 and ("", "") not in best:
        places = " and ".join(repr(theirs) for theirs, _ in best[:2])
        raise ValueError(
            f"{origin} has the model's names under both {places}. Pass the module that holds "
            "both, or a state dict with only the one that you mean."
        )
    return min(best, default=("", ""))


def _splits(name: str) -> list[tuple[str, str]]:
    places = [0, *(dot.end() for dot in re.finditer(r"\.", name))]
    return [(name[:place], name[place:]) for place in places]


def _is_usual(prefix: str) -> bool:
    return set(prefix.split(".")) <= _USUAL


def _check(entry: Entry, own: Tensor, what: str) -> None:
    if tuple(entry.shape) != tuple(own.shape):
        raise ValueError(
            f"{what} with shape {tuple(entry.shape)}, but the model's has shape "
            f"{tuple(own.shape)}. {_HINT}"
        )
    if own.is_floating_point() and not entry.dtype.is_floating_point:
        raise ValueError(f"{what} in {entry.dtype}. Quantized weights must be made floats first.")


def _as_transformers_saves(model: nn.Module, own: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the model's tensors under the older names that `save_pretrained` gives them."""
    model = models.unwrap(model)
    loading = sys.modules.get("transformers.core_model_loading")
    if loading is None or not any(c.__name__ == "PreTrainedModel" for c in type(model).__mro__):
        return {}
    # Meta tensors, since a conversion that is more than a renaming makes new tensors.
    empty = {name: tensor.detach().to("meta") for name, tensor in own.items()}
    origins = {id(empty[name]): tensor for name, tensor in own.items()}
    saved = loading.revert_weight_conversion(model, dict(empty))
    return {name: origins[id(tensor)] for name, tensor in saved.items() if id(tensor) in origins}


def _is_obsolete(name: str, model: nn.Module) -> bool:
    """Tell the keys that a Hugging Face model expects to find in old files, and ignores."""
    patterns = getattr(models.unwrap(model), "_keys_to_ignore_on_load_unexpected", None) or ()
    return any(re.search(pattern, name) for pattern in patterns)
