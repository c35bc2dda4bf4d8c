"""Which plain values of a job's objects its code provably never reads.

An object is *exposed* if code that we cannot follow may get hold of it, or of what holds it. All
of an exposed object counts. Any other is only read by name, so a name that no code mentions is
not read. A wrong omission gives a stale result, so whatever is not recognised is exposed.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from types import FunctionType, MethodType
from typing import Any

from torch import Tensor, nn
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler, SequentialSampler

from thalweg.core.fingerprint import anatomy, calls, code
from thalweg.core.fingerprint.anatomy import Behaviour, Parts
from thalweg.core.fingerprint.holders import (
    attributes_of,
    bare,
    is_active,
    is_exposed,
    is_leaf,
    is_quiet_holder,
    is_transparent,
)
from thalweg.core.fingerprint.loads import Use, loads_of
from thalweg.core.fingerprint.origin import is_users_function
from thalweg.core.fingerprint.plain_data import ATOMS
from thalweg.core.fingerprint.revisions import Revisions

# Attributes that Thalweg or torch look for on the user's objects, and roots that they inspect.
_READ_BY_US = {"config", "sparse", "strict_loading", "batch_size", "drop_last", "sampler"}
_READ_BY_US |= {"reduction", "ignore_index", "_version", "loader"}
# These hold the dataset, and only ask for its length.
_ONLY_COUNTING = (SequentialSampler, RandomSampler, DistributedSampler)
# With these, code reaches objects without naming them.
_BLIND_BUILTINS = {"eval", "exec", "locals", "globals", "vars"}
_BLIND_NAMES = {"f_locals", "f_globals", "__globals__", "__closure__", "get_objects", "__main__"}


class Usage:
    """What the code that some objects hold can read of them.

    Args:
        roots: Every object whose code can reach what is digested, by the name of its part:
            a `worker_init_fn`, hooks and callbacks too. The one named "loss" is taken to be
            called with the one named "model".
        known: Objects, by `id`, that are not entered unless they are roots.
    """

    def __init__(self, roots: Mapping[str, Any], known: Mapping[int, str] | None = None) -> None:
        self._objects: dict[object, Any] = {}  # holding each keeps its id from being reused
        self._parts: dict[object, list[tuple[str | int, Any]]] = {}
        self._opaque: set[object] = set()
        self._mentioned = set(_READ_BY_US)
        self._named: dict[str, Use] = defaultdict(lambda: Use.NONE)
        self._named |= dict.fromkeys(_READ_BY_US, Use.HANDED)
        self._is_blind = False
        self._explore(roots, known or {})
        self._confined = set() if self._is_blind else self._objects.keys() - self._exposed(roots)

    def kept(self, value: Any, parts: Parts) -> Parts:
        """Return the parts of `value` without the plain values that nothing reads."""
        if _key(value) not in self._confined:
            return parts
        if type(value) is dict:
            read = {key: item for key, item in value.items() if not self._is_unread(key, item)}
            return anatomy.dissect(read)[1]
        own = attributes_of(value)
        return [
            (n, p) for n, p in parts if not (n in own and own[n] is p and self._is_unread(n, p))
        ]

    def _is_unread(self, name: Any, value: Any) -> bool:
        return type(name) is str and name not in self._mentioned and is_leaf(value)

    def _explore(self, roots: Mapping[str, Any], known: Mapping[int, str]) -> None:
        """Find the objects under the roots, and read the code among them."""
        revisions = Revisions(known, read=False, map_files=True)
        stack = list(roots.values())
        while stack and not self._is_blind:
            value = stack.pop()
            if (key := _key(value)) in self._objects:
                continue
            self._objects[key] = value
            try:
                parts = self._open(value, revisions)
                self._parts[key] = [(name, part) for name, part in parts if _may_hold(part)]
            except Exception:  # it may hide code
                self._is_blind = True
                return
            if is_users_function(value):
                self._read(value)
            stack += (part for _, part in self._parts[key] if id(part) not in known)

    def _open(self, value: Any, revisions: Revisions) -> Parts:
        if replaced := revisions.replaced(value):
            self._opaque.add(_key(value))
            return replaced[1]
        if type(value) in _ONLY_COUNTING:
            return ()
        if isinstance(value, DataLoader):
            return [*revisions.extended(value)[1], ("worker_init_fn", value.worker_init_fn)]
        return enumerate(value) if type(value) in (set, frozenset) else revisions.extended(value)[1]

    def _read(self, function: FunctionType) -> None:
        if calls.is_generated(function):
            return
        loads, mentioned = loads_of(function.__code__), code.mentions(function)
        self._mentioned |= mentioned
        self._is_blind |= bool(loads.globals & _BLIND_BUILTINS or mentioned & _BLIND_NAMES)
        for name, use in loads.named.items():
            self._named[name] |= use

    def _exposed(self, roots: Mapping[str, Any]) -> set[object]:
        uses = self._uses(roots)
        stack = [key for key, value in self._objects.items() if is_exposed(value, uses[key])]
        for key, parts in self._parts.items():
            if Use.ITEM_HANDED in uses[key]:
                stack += (_key(p) for n, p in parts if type(n) is int or isinstance(p, nn.Module))
        exposed = set()
        while stack:
            if (key := stack.pop()) not in exposed:
                exposed.add(key)
                # To hold a function is not to hold its globals.
                if not isinstance(self._objects.get(key), FunctionType):
                    stack += (_key(part) for _, part in self._parts.get(key, ()))
        return exposed

    def _uses(self, roots: Mapping[str, Any]) -> dict[object, Use]:
        """Gather what is done with each object, under all the names that it has."""
        uses: dict[object, Use] = defaultdict(lambda: Use.NONE)
        for title, root in roots.items():
            uses[_key(root)] |= self._named[title] if is_active(root) else Use.HANDED
        for loss in _losses(roots.get("loss")) if "model" in roots else ():
            uses[_key(roots["model"])] |= calls.use_of_argument(loss)
        use_of_self: Callable[[type], Use] = cache(calls.use_of_self)
        for key, owner in self._objects.items():
            if is_transparent(owner) and not isinstance(owner, Behaviour):
                uses[key] |= use_of_self(type(bare(owner)))
            elif is_exposed(owner, Use.NONE) and type(owner) not in _ONLY_COUNTING:
                # A library may keep an object under a private name, which is none of its parts.
                for held in getattr(owner, "__dict__", {}).values():
                    uses[id(held)] |= Use.HANDED
            for name, part in self._parts[key]:
                is_opaque = key in self._opaque
                uses[_key(part)] |= Use.HANDED if is_opaque else self._use(owner, name, part)
        return uses

    def _use(self, owner: Any, name: str | int, part: Any) -> Use:
        """Return what is done with a part when it is reached through this owner."""
        if isinstance(part, Behaviour):
            return Use.NONE  # it is exposed with its objects
        if isinstance(name, int):  # any other item is a record, which is there to be read
            return Use.NONE if is_active(part) and type(owner) in (list, tuple) else Use.HANDED
        if isinstance(owner, MethodType):
            return calls.use_of_argument(owner.__func__)
        if isinstance(owner, FunctionType):
            # The name is a path such as `args.data` or `cfg['data']`.
            last = name.removesuffix("']").rpartition("['" if name.endswith("']") else ".")[2]
            is_named = is_users_function(owner) and name != "defaults" and last.isidentifier()
            return self._named[last] if is_named else Use.HANDED
        is_named = type(owner) is dict or is_quiet_holder(owner) or name in attributes_of(owner)
        is_layer = isinstance(part, nn.Module) and isinstance(owner, nn.Module)
        return self._named[name] if is_named or is_layer else Use.HANDED


def _key(value: Any) -> object:
    return anatomy.key_of(bare(value))


def _losses(loss: Any) -> Iterator[Any]:
    each = loss.values() if isinstance(loss, dict) else [loss]
    return filter(callable, each)


def _may_hold(value: Any) -> bool:
    return type(value) not in ATOMS and not isinstance(value, Tensor)
