"""The losses that have a name. Only `msle` averages."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from thalweg.core.checks import check_nonnegative, check_positive
from thalweg.core.registry import Registry


def l2_loss(prediction: Tensor, target: Tensor | None = None) -> Tensor:
    """Half the squared error of each entry."""
    return _error(prediction, target).square() / 2


def huber_loss(prediction: Tensor, target: Tensor | None = None, *, delta: float = 1.0) -> Tensor:
    """`l2_loss` for errors up to `delta`, and linear beyond (Huber, 1964)."""
    error, delta = _error(prediction, target), check_positive("delta", delta)
    return F.huber_loss(error, torch.zeros_like(error), reduction="none", delta=delta)


def cosine_distance(prediction: Tensor, target: Tensor, *, epsilon: float = 0.0) -> Tensor:
    """One minus the cosine along the last axis; `epsilon` is a floor on each squared norm."""
    _same_shape(prediction, target)
    epsilon = check_nonnegative("epsilon", epsilon)
    first, second = (v.square().sum(-1).clamp(min=epsilon).sqrt() for v in (prediction, target))
    return 1 - (prediction * target).sum(-1) / (first * second)


def softmax_cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    """Cross-entropy along the last axis, against class weights or integer class indices."""
    if not target.is_floating_point() and target.shape == logits.shape[:-1]:
        flat = logits.reshape(-1, logits.shape[-1])
        return F.cross_entropy(flat, target.flatten().long(), reduction="none").view(target.shape)
    _same_shape(logits, target)
    # A masked class has the logit -inf and the weight 0, whose product must not be NaN.
    masked = logits.isneginf() & (target == 0)
    return -(target * logits.log_softmax(-1).masked_fill(masked, 0)).sum(-1)


def msle(prediction: Tensor, target: Tensor) -> Tensor:
    """Half the mean squared error of ln(1 + x). Inputs must exceed -1."""
    return l2_loss(prediction.log1p(), target.log1p()).mean()


LOSSES: Registry[Callable[[Tensor, Tensor], Tensor]] = Registry(
    "loss",
    {
        "cosine_distance": cosine_distance,
        "huber_loss": huber_loss,
        "l2_loss": l2_loss,
        "msle": msle,
        "softmax_cross_entropy": softmax_cross_entropy,
    },
)


def register(name: str, loss: Callable[[Tensor, Tensor], Tensor]) -> None:
    """Make `loss(prediction, target)` available by name. Its result is averaged."""
    LOSSES.register(name, loss)


def _error(prediction: Tensor, target: Tensor | None) -> Tensor:
    if target is None:
        return prediction
    _same_shape(prediction, target)
    return prediction - target


def _same_shape(prediction: Tensor, target: Tensor) -> None:
    # Broadcasting (n, 1) against (n,) would train happily on the wrong loss.
    if prediction.shape != target.shape:
        raise ValueError(
            f"The prediction has shape {tuple(prediction.shape)} but the target has "
            f"{tuple(target.shape)}. Reshape one of them."
        )
