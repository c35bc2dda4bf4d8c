"""Settings by which validation steers a run."""

from dataclasses import dataclass

from thalweg.core.checks import check_int, check_nonnegative
from thalweg.core.settings import Settings
from thalweg.optim.plateau import checked_goal


@dataclass(frozen=True)
class Best(Settings):
    """The best value of a validation metric.

    Args:
        metric: Such as "val/accuracy".
        mode: "min" or "max". It may be left out only for a metric with "loss" in its name.
    """

    metric: str = "val/loss"
    mode: str | None = None

    def __post_init__(self) -> None:
        example = f'{type(self).__name__}({self.metric!r}, mode="max")'
        metric, mode = checked_goal(self.metric, self.mode, example)
        self._set(metric=metric, mode=mode)


@dataclass(frozen=True, kw_only=True)
class EarlyStopping(Best):
    """End the run once `patience` validations in a row fail to beat the best by `min_delta`."""

    patience: int = 3
    min_delta: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(
            patience=check_int("patience", self.patience, least=1),
            min_delta=check_nonnegative("min_delta", self.min_delta),
        )
