"""An exponential moving average of the weights."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from thalweg.core import models
from thalweg.core.backups import ParameterBackup
from thalweg.core.norms import widened
from thalweg.core.torch_compat import foreach
from thalweg.engine.state import RowFunction, StateRegistry


class WeightAverage:
    """Starts as the weights, and then follows `average ← decay·average + (1 − decay)·weight`.

    It holds the trainable parameters alone, in float32 at least. The average of the others, and of
    the buffers, is their present value.
    """

    def __init__(self, model: nn.Module, decay: float) -> None:
        self._model, self._share = model, 1 - decay
        self._named = models.every_name_of(model)
        self._averages: dict[Tensor, Tensor] = {}
        self._alike: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
        self.include(p for p in model.parameters() if p.requires_grad)

    def include(self, parameters: Iterable[Tensor]) -> None:
        """Average these parameters too, from their present values on."""
        for parameter in parameters:
            if parameter not in self._averages and parameter.layout is torch.strided:
                average = self._averages[parameter] = widened(parameter.detach()).clone()
                self._alike.setdefault((average.device, average.dtype), []).append(parameter)

    def update(self, *, unless: Tensor | None = None) -> None:
        """Take in the present weights, unless the scalar `unless` is 1 when the kernels run."""
        for (_, dtype), parameters in self._alike.items():
            share: Any = self._share
            if unless is not None:
                share = [(1 - unless.to(dtype)) * share] * len(parameters)
            averages = [self._averages[parameter] for parameter in parameters]
            foreach.lerp_(averages, [p.detach().to(dtype) for p in parameters], share)

    def weights(self) -> dict[str, Any]:
        """Return a state dict for the model. The tensors are the live ones."""
        return models.weights_of(self._model) | self.state_dict()

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Put the average into the model for the length of the block."""
        own = ParameterBackup(self._averages)
        try:
            for parameter, average in self._averages.items():
                models.overwrite(parameter, average)
            yield
        finally:
            own.restore()

    def state_dict(self) -> dict[str, Tensor]:
        return {name: self._averages[p] for name, p in self._named.items() if p in self._averages}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Load the weights first: a parameter that `state` lacks starts from its weight."""
        self.include(self._named[name] for name in state)
        for name, average in self.state_dict().items():
            average.copy_(state.get(name, self._named[name]).detach())

    def map_rows(self, function: RowFunction, state: Any, registry: StateRegistry) -> Any:
        return {name: function(rows) for name, rows in state.items()}
