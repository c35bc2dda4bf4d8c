"""Objects that hide their content but name the file that holds all of it.

Each counts by what it selects in that file. Where the file may not hold everything, the object is
left to be refused.
"""

import mmap
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from thalweg.core.fingerprint import memory_maps
from thalweg.core.fingerprint.anatomy import Parts, class_of
from thalweg.core.fingerprint.stand_ins import DataFile

Opened = tuple[str, Parts] | None

HDF5_DISK_DRIVERS = ("sec2", "stdio", "windows", "direct")
_MOST_OPENED = 1000  # datasets of an HDF5 group that are opened to see where their values lie


def _file(path: str | Path) -> tuple[str, DataFile]:
    return "file", DataFile(str(Path(path).resolve(strict=True)))


def _hdf5_file(node: Any) -> list[tuple[str, DataFile]]:
    file = node.file
    if file.driver not in HDF5_DISK_DRIVERS:
        raise ValueError(f"its driver is {file.driver!r}")
    if file.mode != "r":
        file.flush()
    return [_file(file.filename)]


def _lies_elsewhere(node: Any) -> bool:
    return bool(getattr(node, "is_virtual", False) or getattr(node, "external", None))


def _hdf5_dataset(dataset: Any) -> Opened:
    if _lies_elsewhere(dataset):
        raise ValueError("its values lie in other files")
    return f"hdf5 {dataset.name} {dataset.dtype} {dataset.shape}", _hdf5_file(dataset)


def _hdf5_group(group: Any) -> Opened:
    h5py = sys.modules["h5py"]
    links: dict[bytes, int] = {}
    group.id.links.visit(lambda name, info: links.update({name: info.type}), info=True)
    nodes = map(group.get, list(links)[:_MOST_OPENED])
    if h5py.h5l.TYPE_EXTERNAL in links.values() or any(map(_lies_elsewhere, nodes)):
        raise ValueError("some of its values lie in other files")
    return f"hdf5 {group.name}", _hdf5_file(group)


def _sqlite(connection: Any) -> Opened:
    cursor = connection.cursor()
    cursor.row_factory = None
    databases = {str(name): path for _, name, path in cursor.execute("PRAGMA database_list")}
    if databases.pop("temp", None) is not None and any(
        cursor.execute("SELECT 1 FROM temp.sqlite_master")
    ):
        raise ValueError("it has temporary tables")
    if connection.in_transaction:
        raise ValueError("it has changes that are not committed")
    if not all(databases.values()):
        raise ValueError("its database is in memory")
    # Commits stay in the write-ahead log until SQLite moves them to the database.
    logs = [Path(f"{path}-wal") for path in databases.values()]
    paths = [*databases.values(), *(log for log in logs if log.exists() and log.stat().st_size)]
    factories = ("factories", (connection.row_factory, connection.text_factory))
    own = getattr(connection, "__dict__", {}).items()
    return f"sqlite {[*databases]}", [class_of(connection), factories, *own, *map(_file, paths)]


def _sqlite_cursor(cursor: Any) -> Opened:
    if cursor.description is not None:
        raise ValueError("it holds the result of a query")
    return "cursor", [("connection", cursor.connection), ("row_factory", cursor.row_factory)]


def _lmdb(environment: Any) -> Opened:
    path = Path(environment.path())
    return "lmdb", [_file(path / "data.mdb" if path.is_dir() else path)]


def _mapped(address: int, size: int) -> Opened:
    if (found := memory_maps.locate(address, address + size)) is None:
        return None
    return f"mapped bytes {size} {found[1]}", [("file", found[0])]


def _python_map(memory: mmap.mmap) -> Opened:
    return _mapped(np.frombuffer(memory, np.uint8).ctypes.data, len(memory))


def _arrow_map(file: Any) -> Opened:
    position = file.tell()
    file.seek(0)
    buffer = file.read_buffer()  # a view of the map, and no copy
    file.seek(position)
    return _mapped(buffer.address, buffer.size)


# By the name of a class or of one of its bases.
DISSECTORS: dict[str, Callable[[Any], Opened]] = {
    "h5py.Dataset": _hdf5_dataset,
    "h5py.Group": _hdf5_group,
    "sqlite3.Connection": _sqlite,
    "sqlite3.Cursor": _sqlite_cursor,
    "builtins.Environment": _lmdb,
    "lmdb.Environment": _lmdb,
    "mmap.mmap": _python_map,
    "pyarrow.MemoryMappedFile": _arrow_map,
}
