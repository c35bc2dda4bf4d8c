"""The loss at any weights on a fixed set of samples, by calling the user's own code."""

import copy
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from itertools import repeat
from typing import Any

import torch
from torch import Tensor, nn

from thalweg.core import models, modes
from thalweg.core.backups import BufferBackup, ModelBackup
from thalweg.core.batches import clone, sample_count, to_device
from thalweg.core.norms import widest_float
from thalweg.core.objective import Objective
from thalweg.core.torch_compat import BatchNorm
from thalweg.diagnostics.landscape.point_results import weighted_means
from thalweg.diagnostics.mode_trial import ModeTrial
from thalweg.diagnostics.weight_backup import backup_of, before_writing, borrowing_weights
from thalweg.runs.snapshots import snapshot_of

Scalars = dict[str, Tensor]  # of one batch, with its "weight"


class EagerLoss:
    """Writes weights into the model and calls its loss. Use it within `preserved`.

    Args:
        model: The caller must keep it `unmerged` while this object is in use.

    Attributes:
        own: The model's parameters and the buffers of its state dict.
    """

    def __init__(self, model: nn.Module, objective: Objective, batches: Sequence[Any]) -> None:
        self.model, self.objective = model, objective
        self.device = models.device_of(model)
        self.batches = [to_device(batch, self.device) for batch in batches]
        self.own = dict(snapshot_of(model))
        self._aux = objective.aux_modules(model)
        self._buffer_owners = BufferBackup.owners(model, self._aux)
        self._rng = objective.rng(model)
        self._wide = widest_float(self.device)
        self._merges_or_caches: dict[frozenset[str], bool] = {}
        self._in_training: ModelBackup | None = None
        self._exits = ExitStack()

    def on(self, batches: Sequence[Any]) -> "EagerLoss":
        """Return the loss of the same model, in the same modes, on other batches of its device."""
        other = copy.copy(self)
        other.batches = list(batches)
        return other

    @contextmanager
    def preserved(self) -> Iterator[None]:
        """Restore the model's weights, its modes and the random streams when the block ends."""
        with (
            self._rng.preserved(),
            modes.evaluating(self._aux),
            borrowing_weights(self.model),
            torch.autocast(self.device.type, enabled=False),  # `precision` alone decides
            self._exits,
        ):
            yield

    def enter_eval_mode(self, moving: Collection[str]) -> None:
        """Stay in eval mode until `preserved` ends. Only these tensors will be written."""
        key = frozenset(moving)
        if key not in self._merges_or_caches:
            tensors = [t for name, t in self.own.items() if name in key and models.is_continuous(t)]
            tensors = [tensor for tensor in tensors if tensor.layout is torch.strided]
            trial = ModeTrial(self.model, lambda n: self.means(self.scalars(n))["loss"], tensors)
            self._merges_or_caches[key] = trial.merges_or_caches()
        self._in_training = backup_of(self.model) if self._merges_or_caches[key] else None
        if self._in_training is None:
            self._exits.enter_context(modes.evaluating(self.model))
        else:
            self._exits.callback(self._in_training.restore)

    @property
    def switches_modes(self) -> bool:
        """Whether eval mode merges or caches weights, so that it must be left to write them."""
        return self._in_training is not None

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Let the block write weights into the model, which then evaluates with them."""
        if self._in_training is None:
            yield
            return
        self._in_training.restore()
        yield
        self._rng.seed(0, "eval mode")
        self.model.eval()

    def load(self, weights: Mapping[str, Tensor]) -> None:
        """Write parameters and buffers into the model."""
        for name in self.own.keys() & weights.keys():
            before_writing([self.own[name]])
            models.overwrite(self.own[name], weights[name].detach())

    def autocast(self, precision: str) -> AbstractContextManager[Any]:
        """Compute in this precision for the length of a block."""
        if precision == "fp32":
            return nullcontext()
        # The cache would keep the first point's weights.
        return torch.autocast(self.device.type, torch.bfloat16, cache_enabled=False)

    def scalars(
        self,
        count: int | None = None,
        *,
        recompute: bool = False,
        mode: AbstractContextManager[Any] | None = None,
    ) -> list[Scalars]:
        """Call the loss on the batches, or on the first `count`, without waiting for it."""
        # No point may see a buffer that another has changed in place,
        buffers = BufferBackup(self._buffer_owners)
        # nor the casts of the weights that an autocast within the loss has cached.
        torch.clear_autocast_cache()
        try:
            if recompute:
                self._estimate_statistics()
            return [*map(self._call, range(count or len(self.batches)), repeat(mode))]
        finally:
            buffers.restore()
            torch.clear_autocast_cache()

    def pack(self, scalars: Iterable[Tensor]) -> Tensor:
        """Put scalars in one vector on the device."""
        later = self.device.type == "cuda"
        return torch.stack([s.to(self.device, self._wide, non_blocking=later) for s in scalars])

    def means(self, scalars: Sequence[Scalars]) -> dict[str, float]:
        """Average what `scalars` returned, waiting for the device once."""
        packed = self.pack(value for batch in scalars for value in batch.values())
        return weighted_means([list(batch) for batch in scalars], packed.tolist())

    def _call(self, position: int, mode: AbstractContextManager[Any] | None = None) -> Scalars:
        self._rng.seed(0, "evaluation", position)
        batch = clone(self.batches[position])
        with mode or nullcontext():
            values, weight = self.objective.unweighted(self.model, batch)
        if weight is None:
            count = sample_count(batch)
            weight = torch.tensor(count or self.objective(self.model, batch).weight)
        scalars = values | {"weight": weight}
        return {name: s.detach() if s.requires_grad else s for name, s in scalars.items()}

    def _estimate_statistics(self) -> None:
        """Set each BatchNorm's running statistics to the mean of the batches', by their sizes."""
        momenta = {norm: norm.momentum for norm in batch_norms(self.model)}
        sizes = [sample_count(batch) or 1 for batch in self.batches]
        seen = 0
        try:
            for norm in momenta:
                norm.reset_running_stats()
                norm.training = True
            for position, size in enumerate(sizes):
                if size > 1 or max(sizes) == 1:  # a lone sample may have no variance
                    seen += size
                    for norm in momenta:
                        norm.momentum = size / seen
                    self._call(position)
        finally:
            for norm, momentum in momenta.items():
                norm.momentum, norm.training = momentum, False


def batch_norms(model: nn.Module) -> list[BatchNorm]:
    """Return the layers that keep running statistics over batches."""
    return [m for m in model.modules() if isinstance(m, BatchNorm) and m.track_running_stats]
