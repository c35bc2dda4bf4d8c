"""State in plain attributes of the model and the loss, such as a counter or a hidden state."""

from collections import deque
from collections.abc import Iterator, Mapping
from types import MethodType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from thalweg.core import backups, models, torch_compat
from thalweg.core.batches import clone, tensors, to_device
from thalweg.core.fingerprint.origin import is_library_module
from thalweg.core.metrics import is_metric
from thalweg.core.notices import logger
from thalweg.engine.change_detection import Contents, Watched, items_of, parts_of
from thalweg.engine.state import Restore

_STORABLE = {type(None), bool, int, float, complex, str, bytes, Tensor, torch.Size}
_STORABLE |= {list, tuple, dict, set}
_TENSOR_TRAITS = (torch.device, torch.dtype)  # a layer may note its input's, which is no state


class Attributes:
    """Its `state_dict` holds the attributes that differ from what they were at the start.

    It covers the layers of the model and the loss, and objects of the user's classes in them.
    """

    def __init__(
        self, model: nn.Module, losses: Mapping[str, object], aux_modules: nn.Module
    ) -> None:
        self._model, self._aux_modules = models.unwrap(model), aux_modules
        self._owners: dict[str, Any] = {}
        seen: set[int] = set()
        for name, value in {"model": self._model, **losses, "aux_modules": aux_modules}.items():
            self._find_owners(name, value, seen)
        self._at_first = {place: Watched(value) for place, value in self._all()}
        self._named: set[str] = set()
        layers = [owner for owner in self._owners.values() if isinstance(owner, nn.Module)]
        self._tables = [table for layer in layers for table in torch_compat.structure(layer)]

    def state_dict(self) -> dict[str, Any]:
        state = {}
        for place, value in self._changed():
            if _is_storable(value):
                state[place] = {
                    "value": value,
                    "in_place": place in self._at_first and self._at_first[place].value is value,
                    "on_device": not all(tensor.is_cpu for tensor in tensors(value)),
                }
            elif place not in self._named:
                self._named.add(place)
                mention_unstored(f"{place}, a {type(value).__name__},")
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for place, entry in state.items():
            owner, _, key = place.rpartition(".")
            value = clone(entry["value"])
            if entry["on_device"]:
                value = to_device(value, models.device_of(self._model))
            if entry["in_place"] and place in self._at_first:  # others may hold the same object
                value = _refilled(self._at_first[place].value, value)
            if owner in self._owners:
                vars(self._owners[owner])[key] = value

    def backup(self) -> Restore:
        """Return a function that undoes assignments. It is quick enough for every step.

        A pass that sets something up, such as a hook or a helper object, keeps its assignments.
        One of them says that this has been done, and a checkpoint could not do it again.
        """
        saved = [(owner, vars(owner).copy()) for owner in self._owners.values()]
        structure = self._structure()

        def restore() -> None:
            if self._structure() == structure:
                for owner, attributes in saved:
                    if not _has_new_objects(owner, attributes):
                        backups.rebind(owner, attributes)

        return restore

    def deep_backup(self, *, with_tensors: bool) -> Restore:
        """Return a function that also undoes changes in place, such as an `append`.

        Args:
            with_tensors: Copy tensors and arrays as well as containers. They may be large.
        """
        left_out = () if with_tensors else (Tensor, np.ndarray)
        contents = Contents(part for part in self._parts() if not isinstance(part, left_out))
        rebind, structure = self.backup(), self._structure()

        def restore() -> None:
            rebind()
            if self._structure() == structure:
                contents.restore()

        return restore

    def accept_setup(self) -> set[str]:
        """Name the assignments that have outlasted a trial pass, and so are the model's set-up.

        Objects that the pass has left, and no checkpoint can hold, no longer count as changed.
        """
        changed, first = dict(self._changed()), self._at_first
        kept = {p for p, value in changed.items() if p not in first or first[p].value is not value}
        first |= {p: Watched(value) for p, value in changed.items() if not _is_storable(value)}
        return kept

    def restart_point(self) -> Restore:
        """Undo everything, also what a pass has set up, since the next one will do so again."""
        tables = [*map(vars, self._owners.values()), *self._tables]
        return Contents([*tables, *self._parts()], on_cpu=True).restore

    def changed_places(self) -> set[str]:
        """Name the attributes that differ from the start, but for weights that each pass computes.

        `weight_norm` and pruning compute `weight` from parameters such as `weight_v`.
        """
        modules = {"model": self._model, "aux_modules": self._aux_modules}
        computed = {
            f"{owner}.{name}".rpartition("_")[0]
            for owner, module in modules.items()
            for name in models.parameters_of(module)
            if name.endswith(("_v", "_orig"))
        }
        return {place for place, _ in self._changed()} - computed

    def have_changed_in_place(self) -> bool:
        """Tell whether anything has changed since the start that `backup` would not undo."""
        return any(first.differs_from(first.value) for first in self._at_first.values())

    def _structure(self) -> int:
        return sum(map(len, self._tables))

    def _find_owners(self, name: str, value: Any, seen: set[int]) -> None:
        is_users = not is_library_module(type(value).__module__)
        is_owner = is_users or isinstance(value, nn.Module | SimpleNamespace)
        if not is_owner or isinstance(value, type | Dataset | Tensor) or id(value) in seen:
            return
        if hasattr(value, "__dict__") and not is_metric(value):  # evaluation looks after those
            seen.add(id(value))
            self._owners[name] = value
            layers = torch_compat.children(value) if isinstance(value, nn.Module) else {}
            for key, member in [*layers.items(), *_attributes_of(value)]:
                self._find_owners(models.plain_name(f"{name}.{key}"), member, seen)

    def _all(self) -> Iterator[tuple[str, Any]]:
        for name, owner in self._owners.items():
            yield from ((f"{name}.{key}", value) for key, value in _attributes_of(owner))

    def _parts(self) -> list[Any]:
        return [part for _, value in self._all() for part in parts_of(value)]

    def _changed(self) -> Iterator[tuple[str, Any]]:
        modules = (self._model, self._aux_modules)
        weights = {_memory(t) for m in modules for t in (*m.parameters(), *m.buffers())}
        for place, value in self._all():
            if place not in self._at_first or self._at_first[place].differs_from(value):
                held = {_memory(part) for part in parts_of(value) if isinstance(part, Tensor)}
                if not held & weights:  # a view of a weight follows the weight
                    yield place, value


def mention_unstored(
    what: str, way_out: str = "keep it as a number, tensor, list or dict in a module"
) -> None:
    """Name state that no checkpoint holds."""
    logger.info(
        f"{what} changes during training, and is not stored. If later steps depend on it, a "
        f"resumed run differs: {way_out}."
    )


def _attributes_of(owner: Any) -> Iterator[tuple[str, Any]]:
    # A library's private attributes are its machinery, such as the state of FSDP. So are the
    # methods that it binds again, as peft does to generate.
    is_library = is_library_module(type(owner).__module__)
    internals = torch_compat.MODULE_INTERNALS if isinstance(owner, nn.Module) else ()
    for key, value in vars(owner).items():
        is_hidden = key.startswith("_") or isinstance(value, MethodType)
        is_machinery = key in internals or (is_library and is_hidden)
        if not is_machinery and not isinstance(value, _TENSOR_TRAITS):
            yield key, value


def _has_new_objects(owner: Any, before: Mapping[str, Any]) -> bool:
    new = (value for key, value in vars(owner).items() if before.get(key) is None)
    return not all(callable(v) or isinstance(v, _TENSOR_TRAITS) or _is_storable(v) for v in new)


def _is_storable(value: Any, depth: int = 20) -> bool:
    """Tell whether a checkpoint would give it back with the same types."""
    if isinstance(value, np.ndarray | np.generic):
        return not value.dtype.hasobject
    is_known = type(value) in _STORABLE and depth > 0
    return is_known and all(_is_storable(item, depth - 1) for item in items_of(value))


def _memory(tensor: Tensor) -> object:
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided
    return torch_compat.storage_key(tensor.untyped_storage()) if is_plain else id(tensor)


def _refilled(target: Any, content: Any) -> Any:
    """Return `target` with this content, or the content itself if `target` cannot change."""
    if isinstance(target, Tensor):
        models.overwrite(target, content)
    elif isinstance(target, np.ndarray):
        target[...] = content
    elif isinstance(target, list | deque | dict | set):
        backups.refill(target, content)
    else:
        return content
    return target
