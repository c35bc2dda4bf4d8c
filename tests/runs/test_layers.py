import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.jobs import (
    Stop,
    Unsized,
    fit,
    loader,
    loss,
    mlp,
    noisy_net,
    only_run,
    stop_at,
)
from torch import nn
from torch.utils.data import DataLoader

import thalweg as tw
from thalweg.runs import layer_statistics, maintenance
from thalweg.runs.layers import LEVELS, read_layers, save_layer_stats


def measured(tensor, gradient=None, after=None):
    before = layer_statistics.before_update({"t": tensor})
    weights = {"t": tensor if after is None else after}
    return layer_statistics.measure(1, weights, {"t": gradient}, before)


def test_statistics_are_those_of_a_hand_written_loop():
    model = mlp()
    twin, expected = copy.deepcopy(model), {}
    optimizer = torch.optim.SGD(twin.parameters(), lr=0.1)
    for step, batch in enumerate(loader(), 1):
        optimizer.zero_grad()
        loss(twin, batch)["loss"].backward()
        nn.utils.clip_grad_norm_(twin.parameters(), 0.05)
        old = twin[0].weight.detach().clone()
        optimizer.step()
        expected[step] = old, twin[0].weight.detach().clone(), twin[0].weight.grad

    recipe = tw.Recipe(epochs=1, optimizer="sgd", lr=0.1, weight_decay=0.0, clip=0.05)
    layers = fit(model, train=loader(), recipe=recipe, histograms=3).layers
    assert list(layers) == ["0.weight", "0.bias", "2.weight", "2.bias"]
    found = layers["0.weight"]
    assert (found.shape, found.steps.tolist()) == ((12, 6), [1, 3, 5])
    for moment, step in enumerate(found.steps):
        old, new, gradient = expected[step]
        ratio = (new - old).norm() / old.norm()
        assert found.update_ratio[moment] == pytest.approx(ratio.item(), rel=1e-4)
        for kind, values in ((found.weights, new), (found.gradients, gradient)):
            counts, edges = np.histogram(values, 48)
            assert kind.norm[moment] == pytest.approx(values.norm().item(), rel=1e-4)
            np.testing.assert_array_equal(kind.counts[moment], counts)
            np.testing.assert_allclose(kind.edges[moment], edges, atol=1e-6)
            quantiles = np.quantile(values, LEVELS, method="nearest")
            np.testing.assert_allclose(kind.quantiles[moment], quantiles, atol=1e-6)


@pytest.mark.many_cases
@pytest.mark.parametrize("sized", [True, False])
@pytest.mark.parametrize("stop", [6, 44])
def test_a_resumed_run_stores_the_same_bytes(sized, stop):
    def train(**options):
        data = loader(37, 2) if sized else DataLoader(Unsized(37), 2)
        options |= {"histograms": 5, "checkpoint_every": 13, "snapshots": 0}
        return fit(train=data, recipe=tw.Recipe(epochs=3), **options)

    unbroken = train(root="unbroken")
    with pytest.raises(Stop):
        train(hooks=[stop_at(stop)])
    stored = [(run.path / "layers.safetensors").read_bytes() for run in (unbroken, train())]
    assert stored[0] == stored[1]
    expected = [1, 15, 29, 43, 57] if sized else [1, 17, 33, 49]
    assert unbroken.layers["0.bias"].steps.tolist() == expected


def test_a_run_that_fails_early_has_several_moments():
    with pytest.raises(Stop):
        fit(recipe=tw.Recipe(steps=100_000), hooks=[stop_at(20)])
    assert only_run().layers["0.bias"].steps.tolist() == [1, 4, 16]


def test_a_longer_run_stays_within_the_count():
    run = fit(recipe=tw.Recipe(steps=40, lr=0.05), resume=fit(histograms=4), histograms=4)
    assert run.layers["0.bias"].steps.tolist() == [1, 14, 27, 40]


def test_histograms_can_be_switched_off():
    run = fit(histograms=0)
    assert run.layers == {}
    assert not (run.path / "layers.safetensors").exists()
    for bad in (1, -1, True):
        with pytest.raises((TypeError, ValueError), match="histograms"):
            fit(histograms=bad)


def test_frozen_layers_and_skipped_steps_have_no_gradient():
    model, train = noisy_net(), loader()
    model[0].requires_grad_(False)
    train.dataset.tensors[0][8] = torch.nan
    layers = fit(model, train=train, recipe=tw.Recipe(epochs=1)).layers
    frozen, head = layers["0.weight"], layers["4.weight"]
    assert (frozen.frozen.all(), head.frozen.any()) == (True, False)
    np.testing.assert_array_equal(frozen.update_ratio, [0, np.nan, 0, 0, 0])
    assert not frozen.gradients.counts.any()
    assert head.skipped.tolist() == [False, True, False, False, False]
    assert np.isnan(head.gradients.norm).tolist() == head.skipped.tolist()
    assert np.isfinite(head.weights.norm).all()


@pytest.mark.parametrize(
    ("tensor", "norm", "counted"),
    [
        (torch.empty(0, 3), np.nan, 0),
        (torch.tensor(2.0), 2, 1),
        (torch.full((4,), 3.0), 6, 4),
        (torch.tensor([3, 4], dtype=torch.int8), 5, 2),
        (torch.tensor([True, False]), 1, 2),
        (torch.tensor([3 + 4j]).conj(), 5, 2),
        (torch.tensor([3e4, 4e4], dtype=torch.float16), 5e4, 2),
        (torch.tensor([3.0, 4.0], dtype=torch.float8_e4m3fn), 5, 2),
        (torch.tensor([3.0, 4.0], dtype=torch.float64), 5, 2),
        (torch.tensor([[0, 3.0], [4, 0]]).to_sparse(), 5, 2),
        (torch.tensor([1.0, torch.nan, torch.inf, -torch.inf]), np.nan, 1),
        (torch.tensor([-3e38, 3e38]), np.inf, 2),
        (torch.full((2,), torch.nan), np.nan, 0),
    ],
)
def test_any_tensor_can_be_measured_and_put_on_common_bins(tensor, norm, counted, tmp_path):
    save_layer_stats(tmp_path / "file", {"t": ()}, [measured(tensor, tensor)])
    found = read_layers(tmp_path / "file")["t"]
    for kind in (found.weights, found.gradients):
        np.testing.assert_allclose(kind.norm, [norm], rtol=1e-3)
        assert kind.counts.sum() == counted
        edges, shares = kind.on_common_bins()
        assert (np.diff(edges) > 0).all()
        np.testing.assert_allclose(shares.sum(), 1 if counted else np.nan)


def test_zeros_and_non_finite_entries_are_counted():
    moment = measured(torch.tensor([0.0, 0.0, 1.0, torch.nan]))
    assert (moment.zeros[0, 0], moment.non_finite[0, 0]) == (0.5, 0.25)


@given(st.integers(1, 700), st.sampled_from([1, 3, 9, 64, 256]))
def test_the_sample_is_bounded_and_meets_every_column_alike(rows, columns):
    tensor = torch.arange(columns).expand(rows, columns).float()
    state = torch.get_rng_state()
    moment = measured(tensor, after=tensor * 1.5)
    assert torch.equal(torch.get_rng_state(), state)
    assert moment.counts[0, 0].sum() == min(tensor.numel(), 4096)
    assert moment.quantiles[0, 0, [0, -1]].tolist() == [0, 1.5 * (columns - 1)]
    assert moment.zeros[0, 0] == pytest.approx(1 / columns, abs=1e-3)
    assert moment.update_ratio[0] == pytest.approx(0.5 * (columns > 1), rel=1e-3)


def test_common_bins_agree_with_a_histogram_of_the_values(tmp_path):
    values = [torch.randn(4000) * scale for scale in (1.0, 0.5)]
    save_layer_stats(tmp_path / "file", {"t": (4000,)}, [measured(one) for one in values])
    edges, shares = read_layers(tmp_path / "file")["t"].weights.on_common_bins(12)
    for one, found in zip(values, shares, strict=True):
        expected = np.histogram(one.numpy().clip(edges[0], edges[-1]), edges)[0] / 4000
        np.testing.assert_allclose(found, expected, atol=0.01)


def test_an_embeddings_sparse_gradient_has_the_norm_of_the_history():
    def model():
        return nn.Embedding(3, 2, sparse=True)

    recipe = tw.Recipe(steps=2, optimizer=torch.optim.SparseAdam)
    run = fit(model, lambda model, batch: model(batch[1]).sum(), recipe=recipe)
    found = run.layers["weight"].gradients.norm
    np.testing.assert_allclose(found, run.history["grad_norm"], rtol=1e-6)


def test_a_tensor_that_cannot_be_measured_does_not_cost_the_run():
    def model():
        built = mlp()
        built.odd = nn.Parameter(
            torch.zeros(2, dtype=torch.uint8).view(torch.float4_e2m1fn_x2), False
        )
        return built

    with pytest.warns(UserWarning, match="cannot be measured"):
        assert fit(model).status == "finished"


def test_damage_is_found_by_verify_and_does_not_stop_a_resume():
    with pytest.raises(Stop):
        fit(hooks=[stop_at(7)], checkpoint_every=5)
    path = only_run().path / "layers.safetensors"
    path.write_bytes(path.read_bytes()[:-9])
    assert "layers.safetensors is damaged" in maintenance.damage(path.parent)[0]
    with pytest.warns(UserWarning, match="start afresh"):
        assert fit().layers["0.bias"].steps.tolist() == [6, 7, 8, 9, 10]


@pytest.mark.parametrize("name", ["layers.safetensors", "snapshots/named.json"])
def test_a_resume_does_not_take_a_later_releases_file_for_a_damaged_one(name):
    with pytest.raises(Stop):
        fit(hooks=[stop_at(7)], checkpoint_every=5)
    path = only_run().path / name
    if path.suffix == ".json":
        path.write_text('{"format": 99}')
    else:
        tw.save({"format": 99}, path)
    written = path.read_bytes()
    with pytest.raises(ValueError, match=r"has format 99.*Upgrade Thalweg"):
        fit()
    assert path.read_bytes() == written


@pytest.mark.gpu
def test_a_gpu_gives_the_statistics_of_the_cpu():
    weights, gradient = torch.randn(300, 300), torch.randn(300, 300)
    here, there = measured(weights, gradient), measured(weights.cuda(), gradient.cuda())
    np.testing.assert_array_equal(here.counts, there.counts)
    np.testing.assert_allclose(here.norm, there.norm, rtol=1e-4)
