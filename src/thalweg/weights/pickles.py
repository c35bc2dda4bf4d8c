"""The dicts and tensors in a file of `torch.save`, found without importing or calling anything.

Trainers store objects of any class beside the weights, and torch's restricted unpickler refuses
the whole file for one of those. Here every name in the pickle, torch's own included, stands for a
class that only notes what is done to it. The notes then say where each tensor lies.
"""

import io
import pickle
import struct
import sys
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch

from thalweg.core.torch_compat import STATE_METADATA
from thalweg.weights.entries import Entry, OnDisk, read, version_of

_ZIP = b"PK\x03\x04"
# Torch keeps this list closed. A tensor of a newer dtype names that itself, over untyped storage.
_STORAGES = {
    "Double": torch.float64,
    "Float": torch.float32,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "ComplexDouble": torch.complex128,
    "ComplexFloat": torch.complex64,
    "Long": torch.int64,
    "Int": torch.int32,
    "Short": torch.int16,
    "Char": torch.int8,
    "Byte": torch.uint8,
    "Bool": torch.bool,
    "QInt32": torch.int32,
    "QInt8": torch.int8,
    "QUInt8": torch.uint8,
}


def load(path: Path) -> Any:
    """Return the file's content, with an entry for each tensor that is reached through dicts."""
    version = version_of(path)
    with path.open("rb") as file:
        is_zip = file.read(len(_ZIP)) == _ZIP
        file.seek(0)
        content, places = _zipped(file) if is_zip else _legacy(file)
    if any(isinstance(place, range) and place.stop > version[0] for place in places.values()):
        raise EOFError("The file ends within a tensor.")
    return _Builder(path, version, places).build(content)


class _Record:
    """Stands for an object in a pickle. Its class has the name of what should have made it."""

    arguments: tuple[Any, ...]
    items: dict[Any, Any]
    state: Any = None

    def __new__(cls, /, *arguments: Any, **options: Any) -> Any:
        if cls.__name__ == "getattr":  # how a pickle names a nested class
            return type("nested", (_Record,), {})
        record = super().__new__(cls)
        record.arguments, record.items = arguments, {}
        return record

    def __call__(self, *arguments: Any) -> Any:
        return _Record()

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items[key] = value

    def append(self, item: Any) -> None: ...

    def add(self, item: Any) -> None: ...


class _Storage(NamedTuple):
    key: str
    dtype: torch.dtype
    offset: int  # in elements: before PyTorch 0.4, a storage could be part of another


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="latin1")  # which takes any string of Python 2
        self.dtypes: dict[str, torch.dtype] = {}

    def find_class(self, module: str, name: str) -> type:
        return type(name, (_Record,), {"__module__": module})

    def persistent_load(self, identity: Any) -> Any:
        if identity[0] != "storage":
            return identity[1]  # a module's class, beside its source
        _, kind, key, _, _, *view = identity
        dtype = _STORAGES.get(kind.__name__.removesuffix("Storage"), torch.uint8)
        self.dtypes[key] = dtype
        return _Storage(key, dtype, view[0][1] if any(view) else 0)


# Each storage's bytes in the file, or the bytes themselves if they are compressed there.
_Places = dict[str, range | bytearray]


def _zipped(file: IO[bytes]) -> tuple[Any, _Places]:
    archive = zipfile.ZipFile(file)
    members = {member.filename.partition("/")[2]: member for member in archive.infolist()}

    def place(name: str) -> range | bytearray:
        member = members[name]
        if member.compress_type != zipfile.ZIP_STORED:
            return bytearray(archive.read(member))
        file.seek(member.header_offset)
        signature, *lengths = struct.unpack("<4s22xHH", file.read(30))
        if signature != _ZIP:
            raise zipfile.BadZipFile(f"{name} is not where the archive's directory says.")
        start = file.tell() + sum(lengths)
        return range(start, start + member.file_size)

    def content(name: str) -> bytes:
        # Not `archive.read`, since torch can be told to write no checksums.
        if not isinstance(where := place(name), range):
            return bytes(where)
        file.seek(where.start)
        return file.read(len(where))

    if "byteorder" in members and content("byteorder").decode() != sys.byteorder:
        raise pickle.UnpicklingError("The file is from a machine with another byte order.")
    unpickler = _Unpickler(io.BytesIO(content("data.pkl")))
    return unpickler.load(), {key: place(f"data/{key}") for key in unpickler.dtypes}


def _legacy(file: IO[bytes]) -> tuple[Any, _Places]:
    """Read the format from before PyTorch 1.6: five pickles, and then the storages."""
    if _Unpickler(file).load() != torch.serialization.MAGIC_NUMBER:
        raise pickle.UnpicklingError("The file was not written by torch.save.")
    for _ in ("protocol", "system"):
        _Unpickler(file).load()
    unpickler = _Unpickler(file)
    content = unpickler.load()
    places: _Places = {}
    for key in _Unpickler(file).load():
        (count,) = struct.unpack("<Q", file.read(8))
        places[key] = range(file.tell(), file.seek(count * unpickler.dtypes[key].itemsize, 1))
    return content, places


class _Builder:
    """Turns records into dicts and entries, and leaves all others as they are."""

    def __init__(self, path: Path, version: tuple[int, int], places: _Places) -> None:
        self._path, self._version, self._places = path, version, places
        self._dicts: dict[int, OrderedDict[Any, Any]] = {}  # since one may hold itself

    def build(self, value: Any) -> Any:
        if isinstance(value, dict):
            return self._dict(value, value, None)
        if not isinstance(value, _Record):
            return value
        kind, arguments = type(value), value.arguments
        if kind.__name__ == "OrderedDict":  # Python 2 gives the items as an argument
            return self._dict(value, dict(*arguments) | value.items, value.state)
        if value.items:
            return self._dict(value, value.items, None)
        is_torchs = kind.__module__.partition(".")[0] == "torch"
        return self._tensor(kind, arguments) if is_torchs else value

    def _dict(self, origin: object, items: dict[Any, Any], state: Any) -> OrderedDict[Any, Any]:
        if id(origin) not in self._dicts:
            built = self._dicts[id(origin)] = OrderedDict()
            built.update({key: self.build(item) for key, item in items.items()})
            if isinstance(state, dict) and STATE_METADATA in state:
                setattr(built, STATE_METADATA, self.build(state[STATE_METADATA]))
        return self._dicts[id(origin)]

    def _tensor(self, kind: type, arguments: tuple[Any, ...]) -> Entry | None:
        """Do what the function of torch with this name would, if it makes a tensor."""
        match kind.__name__.removeprefix("_rebuild_"), arguments:
            case "tensor" | "tensor_v2" | "qtensor", (storage, offset, shape, strides, *_):
                return self._strided(storage, storage.dtype, offset, shape, strides)
            case "tensor_v3", (storage, offset, shape, strides, _, _, dtype, *_):
                return self._strided(storage, vars(torch)[dtype.__name__], offset, shape, strides)
            case "from_type_v2" | "from_type", (function, _, inner, _):  # a subclass of Tensor
                return self._tensor(function, inner)
            case "sparse_tensor", (layout, parts):
                return self._sparse(layout.arguments[0], parts)
            case name, (_Record() as data, *_) if name.lower().startswith(("parameter", "device")):
                return self._tensor(type(data), data.arguments)
        return None

    def _strided(
        self, storage: _Storage, dtype: torch.dtype, offset: int, shape: Any, strides: Any
    ) -> Entry:
        place, skipped = self._places[storage.key], (storage.offset + offset) * dtype.itemsize
        start = skipped + (place.start if isinstance(place, range) else 0)
        entry = OnDisk(self._path, self._version, start, dtype, tuple(shape), tuple(strides))
        if not entry.size:
            return entry
        if min((skipped, *shape, *strides)) < 0 or skipped + entry.size > len(place):
            raise pickle.UnpicklingError("A tensor lies outside its storage.")
        if isinstance(place, range):
            return entry
        content = torch.frombuffer(place, dtype=torch.uint8)[start : start + entry.size]
        return content.view(dtype).as_strided(shape, strides)

    def _sparse(self, layout: str, parts: tuple[Any, ...]) -> Entry:
        count = 2 if layout == "torch.sparse_coo" else 3
        tensors, (shape,) = [read(self.build(p)) for p in parts[:count]], parts[count].arguments
        options = {"layout": vars(torch)[layout.removeprefix("torch.")]} if count == 3 else {}
        make: Any = torch.sparse_compressed_tensor if options else torch.sparse_coo_tensor
        sparse: Entry = make(*tensors, shape, **options, check_invariants=True)
        return sparse
