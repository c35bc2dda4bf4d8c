"""Weighted means over held-out data."""

from collections.abc import Iterable
from contextlib import nullcontext
from functools import partial
from itertools import chain
from typing import Any

from torch import nn

from thalweg.core import metrics, models, modes
from thalweg.core.backups import keeping_buffers
from thalweg.core.batches import PaddingBatch, clone, to_device
from thalweg.core.checks import known_name
from thalweg.core.objective import Losses, Objective, at_step_of
from thalweg.core.scores import HostCopy, Score, summed, weighted_means
from thalweg.data.eval_data import Data, EvalData
from thalweg.engine.strategies.sharded_model import ShardedModel
from thalweg.parallel.context import DistContext
from thalweg.parallel.devices import Devices, moved_to
from thalweg.parallel.launch import launch


def evaluate(
    model: nn.Module, loss: Losses, data: Data, *, mode: str = "validate", devices: Devices = None
) -> dict[str, float]:
    """Return the weighted mean of the loss, and of each metric that it returns.

    A torchmetrics object among those is computed over all the data. The model runs in eval mode
    and in its own dtype. Its modes and buffers, and the random streams, are left as they were.

    Args:
        loss: As for `fit`. A dict of losses gives "<key>/loss" for each, and their sum as "loss".
        data: A DataLoader or a list of batches. Each sample counts once, on any number of ranks.
        mode: "validate" or "test": which step method answers when `loss` is None.
        devices: Where to compute, as for `fit`. None stays where the model is, or under torchrun
            joins the other ranks, which must all make this call. 1 works alone.

    Example:
        >>> import torch
        >>> batches = [(torch.ones(n), torch.zeros(n)) for n in (3, 1)]
        >>> evaluate(nn.Identity(), "l2_loss", batches)
        {'loss': 0.5}
    """
    models.require_module(model)
    mode = known_name("mode", mode, ("validate", "test"))
    objective = Objective(at_step_of(model, loss), mode, several=True)

    def work(ranks: DistContext) -> dict[str, float]:
        eval_data = EvalData(data, ranks=ranks)
        eval_data.warn_of_dropped_samples()
        with moved_to(model, ranks.device), eval_data.once() as batches:
            return Evaluator(model, objective, ranks).means(batches)

    return launch(devices, work)


class Evaluator:
    """Scores this rank's batches without a trace in the model, and pools them with the others'."""

    def __init__(
        self, model: nn.Module | ShardedModel, objective: Objective, ranks: DistContext
    ) -> None:
        self._shards = model if isinstance(model, ShardedModel) else None
        self._model = model.computing if isinstance(model, ShardedModel) else model
        self._objective, self._ranks = objective, ranks
        self._device, self._rng = models.device_of(self._model), objective.rng(self._model)
        self._everything = nn.ModuleList([self._model, objective.aux_modules(self._model)])
        found = metrics.metrics_in((self._model, objective.loss))
        self._metrics = [metric.to(self._device) for metric in found]

    def means(self, batches: Iterable[Any]) -> dict[str, float]:
        """Return the same values on every rank."""
        ranks, objective = self._ranks, self._objective
        returned = objective.returned_metrics = {}
        scores: dict[str, list[Score]] = {child: [] for child in objective.children or [""]}
        with (
            self._rng.preserved(),
            modes.evaluating(self._everything),
            keeping_buffers(self._everything),
            metrics.counting(self._metrics, ranks.gather, ranks.is_rank_zero),
        ):
            try:
                for position, batch in enumerate(batches):
                    for child, own in scores.items():
                        own.append(self._score(batch, position, child))
            finally:
                objective.returned_metrics = None
                if self._shards:
                    self._shards.release()
        by_child = {
            child: weighted_means(chain(*ranks.gather(HostCopy(own).scores())))
            for child, own in scores.items()
        }
        means = summed(by_child) if objective.children else by_child[""]
        computed = (
            metrics.computed(returned, self._metrics) if ranks.is_rank_zero and returned else {}
        )
        return means | ranks.broadcast(computed)

    def _score(self, batch: Any, position: int, child: str) -> Score:
        self._objective.child = child
        batch = clone(batch) if child else batch  # a loss that works in place would reach the next
        self._rng.seed(0, "evaluation", position, *self._ranks.salt)
        compute = partial(self._objective, self._model, to_device(batch, self._device))
        with metrics.unseen(self._metrics) if isinstance(batch, PaddingBatch) else nullcontext():
            return (self._shards.score(compute) if self._shards else compute()).detach()
