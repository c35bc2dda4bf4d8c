"""Tying again the tied weights in copies of a model's state, such as the best weights."""

from typing import Any

import torch
from torch import nn

from thalweg.core import models
from thalweg.core.batches import map_leaves
from thalweg.core.fingerprint.bulk import byte_tensor
from thalweg.core.tensor_files import view_of
from thalweg.runs.content_index import is_referable


def with_ties(state: Any, model: nn.Module) -> Any:
    """Return `state`, with one tensor wherever a dict has equal ones under a parameter's names."""
    first_names = {parameter: name for name, parameter in models.parameters_of(model).items()}
    named = models.unwrap(model).named_parameters(remove_duplicate=False)
    pairs = ((models.plain_name(name), first_names[parameter]) for name, parameter in named)
    aliases = {name: first for name, first in pairs if name != first}
    if not aliases:
        return state

    def has_aliases(value: Any) -> bool:
        return type(value) is dict and not aliases.keys().isdisjoint(value)

    def tied(leaf: Any) -> Any:
        if not has_aliases(leaf):
            return leaf
        same = (name for name in aliases if _are_equal(leaf.get(name), leaf.get(aliases[name])))
        return leaf | {name: leaf[aliases[name]] for name in same}

    return map_leaves(tied, state, has_aliases)


def _are_equal(first: Any, second: Any) -> bool:
    if not (is_referable(first) and is_referable(second)):
        return False
    if (first.dtype, first.shape, first.device) != (second.dtype, second.shape, second.device):
        return False
    return view_of(first) == view_of(second) or torch.equal(byte_tensor(first), byte_tensor(second))
