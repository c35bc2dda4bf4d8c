"""Stores, ranks, exports and figures of landscapes and lines."""

import csv
import dataclasses
import os
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.jobs import Stop, loss, mlp, samples
from support.landscapes import conv_net, images, walk
from support.ranks import on_ranks
from torch import nn

import thalweg as tw
from thalweg.core.units import format_seconds
from thalweg.diagnostics.landscape import evaluator, progress
from thalweg.diagnostics.landscape.cache import PointCache
from thalweg.diagnostics.landscape.point_results import PointResult

DATA = [samples()]


@pytest.fixture
def evaluated(monkeypatch):
    """What is measured, with a stop once there are `evaluated.limit` requests."""

    class Requests(list):
        limit = None

    seen, evaluate = Requests(), evaluator.PointEvaluator.evaluate

    def counted(self, requests):
        if len(seen) == seen.limit:
            raise Stop
        seen.extend(requests)
        return evaluate(self, requests)

    monkeypatch.setattr(evaluator.PointEvaluator, "evaluate", counted)
    return seen


def test_an_interrupted_landscape_continues_and_a_stored_one_is_not_computed(evaluated):
    model = nn.Sequential(nn.Linear(6, 96), nn.Tanh(), nn.Linear(96, 192), nn.Linear(192, 3))
    options = {"data": DATA, "along": walk(model), "size": 15}
    unbroken = tw.landscape(model, loss, **options)
    needed, evaluated[:], evaluated.limit = list(evaluated), [], 30
    with pytest.raises(Stop):
        tw.landscape(model, loss, store="store", **options)
    (cache,) = Path("store").iterdir()
    os.truncate(cache, cache.stat().st_size - 5)  # as a kill would leave it
    evaluated.limit = None
    for _ in range(2):
        found = tw.landscape(model, loss, store="store", **options)
        assert evaluated == needed[:30] + needed[29:]
        np.testing.assert_array_equal(found.loss, unbroken.loss)
        cache.unlink(missing_ok=True)


def test_a_store_notices_each_change_of_its_inputs(evaluated):
    model = mlp()
    files = [Path(f"{number}.pt") for number in range(4)]
    for file, state in zip(files, walk(model), strict=True):
        torch.save(state, file)

    def measured(call=tw.landscape, model=model, loss=loss, data=DATA, **options):
        evaluated.clear()
        call(model, loss, data, store="store", **{"size": 3} | options)
        return len(evaluated)

    assert (measured(), measured(), measured(size=5)) == (9, 0, 16)
    changes = {
        "model": mlp(),
        "loss": "softmax_cross_entropy",
        "data": [samples(seed=1)],
        "seed": 1,
    }
    assert all(measured(**{name: value}) == 9 for name, value in changes.items())
    assert (measured(tw.line), measured(tw.line)) == (24, 0)
    assert measured(along=files) > measured(along=files, model=mlp()) == 0
    torch.save(mlp().state_dict(), files[0])
    assert measured(along=files)


@pytest.mark.parametrize("change", ["freeze", "hook"])
def test_a_store_notices_what_is_not_in_the_weights(change, tmp_path, request):
    model, options = mlp(), {"data": DATA, "size": 3}
    stale = tw.landscape(model, loss, store=tmp_path, **options)
    if change == "freeze":
        model[0].requires_grad_(False)
    else:
        hook = nn.modules.module.register_module_forward_hook(lambda _, __, out: 2 * out)
        request.addfinalizer(hook.remove)
    stored, fresh = (tw.landscape(model, loss, store=s, **options) for s in (tmp_path, None))
    np.testing.assert_array_equal(stored.loss, fresh.loss)
    assert not np.allclose(stale.loss, fresh.loss)


@given(st.floats(), st.lists(st.floats(width=32), min_size=1), st.text(), st.binary())
def test_the_point_cache_keeps_every_bit_and_passes_over_damage(
    tmp_path_factory, value, outputs, name, junk
):
    path = tmp_path_factory.mktemp("cache") / "points"
    path.write_bytes(junk)
    result = PointResult({name: 0.1, "loss": value}, *[np.array(outputs, np.float32)] * 2)
    PointCache(path).add({"here": result})
    np.testing.assert_equal(PointCache(path).results, {"here": result})


def test_ranks_share_the_points_and_give_the_same_result():
    model = conv_net()
    along = [walk(model), tw.planes.Random()]

    def measure():
        count, evaluate = [], evaluator.PointEvaluator.evaluate
        evaluator.PointEvaluator.evaluate = lambda self, requests: (
            count.extend(requests) or evaluate(self, requests)
        )
        try:
            planes = tw.landscapes(model, loss, images(), along=along, size=13, store="store")
        finally:
            evaluator.PointEvaluator.evaluate = evaluate
        return [(plane.loss, plane.path_loss, plane.measured) for plane in planes], len(count)

    shared = on_ranks(2, measure)
    Path("store").rename("theirs")
    alone, total = measure()
    for found, count in shared:
        np.testing.assert_equal(found, alone)
        assert total / 3 < count < 2 * total / 3


def test_rank_0_alone_finds_the_plane_of_the_hessian():
    model = mlp()

    def measure():
        with mock.patch.object(torch.autograd, "grad", wraps=torch.autograd.grad) as grad:
            found = tw.landscape(model, loss, DATA, along=tw.planes.Hessian(), size=3)
        return found.loss, grad.called

    alone, _ = measure()
    np.testing.assert_equal(on_ranks(2, measure), [(alone, True), (alone, False)])


def test_devices_starts_the_ranks():
    model = mlp()
    one, two = (tw.line(model, loss, DATA, directions=2, size=5, devices=n) for n in (None, 2))
    np.testing.assert_array_equal(one.losses, two.losses)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak of memory from /proc")
def test_memory_does_not_grow_with_the_snapshots(script):
    source = """
import ctypes, re, torch, thalweg as tw
from pathlib import Path
ctypes.CDLL(None).mallopt(-3, 2**17)  # M_MMAP_THRESHOLD, or freed blocks would stay at random
model, data = torch.nn.Linear(1024, 1024), [(torch.ones(1, 1024),) * 2]
files = [f"{number}.pt" for number in range(40)]
for file in files:
    model.reset_parameters()
    torch.save(model.state_dict(), file)
for along in (files[:4], files):
    tw.landscape(model, "l2_loss", data, along=along, size=3)
    print(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1])
"""
    few, many = map(int, script(source).run().out.split())
    assert many - few < 10 * 4096  # kB, of the 36 × 4096 that were added


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_is_shown_unless_switched_off(terminal, monkeypatch, capsys):
    monkeypatch.setattr(progress, "_LINE_SECONDS", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    monkeypatch.setenv("TERM", "xterm")
    for shown in (True, False):
        tw.landscape(mlp(), loss, DATA, size=3, progress=shown)
        assert ("9 of at most 10 points" in capsys.readouterr().err) == shown


def test_long_work_says_early_how_long_it_will_take(evaluated, monkeypatch, capsys):
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: 2.0 * len(evaluated)))
    tw.line(mlp(), loss, DATA, directions=1, size=12)
    assert (
        capsys.readouterr().err
        == f"thalweg: Line 1 of 1 will take about {format_seconds(20)} more.\n"
    )
    tw.landscape(mlp(), loss, DATA, size=12)
    first = capsys.readouterr().err.splitlines()[0]
    assert first.endswith(f"if the surface is smooth, and at most {format_seconds(2 * 143)}.")


@pytest.fixture
def plane():
    model = mlp()
    found = tw.landscape(model, loss, DATA, along=walk(model), size=(5, 4))
    found.loss[0, 1] = np.nan
    awkward = dict.fromkeys(["=1+1", "x", "file", "a b;@c"], found.metrics["accuracy"])
    return dataclasses.replace(found, metrics=awkward)


def test_export_to_numpy(plane):
    with np.load(plane.export("plane.npz"), allow_pickle=False) as arrays:
        for name in ("x", "y", "loss", "measured", "path", "path_loss", "centre_loss"):
            np.testing.assert_array_equal(arrays[name], getattr(plane, name))
        np.testing.assert_array_equal(arrays["metric_x"], plane.metrics["x"])


def test_a_table_with_a_name_beyond_ascii_is_marked_as_utf_8_for_excel(plane):
    named = dataclasses.replace(plane, metrics={"précision": plane.loss})
    assert named.export("plane.csv").read_bytes().startswith("\ufeffx,y,".encode())


def test_export_to_a_table_whose_names_stay_text(plane):
    with plane.export("plane.csv").open(newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["x", "y", "loss", "measured", "'=1+1", "metric_x", "file", "a b;'@c"]
    table = np.array(rows, float).reshape(4, 5, -1)
    np.testing.assert_equal(
        [table[0, :, 0], table[:, 0, 1], table[..., 2]], [plane.x, plane.y, plane.loss]
    )
    with pytest.raises(ValueError, match=r"'\.csv', '\.npz', '\.vtk'"):
        plane.export("plane.xlsx")


def test_export_to_paraview(plane):
    import meshio

    mesh = meshio.read(plane.export("plane.vtk"))
    np.testing.assert_array_equal(mesh.points[7], [plane.x[2], plane.y[1], 0])
    np.testing.assert_array_equal(mesh.point_data["loss"].reshape(4, 5), plane.loss)
    assert (len(mesh.cells_dict["quad"]), len(mesh.point_data)) == (12, 6)


def test_figures(plane):
    axes = plane.plot(log=True, measured=True).axes[0]
    assert len(axes.collections[-1].get_offsets()) == plane.measured.sum()
    assert plane.plot(metric="=1+1").axes[1].get_ylabel() == "=1+1"
    figure = plane.plot(surface=True, log=True, measured=True)
    figure.savefig("surface.png")
    np.testing.assert_array_equal(figure.axes[0].lines[0].get_data_3d()[0], plane.path[:, 0])
    with pytest.raises(ValueError, match="Unknown metric 'acc'"):
        plane.plot(metric="acc")
    with pytest.raises(ValueError, match="projection='3d'"):
        plane.plot(ax=axes, surface=True)


@pytest.mark.parametrize("between", [None, (mlp(), mlp())])
def test_a_line_saves_exports_and_plots(between):
    found = tw.line(mlp(), loss, DATA, between=between, size=5)
    loaded = tw.Line.load(found.save("line.safetensors"))
    np.testing.assert_equal(vars(loaded), vars(found))
    np.testing.assert_array_equal(np.load(loaded.export("line.npz"))["loss"], found.losses)
    np.testing.assert_array_equal(loaded.plot().axes[0].lines[0].get_ydata(), found.loss)
    with pytest.raises(ValueError, match="is not a landscape"):
        tw.Landscape.load("line.safetensors")
