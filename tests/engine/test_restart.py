"""An engine that is put back to its restart point trains with the bits of a fresh one."""

import math
from contextlib import closing, contextmanager, suppress

import pytest
import torch
from support import features, unusual
from support.jobs import Stop, assert_same_bits, loader, loss, mlp, noisy_net, residual_net
from support.ranks import on_ranks
from torch import nn
from torch.utils.data import DataLoader

import thalweg as tw
from thalweg.core import models
from thalweg.core.batches import cpu_copy
from thalweg.engine import queued
from thalweg.parallel.launch import launch
from thalweg.training.job import Job


@contextmanager
def started(make, loss, batches, recipe, ranks, shard=False):
    torch.manual_seed(0)
    train = batches if isinstance(batches, DataLoader) else DataLoader(batches, None)
    job = Job(make(), loss, train, recipe, train, ranks, shard=shard, deterministic=True)
    with job.running():
        job.try_first_batches()
        yield job


def train(job, epochs=2):
    """Return the losses, and the state in which they leave the engine."""
    losses = []
    for epoch in range(epochs):
        with closing(job.source.read(epoch, 0)) as batches:
            losses += [r.loss for r in job.engine.run(([b] for b in batches), lambda step: False)]
        job.validate()
    return losses, cpu_copy(job.engine.state.state_dict())


def assert_same_run(first, second):
    def numbers(run):
        losses, state = run
        return [losses, *(state[name] for name in ("model", "buffers", "optimizer", "scaler"))]

    assert_same_bits(numbers(first), numbers(second))
    for name in ("steps", "updates", "overflows_in_a_row", "unfrozen"):
        assert first[1][name] == second[1][name]


def cut_short(job, batch):
    """Raise after the model's pass in step 2, and close a generator that has steps to go."""
    objective = job.engine._strategy._objective
    with closing(job.engine.run([[batch]] * 5, lambda step: False)) as results:
        next(results)
    call = objective._call

    def failing(*arguments):
        call(*arguments)
        raise Stop

    objective._call = failing
    with suppress(Stop):
        job.engine.step(batch)
    del objective._call


def check_restarts(make, make_loss, batches, recipe, shard=False):
    def work(ranks):
        with started(make, make_loss(), batches, recipe, ranks, shard) as job:
            fresh = train(job)
        with started(make, make_loss(), batches, recipe, ranks, shard) as job:
            restart = job.engine.restart_point()
            for detour in (
                lambda: job.engine.state.load_state_dict(cpu_copy(fresh[1])),
                lambda: cut_short(job, job.source.first()),
                lambda: train(job, epochs=3),
            ):
                detour()
                restart()
                assert all(p.grad is None for p in job.engine.model.parameters())
                assert_same_run(train(job), fresh)
                restart()

    launch(None, work)


@pytest.mark.many_cases
@pytest.mark.parametrize("feature", ["adamw", "momentum", *features.FEATURES])
def test_every_recipe_restarts(feature):
    momentum = {"optimizer": "sgd", "optimizer_args": {"momentum": 0.9}}
    settings = ({"adamw": {}, "momentum": momentum} | features.FEATURES)[feature]
    factors = [1.0] * 11 + [99.0 if feature == "spike guard" else 1.0]
    batches = [(*batch, factor) for batch, factor in zip(loader(96), factors, strict=True)]
    make = features.without_batch_norm if feature == "dpsgd" else residual_net
    check_restarts(make, lambda: features.spiking, batches, tw.Recipe(steps=50, **settings))


class ChangingLate(unusual.Layer):
    """Adds hooks, leaves training mode and writes far into an array, after some steps."""

    def prepare(self):
        self.calls, self.dropout, self.bank = 0, nn.Dropout(), torch.zeros(500)

    def before(self, x):
        self.calls += 1
        self.bank.data[-1] += 0.1
        if self.calls == 3:
            self.dropout.eval().register_forward_hook(lambda layer, inputs, output: output / 2)
            self.weight.register_hook(lambda grad: grad * 3)
        return self.dropout(x) + self.bank[-1]


class WithTeacher(nn.Module):
    def __init__(self):
        super().__init__()
        self.teacher = nn.Linear(8, 4).requires_grad_(False)

    def forward(self, model, batch):
        self.teacher.weight.data.lerp_(model.weight.data, 0.5)
        return unusual.mse(model, (batch[0], self.teacher(batch[0]).mean(1)))


@pytest.mark.many_cases
@pytest.mark.filterwarnings("ignore:.*(quant|Sparse CSR|reduce_range)")
@pytest.mark.parametrize("lookahead", [0, 2])
@pytest.mark.parametrize("make", [*unusual.MODELS, ChangingLate])
def test_every_model_restarts(make, lookahead, monkeypatch):
    monkeypatch.setitem(queued.LOOKAHEAD, "cpu", lookahead)
    check_restarts(make, lambda: unusual.mse, unusual.sequences(), tw.Recipe(steps=50))


@pytest.mark.parametrize("kind", [unusual.Annealed, WithTeacher])
def test_a_loss_with_state_restarts(kind):
    def make_loss():
        torch.manual_seed(1)
        return kind()

    check_restarts(unusual.linear, make_loss, unusual.sequences(), tw.Recipe(steps=50))


def test_an_optimizer_that_counts_outside_its_state_restarts():
    class Slowing(torch.optim.SGD):
        def __init__(self, params, lr, weight_decay=0.0):
            super().__init__(params, lr)
            self.calls = 0

        def step(self):
            self.calls += 1
            self.param_groups[0]["lr"] /= self.calls
            super().step()

    check_restarts(mlp, lambda: loss, loader(), tw.Recipe(steps=50, optimizer=Slowing))


def test_a_refused_step_that_nobody_has_read_does_not_halt_the_restarted_engine(monkeypatch):
    monkeypatch.setitem(queued.LOOKAHEAD, "cpu", 2)
    good = next(iter(loader()))

    def work(ranks):
        with started(noisy_net, loss, loader(), tw.Recipe(steps=50), ranks) as job:
            restart, fresh = job.engine.restart_point(), train(job)
            steps = [[good], [(good[0] * math.nan, good[1])], [good]]
            with closing(job.engine.run(steps, lambda step: False)) as results:
                next(results)
            restart()
            assert job.engine.is_idle
            assert_same_run(train(job), fresh)

    launch(None, work)


def test_added_groups_causes_and_fallbacks_are_forgotten():
    def work(ranks):
        with started(mlp, loss, loader(), tw.Recipe(steps=50, compile=True), ranks) as job:
            engine, determinism = job.engine, job.determinism
            restart, before = engine.restart_point(), engine.state.state_dict()["compiler"]
            engine.optimizer.add_param_group({"params": [nn.Parameter(torch.ones(1))]})
            engine._compiler.give_up("a test says so")
            determinism.note("put_")
            determinism.relax()
            restart()
            assert {*models.optimized_by(engine.optimizer)} == {*job.model.parameters()}
            assert engine.state.state_dict()["compiler"] == before
            assert (determinism.causes, determinism.is_strict) == ([], True)

    launch(None, work)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["ddp", "own ddp", "shard"])
def test_two_ranks_restart(way):
    def make():
        model = nn.Sequential(noisy_net())
        return nn.parallel.DistributedDataParallel(model) if way == "own ddp" else model

    def check():
        check_restarts(make, lambda: loss, loader(), tw.Recipe(steps=50), way == "shard")

    on_ranks(2, check)
