"""Each kind of plane and line, against closed forms and hand-written loops."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support.jobs import assert_same_bits, fit, loader, loss, mlp, samples
from support.landscapes import by_hand, conv_net, images, means_at, walk
from torch import nn

import thalweg as tw
from thalweg.planes import PCA, Directions, Hessian, Random, Shared, Through

DATA = [samples()]


def flat(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors.values()]).double()


def test_intervals_of_steps_and_epochs_in_one_call():
    run = fit()  # two epochs of five steps
    along = {"early": PCA(run, steps=(1, 4)), "late": PCA(run.path, epochs=(2, 2)), "all": run.path}
    found = tw.landscapes(mlp(), loss, DATA, along=along, size=3)
    assert [plane.title for plane in found.values()] == ["steps 1 to 4", "epochs 2 to 2", ""]
    for name, steps in {"early": range(1, 5), "late": range(5, 11), "all": range(11)}.items():
        listed = tw.landscape(mlp(), loss, DATA, along=[run.snapshots[s] for s in steps], size=3)
        assert found[name].path_steps.tolist() == list(steps)
        np.testing.assert_array_equal(found[name].loss, listed.loss)
    with pytest.raises(tw.planes.NoPlaneError, match="has 2 in steps 3 to 4"):
        tw.landscape(mlp(), loss, DATA, along=PCA(run, steps=(3, 4)))
    with pytest.raises(ValueError, match="has 2 epochs"):
        tw.landscape(mlp(), loss, DATA, along=PCA(run, epochs=(3, 4)))


def test_a_folder_of_checkpoints_gives_its_steps():
    model = mlp()
    for step, state in zip((2, 10, 30, 100), walk(model), strict=True):
        torch.save(state, f"model-{step}.pt")
    found = tw.landscape(model, loss, DATA, along=".", size=3)
    assert found.path_steps.tolist() == [2, 10, 30, 100]


def test_a_state_dict_may_be_the_models_own():
    model = conv_net()
    states = walk(model)
    paths = states, [*states[:-1], model.state_dict()]
    copied, live = (tw.landscape(model, loss, images(), along=path, size=3) for path in paths)
    np.testing.assert_array_equal(live.loss, copied.loss)
    true = [means_at(model, loss, images(), state)["loss"] for state in states]
    np.testing.assert_allclose(live.path_loss, true, rtol=1e-5)


def test_runs_share_the_principal_axes_of_all_their_snapshots():
    runs = [fit(recipe=tw.Recipe(steps=steps, lr=0.05, seed=steps)) for steps in (3, 4)]
    found = tw.landscape(mlp(), loss, DATA, along=Shared(runs), size=3)
    states = [load_file(file) for run in runs for file in run.snapshots.values()]
    rows = torch.stack([flat({n: state[n] for n in found.directions[0]}) for state in states])
    axes = torch.linalg.svd(rows - rows.mean(0), full_matrices=False).Vh[:2]
    np.testing.assert_allclose(abs(found.path), ((rows - rows[-1]) @ axes.T).abs(), atol=1e-5)
    steps = {name: found.path_steps[rows].tolist() for name, rows in found.paths().items()}
    assert steps == {run.id: list(run.snapshots) for run in runs}


def test_the_hessian_plane_of_a_quadratic_is_its_closed_form():
    model, curvatures = nn.Linear(4, 1).double(), torch.tensor([1.0, 7.0, 3.0, 0.5]).double()
    nn.init.zeros_(model.weight)
    model.bias.requires_grad_(False)

    def bowl(model, batch):
        return (curvatures * model.weight**2).sum() / 2

    found = tw.landscape(model, bowl, DATA, along=Hessian(), size=5, span=((-1, 2), (0, 1)))
    assert (found.x[[0, -1]].tolist(), found.y[[0, -1]].tolist()) == ([-1, 2], [0, 1])
    np.testing.assert_allclose(found.eigenvalues, [7, 3])
    np.testing.assert_allclose(
        found.loss, 3.5 * found.x**2 + 1.5 * found.y[:, None] ** 2, atol=1e-6
    )
    assert found.centre_loss == 0


def test_three_models_lie_on_their_plane_and_show_their_own_losses():
    three, model = [conv_net() for _ in range(3)], conv_net()
    torch.save(three[2].state_dict(), "third.pt")
    along = Through(three[0], three[1].state_dict(), "third.pt")
    found = tw.landscape(model, loss, images(), along=along, size=3)
    origin = flat(dict(three[0].named_parameters()))
    axes = torch.stack([flat(direction) for direction in found.directions])
    for one, place in zip(three, torch.from_numpy(found.path), strict=True):
        expected = flat(dict(one.named_parameters()))
        torch.testing.assert_close(origin + place @ axes, expected, atol=1e-5, rtol=0)
    assert np.sign(found.path)[[0, 1, 2], [0, 1, 1]].tolist() == [0, 0, 1]
    assert found.batch_norm == "blend"
    own = [means_at(one, loss, images(), {})["loss"] for one in three]
    np.testing.assert_allclose([found.path_plane_loss, found.path_loss], [own, own], rtol=1e-4)
    frozen = tw.landscape(model, loss, images(), along=along, size=3, batch_norm="frozen")
    np.testing.assert_allclose(
        frozen.loss, by_hand(three[0], loss, images(), frozen)["loss"], rtol=1e-4
    )


def test_recomputed_statistics_are_those_of_torchs_update_bn():
    model, batches = conv_net(), images()[:2]
    del model[5]  # the dropout, which update_bn would wake
    before = copy.deepcopy(model.state_dict())
    found = tw.landscape(model, loss, batches, size=3, batch_norm="recompute")
    expected = by_hand(
        model, loss, batches, found, lambda twin: torch.optim.swa_utils.update_bn(batches, twin)
    )
    np.testing.assert_allclose(found.loss, expected["loss"], rtol=1e-5)
    assert_same_bits(model, before)
    assert (model[1].momentum, found.batch_norm) == (0.1, "recompute")


def test_own_directions_are_used_as_they_are():
    model, u = mlp(), {"2.bias": np.array([2.0, 0, 0])}
    found = tw.landscape(
        model, loss, DATA, along=Directions(u, {"0.weight": model[0].weight}), size=3
    )
    assert found.directions[0]["2.bias"].tolist() == [2, 0, 0]
    np.testing.assert_allclose(found.loss, by_hand(model, loss, DATA, found)["loss"], rtol=1e-5)


@pytest.mark.parametrize("at_once", [None, 4])
def test_a_line_blends_weights_and_statistics(at_once):
    first, second = conv_net(), conv_net()
    found = tw.line(
        first,
        loss,
        images(),
        between=(first, second),
        size=5,
        span=(-0.5, 1.5),
        points_at_once=at_once,
    )

    def blend(t):
        pairs = zip(first.state_dict().items(), second.state_dict().values(), strict=True)
        return {n: a ** (1 - t) * b**t if "var" in n else a + t * (b - a) for (n, a), b in pairs}

    expected = [means_at(first, loss, images(), blend(t))["loss"] for t in found.x]
    np.testing.assert_allclose(found.loss, expected, rtol=1e-5)


def test_the_barrier_of_a_tilted_double_well():
    ends = [{"w": np.array(w)} for w in (-1.0, 1.0)]
    found = tw.line(ends[0], lambda p: 3 * (p["w"] ** 2 - 1) ** 2 + p["w"], between=ends, size=9)
    assert found.barrier == pytest.approx(3)


def test_a_line_that_does_not_pass_between_its_models_has_no_barrier():
    model = mlp()
    found = tw.line(model, loss, DATA, between=(model, mlp()), span=(1, 2), size=3)
    assert np.isnan(found.barrier)


def test_random_lines_are_the_axes_of_the_random_plane_and_have_a_spread():
    model = mlp()
    found = tw.line(model, loss, DATA, directions=3, size=5)
    plane = tw.landscape(model, loss, DATA, size=5)
    np.testing.assert_allclose(found.losses[:2], [plane.loss[2], plane.loss[:, 2]], rtol=1e-6)
    np.testing.assert_allclose(found.metrics["accuracy"][0], plane.metrics["accuracy"][2])
    assert found.spread[2] < 1e-6 < found.spread[0] == np.std(found.losses[:, 0])
    assert (found.losses.shape, found.barrier) == ((3, 5), None)


def test_a_function_of_nested_arrays():
    weights = {"layers": [{"kernel": np.arange(6.0).reshape(2, 3)}], "training": np.ones(2)}
    before = copy.deepcopy(weights)

    def objective(arrays, batch):
        return float(np.square(batch @ arrays["layers"][0]["kernel"]).mean())

    batches = [np.ones((1, 2)), np.eye(2)]
    found = tw.landscape(weights, objective, batches, along=Random(output_axis=-1), size=3)
    kernel, u = before["layers"][0]["kernel"], found.directions[0]["layers.0.kernel"].numpy()
    np.testing.assert_allclose(np.linalg.norm(u, axis=0), np.linalg.norm(kernel, axis=0))
    assert found.loss[1, 2] == pytest.approx(np.square(np.vstack(batches) @ (kernel + u)).mean())
    np.testing.assert_equal(weights, before)


def test_an_array_that_is_named_like_a_buffer_moves_like_the_rest():
    path = [{"bn": {"running_var": row}} for row in np.random.default_rng(0).random((3, 4))]
    found = tw.landscape(path[-1], lambda a: a["bn"]["running_var"].sum(), along=path, size=3)
    np.testing.assert_allclose(found.path_plane_loss, found.path_loss)


@pytest.mark.slow
def test_the_jax_example():
    example = Path(__file__).parents[2] / "examples" / "jax_landscape.py"
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    done = subprocess.run(
        [sys.executable, example], capture_output=True, text=True, env=environment
    )
    assert done.returncode == 0, done.stderr
    *planes, final = done.stdout.splitlines()
    centre = f"loss {final.split()[-1][:-1]} at the centre"
    assert [centre in plane for plane in planes] == [True, True]
    assert Path("jax-pca.png").is_file()


A, B = mlp(), mlp()


@pytest.mark.parametrize(
    ("call", "options", "message"),
    [
        (tw.landscape, {"span": (1, -1)}, "span must be"),
        (tw.landscape, {"span": float("inf")}, "span must be"),
        (tw.landscape, {"size": (3, 257)}, "from 3 to 256, got 257"),
        (tw.landscape, {"precision": "fp16"}, "Unknown precision"),
        (tw.landscape, {"batch_norm": "blend"}, "passes through given models"),
        (tw.landscape, {"fast": False, "points_at_once": 2}, "needs fast=True"),
        (tw.landscape, {"store": __file__}, "must name a folder"),
        (tw.landscape, {"along": Random(output_axis=-1)}, "is for a dict of arrays"),
        (tw.landscape, {"along": Through(A, B, A)}, "3 models lie on one line"),
        (tw.landscape, {"along": PCA([A, B, A], epochs=(1, 2))}, "Only a run knows its epochs"),
        (tw.landscape, {"along": Directions({"0.bais": 1}, {})}, "Did you mean '0.bias'"),
        (tw.landscape, {"along": Directions({"0.bias": [1]}, {})}, r"shape \(1,\).*\(12,\)"),
        (tw.landscape, {"along": Directions({}, {})}, "u is 0 everywhere"),
        (tw.landscapes, {"along": [None], "sise": 3}, "Did you mean 'size'"),
        (tw.line, {"between": (A, B), "directions": 2}, "are for random lines"),
        (tw.line, {"span": ((0, 1), (0, 1))}, "span must be"),
    ],
)
def test_bad_input(call, options, message):
    with pytest.raises(ValueError, match=message):
        call(mlp(), loss, loader(), **options)
