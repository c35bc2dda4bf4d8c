"""Observing whether a model in eval mode follows weights that are written into it.

Plain evaluation sets the weights in training mode, calls `eval()` and computes the loss. Writing
them in eval mode is quicker, but misses whatever the model has merged or cached by then.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from thalweg.core import models
from thalweg.core.norms import widest_float
from thalweg.core.seeding import generator_for
from thalweg.diagnostics.model_state import overriding
from thalweg.diagnostics.weight_backup import backup_of, is_sparing, watching_writes

# Sizes of the random nudge, relative to the weights. A large one shows even in weights that the
# model rounds, and a small one is for a loss that is finite only nearby.
_NUDGES = (0.5, 1e-2, 1e-4)
_DEPTH = 3  # containers and objects within one another, in which to look for a cache
_PIECE = 2**18  # entries that are widened at a time
_ROUNDING = 1e-5  # by which a GPU's sums may differ from call to call


@dataclass(frozen=True)
class Outcome:
    """The loss in one trial, and the state in which it left the model.

    Attributes:
        weights: Checksums of the parameters and the buffers.
        made: The tensors that the model holds now, and did not hold in training mode.
        changed: The modules with an attribute or a weight that eval mode or the loss changed.
    """

    loss: float
    weights: list[float]
    made: list[Tensor]
    changed: list[nn.Module]


class ModeTrial:
    """Evaluates a model at nudged weights. Each trial leaves it as it was.

    Args:
        model: In its training state, with nothing merged or cached.
        loss: `loss(n)` computes the loss on the first n batches, and `loss(None)` on all.
        moving: The tensors that will be written or differentiated.
    """

    def __init__(
        self, model: nn.Module, loss: Callable[[int | None], float], moving: Sequence[Tensor]
    ) -> None:
        self._model, self._loss, self._moving = model, loss, moving
        self._backup = backup_of(model)
        self._nudge_size = _NUDGES[0]

    def merges_or_caches(self) -> bool:
        """Tell whether weights that are written in eval mode give anything but plain evaluation."""
        if self._is_ordinary():
            return False
        if (plain := self.plain) is None or (late := self.written_after(self._model.eval)) is None:
            return True
        same = math.isclose(plain.loss, late.loss, rel_tol=_ROUNDING)
        same = same and np.array_equal(plain.weights, late.weights, equal_nan=True)
        # Comparing the new tensors shows a stale cache even if the loss barely depends on it.
        # If their number differs, they are a log that grows with each call, and no cache.
        if same and len(plain.made) == len(late.made):
            same = np.array_equal(_checksums(plain.made), _checksums(late.made), equal_nan=True)
        return not same

    @cached_property
    def plain(self) -> Outcome | None:
        """Plain evaluation at nudged weights. None if no nudge gives a finite loss."""
        for size in _NUDGES:
            self._nudge_size = size
            outcome = self._attempt(self._nudge, self._model.eval)
            if outcome is not None and math.isfinite(outcome.loss):
                return outcome
        return None

    def written_after(self, switch: Callable[[], object]) -> Outcome | None:
        """Leave training mode by `switch`, fill any cache, and only then nudge as `plain` did."""
        return self._attempt(switch, lambda: self._loss(None), self._nudge)

    def repeated(self) -> Outcome | None:
        """Evaluate as `plain` does, but twice."""
        return self._attempt(self._nudge, self._model.eval, lambda: self._loss(None))

    def merges(self) -> bool:
        """Tell whether `eval()` changes a parameter."""
        with self._undone():
            self._nudge()
            before = _checksums(list(self._model.parameters()))
            self._model.eval()
            after = _checksums(list(self._model.parameters()))
        return not np.array_equal(before, after, equal_nan=True)

    def _is_ordinary(self) -> bool:
        """Tell whether `eval()` only sets flags, and a call of the loss keeps nothing."""
        before = _held(self._model)
        with self._undone():
            self._model.eval()
            # At the model's own weights, so an error is the user's to see. Any batch may be the
            # first to write a frozen weight.
            self._loss(None if is_sparing() else 1)
            after = _held(self._model)
        return not overriding(self._model) and not _changed(before, after)

    def _attempt(self, *steps: Callable[[], object]) -> Outcome | None:
        model = self._model
        before = _held(model)
        known = set(map(id, chain(*before.values())))
        # A model need not work at other weights, or with stale ones.
        with self._undone():
            with suppress(Exception):
                for step in steps:
                    step()
                loss, after = self._loss(None), _held(model)
                made = [x for x in chain(*after.values()) if id(x) not in known]
                return Outcome(
                    loss,
                    _checksums([*model.parameters(), *model.buffers()]),
                    [x for x in made if isinstance(x, Tensor)],
                    _changed(before, after),
                )
            return None

    @contextmanager
    def _undone(self) -> Iterator[None]:
        # Watched, so that this backup and all around it copy the frozen weights that get written.
        with watching_writes():
            try:
                yield
            finally:
                self._backup.restore()

    def _nudge(self) -> None:
        # Not a small seed, which may have drawn the weights too: the nudge would only rescale them.
        generator = generator_for(models.device_of(self._model), "nudge")
        for tensor in self._moving:
            data = tensor.data
            noise = torch.rand(data.shape, generator=generator, device=generator.device)
            noise = noise.mul_(2).sub_(1).mul_(self._nudge_size).to(data.device)
            if isinstance(tensor, nn.Parameter):
                # An adapter and a table of biases often start at 0, which has no scale.
                data.add_(noise, alpha=float(data.abs().mean()) or 0.1)
            else:
                data.mul_(noise.add_(1))  # which keeps a variance positive


def _held(model: nn.Module) -> dict[nn.Module, list[Any]]:
    """Return what each module's attributes refer to, but for its mode."""
    return {
        module: [*_leaves([v for name, v in vars(module).items() if name != "training"], _DEPTH)]
        for module in model.modules()
    }


def _leaves(values: Any, depth: int) -> Iterator[Any]:
    for value in values:
        if isinstance(value, dict):
            inner = list(value.values())
        elif isinstance(value, list | tuple | set | deque):
            inner = list(value)
        elif isinstance(value, Tensor | nn.Module | ModuleType | type):
            inner = None
        else:
            inner = list(getattr(value, "__dict__", {}).values()) or None
        if inner is None or not depth:
            yield value
        elif inner:
            yield from _leaves(inner, depth - 1)


def _changed(
    before: Mapping[nn.Module, list[Any]], after: Mapping[nn.Module, list[Any]]
) -> list[nn.Module]:
    return [m for m in before if list(map(id, before[m])) != list(map(id, after.get(m, ())))]


def _checksums(tensors: Sequence[Tensor]) -> list[float]:
    """Return the sum and the sum of squares of each dense tensor of real or complex numbers."""
    sums = []
    for tensor in tensors:
        if tensor.layout is torch.strided and not tensor.is_quantized:
            wide = widest_float(tensor.device)
            entries = tensor.detach().resolve_conj().reshape(-1)
            entries = torch.view_as_real(entries) if tensor.is_complex() else entries
            pieces = (piece.to(wide) for piece in entries.split(_PIECE))
            parts = [torch.stack([piece.sum(), piece.square().sum()]) for piece in pieces]
            sums += torch.stack(parts).sum(0).tolist()
    return sums
