"""Landscapes of a model with complex parameters, as a Fourier layer has."""

import numpy as np
import pytest
import torch
from support.jobs import assert_same_bits, fit, loss, samples
from support.landscapes import by_hand, means_at
from torch import nn

import thalweg as tw
from thalweg.core import tensor_files

BATCHES = [samples()]


class Fourier(nn.Module):
    def __init__(self):
        super().__init__()
        self.modes = nn.Parameter(torch.randn(4, 4, dtype=torch.cfloat))
        self.register_buffer("shift", torch.randn(4, dtype=torch.cfloat))
        self.head = nn.Linear(6, 3)

    def forward(self, x):
        return self.head(torch.fft.irfft(torch.fft.rfft(x) @ self.modes + self.shift))


@pytest.mark.parametrize("at_once", [None, 4])
@pytest.mark.parametrize("plane", ["random", "pca"])
def test_a_plane_moves_complex_parameters(plane, at_once):
    run = fit(Fourier)
    along = run if plane == "pca" else None
    found = tw.landscape(run.model, loss, BATCHES, along=along, size=3, points_at_once=at_once)
    assert all(direction["modes"].imag.any() for direction in found.directions)
    assert "recorded calls" in found.fast_paths
    expected = by_hand(run.model, loss, BATCHES, found)["loss"]
    np.testing.assert_allclose(found.loss, expected, rtol=1e-5)
    assert_same_bits(tw.Landscape.load(found.save("a.safetensors")).directions, found.directions)
    if plane == "pca":
        states = map(tensor_files.load, run.snapshots.values())
        true = [means_at(run.model, loss, BATCHES, state)["loss"] for state in states]
        np.testing.assert_allclose(found.path_loss, true, rtol=1e-5)


def test_a_line_blends_complex_parameters_and_buffers_from_a_file():
    model, other = Fourier(), Fourier().state_dict()
    torch.save(other, "other.pt")
    found = tw.line(model, loss, BATCHES, between=(model, "other.pt"), size=3)
    own = model.state_dict()
    blends = [{name: (1 - t) * own[name] + t * other[name] for name in own} for t in (0, 0.5, 1)]
    expected = [means_at(model, loss, BATCHES, blend)["loss"] for blend in blends]
    np.testing.assert_allclose(found.loss, expected, rtol=1e-5)


def test_a_complex_parameter_leaves_the_random_directions_of_the_others_as_they_are():
    model = Fourier()
    (mixed, _), (alone, _) = (
        tw.landscape(m, loss, BATCHES, size=3).directions for m in (model, model.head)
    )
    assert torch.equal(mixed["head.weight"], alone["weight"])
    torch.testing.assert_close(mixed["modes"].norm(dim=1), model.modes.data.norm(dim=1))
