"""Each feature of real jobs, as a job for Thalweg and as a loop in plain PyTorch."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
import torch.nn.functional as F
from lion_pytorch import Lion
from pytorch_optimizer import SOAP
from schedulefree import AdamWScheduleFree
from torch import nn, optim
from torch.utils.data import DataLoader, TensorDataset

import thalweg as tw
from support.jobs import samples

STEPS, BATCH = 20, 8


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Embedding(2, 6)
        self.body = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh())
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.body(x + self.stem((x[:, 0] > 0).long())))


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 3))
        self.critic = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1))


def loss(model, batch):
    x, y, factor = batch
    return F.cross_entropy(model(x), y) * factor.mean()


def annealed(model, batch, step):
    return loss(model, batch) + 0.1 / step * model.head.weight.square().sum()


def critic_loss(model, batch):
    x = batch[0]
    real, fake = model.critic(x[:, :3]), model.critic(model.generator(x[:, 3:]))
    return (F.softplus(-real) + F.softplus(fake)).mean()


def generator_loss(model, batch):
    x, _, factor = batch
    return F.softplus(-model.critic(model.generator(x[:, 3:]))).mean() * factor.mean()


class Lookahead:
    """Every third step, move slow weights towards the model's, and start from them."""

    def __init__(self):
        self.slow, self.count = None, 0

    @torch.no_grad()
    def after_step(self, state):
        if state.result.skipped:
            return
        self.count += 1
        if self.count % 3 == 0:
            weight = state.model.head.weight
            self.slow = weight.clone() if self.slow is None else self.slow.lerp(weight, 0.5)
            weight.copy_(self.slow)

    def state_dict(self):
        return {"slow": self.slow, "count": self.count}

    def load_state_dict(self, state):
        self.slow, self.count = state["slow"], state["count"]


def train_loader(batch_size=BATCH, factors=None):
    """`factors` multiplies the loss of some steps, counted from 1."""
    each = torch.ones(STEPS, BATCH)
    for step, factor in (factors or {}).items():
        each[step - 1] = factor
    return DataLoader(TensorDataset(*samples(STEPS * BATCH), each.flatten()), batch_size)


def val_batches():
    x, y = samples(16, seed=1)
    return [(x, (y + 1) % 3, torch.ones(16))]  # which training makes worse


def descend(optimizers, value):
    for optimizer in optimizers:
        optimizer.zero_grad()
    value.backward()
    for optimizer in optimizers:
        optimizer.step()


def with_groups(model, steps):
    body = optim.AdamW(model.body.parameters(), 0.004, weight_decay=0.3, fused=True)
    head = optim.SGD(model.head.parameters(), 0.2, momentum=0.9, fused=True)
    rest = optim.AdamW(model.stem.parameters(), 0.02, weight_decay=0.1, fused=True)
    for update, (step, mean) in enumerate(steps):
        share = min((update + 1) / 2, (STEPS - update) / (STEPS - 2), 1)
        for optimizer, peak in ((body, 0.004), (head, 0.2), (rest, 0.02)):
            optimizer.param_groups[0]["lr"] = peak * share
        model.zero_grad()
        descend([head, rest, *[body] * (step > 3)], mean(loss))


def with_muon(model, steps):
    hidden = [model.body[0].weight, model.body[2].weight]
    rest = [p for p in model.parameters() if all(p is not own for own in hidden)]
    muon = optim.Muon(hidden, 0.02, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")
    optimizers = [muon, optim.AdamW(rest, 0.02, weight_decay=0.1, fused=True)]
    for _, mean in steps:
        descend(optimizers, mean(loss))


def with_ema(model, steps):
    optimizer, average = sgd(model), copy.deepcopy(model.state_dict())
    for _, mean in steps:
        descend([optimizer], mean(loss))
        average = {n: 0.9 * average[n] + 0.1 * w for n, w in model.state_dict().items()}
    return average


def with_step(model, steps):
    optimizer = sgd(model)
    for step, mean in steps:
        descend([optimizer], mean(partial(annealed, step=step)))


def in_turns(model, steps):
    critic, generator = sgd(model.critic), sgd(model.generator)
    for _, mean in steps:
        descend([critic], mean(critic_loss))
        descend([generator], mean(generator_loss))


def with_plateau(model, steps):
    optimizer = sgd(model)
    scheduler = optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
    for step, mean in steps:
        descend([optimizer], mean(loss))
        if step % 3 == 0:
            scheduler.step(loss(model, val_batches()[0]).item())
    assert optimizer.param_groups[0]["lr"] < 0.1


def with_lookahead(model, steps):
    optimizer, slow = sgd(model), None
    for count, (_, mean) in enumerate(steps, 1):
        descend([optimizer], mean(loss))
        if count % 3 == 0:
            fast = model.head.weight.data
            slow = fast.clone() if slow is None else slow.lerp(fast, 0.5)
            fast.copy_(slow)


def with_optimizer(factory, model, steps):
    optimizer = factory(model.parameters(), lr=0.02)
    getattr(optimizer, "train", int)()
    for _, mean in steps:
        descend([optimizer], mean(loss))
    getattr(optimizer, "eval", int)()


def plain(model, steps):
    optimizer = sgd(model)
    for _, mean in steps:
        descend([optimizer], mean(loss))


def sgd(model):
    return optim.SGD(model.parameters(), 0.1, momentum=0.9, fused=True)


SGD = {"optimizer": "sgd", "lr": 0.1, "optimizer_args": {"momentum": 0.9}}


@dataclass
class Case:
    loop: Callable
    settings: dict
    loss: object = loss
    model: Callable = Net
    options: Callable = field(default=dict)

    def recipe(self, **settings):
        return tw.Recipe(steps=STEPS, decay_groups=False, **self.settings | settings)

    def fit(self, train=None, recipe=None, **options):
        options = {"progress": False, "snapshots": 0} | self.options() | options
        train, recipe = train or train_loader(), recipe or self.recipe()
        return tw.fit(self.model, self.loss, train, recipe, **options)

    def by_hand(self, without=(), parts=1):
        """Return the weights and any average of a loop without these steps, on split batches."""
        torch.manual_seed(0)
        model = self.model()

        def mean(batch, loss):
            split = zip(*(column.chunk(parts) for column in batch), strict=True)
            return sum(loss(model, part) for part in split) / parts

        batches = enumerate(train_loader(), 1)
        average = self.loop(model, [(n, partial(mean, b)) for n, b in batches if n not in without])
        return model.state_dict(), average


def other_package(factory):
    return Case(partial(with_optimizer, factory), {"optimizer": factory, "lr": 0.02})


GROUPS = [
    tw.Group("body.*", lr=0.004, weight_decay=0.3, start=3),
    tw.Group("head.*", lr=0.2, optimizer="sgd", weight_decay=0, optimizer_args={"momentum": 0.9}),
]
LINEAR = {"schedule": "linear", "schedule_args": {"warmup": 2}}
PLATEAU = {"schedule": "plateau", "schedule_args": {"factor": 0.5, "patience": 0}}

CASES = {
    "groups": Case(with_groups, {"lr": 0.02, "weight_decay": 0.1, "groups": GROUPS} | LINEAR),
    "muon": Case(with_muon, {"optimizer": "muon", "lr": 0.02, "weight_decay": 0.1}),
    "ema": Case(with_ema, SGD | {"ema": 0.9}),
    "step": Case(with_step, SGD, annealed),
    "two losses": Case(in_turns, SGD, {"critic": critic_loss, "generator": generator_loss}, Pair),
    "plateau": Case(
        with_plateau, SGD | PLATEAU, options=lambda: {"val": val_batches(), "val_every": 3}
    ),
    "callback": Case(with_lookahead, SGD, options=lambda: {"callbacks": [Lookahead()]}),
    "checkpointing": Case(plain, SGD | {"activation_checkpointing": ["body"]}),
    "lion": other_package(Lion),
    "soap": other_package(partial(SOAP, precondition_frequency=3)),
    "schedule-free": other_package(AdamWScheduleFree),
}
