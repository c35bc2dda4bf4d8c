"""Forks in `runs`, `show` and `diff`."""

import json
import re
import shutil
import subprocess
import sys

import pytest
from support.jobs import fit, flip_bit

import thalweg as tw


def train(fork=None, **changes):
    return fit(recipe=tw.Recipe(**{"steps": 12, "lr": 0.05} | changes), fork=fork)


def cells(text):
    return [re.split(r"  +", line) for line in text.splitlines()]


@pytest.fixture
def parent():
    return train()


def test_the_list_has_each_forks_parent_and_step(here, parent):
    assert "parent" not in here("runs").out
    late, early = train((parent, 10), lr=0.01), train((parent, 4), skip_steps=[5])

    names, *rows = cells(here("runs", "--sort", "fork_step").out)

    assert names[:5] == ["id", "status", "step", "parent", "fork_step"]
    assert [(row[0], *row[3:5]) for row in rows] == [
        (early.id, parent.id, "4"),
        (late.id, parent.id, "10"),
        (parent.id, "-", "-"),
    ]
    filters = "--filter", f"parent={parent.id}", "--filter", "fork_step>4"
    (shown,) = json.loads(here("runs", "--json", *filters).out)
    assert (shown["parent"], shown["fork_step"]) == late.parent


@pytest.mark.slow
def test_show_names_the_parent_and_the_forks_without_torch(here, parent):
    late, early, broken = (train((parent, step)) for step in (10, 4, 7))
    (broken.path / "run.json").write_text("{")
    command = [sys.executable, "-X", "importtime", "-m", "thalweg", "show", parent.id]

    done = subprocess.run(command, capture_output=True, text=True, check=True)

    assert [row[1] for row in cells(done.stdout) if row[0] in ("fork", "parent")] == [
        f"{early.id}, after step 4",
        f"{late.id}, after step 10",
    ]
    assert " torch\n" not in done.stderr
    shutil.rmtree(parent.path)
    rows = cells(here("show", late.id).out)
    assert ["parent", parent.id] in rows
    assert ["fork_step", "10"] in rows


def test_forks_of_one_step_group_by_seed_and_never_with_their_parent(here, parent):
    seeds = [train((parent, 4), seed=seed) for seed in (1, 2)]
    other = train((parent, 6), seed=3)
    groups = json.loads(here("runs", "--group", "--json").out)
    assert [group["ids"] for group in groups] == [[parent.id], [r.id for r in seeds], [other.id]]
    assert [group["settings"].get("fork_step") for group in groups] == [None, 4, 6]
    names, *rows = cells(here("runs", "--group").out)
    assert [row[names.index("parent")] for row in rows] == ["-", parent.id, parent.id]
    assert "They part" not in here("diff", parent.id, seeds[0].id, "--group").out


def test_diff_ends_with_the_first_difference(here, parent):
    same, slow, skipping = (
        train((parent, 4), **changes) for changes in ({}, {"lr": 0.01}, {"skip_steps": [7]})
    )

    def last_line(other):
        return here("diff", parent.id, other.id).out.splitlines()[-1]

    alike = "Their steps are the same up to 12, the last that both have made."
    assert last_line(parent) == last_line(same) == alike
    assert last_line(slow) == "They part at step 5, in the learning rate. It is 0.05 and 0.01."
    assert last_line(skipping).startswith("They part at step 7, in the samples.")
    rows = cells(here("diff", parent.id, same.id).out)[1:-1]
    assert rows == [["parent", "-", parent.id], ["fork_step", "-", "4"]]

    flip_bit(same.snapshots[max(same.snapshots)], at=7)
    assert last_line(same).startswith("Their steps cannot be compared:")
    (same.path / "metrics.jsonl").write_text("")
    assert last_line(same) == "There is no step that both have made."
