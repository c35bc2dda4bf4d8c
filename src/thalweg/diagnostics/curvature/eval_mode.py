"""An eval mode in which autograd reaches every weight, also one that `eval()` merges or caches."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from thalweg.core import models, modes
from thalweg.diagnostics.curvature.double_backward import NoCurvatureError, NotFiniteError
from thalweg.diagnostics.mode_trial import ModeTrial
from thalweg.diagnostics.model_state import overriding
from thalweg.diagnostics.weight_backup import backup_of

Rewrite = Callable[[Callable[[], None]], None]


@contextmanager
def evaluating_with_gradients(
    model: nn.Module, loss: Callable[[int | None], float], parameters: Sequence[Tensor]
) -> Iterator[Rewrite]:
    """Make `model` compute the loss of eval mode as a function of `parameters`.

    The arguments are those of `ModeTrial`. It yields `rewrite(write)`, which calls a function that
    changes the weights, so that no cache outlives them.
    """
    trial = ModeTrial(model, loss, parameters)
    switch = _switch_that_follows(model, trial) if trial.merges_or_caches() else None
    del trial  # and its copy of the weights
    if switch is None:
        with modes.evaluating(model), torch.enable_grad():
            yield lambda write: write()
        return
    backup = backup_of(model)

    def rewrite(write: Callable[[], None]) -> None:
        backup.restore()
        write()
        switch()

    try:
        switch()
        yield rewrite
    finally:
        backup.restore()


def _switch_that_follows(model: nn.Module, trial: ModeTrial) -> Callable[[], object]:
    """Find a way to give the loss of plain evaluation that hides no weight from autograd."""
    if (plain := trial.plain) is None:
        raise NotFiniteError("The loss is not finite near these weights: it has no curvature.")
    # A merged product rounds otherwise, and on a GPU convolutions run in TensorFloat-32.
    rounding = 5e-3 if models.device_of(model).type == "cuda" else 1e-4
    suspects = [*plain.changed, *overriding(model)]
    # First keep the suspects in training mode, which neither merges nor caches, but gives another
    # loss if they have dropout. Then clear every flag without calling their `train(False)`.
    for spared in (plain.changed, suspects, []):
        switch = partial(_set_flags, model, spared)
        found = trial.written_after(switch)
        if found is not None and math.isclose(found.loss, plain.loss, rel_tol=rounding):
            return switch
    if not trial.merges():
        caches = [t for t in plain.made if t.is_floating_point()]
        again = trial.repeated()
        carries_state = again is not None and again.loss != plain.loss  # which is no cache
        if carries_state or (caches and all(cache.requires_grad for cache in caches)):
            return model.eval
    names = {module: name for name, module in model.named_modules()}
    culprit = next(iter(suspects), model)
    raise NoCurvatureError(
        f"In eval mode, {names[culprit] or 'the model'} ({type(culprit).__name__}) merges or "
        "caches weights where autograd cannot follow them, and without that it gives another "
        "loss. Switch the merging or the cache off, or set its dropout to 0."
    )


def _set_flags(model: nn.Module, spared: Collection[nn.Module]) -> None:
    for module in model.modules():
        module.training = module in spared
