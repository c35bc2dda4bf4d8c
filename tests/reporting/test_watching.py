"""Samples, throughput, groups of seeds, named validation sets and parameter groups."""

import math
import statistics

import numpy as np
import pytest
import torch
from support.jobs import Stop, fit, loader, mlp, only_run, stop_at
from support.watched import (
    ODD_NAME,
    TEXT,
    rewritten,
    watched_run,
    with_every_kind_of_column,
    write_throughput,
)

import thalweg as tw
from thalweg.reporting.charts.curves import curve_chart, over_seeds
from thalweg.reporting.comparison import open_runs
from thalweg.reporting.findings import run_checks
from thalweg.reporting.run_data import RunData
from thalweg.runs.media import MediaFiles


def close(drawn, values):
    np.testing.assert_allclose(np.array(drawn, float), values, rtol=1e-5, atol=1e-12)


def test_samples_stay_text_and_throughput_is_drawn(visit):
    run = watched_run()
    MediaFiles(run.path).save_text(1, "sample", "\nafter a blank line\u202e")

    report = visit(tw.report(run), width=360)

    assert report.texts("#samples h3") == [ODD_NAME, "fakes", "sample"]
    texts = ["odd", f"10{TEXT}", f"2{TEXT}", "\nafter a blank line\\u202e"]
    assert report.texts("#samples pre") == texts
    assert report.page.locator("#samples script, #samples b").count() == 0
    sizes = "images => images.map(i => [i.alt, i.naturalWidth, i.naturalHeight, i.width])"
    assert report.page.locator("#samples img").evaluate_all(sizes) == [
        ["fakes, step 10", 6, 4, 192],
        ["fakes, step 2", 6, 4, 192],
    ]
    assert report.page.evaluate("document.documentElement.scrollWidth") == 360
    assert {"175", "20%", "3 GB"} <= {*report.texts(".tiles dd")}
    for title, values in (("Samples or tokens a second", [100, 200]), ("Peak memory, GB", [2, 3])):
        (trace,) = report.traces(title).values()
        assert (trace["x"], trace["y"]) == ([4, 10], values)
    assert report.undrawn() == []


def test_many_large_or_damaged_samples_leave_a_small_page():
    run = fit()
    bare, media = tw.report(run).stat().st_size, MediaFiles(run.path)
    for step in range(1, 11):
        media.save_image(step, "noise", torch.rand(3, 700, 700))
        media.save_text(step, "long", "word " * 100_000)
    run.media["noise"][1].write_bytes(b"\x89PNG")
    page = (path := tw.report(run)).read_text()
    assert path.stat().st_size - bare < 3e6
    assert page.count("A compressed copy of 700 × 700") == 7
    assert page.count("The first 10,000 of 500,000 characters") == 8
    assert "000000001.png cannot be read" in page
    assert "8 of 10 steps" in page


@pytest.mark.slow
def test_seeds_are_averaged_in_a_table_a_csv_file_and_the_curves(visit):
    groups = {
        f"lr={lr}": [
            watched_run(recipe=tw.Recipe(epochs=2, lr=lr, seed=seed)) for seed in range(count)
        ]
        for lr, count in ((0.01, 3), (0.1, 2))
    }
    losses = {label: [r.summary["val/loss"] for r in runs] for label, runs in groups.items()}
    runs = [run for group in groups.values() for run in group]

    report = visit(tw.report(runs), width=360)

    assert report.texts("#seeds th")[:4] == ["group", "runs", "lr", "val/loss"]
    assert report.texts("#seeds tbody td:nth-child(4)") == [
        f"{statistics.mean(values):.4g} ± {statistics.stdev(values):.2g}"
        for values in losses.values()
    ]
    for row in (rows := report.download("Download the groups as CSV")):
        assert float(row["val/loss"]) == pytest.approx(statistics.mean(losses[row["group"]]))
        assert float(row["val/loss std"]) == pytest.approx(statistics.stdev(losses[row["group"]]))
        assert row["ids"].split() == [run.id for run in groups[row["group"]]]
    assert len(rows) == 2
    each = report.download("Download as CSV")
    assert [(row["id"], row["items_per_second"]) for row in each] == [(r.id, "175.0") for r in runs]

    drawn = report.figure("Training loss").locator(".chart").evaluate("chart => chart.data")
    assert [trace.get("opacity", 1) < 1 for trace in drawn] == [True] * 5 + [False] * 2
    for trace in drawn[5:]:
        close(trace["y"], np.mean([r.history["train/loss"] for r in groups[trace["name"]]], 0))
    assert report.undrawn() == []
    assert report.page.evaluate("document.documentElement.scrollWidth") == 360
    report.choose("Show", "each run")
    assert len(report.traces("Training loss")) == 5
    assert len(report.texts("#samples .gallery:last-child pre")) == 5


def test_throughput_is_averaged_though_each_seed_measured_it_at_other_steps():
    runs = [fit(recipe=tw.Recipe(epochs=2, seed=seed)) for seed in (0, 1)]
    write_throughput(runs[0].path, [(4, 5, 100, 0, 1), (9, 5, 100, 0, 1)])
    write_throughput(runs[1].path, [(3, 5, 300, 0, 1), (10, 5, 300, 0, 1)])
    opened, name = open_runs(runs), "throughput/items_per_second"
    mean = over_seeds(curve_chart(opened, name), name, {"both": opened}).series[-1]
    assert (mean.style, mean.x.tolist(), mean.y.tolist()) == ("line", [4, 9], [200, 200])


def test_an_unfinished_seed_stands_apart_from_the_mean():
    with pytest.raises(Stop):
        fit(recipe=tw.Recipe(epochs=1, seed=2), hooks=[stop_at(3)], root="failed")
    runs = [fit(recipe=tw.Recipe(epochs=1, seed=seed)) for seed in (0, 1)]
    page = tw.report([*runs, only_run("failed")]).read_text()
    table = page.partition('id="seeds"')[2].partition("</table>")[0]
    assert [word in table for word in (">mean<", ">seed=2<", ">failed<")] == [True] * 3
    assert table.partition("<tbody>")[2].count("±") == 2  # the mean's loss and accuracy
    assert 'id="seeds"' not in tw.report([runs[0], only_run("failed")]).read_text()


def test_sets_and_their_averages_share_a_chart_and_so_do_the_rates(visit):
    run = with_every_kind_of_column()

    report = visit(tw.report(run))

    titles = ["Loss", "Accuracy", "Learning rate", "Gradient norm", "Throughput"]
    assert report.texts("#curves figcaption") == titles
    losses = report.traces("Loss")
    sets = [f"validation {name}{ema}" for name in ("news", "code") for ema in ("", ", EMA")]
    assert losses.keys() == {"training", *sets}
    assert len({str(trace["line"]) for trace in losses.values()}) == 5
    close(losses["validation code, EMA"]["y"], run.history["val/code/ema/loss"][[4, 9]])
    rates = report.traces("Learning rate")
    assert rates.keys() == {"lr", "lr/0.weight,0.[ab]???", "lr/2.*"}
    assert rates["lr/0.weight,0.[ab]???"]["y"] == [0] * 3 + [1e-3] * 7
    assert report.undrawn() == []
    assert "train/accuracy" not in report.texts(".tiles dt")
    assert "groups.1.lr" in report.texts("#settings dt")

    page = tw.report([run, fit(val=loader(), root="other")]).read_text()
    assert page.count("<figcaption>Learning rate of 2.*<") == 1
    assert "<figcaption>Validation news/ema/loss<" in page


def test_a_probe_may_still_be_named_like_a_groups_rate():
    run = fit(probes=[tw.Probe(lambda model: {"lr/effective": 1.0}, every=5)])
    assert len(tw.figures.curve(run, "lr").axes[0].lines) == 1
    assert "<figcaption>Lr/effective<" in tw.report(run).read_text()


def test_each_named_set_is_judged_on_its_own():
    def change(row):
        step = row["step"]
        if "seconds" in row:
            return row | {"train/loss": 1 / step}
        values = {"good": 1 / step, "worse": 0.1 + abs(step - 15) / 50, "spoilt": math.nan}
        return {"step": step} | {f"val/{name}/loss": value for name, value in values.items()}

    run = rewritten(fit(val=loader(), recipe=tw.Recipe(epochs=8)), change)
    assert [finding.title for finding in tw.findings(run)] == [
        "The validation loss on “spoilt” is not finite.",
        "The validation loss on “worse” rose while the training loss fell.",
    ]


def test_one_hard_batch_does_not_hide_overfitting_when_every_step_is_validated():
    def change(row):
        step = row["step"]
        if "seconds" in row:
            return row | {"train/loss": 0.9 if step == 60 else 1 - step / 100}
        return {"step": step, "val/loss": 0.5 + abs(step - 25) / 50}

    job = {"train": loader(8), "val": loader(8), "recipe": tw.Recipe(epochs=60)}
    run = rewritten(fit(**job, val_every=1), change)
    assert "overfitting" in [finding.kind for finding in tw.findings(run)]


@pytest.mark.parametrize(("terms", "is_judged"), [(("0", "2"), False), (("fit", "kl"), True)])
def test_the_sum_of_the_childrens_losses_need_not_fall(terms, is_judged):
    def change(row):
        return row | {"train/loss": 2.0} | {f"train/{term}/loss": 1.0 for term in terms}

    run = rewritten(fit(mlp, recipe=tw.Recipe(steps=60)), change)
    checks = run_checks(RunData(run))
    assert ("no_progress" in [finding.kind for finding in checks]) == is_judged
    assert ("several losses" in checks.untested.get("Training loss falls", "")) != is_judged
