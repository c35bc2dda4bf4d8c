"""Finding a model's names among a checkpoint's keys, under the prefixes that wrappers add."""

import os
import re
from collections import Counter
from collections.abc import Collection

from thalweg.core.torch_compat import WRAPPED_CHILDREN

# Parts of a name that wrappers put in at any depth, and those that usually lead to the model.
_WRAPPERS = {*WRAPPED_CHILDREN, "_forward_module"}  # the last is Lightning's
_USUAL = {"", "state_dict", "model_state_dict", "model_state", "state", "model", "module", "net"}

# What to take off the checkpoint's keys, and what to put on, to get the model's names.
Prefixes = tuple[str, str]


def bare(name: str) -> str:
    """Return the name without the parts that compiling, sharding and checkpointing put in."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def prefix_of(module: str) -> str:
    """Return the prefix of the keys of the module with this name."""
    return f"{module}." if module else ""


def best_prefixes(keys: Collection[str], names: Collection[str]) -> list[Prefixes]:
    """Return the prefixes that match most keys as they are: several if the choice is unclear."""
    if all(key in names for key in keys):
        return [("", "")]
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
    is_clear = len({theirs for theirs, _ in best}) == 1 or ("", "") in best
    return [min(best)] if is_clear else best


def prefixes_to_try(keys: Collection[str], best: list[Prefixes]) -> list[Prefixes]:
    """Return where the model may lie if its loader renames keys, which then matched nothing.

    None lies beside the best match, or an average would stand in for weights that do not fit.
    """
    if best:
        around = [start for start, _ in _splits(_shared([theirs for theirs, _ in best]))]
    else:
        usual = {start for key in keys for start, _ in _splits(key) if _is_usual(start)}
        around = sorted(usual | {start for start, _ in _splits(_shared(keys))}, key=len)
    likeliest = best if len(best) == 1 else []
    return list(dict.fromkeys([*likeliest, *((theirs, "") for theirs in reversed(around))]))


def _shared(keys: Collection[str]) -> str:
    return os.path.commonprefix(list(keys))  # noqa: RUF071


def _splits(name: str) -> list[tuple[str, str]]:
    places = [0, *(dot.end() for dot in re.finditer(r"\.", name))]
    return [(name[:place], name[place:]) for place in places]


def _is_usual(prefix: str) -> bool:
    return set(prefix.split(".")) <= _USUAL
