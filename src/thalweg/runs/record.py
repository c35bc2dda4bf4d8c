"""`run.json`: what a run is, and how far it got."""

import dataclasses
import importlib.metadata
import json
import math
import os
import platform
import re
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn

from thalweg.core import models
from thalweg.core.checks import too_new
from thalweg.runs import checked_json, checksums
from thalweg.runs.evidence import Evidence, Verification

T = TypeVar("T")

FORMAT = 1
FILE = "run.json"
OUT_OF_PATIENCE = "validation no longer improves"  # the `stop_reason` of early stopping

_STATUSES = ("running", "interrupted", "failed", "finished")


@dataclass(frozen=True, kw_only=True)
class Parent:
    """The run that a fork has started from.

    Attributes:
        step: The last that the two share.
        losses: A digest of the losses up to there, since a deleted run's id may be used again.
            It is empty in the description of a job whose parent is gone.
    """

    id: str
    step: int
    losses: str


@dataclass(kw_only=True)
class Record:
    """The content of `run.json`.

    Attributes:
        model: What `model_name` returns.
        thinned: The layers that less-BN replaced, as the arguments of `thin`.
        fingerprint: The parts of the job's identity.
        first_loss: The first batch's loss before training, and the platform that measured it.
        status: "running", "interrupted", "failed" or "finished". A kill leaves "running".
        planned_steps: None if the loader has no length.
        starts: For each time that training started: the step, the time, the host and versions,
            and the "changes" if another job took the run over.
        summary: The last value of each metric, once finished.
        best_step: The validation whose weights and metrics are the result, under `keep_best`.
        stop_reason: Why it finished or was interrupted before its recipe's end, if it was.
        val_every: The steps between validations in its last start. None means an epoch.
        val_metrics: The validation's metrics, whose columns the history has from the start.
        results: The checksum of each further file of a finished run, such as the averaged weights.
        val: The fingerprint of the data behind the summary's "val/" entries.
        weights: The fingerprint of the weights that it ended or stopped with, and once finished
            their file's checksum.
        nondeterministic: The operations and settings that keep the run from being exact.
        evidence: What is compared besides the fingerprint. None for a run of an earlier release.
        verified: Each time that a job which differed has made the run's steps again.
        parent: None unless it is a fork.
    """

    name: str | None
    model: str
    parameters: int
    thinned: dict[str, Any] | None
    recipe: dict[str, Any]
    config: dict[str, Any]
    batch_size: int | None
    fingerprint: dict[str, str]
    first_loss: dict[str, str]
    planned_steps: int | None
    status: str = "running"
    error: str | None = None
    starts: list[dict[str, Any]] = field(default_factory=list)
    summary: dict[str, float] = field(default_factory=dict)
    best_step: int | None = None
    stop_reason: str | None = None
    val_every: int | None = None
    val_metrics: list[str] = field(default_factory=list)
    results: dict[str, str] = field(default_factory=dict)
    val: str | None = None
    weights: dict[str, str] | None = None
    nondeterministic: list[str] = field(default_factory=list)
    evidence: Evidence | None = None
    verified: list[Verification] = field(default_factory=list)
    parent: Parent | None = None

    @property
    def fork_step(self) -> int:
        """The last step that it has taken over from a parent, or 0."""
        return self.parent.step if self.parent else 0

    @property
    def switches(self) -> list[int]:
        """The steps after which another job, or other hardware, has gone on."""
        keys = ("device", "ranks", "sharded", "compiled")
        return [
            start["step"]
            for before, start in pairwise(self.starts)
            if "changes" in start or any(start.get(key) != before.get(key) for key in keys)
        ]

    @property
    def last_started(self) -> str:
        """When training last started, as text that sorts; empty if it has not."""
        return str(self.starts[-1]["time"]) if self.starts else ""

    def write(self, folder: Path, *, has_checksums: bool = False) -> None:
        """Replace the folder's `run.json` atomically. A run that has checksums keeps that flag."""
        content = {"format": FORMAT} | plain(dataclasses.asdict(self))
        content[checksums.FLAG] = has_checksums or checksums.has_checksums(folder)
        was_damaged = (path := folder / FILE).exists() and checked_json.damage(path) is not None
        checked_json.write(path, content, was_damaged=was_damaged)

    @classmethod
    def read(cls, folder: Path) -> "Record":
        """Read the folder's `run.json`. Raises ValueError if it is damaged, or too new."""
        path = folder / FILE
        try:
            content = json.loads(path.read_bytes())
            if (version := content["format"]) <= FORMAT:
                return cls._checked(content)
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise ValueError(
                f"{path} is damaged ({error!r}). Restore it, or move the run's folder away to "
                "train again."
            ) from error
        raise too_new(path, version, FORMAT)

    @classmethod
    def _checked(cls, content: dict[str, Any]) -> "Record":
        record = _built(cls, content)
        record.evidence = content.get("evidence") and _built(Evidence, content["evidence"])
        record.verified = [_built(Verification, entry) for entry in content.get("verified", ())]
        record.parent = content.get("parent") and _built(Parent, content["parent"])
        record.summary = {name: float(value) for name, value in record.summary.items()}
        tables = (
            record.recipe,
            record.config,
            record.first_loss,
            record.results,
            record.weights or {},
        )
        if not (
            record.status in _STATUSES
            and all(isinstance(table, dict) for table in tables)
            and all(isinstance(part, str) for part in record.fingerprint.values())
            and all(isinstance(start["time"], str) for start in record.starts)
            and isinstance(record.fork_step, int)
            and isinstance(record.parent.id if record.parent else "", str)
        ):
            raise ValueError("its entries are not those of a run")
        return record


def _built(kind: type[T], content: dict[str, Any]) -> T:
    """Build a dataclass, without the entries that a later release has added."""
    names = {entry.name for entry in dataclasses.fields(kind)}  # type: ignore[arg-type]
    return kind(**{name: content[name] for name in names & content.keys()})


def factory_name(model: models.ModelSource) -> str | None:
    """Return the name of the function that builds the model, unless it is a lambda."""
    name = getattr(model.func if isinstance(model, partial) else model, "__name__", None)
    return name if isinstance(name, str) and name.isidentifier() else None


def model_name(model: nn.Module, factory: str | None) -> str:
    """Name a model after its class, or after its factory where the class says nothing."""
    kind = type(models.unwrap(model))
    is_container = kind in (nn.Sequential, nn.ModuleList, nn.ModuleDict)
    return factory if factory and is_container else kind.__name__


def now() -> str:
    """Return the time, as text that sorts."""
    return datetime.now(UTC).isoformat(timespec="milliseconds")


def start_at(step: int, device: str) -> dict[str, Any]:
    """Describe this process, for `Record.starts`."""
    return {
        "step": step,
        "time": now(),
        "host": platform.node(),
        "pid": os.getpid(),
        "device": device,
        "versions": {
            "python": platform.python_version(),
            "thalweg": importlib.metadata.version("thalweg"),
            "torch": str(torch.__version__),
            "numpy": np.__version__,
        },
    }


def plain(value: Any) -> Any:
    """Return `value` in the types of strict JSON. What has no such form becomes text."""
    match value:
        case float() if not math.isfinite(value):
            return str(value)
        case None | bool() | int() | float() | str():
            return value
        case np.generic():
            return plain(value.item())
        case dict():
            return {str(key): plain(item) for key, item in value.items()}
        case list() | tuple():
            return [plain(item) for item in value]
        case os.PathLike():
            return os.fsdecode(value)
        case torch.Tensor() if value.numel() > 1:
            return f"a tensor of shape {tuple(value.shape)}"
    return getattr(value, "__qualname__", None) or re.sub(r" at 0x\w+", "", repr(value))
