"""Computing some layers' activations again in the backward pass, in place of keeping them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from thalweg.core import models
from thalweg.core.backups import BufferBackup
from thalweg.core.patching import replacing_method
from thalweg.core.seeding import RNGState
from thalweg.engine.attributes import Attributes
from thalweg.engine.change_detection import Contents, items_of
from thalweg.engine.state import Restore, in_turn
from thalweg.optim.patterns import matching

_DEEPEST = 6  # levels of a layer's arguments that are backed up: enough for a key-value cache


class ActivationCheckpointing:
    """Puts torch's `checkpoint` around the outermost layers that match, during a pass only.

    Args:
        rng: All the streams that the model can draw from.
    """

    def __init__(self, model: nn.Module, patterns: Sequence[str], rng: RNGState) -> None:
        self._layers = [_Layer(module, rng) for module in _outermost(model, patterns)]

    def applied(self) -> AbstractContextManager[None]:
        """Enclose a batch's forward and backward pass."""
        forwards = {
            layer.module: partial(layer.checkpointed, layer.module.forward)
            for layer in self._layers
        }
        return replacing_method("forward", forwards)


class _Layer:
    """Makes a layer's second pass start where its first did, and leave no trace.

    Under `checkpoint` alone, BatchNorm would count a batch twice, and a cache would grow twice.
    """

    def __init__(self, module: nn.Module, rng: RNGState) -> None:
        self.module, self._rng = module, rng
        self._owners = BufferBackup.owners(module)
        self._attributes = Attributes(module, {}, nn.ModuleList())

    def checkpointed(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        if torch.compiler.is_compiling():  # the compiler repeats no side effect
            return checkpoint(forward, *args, use_reentrant=False, **kwargs)
        restore_start, has_run = self._backup((args, kwargs)), False

        def run(*inputs: Any) -> Any:
            nonlocal has_run
            if not has_run:
                has_run = True
                return forward(*inputs, **kwargs)
            restore_present = self._backup((inputs, kwargs))
            restore_start()
            try:
                return forward(*inputs, **kwargs)
            finally:
                restore_present()

        return checkpoint(run, *args, use_reentrant=False)

    def _backup(self, arguments: Any) -> Restore:
        return in_turn(
            [
                BufferBackup(self._owners).restore,
                self._attributes.deep_backup(with_tensors=True),
                Contents(_containers_in(arguments, _DEEPEST)).restore,
                partial(self._rng.load_state_dict, self._rng.state_dict()),
            ]
        )


def _outermost(model: nn.Module, patterns: Sequence[str]) -> list[nn.Module]:
    """Return the layers that match and lie in no other. A `ModuleList` stands for its entries."""
    root = models.unwrap(model)
    named = {models.plain_name(n): m for n, m in root.named_modules(remove_duplicate=False) if n}
    matched = set(matching(named, patterns, "activation_checkpointing", "layer"))

    def within(parent: nn.Module, is_matched: bool) -> Iterator[nn.Module]:
        for child in parent.children():
            is_wanted = is_matched or child in matched
            if is_wanted and type(child).forward is not nn.Module.forward:
                yield child
            else:
                yield from within(child, is_wanted)

    return [*dict.fromkeys(within(root, False))]


def _containers_in(value: Any, depth: int) -> Iterator[Any]:
    if isinstance(value, Tensor) or callable(value) or not depth:
        return
    container = value if isinstance(value, list | tuple | dict) else getattr(value, "__dict__", ())
    yield container
    for item in items_of(container):
        yield from _containers_in(item, depth - 1)
