"""What `from_pretrained` of transformers makes of a checkpoint, asked of the library itself."""

import copy
import importlib
import json
import re
import sys
from collections.abc import Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from thalweg.weights.entries import Entry, spill, writable
from thalweg.weights.names import bare, prefix_of


def pretrained_in(model: nn.Module) -> dict[str, Any]:
    """Return the models of transformers within `model`, by prefix, each before those inside it."""
    found: dict[str, Any] = {}
    for name, module in model.named_modules():
        if any(kind.__name__ == "PreTrainedModel" for kind in type(module).__mro__):
            found.setdefault(prefix_of(bare(name)), module)
    return found


def as_converted(entries: Mapping[str, Entry], model: nn.Module) -> dict[str, Entry]:
    """Rename, split and merge tensors from the layout in which transformers saves them."""
    result, parts = dict(entries), pretrained_in(model)
    if "transformers.core_model_loading" not in sys.modules:  # releases before 5 have none
        return result
    for prefix, part in parts.items():
        if not any(prefix.startswith(outer) for outer in parts if outer != prefix):
            keys = [key for key in result if key.startswith(prefix)]
            within = {key.removeprefix(prefix): result.pop(key) for key in keys}
            result |= {prefix + name: entry for name, entry in _convert(within, part).items()}
    return result


def _convert(entries: Mapping[str, Entry], model: Any) -> dict[str, Entry]:
    loading = sys.modules["transformers.core_model_loading"]
    mapping = importlib.import_module("transformers.conversion_mapping")
    usual = mapping.get_model_conversion_mapping(model)
    known = [transform.source_patterns for transform in usual]
    # Those that the model was loaded with include the user's `key_mapping`.
    used = getattr(model, "_weight_conversions", None) or ()
    transforms = copy.deepcopy([*(t for t in used if t.source_patterns not in known), *usual])
    renamings = [t for t in transforms if isinstance(t, loading.WeightRenaming)]
    converters = [t for t in transforms if isinstance(t, loading.WeightConverter)]
    own = {bare(name): value for name, value in model.state_dict().items()}

    def rename(key: str, renamings: list[Any], converters: list[Any]) -> Any:
        return loading.rename_source_key(key, renamings, converters, model.base_model_prefix, own)

    result: dict[str, Entry] = {}
    groups: dict[str, Any] = {}
    for key in sorted(entries, key=loading.dot_natural_key):  # the order in which experts stack
        name, pattern = rename(key, renamings, converters)
        if name not in own and (plain := rename(key, [], []))[0] in own:
            name, pattern = plain
        if pattern is None or name not in own:
            result[name if pattern is None else key] = entries[key]
            continue
        if name not in groups:
            converter = next(c for c in converters if pattern in c.source_patterns)
            groups[name] = copy.deepcopy(converter)
        groups[name].add_tensor(name, key, pattern, partial(writable, entries[key]))
    for name, group in groups.items():
        try:
            converted = group.convert(name, model=model, config=model.config)
        except Exception:  # pieces are missing or do not fit, so the caller misses the tensor
            continue
        result |= {n: spill(t[0] if isinstance(t, list) else t) for n, t in converted.items()}
    return result


def may_be_missing(name: str, parts: Mapping[str, Any]) -> bool:
    """Tell the parameters that transformers does not expect in a checkpoint."""
    return _is_listed(name, parts, "_keys_to_ignore_on_load_missing")


def is_obsolete(name: str, parts: Mapping[str, Any], buffers: Collection[str]) -> bool:
    """Tell the keys that transformers expects to find in old files, and ignores."""
    if _is_listed(name, parts, "_keys_to_ignore_on_load_unexpected"):
        return True
    # A buffer that has moved, such as each layer's `rotary_emb.inv_freq` to the model.
    ending = name.split(".")[-2:]
    return bool(parts) and any(buffer.split(".")[-2:] == ending for buffer in buffers)


def is_of_another_task(name: str, model: Any, path: Path | None) -> bool:
    """Tell the keys of a head that `model` lacks, in a checkpoint that another class has saved."""
    if path is None or "" not in pretrained_in(model):
        return False
    try:
        config = json.loads(((path if path.is_dir() else path.parent) / "config.json").read_bytes())
        savers, kind = set(config["architectures"]), config["model_type"]
    except (OSError, ValueError, KeyError, TypeError):
        return False
    if kind != model.config.model_type or savers & {c.__name__ for c in type(model).__mro__}:
        return False
    # More layers than the model's, or other ones, make it another model.
    stacks = [prefix_of(bare(n)) for n, m in model.named_modules() if isinstance(m, nn.ModuleList)]
    spellings = name, f"{model.base_model_prefix}.{name}"
    return not any(one.startswith(stack) for one in spellings for stack in stacks)


def _is_listed(name: str, parts: Mapping[str, Any], attribute: str) -> bool:
    for prefix, part in parts.items():
        if name.startswith(prefix):
            # A base model's list may spell its names as a model with a head does.
            own = name.removeprefix(prefix)
            spellings = own, f"{part.base_model_prefix}.{own}"
            patterns = getattr(part, attribute, None) or ()
            if any(re.search(pattern, one) for pattern in patterns for one in spellings):
                return True
    return False
