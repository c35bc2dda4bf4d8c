import math
import re
from functools import partial

import numpy as np
import pytest
import torch
from gpu_models import cross_entropy, repeated
from support.gpu import (
    PRECISIONS,
    SMALL,
    eager_and_compiled,
    fit,
    never_overflowing,
    without_dropout,
)
from support.jobs import assert_same_bits
from torch import nn

import thalweg as tw

pytestmark = pytest.mark.gpu

CUDA = torch.device("cuda:0")
JOB = SMALL["mlp"]


def net():
    return nn.Sequential(
        nn.Linear(16, 32, bias=False), nn.BatchNorm1d(32), nn.Tanh(), nn.Linear(32, 10)
    )


@eager_and_compiled
@pytest.mark.parametrize(
    ("value", "phase", "layer"),
    [(math.nan, "input", "0"), (1e25, "forward", "1")],
    ids=["nan", "variance"],  # which overflows in BatchNorm, under a loss that may be finite
)
def test_a_bad_batch_leaves_no_trace_and_names_its_layer(device, mode, value, phase, layer):
    # Early, twice in a row once a graph is captured, and last. Without hooks the host runs ahead.
    batches, bad = JOB.batches(20, device), [1, 11, 12, 19]
    for index in bad:
        batches[index][0][0] = value
    healthy = [batch for index, batch in enumerate(batches) if index not in bad]
    recipe = tw.Recipe(epochs=1, clip=0.5, schedule=lambda update: 0.02 / (1 + update), **mode)
    hit, spared = (fit(net, data, device, recipe) for data in (batches, healthy))

    history, skipped = hit.history, hit.history["skipped"]
    assert np.flatnonzero(skipped).tolist() == history["bad_batch"][skipped].tolist() == bad
    assert (set(history["phase"][bad]), set(history["culprit"][bad])) == ({phase}, {layer})
    for name in ("lr", "train/loss", "grad_norm"):
        np.testing.assert_array_equal(history[name][~skipped], spared.history[name])
    assert_same_bits(hit.model, spared.model)


def assert_compiled_agrees_with_eager(model, batches, device, **options):
    # SGD, since Adam would turn the rounding of a tiny gradient into a whole step.
    recipe = partial(tw.Recipe, epochs=2, optimizer="sgd", lr=0.02, clip=0.5)
    eager = fit(model, batches, device, recipe(), root="eager", **options)
    compiled = fit(model, batches, device, recipe(compile=True), root="compiled", **options)
    assert compiled.steps_trained == 2 * len(batches)
    # Convolutions on CUDA round to TensorFloat-32.
    for name in ("train/loss", "grad_norm"):
        np.testing.assert_allclose(compiled.history[name], eager.history[name], rtol=1e-2)
    torch.testing.assert_close(
        compiled.model.state_dict(), eager.model.state_dict(), rtol=1e-3, atol=2e-4
    )


def notices(caplog, pattern):
    messages = [record.getMessage() for record in caplog.records if record.name == "thalweg"]
    return [message for message in messages if re.search(rf"\b({pattern})\b", message)]


@pytest.mark.parametrize("name", SMALL)
def test_compiled_steps_agree_with_eager_ones(device, name):
    job = SMALL[name]
    assert_compiled_agrees_with_eager(partial(without_dropout, job), job.batches(6, device), device)


def test_a_compiled_run_takes_a_shorter_last_batch(device, caplog):
    assert_compiled_agrees_with_eager(net, [*JOB.batches(7, device), JOB.samples(5, 7)], device)
    if device.type == "cuda":  # where the step is a graph for one shape
        assert notices(caplog, "batch|batches|shapes?")


# At a graph break torch.compile hides this warning of its own, unless warnings are errors.
@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor:UserWarning")
def test_a_compiled_run_takes_a_loss_that_reads_a_value(device, caplog):
    def branching(model, batch):
        return cross_entropy(model, batch) * (2 if batch[1][0].item() % 2 else 1)

    batches = JOB.batches(8, device)
    for index, (_, targets) in enumerate(batches):
        targets[0] = index
    assert_compiled_agrees_with_eager(net, batches, device, loss=branching)
    assert notices(caplog, "graph")


@pytest.mark.parametrize("precision", PRECISIONS)
def test_compiled_steps_are_replayed_as_a_cuda_graph(monkeypatch, precision):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    recipe = tw.Recipe(steps=40, clip=1.0, compile=True, **never_overflowing(precision))
    fit(net, JOB.batches(4, CUDA), CUDA, recipe)
    assert 30 <= len(replays) <= 40  # one for a whole step, after the few that warm up


def fit_without_synchronising(recipe, **options):
    """Have torch raise wherever one of the steps 11 to 20 waits for the stream."""

    def watch(index):
        torch.cuda.set_sync_debug_mode("error" if 10 <= index < 20 else "default")

    train = repeated(JOB.batches(4, CUDA), 30, watch)
    rare = {"checkpoint_every": 1000, "snapshots": 0, "histograms": 0}
    try:
        return fit(net, train, CUDA, recipe, **rare, **options)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@eager_and_compiled
@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_healthy_step_does_not_synchronise(mode, precision):
    recipe = tw.Recipe(epochs=1, clip=0.1, **never_overflowing(precision), **mode)
    assert fit_without_synchronising(recipe).history["skipped"].tolist() == [False] * 30


def test_a_loss_that_synchronises_would_be_noticed():
    def reading(model, batch):
        return cross_entropy(model, batch) + batch[1][0].item()

    with pytest.raises(RuntimeError, match="synchronizing"):
        fit_without_synchronising(tw.Recipe(epochs=1), loss=reading)
