"""The trackers that a user can ask for."""

import os
import shlex
import sys
from dataclasses import KW_ONLY, dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from thalweg.core import checks
from thalweg.runs.trackers import uris

_EXTRAS = {"mlflow": "mlflow>=3", "tensorboard": "tensorboard>=2.16"}  # as in pyproject.toml
_LONGEST_EXPERIMENT = 256  # the width of MLflow's column


@dataclass(frozen=True, repr=False)
class MLflow:
    """Mirror a run to MLflow: its parameters, metrics, status and report.

    Attributes:
        uri: A database such as "sqlite:///mlflow.db", or a server such as "http://host:5000".
            Credentials in it are used, but never stored or shown.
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

    def __repr__(self) -> str:
        uri = uris.public(self.uri)
        return f"MLflow({uri!r}, experiment={self.experiment!r}, timeout={self.timeout})"


@dataclass(frozen=True)
class TensorBoard:
    """Mirror a run to TensorBoard's event files: its settings, metrics and status.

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
        if not isinstance(self.path, str | os.PathLike):
            raise TypeError(f"TensorBoard's path must name a folder, got {self.path!r}.")
        if "://" in str(self.path):
            raise ValueError(
                f"TensorBoard's path must be a local folder, got {uris.public(str(self.path))!r}."
            )
        object.__setattr__(self, "path", Path(self.path).expanduser().resolve())
        object.__setattr__(self, "timeout", checks.check_positive("timeout", self.timeout))
        _require("tensorboard")


Tracker = MLflow | TensorBoard


def place_of(tracker: Tracker) -> dict[str, str]:
    """Say where a tracker keeps its runs, in values that are safe to store."""
    if isinstance(tracker, TensorBoard):
        return {"kind": "tensorboard", "path": str(tracker.path)}
    return {"kind": "mlflow", "uri": uris.public(tracker.uri), "experiment": tracker.experiment}


def tracker_at(place: dict[str, Any], timeout: float) -> Tracker:
    """Undo `place_of`."""
    if place["kind"] == "tensorboard":
        return TensorBoard(place["path"], timeout=timeout)
    if place["kind"] == "mlflow":
        return MLflow(place["uri"], place["experiment"], timeout=timeout)
    raise ValueError(f"Unknown tracker {place['kind']!r}. Upgrade Thalweg to send to it.")


def label(tracker: Tracker) -> str:
    """Name a tracker in a message."""
    if isinstance(tracker, TensorBoard):
        return f"TensorBoard at {tracker.path}"
    return f"MLflow at {uris.public(tracker.uri)}"


def _require(extra: str) -> None:
    if find_spec(extra) is None:
        # Not `thalweg[extra]`, which an index could resolve to a stranger's package.
        command = shlex.join([sys.executable, "-m", "pip", "install", _EXTRAS[extra]])
        raise ModuleNotFoundError(
            f"This tracker needs the package {extra}, which is not installed. "
            f"Install it with: {command}",
            name=extra,
        )
