"""The kinds of objects that hold values, by whose code can read those values."""

import argparse
import time
from abc import ABC
from collections.abc import Mapping
from pathlib import PurePath
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any, Generic

from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, Dataset, IterableDataset, Subset

from thalweg.core import torch_compat
from thalweg.core.fingerprint.anatomy import Behaviour
from thalweg.core.fingerprint.large_collections import MANY
from thalweg.core.fingerprint.loads import Use
from thalweg.core.fingerprint.origin import is_library_module
from thalweg.core.fingerprint.plain_data import ATOMS, SPELLED
from thalweg.core.models import unwrap

_NAMESPACES = (argparse.Namespace, SimpleNamespace)
_LAYERS = (nn.Module, nn.Sequential, nn.ModuleList, nn.ModuleDict)
# Library classes that read no attribute of a subclass, and those that only run what they hold.
_QUIET_BASES = {object, ABC, Generic, Dataset, IterableDataset, *_LAYERS, *_NAMESPACES}
_QUIET_HOLDERS = {list, tuple, Subset, ConcatDataset, DataLoader, *_LAYERS}


def bare(value: Any) -> Any:
    """Return a model without its wrappers, and any other value as it is."""
    return unwrap(value) if isinstance(value, nn.Module) else value


def is_leaf(value: Any, depth: int = 3) -> bool:
    """Tell whether a value is of a kind that may be left out: plain, small, and no data."""
    kind = type(value)
    if kind in (list, tuple):
        return depth > 0 and len(value) < MANY and all(is_leaf(v, depth - 1) for v in value)
    is_path = isinstance(value, PurePath) and is_library_module(kind.__module__)
    return is_path or kind in SPELLED or kind is time.struct_time or kind in ATOMS - {bytes}


def is_transparent(value: Any) -> bool:
    """Tell whether all the code that reads this object's own attributes is the user's."""
    kind = value.cls if isinstance(value, Behaviour) else type(bare(value))
    if is_library_module(kind.__module__) or isinstance(value, type):
        return kind in _NAMESPACES
    return all(b in _QUIET_BASES or not is_library_module(b.__module__) for b in kind.__mro__)


def attributes_of(value: Any) -> Mapping[Any, Any]:
    """Return the attributes that are read by name only."""
    holder = value.cls if isinstance(value, Behaviour) else bare(value)
    return getattr(holder, "__dict__", {}) if is_transparent(value) else {}


def is_quiet_holder(value: Any) -> bool:
    """Tell whether this is a library's container that only runs what it holds."""
    kind = type(bare(value))
    is_compose = kind.__name__ == "Compose" and kind.__module__.startswith("torchvision.")
    return is_compose or kind in _QUIET_HOLDERS


def is_active(value: Any) -> bool:
    """Tell a layer, a dataset or a transform from data and settings."""
    kind = type(value)
    runs = callable(value) or hasattr(kind, "__getitem__") or hasattr(kind, "__iter__")
    return runs and kind not in (list, tuple, dict)


def is_exposed(value: Any, use: Use) -> bool:
    """Tell whether an object that is used in this way may be read other than by name."""
    if Use.HANDED in use:
        return True
    if type(value) is dict:
        return bool(use & (Use.FIELD | Use.RUN))
    if isinstance(value, nn.Module) and torch_compat.module_hooks(unwrap(value)):
        return True  # they are called with the module
    is_code = isinstance(value, FunctionType | MethodType)
    return not (is_code or is_transparent(value) or is_quiet_holder(value))
