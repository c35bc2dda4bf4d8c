"""The dtypes are those that torch's kernels receive, seen below every hook."""

import pytest
import torch
from support.jobs import assert_same_bits, loss, mlp
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import thalweg as tw
from thalweg import amp

FULL = torch.float32
KERNELS = ("convolution", "native_batch_norm", "relu", "bmm", "native_layer_norm", "tanh", "addmm")


class Kernels(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.dtypes = {}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if args and isinstance(args[0], torch.Tensor):
            self.dtypes.setdefault(function.overloadpacket.__name__.rstrip("_"), set()).add(
                args[0].dtype
            )
        return function(*args, **kwargs or {})


class Features(nn.Sequential):
    pass


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = Features(nn.Conv1d(2, 3, 3), nn.BatchNorm1d(3), nn.ReLU(inplace=True))
        self.norm, self.squash, self.head = nn.LayerNorm(3), nn.Tanh(), nn.Linear(9, 2)

    def forward(self, x):
        x = self.features(x)
        return self.head(self.squash(self.norm(x @ x.mT)).flatten(1))


def low_kernels(precision, low):
    model, x = Net(), torch.randn(4, 2, 6)
    exact, parameters = model(x), list(model.parameters())
    with amp.MixedPrecision(model, precision), Kernels() as kernels:
        output = model(x)
    output.float().sum().backward()
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert {p.dtype for p in parameters} == {p.grad.dtype for p in parameters} == {FULL}
    assert model.features[1].num_batches_tracked == 2
    assert output.dtype == (low if precision in ("bf16", "fp16") else FULL)
    torch.testing.assert_close(output.float(), exact, atol=0.1, rtol=0)
    assert all(kernels.dtypes[name] in ({low}, {FULL}) for name in KERNELS)
    return {name for name in KERNELS if kernels.dtypes[name] == {low}}


@pytest.mark.parametrize("low", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"level": "O0"}, set()),
        ({"level": "O1"}, {"convolution", "relu", "bmm", "addmm"}),
        ({"level": "O2"}, {*KERNELS} - {"native_batch_norm", "native_layer_norm"}),
        ({"level": "O3"}, {*KERNELS}),
        ({"allow": [nn.Linear]}, {"addmm"}),
        ({"allow": [amp.MatMul, nn.Tanh]}, {"bmm", "tanh"}),
        ({"allow": [Features]}, {"convolution", "native_batch_norm", "relu"}),
        ({"deny": [*amp.default_deny_list(), Features]}, {"bmm", "tanh", "addmm"}),
    ],
)
def test_layers_compute_in_the_dtype_of_their_level(settings, expected, low):
    assert low_kernels(amp.Precision(**settings, dtype=low), low) == expected


@pytest.mark.parametrize(("name", "low"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_the_plain_names_are_autocast(name, low):
    assert {"convolution", "bmm", "addmm"} <= low_kernels(name, low)


class Sequence(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.cell, self.lstm = nn.Embedding(5, 4), nn.GRUCell(4, 4), nn.LSTM(4, 4)
        self.attend = nn.TransformerEncoderLayer(4, 2, 8, dropout=0)
        self.register_buffer("positions", torch.randn(3, 1, 4))

    def forward(self, tokens):
        x = checkpoint(self.attend, self.table(tokens) + self.positions, use_reentrant=False)
        return self.cell(self.lstm(x)[0][-1]) @ self.table.weight.T


@pytest.mark.parametrize("level", ["O1", "O2", "O3"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_attention_recurrence_tied_weights_and_recomputation_work(level, dtype):
    def gradient(**settings):
        engine = tw.Engine(Sequence, loss, tw.Recipe(steps=1, lr=0, **settings))
        assert not engine.step((torch.arange(6).view(3, 2) % 5, torch.arange(2))).skipped
        return torch.cat([p.grad.flatten() for p in engine.model.parameters()])

    exact, low = gradient(), gradient(precision=amp.Precision(level, dtype), scaler="static")
    assert 0 < (low - exact).norm() < 0.1 * exact.norm()


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_exception_leaves_the_model_as_it_was(error):
    class Failing(nn.Linear):
        def forward(self, x):
            raise error

    model = nn.Sequential(Failing(2, 2))
    before = model.state_dict(keep_vars=True)
    with pytest.raises(error), amp.MixedPrecision(model, "O3"):
        model(torch.ones(2))
    assert model[0].weight is before["0.weight"]
    assert_same_bits(torch.ones(2) @ torch.ones(2), torch.tensor(2.0))


class SelfScoring(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.child = nn.Parameter(torch.randn(4, 4)), Collecting()
        self.normed = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))

    def train_step(self, x, y):
        self.child(self.normed(x @ self.weight), found := [])
        return nn.functional.cross_entropy(found[0], y)


class Collecting(nn.Module):
    def forward(self, x, found):
        found.append(x)
        return x


@pytest.mark.parametrize("level", ["O1", "O3"])
def test_a_step_method_computes_low_but_its_loss_does_not(level):
    recipe = tw.Recipe(steps=1, precision=amp.Precision(level, "bfloat16"))
    engine = tw.Engine(SelfScoring, None, recipe)
    with engine.precision, Kernels() as kernels:
        engine.model.train_step(torch.ones(2, 4), torch.arange(2))
    assert (kernels.dtypes["mm"], kernels.dtypes["_log_softmax"]) == ({torch.bfloat16}, {FULL})
    batch = {"x": torch.ones(2, 4), "y": torch.arange(2)}
    assert not engine.step(batch).skipped
    with engine.precision:  # which the step enters again
        assert not engine.step(batch).skipped
    assert "train_step" not in vars(engine.model)


def test_level_one_reaches_into_attention():
    layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0)
    with amp.MixedPrecision(layer, amp.Precision("O1", "bfloat16")), Kernels() as kernels:
        layer(torch.ones(3, 2, 4))
    assert kernels.dtypes["addmm"] == {torch.bfloat16}


def test_what_needs_hooks_refuses_a_compiled_model():
    model = torch.compile(mlp(), backend="eager")
    with pytest.raises(ValueError, match="compiled code"):
        amp.MixedPrecision(model, "O2")
    with pytest.raises(ValueError, match="Compile each group"):
        amp.GroupScaler(model, groups=["0", "2"])


def test_the_default_lists_are_copies():
    for getter, member in (
        (amp.default_allow_list, nn.Conv2d),
        (amp.default_deny_list, nn.LayerNorm),
    ):
        getter().clear()
        assert member in getter()


def test_a_deny_list_without_batch_norm_is_warned_of():
    with pytest.warns(UserWarning, match="leaves out BatchNorm1d, BatchNorm2d, BatchNorm3d,"):
        amp.Precision(deny=[nn.LayerNorm])


def test_float16_on_the_cpu_is_warned_of():
    with pytest.warns(UserWarning, match="float16 on the CPU is real but can be many times slower"):
        amp.MixedPrecision(mlp(), "fp16")


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({}, ValueError, "exactly one of level, allow and deny"),
        ({"allow": [nn.Linear], "deny": [nn.Tanh]}, ValueError, "exactly one"),
        ({"level": "O5"}, ValueError, "Unknown level"),
        ({"level": "O1", "dtype": torch.float64}, ValueError, "Unknown dtype 'float64'"),
        ({"allow": [nn.Tanh()]}, TypeError, "list of classes"),
        ({"deny": [amp.MatMul]}, ValueError, "can only be allowed"),
    ],
)
def test_a_bad_precision_is_refused(settings, error, message):
    with pytest.raises(error, match=message):
        amp.Precision(**settings)


@pytest.mark.parametrize("precision", ["bf16", "fp16", "O2"])
def test_a_model_that_would_stay_in_float64_is_refused(precision):
    with pytest.raises(ValueError, match=r"'0.weight' is torch.float64"):
        amp.MixedPrecision(mlp().double(), precision)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bf16", "fp16", "O1", "O2", "O3"])
def test_every_precision_learns_on_a_gpu(precision):
    engine = tw.Engine(Net().cuda(), loss, tw.Recipe(steps=60, lr=0.02, precision=precision))
    batch = torch.randn(8, 2, 6), torch.arange(8) % 2
    losses = [engine.step(batch).loss for _ in range(60)]
    assert losses[-1] < losses[0] / 2
