"""How many copies of the weights diagnostics hold, and that frozen ones are left as they were."""

import copy
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from support.jobs import Stop, assert_same_bits, fit, loader, loss, samples, stop_at
from support.landscapes import by_hand, means_at, walk
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import thalweg as tw
from thalweg.core import tensor_files, torch_compat
from thalweg.weights import bits, subspace

BATCHES = [samples(4)]
WIDTH, DEPTH = 192, 16
LAYER = 4 * WIDTH**2  # bytes
IN_TRANSIT = 3 / DEPTH  # copies. A layer or two may be held while they are hashed or compared.


class PeakBytes(TorchDispatchMode):
    """The most bytes that the tensors made within the block have held at once."""

    def __init__(self):
        super().__init__()
        self.peak, self._live = 0, weakref.WeakKeyDictionary()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        given = [t.untyped_storage() for t in tree_leaves((args, kwargs)) if torch.is_tensor(t)]
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            memory = tensor.untyped_storage()
            # A mapped file takes only the pages that are read, and not for long.
            if memory not in given and "from_file" not in str(function):
                self._live[memory] = memory.nbytes()
                self.peak = max(self.peak, sum(self._live.values()))
        return result


@pytest.fixture(autouse=True)
def _pieces_in_proportion(monkeypatch):
    monkeypatch.setattr(subspace, "_BLOCK", 2**14)
    monkeypatch.setattr(bits, "_PIECE", 2**14)


class Transposed(nn.Linear):
    def forward(self, x):
        return x @ self.weight.T  # which a trace keeps as a constant


def deep():
    hidden = (kind(WIDTH, WIDTH, bias=False) for kind in [nn.Linear, Transposed] * (DEPTH // 2))
    model = nn.Sequential(nn.Linear(6, WIDTH), nn.Sequential(*hidden), nn.Linear(WIDTH, 3))
    for layer in model[1]:
        nn.init.normal_(layer.weight, std=WIDTH**-0.5)
    return model


def adapted():
    """Trains a little on both sides of a frozen base, so that gradients pass through it."""
    model = deep()
    model[0] = nn.Sequential(nn.Linear(6, 2), nn.Linear(2, WIDTH).requires_grad_(False))
    model[2] = nn.Sequential(nn.Linear(WIDTH, 2).requires_grad_(False), nn.Linear(2, 3))
    model[1].requires_grad_(False)
    return model


def copies_held_by(call, *arguments, **options):
    with PeakBytes() as memory:
        call(*arguments, **options)
    return memory.peak / (DEPTH * LAYER)


def trained(model):
    return fit(model, train=loader(24), recipe=tw.Recipe(steps=3, lr=1e-3))


def sharing_the_base(model):
    """State dicts as a user's own loop keeps them: only what is trained is copied."""
    trainable = {name for name, p in model.named_parameters() if p.requires_grad}
    return [model.state_dict() | {name: state[name] for name in trainable} for state in walk(model)]


CALLS = {
    "pca": lambda run: tw.landscape(run.model, loss, BATCHES, along=run, size=3),
    "state dicts": lambda run: tw.landscape(run.model, loss, BATCHES, along=run.states, size=3),
    "line": lambda run: tw.line(run.model, loss, BATCHES, between=(run.states[0], run), size=3),
    "sharpness": lambda run: tw.sharpness(run.model, loss, BATCHES),
    "spectrum": lambda run: tw.curvature.spectrum(run.model, loss, BATCHES),
    "diagnose": lambda run: tw.diagnose(
        run, loss, BATCHES, parts=["pca", "random", "hessian", "spectrum", "stability"], size=3
    ),
}


@pytest.mark.many_cases
@pytest.mark.parametrize("name", CALLS)
def test_a_frozen_base_is_never_copied(name):
    run = trained(adapted)
    run.states, before = sharing_the_base(run.model), copy.deepcopy(run.model)
    assert copies_held_by(CALLS[name], run) < IN_TRANSIT
    assert_same_bits(run.model, before)


def test_diagnose_copies_no_base_from_the_checkpoint_of_an_unfinished_run():
    with pytest.raises(Stop):
        fit(adapted, checkpoint_every=1, hooks=[stop_at(5)])
    run = tw.Run.open(next(Path("runs").iterdir()), model=adapted)
    assert copies_held_by(tw.diagnose, run, loss, BATCHES, parts=["pca"], size=3) < IN_TRANSIT


@pytest.mark.many_cases
@pytest.mark.parametrize("moved", [False, True])
@pytest.mark.parametrize("through", ["landscape", "diagnose"])
def test_the_pca_plane_of_a_fully_trained_model_holds_three_copies(through, moved):
    run = trained(deep)
    if moved:  # so the model's own weights are not the centre's
        run.model.load_state_dict(deep().state_dict())
    before = copy.deepcopy(run.model)
    if through == "diagnose":
        copies = copies_held_by(tw.diagnose, run, loss, BATCHES, parts=["pca"], size=3)
    else:
        copies = copies_held_by(CALLS["pca"], run)
    assert 3 <= copies < 3.2
    assert_same_bits(run.model, before)


def test_a_plane_over_a_frozen_base_is_right_and_its_file_is_small():
    run = trained(adapted)
    found = tw.landscape(run.model, loss, BATCHES, along=run, size=3)
    np.testing.assert_allclose(found.loss, by_hand(run.model, loss, BATCHES, found)["loss"], 1e-5)
    path = found.save("plane.safetensors")
    assert path.stat().st_size < LAYER
    assert tensor_files.load(path)["landscape_format"] == 2
    assert_same_bits(tw.Landscape.load(path).directions, found.directions)

    save_file({name: part.mul_(1) for name, part in found.directions[0].items()}, "u.safetensors")

    again = tw.planes.Directions(*found.directions)
    assert copies_held_by(tw.landscape, run.model, loss, BATCHES, along=again, size=3) < IN_TRANSIT


def test_a_stored_plane_over_a_frozen_weight_keeps_opening():
    found = tw.Landscape.load(Path(__file__).parents[1] / "stored/format-2-landscape.safetensors")
    assert torch.equal(found.directions[1]["0.weight"], torch.zeros(1, 2**14))
    assert found.directions[1]["1.weight"].any()


@pytest.mark.parametrize("stored", [False, True])
def test_a_frozen_weight_in_which_snapshots_differ_moves_and_is_put_back(stored):
    model = adapted()
    states, before = sharing_the_base(model), copy.deepcopy(model)
    states[0]["1.3.weight"] = -model[1][3].weight  # while the others hold the model's own tensor
    true = [means_at(model, loss, BATCHES, state)["loss"] for state in states]
    if stored:
        for number, state in enumerate(states):
            save_file(state, f"{number}.safetensors")
        states = [f"{number}.safetensors" for number in range(len(states))]

    found = tw.landscape(model, loss, BATCHES, along=states, size=3)

    assert_same_bits(model, before)
    np.testing.assert_allclose(found.path_loss, true, rtol=1e-5)
    np.testing.assert_allclose(found.loss, by_hand(model, loss, BATCHES, found)["loss"], rtol=1e-4)


def test_a_direction_may_move_a_frozen_weight():
    model = adapted()
    before = copy.deepcopy(model)
    along = tw.planes.Directions(*({f"1.{i}.weight": torch.eye(WIDTH) / 9} for i in (0, 1)))
    found = tw.landscape(model, loss, BATCHES, along=along, size=3)
    assert_same_bits(model, before)
    np.testing.assert_allclose(found.loss, by_hand(model, loss, BATCHES, found)["loss"], rtol=1e-5)


def test_diagnose_measures_the_runs_frozen_weights_and_gives_the_users_back():
    run = trained(adapted)
    expected = means_at(run.model, loss, BATCHES, load_file(run.path / "model.safetensors"))["loss"]
    run.model[1][0].weight.data.mul_(3)
    before = copy.deepcopy(run.model)
    found = tw.diagnose(run, loss, BATCHES, parts=["random", "stability"], size=3)
    assert found["random"].centre_loss == pytest.approx(expected)
    assert_same_bits(run.model, before)


class Merging(nn.Linear):
    """Adds its adapter into the frozen weight in eval mode, as loralib's layers do."""

    def __init__(self):
        super().__init__(WIDTH, WIDTH, bias=False)
        self.weight.requires_grad_(False)
        self.gain = nn.Parameter(torch.full((), 0.3))

    def train(self, mode=True):
        if mode != self.training:
            self.weight.data.diagonal().add_(self.gain.detach(), alpha=-1 if mode else 1)
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + (self.gain * x if self.training else 0)


class Renormed(nn.Module):
    """A frozen table that scales down the rows which are looked up."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(WIDTH, WIDTH, max_norm=1).requires_grad_(False)

    def forward(self, x):
        return x + self.table(torch.arange(len(x)))


class Replaced(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH, bias=False)
        self.requires_grad_(False)

    def forward(self, x):
        self.weight.data = self.weight.clamp(-0.05, 0.05)
        return super().forward(x)


DIAGNOSTICS = {
    "landscape": lambda model, data: tw.landscape(model, loss, data, size=3, store="store"),
    "lines": lambda model, data: tw.line(model, loss, data, directions=2, size=3),
    "sharpness": lambda model, data: tw.sharpness(model, loss, data),
}


@pytest.mark.many_cases
@pytest.mark.parametrize("name", DIAGNOSTICS)
@pytest.mark.parametrize(
    ("layer", "mode"), [(Merging, True), (Merging, False), (Renormed, True), (Replaced, True)]
)
def test_only_the_frozen_weights_that_the_model_writes_are_copied(layer, mode, name):
    model, data = adapted(), [samples(4), samples(7)]
    model[1][2] = layer()
    before = copy.deepcopy(model.train(mode))
    assert copies_held_by(DIAGNOSTICS[name], model, data) < 0.5
    assert_same_bits(model, before)


def test_an_embedding_gives_a_merging_model_its_bits_back():
    model = adapted()
    model[1][2] = Merging()
    before = copy.deepcopy(model)
    tw.embedding.embed(model, [samples(12)])
    assert_same_bits(model, before)


def writing_late(model, batch):
    if len(batch[0]) > 4:
        model[1][5].weight.data.mul_(0.99)
    return F.cross_entropy(model(batch[0]), batch[1])


def test_a_write_that_only_a_later_batch_makes_is_undone():
    model = adapted()
    before = copy.deepcopy(model)
    tw.landscape(model, writing_late, [samples(4), samples(7)], size=3, fast=False)
    assert_same_bits(model, before)


def test_a_write_that_torch_does_not_see_is_reported():
    def through_numpy(model, batch):
        model[1][5].weight.numpy()[0, 0] += 0.1
        return loss(model, batch)

    with pytest.warns(UserWarning, match="changed the frozen parameter '1.5.weight'"):
        tw.landscape(adapted(), through_numpy, BATCHES, size=3, fast=False)


def test_a_torch_that_cannot_show_writes_has_every_weight_copied(monkeypatch):
    monkeypatch.setattr(torch_compat, "can_watch_writes", lambda: False)
    model = adapted()
    before = copy.deepcopy(model)
    tw.landscape(model, writing_late, [samples(4), samples(7)], size=3, fast=False)
    assert_same_bits(model, before)
