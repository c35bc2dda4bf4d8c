"""Forks in comparisons, figures and a run's own report."""

import json
import shutil

import numpy as np
import pytest
from support.jobs import fit, loader, samples
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import thalweg as tw
from thalweg.reporting import comparison
from thalweg.reporting.charts.curves import curve_chart, over_seeds
from thalweg.reporting.comparison import open_runs

SPIKE = 71


def linear():
    return nn.Linear(6, 3)


def train(fork=None, name=None, root="runs", **changes):
    x, y = samples(480)
    rows = slice(4 * (SPIKE - 1), 4 * SPIKE)
    x[rows], y[rows] = 1e3 * x[rows], (y[rows] + 1) % 3
    recipe = tw.Recipe(**{"steps": 120, "lr": 0.05} | changes)
    options = {"val": loader(seed=1), "val_every": 25, "fork": fork, "name": name, "root": root}
    return fit(linear, train=DataLoader(TensorDataset(x, y), 4), recipe=recipe, **options)


@pytest.fixture
def parent():
    return train()


def lines(runs, name="train/loss", styles=("mean", "line")):
    """Return the points of each run's line, and under "marks" the branch points."""
    opened = open_runs(runs)
    series = curve_chart(opened, name).series
    points = {s.name: [*zip(s.x, s.y, strict=True)] for s in series if s.style in styles}
    marks = [pair for s in series if s.style == "branch" for pair in zip(s.x, s.y, strict=True)]
    return [points.get(run.label) for run in opened], marks


def test_a_fork_leaves_its_parents_smoothed_curve_before_the_spike_lifts_that(parent):
    fork = train((parent, SPIKE - 1), skip_steps=[SPIKE])
    (own, stem), marks = lines([fork, parent])
    assert own[0][0] == SPIKE - 1
    assert own[0][1] == pytest.approx(parent.history["train/loss"][SPIKE - 5 : SPIKE - 1].mean())
    assert own[0] in stem
    assert marks == [own[0]]
    assert max(value for _, value in own) < max(value for _, value in stem) / 10
    (single, _), _ = lines([fork, parent], styles=["faint"])
    assert [step for step, _ in single] == [SPIKE - 1, *range(SPIKE + 1, 121)]

    (own, stem), marks = lines([fork, parent], "val/loss")
    assert marks == [own[0]] == [stem[1]]  # the last validation that they share
    figure = tw.figures.curve([parent, fork], "train/loss")
    assert [text.get_text() for text in figure.axes[0].get_legend().get_texts()] == [
        *("parent", "fork at 70, skip_steps=[71]", "branch point", "passed over")
    ]


def test_a_fork_too_short_to_be_smoothed_alone_still_joins_its_parent(parent):
    (stem, own), _ = lines([parent, train((parent, 30), steps=40, lr=0.01)])
    assert own[0][0] == 30
    assert own[0] in stem


def test_relatives_without_their_parent_draw_the_stem_once(parent):
    early, late = train((parent, 30), lr=0.01), train((parent, 60), lr=0.02)
    grandchild = train((late, 90), lr=0.001)
    (stem, own), _ = lines([parent, grandchild])
    assert own[0][0] == 60
    assert own[0] in stem

    shutil.rmtree(parent.path)
    (first, second, third), marks = lines([early, grandchild, late])

    assert [line[0][0] for line in (first, second, third)] == [30, 90, 2]
    assert marks == [first[0], second[0]]
    assert {*marks} <= {*third}


def test_another_run_under_the_parents_id_is_no_parent(parent):
    fork, other = train((parent, 30), lr=0.01), train(seed=1)
    shutil.rmtree(parent.path)
    other.path.rename(parent.path)
    (_, own), marks = lines([parent.path, fork])
    assert (own[0][0], marks) == (2, [])
    assert "one of them was trained anew" in tw.report(fork).read_text()


def test_seeds_of_a_fork_branch_off_as_a_group(parent):
    runs = open_runs([parent, *(train((parent, 30), seed=seed) for seed in (1, 2))])
    groups = comparison.grouped_by_seed(runs)
    assert {label: len(group) for label, group in groups.items()} == {"parent": 1, "forks at 30": 2}
    chart = over_seeds(curve_chart(runs, "train/loss"), "train/loss", groups)
    *seeds, stem, mean, mark = chart.series
    assert [line.x[0] for line in (*seeds, mean, mark)] == [30] * 4
    assert mean.y[0] == mark.y[0] == stem.y[stem.x == 30]


@pytest.mark.slow
def test_a_comparison_names_the_family(visit, parent):
    skipping = train((parent, SPIKE - 1), skip_steps=[SPIKE, 80, 81, 82, 83])
    runs = [parent, skipping, train((parent, 30)), train((parent, 30), "slow", lr=0.01)]

    report = visit(tw.report(runs), width=360)

    labels = ["parent", "fork at 70, skip_steps=[71, 80–83]", "fork at 30", "slow"]
    assert report.texts("tbody td:first-child") == labels
    assert "fingerprints" not in report.texts(".byline")[0]
    assert report.undrawn() == []
    assert report.page.evaluate("document.documentElement.scrollWidth") == 360
    assert report.traces("Training loss")["branch point"]["x"] == [70, 30]
    report.page.get_by_role("button", name=labels[1]).click()
    report.wait()
    assert report.traces("Training loss")["branch point"]["x"] == [30]
    rows = report.download("Download as CSV")
    assert [(row["parent"], row["fork step"]) for row in rows] == [
        ("", ""),
        *((parent.id, step) for step in ("70", "30", "30")),
    ]


@pytest.mark.slow
def test_a_forks_report_shows_its_parent_and_no_fault_in_what_it_passes_over(visit, parent):
    fork = train((parent, SPIKE - 1), skip_steps=[SPIKE], steps=110)

    report = visit(tw.report(fork))

    changes = "steps=110 and skip_steps=[71]"
    assert report.texts(".origin") == [f"A fork of {parent.id} after step 70, with {changes}."]
    assert report.texts(".verdict h2, article") == ["Only the curves were checked."]
    assert {"1 passed over", "in one go"} <= {*report.texts(".tiles .detail")}
    traces = report.traces("Loss")
    assert {*traces} == {"training", "validation", "parent, training", "passed over", "fork"}
    assert (traces["fork"]["x"][0], traces["passed over"]["x"]) == (70, [SPIKE])
    assert SPIKE not in report.traces("Gradient norm")["grad_norm"]["x"]
    later = parent.history["train/loss"][SPIKE - 2 : 110]
    np.testing.assert_allclose(traces["parent, training"]["y"], later, rtol=1e-5)

    shutil.rmtree(parent.path)
    assert "It is not in this run&#39;s root." in tw.report(fork).read_text()
    marks = curve_chart(open_runs(train((fork, 90))), "loss").events
    assert [(mark.name, *mark.x) for mark in marks] == [("passed over", SPIKE), ("fork", 90)]


def test_a_fork_keeps_the_findings_of_the_steps_that_it_has_from_its_parent(parent):
    (spike,) = (one for one in tw.findings(train((parent, 90))) if one.kind == "spike")
    assert spike.steps == (SPIKE,)
    assert f"tw.explain, called on the parent {parent.id}," in spike.next_step


def test_a_run_that_passes_over_every_step_is_not_blamed_on_its_batches():
    with pytest.warns(Warning, match="learned nothing"):
        run = fit(recipe=tw.Recipe(steps=3, skip_steps=[1, 2, 3]))
    assert tw.findings(run) == []


@pytest.mark.slow
def test_a_parent_lists_its_forks_and_draws_the_newest_that_can_be_read(visit, parent):
    forks = [train((parent, step), steps=step + 5) for step in range(10, 90, 10)]
    train((parent, 5), steps=6, root="elsewhere")
    (forks[-1].path / "metrics.jsonl").write_text('{"step": 1, "train/loss": "x"}\n')
    record = json.loads((forks[-2].path / "run.json").read_text())
    record["parent"]["step"] = "70"
    (forks[-2].path / "run.json").write_text(json.dumps(record))

    report = visit(tw.report(parent), width=360)

    assert report.texts("#forks dt") == [fork.id for fork in (*forks[:6], forks[-1])]
    first, second, *_, last = report.texts("#forks dd")
    assert first == "After step 10. It is not drawn, since there are newer ones."
    assert second.startswith("After step 20, with steps=25. Finished at step 25, val/loss ")
    assert last == "After step 80. It cannot be read."
    assert report.traces("Training loss")["branch point"]["x"] == [20, 30, 40, 50, 60]
    assert report.undrawn() == []
    assert report.page.evaluate("document.documentElement.scrollWidth") == 360
