"""A loss scale for each stretch of a network, for gradients that no single scale can carry."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from thalweg.core import models
from thalweg.core.batches import map_leaves, tensors
from thalweg.core.checks import check_positive, unknown
from thalweg.core.norms import gradients_of, widened
from thalweg.core.torch_compat import foreach
from thalweg.engine.amp.scalers import Scaler, Tensors, checked_scale, float32, grown

_SCALE = 2.0**16
_GROWTH = 2 ** (1 / 1000)


class GroupScaler(Scaler):
    """Rescales the gradient as it passes from one group of layers to the one before.

    Run the forward pass within `marking()`. The loss itself is not scaled: `scale(loss)` only
    checks that no gradient goes around a group's edge. After each step, a group's scale falls by
    √2 if its gradient overflowed, and otherwise grows so as to double in 1,000 steps.

    Args:
        groups: Names of submodules in forward order, which hold each parameter exactly once.
        scale: The initial scale of all groups, or one for each.

    Attributes:
        scales: The present scale of each group.

    Example:
        >>> model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
        >>> scaler = GroupScaler(model, groups=["0", "1"], scale=[1024, 8])
        >>> with scaler.marking():
        ...     loss = model(torch.ones(2)).sum()
        >>> scaler.scale(loss).backward()
        >>> scaler.step(torch.optim.SGD(model.parameters(), lr=0.1))
        True
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        groups: Sequence[str],
        scale: float | Sequence[float] = _SCALE,
        floor: float = 1.0,
    ) -> None:
        self.scales = initial_scales(groups=groups, scale=scale, floor=floor)
        if models.is_compiled(model):
            raise ValueError(
                "Group scaling cannot follow the gradient through a compiled model. Compile each "
                "group instead."
            )
        self._floor = float32(floor)
        self._model, self._names = models.unwrap(model), list(groups)
        layers = {models.plain_name(n): m for n, m in reversed([*self._model.named_modules()])}
        if missing := [name for name in groups if name not in layers]:
            raise unknown("submodule", missing[0], [name for name in layers if name])
        self._groups = [layers[name] for name in groups]
        self._finite: list[list[Tensor]] = [[] for _ in groups]  # of each gradient of each group

        self._places: dict[Tensor, tuple[str, int]] = {}
        members = [set(group.parameters()) for group in self._groups]
        for name, parameter in models.parameters_of(model).items():
            holders = [index for index, held in enumerate(members) if parameter in held]
            if len(holders) != 1:
                raise ValueError(
                    f"The groups must hold each parameter exactly once, but {name!r} is in "
                    f"{[groups[index] for index in holders] or 'none'}. Regroup the model."
                )
            self._places[parameter] = name, holders[0] + 1

    def get_scale(self) -> float:
        """Return the smallest of the scales."""
        return min(self.scales)

    @contextmanager
    def marking(self) -> Iterator[None]:
        """Put a marker at the model's input, after each group but the last, and at its output."""
        with ExitStack() as hooks:
            hooks.enter_context(
                self._model.register_forward_pre_hook(
                    lambda module, *inputs: self._mark(0, inputs), with_kwargs=True
                )
            )
            for edge, module in enumerate([*self._groups[:-1], self._model], 1):
                hooks.enter_context(module.register_forward_hook(partial(self._after, edge)))
            yield

    def scale(self, values: Tensors) -> Tensors:
        """Return the loss as it is, once it is certain that every gradient is unscaled rightly."""
        pending = [(tensor.grad_fn, len(self._groups) + 1) for tensor in tensors(values)]
        seen, self._unscaled = set(), False
        while pending:
            node, level = entry = pending.pop()
            if node is None or entry in seen:
                continue
            seen.add(entry)
            if (edge := getattr(node, "thalweg_edge", None)) is not None:
                if level != edge + 1:
                    raise _bypass(f"group {self._names[max(edge, 1) - 1]!r}")
                level = edge
            name, group = self._places.get(getattr(node, "variable", None), ("", level))  # type: ignore[arg-type]
            if group != level:
                raise _bypass(f"parameter {name!r}")
            pending += ((earlier, level) for earlier, _ in node.next_functions)
        return values

    def unscale(self, values: Tensors) -> Tensors:
        raise TypeError("A GroupScaler has no single scale. Use unscale_(parameters), or step.")

    def unscale_(self, parameters: Iterable[Tensor]) -> None:
        given, self._unscaled = list(parameters), True
        for index, scale in enumerate(self.scales):
            grads = gradients_of(p for p in given if self._places.get(p, ("", 0))[1] == index + 1)
            if grads:
                foreach.div_(grads, scale)
            self._finite[index] = [grad.isfinite().all() for grad in grads]

    def update(self, finite: bool) -> None:
        # Reading the flags waits for the device, so only a bad step does.
        overflowed = [not (finite or all(flags)) for flags in self._finite]
        self.scales = [
            max(float32(scale / math.sqrt(2)), self._floor) if bad else grown(scale, _GROWTH)
            for scale, bad in zip(self.scales, overflowed, strict=True)
        ]

    def state_dict(self) -> dict[str, Any]:
        return {"scales": list(self.scales)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.scales = list(state["scales"])

    def _after(self, edge: int, module: nn.Module, inputs: Any, output: Any) -> Any:
        return self._mark(edge, output)

    def _mark(self, edge: int, values: Any) -> Any:
        scales = [1.0, *self.scales, 1.0]
        ratio, last = scales[edge] / scales[edge + 1], edge == len(self.scales)

        def mark(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor) or not leaf.requires_grad:
                return leaf
            # The loss's gradient must arrive in float32, since it is not scaled yet.
            return _Marker.apply(widened(leaf) if last else leaf, edge, ratio)

        return map_leaves(mark, values)


def initial_scales(
    *, groups: Sequence[str], scale: float | Sequence[float] = _SCALE, floor: float = 1.0
) -> list[float]:
    """Check the settings of a `GroupScaler`, as far as that needs no model."""
    if not isinstance(groups, list | tuple) or {*map(type, groups)} != {str}:
        raise TypeError(f"groups must be a list of submodules' names, got {groups!r}.")
    if len(set(groups)) < len(groups):
        raise ValueError(f"Each group may be named only once, got {groups!r}.")
    scales = list(scale) if isinstance(scale, Sequence) else [scale] * len(groups)
    if len(scales) != len(groups):
        raise ValueError(f"Give one scale, or one for each of {len(groups)} groups, got {scale!r}.")
    return [checked_scale(one, float32(check_positive("floor", floor))) for one in scales]


class _Marker(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, edge: int, ratio: float) -> Tensor:
        ctx.thalweg_edge, ctx.ratio = edge, ratio
        return values.clone()  # a view would forbid the next layer to work in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return (widened(grad) * ctx.ratio).to(grad.dtype), None, None


def _bypass(target: str) -> ValueError:
    return ValueError(
        f"A gradient reaches {target} without passing each later group in turn, so it would be "
        "unscaled wrongly. List the groups in forward order, keep skip connections inside one "
        "group, use weight_decay rather than a penalty, checkpoint with use_reentrant=False, "
        "and call the model itself, within marking()."
    )
