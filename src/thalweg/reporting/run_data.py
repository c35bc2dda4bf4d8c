"""All that a run's folder holds, each part read once and only if it is asked for."""

import re
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thalweg.diagnostics.landscape.result import Landscape
from thalweg.diagnostics.store import DiagnosticsStore
from thalweg.runs.directory import RunDirectory
from thalweg.runs.explanations import StoredExplanation, read_explanations
from thalweg.runs.incidents import Incident, incidents_in
from thalweg.runs.layers import TensorHistory
from thalweg.runs.media import Media
from thalweg.runs.metrics import History, passed_over, read_history, read_summary
from thalweg.runs.record import Record
from thalweg.runs.run import Run
from thalweg.runs.throughput import Throughput


class RunData:
    """A cached view of a run, so that findings and charts agree even while it trains on.

    Attributes:
        label: What charts call it.
        layers_error: Why `layers` could not be read, once that has been tried.
        explanations_error: The same for `explanations`.
    """

    def __init__(self, run: Run) -> None:
        self.id = self.label = run.id
        self.path, self.status = run.path, run.status
        self.record, self.diagnostics = Record.read(run.path), DiagnosticsStore(run.path)
        self.layers_error = self.explanations_error = ""
        self._run = run

    @cached_property
    def history(self) -> History:
        """As `Run.history`, without the columns of a validation that has not yet happened."""
        return read_history(RunDirectory(self.path).metrics)

    @cached_property
    def summary(self) -> dict[str, float]:
        """As `Run.summary`."""
        return self._run.summary

    @cached_property
    def latest(self) -> dict[str, float]:
        """The last value of each metric, also where `summary` has those of the best weights."""
        if self.status != "finished" or self.record.best_step is None:
            return self.summary
        return read_summary(RunDirectory(self.path).metrics)

    @cached_property
    def throughput(self) -> Throughput:
        """As `Run.throughput`."""
        return self._run.throughput

    @cached_property
    def media(self) -> Media:
        """As `Run.media`."""
        return self._run.media

    @cached_property
    def val_sets(self) -> dict[str, str]:
        """What each validation set's columns start with, by its name. A lone set's name is ""."""
        if "val/loss" in self.history:
            return {"": "val/"}
        found = (re.fullmatch("(val/([^/]+)/)loss", name) for name in self.history)
        return {match[2]: match[1] for match in found if match}

    @cached_property
    def landscapes(self) -> dict[str, Landscape]:
        """The stored landscapes that can be read, by name."""
        return self.diagnostics.landscapes()

    @cached_property
    def layers(self) -> dict[str, TensorHistory]:
        """As `Run.layers`, but a damaged file costs only its own charts."""
        try:
            return self._run.layers
        except ValueError as error:
            self.layers_error = str(error)
            return {}

    @cached_property
    def explanations(self) -> dict[int, StoredExplanation]:
        """What `explain` has stored, by step."""
        try:
            return read_explanations(self.path, self.history)
        except (OSError, ValueError) as error:
            self.explanations_error = str(error)
            return {}

    @cached_property
    def incidents(self) -> list[Incident]:
        """The stretches of bad steps, as `explain` sees them."""
        is_static = self.record.recipe.get("scaler") == "static"
        return incidents_in(self.history, is_scale_static=is_static)

    @cached_property
    def passed_over(self) -> NDArray[np.bool_]:
        """A mask of the history's rows whose steps `skip_steps` has left out."""
        return passed_over(self.history)

    @property
    def steps(self) -> int:
        """The last step that is recorded."""
        return int(self.history["step"].max(initial=0))

    @property
    def seconds(self) -> float | None:
        """The time spent training, over all starts."""
        times = self.column("seconds")
        return float(times[known][-1]) if (known := np.isfinite(times)).any() else None

    def has(self, name: str) -> bool:
        """Tell whether a numeric column of the history has a value at any step."""
        return not np.isnan(self.column(name)).all()

    def column(self, name: str) -> NDArray[Any]:
        """Return a numeric column of the history. One that the run lacks is all NaN."""
        if name in self.history:
            return self.history[name]
        return np.full(len(self.history["step"]), np.nan)
