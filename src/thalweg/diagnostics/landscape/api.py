"""`landscape` and `landscapes`: choose a plane, then evaluate the loss on it."""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, overload

import numpy as np

from thalweg.core.checks import known_arguments
from thalweg.core.objective import Loss
from thalweg.data.eval_data import Data
from thalweg.diagnostics.landscape.adaptive_grid import FEWEST_POINTS, AdaptiveGrid
from thalweg.diagnostics.landscape.basis import Plan, plan_plane
from thalweg.diagnostics.landscape.evaluator import PointEvaluator
from thalweg.diagnostics.landscape.options import Options, Size, Span
from thalweg.diagnostics.landscape.planes import Along
from thalweg.diagnostics.landscape.point_results import Floats
from thalweg.diagnostics.landscape.progress import PointProgress
from thalweg.diagnostics.landscape.queries import Measurement, precision_error, values_at
from thalweg.diagnostics.landscape.result import Landscape
from thalweg.diagnostics.landscape.session import AnyModel, LandscapeSession
from thalweg.diagnostics.model_state import unmerged
from thalweg.parallel.devices import Devices

_MARGIN = 0.2  # around the path, as a share of its extent


def landscape(
    model: AnyModel,
    loss: Loss,
    data: Data | None = None,
    *,
    along: Along = None,
    size: Size = 41,
    span: Span = None,
    samples: int = 2048,
    tolerance: float = 0.01,
    seed: int = 0,
    devices: Devices = None,
    normalization: str | None = None,
    batch_norm: str | None = None,
    precision: str = "fp32",
    store: str | os.PathLike[str] | None = None,
    progress: bool = True,
    fast: bool = True,
    points_at_once: int | None = None,
) -> Landscape:
    """Measure the loss, and each metric that it returns, on a plane through a model's weights.

    Every point uses the same samples, with the model in eval mode. The model, its modes, its
    gradients and the random streams are left as they were, also after an exception.

    Args:
        model: A module, or a dict of any framework's arrays. Then the loss is `loss(arrays)`, or
            `loss(arrays, batch)` if there is data.
        data: A DataLoader or a list of batches.
        along: None for a random plane through the model's weights. A `Run`, a folder of
            checkpoints, or a list of files or state dicts, for the plane of their top two principal
            axes, through the last of them. Or one of `thalweg.planes`.
        size: Points on each side, from 3 to 256, or a pair for x and y.
        span: r for -r to r, or (low, high), or such a pair for each of x and y. By default the
            path and a fifth more on each side, or -1 to 1 without a path.
        samples: At most this many samples of `data` are used.
        tolerance: 95% of the grid is within this relative error. 0 measures every point.
        seed: Of the samples, the random directions and the points that check the error.
        devices: Where to compute. Several share the points. None stays where the model is.
        normalization: Of random directions: "filter" (the default), "layer" or "none".
        batch_norm: "frozen" keeps the centre's running statistics, and "recompute" estimates them
            at each point. "blend" interpolates them, and is the default through given models.
        precision: "fp32" is the model's own. "bf16" is autocast, and its error is measured.
        store: A folder for the points and the result. With it, an interrupted call continues and
            a finished one is not computed again.
        fast: False calls the loss at every point, without trying shortcuts.
        points_at_once: By default what fits on a GPU, or in the CPU's caches.

    Example:
        >>> import torch
        >>> batches = [(torch.eye(3), torch.ones(3, 2))]
        >>> landscape(torch.nn.Linear(3, 2), "l2_loss", batches, size=5).loss.shape
        (5, 5)
    """
    (found,) = landscapes(
        model,
        loss,
        data,
        along=[along],
        size=size,
        span=span,
        samples=samples,
        tolerance=tolerance,
        seed=seed,
        devices=devices,
        normalization=normalization,
        batch_norm=batch_norm,
        precision=precision,
        store=store,
        progress=progress,
        fast=fast,
        points_at_once=points_at_once,
    )
    return found


@overload
def landscapes(
    model: AnyModel,
    loss: Loss,
    data: Data | None = None,
    *,
    along: Sequence[Along],
    **options: Any,
) -> list[Landscape]: ...


@overload
def landscapes(
    model: AnyModel,
    loss: Loss,
    data: Data | None = None,
    *,
    along: Mapping[str, Along],
    **options: Any,
) -> dict[str, Landscape]: ...


def landscapes(
    model: AnyModel,
    loss: Loss,
    data: Data | None = None,
    *,
    along: Sequence[Along] | Mapping[str, Along],
    **options: Any,
) -> list[Landscape] | dict[str, Landscape]:
    """Measure several planes on the same samples. All are checked before any is measured.

    Args:
        along: A list or a dict of what `landscape` takes. The result has the same form.
        options: The other keyword arguments of `landscape`.

    Example:
        >>> import torch
        >>> from thalweg.planes import Hessian, Random
        >>> model, batches = torch.nn.Linear(3, 2), [(torch.rand(8, 3), torch.ones(8, 2))]
        >>> found = landscapes(model, "l2_loss", batches, along=[Random(), Hessian()], size=5)
        >>> [plane.kind for plane in found]
        ['random', 'hessian']
    """
    known_arguments("landscapes", Options, options, ())
    if not isinstance(along, list | tuple | Mapping) or not along:
        raise TypeError(f"along must be a list or a dict of one or more planes, got {along!r}.")
    session = LandscapeSession(model, loss, data, Options(**options))
    ranges = session.options.ranges(axes=2)
    with unmerged(session.model):
        choices = along.values() if isinstance(along, Mapping) else along
        plans = [plan_plane(choice, session.model, session.options) for choice in choices]
        found = session.run(plans, Landscape, partial(_measure, ranges))
    return dict(zip(along, found, strict=True)) if isinstance(along, Mapping) else found


def _measure(ranges: Floats | None, session: LandscapeSession, plan: Plan) -> Landscape:
    options, basis = session.options, session.basis(plan)
    ranges = _around(basis.path) if ranges is None else ranges
    x, y = (np.linspace(a, b, side) for (a, b), side in zip(ranges, options.sides, strict=True))
    most = x.size * y.size + 2 * len(plan.snapshots) + 1
    fewest = FEWEST_POINTS + len(plan.snapshots) if options.tolerance else most
    progress = PointProgress(f"Landscape ({plan.title or plan.kind})", fewest, most)
    choose = partial(_choose_points, x, y, basis.path, options)
    found = session.evaluate(plan, basis, ranges, choose, progress)
    if names := tuple(snapshot.name for snapshot in plan.snapshots):
        found["path_steps"] = np.array([snapshot.step for snapshot in plan.snapshots])
        found["path_names"] = names if any(names) else None
    u, v = basis.directions
    return Landscape(
        kind=plan.kind,
        title=plan.title,
        x=x,
        y=y,
        directions=(u, v),
        path=basis.path,
        samples=session.samples,
        tolerance=float(options.tolerance),
        batch_norm=plan.batch_norm,
        precision=options.precision,
        **basis.result_fields,
        **found,
    )


def _around(path: Floats | None) -> Floats:
    if path is None:
        return np.array([[-1.0, 1.0]] * 2)
    margin = _MARGIN * np.ptp(path, axis=0)
    return np.column_stack([path.min(0) - margin, path.max(0) + margin])


def _choose_points(
    x: Floats, y: Floats, path: Floats | None, options: Options, evaluator: PointEvaluator
) -> Measurement[dict[str, Any]]:
    """Measure the snapshots, and then as much of the plane as it needs, for a `Landscape`."""
    fields: dict[str, Any] = {}
    off_grid = centre = np.zeros((1, 2))
    if path is not None:
        fields["path_loss"] = (yield from values_at(range(len(path))))["loss"]
        # Reversed, since of points that lie close together only the first becomes a spline's node.
        off_grid = np.vstack([centre, path[::-1]])
    grid = AdaptiveGrid(x, y, off_grid, options.tolerance, options.seed, evaluator.head)
    found = yield from grid.fill()
    if path is not None:
        fields["path_plane_loss"] = found.path_loss[:0:-1].copy()
    rows, columns = found.measured.nonzero()
    measured = np.vstack([centre, np.column_stack([x[columns], y[rows]])])
    return fields | {
        "loss": found.surfaces["loss"],
        "error": found.errors["loss"],
        "metrics": {name: one for name, one in found.surfaces.items() if name != "loss"},
        "metric_errors": {name: one for name, one in found.errors.items() if name != "loss"},
        "measured": found.measured,
        "centre_loss": float(found.path_loss[0]),
        "precision_error": (yield from precision_error(measured, options.precision)),
        "fast_paths": evaluator.fast_paths + ("subset of the samples",) * found.used_subset,
    }
