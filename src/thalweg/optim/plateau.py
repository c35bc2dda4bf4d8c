"""A learning rate that falls when validation stops improving."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

from thalweg.core.checks import check_fraction, check_int, check_nonnegative, known_name

_PROGRESS = ("best", "num_bad_epochs", "cooldown_counter")


class Plateau:
    """Torch's `ReduceLROnPlateau`, with its arguments and defaults, as a schedule.

    Args:
        metric: What `fit` passes to `step` after each validation.
        mode: "min" or "max". It may be left out only for a metric with "loss" in its name.
    """

    def __init__(
        self,
        lr: float,
        *,
        metric: str = "val/loss",
        mode: str | None = None,
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        cooldown: int = 0,
        min_lr: float = 0.0,
    ) -> None:
        example = f'schedule_args={{"metric": {metric!r}, "mode": "max"}}'
        self.metric, self.mode = checked_goal(metric, mode, example)
        settings: dict[str, Any] = {
            "mode": self.mode,
            "factor": check_fraction("factor", factor),
            "patience": check_int("patience", patience, least=0),
            "threshold": check_nonnegative("threshold", threshold),
            "cooldown": check_int("cooldown", cooldown, least=0),
            "min_lr": check_nonnegative("min_lr", min_lr),
        }
        holder = torch.optim.SGD([torch.zeros(1)], lr)
        self._group, self._scheduler = holder.param_groups[0], ReduceLROnPlateau(holder, **settings)
        self._peak = lr

    def __call__(self, update: int) -> float:
        return float(self._group["lr"])

    def step(self, value: float) -> None:
        """Take note of a validation's value."""
        self._scheduler.step(value)

    def state_dict(self) -> dict[str, Any]:
        progress = {name: getattr(self._scheduler, name) for name in _PROGRESS}
        return progress | {"lr": self._group["lr"], "peak": self._peak}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        vars(self._scheduler).update({name: state[name] for name in _PROGRESS})
        # A run may be continued under another `lr`.
        self._group["lr"] = state["lr"] * (self._peak / state["peak"] if state["peak"] else 1)


def checked_goal(metric: object, mode: object, example: str) -> tuple[str, str]:
    """Return a validation metric's full name, and "min" or "max".

    Args:
        example: How the caller's user would give the mode.
    """
    if not isinstance(metric, str) or metric.startswith("train/"):
        raise ValueError(f'The metric must be a name like "val/loss", got {metric!r}.')
    if mode is None and "loss" not in metric:
        raise ValueError(f"Say whether {metric!r} should rise or fall, as in {example}.")
    return f"val/{metric.removeprefix('val/')}", known_name("mode", mode or "min", ("min", "max"))
