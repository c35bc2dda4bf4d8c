"""Which charts a report holds, and how they are grouped."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from thalweg.diagnostics.landscape.lines import Line
from thalweg.diagnostics.landscape.plotting import is_logarithmic
from thalweg.diagnostics.landscape.result import Landscape
from thalweg.reporting.charts import landscapes, layers
from thalweg.reporting.charts.chart import Array, Chart, finite
from thalweg.reporting.charts.curves import STABILITY, curve_charts, over_seeds, with_parent
from thalweg.reporting.charts.embedding import describe_embedding, embedding_chart
from thalweg.reporting.charts.stability import describe_stability
from thalweg.reporting.comparison import Groups
from thalweg.reporting.page.panels import Panel, Section, View, Views
from thalweg.reporting.run_data import RunData

_TITLES = {
    "pca": "Along the training path",
    "random": "On a random plane",
    "hessian": "Along the two sharpest directions",
    "line": "From the first snapshot to the final weights",
}
_DIAGNOSE = "Not measured. Call tw.diagnose(run, loss, data), then tw.report(run) again."


def sections(
    runs: Sequence[RunData], groups: Groups, parent: RunData | None = None
) -> list[Section]:
    """Draw all that the runs hold. What cannot be overlaid gets a control to choose the run.

    Args:
        parent: If the only run is a fork, its parent, to draw beside it.
    """
    curves = curve_charts(runs)
    if parent and "loss" in curves:
        curves["loss"] = with_parent(curves["loss"], runs[0], parent)
    sharpness = curves.pop("sharpness", None)
    stability = _stability(runs, [curves.pop(name) for name in STABILITY if name in curves])
    damage = runs[0].metrics_damage
    no_curves = f"The file {damage}." if damage else "No step is recorded yet."
    no_layers = "No statistics are stored. A run writes them with its checkpoints."
    # Each absence comes after its panels, since damage shows only when a file is read.
    return [
        Section("Curves", _curves(curves, groups), no_curves),
        Section("Landscapes", _of_each(runs, _landscapes), _DIAGNOSE),
        Section("Curvature", _curvature(runs, sharpness), _absence(runs[0], "spectrum")),
        *([Section("Stability", stability)] if stability else []),  # measured only on request
        Section("Layers", _layers(runs), runs[0].layers_error or no_layers),
        Section("Embedding", _of_each(runs, _embedding), _absence(runs[0], "embedding")),
    ]


def _curves(curves: Mapping[str, Chart], groups: Groups) -> list[Panel]:
    if not (charts := [*curves.values()]):
        return []
    is_noisy = any(series.style == "mean" for chart in charts for series in chart.series)
    text = "A faint curve shows single steps, and the bold line through it their mean, or a spike."
    each = View(charts, text if is_noisy else "")
    if not groups:
        return [Panel({(): each}, shares_key=True)]
    means = View(
        [over_seeds(chart, name, groups) for name, chart in curves.items()],
        "A bold line is the mean over a group's seeds, and a faint one is one of them.",
    )
    views: Views = {("mean over seeds",): means, ("each run",): each}
    return [Panel(views, ["Show"], shares_key=True)]


def _curvature(runs: Sequence[RunData], sharpness: Chart | None) -> list[Panel]:
    spectra = _of_each(runs, _spectrum)
    if sharpness is None:
        return spectra
    if not spectra:
        reason = _absence(runs[0], "spectrum")
        return [Panel.of([sharpness], f"The Hessian's spectrum is not in this report. {reason}")]
    if len(runs) > 1:
        return [Panel.of([sharpness]), *spectra]
    return [Panel.of([sharpness, *spectra[0].first.charts], spectra[0].first.text)]


def _stability(runs: Sequence[RunData], tracked: Sequence[Chart]) -> list[Panel]:
    panels = [Panel.of(tracked)] if tracked else []
    for run in runs:
        title = run.label if len(runs) > 1 else ""
        if found := run.diagnostics.stability():
            text = describe_stability(found) + _staleness_note(run, "stability")
            panels.append(Panel.of([], text, title=title))
        elif note := run.diagnostics.notes().get(("stability", "")):
            panels.append(Panel.of([], note, title=title))
    return panels


def _layers(runs: Sequence[RunData]) -> list[Panel]:
    panels = _of_each(runs, _all_layers)
    if panels and len(runs) == 1:
        return [replace(panels[0], picks="Parameter"), _each_layer(runs[0])]
    return panels


def _of_each(runs: Sequence[RunData], draw: Callable[[RunData], Iterator[Panel]]) -> list[Panel]:
    if len(runs) == 1:
        return list(draw(runs[0]))
    alike: dict[tuple[str, ...], Views] = defaultdict(dict)
    for run in runs:
        for panel in draw(run):
            if panel.is_drawn:
                views = {(run.label, *choice): view for choice, view in panel.views.items()}
                alike[panel.title, *panel.controls] |= views
    return [Panel(views, ["Run", *controls], title) for (title, *controls), views in alike.items()]


def _landscapes(run: RunData) -> Iterator[Panel]:
    for name, plane in run.landscapes.items():
        title = _TITLES.get(name, name) + (f" ({plane.title})" if plane.title else "")
        yield _plane(plane, title, _staleness_note(run, "landscape", name))
    for name, line in run.diagnostics.lines().items():
        yield _line(line, _TITLES.get(name, name), _staleness_note(run, "line", name))
    for (kind, name), note in run.diagnostics.notes().items():
        if kind in ("landscape", "line"):
            yield Panel.of([], note, title=_TITLES.get(name, name))


def _plane(plane: Landscape, title: str, stale: str) -> Panel:
    views: Views = {}
    stops = landscapes.replay_stops(plane)
    for metric, scale, log in _choices({"loss": plane.loss} | plane.metrics):
        charts = landscapes.plane_charts(plane, metric, log=log)
        charts += landscapes.path_charts(plane, log=log if metric == "loss" else None)
        views[metric, scale] = View(charts, landscapes.describe_plane(plane, metric) + stale, stops)
    if not views:
        return Panel.of([], landscapes.describe_plane(plane, "loss"), title=title)
    return Panel(views, ["Show", "Scale"], title)


def _line(line: Line, title: str, stale: str) -> Panel:
    text = landscapes.describe_line(line) + stale
    views: Views = {
        (metric, scale): View([landscapes.line_chart(line, metric, log=log)], text)
        for metric, scale, log in _choices({"loss": line.losses} | line.metrics)
    }
    if not views:
        return Panel.of([], "The loss is nowhere finite on this line.", title=title)
    return Panel(views, ["Show", "Scale"], title)


def _choices(quantities: Mapping[str, Array]) -> Iterator[tuple[str, str, bool]]:
    """Yield each quantity with each scale that can show all of it, the better one first."""
    for name, values in quantities.items():
        if np.isfinite(values).any():
            prefers_log = "loss" in name and is_logarithmic(values)
            for log in (prefers_log, not prefers_log):
                if not log or finite(values).min() > 0:
                    yield name, "logarithmic" if log else "linear", log


def _spectrum(run: RunData) -> Iterator[Panel]:
    if spectrum := run.diagnostics.spectrum():
        text = landscapes.describe_spectrum(spectrum) + _staleness_note(run, "spectrum")
        yield Panel.of([landscapes.spectrum_chart(spectrum)], text)


def _embedding(run: RunData) -> Iterator[Panel]:
    if (embedding := run.diagnostics.embedding()) is not None:
        text = describe_embedding(embedding) + _staleness_note(run, "embedding")
        yield Panel.of([embedding_chart(embedding)], text)


def _all_layers(run: RunData) -> Iterator[Panel]:
    if run.layers:
        charts = (layers.overview_chart(run.layers, quantity) for quantity in layers.QUANTITIES)
        views: Views = {(chart.title.lower(),): View([chart]) for chart in charts}
        yield Panel(views, ["Show"], "All parameters")


def _each_layer(run: RunData) -> Panel:
    views: Views = {}
    for name, tensor in run.layers.items():
        shape = " × ".join(map(str, tensor.shape)) or "scalar"
        text = (
            f"Shape {shape}{', frozen' if tensor.frozen.all() else ''}. Each column of a histogram "
            "is one step, bluest where the values are densest. Click a row above to see it here."
        )
        views[(name,)] = View([*layers.tensor_charts(tensor).values()], text)
    return Panel(views, ["Parameter"], "One parameter")


def _absence(run: RunData, kind: str) -> str:
    return run.diagnostics.notes().get((kind, ""), _DIAGNOSE)


def _staleness_note(run: RunData, kind: str, name: str = "") -> str:
    """Say so if the run has gone on since this was measured."""
    step = run.diagnostics.step(kind, name)
    if step is None or step >= run.steps or step == run.record.best_step:
        return ""
    return f" The run was then at step {step:,}; call tw.diagnose again to catch up."
