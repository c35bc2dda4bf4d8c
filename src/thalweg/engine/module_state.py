"""A module's weights and buffers, as parts of the state registry."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from thalweg.core import models
from thalweg.core.backups import BufferBackup, ModelBackup
from thalweg.engine.state import Restore, RowFunction, StateRegistry


class Weights:
    """The model's own `state_dict`, under names that do not show its wrappers."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model

    def state_dict(self) -> dict[str, Any]:
        return models.weights_of(self._model)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        models.load_weights(self._model, state, own=True)

    def restart_point(self) -> Restore:
        return ModelBackup(self._model, on_cpu=True).restore

    def map_rows(self, function: RowFunction, state: Any, registry: StateRegistry) -> Any:
        return state | {name: function(state[name]) for name in models.every_name_of(self._model)}


class Buffers:
    """A module's buffers. `backup` covers them all, and its extra state too.

    Args:
        persistent: Whether `state_dict` holds the persistent ones, which `Weights` would repeat.
    """

    def __init__(self, module: nn.Module, *, persistent: bool) -> None:
        self._module, self._persistent = module, persistent
        self._owners = BufferBackup.owners(module)

    def state_dict(self) -> dict[str, Tensor]:
        left_out = {} if self._persistent else models.weights_of(self._module)
        return {n: b for n, b in models.buffers_of(self._module).items() if n not in left_out}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        models.load_buffers(self._module, state)

    def backup(self) -> Restore:
        return BufferBackup(self._owners).restore if self._owners else lambda: None

    def restart_point(self) -> Restore:
        """Cover the whole module, unless `Weights` does: a loss may update its teacher."""
        return ModelBackup(self._module, on_cpu=True).restore if self._persistent else lambda: None
