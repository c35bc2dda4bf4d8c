"""The built-in trackers, and how any tracker is named and found again."""

import os
import shlex
import sys
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from thalweg.core import checks, files
from thalweg.runs.trackers import names, uris
from thalweg.runs.trackers.custom import Custom
from thalweg.runs.trackers.protocol import Point, RunInfo

# As in pyproject.toml.
_EXTRAS = {"mlflow": "mlflow>=3.9", "tensorboard": "tensorboard>=2.18", "wandb": "wandb>=0.19"}
_EXTRAS |= {"sagemaker_mlflow": "sagemaker-mlflow"}
_LONGEST_PROJECT = 128
_NOT_IN_PROJECT = "/\\#?%:"
_LONGEST_EXPERIMENT = 256  # the width of MLflow's column


class _BuiltIn:
    """The methods of a `Tracker`, from the `Writer` in the module that imports its library."""

    _writer: Any

    def start(self, run: RunInfo) -> int | Mapping[str, int]:
        """Find or create the run's mirror, and return how far it has got."""
        object.__setattr__(self, "_writer", prepared(self).Writer(self, run))
        held: int | Mapping[str, int] = self._writer.held
        return held

    def log(self, points: Sequence[Point]) -> None:
        """Add points to the mirror."""
        self._writer.log([point._replace(name=names.legal(point.name)) for point in points])

    def finish(self, run: RunInfo) -> None:
        """Record the run's status."""
        self._writer.finish(run)


@dataclass(frozen=True, repr=False)
class MLflow(_BuiltIn):
    """Mirror a run to MLflow: its parameters, metrics, text, images, status and report.

    Attributes:
        uri: A database such as "sqlite:///mlflow.db", or a server such as "http://host:5000", or
            the ARN of one on SageMaker. Credentials in it are used, but never stored or shown.
        experiment: Its name. It is created if need be.
        timeout: The seconds that `fit` and `report` wait for what is still unsent, and that
            `sync` waits for an answer.

    Example:
        >>> MLflow("https://ada:secret@host", experiment="digits")
        MLflow('https://host', experiment='digits', timeout=30.0)
    """

    uri: str
    experiment: str = "thalweg"
    _: KW_ONLY
    timeout: float = 30.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "uri", uris.resolved(self.uri))
        object.__setattr__(self, "timeout", checks.check_positive("timeout", self.timeout))
        if not isinstance(self.experiment, str):
            raise TypeError(f"experiment must be a name, got {self.experiment!r}.")
        if not self.experiment.strip() or len(self.experiment) > _LONGEST_EXPERIMENT:
            raise ValueError(
                f"experiment must be a name of 1 to {_LONGEST_EXPERIMENT} characters, "
                f"got {self.experiment!r}."
            )
        _require("mlflow")
        if uris.is_sagemaker(self.uri):
            _require("sagemaker_mlflow")

    def __repr__(self) -> str:
        uri = uris.public(self.uri)
        return f"MLflow({uri!r}, experiment={self.experiment!r}, timeout={self.timeout})"


@dataclass(frozen=True)
class TensorBoard(_BuiltIn):
    """Mirror a run to TensorBoard's event files: its settings, metrics, text, images and status.

    Attributes:
        path: The folder to give to `tensorboard --logdir`. Each run gets a folder in it.
        timeout: The seconds that `fit` waits for what is still unwritten, and that `sync` waits
            for a write.

    Example:
        >>> TensorBoard("boards").path == Path.cwd() / "boards"
        True
    """

    path: str | os.PathLike[str]
    _: KW_ONLY
    timeout: float = 30.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "path", _local_folder("TensorBoard's path", self.path))
        object.__setattr__(self, "timeout", checks.check_positive("timeout", self.timeout))
        _require("tensorboard")


@dataclass(frozen=True)
class WandB(_BuiltIn):
    """Mirror a run to Weights & Biases: its settings, metrics, text, images and status.

    The key and the server come from `wandb login`, or `WANDB_API_KEY` and `WANDB_BASE_URL`.

    Attributes:
        project: Its name. It is created if need be.
        entity: The user or team that owns the project.
        group: The name under which W&B shows runs together, such as the seeds of one job.
        mode: "online" or "offline". None leaves it to `WANDB_MODE` and `wandb offline`.
        dir: Where W&B keeps its folder `wandb`. By default `WANDB_DIR`, or the current folder.
        timeout: The seconds that `fit` waits for what is still unsent, and that `sync` waits for
            an answer.

    Example:
        >>> WandB("digits", mode="offline").dir == Path.cwd()
        True
    """

    project: str
    _: KW_ONLY
    entity: str | None = None
    group: str | None = None
    mode: str | None = None
    dir: str | os.PathLike[str] | None = None
    timeout: float = 30.0

    def __post_init__(self) -> None:
        for name in ("project", "entity", "group"):
            value = getattr(self, name)
            if not isinstance(value, str) and (value is not None or name == "project"):
                raise TypeError(f"WandB's {name} must be a name, got {value!r}.")
        if not 0 < len(self.project) <= _LONGEST_PROJECT or set(self.project) & {*_NOT_IN_PROJECT}:
            raise ValueError(
                f"WandB's project must be a name of 1 to {_LONGEST_PROJECT} characters, without "
                f"any of {_NOT_IN_PROJECT}, got {self.project!r}. A team goes in entity=."
            )
        if self.mode not in (None, "online", "offline"):
            raise ValueError(f'WandB\'s mode must be "online" or "offline", got {self.mode!r}.')
        folder = os.environ.get("WANDB_DIR", ".") if self.dir is None else self.dir
        object.__setattr__(self, "dir", _local_folder("WandB's dir", folder))
        object.__setattr__(self, "timeout", checks.check_positive("timeout", self.timeout))
        _require("wandb")


BuiltIn = MLflow | TensorBoard | WandB
Destination = BuiltIn | Custom

_KINDS: dict[str, type[BuiltIn]] = {"mlflow": MLflow, "tensorboard": TensorBoard, "wandb": WandB}


def is_built_in(tracker: object) -> bool:
    """Tell whether a tracker can be made again from its place. A user's subclass cannot."""
    return type(tracker) in _KINDS.values()


def place_of(tracker: Destination) -> dict[str, str]:
    """Say where a tracker keeps its runs, in values that are safe to store."""
    if isinstance(tracker, Custom):
        return {"kind": "custom", "name": tracker.name}
    if isinstance(tracker, TensorBoard):
        return {"kind": "tensorboard", "path": str(tracker.path)}
    if isinstance(tracker, WandB):
        given = {
            key: getattr(tracker, key) for key in ("project", "entity", "group", "mode", "dir")
        }
        return {"kind": "wandb"} | {key: str(value) for key, value in given.items() if value}
    return {"kind": "mlflow", "uri": uris.public(tracker.uri), "experiment": tracker.experiment}


def tracker_at(place: dict[str, Any], timeout: float) -> BuiltIn:
    """Undo `place_of`, for a built-in tracker."""
    if (kind := _KINDS.get(place["kind"])) is None:
        raise ValueError(f"Unknown tracker {place['kind']!r}. Upgrade Thalweg to send to it.")
    return kind(**{f.name: place[f.name] for f in fields(kind) if f.name in place}, timeout=timeout)


def label(tracker: Destination) -> str:
    """Name a tracker in a message."""
    if isinstance(tracker, Custom):
        return f"the tracker {tracker.name}"
    if isinstance(tracker, TensorBoard):
        return f"TensorBoard at {tracker.path}"
    if isinstance(tracker, WandB):
        return f"the W&B project {tracker.project}"
    return f"MLflow at {uris.public(tracker.uri)}"


def prepared(tracker: _BuiltIn) -> ModuleType:
    """Import a tracker's library and create its storage. Return the module of its `Writer`."""
    kind = next(name for name, kind in _KINDS.items() if isinstance(tracker, kind))
    backend = import_module(f"thalweg.runs.trackers.to_{kind}")
    backend.prepare(tracker)
    return backend


def writer_of(tracker: BuiltIn) -> Any:
    """Return the `Writer` of a tracker that has been started."""
    return tracker._writer


def _local_folder(argument: str, folder: object) -> Path:
    if not isinstance(folder, str | os.PathLike):
        raise TypeError(f"{argument} must name a folder, got {folder!r}.")
    if "://" in str(folder):
        raise ValueError(f"{argument} must be a local folder, got {uris.public(str(folder))!r}.")
    files.refuse_url(path := Path(folder).expanduser())
    return path.resolve()


def _require(extra: str) -> None:
    # A folder of that name, such as W&B's own, is found as a package without an origin.
    if (spec := find_spec(extra)) is None or spec.origin is None:
        # Not `thalweg[extra]`, which an index could resolve to a stranger's package.
        command = shlex.join([sys.executable, "-m", "pip", "install", _EXTRAS[extra]])
        raise ModuleNotFoundError(
            f"This tracker needs the package {extra}, which is not installed. "
            f"Install it with: {command}",
            name=extra,
        )
