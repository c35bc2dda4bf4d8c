import numpy as np
import pytest
import torch
from scipy.spatial.distance import squareform
from sklearn.datasets import load_digits
from sklearn.manifold import TSNE, _t_sne, trustworthiness
from sklearn.neighbors import kneighbors_graph

from thalweg.diagnostics.embedding import gradient_descent, neighbours
from thalweg.embedding import sweep, tsne

ONE = {"early_exaggerations": [12], "learning_rates": [100]}


def cloud(count, width=5):
    return np.random.default_rng(0).normal(size=(count, width))


def test_affinities_from_shared_neighbours_are_scikit_learns():
    values = cloud(80)
    shared = neighbours.Neighbours(values, 20)
    for perplexity in (5, 20):
        graph = kneighbors_graph(values, 3 * perplexity, mode="distance").power(2)
        expected = _t_sne._joint_probabilities_nn(graph, perplexity, 0).toarray()
        np.testing.assert_allclose(shared.affinities(perplexity).toarray(), expected, atol=1e-6)


@pytest.mark.parametrize("spread", [1e-4, 10, 3000])
def test_the_gradient_and_the_divergence_are_those_of_scikit_learns_exact_method(spread):
    affinities = neighbours.Neighbours(cloud(250), 10).affinities(10)
    points, dense = cloud(250, 2) * spread, squareform(affinities.toarray())
    gradient = gradient_descent.ExactGradient(affinities)
    for exaggeration in (1, 12):
        error, expected = _t_sne._kl_divergence(points.ravel(), dense * exaggeration, 1, 250, 2)
        found = gradient(points, affinities * exaggeration, should_eval_error=True)
        np.testing.assert_allclose(4 * found[1].ravel(), expected, atol=1e-3 * abs(expected).max())
        assert found[0] == pytest.approx(error, rel=1e-4)


@pytest.mark.parametrize("most_exact", [gradient_descent.MOST_EXACT, 0])
def test_digits_come_out_as_well_as_from_scikit_learn(most_exact, monkeypatch):
    monkeypatch.setattr(gradient_descent, "MOST_EXACT", most_exact)
    values = load_digits().data[:150] + cloud(150, 64) * 1e-3  # without ties in the ranks
    theirs = TSNE(perplexity=10, learning_rate=100, random_state=0).fit(values)
    ours = tsne(values, perplexity=10, learning_rate=100)
    score = trustworthiness(values, ours.points, n_neighbors=10)
    assert ours.trustworthiness == pytest.approx(score, abs=1e-9)
    assert score > trustworthiness(values, theirs.embedding_, n_neighbors=10) - 0.005
    assert ours.kl_divergence < 1.15 * theirs.kl_divergence_


def test_the_learning_rate_means_what_it_does_in_scikit_learn(monkeypatch):
    monkeypatch.setattr(gradient_descent, "_EARLY_STEPS", 1)
    monkeypatch.setattr(gradient_descent, "_LATER_STEPS", 0)
    affinities, start = neighbours.Neighbours(cloud(30), 5).affinities(5), cloud(30, 2)
    start -= start.mean(0)
    points, _ = gradient_descent.descend(affinities, start, gradient_descent.Setting(5, 2, 3))
    _, gradient = _t_sne._kl_divergence(
        start.ravel(), 2 * squareform(affinities.toarray()), 1, 30, 2
    )
    # openTSNE's first gain is 1.2.
    np.testing.assert_allclose((points - start).ravel(), -3 * 1.2 * gradient, atol=1e-5)


def test_very_many_samples_are_scored_on_a_subset(monkeypatch):
    monkeypatch.setattr(neighbours, "_MOST_RANKS", 1)
    values = cloud(700)
    expected = trustworthiness(values, values[:, :2], n_neighbors=10)
    found = neighbours.Trustworthiness(values, 0)(values[:, :2])
    assert 0 < abs(found - expected) < 0.02


@pytest.mark.parametrize(
    "values",
    [
        np.arange(5),
        np.repeat(np.eye(2), 20, axis=0),
        cloud(30) * 1e300,
        cloud(30) * 1e-300,
        np.vstack([cloud(30), np.full((1, 5), 1e6)]),
        torch.tensor(cloud(30, 8), requires_grad=True).bfloat16().view(30, 2, 4),
    ],
    ids=["a line", "duplicates", "huge", "tiny", "an outlier", "a tensor"],
)
def test_awkward_arrays_give_a_picture(values):
    picture = tsne(values)
    assert picture.points.shape == (len(values), 2)
    assert np.isfinite(picture.points).all()
    assert picture.trustworthiness > 0.7


def test_the_full_grid_computes_neighbours_once_and_affinities_once_a_perplexity(
    monkeypatch, capsys
):
    def counted(owner, name):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, **k: calls.append(name) or original(*a, **k))

    calls = []
    counted(neighbours.Neighbours, "__init__")
    counted(neighbours, "joint_probabilities_nn")
    monkeypatch.setattr(gradient_descent, "_EARLY_STEPS", 1)
    monkeypatch.setattr(gradient_descent, "_LATER_STEPS", 1)
    found = sweep(cloud(170), workers=1)
    assert calls == ["__init__"] + ["joint_probabilities_nn"] * 3
    settings = [(e.perplexity, e.early_exaggeration, e.learning_rate) for e in found.embeddings]
    expected = [
        (perplexity, 8 + 7 * step / 6, rate)
        for perplexity in (10, 32.5, 55)
        for step in range(7)
        for rate in (100, 200, 300, 400, 500)
    ]
    np.testing.assert_allclose(settings, expected)
    assert found.left_out == (77.5, 100)
    assert "77.5, 100: 170 samples allow at most 56.3" in capsys.readouterr().err


@pytest.mark.slow
def test_workers_give_the_pictures_that_single_calls_give():
    values = cloud(40)
    grid = {"perplexities": [10, 3], "early_exaggerations": [12], "learning_rates": [50, 100]}
    found = sweep(values, workers=2, **grid)
    for picture in found.embeddings:
        alone = tsne(values, perplexity=picture.perplexity, learning_rate=picture.learning_rate)
        np.testing.assert_array_equal(picture.points, alone.points)
    scores = [trustworthiness(values, e.points, n_neighbors=10) for e in found.embeddings]
    assert found.best is found.embeddings[np.argmax(scores)]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tsne(cloud(20), perplexity=30), "20 samples allow at most 6.3"),
        (lambda: tsne(cloud(20), early_exaggeration=0.5), "at least 1"),
        (lambda: tsne(cloud(20), learning_rate=0), "learning_rate must"),
        (lambda: tsne(cloud(20), range(19)), "each of the 20 samples"),
        (lambda: tsne(torch.nn.ReLU()), r"features\(model, data\)"),
        (lambda: sweep(cloud(20)), "Every one of perplexities"),
        (lambda: sweep(cloud(20), perplexities=5), "must be a list"),
        (lambda: sweep(cloud(20), perplexities=[5], workers=0, **ONE), "workers must"),
    ],
)
def test_bad_settings_are_refused(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
