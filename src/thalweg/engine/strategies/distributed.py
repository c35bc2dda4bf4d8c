"""What DDP and FSDP share: the ranks' gradient is that of one device on all their samples."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

from torch import Tensor, nn

from thalweg.core import torch_compat
from thalweg.core.backups import BufferBackup
from thalweg.core.batches import PaddingBatch
from thalweg.core.norms import multiply_
from thalweg.core.scores import Score
from thalweg.engine.strategies.base import Components, NoGradientError
from thalweg.engine.strategies.single import SingleDevice, parameters_behind
from thalweg.engine.strategies.sync_batch_norm import SyncBatchNorm


class LossModule(nn.Module):
    """The loss as a module's forward pass, around which DDP and FSDP put their hooks.

    So the loss gets the plain model, and may call its step methods or any of its parts.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, compute: Callable[[], Tensor]) -> Tensor:
        return compute()


def score_through(wrapper: nn.Module, compute: Callable[[], Score]) -> Score:
    """Run `compute` as the forward pass of a wrapped `LossModule`."""
    scores = []

    def loss() -> Tensor:
        scores.append(compute())
        return scores[0].loss

    wrapped_loss = wrapper(loss)
    return Score(scores[0].values | {"loss": wrapped_loss}, scores[0].weight)


class Distributed(SingleDevice):
    """Weights each rank's loss by its part in the batch, so that their plain mean is right.

    Attributes:
        group: The ranks that average their gradients: all of them, or a node of Adasum.
        batch_norm: Shares the statistics within the group, if the recipe asks for that.
    """

    def __init__(self, model: nn.Module, components: Components) -> None:
        super().__init__(model, components)
        self.group = range(self.ranks.size)
        self.batch_norm: SyncBatchNorm | None = None
        stored = {id(tensor) for tensor in self.model.state_dict(keep_vars=True).values()}
        self._stored_buffers = [
            (owner, key)
            for owner in BufferBackup.owners(model)
            for key, buffer in torch_compat.own_buffers(owner).items()
            if id(buffer) in stored
        ]

    @contextmanager
    def computing(self) -> Iterator[None]:
        with super().computing(), self._synced_batch_norm():
            yield

    def forward(self, batch: Any) -> Score:
        if self.batch_norm:
            self.batch_norm.counts = not isinstance(batch, PaddingBatch)
        return super().forward(batch)

    def scaled_loss(self, score: Score) -> Tensor:
        if score.weight == 0 and not score.loss.requires_grad:
            raise ValueError(
                "The loss returned a constant with weight 0, but the other ranks need this one's "
                "backward pass. Return a loss of the model's output, which may be NaN at weight 0."
            )
        return super().scaled_loss(score)

    def backward(self, score: Score, share: float | Tensor = 1.0) -> None:
        with ExitStack() as hooks:
            for parameter in parameters_behind(score.loss) if score.weight == 0 else ():
                hooks.enter_context(parameter.register_hook(_finite))  # its loss may be NaN
            self._precision.backward(self.scaled_loss(score) * (share if score.weight else 0.0))

    def forward_backward(self, batches: Sequence[Any], *, wait: bool = True) -> list[Score]:
        self.zero_grad()
        own, total = [], 0.0
        for index, batch in enumerate(batches, 1):
            restore, last = self._state.backup(), index == len(batches)
            with self.computing(), self._gradient_sync(last=last):
                own.append((score := self._synced_forward(batch)).detach())
                # The last batch's message brings all the scores, which saves a collective.
                weight, scores = self._exchange(score, own if last else [])
                total += weight
                if 0 < weight < total:
                    multiply_(self.gradients(), 1 - weight / total)
                self.backward(score, len(self.group) * score.weight / (total or 1))
            if weight == 0:
                restore()
        self._after_sync(total)
        self.ranks.copy_from_rank_zero(getattr(owner, key) for owner, key in self._stored_buffers)
        self._unscale()
        return scores

    def abandon(self) -> None:
        self.zero_grad()
        self._reset()

    def loss(self, batches: Sequence[Any]) -> float:
        with self._synced_batch_norm():
            return super().loss(batches)

    def _exchange(self, score: Score, scores: list[Score]) -> tuple[float, list[Score]]:
        """Return the group's weight for the batch that gave `score`, and every rank's `scores`."""
        lacks_gradient = score.weight > 0 and not score.loss.requires_grad
        everyone, extras = self._scores.gather(scores, len(scores), [score.weight, lacks_gradient])
        weights, lacking = zip(*extras, strict=True)
        if any(lacking):  # all raise, so that all try again if a freezing plan is the cause
            self._reset()
            raise NoGradientError(
                f"The loss of rank {lacking.index(True)} does not depend on any trainable "
                "parameter. Compute it from the model's output, or give it the weight 0."
            )
        return sum(weights[rank] for rank in self.group), everyone

    def _synced_batch_norm(self) -> AbstractContextManager[object]:
        return self.batch_norm.applied() if self.batch_norm else nullcontext()

    def _gradient_sync(self, *, last: bool) -> AbstractContextManager[object]:
        """Enclose one batch's passes, of which only the last need communicate."""
        return nullcontext()

    def _synced_forward(self, batch: Any) -> Score:
        """Run a forward pass whose backward pass will average the gradients."""
        return self.forward(batch)

    def _reset(self) -> None:
        """Forget passes that will not end in an average."""

    def _after_sync(self, weight: float) -> None:
        """Finish the gradients, which are a mean over this much weight."""


def _finite(grad: Tensor) -> Tensor:
    return grad if grad.is_sparse else grad.nan_to_num(0.0, 0.0, 0.0)
