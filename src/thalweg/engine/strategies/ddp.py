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

from thalweg.core import models, torch_compat
from thalweg.core.batches import PaddingBatch, clone
from thalweg.core.norms import all_finite, densify, gradients_of
from thalweg.core.patching import requiring_grad
from thalweg.core.scores import Score
from thalweg.engine.boost.adasum import Nodes
from thalweg.engine.state import ForwardSnapshot
from thalweg.engine.strategies.base import Components
from thalweg.engine.strategies.distributed import Distributed, LossModule, score_through
from thalweg.engine.strategies.unused_parameters import UnusedParameters


class DDP(Distributed):
    """Wraps the loss in DDP, which sends gradients while the backward pass is still running.

    DDP searches for unused parameters only from the first step on that has had some. Its buckets
    are the same either way, since they decide the order of sums, and so a resumed run's bits.

    Args:
        sync_batch_norm: Makes DDP search from the start. Otherwise a rank that holds back a bucket
            would send it after BatchNorm's sums, and the other ranks before them.
    """

    _is_unchecked = True
    _unused: UnusedParameters | None = None  # while DDP does not search

    def __init__(
        self, model: nn.Module, components: Components, nodes: Nodes | None, sync_batch_norm: bool
    ) -> None:
        super().__init__(model, components)
        self._nodes = nodes
        self.group = nodes.own if nodes else self.group
        self._averaged = [parameter for parameter in model.parameters() if parameter.requires_grad]
        has_own = any(isinstance(layer, nn.SyncBatchNorm) for layer in model.modules())
        self._wrapper = self._wrap(searching=sync_batch_norm or has_own)

    def forward(self, batch: Any) -> Score:
        score = super().forward(batch)
        if score.weight > 0 or score.loss.requires_grad or self.batch_norm:
            return score
        # DDP waits for a backward pass, so it needs something to go through.
        anchor = next(p for p in self.model.parameters() if p.requires_grad)
        return Score(score.values | {"loss": anchor.sum().real}, 0.0)

    def scaled_loss(self, score: Score) -> Tensor:
        if self._is_unchecked:
            self._is_unchecked = False
            nodes = models.autograd_nodes([score.loss])
            if any(node.name() == "CheckpointFunctionBackward" for node in nodes):
                raise ValueError(
                    "The model uses checkpoint(..., use_reentrant=True), which hides its layers "
                    "from DDP. Pass use_reentrant=False."
                )
        return super().scaled_loss(score)

    def discard(self, batch: Any) -> None:
        self.zero_grad()
        self._reset()  # DDP remembers which parameters a pass reached, until it next communicates

    def _wrap(self, *, searching: bool) -> DistributedDataParallel:
        module, group = LossModule(self.model), self._nodes.group if self._nodes else None
        # A search always finds this parameter unused, so DDP never warns of a needless search.
        module.flag = flag = nn.Parameter(torch.zeros(1, device=self._device))
        buckets = None if searching else torch_compat.fixed_buckets()
        if self._unused:
            self._unused.close()
        with (
            warnings.catch_warnings(action="ignore", category=FutureWarning),
            # DDP takes the parameters that are trainable now, and some may have been frozen since.
            requiring_grad(self.model.parameters(), False),
            requiring_grad(self._averaged, True),
        ):
            self._unused = UnusedParameters(self._averaged, flag, group) if buckets else None
            return DistributedDataParallel(
                module,
                process_group=group,
                broadcast_buffers=False,  # done after each step, so that a checkpoint holds for all
                init_sync=False,
                find_unused_parameters=buckets is None,
                **buckets or {},
            )

    def _gradient_sync(self, *, last: bool) -> AbstractContextManager[object]:
        return nullcontext() if last else self._wrapper.no_sync()

    def _synced_forward(self, batch: Any) -> Score:
        score = score_through(self._wrapper, partial(self.forward, batch))
        if self._unused:
            self._unused.before_backward()
        return score

    def _reset(self) -> None:
        # Otherwise DDP would send the next pass's gradients, even under `no_sync`.
        if not torch_compat.reset_reducer(self._wrapper):
            self._wrapper = self._wrap(searching=True)

    def _after_sync(self, weight: float) -> None:
        if self._unused and self._unused.complete_average():
            # Without the search, an unused parameter holds back its bucket and all later ones.
            self._wrapper = self._wrap(searching=True)
        elif self._unused:
            self._reset()  # or DDP would reorder its buckets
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
            self.zero_grad()


class UserDDP(DDP):
    """Goes through the DDP that the user has put around the model, with its settings and hooks."""

    _is_unchecked, _is_syncing = False, False
    _is_new = True
    works_alone = _may_freeze = False  # unless told otherwise, DDP waits for every gradient

    def forward(self, batch: Any) -> Score:
        with nullcontext() if self._is_syncing else self._wrapper.no_sync():
            return Distributed.forward(self, batch)  # DDP's stand-in loss would bypass the wrapper

    def backward(self, score: Score, share: float | Tensor = 1.0) -> None:
        if not self._is_new:  # under static_graph, the first must communicate, as `discard`'s does
            super().backward(score, share)

    def forward_backward(self, batches: Sequence[Any], *, wait: bool = True) -> list[Score]:
        if self._is_new:  # DDP reorders its buckets after its first pass, so get that over with
            self.discard(batches[0])
        return super().forward_backward(batches)

    def discard(self, batch: Any) -> None:
        # With a pass of weight 0, since a reset would have DDP reorder its buckets again.
        self._is_new = False
        self.zero_grad()
        with ForwardSnapshot(self._state).revisited(), self.computing():
            self.backward(self._synced_forward(PaddingBatch(clone(batch))))
        self.zero_grad()

    def abandon(self) -> None:
        self.zero_grad()
        self._is_new = True  # the next step begins with `discard`

    def _wrap(self, *, searching: bool) -> DistributedDataParallel:
        return next(m for m in self.model.modules() if isinstance(m, DistributedDataParallel))

    def _synced_forward(self, batch: Any) -> Score:
        self._is_syncing = True
        try:
            return self.forward(batch)
        finally:
            self._is_syncing = False
