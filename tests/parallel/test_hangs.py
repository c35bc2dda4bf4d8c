"""Signals and the watchdog, when a worker, a step or a rank is stuck."""

import asyncio
import json
import os
import signal
import threading
import time
from contextlib import ExitStack, suppress
from datetime import timedelta
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
from support.jobs import assert_same_bits, fit, loader, loss, mlp, only_run
from support.processes import SCRIPTS, Script, wait_until
from support.ranks import on_ranks
from support.tasks import srun_variables

import thalweg as tw
from thalweg.parallel import watchdog
from thalweg.parallel.context import ALONE
from thalweg.parallel.launch import launch
from thalweg.parallel.signals import HANG, Stopper, StopRequested

STUCK = Script(SCRIPTS / "stuck.py")
GRACE = 25  # seconds: a scheduler's 30, less a margin


@pytest.fixture
def start():
    """Start the script's ranks as srun would. They end with the test, and so does what is stuck."""
    started = []

    def start(*options, size=1, loader=None, env=None, **fit):
        options += "--loader", json.dumps(loader or {}), "--fit", json.dumps(fit)
        environments = srun_variables(size) if size > 1 else [env or {}]
        ranks = [STUCK.start(*options, "--env", json.dumps(own)) for own in environments]
        started.extend(ranks)
        return ranks

    yield start
    for rank in started:
        rank.process.kill()
    for process in stuck_processes():
        process.kill()


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """The weights, by the number of ranks."""
    root = tmp_path_factory.mktemp("unbroken")
    for size in (1, 2):
        options = "--root", root / str(size), "--env"
        ranks = [STUCK.start(*options, json.dumps(own)) for own in srun_variables(size)]
        assert [rank.wait().out for rank in ranks] == ["12\n"] * size
    return {size: weights_in(root / str(size)) for size in (1, 2)}


def weights_in(root):
    return tw.load(only_run(root).path / "model.safetensors")


def stuck_processes():
    found = []
    for path in Path().glob("stuck-*"):
        with suppress(psutil.Error):
            process = psutil.Process(int(path.name.removeprefix("stuck-")))
            found += [process] if Path(process.cwd()) == Path.cwd() else []
    return found


def terminate_when_stuck(rank, steps=0):
    def rows():
        return sum(path.read_text().count("\n") for path in Path().glob("runs/*/metrics.jsonl"))

    wait_until(lambda: stuck_processes() and rows() >= steps)
    os.kill(rank.process.pid, signal.SIGTERM)


def assert_resumes(start, unbroken, *, after, size=1):
    ended = [rank.wait() for rank in start(size=size)]
    assert [rank.out for rank in ended] == [f"{12 - after}\n"] * size, ended[0].err
    assert_same_bits(weights_in("runs"), unbroken[size])


# A frozen worker could not hand over a batch that it had loaded ahead.
WORKERS = {"num_workers": 2, "prefetch_factor": 1}


@pytest.mark.many_cases
@pytest.mark.parametrize(
    ("options", "loader", "saved"),
    [
        (["--at", "train-30"], WORKERS, 3),
        (["--at", "train-30", "--how", "freeze"], WORKERS | {"persistent_workers": True}, 3),
        (["--at", "train-30", "--how", "freeze", "--unkillable"], WORKERS, 3),
        (["--at", "val-20", "--how", "gil"], WORKERS, 6),
        (["--at", "train-30"], {}, 3),
        (["--at", "train-30", "--how", "catch"], {}, 3),
    ],
    ids=["worker", "frozen", "unkillable", "validation", "no workers", "dataset catches"],
)
def test_sigterm_saves_the_last_step_while_loading_is_stuck(
    start, unbroken, options, loader, saved
):
    (job,) = start(*options, loader=loader)
    terminate_when_stuck(job, saved)
    ended = job.wait(GRACE)

    assert ended.code == 143, ended.err
    assert f"Saving step {saved} " in ended.err
    assert "Traceback" not in ended.err
    assert len(stuck_processes()) == ("--unkillable" in options)
    assert only_run().status == "interrupted"
    assert_resumes(start, unbroken, after=saved)


def test_a_stream_that_is_stuck_within_a_batch_resumes_before_that_batch(start):
    (job,) = start("--stream", "--at", "train-30")
    terminate_when_stuck(job, 3)
    assert job.wait(GRACE).code == 143
    resumed, whole = (start("--stream", root=root)[0].wait() for root in ("runs", "whole"))
    assert (resumed.out, whole.out) == ("9\n", "12\n")
    assert_same_bits(weights_in("runs"), weights_in("whole"))


def test_sigterm_does_not_wait_out_a_trackers_timeout(start):
    (job,) = start("--at", "train-30", "--stuck-tracker", "--patience", 2)
    terminate_when_stuck(job, 3)
    ended = job.wait(GRACE)
    assert ended.code == 143
    assert "StuckTracker did not take everything" in ended.err


@pytest.mark.parametrize(("number", "code"), [(signal.SIGTERM, 143), (signal.SIGINT, 1)])
def test_a_signal_after_training_ends_the_wait_for_a_tracker(start, number, code):
    (job,) = start("--stuck-tracker", "--patience", 1, "--say-waiting")
    wait_until(Path("waiting").exists)
    os.kill(job.process.pid, number)
    ended = job.wait(GRACE)
    assert (ended.code, only_run().status) == (code, "finished")
    assert "StuckTracker did not take everything" in ended.err


def test_an_event_loop_hears_of_real_signals_but_not_of_those_that_end_a_hang():
    def stuck():
        time.sleep(60)
        yield

    async def serve():
        heard, loop = [], asyncio.get_running_loop()
        for number in (signal.SIGTERM, signal.SIGUSR1):
            loop.add_signal_handler(number, heard.append, number)
        with Stopper(ALONE, lambda: None, ExitStack()) as stopper, stopper.deferring():
            signal.raise_signal(signal.SIGUSR1)
            threading.Timer(0.1, stopper.request, [HANG]).start()
            with pytest.raises(StopRequested):
                next(stopper.watch(stuck()))
            time.sleep(1)  # for the listener to pass on what it has heard
        await asyncio.sleep(0.1)
        return heard

    assert asyncio.run(serve()) == [signal.SIGUSR1]


@pytest.mark.many_cases
@pytest.mark.parametrize(
    ("options", "timeout", "code", "saved"),
    [
        (["--at", "train-43"], None, 143, 5),
        (["--at", "loss-6", "--how", "deadlock", "--patience", 0.5], None, 143, 4),
        (["--at", "loss-6", "--patience", 0.5], "0.5s", 1, 4),
        (["--at", "loss-6", "--how", "deadlock", "--patience", 0.5], "0.5s", 1, 4),
    ],
    ids=["sigterm", "sigterm in a deadlock", "watchdog", "watchdog in a deadlock"],
)
def test_a_stuck_job_in_a_store_ends_with_its_uploads_made_and_its_lease_free(
    start, unbroken, options, timeout, code, saved
):
    fit = {"root": f"file://{Path.cwd()}/store", "checkpoint_every": 4}
    first, second = ({"THALWEG_CACHE": disk, "THALWEG_LEASE": "1h"} for disk in ("a", "b"))
    (job,) = start(*options, env=first, hang_timeout=timeout, **fit)
    if timeout is None:
        terminate_when_stuck(job)
    ended = job.wait(GRACE)

    assert ended.code == code, ended.err
    assert ("cannot be interrupted" in ended.err) == ("deadlock" in options)
    assert only_run("store").history["step"][-1] == 5  # which only the last upload sends
    assert start(env=second, **fit)[0].wait().out == f"{12 - saved}\n"
    assert_same_bits(weights_in("store"), unbroken[1])


@pytest.mark.parametrize("place", ["train-0", "val-0"])
def test_sigterm_ends_a_job_whose_first_batch_never_comes(start, place):
    (job,) = start("--at", place, "--how", "freeze", loader=WORKERS)
    terminate_when_stuck(job)
    ended = job.wait(GRACE)
    assert (ended.code, ended.err, stuck_processes()) == (143, "fit has ended\n", [])


def test_sigterm_to_a_rank_that_waits_for_anothers_worker_saves_the_step(start, unbroken):
    ranks = start("--at", "train-30", "--rank", 1, size=2, loader={"num_workers": 1})
    terminate_when_stuck(ranks[0], 3)
    assert [rank.wait(GRACE).code for rank in ranks] == [143, 143]
    assert_resumes(start, unbroken, after=3, size=2)


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.13", reason="needs a torch that can shard")
def test_a_sharded_job_saves_its_step_although_a_worker_is_stuck(start):
    ranks = start("--at", "train-30", "--rank", 1, size=2, loader={"num_workers": 1}, shard=True)
    terminate_when_stuck(ranks[1], 3)
    assert [rank.wait(GRACE).code for rank in ranks] == [143, 143]
    for root, steps in (("runs", "9\n"), ("whole", "12\n")):
        assert [rank.wait().out for rank in start(size=2, shard=True, root=root)] == [steps] * 2
    assert_same_bits(weights_in("runs"), weights_in("whole"))


def test_sigterm_gives_up_a_stuck_step_and_saves_nothing_of_it(start, unbroken):
    (job,) = start("--at", "loss-6", "--patience", 1, checkpoint_every=4)
    terminate_when_stuck(job)
    ended = job.wait(GRACE)

    assert ended.code == 143
    assert "Step 6 has not ended" in ended.err
    assert "fit has ended" in ended.err
    assert_resumes(start, unbroken, after=4)


def test_a_hang_is_reported_with_the_missing_rank_and_the_job_waits_on(start, unbroken):
    ranks = start("--at", "loss-6", "--how", "wait", "--rank", 1, "--patience", 4, size=2)
    wait_until(lambda: "Step 6 has not ended" in ranks[0].err_so_far())
    Path("go").touch()
    first, second = (rank.wait() for rank in ranks)

    assert first.err.count("Step 6 has not ended") == 1
    assert "Missing: rank 1, for which the others wait" in first.err
    waiting, stuck = first.err.split("Stack of rank 1:")
    assert "/torch/" in waiting.splitlines()[-2]  # the innermost frame of rank 0
    assert ", in loss\n" in stuck
    assert second.err == "fit has ended\n"
    assert_same_bits(weights_in("runs"), unbroken[2])


@pytest.mark.slow
def test_hang_timeout_saves_the_last_step_if_it_is_the_loading_that_hangs(start, unbroken):
    ranks = start("--at", "train-30", "--rank", 1, size=2, loader=WORKERS, hang_timeout="4s")
    first, second = (rank.wait(60) for rank in ranks)

    assert (first.code, second.code) == (1, 1)
    assert "Stack of rank 1, waiting for a batch:" in first.err
    assert "TimeoutError: The job hung after step 3" in first.err
    assert only_run().status == "failed"
    assert_resumes(start, unbroken, after=3, size=2)


@pytest.mark.slow
def test_a_frozen_rank_is_named_and_killed_so_that_fit_can_raise(start):
    options = "--at", "loss-6", "--how", "freeze", "--rank", 1, "--patience", 3
    ended = start(*options, devices=2, hang_timeout="3s")[0].wait()

    assert "Missing: rank 1, from which no answer comes" in ended.err
    assert "TimeoutError: The job hung after step 5" in ended.err
    assert (ended.code, only_run().status, stuck_processes()) == (1, "failed", [])


@pytest.mark.slow
def test_a_rank_that_cannot_raise_exits_even_if_the_store_is_frozen_too(start):
    options = "--at", "loss-6", "--how", "freeze", "--patience", 1
    _, second = start(*options, size=2, hang_timeout="1s")
    ended = second.wait(60)

    assert ended.code == 1
    assert "Missing: the store" in ended.err
    assert "Rank 1 cannot be interrupted" in ended.err


def test_rank_zero_working_alone_is_no_hang(start):
    ranks = start("--at", "hook-4", "--how", "pause", size=2, hang_timeout="3s")
    ended = [rank.wait() for rank in ranks]
    assert [rank.out for rank in ended] == ["12\n", "12\n"]
    assert "Stack" not in ended[0].err + ended[1].err


def test_slow_work_that_is_no_step_is_no_hang(monkeypatch, capsys):
    monkeypatch.setattr(watchdog, "_TICK", 0.02)
    pauses = {"first step", "validation", "callback", "compilation"}

    def pause(name):
        if name in pauses:
            pauses.remove(name)
            time.sleep(1.6)

    def backend(graph, inputs):
        pause("compilation")
        return graph.forward

    def slow(model, batch, step):
        if step == 1 and torch.is_grad_enabled() and Path("runs").is_dir():
            pause("first step")
        if step == 4:
            torch.compile(torch.neg, backend=backend)(batch[0])
        if step == 5 and not model.training:
            pause("validation")
        return loss(model, batch)

    class Slow:
        __fingerprint__ = "slow"

        def after_step(self, state):
            if state.step == 3:
                pause("callback")

    slow.__fingerprint__ = "slow"
    torch.compile(torch.abs, backend="eager")(torch.ones(1))  # for its imports
    run = fit(mlp, slow, val=loader(), callbacks=[Slow()], hang_timeout="1s")
    assert (run.status, pauses) == ("finished", set())
    assert "Stack" not in capsys.readouterr().err


def test_steps_that_are_always_slow_are_no_hang(monkeypatch):
    def slow(model, batch):
        time.sleep(0.7)
        return loss(model, batch)

    monkeypatch.setattr(watchdog, "_TICK", 0.02)
    assert fit(mlp, slow, recipe=tw.Recipe(steps=4), hang_timeout="0.1s").status == "finished"


def test_a_suspended_job_does_not_hang(start):
    (job,) = start("--at", "loss-6", "--how", "freeze", hang_timeout="3s")
    wait_until(lambda: psutil.Process(job.process.pid).status() == psutil.STATUS_STOPPED)
    time.sleep(4)
    os.kill(job.process.pid, signal.SIGCONT)
    assert job.wait().out == "12\n"


def test_hang_timeout_is_checked_and_is_no_part_of_the_job():
    with pytest.raises(ValueError, match='hang_timeout must be a duration such as "30s"'):
        fit(hang_timeout=600)
    assert fit().id == fit(hang_timeout="1h").id


def test_ranks_wait_for_rank_zero_for_longer_than_torchs_timeout():
    def work():
        dist.distributed_c10d.default_pg_timeout = timedelta(seconds=0.5)
        return launch(None, lambda ranks: ranks.on_rank_zero(lambda: time.sleep(1.5) or "hashed"))

    assert on_ranks(2, work) == ["hashed", "hashed"]
