"""Kill a real process, start the same script, and compare bits."""

import json
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from support.comparing import files_in
from support.jobs import (
    Stop,
    assert_same_bits,
    fit,
    flip_bit,
    loader,
    loss,
    noisy_net,
    only_run,
    stop_at,
)
from support.processes import SCRIPTS, Script, wait_until
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import thalweg as tw

NOISY = Script(SCRIPTS / "noisy.py")
KILLED = -signal.SIGKILL


def outcome(root):
    """Return all that a run leaves behind, less its timings."""
    run = only_run(root)
    assert run.status == "finished"
    assert not list(run.path.rglob(".partial-*"))
    return {
        "weights": (run.path / "model.safetensors").read_bytes(),
        "snapshots": {step: path.read_bytes() for step, path in run.snapshots.items()},
        "history": {name: repr(v.tolist()) for name, v in run.history.items() if name != "seconds"},
        "summary": run.summary | {"seconds": None},
    }


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    root = tmp_path_factory.mktemp("unbroken")
    assert NOISY.run(root).out == "15\n"
    return outcome(root)


@pytest.mark.many_cases
@pytest.mark.parametrize("step", range(1, 16))
def test_a_run_killed_at_any_step_ends_as_an_unbroken_one(unbroken, step):
    NOISY.run("runs", "--kill-at", step, code=KILLED)
    assert only_run().status == "interrupted"

    resumed = NOISY.run("runs")

    assert int(resumed.out) == 15 - (step - 1)
    assert outcome("runs") == unbroken


@pytest.mark.many_cases
@pytest.mark.parametrize(
    ("before", "after"),
    [([0], [2]), ([2], [0]), ([1], [3, "--persistent"]), ([2, "--persistent"], [2])],
    ids=str,
)
@pytest.mark.parametrize("step", [8, 11], ids=["mid-epoch", "at-the-edge"])
def test_the_number_of_workers_may_change(unbroken, before, after, step):
    NOISY.run("runs", "--kill-at", step, "--workers", *before, code=KILLED)
    assert int(NOISY.run("runs", "--workers", *after).out) == 16 - step
    assert outcome("runs") == unbroken


def test_steps_after_the_last_checkpoint_are_made_again_and_logged_once(unbroken):
    for step in (7, 11):
        NOISY.run("runs", "--every", 4, "--kill-at", step, code=KILLED)
    resumed = NOISY.run("runs", "--every", 4)
    assert "from step 8" in resumed.err
    assert outcome("runs") == unbroken


@pytest.mark.many_cases
@pytest.mark.parametrize("sync", range(1, 42, 2))
def test_a_kill_inside_any_write_loses_nothing_but_steps(unbroken, sync):
    NOISY.run("runs", "--every", 7, "--kill-at-sync", sync, code=KILLED)
    NOISY.run("runs", "--every", 7)
    assert outcome("runs") == unbroken


@pytest.mark.slow
def test_a_new_interpreter_with_another_hash_seed_resumes_and_then_skips(unbroken):
    NOISY.run_in_new_interpreter("runs", "--kill-at", 8, code=KILLED, PYTHONHASHSEED="1")
    assert NOISY.run_in_new_interpreter("runs", PYTHONHASHSEED="2").out == "8\n"
    again = NOISY.run("runs")
    assert again.out == "0\n"
    assert "is finished" in again.err
    assert outcome("runs") == unbroken


@pytest.mark.many_cases
@pytest.mark.parametrize(
    "recipe",
    [
        {"steps": 12},
        {"epochs": 4, "accumulate": 2},
        {"epochs": 3, "precision": "bf16"},
        {"epochs": 3, "optimizer": "sgd", "optimizer_args": {"momentum": 0.9}},
        {"epochs": 3, "optimizer": "adam", "seed": 5},
    ],
    ids=json.dumps,
)
def test_every_recipe_resumes(recipe):
    options = ("--recipe", json.dumps(recipe))
    NOISY.run("unbroken", *options)
    for step in (4, 8):
        NOISY.run("killed", *options, "--kill-at", step, code=KILLED)
    NOISY.run("killed", *options)
    assert outcome("killed") == outcome("unbroken")


@pytest.mark.slow
def test_resuming_does_not_replay_the_epoch():
    NOISY.run("runs", "--kill-at", 15, code=KILLED)
    NOISY.run_in_new_interpreter("runs", FETCH_LOG="fetched")
    fetched = [line for line in Path("fetched").read_text().splitlines() if line.startswith("38 ")]
    assert len(fetched) == 8 + 6  # the first batch, whose loss guards the identity, and the last


def test_a_second_process_is_told_who_holds_the_run_until_that_dies(unbroken):
    first = NOISY.start("runs", "--wait-at", 3, "--workers", 2)
    try:
        wait_until(lambda: list(Path("runs").glob("*/checkpoints/step-00000002")))
        assert only_run().status == "running"
        assert f"process {first.process.pid} on" in NOISY.run("runs", code=1).err
    finally:
        first.process.kill()
    first.wait()
    NOISY.run("runs")  # while the first one's workers may still linger
    assert outcome("runs") == unbroken


@pytest.mark.many_cases
@pytest.mark.parametrize(
    ("damage", "named"),
    [
        (lambda folder: flip_bit(folder / "model.safetensors"), "model.safetensors does not match"),
        (lambda folder: (folder / "state.safetensors").write_bytes(b""), "state.safetensors does"),
        (lambda folder: (folder / "state.safetensors").unlink(), "state.safetensors is missing"),
        (lambda folder: flip_bit(folder / "manifest.json", 0), "manifest.json is missing or"),
    ],
)
def test_a_damaged_checkpoint_is_named_and_passed_over(unbroken, damage, named):
    NOISY.run("runs", "--kill-at", 9, code=KILLED)
    damage(only_run().path / "checkpoints" / "step-00000008")
    resumed = NOISY.run("runs")
    assert named in resumed.err
    assert resumed.out == "8\n"
    assert outcome("runs") == unbroken


@pytest.mark.many_cases
@pytest.mark.parametrize(("name", "code"), [("SIGTERM", 128 + signal.SIGTERM), ("SIGINT", 1)])
@pytest.mark.parametrize("workers", [[0], [2], [1, "--persistent"]], ids=str)
def test_a_signal_saves_the_step_and_ends_the_process(unbroken, name, code, workers):
    options = "--every", 99, "--signal-at", 7, "--signals", name, "--workers", *workers
    assert "Saving step 7" in NOISY.run("runs", *options, code=code).err
    assert only_run().status == "interrupted"
    assert NOISY.run("runs").out == "8\n"
    assert outcome("runs") == unbroken


CHILDREN = """
import multiprocessing, subprocess, time, torch, thalweg as tw

def end_children(result):
    child = multiprocessing.Process(target=time.sleep, args=(20,))
    child.start(); time.sleep(0.1); child.terminate(); child.join()
    print(child.exitcode, result.loss)

def collate(rows):
    with subprocess.Popen(["sleep", "20"]) as child:
        child.terminate()
    return torch.tensor([float(child.returncode)])

train = torch.utils.data.DataLoader([0], num_workers=1, collate_fn=collate)
loss = lambda model, batch: 0 * model(batch).sum() + batch.sum()
tw.fit(lambda: torch.nn.Linear(1, 1), loss, train, tw.Recipe(steps=1), hooks=[end_children])
"""


def test_the_children_of_hooks_and_of_workers_can_still_be_terminated(script):
    assert script(CHILDREN).run().out == "-15 -15.0\n"


def test_a_signal_is_not_lost_when_the_step_then_fails(capsys):
    def hook(result):
        signal.raise_signal(signal.SIGTERM)
        raise Stop("its child was signalled too")

    with pytest.raises(SystemExit, match="143"):
        fit(hooks=[hook])
    assert "its child was signalled too" in capsys.readouterr().err


def test_a_second_ctrl_c_ends_the_process_at_once():
    NOISY.run("runs", "--every", 99, "--signal-at", 7, "--signals", *["SIGINT"] * 2, code=-2)
    assert only_run().status == "interrupted"
    assert not list(only_run().path.glob("checkpoints/*"))


def test_a_signal_during_validation_does_not_wait_for_its_end():
    calls = []

    def interrupting(model, batch):
        calls.append(model.training)
        if calls[-2:] == [True, False] and len(calls) > 3:  # after the trial of each loader
            signal.raise_signal(signal.SIGTERM)
        return loss(model, batch)

    interrupting.__fingerprint__ = "the plain loss"
    before = signal.getsignal(signal.SIGTERM)
    with pytest.raises(SystemExit, match="143"):
        fit(loss=interrupting, val=loader())
    assert (calls[2:], signal.getsignal(signal.SIGTERM)) == ([True] * 5 + [False], before)
    state = tw.load(only_run().path / "checkpoints/step-00000005/state.safetensors")
    assert state["position"]["validated_step"] == 0


def test_a_full_disk_is_reported_and_loses_only_the_steps_since_the_last_checkpoint(unbroken):
    failed = NOISY.run("runs", "--every", 6, "--full-at", 11, code=1)
    assert "OSError: Could not write" in failed.err
    assert only_run().status == "failed"
    assert NOISY.run("runs").out == "9\n"
    assert outcome("runs") == unbroken


def test_without_a_good_checkpoint_nothing_is_deleted():
    with pytest.raises(Stop):
        fit(checkpoint_every=2, hooks=[stop_at(7)])
    for path in only_run().path.glob("checkpoints/*/model.safetensors"):
        flip_bit(path)
    before = files_in("runs")
    with pytest.raises(ValueError, match="No checkpoint is usable"):
        fit()
    assert files_in("runs") == before


def test_damaged_final_weights_are_made_again_from_the_last_checkpoint():
    first = fit(noisy_net)
    flip_bit(first.path / "model.safetensors")
    with pytest.raises(ValueError, match="checksum"):
        tw.Run.open(first.path, noisy_net)
    with pytest.warns(UserWarning, match="checksum"):
        second = fit(noisy_net)
    assert second.steps_trained == 0
    assert_same_bits(tw.Run.open(first.path, noisy_net).model, first.model)


def channels_last():
    layers = nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(36, 3)
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(5, 5), nn.Linear(5, 5)
        self.second.weight = self.first.weight

    def forward(self, x):
        return self.second(self.first(x).tanh()).flatten(1)


class Remembering(nn.Linear):
    """Has state that a `state_dict` leaves out or does not keep as a tensor."""

    def __init__(self):
        super().__init__(5, 3)
        self.register_buffer("level", torch.zeros(()), persistent=False)
        self.calls = 0

    def forward(self, x):
        self.calls += self.training
        self.level = 0.9 * self.level + x.mean()
        return super().forward(x + self.level + self.calls / 10).flatten(1)

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


def lazy():
    return nn.Sequential(nn.Flatten(), nn.LazyLinear(4), nn.LazyBatchNorm1d())


@pytest.mark.parametrize("model", [channels_last, Tied, Remembering, lazy])
def test_unusual_models_resume(model):
    data = TensorDataset(torch.randn(24, 3, 5, 5), torch.randint(3, (24,)))
    train = DataLoader(data, 4, shuffle=True)
    unbroken = fit(model, train=train, root="unbroken")
    with pytest.raises(Stop):
        fit(model, train=train, checkpoint_every=4, hooks=[stop_at(6)])
    resumed = fit(model, train=train)
    assert resumed.steps_trained == 8
    assert_same_bits(resumed.model, unbroken.model)
    assert getattr(resumed.model, "calls", 12) == 12


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        for _ in range(20):
            x = torch.randn(6) + np.random.rand()
            yield x, int(x[:3].argmax())


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
def test_an_iterable_dataset_resumes_by_skipping_ahead(workers, capsys):
    train = DataLoader(Stream(), 4, num_workers=workers, persistent_workers=workers > 0)
    recipe = tw.Recipe(epochs=3)
    unbroken = fit(noisy_net, train=train, recipe=recipe, root="unbroken")
    with pytest.raises(Stop):
        fit(noisy_net, train=train, recipe=recipe, checkpoint_every=1, hooks=[stop_at(13)])
    resumed = fit(noisy_net, train=train, recipe=recipe)
    assert resumed.steps_trained == unbroken.steps_trained - 12
    assert "cannot seek" in capsys.readouterr().err
    assert_same_bits(resumed.model, unbroken.model)


def test_resuming_with_other_threads_says_that_the_bits_may_differ(capsys):
    with pytest.raises(Stop):
        fit(checkpoint_every=2, hooks=[stop_at(5)])
    torch.set_num_threads(2)
    try:
        assert fit().steps_trained == 6
    finally:
        torch.set_num_threads(1)
    assert "bits may differ" in capsys.readouterr().err


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_run_on_a_gpu_resumes(precision):
    job = {"recipe": tw.Recipe(epochs=3, precision=precision), "devices": ["cuda:0"]}
    unbroken = fit(noisy_net, root="unbroken", **job)
    with pytest.raises(Stop):
        fit(noisy_net, checkpoint_every=1, hooks=[stop_at(8)], **job)
    resumed = fit(noisy_net, **job)
    assert next(resumed.model.parameters()).is_cuda
    assert_same_bits(resumed.model, unbroken.model)


@pytest.mark.gpu
def test_a_run_moves_between_devices():
    for step, device in (4, "cuda:0"), (8, "cpu"):
        with pytest.raises(Stop):
            fit(devices=[device], checkpoint_every=1, hooks=[stop_at(step)])
    moved, stayed = fit(devices=["cuda:0"]), fit(devices=["cpu"], root="cpu")
    assert moved.steps_trained == 3
    torch.testing.assert_close(
        moved.model.cpu().state_dict(), stayed.model.state_dict(), atol=1e-3, rtol=0
    )
