"""The optimizers of a step, as one."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, optim

from thalweg.core import models, torch_compat
from thalweg.core.batches import clone, cpu_copy, map_leaves, tensors
from thalweg.core.norms import all_finite
from thalweg.engine.change_detection import Contents
from thalweg.engine.state import Restore, RowFunction, StateRegistry, in_turn
from thalweg.optim.fused import densify_gradients, direct_adam_step, is_plain_adam

# With fused=True, these leave everything as it is while their attribute `found_inf` is 1.
_SKIPPING = (optim.SGD, optim.Adam, optim.AdamW, optim.Adagrad)


class Optimizers:
    """Optimizers that each have parameters of their own, and are stepped together.

    Their `state_dict` holds the moments alone, numbered through all optimizers. The settings are
    left to the recipe.

    Args:
        lr: The rate that they were built with. A group with another keeps its ratio to this one.

    Attributes:
        parameters: One list throughout, which grows with `add`.
        dense_parameters: Likewise, those whose optimizer takes no sparse gradient.
    """

    def __init__(self, members: Sequence[optim.Optimizer], lr: float) -> None:
        self.members: list[optim.Optimizer] = []
        self.parameters: list[Tensor] = []
        self.dense_parameters: list[Tensor] = []
        self._lr = lr
        self._direct: list[optim.Optimizer] = []
        self._ratios: list[list[float]] = []
        self.add(members)

    def add(self, members: Sequence[optim.Optimizer]) -> None:
        """Step these too, from now on."""
        for member in members:
            own = models.optimized_by(member)
            self.members.append(member)
            self.parameters += own
            self.dense_parameters += () if isinstance(member, optim.SparseAdam) else own
            self._direct += [member] * is_plain_adam(member)
            self._ratios.append([self._ratio(group) for group in member.param_groups])
        self._survey()

    @property
    def can_skip_on_device(self) -> bool:
        """Whether `step(unless=...)` works: only fused kernels take the flag."""
        return self._on_one_device and all(map(_can_skip, self.members))

    @property
    def computes_in_float16(self) -> bool:
        """Whether an update may divide by 0. Fused kernels compute in float32."""
        return self._has_float16 and not all(group.get("fused") for group in self._groups())

    @property
    def has_group_rates(self) -> bool:
        """Whether some group's rate is not the schedule's own."""
        return any(ratio != 1 for ratios in self._ratios for ratio in ratios)

    def set_lr(self, lr: float | Tensor) -> None:
        for member, ratios in zip(self.members, self._ratios, strict=True):
            ratios += map(self._ratio, member.param_groups[len(ratios) :])  # the user's new groups
            for group, ratio in zip(member.param_groups, ratios, strict=False):
                group["lr"] = lr if ratio == 1 else lr * ratio

    def step(self, *, unless: Tensor | None = None) -> None:
        """Update the parameters, unless the float32 scalar `unless` is 1 when the kernels run."""
        for member in self.members:
            is_direct = member in self._direct and (unless is not None or _can_skip(member))
            if is_direct and direct_adam_step(member, unless):
                continue
            if unless is not None:
                vars(member)["found_inf"] = unless
            try:
                member.step()
            finally:
                vars(member).pop("found_inf", None)

    def backup_for_skip(self) -> Callable[[], None]:
        """Return a function that removes the traces of steps that the device has skipped.

        Those are the rate, and the moments that a parameter gets at its first step.
        """
        rates = [(group, group["lr"]) for group in self._groups()]
        sizes = [(member.state, len(member.state)) for member in self.members]
        empty = [own for member in self.members for own in member.state.values() if not own]

        def restore() -> None:
            for group, lr in rates:
                group["lr"] = lr
            for state, size in sizes:
                while len(state) > size:
                    state.popitem()
            for own in empty:
                own.clear()

        return restore

    @contextmanager
    def capturable(self) -> Iterator[None]:
        """Let a CUDA graph capture `step`. For fused kernels, the setting changes nothing else."""
        groups = [group for group in self._groups() if group.get("capturable") is False]
        for group in groups:
            group["capturable"] = True
        try:
            yield
        finally:
            for group in groups:
                group["capturable"] = False

    def settings(self) -> list[dict[str, Any]]:
        """Return each group's settings, apart from the rate."""
        return [{k: g[k] for k in g.keys() - {"lr", "params"}} for g in self._groups()]

    def moments(self) -> list[Tensor]:
        """Return the tensors in the optimizers' state."""
        return list(tensors([list(member.state.values()) for member in self.members]))

    def are_finite(self) -> bool:
        """Tell whether all parameters and moments are finite."""
        return all_finite([*self.parameters, *self.moments()])

    def state_dict(self) -> dict[int, Any]:
        moments: dict[int, Any] = {}
        offset = 0
        for member in self.members:
            moments |= {offset + i: own for i, own in member.state_dict()["state"].items()}
            offset += len(models.optimized_by(member))
        return moments

    def load_state_dict(self, state: Mapping[int, Any]) -> None:
        offset = 0
        for member in self.members:
            parameters = models.optimized_by(member)
            moments = {
                i: {name: _copy_for(parameter, value) for name, value in state[offset + i].items()}
                for i, parameter in enumerate(parameters)
                if offset + i in state
            }
            member.load_state_dict(member.state_dict() | {"state": moments})
            offset += len(parameters)

    def restart_point(self) -> Restore:
        """Undo the moments and the settings, and drop later optimizers and groups."""
        lists = [self.members, self.parameters, self.dense_parameters, self._direct, self._ratios]
        contents, moments = Contents([*lists, *self._ratios]), cpu_copy(self.state_dict())
        settings = in_turn([_settings_backup(member) for member in self.members])
        return in_turn(
            [contents.restore, self._survey, settings, partial(self.load_state_dict, moments)]
        )

    def map_rows(self, function: RowFunction, state: Any, registry: StateRegistry) -> Any:
        def unless_a_count(value: Any) -> Any:
            is_count = isinstance(value, int | float | None) or getattr(value, "ndim", 1) == 0
            return value if is_count else function(value)

        return map_leaves(unless_a_count, state)

    def _survey(self) -> None:
        self._has_float16 = any(p.dtype is torch.float16 for p in self.parameters)
        devices = {parameter.device for parameter in self.parameters}
        self._on_one_device = len(devices) == 1 and devices.pop().type in ("cpu", "cuda")

    def _ratio(self, group: dict[str, Any]) -> float:
        own = group.get("lr")
        return own / self._lr if isinstance(own, int | float) and self._lr else 1.0

    def _groups(self) -> list[dict[str, Any]]:
        return [group for member in self.members for group in member.param_groups]


def _can_skip(optimizer: optim.Optimizer) -> bool:
    # A user's hook, or a scheduler's wrapper around `step`, must not see a step that is skipped.
    return (
        type(optimizer) in _SKIPPING
        and all(group["fused"] for group in optimizer.param_groups)
        and "step" not in vars(optimizer)
        and torch_compat.step_hooks(optimizer) in ([], [densify_gradients])
    )


def _settings_backup(optimizer: optim.Optimizer) -> Restore:
    """Return a function that restores the groups and plain attributes, and drops the moments."""
    inner = getattr(optimizer, "inner", optimizer)  # of a wrapper such as LARS
    attributes = {name: value for name, value in vars(inner).items() if name != "state"}
    groups = [*map(_copy_of_group, inner.param_groups)]

    def restore() -> None:
        vars(inner).update(attributes)
        inner.state.clear()
        inner.param_groups[:] = map(_copy_of_group, groups)

    return restore


def _copy_of_group(group: dict[str, Any]) -> dict[str, Any]:
    return {key: list(value) if key == "params" else clone(value) for key, value in group.items()}


def _copy_for(parameter: Tensor, value: Any) -> Any:
    """Copy a piece of optimizer state, in the parameter's own memory layout.

    Fused kernels walk both through raw memory, so contiguous moments beside channels-last weights
    would be paired with the wrong entries.
    """
    if isinstance(value, Tensor) and value.ndim and value.shape == parameter.shape:
        return torch.empty_like(parameter, dtype=value.dtype).copy_(value)
    return clone(value)
