"""Finding where a step went non-finite, by replaying it with hooks on every layer."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from thalweg.core import torch_compat
from thalweg.core.batches import tensors
from thalweg.core.models import parameters_of, plain_name, unwrap
from thalweg.core.norms import all_finite, gradients_of
from thalweg.engine.result import PHASES, Overflow
from thalweg.engine.state import ForwardSnapshot
from thalweg.engine.strategies.base import Strategy
from thalweg.parallel.context import DistContext


def explain(
    model: nn.Module,
    strategy: Strategy,
    batches: Sequence[Any],
    start: ForwardSnapshot,
    loss: float,
) -> Overflow:
    """Undo a bad step's passes, and replay them to find the first non-finite value.

    All ranks replay in step, since their passes may communicate, and come to the same answer.
    """
    # In case the replay stays finite, blame what the step's own loss and gradients show.
    fallback = from_gradients(model) if math.isfinite(loss) else Overflow("loss", None)
    fallback = strategy.ranks.broadcast(fallback)
    start.restore()
    try:
        # Compiled code would not notice the hooks.
        with start.revisited(), torch_compat.eagerly():
            traced = (_trace(strategy, batch, index) for index, batch in enumerate(batches))
            found = next(filter(None, traced), None)
    finally:
        strategy.zero_grad()
    strategy.discard(batches[0])
    return found or (fallback if len(batches) > 1 else replace(fallback, batch=0))


def _trace(strategy: Strategy, batch: Any, index: int) -> Overflow | None:
    tracer = _LayerTracer()
    # The tracer's hooks come last, and so see each output as the next layer gets it.
    with strategy.computing(), tracer.attached(strategy.model):
        score = strategy.forward(batch)
        bad_input, counts = not all_finite(tensors(batch)), score.weight > 0
        found = _in_forward(tracer, score.loss, bad_input) if counts else None
        if found := _earliest(found, index, strategy.ranks):
            return found
        tracer.claim(score.loss, None)
        strategy.backward(score)
    found = tracer.backward if counts else None
    if bad_input and found and found.layer in tracer.fed:
        found = Overflow("input", found.layer)  # a saturating layer hid it on the way in
    return _earliest(found, index, strategy.ranks)


def _in_forward(tracer: "_LayerTracer", loss: Tensor, bad_input: bool) -> Overflow | None:
    if not all_finite(loss):
        layer = tracer.forward
        if bad_input and (layer is None or layer in tracer.fed):
            return Overflow("input", layer)
        return Overflow("loss" if layer is None else "forward", layer)
    return None if tracer.statistics is None else Overflow("forward", tracer.statistics)


def _earliest(own: Overflow | None, batch: int, ranks: DistContext) -> Overflow | None:
    """Return what any rank found in the earliest phase: others may have caught it from there."""
    found = [
        replace(overflow, batch=batch, rank=rank if ranks.size > 1 else None)
        for rank, overflow in enumerate(ranks.gather(own))
        if overflow is not None
    ]
    return min(found, key=lambda overflow: [*PHASES].index(overflow.phase), default=None)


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


class _LayerTracer:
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
    def attached(self, model: nn.Module) -> Iterator[None]:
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
        (parent, parent_got_bad), got_bad = self._running[-1], not all_finite(tensors(inputs))
        self.claim(inputs, parent)
        self._running.append((layer, got_bad))
        if got_bad and self.forward is None:
            if parent_got_bad:
                self.fed.add(layer)
            else:
                self.forward = parent  # its own code made them, between two of its layers

    def _leave(self, layer: str, module: nn.Module, inputs: Any, output: Any) -> None:
        _, got_bad = self._running.pop()
        self.claim(output, layer)
        if not all_finite(tensors(output)):
            self.forward = self.forward or layer
        elif got_bad:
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
