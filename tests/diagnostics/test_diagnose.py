import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support.jobs import Stop, fit, loader, loss, mlp, only_run, stop_at
from support.ranks import on_ranks, rank

import thalweg as tw
from thalweg.diagnostics.store import DiagnosticsStore

PLANES = ["pca", "random"]


@pytest.fixture
def measured(capsys):
    """Diagnose, and return the titles of the parts that had to be measured."""

    def call(run, data=None, loss=loss, **options):
        cheap = {"size": 3, "spectrum_samples": 4}
        capsys.readouterr()
        tw.diagnose(run, loss, loader() if data is None else data, **cheap | options)
        lines = capsys.readouterr().err.splitlines()
        return [line.split(": ")[1].removeprefix("The ") for line in lines if ": measured" in line]

    return call


def test_every_part_is_of_the_runs_own_weights_and_is_stored():
    val = loader(seed=1)
    run = fit(val=val)
    sharpness = tw.sharpness(run.model, loss, val).eigenvalues[0]
    torch.nn.init.zeros_(run.model[0].weight)
    found, stored = tw.diagnose(run, loss, val, size=5), DiagnosticsStore(run.path)

    assert list(found) == [*PLANES, "spectrum", "embedding"]
    assert [plane.kind for plane in stored.landscapes().values()] == PLANES
    for name, plane in stored.landscapes().items():
        assert plane.centre_loss == pytest.approx(run.summary["val/loss"])
        np.testing.assert_array_equal(plane.loss, found[name].loss)
    assert stored.spectrum().top[0] == pytest.approx(sharpness, 1e-3)
    assert stored.embedding().labels.tolist() == val.dataset.tensors[1].tolist()
    assert (stored.notes(), stored.step("spectrum")) == ({}, 10)
    assert not run.model[0].weight.any()


def test_a_part_is_reused_until_its_own_inputs_change(measured):
    run, parts = fit(), ["pca", "spectrum"]
    both = ["PCA plane", "Hessian's spectrum"]
    assert measured(run, parts=parts) == both
    assert measured(tw.Run.open(run.path, mlp), parts=parts) == []
    assert measured(run, parts=parts, size=4) == both[:1]
    assert measured(run, parts=parts, size=4, spectrum_samples=9) == both[1:]
    assert DiagnosticsStore(run.path).spectrum().samples == 9
    assert measured(run, loader(seed=1), parts=parts) == both
    assert measured(run, loader(seed=1), "softmax_cross_entropy", parts=parts) == both
    run.model[0].requires_grad_(False)
    assert measured(run, loader(seed=1), "softmax_cross_entropy", parts=parts) == both


def test_a_run_that_was_trained_further_is_measured_again(measured):
    run = fit()
    assert measured(run, parts="random") == ["random plane"]
    longer = fit(recipe=tw.Recipe(epochs=3, lr=0.05), resume=run.id)
    assert measured(longer, parts="random") == ["random plane"]
    assert DiagnosticsStore(longer.path).step("landscape", "random") == 15


def test_the_path_outlives_the_snapshots(measured):
    measured(run := fit(), parts="pca")
    shutil.rmtree(run.path / "snapshots")
    assert measured(run, parts="pca") == []
    assert measured(run, parts="pca", size=4) == []
    assert list(DiagnosticsStore(run.path).landscapes()) == ["pca"]


def test_a_damaged_part_is_noted_and_then_measured_again(measured):
    measured(run := fit(), parts=PLANES)
    stored = DiagnosticsStore(run.path)
    stored.path("landscape", "pca").write_bytes(b"damaged")
    assert list(stored.landscapes()) == ["random"]
    assert "cannot be read" in stored.notes()["landscape", "pca"]
    assert measured(run, parts=PLANES) == ["PCA plane"]


def test_an_index_from_a_later_release_is_not_overwritten(measured):
    measured(run := fit(), parts="random")
    (run.path / "diagnostics" / "index.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(ValueError, match="has format 2"):
        measured(run, parts="random")


def test_a_part_that_does_not_apply_leaves_a_note_and_the_rest_goes_on(capsys):
    def hinge(model, batch):
        return torch.nn.functional.multi_margin_loss(model(batch[0]), batch[1])

    run = fit(snapshots=0)
    found = tw.diagnose(run, hinge, loader(), size=3, parts=["pca", "line", "spectrum", "random"])
    notes = DiagnosticsStore(run.path).notes()
    assert list(found) == ["random"]
    assert "at least 3 snapshots" in notes["landscape", "pca"]
    assert "first snapshot" in notes["line", "line"]
    assert "differentiate this loss twice" in notes["spectrum", ""]
    assert capsys.readouterr().err.count("is left out") == 3

    tw.diagnose(run, loss, loader(), parts="spectrum")
    assert ("spectrum", "") not in DiagnosticsStore(run.path).notes()


def test_a_loss_that_is_never_finite_fails_no_part():
    def diverged(model, batch):
        return F.cross_entropy(model(batch[0] * math.inf), batch[1])

    found = tw.diagnose(
        fit(), diverged, loader(), size=3, parts=["random", "hessian", "spectrum", "embedding"]
    )
    assert list(found) == ["random"]
    assert np.isnan(found["random"].loss).all()


def test_a_layer_that_is_registered_twice_is_embedded_under_either_name():
    def twice():
        activation = torch.nn.Tanh()
        return torch.nn.Sequential(activation, torch.nn.Linear(6, 3), activation)

    found = tw.diagnose(fit(twice), loss, loader(), parts="embedding", layer="2")
    assert found["embedding"].source == "output of layer 2"


def test_a_failed_run_can_be_diagnosed():
    with pytest.raises(Stop):
        fit(checkpoint_every=4, hooks=[stop_at(7)])
    found = tw.diagnose(tw.Run.open(only_run().path, mlp), loss, loader(), size=3, parts="pca")
    assert found["pca"].path_steps.tolist() == list(range(7))


def test_further_planes_and_lines_are_stored_under_their_names():
    run, other = fit(val=loader()), fit(recipe=tw.Recipe(epochs=2, seed=1), val=loader())
    planes = {"../Early <b>": tw.planes.PCA(run, steps=(0, 4))}
    lines = {"to the other": (run, other), "around": None}
    tw.diagnose(run, loss, loader(), size=3, parts=["line", "hessian"], planes=planes, lines=lines)

    stored = DiagnosticsStore(run.path)
    assert stored.landscapes()["../Early <b>"].path_steps.tolist() == [0, 1, 2, 3, 4]
    assert stored.landscapes()["hessian"].kind == "hessian"
    ends = [run.summary["val/loss"], other.summary["val/loss"]]
    assert stored.lines()["to the other"].loss[[0, -1]] == pytest.approx(ends)
    assert stored.lines()["line"].loss[-1] == pytest.approx(ends[0])
    assert stored.lines()["around"].kind == "random"


def test_further_planes_and_lines_leave_no_points_and_are_reused_until_they_change(measured):
    run = fit()
    torch.save(mlp().state_dict(), "other.pt")

    def again(last=4):
        planes = {"early": tw.planes.PCA(run, steps=(0, last))}
        lines = {"across": (run, "other.pt"), "around": None}
        titles = measured(run, parts=[], planes=planes, lines=lines)
        assert not list(run.path.glob("diagnostics/points/*"))
        return titles

    assert again() == ["plane 'early'", "line 'across'", "line 'around'"]
    assert again() == []
    torch.save(mlp().state_dict(), "other.pt")
    assert again() == ["line 'across'"]
    assert again(last=5) == ["plane 'early'"]
    shutil.rmtree(run.path / "snapshots")
    assert again(last=5) == []
    assert list(DiagnosticsStore(run.path).landscapes()) == ["early"]


@given(st.lists(st.text(min_size=1), min_size=2, max_size=2, unique=True))
def test_any_two_names_get_two_files_within_the_folder(names):
    stored = DiagnosticsStore(Path("run"))
    paths = [stored.path("line", name) for name in (*names, f"{names[0]}A", f"{names[0]}a")]
    assert {path.parent for path in paths} == {stored.folder}
    assert paths[0] != paths[1]
    assert paths[2].name.lower() != paths[3].name.lower()


def counted(model, batch):
    with open("calls", "a") as calls:  # noqa: PTH123
        calls.write(".")
    if Path("calls").stat().st_size > 40 and Path("stop").exists():
        raise KeyboardInterrupt
    return F.cross_entropy(model(batch[0]), batch[1]).item()  # which no fast path can replay


def test_an_interrupted_landscape_continues():
    def calls(run):
        Path("calls").unlink(missing_ok=True)
        found = tw.diagnose(run, counted, loader(8), size=9, tolerance=0, parts="random")
        return Path("calls").stat().st_size, found["random"].loss

    (whole, expected), run = calls(fit(root="unbroken")), fit()
    Path("stop").touch()
    with pytest.raises(KeyboardInterrupt):
        calls(run)
    Path("stop").unlink()
    rest, found = calls(run)
    assert rest < whole - 20
    np.testing.assert_array_equal(found, expected)
    assert not list(run.path.glob("diagnostics/points/*"))


def test_every_rank_gets_the_results_and_the_first_alone_stores_them(capsys):
    def results(run):
        parts = ["pca", "spectrum", "embedding"]
        found = tw.diagnose(run, loss, loader(), size=5, parts=parts, spectrum_samples=4)
        return [found["pca"].loss, found["spectrum"].top, found["embedding"].points]

    def twice():
        if rank():
            DiagnosticsStore.put = None
        return [results(tw.Run.open(path, mlp)) for _ in range(2)]

    path, expected = fit().path, results(fit(root="alone"))
    capsys.readouterr()
    np.testing.assert_equal(on_ranks(2, twice), [[expected] * 2] * 2)
    assert capsys.readouterr().err.count(": measured") == 3
    np.testing.assert_array_equal(DiagnosticsStore(path).landscapes()["pca"].loss, expected[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"parts": ["spectra"]}, "Did you mean 'spectrum'"),
        ({"parts": []}, "nothing to measure"),
        ({"planes": [None]}, "planes must be a dict"),
        ({"planes": {"a": None}, "lines": {"a": None}}, "'a', which is taken"),
        ({"layer": "7"}, "Unknown layer '7'"),
        ({"layer": "1", "parts": ["pca"]}, "is for the embedding"),
        ({"size": 2}, "size"),
        ({"spectrum_samples": 0}, "spectrum_samples"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_stored(options, message):
    run = fit()
    with pytest.raises((TypeError, ValueError), match=message):
        tw.diagnose(run, loss, loader(), **options)
    assert not (run.path / "diagnostics").exists()
