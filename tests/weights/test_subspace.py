import math

import numpy as np
import pytest
import torch

from thalweg.weights import subspace


def points_of(rows):
    return [{"w": row[:-3].reshape(-1, 1), "b": row[-3:]} for row in rows]


def test_the_axes_are_those_of_a_dense_svd(monkeypatch):
    monkeypatch.setattr(subspace, "_BLOCK", 64)  # many blocks for each tensor
    rows = torch.randn(9, 50, dtype=torch.float64).cumsum(0) + 1e4
    _, singular, right = torch.linalg.svd(rows - rows.mean(0), full_matrices=False)

    found = subspace.principal_axes(points_of(rows), k=2)

    axes = torch.stack([torch.cat([axis["w"].flatten(), axis["b"]]) for axis in found.axes])
    torch.testing.assert_close((axes @ right[:2].T).abs(), torch.eye(2, dtype=torch.float64))
    np.testing.assert_allclose(found.explained, singular[:2] ** 2 / (singular**2).sum())
    offsets = rows - rows[-1]
    np.testing.assert_allclose(found.coordinates, offsets @ axes.T, atol=1e-9)
    residuals = offsets - offsets @ axes.T @ axes
    np.testing.assert_allclose(found.distances, residuals.norm(dim=1), atol=1e-7)
    assert (found.coordinates.min(0) == -np.abs(found.coordinates).max(0)).all()


def test_a_random_walk_has_the_variance_that_theory_predicts():
    found = subspace.principal_axes(points_of(torch.randn(100, 20_000).cumsum(0)), k=2)
    assert found.explained == pytest.approx([6 / (math.pi * k) ** 2 for k in (1, 2)], abs=0.01)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("stride", "rank"), [(0, 0), (1e-3, 1)])
def test_rounding_is_not_taken_for_an_axis(dtype, stride, rank):
    start, direction = torch.randn(2, 500, dtype=dtype)
    rows = [start + stride * t * direction for t in range(6)]
    assert len(subspace.principal_axes(points_of(rows), k=2).axes) == rank


def test_a_complex_number_counts_as_its_two_parts():
    rows = torch.randn(6, 20, dtype=torch.complex128).cumsum(0)
    found = subspace.principal_axes([{"w": row.conj()} for row in rows], k=2)
    pairs = subspace.principal_axes([{"w": torch.stack([r.real, -r.imag], 1)} for r in rows], k=2)
    np.testing.assert_allclose(found.coordinates, pairs.coordinates)
    for axis, expected in zip(found.axes, pairs.axes, strict=True):
        torch.testing.assert_close(torch.view_as_real(axis["w"]), expected["w"])
