"""The report's charts as Matplotlib figures. Each has `savefig`, for PNG, SVG or PDF."""

from typing import TypeVar, cast

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from thalweg.core.checks import check_bool, known_name, unknown
from thalweg.diagnostics.curvature.results import Spectrum
from thalweg.diagnostics.landscape.lines import Line
from thalweg.diagnostics.landscape.result import Landscape
from thalweg.diagnostics.store import DiagnosticsStore
from thalweg.reporting.charts.curves import columns_of, curve_chart, curve_charts, curve_names
from thalweg.reporting.charts.landscapes import path_charts, spectrum_chart
from thalweg.reporting.charts.layers import QUANTITIES, overview_chart, tensor_charts
from thalweg.reporting.comparison import Runs, open_runs
from thalweg.reporting.figures import to_matplotlib
from thalweg.reporting.figures.axes import checked_axes
from thalweg.runs.layers import TensorHistory
from thalweg.runs.run import RunSource, as_run

Result = TypeVar("Result", Landscape, Line, Spectrum)


def curve(
    run_or_runs: Runs,
    name: str = "loss",
    *,
    log: bool | None = None,
    ax: Axes | None = None,
) -> Figure:
    """Draw one curve, with skipped steps, rollbacks and restarts. Several runs are overlaid.

    Args:
        name: A metric, for both training and validation; a column of the history, such as
            "val/loss", "grad_norm" or "sharpness"; "throughput", in steps a second; or a measure
            of `Run.throughput`, such as "throughput/data_wait".
        log: None makes the axis logarithmic if that suits the values.

    Example:
        >>> import tempfile, torch, thalweg as tw
        >>> data = torch.utils.data.DataLoader([(torch.ones(1), torch.full((1,), 9.0))])
        >>> with tempfile.TemporaryDirectory() as root:
        ...     model, recipe = torch.nn.Linear(1, 1), tw.Recipe(steps=3)
        ...     run = tw.fit(model, "l2_loss", data, recipe, root=root, progress=False)
        ...     curve(run, "grad_norm").axes[0].get_ylabel()
        'gradient norm'
    """
    runs = open_runs(run_or_runs)
    if not columns_of(runs, name):
        if not (names := curve_names(runs)):
            raise ValueError(f"There is no {name!r} to draw, since no step is recorded yet.")
        raise unknown("curve", name, names)
    return to_matplotlib.figure(curve_chart(runs, name, log=_checked_log(log)), ax)


def curves(run_or_runs: Runs) -> Figure:
    """Draw all the curves of a run, or of several, in a grid."""
    if not (charts := curve_charts(open_runs(run_or_runs))):
        raise ValueError("There are no curves to draw, since no step is recorded yet.")
    return to_matplotlib.grid([*charts.values()])


def landscape(
    source: Landscape | RunSource,
    name: str | None = None,
    *,
    metric: str = "loss",
    log: bool | None = None,
    surface: bool = False,
    measured: bool = False,
    ax: Axes | None = None,
) -> Figure:
    """Draw a landscape as a contour map or as a `surface`. The options are `Landscape.plot`'s.

    Args:
        source: A `Landscape`, or a run that `diagnose` has stored some in.
        name: Which of a run's, such as "pca" or "random". By default the first.
    """
    plane = _result(Landscape, source, name)
    return plane.plot(
        ax=checked_axes(ax),
        metric=metric,
        log=_checked_log(log),
        surface=surface,
        measured=measured,
    )


def along_path(
    source: Landscape | RunSource,
    name: str | None = None,
    *,
    show: str = "loss",
    log: bool | None = None,
    ax: Axes | None = None,
) -> Figure:
    """Draw how faithful a plane is to the path on it. `source` and `name` are as for `landscape`.

    Args:
        show: "loss", both true and on the plane; or "distance" from the plane.
    """
    is_loss = known_name("quantity", show, ("loss", "distance")) == "loss"
    if not is_loss and log is not None:
        raise ValueError('log applies only to show="loss", since the distance may be 0.')
    plane = _result(Landscape, source, name)
    if not (charts := path_charts(plane, log=_checked_log(log))):
        raise ValueError(f"A {plane.kind} plane has no path. Give one made with along=run.")
    return to_matplotlib.figure(charts[0 if is_loss else 1], ax)


def line(
    source: Line | RunSource,
    name: str | None = None,
    *,
    metric: str = "loss",
    log: bool | None = None,
    ax: Axes | None = None,
) -> Figure:
    """Draw a `Line`, or one that is stored in a run. The options are `Line.plot`'s."""
    found = _result(Line, source, name)
    return found.plot(ax=checked_axes(ax), metric=metric, log=_checked_log(log))


def spectrum(source: Spectrum | RunSource, *, ax: Axes | None = None) -> Figure:
    """Draw the density of the Hessian's eigenvalues, from a `Spectrum` or a diagnosed run."""
    return to_matplotlib.figure(spectrum_chart(_result(Spectrum, source)), ax)


def layers(run: RunSource, *, show: str = "update_ratio", ax: Axes | None = None) -> Figure:
    """Draw every parameter over time, as a row of a heat map.

    Args:
        show: "update_ratio", "gradient_norm" or "weight_norm".
    """
    quantity = known_name("quantity", show, QUANTITIES)
    return to_matplotlib.figure(overview_chart(_layers(run), quantity), ax)


def layer(run: RunSource, name: str, *, show: str | None = None, ax: Axes | None = None) -> Figure:
    """Draw one parameter, such as "head.weight", over time.

    Args:
        show: The histograms of its "weights" or "gradients", their "norms", or its
            "update_ratio". None draws all four, in a figure of their own.
    """
    if name not in (tensors := _layers(run)):
        raise unknown("parameter", name, tensors)
    charts = tensor_charts(tensors[name])
    if show is not None:
        return to_matplotlib.figure(charts[known_name("quantity", show, charts)], ax)
    if ax is not None:
        raise ValueError('Four charts do not fit one ax. Choose one, as with show="weights".')
    return to_matplotlib.grid([*charts.values()], title=name)


def _result(kind: type[Result], source: Result | RunSource, name: str | None = None) -> Result:
    """Return `source` if it is of this kind, and else the one that is stored in that run."""
    if not isinstance(source, kind):
        store = DiagnosticsStore(as_run(source).path)
        return cast(Result, store.require(kind.__name__.lower(), name))
    if name is not None:
        raise ValueError(f"name={name!r} chooses within a run, but this is a {source!r} already.")
    return source


def _layers(run: RunSource) -> dict[str, TensorHistory]:
    if not (tensors := as_run(run).layers):
        raise ValueError(
            "The run holds no statistics of its layers. They are written with each checkpoint, "
            "unless fit has histograms=0."
        )
    return tensors


def _checked_log(log: bool | None) -> bool | None:
    return None if log is None else check_bool("log", log)
