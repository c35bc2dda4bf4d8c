"""Switching the modes of a model whose `train()` does more than set flags, and undoing that.

An adapter may add itself into a frozen weight in `train(False)`, and subtract itself in
`train(True)`. That is only right if its weights are written in training mode, and it rounds.
"""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from thalweg.core import models
from thalweg.core.seeding import RNGState

_CONTAINERS = (dict, OrderedDict, defaultdict, list, set, deque)
# Their `train()` leaves the weights alone, which spares most models a copy of them.
_PLAIN_SWITCHES = ("torch.", "transformers.modeling_utils")


class ModelBackup:
    """A copy of a model's modes, parameters and buffers, and of what its attributes refer to."""

    def __init__(self, model: nn.Module) -> None:
        self._modes = [(module, module.training) for module in model.modules()]
        tables = [vars(module) for module in model.modules()]
        within = [one for table in tables for one in table.values() if type(one) in _CONTAINERS]
        self._containers: list[tuple[Any, Any]] = [(one, one.copy()) for one in tables + within]
        self._parameters = [(p, p.data, p.detach().clone()) for p in model.parameters()]
        self._buffers = models.BufferBackup(models.BufferBackup.owners(model))

    def restore(self) -> None:
        """Put all of it back. This may be done any number of times."""
        try:
            # Through `train()`, which also reaches state that lies deeper than the attributes.
            for module, mode in self._modes:  # parents first, since each call reaches the children
                if module.training != mode:
                    _switch(module, mode)
        finally:
            for container, content in self._containers:
                models.refill(container, content)
            for parameter, memory, value in self._parameters:
                parameter.data = memory.copy_(value)
            self._buffers.restore()


def overriding(model: nn.Module) -> list[nn.Module]:
    """Return the modules that have a `train()` or an `eval()` of their own."""

    def is_plain(method: object) -> bool:
        return (getattr(method, "__module__", None) or "").startswith(_PLAIN_SWITCHES)

    return [m for m in model.modules() if not (is_plain(m.train) and is_plain(m.eval))]


@contextmanager
def undoing_switches(model: nn.Module) -> Iterator[None]:
    """Undo to the bit what the model's own `train()` and `eval()` do within the block."""
    if not overriding(model):
        yield
        return
    backup, rng = ModelBackup(model), RNGState(models.device_of(model))
    try:
        with rng.preserved():
            yield
    finally:
        with rng.preserved():
            backup.restore()


@contextmanager
def unmerged(model: nn.Module) -> Iterator[None]:
    """Have the weights as training sees them for the length of the block, whatever the mode."""
    with undoing_switches(model):
        if overriding(model):
            _switch(model, True)
        yield


def _switch(module: nn.Module, mode: bool) -> None:
    try:
        module.train(mode)
    except (AssertionError, RuntimeError, ValueError):
        # A model that is only for inference may refuse training mode, and has no other weights.
        module.train(False)
