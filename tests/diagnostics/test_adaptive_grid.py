import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from thalweg.diagnostics.landscape.adaptive_grid import AdaptiveGrid
from thalweg.diagnostics.landscape.point_results import PointResult

X, Y = np.meshgrid(*[np.linspace(-1, 1, 41)] * 2)
SURFACES = {
    "bowl": (0.1 + X**2 + 3 * Y**2, 0.3),
    "kink": (0.2 + np.abs(X - 0.3 * Y) + np.maximum(Y, 0.1), 0.7),
    "negative": (X**2 + Y**2 - 3, 0.3),
    "through zero": (np.sin(2 * X) + Y, 0.6),
    "constant": (np.zeros_like(X), 0.1),
    "noise": (np.random.default_rng(0).uniform(1, 2, X.shape), 1),
    "gap": (np.where(X > 0.5, np.inf, 1 + Y**2), 1),
}


def answered(measurement, answer):
    results = None
    try:
        while True:
            results = answer(measurement.send(results))
    except StopIteration as stop:
        return stop.value


def fill_grid(measure, x, y, tolerance, seed):
    def answer(query):
        values = measure(np.array(query.places))
        rows = zip(*values.values(), strict=True)
        return [PointResult(dict(zip(values, row, strict=True))) for row in rows]

    return answered(AdaptiveGrid(x, y, np.zeros((0, 2)), tolerance, seed).fill(), answer)


@pytest.mark.many_cases
@pytest.mark.parametrize("name", SURFACES)
@pytest.mark.parametrize("seed", range(2))
def test_the_grid_is_within_its_tolerance_and_no_point_is_measured_twice(name, seed):
    (truth, share), asked = SURFACES[name], []

    def measure(points):
        columns, rows = np.searchsorted(X[0], points.T)
        asked.extend(zip(rows, columns, strict=True))
        return {"loss": truth[rows, columns], "height": Y[rows, columns] ** 2}

    found = fill_grid(measure, X[0], Y[:, 0], 0.01, seed)
    assert np.isclose(found.surfaces["loss"], truth, rtol=0.01, atol=0).mean() >= 0.95
    np.testing.assert_allclose(found.surfaces["height"], Y**2, atol=1e-6)
    assert sorted(asked) == list(map(tuple, np.argwhere(found.measured)))
    assert found.measured.mean() <= share
    assert found.errors["loss"] <= 0.01


@settings(max_examples=12)
@given(
    st.floats(-1, 1), st.floats(-1, 1), st.floats(0.1, 0.4), st.integers(11, 70), st.integers(0, 99)
)
def test_a_bump_is_found_wherever_it_hides(a, b, width, rows, seed):
    def height(x, y):
        return 1 + x**2 + np.exp(-((x - a) ** 2 + (y - b) ** 2) / width**2)

    y = np.linspace(-1, 1, rows)
    found = fill_grid(lambda points: {"loss": height(*points.T)}, X[0], y, 0.01, seed)
    assert np.isclose(found.surfaces["loss"], height(X[0], y[:, None]), rtol=0.01).mean() >= 0.95


def test_no_hole_of_a_twentieth_of_the_grid_fits_between_the_measured_points():
    for seed in range(10):
        found = fill_grid(lambda points: {"loss": 1 + points[:, 0] ** 2}, X[0], Y[:, 0], 0.01, seed)
        squares = (X[..., None] - X[found.measured]) ** 2 + (Y[..., None] - Y[found.measured]) ** 2
        assert np.pi * squares.min(-1).max() <= 0.05 * 2 * 2


def test_the_largest_grid_needs_no_more_points_than_a_small_one():
    axis = np.linspace(-1, 1, 256)
    found = fill_grid(lambda points: {"loss": np.cosh(points).prod(1)}, axis, axis, 0.01, 0)
    np.testing.assert_allclose(found.surfaces["loss"], np.outer(*np.cosh([axis, axis])), rtol=0.01)
    assert found.measured.sum() < 100


@pytest.mark.slow
def test_a_rough_surface_costs_fewer_samples_if_their_own_losses_are_known():
    shares = np.random.default_rng(0).uniform(size=(512, 1, 1))
    losses = np.exp(shares * np.sin(9 * X * Y) + (1 - shares) * np.abs(np.sin(4 * X + 3 * Y)))

    def cost(are_known):
        counts = []

        def answer(query):
            columns, rows = np.searchsorted(X[0], np.transpose(query.places))
            terms = losses[:, rows, columns].T
            if query.subset:
                terms = terms[:, query.subset.indices] * query.subset.weights
            counts.append(terms.size)
            return [PointResult({"loss": t.mean()}, None, t if are_known else None) for t in terms]

        found = answered(AdaptiveGrid(X[0], Y[:, 0], np.zeros((0, 2)), 0.02, 0).fill(), answer)
        assert np.isclose(found.surfaces["loss"], losses.mean(0), rtol=0.02).mean() >= 0.95
        return sum(counts)

    assert cost(are_known=True) < 0.5 * cost(are_known=False)
