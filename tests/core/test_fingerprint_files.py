"""With `map_files`, what lies in a file counts by its place there, and the file is listed."""

import mmap
import sqlite3
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch

from thalweg.core.fingerprint import UnfingerprintableError, fingerprint, memory_maps, outline_of

SHAPE = (4400, 1024)
needs_maps = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux lists its maps.")


def mapped(value):
    return fingerprint(value, "value", map_files=True)


def saved(path):
    np.lib.format.open_memmap(path, "w+", np.float32, SHAPE).flush()
    return path


@pytest.fixture
def on_disk(monkeypatch):
    """Take the folder of the tests for a disk, wherever it is."""
    monkeypatch.setattr(memory_maps, "_IN_MEMORY", set())


OPENERS = {
    "loaded": lambda path: np.load(path, mmap_mode="r"),
    "writable": lambda path: np.load(path, mmap_mode="r+"),
    "view": lambda path: np.asarray(np.load(path, mmap_mode="r"))[::-1],
    "records": lambda path: np.memmap(path, "f4,i4", "r"),
    "from numpy": lambda path: torch.from_numpy(np.load(path, mmap_mode="r+"))[1:],
    "from file": lambda path: torch.from_file(str(path), shared=True, size=SHAPE[0] * SHAPE[1]),
}


@needs_maps
@pytest.mark.parametrize("opened", OPENERS.values(), ids=OPENERS)
def test_a_map_is_listed_and_not_read(tmp_path, on_disk, opened):
    first, second = saved(tmp_path / "a b.npy"), saved(tmp_path / "c.npy")
    np.load(second, mmap_mode="r+")[-1] = 1
    found = mapped(value := opened(first))
    assert found.mapped == [str(first)]
    assert found.digest == mapped(opened(second)).digest
    assert found.outline == outline_of(opened(second), "value", map_files=True)
    assert fingerprint(value, "value").mapped == []


@needs_maps
def test_the_place_in_the_file_counts(tmp_path, on_disk):
    a, b = (np.load(saved(tmp_path / name), mmap_mode="r") for name in ("a.npy", "b.npy"))
    views = [a, a[1:], a[:-1], a[::-1], a.T, a.view(np.int32), [a, b, a[:]], [a, b, b[:]]]
    assert len({mapped(view).digest for view in views}) == len(views)


@needs_maps
def test_a_write_after_the_digest_moves_the_files_time(tmp_path):
    array = np.load(path := saved(tmp_path / "a.npy"), mmap_mode="r+")
    array[0] = 1
    if not mapped(array).mapped:
        pytest.skip("The tests' folder is in memory.")
    before = path.stat().st_mtime_ns
    time.sleep(0.02)
    array[0] = 2
    assert path.stat().st_mtime_ns > before


@pytest.mark.parametrize("case", ["copy on write", "deleted", "small", "in memory"])
def test_a_map_that_its_file_cannot_speak_for_is_read(tmp_path, case):
    folder = "/dev/shm" if case == "in memory" and sys.platform == "linux" else tmp_path
    with tempfile.TemporaryDirectory(dir=folder) as place:
        path = saved(Path(place, "a.npy"))
        array = np.load(path, mmap_mode="c" if case == "copy on write" else "r+")
        array = array[:10] if case == "small" else array
        if case == "deleted":
            path.unlink()
            saved(path)
        assert mapped(array).mapped == []
        assert mapped(array).digest == fingerprint(array, "value", format_1=True).digest


@needs_maps
def test_maps_of_python_and_arrow_list_their_file(tmp_path):
    (path := tmp_path / "a.bin").write_bytes(bytes(100))
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as memory:
        assert mapped(memory).mapped == [str(path)]
    with pytest.importorskip("pyarrow").memory_map(str(path)) as source:
        assert mapped(source).mapped == [str(path)]
        assert source.tell() == 0


def test_hdf5_counts_by_what_it_selects(tmp_path):
    h5py = pytest.importorskip("h5py")
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file["x"], file["y"], file["group/x"] = [1], [1], [1]
    with h5py.File(path) as file:
        found = [mapped(node) for node in (file, file["x"], file["y"], file["group"])]
        with pytest.raises(UnfingerprintableError):
            fingerprint(file, "file")
    assert len({each.digest for each in found}) == 4
    assert all(each.mapped == [str(path)] for each in found)

    with h5py.File(tmp_path / "links.h5", "w") as file:
        file["x"] = h5py.ExternalLink(str(path), "x")
        assert mapped(file["x"]).mapped == [str(path)]
        with pytest.raises(UnfingerprintableError, match="other files"):
            mapped(file)


def test_a_database_lists_its_file_and_its_log(tmp_path):
    with closing(sqlite3.connect(path := tmp_path / "a.db")) as connection:
        connection.execute("CREATE TABLE points (x)")
        assert mapped([connection, connection.cursor()]).mapped == [str(path)]
        connection.execute("PRAGMA journal_mode=WAL")
        connection.execute("CREATE TABLE more (x)")
        assert mapped(connection).mapped == [str(path), f"{path}-wal"]


@pytest.mark.parametrize(
    "statement",
    ["INSERT INTO points VALUES (1)", "CREATE TEMP TABLE t (x)", "ATTACH ':memory:' AS other"],
)
def test_a_database_that_holds_more_than_its_file_is_refused(tmp_path, statement):
    with closing(sqlite3.connect(tmp_path / "a.db")) as connection:
        connection.execute("CREATE TABLE points (x)")
        connection.execute(statement)
        with pytest.raises(UnfingerprintableError, match="must change whenever any of that"):
            mapped(connection)


def test_lmdb_lists_its_file(tmp_path):
    with pytest.importorskip("lmdb").open(str(tmp_path)) as environment:
        assert mapped(environment).mapped == [str(tmp_path / "data.mdb")]


def test_backed_anndata_counts_by_its_subset_and_lists_its_file(tmp_path):
    anndata, pandas = pytest.importorskip("anndata"), pytest.importorskip("pandas")
    with pandas.option_context("future.infer_string", False):
        anndata.AnnData(np.ones((4, 2))).write_h5ad(path := tmp_path / "a.h5ad")
        cells = anndata.read_h5ad(path, backed="r")
        found = [mapped(view) for view in (cells, cells[:2], cells[2:], cells[2:])]
    assert len({each.digest for each in found}) == 3
    assert all(each.mapped == [str(path)] for each in found)
