"""Turning the user's choice of plane or line into a centre, directions and a path."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from thalweg.core import models
from thalweg.core.checks import check_int, known_name
from thalweg.core.objective import Loss
from thalweg.diagnostics.landscape import arrays, planes
from thalweg.diagnostics.landscape.directions import (
    NORMALIZATIONS,
    Direction,
    completed,
    given_direction,
    movable,
    random_directions,
    widened_on_cpu,
)
from thalweg.diagnostics.landscape.options import Options
from thalweg.diagnostics.landscape.point_results import Floats
from thalweg.diagnostics.landscape.trajectory import (
    NoPlaneError,
    Snapshot,
    as_run_if_one,
    detached,
    read_series,
    read_snapshot,
    title_of,
)
from thalweg.diagnostics.landscape.weight_plane import to_blend
from thalweg.runs.run import Run
from thalweg.weights.subspace import Subspace, principal_axes

ENDS = np.array([[0.0], [1.0]])  # of a line between two models
_COPIES_HINT = "A list of `model.state_dict()` must hold copies, as in `copy.deepcopy(...)`."


@dataclass(frozen=True)
class Basis:
    """The directions of a plane or a line, and the snapshots' coordinates along them.

    Attributes:
        result_fields: Further fields of the `Landscape`, such as the explained variance.
    """

    directions: list[Direction]
    path: Floats | None = None
    result_fields: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Plan:
    """A choice of plane or line that has been checked against the model, before any costly work.

    Attributes:
        find: Computes the basis from the model, the loss and the batches.
        centre: None for the model's own weights.
        inputs: What the basis depends on, beside the model, loss, batches and snapshots.
    """

    kind: str
    find: Callable[[nn.Module, Loss, list[Any]], Basis]
    batch_norm: str
    snapshots: Sequence[Snapshot] = ()
    centre: Snapshot | None = None
    title: str = ""
    inputs: Any = None

    @property
    def identity(self) -> Any:
        """Something cheap to digest, which changes whenever the plane or its path does."""
        path = [(snapshot.step, snapshot.name, snapshot.origin) for snapshot in self.snapshots]
        return self.kind, self.title, self.inputs, path, self.batch_norm


def plan_plane(along: planes.Along, model: nn.Module, options: Options) -> Plan:
    """Check a choice of plane, and open the files that it names."""
    if along is None:
        along = planes.Random("filter" if options.normalization is None else options.normalization)
    elif options.normalization is not None:
        raise ValueError(
            f"normalization={options.normalization!r} is for random planes, with along=None. Leave "
            "it out: other directions are not rescaled, and tw.planes.Random takes its own."
        )
    if not isinstance(along, planes.Plane):
        along = planes.PCA(along)
    _require_movable(model, frozen_too=not isinstance(along, planes.Random | planes.Hessian))
    policy = _batch_norm_policy(options, through_models=isinstance(along, planes.Through))
    planned = partial(Plan, batch_norm=policy)
    match along:
        case planes.Random():
            if along.output_axis is not None and not isinstance(model, arrays.Holder):
                raise ValueError("output_axis is for a dict of arrays. A module's layers know it.")
            return planned(kind="random", find=partial(_random, along, options.seed), inputs=along)
        case planes.Hessian():
            if isinstance(model, arrays.Holder):
                raise ValueError("A Hessian plane needs a torch model. Use tw.planes.Directions.")
            return planned(kind="hessian", find=partial(_top_eigenvectors, options))
        case planes.Directions():
            basis = Basis([_given(model, along.u, "u"), _given(model, along.v, "v")])
            return planned(kind="directions", find=lambda *_: basis, inputs=basis.directions)
        case planes.Through():
            three = _read_models(vars(along), model)
            find = partial(_through, three)
            return planned(kind="models", find=find, snapshots=three, centre=three[0])
        case planes.Shared():
            series, title = _shared(along, model), ""
        case planes.PCA():
            series, title = read_series(along, model), title_of(along)
    series = detached(series, model)
    find = partial(_principal, series)
    return planned(kind="pca", find=find, snapshots=series, centre=series[-1], title=title)


def plan_line(
    between: tuple[planes.Model, planes.Model] | None,
    model: nn.Module,
    options: Options,
    directions: int | None = None,
) -> Plan:
    """Check a choice of line, and open the files that it names."""
    _require_movable(model, frozen_too=between is not None)
    policy = _batch_norm_policy(options, through_models=between is not None)
    if between is None:
        count = check_int("directions", 8 if directions is None else directions, least=1)
        name = "filter" if options.normalization is None else options.normalization
        inputs = known_name("normalization", name, NORMALIZATIONS), count
        # Its directions are drawn one at a time, as they are measured.
        return Plan(kind="random", find=lambda *_: Basis([]), batch_norm=policy, inputs=inputs)
    if directions is not None or options.normalization is not None:
        raise ValueError("directions and normalization are for random lines. Leave out between.")
    if not isinstance(between, list | tuple) or len(between) != 2:
        raise TypeError(f"between must be a pair of models, got {type(between).__name__}.")
    ends = _read_models({"first": between[0], "second": between[1]}, model)
    find = partial(_line_between, ends)
    return Plan(kind="models", find=find, batch_norm=policy, snapshots=ends, centre=ends[0])


def blended_buffers(
    snapshots: Sequence[Snapshot], path: Floats, model: nn.Module
) -> list[Direction]:
    """Return the directions along which buffers take each model's value at its place."""
    shares = torch.from_numpy(np.linalg.inv(path[1:]))
    directions: list[Direction] = [{} for _ in shares]
    for name, own in models.buffers_of(model).items():
        if own.layout is not torch.strided:
            _require_equal(name, [w.weights.buffers.get(name, own) for w in snapshots])
        elif models.is_continuous(own) and any(name in w.weights.buffers for w in snapshots):
            wide = torch.promote_types(own.dtype, torch.float64)
            values = [
                widened_on_cpu(w.weights.buffers.get(name, own)).cpu().to(wide) for w in snapshots
            ]
            scaled = to_blend(name, torch.stack(values))
            for direction, row in zip(directions, shares, strict=True):
                direction[name] = torch.tensordot(row.to(wide), scaled[1:] - scaled[0], dims=1)
    return directions


def _require_equal(name: str, sparse: Sequence[Tensor]) -> None:
    first, *others = (tensor.cpu().to_sparse_coo() for tensor in sparse)
    if any((other.to(first) - first).coalesce().values().any() for other in others):
        raise ValueError(
            f"The models differ in the sparse buffer {name!r}, which cannot be blended. Pass "
            "batch_norm='frozen' to use the first model's."
        )


def _require_movable(model: nn.Module, *, frozen_too: bool) -> None:
    if not any(frozen_too or p.requires_grad for p in movable(model).values()):
        raise ValueError(
            f"{type(model).__name__} has no parameter that can move, so its landscape would be "
            "flat. Frozen ones get no random direction: call model.requires_grad_() first."
        )


def _batch_norm_policy(options: Options, *, through_models: bool) -> str:
    if options.batch_norm == "blend" and not through_models:
        raise ValueError(
            "batch_norm='blend' needs a line or a plane that passes through given models. Use "
            "'frozen' or 'recompute'."
        )
    return options.batch_norm or ("blend" if through_models else "frozen")


def _read_models(sources: Mapping[str, planes.Model], model: nn.Module) -> list[Snapshot]:
    opened = [
        read_snapshot(source, model, f"The {label} model", place, label)
        for place, (label, source) in enumerate(sources.items())
    ]
    return detached(opened, model)


def _random(plane: planes.Random, seed: int, model: nn.Module, *_: Any) -> Basis:
    drawn = random_directions(model, plane.normalization, seed, plane.output_axis)
    return Basis(list(islice(drawn, 2)), result_fields={"normalization": plane.normalization})


def _top_eigenvectors(options: Options, model: nn.Module, loss: Loss, batches: list[Any]) -> Basis:
    from thalweg.diagnostics.curvature.eigenvalues import sharpness

    found = sharpness(model, loss, batches, k=2, seed=options.seed, progress=options.progress)
    directions = [given_direction(model, vector, "An eigenvector") for vector in found.eigenvectors]
    return Basis(directions, result_fields={"eigenvalues": found.eigenvalues})


def _given(model: nn.Module, direction: Any, name: str) -> Direction:
    if not isinstance(direction, Mapping):
        raise TypeError(
            f"{name} must be a dict of parameter name to tensor, got {type(direction).__name__}."
        )
    flat = arrays.as_tensors(direction) if isinstance(model, arrays.Holder) else direction
    return given_direction(model, flat, f"The direction {name}")


def _shared(plane: planes.Shared, model: nn.Module) -> list[Snapshot]:
    if isinstance(plane.sources, Mapping):
        named = {str(name): source for name, source in plane.sources.items()}
    else:
        named = {}
        for place, source in enumerate(map(as_run_if_one, plane.sources), 1):
            if isinstance(source, Run) and source.id not in named:
                named[source.id] = source
            else:
                named[f"run {place}"] = source
    return [w for name, s in named.items() for w in read_series(planes.PCA(s), model, name, 1)]


def _principal(snapshots: Sequence[Snapshot], model: nn.Module, *_: Any) -> Basis:
    subspace = _plane_of(snapshots, "snapshots")
    result_fields = {"explained_variance": subspace.explained, "path_distance": subspace.distances}
    return Basis([completed(a, model) for a in subspace.axes], subspace.coordinates, result_fields)


def _through(snapshots: Sequence[Snapshot], model: nn.Module, *_: Any) -> Basis:
    subspace = _plane_of(snapshots, "models")
    places = subspace.coordinates - subspace.coordinates[0]
    # Turn the plane so that the second model is on the x axis, and the third above it.
    turn, triangle = np.linalg.qr(places[1:].T)
    signs = np.sign(triangle.diagonal())
    (u, v), path = subspace.axes, np.vstack([np.zeros(2), triangle.T * signs]) + 0.0
    directions = [{n: a * u[n] + b * v[n] for n in u} for a, b in (turn * signs).T.tolist()]
    return Basis([completed(d, model) for d in directions], path, {"path_distance": np.zeros(3)})


def _line_between(ends: Sequence[Snapshot], model: nn.Module, *_: Any) -> Basis:
    first, second = (end.weights.parameters for end in ends)
    direction = {name: widened_on_cpu(second[name]) - widened_on_cpu(first[name]) for name in first}
    return Basis([completed(direction, model)], ENDS)


def _plane_of(snapshots: Sequence[Snapshot], noun: str) -> Subspace:
    try:
        subspace = principal_axes([snapshot.weights.parameters for snapshot in snapshots], k=2)
    except FloatingPointError as error:
        raise NoPlaneError(f"{error} Leave that snapshot out.") from error
    if len(subspace.axes) < 2:
        shape = "lie on one line" if subspace.axes else "are all the same"
        hint = "Measure along it with tw.line." if subspace.axes else _COPIES_HINT
        raise NoPlaneError(f"The {len(snapshots)} {noun} {shape}, so they span no plane. {hint}")
    return subspace
