"""Ranks that Thalweg or torchrun starts, as fresh interpreters."""

import os
import signal
import socket
import sys
import threading
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path

import psutil
import pytest
import torch
from support.jobs import assert_same_bits, fit, loader, loss, mlp, only_run
from support.processes import SCRIPTS, Script, wait_until
from torch import nn

import thalweg as tw
from thalweg.parallel.launch import launch

RANKS = Script(SCRIPTS / "ranks.py")


def order(rank, at, what):
    Path(f"order-{rank}-{at}-{what}").touch()


def processes_here():
    """Whatever runs in the test's folder, however it was started and whoever has adopted it."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.pid != os.getpid() and Path(process.cwd()) == Path.cwd():
                found.append(process)
    return [p for p in found if not is_shared_helper(p)]


def is_shared_helper(process):
    with suppress(psutil.Error):
        return process.ppid() == os.getpid() and "multiprocessing" in " ".join(process.cmdline())
    return False


def assert_no_orphans():
    wait_until(lambda: not processes_here(), timeout=20)


def weights_in(root):
    return tw.load(only_run(root).path / "model.safetensors")


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        assert RANKS.run("runs", "--devices", 2).out.split() == ["18"]
    return weights_in(folder / "runs")


def doubled(model, batch):
    return loss(model, (batch[0].double(), batch[1]))


@pytest.mark.slow
def test_fit_starts_the_ranks_on_loopback_and_trains_the_callers_model():
    model, steps, sockets = mlp().double(), [], []
    expected = fit(lambda: mlp().double(), doubled, root="alone").model
    before = dict(os.environ), torch.get_num_threads(), sys.excepthook

    def hook(result, lock=threading.Lock()):  # noqa: B008, which could not be copied
        steps.append(result.step)
        family = [psutil.Process(), *psutil.Process().children()]
        sockets.extend(c.laddr.ip for p in family for c in p.net_connections("inet"))

    run = fit(model, doubled, devices=3, hooks=[hook])

    assert run.model is model
    assert (run.status, steps) == ("finished", list(range(1, 11)))
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=1e-10)
    assert sockets
    assert all(ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in sockets)
    assert (dict(os.environ), torch.get_num_threads(), sys.excepthook) == before
    assert not torch.distributed.is_initialized()
    assert_no_orphans()


def test_a_notebooks_code_and_settings_reach_the_other_ranks(script):
    script("SHIFT = 0\ndef shifted(x):\n    return SHIFT + x\n", "package/__init__.py")
    script("SCALES = [1]\ndef scaled(x):\n    return SCALES[0] * x\n", "helper.py")
    cell = """
import sys, torch, helper, package, thalweg as tw
from torch import nn
from torch.utils.data import DataLoader
helper.SCALES[0], package.SHIFT = 3, 1
torch.set_default_dtype(torch.float64)
tw.losses.register("mine", lambda p, y: helper.scaled(package.shifted(p) - y) ** 2)
class Pairs(torch.utils.data.Dataset):
    def __len__(self): return 5
    def __getitem__(self, i): return torch.full((2,), i / 3), torch.ones(1)
def net(): return nn.utils.parametrizations.weight_norm(nn.Linear(2, 1))
job = net, "mine", DataLoader(Pairs(), 3), tw.Recipe(epochs=2, optimizer="sgd", lr=0.01)
alone, together = (tw.fit(*job, root=str(n), devices=n, progress=False) for n in (1, 2))
torch.testing.assert_close(together.model.state_dict(), alone.model.state_dict())
assert together.id == alone.id
"""
    ended = script(f"exec(compile({cell!r}, '<cell 1>', 'exec'))").run()
    assert "Warning" not in ended.err


@pytest.mark.slow
def test_hooks_on_parameters_reach_the_other_ranks():
    def drop(parameter):
        parameter.grad.zero_()

    def masked():
        model = mlp()
        weight = model[0].weight
        weight.register_hook(lambda gradient: gradient * (weight > 0))
        model[2].bias.register_post_accumulate_grad_hook(drop)
        return model

    recipe = tw.Recipe(steps=3, optimizer="sgd", lr=0.5)
    alone, shared = (fit(masked, recipe=recipe, root=str(n), devices=n).model for n in (1, 2))
    torch.testing.assert_close(shared.state_dict(), alone.state_dict())


def test_evaluate_starts_ranks_too():
    model = mlp()
    assert tw.evaluate(model, loss, loader(5, 2), devices=["cpu", "cpu"]) == pytest.approx(
        tw.evaluate(model, loss, loader(5, 2))
    )


def test_what_cannot_be_copied_is_refused_with_the_way_out():
    model = nn.Linear(1, 1)
    model.lock = threading.Lock()
    with pytest.raises(TypeError, match="start the script with torchrun"):
        launch(2, lambda ranks: model)


@pytest.mark.slow
def test_an_error_stops_every_rank_with_its_own_traceback_even_while_one_sleeps():
    order(2, 6, "raise")
    order(0, 6, "sleep")
    ended = RANKS.start("runs", "--devices", 3, "--workers", 1).wait(timeout=90)

    assert ended.code == 1
    assert "caught as the script's own class" in ended.out
    assert "Raised on rank 2" in ended.err
    assert 'raise Grief("in the loss")' in ended.err
    assert "Connection" not in ended.err
    assert only_run().status == "failed"
    assert "Grief: in the loss" in (only_run().path / "run.json").read_text()
    assert_no_orphans()


@pytest.mark.slow
def test_a_run_survives_the_death_of_either_rank_and_a_signal_to_the_second(unbroken):
    order(1, 6, "SIGKILL")
    ended = RANKS.run("runs", "--devices", 2, "--workers", 1, code=1)
    assert "Rank 1 was killed by SIGKILL" in ended.err
    assert_no_orphans()

    order(0, 11, "SIGKILL")
    RANKS.run("runs", "--devices", 2, "--workers", 1, code=-signal.SIGKILL)
    assert_no_orphans()

    order(1, 16, "SIGTERM")
    ended = RANKS.run("runs", "--devices", 2, "--every", 100, "--linger", 4, code=143)
    assert ended.err.count("Saving step") == 1
    assert only_run().status == "interrupted"
    left = 18 - int(ended.err.split("Saving step ")[1].split()[0])

    assert RANKS.run("runs", "--devices", 2).out.split() == [str(left)]
    assert_same_bits(weights_in("runs"), unbroken)


@pytest.fixture
def torchrun():
    """Start an agent for each list of options. They meet on one port, and end with the test."""
    started = []

    def start(*nodes):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            address = "--master-addr=127.0.0.1", f"--master-port={probe.getsockname()[1]}"
        common = "--monitor-interval=0.1", *address, RANKS.path, "runs"
        agents = [Script(SCRIPTS / "torchrun.py").start(*own, *common) for own in nodes]
        started.extend(agents)
        return agents

    yield start
    for agent in started:
        agent.process.terminate()


def assert_resumed(agents, unbroken):
    ended = [agent.wait(150) for agent in agents]
    log = "".join(agent.err for agent in ended)
    assert not any(agent.code for agent in ended), log
    assert "Resuming" in log
    assert_same_bits(weights_in("runs"), unbroken)


@pytest.mark.slow
def test_torchrun_restarts_a_run_by_itself(torchrun, unbroken):
    order(1, 9, "SIGKILL")
    assert_resumed(torchrun(["--nproc-per-node=2", "--max-restarts=1"]), unbroken)


@pytest.mark.slow
def test_a_job_on_two_nodes_survives_the_loss_of_one(torchrun, unbroken):
    nodes = [["--nnodes=2", f"--node-rank={node}"] for node in range(2)]
    order(1, 9, "sleep")
    first, second = torchrun(*nodes)
    wait_until(lambda: not any(Path().glob("order-*")), timeout=120)
    for process in (*psutil.Process(second.process.pid).children(recursive=True), second.process):
        process.kill()
    assert first.wait(60).code != 0
    second.wait()

    assert_resumed(torchrun(*nodes), unbroken)
