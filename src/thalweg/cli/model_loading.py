"""Loading the model, weights, loss and data that a diagnostic command's flags name."""

import glob
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import nn
from torch.utils.data import DataLoader

from thalweg.cli import job_file, sweep
from thalweg.cli.flags import CodeFlags
from thalweg.cli.job_file import CALLS, FROM, JobError, Table
from thalweg.cli.plan import build_data, build_loss, loss_of
from thalweg.cli.selection import is_run, one_run
from thalweg.cli.user_code import in_job_folder
from thalweg.cli.values import Call, call_of, convert, table_at
from thalweg.core import models
from thalweg.core.files import is_url
from thalweg.core.notices import logger
from thalweg.core.objective import Losses, at_step_of
from thalweg.data.eval_data import Data
from thalweg.diagnostics.parts import TrainedModel
from thalweg.runs.remote import local_root
from thalweg.runs.run import Run
from thalweg.weights.files import read_weights
from thalweg.weights.series import find_checkpoints, natural


@dataclass(frozen=True)
class WeightSource:
    """Where the weights come from: a run, another trainer's checkpoints, or neither.

    Attributes:
        along: The checkpoints as `landscape` takes them. A folder or pattern keeps their steps.
    """

    run: Run | None
    checkpoints: dict[int, Path]
    along: Any


def source_of(names: Sequence[str], root: str) -> WeightSource:
    """Find a run by its path or id, or else checkpoints. Their paths come back absolute."""
    paths = [Path(name).expanduser().absolute() for name in names]
    if len(paths) != 1:
        if missing := [path for path in paths if not path.exists()]:
            raise FileNotFoundError(f"There is no checkpoint {missing[0]}.")
        if list(names) == sorted(names):  # as a shell expands a pattern, with 10 before 2
            paths.sort(key=lambda path: natural(str(path)))
        return WeightSource(None, dict(enumerate(paths)), paths)
    name, path = names[0], paths[0]
    may_be_an_id = not path.exists() and path.name == name and not set(name) & set("*?[")
    if is_url(name) or is_run(path) or (may_be_an_id and local_root(root).is_dir()):
        run = Run.open(one_run(name, root))
        return WeightSource(run, run.snapshots, run)
    if not path.exists():  # a pattern, of which the working directory is no part
        path = glob.escape(str(Path.cwd())) / Path(name).expanduser()
    return WeightSource(None, find_checkpoints(path), path)


@dataclass(frozen=True)
class Loaded:
    """The user's model, loss and data, as a diagnostic command has built them.

    Attributes:
        loss: As it was built, which may be a dict, and may still take `step`.
        built: What the function for the data has returned.
    """

    model: nn.Module
    factory: Call
    loss: Losses
    built: Any
    source: WeightSource

    @cached_property
    def data(self) -> Data:
        """The data to measure on: the validation set, if there is one."""
        return _eval_data(self.built)

    @property
    def trained(self) -> TrainedModel:
        """The model with its loss and its checkpoints."""
        if isinstance(self.loss, dict):
            raise JobError("loss", "A landscape is of one loss. Name it with --loss.")
        source, loss = self.source, at_step_of(self.model, self.loss)
        origin = None if source.run else [_stamp(path) for path in source.checkpoints.values()]
        return TrainedModel(self.model, loss, source.along, source.checkpoints, origin)


@contextmanager
def loaded(code: CodeFlags, source: WeightSource) -> Iterator[Loaded]:
    """Build the model, loss and data as `thalweg train` would, within the job file's folder."""
    settings = settings_as_trained(code, source.run)
    recipe = source.run.recipe if source.run else table_at(settings.get("recipe", {}), "recipe")
    seed = convert(recipe.get("seed", 0), int, "recipe.seed")
    with in_job_folder(code.job):
        make_model, make_data = (call_of(settings[name], name) for name in ("model", "data"))
        make_loss = loss_of(settings["loss"])
        model = _with_weights(make_model, seed, source)
        built, loss = build_data(seed, make_data), build_loss(seed, make_loss)
        yield Loaded(model, make_model, loss, built, source)


def settings_as_trained(code: CodeFlags, run: Run | None) -> Table:
    """Merge the job file, the flags, the arguments that the run was trained with, and --set."""
    changes = [job_file.parse_override(text) for text in code.arguments]
    if misplaced := [key for key, _ in changes if key[0] not in CALLS]:
        raise JobError("--set", f"{'.'.join(misplaced[0])} must start with model., data. or loss.")
    job = {} if code.job is None else job_file.read(code.job.expanduser())
    tables = [experiment.settings for experiment in sweep.experiments(job, changes)]
    trained = {name: _as_table(run.config.get(name) if run else None) for name in CALLS}
    settings = dict(tables[0])
    for name in CALLS:
        options = [_as_table(table.get(name)) for table in tables]
        if (flag := getattr(code, name)) is not None:
            options = [{FROM: flag if code.job is None else _absolute(flag)}]
        options = _as_trained(options, trained[name])
        chosen, *others = (_changed(name, option, changes) for option in options)
        if any(other != chosen for other in others):
            raise JobError(name, f"The sweep has several. Pick one with --set {name}.KEY=VALUE.")
        settings[name] = False if chosen in ({}, {FROM: None}) else chosen
    if missing := [f"--{name}" for name in ("model", "data") if not settings[name]]:
        used = [
            (f"--{name}", str(table[FROM])) for name, table in trained.items() if table.get(FROM)
        ]
        flags = " ".join(map(shlex.join, used))
        hint = f" The run was trained with {flags}, from its job file's folder." if flags else ""
        raise JobError("", f"Name your code with --job, or with {' and '.join(missing)}.{hint}")
    return settings


def _as_trained(options: list[Table], trained: Table) -> list[Table]:
    """Keep the options that name the run's own code, if there are any, with the run's arguments."""
    # A run's folder is only data: it may give arguments, but never name the code to be run.
    same = [one for one in options if FROM in trained and _code_of(one) == _code_of(trained)]
    return [trained | {FROM: one.get(FROM)} for one in same] or options


def _as_table(value: Any) -> Table:
    return dict(value) if isinstance(value, dict) else {FROM: value} if value else {}


def _code_of(table: Table) -> str:
    """Return a reference without its folder, which depends on where the command is typed."""
    return Path(str(table.get(FROM))).name


def _absolute(reference: str) -> str:
    file, _, name = reference.rpartition(":")
    return f"{Path(file).expanduser().absolute()}:{name}" if file.endswith(".py") else reference


def _changed(name: str, call: Table, changes: sweep.Changes) -> Table:
    table = {name: call}
    for key, value in changes:
        table = job_file.assign(table, key, value)
    return _as_table(table[name])


def _with_weights(make: Call, seed: int, source: WeightSource) -> nn.Module:
    model = models.build(make, seed)
    if source.run is not None:
        try:
            return Run.open(source.run.path, model).model
        except RuntimeError as error:
            problem = " ".join(str(error).split())
            raise JobError("model", f"It does not fit run {source.run.id}. {problem}") from None
    if source.checkpoints:
        last = read_weights(source.checkpoints[max(source.checkpoints)], model, "")
        own = models.parameters_of(model) | models.buffers_of(model)
        for name, value in (last.parameters | last.buffers).items():
            own[name].detach().copy_(value)
    return model


def _eval_data(data: Any) -> Data:
    match data:
        case (DataLoader(), dict() as sets) if sets:
            name, first = next(iter(sets.items()))
            logger.info(f"Measuring on the first validation set, {name!r}.")
            return _eval_data(first)
        case (DataLoader() as train, val):
            return train if val is None else val
        case DataLoader() | list():
            return data
    raise JobError(
        "data",
        "The function must return a DataLoader, a list of batches, or (train, val). "
        f"Got {type(data).__name__}.",
    )


def _stamp(checkpoint: Path) -> list[tuple[str, int, int]]:
    found = sorted(checkpoint.iterdir()) if checkpoint.is_dir() else [checkpoint]
    return [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in found]
