"""Listing and comparing groups of seeds, and runs with throughput and many kinds of column."""

import json
import re
import statistics

import pytest
from support.jobs import fit, loader
from support.watched import watched_run, with_every_kind_of_column

import thalweg as tw


@pytest.fixture
def sweep():
    return {
        lr: [fit(recipe=tw.Recipe(epochs=1, lr=lr, seed=seed), val=loader()) for seed in seeds]
        for lr, seeds in ((0.001, (10, 2, 0)), (0.1, (0, 1)), (0.02, (5,)))
    }


def cells(text):
    return [re.split(r"  +", line) for line in text.splitlines()]


def expected(runs):
    losses = [run.summary["val/loss"] for run in runs]
    return f"{statistics.mean(losses):.4g} ± {statistics.stdev(losses):.2g}"


def test_the_list_has_every_run_and_then_the_groups(here, sweep):
    each, groups = here("runs", "--sort", "val/loss").out.split("\n\n")
    assert each.count("finished") == len(json.loads(here("runs", "--json").out)) == 6
    names, *rows = cells(groups)[1:]
    rows = [dict(zip(names, row, strict=True)) for row in rows]
    assert [(r["runs"], r["seeds"], r["recipe.lr"], r["val/loss"]) for r in rows] == [
        ("2", "0,1", "0.1", expected(sweep[0.1])),
        ("3", "0,2,10", "0.001", expected(sweep[0.001])),
    ]
    assert "±" not in here("runs", "--filter", "seed=0").out


def test_group_gives_one_row_for_each_and_sorts_by_the_mean(here, sweep):
    means = {lr: statistics.mean(r.summary["val/loss"] for r in runs) for lr, runs in sweep.items()}
    order = sorted(means, key=means.get, reverse=True)
    flags = "--group", "--sort", "val/loss", "--reverse"
    names, *rows = cells(here("runs", *flags).out)
    assert [float(row[names.index("recipe.lr")]) for row in rows] == order
    for lr, group in zip(order, json.loads(here("runs", *flags, "--json").out), strict=True):
        seeds = {run.id: run.recipe["seed"] for run in sweep[lr]}
        assert dict(zip(group["ids"], group["seeds"], strict=True)) == seeds
        assert group["summary"]["val/loss"]["mean"] == pytest.approx(means[lr])
        assert (group["summary"]["val/loss"]["std"] is None) == (len(seeds) == 1)


def test_a_damaged_run_is_a_group_of_its_own(here, sweep):
    (sweep[0.1][0].path / "run.json").write_text("{")
    assert here("runs", "--group").out.count("unreadable") == 1
    assert len(json.loads(here("runs", "--group", "--json").out)) == 4


def test_diff_compares_two_groups(here, sweep):
    slow, fast = sweep[0.001], sweep[0.1]
    rows = {row[0]: row[1:] for row in cells(here("diff", slow[1].id, fast[0].id, "--group").out)}
    assert rows["val/loss"] == [expected(slow), expected(fast)]
    assert [name for name in rows if name.startswith("recipe.")] == ["recipe.lr"]
    assert "leave out --group" in here("diff", slow[0].id, slow[1].id, "--group", code=1).err


def test_a_job_files_seeds_are_one_group_though_each_splits_the_data_anew(job, command, here):
    command.run("train", job, "sweep.recipe.seed=[0, 1]", "sweep.model.width=[2, 3]")
    groups = json.loads(here("runs", job.parent / "runs", "--group", "--json").out)
    found = [(group["settings"]["config.model.width"], group["seeds"]) for group in groups]
    assert found == [(2, [0, 1]), (3, [0, 1])]


def test_throughput_is_shown_and_is_no_result(here):
    run, other = watched_run(), fit(val=loader(seed=1), root="other")
    rows = {row[0]: row[1:] for row in cells(here("show", run.id).out)}
    assert rows["throughput/items_per_second"] == ["175"]
    assert (rows["throughput/data_wait"], rows["throughput/peak_memory"]) == (["20.0%"], ["3 GB"])
    shown = json.loads(here("show", run.id, "--json").out)
    assert shown["throughput"]["peak_memory"] == 3 * 10**9
    assert "items_per_second" not in str(shown["summary"]) + here("runs").out
    assert "175" in here("runs", "--sort", "throughput/items_per_second").out
    assert "the same" in here("diff", run.path, other.path).out


def test_named_sets_and_parameter_groups_are_listed_by_name(here):
    run, plain = with_every_kind_of_column(name="grouped"), fit(val=loader())
    names, *rows = cells(here("runs", "--sort", "lr", "--filter", "val/news/ema/loss>0").out)
    assert [row[0] for row in rows] == [run.id]
    assert {"val/news/loss", "val/code/ema/accuracy", "recipe.lr"} <= {*names}
    assert "val/loss" not in names
    rows = {row[0]: row[1:] for row in cells(here("diff", run.id, plain.id).out)}
    assert rows["recipe.groups.1.lr"] == ["0.5", "-"]
