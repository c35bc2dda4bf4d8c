"""Copying work into a fresh interpreter, with the settings that decide its numbers."""

import importlib
import io
import marshal
import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import cloudpickle
import torch
from torch import nn

from thalweg.core import torch_compat
from thalweg.core.fingerprint.open_files import HDF5_DISK_DRIVERS
from thalweg.core.fingerprint.origin import is_library_file
from thalweg.core.models import gradient_hooks
from thalweg.core.registry import REGISTERED

_CUDNN = torch.backends.cudnn
_SETTINGS: dict[str, tuple[Callable[[], Any], Callable[[Any], object]]] = {
    "dtype": (torch.get_default_dtype, torch.set_default_dtype),
    "matmul": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    "deterministic": (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
    **{
        f"cudnn.{flag}": (partial(getattr, _CUDNN, flag), partial(setattr, _CUDNN, flag))
        for flag in ("benchmark", "deterministic", "allow_tf32", "enabled")
    },
}


def packed(work: object) -> bytes:
    """Serialise `work`, what the user has registered, and torch's global settings."""
    settings = {}
    for name, (get, _) in _SETTINGS.items():
        with suppress(RuntimeError):  # torch refuses to read old flags once new ones were set
            settings[name] = get()
    try:
        return dumps((work, REGISTERED, settings, _constants()))
    except Exception as error:
        error.add_note(
            "Thalweg was copying the model, the loss and the data to the other ranks. Open files, "
            "locks and connections cannot be copied: open them on first use, or start the script "
            "with torchrun, where each rank builds its own. An HDF5 file, as of a backed AnnData, "
            'can be if its mode is "r".'
        )
        raise


def unpacked(payload: bytes, device: torch.device) -> Any:
    """Return the work, with its GPU tensors on `device`, and take over the sender's settings."""

    def placed(storage: Any, place: str) -> Any:
        return storage.to(device=device) if place.startswith("cuda") else None

    torch.serialization.register_package(0, lambda storage: None, placed)
    work, registered, settings, constants = pickle.loads(payload)
    for name in constants.keys() & sys.modules.keys():
        vars(sys.modules[name]).update(constants[name])
    for kind, entries in registered.items():
        REGISTERED.setdefault(kind, {}).update(entries)
    for name, value in settings.items():
        _SETTINGS[name][1](value)
    return work


def dumps(value: object) -> bytes:
    """Serialise a value with the code of scripts, notebooks and loose modules as it is loaded.

    Importing those again would run them again, and miss what has since been assigned in them.
    """
    with suppress(Exception), _by_value():
        return _dumps(value)
    return _dumps(value)  # such a module holds something that only importing it can rebuild


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self._storages: dict[object, Any] = {}

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.TypedStorage):  # each view would bring a copy of all of it
            first = self._storages.setdefault((torch_compat.storage_key(value), value.dtype), value)
            return NotImplemented if first is value else (_itself, (first,))
        if isinstance(value, CodeType):  # cloudpickle drops the file's name, which tracebacks need
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, ModuleType) and type(value) is not ModuleType:
            return importlib.import_module, (value.__name__,)  # such as `torch.backends.cudnn`
        if isinstance(value, torch.jit.ScriptModule):
            saved = io.BytesIO()
            torch.jit.save(value, saved)
            return torch.jit.load, (io.BytesIO(saved.getvalue()),)
        if isinstance(value, nn.Module) and nn.utils.parametrize.is_parametrized(value):
            return object.__new__, (type(value),), vars(value)  # its own method only refuses
        if isinstance(value, nn.Parameter) and (hooks := gradient_hooks(value)):
            # As its state, which comes afterwards, since a hook may refer to the parameter.
            rebuild, arguments = value.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
            return rebuild, arguments, hooks, None, None, _register
        if _is_read_only_hdf5(value):  # its own method only refuses
            name = None if type(value).__name__ == "File" else value.name
            return _open_hdf5, (Path(value.file.filename).absolute(), value.file.swmr_mode, name)
        return _with_shared_parts(value) or super().reducer_override(value)


def _with_shared_parts(value: Any) -> tuple[Any, ...] | None:
    """Reduce a DataFrame's block with its placement, and its index with its array of labels.

    Other frames may share those. Pandas would give each a copy, and so another fingerprint.
    """
    internals: Any = sys.modules.get("pandas._libs.internals")
    if not hasattr(internals, "Block"):  # pandas is not in use, or has other internals
        return None
    if isinstance(value, internals.BlockPlacement):
        return type(value), (value.indexer,)
    if isinstance(value, internals.Block):
        rebuild, (values, _, *others) = value.__reduce__()
        return rebuild, (values, value.mgr_locs, *others)
    if type(value) is sys.modules["pandas"].Index and hasattr(value, "_simple_new"):
        _, (_, arguments), _ = value.__reduce__()
        return value._simple_new, (arguments["data"], value.name)
    return None


def _is_read_only_hdf5(value: Any) -> bool:
    """Tell an open file, group or dataset that another process can open as well."""
    h5py = sys.modules.get("h5py")
    if h5py is None or type(value) not in (h5py.File, h5py.Group, h5py.Dataset) or not value:
        return False
    return value.file.mode == "r" and value.file.driver in HDF5_DISK_DRIVERS


def _open_hdf5(path: Path, swmr: bool, name: str | None) -> Any:
    file = importlib.import_module("h5py").File(path, "r", swmr=swmr)
    return file if name is None else file[name]


def _register(parameter: nn.Parameter, hooks: list[tuple[str, Any]]) -> None:
    for method, hook in hooks:
        getattr(parameter, method)(hook)


def _itself(value: Any) -> Any:
    return value


def _dumps(value: object) -> bytes:
    file = io.BytesIO()
    _Pickler(file).dump(value)
    return file.getvalue()


@contextmanager
def _by_value() -> Iterator[None]:
    with ExitStack() as stack:
        for name, module in _users_modules().items():
            if name not in cloudpickle.list_registry_pickle_by_value() and _is_loose(name):
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


def _constants() -> dict[str, dict[str, Any]]:
    """Return the numbers and texts in the user's modules, which may have been set after import."""
    plain = (bool, int, float, str, type(None))
    return {
        name: {k: v for k, v in vars(module).items() if type(v) in plain and not k.startswith("_")}
        for name, module in _users_modules().items()
    }


def _users_modules() -> dict[str, ModuleType]:
    modules = {name: m for name, m in sys.modules.copy().items() if type(m) is ModuleType}
    files = {n: str(vars(m).get("__file__")) for n, m in modules.items() if m.__name__ == n}
    return {n: modules[n] for n, f in files.items() if f.endswith(".py") and not is_library_file(f)}


def _is_loose(name: str) -> bool:
    """Tell a module that is no part of a package which another process can import."""
    top = name.partition(".")[0]
    spec = next(filter(None, (finder.find_spec(top, None) for finder in sys.meta_path)), None)
    return spec is None or not str(spec.origin).endswith("__init__.py")
