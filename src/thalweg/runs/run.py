"""A run, as the user holds it."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import nn

from thalweg.core import models
from thalweg.core.thinned import thin
from thalweg.runs import remote
from thalweg.runs.directory import RunDirectory
from thalweg.runs.layers import TensorHistory, read_layers
from thalweg.runs.media import Media, MediaFiles
from thalweg.runs.metrics import History, read_history, read_summary
from thalweg.runs.record import FILE, Record
from thalweg.runs.remote.store import StoreError
from thalweg.runs.throughput import Throughput, read_throughput


class Run:
    """A view of a run's folder. Get one from `fit` or from `Run.open`.

    Attributes:
        id: The folder's name.
        path: The folder. For a run in a store, it is the working copy on this machine.
        steps_trained: By the call that returned this: 0 if the run was finished already.
    """

    def __init__(self, path: Path, model: nn.Module | None = None, steps_trained: int = 0) -> None:
        self.id = path.name
        self.path = path
        self.steps_trained = steps_trained
        self._model = model

    @classmethod
    def open(cls, path: str | os.PathLike[str], model: models.ModelSource | None = None) -> "Run":
        """Read a run back, whether it is finished or not. None of its code is imported.

        Args:
            path: Its folder, or its URL in a store.
            model: A module, or a factory of one, to receive the final weights. Those of an
                unfinished run come from its newest good checkpoint.
        """
        run = cls(folder := _folder_of(path))
        remote.fetch(folder)
        if model is None:
            return run

        record = Record.read(folder)
        module = models.build(model, record.recipe["seed"])
        if record.thinned:
            thin(module, **record.thinned)
        RunDirectory(folder).load_latest(module)
        run._model = module
        arguments_of(run)["model"] = model
        return run

    @property
    def url(self) -> str | None:
        """Where the run is stored, without credentials. None if its root is a local folder."""
        return remote.url_of(self.path)

    @property
    def model(self) -> nn.Module:
        """The module that holds the run's weights."""
        if self._model is None:
            raise RuntimeError(
                f"Run {self.id} was opened without a model, and stores no code to build one. "
                "Give the module or its class: Run.open(path, model=Net)."
            )
        return self._model

    @property
    def ema(self) -> dict[str, Any] | None:
        """The averaged weights, as a state dict on the CPU. None without `Recipe(ema=)`.

        They are from the same step as the run's weights. Each use reads them from the folder.
        """
        has_average = self.recipe.get("ema") is not None
        return RunDirectory(self.path).latest_average() if has_average else None

    @property
    def status(self) -> str:
        """Now: "running", "finished", "failed", or "interrupted" by a kill or Ctrl-C.

        For an unfinished run in a store, asking also downloads its newest history.
        """
        if (copy := remote.copy_of(self.path)) and not copy.state().is_writing:
            with suppress(StoreError):  # then the last that is known will do
                if Record.read(self.path).status != "finished":
                    copy.pull(remote.has_no_weights)
        # In this order, a run that finishes in between is not taken for a killed one.
        abandoned = RunDirectory(self.path).is_abandoned()
        status = Record.read(self.path).status
        return "interrupted" if status == "running" and abandoned else status

    @property
    def exact(self) -> bool:
        """False if training used anything nondeterministic, which `run.json` then names."""
        return not Record.read(self.path).nondeterministic

    @property
    def summary(self) -> dict[str, float]:
        """The last value of each metric: "train/loss", "val/loss", "val/accuracy" and so on."""
        record = Record.read(self.path)
        if record.status == "finished":
            return record.summary
        return read_summary(RunDirectory(self.path).metrics)

    @property
    def history(self) -> History:
        """A table with a row for each step, as NumPy columns that `pandas.DataFrame` takes."""
        return read_history(RunDirectory(self.path).metrics, Record.read(self.path).val_metrics)

    @property
    def throughput(self) -> Throughput:
        """Items a second, the share of waiting for data and peak memory, every few seconds."""
        return read_throughput(self.path)

    @property
    def media(self) -> Media:
        """The text and PNG files that callbacks have saved, by name and step."""
        return MediaFiles(self.path).paths()

    @property
    def snapshots(self) -> dict[int, Path]:
        """The safetensors files of the weights along the way, by step."""
        return RunDirectory(self.path).snapshots.paths()

    @property
    def layers(self) -> dict[str, TensorHistory]:
        """Each parameter's histograms, norms and ratio of update to weight, along the way."""
        return read_layers(RunDirectory(self.path).layers)

    @property
    def recipe(self) -> dict[str, Any]:
        """The recipe's fields, as plain values."""
        return Record.read(self.path).recipe

    @property
    def config(self) -> dict[str, Any]:
        """The user's own hyper-parameters, as plain values."""
        return Record.read(self.path).config

    @property
    def parent(self) -> tuple[str, int] | None:
        """For a fork, its parent's id and the last step that they share. Otherwise None."""
        parent = Record.read(self.path).parent
        return (parent.id, parent.step) if parent else None

    def __getstate__(self) -> dict[str, Any]:
        # The arguments may be code that cannot be pickled.
        return vars(self) | {"_arguments": {}, "_url": self.url}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if (url := vars(self).pop("_url", None)) and not self.path.is_dir():  # another machine's
            self.path = remote.local_run(url)

    def __repr__(self) -> str:
        return f"Run.open({remote.shown(self.path)!r})"


RunSource = Run | str | os.PathLike[str]


def arguments_of(run: Run) -> dict[str, Any]:
    """Return those arguments of `fit` that a folder cannot hold. An opened run has none."""
    return vars(run).setdefault("_arguments", {})  # type: ignore[no-any-return]


def as_run(run: object) -> Run:
    """Accept a run's folder wherever a `Run` will do."""
    if isinstance(run, Run):
        return run
    if isinstance(run, str | os.PathLike):
        return Run(_folder_of(run))
    raise TypeError(f"Expected a Run or the path of one, got {type(run).__name__}.")


def _folder_of(place: str | os.PathLike[str]) -> Path:
    """Return the folder of a run that can be read. A stored one's weights are not downloaded."""
    folder = remote.local_folder(place).resolve()
    if not (folder / FILE).is_file():
        inside = sorted(found.parent.name for found in folder.glob(f"*/{FILE}"))
        hint = f" Open one of the runs in it: {', '.join(inside[:5])}." if inside else ""
        raise FileNotFoundError(f"{remote.shown(folder)} is not a run: it has no {FILE}.{hint}")
    remote.fetch_records(folder)
    Record.read(folder)
    return folder
