"""The real library, offline and against a server on this machine."""

import gzip
import html
import json
import signal
import struct
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support.jobs import Stop, fit, loader, loss, only_run
from support.watched import TEXT, watched_run
from wandb.proto.wandb_internal_pb2 import Record

import thalweg as tw
from thalweg.trackers import WandB, sync

KEY = "5ec2e7" * 6 + "0000"
KILLED = """
import os, signal, sys, time
from pathlib import Path
import torch
import thalweg as tw

def kill(result):
    if result.step == 7 and sys.argv[1:]:
        while not list(Path().glob("wandb/offline-run-*/*.wandb")):
            time.sleep(0.05)
        time.sleep(2)
        os.kill(os.getpid(), signal.SIGKILL)

x = torch.linspace(-1, 1, 80).view(40, 2)
data = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, x), 8)
tw.fit(
    lambda: torch.nn.Linear(2, 2), "l2_loss", data, tw.Recipe(epochs=2), val=data, hooks=[kill],
    checkpoint_every=2, trackers=[tw.trackers.WandB("demo", mode="offline", timeout=120)],
)
"""


@pytest.fixture(autouse=True)
def _only_in_the_tests_folder(tmp_path, monkeypatch):
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "home"))
    monkeypatch.setenv("WANDB_API_KEY", KEY)


def records(folder):
    """Read W&B's log, which has LevelDB's format after a header of seven bytes."""
    (path,) = folder.glob("*.wandb")
    content, at, pending = path.read_bytes(), 7, b""
    while at < len(content):
        if (left := -at % 2**15) and left < 7:
            at += left
            continue
        length, kind = struct.unpack_from("<4xHB", content, at)
        pending += content[at + 7 : (at := at + 7 + length)]
        if kind in (1, 4):  # a whole record, or the last piece of one
            yield Record.FromString(pending)
            pending = b""


def table(items):
    return {".".join(item.nested_key) or item.key: json.loads(item.value_json) for item in items}


def offline_rows(folder):
    return [table(record.history.item) for record in records(folder) if record.HasField("history")]


def assert_mirrors(rows, run):
    assert [row["_step"] for row in rows] == run.history["step"].tolist()
    for name in ("train/loss", "val/loss", "lr"):
        np.testing.assert_array_equal([row.get(name, np.nan) for row in rows], run.history[name])


@pytest.mark.slow
def test_a_killed_offline_run_ends_as_one_folder_with_each_step_once(script):
    program = script(KILLED)
    program.run_in_new_interpreter("kill", code=-signal.SIGKILL)
    (before,) = Path("wandb").glob("offline-run-*")
    assert "Warning" not in program.run_in_new_interpreter().err

    (folder,) = Path("wandb").glob("offline-run-*")
    run = only_run()
    assert_mirrors(offline_rows(folder), run)
    (described,) = [record.run for record in records(folder) if record.HasField("run")]
    assert (described.project, described.display_name) == ("demo", run.id)
    assert described.run_id in before.name
    assert not [p for p in run.path.rglob("*") if p.is_file() and KEY.encode() in p.read_bytes()]


def test_settings_text_images_throughput_and_the_best_step_arrive():
    run = watched_run(recipe=tw.Recipe(epochs=2, lr=0.05, keep_best=True), config={"a": {"b": 1}})
    (line,) = sync(run, [WandB("demo", dir="elsewhere", group="seeds", timeout=120)])
    (folder,) = Path("elsewhere/wandb").glob("offline-run-*")
    assert str(folder) in line
    rows, written = offline_rows(folder), list(records(folder))
    assert_mirrors(rows, run)
    assert rows[3]["throughput/items_per_second"] == 100
    for step in (2, 10):
        page = (folder / "files" / rows[step - 1]["media/sample.path"]).read_text()
        assert html.escape(f"{step}{TEXT}") in page
        with Image.open(folder / "files" / rows[step - 1]["media/fakes.path"]) as image:
            assert np.array_equal(image, np.full((4, 6, 3), step))
    config = table(item for record in written for item in record.config.update)
    assert (config["lr"], config["config"]) == (0.05, {"a": {"b": 1}})
    summary = table(item for record in written for item in record.summary.update)
    assert summary["best/val/loss"] == run.summary["val/loss"]
    assert summary["thalweg/status"] == "finished"
    assert [record.run.run_group for record in written if record.HasField("run")] == ["seeds"]


class Server(BaseHTTPRequestHandler):
    """As much of W&B's service as a run needs, to be created and resumed."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        is_packed = self.headers["Content-Encoding"] == "gzip"
        request = json.loads(gzip.decompress(body) if is_packed else body)
        answer = {"data": self.query(request)} if "query" in request else self.stream(request)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def query(self, request):
        lines, variables = self.server.lines, request.get("variables") or {}
        project = {"id": "p", "name": "demo", "entity": {"id": "e", "name": "ada"}}
        if "upsertBucket" in request["query"]:
            self.server.ids.add(variables.get("name"))
            bucket = {"id": "b", "name": variables.get("name"), "project": project}
            return {"upsertBucket": {"bucket": bucket | {"historyLineCount": len(lines)}}}
        if "RunResumeStatus" in request["query"]:
            bucket = {"id": "b", "name": variables["name"], "wandbConfig": '{"t": 1}'}
            bucket |= {"historyLineCount": len(lines), "historyTail": json.dumps(lines[-1:])}
            bucket |= {"logLineCount": 0, "eventsLineCount": 0, "eventsTail": "[]"}
            bucket |= {"summaryMetrics": "{}", "config": "{}", "tags": []}
            is_known = variables["name"] in self.server.ids
            return {"model": project | {"bucket": bucket if is_known else None}}
        if "createRunFiles" in request["query"]:
            return {"createRunFiles": {"runID": "b", "uploadHeaders": [], "files": []}}
        return {"viewer": {"id": "v", "entity": "ada", "username": "ada", "flags": "{}"}}

    def stream(self, request):
        if chunk := request.get("files", {}).get("wandb-history.jsonl"):
            self.server.lines[chunk["offset"] :] = chunk["content"]
        if request.get("complete"):
            self.server.exit_codes.append(request["exitcode"])
        return {}

    def log_message(self, *arguments):
        pass


def test_online_a_run_that_failed_in_a_validation_is_resumed_without_a_gap(monkeypatch):
    def fails_once(model, batch):
        if not model.training and Path("fail").exists():
            raise Stop
        return loss(model, batch)

    def arm(result):
        if result.step == 10:
            Path("fail").touch()

    with ThreadingHTTPServer(("127.0.0.1", 0), Server) as server:
        server.lines, server.ids, server.exit_codes = [], set(), []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        job = {"loss": fails_once, "val": loader(), "checkpoint_every": 4}
        trackers = [WandB("demo", mode="online", timeout=90)]
        try:
            with pytest.raises(Stop):
                fit(**job, trackers=trackers, hooks=[arm])
            assert len(server.lines) == 9
            Path("fail").unlink()
            run = fit(**job, trackers=trackers)
        finally:
            server.shutdown()
    assert run.steps_trained == 2
    assert_mirrors([json.loads(line) for line in server.lines], run)
    assert len(server.ids - {None}) == 1
    assert server.exit_codes == [1, 0]
