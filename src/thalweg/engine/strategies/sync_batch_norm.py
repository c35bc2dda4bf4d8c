"""BatchNorm over the samples of all ranks.

Unlike torch's `SyncBatchNorm`, it runs on any back end, leaves the model's layers as they are, and
can leave out a rank whose batch is only padding.
"""

from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from thalweg.core import torch_compat
from thalweg.core.models import plain_name, unwrap
from thalweg.core.norms import widened
from thalweg.core.patching import replacing_method
from thalweg.core.torch_compat import BatchNorm


class SyncBatchNorm:
    """Makes the model's BatchNorm layers in training mode pool their statistics.

    Attributes:
        counts: Whether this rank's present batch counts in the statistics. Padding does not.
    """

    def __init__(self, model: nn.Module, group: Any) -> None:
        layers = {n: m for n, m in unwrap(model).named_modules() if isinstance(m, BatchNorm)}
        for name, layer in layers.items():
            if type(layer).forward not in (BatchNorm.forward, nn.SyncBatchNorm.forward):
                raise ValueError(
                    f"sync_batch_norm would bypass the forward method of {plain_name(name)!r}, a "
                    f"{type(layer).__name__}. Use torch's own BatchNorm there, or leave it off."
                )
        self._layers, self._group = list(layers.values()), group
        # Not as a decorator, for which importing this module would load the whole compiler.
        self._forward = torch.compiler.disable(self._normalise)
        self.counts = True

    def applied(self) -> AbstractContextManager[None]:
        """Enclose the forward and the backward pass, which may recompute."""
        training = [layer for layer in self._layers if layer.training]
        return replacing_method("forward", {m: partial(self._forward, m) for m in training})

    def _normalise(self, layer: BatchNorm, values: Tensor) -> Tensor:
        torch_compat.check_input_dim(layer, values)
        wide, shape = widened(values), (-1, *[1] * (values.ndim - 2))
        variance, mean = torch.var_mean(wide, [0, *range(2, values.ndim)], correction=0)
        # In float64, where the difference of squares below loses nothing that float32 has.
        mean = mean.double()
        moments = torch.stack([torch.ones_like(mean), mean, variance + mean.square()])
        count = values.numel() // len(mean) if self.counts else 0
        counts, *sums = _Sum.apply(moments * count, self._group)
        mean, square = (total / counts.clamp(min=1) for total in sums)
        variance = (square - mean.square()).clamp(min=0)
        _track(layer, mean.detach(), (variance * counts / (counts - 1).clamp(min=1)).detach())

        scale = (variance + layer.eps).rsqrt().to(wide.dtype)
        scale = scale if layer.weight is None else scale * layer.weight
        result: Tensor = (wide - mean.to(wide.dtype).view(shape)) * scale.view(shape)
        return (result if layer.bias is None else result + layer.bias.view(shape)).to(values.dtype)


def _track(layer: Any, mean: Tensor, variance: Tensor) -> None:
    if layer.track_running_stats:
        layer.num_batches_tracked += 1
        share = 1 / int(layer.num_batches_tracked) if layer.momentum is None else layer.momentum
        layer.running_mean.lerp_(mean.to(layer.running_mean), share)
        layer.running_var.lerp_(variance.to(layer.running_var), share)


class _Sum(torch.autograd.Function):
    """The sum over ranks. Each rank's term reaches every loss, so its gradient is a sum too."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, group: Any) -> Tensor:
        ctx.group, total = group, values.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Sum.apply(grad, ctx.group), None
