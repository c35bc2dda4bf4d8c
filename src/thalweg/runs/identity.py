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
from functools import cached_property
from typing import Any

from torch import nn
from torch.utils.data import BatchSampler, DataLoader

from thalweg.core import models
from thalweg.core.fingerprint import (
    DIGEST,
    Fingerprint,
    Paths,
    Reader,
    UnfingerprintableError,
    Usage,
    fingerprint,
    outline_of,
)
from thalweg.core.fingerprint.stamps import is_text_or_stamp
from thalweg.data.sampler_order import index_sampler
from thalweg.runs import part_names
from thalweg.runs.file_hashing import stamp_of
from thalweg.runs.survey import Survey

WEIGHTS, FORK = part_names.WEIGHTS, part_names.FORK
CODE_PARTS = ("model", "loss")
DATA_PARTS = ("dataset", "collate_fn", "sampler", "loader")

Parts = dict[str, str]

_SHORT = 60
# Training fills caches and sets flags in the user's objects. For a later job in this process, as
# in a notebook, the digest that an object was left with stands for the one that it came with.
_MUTATED: dict[tuple[int, bool], tuple[str, Fingerprint]] = {}


class Shown(dict[str, Any]):
    """An entry of `config` that is stored and shown, but is no part of the identity."""


def setting_parts(
    recipe: Mapping[str, Any], config: Mapping[str, Any], *, format_1: bool = False
) -> Parts:
    """Return a part for each setting."""
    settings = {f"recipe.{name}": value for name, value in recipe.items()}
    settings |= {
        f"config.{name}": value for name, value in config.items() if type(value) is not Shown
    }
    return {name: _spelled(value, name, format_1) for name, value in settings.items()}


class Objects:
    """The parts of a job's identity that stand for the user's objects, less the weights.

    Args:
        val: The validation data if it steers training, else None.
        format_1: Take the digests by which runs without evidence are found.

    Attributes:
        objects: By the name of their part.
        paths: The texts that could name files, for format 1.
        were_used: An earlier job of this process has changed some of them.
    """

    def __init__(
        self,
        model: nn.Module,
        loss: object,
        train: DataLoader[Any],
        val: object,
        *,
        format_1: bool = False,
    ) -> None:
        self._model, self._dataset, self._format_1 = model, train.dataset, format_1
        self._worker_init_fn = train.worker_init_fn
        self._batching, sampler = {}, index_sampler(train)
        if type(sampler) is BatchSampler:
            self._batching = {n: repr(getattr(sampler, n)) for n in ("batch_size", "drop_last")}
            sampler = sampler.sampler
        self.objects = {
            "model": models.unwrap(model),
            "loss": loss,
            "dataset": train.dataset,
            "collate_fn": train.collate_fn,
            "sampler": sampler,
        }
        if type(train) is not DataLoader:
            self.objects["loader"] = train
        if val is not None:
            self.objects["val"] = val
        self.paths, self.were_used = Paths(), False
        self._arrived: dict[str, Fingerprint] = {}
        self._outlines: Parts = {}
        self._reader = Reader()

    def digest_data(self) -> None:
        """Digest the data's parts now, before reading from it fills caches or moves counters."""
        self._digest_parts([part for part in self.objects if part not in CODE_PARTS])

    def parts(self) -> Parts:
        """Return the digest or the value of each part."""
        self._digest_parts([part for part in self.objects if part not in self._arrived])
        arrived = {part: self._arrived[part].digest for part in self.objects}
        trainable = [p.requires_grad for p in models.parameters_of(self._model).values()]
        frozen = {part_names.FROZEN: fingerprint(trainable, "model", format_1=True).digest}
        return self._batching | arrived | frozen

    def content(self) -> str:
        """Digest the data's tensors and large collections, without any code."""
        return run_key({n: f.content for n, f in self._arrived.items() if n not in CODE_PARTS})

    def steady(self) -> str:
        """Digest all parts without their texts and times, which may only name outputs."""
        return run_key({name: found.steady for name, found in self._arrived.items()})

    def mapped(self) -> dict[str, list[str]]:
        """Return the files whose content the parts leave out, by who reads them."""
        listed = [(name, path) for name, found in self._arrived.items() for path in found.mapped]
        return {
            "data": [path for name, path in listed if name in DATA_PARTS],
            "step": [path for name, path in listed if name not in DATA_PARTS],
        }

    def key_of(self, val: object) -> tuple[str, list[str]]:
        """Digest validation data, and list the files left out. What it shares is not read again."""
        try:
            usage = Usage({"val": val})
            found = fingerprint(val, "val", reader=self._reader, usage=usage, map_files=True)
        except UnfingerprintableError:
            return uuid.uuid4().hex, []  # matches nothing, since it may have changed
        return fingerprint((found.digest, {}), "val").digest, found.mapped

    def record_mutations(self) -> None:
        """Note what the job has done to the objects since `parts`, for as long as each lives."""
        if self._arrived.keys() != self.objects.keys():
            return
        with suppress(UnfingerprintableError):  # the next job will say so, if there is one
            for part, value in self.objects.items():
                if outline_of(value, part, **self._options(part)) == self._outlines[part]:
                    continue
                digest = fingerprint(value, part, reader=self._reader, **self._options(part)).digest
                with suppress(TypeError):  # a list has no weak references
                    if digest != self._arrived[part].digest:
                        key = id(value), self._format_1
                        weakref.finalize(value, _MUTATED.pop, key, None)
                        _MUTATED[key] = digest, self._arrived[part]

    def known(self) -> dict[int, str]:
        """Label the objects that count in a part of their own, and in no other."""
        model, stored = self._model, models.weights_of(self._model)
        weights = models.parameters_of(model) | models.buffers_of(model)
        known = {id(t): f"{name} {tuple(t.shape)}" for name, t in weights.items() if name in stored}
        wholes = {id(model): "model", id(models.unwrap(model)): "model"}
        return known | wholes | {id(self._dataset): "dataset"}

    def _digest_parts(self, parts: Iterable[str]) -> None:
        for part in parts:
            name = f"train.{part}" if part in ("dataset", "collate_fn", "sampler") else part
            value = self.objects[part]
            options = self._options(part)
            found = fingerprint(
                value, name, reader=self._reader, ignoring=is_text_or_stamp, **options
            )
            left_with, came_with = _MUTATED.get((id(value), self._format_1), ("", found))
            self._arrived[part] = came_with if found.digest == left_with else found
            self.were_used |= found.digest == left_with and part in DATA_PARTS
            self._outlines[part] = found.outline
            if part in ("dataset", "collate_fn", "val"):
                self.paths.files += found.paths.files
                self.paths.folders += found.paths.folders

    def _options(self, part: str) -> dict[str, Any]:
        if self._format_1:
            return {"known": self.known(), "format_1": True}
        return {"known": self.known(), "usage": self.usage, "map_files": part not in CODE_PARTS}

    @cached_property
    def usage(self) -> Usage:
        """Which attributes of the objects their code can read."""
        return Usage(self.objects | {"worker_init_fn": self._worker_init_fn}, self.known())


def cache_key(inputs: Any) -> str:
    """Digest the inputs of a result that can always be computed again, with the files they name."""
    try:
        found = fingerprint(inputs, "inputs")
    except UnfingerprintableError:
        return uuid.uuid4().hex  # matches nothing, since they may have changed
    stamps = {path: stamp_of(path) for path in Survey(inputs, {}).held_files()}
    return fingerprint((found.digest, stamps), "inputs").digest


def weights_digest(model: nn.Module) -> str:
    """Digest the values of the model's parameters and buffers."""
    return fingerprint(models.weights_of(model), "model.state_dict()", format_1=True).digest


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


def _spelled(value: Any, name: str, format_1: bool) -> str:
    """Spell out a setting that is short and plain, so that a difference can show it."""
    short = _is_plain(value) and len(repr(value)) <= _SHORT
    return repr(value) if short else fingerprint(value, name, format_1=format_1).digest


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple, dict):
        return all(map(_is_plain, value.items() if type(value) is dict else value))
    return value is None or type(value) in (bool, int, float, str)
