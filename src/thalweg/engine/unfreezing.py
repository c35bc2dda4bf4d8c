"""Parameters that were frozen when the optimizer was built, and are unfrozen later."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer

from thalweg.core import models
from thalweg.core.notices import warn
from thalweg.engine.change_detection import Contents
from thalweg.engine.optimizers import Optimizers
from thalweg.engine.state import Restore, in_turn

SEVERAL_RANKS = "several ranks"

_IN_STAGES = "Train in stages, with a job for each."
_WITH_GROUPS = "Leave it trainable, and freeze it at first with a Group(..., start=steps)."


class Unfreezing:
    """Gives unfrozen parameters their own optimizer, so that frozen ones cost no memory.

    Args:
        build: Makes the optimizers of some parameters.
        obstacle: What keeps this engine from training further parameters, if anything.

    Attributes:
        on_unfreeze: Called with such parameters before their first update.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizers: Optimizers,
        build: Callable[[list[Any]], list[Optimizer]],
        obstacle: str | None,
    ) -> None:
        self._optimizers, self._build, self._obstacle = optimizers, build, obstacle
        self._way_out = _WITH_GROUPS if obstacle == SEVERAL_RANKS else _IN_STAGES
        self.on_unfreeze: Callable[[list[Any]], None] = lambda parameters: None
        self._parameters = models.parameters_of(model)
        self._at_first = {name: p.requires_grad for name, p in self._parameters.items()}
        self._frozen = {name: p for name, p in self._parameters.items() if not p.requires_grad}
        self._added: list[list[str]] = []

    def check(self) -> None:
        """Start to train whatever has been unfrozen."""
        if names := [name for name, p in self._frozen.items() if p.requires_grad]:
            self.on_unfreeze([self._frozen[name] for name in names])
            stepped = {p for own in self._optimizers.members for p in models.optimized_by(own)}
            for name in [name for name in names if self._frozen[name] in stepped]:
                names.remove(name)  # the user has given it a group
                del self._frozen[name]
            if names:
                self._add(names)

    def flipped(self) -> list[str]:
        """Name the parameters that have been frozen or unfrozen since the start."""
        return [n for n, p in self._parameters.items() if p.requires_grad != self._at_first[n]]

    def state_dict(self) -> dict[str, Any]:
        return {"added": [*self._added], "flipped": self.flipped()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for names in state["added"][len(self._added) :]:
            self._add(names)
        for name in state["flipped"]:
            self._parameters[name].requires_grad_(not self._at_first[name])

    def backup(self) -> Restore:
        """Return a function that freezes and unfreezes the parameters as they are now."""
        flags = [(parameter, parameter.requires_grad) for parameter in self._parameters.values()]

        def restore() -> None:
            for parameter, flag in flags:
                parameter.requires_grad_(flag)

        return restore

    def restart_point(self) -> Restore:
        """Forget later unfreezing. `Optimizers` drops the optimizers that it has added."""
        return in_turn([self.backup(), Contents([self._frozen, self._added]).restore])

    def _add(self, names: list[str]) -> None:
        unfrozen = [self._frozen.pop(name) for name in names]
        if self._obstacle:
            warn(
                f"{names[0]!r} was unfrozen after the start, and will not be trained, since that "
                f"does not work with {self._obstacle}. {self._way_out}"
            )
            return
        self._added.append(names)
        self._optimizers.add(self._build(unfrozen))
