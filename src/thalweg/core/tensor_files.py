"""Nested state in one safetensors file, without pickle.

Each tensor is stored under its path (`optimizer/0/exp_avg`), so a flat `state_dict` keeps its
keys and any safetensors reader can load it. The nesting and the plain values are JSON in the
file's metadata.
"""

import json
import math
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.lib.format import descr_to_dtype, dtype_to_descr
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from thalweg.core import files

_STRUCTURE = "thalweg.structure"
_COLLECTIONS: dict[str, type] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_COMPRESSED = {"csr": torch.sparse_csr, "csc": torch.sparse_csc}
_MAPPINGS: dict[str, type] = {"dict": dict, "ordered dict": OrderedDict}


def save(state: Any, path: Path) -> None:
    """Write tensors, arrays and plain values, in dicts, lists and tuples, atomically."""
    encoder = _Encoder()
    structure = json.dumps(encoder.encode(state, ""))
    with files.atomic(path) as temporary:
        # safetensors makes its files private, whereas a run is often read by colleagues.
        temporary.touch()
        mode = temporary.stat().st_mode
        try:
            # Hugging Face's loaders refuse metadata that does not name the framework.
            save_file(encoder.tensors, temporary, metadata={"format": "pt", _STRUCTURE: structure})
        except SafetensorError as error:
            raise OSError(f"Could not write {path}: {error}") from error
        _put_format_first(temporary)
        temporary.chmod(mode)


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


def load(path: Path, place: Callable[[Tensor], Tensor] = lambda tensor: tensor) -> Any:
    """Read what `save` wrote, or any other safetensors file as a flat dict.

    Args:
        place: Applied to each tensor. As they come, they are on the CPU and mapped from the file,
            so that only those that are used take memory.
    """
    try:
        with safe_open(path, framework="pt") as file:
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            structure = (file.metadata() or {}).get(_STRUCTURE)
        if structure is None:
            return {name: place(tensor) for name, tensor in tensors.items()}
        return _Decoder(tensors, place).decode(json.loads(structure))
    except (SafetensorError, ValueError, KeyError) as error:
        raise ValueError(f"{path} is damaged, or is not a safetensors file: {error}") from error


class _Encoder:
    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._storages: set[int] = set()
        self._views: dict[object, tuple[str, Tensor]] = {}

    def encode(self, value: Any, path: str) -> Any:
        def within(key: object, item: Any) -> Any:
            return self.encode(item, f"{path}/{key}" if path else str(key))

        def each(items: Iterable[Any]) -> list[Any]:
            return [within(*pair) for pair in enumerate(items)]

        match value:
            case Tensor() if value.is_sparse:
                entries = value.coalesce()
                return {"sparse": each([entries.indices(), entries.values(), tuple(value.shape)])}
            case Tensor() if value.layout in _COMPRESSED.values():
                layout = next(name for name in _COMPRESSED if _COMPRESSED[name] is value.layout)
                return {"compressed": self.encode(value.to_sparse_coo(), path), "layout": layout}
            case Tensor() if value.is_complex():
                return {
                    "complex tensor": self.encode(torch.view_as_real(value.resolve_conj()), path)
                }
            case Tensor() if value.layout is torch.strided and not value.is_quantized:
                return {"tensor": self._first_name(value, self._add(value, path))}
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
                return {
                    next(n for n, k in _COLLECTIONS.items() if isinstance(value, k)): each(value)
                }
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
        tensor = tensor.detach().cpu().contiguous()
        # safetensors refuses shared memory, and a strict `load_state_dict` wants both tied keys.
        if tensor.untyped_storage().data_ptr() in self._storages:
            tensor = tensor.clone()
        self._storages.add(tensor.untyped_storage().data_ptr())
        self.tensors[name] = tensor
        return name

    def _first_name(self, tensor: Tensor, name: str) -> str:
        """Refer to a tied tensor by one name, so that it is tied again when it is loaded."""
        view = tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
        return self._views.setdefault(view, (name, tensor))[0] if tensor.numel() else name


class _Decoder:
    def __init__(self, tensors: Mapping[str, Tensor], place: Callable[[Tensor], Tensor]) -> None:
        self._stored = tensors
        self._placed = cache(lambda name: place(tensors[name]))

    def decode(self, node: Any) -> Any:
        match node:
            case list():
                return [self.decode(item) for item in node]
            case {"tensor": name}:
                return self._placed(name)
            case {"sparse": parts}:
                return torch.sparse_coo_tensor(*self.decode(parts), check_invariants=True)
            case {"compressed": entries, "layout": layout}:
                return self.decode(entries).coalesce().to_sparse(layout=_COMPRESSED[layout])
            case {"complex tensor": pairs}:
                return torch.view_as_complex(self.decode(pairs))
            case {"array": name, "layout": layout} | {"scalar": name, "layout": layout}:
                description, shape = self.decode(layout)
                if (dtype := descr_to_dtype(description)).hasobject:
                    raise ValueError("it holds an array of pointers")
                array = np.ndarray(shape, dtype, bytearray(self._stored[name].numpy()))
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
