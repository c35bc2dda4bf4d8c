"""Models that merge or cache weights in eval mode, against plain evaluation of a fresh copy."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from support.jobs import assert_same_bits, fit, loss, mlp, samples
from support.landscapes import by_hand, means_at, walk
from torch import nn

import thalweg as tw

BATCHES = [samples(9), samples(5, seed=1)]
NOTICE = "without shortcuts, since the model merges or caches weights in eval mode"


class Adapter(nn.Linear):
    """Adds a low-rank product into its frozen weight in eval mode, and notes that in a flag."""

    def __init__(self):
        super().__init__(6, 6)
        self.weight.requires_grad_(False)
        self.down, self.up = nn.Parameter(torch.randn(2, 6)), nn.Parameter(torch.randn(6, 2) / 3)
        self.merged = False

    def train(self, mode=True):
        if self.merged == mode:
            self.weight.data += (-1 if mode else 1) * (self.up @ self.down).detach()
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        if self.merged:
            return super().forward(x)
        return super().forward(x) + F.dropout(x, 0.5, self.training) @ self.down.T @ self.up.T

    def formula(self, x):
        return F.linear(x, self.weight + self.up @ self.down, self.bias)


class NewAdapter(Adapter):
    """Goes by its mode alone, and starts at zero, so merging changes nothing at first."""

    def __init__(self):
        super().__init__()
        nn.init.zeros_(self.up)

    def train(self, mode=True):
        self.weight.data = self.weight + (self.training - mode) * (self.up @ self.down).detach()
        return nn.Linear.train(self, mode)

    def forward(self, x):
        return self.formula(x) if self.training else F.linear(x, self.weight, self.bias)


class Cached(nn.Linear):
    """Keeps a function of its weight from the first call in eval mode until `train()`."""

    def __init__(self):
        super().__init__(6, 6)
        self.kept = SimpleNamespace(by_device={})

    def train(self, mode=True):
        if mode:
            self.kept.by_device.clear()
        return super().train(mode)

    def forward(self, x):
        if self.training:
            return self.formula(F.dropout(x, 0.5))
        return F.linear(x, self.kept.by_device.setdefault("cpu", self.weight.tanh()), self.bias)

    def formula(self, x):
        return F.linear(x, self.weight.tanh(), self.bias)


class CachedAtOnce(Cached):
    """Fills its cache in `eval()`, out of autograd's sight."""

    @torch.no_grad()
    def train(self, mode=True):
        self.kept = None if mode else self.weight.tanh()
        return nn.Linear.train(self, mode)

    def forward(self, x):
        return self.formula(x) if self.training else F.linear(x, self.kept, self.bias)


class CachedNumber(nn.Linear):
    """Has no `train()` of its own, and caches a Python number."""

    def __init__(self):
        super().__init__(6, 6)
        self.gain = None

    def forward(self, x):
        if self.training:
            self.gain = None
            return self.formula(x)
        self.gain = self.gain or self.weight.norm().item()
        return super().forward(x) * self.gain

    def formula(self, x):
        return super().forward(x) * self.weight.norm()


class CachedInBuffer(nn.Linear):
    """Writes its unit rows, which no change of scale affects, into a buffer that it has."""

    def __init__(self):
        super().__init__(6, 6, bias=False)
        self.register_buffer("rows", torch.zeros(6, 6), persistent=False)
        self.filled = False

    def train(self, mode=True):
        self.filled = False
        return super().train(mode)

    def forward(self, x):
        if self.training:
            return self.formula(x)
        if not self.filled:
            self.rows.copy_(F.normalize(self.weight.detach()))
            self.filled = True
        return F.linear(x, self.rows)

    def formula(self, x):
        return F.linear(x, F.normalize(self.weight))


LAYERS = [Adapter, NewAdapter, Cached, CachedAtOnce, CachedNumber, CachedInBuffer]


def net(layer):
    return nn.Sequential(layer(), nn.Tanh(), nn.Dropout(0.5), nn.Linear(6, 3))


def arriving(model, mode):
    """Return a copy that is in training mode, or has been validated, wholly or in its layer."""
    model = copy.deepcopy(model)
    if mode != "training":
        (model if mode == "eval" else model[0]).eval()
        if not isinstance(model[0], CachedNumber):  # whose cache no train() would clear
            with torch.no_grad():
                loss(model, BATCHES[0])
    return model


def state_of(model):
    modes = [module.training for module in model.modules()]
    flags = [getattr(model[0], name, None) for name in ("merged", "gain")]
    return copy.deepcopy([model.state_dict(), modes, flags, torch.get_rng_state()])


@pytest.mark.parametrize("mode", ["training", "eval", "mixed"])
@pytest.mark.parametrize("plane", ["random", "pca", "hessian"])
@pytest.mark.parametrize("layer", LAYERS)
def test_every_point_equals_plain_evaluation(layer, plane, mode, capsys):
    original = net(layer)
    model, states = arriving(original, mode), walk(original)
    along = {"random": tw.planes.Random("none"), "pca": states, "hessian": tw.planes.Hessian()}
    before = state_of(model)

    found = tw.landscape(model, loss, BATCHES, along=along[plane], size=3)

    assert_same_bits(state_of(model), before)
    assert (found.fast_paths, capsys.readouterr().err.count(NOTICE)) == ((), 1)
    expected = by_hand(original, loss, BATCHES, found)["loss"]
    np.testing.assert_allclose(found.loss, expected, rtol=1e-5)
    if plane == "pca":
        true = [means_at(original, loss, BATCHES, state)["loss"] for state in states]
        np.testing.assert_allclose(found.path_loss, true, rtol=1e-5)
    after = means_at(model, loss, BATCHES, {})["loss"]
    assert after == pytest.approx(means_at(original, loss, BATCHES, {})["loss"])


@pytest.mark.parametrize("mode", ["training", "eval"])
@pytest.mark.parametrize("layer", LAYERS)
def test_a_line_joins_the_weights_that_its_models_have_in_training(layer, mode):
    first, second = net(layer), net(layer)
    ends = arriving(first, mode), arriving(second, "eval")
    before = [state_of(end) for end in ends]

    found = tw.line(ends[0], loss, BATCHES, between=ends, size=3)

    assert_same_bits([state_of(end) for end in ends], before)
    a, b = first.state_dict(), second.state_dict()
    blends = [{name: a[name].lerp(b[name], t) for name in a} for t in (0.0, 0.5, 1.0)]
    expected = [means_at(first, loss, BATCHES, blend)["loss"] for blend in blends]
    np.testing.assert_allclose(found.loss, expected, rtol=1e-5)


@pytest.mark.parametrize("mode", ["training", "eval"])
@pytest.mark.parametrize("layer", LAYERS)
def test_the_hessian_is_that_of_the_formula(layer, mode):
    original, (x, y) = net(layer), samples()
    trainable = {name: p for name, p in original.named_parameters() if p.requires_grad}
    vector = {name: torch.randn_like(p) for name, p in trainable.items()}
    value = F.cross_entropy(original[3](original[0].formula(x).tanh()), y)
    gradient = torch.autograd.grad(value, [*trainable.values()], create_graph=True)
    expected = torch.autograd.grad(gradient, [*trainable.values()], [*vector.values()])
    model = arriving(original, mode)
    before = state_of(model)

    found = tw.curvature.hessian_product(model, loss, [(x[:9], y[:9]), (x[9:], y[9:])], vector)

    assert_same_bits(state_of(model), before)
    torch.testing.assert_close(tuple(found.values()), expected)


def test_a_hessian_that_autograd_cannot_reach_is_refused():
    class Hidden(CachedAtOnce):
        def forward(self, x):
            return super().forward(F.dropout(x, 0.5, self.training))

    model = net(Hidden)
    before = state_of(model)
    with pytest.raises(tw.curvature.NoCurvatureError, match=r"0 \(Hidden\) merges or caches"):
        tw.sharpness(model, loss, BATCHES)
    assert_same_bits(state_of(model), before)


def test_diagnose_loads_a_run_into_a_merged_model_and_finds_its_results_again(capsys):
    run = fit(lambda: net(Adapter))
    original = copy.deepcopy(run.model)
    before, parts = state_of(run.model.eval()), ["embedding", "pca", "line"]
    found = tw.diagnose(run, loss, BATCHES, parts=parts, size=3)
    assert_same_bits(state_of(run.model), before)

    states = map(load_file, run.snapshots.values())
    true = [means_at(original, loss, BATCHES, state)["loss"] for state in states]
    np.testing.assert_allclose(found["pca"].path_loss, true, rtol=1e-5)
    np.testing.assert_allclose(found["line"].loss[[0, -1]], [true[0], true[-1]], rtol=1e-5)
    capsys.readouterr()
    run.model.train()
    tw.diagnose(run, loss, BATCHES, parts=parts, size=3)
    assert "measured" not in capsys.readouterr().err


@pytest.mark.parametrize("calls", [1, 4, 12])
def test_an_interrupted_landscape_leaves_a_merged_model_as_it_was(calls):
    model, left = net(Adapter).eval(), iter(range(calls))

    def interrupted(model, batch):
        if next(left, None) is None:
            raise KeyboardInterrupt
        return loss(model, batch)

    before = state_of(model)
    with pytest.raises(KeyboardInterrupt):
        tw.landscape(model, interrupted, BATCHES, size=3)
    assert_same_bits(state_of(model), before)


class FrozenNorm(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(6, 6), nn.BatchNorm1d(6))

    def train(self, mode=True):
        super().train(mode)
        self[1].eval()
        return self


class InferenceOnly(nn.Linear):
    def __init__(self):
        super().__init__(6, 6)
        self.training = False

    def train(self, mode=True):
        assert not mode
        return self


class Remembering(nn.Linear):
    """Keeps a constant table and its last output, neither of which goes stale."""

    def __init__(self):
        super().__init__(6, 6)
        self.table = None

    def forward(self, x):
        self.table = torch.arange(6.0).cos() if self.table is None else self.table
        self.last = super().forward(x + self.table)
        return self.last


@pytest.mark.parametrize(
    "layer", [FrozenNorm, InferenceOnly, Remembering, lambda: Cached().requires_grad_(False)]
)
def test_a_model_that_follows_its_weights_in_eval_mode_keeps_the_shortcuts(layer):
    model = net(layer).eval()
    original = copy.deepcopy(model)
    found = tw.landscape(model, loss, BATCHES[:1], size=3)
    assert "recorded calls" in found.fast_paths
    assert not any(module.training for module in model.modules())
    expected = by_hand(original, loss, BATCHES[:1], found)["loss"]
    np.testing.assert_allclose(found.loss, expected, rtol=1e-5)


def test_an_ordinary_model_is_observed_with_one_call_for_all_lines():
    calls = []

    def counted(model, batch):
        calls.append(None)
        return loss(model, batch)

    tw.line(mlp(), counted, BATCHES, directions=4, size=3, fast=False)
    assert len(calls) == 1 + 4 * 3 * len(BATCHES)


def test_the_attention_biases_of_levit_move():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_sizes": [16, 16, 16], "num_attention_heads": [1] * 3, "key_dim": [8] * 3}
    config = transformers.LevitConfig(image_size=32, depths=[1] * 3, initializer_range=0.4, **sizes)
    original = transformers.LevitForImageClassification(config)
    batches = [{"pixel_values": torch.randn(4, 3, 32, 32), "labels": torch.arange(4) % 2}]

    def objective(model, batch):
        return model(**batch).loss

    model = copy.deepcopy(original).eval()
    objective(model, batches[0])
    biases = {name: p for name, p in model.named_parameters() if "attention_biases" in name}
    u, v = ({name: 5 * torch.randn_like(p) for name, p in biases.items()} for _ in range(2))
    found = tw.landscape(model, objective, batches, along=tw.planes.Directions(u, v), size=3)
    expected = by_hand(original, objective, batches, found)["loss"]
    assert np.ptp(expected) > 1e-3 * expected.mean()
    np.testing.assert_allclose(found.loss, expected, rtol=1e-5)


@pytest.mark.parametrize("layer", LAYERS)
def test_the_critical_rate_is_where_plain_evaluation_gives_the_same_loss(layer):
    original = net(layer)
    model, start = arriving(original, "eval"), original.state_dict()
    before = state_of(model)

    rate = tw.curvature.stability(model, loss, [samples()]).critical_rate

    assert_same_bits(state_of(model), before)
    x, y = samples()
    named = {name: p for name, p in original.named_parameters() if p.requires_grad}
    value = F.cross_entropy(original[3](original[0].formula(x).tanh()), y)
    gradient = dict(zip(named, torch.autograd.grad(value, [*named.values()]), strict=True))
    below, above = (
        means_at(
            original, loss, [(x, y)], {n: w - r * gradient.get(n, 0) for n, w in start.items()}
        )
        for r in (0.98 * rate, 1.02 * rate)
    )
    assert below["loss"] < value < above["loss"]
