import json
import math
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from thalweg.runs.metrics import MetricsWriter, read_history, read_summary

PATH = Path("metrics.jsonl")


def write(rows, size=0):
    with closing(MetricsWriter(PATH, size)) as writer:
        for row in rows:
            writer.append(row)
        return writer.size


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.floats(), min_size=1), st.text())
def test_any_value_under_any_name_comes_back_and_the_file_is_strict_json(values, name):
    write({"step": step, f"train/{name}": value} for step, value in enumerate(values, 1))
    np.testing.assert_array_equal(read_history(PATH)[f"train/{name}"], values)
    for line in PATH.read_bytes().splitlines():
        json.loads(line, parse_constant=pytest.fail)


def test_a_line_cut_by_a_kill_is_passed_over():
    write([{"step": 1, "lr": 0.5}])
    PATH.write_bytes(PATH.read_bytes() + b'{"step": 2, "l')
    assert read_history(PATH)["step"].tolist() == [1]


def test_a_file_that_lost_its_end_is_not_padded():
    size = write({"step": step} for step in (1, 2, 3))
    PATH.write_bytes(PATH.read_bytes()[:-5])
    with pytest.warns(UserWarning, match="lost its end"):
        write([{"step": 4}], size)
    assert read_history(PATH)["step"].tolist() == [1, 2, 4]


def test_a_skipped_step_does_not_spoil_the_summary():
    write([{"step": 1, "train/loss": 2.0}, {"step": 2, "train/loss": math.nan, "skipped": True}])
    assert read_summary(PATH) == {"train/loss": 2.0}


def test_a_long_history_comes_back_whole_around_a_damaged_line():
    steps = np.arange(1, 5001)
    write(
        row
        for step in steps.tolist()
        for row in [{"step": step, "lr": step / 7}, {"step": step, "val/loss": -step}][
            : 1 + step % 2
        ]
    )
    lines = PATH.read_bytes().splitlines(keepends=True)
    PATH.write_bytes(b"".join([*lines[:6000], b"\0\0\n", *lines[6000:]]))
    with pytest.warns(UserWarning, match="Line 6001 of"):
        history = read_history(PATH)
    np.testing.assert_array_equal(history["step"], steps)
    np.testing.assert_array_equal(history["lr"], steps / 7)
    np.testing.assert_array_equal(history["val/loss"], np.where(steps % 2, -steps, np.nan))


@pytest.mark.parametrize("rows", [[], [{"step": 1, "lr": 0.5}]])
def test_the_documented_columns_are_there_without_any_value(rows):
    write(rows)
    history = read_history(PATH)
    numbers = ["seconds", "grad_norm", "train/loss", "loss_scale"]
    numbers += ["bad_batch", "bad_rank", "rolled_back_to"]
    assert history.keys() == {"step", "epoch", "lr", "skipped", "culprit", "phase", *numbers}
    assert {len(column) for column in history.values()} == {len(rows)}
    assert all(np.isnan(history[name]).all() for name in numbers)


def test_a_validation_of_named_sets_replaces_the_one_before():
    write([{"step": 1, "val/old/loss": 1.0}, {"step": 1, "val/new/loss": 2.0}, {"step": 2, "x": 3}])
    assert read_summary(PATH) == {"val/new/loss": 2.0, "x": 3.0}
