import psutil
import pytest
import torch

import thalweg as tw
from thalweg.runs import throughput
from thalweg.runs.throughput import ThroughputRecorder, overall

CPU = torch.device("cpu")


class Clock:
    now = 100.0


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(throughput, "perf_counter", lambda: clock.now)
    return clock


def train(folder, clock, first, last, *, items=30):
    """Each step waits 0.25 s for its batch and computes for 0.75 s, and then a validation runs."""

    def loader(steps):
        for step in steps:
            clock.now += 0.25
            yield step

    recorder = ThroughputRecorder(folder, first - 1, CPU)
    for step in recorder.watch(loader(range(first, last + 1))):
        clock.now += 0.75
        recorder.add(step, items)
        with recorder.paused():
            list(recorder.watch(loader(range(40))))
    clock.now += 60  # the last checkpoint
    recorder.close()
    return tw.Run(folder).throughput


def test_speed_and_waiting_leave_out_validation(tmp_path, clock):
    found = train(tmp_path, clock, 1, 12)
    assert found["step"].tolist() == [5, 10, 12]
    assert found["seconds"].tolist() == [5, 5, 2]
    assert found["items_per_second"].tolist() == [30] * 3
    assert found["data_wait"].tolist() == [0.25] * 3


def test_a_resume_cuts_the_file_back_and_drops_half_a_line(tmp_path, clock):
    train(tmp_path, clock, 1, 12)
    assert train(tmp_path, clock, 8, 9)["step"].tolist() == [5, 9]
    with (tmp_path / "throughput.jsonl").open("a") as file:
        file.write('{"step": 1')
    assert tw.Run(tmp_path).throughput["step"].tolist() == [5, 9]
    found = train(tmp_path, clock, 10, 10, items=110)
    assert found["step"].tolist() == [5, 9, 10]
    assert overall(found)["items_per_second"] == (7 * 30 + 110) / 8


def test_peak_memory_counts_what_has_been_freed(tmp_path, clock):
    block = torch.ones(2**26)
    held = psutil.Process().memory_info().rss
    del block
    assert 0.95 * held < train(tmp_path, clock, 1, 1)["peak_memory"][0] < 100 * held


def test_a_run_without_the_file_has_empty_columns(tmp_path):
    found = tw.Run(tmp_path).throughput
    assert {"step", "items_per_second", "data_wait", "peak_memory"} <= found.keys()
    assert not any(map(len, found.values()))
    assert overall(found) == {}
