"""Nested state in one safetensors file, without pickle.

Each tensor is stored under its path (`optimizer/0/exp_avg`), so a flat `state_dict` keeps its
keys and any safetensors reader can load it. The nesting and the plain values are JSON in the
file's metadata.
"""

import json
import math
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, TypeGuard

import numpy as np
import torch
from numpy.lib.format import descr_to_dtype, dtype_to_descr
from safetensors import SafetensorError, safe_open
from safetensors.torch import save as serialize
from safetensors.torch import save_file
from torch import Tensor

from thalweg.core import files
from thalweg.core.batches import map_leaves
from thalweg.core.checks import too_new
from thalweg.core.fingerprint.bulk import bytes_of
from thalweg.core.lazy_tensors import LazyTensor, loaded

_STRUCTURE = "thalweg.structure"
_FORMAT = 2  # of a structure with references. One without is at format 1, and does not say so.
_COLLECTIONS: dict[str, type] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_COMPRESSED = {"csr": torch.sparse_csr, "csc": torch.sparse_csc}
_MAPPINGS: dict[str, type] = {"dict": dict, "ordered dict": OrderedDict}


class DamagedFileError(ValueError):
    """A file cannot be read as a safetensors file."""


class Reference:
    """Stands in a state for a tensor that another file holds. Tied tensors share one.

    Attributes:
        digest: Of that tensor.
        rows: The first and the end of the rows that are meant, if not all are.
    """

    def __init__(self, digest: str, rows: tuple[int, int] | None = None) -> None:
        self.digest, self.rows = digest, rows


def save(state: Any, path: Path, *, tied_once: bool = False) -> None:
    """Write tensors, arrays and plain values, in dicts, lists and tuples, atomically.

    Lazy tensors are read one at a time.

    Args:
        tied_once: Store a tied tensor under its first name alone. `load` still gives all names.
    """
    encoder = _Encoder(tied_once)
    structure = json.dumps(root := encoder.encode(state, ""))
    if encoder.references:
        table = [[one.digest, *one.rows] if one.rows else one.digest for one in encoder.references]
        content = {"format": _FORMAT, "references": table, "state": root}
        structure = json.dumps(content, separators=(",", ":"))
    with files.atomic(path) as temporary:
        # safetensors makes its files private, whereas a run is often read by colleagues.
        temporary.touch()
        mode = temporary.stat().st_mode
        has_lazy = any(isinstance(tensor, LazyTensor) for tensor in encoder.tensors.values())
        write = _save_in_turn if has_lazy else save_file
        try:
            # Hugging Face's loaders refuse metadata that does not name the framework.
            write(encoder.tensors, temporary, {"format": "pt", _STRUCTURE: structure})
        except SafetensorError as error:
            raise OSError(f"Could not write {path}: {error}") from error
        _put_format_first(temporary)
        temporary.chmod(mode)


def _save_in_turn(tensors: dict[str, Tensor], path: Path, metadata: dict[str, str]) -> None:
    """Write the bytes that `save_file` would, which needs all tensors in memory at once."""
    # The header for empty tensors shows how safetensors orders them, and names their dtypes.
    empty = {name: torch.empty(0, dtype=t.dtype, device="cpu") for name, t in tensors.items()}
    header, end = json.loads(serialize(empty, metadata)[8:]), 0
    names = [name for name in header if name in tensors]
    for name in names:
        start, end = end, end + tensors[name].nbytes
        header[name] |= {"shape": tensors[name].shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            file.write(bytes_of(loaded(tensors[name])))


def _put_format_first(path: Path) -> None:
    """Give equal states equal bytes: safetensors writes the metadata's keys in a random order."""
    start, pair = b'{"__metadata__":{', b'"format":"pt"'
    with path.open("r+b") as file:
        header = file.read(int.from_bytes(file.read(8), "little"))
        before, is_last, _ = header.partition(b"," + pair + b"}")
        if is_last and before.startswith(start):
            file.seek(8 + len(start))
            file.write(pair + b"," + before.removeprefix(start))


def check_storable(state: Any, name: str) -> None:
    """Raise the error that `save` would, for a value that it cannot write."""
    _Encoder().encode(state, name)


def load(
    path: Path,
    place: Callable[[Tensor], Tensor] = lambda tensor: tensor,
    resolve: Callable[[Reference], Any] = lambda reference: reference,
) -> Any:
    """Read what `save` wrote, or any other safetensors file as a flat dict.

    Args:
        place: Applied to each tensor. As they come, they are on the CPU and mapped from the file,
            so that only those that are used take memory.
        resolve: Returns what is to stand for a reference.
    """
    with _reading(path), safe_open(path, framework="pt") as file:
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        structure = (file.metadata() or {}).get(_STRUCTURE)
    if structure is None:
        return {name: place(tensor) for name, tensor in tensors.items()}
    root, references = _parsed(structure, path)
    referred = [resolve(reference) for reference in references]
    with _reading(path):
        return _Decoder(tensors, place, referred).decode(root)


def digests_in(path: Path) -> set[str]:
    """Return the digests of the tensors that a file refers to."""
    with _reading(path), safe_open(path, framework="pt") as file:
        structure = (file.metadata() or {}).get(_STRUCTURE, "")
    has_table = structure.startswith('{"format"')  # spares most files the parsing
    return {one.digest for one in _parsed(structure, path)[1]} if has_table else set()


def is_dense(value: object) -> TypeGuard[Tensor]:
    """Tell a tensor that has entries, which lie in memory as its strides say."""
    if not isinstance(value, Tensor) or torch.nn.parameter.is_lazy(value):
        return False
    is_plain = type(value.detach()) in (Tensor, LazyTensor) and value.layout is torch.strided
    return is_plain and not (value.is_quantized or value.is_meta) and value.numel() > 0


def view_of(tensor: Tensor) -> object:
    """Return a key that tied tensors share, for as long as they are kept."""
    memory = tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride()
    return memory, tensor.dtype, tensor.is_conj(), tensor.is_neg()


def map_distinct(
    function: Callable[[Tensor], Any], state: Any, other: Callable[[Any], Any] = lambda leaf: leaf
) -> Any:
    """Apply `function` to each dense tensor, once for tied ones, and `other` to all else."""
    done: dict[object, tuple[Any, Tensor]] = {}

    def mapped(leaf: Any) -> Any:
        if not is_dense(leaf):
            return other(leaf)
        if (view := view_of(leaf)) not in done:
            done[view] = function(leaf), leaf
        return done[view][0]

    return map_leaves(mapped, state)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (SafetensorError, ValueError, LookupError) as error:
        message = f"{path} is damaged, or is not a safetensors file: {error}"
        raise DamagedFileError(message) from error
    except RuntimeError:  # torch's, for a file that is deleted between its header and its mapping
        path.stat()  # raises FileNotFoundError in that case
        raise


def _array(shape: Any, description: Any, content: Tensor) -> np.ndarray[Any, Any]:
    try:
        if (dtype := descr_to_dtype(description)).hasobject:
            raise ValueError("it holds an array of pointers")
        return np.ndarray(shape, dtype, bytearray(content.numpy()))
    except (TypeError, SyntaxError) as error:  # NumPy parses a dtype with a comma as Python
        raise ValueError(f"no array has dtype {description!r} and shape {shape}") from error


def _parsed(structure: str, path: Path) -> tuple[Any, list[Reference]]:
    """Return the root of a file's structure, and its references."""
    with _reading(path):
        root = json.loads(structure)
        if not isinstance(root, dict) or "format" not in root:
            return root, []
        if root["format"] <= _FORMAT:
            table = root["references"]
            return root["state"], [
                Reference(one) if isinstance(one, str) else Reference(one[0], (one[1], one[2]))
                for one in table
            ]
    raise too_new(path, root["format"], _FORMAT)


class _Encoder:
    def __init__(self, tied_once: bool = False) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.references: dict[Reference, int] = {}
        self._tied_once = tied_once
        self._storages: set[int] = set()
        self._views: dict[object, tuple[str, Tensor]] = {}

    def encode(self, value: Any, path: str) -> Any:
        def within(key: object, item: Any) -> Any:
            return self.encode(item, f"{path}/{key}" if path else str(key))

        def each(items: Iterable[Any]) -> list[Any]:
            # The state of a generator has hundreds of integers, which need no path.
            return [item if type(item) is int else within(i, item) for i, item in enumerate(items)]

        match value:
            case Tensor() if value.is_sparse:
                entries = value.coalesce()
                return {"sparse": each([entries.indices(), entries.values(), tuple(value.shape)])}
            case Tensor() if value.layout in _COMPRESSED.values():
                layout = next(name for name in _COMPRESSED if _COMPRESSED[name] is value.layout)
                return {"compressed": self.encode(value.to_sparse_coo(), path), "layout": layout}
            case Tensor() if value.is_complex():
                parts = torch.view_as_real(value.resolve_conj())
                return {"complex tensor": self.encode(parts, path)}
            case Tensor() if value.layout is torch.strided and not value.is_quantized:
                if self._tied_once and is_dense(value) and view_of(value) in self._views:
                    return {"tensor": self._views[view_of(value)][0]}
                return {"tensor": self._first_name(value, self._add(value, path))}
            case Reference():
                return {"ref": self.references.setdefault(value, len(self.references))}
            case np.ndarray() | np.generic() if not value.dtype.hasobject:
                return self._array(value, path)
            case float() if not math.isfinite(value):
                return {"float": str(value)}
            case None | bool() | int() | float() | str():
                return value
            case complex():
                return {"complex": each([value.real, value.imag])}
            case bytes():
                return {"bytes": value.hex()}
            case list():
                return each(value)
            case tuple() | set() | frozenset():
                kind = next(name for name, cls in _COLLECTIONS.items() if isinstance(value, cls))
                return {kind: each(value)}
            case Mapping():
                pairs = [[within("key", key), within(key, item)] for key, item in value.items()]
                return {"ordered dict" if isinstance(value, OrderedDict) else "dict": pairs}
        raise TypeError(
            f"Cannot store {path or 'the state'}, a {type(value).__name__}, without pickle. Use "
            "tensors, arrays, numbers, text, and dicts, lists, tuples or sets of those."
        )

    def _array(self, value: Any, path: str) -> Any:
        """Store the bytes, since NumPy has dtypes that safetensors lacks, such as text."""
        content = torch.from_numpy(np.frombuffer(bytearray(value.tobytes()), np.uint8))
        layout = self.encode((dtype_to_descr(value.dtype), value.shape), path)
        kind = "array" if isinstance(value, np.ndarray) else "scalar"
        return {kind: self._add(content, path), "layout": layout}

    def _add(self, tensor: Tensor, path: str) -> str:
        name = path.encode(errors="replace").decode()
        while name in self.tensors or name == "__metadata__":
            name += "'"
        if isinstance(tensor, LazyTensor):
            self.tensors[name] = tensor
            return name
        tensor = tensor.detach().cpu().resolve_neg().contiguous()
        # safetensors refuses shared memory, and a strict `load_state_dict` wants both tied keys.
        if tensor.untyped_storage().data_ptr() in self._storages:
            tensor = tensor.clone()
        self._storages.add(tensor.untyped_storage().data_ptr())
        self.tensors[name] = tensor
        return name

    def _first_name(self, tensor: Tensor, name: str) -> str:
        """Refer to a tied tensor by one name, so that it is tied again when it is loaded."""
        if not tensor.numel():
            return name
        return self._views.setdefault(view_of(tensor), (name, tensor))[0]


class _Decoder:
    def __init__(
        self, tensors: Mapping[str, Tensor], place: Callable[[Tensor], Tensor], referred: list[Any]
    ) -> None:
        self._stored, self._referred = tensors, referred
        self._placed = cache(lambda name: place(tensors[name]))

    def decode(self, node: Any) -> Any:
        match node:
            case list():
                return [self.decode(item) for item in node]
            case {"tensor": name}:
                return self._placed(name)
            case {"ref": number}:
                return self._referred[number]
            case {"sparse": parts}:
                return torch.sparse_coo_tensor(*self.decode(parts), check_invariants=True)
            case {"compressed": entries, "layout": layout}:
                return self.decode(entries).coalesce().to_sparse(layout=_COMPRESSED[layout])
            case {"complex tensor": pairs}:
                return torch.view_as_complex(self.decode(pairs))
            case {"array": name, "layout": layout} | {"scalar": name, "layout": layout}:
                description, shape = self.decode(layout)
                array = _array(shape, description, self._stored[name])
                return array if "array" in node else array[()]
            case {"float": text}:
                return float(text)
            case {"complex": parts}:
                return complex(*self.decode(parts))
            case {"bytes": text}:
                return bytes.fromhex(text)
            case dict():
                ((kind, items),) = node.items()
                return (_COLLECTIONS | _MAPPINGS)[kind](self.decode(items))
        return node
