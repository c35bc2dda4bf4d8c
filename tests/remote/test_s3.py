"""Real processes against a real S3 server."""

import json
import os
import random
import shutil
import signal
import socket
import sys
from pathlib import Path

import fsspec
import pytest
from support.comparing import assert_same_run
from support.jobs import fit
from support.processes import SCRIPTS, Script, wait_until

import thalweg as tw
from thalweg.runs import maintenance
from thalweg.runs.remote.commits import CommitLog
from thalweg.runs.remote.lease import Lease
from thalweg.runs.remote.store import Store

SCRIPT = Script(SCRIPTS / "on_a_machine.py")


class Cluster:
    def __init__(self, server):
        self.server, self.started = server, []

    def start(self, machine, *args, root=None, lease="2s", **variables):
        variables |= self.server.variables | {"THALWEG_LEASE": lease}
        given = root or self.server.root, machine, "--variables", json.dumps(variables), *args
        self.started.append(SCRIPT.start(*given))
        return self.started[-1]

    def run(self, machine, *args, code=0, **options):
        ended = self.start(machine, *args, **options).wait()
        assert ended.code == code, ended.err
        return ended

    def pair(self, machines, *args, **options):
        """Start two ranks, as a launcher does on two machines."""
        with socket.create_server(("127.0.0.1", 0)) as probe:
            group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
        group |= {"WORLD_SIZE": "2", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
        group["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        return [
            self.start(machine, *args, RANK=str(rank), **group, **options)
            for rank, machine in enumerate(machines)
        ]

    def wait_for(self, machine, step):
        """Wait until that machine stands still, and the store has that step's checkpoint."""
        wait_until(Path(f"waiting-{machine}").exists)
        pattern = f"{self.server.root}/*/checkpoints/step-{step:08}/manifest.json"
        client = self.server.client()
        wait_until(lambda: client.glob(pattern))

    def stored(self, output):
        return tw.Run.open(f"{self.server.root}/{output.split()[0]}")


@pytest.fixture
def cluster(s3):
    yield (own := Cluster(s3))
    for started in own.started:
        started.process.kill()


@pytest.fixture
def unbroken(cluster):
    return tw.Run.open(f"runs/{cluster.run('local', root='runs').out.split()[0]}")


def outputs(ranks):
    ended = [rank.wait() for rank in ranks]
    assert [one.code for one in ended] == [0, 0], "".join(one.err for one in ended)
    assert ended[0].out == ended[1].out
    return ended[0].out


@pytest.mark.slow
def test_a_job_whose_machine_and_disk_are_gone_continues_elsewhere(cluster, unbroken):
    first = cluster.start("a", "--wait-at", 10)
    cluster.wait_for("a", 8)
    first.process.kill()
    first.wait()
    shutil.rmtree("disk-a")

    out = cluster.run("b").out
    assert out.split()[1] == "12"
    assert_same_run(run := cluster.stored(out), unbroken)
    assert maintenance.damage(run.path) == []


def test_a_job_whose_disk_has_survived_does_not_wait_for_its_own_lease(cluster, unbroken):
    first = cluster.start("a", "--wait-at", 10, lease="1h")
    cluster.wait_for("a", 8)
    first.process.kill()
    first.wait()
    assert_same_run(cluster.stored(cluster.run("a").out), unbroken)


@pytest.mark.slow
def test_a_second_start_is_refused_while_the_first_lives(cluster, unbroken):
    first = cluster.start("a", "--wait-at", 10, lease="20s")
    cluster.wait_for("a", 8)
    assert tw.Run.open(f"{cluster.server.root}/{unbroken.id}").status == "running"
    refusal = cluster.run("b", code=1).err
    assert f"is being trained by process {first.process.pid}" in refusal
    Path("go-a").touch()
    assert_same_run(cluster.stored(first.wait().out), unbroken)


@pytest.mark.slow
def test_a_frozen_holder_is_taken_over_and_then_stores_nothing(cluster, unbroken):
    frozen = cluster.start("a", "--wait-at", 10)
    cluster.wait_for("a", 8)
    os.kill(frozen.process.pid, signal.SIGSTOP)
    out = cluster.run("b").out
    client = cluster.server.client()
    record = client.cat_file(path := f"{cluster.server.root}/{unbroken.id}/run.json")

    Path("go-a").touch()
    os.kill(frozen.process.pid, signal.SIGCONT)
    ended = frozen.wait()
    assert ended.code == 1
    assert "RunBusyError" in ended.err
    assert "has been taken over" in ended.err
    assert client.cat_file(path) == record
    assert_same_run(cluster.stored(out), unbroken)
    assert cluster.run("a").out.split()[1] == "0"


@pytest.mark.slow
@pytest.mark.parametrize(("number", "code"), [(signal.SIGTERM, 143), (signal.SIGINT, 1)])
def test_a_signalled_job_uploads_its_last_step_and_gives_up_the_lease(
    cluster, unbroken, number, code
):
    first = cluster.start("a", "--wait-at", 10, lease="1h")
    wait_until(Path("waiting-a").exists)
    os.kill(first.process.pid, number)
    Path("go-a").touch()
    assert first.wait().code == code

    out = cluster.run("b").out
    assert out.split()[1] == "10"
    assert_same_run(cluster.stored(out), unbroken)


@pytest.mark.slow
def test_training_outlasts_a_server_that_is_stopped_and_started_again(cluster, unbroken):
    job = cluster.start("a", "--wait-at", 6)
    cluster.wait_for("a", 4)
    cluster.server.kill()
    try:
        Path("go-a").touch()
        wait_until(lambda: any(Path("disk-a").glob("*/*/model.safetensors")))
        assert job.process.is_alive()
    finally:
        cluster.server.start()
    assert_same_run(cluster.stored(job.wait().out), unbroken)


@pytest.mark.slow
@pytest.mark.parametrize("shard", [False, True])
def test_ranks_on_two_machines_need_no_shared_file_system(cluster, shard):
    options = "--options", json.dumps({"shard": shard})
    expected = outputs(cluster.pair("ll", *options, root="runs")).split()[0]
    ranks = cluster.pair("ab", *options, "--wait-at", 10)
    cluster.wait_for("a", 8)
    for rank in ranks:
        rank.process.kill()
        rank.wait()

    out = outputs(cluster.pair("cd", *options))
    assert out.split()[1:3] == ["12", "finished"]
    assert_same_run(cluster.stored(out), tw.Run.open(f"runs/{expected}"))
    assert outputs(cluster.pair("ef", *options)).split()[1] == "0"

    fork = "--options", json.dumps({"shard": shard, "fork": [expected, 7]})
    out = outputs(cluster.pair("gh", *fork))
    assert out.split()[1] == "13"
    assert_same_run(cluster.stored(out), tw.Run.open(f"runs/{expected}"), series=False)


@pytest.mark.parametrize(
    ("variables", "bucket", "message"),
    [
        ({}, "no-such-bucket", "bucket does not exist"),
        ({"AWS_SECRET_ACCESS_KEY": "a-mistyped-secret"}, None, "Check the credentials"),
        ({"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}, None, "locate credentials"),
    ],
)
def test_a_store_that_cannot_be_used_is_named_before_training(
    s3, monkeypatch, variables, bucket, message
):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    steps = []
    with pytest.raises(OSError, match=message) as raised:
        fit(root=f"s3://{bucket}/runs" if bucket else s3.root, hooks=[steps.append])
    assert "secret" not in str(raised.value)
    assert not steps
    assert not s3.client().exists("no-such-bucket")


def test_the_servers_keys_reach_no_file(s3, machines):
    tw.report(run := fit(root=s3.root))
    texts = [*s3.client().cat(s3.root, recursive=True, on_error="omit").values()]
    texts += [path.read_bytes() for path in machines.cache.rglob("*") if path.is_file()]
    assert (run.path / "report.html").read_bytes() in texts
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        assert not any(s3.variables[name].encode() in text for text in texts)


def test_a_missing_package_is_named_with_the_command_that_installs_it(script):
    source = "import sys\nsys.modules['s3fs'] = None\nimport thalweg as tw\ntw.Run.open('s3://b/r')"
    assert "-m pip install s3fs" in script(source).run(code=1).err


def test_a_commit_that_exists_is_not_taken_for_an_outage(s3):
    log = CommitLog(Store(s3.root), "run")
    head = log.head()
    Lease(log, "first", head)
    with pytest.raises(tw.RunBusyError, match="taken over"):
        Lease(log, "second", head)


def test_an_outage_draws_none_of_the_jobs_random_numbers(s3, monkeypatch):
    monkeypatch.setattr("thalweg.runs.remote.store._RETRY_SECONDS", 0.1)
    (store := Store(s3.root)).check_writable()
    s3.kill()
    try:
        before = random.getstate()
        with pytest.raises(OSError, match="Could not connect"):
            store.check_writable()
        assert random.getstate() == before
    finally:
        s3.start()


def test_the_users_own_options_for_the_client_are_kept(s3, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "s3", {"config_kwargs": {"read_timeout": 77}})
    assert Store(s3.root)._fs.config_kwargs["read_timeout"] == 77


@pytest.mark.parametrize("url", ["s3://key:very/secret@{}/runs", "s3://{}/runs?key=very/secret"])
def test_credentials_that_would_become_the_names_of_objects_are_refused(s3, url):
    bucket = s3.root.split("/")[2]
    with pytest.raises(ValueError, match="takes no login and no query") as raised:
        fit(root=url.format(bucket))
    assert "very" not in str(raised.value)
    assert not s3.client().ls(bucket)
