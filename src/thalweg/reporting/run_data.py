"""All that a run's folder holds, each part read once and only if it is asked for."""

import os
import re
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thalweg.diagnostics.landscape.result import Landscape
from thalweg.diagnostics.store import DiagnosticsStore
from thalweg.runs.checksums import damaged_files
from thalweg.runs.directory import RunDirectory
from thalweg.runs.explanations import StoredExplanation, read_explanations
from thalweg.runs.incidents import FEWEST, Incident, Spike, find_spikes, incidents_in
from thalweg.runs.layers import TensorHistory
from thalweg.runs.media import Media
from thalweg.runs.metrics import History, passed_over, read_history, read_summary
from thalweg.runs.record import Record
from thalweg.runs.run import Run
from thalweg.runs.stored_checks import StoredChecks
from thalweg.runs.throughput import Throughput


class RunData:
    """A cached view of a run, so that findings and charts agree even while it trains on.

    Attributes:
        label: What charts call it.
        layers_error: Why `layers` could not be read, once that has been tried.
        explanations_error: The same for `explanations`.
        history_error: The same for `history`.
        checks_error: The same for `stored_checks`.
    """

    def __init__(self, run: Run) -> None:
        self.id = self.label = run.id
        self.path, self.status = run.path, run.status
        self.record, self.diagnostics = Record.read(run.path), DiagnosticsStore(run.path)
        self.layers_error = self.explanations_error = self.history_error = self.checks_error = ""
        self._run = run

    @cached_property
    def history(self) -> History:
        """As `Run.history`, without the columns of a validation that has not yet happened."""
        try:
            return read_history(RunDirectory(self.path).metrics)
        except (OSError, ValueError, TypeError):
            self.history_error = "metrics.jsonl cannot be read"
            return read_history(Path(os.devnull))

    @cached_property
    def metrics_damage(self) -> str:
        """What keeps `history` from being all that the run has recorded, or ""."""
        steps, path = self.history["step"], RunDirectory(self.path).metrics
        if self.history_error:
            return self.history_error
        has_loss = steps[self.history["skipped"] | ~np.isnan(self.history["train/loss"])]
        last = max(self.steps, self.final_step or int(self.status == "finished"))
        if len(np.unique(has_loss)) < last:
            return f"metrics.jsonl lacks {'some' if len(has_loss) else 'all'} of the run's steps"
        with suppress(OSError, ValueError):  # damaged checksums say nothing of the metrics
            if path in damaged_files(self.path, only=path.name):
                return "metrics.jsonl does not match its checksum"
        return ""

    @cached_property
    def summary(self) -> dict[str, float]:
        """As `Run.summary`."""
        is_lost = self.status != "finished" and not self.steps
        return {} if is_lost else self._run.summary

    @cached_property
    def latest(self) -> dict[str, float]:
        """The last value of each metric, also where `summary` has those of the best weights."""
        if self.status != "finished" or self.record.best_step is None or not self.steps:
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
    def stored_checks(self) -> StoredChecks | None:
        """What `diagnose` has found in the run's code and data, if it has checked those."""
        try:
            return StoredChecks.read(self.path)
        except (OSError, ValueError) as error:
            self.checks_error = str(error)
            return None

    @cached_property
    def spikes(self) -> list[Spike]:
        """The loss spikes that no guard has rolled back, as rows of the history."""
        losses = self.column("train/loss")
        # Overflows count too, since a scaler skips just those steps whose loss is far too high.
        is_seen = ~self.history["skipped"] | self.history["phase"].astype(bool)
        (rows,) = (np.isfinite(losses) & is_seen).nonzero()
        found = find_spikes(losses[rows]) if len(rows) >= FEWEST else []
        row = rows.tolist()
        return [Spike(row[one.first], row[one.peak], row[one.last], one.level) for one in found]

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
    def final_step(self) -> int | None:
        """The step at which its record says that it finished. None if that does not say."""
        evidence = self.record.evidence
        return evidence.steps if evidence and self.record.status == "finished" else None

    @property
    def last_step(self) -> int:
        """How far it got, even where a finished run has lost some of its history."""
        return self.final_step or self.steps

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
