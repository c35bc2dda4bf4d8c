"""What a step reports."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

Phase = Literal["input", "forward", "loss", "backward"]

PHASES = {
    "input": "the input batch",
    "forward": "the forward pass",
    "loss": "the loss",
    "backward": "the backward pass",
}


@dataclass(frozen=True)
class Overflow:
    """Where the first non-finite value of a step appeared. `layer` is None outside the model."""

    phase: Phase
    layer: str | None
    batch: int | None = None
    rank: int | None = None

    def __str__(self) -> str:
        place = PHASES[self.phase] + ("" if self.rank is None else f" of rank {self.rank}")
        return place if self.layer is None else f"{place}, at layer {self.layer!r}"


@dataclass(frozen=True, kw_only=True)
class StepResult:
    """What one step did.

    Attributes:
        step: Counts attempts from 1, across restarts.
        loss: The weighted mean over the step's batches, unscaled.
        metrics: The same, for whatever else the loss returned.
        lr: The rate that the update used, or would have used.
        grad_norm: The global norm, after unscaling and before clipping.
        loss_scale: The scale that the backward pass used; of a group scaler, the smallest.
        skipped: No update was made, for an overflow, a spike, batches that all had weight 0, or
            the recipe's `skip_steps`.
        culprit: The qualified name of the first layer that went non-finite, else None.
        phase: Where that happened: "input", "forward", "loss" or "backward"; else None.
        bad_batch: Which of the step's batches it happened in, from 0; else None.
        bad_rank: Among several ranks, the one that it happened on; else None.
        rolled_back_to: After a spike, the step whose result the model is back at; else None.
        group_lrs: The rate of each `Group`, by its name. It is 0 while the group is frozen.
        weight: Of the step's batches on all ranks: how many samples or tokens the means are over.
    """

    step: int
    loss: float
    metrics: Mapping[str, float]
    lr: float
    grad_norm: float
    loss_scale: float
    skipped: bool
    culprit: str | None = None
    phase: Phase | None = None
    bad_batch: int | None = None
    bad_rank: int | None = None
    rolled_back_to: int | None = None
    group_lrs: Mapping[str, float] = field(default_factory=dict)
    weight: float = 0.0
