"""`explanations/`: what `explain` has found out about a step, a JSON file for each."""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import TypeAdapter

from thalweg.core import files
from thalweg.core.checks import too_new
from thalweg.core.notices import warn
from thalweg.engine.groups import Group
from thalweg.engine.recipe import Recipe
from thalweg.optim.schedules import Lowered
from thalweg.runs.checkpoints import step_path, stored_steps
from thalweg.runs.metrics import History
from thalweg.runs.record import plain

Cause = Literal["data", "state", "both", "not_reproduced"]

_FORMAT, _FOLDER, _SUFFIX = 1, "explanations", ".json"

TITLES: dict[str, str] = {
    "data": "The cause is in the data.",
    "state": "The cause is in the state of the training.",
    "both": "The cause is this batch together with this state.",
    "not_reproduced": "It does not happen again.",
}


@dataclass(frozen=True, kw_only=True)
class Remedy:
    """A change to a recipe, and the step after which a fork should make it.

    Attributes:
        factor: Multiplies every learning rate.
        ceiling: The highest learning rate that a schedule which is a function may give.
        peak: The highest value of such a schedule, if parameter groups follow it.
    """

    fork_step: int
    skip_steps: tuple[int, ...] = ()
    factor: float = 1.0
    ceiling: float | None = None
    peak: float | None = None

    def applied_to(self, recipe: Recipe) -> Recipe:
        """Return the changed recipe."""
        if self.skip_steps:
            return dataclasses.replace(recipe, skip_steps=(*recipe.skip_steps, *self.skip_steps))
        if callable(recipe.schedule):
            limits: dict[str, Any] = {"factor": self.factor, "ceiling": self.ceiling}
            lowered = Lowered(schedule=recipe.schedule, peak=self.peak, **limits)
            return dataclasses.replace(recipe, schedule=lowered)
        groups = [self._lowered(group) for group in recipe.groups]
        return dataclasses.replace(recipe, lr=_rounded(self.factor * recipe.lr), groups=groups)

    def _lowered(self, group: Group) -> Group:
        settings = {name: value for name, value in vars(group).items() if name != "patterns"}
        settings["lr"] = None if group.lr is None else _rounded(self.factor * group.lr)
        return Group(*group.patterns, **settings)


@dataclass(frozen=True, kw_only=True)
class Preview:
    """A suspect sample, as the report shows it.

    Attributes:
        caption: Its own loss, and the ranges of its values.
        image: A PNG file in Base64.
    """

    index: str
    caption: str
    text: str | None = None
    image: str | None = None


@dataclass(frozen=True, kw_only=True)
class StoredExplanation:
    """The content of one step's file.

    Attributes:
        loss: The step's recorded loss, which shows if a resume has since made the step otherwise.
        evidence: Sentences on the experiments.
        next_step: Sentences on the remedy and its trial, or on what else to do.
    """

    step: int
    loss: str
    cause: Cause
    samples: list[Any]
    layers: list[str]
    evidence: list[str]
    next_step: str
    remedy: Remedy | None
    previews: list[Preview]

    def save(self, run: Path) -> None:
        """Write the file into the run's folder."""
        content = {"format": _FORMAT} | plain(dataclasses.asdict(self))
        files.write_text(
            step_path(run / _FOLDER, self.step, _SUFFIX), json.dumps(content, indent=2)
        )


def read_explanations(run: Path, history: History) -> dict[int, StoredExplanation]:
    """Return the stored explanations by step, less those whose loss `history` no longer has."""
    found = {}
    for step in stored_steps(run / _FOLDER, _SUFFIX):
        path = step_path(run / _FOLDER, step, _SUFFIX)
        try:
            content = json.loads(path.read_bytes())
            is_too_new = content["format"] > _FORMAT
            stored = None if is_too_new else TypeAdapter(StoredExplanation).validate_python(content)
        except (ValueError, KeyError, TypeError, RecursionError):
            warn(f"{path} is damaged, and is left out. Explain that step again.")
            continue
        if stored is None:
            raise too_new(path, content["format"], _FORMAT)
        if [stored.loss] == [*map(repr, history["train/loss"][history["step"] == step].tolist())]:
            found[step] = stored
    return found


def _rounded(rate: float) -> float:
    """Round a learning rate, so that the one which is printed is the one that was tried."""
    return float(f"{rate:.3g}")
