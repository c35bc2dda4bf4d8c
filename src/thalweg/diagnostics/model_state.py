"""Switching the modes of a model whose `train()` does more than set flags, and undoing that.

An adapter may add itself into a frozen weight in `train(False)`, and subtract itself in
`train(True)`. That is only right if its weights are written in training mode, and it rounds.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from thalweg.core import models, modes
from thalweg.core.seeding import RNGState
from thalweg.diagnostics.weight_backup import backup_of, watching_writes

# Packages whose `train()` only sets flags, so that their models need no backup.
_PLAIN_SWITCHES = ("torch.", "transformers.modeling_utils")


def overriding(model: nn.Module) -> list[nn.Module]:
    """Return the modules that have a `train()` or an `eval()` of their own."""

    def is_plain(method: object) -> bool:
        return (getattr(method, "__module__", None) or "").startswith(_PLAIN_SWITCHES)

    return [m for m in model.modules() if not (is_plain(m.train) and is_plain(m.eval))]


@contextmanager
def undoing_switches(model: nn.Module) -> Iterator[None]:
    """Undo to the bit what the model's own `train()` and `eval()` do within the block."""
    if not overriding(model):
        yield
        return
    with _restored(model), watching_writes():
        yield


@contextmanager
def unmerged(model: nn.Module) -> Iterator[None]:
    """Have the weights as training sees them for the length of the block, whatever the mode.

    Writes to frozen weights are not watched within the block. So before it leaves training mode, it
    must run a `ModeTrial`, which finds and backs up the ones that `eval()` changes.
    """
    if not overriding(model):
        yield
        return
    with _restored(model):
        with watching_writes():
            modes.switch(model, True)
        yield


@contextmanager
def _restored(model: nn.Module) -> Iterator[None]:
    backup, rng = backup_of(model), RNGState(models.device_of(model))
    try:
        with rng.preserved():
            yield
    finally:
        with rng.preserved(), watching_writes():
            backup.restore()
