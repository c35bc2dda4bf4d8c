"""Measurements of the model that are repeated while it trains, and leave no trace in it."""

import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from thalweg.core import models, modes
from thalweg.core.backups import keeping_weights
from thalweg.core.checks import check_int, takes_one_argument

# What the history, and the trackers that mirror it, hold without any probe.
_COLUMNS = {
    *("step", "epoch", "seconds", "lr", "grad_norm", "loss_scale", "skipped", "culprit", "phase"),
    *("bad_batch", "bad_rank", "rolled_back_to", "overflow", "steps_per_second"),
}
_PREFIXES = ("train/", "val/", "best/")


@dataclass(frozen=True)
class Probe:
    """A measurement that `fit(probes=[...])` adds to the history. It is no part of identity.

    The function gets the model in eval mode, with autograd on and every `.grad` None. Whatever it
    does to weights, buffers, modes, gradients and random streams is undone.

    Args:
        function: `function(model)` returns a dict of numbers. Its keys name the columns.
        every: It is called after the multiples of this step, and after the first and the last.

    Example:
        >>> probe = Probe(lambda model: {"width": model.weight.shape[1]}, every=50)
        >>> probe(nn.Linear(4, 1))
        {'width': 4.0}
    """

    function: Callable[[Any], Mapping[str, Any]]
    _: KW_ONLY
    every: int = 100

    def __post_init__(self) -> None:
        object.__setattr__(self, "every", check_int("every", self.every, least=1))
        if not takes_one_argument(self.function):
            raise TypeError(
                f"A Probe takes a function of one argument, the model, got {self.function!r}."
            )

    def __call__(self, model: nn.Module) -> dict[str, float]:
        """Measure now, as in a loop of your own. Only `fit` also restores the random streams."""
        with _borrowed(models.require_module(model)):
            values = self.function(model)
            if not isinstance(values, Mapping):
                raise TypeError(
                    f"A probe must return a dict of numbers, got {type(values).__name__}. "
                    'Name the value, as in {"norm": value}.'
                )
            return {_column(name): _number(name, value) for name, value in values.items()}


def is_probed(column: str, *, has_groups: bool = False) -> bool:
    """Tell whether a column of the history comes from a probe.

    Args:
        has_groups: The recipe has parameter groups, whose rates are under "lr/".
    """
    if has_groups and column.startswith("lr/"):
        return False
    return column not in _COLUMNS and not column.startswith(_PREFIXES)


def checked_probes(probes: Iterable[Probe]) -> list[Probe]:
    """Return `probes` as a list."""
    listed = list(probes) if isinstance(probes, Iterable) else None
    if listed is None or not all(isinstance(probe, Probe) for probe in listed):
        raise TypeError(
            f"probes must be a list, as in probes=[tw.Probe(function, every=100)], got {probes!r}."
        )
    return listed


@contextmanager
def _borrowed(model: nn.Module) -> Iterator[None]:
    before = [(p, p.grad, p.requires_grad) for p in model.parameters()]
    model.zero_grad()
    try:
        with keeping_weights(model), modes.evaluating(model), torch.enable_grad():
            yield
    finally:
        for parameter, grad, trainable in before:
            parameter.requires_grad_(trainable).grad = grad


def _column(name: object) -> str:
    if not isinstance(name, str) or not name.strip():
        raise TypeError(f"The keys that a probe returns name columns, so must be text: {name!r}.")
    if not is_probed(name):
        raise ValueError(
            f"A probe returned {name!r}, a name that the history keeps for its own columns. "
            f"Choose another, such as {'probe/' + name!r}."
        )
    return name


def _number(name: object, value: Any) -> float:
    if isinstance(value, Tensor | np.ndarray | np.generic):
        if set(value.shape) - {1}:
            raise ValueError(
                f"A probe's {name!r} must be one number, got the shape {tuple(value.shape)}. "
                "Reduce it, or return each entry under a name of its own."
            )
        value = value.item()
    if not isinstance(value, numbers.Real):
        raise TypeError(f"A probe's {name!r} must be a real number, got {value!r}.")
    return float(value)
