"""Updates by optimizers that evaluate the loss themselves, such as L-BFGS and DimReduce."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from thalweg.core.scores import mean_loss
from thalweg.engine.boost.dim_reduce import DimReduceOptimizer
from thalweg.engine.state import ForwardSnapshot
from thalweg.engine.strategies.base import Strategy


def search(
    optimizer: Optimizer,
    strategy: Strategy,
    batches: Sequence[Any],
    start: ForwardSnapshot,
    loss: float,
) -> None:
    """Step from the gradient that is in place.

    Every evaluation sees the same batches and dropout, and leaves the buffers alone.
    """
    known = [loss]  # the first evaluation has been made

    def closure() -> Any:
        if known:
            return torch.tensor(known.pop(), dtype=torch.float64)
        with start.revisited():
            return torch.tensor(mean_loss(strategy.forward_backward(batches)), dtype=torch.float64)

    def trial() -> float:
        with start.revisited():
            return strategy.loss(batches)

    if isinstance(optimizer, DimReduceOptimizer):
        optimizer.step(closure, trial)
    else:
        optimizer.step(closure)
