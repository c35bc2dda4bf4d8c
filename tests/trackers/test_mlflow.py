import json
import math
import os
import select
import shutil
import signal
import socket
import socketserver
import threading
from pathlib import Path

import numpy as np
import pytest
from mlflow import MlflowClient
from support.jobs import Stop, assert_same_bits, fit, loader, loss, noisy_net, only_run, stop_at
from support.processes import wait_until
from support.watched import TEXT, watched_run, with_every_kind_of_column

import thalweg as tw
from thalweg.runs.trackers import index
from thalweg.runs.trackers.mirror import catch_up
from thalweg.trackers import MLflow, TensorBoard, sync

KILLABLE = """
import os, sys, time
from pathlib import Path
import torch
import thalweg as tw

def hook(result):
    if result.step == int(sys.argv[2]):
        Path("waiting").touch()
        time.sleep(100)

x = torch.linspace(-1, 1, 80).view(40, 2)
data = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, x), 8, shuffle=True)
tw.fit(
    lambda: torch.nn.Linear(2, 2), "l2_loss", data, tw.Recipe(epochs=3), val=data, hooks=[hook],
    checkpoint_every=4, trackers=[tw.trackers.MLflow(sys.argv[1], timeout=100)],
)
"""


def patient(uri, experiment="thalweg"):
    return MLflow(uri, experiment, timeout=100)


def mirrored(tracker):
    client = MlflowClient(tracker.uri)
    experiment = client.get_experiment_by_name(tracker.experiment)
    return client.search_runs([experiment.experiment_id]) if experiment else []


def curve(tracker, key):
    (mirror,) = mirrored(tracker)
    points = MlflowClient(tracker.uri).get_metric_history(mirror.info.run_id, key)
    return sorted((point.step, point.value) for point in points)


def artifact(tracker, name):
    (mirror,) = mirrored(tracker)
    Path("downloads").mkdir(exist_ok=True)
    return Path(MlflowClient(tracker.uri).download_artifacts(mirror.info.run_id, name, "downloads"))


def assert_mirrors(tracker, run):
    history = run.history
    for key in history.keys() & {"train/loss", "val/loss", "lr", "grad_norm", "loss_scale"}:
        known = ~np.isnan(history[key])
        expected = zip(history["step"][known], history[key][known], strict=True)
        assert curve(tracker, key) == list(expected)
    steps, speeds = zip(*curve(tracker, "steps_per_second"), strict=True)
    assert list(steps) == list(history["step"])
    assert min(speeds) > 0


class Relay(socketserver.ThreadingTCPServer):
    """Stands before the server, and loses the first answer to each request named in `lose`."""

    daemon_threads = True

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), None)
        self.port, self.down, self.lose, self.heard = port, False, [], b""
        self.address = f"127.0.0.1:{self.server_address[1]}"

    def finish_request(self, client, _):
        with socket.create_connection(("127.0.0.1", self.port)) as upstream:
            request = b""
            while not self.down:
                if client in select.select([client, upstream], [], [])[0]:
                    if not (data := client.recv(65536)):
                        return
                    request, self.heard = request + data, self.heard + data
                    upstream.sendall(data)
                elif lost := [marker for marker in self.lose if marker in request]:
                    self.lose.remove(lost[0])
                    return
                elif data := upstream.recv(65536):
                    client.sendall(data)
                else:
                    return


@pytest.fixture
def relay(server):
    with Relay(server) as relay:
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        yield relay
        relay.shutdown()


@pytest.mark.slow
def test_a_new_database_gets_the_whole_run_whatever_its_names_and_values():
    def odd_loss(model, batch):
        large = 8 * loss(model, batch)["loss"]  # overflows until the scale has come down
        return {"loss": large, "f1@5": 1.0, "f1#5": 2.0, "../up": math.inf}

    config = {"a.b": 1, "a": {"b": 2}, "w%": 3, "w?": 4, "k" * 300: 5, "": 6, "bytes": "\udcff\0"}
    config |= {"long": "é" * 7000} | {f"n{n}": n for n in range(120)}
    recipe = tw.Recipe(epochs=2, lr=0.05, precision="fp16")
    tracker = patient("sqlite:///new folder/mlflow.db")
    run = fit(loss=odd_loss, recipe=recipe, val=loader(), config=config, trackers=[tracker])

    (mirror,) = mirrored(tracker)
    assert (mirror.info.status, mirror.info.run_name) == ("FINISHED", run.id)
    params = mirror.data.params
    assert (params["lr"], params["epochs"], params["batch_size"]) == ("0.05", "2", "8")
    odd = [v for k, v in params.items() if k.startswith("config") and "config.n" not in k]
    assert sorted(odd)[:-1] == [*"123456", r"\udcff\x00"]
    assert params["config.n119"] == "119"
    assert params["config.long"].startswith("é" * 5900)
    assert json.loads(artifact(tracker, "params.json").read_text())["config.long"] == "é" * 7000
    assert Path("new folder/mlruns").is_dir()
    assert not Path("mlruns").exists()

    metrics, history = mirror.data.metrics, run.history
    assert sorted(v for k, v in metrics.items() if k.startswith("train/f1")) == [1, 2]
    assert [v > 1e308 for k, v in metrics.items() if "up" in k] == [True, True]
    assert 0 < history["skipped"].sum() < 10
    assert [value for _, value in curve(tracker, "overflow")] == list(history["skipped"])
    for key in ("train/loss", "lr", "loss_scale"):
        assert [value for _, value in curve(tracker, key)] == list(history[key])


@pytest.mark.slow
def test_a_server_gets_the_run_and_its_report_and_training_keeps_its_bits(relay, capfd):
    tracker = patient(f"http://ada:hunter2@{relay.address}", "whole")
    job = {"model": noisy_net, "val": loader(), "train": loader(shuffle=True, num_workers=1)}
    job["recipe"] = tw.Recipe(epochs=2, keep_best=tw.Best("val/loss"))
    run = fit(**job, trackers=[tracker])
    assert b"Authorization: Basic YWRhOmh1bnRlcjI=" in relay.heard
    assert_same_bits(run.model, fit(**job, root="untracked").model)
    assert_mirrors(tracker, run)
    assert mirrored(tracker)[0].data.metrics["best/val/loss"] == run.summary["val/loss"]

    report = tw.report(run, path="elsewhere.html")
    assert artifact(tracker, "report.html").read_bytes() == report.read_bytes()

    relay.heard = b""
    assert fit(**job, trackers=[tracker]).steps_trained == 0
    catch_up(run.path, [tracker])
    assert not relay.heard
    assert not [p for p in run.path.rglob("*") if p.is_file() and b"hunter2" in p.read_bytes()]
    assert "hunter2" not in "".join(capfd.readouterr())


@pytest.mark.slow
def test_a_killed_run_is_one_mlflow_run_with_one_value_for_each_step(script, database):
    job, tracker = script(KILLABLE), patient(database)
    started = job.start(database, 11)
    try:
        # Past the checkpoint of step 8, and past the validation of step 10.
        wait_until(lambda: mirrored(tracker) and len(curve(tracker, "train/loss")) == 11, 100)
        assert mirrored(tracker)[0].info.status == "RUNNING"
        assert "is sending it too" in sync(only_run())[0]
    finally:
        started.process.kill()
    assert started.wait().code == -signal.SIGKILL
    with index.sending_lock(only_run().path, tracker).acquire(timeout=60):
        pass  # the sender has gone with its parent

    assert "sent 0 values" in sync(only_run())[0]
    assert mirrored(tracker)[0].info.status == "KILLED"

    job.run(database, 0)
    assert mirrored(tracker)[0].info.status == "FINISHED"
    assert len(curve(tracker, "train/loss")) == 15
    assert_mirrors(tracker, only_run())


@pytest.mark.slow
def test_a_failed_run_says_why_and_a_longer_one_shows_its_new_recipe(database):
    tracker = patient(database)
    with pytest.raises(Stop):
        fit(trackers=[tracker], hooks=[stop_at(7)], checkpoint_every=3)
    (mirror,) = mirrored(tracker)
    assert mirror.info.status == "FAILED"
    assert "at step 7" in mirror.data.tags["thalweg.error"]

    def wait_to_be_running(result):
        wait_until(lambda: mirrored(tracker)[0].info.status == "RUNNING")

    longer = tw.Recipe(epochs=3, lr=0.05)
    run = fit(recipe=longer, resume=only_run(), trackers=[tracker], hooks=[wait_to_be_running])
    (mirror,) = mirrored(tracker)
    assert (mirror.info.status, mirror.data.tags["thalweg.error"]) == ("FINISHED", "")
    assert mirror.data.params["epochs"] == "2"
    assert {k: v for k, v in mirror.data.tags.items() if ".now." in k} == {
        "thalweg.now.epochs": "3"
    }
    assert_mirrors(tracker, run)


@pytest.mark.slow
def test_each_training_of_a_job_is_an_mlflow_run_of_its_own(database):
    tracker, first, second = patient(database), fit(root="a"), fit(root="b")
    shutil.copy(first.path / "run.json", second.path)  # as if started within the same second
    sync(first, [tracker])
    sync(second.path, [tracker])
    assert [mirror.info.run_name for mirror in mirrored(tracker)] == [first.id] * 2


@pytest.mark.slow
def test_a_run_that_was_deleted_in_mlflow_is_sent_afresh(database):
    tracker = patient(database)
    run = fit(trackers=[tracker])
    MlflowClient(database).delete_run(mirrored(tracker)[0].info.run_id)
    sync(run)
    assert_mirrors(tracker, run)


@pytest.mark.slow
def test_answers_that_are_lost_repeat_neither_the_run_nor_its_values(relay):
    tracker = patient(f"http://{relay.address}", "lossy")
    run = fit(recipe=tw.Recipe(steps=300))  # several requests' worth
    relay.lose = [b"runs/create", b'"train/loss"']
    sync(run, [tracker])
    assert not relay.lose
    assert_mirrors(tracker, run)


@pytest.mark.slow
def test_what_an_outage_kept_back_is_sent_later(relay, capfd):
    tracker = patient(f"http://ada:hunter2@{relay.address}", "outage")
    relay.down = True

    def wait_for_the_notice(result):
        # Reads the file behind `capfd`. Holding that would lead `fit` through all of pytest.
        wait_until(lambda: b"goes on" in os.pread(2, 10**6, 0))

    with pytest.warns(UserWarning, match="Cannot send to MLflow.*thalweg sync .*runs/") as caught:
        run = fit(trackers=[tracker], hooks=[wait_for_the_notice])
    assert run.status == "finished"
    assert "hunter2" not in capfd.readouterr().err + str(caught[0].message)

    relay.down = False
    catch_up(run.path, [tracker])
    assert mirrored(tracker)[0].info.status == "FINISHED"
    assert_mirrors(tracker, run)


def test_a_dead_server_fails_sync_but_not_the_other_trackers(closed_port):
    tracker = patient(f"http://127.0.0.1:{closed_port.getsockname()[1]}")
    run = fit()
    with pytest.raises(ConnectionError, match=r"Cannot send to MLflow at http://127.*refused"):
        sync(run, [tracker, TensorBoard("boards")])
    assert [line.split()[0] for line in sync(run)] == ["TensorBoard"]


@pytest.mark.slow
def test_a_hanging_server_holds_up_neither_fit_nor_report_nor_sync(closed_port, capfd):
    closed_port.listen()
    tracker = MLflow(f"http://127.0.0.1:{closed_port.getsockname()[1]}", timeout=0.5)

    def wait_for_a_connection(result):
        assert select.select([closed_port], [], [], 100)[0]

    with pytest.warns(UserWarning, match=r"within 0\.5 s.*thalweg sync"):
        run = fit(trackers=[tracker], hooks=[wait_for_a_connection])
    assert run.status == "finished"
    with pytest.warns(UserWarning, match="thalweg sync"):
        assert tw.report(run).is_file()
    with pytest.raises(TimeoutError, match="did not answer"):
        sync(run)

    assert tw.report(shutil.copytree(run.path, "downloaded")).is_file()
    assert "its report is not sent" in capfd.readouterr().err


@pytest.mark.slow
def test_text_images_and_throughput_arrive_once(database):
    run = watched_run()
    sync(run, [MLflow(database)])
    assert "sent 0 values" in sync(run)[0]
    client = MlflowClient(database)
    (mirror,) = client.search_runs([client.get_experiment_by_name("thalweg").experiment_id])
    assert mirror.data.metrics["throughput/peak_memory"] == 3e9
    media = Path(client.download_artifacts(mirror.info.run_id, "media"))
    assert (media / "sample/000000002.txt").read_text() == f"2{TEXT}"
    assert (media / "fakes/000000010.png").read_bytes() == run.media["fakes"][10].read_bytes()
    assert len([path for path in media.rglob("*") if path.is_file()]) == 5


@pytest.mark.slow
def test_the_rates_of_groups_arrive_under_names_that_mlflow_takes(database):
    run = with_every_kind_of_column()
    sync(run, [tracker := MLflow(database)])
    assert "sent 0 values" in sync(run)[0]
    (mirror,) = mirrored(tracker)
    rates = {key: value for key, value in mirror.data.metrics.items() if key.startswith("lr/")}
    assert sorted(rates.values()) == [1e-3, 0.5]
    assert mirror.data.metrics["val/code/ema/loss"] == run.summary["val/code/ema/loss"]


ARN = "arn:aws:sagemaker:eu-west-1:123456789012:mlflow-tracking-server/team"
PLUGIN = """
import os

def store(store_uri, artifact_uri):
    import mlflow  # which loads its plugins while it is being imported
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    # SageMaker's plugin signs each request for this URI, and MLflow 3.0 sends artifacts to it.
    assert mlflow.get_tracking_uri() == store_uri
    return SqlAlchemyStore(os.environ["BEHIND_THE_ARN"], os.path.abspath("artifacts"))
"""


def test_an_arn_needs_sagemakers_plugin_and_is_made_the_senders_global_uri(database, monkeypatch):
    with pytest.raises(ModuleNotFoundError, match="pip install sagemaker-mlflow"):
        MLflow(ARN)

    (info := Path("plugin/sagemaker_mlflow-1.dist-info")).mkdir(parents=True)
    (info / "METADATA").write_text("Name: sagemaker-mlflow\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[mlflow.tracking_store]\narn = sagemaker_mlflow:store")
    Path("plugin/sagemaker_mlflow.py").write_text(PLUGIN)
    monkeypatch.syspath_prepend(Path("plugin").absolute())
    monkeypatch.setenv("BEHIND_THE_ARN", database)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "sqlite:///another.db")
    assert_mirrors(patient(database), fit(val=loader(), trackers=[patient(ARN)]))
