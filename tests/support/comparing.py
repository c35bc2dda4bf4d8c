"""Holding one run's folder to another's."""

from pathlib import Path

import numpy as np

import thalweg as tw
from support.jobs import assert_same_bits


def assert_same_run(run, expected, *, series=True):
    """Compare the status, the weights, and with `series` the history and the snapshots."""
    assert run.status == expected.status == "finished"
    assert_same_bits(*(tw.load(one.path / "model.safetensors") for one in (run, expected)))
    if series:
        assert_same_history(run, expected)
        assert run.snapshots.keys() == expected.snapshots.keys()
        for step, path in run.snapshots.items():
            assert_same_bits(tw.load(path), tw.load(expected.snapshots[step]))


def assert_same_history(run, expected):
    """Compare every column but the time."""
    np.testing.assert_equal(*(one.history | {"seconds": 0} for one in (run, expected)))


def files_in(folder):
    """Return the bytes of each file below a folder, by its path."""
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
