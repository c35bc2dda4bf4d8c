"""Groups, the average, several losses, validation by steps and callbacks, from a job file."""

import runpy
from functools import partial
from pathlib import Path

import pytest
from support.comparing import assert_same_history
from support.jobs import assert_same_bits, only_run

import thalweg as tw

CODE = """
import os, signal
import torch
from torch import nn
from torch.utils.data import DataLoader


def pair():
    def child():
        return nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3))

    return nn.ModuleDict({"critic": child(), "actor": child()})


def critic_loss(model, batch, scale=1.0):
    return scale * (model.critic(model.actor(batch)) - batch).square().mean()


def actor_loss(model, batch, step):
    return model.critic(model.actor(batch)).square().mean() / step


def loaders():
    x = torch.randn(32, 3, generator=torch.Generator().manual_seed(0))
    return DataLoader(x[:24], 4, shuffle=True), {"a": [x[24:28]], "b": DataLoader(x[28:], 2)}


class Clamp:
    def __init__(self, limit: float):
        self.limit, self.count = limit, 0

    def after_step(self, state):
        self.count += 1
        state.model.critic[0].weight.data.clamp_(max=self.limit / self.count)

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def kill(result):
    if result.step == 6:
        os.kill(os.getpid(), signal.SIGKILL)
"""
JOB = """
model = "code_of_job.py:pair"
data = "code_of_job.py:loaders"
val_every = 4
checkpoint_every = 2

[loss.critic]
from = "code_of_job.py:critic_loss"
scale = 2

[loss.actor]
from = "code_of_job.py:actor_loss"

[[callbacks]]
from = "code_of_job.py:Clamp"
limit = 0.5

[recipe]
steps = 10
optimizer = "muon"
schedule = "wsd"
schedule_args = { warmup = 2 }
ema = 0.9
activation_checkpointing = ["actor"]

[[recipe.groups]]
patterns = ["critic.0.*"]
lr = 0.01
start = 3

[[recipe.groups]]
patterns = "actor.*"
optimizer = "sgd"
optimizer_args = { momentum = 0.9 }
"""


@pytest.fixture(autouse=True)
def _files(_seeded_in_an_empty_folder):
    Path("code_of_job.py").write_text(CODE)
    Path("job.toml").write_text(JOB)


def in_python(lr=0.01, limit=0.5, scale=2):
    code = runpy.run_path("code_of_job.py")
    groups = [
        tw.Group("critic.0.*", lr=lr, start=3),
        tw.Group("actor.*", optimizer="sgd", optimizer_args={"momentum": 0.9}),
    ]
    schedule = {"schedule": "wsd", "schedule_args": {"warmup": 2}}
    recipe = tw.Recipe(steps=10, optimizer="muon", ema=0.9, groups=groups, **schedule)
    losses = {"critic": partial(code["critic_loss"], scale=scale), "actor": code["actor_loss"]}
    train, val = code["loaders"]()
    options = {"val": val, "val_every": 4, "callbacks": [code["Clamp"](limit)], "root": "python"}
    return tw.fit(code["pair"], losses, train, recipe, **options)


def assert_like(wanted):
    run = only_run()
    assert_same_bits(tw.load(run.path / "model.safetensors"), wanted.model.state_dict())
    assert_same_bits(run.ema, wanted.ema)
    assert_same_history(run, wanted)


@pytest.mark.slow
def test_a_killed_job_ends_with_the_bits_of_the_same_job_in_python(command):
    command.run("train", "job.toml", "hooks=code_of_job.py:kill", code=-9)
    assert "Resuming" in command.run("train", "job.toml").err
    assert_like(in_python())


def test_overrides_reach_a_group_a_callback_and_one_of_the_losses(command):
    overrides = "recipe.groups.0.lr=0.02", "callbacks.0.limit=0.25", "loss.critic.scale=3"
    command.run("train", "job.toml", *overrides)
    assert_like(in_python(lr=0.02, limit=0.25, scale=3))


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("recipe.groups.2.lr=1", ["recipe.groups.2:", "2 entries"]),
        ("recipe.groups.0.patterns=critc.*", ["'critc.*' matches no parameter"]),
        ("loss.critc=code_of_job.py:critic_loss", ["'critc'", "'critic'"]),
        ("callbacks.0.limt=1", ["limt", "mean 'limit'"]),
    ],
)
def test_a_mistake_is_named_before_any_training(command, override, words):
    err = command.run("train", "job.toml", override, code=1).err
    assert [word for word in words if word not in err] == []
    assert "Traceback" not in err
    assert not any(Path().glob("runs/*"))
