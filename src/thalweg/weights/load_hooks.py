"""What a model's own `load_state_dict` makes of a checkpoint, with its hooks and overrides."""

import copy
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from thalweg.core import models, torch_compat
from thalweg.core.seeding import RNGState
from thalweg.core.torch_compat import COMPILED_CHILD, children
from thalweg.weights.entries import Entry, read, spill, writable
from thalweg.weights.names import bare

_TABLES = dict, OrderedDict, list, set


def as_loaded(
    entries: Mapping[str, Entry], metadata: Mapping[str, Any], model: nn.Module
) -> dict[str, Entry] | None:
    """Load a checkpoint into copies of the model's tensors, and return what those then hold.

    Keys that the model calls missing are left out, and those that it does not expect are kept.

    Returns:
        None if the model refuses the checkpoint, or does not say which keys it has missed.
    """
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        return None  # its tensors cannot be swapped, and it has no hooks
    state = OrderedDict((key, writable(entry)) for key, entry in entries.items())
    setattr(state, torch_compat.STATE_METADATA, copy.deepcopy(metadata))
    reports: list[Any] = []
    try:
        with _borrowed(model), torch.no_grad():
            # An override of `load_state_dict` need not return the report, nor one about this model.
            model.register_load_state_dict_post_hook(lambda _, report: reports.append(report))
            model.load_state_dict(state, strict=False)
            loaded = saved_tensors(model)
    except Exception:  # the caller names the key that does not fit
        return None
    if not reports or not entries.keys() >= set(reports[-1].unexpected_keys):
        return None
    missing = {bare(key) for key in reports[-1].missing_keys}
    found = {key: entries[key] for key in reports[-1].unexpected_keys}
    renamed = {key: entry for key, entry in entries.items() if key not in loaded}
    for name, value in loaded.items():
        if name in missing:
            continue
        if name in entries and _holds(entries[name], value):
            found[name] = entries[name]
        elif key := next((key for key, entry in renamed.items() if _holds(entry, value)), None):
            found[name] = renamed.pop(key)
        else:
            found[name] = spill(value)
    return found


def saved_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Return the parameters and saved buffers under every name, whatever hooks make of them."""
    saved = {id(value) for value in model.state_dict(keep_vars=True).values()}
    buffers = [(n, b) for n, b in model.named_buffers(remove_duplicate=False) if id(b) in saved]
    return {bare(n): t for n, t in (*model.named_parameters(remove_duplicate=False), *buffers)}


def _holds(entry: Entry, value: Tensor) -> bool:
    if tuple(entry.shape) != tuple(value.shape):
        return False
    return torch.equal(read(entry).to_dense().to(value.device, value.dtype), value.to_dense())


@contextmanager
def _borrowed(model: nn.Module) -> Iterator[None]:
    """Give the modules copies of their tensors and tables. A hook is bound to the module itself."""
    saved = [(module, dict(vars(module))) for module in model.modules()]
    copies: dict[int, Tensor] = {}  # so that tied tensors stay tied
    for buffer in model.buffers():
        copies[id(buffer)] = writable(buffer)
    for parameter in model.parameters():
        copies[id(parameter)] = nn.Parameter(writable(parameter), parameter.requires_grad)

    def copied(tensors: Mapping[str, Any]) -> dict[str, Any]:
        return {name: copies.get(id(tensor), tensor) for name, tensor in tensors.items()}

    try:
        for module, attributes in saved:
            tables = {n: v for n, v in attributes.items() if type(v) in _TABLES}
            vars(module).update({name: table.copy() for name, table in tables.items()})
            torch_compat.set_parameters(module, copied(torch_compat.own_parameters(module)))
            torch_compat.set_buffers(module, copied(torch_compat.own_buffers(module)))
            for name, child in list(children(module).items()):
                if child is not None and COMPILED_CHILD in children(child):
                    setattr(module, name, models.unwrap(child))  # the keys have plain names
        with RNGState().seeded(0, "load"):
            yield
    finally:
        for module, attributes in saved:
            vars(module).clear()
            vars(module).update(attributes)
