"""Undoing a trial pass, and noting what it had changed."""

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from thalweg.core import models, torch_compat
from thalweg.core.backups import ParameterBackup
from thalweg.engine.change_detection import have_same_bits


@dataclass
class Undone:
    """The places that trial passes have changed, such as "model.head.weight".

    Attributes:
        parameters: Parameters that were written, frozen or unfrozen.
        buffers: Buffers that were registered or resized. Others are expected to change.
        attributes: Plain attributes that were assigned or changed in place.
    """

    parameters: set[str] = field(default_factory=set)
    buffers: set[str] = field(default_factory=set)
    attributes: set[str] = field(default_factory=set)


class PassBackup(ParameterBackup):
    """Undoes a forward pass that writes to parameters, as a momentum encoder's does.

    Frozen ones are copied only if they are about as large as the rest, as that encoder is. An
    adapter's base model might not fit twice.
    """

    def __init__(self, model: nn.Module, aux_modules: nn.Module) -> None:
        self._places = {
            p: f"{owner}.{name}"
            for owner, module in (("aux_modules", aux_modules), ("model", model))
            for name, p in models.parameters_of(module).items()
            if type(p) is nn.Parameter and p.layout is torch.strided and not p.is_inference()
        }
        trainable = [p for p in self._places if p.requires_grad]
        fits = sum(p.nbytes for p in self._places) <= 3 * sum(p.nbytes for p in trainable)
        super().__init__(self._places if fits else trainable)
        self._writes = {p: _writes_to(p) for p in self._places}

    def written(self) -> set[str]:
        """Name the parameters that have been written, even if only with the values they had."""
        return self.changed() | {n for p, n in self._places.items() if self._was_written(p)}

    def changed(self) -> set[str]:
        """Name the parameters that have other values. Without a copy, any write counts."""
        copies = dict(self._saved)
        return {
            place
            for p, place in self._places.items()
            if (not have_same_bits(p, copies[p]) if p in copies else self._was_written(p))
        }

    def _was_written(self, parameter: nn.Parameter) -> bool:
        return _writes_to(parameter) != self._writes[parameter]


def buffer_shapes(model: nn.Module, aux_modules: nn.Module) -> dict[str, torch.Size]:
    """Return the shape of the buffer in each place."""
    return {
        f"{owner}.{name}": buffer.shape
        for owner, module in (("model", model), ("aux_modules", aux_modules))
        for name, buffer in models.buffers_of(module).items()
    }


def _writes_to(tensor: Tensor) -> tuple[int, int]:
    return torch_compat.write_count(tensor), tensor.data_ptr()
