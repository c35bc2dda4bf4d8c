import json
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from support import jobs
from support.jobs import flip_bit
from torch.utils.data import DataLoader, TensorDataset

import thalweg as tw
from thalweg.runs.directory import RunDirectory

ODD = "[bold]x[/bold]\x1b[2J"


def fit(root, name, lr, loss="l2_loss", hooks=(), **config):
    data = DataLoader(TensorDataset(torch.eye(4), torch.ones(4, 1)), 2)
    options = {"checkpoint_every": 1, "snapshots": 3, "progress": False, "hooks": hooks}
    job = (lambda: torch.nn.Linear(4, 1)), loss, data, tw.Recipe(steps=6, lr=lr)
    return tw.fit(*job, val=data, root=root, name=name, config=config, **options)


def crash(result):
    if result.step == 5:
        raise MemoryError


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    fit(root, "slow", 0.001, depth=10, note=ODD)
    fit(root, "quick", 0.05, depth=9)
    fit(root, "huber", 0.01, loss="huber_loss")
    with suppress(MemoryError):
        fit(root, "crashed", 0.02, hooks=[crash])
    return root


@pytest.fixture(autouse=True)
def runs(trained, tmp_path):
    shutil.copytree(trained, tmp_path / "runs")
    return {path.name.split("-")[0]: path for path in (tmp_path / "runs").iterdir()}


def listed(here, *args):
    return [run["name"] for run in json.loads(here("runs", "--json", *args).out)]


def contents(folder):
    found = (path for path in folder.rglob("*") if path.is_file() and path.name != ".lock")
    return {str(path.relative_to(folder)): path.read_bytes() for path in found}


def keep_lines(path, choose):
    path.write_text("".join(choose(path.read_text().splitlines(keepends=True))))


def test_runs_sort_by_number_with_missing_values_last(here):
    assert listed(here, "--sort", "lr") == ["slow", "huber", "crashed", "quick"]
    assert listed(here, "--sort", "depth")[:2] == ["quick", "slow"]
    assert listed(here, "--sort", "depth", "--reverse")[:2] == ["slow", "quick"]
    assert "mean 'val/loss'" in here("runs", "--sort", "val_loss", code=1).err


@pytest.mark.parametrize(
    ("filters", "names"),
    [
        (["status!=finished"], ["crashed"]),
        (["lr=1e-3"], ["slow"]),
        (["recipe.lr >= 0.01", "status=Finished"], ["huber", "quick"]),
        (["depth<10"], ["quick"]),
        (["name=*u*"], ["huber", "quick"]),
        (["started<2000"], []),
    ],
)
def test_filters_all_have_to_hold(here, filters, names):
    assert sorted(listed(here, *(f"--filter={text}" for text in filters))) == names


def test_json_agrees_with_the_python_api(here, runs):
    for shown in json.loads(here("runs", "--json").out):
        run = tw.Run.open(runs[shown["name"]])
        assert (shown["status"], shown["summary"]) == (run.status, run.summary)
        assert (shown["recipe"], shown["step"]) == (run.recipe, run.history["step"][-1])
        assert json.loads(here("show", shown["name"], "--json").out) == shown


def test_a_killed_run_is_listed_as_interrupted(here, runs):
    path = runs["crashed"] / "run.json"
    path.write_text(path.read_text().replace('"failed"', '"running"'))
    assert listed(here, "--filter", "status=interrupted") == ["crashed"]
    with RunDirectory(runs["crashed"]).locked():
        assert listed(here, "--filter", "status=running") == ["crashed"]


@pytest.mark.parametrize(
    "change", [None, {"format": 99}, {"recipe": 3}, {"starts": [1]}, {"summary": None}]
)
def test_an_unreadable_run_does_not_break_the_list(here, runs, change):
    path = runs["quick"] / "run.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change) if change else "{")
    done = here("runs", "--sort", "val/loss")
    rows = [line.split()[1] for line in done.out.splitlines()[1:]]
    assert sorted(rows) == ["failed", "finished", "finished", "unreadable"]
    assert "run.json" in done.err
    assert "run.json" in here("show", "quick", code=1).err


@pytest.mark.parametrize("args", [["runs"], ["show", "slow"], ["diff", "slow", "quick"]])
def test_a_users_values_stay_text(here, args):
    assert "[bold]x[/bold]\\x1b[2J" in here(*args).out


def test_a_wrong_flag_gets_one_plain_line(here):
    (line,) = here("runs", f"--{ODD}", code=2).err.splitlines()
    assert "\x1b" not in line


def test_diff_shows_only_what_differs(here):
    lines = here("diff", "quick", "huber").out.splitlines()
    rows = {line.split()[0]: line.split()[1:] for line in lines[1:-2]}
    assert set(rows) == {"name", "recipe.lr", "config.depth", "train/loss", "val/loss"}
    assert rows["recipe.lr"] == ["0.05", "0.01"]
    assert lines[-2].endswith("differ in: loss.")
    assert lines[-1] == "They part at step 1, in the learning rate. It is 0.05 and 0.01."
    assert "the same" in here("diff", "quick", "quick").out


def test_diff_does_not_take_another_depth_for_freezing(here):
    deep, flat = jobs.fit(), jobs.fit(lambda: torch.nn.Linear(6, 3))
    *_, parts, _ = here("diff", deep.id, flat.id).out.splitlines()
    assert parts.endswith("differ in: model, initial weights.")


def test_a_name_has_to_fit_one_run(here, runs):
    assert "fits 2 runs" in here("show", "u", code=1).err
    assert f"mean '{runs['slow'].name}'" in here("show", runs["slow"].name + "x", code=1).err
    assert "--root" in here("runs", "absent", code=1).err


@pytest.mark.slow
def test_finished_runs_are_listed_without_torch(runs):
    shutil.rmtree(runs["crashed"])
    command = [sys.executable, "-X", "importtime", "-m", "thalweg", "runs"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout.count("finished") == 3
    assert " torch\n" not in done.stderr


@pytest.mark.parametrize(
    ("run", "pattern", "harm"),
    [
        ("quick", "model.safetensors", flip_bit),
        ("quick", "run.json", Path.unlink),
        ("quick", "run.json", lambda path: path.write_text("[]")),
        ("quick", "metrics.jsonl", Path.unlink),
        ("quick", "metrics.jsonl", lambda path: keep_lines(path, lambda lines: lines[:3])),
        ("quick", "metrics.jsonl", lambda path: keep_lines(path, lambda lines: lines[1:])),
        ("quick", "metrics.jsonl", lambda path: keep_lines(path, lambda lines: ["\0\n", *lines])),
        ("quick", "snapshots/*", lambda path: path.write_bytes(path.read_bytes()[:-1])),
        ("crashed", "checkpoints/*/state.safetensors", flip_bit),  # the older one
        ("crashed", "checkpoints/*/manifest.json", Path.unlink),
    ],
)
def test_verify_names_the_damage_and_changes_nothing(here, runs, run, pattern, harm):
    assert here("verify").out.count(": ok") == 4
    harm(path := min(runs[run].glob(pattern)))
    before = contents(runs[run])
    done = here("verify", code=1)
    assert done.out.count(": ok") == 3
    assert str(path.relative_to(Path.cwd())) in done.out
    assert contents(runs[run]) == before


def test_clean_drops_only_what_is_asked_and_keeps_results(here, runs):
    tw.report(runs["quick"])
    (runs["quick"] / "diagnostics").mkdir(exist_ok=True)
    (runs["quick"] / "diagnostics" / "index.json").write_text("{}")
    expected, unfinished = contents(runs["quick"]), contents(runs["crashed"])
    assert "Nothing was deleted" in here("clean").out
    for kind in ("snapshots", "checkpoints"):
        assert contents(runs["quick"]) == expected
        assert any(name.startswith(kind) for name in expected)
        here("clean", "runs", f"--{kind}")
        expected = {name: data for name, data in expected.items() if not name.startswith(kind)}
        if kind == "snapshots":
            before, expected["checksums.json"] = (
                json.loads(expected["checksums.json"])["files"],
                (runs["quick"] / "checksums.json").read_bytes(),
            )
            kept = {name: entry for name, entry in before.items() if not name.startswith(kind)}
            assert json.loads(expected["checksums.json"])["files"] == kept
    assert contents(runs["quick"]) == expected
    assert contents(runs["crashed"]) == unfinished
    here("verify")
    assert fit("runs", "quick", 0.05, depth=9).steps_trained == 0


@pytest.mark.parametrize("run", ["crashed", "quick"])
def test_checkpoints_that_are_still_needed_go_only_by_force(here, runs, run):
    flip_bit(runs["quick"] / "model.safetensors")
    assert "--force" in here("clean", run, "--checkpoints", code=1).out
    assert (runs[run] / "checkpoints").exists()
    here("clean", run, "--checkpoints", "--force")
    assert not (runs[run] / "checkpoints").exists()


def test_clean_lists_the_frozen_weights_of_an_unfinished_run(here):
    shutil.copytree(Path(__file__).parents[1] / "stored" / "format-1-base", "frozen")
    assert "the frozen weights of both 18" in here("clean", "frozen").out
    here("verify", "frozen")


def test_not_even_force_cleans_a_run_that_is_training(here, runs, monkeypatch):
    monkeypatch.setattr("thalweg.runs.directory._LOCK_TIMEOUT", 0)
    with RunDirectory(runs["crashed"]).locked():
        assert "being trained" in here("clean", "crashed", "--checkpoints", "--force", code=1).out
    assert (runs["crashed"] / "checkpoints").exists()


def test_sync_sends_to_a_new_tracker_and_then_remembers_it(here, runs):
    assert "--mlflow" in here("sync", code=1).out
    assert "needs --mlflow" in here("sync", "--experiment", "x", code=1).err
    here("sync", "quick", "--tensorboard", "boards")
    shutil.rmtree("boards")
    assert here("sync").out.count("has no tracker") == 3
    (events,) = Path("boards").rglob("events.*")
    assert events.parent.name.startswith(runs["quick"].name)
