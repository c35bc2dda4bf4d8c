"""What makes two jobs the same job.

Wrongly training again costs time; wrongly skipping gives a wrong result. So identity covers all
that reaches the numbers, and is kept in named parts, so that a miss can say what differs.
"""

import hashlib
import json
import uuid
import weakref
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from torch import nn
from torch.utils.data import BatchSampler, DataLoader

from thalweg.core import models
from thalweg.core.fingerprint import (
    DIGEST,
    Paths,
    Reader,
    UnfingerprintableError,
    fingerprint,
    outline_of,
)
from thalweg.data.sampler_order import index_sampler
from thalweg.runs.data_files import DataFiles
from thalweg.runs.part_names import FROZEN

WEIGHTS = "initial weights"

Parts = dict[str, str]

_SHORT = 60
# Training fills caches and sets flags in the user's objects. For a later job in this process, as
# in a notebook, the digest that an object was left with stands for the one that it came with.
_MUTATED: dict[int, tuple[str, str]] = {}


class Shown(dict[str, Any]):
    """An entry of `config` that is stored and shown, but is no part of the identity."""


def setting_parts(recipe: Mapping[str, Any], config: Mapping[str, Any]) -> Parts:
    """Return a part for each setting."""
    settings = {f"recipe.{name}": value for name, value in recipe.items()}
    settings |= {
        f"config.{name}": value for name, value in config.items() if type(value) is not Shown
    }
    return {name: _spelled(value, name) for name, value in settings.items()}


class Objects:
    """The parts of a job's identity that stand for the user's objects, less the weights.

    Args:
        val: The validation data if it steers training, else None.
    """

    def __init__(self, model: nn.Module, loss: object, train: DataLoader[Any], val: object) -> None:
        self._model, self._dataset = model, train.dataset
        self._batching, sampler = {}, index_sampler(train)
        if type(sampler) is BatchSampler:
            self._batching = {n: repr(getattr(sampler, n)) for n in ("batch_size", "drop_last")}
            sampler = sampler.sampler
        self._objects = {
            "model": models.unwrap(model),
            "loss": loss,
            "dataset": train.dataset,
            "collate_fn": train.collate_fn,
            "sampler": sampler,
        }
        if type(train) is not DataLoader:
            self._objects["loader"] = train
        if val is not None:
            self._objects["val"] = val
        self._arrived: Parts = {}
        self._outlines: Parts = {}
        self._paths = Paths()
        self._reader = Reader()

    def digest_data(self) -> None:
        """Digest the data's parts now, before reading from it fills caches or moves counters."""
        self._digest_parts([part for part in self._objects if part not in ("model", "loss")])

    def parts(self) -> tuple[Parts, Paths]:
        """Return the parts, and the paths in the data."""
        self._digest_parts([part for part in self._objects if part not in self._arrived])
        arrived = {part: self._arrived[part] for part in self._objects}
        trainable = [p.requires_grad for p in models.parameters_of(self._model).values()]
        frozen = {FROZEN: fingerprint(trainable, "model").digest}
        return self._batching | arrived | frozen, self._paths

    def key_of(self, val: object) -> str:
        """Return the `cache_key` of data, without reading again what it shares with the job."""
        return cache_key(val, self._reader)

    def record_mutations(self) -> None:
        """Note what the job has done to the objects since `parts`, for as long as each lives."""
        if self._arrived.keys() != self._objects.keys():
            return
        with suppress(UnfingerprintableError):  # the next job will say so, if there is one
            known = self._known()
            for part, value in self._objects.items():
                if outline_of(value, part, known=known) == self._outlines[part]:
                    continue
                digest = fingerprint(value, part, known=known, reader=self._reader).digest
                with suppress(TypeError):  # a list has no weak references
                    if digest != self._arrived[part]:
                        weakref.finalize(value, _MUTATED.pop, id(value), None)
                        _MUTATED[id(value)] = digest, self._arrived[part]

    def _digest_parts(self, parts: Iterable[str]) -> None:
        known = self._known()
        for part in parts:
            name = f"train.{part}" if part in ("dataset", "collate_fn", "sampler") else part
            found = fingerprint(self._objects[part], name, known=known, reader=self._reader)
            left_with, came_with = _MUTATED.get(id(self._objects[part]), ("", ""))
            self._arrived[part] = came_with if found.digest == left_with else found.digest
            self._outlines[part] = found.outline
            if part in ("dataset", "collate_fn", "val"):
                self._paths.files += found.paths.files
                self._paths.folders += found.paths.folders

    def _known(self) -> dict[int, str]:
        """Label the objects that count in a part of their own, and in no other."""
        model, stored = self._model, models.weights_of(self._model)
        weights = models.parameters_of(model) | models.buffers_of(model)
        known = {id(t): f"{name} {tuple(t.shape)}" for name, t in weights.items() if name in stored}
        wholes = {id(model): "model", id(models.unwrap(model)): "model"}
        return known | wholes | {id(self._dataset): "dataset"}


def cache_key(inputs: Any, reader: Reader | None = None) -> str:
    """Digest the inputs of a result that can always be computed again, with the files they name."""
    try:
        found = fingerprint(inputs, "inputs", reader=reader)
    except UnfingerprintableError:
        return uuid.uuid4().hex  # matches nothing, since they may have changed
    return fingerprint((found.digest, DataFiles(found.paths).parts()), "inputs").digest


def weights_digest(model: nn.Module) -> str:
    """Digest the values of the model's parameters and buffers."""
    return fingerprint(models.weights_of(model), "model.state_dict()").digest


def run_key(parts: Mapping[str, str]) -> str:
    """Return the 12 hex digits that end a run's id."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:12]


def differences(old: Mapping[str, str], new: Mapping[str, str]) -> dict[str, str]:
    """Describe each part that differs, by name."""
    described = {}
    for name in {**new, **old}:
        before, after = old.get(name, "default"), new.get(name, "default")
        if before != after:
            opaque = before.startswith(DIGEST) or after.startswith(DIGEST)
            described[name] = name if opaque else f"{name} ({before} -> {after})"
    return described


def _spelled(value: Any, name: str) -> str:
    """Spell out a setting that is short and plain, so that a difference can show it."""
    short = _is_plain(value) and len(repr(value)) <= _SHORT
    return repr(value) if short else fingerprint(value, name).digest


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple, dict):
        return all(map(_is_plain, value.items() if type(value) is dict else value))
    return value is None or type(value) in (bool, int, float, str)
