"""Measuring the parts of `diagnose`, each into its store unless it is there already."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from thalweg.core import files, modes
from thalweg.core.notices import logger
from thalweg.diagnostics.curvature.results import Spectrum, Stability
from thalweg.diagnostics.landscape.lines import Line
from thalweg.diagnostics.landscape.result import Landscape
from thalweg.diagnostics.landscape.store import measurement_key
from thalweg.diagnostics.landscape.trajectory import NoPlaneError
from thalweg.diagnostics.model_state import undoing_switches
from thalweg.diagnostics.parts import INAPPLICABLE, Part, TrainedModel
from thalweg.diagnostics.store import DiagnosticsStore, Result
from thalweg.parallel.context import DistContext
from thalweg.parallel.devices import Devices
from thalweg.parallel.launch import launch


def measure(
    trained: TrainedModel, parts: Sequence[Part], store: DiagnosticsStore, devices: Devices
) -> dict[str, Result]:
    """Return each part that applies, from the store or else freshly measured into it."""

    def on_rank(ranks: DistContext) -> dict[str, Result]:
        found = {part.key: _Task(trained, part, store, ranks).result() for part in parts}
        return {key: result for key, result in found.items() if result is not None}

    return launch(devices, on_rank)


@dataclass(frozen=True)
class _Task:
    """Measures one part on one rank. Rank 0 decides what is left to do, and alone writes."""

    trained: TrainedModel
    part: Part
    store: DiagnosticsStore
    ranks: DistContext

    def result(self) -> Result | None:
        part, ranks, started = self.part, self.ranks, time.monotonic()
        try:
            inputs, is_stored = ranks.on_rank_zero(self._look_up)
            if is_stored:
                return self.store.get(part.kind, part.name)
            found = self._compute()
        except INAPPLICABLE as error:
            logger.info(f"{part.title} is left out. {error}")
            ranks.on_rank_zero(partial(self._note, error))
            return None
        ranks.on_rank_zero(partial(self._store, found, inputs))
        logger.info(f"{part.title}: {_summary(found)}, in {time.monotonic() - started:.1f} s.")
        if isinstance(found, Stability) and found.note:
            logger.info(found.note)
        return found

    def _look_up(self) -> tuple[str, bool]:
        """Return the digest of the part's inputs, and whether its stored result is up to date."""
        trained, part = self.trained, self.part
        given = part.inputs if part.plan is None else (part.inputs, part.plan().identity)
        with undoing_switches(trained.model), modes.evaluating(trained.model):
            inputs = measurement_key(trained.model, trained.loss, given)
        entry = self.store.entry(part.kind, part.name)
        # A run whose snapshots were cleaned away has no step, and keeps what was made from them.
        current = entry.get("inputs") == inputs and trained.step in (None, entry.get("step"))
        stored = self.store.get(part.kind, part.name) if current else None
        # Stability that was measured without the optimizer is tried again.
        is_partial = isinstance(stored, Stability) and stored.note
        return inputs, stored is not None and not is_partial

    def _compute(self) -> Result:
        part, ranks = self.part, self.ranks
        if part.kind in ("spectrum", "embedding", "stability"):
            return ranks.on_rank_zero(partial(part.compute, devices=ranks.device))
        # Without devices, a landscape shares its points among the ranks that are there already.
        devices = ranks.device if ranks.size == 1 else None
        return part.compute(devices=devices, store=self.store.unfinished(part.kind, part.name))

    def _note(self, error: Exception) -> None:
        kind, name = self.part.kind, self.part.name
        cleaned = isinstance(error, NoPlaneError) and not self.trained.snapshots
        if cleaned and self.store.path(kind, name).is_file():
            logger.info("The stored one stays, since it cannot be measured again.")
        else:
            self.store.put(kind, name, None, note=str(error))

    def _store(self, result: Result, inputs: str) -> None:
        kind, name = self.part.kind, self.part.name
        self.store.put(kind, name, result, inputs=inputs, step=self.trained.step)
        if (points := self.store.unfinished(kind, name)).exists():
            files.remove(points)


def _summary(result: Result) -> str:
    match result:
        case Landscape():
            return f"measured {result.measured.sum()} of {result.measured.size} points"
        case Line():
            return f"measured {result.losses.size} points"
        case Spectrum():
            return f"measured a sharpness of {result.top[0]:.4g} on {result.samples} samples"
        case Stability():
            rate = f"measured a critical rate of {result.critical_rate:.3g}"
            return f"{rate} on {result.samples} samples"
    return f"measured {len(result.points)} samples"
