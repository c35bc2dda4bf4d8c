import json
import re
import shutil
import signal
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support.processes import wait_until

import thalweg as tw

ROOT = Path(__file__).parents[2]
THREE = "sweep.recipe.lr=[0.01, 0.02, 0.03]"
HOLD = "hooks=my code.py:hold"


def records(job, root="runs"):
    paths = sorted((job.parent / root).glob("*/run.json"))
    return {path.parent.name: json.loads(path.read_text()) for path in paths}


def statuses(job):
    return sorted(record["status"] for record in records(job).values())


def edit(path, old, new):
    text = path.read_text(encoding="utf-8")
    assert old in text
    path.write_text(text.replace(old, new), encoding="utf-8")


def sending(name, after):
    return f'hooks={{from="my code.py:send", name="{name}", after={after}}}'


def test_a_job_finds_its_run_from_anywhere_and_after_harmless_changes(job, command, monkeypatch):
    command.run("train", job.relative_to(Path.cwd()), "loss.scale=2", "loss.shift=1")
    before = records(job)
    moved = job.parent.rename("elsewhere").absolute() / job.name
    edit(moved.with_name("my code.py"), "def loss", "# A comment.\ndef loss")
    moved.write_bytes(moved.read_text("utf-8").replace("\n", "\r\n").encode("utf-8-sig"))
    monkeypatch.chdir(moved.parent / "runs")
    harmless = ["data.num_workers=2", "model.width=4", 'recipe.lr="1e-2"', "recipe.optimizer=AdamW"]
    again = command.run("train", "../job.toml", "loss.shift=1", "loss.scale=2", *harmless)
    assert "trained nothing" in again.err
    assert records(moved) == before
    (record,) = before.values()
    assert record["config"]["loss"] == {"from": "my code.py:loss", "scale": 2, "shift": 1}


def test_an_edit_to_the_code_a_sibling_or_the_data_makes_a_new_run(job, command):
    command.run("train", job)
    edits = [("my code.py", "Tanh", "ReLU"), ("shapes.py", "3", "4"), ("données.txt", "2", "3")]
    for count, (name, old, new) in enumerate(edits, 2):
        edit(job.with_name(name), old, new)
        command.run("train", job)
        assert statuses(job) == ["finished"] * count


def test_arguments_make_runs_by_what_they_change(job, command, here):
    entries = "{}, {model.width=5}, {loss.scale=2}, {data.batch_size=8}, {data.num_workers=1}"
    done = command.run("train", job, f"sweep=[{entries}, {{config.trial=2}}, {{loss='L2_loss'}}]")
    assert statuses(job) == ["finished"] * 6
    assert "2 experiments share the run" in done.err
    headings = here("runs", job.parent / "runs").out.splitlines()[0].split()
    assert {"model.width", "loss.scale", "data.batch_size", "config.trial"} <= set(headings)


def test_a_script_finds_the_run_of_the_job_file_that_it_spells_out(script, command):
    source = """
import torch, thalweg as tw
def net(): return torch.nn.Linear(1, 1)
def data(): return torch.utils.data.DataLoader([(torch.ones(1), torch.zeros(1))])
if __name__ == "__main__": print(tw.fit(net, "l2_loss", data(), tw.Recipe(steps=2)).steps_trained)
"""
    by_hand = script(source)
    job = script(
        'model="train.py:net"\nloss="l2_loss"\ndata="train.py:data"\nrecipe.steps=2', "j.toml"
    )
    command.run("train", job.path)
    assert by_hand.run().out == "0\n"


@pytest.mark.slow
def test_compile_and_deterministic_are_stored_but_make_no_new_run(job, command, here):
    switches = "recipe.compile=true", "deterministic=false"
    first = command.run_in_new_interpreter("train", job, *switches, TORCH_COMPILE_DISABLE="1")
    assert "compile=True falls back to eager mode" in first.err
    assert "trained nothing" in command.run("train", job).err
    (inexact,) = records(job)
    command.run("train", job, "--fresh")
    listed = json.loads(here("runs", job.parent / "runs", "--json").out)
    assert [run["nondeterministic"] for run in listed] == [["deterministic=False"], None]
    assert "deterministic=False" in here("show", job.parent / "runs" / inexact).out


def test_runs_without_a_name_take_their_model_functions(job, command):
    edit(job, 'name = "toy"', "")
    command.run("train", job)
    assert [run.partition("-")[0] for run in records(job)] == ["network"]


@pytest.mark.slow
def test_spawned_workers_can_import_the_jobs_file(job, command):
    command.run("train", job, "data.num_workers=1", "data.context=forkserver")
    assert statuses(job) == ["finished"]


def test_code_is_found_in_packages_in_modules_and_under_a_taken_name(job, command):
    package = job.with_name("nets")
    package.mkdir()
    (package / "__init__.py").write_text("WIDTH = 7")
    (package / "small.py").write_text(
        "import torch\nfrom . import WIDTH\n"
        "def net(): return torch.nn.Sequential(torch.nn.Linear(3, WIDTH), torch.nn.Linear(7, 1))"
    )
    job.with_name("random.py").write_text("import torch\ndef net(): return torch.nn.Linear(3, 1)")
    command.run(
        "train", job, 'sweep.model=["nets/small.py:net", "nets.small:net", "random.py:net"]'
    )
    assert sorted(record["parameters"] for record in records(job).values()) == [4, 36]


@pytest.mark.slow
def test_fresh_starts_over_and_resume_goes_on(job, command, here):
    command.run("train", job)
    (first,) = records(job)
    command.run("train", job, "--fresh")
    command.run("train", job, "recipe.steps=6", "--resume", f"{job.parent.name}/runs/{first}")
    starts = [[start["step"] for start in record["starts"]] for record in records(job).values()]
    assert starts == [[0, 4], [0]]
    assert "3 experiments" in here("train", job, THREE, "--resume", first, code=1).err
    assert "Give one" in here("train", job, "--fresh", "--resume", first, code=1).err


@pytest.mark.parametrize(
    ("line", "error"),
    [("import absent_package", "ModuleNotFoundError"), ("open('absent')", "FileNotFoundError")],
)
def test_an_error_while_importing_the_users_code_keeps_its_traceback(job, command, line, error):
    job.with_name("shapes.py").write_text(line)
    done = command.run("train", job, code=1)
    assert 'shapes.py", line 1' in done.err
    assert error in done.err


def test_a_failed_experiment_does_not_stop_the_others(job, command):
    job.with_name("quits.py").write_text("import sys\ndef net(): sys.exit(0)")
    sweep = "sweep=[{data.table='late.txt'}, {model='quits.py:net'}, {}]"
    done = command.run("train", job, sweep, code=1)
    assert [line.split()[0] for line in done.out.splitlines()] == ["failed", "failed", "finished"]
    assert re.search(r'my code.py", line \d+, in __getitem__', done.err)
    assert "2 of 3 experiments failed" in done.err

    job.with_name("late.txt").write_text("5")
    job.with_name("quits.py").write_text("import torch\ndef net(): return torch.nn.Linear(3, 1)")
    assert command.run("train", job, sweep).err.count("trained nothing") == 1
    assert statuses(job) == ["finished"] * 3


def test_a_mistake_in_the_last_experiment_stops_the_first(job, command):
    done = command.run("train", job, "sweep=[{}, {model.widht=2}]", code=1)
    assert "mean 'width'" in done.err
    assert records(job) == {}


@pytest.mark.parametrize(("name", "code"), [("SIGINT", 130), ("SIGTERM", 143)])
def test_a_signal_saves_and_stops_the_sweep(job, command, name, code):
    done = command.run("train", job, THREE, "checkpoint_every=1h", sending(name, 6), code=code)
    assert "Traceback" not in done.err
    assert statuses(job) == ["finished", "interrupted"]
    assert "from step 2" in command.run("train", job, THREE).err


@pytest.mark.slow
@pytest.mark.parametrize("fate", ["finishes", "dies"])
def test_two_processes_share_a_sweep(job, command, fate):
    first = command.start("train", job, THREE, HOLD)
    try:
        wait_until(job.with_name("holding").exists)
        second = command.start("train", job, THREE)
        wait_until(lambda: statuses(job) == ["finished", "finished", "running"])
        second.process.join(0.5)
        assert second.process.is_alive()
        if fate == "dies":
            first.process.kill()
    finally:
        job.with_name("go").touch()
    assert first.wait().code == (0 if fate == "finishes" else -signal.SIGKILL)
    assert second.wait().code == 0
    assert statuses(job) == ["finished"] * 3
    starts = sorted(len(record["starts"]) for record in records(job).values())
    assert starts == [1, 1, 1 if fate == "finishes" else 2]


def test_a_single_job_that_another_process_holds_is_a_failure(job, command):
    first = command.start("train", job, HOLD)
    try:
        wait_until(job.with_name("holding").exists)
        assert f"process {first.process.pid}" in command.run("train", job, code=1).err
    finally:
        job.with_name("go").touch()
    assert first.wait().code == 0


@pytest.mark.slow
def test_a_sweep_killed_twice_ends_with_six_finished_runs_in_mlflow(job, command):
    sweep = ["train", job, THREE, "sweep.model.width=[2, 3]"]
    tracked = [*sweep, "trackers.mlflow.uri=sqlite:///mlflow.db"]
    for steps in (7, 11):
        command.run(*tracked, sending("SIGKILL", steps), code=-signal.SIGKILL)
        assert "running" in statuses(job)
    command.run(*tracked)
    assert command.run(*tracked).err.count("trained nothing") == 6

    with closing(sqlite3.connect(job.with_name("mlflow.db"))) as database:
        assert database.execute("select status from runs").fetchall() == [("FINISHED",)] * 6
        logged = "select step from metrics where key = 'train/loss' order by run_uuid, step"
        assert [step for (step,) in database.execute(logged)] == [1, 2, 3, 4] * 6
    command.run(*sweep, "root=unbroken")
    assert len(records(job)) == 6
    for run in records(job, "unbroken"):
        killed, unbroken = (
            load_file(job.parent / root / run / "model.safetensors")
            for root in ("runs", "unbroken")
        )
        assert all(torch.equal(killed[name], unbroken[name]) for name in unbroken)


@pytest.mark.slow
def test_the_example_trains_six_models_that_learn(command):
    for name in ("digits.py", "digits.toml"):
        shutil.copy(ROOT / "examples" / name, name)
    command.run("train", "digits.toml", "recipe.epochs=3")
    accuracies = [tw.Run.open(run).summary["val/accuracy"] for run in Path("runs").iterdir()]
    assert len(accuracies) == 6
    assert min(accuracies) > 0.6


def test_the_manuals_job_file_trains_and_its_sweeps_expand(command):
    pages = [(ROOT / "docs" / name).read_text("utf-8") for name in ("command-line.md", "sweeps.md")]
    job, grid, listed = re.findall(r"```toml\n(.*?)```", "".join(pages), re.DOTALL)
    shutil.copy(ROOT / "examples" / "digits.py", "digits.py")
    short = ["recipe.epochs=false", "recipe.steps=2", "trackers.tensorboard=false"]
    for sweep, overrides, count in (("", [], 1), (grid, short, 4), (listed, short, 2)):
        Path("job.toml").write_text(job + sweep)
        assert command.run("train", "job.toml", *overrides).out.count("finished") == count
    assert len(list(Path("boards").iterdir())) == 1


@pytest.mark.slow
def test_two_devices_train_the_job_of_one(command, job):
    command.run("train", job, "root=one")
    assert "Warning" not in command.run("train", job, "root=two", "--devices", 2).err

    (one,), (two,) = ((job.parent / root).iterdir() for root in ("one", "two"))
    assert one.name == two.name
    assert '"ranks": 2' in (two / "run.json").read_text()
    torch.testing.assert_close(*(tw.load(run / "model.safetensors") for run in (one, two)))


@pytest.mark.slow
def test_a_job_file_mirrors_to_wandb(job, command, tmp_path, monkeypatch):
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "home"))
    table = '[trackers.wandb]\nproject = "demo"\nmode = "offline"\ndir = "logs"\ntimeout = 120\n'
    job.write_text(f"{job.read_text(encoding='utf-8')}\n{table}", encoding="utf-8")
    assert "Warning" not in command.run_in_new_interpreter("train", job).err
    (log,) = job.parent.glob("logs/wandb/offline-run-*/*.wandb")
    assert b"train/loss" in log.read_bytes()
    monkeypatch.setenv("WANDB_DIR", str(tmp_path / "later"))
    synced = command.run_in_new_interpreter("sync", job.parent / "runs", "--wandb", "other")
    assert "project other" in synced.out
    assert len(list(tmp_path.glob("later/wandb/offline-run-*/*.wandb"))) == 1
    refused = command.run("train", job, "trackers.wandb.mode=dry", code=1)
    assert "trackers.wandb.mode" in refused.err


def test_resume_takes_a_part_of_an_id_and_devices_replaces_the_files(here, job):
    job.write_text(f'devices = "cuda:99"\n{job.read_text("utf-8")}', "utf-8")
    assert "Give one" in here("train", job, "devices=1", "--devices", "1", code=1).err
    here("train", job, "--devices", "cpu")
    (path,) = (job.parent / "runs").iterdir()
    here("train", job, "recipe.steps=6", "--resume", path.name[-6:], "--devices", 1)
    assert tw.Run.open(path).history["step"][-1] == 6
