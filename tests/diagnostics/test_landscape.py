import copy
import dataclasses
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support.jobs import assert_same_bits, fit, loader, loss, mlp, noisy_net, samples
from support.landscapes import by_hand, means_at
from torch import nn
from torch.utils.data import DataLoader

import thalweg as tw


class Awkward(nn.Module):
    """Has tied weights, a layer called twice, and an operation in place on its input."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.head = nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 3)
        self.second.weight = self.first.weight

    def forward(self, x):
        return self.head(self.second(self.first(self.first(x.mul_(2)).relu_())))


@pytest.mark.parametrize("factory", [mlp, noisy_net, Awkward])
@pytest.mark.parametrize("plane", ["random", "pca"])
def test_every_point_equals_a_hand_written_loop(factory, plane):
    run = fit(factory)
    along = run if plane == "pca" else None
    found = tw.landscape(run.model, loss, loader(21), along=along, size=4, tolerance=0)
    assert (found.measured.all(), found.samples, found.error) == (True, 21, 0)
    whole = run.model, loss, [samples(21)]
    np.testing.assert_allclose(found.loss, by_hand(*whole, found)["loss"], rtol=1e-5)
    assert found.centre_loss == pytest.approx(means_at(*whole, {})["loss"])


def test_the_path_is_the_snapshots_projection_with_their_true_losses():
    run = fit(noisy_net)
    found = tw.landscape(noisy_net(), loss, loader(), along=run, size=3)
    states = [load_file(path) for path in run.snapshots.values()]
    names = list(found.directions[0])
    rows = torch.stack([torch.cat([state[n].flatten() for n in names]) for state in states])
    axes = torch.stack([torch.cat([d[n].flatten() for n in names]) for d in found.directions])

    assert found.path_steps.tolist() == list(range(11))
    np.testing.assert_allclose(found.path, (rows - rows[-1]) @ axes.T, atol=1e-5)
    true = [means_at(run.model, loss, [samples()], state)["loss"] for state in states]
    np.testing.assert_allclose(found.path_loss, true, rtol=1e-5)
    assert found.path_plane_loss[-1] == pytest.approx(found.centre_loss) == true[-1]
    low, high = found.path.min(0), found.path.max(0)
    np.testing.assert_allclose([found.x[0], found.y[0]], low - 0.2 * (high - low))
    np.testing.assert_allclose([found.x[-1], found.y[-1]], high + 0.2 * (high - low))


def test_files_and_state_dicts_give_the_plane_of_their_run():
    run = fit()
    states = [load_file(path) for path in run.snapshots.values()]
    torch.save({f"module.{name}": value for name, value in states[0].items()}, "first.pt")
    save_file(states[1], "second.safetensors")
    listed = ["first.pt", Path("second.safetensors"), *states[2:]]
    first, second = (tw.landscape(mlp(), loss, loader(), along=a, size=3) for a in (run, listed))
    np.testing.assert_array_equal(first.loss, second.loss)


@pytest.mark.parametrize("plane", ["random", "pca"])
def test_by_default_most_points_are_interpolated_within_the_tolerance(plane):
    run = fit(recipe=tw.Recipe(epochs=8, lr=0.02))
    options = {"data": [samples()], "along": run if plane == "pca" else None}
    found, exact = (tw.landscape(run.model, loss, tolerance=t, **options) for t in (0.01, 0))
    assert found.measured.mean() < 0.35
    assert np.quantile(np.abs(found.loss / exact.loss - 1), 0.95) <= 0.01
    np.testing.assert_array_equal(found.loss[found.measured], exact.loss[found.measured])


class Zoo(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.up = nn.Conv2d(2, 3, 2), nn.ConvTranspose2d(4, 6, 2, groups=2)
        self.frozen, self.zero = nn.Linear(2, 2).requires_grad_(False), nn.Linear(2, 2)
        nn.init.zeros_(self.zero.weight)


def directions_of(model, **options):
    return tw.landscape(model, lambda m, b: 0.0, [torch.ones(1)], size=3, **options).directions


def test_filter_normalisation_follows_each_output_channel():
    model = Zoo()
    u, v = directions_of(model)

    def channel_norms(conv, up):
        ups = [up[2 * (c // 3) : 2 * (c // 3) + 2, c % 3].norm() for c in range(6)]
        return [kernel.norm() for kernel in conv] + ups

    expected = channel_norms(model.conv.weight.data, model.up.weight.data)
    torch.testing.assert_close(channel_norms(u["conv.weight"], u["up.weight"]), expected)
    assert not any(u[name].any() for name in ("conv.bias", "frozen.weight", "zero.weight"))
    assert not torch.equal(u["conv.weight"], v["conv.weight"])


def test_other_normalisations_and_seeds():
    model = Zoo()
    layer, _ = directions_of(model, normalization="layer")
    for name in ("conv.weight", "conv.bias"):
        torch.testing.assert_close(layer[name].norm(), model.get_parameter(name).data.norm())
    raw = [directions_of(model, normalization="none", seed=seed)[0] for seed in (0, 0, 1)]
    assert raw[0]["up.weight"].std() == pytest.approx(1, abs=0.3)
    assert_same_bits(raw[0], raw[1])
    assert not torch.equal(raw[0]["up.weight"], raw[2]["up.weight"])


@pytest.mark.parametrize("fails", [False, True])
def test_the_model_is_left_as_it_was_found(fails):
    run, model, calls = fit(noisy_net), noisy_net(), []
    loss(model, samples())["loss"].backward()
    model[3].eval()

    def observe():
        grads, modes = [p.grad for p in model.parameters()], [m.training for m in model.modules()]
        return copy.deepcopy([model.state_dict(), grads, modes, torch.get_rng_state()])

    def flaky(model, batch):
        calls.append(torch.rand(()))
        return loss(model, batch) if not fails or len(calls) < 15 else 1 / 0

    before = observe()
    try:
        tw.landscape(model, flaky, [samples()], along=run, size=3)
    except ZeroDivisionError:
        assert fails
    else:
        assert not fails
    assert_same_bits(observe(), before)
    assert len(set(map(float, calls))) == 1  # every point sees the same noise


@pytest.mark.parametrize("shuffle", [False, True])
def test_samples_are_bounded_and_drawn_from_all_of_the_data(shuffle):
    seen = []

    def spy(model, batch):
        seen.extend(batch.tolist())
        return 0.0

    found = tw.landscape(mlp(), spy, DataLoader(range(1000), 16, shuffle), size=3, samples=50)
    assert (found.samples, len(set(seen))) == (50, 50)
    assert max(seen) - min(seen) > 500


class OnGraph(nn.Linear):
    def __init__(self, shift):
        super().__init__(6, 3)
        self.register_buffer("edges", torch.eye(6).roll(shift, 0).to_sparse())

    def forward(self, x):
        return super().forward((self.edges @ x.T).T)


def test_a_path_uses_each_models_sparse_buffer_and_a_line_does_not_blend_it():
    three, batches = [OnGraph(shift) for shift in range(3)], [samples()]
    true = [loss(one, batches[0])["loss"].item() for one in three]
    found = tw.landscape(three[2], loss, batches, along=three, size=3)
    np.testing.assert_allclose(found.path_loss, true, rtol=1e-5)
    np.testing.assert_allclose(found.loss, by_hand(three[2], loss, batches, found)["loss"], 1e-5)
    line = tw.line(three[0], loss, batches, between=(OnGraph(1), three[1]), size=3)
    assert line.loss[-1] == pytest.approx(true[1])
    assert loss(three[0], batches[0])["loss"].item() == true[0]
    with pytest.raises(ValueError, match="differ in the sparse buffer 'edges'"):
        tw.line(three[0], loss, batches, between=three[:2], size=3)


def test_float64_stays_float64():
    x, y = samples()
    model, batches = mlp().double(), [(x.double(), y)]
    found = tw.landscape(model, loss, batches, size=3)
    np.testing.assert_allclose(found.loss, by_hand(model, loss, batches, found)["loss"], rtol=1e-13)


def test_a_landscape_saves_loads_and_plots():
    run = fit()
    found = tw.landscape(run.model, loss, loader(), along=run, size=5)
    found.loss[0, 0] = math.inf
    loaded = tw.Landscape.load(found.save("plane.safetensors"))
    assert_same_bits(loaded.directions, found.directions)
    for field in dataclasses.fields(found):
        if field.name != "directions":
            np.testing.assert_equal(getattr(loaded, field.name), getattr(found, field.name))
    figure = loaded.plot()
    figure.savefig("plane.pdf")
    np.testing.assert_array_equal(figure.axes[0].lines[0].get_xydata(), found.path)
    assert "of the variance" in figure.axes[0].get_xlabel()


class Payload:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def test_a_checkpoint_cannot_run_code():
    torch.save({"0.weight": Payload()}, "bad.pt")
    with pytest.raises(ValueError, match=r"bad\.pt is not a plain state dict"):
        tw.landscape(mlp(), loss, loader(), along=["bad.pt"] * 3)
    assert not Path("ran").exists()


STATE = mlp().state_dict()
LINE = [{name: t * value for name, value in STATE.items()} for t in (1, 2, 3)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": 2}, "size must be a whole number from 3 to 256, got 2"),
        ({"tolerance": -1}, "tolerance"),
        ({"samples": 0}, "samples"),
        ({"normalization": "filters"}, "Did you mean 'filter'"),
        ({"normalization": "layer", "along": LINE}, "is for random planes"),
        ({"along": LINE[:2]}, "at least 3 snapshots, but along has 2"),
        ({"along": [STATE] * 3}, "are all the same"),
        ({"along": LINE}, "lie on one line"),
        ({"along": [*LINE, STATE | {"0.bias": torch.ones(5)}]}, r"along\[3\].*'0.bias'.*5,.*12,"),
        ({"along": [*LINE, {"0.bias": STATE["0.bias"]}]}, "lacks the parameter '0.weight'"),
        ({"along": [*LINE, STATE | {"9.bias": torch.ones(5)}]}, "'9.bias', which the model lacks"),
        ({"along": [STATE | {"0.bias": STATE["0.bias"] / 0}, *LINE]}, "Snapshot 0.*non-finite"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(ValueError, match=message):
        tw.landscape(mlp(), loss, loader(), **options)
