"""Steps that are queued ahead, as on a GPU, give the results of steps that are waited for."""

import copy
import dataclasses
import math
import signal
import tempfile
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from support.jobs import assert_same_bits, fit, loader, loss, noisy_net, only_run, samples
from support.streams import Counting, line, squared
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import thalweg as tw
from thalweg.engine import queued
from thalweg.training.run_logger import RunLogger

STEPS = 12
QUIET = {"snapshots": 0, "histograms": 0, "checkpoint_every": 1000}
RECIPES = [
    {"schedule": "warmup_cosine", "clip": 0.5},
    {"optimizer": "sgd", "optimizer_args": {"momentum": 0.9}, "clip": tw.Clip(0.05, by="value")},
    {"precision": "fp16", "scaler_args": {"scale": 2.0**17, "window": 3}},
    {"accumulate": 2, "schedule": "warmup_cosine"},
    {"optimizer": torch.optim.SGD, "optimizer_args": {"momentum": 0.9, "fused": True}},
]


def ahead(steps=2):
    return mock.patch.dict(queued.LOOKAHEAD, cpu=steps)


def faulty(faults, batches=2 * STEPS):
    """Batches of eight, with "nan" inputs, a "huge" but finite gradient, or "empty" of weight."""
    x, y = samples(8 * batches)
    factor = torch.ones(len(x))
    for batch, fault in faults.items():
        target, value = {"nan": (x, math.nan), "huge": (factor, 1e19), "empty": (y, -100)}[fault]
        target[8 * batch : 8 * batch + 8] = value
    return DataLoader(TensorDataset(x, y, factor), 8)


def noisy_loss(model, batch):
    x, y, factor = batch
    x.mul_(np.random.uniform(1, 2))  # a step that is made again must see neither effect twice
    return {"loss": F.cross_entropy(model(x), y) * factor[0], "weight": (y >= 0).sum()}


def outcome(recipe, faults, **options):
    with tempfile.TemporaryDirectory() as root:
        recipe = tw.Recipe(steps=STEPS, lr=0.05, **recipe)
        run = fit(noisy_net, noisy_loss, faulty(faults), recipe, root=root, **options)
        history = {name: run.history[name] for name in run.history if name != "seconds"}
        snapshots = {step: load_file(path) for step, path in run.snapshots.items()}
        layers = {name: dataclasses.asdict(layer) for name, layer in run.layers.items()}
        return run.model.state_dict(), snapshots, history, layers


@pytest.mark.slow
@given(
    recipe=st.sampled_from(RECIPES),
    faults=st.dictionaries(
        st.integers(0, 11), st.sampled_from(["nan", "huge", "empty"]), max_size=5
    ),
    lookahead=st.integers(1, 3),
    options=st.sampled_from([QUIET, {"snapshots": 3, "histograms": 3, "checkpoint_every": 5}]),
)
def test_any_pattern_of_bad_steps_gives_the_same_run(recipe, faults, lookahead, options):
    expected = outcome(recipe, faults, **options)
    with ahead(lookahead):
        found = outcome(recipe, faults, **options)
    assert_same_bits(found[:2], expected[:2])
    np.testing.assert_equal(found[2:], expected[2:])


def test_a_fork_may_shorten_the_scalers_window_below_its_streak():
    def recipe(window):
        return tw.Recipe(steps=STEPS, scaler="dynamic", scaler_args={"scale": 2, "window": window})

    job = {"recipe": recipe(3), "fork": (fit(recipe=recipe(100)), STEPS // 2)}
    expected = fit(**job, root="waiting").history["loss_scale"]
    with ahead():
        assert fit(**job).history["loss_scale"].tolist() == expected.tolist()
    assert expected[-1] > 2


def leads(**options):
    """For each step, how many later ones had begun when its result was logged."""
    begun, found, log_step = [], [], RunLogger.log_step

    def counting_log_step(self, result):
        found.append(len(begun) - 1 - result.step)  # the trial pass is no step
        log_step(self, result)

    model = noisy_net()
    model.register_forward_pre_hook(mock.Mock(side_effect=lambda *_: begun.append(1)))
    with ahead(), mock.patch.object(RunLogger, "log_step", counting_log_step):
        fit(model, train=loader(64), recipe=tw.Recipe(epochs=1), **QUIET | options)
    return found


def test_the_host_runs_ahead_until_the_epoch_ends():
    assert leads() == [2, 2, 2, 2, 2, 2, 1, 0]


def test_the_host_waits_for_a_step_that_is_saved():
    assert leads(checkpoint_every=4) == [2, 2, 1, 0, 2, 2, 1, 0]


def test_the_host_waits_at_every_step_for_a_hook():
    assert leads(hooks=[lambda result: None]) == [0] * 8


def test_a_bad_step_that_is_seen_late_names_its_layer_and_leaves_no_trace():
    recipe = tw.Recipe(steps=6, schedule=lambda update: 0.1 / (1 + update))
    model = nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4), nn.Linear(4, 3))
    engine = tw.Engine(copy.deepcopy(model), loss, recipe)
    x, y = samples(48)
    x[17] = math.inf
    train = DataLoader(TensorDataset(x, y), 8)
    for index, batch in enumerate(train):
        if index != 2:
            engine.step(batch)
    with ahead():
        run = fit(model, loss, train, recipe, **QUIET)
    assert list(run.history["culprit"]) == [None, None, "0", None, None, None]
    assert_same_bits(model, engine.model)


def test_an_error_that_a_bad_step_causes_in_the_next_is_not_the_users():
    def checking(model, batch):
        if model[1].running_mean.isnan().any():
            raise ValueError("spoilt statistics")
        return noisy_loss(model, batch)

    with ahead():
        run = fit(noisy_net, checking, faulty({3: "nan"}), tw.Recipe(steps=8), **QUIET)
    assert np.flatnonzero(run.history["skipped"]).tolist() == [3]


def test_the_steps_before_an_error_are_logged():
    def failing(model, batch):
        if batch[2][0] > 1:
            raise ValueError("the fifth batch")
        return noisy_loss(model, batch)

    with ahead(), pytest.raises(ValueError, match="fifth"):
        fit(noisy_net, failing, faulty({4: "huge"}), tw.Recipe(steps=8), **QUIET)
    assert list(only_run().history["step"]) == [1, 2, 3, 4]


def test_a_failed_run_keeps_no_bad_step_that_was_still_queued(monkeypatch):
    monkeypatch.setattr(RunLogger, "log_step", mock.Mock(side_effect=OSError("disk full")))
    model = noisy_net()
    with ahead(), pytest.raises(OSError, match="disk full"):
        fit(model, noisy_loss, faulty({1: "nan"}), tw.Recipe(steps=8), **QUIET)
    assert tw.amp.all_finite(model.state_dict().values())


@pytest.mark.parametrize("every", [3, "0.001s", 1000])
def test_a_stream_that_is_stopped_with_steps_queued_resumes_with_the_same_bits(every, monkeypatch):
    def train(root):
        data = DataLoader(Counting(), 2)
        return fit(line, squared, data, tw.Recipe(epochs=2), root=root, **options)

    def log_and_interrupt(self, result):
        log_step(self, result)
        if result.step == 2:
            signal.raise_signal(signal.SIGTERM)

    options, log_step = QUIET | {"checkpoint_every": every}, RunLogger.log_step
    unbroken = train("unbroken")
    monkeypatch.setattr(RunLogger, "log_step", log_and_interrupt)
    with ahead():
        with pytest.raises(SystemExit):
            train("runs")
        resumed = train("runs")
    assert 0 < resumed.steps_trained < unbroken.steps_trained - 1
    assert_same_bits(resumed.model, unbroken.model)


def test_a_checkpoint_among_queued_steps_holds_its_own_step(monkeypatch):
    def train(root):
        recipe, options = tw.Recipe(steps=STEPS), QUIET | {"checkpoint_every": "0.001s"}
        return fit(noisy_net, noisy_loss, faulty({2: "nan"}), recipe, root=root, **options)

    def log_or_fail(self, result):
        if result.step == 10:
            raise OSError("disk full")
        log_step(self, result)

    unbroken, log_step = train("unbroken"), RunLogger.log_step
    with ahead():
        with monkeypatch.context() as patch:
            patch.setattr(RunLogger, "log_step", log_or_fail)
            with pytest.raises(OSError, match="disk full"):
                train("runs")
        resumed = train("runs")
    assert resumed.steps_trained < STEPS
    assert_same_bits(resumed.model, unbroken.model)


class MomentumEncoder(nn.Module):
    def __init__(self, assigns):
        super().__init__()
        self.query, self.key = nn.Linear(6, 3), nn.Linear(6, 3).requires_grad_(False)
        self.assigns = assigns

    def forward(self, x):
        with torch.no_grad():
            if self.assigns:
                self.key.weight.data = self.key.weight.lerp(self.query.weight, 0.1)
            else:
                self.key.weight.lerp_(self.query.weight, 0.1)
        return self.query(x) + self.key(x)


@pytest.mark.parametrize("assigns", [False, True])
def test_the_host_waits_for_a_forward_pass_that_changes_parameters(assigns):
    def train(root):
        job = lambda: MomentumEncoder(assigns), noisy_loss, faulty({3: "nan"}), tw.Recipe(steps=8)
        return fit(*job, root=root, **QUIET).model

    expected = train("waiting")
    with ahead():
        assert_same_bits(train("ahead"), expected)
