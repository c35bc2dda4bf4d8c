"""What a model's optimizers would do next, for diagnostics, which know no engine."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from torch import Tensor, nn
from torch.optim import Optimizer

from thalweg.core.models import unwrap
from thalweg.core.objective import Loss


@dataclass(frozen=True)
class NextUpdate:
    """The live optimizers and the settings of the next update. A reader must change none of it.

    Attributes:
        lr: The rate, which the optimizers' own groups may not hold yet.
        ratios: For each optimizer that takes part, each group's rate as a multiple of `lr`.
        clip: Clips the gradients of the parameters that it is given.
    """

    lr: float
    ratios: dict[Optimizer, Sequence[float]]
    clip: Callable[[Iterable[Tensor]], None] | None = None


class NoUpdateError(ValueError):
    """The model has optimizers, but their next update cannot be found. The message says why."""


Source = Callable[[Loss], NextUpdate]

# The methods are weak too, or a model would keep its engine's moments in memory.
_SOURCES: weakref.WeakKeyDictionary[nn.Module, weakref.WeakMethod[Source]]
_SOURCES = weakref.WeakKeyDictionary()


def note_updates(model: nn.Module, method: Source) -> None:
    """Say which bound method describes the model's next update on a loss."""
    _SOURCES[unwrap(model)] = weakref.WeakMethod(method)


def forget_updates(model: nn.Module) -> None:
    """Say that the model's training is over, without waiting for its engine to be collected."""
    _SOURCES.pop(unwrap(model), None)


def next_update_of(model: nn.Module, loss: Loss) -> NextUpdate | None:
    """Return the next update of the engine that trains the model, if one does."""
    reference = _SOURCES.get(unwrap(model))
    method = reference() if reference else None
    return method(loss) if method else None
