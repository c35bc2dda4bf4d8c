"""`diagnose`: measure a run, and store the results in its folder."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from thalweg.core import files, modes
from thalweg.core.backups import keeping_weights
from thalweg.core.notices import logger
from thalweg.core.objective import Loss, at_step_of
from thalweg.data.eval_data import Data
from thalweg.diagnostics.curvature.results import Spectrum
from thalweg.diagnostics.landscape.lines import Line
from thalweg.diagnostics.landscape.result import Landscape
from thalweg.diagnostics.landscape.session import measurement_key
from thalweg.diagnostics.landscape.trajectory import NoPlaneError
from thalweg.diagnostics.model_state import undoing_switches, unmerged
from thalweg.diagnostics.parts import (
    DEFAULT_PARTS,
    INAPPLICABLE,
    Options,
    Part,
    TrainedModel,
    parts_of,
)
from thalweg.diagnostics.store import DiagnosticsStore, Result
from thalweg.parallel.context import DistContext
from thalweg.parallel.devices import Devices
from thalweg.parallel.launch import launch
from thalweg.runs.directory import RunDirectory
from thalweg.runs.run import Run


def diagnose(
    run: Run,
    loss: Loss,
    data: Data,
    *,
    parts: Sequence[str] = DEFAULT_PARTS,
    planes: Mapping[str, Any] | None = None,
    lines: Mapping[str, Any] | None = None,
    size: int = 41,
    samples: int = 2048,
    tolerance: float = 0.01,
    seed: int = 0,
    devices: Devices = None,
    batch_norm: str | None = None,
    precision: str = "fp32",
    spectrum_samples: int = 512,
    layer: str | None = None,
    progress: bool = True,
) -> dict[str, Any]:
    """Measure a run's landscapes, curvature and embedding, and store them for `report` to draw.

    They are of the weights in the run's folder, whatever has since been done to `run.model`, but
    a PCA plane is centred on the last snapshot, also under `keep_best`. What is stored already,
    from the same inputs, is not measured again, and an interrupted landscape continues. The
    arguments that are not listed here are those of `landscape`.

    Args:
        parts: Any of the planes "pca", "random" and "hessian"; "line", from the first snapshot to
            the final weights; the Hessian's "spectrum"; and "embedding".
        planes: Further landscapes: a name for each, and its `along`.
        lines: Further lines: a name for each, and its `between`, or None for random directions.
        spectrum_samples: A further bound on the samples of the spectrum, which costs more.
        layer: The name of the layer whose output is embedded. By default the last one's input.

    Returns:
        Each `Landscape`, `Line`, `Spectrum` or `Embedding` by name. A part that does not apply is
        absent, with a notice here and a note in the report.

    Example:
        >>> import tempfile, torch, thalweg as tw
        >>> data = torch.utils.data.DataLoader([(torch.tensor([2.0]), torch.ones(1))])
        >>> with tempfile.TemporaryDirectory() as root:
        ...     model, recipe = torch.nn.Linear(1, 1), tw.Recipe(steps=2)
        ...     run = tw.fit(model, "l2_loss", data, recipe, root=root, progress=False)
        ...     diagnose(run, "l2_loss", data, parts=["spectrum"])["spectrum"].top.round(3)
        array([5., 0.])
    """
    if not isinstance(run, Run):
        raise TypeError(
            f"run must be a Run, got {type(run).__name__}. Use Run.open(path, model=Net), or "
            "tw.landscape for a model that Thalweg did not train."
        )
    options = Options(
        size=size,
        samples=samples,
        tolerance=tolerance,
        seed=seed,
        batch_norm=batch_norm,
        precision=precision,
        spectrum_samples=spectrum_samples,
        layer=layer,
        progress=progress,
    )
    with unmerged(run.model), keeping_weights(run.model):
        RunDirectory(run.path).load_latest(run.model)
        loss = at_step_of(run.model, loss)
        trained = TrainedModel(run.model, loss, along=run, snapshots=run.snapshots)
        wanted = parts_of(trained, data, options, parts, planes or {}, lines or {})
        return measure(trained, wanted, DiagnosticsStore(run.path), devices)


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
        return found

    def _look_up(self) -> tuple[str, bool]:
        trained, part = self.trained, self.part
        given = part.inputs if part.plan is None else (part.inputs, part.plan().identity)
        with undoing_switches(trained.model), modes.evaluating(trained.model):
            inputs = measurement_key(trained.model, trained.loss, given)
        entry = self.store.entry(part.kind, part.name)
        # Once the snapshots have been cleaned away, what was made from them is all that is left.
        current = entry.get("inputs") == inputs and trained.step in (None, entry.get("step"))
        return inputs, current and self.store.get(part.kind, part.name) is not None

    def _compute(self) -> Result:
        part, ranks = self.part, self.ranks
        if part.kind in ("spectrum", "embedding"):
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
    return f"measured {len(result.points)} samples"
