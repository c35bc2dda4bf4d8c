"""The layout of a run's folder, and the lock that gives it one writer."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from filelock import Timeout
from torch import nn

from thalweg.core import files, models, tensor_files
from thalweg.core.batches import cpu_copy
from thalweg.core.lazy_tensors import is_placeholder
from thalweg.core.locks import Lock
from thalweg.core.notices import warn
from thalweg.core.objective import note_step
from thalweg.runs import identity, remote
from thalweg.runs.base_weights import BaseWeights
from thalweg.runs.checkpoints import CheckpointFiles, file_damage
from thalweg.runs.checksums import Checksums
from thalweg.runs.errors import RunBusyError
from thalweg.runs.record import FILE, Record
from thalweg.runs.remote.lease import Lease
from thalweg.runs.remote.uploader import Uploader
from thalweg.runs.snapshots import SnapshotFiles
from thalweg.weights.bits import share_frozen
from thalweg.weights.entries import entries_in
from thalweg.weights.references import MODEL

EMA, CALLBACKS = "ema.safetensors", "callbacks.safetensors"

_LOCK_TIMEOUT = 2.0  # seconds: readers hold the lock for an instant, to see if anyone else does


@dataclass(frozen=True)
class WriteAccess:
    """What the run's one writer holds.

    Attributes:
        lease: For a run in a store.
        writing: Keeps an upload from looking at files that are being changed together.
    """

    lease: Lease | None = None
    writing: threading.Lock = field(default_factory=threading.Lock)

    def check(self) -> None:
        """Raise `RunBusyError` if another machine has taken the run over."""
        if self.lease:
            self.lease.check()


class RunDirectory:
    """The paths of a run's files, with its lock and its final weights."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.checksums = Checksums(path)
        self.base = BaseWeights(path, self.checksums)
        self.checkpoints = CheckpointFiles(path / "checkpoints", self.base)
        self.snapshots = SnapshotFiles(path / "snapshots", self.checksums)
        self.metrics = path / "metrics.jsonl"
        self.digests = path / "digests.bin"
        self.samples = path / "samples.bin"
        self.inputs = path / "inputs.jsonl"
        self.layers = path / "layers.safetensors"
        self.diagnostics = path / "diagnostics"
        self.report = path / "report.html"
        self._weights = path / MODEL
        self._lock = path / ".lock"

    def __reduce__(self) -> tuple[Any, ...]:
        """Have a rank on another machine use its own working copy."""
        copy = remote.copy_of(self.path)
        return (_own_copy, (self.path, copy.state().id)) if copy else (type(self), (self.path,))

    def record(self) -> Record | None:
        """Read `run.json`, if there is one yet."""
        return Record.read(self.path) if (self.path / FILE).is_file() else None

    def last_step(self, record: Record) -> int:
        """Return the step that the run has ended at, or would go on from."""
        if record.status == "finished" and record.evidence:
            return record.evidence.steps
        return max(self.checkpoints.steps(), default=0)

    @contextmanager
    def locked(self) -> Iterator[WriteAccess]:
        """Be the run's only writer. For a run in a store, all changes are uploaded by the end."""
        with self._locked_here():
            if (copy := remote.copy_of(self.path)) is None:
                yield WriteAccess()
                return
            access = WriteAccess(lease := copy.take_lease(remote.has_no_weights))
            with Uploader(copy, lease, access.writing):
                yield access

    def store_steps(self) -> None:
        """Upload what a killed process or an outage has left in the working copy."""
        copy = remote.copy_of(self.path)
        if copy and copy.state().is_writing and copy.has_changes():
            with self.locked():
                pass

    def store_additions(self) -> None:
        """Upload what was derived from the run, such as a report. A failure only warns."""
        copy = remote.copy_of(self.path)
        if copy and copy.has_changes() and not self._is_locked_here():  # or its writer does it
            try:
                # A takeover would void the steps of a machine that is only cut off.
                holder = copy.log.head().holder
                if holder and holder.copy != copy.state().id and not self._is_finished():
                    raise RunBusyError(f"The run is unfinished, and left to {holder.name}.")
                with self.locked():
                    pass
            except (OSError, RunBusyError) as error:
                warn(f"What was added to {self.path} is not in the store yet. {error}")

    def _is_finished(self) -> bool:
        remote.update(self.path)
        return (record := self.record()) is not None and record.status == "finished"

    @contextmanager
    def _locked_here(self) -> Iterator[None]:
        """Hold the lock on the local folder, which ends if the process dies."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            held = Lock(self._lock).acquire(timeout=_LOCK_TIMEOUT)
        except Timeout:
            record = self.record()
            start = record.starts[-1] if record and record.starts else None
            holder = f"process {start['pid']} on {start['host']}" if start else "another process"
            raise RunBusyError(
                f"{remote.shown(self.path)} is being trained by {holder}. Wait for it to end, or "
                "stop it."
            ) from None
        with held:
            yield

    def is_abandoned(self) -> bool:
        """Tell whether it is certain that no process is writing the run."""
        copy = remote.copy_of(self.path)
        return not self._is_locked_here() and not (copy and copy.state().is_leased)

    def _is_locked_here(self) -> bool:
        return not Lock(self._lock).is_free()

    def mark_report_outdated(self) -> None:
        """Rename the report as outdated, since the run is about to change."""
        # Kept, since after a resume it alone shows the steps that led to a failure.
        with suppress(OSError):  # there is none, or Windows has it open
            self.report.replace(self.path / "report-outdated.html")

    def save_result(self, name: str, state: Any) -> str:
        """Store a further result of the run, and return its checksum."""
        tensor_files.save(state, self.path / name, tied_once=True)
        return files.checksum(self.path / name)

    def load_result(self, name: str) -> dict[str, Any]:
        """Read a further result of a finished run. It is empty if the run has none."""
        remote.fetch(self.path)
        is_stored = name in Record.read(self.path).results
        return tensor_files.load(self.path / name) if is_stored else {}

    def save_weights(self, model: nn.Module) -> dict[str, str]:
        """Store the final weights, and return their entry for the record."""
        tensor_files.save(models.weights_of(model), self._weights)
        self.base.prune()
        checksum = files.checksum(self._weights)
        return {"sha256": checksum, "fingerprint": identity.weights_digest(model)}

    def weights_damage(self, record: Record) -> str | None:
        """Say what is wrong with a finished run's weights or further results, if anything."""
        remote.fetch(self.path)
        checksums = {MODEL: (record.weights or {}).get("sha256", "")}
        checksums |= {name: own for name, own in record.results.items() if name in (EMA, CALLBACKS)}
        problems = (file_damage(self.path / name, own) for name, own in checksums.items())
        return next(filter(None, problems), None)

    def load_weights(self, model: nn.Module, *, own: bool = False) -> None:
        """Put the final weights into `model`, which is known to be the run's if `own`.

        A placeholder is mapped from the file, and so takes memory only once it is used.
        """
        remote.fetch(self.path)
        weights = tensor_files.load(self._weights)
        share_frozen(weights, model, entries_in(self._weights))
        for name, parameter in models.every_name_of(model).items():
            if is_placeholder(parameter):
                parameter.data = weights[name]  # loading it into itself then copies nothing
        models.load_weights(model, weights, own=own)
        record = Record.read(self.path)
        note_step(model, record.best_step or self.last_step(record) or record.planned_steps or 0)

    def load_latest(self, model: nn.Module) -> None:
        """Put the final weights into `model`, or else the newest good checkpoint's."""
        if state := self._checkpoint_unless_finished():
            share_frozen(state["model"], model)
            models.load_weights(model, state["model"])
            note_step(model, state["steps"])
        else:
            self.load_weights(model)

    def latest_average(self) -> dict[str, Any]:
        """Return the state dict that `load_latest` loads, with the EMA in place of the weights."""
        if state := self._checkpoint_unless_finished():
            return dict(cpu_copy(state["model"] | state["ema"]))
        return dict(cpu_copy(tensor_files.load(self._weights) | self.load_result(EMA)))

    def _checkpoint_unless_finished(self) -> dict[str, Any] | None:
        record = Record.read(self.path)
        if record.status == "finished":
            if damage := self.weights_damage(record):
                raise ValueError(f"{damage}. Start the run's script again to restore it.")
            return None
        if state := self.checkpoints.load():
            return state
        raise ValueError(f"{self.path} has no checkpoint yet, so it has no weights to load.")


def _own_copy(theirs: Path, copy_id: str) -> RunDirectory:
    return RunDirectory(remote.same_run_here(theirs, copy_id))
