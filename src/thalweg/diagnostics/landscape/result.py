"""A measured landscape, and its file."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from thalweg.core.checks import unknown
from thalweg.diagnostics.landscape import exporting, plotting
from thalweg.diagnostics.landscape.point_results import Floats
from thalweg.diagnostics.result_file import SavedResult

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


_EXPORTED = ("centre_loss", "error", "explained_variance", "eigenvalues")


def pick(metric: str, loss: Floats, metrics: Mapping[str, Floats]) -> Floats:
    """Return the values of the loss or of a metric."""
    choices = {"loss": loss, **metrics}
    if metric not in choices:
        raise unknown("metric", metric, choices)
    return choices[metric]


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Landscape(SavedResult):
    """The loss at centre + x·directions[0] + y·directions[1].

    Attributes:
        kind: "pca", "random", "hessian", "models" or "directions".
        x: The columns' coordinates.
        y: The rows' coordinates.
        loss: Indexed [y, x]. Non-finite losses stay non-finite.
        measured: Indexed [y, x]: True where `loss` was measured on all the samples, and False
            where it is predicted.
        error: The largest relative error found at fresh points; 0 if all were measured.
        centre_loss: Measured at (0, 0), which need not be a point of the grid.
        directions: Two dicts of parameter name to tensor.
        samples: How many samples each loss is a mean over. 0 for a function without data.
        metrics: A surface like `loss` for each other value that the loss returns.
        metric_errors: Each metric's largest absolute error at the fresh points.
        tolerance: What was asked for. None in a file that does not say.
        title: What sets the plane apart from others of its kind, such as "steps 0 to 100".
        normalization: Of random directions. None on other planes.
        batch_norm: "frozen", "recompute" or "blend".
        precision: "fp32", which is the model's own, or "bf16".
        precision_error: In bf16, the largest relative error at points measured both ways.
        fast_paths: The shortcuts that were proved to apply.
        eigenvalues: The Hessian's along the two directions, on a Hessian plane.
        explained_variance: The share of the snapshots' variance along each, on a PCA plane.
        path: Shape (snapshots, 2): where each snapshot or model projects to. None on a plane
            without any, as is all that follows.
        path_steps: Each snapshot's step, or its place in the list of checkpoints.
        path_loss: Each snapshot's true loss, with its own buffers.
        path_plane_loss: The loss at its projection. Most are predicted, if `fast_paths` lists the
            subset of the samples.
        path_distance: Its distance from the plane.
        path_names: The run or model that each snapshot belongs to, if there are several.
    """

    kind: str
    x: Floats
    y: Floats
    loss: Floats
    measured: NDArray[np.bool_]
    error: float
    centre_loss: float
    directions: tuple[dict[str, Tensor], dict[str, Tensor]]
    samples: int
    metrics: dict[str, Floats] = field(default_factory=dict)
    metric_errors: dict[str, float] = field(default_factory=dict)
    tolerance: float | None = None
    title: str = ""
    normalization: str | None = None
    batch_norm: str = "frozen"
    precision: str = "fp32"
    precision_error: float | None = None
    fast_paths: tuple[str, ...] = ()
    eigenvalues: Floats | None = None
    explained_variance: Floats | None = None
    path: Floats | None = None
    path_steps: NDArray[np.int64] | None = None
    path_loss: Floats | None = None
    path_plane_loss: Floats | None = None
    path_distance: Floats | None = None
    path_names: tuple[str, ...] | None = None

    def paths(self) -> dict[str, NDArray[np.intp]]:
        """Return each run's rows of `path` and the `path_*` arrays. A lone run's name is ""."""
        if self.path is None:
            return {}
        names = np.array(self.path_names or [""] * len(self.path))
        return {name: np.flatnonzero(names == name) for name in dict.fromkeys(names.tolist())}

    def plot(
        self,
        *,
        ax: "Axes | None" = None,
        metric: str = "loss",
        log: bool | None = None,
        surface: bool = False,
        measured: bool = False,
    ) -> "Figure":
        """Draw the contour map with the paths, on `ax` or in a new Matplotlib figure.

        Args:
            log: Use a logarithmic scale. By default, if a linear one would hide the valley.
            surface: Draw it in three dimensions. Then `ax` needs `projection="3d"`.
            measured: Mark the points that were measured.
        """
        values = pick(metric, self.loss, self.metrics)
        paths = {} if self.path is None else {n: self.path[i] for n, i in self.paths().items()}
        dotted = self.measured if measured else None
        grid = plotting.Grid(self.x, self.y, values, dotted, paths, self.kind != "models")
        x, y = (title.replace(" (", "\n(") if surface else title for title in axis_titles(self))
        labels = {"xlabel": x, "ylabel": y} | ({"title": self.title} if self.title else {})
        return plotting.plot_plane(grid, ax, metric, log, surface=surface, **labels)

    def export(self, path: str | os.PathLike[str]) -> Path:
        """Write the numbers for NumPy (.npz), as a table (.csv) or for ParaView (.vtk)."""
        grids: dict[str, Any] = {"loss": self.loss, "measured": self.measured.astype(np.uint8)}
        others = {
            name: np.asarray(value)
            for name, value in vars(self).items()
            if (name in _EXPORTED or name.startswith("path")) and value is not None
        }
        return exporting.export(path, {"x": self.x, "y": self.y}, grids, self.metrics, others)

    def __repr__(self) -> str:
        return (
            f"<Landscape {self.kind}, {len(self.x)}×{len(self.y)}, {self.measured.sum()} points "
            f"measured, loss {self.centre_loss:.4g} at the centre>"
        )


def axis_titles(landscape: Landscape) -> list[str]:
    """Name the x and the y axis."""
    if landscape.eigenvalues is not None:
        values = enumerate(landscape.eigenvalues, 1)
        return [f"Hessian eigenvector {number} (λ = {value:.3g})" for number, value in values]
    if landscape.explained_variance is None:
        word = "random direction" if landscape.kind == "random" else "direction"
        return [f"{word} {number}" for number in (1, 2)]
    shares = enumerate(landscape.explained_variance, 1)
    return [f"principal axis {number} ({share:.0%} of the variance)" for number, share in shares]
