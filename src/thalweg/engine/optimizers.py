"""The optimizers of a step, as one."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, optim

from thalweg.core import models, torch_compat
from thalweg.core.backups import ParameterBackup
from thalweg.core.batches import clone, cpu_copy, map_leaves, tensors
from thalweg.core.norms import all_finite
from thalweg.core.patching import requiring_grad
from thalweg.engine.change_detection import Contents
from thalweg.engine.groups import Group
from thalweg.engine.optimizer_extras import OptimizerExtras
from thalweg.engine.state import Restore, RowFunction, StateRegistry, in_turn
from thalweg.optim.catalogue import needs_closure
from thalweg.optim.fused import densify_gradients, direct_adam_step, is_plain_adam

# With fused=True, these leave everything as it is while their attribute `found_inf` is 1.
_SKIPPING = (optim.SGD, optim.Adam, optim.AdamW, optim.Adagrad)
# The keys that `mark` adds to a parameter group.
_CHILD, _START, _PEAK = "loss_child", "frozen_steps", "peak_lr"


class Optimizers:
    """Optimizers that each have parameters of their own, and are stepped together.

    Their `state_dict` holds the moments, numbered through all optimizers, and `OptimizerExtras`.
    The settings are left to the recipe.

    Args:
        lr: The rate that they were built with. A group with another keeps its ratio to this one.
        peak: The rate at which a `Group` has its own `lr`.

    Attributes:
        parameters: Those of all the optimizers. `add` extends this same list.
        dense_parameters: The parameters whose optimizer takes no sparse gradient, likewise.
        active_parameters: The parameters of the optimizers that `activate` has chosen.
        searches: Whether the optimizer evaluates the loss itself, as L-BFGS does.
    """

    def __init__(self, members: Sequence[optim.Optimizer], lr: float, peak: float) -> None:
        self.members: list[optim.Optimizer] = []
        self.parameters: list[Tensor] = []
        self.dense_parameters: list[Tensor] = []
        self._lr, self._peak = lr, peak
        self._step, self._child = 1, ""
        self._extras: list[OptimizerExtras] = []
        self._direct: list[optim.Optimizer] = []
        self._ratios: list[list[float]] = []
        self.add(members)

    def add(self, members: Sequence[optim.Optimizer]) -> None:
        """Step these optimizers too, from now on."""
        for member in members:
            known = set(self.parameters)  # two children may share some
            own = [p for p in models.optimized_by(member) if p not in known]
            self.members.append(member)
            self._extras.append(OptimizerExtras(member))
            self.parameters += own
            self.dense_parameters += () if isinstance(member, optim.SparseAdam) else own
            if is_plain_adam(member):
                self._direct.append(member)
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

    @property
    def has_start(self) -> bool:
        """Whether some group is frozen at first."""
        return any(_START in group for group in self._groups())

    def activate(self, step: int, child: str) -> None:
        """Choose the optimizers that update this child in this step, counted from 1."""
        self._step, self._child = step, child
        if self._is_marked:
            self._choose()
        for member in self._with_modes:
            member.train()

    def freezing(self) -> AbstractContextManager[None]:
        """Enclose a batch's passes, which then spend nothing on the inactive parameters."""
        return requiring_grad(self._inactive, False)

    def drop_inactive_gradients(self) -> None:
        for parameter in self._inactive:
            parameter.grad = None

    def switch_to_eval(self) -> None:
        """Have schedule-free optimizers put their result into the model, until the next step."""
        for member in self._with_modes:
            member.eval()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """`switch_to_eval` for a block. The weights come back from a copy, as `train` rounds."""
        restore = self._backup_of(self._with_modes, moments=False)
        try:
            self.switch_to_eval()
            yield
        finally:
            restore()

    def group_rates(self, groups: Sequence[Group], step: int, lr: float) -> dict[str, float]:
        """Return each group's rate by its name, in a step for which the schedule gives `lr`."""
        rates: dict[str, float] = {}
        for group in groups:
            own = lr if group.lr is None else group.lr * (lr / self._peak)
            rates.setdefault(group.name, own if step > group.start else 0.0)
        return rates

    def set_lr(self, lr: float | Tensor) -> None:
        for member, ratios in zip(self.members, self._ratios, strict=True):
            ratios += map(self._ratio, member.param_groups[len(ratios) :])  # the user's new groups
            for group, ratio in zip(member.param_groups, ratios, strict=False):
                if _PEAK in group:
                    group["lr"] = group[_PEAK] * (lr / self._peak)
                else:
                    group["lr"] = lr if ratio == 1 else lr * ratio

    def rate_ratios(self, step: int, child: str) -> dict[optim.Optimizer, Sequence[float]]:
        """Return the optimizers that `activate` would choose, and each group's share of a rate."""
        found: dict[optim.Optimizer, Sequence[float]] = {}
        for member, known in zip(self.members, self._ratios, strict=True):
            if _is_active(member, step, child):
                ratios = [*known, *map(self._ratio, member.param_groups[len(known) :])]
                found[member] = [
                    group[_PEAK] / self._peak if _PEAK in group else ratio
                    for group, ratio in zip(member.param_groups, ratios, strict=False)
                ]
        return found

    def step(self, *, unless: Tensor | None = None) -> None:
        """Update the parameters, unless the float32 scalar `unless` is 1 when the kernels run."""
        for member in self._active:
            is_direct = member in self._direct and (unless is not None or _can_skip(member))
            if is_direct and direct_adam_step(member, unless):
                continue
            if unless is not None:
                vars(member)["found_inf"] = unless
            try:
                member.step()
            finally:
                vars(member).pop("found_inf", None)

    def backup(self) -> Restore:
        """Return a function that undoes the next `step`."""
        return self._backup_of(self._active, moments=True)

    def backup_for_skip(self) -> Restore:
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
        """Return each active group's settings, apart from the rate."""
        groups = (group for member in self._active for group in member.param_groups)
        return [{k: g[k] for k in g.keys() - {"lr", "params"}} for g in groups]

    def moments(self) -> list[Tensor]:
        """Return the tensors in the optimizers' state."""
        return list(tensors([list(member.state.values()) for member in self.members]))

    def are_finite(self) -> bool:
        """Tell whether all parameters and moments are finite."""
        return all_finite([*self.parameters, *self.moments()])

    def state_dict(self) -> dict[Any, Any]:
        state: dict[Any, Any] = {}
        offset = 0
        for index, (member, extras) in enumerate(zip(self.members, self._extras, strict=True)):
            own = member.state_dict()["state"]
            state |= {offset + i: moments for i, moments in own.items() if isinstance(i, int)}
            shared = {key: value for key, value in own.items() if not isinstance(key, int)}
            strides = extras.strides([own[i] for i in sorted(own.keys() - shared.keys())])
            more = {"numbers": extras.state_dict(), "shared": shared, "strides": strides}
            if any(more.values()):
                state[f"extras of {index}"] = more
            offset += len(models.optimized_by(member))
        return state

    def load_state_dict(self, state: Mapping[Any, Any]) -> None:
        offset = 0
        for index, (member, extras) in enumerate(zip(self.members, self._extras, strict=True)):
            parameters, more = models.optimized_by(member), state.get(f"extras of {index}", {})
            moments = {
                i: {name: _copy_for(parameter, value) for name, value in state[offset + i].items()}
                for i, parameter in enumerate(parameters)
                if offset + i in state
            }
            shared = clone(more.get("shared", {}))
            member.load_state_dict(member.state_dict() | {"state": moments | shared})
            extras.load_state_dict(more.get("numbers", {}))
            loaded = [member.state[parameters[i]] for i in moments]
            extras.restore_types(loaded, [*moments.values()], more.get("strides", []))
            offset += len(parameters)

    def restart_point(self) -> Restore:
        """Undo the moments and the settings, and drop later optimizers and groups."""
        lists: list[Any] = [self.members, self.parameters, self.dense_parameters, self._direct]
        lists += [self._ratios, self._extras]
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
        self.searches = any(needs_closure(type(member)) for member in self.members)
        self._with_modes: list[Any] = [*filter(_has_modes, self.members)]
        self._is_marked = any(_CHILD in group or _START in group for group in self._groups())
        self._choose()

    def _choose(self) -> None:
        self._active = [m for m in self.members if _is_active(m, self._step, self._child)]
        self.active_parameters = [p for m in self._active for p in models.optimized_by(m)]
        active = set(self.active_parameters)
        self._inactive = [parameter for parameter in self.parameters if parameter not in active]

    def _backup_of(self, members: Sequence[optim.Optimizer], *, moments: bool) -> Restore:
        weights = ParameterBackup(p for member in members for p in models.optimized_by(member))
        states = [(m, {p: clone(own) for p, own in m.state.items()}) for m in members if moments]
        extras = [self._extras[self.members.index(member)] for member in members]
        numbers = [(own, clone(own.state_dict())) for own in extras]

        def restore() -> None:
            weights.restore()
            for member, state in states:
                member.state.clear()
                member.state.update(state)
            for own, saved in numbers:
                own.load_state_dict(saved)

        return restore

    def _ratio(self, group: dict[str, Any]) -> float:
        own = group.get("lr")
        return own / self._lr if isinstance(own, int | float) and self._lr else 1.0

    def _groups(self) -> list[dict[str, Any]]:
        return [group for member in self.members for group in member.param_groups]


def mark(optimizer: optim.Optimizer, child: str, group: Group | None) -> None:
    """Note in an optimizer's groups which loss it serves, when it starts, and its peak rate."""
    for own in optimizer.param_groups:
        if child:
            own[_CHILD] = child
        if group and group.start:
            own[_START] = group.start
        if group and group.lr is not None:
            own[_PEAK] = own.get("lr", group.lr)


def _is_active(optimizer: optim.Optimizer, step: int, child: str) -> bool:
    group = optimizer.param_groups[0]
    return bool(group.get(_CHILD, "") == child and group.get(_START, 0) < step)


def _has_modes(optimizer: optim.Optimizer) -> bool:
    return all(callable(getattr(optimizer, name, None)) for name in ("train", "eval"))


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
