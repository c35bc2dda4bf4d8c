"""The commands, on runs whose root is a URL."""

import json
import shutil
from pathlib import Path

import pytest


@pytest.fixture
def root(tmp_path, job, command, monkeypatch):
    """Holds one finished run, of which this machine has no copy."""
    cache, url = tmp_path / "cache", f"file://{tmp_path}/bucket"
    job.write_text(f"root = {json.dumps(url)}\n{job.read_text()}")
    setting = f"import os\nos.environ['THALWEG_CACHE'] = {str(cache)!r}\n"
    command.path.write_text(setting + command.path.read_text())
    monkeypatch.setenv("THALWEG_CACHE", str(cache))
    command.run("train", job)
    shutil.rmtree(cache)
    return url


def stored():
    (folder,) = Path("bucket").iterdir()
    return folder


def test_runs_are_listed_shown_verified_and_reported_without_their_weights(root, here):
    url = f"{root}/{stored().name}"
    (listed,) = json.loads(here("runs", root, "--json").out)
    assert (listed["url"], listed["status"], listed["step"]) == (url, "finished", 4)
    assert here("show", "toy", "--root", root).out == here("show", url).out
    assert Path(here("report", url).out.strip()).is_file()
    assert (stored() / "report.html").is_file()
    assert not any(Path("cache").rglob("model.safetensors"))

    assert here("verify", root).out == f"{stored().name}: ok\n"
    (stored() / "model.safetensors").write_bytes(b"spoilt")
    assert "does not match its checksum" in here("verify", url, code=1).out
    assert f"There is no run {root}/nothing" in here("show", f"{root}/nothing", code=1).err
    assert "fsspec does not know" in here("runs", "nosuchstore://a/b", code=1).err


def test_cleaning_frees_the_store(root, here):
    assert "checkpoints 0 B" not in here("clean", "--root", root).out
    assert "freed 0 B" not in here("clean", "--root", root, "--checkpoints").out
    assert not any(stored().glob("checkpoints/*"))
    assert any(stored().glob("snapshots/*"))
    shutil.rmtree("cache")
    assert "checkpoints 0 B" in here("clean", root).out
    here("verify", root)


@pytest.mark.slow
def test_a_job_files_run_is_skipped_continued_replayed_and_forked(root, job, command):
    assert "trained nothing" in command.run("train", job).err
    shutil.rmtree("cache")
    command.run("train", job, "recipe.steps=6", "--resume", "toy")
    shutil.rmtree("cache")
    command.run("replay", "toy", "--job", job, "--step", 6)
    shutil.rmtree("cache")
    command.run("diagnose", url := f"{root}/{stored().name}", "--job", job, "--part", "spectrum")
    assert (stored() / "diagnostics" / "spectrum.safetensors").is_file()
    shutil.rmtree("cache")
    command.run("fork", url, "recipe.lr=0.1", "--job", job, "--step", 5)
    assert len([*Path("bucket").glob("*/model.safetensors")]) == 2
    assert not any(path.name.endswith(":") for path in Path().rglob("*"))


def test_groups_of_runs_that_are_named_by_url_have_all_their_seeds(root, job, command, here):
    first = stored().name
    command.run("train", job, "recipe.lr=0.3")
    (second,) = {path.name for path in Path("bucket").iterdir()} - {first}
    command.run("train", job, "recipe.seed=1")
    expected = here("diff", first, second, "--group", "--root", "bucket").out
    shutil.rmtree("cache")
    assert here("diff", f"{root}/{first}", f"{root}/{second}", "--group").out == expected


@pytest.mark.slow
def test_processes_on_two_machines_share_a_sweep(root, job, command):
    command.path.write_text(command.path.read_text().replace("cache'", "cache' + str(os.getpid())"))
    both = [command.start("train", job, "sweep.recipe.seed=[0,1,2,3]") for _ in range(2)]
    assert [process.wait().code for process in both] == [0, 0]
    records = [json.loads(path.read_text()) for path in Path("bucket").glob("*/run.json")]
    assert [(run["status"], len(run["starts"])) for run in records] == [("finished", 1)] * 4
