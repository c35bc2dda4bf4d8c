"""`explanations/`: what `explain` has found out about a step, a JSON file for each."""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic_core import from_json

from thalweg.core import files
from thalweg.core.checks import too_new
from thalweg.core.notices import warn
from thalweg.engine.groups import Group
from thalweg.engine.recipe import Recipe
from thalweg.optim.schedules import Lowered
from thalweg.runs.checkpoints import step_path, stored_steps
from thalweg.runs.metrics import History
from thalweg.runs.record import built, plain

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
        factor: For all rates.
        ceiling: The highest rate that a schedule which is a function may give.
        peak: That of such a schedule, if groups follow it.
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
    """The content of a file.

    Attributes:
        loss: The step's, as recorded. A resume may make the step again, and otherwise.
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
        """Store it in the run's folder."""
        content = {"format": _FORMAT} | plain(dataclasses.asdict(self))
        files.write_text(
            step_path(run / _FOLDER, self.step, _SUFFIX), json.dumps(content, indent=2)
        )


def read_explanations(run: Path, history: History) -> dict[int, StoredExplanation]:
    """Return by step those that are about the steps in `history`."""
    found = {}
    for step in stored_steps(run / _FOLDER, _SUFFIX):
        path = step_path(run / _FOLDER, step, _SUFFIX)
        try:
            content = from_json(path.read_bytes())
            is_too_new = content["format"] > _FORMAT
            stored = None if is_too_new else _built(content)
        except (ValueError, KeyError, TypeError):
            warn(f"{path} is damaged, and is left out. Explain that step again.")
            continue
        if stored is None:
            raise too_new(path, content["format"], _FORMAT)
        if [stored.loss] == [*map(repr, history["train/loss"][history["step"] == step].tolist())]:
            found[step] = stored
    return found


def _built(content: dict[str, Any]) -> StoredExplanation:
    remedy = content["remedy"] and built(Remedy, content["remedy"])
    previews = [built(Preview, preview) for preview in content["previews"]]
    if content["cause"] not in TITLES:
        raise ValueError(content["cause"])
    if not all(isinstance(content[name], list) for name in ("samples", "layers", "evidence")):
        raise TypeError("a list is expected")
    texts = [content["next_step"], *content["evidence"], *(one.caption for one in previews)]
    texts += [part for one in previews for part in (one.text, one.image) if part is not None]
    if not all(isinstance(text, str) for text in texts):
        raise TypeError("text is expected")
    return built(StoredExplanation, content | {"remedy": remedy, "previews": previews})


def _rounded(rate: float) -> float:
    """So that the rate which is printed is the one that was tried."""
    return float(f"{rate:.3g}")
