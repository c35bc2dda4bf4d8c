import json
import os
import shutil
import signal
import textwrap
from pathlib import Path

import numpy as np
import pytest
from support.jobs import Stop, fit, loader, only_run, stop_at
from support.processes import wait_until
from support.watched import TEXT, watched_run
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from thalweg.runs.trackers import index
from thalweg.trackers import TensorBoard, sync

WITH_A_CHILD = """
import os, time
from pathlib import Path
import torch
import thalweg as tw

def hook(result):
    if result.step == 3:
        if os.fork() == 0:  # holds the sender's pipe open, as a DataLoader worker does
            Path("child.partial").write_text(str(os.getpid()))
            os.rename("child.partial", "child")
        time.sleep(100)

x = torch.linspace(-1, 1, 80).view(40, 2)
data = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, x), 8)
tw.fit(
    lambda: torch.nn.Linear(2, 2), "l2_loss", data, tw.Recipe(epochs=1), hooks=[hook],
    trackers=[tw.trackers.TensorBoard("boards")],
)
"""

INTERRUPTED = """
import os, signal, sys, time
import psutil, torch
import thalweg as tw

def interrupt(result):
    if result.step == 3 and sys.argv[1] == "terminal":
        os.killpg(os.getpid(), signal.SIGINT)  # to the whole group
    elif result.step == 3:
        while not os.access("boards", os.F_OK):  # the sender has started
            time.sleep(0.01)
        for process in (*psutil.Process().children(recursive=True), psutil.Process()):
            process.terminate()

os.setpgid(0, 0)
signal.signal(signal.SIGINT, signal.default_int_handler)
x = torch.linspace(-1, 1, 80).view(40, 2)
data = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, x), 8)
tw.fit(
    lambda: torch.nn.Linear(2, 2), "l2_loss", data, tw.Recipe(epochs=1), hooks=[interrupt],
    trackers=[tw.trackers.TensorBoard("boards")],
)
"""


def board():
    (folder,) = Path("boards").iterdir()
    return EventAccumulator(str(folder), {"scalars": 0, "tensors": 0}).Reload()


def texts(tag):
    return [event.tensor_proto.string_val[0].decode() for event in board().Tensors(tag)]


def assert_mirrors(run):
    history, events = run.history, board()
    for key in history.keys() & {"train/loss", "train/accuracy", "val/loss", "lr", "grad_norm"}:
        known = ~np.isnan(history[key])
        expected = zip(history["step"][known], history[key][known].astype("f4"), strict=True)
        assert [(event.step, event.value) for event in events.Scalars(key)] == list(expected)


def test_the_event_files_hold_each_step_once_across_a_restart():
    job = {"val": loader(), "checkpoint_every": 4, "trackers": [TensorBoard("boards")]}
    with pytest.raises(Stop):
        fit(**job, hooks=[stop_at(7)], config={"note": "é"})
    run = fit(**job, config={"note": "é"})

    assert run.steps_trained == 6
    assert_mirrors(run)
    (params,) = texts("params")
    assert {"    lr: 0.05", "    config.note: é"} <= set(params.splitlines())
    statuses = [text.split()[1] for text in texts("status")]
    assert [status for status in statuses if status != "running"] == ["failed", "finished"]


def test_a_skipped_job_completes_a_mirror_that_one_of_its_starts_went_without():
    trackers = [TensorBoard("boards")]
    with pytest.raises(Stop):
        fit(trackers=trackers, checkpoint_every=2, hooks=[stop_at(5)])
    fit()
    assert fit(trackers=trackers).steps_trained == 0
    assert [event.step for event in board().Scalars("train/loss")] == list(range(1, 11))


def test_throughput_and_times_follow_the_runs_own_clock():
    run = fit()
    sync(run, [TensorBoard("boards")])
    durations = np.diff(run.history["seconds"], prepend=0)
    events = board().Scalars("steps_per_second")
    assert [event.value for event in events] == pytest.approx(1 / durations, rel=1e-5)
    assert np.diff([e.wall_time for e in events]) == pytest.approx(durations[1:], abs=1e-5)


def test_sync_completes_a_file_that_a_kill_cut_short_even_after_a_move():
    run = fit(val=loader(), trackers=[TensorBoard("boards")])
    (file,) = Path("boards").glob("*/*")
    os.truncate(file, file.stat().st_size // 2)
    moved = shutil.move(run.path, "runs/renamed")
    assert "sent 0 values" not in sync(moved)[0]
    assert_mirrors(only_run())
    assert "sent 0 values" in sync(moved)[0]


def test_a_run_that_was_deleted_and_trained_again_gets_a_new_folder():
    for _ in range(2):
        shutil.rmtree(fit(trackers=[TensorBoard("boards")]).path)
    assert len(list(Path("boards").iterdir())) == 2


def test_a_damaged_or_unfinished_line_of_metrics_is_passed_over():
    run = fit()
    lines = (run.path / "metrics.jsonl").read_bytes().splitlines(keepends=True)
    lines[2], lines[4], lines[-1] = b"\xff{\n", b"[]\n", lines[-1][:-1]
    (run.path / "metrics.jsonl").write_bytes(b"".join(lines))
    sync(run, [TensorBoard("boards")])
    assert [event.step for event in board().Scalars("lr")] == [1, 2, 4, 6, 7, 8, 9]


def test_the_sender_ends_with_its_parent_though_a_forked_child_lives_on(script):
    started = script(WITH_A_CHILD).start()
    wait_until(lambda: Path("child").exists() and list(Path("boards").glob("*/*")))
    try:
        lock = index.sending_lock(only_run().path, TensorBoard("boards"))
        with pytest.raises(TimeoutError):
            lock.acquire(timeout=0)
        started.process.kill()
        with lock.acquire(timeout=60):
            pass
    finally:
        os.kill(int(Path("child").read_text()), signal.SIGKILL)
        started.process.kill()
        started.wait()


@pytest.mark.parametrize(("source", "code"), [("terminal", 1), ("slurm", 143)])
def test_a_signal_spares_the_sender_which_sends_the_last_steps_and_the_status(script, source, code):
    ended = script(INTERRUPTED).run(source, code=code)
    assert ("KeyboardInterrupt" in ended.err) == (source == "terminal")
    assert [event.step for event in board().Scalars("lr")] == [1, 2, 3]
    assert "status: interrupted" in texts("status")[-1]


def test_a_folder_that_cannot_be_written_only_warns():
    Path("boards").touch()
    with pytest.warns(UserWarning, match="Cannot send to TensorBoard.*thalweg sync"):
        run = fit(trackers=[TensorBoard("boards")])
    Path("boards").unlink()
    sync(run)
    assert_mirrors(run)


def test_sync_needs_a_tracker():
    with pytest.raises(ValueError, match="no tracker to send"):
        sync(fit())


@pytest.mark.parametrize(
    ("content", "message"), [("{", "is damaged"), ('{"format": 2}', "Upgrade Thalweg")]
)
def test_an_index_that_cannot_be_read_is_kept_and_does_not_stop_training(content, message):
    with pytest.raises(Stop):
        fit(trackers=[TensorBoard("boards")], hooks=[stop_at(2)])
    path = only_run().path / "trackers" / "index.json"
    path.write_text(content)
    with pytest.warns(UserWarning, match=message):
        assert fit(trackers=[TensorBoard("boards")]).status == "finished"
    with pytest.raises(ValueError, match=message):
        sync(only_run())
    assert path.read_text() == content


def test_an_index_of_format_1_leads_to_the_same_mirror(tmp_path):
    run = fit()
    record = json.loads((run.path / "run.json").read_text())
    record["starts"][0] |= {"time": "2026-01-01T00:00:00+00:00", "host": "a", "pid": 1}
    (run.path / "run.json").write_text(json.dumps(record))
    place = {"kind": "tensorboard", "path": str(tmp_path / "boards")}
    entry = {"place": place, "timeout": 30.0, "folder": str(run.path), "pending": True}
    (run.path / "trackers").mkdir()
    content = {"format": 1, "salt": "0" * 32, "trackers": [entry]}
    (run.path / "trackers" / "index.json").write_text(json.dumps(content))
    sync(run)
    assert [folder.name for folder in Path("boards").iterdir()] == [f"{run.id}-e827b358"]


def test_text_images_and_throughput_arrive_once():
    run = watched_run()
    sync(run, [TensorBoard("boards")])
    assert "sent 0 values" in sync(run)[0]
    assert texts("media/sample") == [textwrap.indent(f"{step}{TEXT}", "    ") for step in (2, 10)]
    images = board().Images("media/fakes")
    assert [(i.step, i.width, i.height, i.encoded_image_string) for i in images] == [
        (step, 6, 4, path.read_bytes()) for step, path in run.media["fakes"].items()
    ]
    speeds = board().Scalars("throughput/items_per_second")
    assert [(event.step, event.value) for event in speeds] == [(4, 100), (10, 200)]
