"""Landscapes from a subset of the samples keep their promises, or do without the subset."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.jobs import Stop, loss
from support.landscapes import by_hand, means_at, walk
from support.ranks import on_ranks
from torch import nn

import thalweg as tw
from thalweg.diagnostics.landscape import adaptive_grid, evaluator
from thalweg.diagnostics.landscape.subset import choose_subset
from thalweg.diagnostics.landscape.traced import traced_loss

SUBSET = "subset of the samples"


@pytest.fixture(autouse=True)
def small_models_and_smooth_surfaces_too(monkeypatch):
    monkeypatch.setattr(traced_loss, "_SUBSET_PRODUCTS", 0)
    monkeypatch.setattr(adaptive_grid, "_LONG_PATH", 0)


def job(sizes=(300, 212)):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 3))
    inputs = torch.randn(sum(sizes), 4)
    labels = inputs[:, :3].argmax(1)
    return model, list(zip(inputs.split(sizes), labels.split(sizes), strict=True))


def checked(model, objective, batches, **options):
    """Return the landscape and the truth, having compared their losses."""
    found = tw.landscape(model, objective, batches, **{"size": 15, "span": 2} | options)
    truth = by_hand(model, objective, batches, found)
    errors = np.abs(found.loss / truth["loss"] - 1)
    assert np.quantile(errors, 0.95) <= 0.01
    assert errors[found.measured].max() < 1e-5
    return found, truth


def test_the_subset_predicts_the_metrics_and_the_path():
    model, batches = job()
    options = {"along": walk(model, 30), "size": 21, "span": None}
    found, truth = checked(model, loss, batches, **options)
    assert SUBSET in found.fast_paths
    assert np.abs(found.metrics["accuracy"] - truth["accuracy"]).mean() < 0.01
    centre, (u, v) = dict(model.named_parameters()), found.directions
    on_plane = [{n: w + x * u[n] + y * v[n] for n, w in centre.items()} for x, y in found.path]
    for states, values, rtol in [
        (on_plane, found.path_plane_loss, 0.01),
        (options["along"], found.path_loss, 1e-5),
    ]:
        expected = [means_at(model, loss, batches, state)["loss"] for state in states]
        np.testing.assert_allclose(values, expected, rtol=rtol)
    assert found.centre_loss == pytest.approx(expected[-1])
    for other in ({"fast": False}, {"tolerance": 0, "size": 11}):
        assert SUBSET not in tw.landscape(model, loss, batches, **options | other).fast_paths


def tokens(model, batch):
    logits = model(torch.stack([batch[0], -batch[0], batch[0] / 2], dim=1))
    labels = batch[1][:, None].repeat(1, 3).masked_fill(batch[0][:, :3] > 0.5, -100)
    value = F.cross_entropy(logits.flatten(0, 1), labels.flatten())
    return {"loss": value, "weight": (labels >= 0).sum(), "largest": logits.max()}


def penalised(model, batch):
    error = (model(batch[0]) - batch[0][:, :3]).square().sum() / len(batch[0])
    return 0.5 * error + F.cross_entropy(model(batch[0]), batch[1]) + model[0].weight.abs().mean()


def negative(model, batch):
    return -torch.distributions.Normal(model(batch[0]), 1.0).log_prob(batch[0][:, :3]).mean() - 99


def contrastive(model, batch):
    outputs = model(batch[0])
    return F.cross_entropy(outputs @ batch[0][:, :3].T, torch.arange(len(outputs)))


def root_of_a_mean(model, batch):
    return F.mse_loss(model(batch[0]), batch[0][:, :3]).sqrt()


def product_of_means(model, batch):
    outputs = model(batch[0])
    return outputs.square().mean() * outputs.abs().mean()


def fixed_sizes(model, batch):
    assert len(batch[0]) > 200
    return loss(model, batch)


@pytest.mark.many_cases
@pytest.mark.parametrize(
    ("objective", "is_used"),
    [
        *((objective, True) for objective in (tokens, penalised, negative)),
        *((o, False) for o in (contrastive, root_of_a_mean, product_of_means, fixed_sizes)),
    ],
)
def test_a_subset_is_used_only_if_the_loss_is_a_mean_over_the_samples(objective, is_used):
    model, batches = job()
    found, _ = checked(model, objective, batches, size=21, span=1)
    assert "recorded calls" in found.fast_paths
    assert (SUBSET in found.fast_paths) == is_used
    assert all(np.isfinite(surface).all() for surface in found.metrics.values())


def test_batches_of_unequal_lengths_and_points_in_groups():
    model, batches = job()
    batches = [(x[:, None].repeat(1, n, 1), y) for n, (x, y) in enumerate(batches, 1)]

    def pooled(model, batch):
        return F.cross_entropy(model(batch[0]).mean(1), batch[1])

    assert SUBSET in checked(model, pooled, batches, size=21, points_at_once=4)[0].fast_paths


@pytest.mark.parametrize("height", [300, np.inf])
def test_a_cliff_of_one_sample_is_found_though_the_subset_lacks_it(height):
    model, batches = job()
    batches = [(x, y, torch.arange(len(x)) == 250) for x, y in batches]
    u, v = ({"2.bias": unit} for unit in torch.eye(3)[:2])
    middle = model[2].bias.data[:2].clone()

    def with_cliff(model, batch):
        is_inside = (model[2].bias[:2] - middle - torch.tensor([0, 1.4])).norm() < 0.55
        losses = F.cross_entropy(model(batch[0]), batch[1], reduction="none")
        return (losses + torch.where(is_inside & batch[2], height, 0)).mean()

    found = tw.landscape(
        model, with_cliff, batches, along=tw.planes.Directions(u, v), span=2, size=15
    )
    truth = by_hand(model, with_cliff, batches, found)["loss"]
    assert (truth > truth.min() + 0.5).mean() > 0.05
    assert np.isclose(found.loss, truth, rtol=0.01).mean() >= 0.95


def test_a_stopped_call_continues_to_the_same_bits(monkeypatch):
    model, batches = job()
    options = {"data": batches, "along": walk(model), "size": 21, "span": 3}
    asked, evaluate = [], evaluator.PointEvaluator.evaluate

    def counted(self, requests):
        if sum(request.subset is not None for request in asked) == limit:
            raise Stop
        asked.extend(requests)
        return evaluate(self, requests)

    monkeypatch.setattr(evaluator.PointEvaluator, "evaluate", counted)
    limit = None
    unbroken, needed = tw.landscape(model, loss, **options), len(asked)
    asked.clear()
    limit = 25
    with pytest.raises(Stop):
        tw.landscape(model, loss, store="store", **options)
    (cache,) = Path("store").iterdir()
    os.truncate(cache, cache.stat().st_size - 5)
    limit = None
    found = tw.landscape(model, loss, store="store", **options)
    assert (len(asked), SUBSET in found.fast_paths) == (needed + 1, True)
    np.testing.assert_equal([found.loss, found.metrics], [unbroken.loss, unbroken.metrics])


def test_ranks_give_the_same_result():
    model, batches = job()

    def measure():
        traced_loss._SUBSET_PRODUCTS = adaptive_grid._LONG_PATH = 0
        found = tw.landscape(model, loss, batches, size=21, span=2)
        return found.loss, found.measured, found.fast_paths

    alone = measure()
    assert SUBSET in alone[2]
    np.testing.assert_equal(on_ranks(2, measure), [alone] * 2)


def test_the_weights_of_a_subset_are_the_shares_of_samples_that_are_alike():
    kinds = np.repeat(np.arange(3), [400, 100, 12])
    losses = torch.tensor([[1.0, 2, 3], [3, 1, 1], [1, 1, 9]])[:, kinds]
    subset = choose_subset(losses, np.random.default_rng(0))
    shares = np.bincount(kinds[list(subset.indices)], subset.weights) / len(subset.indices)
    np.testing.assert_allclose(shares, np.bincount(kinds) / 512, atol=1e-3)
