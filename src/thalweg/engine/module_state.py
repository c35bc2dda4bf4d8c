"""A module's weights and buffers, as parts of the state registry."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from thalweg.core import models, torch_compat
from thalweg.core.backups import ModelBackup, ParameterBackup
from thalweg.engine.change_detection import have_same_bits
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
        named = self._model.named_parameters(remove_duplicate=False)
        return state | {n: function(state[n]) for n in (models.plain_name(n) for n, _ in named)}


class Buffers:
    """A module's buffers. `backup` covers them all, and its extra state too.

    Args:
        persistent: Whether `state_dict` holds the persistent ones, which `Weights` would repeat.
    """

    def __init__(self, module: nn.Module, *, persistent: bool) -> None:
        self._module, self._persistent = module, persistent
        self._owners = models.BufferBackup.owners(module)

    def state_dict(self) -> dict[str, Tensor]:
        left_out = {} if self._persistent else models.weights_of(self._module)
        return {n: b for n, b in models.buffers_of(self._module).items() if n not in left_out}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        models.load_buffers(self._module, state)

    def backup(self) -> Restore:
        return models.BufferBackup(self._owners).restore if self._owners else lambda: None

    def restart_point(self) -> Restore:
        """Cover the whole module, unless `Weights` does: a loss may update its teacher."""
        return ModelBackup(self._module, on_cpu=True).restore if self._persistent else lambda: None


class PassBackup(ParameterBackup):
    """Undoes a forward pass that writes to parameters, as a momentum encoder's does.

    Frozen ones are copied only if they are about as large as the rest, as that encoder is. An
    adapter's base model might not fit twice.
    """

    def __init__(self, *modules: nn.Module) -> None:
        self._parameters = [
            p
            for module in modules
            for p in module.parameters()
            if type(p) is nn.Parameter and p.layout is torch.strided and not p.is_inference()
        ]
        trainable = [p for p in self._parameters if p.requires_grad]
        fits = sum(p.nbytes for p in self._parameters) <= 3 * sum(p.nbytes for p in trainable)
        super().__init__(self._parameters if fits else trainable)
        self._writes = self._count_writes()

    def were_written(self) -> bool:
        changed = (not have_same_bits(p, value) for p, value in self._saved)
        return self._count_writes() != self._writes or any(changed)

    def _count_writes(self) -> list[tuple[int, int]]:
        return [(torch_compat.write_count(p), p.data_ptr()) for p in self._parameters]
