import itertools
from pathlib import Path

import numpy as np
import pytest
import torch
from support.jobs import fit, loader, loss, mlp

import thalweg as tw
from thalweg.diagnostics.store import DiagnosticsStore

CODE = ["--model", "support.jobs:mlp", "--data", "support.jobs:loader", "--size", 3]
LOSS = ["--loss", "support.jobs:loss"]
OWN_LOSS = """
class Own(nn.Linear):
    def train_step(self, batch):
        return (self(batch[0]) - batch[1]).square().mean()

    validate_step = train_step

def own():
    return Own(FEATURES, 1)
"""


@pytest.fixture
def losses():
    """Write checkpoints as a plain loop would, and return the loss of each."""
    model, found = mlp(), {}
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    Path("out").mkdir()
    for step, batch in enumerate(itertools.chain(loader(), loader()), 1):
        optimizer.zero_grad()
        loss(model, batch)["loss"].backward()
        optimizer.step()
        if step in (2, 5, 10):
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save(state, f"out/epoch{step}.pt")
            found[step] = tw.evaluate(model, loss, loader())["loss"]
    return found


@pytest.mark.parametrize(
    ("source", "steps"),
    [
        (["out"], [2, 5, 10]),
        (["out/*.pt"], [2, 5, 10]),
        (["out/epoch10.pt", "out/epoch2.pt", "out/epoch5.pt"], [0, 1, 2]),  # as a shell sorts
    ],
)
def test_a_landscape_follows_checkpoints_in_natural_order(here, losses, source, steps):
    here("landscape", *source, *CODE, *LOSS, "--out", "plane.safetensors")
    found = tw.Landscape.load("plane.safetensors")
    assert found.path_steps.tolist() == steps
    assert found.path_loss == pytest.approx(list(losses.values()), 1e-5)


@pytest.mark.parametrize(
    ("arguments", "kind"),
    [
        (["out/epoch10.pt", "--span", 0.5], "random"),
        (["out", "--plane", "hessian", "--span", 0.5], "hessian"),
    ],
)
def test_a_plane_through_the_last_checkpoint_goes_to_every_file(here, losses, arguments, kind):
    names = ["a.png", "a.npz", "a.safetensors"]
    done = here("landscape", *arguments, *CODE, *LOSS, *(f"--out={name}" for name in names))
    assert done.out.splitlines() == [str(Path(name).absolute()) for name in names]
    assert sorted(path.name for path in Path().iterdir()) == sorted([*names, "out"])
    assert Path("a.png").read_bytes().startswith(b"\x89PNG")
    assert np.load("a.npz")["loss"][1, 1] == pytest.approx(losses[10], 1e-5)
    found = tw.Landscape.load("a.safetensors")
    assert (found.kind, found.x.tolist()) == (kind, [-0.5, 0, 0.5])


def test_checkpoints_are_diagnosed_once_until_one_changes(here, losses):
    arguments = "diagnose", "out", *CODE, *LOSS, "--set", "data.count=24", "--out", "found"
    pictures = here(*arguments).out.splitlines()
    assert [Path(p).stem for p in pictures if Path(p).is_file()] == [
        "pca",
        "random",
        "spectrum",
        "embedding",
    ]
    model = mlp()
    model.load_state_dict(torch.load("out/epoch10.pt")["model"])
    expected = tw.sharpness(model, loss, loader(24)).eigenvalues[0]
    assert DiagnosticsStore(Path("found")).spectrum().top[0] == pytest.approx(expected, 1e-3)

    assert "measured" not in here(*arguments, "--part", "pca").err
    torch.save(mlp().state_dict(), "out/epoch2.pt")
    assert "measured" in here(*arguments, "--part", "pca").err


def test_stability_is_of_a_runs_optimizer_or_of_a_gradient_step_for_checkpoints(here, losses):
    run, arguments = fit(), (*CODE, *LOSS, "--part", "stability")

    here("diagnose", run.path, *arguments)
    printed = here("diagnose", "out", *arguments).out

    assert DiagnosticsStore(run.path).stability().edge == pytest.approx(38 / 0.05)
    assert "The learning rate is 0.05." in (run.path / "report.html").read_text("utf-8")
    rate = DiagnosticsStore(Path()).stability().critical_rate
    assert f"a gradient step raises the loss above the critical rate of {rate:.3g}." in printed


def test_a_run_of_a_sweep_is_rebuilt_with_its_own_arguments_and_split(here, job):
    here("train", job, "sweep.model.width=[2,7]", "recipe.seed=3")
    for path in (job.parent / "runs").iterdir():
        done = here("diagnose", path, "--job", job, "--size", 3, "--part", "pca")
        centre = DiagnosticsStore(path).landscapes()["pca"].centre_loss
        assert centre == pytest.approx(tw.Run.open(path).summary["val/loss"], 1e-5)
        assert "Contour map" in Path(done.out.strip()).read_text()

    refusal = here("diagnose", path, code=1).err
    assert "--model 'my code.py:network'" in refusal
    misfit = here("diagnose", path, "--job", job, "--set", "model.width=3", code=1).err
    assert "does not fit run" in misfit
    assert refusal.count("\n") == misfit.count("\n") == 1


def test_a_run_whose_job_names_no_loss_is_diagnosed_with_the_models_own(here, job):
    source = job.with_name("my code.py")
    source.write_text(source.read_text() + OWN_LOSS)
    text = job.read_text("utf-8").replace('loss = "my code.py:loss"', "")
    job.write_text(text.replace(":network", ":own"), "utf-8")
    here("train", job)
    (path,) = (job.parent / "runs").iterdir()
    here("diagnose", path, "--job", job, "--size", 3, "--part", "pca")
    centre = DiagnosticsStore(path).landscapes()["pca"].centre_loss
    assert centre == pytest.approx(tw.Run.open(path).summary["val/loss"], 1e-5)


def test_a_report_of_one_run_and_of_all(here):
    first, second = fit(name="first"), fit(name="second")
    assert Path(here("report", "first").out.strip()).parent == first.path
    here("report", "--out", "both.html")
    page = Path("both.html").read_text()
    assert first.id in page
    assert second.id in page


def test_a_report_says_its_findings_and_leaves_standard_output_to_its_path(here):
    fit(name="sound")
    run = fit(name="clipped", recipe=tw.Recipe(epochs=2, lr=0.05, clip=1e-3))
    (finding,) = tw.findings(run)
    assert here("report", "sound").err == ""
    done = here("report", "clipped")
    assert (done.out, done.err) == (
        f"{run.path / 'report.html'}\n",
        f"thalweg: Warning: {finding}\n",
    )
    assert here("report").err == f"thalweg: Warning: {run.id}: {finding.title}\n"


@pytest.mark.parametrize("line", ["recipe = 3", "recipe.seed = 1.5", 'recipe.seed = "lucky"'])
def test_a_job_files_seed_is_checked_as_for_training(here, line):
    Path("job.toml").write_text(line)
    (error,) = here("landscape", "--job", "job.toml", *CODE, *LOSS, code=1).err.splitlines()
    assert error.startswith(f"thalweg: job.toml: {line.split()[0]}: It must be a")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["landscape", "out"], "Name your code with --job, or with --model and --data"),
        (["landscape", "lost", *CODE], "no checkpoints at"),
        (["landscape", "out", "lost.pt", *CODE], "no checkpoint "),
        (["landscape", "out", *CODE, "--out", "a.jpeg"], "must end in one of .png"),
        (["landscape", "out", *CODE, "--out", "no/a.png"], "no folder"),
        (["landscape", "out/epoch2.pt", *CODE, "--plane", "through"], "three checkpoints, got 1"),
        (["landscape", "out/epoch2.pt", *CODE, "--plane", "pca"], "at least 3"),
        (["landscape", "out", *CODE, "--set", "width=3"], "must start with model."),
        (["landscape", "out", *CODE, "--set", "model.width=3"], "model.width"),
        (["landscape", "out", *CODE, "--devices", "0"], "--devices must be"),
        (["diagnose", "out", *CODE, "--samples", "0"], "samples must be"),
        (["diagnose", "out", *CODE[2:], "--model", "support.jobs:digit_net"], "epoch10.pt has"),
        (["report", "lost"], "no folder runs"),
    ],
)
def test_a_mistake_gets_one_line(here, losses, arguments, message):
    error = here(*arguments, code=1).err
    assert message in error
    assert error.count("\n") == 1


def test_a_failure_in_the_users_code_keeps_its_traceback(here, losses):
    arguments = "landscape", "out", *CODE, *LOSS, "--set", "data.batch_size=-1"
    assert "jobs.py" in here(*arguments, code=1).err
