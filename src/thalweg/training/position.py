"""How far a run is, and the reading of its batches from there."""

from collections import deque
from collections.abc import Generator, Mapping
from contextlib import closing
from dataclasses import asdict, dataclass
from itertools import islice
from typing import Any

from thalweg.data.batch_source import BatchSource, Watch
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


class StepReader:
    """Groups batches into steps. Its state is the source's, as of the last finished step.

    The source itself is further on when steps are queued, or when a signal interrupts a group.
    """

    def __init__(self, source: BatchSource, position: Position, accumulate: int) -> None:
        self._source, self._position, self._accumulate = source, position, accumulate
        self._unfinished: deque[tuple[int, Any]] = deque()
        self._state = source.state_dict()

    def rest_of_epoch(self, watch: Watch) -> Generator[list[Any]]:
        """Yield the batches of each step from the position on."""
        at = self._position
        with closing(self._source.read(at.epoch, at.batch, watch=watch)) as batches:
            while group := list(islice(batches, self._accumulate)):
                self._unfinished.append((len(group), self._source.state_dict()))
                yield group

    def finish_step(self) -> None:
        """Move the position past the batches of the oldest unfinished step."""
        batches, self._state = self._unfinished.popleft()
        self._position.batch += batches

    def state_dict(self) -> dict[str, Any] | None:
        return self._state

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        self._source.load_state_dict(state)
        self._state = self._source.state_dict()
