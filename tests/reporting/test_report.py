"""The page, in a real browser."""

import base64
import gzip
import html
import json
import math
import re
import shutil
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.jobs import Stop, fit, flip_bit, loader, loss, only_run, samples, stop_at
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import thalweg as tw
from thalweg.diagnostics.store import DiagnosticsStore
from thalweg.reporting.charts.curves import curve_chart
from thalweg.reporting.charts.downsampling import extremes, spread_out
from thalweg.reporting.comparison import open_runs
from thalweg.reporting.page import to_plotly
from thalweg.reporting.page.panels import Panel, View

MARKUP = '</script><img src=x onerror=alert(1)><b>{{7*7}}%{x}"'


def close(drawn, values):
    np.testing.assert_allclose(np.array(drawn, float), values, rtol=1e-5, atol=1e-12)


@pytest.mark.slow
def test_every_chart_is_drawn_from_the_runs_numbers_and_the_controls_work(visit):
    probes = [tw.curvature.sharpness_probe(loss, loader(), every=5)]
    run = fit(val=loader(seed=1), probes=probes)
    parts = ["pca", "line", "spectrum", "embedding"]
    found = tw.diagnose(run, loss, loader(), size=15, tolerance=0.2, parts=parts)
    plane, path = found["pca"], tw.report(run)
    assert path == run.path / "report.html"
    assert path.stat().st_size < 10**7

    report = visit(path)

    assert report.texts("main figcaption")[:-1] == [
        *("Loss", "Accuracy", "Learning rate", "Gradient norm", "Throughput"),
        *("Contour map", "Surface", "Loss along the path", "Distance from the plane"),
        *("Along the line", "Sharpness", "Hessian spectrum", "Update ratio"),
        *("Weights", "Gradients", "Norms", "Ratio of update to weight"),
    ]
    assert report.undrawn() == []
    assert report.texts(".verdict h2, article") == ["The run is too short to judge."]
    assert f"{run.summary['val/loss']:.4g}" in report.texts(".tiles dd")
    close(report.traces("Loss")["training"]["y"], run.history["train/loss"])
    assert report.traces("Loss")["validation"]["x"] == [5, 10]
    close(report.traces("Throughput")["throughput"]["y"][1:], 1 / np.diff(run.history["seconds"]))
    assert report.traces("Sharpness")["sharpness"]["x"] == [1, 5, 10]
    close(report.traces("Hessian spectrum")["largest eigenvalues"]["x"], found["spectrum"].top)
    close(report.traces("Along the line")["loss"]["y"], found["line"].loss)
    close(report.traces("Loss along the path")["true loss"]["y"], plane.path_loss)
    close(report.traces("Loss along the path")["loss on the plane"]["y"], plane.path_plane_loss)
    classes = report.traces(report.texts("main figcaption")[-1])
    close(classes["2"]["x"], found["embedding"].points[found["embedding"].labels == 2, 0])
    account = report.texts("#landscapes .account")[0]
    assert f"holds {plane.explained_variance.sum():.0%} of the variance" in account
    assert f"was {plane.error:.2%} of the loss there." in account
    assert len(report.traces("Contour map")["measured points"]["x"]) == plane.measured.sum() < 225

    for scale, heights in (("linear", plane.loss), ("logarithmic", np.log10(plane.loss))):
        report.choose("Scale", scale)
        close(report.traces("Contour map")["contour"]["z"], heights)
        close(report.traces("Surface")["surface"]["z"], heights)

    slider = report.page.get_by_role("slider")
    still = report.figure("Distance from the plane").locator(".chart")
    still.evaluate("chart => void (chart.data.before = true)")
    slider.fill("2")
    slider.press("ArrowRight")
    report.wait()
    assert f"Step 3: true loss {plane.path_loss[3]:.3g}" in report.texts("#landscapes output")[0]
    assert still.evaluate("chart => chart.data.before")  # so it was not drawn again
    for title in ("Contour map", "Surface"):
        drawn = report.traces(title)["training path"]
        close(np.transpose([drawn["x"], drawn["y"]]), plane.path[:4])
    slider.fill("9")
    report.page.get_by_role("button", name="Replay").click()
    report.page.wait_for_selector("output:has-text('Step 10:')")

    report.choose("Show", "accuracy")
    close(report.traces("Contour map")["contour"]["text"], plane.metrics["accuracy"])
    points = float(f"{100 * plane.metric_errors['accuracy']:.2g}")
    assert f"was {points:g} percentage points of accuracy." in report.texts("#landscapes")[0]
    report.choose("Parameter", "2.weight")
    close(report.traces("Norms")["gradient"]["y"], run.layers["2.weight"].gradients.norm)
    report.page.get_by_role("button", name="validation").click()
    report.wait()
    assert not report.traces("Accuracy")["validation"]["visible"]


def test_a_broken_run_shows_why_and_where_on_a_phone_in_the_dark(visit):
    x, y = samples(160)
    x[17], x[120:128] = math.nan, 1e3 * x[120:128]
    y[120:128] = (y[120:128] + 1) % 3
    job = {
        "model": lambda: nn.Linear(6, 3),
        "train": DataLoader(TensorDataset(x, y), 8),
        "recipe": tw.Recipe(epochs=2, spike_guard=True),
        "name": "x" * 99,
    }
    for step in (5, 24):
        with pytest.raises(Stop):
            fit(**job, checkpoint_every=4, hooks=[stop_at(step)])
    run = only_run()

    report = visit(tw.report(run.path), width=360, theme="dark")

    assert report.texts(".status") == ["failed"]
    assert report.texts("article h3") == [finding.title for finding in tw.findings(run)]
    assert "at step 24" in report.texts(".evidence")[0]
    assert "tw.diagnose" in report.texts("#absent")[0]
    marks = report.traces("Loss")
    assert marks["skipped step"]["x"] == [3, 23]
    assert (marks["rollback"]["x"], marks["restart"]["x"][0]) == ([16], 4)
    assert report.undrawn() == []
    assert report.page.evaluate("document.documentElement.scrollWidth") == 360
    backgrounds = report.figure("Loss").evaluate(
        "figure => [figure, figure.querySelector('svg.main-svg')]"
        ".map(element => getComputedStyle(element).backgroundColor)"
    )
    assert backgrounds == ["rgb(27, 33, 42)"] * 2


def test_a_curve_that_ends_early_does_not_get_a_tick_for_every_later_step():
    x, y = samples(160)
    x[24:] = math.nan
    run = fit(train=DataLoader(TensorDataset(x, y), 8), recipe=tw.Recipe(epochs=1))
    chart = curve_chart(open_runs(run), "loss")
    assert "dtick" not in to_plotly.figure(chart)["layout"]["xaxis"]


def test_the_ranks_of_a_run_on_several_devices_are_shown():
    x, y = samples()
    x[17] = math.nan
    run = fit(train=DataLoader(TensorDataset(x, y), 8))
    rows = [json.loads(line) for line in (run.path / "metrics.jsonl").read_text().splitlines()]
    rows = [row | {"bad_rank": 1} if row.get("skipped") else row for row in rows]
    (run.path / "metrics.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    record = json.loads((run.path / "run.json").read_text())
    record["starts"][0]["ranks"] = 2
    (run.path / "run.json").write_text(json.dumps(record))
    page = tw.report(run).read_text()
    assert "It began on rank 1." in page
    assert "2 ranks of cpu" in page
    assert "<figcaption>Bad_rank" not in page


@pytest.mark.slow
def test_the_users_text_stays_text(visit):
    def named(model, batch):
        return loss(model, batch) | {MARKUP: 1.0}

    net = nn.Sequential()
    net.add_module(MARKUP, nn.Linear(6, 3))
    run = fit(net, named, config={MARKUP: MARKUP, "odd": "\u202e\ud800"}, name=MARKUP)
    labels = ["<b>a</b>", "constructor"] * 6
    DiagnosticsStore(run.path).put("embedding", "", tw.embedding.tsne(np.eye(12), labels))

    report = visit(tw.report(run))

    assert report.page.locator("main img, main b, main tspan[style*=bold]").count() == 0
    assert report.texts("h1") == [MARKUP]
    assert {MARKUP, "\\u202e\\ud800"} <= {*report.texts(".settings dd")}
    assert f"{MARKUP}.bias" in report.texts("option")
    assert any(text.startswith("</script><img") for text in report.texts(".ytitle"))
    assert any(text.startswith("</script") for text in report.texts(".ytick"))
    assert report.texts("#embedding .key button") == report.texts(".textpoint") == labels[:2]


def test_text_that_the_script_writes_cannot_reorder_the_page():
    panel = Panel({(): View([], "a\u202eb", {1: "\u202e"})})
    (view,) = json.loads(gzip.decompress(base64.b64decode(panel.packed())))
    assert (view["text"], view["stops"]) == ("a\\u202eb", [[1, "\\u202e"]])


def test_one_step_with_odd_tensors_and_a_landscape_of_gaps(visit):
    model = nn.Linear(6, 3)
    model.empty, model.constant = nn.Parameter(torch.empty(0)), nn.Parameter(torch.ones(4))
    model.spoilt = nn.Parameter(torch.full((2,), math.nan), requires_grad=False)
    run = fit(model, recipe=tw.Recipe(steps=1))
    tw.diagnose(run, lambda model, batch: math.nan, loader(), size=3, parts=["pca", "random"])

    report = visit(tw.report(run))

    assert "at least 3 snapshots" in report.texts("#landscapes")[0]
    assert "not finite at 9 points" in report.texts("#landscapes")[0]
    assert report.undrawn() == []
    for name, note in (("empty", "no finite values"), ("spoilt", "100% of the"), ("constant", "")):
        report.choose("Parameter", name)
        assert note in report.figure("Weights").locator(".note").text_content()


def test_a_run_that_is_going_on_can_be_reported_from_before_its_first_step(visit):
    pages = {}

    def peek(result):
        if result.step == 3:
            pages["running"] = tw.report(only_run()).read_text()
            empty = shutil.copytree(only_run().path, "empty")
            Path(empty, "metrics.jsonl").write_text("")
            pages["empty"] = tw.report(empty)

    fit(hooks=[peek])
    assert "still going on at step 3" in pages["running"]
    assert visit(pages["empty"]).texts(".verdict h2") == ["There is nothing to judge yet."]


def test_damaged_diagnostics_cost_only_their_own_charts():
    run = fit()
    tw.diagnose(run, loss, loader(), size=3, parts=["pca", "random"])
    for name in ("layers", "diagnostics/landscape-pca"):
        flip_bit(run.path / f"{name}.safetensors", at=7)
    page = tw.report(run).read_text()
    assert page.count("<figcaption>Contour map") == 1
    assert "diagnose the run again" in page
    assert "layers.safetensors" in page
    assert "layers.safetensors" in tw.findings(run).untested["Every layer learns"]


def test_a_spectrum_that_is_absent_beside_a_sharpness_curve_says_why():
    run = fit(probes=[tw.curvature.sharpness_probe(loss, loader(8), every=10)])
    assert "spectrum is not in this report. Not measured." in tw.report(run).read_text()
    tw.diagnose(run, lambda model, batch: math.nan, loader(), parts=["spectrum"])
    assert "not in this report. The loss is nan on batch 0" in tw.report(run).read_text()


def test_a_landscape_from_before_the_run_went_on_says_so():
    tw.diagnose(first := fit(), loss, loader(), size=3, parts=["random"])
    assert "to catch up" not in tw.report(first).read_text()
    longer = fit(recipe=tw.Recipe(epochs=3, lr=0.05), resume=first)
    assert "was then at step 10" in tw.report(longer).read_text()


class Residual(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.feed_forward_projection, self.gain = nn.Linear(6, 6), gain

    def forward(self, x):
        return x + self.gain * self.feed_forward_projection(x)


@pytest.mark.slow
def test_a_long_run_of_a_deep_model_keeps_its_spike_and_each_of_its_layers(visit):
    blocks = nn.Sequential(*(Residual(0.0 if place == 173 else 0.05) for place in range(300)))
    run = fit(nn.Sequential(OrderedDict(blocks=blocks)), recipe=tw.Recipe(steps=3))
    name = "blocks.{}.feed_forward_projection.{}".format
    losses = np.random.default_rng(0).uniform(1, 2, 200_000).round(3)
    losses[123_456] = 50
    rows = (f'{{"step": {s}, "train/loss": {v}}}\n' for s, v in enumerate(losses.tolist(), 1))
    (run.path / "metrics.jsonl").write_text("".join(rows))
    path = tw.report(run)
    assert path.stat().st_size < 10**7

    report = visit(path)

    curve = report.traces("Loss")["training"]
    assert len(curve["x"]) <= 2000
    assert curve["y"][curve["x"].index(123_457)] == 50
    assert "The loss spiked at step 123,457." in report.texts("article h3")
    cells = report.figure("Update ratio").locator(".nsewdrag")
    box = cells.bounding_box()
    assert box["height"] >= 600 * 1.9
    assert report.figure("Update ratio").locator(".cbbg").bounding_box()["height"] < 400
    assert len(report.texts("#layers .panel:first-of-type g.ytick")) <= box["height"] / 14
    cells.click(position={"x": box["width"] / 2, "y": box["height"] * 401 / 600 - 1})
    picked = "option:checked:text-is('{}')".format
    report.page.wait_for_selector(picked(name(200, "weight")), state="attached")

    def labels():
        return report.figure("Gradient norm", -1).locator("g.ytick").all_text_contents()

    report.choose("Show", "gradient norm")
    assert len({re.search(r"blocks\.(\d+)", label)[1] for label in labels()}) == len(labels())
    report.page.get_by_label("Order").select_option(label="lowest first")
    report.wait()
    cells, first = report.figure("Gradient norm", -1).locator(".nsewdrag"), {"x": 50, "y": 1}
    cells.hover(position=first)
    report.page.wait_for_selector(".hovertext")
    assert report.texts(".hovertext") == [f"{name(173, 'weight')}step 1: exactly 0"]
    cells.click(position=first)
    report.page.wait_for_selector(picked(name(173, "weight")), state="attached")

    for search, found in (("nowhere", 0), ("S.17. bias", 1)):
        report.page.get_by_role("searchbox").fill(search)
        report.wait()
        assert report.texts("#layers .account")[0] == f"{found} of 600 parameters match."
    assert labels() == ["blocks.17…bias"]
    assert cells.bounding_box()["height"] < 200
    cells.click()
    report.page.wait_for_selector(picked(name(17, "bias")), state="attached")


@pytest.mark.slow
def test_several_runs_show_what_differs_and_share_their_charts(visit):
    rates, notes = (1e-5, 0.02, 0.1), (MARKUP, "=1+1", None)
    runs = [
        fit(recipe=tw.Recipe(epochs=1, lr=lr), config={"note": note}, val=loader(seed=1))
        for lr, note in zip(rates, notes, strict=True)
    ]
    shared = {"all": tw.planes.Shared({"slow": runs[0], "fast": runs[2]})}
    plane = tw.diagnose(runs[2], loss, loader(), size=3, parts=[], planes=shared)["all"]
    labels = [f"lr={lr}" for lr in rates]

    report = visit(tw.report(runs, path="all.html"), width=360)

    assert report.texts("th")[:4] == ["run", "lr", "config.note", "val/loss"]
    assert "optimizer" in report.texts("#settings dt")
    assert [report.traces("Learning rate")[label]["y"][0] for label in labels] == [*rates]
    close(report.traces("Contour map")["fast"]["x"], plane.path[plane.paths()["fast"], 0])
    assert report.undrawn() == []
    assert report.page.evaluate("document.documentElement.scrollWidth") == 360
    report.choose("Run", labels[1], nth=-1)
    ratios = [tensor.update_ratio for tensor in runs[1].layers.values()]
    close(report.traces("Update ratio")["heatmap"]["text"], ratios)

    for heading, order in (("lr", (0, 1, 2)), ("lr", (2, 1, 0)), ("config.note", (0, 1, 2))):
        report.page.locator("thead").get_by_text(heading, exact=True).click()
        assert report.texts("tbody td:first-child") == [labels[row] for row in order]

    rows = report.download("Download as CSV")
    assert [row["config.note"] for row in rows] == [MARKUP, "'=1+1", ""]
    assert [float(row["val/loss"]) for row in rows] == [run.summary["val/loss"] for run in runs]


def test_an_infinite_result_is_sorted_as_a_number():
    def infinite(model, batch):
        return loss(model, batch) | {"gain": -math.inf}

    runs = [fit(loss=infinite, val=loader()), fit(val=loader())]
    assert 'data-order="-Infinity"' in tw.report(runs).read_text()  # as JavaScript spells it


def test_the_training_result_is_a_mean_and_not_the_last_batch():
    run = fit(recipe=tw.Recipe(steps=40, lr=0.05))
    mean = run.history["train/loss"][-4:].mean()
    tile = f'<dd>{mean:.4g}</dd><dd class="detail">mean of the last 4 updates'
    assert tile in tw.report(run).read_text()


@pytest.mark.slow
def test_a_notebook_shows_the_page_and_a_script_gets_a_path(visit):
    path = tw.report(fit())
    assert isinstance(path, Path)
    assert path.parent._repr_html_() is None
    assert html.unescape(path._repr_html_().partition('srcdoc="')[2]).startswith(path.read_text())
    Path("notebook.html").write_text(f'<meta charset="utf-8">{path._repr_html_()}')

    frame = visit(Path("notebook.html").absolute()).page.frame_locator("iframe")

    frame.locator("#layers .panel:last-child[aria-busy=false]").wait_for(timeout=120_000)
    frame.get_by_role("link", name="Layers").click()
    assert frame.locator("#curves .js-line").count() >= 5


def test_bad_arguments_say_what_to_give():
    with pytest.raises(ValueError, match="at least one"):
        tw.report([])
    with pytest.raises(IsADirectoryError, match=r"run\.html"):
        tw.report(run := fit(), path=".")
    with pytest.raises(ValueError, match=r"must end in \.html"):
        tw.report(run, path="report.pdf")
    with pytest.raises(TypeError, match="Pass its values"):
        tw.report({"first": run})


@given(st.integers(1, 50_000), st.floats(0, 1, exclude_max=True), st.sampled_from([-9.0, 9.0]))
def test_thinning_never_hides_a_spike(length, where, spike):
    values = np.random.default_rng(0).random(length)
    values[int(where * length)] = spike
    kept = extremes(values, 100)
    assert len(kept) <= 100
    assert {0, int(where * length), length - 1} <= set(kept.tolist())


@given(st.integers(1, 5000), st.integers(6000, 10**6))
def test_thinning_never_hides_a_lone_event_behind_a_crowd(crowd, lone):
    steps = np.array([*range(1, crowd + 1), lone])
    kept = spread_out(steps, 300)
    assert len(kept) <= 300
    assert crowd in kept
