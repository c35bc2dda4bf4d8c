"""Checkpoints that are whole and verified, or else known to be damaged."""

import errno
import json
import os
import re
from collections.abc import Iterable
from contextlib import ExitStack
from itertools import product
from pathlib import Path
from typing import Any

from torch import Tensor

from thalweg.core import files, tensor_files
from thalweg.core.batches import map_leaves
from thalweg.core.notices import warn
from thalweg.parallel.context import ALONE, DistContext
from thalweg.parallel.file_transfer import receive_file, send_file
from thalweg.parallel.rank_zero import picklable
from thalweg.runs import checked_json, remote
from thalweg.runs.base_weights import BaseWeights
from thalweg.runs.sharded_rows import assembled
from thalweg.weights import references
from thalweg.weights.references import MODEL

_STATE = "state.safetensors"
_MANIFEST = "manifest.json"


class CheckpointFiles:
    """The folders `step-00000120`, each with the weights, all other state and their checksums.

    Further ranks each add a file with what may differ from rank 0's. Sharded weights are
    in those files and in rank 0's state, so that nobody mistakes a part for the model.

    Attributes:
        base: Holds the tensors that the files only refer to.
    """

    def __init__(self, folder: Path, base: BaseWeights) -> None:
        self.folder, self.base = folder, base

    def steps(self) -> list[int]:
        """Return the steps that have a checkpoint, ascending."""
        return stored_steps(self.folder, "")

    def folders(self) -> list[Path]:
        """Return their folders, in the same order."""
        return [*map(self._path, self.steps())]

    def save(
        self, step: int, state: dict[str, Any], ranks: DistContext = ALONE, *, sharded: bool = False
    ) -> None:
        """Store each rank's `state`. Every rank must call this."""
        if not ranks.is_rank_zero:
            self._save_further(state, ranks)
            return
        contents = {_STATE: state}
        if not sharded:
            contents = {MODEL: state["model"], _STATE: {k: state[k] for k in state if k != "model"}}
        with files.atomic(self._path(step)) as folder:
            folder.mkdir()
            everyone = ranks.gather((_written(contents, ranks.broadcast(folder)), False))
            for rank, (_, is_elsewhere) in enumerate(everyone):
                if is_elsewhere:
                    receive_file(ranks, folder / _rank_file(rank), rank)
                    files.sync(folder / _rank_file(rank))
            for outcome, _ in everyone:
                if isinstance(outcome, BaseException):
                    raise outcome
            checksums = {name: sha for theirs, _ in everyone for name, sha in theirs.items()}
            checked_json.write(folder / _MANIFEST, {"sha256": checksums})

    def _save_further(self, state: dict[str, Any], ranks: DistContext) -> None:
        """Write a rank's file into rank 0's folder, or send it there from another machine."""
        folder, name = ranks.broadcast(Path()), _rank_file(ranks.rank)
        is_elsewhere = not (folder.is_relative_to(self.folder) and folder.is_dir())
        with ExitStack() as stack:
            try:
                if is_elsewhere:
                    folder = stack.enter_context(files.scratch_folder(self.folder.parent / name))
                outcome: Any = _written({name: state}, folder)
            except Exception as error:  # sent to rank 0, which would otherwise wait for ever
                outcome, is_elsewhere = picklable(error), False
                outcome.add_note(f"Rank {ranks.rank} was writing its part of a checkpoint.")
            ranks.gather((outcome, is_elsewhere))
            if is_elsewhere:
                send_file(ranks, folder / name, 0)

    def share(self, step: int, ranks: DistContext) -> None:
        """Wait for a checkpoint that is being saved. Ranks with another folder get a copy."""
        folder = self._path(step)
        names = ranks.on_rank_zero(lambda: sorted(path.name for path in folder.iterdir()))
        folders = ranks.gather(self.folder)
        for rank, name in product(range(ranks.size), names):
            if folders[rank] != folders[0] and ranks.is_rank_zero:
                send_file(ranks, folder / name, rank)
            elif folders[rank] != folders[0] and ranks.rank == rank:
                folder.mkdir(parents=True, exist_ok=True)
                receive_file(ranks, folder / name, 0)

    def load(self) -> dict[str, Any] | None:
        """Return the newest good checkpoint's state, or None if none was ever written."""
        return None if (step := self.newest_good()) is None else self.read(step)

    def newest_good(self) -> int | None:
        """Return the step to resume from, or None if no checkpoint was ever written."""
        problems: list[str] = []
        for step in reversed(self.steps()):
            if problem := self.damage(step):
                problems.append(problem)
                continue
            if problems:
                warn(f"{'; '.join(problems)}. Falling back to the checkpoint of step {step}.")
            return step
        if problems:
            raise ValueError(
                f"No checkpoint is usable: {'; '.join(problems)}. Nothing was deleted. Restore one "
                "from a backup, or train again with resume=False or --fresh."
            )
        return None

    def read(self, step: int, ranks: DistContext = ALONE, *, whole: bool = True) -> dict[str, Any]:
        """Return this rank's state, or that of the rank in its place if their number was another.

        Args:
            whole: Join sharded tensors. Otherwise they are `Rows`, which read only what is used.
        """
        folder, (names, size) = self._path(step), self._manifest(step)
        first = _untied(folder / _STATE)

        def of(rank: int) -> dict[str, Any]:
            return {**first, **(_untied(folder / _rank_file(rank)) if rank else {})}

        own = ranks.rank * size // ranks.size
        if MODEL in names:
            return of(own) | {"model": references.load(folder / MODEL)}
        everyone = [of(rank) for rank in range(size)]
        return dict(assembled(everyone[own], everyone, whole=whole))

    def damage(self, step: int) -> str | None:
        """Say what is wrong with a step's checkpoint, if anything."""
        folder = self._path(step)
        try:
            checksums, _ = self._manifest(step)
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return f"{folder / _MANIFEST} is missing or unreadable"
        problems = (file_damage(folder / name, checksum) for name, checksum in checksums.items())
        return next(filter(None, problems), None) or self.base.damage(folder / n for n in checksums)

    def manifest_damage(self, step: int) -> str | None:
        """Hold the manifest to its own checksum. A resume needs only the files to match it."""
        remote.fetch(self.folder.parent, self._path(step))
        return checked_json.damage(self._path(step) / _MANIFEST)

    def size(self, step: int) -> int:
        """Return the bytes of a step's checkpoint."""
        local = sum(path.stat().st_size for path in self._path(step).iterdir())
        return local + remote.unfetched_bytes(self.folder.parent, self._path(step))

    def drop(self, steps: Iterable[int]) -> None:
        """Delete the checkpoints of these steps."""
        for step in steps:
            files.discard(self._path(step))

    def truncate(self, last: int) -> None:
        """Drop the damaged checkpoints after step `last`, and what a killed save left."""
        files.remove_partial(self.folder)
        self.drop(step for step in self.steps() if step > last)

    def _manifest(self, step: int) -> tuple[dict[str, str], int]:
        """Return the checksums by file, and the number of ranks."""
        remote.fetch(self.folder.parent, self._path(step))
        manifest = json.loads((self._path(step) / _MANIFEST).read_bytes())
        checksums = dict(manifest["sha256"])
        others = [name for name in checksums if name not in (MODEL, _STATE)]
        is_whole = _STATE in checksums and (MODEL in checksums or others)
        if not is_whole or others != [_rank_file(rank + 1) for rank in range(len(others))]:
            raise ValueError("it does not list the files of a checkpoint")
        return checksums, len(others) + 1

    def _path(self, step: int) -> Path:
        return step_path(self.folder, step, "")


def _rank_file(rank: int) -> str:
    return f"rank-{rank:05}.safetensors"


def _written(contents: dict[str, Any], folder: Path) -> dict[str, str]:
    """Write each file, and return their checksums."""
    for name, content in contents.items():
        tensor_files.save(content, folder / name, tied_once=True)
    return {name: files.checksum(folder / name) for name in contents}


def _untied(path: Path) -> Any:
    """Read a state whose tensors are all distinct, since a part may keep and change its own."""
    seen: set[int] = set()

    def distinct(leaf: Any) -> Any:
        if isinstance(leaf, Tensor) and id(leaf) in seen:
            return leaf.clone()
        seen.add(id(leaf))
        return leaf

    return map_leaves(distinct, references.load(path))


def step_path(folder: Path, step: int, suffix: str) -> Path:
    """Name what is stored for a step."""
    return folder / f"step-{step:08}{suffix}"


def stored_steps(folder: Path, suffix: str) -> list[int]:
    """Return the steps for which `step_path` exists, ascending."""
    pattern = re.compile(rf"step-(\d{{8,}}){re.escape(suffix)}")
    # As text, since this is asked at each snapshot, and a `Path` for each file would add up.
    matches = map(pattern.fullmatch, os.listdir(folder) if folder.is_dir() else ())  # noqa: PTH208
    return sorted(int(match[1]) for match in matches if match)


def file_damage(path: Path, checksum: str) -> str | None:
    """Say what is wrong with a file, if anything."""
    if not path.is_file():
        return f"{path} is missing"
    try:
        return None if files.checksum(path) == checksum else f"{path} does not match its checksum"
    except OSError as error:
        if error.errno != errno.EIO:  # a bad sector is damage; a missing permission is not
            raise
        return f"{path} cannot be read from the disk"
