"""The model and the loss under `torch.compile`, such that a resumed run has the same bits."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import is_dataclass
from types import FunctionType
from typing import Any

import torch

from thalweg.core import torch_compat
from thalweg.core.batches import tensors
from thalweg.core.notices import logger
from thalweg.core.objective import Objective
from thalweg.engine.change_detection import Contents
from thalweg.engine.state import Restore


class _Intercepted(BaseException):
    """Carries the compiled graph and its inputs out of a call, in place of running it."""


class _Declined(BaseException):
    """Says why the loss is not compiled. Torch would wrap an `Exception` in one of its own."""


class LossCompiler:
    """Compiles for the shapes of the first batch, and leaves steps with other shapes to eager mode.

    Compiled and eager kernels round differently, and so do kernels for fixed and variable shapes.
    Which of them a step gets must therefore follow from its batches alone, and not from the shapes
    that this process has seen.

    Attributes:
        on_switch: Called if a run has both compiled and fallen back, in this process or another.
    """

    def __init__(self, objective: Objective) -> None:
        self._objective = objective
        self.on_switch: Callable[[], None] = lambda: None
        self._shapes: list[str] | None = None
        self._compiled: Callable[..., Any] | None = None
        self._has_run = self._has_failed = self._has_met_other_shapes = False
        self._failed_earlier = False
        # A list, to share it with the compiled code, which torch's caches keep.
        self._intercepting: list[bool] = []

    def expect(self, batch: Any) -> None:
        """Compile for this batch's shapes, unless they are settled."""
        self._shapes = self._shapes or _shapes_of(batch)

    def give_up(self, reason: str) -> None:
        """Say why, and run in eager mode from now on."""
        logger.warning(f"compile=True falls back to eager mode, since {reason}.")
        self._has_failed = True
        if self._has_run:
            self.on_switch()

    @contextmanager
    def applied(self, batches: Sequence[Any]) -> Iterator[bool]:
        """Have the objective run compiled if these batches allow it, and yield whether they do."""
        self.expect(batches[0])
        if self._has_failed or not all(map(self._fits, batches)):
            yield False
            return
        eager, self._objective.invoke = self._objective.invoke, self._invoke
        try:
            yield True
        finally:
            self._objective.invoke = eager

    def intercept(self, forward: Callable[[], object]) -> tuple[object, Sequence[Any]] | None:
        """Return the graph that `forward` would run, and its inputs, but run nothing.

        Torch's guards choose the graph, so it differs if any Python value that the loss reads does.
        Call this within `applied`. None means that the loss cannot be compiled.
        """
        self._intercepting.append(True)
        try:
            forward()
        except _Intercepted as call:
            return call.args or None
        finally:
            self._intercepting.clear()
        return None

    def state_dict(self) -> dict[str, Any]:
        return {"shapes": self._shapes, "has_run": self._has_run, "has_failed": self._has_failed}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        # The trial pass's shapes win, since another number of ranks splits batches differently.
        self._shapes = self._shapes or state["shapes"]
        self._has_run, self._failed_earlier = state["has_run"], state["has_failed"]

    def restart_point(self) -> Restore:
        """Forget later fallbacks, and the graphs that count towards torch's limit."""
        return Contents([vars(self)]).restore

    def _fits(self, batch: Any) -> bool:
        if (shapes := _shapes_of(batch)) != self._shapes and not self._has_met_other_shapes:
            self._has_met_other_shapes = True
            logger.info(
                f"compile=True is for batches of the first one's shapes, {self._shapes}. Others, "
                f"such as {shapes}, run in eager mode. If many do, pad them to one shape."
            )
        return shapes == self._shapes

    def _invoke(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self._has_failed:
            self._compiled = self._compiled or _compile(self._intercepting)
            try:
                with torch_compat.compiling_like_eager():
                    result = self._compiled(function, args, kwargs)
            except _Declined as reason:
                self.give_up(str(reason))
            except Exception as error:
                if not torch_compat.is_compiler_error(error):
                    raise
                self.give_up(_reason(error))
            else:
                self._has_run = True
                if self._failed_earlier:
                    self.on_switch()
                return result
        if self._intercepting:
            raise _Intercepted
        return function(*args, **kwargs)


def _compile(intercepting: list[bool]) -> Callable[..., Any]:
    def backend(graph: torch.fx.GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
        if torch_compat.draws_from_python(graph):  # torch 2.13 reads these as the wrong dtype
            raise _Declined("the loss draws from Python's random. Draw from torch instead")
        compiled = torch_compat.inductor(graph, example_inputs)

        def run(*inputs: Any) -> Any:
            if intercepting:
                raise _Intercepted(compiled, inputs)
            return compiled(*inputs)

        return run

    # Torch limits the compilations of each code object, which the jobs of a sweep must not share.
    call = FunctionType(_call.__code__.replace(), _call.__globals__)
    return torch.compile(call, backend=backend, fullgraph=True, dynamic=False)


def _call(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not torch.compiler.is_compiling():  # torch would raise too, but only after the call
        raise _Declined("torch.compile is switched off")
    result = function(*args, **kwargs)
    if not isinstance(result, Mapping):
        return result
    # The backward pass would send zeros through the other outputs, and 0 times inf is NaN.
    result = result if is_dataclass(result) else dict(result)
    for name, value in [*result.items()]:
        if name != "loss" and isinstance(value, torch.Tensor):
            result[name] = value.detach()
    return result


def _shapes_of(batch: Any) -> list[str]:
    return [f"{str(t.dtype).removeprefix('torch.')}{list(t.shape)}" for t in tensors(batch)]


def _reason(error: Exception) -> str:
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    what = "the loss has a graph break"
    if not torch_compat.is_graph_break(error):
        what = f"torch.compile raised {type(error).__name__}"
    return f"{what}: {'. '.join(line.rstrip('.') for line in lines[:2])}"
