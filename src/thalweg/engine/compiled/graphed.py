"""The guarded step, captured once and then replayed as one graph of kernels."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from thalweg.core import models
from thalweg.core.batches import leaves, map_leaves, tensors
from thalweg.core.notices import logger
from thalweg.engine.amp.scalers import DynamicScaler, Scaler, StaticScaler
from thalweg.engine.compiled.cuda_graph import CudaRecorder
from thalweg.engine.compiled.loss import LossCompiler
from thalweg.engine.step import StepTensors
from thalweg.engine.strategies.base import Components, Strategy

RECORDERS = {"cuda": CudaRecorder}

_WARM_UPS = 3
_MOST_CHANGES = 50  # in a row, which is more than a loss scale needs to find its limit

Guarded = Callable[[Sequence[Any], Tensor], StepTensors]


class _NotGraphableError(Exception):
    """Says why a replay might not do what the step does."""


class GraphedStep:
    """Replays the step while all that a graph has baked in stays the same, and else runs it.

    Both ways give the same bits, so it does not matter at which step a process has started.
    """

    def __init__(self, strategy: Strategy, components: Components, compiler: LossCompiler) -> None:
        self._strategy, self._compiler = strategy, compiler
        self._optimizers, self._scaler = components.optimizers, components.scaler
        self._device = models.device_of(strategy.model)
        self._recorder = RECORDERS[self._device.type](self._device)
        self._lr = torch.zeros((), dtype=torch.float32, device=self._device)
        self._inputs: list[Tensor] = []
        self._baked: list[Any] = []
        self._repeats = self._changes = 0
        self._replay: Callable[[], StepTensors] | None = None
        self._is_off = False

    def __call__(self, guarded: Guarded, batches: Sequence[Any], lr: float) -> StepTensors:
        """Make `guarded(batches, lr)`, within the compiler's `applied`."""
        self._lr.fill_(lr)
        try:
            return self._step(guarded, batches)
        finally:
            self._optimizers.set_lr(lr)

    def _step(self, guarded: Guarded, batches: Sequence[Any]) -> StepTensors:
        if self._is_off:
            return guarded(batches, self._lr)
        try:
            batches = self._in_fixed_memory(batches)
            step = partial(guarded, batches, self._lr)
            self._note(self._baked_into_a_graph(batches))
            if self._repeats >= _WARM_UPS and self._replay is None:
                self._replay = self._capture(step)
        except _NotGraphableError as reason:
            logger.info(f"The step is not replayed as a CUDA graph, since {reason}.")
            self._is_off, self._replay, self._inputs = True, None, []
            return guarded(batches, self._lr)
        return self._replay() if self._replay else self._recorder.warm_up(step)

    def _in_fixed_memory(self, batches: Sequence[Any]) -> list[Any]:
        self._inputs = self._inputs or [
            torch.empty_like(tensor, device=self._device) for tensor in tensors(batches)
        ]
        slots = iter(self._inputs)

        def copied(leaf: Any) -> Any:
            if isinstance(leaf, str | int | float | None):
                return leaf
            if type(leaf) is not Tensor or leaf.layout is not torch.strided or leaf.requires_grad:
                raise _NotGraphableError(f"a batch's {type(leaf).__name__} is not a plain tensor")
            return next(slots).copy_(leaf, non_blocking=True)

        return [map_leaves(copied, batch) for batch in batches]

    def _baked_into_a_graph(self, batches: Sequence[Any]) -> list[Any]:
        """List the kernels, addresses and numbers that a graph captured now would keep using."""
        if type(self._scaler) not in (Scaler, StaticScaler, DynamicScaler):
            raise _NotGraphableError("a replay would not call the loss scaler's own code")
        if any(map(models.gradient_hooks, self._optimizers.parameters)):
            raise _NotGraphableError("a replay would not call the hooks on gradients")
        used: list[Any] = [*self._optimizers.parameters, *self._optimizers.moments()]
        used += [leaf for leaf in leaves(batches) if isinstance(leaf, int | float)]
        for batch in batches:
            with self._strategy.computing():
                call = self._compiler.intercept(partial(self._strategy.forward, batch))
            if call is None:
                raise _NotGraphableError("the loss is not compiled")
            used += [call[0], *call[1]]
        self._require_on_device(used)
        addresses = [value.data_ptr() if isinstance(value, Tensor) else value for value in used]
        return [self._scaler.get_scale(), self._optimizers.settings(), *addresses]

    def _note(self, baked: list[Any]) -> None:
        if baked == self._baked:
            self._repeats, self._changes = self._repeats + 1, 0
            return
        self._baked, self._replay, self._repeats = baked, None, 0
        self._changes += 1
        if self._changes > _MOST_CHANGES:
            raise _NotGraphableError("the loss gets new tensors or other numbers at every step")

    def _capture(self, step: Callable[[], StepTensors]) -> Callable[[], StepTensors]:
        host_rng = torch.get_rng_state()
        try:
            with self._optimizers.capturable():
                replay_kernels, outputs = self._recorder.capture(step)
            if not torch.equal(host_rng, torch.get_rng_state()):
                raise _NotGraphableError("the loss draws random numbers on the host")
        except RuntimeError as error:
            cause = str(error).partition("\n")[0].rstrip(".")
            raise _NotGraphableError(f"its capture failed: {cause}") from error
        finally:
            torch.set_rng_state(host_rng)  # the step is still to be made
        self._require_on_device([*leaves(outputs)])
        grads = [(parameter, parameter.grad) for parameter in self._optimizers.parameters]

        def replay() -> StepTensors:
            replay_kernels()
            for parameter, grad in grads:  # a step in between may have replaced them
                parameter.grad = grad
            return outputs

        return replay

    def _require_on_device(self, values: list[Any]) -> None:
        if any(isinstance(value, Tensor) and value.device != self._device for value in values):
            raise _NotGraphableError(
                f"the loss uses or returns a value that is not on {self._device}"
            )
