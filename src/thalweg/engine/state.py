"""The registry of all state that the next step depends on.

A part is registered once, with its scope. Checkpoints, rollbacks, skipped steps and the trial pass
each save and restore the parts of one scope, and know none of them by name.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Flag, auto
from functools import partial
from typing import Any, Protocol

import torch

from thalweg.core.batches import clone, cpu_copy
from thalweg.core.seeding import RNGState, set_torch_state, torch_state

RowFunction = Callable[[Any], Any]
Restore = Callable[[], None]


class Stateful(Protocol):
    """A part of the state. It may have three further methods:

    - `backup()` returns a function that restores the part, if that beats copying its `state_dict`.
    - `restart_point()` does likewise, if loading an early state leaves traces of later steps.
    - `map_rows(function, state, registry)` applies `function` to each tensor in its `state` that
      FSDP divides by rows, and returns the new state.
    """

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> None: ...


class Scope(Flag):
    """What saves a part, besides a checkpoint, which saves them all."""

    CHECKPOINT = 0
    ROLLBACK = auto()  # updates change it, so a rollback restores it
    FORWARD = auto()  # forward passes change it, so a skipped step and the trial pass restore it
    PER_RANK = auto()  # it differs between ranks, so each rank's checkpoint file holds its own
    OPTIONAL = auto()  # a stored state may lack it, as one of an older release does


class StateRegistry:
    """Named `Stateful` parts. The names are the keys of a checkpoint, and so can never change."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._parts: dict[str, tuple[Stateful, Scope]] = {}
        self._backups: list[Callable[[], Restore]] = []

    def register(self, name: str, part: Stateful, scope: Scope = Scope.CHECKPOINT) -> None:
        assert name not in self._parts, name
        self._parts[name] = part, scope
        if Scope.FORWARD in scope:
            self._backups.append(getattr(part, "backup", None) or partial(_backup, part))

    def state_dict(self, scope: Scope = Scope.CHECKPOINT) -> dict[str, Any]:
        """Return the state of the parts in `scope`. The tensors are the live ones."""
        return {
            name: part.state_dict() for name, (part, own) in self._parts.items() if scope in own
        }

    def load_state_dict(self, state: Mapping[str, Any], scope: Scope = Scope.CHECKPOINT) -> None:
        """Load the parts in `scope`, in the order in which they were registered."""
        for name, (part, own) in self._parts.items():
            if scope in own and (name in state or Scope.OPTIONAL not in own):
                part.load_state_dict(state[name])

    def map_rows(self, function: RowFunction, state: Mapping[str, Any]) -> dict[str, Any]:
        """Return `state` with `function` of each tensor that FSDP divides by rows."""
        return dict(state) | {
            name: part.map_rows(function, state[name], self)
            for name, (part, _) in self._parts.items()
            if name in state and hasattr(part, "map_rows")
        }

    def backup(self) -> Restore:
        """Copy what a forward pass changes, and return the function that restores it."""
        return in_turn([backup() for backup in self._backups])

    def restart_point(self) -> Restore:
        """Copy all parts to the CPU, and return the function that puts them back."""
        return in_turn([_restart_point(part) for part, _ in self._parts.values()])


class ForwardSnapshot:
    """The start of a step, from which its batches can be evaluated again.

    Attributes:
        restore: Undoes the forward passes since then. The random streams run on.
    """

    def __init__(self, registry: StateRegistry) -> None:
        self._registry = registry
        self.restore = registry.backup()
        self._torch_rng = torch_state(registry.device)

    @contextmanager
    def revisited(self) -> Iterator[None]:
        """Run a block from the snapshot, with the same dropout, then come back to the present."""
        restore_present, device = self._registry.backup(), self._registry.device
        self.restore()
        try:
            with RNGState(device).preserved():
                set_torch_state(self._torch_rng, device)
                yield
        finally:
            restore_present()


@dataclass(frozen=True)
class Attribute:
    """One attribute of an object, as a `Stateful`."""

    owner: object
    name: str

    def state_dict(self) -> Any:
        return getattr(self.owner, self.name)

    def load_state_dict(self, state: Any) -> None:
        setattr(self.owner, self.name, state)


class Unused:
    """Stands for a part that the recipe has switched off, and keeps its key in the state."""

    def state_dict(self) -> None:
        return None

    def load_state_dict(self, state: Any) -> None:
        pass


def in_turn(restores: Sequence[Restore]) -> Restore:
    """Return a function that calls each of these."""

    def restore() -> None:
        for restore_part in restores:
            restore_part()

    return restore


def _restart_point(part: Stateful) -> Restore:
    own: Callable[[], Restore] | None = getattr(part, "restart_point", None)
    return own() if own else _backup(part, cpu_copy)


def _backup(part: Stateful, copy: Callable[[Any], Any] = clone) -> Restore:
    saved = copy(part.state_dict())
    return lambda: part.load_state_dict(copy(saved))
