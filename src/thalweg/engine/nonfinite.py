"""Finding where a step went non-finite, by watching a replay of it."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from thalweg.core import torch_compat
from thalweg.core.batches import tensors
from thalweg.core.models import parameters_of, plain_name, unwrap
from thalweg.core.norms import all_finite, gradients_of
from thalweg.engine.forward_snapshot import ForwardSnapshot
from thalweg.engine.strategies.single import SingleDevice
from thalweg.parallel.context import DistContext

Phase = Literal["input", "forward", "loss", "backward"]

_PLACES = {
    "input": "the input batch",
    "forward": "the forward pass",
    "loss": "the loss",
    "backward": "the backward pass",
}


@dataclass(frozen=True)
class Overflow:
    """Where the first non-finite value of a step appeared. `layer` is None outside the model."""

    phase: Phase
    layer: str | None
    batch: int | None = None
    rank: int | None = None

    def __str__(self) -> str:
        place = _PLACES[self.phase] + ("" if self.rank is None else f" of rank {self.rank}")
        return place if self.layer is None else f"{place}, at layer {self.layer!r}"


def explain(
    model: nn.Module,
    strategy: SingleDevice,
    batches: Sequence[Any],
    start: ForwardSnapshot,
    loss: float,
) -> Overflow:
    """Take back a bad step's passes, and replay them under watch to see where they went wrong.

    All ranks replay in step, since their passes may communicate, and come to the same answer.
    """
    # In case the replay stays finite, note what the step itself has left to see.
    evident = from_gradients(model) if math.isfinite(loss) else Overflow("loss", None)
    evident = strategy.ranks.broadcast(evident)
    start.restore_buffers()
    try:
        # Compiled code would not notice the hooks.
        with start.revisited(), torch_compat.eagerly():
            traced = (_trace(strategy, batch, index) for index, batch in enumerate(batches))
            found = next(filter(None, traced), None)
    finally:
        strategy.clear()
    strategy.settle(batches[0])
    return found or (evident if len(batches) > 1 else replace(evident, batch=0))


def _trace(strategy: SingleDevice, batch: Any, index: int) -> Overflow | None:
    watcher = _Watcher()
    # The watcher's hooks come last, and so see each output as the next layer gets it.
    with strategy.computing(), watcher.watching(strategy.model):
        score = strategy.score(batch)
        spoilt_input, counts = not all_finite(tensors(batch)), score.weight > 0
        found = _in_forward(watcher, score.loss, spoilt_input) if counts else None
        if found := _earliest(found, index, strategy.ranks):
            return found
        watcher.claim(score.loss, None)
        strategy.backward(score)
    found = watcher.backward if counts else None
    if spoilt_input and found and found.layer in watcher.fed:
        found = Overflow("input", found.layer)  # a saturating layer hid it on the way in
    return _earliest(found, index, strategy.ranks)


def _in_forward(watcher: "_Watcher", loss: Tensor, spoilt_input: bool) -> Overflow | None:
    if not all_finite(loss):
        layer = watcher.forward
        if spoilt_input and (layer is None or layer in watcher.fed):
            return Overflow("input", layer)
        return Overflow("loss" if layer is None else "forward", layer)
    return None if watcher.statistics is None else Overflow("forward", watcher.statistics)


def _earliest(own: Overflow | None, batch: int, ranks: DistContext) -> Overflow | None:
    """Return what any rank found in the earliest phase: others may have caught it from there."""
    found = [
        replace(overflow, batch=batch, rank=rank if ranks.size > 1 else None)
        for rank, overflow in enumerate(ranks.gather(own))
        if overflow is not None
    ]
    return min(found, key=lambda overflow: [*_PLACES].index(overflow.phase), default=None)


def from_gradients(model: nn.Module) -> Overflow:
    """Blame the last layer whose gradient, or its square, is not finite: backward met it first."""
    for name, parameter in reversed(parameters_of(model).items()):
        if not all_finite(grad.square() for grad in gradients_of([parameter])):
            return Overflow("backward", name.rpartition(".")[0] or type(unwrap(model)).__name__)
    return Overflow("backward", None)


def running_statistics(module: nn.Module) -> list[Tensor]:
    """Return the statistics of a normalisation layer, which can overflow under a finite loss."""
    if isinstance(module, torch_compat.NormWithStatistics) and module.running_var is not None:
        return [module.running_var]
    return []


class _Watcher:
    """Remembers the first layer to put out a non-finite value, in each direction.

    Attributes:
        fed: The layers that were given non-finite values which no layer had made.
    """

    def __init__(self) -> None:
        self.forward: str | None = None
        self.statistics: str | None = None
        self.backward: Overflow | None = None
        self.fed: set[str] = set()
        self._running: list[tuple[str | None, bool]] = [(None, True)]  # and if its input is bad
        self._owners: dict[Any, str | None] = {}
        self._hooks = ExitStack()

    @contextmanager
    def watching(self, model: nn.Module) -> Iterator[None]:
        model = unwrap(model)
        with self._hooks as hooks:
            for name, module in model.named_modules():
                if isinstance(module, torch.jit.ScriptModule):
                    continue  # it takes no hooks, so its parent answers for it
                layer = plain_name(name) or type(model).__name__
                enter = partial(self._enter, layer)
                hooks.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(partial(self._leave, layer)))
            yield

    def claim(self, values: Any, layer: str | None) -> None:
        """Give `layer` the autograd nodes behind `values` that no layer has yet.

        Hooks on nodes, unlike those on modules, work with in-place operations.
        """
        nodes = [tensor.grad_fn for tensor in tensors(values)]
        while nodes:
            node = nodes.pop()
            if node is not None and node not in self._owners:
                self._owners[node] = layer
                self._hooks.enter_context(node.register_hook(partial(self._check, node)))
                nodes += (earlier for earlier, _ in node.next_functions)

    def _enter(self, layer: str, module: nn.Module, *inputs: Any) -> None:
        (parent, parent_spoilt), spoilt = self._running[-1], not all_finite(tensors(inputs))
        self.claim(inputs, parent)
        self._running.append((layer, spoilt))
        if spoilt and self.forward is None:
            if parent_spoilt:
                self.fed.add(layer)
            else:
                self.forward = parent  # its own code made them, between two of its layers

    def _leave(self, layer: str, module: nn.Module, inputs: Any, output: Any) -> None:
        _, spoilt = self._running.pop()
        self.claim(output, layer)
        if not all_finite(tensors(output)):
            self.forward = self.forward or layer
        elif spoilt:
            self.forward = None  # they did no harm, as with the -inf of a mask
        if self.statistics is None and not all_finite(running_statistics(module)):
            self.statistics = layer

    def _check(self, node: Any, produced: Any, received: Any) -> None:
        if self.backward is not None or all_finite(tensors(produced)):
            return
        # A scaled gradient overflows as it is cast down, on its way into the layer before.
        while node.name().startswith("ToCopy"):
            node = node.next_functions[0][0]
        self.backward = Overflow("backward", self._owners.get(node))
