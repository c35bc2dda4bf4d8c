"""`line`: the loss between two models, or along random directions."""

import os
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from thalweg.core.checks import check_int
from thalweg.core.objective import Loss
from thalweg.data.eval_data import Data
from thalweg.diagnostics.landscape import exporting, plotting
from thalweg.diagnostics.landscape.basis import ENDS, Basis, Plan, plan_line
from thalweg.diagnostics.landscape.directions import random_directions
from thalweg.diagnostics.landscape.evaluator import PointEvaluator
from thalweg.diagnostics.landscape.options import Options, Range
from thalweg.diagnostics.landscape.planes import Model
from thalweg.diagnostics.landscape.point_results import Floats, Metrics
from thalweg.diagnostics.landscape.progress import PointProgress
from thalweg.diagnostics.landscape.queries import Measurement, places_of, precision_error, values_at
from thalweg.diagnostics.landscape.result import pick
from thalweg.diagnostics.landscape.session import AnyModel, LandscapeSession
from thalweg.diagnostics.model_state import unmerged
from thalweg.diagnostics.result_file import SavedResult
from thalweg.parallel.devices import Devices

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Line(SavedResult):
    """The loss along one or more lines. Every point is measured.

    Attributes:
        kind: "models", from the first at x = 0 to the second at 1, or "random".
        losses: Indexed [direction, x].
        metrics: An array like `losses` for each other value that the loss returns.
        barrier: Between models, the most by which the loss rises above the straight line from
            one's loss to the other's (Entezari et al., 2022). NaN if it is NaN on the way, or
            if no point lies between them.
        samples: How many samples each loss is a mean over.
        precision_error: In bf16, the largest relative error at points measured both ways.
    """

    kind: str
    x: Floats
    losses: Floats
    metrics: dict[str, Floats]
    samples: int
    barrier: float | None = None
    normalization: str | None = None
    batch_norm: str = "frozen"
    precision: str = "fp32"
    precision_error: float | None = None

    @property
    def loss(self) -> Floats:
        """The mean over the directions."""
        with np.errstate(invalid="ignore"):
            return np.asarray(self.losses.mean(axis=0))

    @property
    def spread(self) -> Floats:
        """The standard deviation over the directions."""
        with np.errstate(invalid="ignore"):
            return np.asarray(self.losses.std(axis=0))

    def plot(
        self, *, ax: "Axes | None" = None, metric: str = "loss", log: bool | None = None
    ) -> "Figure":
        """Draw the loss or a metric, with the barrier or the spread, on `ax` or in a new figure."""
        values = pick(metric, self.losses, self.metrics)
        return plotting.plot_line(self.x, values, ax, metric, log, self.barrier)

    def export(self, path: str | os.PathLike[str]) -> Path:
        """Write the numbers for NumPy (.npz), as a table (.csv) or for ParaView (.vtk)."""
        rows = np.arange(len(self.losses), dtype=np.float64)
        axes = {"x": self.x, "direction": rows}
        return exporting.export(path, axes, {"loss": self.losses}, self.metrics, {})

    def __repr__(self) -> str:
        detail = f"{len(self.losses)} directions"
        detail = detail if self.barrier is None else f"barrier {self.barrier:.4g}"
        return f"<Line {self.kind}, {len(self.x)} points, {detail}>"


def line(
    model: AnyModel,
    loss: Loss,
    data: Data | None = None,
    *,
    between: tuple[Model, Model] | None = None,
    directions: int | None = None,
    size: int = 41,
    span: float | Range | None = None,
    samples: int = 2048,
    seed: int = 0,
    devices: Devices = None,
    normalization: str | None = None,
    batch_norm: str | None = None,
    precision: str = "fp32",
    store: str | os.PathLike[str] | None = None,
    progress: bool = True,
    fast: bool = True,
    points_at_once: int | None = None,
) -> Line:
    """Measure the loss between two models, or along random directions through `model`.

    The other arguments and the promises are those of `landscape`.

    Args:
        between: Two modules, state dicts, checkpoints or runs.
        directions: How many random ones, without `between`: 8.
        span: By default 0 to 1 between models, and else -1 to 1.

    Example:
        >>> import torch
        >>> a, b = torch.nn.Linear(3, 2), torch.nn.Linear(3, 2)
        >>> batches = [(torch.eye(3), torch.ones(3, 2))]
        >>> line(a, "l2_loss", batches, between=(a, b)).barrier  # this loss is convex
        0.0
    """
    options = Options(
        size=check_int("size", size, least=3, most=256),
        span=span,
        tolerance=0,
        samples=samples,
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
    session, ranges = LandscapeSession(model, loss, data, options), options.ranges(axes=1)
    with unmerged(session.model):
        plan = plan_line(between, session.model, options, directions)
        if ranges is None:
            ranges = np.array([[0.0 if plan.snapshots else -1.0, 1.0]])
        return session.run([plan], Line, partial(_measure, ranges))[0]


def _measure(ranges: Floats, session: LandscapeSession, plan: Plan) -> Line:
    options = session.options
    x = np.linspace(ranges[0, 0], ranges[0, 1], options.sides[0])
    points = np.vstack([x[:, None], ENDS]) if plan.snapshots else x[:, None]

    def choose(_: PointEvaluator) -> Measurement[tuple[Metrics, float | None]]:
        values = yield from values_at(places_of(points))
        return values, (yield from precision_error(points, options.precision))

    def along(basis: Basis, title: str) -> tuple[Metrics, float | None]:
        progress = PointProgress(title, len(points), len(points))
        return session.evaluate(plan, basis, ranges, choose, progress)

    normalization = barrier = None
    if plan.snapshots:
        found = [along(session.basis(plan), "Line")]
        barrier = _barrier(points[:, 0], found[0][0]["loss"])
    else:
        normalization, count = plan.inputs
        # Drawn one at a time, so that memory does not grow with their number.
        drawn = islice(random_directions(session.model, normalization, options.seed), count)
        found = [along(Basis([one]), f"Line {i + 1} of {count}") for i, one in enumerate(drawn)]
    names = dict.fromkeys(name for arrays, _ in found for name in arrays)
    absent = np.full(len(x), np.nan)
    values = {n: np.stack([arrays.get(n, absent)[: len(x)] for arrays, _ in found]) for n in names}
    return Line(
        kind=plan.kind,
        x=x,
        losses=values.pop("loss"),
        metrics=values,
        samples=session.samples,
        barrier=barrier,
        normalization=normalization,
        batch_norm=plan.batch_norm,
        precision=options.precision,
        precision_error=max((error for _, error in found if error is not None), default=None),
    )


def _barrier(x: Floats, loss: Floats) -> float:
    """Return the most by which the loss exceeds the chord. The last two points are its ends."""
    with np.errstate(invalid="ignore"):
        rise = loss - ((1 - x) * loss[-2] + x * loss[-1])
    between = rise[(x > 0) & (x < 1)]
    return float(between.max(initial=0)) if len(between) else np.nan
