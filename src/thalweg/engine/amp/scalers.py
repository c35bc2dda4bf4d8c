"""Loss scaling, which lifts small gradients into the range of float16."""

import ctypes
import math
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

from torch import Tensor
from torch.optim import Optimizer

from thalweg.core.checks import check_int, check_nonnegative, check_positive
from thalweg.core.models import optimized_by
from thalweg.core.norms import all_finite, gradients_of, widened
from thalweg.core.torch_compat import foreach
from thalweg.engine.clipping import Clip, as_clip

Tensors = TypeVar("Tensors", Tensor, tuple[Tensor, ...])


class Scaler:
    """The scaler that does nothing, and the base of all others.

    A scaler of your own overrides `get_scale`, `update` and the two state methods.

    Example:
        >>> import torch
        >>> weight, scaler = torch.ones((), requires_grad=True), StaticScaler(128)
        >>> scaler.scale(weight / 2).backward()
        >>> scaler.step(torch.optim.SGD([weight], lr=1)), weight.item()
        (True, 0.5)
    """

    _unscaled = False  # since the last `scale`

    def get_scale(self) -> float:
        """Return the present scale."""
        return 1.0

    def is_enabled(self) -> bool:
        """Tell whether this scaler ever scales."""
        return type(self) is not Scaler

    def marking(self) -> AbstractContextManager[object]:
        """Return the context for the forward pass. Only a `GroupScaler` needs it."""
        return nullcontext()

    def scale(self, values: Tensors) -> Tensors:
        """Multiply a tensor, or a tuple of them, by the scale, in float32 or wider."""
        self._unscaled = False
        return _times(values, self.get_scale())

    def unscale(self, values: Tensors) -> Tensors:
        """Divide a tensor, or a tuple of them, by the scale."""
        return _times(values, 1 / self.get_scale())

    def unscale_(self, parameters: Iterable[Tensor]) -> None:
        """Divide the parameters' gradients by the scale, in place. `step` will not do so again."""
        self._unscaled = True
        if self.get_scale() != 1 and (grads := gradients_of(parameters)):
            foreach.mul_(grads, 1 / self.get_scale())

    def update(self, finite: bool) -> None:
        """Adjust the scale after a step."""

    def step(self, optimizer: Optimizer, *, clip: float | Clip | None = None) -> bool:
        """Unscale, test, clip, update the weights and adjust the scale. False means skipped."""
        parameters = optimized_by(optimizer)
        clipper = as_clip(clip)
        if not self._unscaled:
            self.unscale_(parameters)
        self._unscaled = False
        if finite := all_finite(gradients_of(parameters)):
            if clipper is not None:
                clipper(parameters)
            optimizer.step()
        self.update(finite)
        return finite

    def state_dict(self) -> dict[str, Any]:
        """Return what `update` changes."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from a `state_dict`."""


class StaticScaler(Scaler):
    """A scale that never changes. It must be at least `floor`."""

    def __init__(self, scale: float = 128.0, *, floor: float = 1.0) -> None:
        self._floor = float32(check_positive("floor", floor))
        self._scale = checked_scale(scale, self._floor)

    def get_scale(self) -> float:
        return self._scale


class DynamicScaler(StaticScaler):
    """A scale that falls by `factor` at an overflow, and rises after `window` finite steps."""

    def __init__(
        self, scale: float = 2.0**24, *, factor: float = 2.0, window: int = 2000, floor: float = 1.0
    ) -> None:
        super().__init__(scale, floor=floor)
        self._factor = check_nonnegative("factor", factor)
        if self._factor <= 1:
            raise ValueError(f"factor must be above 1, got {factor!r}. For 1, use a static scaler.")
        self._window = check_int("window", window, least=1)
        self._streak = 0

    def update(self, finite: bool) -> None:
        self._streak = (self._streak + 1) % self._window if finite else 0
        if not finite:
            self._scale = max(float32(self._scale / self._factor), self._floor)
        elif self._streak == 0:
            self._scale = grown(self._scale, self._factor)

    def state_dict(self) -> dict[str, Any]:
        return {"scale": self._scale, "streak": self._streak}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._scale, self._streak = state["scale"], state["streak"]


def steps_at_this_scale(scaler: Scaler) -> float:
    """Return how many finite steps are certain to leave the scale as it is."""
    if type(scaler) is DynamicScaler:
        # A streak that was loaded from a run with a longer window may exceed this one.
        return scaler._window - scaler._streak % scaler._window - 1
    return math.inf if type(scaler) in (Scaler, StaticScaler) else 0


def checked_scale(scale: object, floor: float) -> float:
    """Return `scale` as a float32 that is finite and at least `floor`."""
    rounded = float32(check_positive("scale", scale))
    if not 0 < floor <= rounded < math.inf:
        raise ValueError(
            f"scale must be finite in float32 and at least floor={floor:g}, got {scale!r}."
        )
    return rounded


def grown(scale: float, factor: float) -> float:
    """Return the product, unless float32 cannot hold it."""
    product = float32(scale * factor)
    return product if product < math.inf else scale


def float32(value: float) -> float:
    """Round to the nearest float32."""
    return ctypes.c_float(value).value


def _times(values: Tensors, factor: float) -> Tensors:
    if isinstance(values, Tensor):
        return values if factor == 1 else widened(values) * factor
    return tuple(_times(tensor, factor) for tensor in values)
