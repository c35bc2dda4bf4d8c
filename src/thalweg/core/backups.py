"""Copies of a model's parameters, its buffers or all that it holds, to put it back later."""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from thalweg.core import models, modes, torch_compat
from thalweg.core.batches import cpu_copy
from thalweg.core.torch_compat import children, foreach, own_buffers

_CONTAINERS = (dict, OrderedDict, defaultdict, list, set, deque)


class Backup(Protocol):
    def restore(self) -> None: ...


class ParameterBackup:
    """The values of these parameters. `restore` writes them back in place."""

    def __init__(self, parameters: Iterable[Tensor], *, on_cpu: bool = False) -> None:
        self._saved = [(p, p.detach().to("cpu" if on_cpu else None, copy=True)) for p in parameters]

    def restore(self) -> None:
        for parameter, value in self._saved:
            models.overwrite(parameter, value)


class BufferBackup:
    """Copies of buffers and extra state, to undo a forward pass that must leave no trace.

    A layer that has replaced or added a buffer also gets its plain attributes back, since those
    describe the buffer, as the length of a cache does.
    """

    def __init__(self, owners: list[nn.Module], *, on_cpu: bool = False) -> None:
        self._slots = [(module, own_buffers(module), vars(module).copy()) for module in owners]
        self._buffers = [b for _, slots, _ in self._slots for b in slots.values() if b is not None]
        self._values = (cpu_copy if on_cpu else _clones)(self._buffers) if self._buffers else []
        self._extras = [(m, deepcopy(m.get_extra_state())) for m in owners if _has_extra_state(m)]

    @staticmethod
    def owners(*models: nn.Module) -> list[nn.Module]:
        """Return the modules that may have or get such state. A hot loop can look them up once."""
        return [
            module
            for model in models
            for module in model.modules()
            if own_buffers(module) or not type(module).__module__.startswith("torch.nn.")
        ]

    def restore(self) -> None:
        """Undo changes in place, and assignments and registrations of new tensors too."""
        for module, slots, attributes in self._slots:
            now = own_buffers(module)
            if any(key not in slots or slots[key] is not buffer for key, buffer in now.items()):
                for key in now.keys() - slots.keys():
                    delattr(module, key)
                torch_compat.set_buffers(module, slots)
                rebind(module, attributes)
        for buffer, value in zip(self._buffers, self._values, strict=True):
            models.overwrite(buffer, value)
        for module, extra in self._extras:
            module.set_extra_state(deepcopy(extra))


class ModelBackup:
    """A model's modes, parameters, buffers and hooks, and what its attributes refer to.

    Args:
        parameters: Holds the parameters' values. By default a copy of each.
    """

    def __init__(
        self, model: nn.Module, *, on_cpu: bool = False, parameters: Backup | None = None
    ) -> None:
        self._modes = [(module, module.training) for module in model.modules()]
        # The attributes of a DDP wrapper must stay in step with its reducer.
        tables = [vars(module) for module in models.unwrap(model).modules()]
        within = [one for table in tables for one in table.values() if type(one) in _CONTAINERS]
        self._containers: list[tuple[Any, Any]] = [(one, one.copy()) for one in tables + within]
        self._memories = [(p, p.data, _hook_keys(p)) for p in model.parameters()]
        self._parameters = parameters or ParameterBackup(model.parameters(), on_cpu=on_cpu)
        self._buffers = BufferBackup(BufferBackup.owners(model), on_cpu=on_cpu)

    def restore(self) -> None:
        """Put all of it back. This may be done any number of times."""
        try:
            # Through `train()`, which also reaches state that lies deeper than the attributes.
            for module, mode in self._modes:  # parents first, since each call reaches the children
                if module.training != mode:
                    modes.switch(module, mode)
        finally:
            for container, content in self._containers:
                refill(container, content)
            for parameter, memory, keys in self._memories:
                parameter.data = memory
                for hooks in torch_compat.tensor_hooks(parameter).values():
                    for key in hooks.keys() - keys:
                        del hooks[key]
            self._parameters.restore()
            self._buffers.restore()


@contextmanager
def keeping_buffers(model: nn.Module) -> Iterator[None]:
    """Give `model` its buffers back when the block ends."""
    backup = BufferBackup(BufferBackup.owners(model))
    try:
        yield
    finally:
        backup.restore()


@contextmanager
def keeping_weights(model: nn.Module) -> Iterator[None]:
    """Give `model` its parameters and buffers back when the block ends, whatever it writes."""
    parameters = ParameterBackup(model.parameters())
    try:
        with keeping_buffers(model):
            yield
    finally:
        parameters.restore()


def rebind(owner: object, before: Mapping[str, Any]) -> None:
    """Undo assignments to an object's attributes, given a copy of its `vars`.

    Modes and methods stay, since Thalweg switches them itself. So do layers and parameters.
    """
    now = vars(owner)
    members: Collection[str] = ()
    if isinstance(owner, nn.Module):
        members = {*children(owner).keys(), *torch_compat.own_parameters(owner), "training"}
    for key in {*now, *before}.difference(members):
        if callable(now.get(key)) or callable(before.get(key)):
            continue
        if key in before:
            now[key] = before[key]
        else:
            del now[key]


def refill(container: Any, content: Any) -> None:
    """Give a list, a deque, a dict or a set this content in place."""
    # Emptied only if need be, since Ctrl-C at that moment would leave a module without attributes.
    if list(map(id, container)) != list(map(id, content)):
        container.clear()
    if isinstance(container, dict | set):
        container.update(content)
    elif not container:
        container.extend(content)


def _clones(tensors: list[Tensor]) -> list[Tensor]:
    """Copy tensors with one kernel for each dtype, rather than one for each tensor."""
    groups: dict[object, list[Tensor]] = {}
    for tensor in tensors:
        groups.setdefault((tensor.device, tensor.dtype), []).append(tensor)
    with torch.no_grad():
        copies = {key: iter(foreach.clone(group)) for key, group in groups.items()}
    return [next(copies[tensor.device, tensor.dtype]) for tensor in tensors]


def _has_extra_state(module: nn.Module) -> bool:
    kind = type(module)
    scripted = issubclass(kind, torch.jit.ScriptModule)
    return not scripted and kind.set_extra_state is not nn.Module.set_extra_state


def _hook_keys(parameter: Tensor) -> set[int]:
    return {key for hooks in torch_compat.tensor_hooks(parameter).values() for key in hooks}
