"""The passes of several ranks, whose gradient is that of one device on all their samples."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

from torch import Tensor, nn

from thalweg.core import models, torch_compat
from thalweg.core.batches import PaddingBatch
from thalweg.core.objective import Score, fetched, scores_from
from thalweg.engine.strategies.single import NoGradientError, Parts, SingleDevice, parameters_behind
from thalweg.engine.strategies.sync_batch_norm import SyncBatchNorm


class Scoring(nn.Module):
    """The loss as a module's forward pass, which is what DDP and FSDP watch.

    So the loss gets the plain model, and may call its step methods or any of its parts.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, compute: Callable[[], Tensor]) -> Tensor:
        return compute()


def score_through(wrapper: nn.Module, compute: Callable[[], Score]) -> Score:
    """Run `compute` as the forward pass of a wrapped `Scoring`."""
    scores = []

    def loss() -> Tensor:
        scores.append(compute())
        return scores[0].loss

    watched = wrapper(loss)
    return Score(scores[0].values | {"loss": watched}, scores[0].weight)


class Distributed(SingleDevice):
    """Weights each rank's loss by its part in the batch, so that their plain mean is right.

    Attributes:
        team: The ranks that average their gradients: all of them, or a node of Adasum.
        batch_norm: Shares the statistics within the team, if the recipe asks for that.
    """

    def __init__(self, model: nn.Module, parts: Parts) -> None:
        super().__init__(model, parts)
        self.team = range(self.ranks.size)
        self.batch_norm: SyncBatchNorm | None = None
        stored = {id(tensor) for tensor in self.model.state_dict(keep_vars=True).values()}
        self._stored_buffers = [
            (owner, key)
            for owner in self._buffer_owners
            for key, buffer in torch_compat.own_buffers(owner).items()
            if id(buffer) in stored
        ]

    @contextmanager
    def computing(self) -> Iterator[None]:
        with super().computing(), self._sharing():
            yield

    def score(self, batch: Any) -> Score:
        if self.batch_norm:
            self.batch_norm.counts = not isinstance(batch, PaddingBatch)
        return super().score(batch)

    def check(self, score: Score) -> Tensor:
        if score.weight == 0 and not score.loss.requires_grad:
            raise ValueError(
                "The loss returned a constant with weight 0, but the other ranks need this one's "
                "backward pass. Return a loss of the model's output, which may be NaN at weight 0."
            )
        return super().check(score)

    def backward(self, score: Score, share: float = 1.0) -> None:
        with ExitStack() as hooks:
            for parameter in parameters_behind(score.loss) if score.weight == 0 else ():
                hooks.enter_context(parameter.register_hook(_finite))  # its loss may be NaN
            self._precision.backward(self.check(score) * (share if score.weight else 0.0))

    def gradients(self, batches: Sequence[Any]) -> tuple[list[Score], list[Tensor]]:
        self.clear()
        own, total = [], 0.0
        for index, batch in enumerate(batches, 1):
            buffers, last = models.BufferBackup(self._buffer_owners), index == len(batches)
            with self.computing(), self._averaging(last=last):
                own.append((score := self._watched(batch)).detach())
                # The last batch's message brings all the scores, which saves the step one.
                weight, scores = self._exchange(score, own if last else [])
                total += weight
                if 0 < weight < total:
                    self._multiply(1 - weight / total)
                self.backward(score, len(self.team) * score.weight / (total or 1))
            if weight == 0:
                buffers.restore()
        self._averaged(total)
        self.ranks.copy_from_rank_zero(getattr(owner, key) for owner, key in self._stored_buffers)
        return scores, self._unscaled()

    def loss(self, batches: Sequence[Any]) -> float:
        with self._sharing():
            return super().loss(batches)

    def _exchange(self, score: Score, scores: list[Score]) -> tuple[float, list[Score]]:
        """Return the team's weight for the batch that gave `score`, and every rank's `scores`."""
        lacks_gradient = score.weight > 0 and not score.loss.requires_grad
        message = score.weight, lacks_gradient, fetched(scores)
        weights, lacking, everyone = zip(*self.ranks.gather(message), strict=True)
        if any(lacking):  # all raise, so that all try again if a freezing plan is the cause
            self._abandon()
            raise NoGradientError(
                f"The loss of rank {lacking.index(True)} does not depend on any trainable "
                "parameter. Compute it from the model's output, or give it the weight 0."
            )
        return sum(weights[rank] for rank in self.team), scores_from(everyone)

    def _sharing(self) -> AbstractContextManager[object]:
        return self.batch_norm.applied() if self.batch_norm else nullcontext()

    def _averaging(self, *, last: bool) -> AbstractContextManager[object]:
        """Enclose one batch's passes, of which only the last need communicate."""
        return nullcontext()

    def _watched(self, batch: Any) -> Score:
        """Run a forward pass whose backward pass leads to the average."""
        return self.score(batch)

    def _abandon(self) -> None:
        """Forget a forward pass that will get no backward pass."""

    def _averaged(self, weight: float) -> None:
        """Finish the gradients, which are a mean over this much weight."""


def _finite(grad: Tensor) -> Tensor:
    return grad if grad.is_sparse else grad.nan_to_num(0.0, 0.0, 0.0)
