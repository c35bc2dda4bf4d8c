"""How far a run is."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from thalweg.engine.recipe import Recipe


@dataclass
class Position:
    """A run's place in its data and its history, after the last finished step."""

    epoch: int = 0
    batch: int = 0  # consumed in this epoch
    epoch_length: int | None = None
    validated_step: int = 0
    validated_on: str | None = None  # the key of the data
    seconds: float = 0.0
    metrics_size: int = 0

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        vars(self).update(state)

    def check(self, steps: int, recipe: Recipe, epoch_length: int | None) -> None:
        """Refuse a job that could not go on from here, after this many steps."""
        if None not in (self.epoch_length, epoch_length) and self.epoch_length != epoch_length:
            raise ValueError(
                f"The run's epochs have {self.epoch_length} batches and this loader has "
                f"{epoch_length}, so its place in the data and the schedule would be lost. Keep "
                "the batch size and the samples, or start a new run from "
                "Run.open(path, model=Net).model."
            )
        if steps > (recipe.steps or steps) or self.epoch >= (recipe.epochs or self.epoch + 1):
            raise ValueError(
                f"The run is at step {steps}, in epoch {self.epoch + 1}, which is past the end of "
                "this recipe. Give it more epochs or steps, or name no run to resume."
            )
