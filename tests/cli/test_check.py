import json

import pytest

import thalweg as tw

BROKEN = """

def column_loss(model, batch):
    return (model(batch[0]) - batch[1][:, 0]).square().mean()


def slowly(update):
    return 1e-7
"""
COLUMN = "loss=my code.py:column_loss"


@pytest.fixture(autouse=True)
def _with_a_mistake(job):
    with (job.parent / "my code.py").open("a") as code:
        code.write(BROKEN)


def test_a_sound_job_passes_and_nothing_is_written(job, here):
    out = here("check", job).out
    assert out.splitlines()[-1].startswith("0 findings. ")
    assert "Not checked: No corrupt samples, since there are fewer than 50 samples." in out
    assert not (job.parent / "runs").exists()


def test_a_mistake_is_printed_with_its_line_and_fails_the_command(job, command):
    title, place = command.run("check", job, COLUMN, code=1).out.splitlines()[:2]
    lines = (job.parent / "my code.py").read_text().splitlines()
    number = lines.index("def column_loss(model, batch):") + 2
    assert title.startswith("Problem (broadcast_loss): ")
    assert place == f"  {job.parent / 'my code.py'}:{number}: {lines[number - 1].strip()}"


def test_a_sweep_is_checked_once_for_each_model_loss_and_data(job, here):
    with job.open("a") as file:
        file.write("[sweep]\nrecipe.lr = [0.1, 0.2]\nmodel.width = [2, 3]\n")
    assert here("check", job).out.count("checks passed") == 2


def test_a_bad_setting_is_named(job, here):
    assert "budget" in here("check", job, "--budget", "soon", code=1).err
    assert "recipe.lr" in here("check", job, "recipe.lr=fast", code=1).err


def test_diagnose_checks_a_run_by_default(job, here):
    here("train", job, COLUMN)
    (run,) = (job.parent / "runs").iterdir()
    ended = here("diagnose", run, "--job", job, "--set", COLUMN, "--size", 3)
    assert "Problem: The loss pairs each sample with every other" in ended.err
    assert tw.findings(run)[0].kind == "broadcast_loss"


def test_the_job_file_gives_the_forks_what_the_run_cannot_hold(job, here):
    text = job.read_text().replace("lr = 0.01", 'schedule = "my code.py:slowly"')
    job.write_text(text.replace("steps = 4", "steps = 60").replace("every = 1\n", "every = 99\n"))
    here("train", job)
    (run,) = (job.parent / "runs").iterdir()
    here("diagnose", run, "--job", job, "--part", "checks", "--budget", "1h")
    assert tw.findings(run)[0].kind == "lr_too_low"
    assert [path.name for path in (run / "diagnostics").iterdir()] == ["checks.json"]
    assert json.loads((run / "diagnostics" / "checks.json").read_text())["step"] == 60


def test_checkpoints_have_no_checks(job, here, tmp_path):
    (tmp_path / "1.pt").touch()
    ended = here("diagnose", tmp_path / "1.pt", "--job", job, "--part", "checks", code=1)
    assert "thalweg check" in ended.err


def test_diagnose_checks_a_run_whose_two_loaders_come_in_a_list(job, here):
    with (job.parent / "my code.py").open("a") as code:
        code.write("\n\ndef listed(table):\n    return list(loaders(table))\n")
    job.write_text(job.read_text().replace(":loaders", ":listed"))
    here("train", job, COLUMN)
    (run,) = (job.parent / "runs").iterdir()
    here("diagnose", run, "--job", job, "--set", COLUMN, "--size", 3)
    assert "broadcast_loss" in [finding.kind for finding in tw.findings(run)]
