"""One experiment's settings, checked and turned into a call of `fit`."""

import dataclasses
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader

from thalweg.cli.job_file import CALLS, FROM, JobError, Table
from thalweg.cli.selection import ROOT
from thalweg.cli.sweep import Experiment
from thalweg.cli.user_code import is_reference
from thalweg.cli.values import (
    Call,
    as_list,
    build,
    call_of,
    check_keys,
    convert,
    errors_at,
    table_at,
)
from thalweg.core.checks import check_int
from thalweg.core.losses import LOSSES
from thalweg.core.seeding import RNGState
from thalweg.core.units import parse_seconds
from thalweg.engine.recipe import Recipe
from thalweg.parallel.devices import listed as listed_devices
from thalweg.parallel.process_group import is_a_rank
from thalweg.runs import lookup, remote
from thalweg.runs.identity import Shown
from thalweg.runs.retention import Checkpoints
from thalweg.runs.run import Run
from thalweg.runs.snapshots import Snapshots
from thalweg.runs.trackers.settings import MLflow, TensorBoard, WandB
from thalweg.training.checkpoint_schedule import CheckpointSchedule
from thalweg.training.fit import fit


@dataclass(frozen=True, kw_only=True)
class _Fork:
    """A job file's table `fork`."""

    run: str
    step: int


_OPTIONS: dict[str, Any] = {
    "name": str | None,
    "root": str,
    "devices": int | str | Sequence[int | str] | None,
    "shard": bool,
    "val_every": int | None,
    "deterministic": bool,
    "histograms": int,
    "checkpoint_every": int | str,
    "checkpoints": int | Checkpoints,
    "fork": _Fork | None,
    "snapshots": int | Snapshots,
    "progress": bool,
    "hang_timeout": str | None,
}
_KEYS = (*CALLS, "recipe", "config", "hooks", "callbacks", "trackers", "sweep", *_OPTIONS)
_RECIPE_KEYS = [field.name for field in dataclasses.fields(Recipe)]
_TRACKERS = {"mlflow": MLflow, "tensorboard": TensorBoard, "wandb": WandB}

PlannedLoss = Call | str | dict[str, Call | str] | None


@dataclass(frozen=True)
class Plan:
    """All that can be known of an experiment without building its data or its model."""

    model: Call
    loss: PlannedLoss
    data: Call
    recipe: Recipe
    hooks: list[Call]
    callbacks: list[Call]
    options: Table

    def fit(self, resume: bool | str) -> Run:
        """Build the experiment's objects, and train whatever is left to train."""
        (train, val), loss = self.loaders(), self.built_loss()
        options: Table = self.options | {
            "hooks": self.built_hooks(),
            "callbacks": self.built_callbacks(),
        }
        return fit(self.model, loss, train, self.recipe, val=val, resume=resume, **options)

    def loaders(self) -> tuple[DataLoader[Any], Any]:
        """Build the data for training, and any for validation."""
        return _loaders(build_data(self.recipe.seed, self.data))

    def built_loss(self) -> Any:
        return build_loss(self.recipe.seed, self.loss)

    def built_hooks(self) -> list[Any]:
        return [hook.bound() for hook in self.hooks]

    def built_callbacks(self) -> list[Any]:
        with RNGState().seeded(self.recipe.seed, "callbacks"):
            return [make() for make in self.callbacks]


def build_data(seed: int, data: Call) -> Any:
    """Build a job's data, so that a random split is the same at each start and in each command."""
    with RNGState().seeded(seed, "data"):
        return data()


def build_loss(seed: int, loss: PlannedLoss) -> Any:
    """Build a job's loss, which may have random weights of its own."""
    with RNGState().seeded(seed, "loss"):
        return _bound(loss)


def _bound(loss: PlannedLoss) -> Any:
    if isinstance(loss, dict):
        return {child: _bound(own) for child, own in loss.items()}
    return loss.bound() if isinstance(loss, Call) else loss


def plan_of(settings: Table) -> Plan:
    """Check an experiment's settings, and import its code."""
    _check_layout(settings)
    # The code comes first, since it may register the names that the recipe uses.
    model, data = (call_of(settings[name], name) for name in ("model", "data"))
    hooks = [call_of(one, "hooks", supplied=["result"]) for one in _listed(settings, "hooks")]
    callbacks = [call_of(one, "callbacks") for one in _listed(settings, "callbacks")]
    loss = loss_of(settings.get("loss", False))
    with RNGState().seeded("recipe"):
        recipe = build(Recipe, settings["recipe"], "recipe")
    options = _options(settings) | {
        "config": _config(settings, model=model, loss=loss, data=data),
        "trackers": _trackers(table_at(settings.get("trackers", {}), "trackers")),
    }
    return Plan(model, loss, data, recipe, hooks, callbacks, options)


def checked_plan(experiment: Experiment) -> Plan:
    """Return an experiment's plan. An error in it names the experiment."""
    try:
        return plan_of(experiment.settings)
    except JobError as error:
        if experiment.label:
            error.add_note(f"(In the experiment {experiment.label}.)")
        raise


def _listed(settings: Table, key: str) -> list[Any]:
    value = settings.get(key, False)
    return [] if value is False else as_list(value)


def _check_layout(settings: Table) -> None:
    for name in settings:
        if name in _RECIPE_KEYS:
            raise JobError(name, f"It belongs to the recipe. Did you mean 'recipe.{name}'?")
    check_keys(settings, _KEYS, "")
    for name in table_at(settings.get("recipe", {}), "recipe"):
        if name in _KEYS:
            raise JobError(f"recipe.{name}", f"Move {name} above the file's first [heading].")
    for name in ("model", "data", "recipe"):
        if name not in settings:
            raise JobError(name, "It is missing. A job needs [model], [data] and [recipe].")
    if "sweep" in settings:
        raise JobError("sweep.sweep", "A sweep cannot hold another. Use one grid or one list.")


def loss_of(value: Any) -> PlannedLoss:
    """Read a job's loss: a function, a name, a table of such, or False for the model's own."""
    if value is False:
        return None
    if isinstance(value, dict) and FROM not in value and any(map(_is_loss, value.values())):
        return {child: _one_loss(own, f"loss.{child}") for child, own in value.items()}
    return _one_loss(value, "loss")


def _is_loss(value: Any) -> bool:
    is_name = isinstance(value, str) and value in LOSSES
    return is_name or isinstance(value, dict) or is_reference(value)


def _one_loss(value: Any, key: str) -> Call | str:
    name = value.get(FROM) if isinstance(value, dict) else value
    if not isinstance(name, str) or is_reference(name):
        return call_of(value, key, supplied=["model", "batch"], by_name=["step"])
    if isinstance(value, dict) and len(value) > 1:
        raise JobError(key, f"The name {name!r} takes no arguments. Wrap it in a function.")
    with errors_at(key):
        return LOSSES.spelled(name)


def _options(settings: Table) -> Table:
    """Convert `fit`'s options, and check them now, so that a sweep fails before it trains."""
    options = {n: convert(settings[n], kind, n) for n, kind in _OPTIONS.items() if n in settings}
    if (name := options.get("name")) is not None:
        if not name.strip():
            raise JobError("name", "It is blank. Leave it out to name runs after their model.")
        options["name"] = unicodedata.normalize("NFC", name)  # macOS spells é in two characters
    with errors_at("val_every"):
        if options.get("val_every") is not None:
            check_int("val_every", options["val_every"], least=1)
    with errors_at("checkpoint_every"):
        CheckpointSchedule(options.get("checkpoint_every", "auto"))
    with errors_at("hang_timeout"):
        if options.get("hang_timeout") is not None:
            parse_seconds("hang_timeout", options["hang_timeout"])
    if fork := options.get("fork"):
        options["fork"] = fork.run, fork.step
    for key, kind in (("checkpoints", Checkpoints), ("snapshots", Snapshots)):
        with errors_at(key):
            if isinstance(options.get(key), int):
                kind(count=options[key])
    with errors_at("devices"):
        if "devices" in options and not is_a_rank():
            listed_devices(options["devices"])
    with errors_at("root"):
        root = remote.local_root(options.get("root", ROOT))
        if remote.url_of(root) is None:  # `fit` asks a store, and only on rank 0
            lookup.check_root(root.absolute())
    return options


def _config(settings: Table, **calls: PlannedLoss) -> Table:
    config = dict(table_at(settings.get("config", {}), "config"))
    for name, call in calls.items():
        if name in config:
            raise JobError(f"config.{name}", f"The job's {name} is stored there. Rename it.")
        config[name] = Shown(_shown(call))  # recorded, but no part of the identity
    return config


def _shown(call: PlannedLoss) -> Table:
    if isinstance(call, dict):
        return {child: _shown(own) for child, own in call.items()}
    return {FROM: call.reference, **call.arguments} if isinstance(call, Call) else {FROM: call}


def _trackers(tables: Table) -> list[Any]:
    check_keys(tables, _TRACKERS, "trackers")
    used = {name: table for name, table in tables.items() if table is not False}
    return [build(_TRACKERS[name], table, f"trackers.{name}") for name, table in used.items()]


def _loaders(data: Any) -> tuple[DataLoader[Any], Any]:
    match data:
        case DataLoader():
            return data, None
        case (DataLoader() as train, val):
            return train, val
    found = [type(item).__name__ for item in (data if isinstance(data, tuple) else [data])]
    raise JobError(
        "data",
        f"The function must return a DataLoader, or two: (train, val). Got {', '.join(found)}.",
    )
