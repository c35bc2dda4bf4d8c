"""The user's loss, in any of its forms, as one function from a batch to a `Score`."""

import dataclasses
import inspect
import math
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from thalweg.core import dispatch, metrics
from thalweg.core.batches import PaddingBatch, sample_count
from thalweg.core.fingerprint import found_in, generators_in
from thalweg.core.losses import LOSSES
from thalweg.core.models import device_of
from thalweg.core.seeding import RNGState

Loss = Callable[[Any, Any], Any] | str | None
Fetched = tuple[dict[str, float], float]  # a score's values and weight, as plain numbers


@dataclass
class Score:
    """A batch's mean loss and metrics, as 0-d tensors, and how many items they are means over.

    Attributes:
        count: That number. As a tensor, it stays on its device until `weight` is read.
    """

    values: dict[str, Tensor]
    count: float | Tensor

    @property
    def loss(self) -> Tensor:
        return self.values["loss"]

    @property
    def weight(self) -> float:
        self.count = float(self.count)
        if not 0 <= self.count < math.inf:
            raise ValueError(
                f"The loss's 'weight' counts items, so it must be >= 0, got {self.count}."
            )
        return self.count

    def detach(self) -> "Score":
        return Score({name: value.detach() for name, value in self.values.items()}, self.count)


class Objective:
    """Calls a loss and checks what it returns.

    Args:
        loss: `loss(model, batch)`, the name of a loss, or None to ask the model.
        mode: "train", "validate" or "test": which step method to ask.

    Attributes:
        returned_metrics: While this is a dict, it receives the torchmetrics objects that the loss
            returns. Otherwise they are reset after each call, or they would grow without end.
    """

    def __init__(self, loss: Loss, mode: str) -> None:
        self.loss = _checked(loss)
        self.returned_metrics: dict[str, Any] | None = None
        self._mode = mode

    def __call__(self, model: nn.Module, batch: Any) -> Score:
        if isinstance(batch, PaddingBatch):
            return Score(self(model, batch.batch).values, 0.0)
        values, weight = self.unweighted(model, batch)
        return Score(values, _samples_in(batch) if weight is None else weight.detach())

    def unweighted(self, model: nn.Module, batch: Any) -> tuple[dict[str, Tensor], Tensor | None]:
        """Return the loss with its metrics, and the weight if one is given, all still tensors."""
        weight = None
        if self.loss is None:
            weight = dispatch.labels_scored(model, batch)
            result = _scalars_of(dispatch.call_model(model, batch, self._mode))
        elif isinstance(self.loss, str):
            result, weight = _named_loss(self.loss, model, batch)
        else:
            result = self.loss(model, batch)
            if dataclasses.is_dataclass(result):
                result = _scalars_of(result)  # a Hugging Face output, passed on as it is

        values = dict(result) if isinstance(result, Mapping) else {"loss": result}
        if "loss" not in values:
            raise ValueError(
                f"The loss returned the keys {list(values)}, but one of them must be 'loss'."
            )
        weight = values.pop("weight", weight)
        for name in [name for name, value in values.items() if metrics.is_metric(value)]:
            if self.returned_metrics is None:
                values.pop(name).reset()
            else:
                self.returned_metrics[str(name)] = values.pop(name)
        scalars = {str(name): _scalar(name, value) for name, value in values.items()}
        return scalars, None if weight is None else _scalar("weight", weight)

    def rng(self, model: nn.Module) -> RNGState:
        """Return the random streams that the model and the loss can draw from."""
        return RNGState(device_of(model), generators_in((model, self.loss)))

    def aux_modules(self, model: nn.Module) -> nn.ModuleList:
        """Return the modules that the loss brings along, such as a teacher or the loss itself."""
        inside, outermost = set(model.modules()), []
        for module in found_in(self.loss, nn.Module, known={id(m): "model" for m in inside}):
            if module not in inside and model not in set(module.modules()):
                inside |= set(module.modules())
                outermost.append(module)
        return nn.ModuleList(outermost)


def means_and_floats(
    scores: Sequence[Score], extra: Iterable[Tensor]
) -> tuple[dict[str, float], list[float]]:
    """Return the weighted means, and the `extra` scalars as floats, waiting for the device once.

    Each value is averaged over the scores that have it. With no weight at all, the loss is NaN.
    """
    read, floats = _on_the_host(scores, extra)
    sums: dict[str, float] = {}
    weights: dict[str, float] = {}
    for values, weight in read:
        for name, value in values.items() if weight else ():
            sums[name] = sums.get(name, 0.0) + weight * value
            weights[name] = weights.get(name, 0.0) + weight
    return {"loss": math.nan} | {name: sums[name] / weights[name] for name in sums}, floats


def pooled(scores: Sequence[Score], gather: Callable[[Any], list[Any]]) -> list[Score]:
    """Return the scores of all ranks, given a function that gathers a value from each."""
    return scores_from(gather(fetched(scores)))


def fetched(scores: Sequence[Score]) -> list[Fetched]:
    """Return the scores in a form that is cheap to send, waiting for the device once."""
    return _on_the_host(scores, ())[0]


def scores_from(everyone: Iterable[list[Fetched]]) -> list[Score]:
    """Return what the ranks have `fetched` as one list of scores."""
    return [
        Score({n: torch.tensor(v, dtype=torch.float64) for n, v in values.items()}, weight)
        for theirs in everyone
        for values, weight in theirs
    ]


def _on_the_host(
    scores: Sequence[Score], extra: Iterable[Tensor]
) -> tuple[list[Fetched], list[float]]:
    """Fetch each score's values and weight, and the `extra` scalars, in one transfer."""
    pending = [(score, score.count) for score in scores if isinstance(score.count, Tensor)]
    values = [value for score in scores for value in score.values.values()]
    floats = iter(_to_floats([*(count for _, count in pending), *values, *extra]))
    for score, _ in pending:
        score.count = next(floats)
    return [({name: next(floats) for name in s.values}, s.weight) for s in scores], list(floats)


def _to_floats(scalars: list[Tensor]) -> list[float]:
    remote = [scalar for scalar in scalars if not scalar.is_cpu]
    # In one dtype, or a count of tokens would be rounded to that of a half-precision loss.
    wide = torch.float32 if remote and remote[0].is_mps else torch.float64
    together = [scalar.to(remote[0].device, wide) for scalar in remote]
    arrived = iter(torch.stack(together).tolist() if remote else [])
    return [float(scalar.item() if scalar.is_cpu else next(arrived)) for scalar in scalars]


def _checked(loss: Loss) -> Loss:
    if loss is None:
        return None
    if isinstance(loss, str):
        if loss.lower() in ("mse", "mse_loss") and loss.lower() not in LOSSES:  # nearest is msle
            raise ValueError(f"Unknown loss {loss!r}. Did you mean 'l2_loss', which is half of it?")
        return LOSSES.spelled(loss)
    if not callable(loss):
        raise TypeError(
            f"loss must be a function loss(model, batch), a loss's name or None, got {loss!r}."
        )
    origin = loss if inspect.isroutine(loss) or inspect.isclass(loss) else type(loss)
    if origin.__module__ in ("torch.nn.functional", "torch.nn.modules.loss"):
        raise TypeError(
            f"The loss is called as loss(model, batch), but {origin.__name__} takes (prediction, "
            "target). Wrap it: `lambda model, batch: criterion(model(batch[0]), batch[1])`."
        )
    return loss


def _named_loss(name: str, model: nn.Module, batch: Any) -> tuple[Tensor, Tensor | None]:
    if not isinstance(batch, list | tuple) or len(batch) != 2:
        raise TypeError(
            f"The loss {name!r} needs batches of the form (input, target), got a "
            f"{type(batch).__name__}. For other batches, pass a function loss(model, batch)."
        )
    inputs, target = batch
    prediction = model(inputs)
    if isinstance(prediction, Tensor) and prediction.dtype in (torch.float16, torch.bfloat16):
        prediction = prediction.float()  # its squares and its sum would overflow or lose digits
    losses = LOSSES[name](prediction, target)
    if name == "softmax_cross_entropy" and losses.shape == target.shape:
        scored = (target != dispatch.IGNORED_LABEL).sum()
        return losses.sum() / scored, scored
    return losses.mean(), None


def _scalars_of(output: Any) -> Any:
    """Drop the logits and caches that a model returns beside its loss."""
    if not isinstance(output, Mapping) or "loss" not in output:
        return output
    return {
        name: value
        for name, value in output.items()
        if name in ("loss", "weight")
        or isinstance(value, numbers.Real)
        or metrics.is_metric(value)
        or (isinstance(value, Tensor) and value.ndim == 0)
    }


def _scalar(name: object, value: Any) -> Tensor:
    what = "The loss" if name == "loss" else f"The loss's {name!r}"
    if isinstance(value, numbers.Real | np.ndarray | np.bool_):
        value = torch.tensor(np.asarray(value, dtype=np.float64))
    if not isinstance(value, Tensor):
        raise TypeError(
            f"{what} must be a scalar, got {type(value).__name__}. Return the batch's mean loss, "
            'or a dict such as {"loss": loss, "accuracy": accuracy}.'
        )
    if value.numel() != 1:
        raise ValueError(
            f"{what} must be a scalar, got a tensor of shape {tuple(value.shape)}. "
            "Reduce it with .mean()."
        )
    return value.reshape(()) if value.ndim else value


def _samples_in(batch: Any) -> int:
    if (count := sample_count(batch)) is None:
        raise ValueError(
            f"Cannot tell how many samples a batch of type {type(batch).__name__} holds. "
            'Have the loss return {"loss": loss, "weight": number_of_samples}.'
        )
    return count
