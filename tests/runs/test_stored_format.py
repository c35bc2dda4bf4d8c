"""Runs that a released Thalweg wrote, which every later one must find, open and resume."""

import pickle
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support import family_job, frozen_job, reading_job, stateful_job
from support.ranks import on_ranks
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import thalweg as tw
from thalweg.core.fingerprint import fingerprint
from thalweg.diagnostics.store import DiagnosticsStore
from thalweg.runs.explanations import StoredExplanation, read_explanations
from thalweg.runs.maintenance import damage
from thalweg.runs.stored_checks import StoredChecks

STORED = Path(__file__).parents[1] / "stored" / "format-1"
X = (torch.arange(48) * 7 % 16).reshape(12, 4) / 8 - 1
TRAIN = DataLoader(TensorDataset(X, X[:, :2].argmax(1)), 4, shuffle=True)
LOSS = "softmax_cross_entropy"


def net():
    """Has weights that are exact on any machine, and no code that depends on Python's version."""
    model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Dropout(0.25), nn.Linear(3, 2))
    for parameter in model.parameters():
        parameter.data.view(-1).copy_((torch.arange(parameter.numel()) * 3 % 7 - 2) / 8)
    return model


def fit(name, model=net, **options):
    recipe = tw.Recipe(epochs=3, lr=0.1, schedule="warmup_cosine", clip=1.0)
    job = {"val": TRAIN, "config": {"note": "tiny"}, "devices": ["cpu"], "snapshots": 4}
    return tw.fit(model, LOSS, TRAIN, recipe, name=name, **job, **options)


@pytest.fixture
def finished():
    shutil.copytree(STORED, "runs")
    return tw.Run.open(next(Path("runs").glob("finished-*")), net)


def test_the_finished_run_opens_whole_and_is_skipped(finished):
    assert (finished.status, finished.config) == ("finished", {"note": "tiny"})
    assert finished.history["step"].tolist() == list(range(1, 10))
    assert list(finished.snapshots) == [0, 3, 6, 9]
    assert tw.evaluate(finished.model, LOSS, TRAIN)["loss"] == pytest.approx(
        finished.summary["val/loss"]
    )
    plane = tw.Landscape.load(finished.path / "diagnostics" / "landscape-pca.safetensors")
    fresh = tw.landscape(finished.model, LOSS, TRAIN, along=finished, size=3)
    np.testing.assert_allclose(plane.loss, fresh.loss, rtol=1e-4)
    assert tw.report(finished).read_text().count("<figcaption>Contour map") == 2
    again = fit("finished")
    assert (again.id, again.steps_trained) == (finished.id, 0)


def test_the_killed_run_resumes_to_the_finished_ones_result(finished):
    assert tw.Run.open(next(Path("runs").glob("killed-*"))).status == "interrupted"
    run = fit("killed")
    assert run.steps_trained == 5
    # To rounding, as this may be another CPU. A bias before BatchNorm follows nothing else.
    np.testing.assert_allclose(run.history["train/loss"], finished.history["train/loss"], rtol=1e-4)
    torch.testing.assert_close(run.model[3].weight, finished.model[3].weight, rtol=0, atol=1e-4)


def test_its_steps_replay_and_are_checked_by_their_losses(finished):
    # Unchecked, and to rounding, as this may be another CPU.
    made = tw.replay(finished, net, LOSS, TRAIN, step=6, exact=False)
    assert made.result.loss == pytest.approx(finished.history["train/loss"][5], rel=1e-4)
    with pytest.raises(tw.ReplayError, match="step 1 is the first that differs: its loss"):
        tw.replay(finished, net, LOSS, DataLoader(TRAIN.dataset, 4), step=6)


def test_it_forks_at_its_checkpoint_and_is_compared_by_its_history(finished):
    killed = tw.Run.open(next(Path("runs").glob("killed-*")))
    fork = fit("fork", fork=(killed, 4))

    assert (fork.steps_trained, tw.first_difference(killed, finished)) == (5, None)
    np.testing.assert_allclose(fork.history["train/loss"], finished.history["train/loss"], 1e-4)


@pytest.mark.parametrize(("name", "steps"), [("finished", 0), ("killed", 5)])
def test_a_run_without_evidence_is_used_with_a_warning_of_what_it_lacks(finished, name, steps):
    model = net()
    with pytest.warns(UserWarning, match="did not record hooks that can change the job.*--fresh"):
        run = fit(name, model, hooks=[lambda result: model[0].weight.data.clamp_(-9, 9)])
    assert run.steps_trained == steps


def test_a_killed_run_resumes_with_every_kind_of_state():
    shutil.copytree(STORED.with_name("format-1-all-state"), "runs")
    (path,) = Path("runs").iterdir()
    # The job has code of its own, so under another Python's bytecode its run must be named.
    run = stateful_job.fit(resume=sys.version_info[:2] == (3, 11) or path)
    assert (run.id, run.steps_trained) == (path.name, 10)

    # Steps 18 to 27, as the release made them in an unbroken run. Patience ends it there.
    resumed = {name: column[17:] for name, column in run.history.items()}
    assert resumed["step"][resumed["skipped"]].tolist() == [20, 23]
    assert resumed["loss_scale"].tolist() == [2**10] * 2 + [2**20] + [2**10] * 7
    assert resumed["rolled_back_to"][resumed["step"] == 23] == 13
    assert resumed["train/batches"].tolist() == [17, 18, 19, 19, 20, 21, 21, 22, 23, 24]
    assert resumed["val/loss"][-1] == pytest.approx(26.898, rel=2e-3)
    assert run.model[1].num_batches_tracked == 2  # the best weights are those of the first epoch

    # To the rounding of float16, as this may be another CPU.
    unbroken = stateful_job.fit(root="unbroken")
    np.testing.assert_allclose(run.history["lr"], unbroken.history["lr"], rtol=1e-12)
    for name in ("train/loss", "grad_norm", "val/loss"):
        np.testing.assert_allclose(run.history[name], unbroken.history[name], rtol=1e-2)
    torch.testing.assert_close(
        run.model.state_dict(), unbroken.model.state_dict(), rtol=0, atol=2e-3
    )


@pytest.fixture
def with_evidence():
    shutil.copytree(STORED.with_name("format-1-evidence"), "runs")
    reading_job.write_rows()
    return tw.Run.open(next(Path("runs").glob("finished-*")))


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="the job has code of its own")
class TestEvidence:
    def test_files_are_known_by_their_stored_digests(self, with_evidence, capsys):
        assert reading_job.fit("finished").id == with_evidence.id
        assert "again" not in capsys.readouterr().err
        Path("rows/7.bin").write_bytes(bytes(4))
        assert reading_job.fit("finished").steps_trained == 8

    def test_batches_are_known_by_their_stored_digests(self, with_evidence, capsys):
        Path("rows/notes.txt").touch()
        assert reading_job.fit("finished").id == with_evidence.id
        assert "Loading the batches" in capsys.readouterr().err

    def test_the_killed_run_resumes(self, with_evidence):
        run = reading_job.fit("killed")
        assert run.steps_trained == 3
        losses = run.history["train/loss"], with_evidence.history["train/loss"]
        np.testing.assert_allclose(*losses, rtol=1e-5)


@pytest.fixture
def with_base():
    shutil.copytree(STORED.with_name("format-1-base"), "runs")
    return tw.Run.open(next(Path("runs").glob("finished-*")), frozen_job.net)


class TestBase:
    def test_the_finished_run_opens_whole_and_is_skipped(self, with_base):
        initial = frozen_job.net().state_dict()
        torch.testing.assert_close(tw.load(with_base.snapshots[0]), initial, rtol=0, atol=0)
        norms = with_base.layers["2.weight"].weights.norm
        np.testing.assert_allclose(norms, [initial["2.weight"].norm()] * 3, rtol=1e-5)
        again = frozen_job.fit("finished")
        assert (again.id, again.steps_trained) == (with_base.id, 0)

    def test_the_killed_run_resumes(self, with_base):
        run = frozen_job.fit("killed")
        assert run.steps_trained == 5
        torch.testing.assert_close(run.model.state_dict(), with_base.model.state_dict())

    def test_the_finished_run_goes_on(self, with_base):
        assert frozen_job.fit("finished", epochs=4, resume=with_base).steps_trained == 3


def test_a_stored_fork_and_its_parents_explanation_open_verify_and_are_skipped():
    shutil.copytree(STORED.with_name("format-1-family"), "runs")
    parent, fork = (next(Path("runs").glob(f"{name}-*")) for name in ("parent", "fork"))

    assert (damage(parent), damage(fork)) == ([], [])
    (stored,) = read_explanations(parent, tw.Run.open(parent).history).values()
    assert (stored.step, stored.cause, stored.samples) == (8, "data", [29])
    assert tw.first_difference(parent, fork).step == 8
    assert [(run.path.name, run.steps_trained) for run in family_job.fit(stored.remedy)] == [
        (parent.name, 0),
        (fork.name, 0),
    ]


@pytest.fixture
def from_two_shards():
    shutil.copytree(STORED.with_name("format-1-ranks"), "runs")
    return tw.Run.open(next(Path("runs").glob("whole-*")), net)


def test_every_kind_of_diagnostic_opens(from_two_shards):
    run, stored = from_two_shards, DiagnosticsStore(from_two_shards.path)
    loss = tw.evaluate(run.model, LOSS, TRAIN)["loss"]
    assert stored.lines()["way"].loss[-1] == pytest.approx(loss, rel=1e-4)
    assert stored.landscapes()["pca"].centre_loss == pytest.approx(loss, rel=1e-4)
    sharpness = float(tw.sharpness(run.model, LOSS, TRAIN).eigenvalues[0])
    assert stored.spectrum().top[0] == pytest.approx(sharpness, rel=1e-2)
    assert stored.embedding().points.shape == (12, 2)
    assert run.layers["0.weight"].steps.tolist() == [1, 5, 9]
    assert tw.report(run).is_file()


def test_a_sharded_checkpoint_resumes_to_the_unbroken_runs_result(from_two_shards):
    def resume():
        run = fit("sharded", shard=True)
        return run.steps_trained, run.history["train/loss"]

    steps, losses = on_ranks(2, resume)[0]
    assert steps == 5
    np.testing.assert_allclose(losses, from_two_shards.history["train/loss"], rtol=1e-4)


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="pins the bytecode of Python 3.11")
def test_the_fingerprint_of_code_is_pinned():
    namespace = {"__name__": "__main__", "nn": nn, "GAIN": 2.0}
    source = (
        "class Net(nn.Module):\n"
        "    def forward(self, x, shift=1):\n"
        "        return [GAIN * part.relu() + shift for part in x if part.ndim in {1, 2}]"
    )
    exec(compile(source, "<cell>", "exec"), namespace)
    assert fingerprint(namespace["Net"](), "model").digest[:23] == "sha256:02e3b3e6076a33c6"


def test_settings_that_a_user_pickled_under_format_1_load():
    with (STORED.parent / "format-1-settings.pickle").open("rb") as file:
        recipe, static, dynamic, group, matmul = pickle.load(file)
    assert recipe == tw.Recipe(
        steps=3,
        precision=tw.amp.Precision("O2", "bfloat16"),
        boost=tw.boost.Boost(grad_accumulation=2),
        early_stopping=tw.EarlyStopping(patience=5),
    )
    assert (static.get_scale(), dynamic.get_scale()) == (4, 8)
    assert (group, type(matmul)) == (tw.amp.GroupScaler, tw.amp.MatMul)


def test_stored_checks_open(tmp_path):
    (tmp_path / "diagnostics").mkdir()
    shutil.copy(STORED.with_name("format-1-checks.json"), tmp_path / "diagnostics" / "checks.json")
    stored = StoredChecks.read(tmp_path)
    on_a_line, on_samples = stored.outcome
    assert (on_a_line.kind, on_a_line.location) == ("double_softmax", "train.py:9")
    assert (on_samples.kind, on_samples.samples, stored.step) == ("suspect_samples", (17,), 4)
    assert stored.previews["suspect_samples"][0].image
    assert "Samples do not mix" in stored.outcome.passed


def test_checks_and_explanations_open_with_a_file_name_that_is_not_utf_8(tmp_path):
    name = "caf\udce9.png"  # as `os.listdir` gives a name in Latin-1
    finding = tw.Finding(kind="leak", title="", evidence=name, next_step="", samples=(name,))
    checks = StoredChecks(step=1, findings=[finding], passed=[], untested={}, previews={})
    checks.save(tmp_path)
    assert StoredChecks.read(tmp_path) == checks

    lists = {"samples": [name], "layers": [], "evidence": [name], "previews": []}
    explained = StoredExplanation(
        step=1, loss="9.0", cause="data", next_step="", remedy=None, **lists
    )
    explained.save(tmp_path)
    history = {"step": np.array([1]), "train/loss": np.array([9.0])}
    assert read_explanations(tmp_path, history) == {1: explained}
