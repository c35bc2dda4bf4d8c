"""What `diagnose` can measure, each as a call that is ready to be made."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from thalweg.core.checks import check_int, known_name, unknown
from thalweg.core.models import unwrap
from thalweg.core.objective import Loss, Objective
from thalweg.data.eval_data import Data, draw_samples
from thalweg.diagnostics.curvature.double_backward import NoCurvatureError
from thalweg.diagnostics.curvature.spectrum import spectrum
from thalweg.diagnostics.curvature.stability import stability
from thalweg.diagnostics.embedding.activation_hook import NoEmbeddingError, layers_of
from thalweg.diagnostics.embedding.api import embed
from thalweg.diagnostics.landscape import options as of_landscapes
from thalweg.diagnostics.landscape.api import landscape
from thalweg.diagnostics.landscape.basis import Plan, plan_line, plan_plane
from thalweg.diagnostics.landscape.lines import Line, line
from thalweg.diagnostics.landscape.planes import Hessian
from thalweg.diagnostics.landscape.trajectory import NoPlaneError
from thalweg.diagnostics.store import Result

DEFAULT_PARTS = ("pca", "random", "spectrum", "embedding")
INAPPLICABLE = (NoPlaneError, NoCurvatureError, NoEmbeddingError)

TITLES = {
    "pca": "The PCA plane",
    "random": "The random plane",
    "hessian": "The Hessian's plane",
    "line": "The line from start to end",
    "spectrum": "The Hessian's spectrum",
    "embedding": "The embedding",
    "stability": "Stability",
}


@dataclass(frozen=True)
class TrainedModel:
    """A trained model, and the weights that it passed through.

    Attributes:
        along: The snapshots, as `landscape` takes them.
        origin: A value that changes when the snapshots do, for snapshots that are not a run's.
        stability: The function that measures stability. A run's uses its checkpoint's optimizers.
    """

    model: nn.Module
    loss: Loss
    along: Any
    snapshots: Mapping[int, Path]
    origin: Any = None
    stability: Callable[..., Result] = field(default=partial(stability, samples=None))

    @property
    def step(self) -> int | None:
        """The step of the last snapshot."""
        return max(self.snapshots, default=None)


@dataclass(frozen=True, kw_only=True)
class Options:
    """The arguments of `diagnose` that say how to measure, checked."""

    size: int = 41
    samples: int = 2048
    tolerance: float = 0.01
    seed: int = 0
    batch_norm: str | None = None
    precision: str = "fp32"
    spectrum_samples: int = 512
    layer: str | None = None
    progress: bool = True

    def __post_init__(self) -> None:
        check_int("size", self.size, least=3, most=256)  # a line takes no pair
        of_landscapes.Options(**self.for_planes, progress=self.progress)
        check_int("spectrum_samples", self.spectrum_samples, least=1)

    @property
    def for_planes(self) -> dict[str, Any]:
        """The options that a landscape's values depend on."""
        return self.pick("size", "samples", "tolerance", "seed", "batch_norm", "precision")

    def pick(self, *names: str) -> dict[str, Any]:
        """Return some of the options, as keyword arguments."""
        return {name: getattr(self, name) for name in names}


@dataclass(frozen=True)
class Part:
    """One result that `diagnose` can compute, such as a plane or the spectrum.

    Attributes:
        kind: With `name`, where it is stored.
        inputs: What it depends on beside the model and the loss.
        plan: Makes the plan of a user's own plane or line, whose files the result depends on too.
    """

    kind: str
    name: str
    title: str
    compute: Callable[..., Result]
    inputs: Any
    plan: Callable[[], Plan] | None = None

    @property
    def key(self) -> str:
        """Its name among the results of `diagnose`."""
        return self.name or self.kind


def parts_of(
    trained: TrainedModel,
    data: Data,
    options: Options,
    names: Sequence[str],
    planes: Mapping[str, Any],
    lines: Mapping[str, Any],
) -> list[Part]:
    """Check what is asked for, and draw the samples."""
    names = _checked(names, planes, lines)
    _check_layer(trained.model, options.layer, names)
    Objective(trained.loss, "validate")
    model, loss, seed = trained.model, trained.loss, options.seed
    batches = draw_samples(data, options.samples, seed)
    of_planes = options.for_planes
    of_lines = {name: value for name, value in of_planes.items() if name != "tolerance"}
    on_plane = partial(landscape, model, loss, batches, progress=options.progress, **of_planes)
    on_line = partial(line, model, loss, batches, progress=options.progress, **of_lines)

    def built_in(name: str) -> Part:
        title = TITLES[name]
        if name in ("spectrum", "stability"):
            few = draw_samples(data, min(options.samples, options.spectrum_samples), seed)
            function = spectrum if name == "spectrum" else trained.stability
            of_few = partial(function, model, loss, few, seed=seed, progress=options.progress)
            return Part(name, "", title, of_few, (few, seed))
        if name == "embedding":
            settings = options.pick("layer", "samples", "seed")
            of_samples = partial(embed, model, batches, loss=loss, **settings)
            return Part(name, "", title, of_samples, (batches, settings))
        if name == "line":
            of_line = partial(_from_start_to_end, trained, on_line)
            return Part(name, name, title, of_line, (batches, of_lines, trained.origin))
        along = {"pca": trained.along, "random": None, "hessian": Hessian()}[name]
        inputs = batches, of_planes, trained.origin
        return Part("landscape", name, title, partial(on_plane, along=along), inputs)

    # The user's own come first, so that a mistake in one shows before the rest has been waited for.
    parts, shared = [], of_landscapes.Options(**of_planes)
    compute: Callable[..., Result]
    for name, along in planes.items():
        compute, plan = partial(on_plane, along=along), partial(plan_plane, along, model, shared)
        parts.append(
            Part("landscape", name, f"The plane {name!r}", compute, (batches, of_planes), plan)
        )
    for name, ends in lines.items():
        compute, plan = partial(on_line, between=ends), partial(plan_line, ends, model, shared)
        parts.append(Part("line", name, f"The line {name!r}", compute, (batches, of_lines), plan))
    return [*parts, *map(built_in, names)]


def _from_start_to_end(trained: TrainedModel, on_line: Callable[..., Line], **options: Any) -> Line:
    if len(trained.snapshots) < 2:
        raise NoPlaneError("It starts at the first snapshot, but there is none before the last.")
    return on_line(between=(trained.snapshots[min(trained.snapshots)], trained.model), **options)


def _checked(parts: Sequence[str], planes: object, lines: object) -> list[str]:
    if isinstance(parts, str):
        parts = [parts]
    names = list(dict.fromkeys(known_name("part", name, TITLES) for name in parts))
    taken = set(TITLES)
    for argument, named in (("planes", planes), ("lines", lines)):
        if not isinstance(named, Mapping) or not all(isinstance(n, str) and n for n in named):
            raise TypeError(f'{argument} must be a dict with names, as in {{"early": ...}}.')
        if clashes := taken & named.keys():
            raise ValueError(
                f"{argument} uses the name {min(clashes)!r}, which is taken. Change it."
            )
        taken |= named.keys()
    if not (names or planes or lines):
        raise ValueError(f"There is nothing to measure. Give parts from {', '.join(TITLES)}.")
    return names


def _check_layer(model: nn.Module, layer: str | None, parts: Sequence[str]) -> None:
    if layer is None:
        return
    if "embedding" not in parts:
        raise ValueError(f'layer={layer!r} is for the embedding. Add "embedding" to parts.')
    if layer not in (layers := layers_of(unwrap(model))):
        raise unknown("layer", str(layer), layers)
