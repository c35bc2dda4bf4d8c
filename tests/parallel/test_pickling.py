"""The copies of a job's objects that the other ranks get."""

import pickle

import h5py
import pandas as pd
import pytest
import torch
from support import cells

from thalweg.parallel.pickling import dumps, packed


def test_a_function_may_name_torchs_modules_that_are_objects_of_their_own_class():
    def function(x):
        with torch.backends.cudnn.flags(enabled=False):
            return torch.ops.aten.neg(x)

    assert pickle.loads(dumps(function))(torch.ones(())) == -1


def test_views_are_copied_with_their_storage_once():
    table = torch.randn(300, 100)
    parcel = dumps(list(table))
    rows = pickle.loads(parcel)
    assert len(parcel) < 2 * table.nbytes
    assert torch.equal(torch.stack(rows), table)
    assert rows[0].untyped_storage().data_ptr() == rows[1].untyped_storage().data_ptr()


def test_frames_that_share_their_blocks_reach_another_rank_unchanged():
    frame = pd.DataFrame({"a": [1, 2], "b": [0.5, 1.5], "c": [3, 4], "d": ["x", "y"], "e": [5, 6]})
    frame["f"] = pd.to_datetime(["2020-01-01", "2021-01-01"], utc=True)
    frames = [frame, frame.copy(deep=False), frame.iloc[:, ::-1], frame.iloc[:0], frame[[]]]
    for copied, own in zip(pickle.loads(dumps(frames)), frames, strict=True):
        pd.testing.assert_frame_equal(copied, own)


def test_hdf5_objects_are_copied_by_their_names_unless_they_are_writable(monkeypatch):
    cells.write("cells.h5ad", "sparse")
    with h5py.File("cells.h5ad") as file:
        copied, values = dumps([file, file["X"], file["X/data"]]), file["X/data"][:].tolist()
    with h5py.File("cells.h5ad", "r+") as file, pytest.raises(TypeError, match='mode is "r"'):
        packed(file)

    monkeypatch.chdir("..")
    file, group, dataset = pickle.loads(copied)
    assert [v[:].tolist() for v in (file["X/data"], group["data"], dataset)] == [values] * 3
