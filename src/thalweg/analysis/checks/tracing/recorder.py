"""Recording a pass of the loss, by watching each function of torch that it calls."""

import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from thalweg.analysis.checks.tracing import operations
from thalweg.analysis.checks.tracing.graph import Call, Entry, Line, Trace, Value
from thalweg.core import models
from thalweg.core.batches import clone, map_leaves, tensors, to_device
from thalweg.core.fingerprint.origin import is_library_file
from thalweg.core.seeding import torch_state
from thalweg.core.torch_compat import is_in_custom_function, write_count
from thalweg.engine.strategies.single import parameters_behind


def record(
    model: nn.Module, loss: Callable[[Any], Tensor], batch: Any, by: Collection[int] = ()
) -> Trace:
    """Call `loss` on a copy of the batch, and return what it did.

    Args:
        by: The places of the batch's tensors by which the pass is to be differentiable.
    """
    batch = to_device(batch, models.device_of(model))
    originals = [*tensors(batch)]
    leaves = {
        id(tensor): tensor.detach().requires_grad_()
        for place, tensor in enumerate(originals)
        if place in by and tensor.is_floating_point() and tensor.layout is torch.strided
    }
    own = clone(map_leaves(lambda leaf: leaves.get(id(leaf), leaf), batch))
    recorder = _Recorder(model, frozenset(by), sys._getframe())
    for place, (original, tensor) in enumerate(zip(originals, tensors(own), strict=True)):
        value = recorder.add(tensor, places=frozenset([place]))
        if id(original) in leaves:
            recorder.entries.append(Entry(value, leaves[id(original)]))
    with ExitStack() as stack:
        if not isinstance(model, torch.jit.ScriptModule):  # which takes no hooks
            stack.enter_context(model.register_forward_hook(recorder.note_returned))
        with recorder:
            result = loss(own)
    value = recorder.value_of(result)
    return Trace(recorder.calls, result, value, originals, recorder.returned, recorder.entries)


class _Recorder(TorchFunctionMode):
    def __init__(self, model: nn.Module, by: frozenset[int], base: FrameType) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.entries: list[Entry] = []
        self.returned: set[Value] | None = None
        self._parameters = set(model.parameters())
        self._by, self._base, self._device = by, base, models.device_of(model)
        self._modules = {id(module) for module in model.modules()}
        self._values = WeakIdKeyDictionary()

    def add(self, tensor: Tensor, **facts: Any) -> Value:
        """Note a tensor that is new, or has just been written."""
        shape = torch.Size() if tensor.is_nested else tensor.shape
        value = self._values[tensor] = Value(shape, tensor.dtype, **facts)
        if self._by and value.places and tensor.grad_fn is not None:
            value.edge = get_gradient_edge(tensor)
        return value

    def note_returned(self, model: nn.Module, arguments: Any, result: Any) -> None:
        """Be the model's forward hook."""
        known = (self._values.get(tensor) for tensor in tensors(result))
        self.returned = {*(self.returned or ()), *filter(None, known)}

    def value_of(self, tensor: Tensor) -> Value:
        """Return what is known of a tensor, which may come from outside the pass."""
        if (known := self._values.get(tensor)) is not None:
            return known  # type: ignore[no-any-return]
        if isinstance(tensor, nn.Parameter) or tensor.requires_grad:
            if tensor.is_leaf:
                return self.add(tensor, leaf=tensor, is_learnt=True)
            # One that was computed from a parameter before the pass, as by `.to(device)`.
            if len(behind := parameters_behind(tensor)) == 1 and not behind & self._parameters:
                return self.add(tensor, leaf=behind.pop(), is_learnt=True)
            # It is the result of code that cannot be watched, such as TorchScript or NumPy.
            places = frozenset(p for call in self.calls for v in call.inputs for p in v.places)
            return self.add(tensor, places=places, is_learnt=True, is_hidden=True)
        return self.add(tensor)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = operations.name_of(func), kwargs or {}
        given = [*tensors((args, kwargs))]
        counts, streams = [*map(_writes_to, given)], torch_state(self._device)
        result = func(*args, **kwargs)

        written = [t for t, count in zip(given, counts, strict=True) if _writes_to(t) != count]
        made = [t for t in tensors(result) if not any(t is old for old in given)]
        is_export = name in operations.EXPORTS and not isinstance(result, Tensor)
        if not (made or written or is_export):
            return result
        operands = given[operations.operands_read(name, len(given))]
        name = f"{name}imum" if name in ("max", "min") and operands[1:] else name
        inputs = [*map(self.value_of, operands)]
        if is_entry := made and made[0] is result and self._is_entry(inputs, result):
            leaf = result.detach().requires_grad_()
            made = [result := leaf.clone()]  # which the model may change in place
        outputs, now = made + written, torch_state(self._device)
        line, module = self._place()
        call = Call(
            name=name,
            function=func,
            args=args,
            kwargs=kwargs,
            result=result,
            operands=operands,
            inputs=inputs,
            line=line,
            module=module,
            is_layer=_is_layer(name, inputs),
            draws="generator" in kwargs or not all(streams[k].equal(now[k]) for k in now),
            cuts_gradient=any(t.requires_grad for t in operands)
            and not any(t.requires_grad for t in outputs),
            is_under_no_grad=not (torch.is_grad_enabled() or is_in_custom_function()),
        )
        self._link(call, outputs)
        if is_entry:
            self.entries.append(Entry(call.outputs[0], leaf))
        return result

    def _link(self, call: Call, outputs: list[Tensor]) -> None:
        inputs = call.inputs
        facts = {
            "places": frozenset().union(*(value.places for value in inputs)),
            "is_learnt": any(value.is_learnt for value in inputs),
            "is_hidden": call.is_layer or any(value.is_hidden for value in inputs),
            "is_random": call.draws or any(value.is_random for value in inputs),
        }
        # A parameter that is written, as by a constraint or its initialisation, is still one.
        fresh = [tensor for tensor in outputs if not isinstance(tensor, nn.Parameter)]
        call.outputs = [self.add(tensor, call=call, **facts) for tensor in fresh]
        for value in inputs:
            value.uses.append(call)
        self.calls.append(call)
        if call.is_layer:
            _mark_inner(inputs)

    def _is_entry(self, inputs: list[Value], result: Tensor) -> bool:
        """Tell the call that turns integers of the batch, such as tokens, into floats."""
        of_batch = [value for value in inputs if value.places]
        return (
            result.is_floating_point()
            and not any(value.dtype.is_floating_point for value in of_batch)
            and any(v.is_data and v.places & self._by and v.dtype != torch.bool for v in of_batch)
        )

    def _frames(self) -> Iterator[FrameType]:
        """Yield the stack frames of the pass, the innermost first."""
        frame = sys._getframe().f_back
        while frame and frame is not self._base:
            yield frame
            frame = frame.f_back

    def _place(self) -> tuple[Line | None, nn.Module | None]:
        line = module = None
        for frame in self._frames():
            code = frame.f_code
            if line is None and not is_library_file(code.co_filename):
                line = Line(code.co_filename, frame.f_lineno)
            if module is None and code.co_varnames[:1] == ("self",):
                owner = frame.f_locals.get("self")
                module = owner if id(owner) in self._modules else None
            if line and module is not None:
                break
        return line, module


def _is_layer(name: str, inputs: list[Value]) -> bool:
    least = 1 if name in ("matmul", "mv", "linear") else 2
    if not any(value.is_weight and len(value.shape) >= least for value in inputs):
        return False
    if name in operations.LOOKUPS:
        return any(value.places or value.is_random for value in inputs if not value.is_weight)
    is_other = name in operations.REARRANGEMENTS or name == "setitem" or "norm" in name
    is_applied = any(value.places or value.is_hidden or value.is_random for value in inputs)
    return is_applied and not (is_other or operations.is_pointwise(name))


def _mark_inner(inputs: list[Value]) -> None:
    waiting = list(inputs)
    while waiting:
        value = waiting.pop()
        if (call := value.call) and not call.is_inner:
            call.is_inner = True
            waiting += call.inputs
            takes_raw = call.is_first_layer or (
                call.name == "cat" and any(v.is_data for v in call.inputs)
            )
            if value.is_learnt and not takes_raw:
                call.release()


def _writes_to(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else write_count(tensor)
