"""What a reader must be able to tell from the charts and the tables."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.jobs import fit, loader, samples
from support.watched import rewritten
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import thalweg as tw
from thalweg.reporting.abbreviation import abbreviated
from thalweg.reporting.charts.curves import curve_chart
from thalweg.reporting.comparison import open_runs
from thalweg.reporting.labels import by_settings


def with_bad_batch(step, factor, steps):
    x, y = samples(8 * steps)
    rows = slice(8 * (step - 1), 8 * step)
    x[rows], y[rows] = factor * x[rows], (y[rows] + 1) % 3
    return DataLoader(TensorDataset(x, y), 8)


def ticks(report, title):
    labels = report.figure(title).locator(".ytick").all_text_contents()
    return [float(label.replace("−", "-").replace(",", "")) for label in labels]


@pytest.mark.slow
def test_a_skipped_spike_shows_at_its_step_and_no_button_or_zoom_hides_the_chart(visit):
    recipe = tw.Recipe(epochs=1, lr=0.02, precision="fp16")
    run = fit(lambda: nn.Linear(6, 3), train=with_bad_batch(113, 60, 120), recipe=recipe)
    assert run.history["skipped"][112]

    report = visit(tw.report(run), width=360)

    assert report.texts("article h3") == ["The loss spiked at step 113."]
    assert "was skipped" in report.texts(".evidence")[0]
    assert "No loss spikes" not in report.texts(".passed li")
    _, mean, _ = report.figure("Loss").locator(".chart").evaluate("chart => chart.data")
    assert mean["x"][np.argmax(mean["y"])] == 113
    gaps = report.page.locator(".chart:has(.nsewdrag)").evaluate_all(
        """charts => charts.flatMap(chart => [...chart.querySelectorAll(".nsewdrag")].map(
            plot => plot.getBoundingClientRect().top
                - chart.querySelector(".modebar").getBoundingClientRect().bottom))"""
    )
    assert min(gaps) >= 0

    plot, before = report.figure("Loss").locator(".nsewdrag").first, ticks(report, "Loss")
    for _ in range(2):
        size = plot.bounding_box()
        corners = [{"x": size["width"] * at, "y": size["height"] * at} for at in (0.4, 0.6)]
        plot.drag_to(plot, source_position=corners[0], target_position=corners[1], force=True)
    report.page.wait_for_function(
        """chart => { const { range: [low, high], dtick } = chart.layout.yaxis;
            return high - low < 0.2 && !["D2", 1].includes(dtick); }""",
        arg=report.figure("Loss").locator(".chart").element_handle(),
    )
    assert len(zoomed := ticks(report, "Loss")) >= 2
    assert max(zoomed) / min(zoomed) < 2 < max(before) / min(before)

    (ax,) = tw.figures.curve(run, "lr", log=True).axes
    for low, high in ((0.31, 0.38), (1e-3, 1e6)):
        ax.set_ylim(low, high)
        assert sum(low <= tick <= high for tick in ax.get_yticks()) >= 3


def scripted(train, val):
    def change(row):
        step = row["step"]
        return row | ({"train/loss": train(step)} if "seconds" in row else {"val/loss": val(step)})

    job = {"recipe": tw.Recipe(steps=200), "val": loader(8), "val_every": 20}
    return rewritten(fit(lambda: nn.Linear(6, 3), **job), change)


def level(step):
    return 0.3 + math.exp(-step / 15) + 0.01 * math.sin(step) + step / 1e4


def test_the_effects_of_one_spike_are_no_further_findings_and_real_overfitting_still_is():
    def kinds(train, val, peak=113):
        run = scripted(lambda step: 40.0 if step == peak else train(step), val)
        line = next(
            one for one in curve_chart(open_runs(run), "loss").series if one.style == "mean"
        )
        assert line.x[line.y.argmax()] == peak
        return [finding.kind for finding in tw.findings(run)]

    def falling(step):
        return level(step) - step / 1e3

    def valley(step):
        return 0.4 + abs(step - 120) / 200

    # It lifts the mean of the best validation's stretch, so that training seems to fall after it.
    assert kinds(level, valley) == ["spike"]
    # Validation does not recover from it, or neither does.
    assert kinds(falling, lambda step: level(step) + (step > 113) / 2) == ["spike"]
    assert kinds(lambda step: level(step) + 2 * (step > 150), level, peak=151) == ["spike"]
    assert kinds(falling, valley) == ["spike", "overfitting"]


@pytest.mark.slow
def test_a_sweep_goes_by_its_setting_and_a_hidden_run_takes_its_marks_along(visit):
    def train(width):
        path = f"/data/experiments/vision/preprocessed/shards/w{width}/train/all-classes/index.json"
        config = {"path": path, "width": width, "größe": f"日本{width};=1+1"}
        data = with_bad_batch(2, math.nan if width == 128 else 1, 5)
        model = nn.Sequential(nn.Linear(6, width), nn.Linear(width, 3))
        recipe = tw.Recipe(epochs=1, lr=1e-4 if width == 128 else 0.03)
        return fit(model, train=data, recipe=recipe, config=config)

    runs = [train(width) for width in (16, 128, 8)]
    path = tw.report(runs)
    assert path.parent == runs[0].path

    report = visit(path)

    assert report.texts("tbody td:first-child") == ["width=8", "width=16", "width=128"]
    paths = report.page.locator("td[title]")
    assert (
        paths.evaluate_all("cells => cells.map(c => c.scrollWidth <= c.clientWidth)") == [True] * 3
    )
    for text, width in zip(paths.all_text_contents(), (8, 16, 128), strict=True):
        assert f"w{width}/" in text
        assert len(text) <= 40
    assert report.download("Download as CSV")[0]["config.größe"] == "日本8;'=1+1"
    assert report.traces("Training loss")["skipped step"]["x"] == [2]
    report.page.get_by_role("button", name="width=128").click()
    report.wait()
    assert report.traces("Training loss")["skipped step"]["x"] == []
    assert len(ticks(report, "Learning rate")) >= 2


@pytest.mark.parametrize(
    ("tables", "labels"),
    [
        ([{"parameters": n, "config.depth": n // 9} for n in (9, 18)], ["depth=1", "depth=2"]),
        (
            [{"seed": seed, "lr": lr} for seed in (0, 1, 2) for lr in (1, 2)],
            [f"lr={lr}, seed={seed}" for seed in (0, 1, 2) for lr in (1, 2)],
        ),
        (
            [{"lr": 1, "config.lr": 1}, {"lr": 1, "config.lr": 2}, {"lr": 2, "config.lr": 2}],
            ["lr=1, config.lr=1", "lr=1, config.lr=2", "lr=2, config.lr=2"],
        ),
    ],
)
def test_labels_name_what_was_swept(tables, labels):
    assert by_settings(tables) == labels


@given(st.text("ab./_1 ", max_size=200), st.text("ab./_1 ", max_size=200))
def test_long_names_are_cut_but_not_where_they_differ(start, end):
    first, second = abbreviated([f"{start}x{end}", f"{start}y{end}"], 24)
    assert ("x" in first, "y" in second) == (True, True)
    assert max(len(first), len(second)) <= 36


@pytest.mark.slow
def test_no_setting_repeats_its_label(visit):
    recipe = tw.Recipe(
        epochs=1,
        precision=tw.amp.Precision(level="O1", dtype="bfloat16"),
        schedule=tw.optim.WarmupCosine(peak=0.1, warmup_steps=2, decay_steps=3),
        spike_guard=True,
        early_stopping=True,
        keep_best=True,
    )
    run = fit(recipe=recipe, val=loader())

    report = visit(tw.report(run))

    shown = dict(zip(report.texts("#settings dt"), report.texts("#settings dd"), strict=True))
    assert len(shown) == len(report.texts("#settings dt"))
    assert not {"Precision", "SpikeGuard", "EarlyStopping", "Best"} & {*shown.values()}
    assert (shown["precision.level"], shown["schedule"]) == ("O1", "WarmupCosine")
    page = tw.report([run, fit(val=loader())]).read_text().partition("</table>")[0]
    assert [text in page for text in (">custom<", ">fp32<", ">SpikeGuard<")] == [True, True, False]
