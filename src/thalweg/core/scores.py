"""A batch's loss and metrics, and how they reach the host."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from thalweg.core.norms import widest_float

HostScore = tuple[dict[str, float], float]  # a score's values and weight, as plain numbers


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
        self.count = checked_weight(float(self.count))
        return self.count

    def detach(self) -> "Score":
        """Return a copy outside the graph. A metric may be a parameter, which an update changes."""
        return Score({n: value.detach().clone() for n, value in self.values.items()}, self.count)


class HostCopy:
    """Scores and `extra` scalars on their way to the host, in one transfer from each device.

    Making it does not wait for a GPU. Reading it waits for the transfer alone, and not for work
    that was queued later.
    """

    def __init__(self, scores: Sequence[Score], extra: Sequence[Tensor] = ()) -> None:
        self._scores, self._extras = scores, len(extra)
        counts = [score.count for score in scores if isinstance(score.count, Tensor)]
        scalars = [*extra, *counts, *(value for score in scores for value in score.values.values())]
        self._devices = [scalar.device for scalar in scalars]
        self._transfers = {
            device: _start_transfer([s for s in scalars if s.device == device], device)
            for device in set(self._devices)
        }

    def extra(self) -> list[float]:
        return self._floats[: self._extras]

    def scores(self) -> list[HostScore]:
        floats = iter(self._floats[self._extras :])
        counts = [next(floats) if isinstance(s.count, Tensor) else s.count for s in self._scores]
        return [
            ({name: next(floats) for name in score.values}, checked_weight(count))
            for score, count in zip(self._scores, counts, strict=True)
        ]

    @cached_property
    def _floats(self) -> list[float]:
        arrived = {device: iter(finish()) for device, finish in self._transfers.items()}
        return [next(arrived[device]) for device in self._devices]


def weighted_means(scores: Iterable[HostScore]) -> dict[str, float]:
    """Average each value over the scores that have it. With no weight at all, the loss is NaN."""
    sums: dict[str, float] = {}
    weights: dict[str, float] = {}
    for values, weight in scores:
        for name, value in values.items() if weight else ():
            sums[name] = sums.get(name, 0.0) + weight * value
            weights[name] = weights.get(name, 0.0) + weight
    return {"loss": math.nan} | {name: sums[name] / weights[name] for name in sums}


def summed(by_child: Mapping[str, Mapping[str, float]]) -> dict[str, float]:
    """Join the means of several losses, each under "<child>/", with their sum as the loss."""
    losses = [means["loss"] for means in by_child.values()]
    named = {f"{child}/{n}": v for child, means in by_child.items() for n, v in means.items()}
    return {"loss": sum(losses) if losses else math.nan} | named


def mean_loss(scores: Sequence[Score]) -> float:
    """Return the scores' weighted mean loss."""
    return weighted_means(HostCopy(scores).scores())["loss"]


def _start_transfer(scalars: list[Tensor], device: torch.device) -> Callable[[], list[float]]:
    # Promoted to one wide dtype, or a count of tokens would be rounded like a 16-bit loss.
    wide = widest_float(device)
    stacked = torch.stack([scalars[0].to(wide), *scalars[1:]])
    if device.type != "cuda":
        return stacked.tolist
    pinned = stacked.to("cpu", non_blocking=True)
    copied = torch.cuda.current_stream(device).record_event()

    def finish() -> list[float]:
        copied.synchronize()
        return pinned.tolist()

    return finish


def checked_weight(weight: float) -> float:
    """Return the weight that a loss gave for its batch, unless it cannot be a count."""
    if not 0 <= weight < math.inf:
        raise ValueError(f"The loss's 'weight' counts items, so it must be >= 0, got {weight}.")
    return float(weight)
