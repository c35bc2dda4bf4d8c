import copy
import itertools
import math
import multiprocessing
import random
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.stats import wasserstein_distance
from support.jobs import Stop, assert_same_bits, fit, loader, loss, mlp, noisy_net, samples, stop_at
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import thalweg as tw
from thalweg import curvature
from thalweg.diagnostics.curvature import hessian, inner_products, lanczos, progress

X, Y = samples(24)
BATCHES = [(X[:5], Y[:5]), (X[5:], Y[5:])]  # unequal, so a mean of means would be wrong


def doubled(batches):
    return [(x.double(), y) for x, y in batches]


def dense(model, x=X, y=Y):
    """The Hessian in float64, by torch's own functional route."""
    model = copy.deepcopy(model).double().eval()
    named = {name: p for name, p in model.named_parameters() if p.requires_grad}

    def of(flat):
        pieces = flat.split([p.numel() for p in named.values()])
        weights = {n: t.view_as(p) for (n, p), t in zip(named.items(), pieces, strict=True)}
        return F.cross_entropy(torch.func.functional_call(model, weights, x.double()), y)

    with sdpa_kernel(SDPBackend.MATH):
        return torch.autograd.functional.hessian(of, flat(named)).numpy()


def flat(vector):
    return torch.cat([tensor.detach().flatten() for tensor in vector.values()])


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(3, 1, 4, batch_first=True, norm_first=True)
        self.head = nn.Linear(6, 3)

    def forward(self, x):
        return self.head(self.layer(x.view(-1, 2, 3)).flatten(1))


class Odd(nn.Module):
    """Has a frozen layer, an unused one, tied weights and an operation in place."""

    def __init__(self):
        super().__init__()
        self.frozen, self.unused = nn.Linear(6, 6).requires_grad_(False), nn.Linear(3, 3)
        self.first, self.second, self.head = nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 3)
        self.second.weight = self.first.weight

    def forward(self, x):
        return self.head(self.second(self.first(self.frozen(x)).relu_()).tanh())


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.cell = nn.Embedding(2, 2), nn.LSTM(2, 3, batch_first=True)

    def forward(self, x):
        return 4 * self.cell(self.table((x > 0).long()))[0][:, -1]


def tiny():
    return nn.Linear(6, 3)


@pytest.mark.many_cases
@pytest.mark.parametrize("network", [mlp, noisy_net, Attention, Odd, Recurrent, tiny])
def test_both_ends_match_the_dense_hessian(network):
    model = network()
    matrix = dense(model)
    values = np.linalg.eigvalsh(matrix)
    for dtype, data, error in (torch.float, BATCHES, 1e-4), (torch.double, doubled(BATCHES), 1e-11):
        top = tw.sharpness(model.to(dtype), loss, data, k=3)
        bottom = curvature.lowest(model, loss, data, k=2)
        for found, expected in (top, values[::-1][:3]), (bottom, values[:2]):
            np.testing.assert_allclose(found.eigenvalues, expected, atol=error * values[-1], rtol=0)
            vectors = np.stack([flat(vector) for vector in found.eigenvectors], axis=1)
            np.testing.assert_allclose(vectors.T @ vectors, np.eye(len(expected)), atol=1e-4)
            assert abs(matrix @ vectors - vectors * expected).max() < error**0.5 * values[-1]


@pytest.mark.many_cases
@pytest.mark.parametrize("k", [1, 40, 41, 122, 123])
def test_any_k_up_to_the_number_of_parameters(k):
    model = mlp().double()
    expected = np.linalg.eigvalsh(dense(model))[::-1][:k]
    found = tw.sharpness(model, loss, doubled(BATCHES), k=k).eigenvalues
    np.testing.assert_allclose(found, expected, atol=1e-9)


def test_a_repeated_eigenvalue_is_found_as_often_as_it_occurs():
    x = torch.randn(200, 60)
    data = [(x, torch.zeros(200, 3))]  # three outputs, so the Hessian is three equal blocks
    expected = np.linalg.eigvalsh(x.T @ x / 600)[::-1].repeat(3)[:4]
    found = tw.sharpness(nn.Linear(60, 3, bias=False), "l2_loss", data, k=4)
    np.testing.assert_allclose(found.eigenvalues, expected, rtol=1e-4)
    vectors = torch.stack([flat(vector) for vector in found.eigenvectors])
    torch.testing.assert_close(vectors @ vectors.T, torch.eye(4), atol=1e-4, rtol=0)


def quadratic(values):
    """Return a model and a loss whose Hessian has these eigenvalues, and the matrix itself."""
    turn, _ = torch.linalg.qr(torch.randn(len(values), len(values), dtype=torch.float64))
    matrix = turn * torch.tensor(values) @ turn.T

    def form(model, batch):
        return model.weight[0] @ matrix.to(model.weight) @ model.weight[0] / 2

    return nn.Linear(len(values), 1, bias=False), form, matrix.numpy()


BULK = np.linspace(-1, 1, 100).tolist()
SPECTRA = {
    "clustered": [5.0, 4.999, 4.99, 4.9, 4.89, *BULK],
    "repeated": [5.0, 5.0, 5.0, 3.0, 3.0, -4.0, -4.0, *BULK],
    "mostly negative": [-500.0, -100.0, 2.0, *BULK],
    "all negative": [value - 3 for value in BULK],
    "two values": [2.0] * 2 + [1.0] * 50,
    "rank one": [7.0] + [0.0] * 50,
    "barely too large to build": BULK[::3],
}


@pytest.mark.many_cases
@pytest.mark.parametrize("k", [1, 4])
@pytest.mark.parametrize("name", SPECTRA)
def test_a_spectrum_that_is_hard_to_search(name, k):
    values = np.sort(SPECTRA[name])
    model, form, matrix = quadratic(values)
    for dtype, tolerance in (torch.float, 4e-4), (torch.double, 2e-8):
        for search, expected in (tw.sharpness, values[::-1][:k]), (curvature.lowest, values[:k]):
            found = search(model.to(dtype), form, BATCHES[:1], k=k)
            bounds = tolerance * (abs(expected) + 0.01 * abs(values).max())
            assert (abs(found.eigenvalues - expected) <= bounds).all()
            vectors = np.stack([flat(vector) for vector in found.eigenvectors], axis=1)
            np.testing.assert_allclose(vectors.T @ vectors, np.eye(k), atol=1e-5)
            residuals = np.linalg.norm(matrix @ vectors - vectors * found.eigenvalues, axis=0)
            assert (residuals <= 2 * bounds.max()).all()


def diagonal(entries):
    """Return a model and a loss whose Hessian is this diagonal matrix."""
    model = nn.Linear(len(entries), 1, bias=False)
    return model, lambda model, batch: (entries * model.weight.square()).sum() / 2


def test_an_outlier_that_the_start_barely_touches_is_found():
    entries = torch.ones(10**5)
    entries[7] = 2
    found = tw.sharpness(*diagonal(entries), BATCHES[:1], tolerance=0.02)
    assert found.eigenvalues[0] == pytest.approx(2, 1e-5)


def test_inner_products_of_many_entries_keep_their_digits():
    vector = torch.randn(2**23)
    exact = float(vector.double().square().sum())
    assert inner_products.dot(vector, vector) == pytest.approx(exact, 1e-5)
    assert inner_products.inner_products(vector[None], vector)[0] == pytest.approx(exact, 1e-5)


def test_a_search_that_does_not_converge_says_how_far_it_came(monkeypatch):
    monkeypatch.setattr(lanczos, "_MOST_RESTARTS", 1)
    with pytest.warns(UserWarning, match=r"tolerance=1e-06, so the search has stopped at 0\.0"):
        found = tw.sharpness(*diagonal(torch.linspace(0, 1, 500)), BATCHES[:1], tolerance=1e-6)
    assert 0.97 < found.eigenvalues[0] <= 1


def test_a_lone_batch_is_differentiated_once_and_searched_in_few_products(monkeypatch):
    monkeypatch.setattr(hessian, "_KEPT_ENTRIES", 0)
    model, calls, grad = mlp(), [], torch.autograd.grad
    monkeypatch.setattr(torch.autograd, "grad", lambda *a, **k: calls.append(k) or grad(*a, **k))
    tw.sharpness(model, loss, [(X, Y)])
    assert sum("create_graph" in options for options in calls) == 1
    assert len(calls) <= 1 + 20


class HostCopies(TorchFunctionMode):
    """Notes the size of each tensor of floats that a call would take from a GPU to the host."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, given = getattr(function, "__name__", ""), [*args, *(kwargs or {}).values()]
        to_host = name == "to" and any(isinstance(x, str) and x == "cpu" for x in given)
        result = function(*args, **kwargs or {})
        if to_host or name in ("cpu", "numpy", "tolist", "__array__"):
            self.sizes.append(args[0].numel() * args[0].is_floating_point())
        elif isinstance(result, torch.Tensor) and result.is_meta:  # made without naming a device
            self.sizes.append(result.numel())
        return result


class Switching(nn.Sequential):
    def train(self, mode=True):  # so that it is also tried at nudged weights
        return super().train(mode)


def stability_under_adam(model, loss, data):
    return curvature.stability(model, loss, data, optimizer=torch.optim.Adam(model.parameters()))


SEARCHES = {
    "sharpness": (lambda *job: tw.sharpness(*job, k=2), 2),
    "lowest": (curvature.lowest, 1),
    "trace": (lambda *job: curvature.trace(*job, vectors=3), 0),
    "spectrum": (lambda *job: curvature.spectrum(*job, vectors=3, nodes=4), 0),
    "by layer": (curvature.sharpness_by_layer, 0),
    "stability": (curvature.stability, 0),
    "preconditioned": (stability_under_adam, 0),
    "probe": (lambda model, *rest: curvature.sharpness_probe(*rest)(model), 0),
}


@pytest.mark.parametrize("name", SEARCHES)
def test_only_the_eigenvectors_that_are_returned_go_to_the_host(name):
    (search, returned), model = SEARCHES[name], Switching(*mlp())
    # On a GPU, a tensor that is made without naming a device would be on the host.
    with HostCopies() as copies, torch.device("meta"):
        search(model, loss, [(X[:5], Y[:5])])
    assert [size for size in copies.sizes if size > 30] == [returned * 123] * bool(returned)


def top_of_block(model, names):
    named = {name: p for name, p in model.named_parameters() if p.requires_grad}
    within = np.concatenate([np.full(p.numel(), name in names) for name, p in named.items()])
    return np.linalg.eigvalsh(dense(model)[np.ix_(within, within)])[-1]


@pytest.mark.parametrize("width", [8, 40])
def test_a_block_that_is_0_but_for_rounding_is_no_error(width):
    def attend(model, batch):  # whose softmax ignores the keys' bias
        q, k, v = (layer(batch) for layer in model)
        return (torch.softmax(q @ k.mT, -1) @ v).square().mean()

    model = nn.ModuleList(nn.Linear(width, width) for _ in range(3))
    for layer in model:
        layer.weight.requires_grad_(False)
    found = tw.curvature.sharpness_by_layer(model, attend, [torch.randn(4, 5, width)])
    assert abs(found["1"]) < 1e-5
    assert found["2"] == pytest.approx(2 / width, rel=1e-3)


def test_a_layers_sharpness_is_that_of_its_diagonal_block():
    model = Odd()
    blocks = {name: {f"{name}.weight", f"{name}.bias"} for name in ("unused", "first", "head")}
    blocks["second"] = {"first.weight", "second.bias"}  # tied
    found = curvature.sharpness_by_layer(model, loss, BATCHES)
    assert list(found) == ["unused", "first", "second", "head"]
    assert found == pytest.approx({n: top_of_block(model, own) for n, own in blocks.items()}, 1e-3)


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(6))
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(6, 6), nn.LayerNorm(6)) for _ in "ab")
        self.head = nn.Linear(6, 3)

    def forward(self, x):
        for block in self.blocks:
            x = x + block(x * self.gain).tanh()
        return self.head(x)


@pytest.mark.many_cases
@pytest.mark.parametrize(
    ("layers", "names"),
    [
        ("blocks.*", ["blocks.0", "blocks.1"]),
        (["head", "blocks"], ["blocks.0", "blocks.1", "head"]),
        ("*", ["blocks.0", "blocks.1", "head"]),
        ("blocks.?.1", ["blocks.0.1", "blocks.1.1"]),
    ],
)
def test_patterns_choose_the_outermost_layers_as_blocks(layers, names):
    model = Stack()
    found = curvature.sharpness_by_layer(model, loss, BATCHES, layers=layers, tolerance=1e-4)
    assert list(found) == names
    for name, value in found.items():
        own = {n for n, _ in model.named_parameters() if n.startswith(f"{name}.")}
        assert value == pytest.approx(top_of_block(model, own), 1e-5)


def test_the_models_own_parameters_go_by_the_empty_name():
    model = Stack()
    found = curvature.sharpness_by_layer(model, loss, BATCHES)[""]
    assert found == pytest.approx(top_of_block(model, {"gain"}), 1e-5)


@pytest.fixture
def slow_products(monkeypatch):
    """A clock on which each batch of a gradient or a product takes two seconds."""
    monkeypatch.setattr(progress, "monotonic", itertools.count(0, 2).__next__)


@pytest.mark.slow
def test_long_work_says_after_its_first_batch_how_long_it_will_take(slow_products, capsys):
    said_before = []

    def listening(model, batch):
        said_before.append(capsys.readouterr().err)
        return loss(model, batch)

    curvature.trace(mlp(), listening, BATCHES, vectors=48)
    assert "The trace will take about 0:04:58, for about 50 Hessian products" in said_before[-1]
    lines = re.findall(r"(\d+) Hessian products, about (\S+) left", capsys.readouterr().err)
    assert (len(lines), lines[-1]) == (6, ("45", "0:00:19"))


@pytest.mark.parametrize(
    "search", [tw.sharpness, curvature.spectrum, curvature.stability, curvature.sharpness_by_layer]
)
def test_progress_can_be_switched_off(search, slow_products, capsys):
    search(mlp(), loss, BATCHES)
    assert capsys.readouterr().err.count("will take about") == 1
    search(mlp(), loss, BATCHES, progress=False)
    curvature.sharpness_probe(loss, BATCHES)(mlp())
    assert not capsys.readouterr().err


@pytest.mark.parametrize("factor", [0.0, 1e-12, -3.0, 1e9])
def test_a_bowl_of_any_depth(factor):
    def bowl(model, batch):
        return factor / 2 * sum(p.square().sum() for p in model.parameters())

    found = curvature.spectrum(mlp(), bowl, BATCHES)
    np.testing.assert_allclose([*found.top, *found.lowest, found.trace / 123], factor, rtol=1e-4)
    np.testing.assert_allclose(found.nodes @ found.weights, factor, rtol=1e-4)
    x, density = found.density()
    assert density.sum() * (x[1] - x[0]) == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("factor", [1e-22, 1e-26])
def test_the_sharpness_of_a_loss_whose_squares_underflow(factor):
    model = mlp()
    found = tw.sharpness(model, lambda m, batch: factor * loss(m, batch)["loss"], BATCHES)
    expected = np.linalg.eigvalsh(dense(model))[-1]
    assert found.eigenvalues[0] / factor == pytest.approx(expected, 1e-4)


def test_a_linear_loss_is_flat():
    found = tw.sharpness(tiny(), lambda model, batch: model(batch[0]).mean(), BATCHES, k=2)
    assert found.eigenvalues.tolist() == [0, 0]


@pytest.mark.parametrize("kept", [0, 4000, 2**27])
def test_the_product_is_the_same_however_many_graphs_are_kept(kept, monkeypatch):
    monkeypatch.setattr(hessian, "_KEPT_ENTRIES", kept)
    model = Odd()
    vector = {n: torch.randn_like(p) for n, p in model.named_parameters() if p.requires_grad}
    found = curvature.hessian_product(model, loss, loader(24, batch_size=5), vector)
    np.testing.assert_allclose(flat(found), dense(model) @ flat(vector).numpy(), atol=1e-5)


def test_a_vector_may_hold_arrays():
    model = tiny()
    found = curvature.hessian_product(model, loss, BATCHES, {"bias": np.eye(3)[0]})
    np.testing.assert_allclose(flat(found), dense(model)[-3], atol=1e-6)


def test_batches_count_by_their_weight_and_an_empty_one_not_at_all():
    def masked(model, batch):
        return {"loss": F.cross_entropy(model(batch[0]), batch[1]), "weight": (batch[1] >= 0).sum()}

    y = torch.where((torch.arange(24) < 10) | (torch.arange(24) > 21), -100, Y)
    model = mlp()
    found = tw.sharpness(model, masked, list(zip(X.split(8), y.split(8), strict=True)))
    assert found.eigenvalues[0] == pytest.approx(np.linalg.eigvalsh(dense(model, y=y))[-1], 1e-5)


def test_half_precision_is_measured_in_float32_and_given_back():
    model, x = noisy_net().bfloat16(), X.bfloat16()
    before = copy.deepcopy(model)
    found = tw.sharpness(model, loss, [(x, Y)]).eigenvalues[0]
    assert found == pytest.approx(np.linalg.eigvalsh(dense(model, x))[-1], 1e-5)
    assert_same_bits(model, before)


def test_sparse_gradients_compiled_code_and_inference_mode_change_nothing():
    model = Recurrent()
    expected = tw.sharpness(model, loss, BATCHES).eigenvalues
    model.table.sparse = True
    compiled = torch.compile(model, backend="aot_eager")
    with torch.inference_mode():
        np.testing.assert_array_equal(tw.sharpness(compiled, loss, BATCHES).eigenvalues, expected)
    assert model.table.sparse


def test_hooks_on_gradients_do_not_bend_the_hessian_and_are_given_back():
    model = mlp()
    expected = tw.sharpness(model, loss, BATCHES).eigenvalues
    handles = [parameter.register_hook(torch.zeros_like) for parameter in model.parameters()]
    np.testing.assert_array_equal(tw.sharpness(model, loss, BATCHES).eigenvalues, expected)
    handles[0].remove()
    loss(model, (X, Y))["loss"].backward()
    assert [bool(p.grad.any()) for p in model.parameters()] == [True, False, False, False]


def test_a_hugging_face_model_matches_differences_of_its_gradient():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 9, "n_positions": 6, "n_embd": 4, "n_layer": 1, "n_head": 2}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).double().eval()
    tokens = torch.randint(9, (4, 6))
    batch = {"input_ids": tokens, "labels": tokens}
    found = tw.sharpness(model, None, [batch], tolerance=1e-4)

    def slope(step):
        moved, vector = copy.deepcopy(model), found.eigenvectors[0]
        for name, parameter in moved.named_parameters():
            parameter.data += step * vector[name]
        moved(**batch).loss.backward()
        return sum(float((p.grad * vector[name]).sum()) for name, p in moved.named_parameters())

    assert found.eigenvalues[0] == pytest.approx((slope(1e-4) - slope(-1e-4)) / 2e-4, 1e-3)


def test_the_traces_error_is_its_scatter():
    model = mlp()
    true = np.trace(dense(model))
    found = np.array(
        [curvature.trace(model, loss, [(X, Y)], vectors=20, seed=s) for s in range(40)]
    )
    assert found[:, 0].mean() == pytest.approx(true, abs=3 * found[:, 1].mean() / 40**0.5)
    assert found[:, 0].std() == pytest.approx(found[:, 1].mean(), rel=0.3)
    assert curvature.trace(model, loss, BATCHES, vectors=123) == (pytest.approx(true, 1e-5), 0)


@pytest.mark.parametrize("network", [mlp, tiny])
def test_the_spectrum_matches_the_dense_one_and_its_file(network, tmp_path, monkeypatch):
    model = network()
    values = np.linalg.eigvalsh(dense(model))
    found = curvature.spectrum(model, loss, [(X, Y)], quadratures=16)
    np.testing.assert_allclose(found.top, values[::-1][:3], rtol=0.01)
    assert found.lowest[0] == pytest.approx(values[0], rel=0.02, abs=1e-6)
    assert found.trace == pytest.approx(values.sum(), abs=3 * found.trace_error + 1e-5)
    x, density = found.density(width=0.002, points=4000)
    assert wasserstein_distance(values, x, v_weights=density) < 0.1 * values.std()
    assert (found.parameters, found.samples) == (len(values), 24)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert found.save("~/s") == tmp_path / "s"
    np.testing.assert_equal(vars(curvature.Spectrum.load("~/s")), vars(found))


@pytest.mark.parametrize("fails", [False, True])
def test_everything_is_left_as_it_was_found(fails):
    def noisy(model, batch):
        model[1].running_mean.data += 0 * random.random() + 1e-9 * np.random.rand()
        if fails and len(batch[0]) > 5:
            raise Stop
        return loss(model, (batch[0].add_(torch.randn(6)), batch[1]))

    def streams():
        return random.getstate(), np.random.get_state()[1:], torch.get_rng_state().tolist()

    model = noisy_net()
    model[3].eval()
    model(X).sum().backward()
    model[0].bias.grad = None
    before, gradient, x = copy.deepcopy(model), model[0].weight.grad.clone(), X.clone()
    drawn = streams()
    if fails:
        with pytest.raises(Stop):
            tw.sharpness(model, noisy, BATCHES)
    else:
        tw.sharpness(model, noisy, BATCHES)
    np.testing.assert_equal(streams(), drawn)
    assert_same_bits(model, before)
    assert_same_bits([model[0].weight.grad, model[0].bias.grad, X], [gradient, None, x])
    assert [m.training for m in model.modules()] == [m.training for m in before.modules()]
    assert torch.backends.cuda.flash_sdp_enabled()


def test_persistent_workers_end_with_the_call_even_while_its_error_is_held():
    before = set(multiprocessing.active_children())
    with pytest.raises(ValueError, match="only 21 eigenvalues") as held:
        tw.sharpness(tiny(), loss, loader(num_workers=1, persistent_workers=True), k=22)
    assert held.traceback
    assert set(multiprocessing.active_children()) <= before


def test_a_sampler_may_refuse_to_give_its_length():
    class Unsized(list):
        def __len__(self):
            raise ValueError

    model, data = tiny(), DataLoader(TensorDataset(X, Y), batch_sampler=Unsized([range(24)]))
    found = tw.sharpness(model, loss, data).eigenvalues[0]
    assert found == pytest.approx(np.linalg.eigvalsh(dense(model))[-1], 1e-4)


class Once(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context, gradient):
        return gradient


class Cut(Once):
    @staticmethod
    def backward(context, gradient):
        return gradient.detach()


def through(function):
    return lambda model, batch: F.cross_entropy(model[2](function(model[:2](batch[0]))), batch[1])


@pytest.mark.parametrize(
    ("broken", "message"),
    [
        (through(Once.apply), "once_differentiable"),
        (through(Cut.apply), "not symmetric"),
        (through(lambda h: checkpoint(torch.sin, h, use_reentrant=True)), "use_reentrant"),
        (through(lambda h: F.embedding_bag(torch.arange(len(h))[:, None], h)), "_embedding_bag"),
        (through(lambda h: h * math.nan), "is nan on batch 0"),
        (through(lambda h: (h - h.detach()).abs() ** 1.5), "second derivative is not"),
        (lambda model, batch: 1.0, "no gradient"),
    ],
)
def test_a_loss_without_a_second_derivative_gets_no_number(broken, message):
    with pytest.raises(curvature.NoCurvatureError, match=message):
        tw.sharpness(mlp(), broken, BATCHES)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tw.sharpness(mlp(), loss, BATCHES, k=0), "k must be"),
        (lambda: tw.sharpness(tiny(), loss, BATCHES, k=22), "only 21 eigenvalues"),
        (lambda: tw.sharpness(mlp(), loss, BATCHES, tolerance=0), "tolerance"),
        (lambda: tw.sharpness(mlp(), loss, BATCHES, devices=2), "on one device"),
        (lambda: tw.sharpness(mlp, loss, BATCHES), "must be an nn.Module"),
        (lambda: tw.sharpness(mlp().requires_grad_(False), loss, BATCHES), "no trainable"),
        (lambda: tw.sharpness(mlp(), loss, BATCHES, progress="no"), "progress"),
        (lambda: curvature.sharpness_by_layer(Odd(), loss, BATCHES, layers="haed"), "mean 'head'"),
        (lambda: curvature.sharpness_by_layer(Odd(), loss, BATCHES, layers="fro*"), "Unfreeze"),
        (lambda: curvature.sharpness_by_layer(Odd(), loss, BATCHES, layers=[]), "is empty"),
        (lambda: curvature.sharpness_by_layer(Odd(), loss, BATCHES, layers=3), "patterns"),
        (lambda: curvature.trace(mlp(), loss, BATCHES, vectors=1), "vectors"),
        (lambda: curvature.sharpness_probe(F.mse_loss, BATCHES), "Wrap it"),
        (lambda: curvature.hessian_product(tiny(), loss, BATCHES, {"bais": X}), "mean 'bias'"),
        (lambda: curvature.hessian_product(tiny(), loss, BATCHES, {"bias": X}), r"6\).*\(3,\)"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_tracking_leaves_the_training_bits_and_survives_a_restart():
    probes = [curvature.sharpness_probe(loss, BATCHES, every=4)]
    plain, tracked = fit(noisy_net, root="plain"), fit(noisy_net, probes=probes)
    assert_same_bits(tracked.model, plain.model)
    column = tracked.history["sharpness"]
    assert tracked.history["step"][np.isfinite(column)].tolist() == [1, 4, 8, 10]
    assert column[-1] == pytest.approx(np.linalg.eigvalsh(dense(plain.model))[-1], 1e-3)

    with pytest.raises(Stop):
        fit(noisy_net, probes=probes, root="stopped", checkpoint_every=5, hooks=[stop_at(7)])
    resumed = fit(noisy_net, probes=probes, root="stopped")
    np.testing.assert_array_equal(resumed.history["sharpness"], column)


def test_tracking_a_diverged_model_gives_nan():
    model = mlp()
    model[0].weight.data.fill_(math.nan)
    assert math.isnan(curvature.sharpness_probe(loss, BATCHES)(model)["sharpness"])


@pytest.mark.gpu
@pytest.mark.parametrize("network", [Attention, Recurrent])
def test_a_gpu_agrees_with_the_cpu(network):
    model = network()
    found = tw.sharpness(model, loss, BATCHES, k=2, devices="cuda").eigenvalues
    np.testing.assert_allclose(found, np.linalg.eigvalsh(dense(model))[::-1][:2], rtol=1e-3)
    assert next(model.parameters()).is_cpu


@pytest.mark.gpu
@pytest.mark.parametrize("name", SEARCHES)
def test_on_a_gpu_no_vector_of_the_search_is_on_the_host(name):
    class HostTensors(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            made = isinstance(result, torch.Tensor) and result.is_cpu and result.is_floating_point()
            sizes.append(result.numel() if made else 0)
            return result

    (search, returned), sizes = SEARCHES[name], []
    model = nn.Sequential(nn.Linear(6, 500), nn.Tanh(), nn.Linear(500, 3)).cuda()
    with HostTensors():
        search(model, loss, BATCHES)
    large = [size for size in sizes if size >= 500]
    assert len(large) <= 20 * returned  # the result, its signs and its views
