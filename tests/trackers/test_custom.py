"""Trackers that users write."""

import json
import os
import random
import signal
import threading
import time
from collections import deque
from pathlib import Path

import pytest
import torch
from support.jobs import Stop, assert_same_bits, fit, loader, noisy_net, only_run, stop_at
from support.processes import wait_until
from support.watched import ODD_NAME, TEXT, watched_run

from thalweg.runs.media import MediaFiles
from thalweg.trackers import TensorBoard, Tracker, sync

SCRIPT = """
import json, os, signal, sys, time
from pathlib import Path
import torch
import thalweg as tw

class Lines:
    def start(self, run):
        self.file = open("points.jsonl", "a", buffering=1)

    def log(self, points):
        for point in points:
            print(json.dumps([point.name, point.step, point.value]), file=self.file)

    def finish(self, run):
        print("ended as", run.status)

def kill(result):
    if result.step == 7 and sys.argv[1:]:
        while not any(json.loads(count.read_text()).get("lr") == 7
                      for count in Path().glob("runs/*/trackers/sent-*.json")):
            time.sleep(0.05)
        os.kill(os.getpid(), signal.SIGKILL)

x = torch.linspace(-1, 1, 80).view(40, 2)
data = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, x), 8)
tw.fit(
    lambda: torch.nn.Linear(2, 2), "l2_loss", data, tw.Recipe(epochs=2), hooks=[kill],
    checkpoint_every=2, trackers=[Lines()],
)
"""


def collector(points, held=None):
    class Collector(Tracker):
        def __init__(self):
            self.points = points

        def start(self, run):
            self.params = run.params
            return held

        def log(self, points):
            self.points += points

        def finish(self, run):
            self.status = run.status

    return Collector()


def steps_of(points, name="train/loss"):
    return [point.step for point in points if point.name == name]


@pytest.mark.slow
def test_a_scripts_tracker_gets_each_step_once_across_a_kill(script):
    program = script(SCRIPT)
    program.run_in_new_interpreter("kill", code=-signal.SIGKILL)
    assert "ended as finished" in program.run_in_new_interpreter().err
    rows = [json.loads(line) for line in Path("points.jsonl").read_text().splitlines()]
    losses = [(step, value) for name, step, value in rows if name == "train/loss"]
    assert losses == list(enumerate(only_run().history["train/loss"], 1))
    assert "ended as" not in program.run_in_new_interpreter().err


def test_what_a_tracker_gathers_is_in_the_object_afterwards_and_two_are_counted_apart():
    first, second = [], []
    with pytest.raises(Stop):
        fit(trackers=[tracker := collector(first)], hooks=[stop_at(3)], checkpoint_every=2)
    assert (steps_of(first), tracker.status) == ([1, 2, 3], "failed")
    run = fit(trackers=[tracker, collector(second)])
    assert steps_of(first) == steps_of(second) == list(range(1, 11))
    assert (tracker.status, tracker.params["lr"]) == ("finished", 0.05)
    assert all("has everything" in line for line in sync(run))


def test_sync_gives_text_images_and_throughput_in_the_order_of_steps():
    run, points = watched_run(), []
    sync(run, [collector(points)])
    assert [point.step for point in points] == sorted(point.step for point in points)
    values = {(point.name, point.step): point.value for point in points}
    assert values["media/sample", 2] == f"2{TEXT}"
    assert values["media/fakes", 10] == run.media["fakes"][10]
    assert values[f"media/{ODD_NAME}", 5] == "odd"
    assert values["throughput/data_wait", 4] == 0.5

    sync(run, [collector(later := [], 8), collector(some := [], {"lr": 9})])
    assert later == [point for point in points if point.step > 8]
    assert (steps_of(some, "lr"), len(steps_of(some))) == ([10], 10)


def test_text_that_is_saved_during_training_arrives_once_across_a_restart():
    def sample(result):
        MediaFiles(only_run().path).save_text(result.step, "sample", f"at {result.step}")
        if result.step == 2:  # so that the sender meets a run that is still growing
            wait_until(lambda: list(Path().glob("runs/*/trackers/sent-*.json")))

    job = {"checkpoint_every": 4, "trackers": [collector(points := [])]}
    with pytest.raises(Stop):
        fit(**job, hooks=[sample, stop_at(6)])
    fit(**job, hooks=[sample])
    texts = [point.value for point in points if point.name == "media/sample"]
    assert texts == [f"at {step}" for step in range(1, 11)]


class Faulty:
    timeout = 8

    def __init__(self, fault):
        self.fault, self.steps = fault, []

    def log(self, points):
        random.random(), torch.manual_seed(5)
        self.fault()
        self.steps += steps_of(points)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda: {}["key"], r"KeyError at test_custom.py:\d+: 'key'"),
        (lambda: os._exit(7), "ended with code 7"),
        (lambda: time.sleep(100), "within 8 s"),
    ],
)
def test_a_faulty_tracker_changes_nothing_and_the_skipped_job_completes_it(fault, message):
    expected = fit(noisy_net, root="plain")
    with pytest.warns(UserWarning, match=f"tracker Faulty.*{message}.*start the job again"):
        run = fit(noisy_net, trackers=[Faulty(fault)])
    assert run.status == "finished"
    assert_same_bits(run.model, expected.model)
    assert "may lack steps" in sync(run)[0]
    assert fit(noisy_net, trackers=[mended := Faulty(int)]).steps_trained == 0
    assert mended.steps == list(range(1, 11))


def test_a_subclass_of_a_built_in_tracker_keeps_its_own_methods():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    class OnlyValidation(TensorBoard):
        def log(self, points):
            super().log([point for point in points if point.name == "val/loss"])

    fit(val=loader(), trackers=[OnlyValidation("boards")])
    (folder,) = Path("boards").iterdir()
    assert EventAccumulator(str(folder)).Reload().Tags()["scalars"] == ["val/loss"]


def test_a_tracker_that_cannot_work_is_refused_before_training():
    class Logger:
        def log(self, metrics, step): ...

    with pytest.raises(TypeError, match=r"Logger must define log\(self, points\)"):
        fit(trackers=[Logger()])
    with pytest.raises(TypeError, match=r"Faulty cannot be copied.*lock.*start\(self, run\)"):
        fit(trackers=[Faulty(threading.Lock())])
    assert not Path("runs").exists()


def test_a_variable_that_only_the_copy_has_changed_is_named():
    gathered = []

    class Gathering:
        def __init__(self):
            self.last = deque(maxlen=2)

        def log(self, points):
            gathered.extend(points)
            self.last.extend(point.step for point in points if point.name == "train/loss")

    with pytest.warns(UserWarning, match="Gathering has changed the variable gathered only"):
        fit(trackers=[tracker := Gathering()])
    assert list(tracker.last) == [9, 10]
