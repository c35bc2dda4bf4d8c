"""The strategy for a model that FSDP2 divides among the ranks."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from thalweg.core.norms import wide_norm
from thalweg.core.scores import Score
from thalweg.engine.strategies.base import Components
from thalweg.engine.strategies.distributed import Distributed
from thalweg.engine.strategies.sharded_model import ShardedModel
from thalweg.engine.strategies.single import parameters_behind


class FSDP(Distributed):
    """Averages the gradient after every batch, since a whole one would take too much memory."""

    works_alone = False

    def __init__(self, shards: ShardedModel, components: Components) -> None:
        super().__init__(shards.computing, components)
        self._shards, self._parameter_count = shards, len([*self.model.parameters()])

    @contextmanager
    def computing(self) -> Iterator[None]:
        with super().computing():
            yield
        self._shards.release()

    def forward(self, batch: Any) -> Score:
        return self._shards.score(partial(super().forward, batch))

    def backward(self, score: Score, share: float | Tensor = 1.0) -> None:
        used = self._shards.places_of(parameters_behind(score.loss) if score.weight else ())
        super().backward(score, share)
        self._shards.take_gradients(self.ranks.union(used, below=self._parameter_count))

    def abandon(self) -> None:
        self.zero_grad()
        self._shards.abandon()

    def external_params(self, score: Score) -> set[Tensor]:
        return self._shards.external_among(parameters_behind(score.loss))

    def norm(self, grads: Sequence[Tensor]) -> Tensor:
        square = super().norm(grads).to(self._device).square()
        torch.distributed.all_reduce(square)
        return square.sqrt()

    def wide_norm(self, grads: Sequence[Tensor]) -> float:
        return math.hypot(*self.ranks.gather(wide_norm(grads)))
