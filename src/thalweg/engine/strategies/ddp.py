"""Data parallelism: every rank has the whole model, and DDP averages the gradients."""

import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from thalweg.core import torch_compat
from thalweg.core.batches import PaddingBatch
from thalweg.core.norms import all_finite, densify, gradients_of
from thalweg.core.objective import Score
from thalweg.engine.boost.adasum import Nodes
from thalweg.engine.forward_snapshot import ForwardSnapshot
from thalweg.engine.strategies.distributed import Distributed, Scoring, score_through
from thalweg.engine.strategies.single import Parts, nodes_behind


class DDP(Distributed):
    """Wraps the loss in DDP, which sends gradients while the backward pass is still running."""

    _is_unchecked = True

    def __init__(self, model: nn.Module, parts: Parts, nodes: Nodes | None) -> None:
        super().__init__(model, parts)
        self._nodes = nodes
        self.team = nodes.own if nodes else self.team
        self._wrapper = self._wrap()

    def score(self, batch: Any) -> Score:
        score = super().score(batch)
        if score.weight > 0 or score.loss.requires_grad or self.batch_norm:
            return score
        # DDP waits for a backward pass, so it needs something to go through.
        anchor = next(p for p in self.model.parameters() if p.requires_grad)
        return Score(score.values | {"loss": anchor.sum().real}, 0.0)

    def check(self, score: Score) -> Tensor:
        if self._is_unchecked:
            self._is_unchecked = False
            if any(n.name() == "CheckpointFunctionBackward" for n in nodes_behind(score.loss)):
                raise ValueError(
                    "The model uses checkpoint(..., use_reentrant=True), which hides its layers "
                    "from DDP. Pass use_reentrant=False."
                )
        return super().check(score)

    def settle(self, batch: Any) -> None:
        """DDP remembers which parameters a replay reached, until it next communicates."""
        with ForwardSnapshot(self._buffer_owners, self._device).revisited(), self.computing():
            self.backward(self._watched(PaddingBatch(batch)))
        self.clear()

    def _wrap(self) -> DistributedDataParallel:
        scoring = Scoring(self.model)
        # Never used. Without one, DDP would advise against looking for unused parameters.
        scoring.idle = nn.Parameter(torch.zeros(1, device=self._device))
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            return DistributedDataParallel(
                scoring,
                process_group=self._nodes.group if self._nodes else None,
                broadcast_buffers=False,  # done after each step, so that a checkpoint holds for all
                init_sync=False,
                # This also keeps DDP from reordering its buckets after the first step, which
                # would change the order of sums, and so a resumed run's bits.
                find_unused_parameters=True,
            )

    def _averaging(self, *, last: bool) -> AbstractContextManager[object]:
        return nullcontext() if last else self._wrapper.no_sync()

    def _watched(self, batch: Any) -> Score:
        return score_through(self._wrapper, partial(self.score, batch))

    def _abandon(self) -> None:
        # Otherwise DDP would send the next pass's gradients, even under `no_sync`.
        if not torch_compat.reset_reducer(self._wrapper):
            self._wrapper = self._wrap()

    def _averaged(self, weight: float) -> None:
        if self._nodes is None:
            return
        # All nodes skip an overflow together, and their scalers must see it in the same layers.
        densify(self._parameters)
        if self.ranks.any(not all_finite(gradients_of(self._parameters))):
            for parameter in self._parameters:
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
                dist.all_reduce(parameter.grad)
        elif weight == 0:
            self.clear()


class UserDDP(DDP):
    """Goes through the DDP that the user has put around the model, with its settings and hooks."""

    _is_unchecked, _is_averaging = False, False
    _is_new = True

    def score(self, batch: Any) -> Score:
        with nullcontext() if self._is_averaging else self._wrapper.no_sync():
            return Distributed.score(self, batch)  # no anchor could reach the user's wrapper

    def gradients(self, batches: Sequence[Any]) -> tuple[list[Score], list[Tensor]]:
        if self._is_new:  # DDP reorders its buckets after its first pass, so get that over with
            self._is_new = False
            self.settle(batches[0])
        return super().gradients(batches)

    def _wrap(self) -> DistributedDataParallel:
        return next(m for m in self.model.modules() if isinstance(m, DistributedDataParallel))

    def _watched(self, batch: Any) -> Score:
        self._is_averaging = True
        try:
            return self.score(batch)
        finally:
            self._is_averaging = False
