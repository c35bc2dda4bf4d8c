"""Checks that a job on a library's loader must pass."""

import signal
from pathlib import Path

import torch
from torch.nn.utils import parameters_to_vector

import thalweg as tw
from support.processes import Script

LR, EPOCHS = 0.1, 2

KILLED_AND_RESUMED = """
import os, signal, sys
import torch
from support.loaders import fit
from support.{module} import LOADERS, loss, net

def hook(result):
    print(result.step, flush=True)
    if result.step == int(sys.argv[2]):
        os.kill(os.getpid(), signal.SIGKILL)

train = LOADERS[{name!r}](num_workers=int(sys.argv[1]))
_, weights = fit(net, loss, train, dict(epochs=3), checkpoint_every=1, hooks=[hook], name="killed")
torch.save(weights, "weights.pt")
"""


def built(net):
    torch.manual_seed(0)
    return net()


def fit(net, loss, train, recipe=(), **options):
    """Return the run, and its weights as a vector."""
    model, recipe = built(net), {"epochs": EPOCHS, "optimizer": "sgd", "lr": LR} | dict(recipe)
    options = {"snapshots": 0, "histograms": 0, "progress": False, "devices": ["cpu"]} | options
    run = tw.fit(model, loss, train, tw.Recipe(**recipe), **options)
    return run, parameters_to_vector(model.parameters()).detach()


def plain_loop(net, loss, train, epochs=EPOCHS):
    model = built(net)
    optimizer = torch.optim.SGD(model.parameters(), LR)
    for batch in (batch for _ in range(epochs) for batch in train):
        optimizer.zero_grad()
        loss(model, batch).backward()
        optimizer.step()
    return parameters_to_vector(model.parameters()).detach()


def assert_trains_like_a_plain_loop_and_only_once(net, loss, loader):
    train, steps = loader(), []
    run, weights = fit(net, loss, train)
    torch.testing.assert_close(weights, plain_loop(net, loss, loader()))
    for again in (train, loader()):
        found, loaded = fit(net, loss, again, hooks=[steps.append])
        assert (found.id, steps) == (run.id, [])
        assert torch.equal(loaded, weights)


def assert_resumes_with_the_same_bits(module, name, workers, killed_at):
    _, unbroken = fit(module.net, module.loss, module.LOADERS[name](), {"epochs": 3})
    script = Script(Path("train.py").absolute())
    source = KILLED_AND_RESUMED.format(module=module.__name__.rpartition(".")[2], name=name)
    script.path.write_text(source)

    script.run(workers, killed_at, code=-signal.SIGKILL)
    first_step = int(script.run(workers, 0).out.split()[0])

    assert killed_at - 1 <= first_step <= killed_at  # the last write may have been in flight
    assert torch.equal(torch.load("weights.pt"), unbroken)
