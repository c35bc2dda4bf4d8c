"""Each architecture trains, resumes and is measured as in plain PyTorch."""

import dataclasses
import multiprocessing
import signal
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from support.jobs import assert_same_bits

import thalweg as tw
from architectures import by_hand
from architectures.architecture import ADAMW, STEPS
from architectures.catalogue import ARCHITECTURES
from architectures.killing import train_until_killed

NAMES = [
    pytest.param(name, marks=() if architecture.quick else pytest.mark.architectures)
    for name, architecture in ARCHITECTURES.items()
]
pytestmark = [
    pytest.mark.parametrize("name", NAMES),
    # The libraries give these in a hand-written loop too.
    pytest.mark.filterwarnings(
        "ignore:Please use quant_min and quant_max:UserWarning",
        "ignore:The PyTorch API of nested tensors:UserWarning",
        "ignore:.*is deprecated:DeprecationWarning",
        "ignore:.*is deprecated:FutureWarning",
    ),
]

# The device decides on a fused optimizer's update, and the host on any other's.
OPTIMIZERS = {
    "adamw": (ADAMW, partial(torch.optim.AdamW, lr=0.01, weight_decay=0.1, fused=True)),
    "sgd": (
        dataclasses.replace(ADAMW, optimizer=torch.optim.SGD, optimizer_args={"momentum": 0.9}),
        partial(torch.optim.SGD, lr=0.01, weight_decay=0.1, momentum=0.9),
    ),
}
ROUNDING = 1e-4  # a landscape's shortcuts add in another order


@pytest.fixture
def architecture(name):
    return ARCHITECTURES[name]


@pytest.fixture(scope="module")
def other_process():
    # Not from the suite's fork server, which would import torchvision before this package.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        yield executor


def tensors_of(model):
    """Return the state dict's tensors, and the buffers that it leaves out."""
    state = model.state_dict() | dict(model.named_buffers())
    return {name: value.clone() for name, value in state.items() if torch.is_tensor(value)}


def history_of(run):
    return {
        name: repr(column.tolist()) for name, column in run.history.items() if name != "seconds"
    }


@pytest.mark.many_cases
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_fit_has_the_bits_of_a_hand_written_loop(architecture, optimizer):
    recipe, optimizer_for = OPTIMIZERS[optimizer]
    expected = by_hand.train(architecture, optimizer_for)
    assert np.isfinite(expected.losses).all()

    run = architecture.fit(recipe)

    assert run.history["train/loss"].tolist() == expected.losses
    assert_same_bits(tensors_of(run.model), tensors_of(expected.model))
    validated = by_hand.evaluate(architecture, expected.states[-1])
    assert run.summary["val/loss"] == pytest.approx(validated, rel=1e-6)


@pytest.mark.many_cases
def test_a_killed_run_ends_with_the_bits_of_an_unbroken_one(
    name, architecture, other_process, tmp_path
):
    killed = other_process.submit(train_until_killed, name, tmp_path / "killed", step=6)
    unbroken = architecture.fit(root="unbroken")
    assert killed.result() == -signal.SIGKILL

    resumed = architecture.fit(root="killed")

    assert (resumed.steps_trained, resumed.exact) == (STEPS - 4, True)
    assert history_of(resumed) == history_of(unbroken)
    assert_same_bits(tensors_of(resumed.model), tensors_of(unbroken.model))

    skipped = architecture.fit(root="killed")

    assert skipped.steps_trained == 0
    assert_same_bits(skipped.model, unbroken.model)


@pytest.mark.many_cases
@pytest.mark.parametrize("kind", ["pca", "random"])
def test_a_landscape_has_the_losses_of_plain_evaluation(architecture, kind):
    states = by_hand.train(architecture, OPTIMIZERS["adamw"][1]).states
    if kind == "pca":
        run = architecture.fit()
        model, options = run.model, {"along": run}
    else:
        model, options = by_hand.build(architecture), {"span": 0.3}
        model.load_state_dict(states[-1])
    before, (batches, _) = tensors_of(model), architecture.validation()

    plane = tw.landscape(
        model, architecture.loss, batches, size=3, tolerance=0, progress=False, **options
    )

    assert_same_bits(tensors_of(model), before)
    grid = [
        [by_hand.evaluate(architecture, moved(model, plane, x, y)) for x in plane.x.tolist()]
        for y in plane.y.tolist()
    ]
    assert np.ptp(grid) > 10 * ROUNDING * np.abs(grid).min(), "too flat to show a fault"
    np.testing.assert_allclose(plane.loss, grid, rtol=ROUNDING)
    if kind == "pca":
        path = [by_hand.evaluate(architecture, states[step]) for step in plane.path_steps]
        np.testing.assert_allclose(plane.path_loss, path, rtol=ROUNDING)


def moved(model, plane, x, y):
    """Return the state dict at a point of the plane. A tied parameter moves under each name."""
    u, v = plane.directions
    at = {p: p.detach() + x * u[n] + y * v[n] for n, p in model.named_parameters() if n in u}
    state = model.state_dict()
    state.update({n: at[p] for n, p in model.named_parameters(remove_duplicate=False) if p in at})
    return state
