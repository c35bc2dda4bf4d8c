"""`thalweg replay`, `explain` and `fork`."""

import shlex
import shutil
from pathlib import Path

import pytest
from support import incidents
from support.incidents import BAD_SAMPLE, BAD_STEP
from support.jobs import assert_same_bits

import thalweg as tw
from thalweg.runs.directory import RunDirectory

JOB = """
model = "support.incidents:net"
loss = "support.incidents:loss"
root = "kept"
progress = false

[data]
from = "support.incidents:loader"
label = 0.5

[recipe]
epochs = 1
lr = 0.02
"""
FLAGS = "--job", "project/job.toml"


def runs():
    found = map(tw.Run.open, Path("project/kept").iterdir())
    return sorted(found, key=lambda run: run.parent is not None)


@pytest.fixture
def run(command):
    """Trained with other settings than the file's, which the commands must take from the run."""
    Path("project").mkdir()
    Path("project/job.toml").write_text(JOB)
    command.run("train", "project/job.toml", "data.label=300", "recipe.lr=0.01")
    return runs()[0]


def test_replay_prints_the_step_and_writes_its_weights_and_batches(run, command):
    out = command.run("replay", run.id[:6], *FLAGS, "--step", BAD_STEP, "--out", "made").out

    assert f"samples: {' '.join(map(str, range(424, 432)))}\n" in out
    shorter = incidents.fit(incidents.loader(300.0), incidents.recipe(steps=BAD_STEP))
    assert_same_bits(tw.load("made/model.safetensors"), dict(shorter.model.state_dict()))
    assert tw.load("made/batches.safetensors")[0][1][5] == 300


def test_explain_prints_a_command_that_mends_the_run(run, command):
    out = command.run("explain", run.id, *FLAGS).out

    assert f"Step {BAD_STEP}: The cause is in the data." in out
    assert f"gradient norm: {BAD_SAMPLE} (" in out
    assert Path(out.splitlines()[-1]).is_file()
    _, *words = shlex.split(out.partition("To go on with it: ")[2].splitlines()[0])
    first, again = command.run(*words), command.run(*words)
    _, fork = runs()
    assert (fork.parent, fork.recipe["skip_steps"]) == ((run.id, BAD_STEP - 1), [BAD_STEP])
    assert (fork.id in first.out, "trained nothing" in again.err) == (True, True)
    assert not incidents.bad_steps(fork)


def test_a_fork_changes_only_what_is_overridden_and_outlives_its_parent(run, command):
    changes = "recipe.steps=40", "recipe.weight_decay=0.5"
    command.run("fork", run.id, *FLAGS, "--step", 27, *changes)

    train = incidents.loader(300.0)
    recipe = incidents.recipe(steps=40, weight_decay=0.5)
    wanted = incidents.fit(train, recipe, fork=(run.path, 27)).model.state_dict()
    assert_same_bits(tw.load(runs()[1].path / "model.safetensors"), dict(wanted))
    shutil.rmtree(run.path)
    as_trained = "data.label=300", "recipe.lr=0.01", "recipe.epochs=false", *changes
    fork = f'fork={{run="{run.id}", step=27}}'
    assert "trained nothing" in command.run("train", FLAGS[1], *as_trained, fork).err


@pytest.mark.slow
def test_a_schedule_that_is_code_comes_from_the_file_or_an_override(command):
    Path("job.toml").write_text(JOB.replace("lr = 0.02", ""))
    schedule = "recipe.schedule=support.incidents:burst"
    command.run("train", "job.toml", schedule)

    err = command.run("explain", "net", "--job", "job.toml", code=1).err
    assert "cannot hold its recipe's schedule. Name it as the run had it" in err
    out = command.run("explain", "net", "--job", "job.toml", schedule).out
    assert "the rate held to at most 0.01 reached step" in out
    command.run(*shlex.split(out.partition("with it: thalweg ")[2].splitlines()[0]))
    (fork,) = (run for run in map(tw.Run.open, Path("kept").iterdir()) if run.parent)
    assert {*fork.history["lr"]} == {0.01}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setting", "kept"),
    [("2", [80]), ("{count=2}", [80]), ('{count=12, budget="1GB"}', [*range(8, 81, 8)])],
)
def test_a_job_file_says_which_checkpoints_to_keep(command, setting, kept):
    Path("job.toml").write_text(f"checkpoints = {setting}\n{JOB}")
    command.run("train", "job.toml")
    (folder,) = Path("kept").iterdir()
    assert RunDirectory(folder).checkpoints.steps() == kept


def test_mistakes_get_one_line(run, command):
    mistakes = {
        ("replay", "--step", 81): "Choose one from 1 to 80",
        ("replay", "--step", 9, "recipe.lr=0.5"): "step 9 is the first that differs: its rate",
        ("explain", "--step", 9): "Bad steps begin at 54",
        ("fork",): "Give either --step, or --remedy",
        ("fork", "--remedy", 54): "has not been explained",
        ("fork", "--step", 9, "recipe.lrr=1"): "mean 'lr'",
    }
    for (name, *words), message in mistakes.items():
        (line,) = command.run(name, run.id, *FLAGS, *words, code=1).err.splitlines()
        assert message in line
    assert len(runs()) == 1
