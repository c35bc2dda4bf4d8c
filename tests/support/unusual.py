"""Small models with unusual state or weights, and their data."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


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


class Annealed:
    def __init__(self):
        self.calls = 0

    def __call__(self, model, batch):
        self.calls += 1
        return mse(model, batch) * min(1, self.calls / 7)


def linear():
    return nn.Linear(8, 4)


def two_rates(params, lr, weight_decay=0.0):
    every = [p for item in params for p in (item["params"] if type(item) is dict else [item])]
    return torch.optim.SGD([{"params": every[:1], "lr": lr / 100}, {"params": every[1:]}], lr)
