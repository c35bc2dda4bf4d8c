"""Models with unusual state, weights or optimizers train as in a hand-written loop, and resume."""

import collections
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.jobs import Stop, assert_same_bits, stop_at
from support.ranks import on_ranks
from torch import nn
from torch.utils.data import DataLoader, Dataset

import thalweg as tw
from thalweg.engine import queued


def noise(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def sequences(lengths=(4, 3, 6, 5), bad=None):
    batches = [(noise(4, n, 8, seed=n) * 2 + 1, noise(4, 4, seed=n)) for n in lengths]
    if bad is not None:
        batches[bad][0][0, 0, 0] = math.nan
    return batches


def mse(model, batch):
    x = batch[0].to(next(model.parameters()).dtype)
    return F.mse_loss(model(x).mean(1).float(), batch[1])


def fit(make, batches=None, loss=mse, optimizer="sgd", **options):
    recipe = tw.Recipe(epochs=2, optimizer=optimizer, lr=0.05, weight_decay=0.0)
    data = DataLoader(batches or sequences(), batch_size=None)
    return tw.fit(make, loss, data, recipe, progress=False, **options)


def resumed(make, batches=None, make_loss=lambda: mse, **options):
    options |= {"root": "resumed", "checkpoint_every": 1}
    with pytest.raises(Stop):
        fit(make, batches, make_loss(), hooks=[stop_at(6)], **options)
    run = fit(make, batches, make_loss(), **options)
    assert run.steps_trained == 3
    return run.model


def by_hand(make, batches=None, loss=mse, optimizer=torch.optim.SGD):
    torch.manual_seed(0)
    model = make()
    stepper = optimizer(model.parameters(), lr=0.05, weight_decay=0.0)
    for batch in (batches or sequences()) * 2:
        stepper.zero_grad()
        loss(model, batch).backward()
        stepper.step()
    return model


def assert_close(model, expected):
    torch.testing.assert_close(model.state_dict(), expected.state_dict())


class Layer(nn.Linear):
    def __init__(self):
        super().__init__(8, 4)
        self.prepare()

    def prepare(self):
        pass

    def forward(self, x):
        return super().forward(self.before(x))


class Standardising(Layer):
    """Takes its statistics and its gain from the first batch."""

    def prepare(self):
        self.is_ready = False
        self.register_buffer("mean", torch.zeros(8))

    def before(self, x):
        if not self.is_ready:
            self.mean, self.is_ready = x.mean((0, 1)), True
            self.weight.data /= x.std()
        return x - self.mean


class Recurrent(Layer):
    hidden = None

    def before(self, x):
        x = x if self.hidden is None else x + self.hidden[0].detach()
        self.hidden = (x @ self.weight.T @ self.weight).mean((0, 1)).tanh(), None
        return x


class InPlace(Layer):
    def prepare(self):
        self.seen, self.total, self.counts = [], torch.zeros(8), np.zeros(1)
        self.schedule = Schedule()

    def before(self, x):
        self.seen.append(float(x.mean()))
        self.total.data.add_(x.mean((0, 1)))
        self.counts += 1
        return (x - self.total / self.counts[0]) * self.schedule.next() + sum(self.seen) / 10


class Schedule:
    def __init__(self):
        self.calls = 0

    def next(self):
        self.calls += 1
        return min(1, self.calls / 7)


class Growing(Layer):
    persistent = True

    def prepare(self):
        self.length = 2
        self.register_buffer("table", torch.arange(2).cos(), persistent=self.persistent)

    def before(self, x):
        if (length := x.shape[1]) > self.length:
            self.length, self.table = length, torch.arange(length).cos()
        return x * self.table[:length, None]


class GrowingCache(Growing):
    persistent = False


class Registering(Layer):
    persistent = True

    def before(self, x):
        if not hasattr(self, "mean"):
            self.register_buffer("mean", x.mean((0, 1)), persistent=self.persistent)
        self.mean.lerp_(x.mean((0, 1)), 0.5)
        return x - self.mean


class RegisteringCache(Registering):
    persistent = False


class Sparse(Layer):
    def prepare(self):
        self.register_buffer("edges", torch.eye(4).roll(1, 0).to_sparse())

    def before(self, x):
        return (self.edges @ x.flatten(1)).view(x.shape)


class Compressed(Sparse):
    def prepare(self):
        self.register_buffer("edges", torch.eye(4).roll(1, 0).to_sparse_csr())


class Expanded(Layer):
    def prepare(self):
        self.register_buffer("grid", torch.linspace(0, 1, 8).expand(4, 1, 8))
        self.register_buffer("cache", torch.ones(1).expand(8), persistent=False)

    def before(self, x):
        return x + self.grid * self.cache


class Aliasing(Layer):
    def prepare(self):
        self.rows = self.weight.detach()[:2]

    def before(self, x):
        return x + self.rows.sum(0)


class Sliced(Layer):
    def prepare(self):
        self.weight = nn.Parameter(torch.randn(4, 12)[:, :8])

    def before(self, x):
        return x


class Unfreezing(Layer):
    def prepare(self):
        self.calls = 0
        self.weight.requires_grad_(False)

    def before(self, x):
        self.calls += 1
        if self.calls == 3:
            self.weight.requires_grad_()
        if self.calls == 4:
            self.bias.requires_grad_(False)
        return x


class Momentum(Layer):
    def prepare(self):
        self.key = nn.Parameter(torch.zeros(4, 8), requires_grad=False)

    def before(self, x):
        self.key.data.lerp_(self.weight.data, 0.3)
        return x + self.key.sum(0)


class SettingUp(Layer):
    """Notes in a flag that it has made what no checkpoint can hold."""

    is_ready = False

    def before(self, x):
        if not self.is_ready:
            self.is_ready, self.normal = True, torch.distributions.Normal(0.0, 1.0)
        return self.normal.cdf(x)


class Hooking(Layer):
    is_ready = False

    def prepare(self):
        self.inner = nn.Identity()

    def before(self, x):
        if not self.is_ready:
            self.is_ready = True
            self.inner.register_forward_hook(lambda layer, inputs, output: output / 2)
        return self.inner(x)


def quantized():
    model = nn.Sequential(torch.ao.quantization.QuantStub(), nn.Linear(8, 4))
    model.qconfig = torch.ao.quantization.get_default_qat_qconfig("x86")
    return torch.ao.quantization.prepare_qat(model)


MODELS = [
    *(Standardising, Recurrent, InPlace, Growing, GrowingCache, Registering, RegisteringCache),
    *(Sparse, Compressed, Expanded, Aliasing, Sliced, Unfreezing, Momentum, quantized),
    *(SettingUp, Hooking),
]


@pytest.mark.filterwarnings("ignore:.*(quant|Sparse CSR|reduce_range)")
@pytest.mark.parametrize("make", MODELS)
def test_a_model_trains_as_by_hand_and_resumes(make, capsys):
    model = fit(make).model
    assert_close(model, by_hand(make))
    assert_same_bits(resumed(make), model)
    again = fit(make)
    assert again.steps_trained == 0
    assert_same_bits(again.model, model)
    assert "not stored" not in capsys.readouterr().err


@pytest.mark.parametrize("make", [Sliced, Unfreezing])
def test_adamw_too(make):
    model = fit(make, optimizer="adamw").model
    assert_close(model, by_hand(make, optimizer=torch.optim.AdamW))
    assert_same_bits(resumed(make, optimizer="adamw"), model)


@pytest.mark.parametrize("lookahead", [0, 2])
@pytest.mark.parametrize("bad", [0, 2])
@pytest.mark.parametrize("make", [Recurrent, GrowingCache, Registering, Unfreezing, Hooking])
def test_a_bad_step_leaves_no_trace_in_attributes_or_new_buffers(make, bad, lookahead, monkeypatch):
    monkeypatch.setitem(queued.LOOKAHEAD, "cpu", lookahead)
    good = [batch for index, batch in enumerate(sequences()) if index != bad]
    run = fit(make, sequences(bad=bad), snapshots=0, histograms=0)
    assert_close(run.model, by_hand(make, good))


@pytest.mark.parametrize("make", [Recurrent, Momentum])
def test_validation_does_not_reach_the_weights(make):
    assert_close(fit(make, val=sequences((9, 2))).model, by_hand(make))


def test_a_path_has_each_snapshots_own_table():
    run = fit(Growing)
    found = tw.landscape(run.model, mse, sequences((2,)), along=run, size=3, progress=False)
    torch.manual_seed(0)
    ends = [mse(model, sequences((2,))[0]).item() for model in (Growing(), run.model)]
    assert found.path_loss[[0, -1]] == pytest.approx(ends)


def test_validation_keeps_a_cache_in_step_with_its_length():
    run = fit(GrowingCache, sequences((3, 4)), val=sequences((9,)))
    assert run.model.length == len(run.model.table) == 4


class Annealed:
    def __init__(self):
        self.calls = 0

    def __call__(self, model, batch):
        self.calls += 1
        return mse(model, batch) * min(1, self.calls / 7)


def test_the_frozen_model_that_peft_wraps_trains_with_its_dropout():
    peft = pytest.importorskip("peft")
    from transformers import GPT2Config, GPT2LMHeadModel

    def loss(model, batch):
        modes.update(module.training for module in model.modules())
        return model(input_ids=batch, labels=batch).loss

    base = GPT2LMHeadModel(GPT2Config(vocab_size=9, n_embd=4, n_layer=1, n_head=1)).eval()
    prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    modes = set()
    fit(peft.get_peft_model(base, prompt), [torch.arange(8).view(2, 4)], loss)
    assert modes == {True}


def linear():
    return nn.Linear(8, 4)


def test_a_counter_in_the_loss_resumes():
    assert_close(resumed(linear, make_loss=Annealed), by_hand(linear, loss=Annealed()))


@pytest.mark.parametrize("shard", [False, True])
def test_each_rank_resumes_its_own_attributes(shard):
    def train():
        data = [(x.repeat(2, 1, 1) * noise(8, 1, 1), y.repeat(2, 1)) for x, y in sequences()]
        rows = [
            *zip(
                torch.cat([x[:, :3] for x, _ in data]), torch.cat([y for _, y in data]), strict=True
            )
        ]
        recipe, loader = tw.Recipe(epochs=2), DataLoader(rows, 8)
        job = lambda: nn.Sequential(Recurrent()), mse, loader, recipe
        options = {"shard": shard, "checkpoint_every": 1, "progress": False}
        with pytest.raises(Stop):
            tw.fit(*job, hooks=[stop_at(6)], **options)
        return [tw.fit(*job, root=root, **options).model.state_dict() for root in ("runs", "once")]

    assert_same_bits(*on_ranks(2, train)[0])


def test_state_that_cannot_be_stored_is_named_once(capsys):
    class Queueing(Layer):
        def prepare(self):
            self.queue = collections.deque()

        def before(self, x):
            self.queue.append(1)
            return x

    class Counting(Dataset):
        def __init__(self):
            self.reads, self.rows = 0, sequences()

        def __len__(self):
            return len(self.rows)

        def __getitem__(self, index):
            self.reads += 1
            return self.rows[index]

    def counting_loss(model, batch):
        nonlocal calls
        calls += 1
        return mse(model, batch)

    calls = 0
    run = fit(Queueing, Counting(), counting_loss, checkpoint_every=1)
    lines = [line for line in capsys.readouterr().err.splitlines() if "not stored" in line]
    assert sorted(line.partition(" changes")[0] for line in lines) == [
        "thalweg: The loss's variable calls",
        "thalweg: dataset.reads",
        "thalweg: model.queue, a deque,",
    ]
    assert len(run.model.queue) == 8


def test_a_layer_that_ranks_cannot_start_to_train_is_named():
    def train():
        engine = tw.Engine(Unfreezing, mse, tw.Recipe(steps=3), distributed=True)
        with pytest.warns(UserWarning, match="'weight' was unfrozen.*several ranks"):
            [engine.step(batch) for batch in sequences((3, 3, 3))]

    on_ranks(2, train)


def test_a_layer_that_the_user_adds_to_the_optimizer_is_stepped_once():
    model = linear()
    model.weight.requires_grad_(False)
    engine = tw.Engine(model, mse, tw.Recipe(steps=1, optimizer="sgd", lr=0.05))
    engine.optimizer.add_param_group({"params": [model.weight.requires_grad_()]})
    before = model.weight.detach().clone()
    engine.step(sequences()[0])
    torch.testing.assert_close(model.weight, before - 0.05 * model.weight.grad)


def two_rates(params, lr, weight_decay=0.0):
    every = [p for item in params for p in (item["params"] if type(item) is dict else [item])]
    return torch.optim.SGD([{"params": every[:1], "lr": lr / 100}, {"params": every[1:]}], lr)


def test_an_optimizers_own_groups_keep_their_ratio():
    tw.optim.register("two rates", two_rates)
    assert_close(fit(linear, optimizer="two rates").model, by_hand(linear, optimizer=two_rates))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_weights_train_as_by_hand_with_a_notice(dtype, capsys):
    def make():
        return nn.Sequential(nn.Linear(8, 64), nn.Linear(64, 4)).to(dtype)

    assert_same_bits(fit(make).model, by_hand(make))
    assert capsys.readouterr().err.count(f"'0.weight' is trained in {dtype}") == 1


def test_an_update_that_spoils_float16_weights_is_undone():
    engine = tw.Engine(lambda: linear().half(), mse, tw.Recipe(steps=1, optimizer="rmsprop"))
    x, y = sequences()[0]
    assert engine.step((x * 1e-4, y)).skipped
    assert tw.amp.all_finite(engine.model.parameters())
