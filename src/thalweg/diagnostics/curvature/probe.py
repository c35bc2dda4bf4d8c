"""Sharpness as a column of a run's history."""

import math

from torch import nn

from thalweg.core.checks import check_int
from thalweg.core.objective import Loss, Objective
from thalweg.core.probes import Probe
from thalweg.core.seeding import MAX_SEED
from thalweg.data.eval_data import Data, draw_samples
from thalweg.diagnostics.curvature.double_backward import NotFiniteError
from thalweg.diagnostics.curvature.eigenvalues import checked_tolerance, sharpness


def sharpness_probe(
    loss: Loss,
    data: Data,
    *,
    every: int = 100,
    samples: int = 2048,
    tolerance: float = 1e-3,
    seed: int = 0,
) -> Probe:
    """Return a probe for `fit(probes=[...])` that adds "sharpness" to the history.

    The samples are drawn now, and each measurement starts from the same vector. So a value depends
    on the weights alone, and a resumed run has the history of an unbroken one. It is NaN where
    the loss is not finite. The arguments are those of `sharpness` and `Probe`.

    Example:
        >>> import torch
        >>> batches = [(torch.tensor([[3.0, 0.0], [0.0, 1.0]]), torch.zeros(2, 1))]
        >>> sharpness_probe("l2_loss", batches, every=10)(nn.Linear(2, 1, bias=False))
        {'sharpness': 4.5}
    """
    Objective(loss, "validate")  # so that a wrong loss is refused before training
    tolerance = checked_tolerance(tolerance)
    seed = check_int("seed", seed, least=0, most=MAX_SEED)
    batches = draw_samples(data, check_int("samples", samples, least=1), seed)

    def measure(model: nn.Module) -> dict[str, float]:
        try:
            found = sharpness(model, loss, batches, tolerance=tolerance, seed=seed)
        except NotFiniteError:
            return {"sharpness": math.nan}
        return {"sharpness": found.eigenvalues[0]}

    return Probe(measure, every=every)
