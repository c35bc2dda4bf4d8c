"""What a look at the job's objects tells of the inputs that observing them would miss."""

import functools
import io
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from thalweg.core.access_log import Access, local_name
from thalweg.core.batches import children
from thalweg.core.fingerprint import Usage, code, found_in
from thalweg.core.fingerprint.origin import is_library_module, is_users_function
from thalweg.runs.remote import urls

# These packages open files through Python, where it is observed.
_OBSERVABLE = {"torch", "numpy", "scipy", "PIL", "thalweg", "tqdm", "rich", "yaml"}
_OBSERVABLE |= sys.stdlib_module_names - {"ctypes", "_ctypes", "dbm", "shelve", "linecache"}
_OBSERVABLE -= {"threading", "multiprocessing", "concurrent"}
# These open files in compiled code. Other packages in a model or a loss are taken to read none.
_READERS = {"safetensors", "h5py", "pyarrow", "polars", "lmdb", "cv2", "soundfile", "tokenizers"}
_READERS |= {"sentencepiece", "onnxruntime", "faiss", "duckdb", "netCDF4", "tensorstore"}
_CACHED_FUNCTION = type(functools.cache(bool))
_MANY = 1000
_MOST_BELOW, _MOST_SUBFOLDERS = 100_000, 64
_LONGEST, _WIDEST = 1024, 32
_SUFFIX = re.compile(r"\.\w{1,12}$")


class Survey:
    """One search through some objects and their code.

    Attributes:
        blind_spot: Why these objects may read files unobserved, if they may.
        functions: The user's own functions among them.
        names: The names that occur in those functions.
        has_hidden_code: Some function is scripted, or dispatches to others.
        has_reader: They use a library that is known to read files unobserved.
    """

    def __init__(self, objects: Any, known: Mapping[int, str], usage: Usage | None = None) -> None:
        self.blind_spot: str | None = None
        self.functions: list[FunctionType] = []
        self.names: set[str] = set()
        self.has_hidden_code = self.has_reader = False
        self._texts: dict[str, None] = {}
        self._open_files: list[Access] = []
        self._collections: list[Any] = []
        for item in found_in(objects, object, known=known, usage=usage):
            self._visit(item)
        if "from_file" in self.names or {"jit", "load"} <= self.names:
            self.blind_spot, self.has_reader = self.blind_spot or "torch", True

    def note_blind_spot(self, cause: str | None) -> str | None:
        """Add a cause that the objects do not show, if any, and return the first of all."""
        self.blind_spot = self.blind_spot or cause
        return self.blind_spot

    def held_files(self) -> list[str]:
        """Return the existing files whose paths are values in the objects, and not in code."""
        constants = {word for function in self.functions for word in code.mentions(function)}
        return [path for _, path in self.files() if path not in constants]

    def files(self) -> list[Access]:
        """Return the open files, and the existing ones that a text names."""
        paths = map(os.path.expanduser, islice(self._texts, _MANY))
        return [*self.opened(), *(("named", path) for path in filter(os.path.isfile, paths))]

    def opened(self) -> list[Access]:
        """Return the open files, and the modules that code may fetch by name."""
        return [*self._open_files, *(("named", path) for path in self._modules())]

    def data_files(self, root: Path, observed: Iterable[Access]) -> Iterator[Access]:
        """Yield the files and folders that loading may depend on without opening them in sight.

        Args:
            root: The runs' folder, which is no input.
            observed: What loading the first batch has read.
        """
        yield from self.files()
        read = {name for kind, name in observed if kind == "read"}
        texts = [os.path.expanduser(text) for text in islice(self._texts, _MANY)]  # noqa: PTH111
        # A test for a file raises no event, so a folder's list of names stands for it.
        places = {text if os.path.isdir(text) else os.path.dirname(text) for text in texts}  # noqa: PTH112, PTH120
        folders = sorted(place for place in places if place and _holds_only_data(place, root))
        below = islice(_subfolders(folders, root), _MOST_SUBFOLDERS)
        yield from (("folder", folder) for folder in (*folders, *below))
        if self.blind_spot is None:
            return
        for folder in folders:
            # If its files are seen being opened, a folder of millions is not worth the time.
            is_observed = any(name.startswith(folder) for name in read)
            is_shared = len(Path(folder).absolute().parts) <= 2
            yield from islice(
                _below(folder, root), _MOST_BELOW if is_observed or is_shared else None
            )
        suffixes = tuple({found[0] for text in texts if (found := _SUFFIX.search(text))})
        yield from (("named", path.name) for path in Path().iterdir() if path.suffix in suffixes)
        for texts in ([*self._texts][_MANY:], *map(_texts_in, self._collections)):
            if read.isdisjoint(texts) and any(map(_is_file, texts[:_MANY])):
                yield from (("named", text) for text in filter(_looks_like_path, texts))

    def _modules(self) -> Iterator[str]:
        """Yield the files of the user's imported modules that code may fetch by name."""
        if self.names & {"import_module", "__import__"}:
            for name, module in [*sys.modules.items()]:
                if name.startswith((*self._texts,)) and not is_library_module(name):
                    yield from map(local_name, filter(None, [vars(module).get("__file__")]))

    def _visit(self, item: Any) -> None:
        if isinstance(item, str | os.PathLike):
            self._add_text(item)
        elif isinstance(item, io.IOBase):
            name = getattr(item, "name", None)
            if isinstance(name, str | os.PathLike) and not item.closed and item.readable():
                self._open_files.append(("named" if item.writable() else "read", os.fsdecode(name)))
        elif _may_hide_texts(item):
            self._collections.append(item)
        elif is_users_function(item):
            self.functions.append(item)
            self.names |= (words := code.mentions(item))
            for text in sorted(words):
                if not text.isidentifier():  # as the start or the end of a path is not
                    self._add_text(text)
            for text in item.__code__.co_consts:
                self._add_text(text)
            self._note_packages(
                i.argval for i in code.all_instructions(item) if i.opname == "IMPORT_NAME"
            )
        elif isinstance(item, _CACHED_FUNCTION) and item.cache_info().currsize:
            self.blind_spot = self.blind_spot or "a cache that was filled earlier"
            self.has_reader = True
        else:
            is_dispatcher = type(item) is FunctionType and "registry" in vars(item)
            self.has_hidden_code |= is_dispatcher or isinstance(item, torch.jit.ScriptFunction)
            is_named = isinstance(item, type | FunctionType | BuiltinFunctionType)
            module = item.__module__ if is_named else type(item).__module__
            if is_named and module in (None, "builtins"):  # as compiled libraries leave it
                module = next((p for p in _READERS if _exports(p, item)), module)
            self._note_packages([item.__name__ if isinstance(item, ModuleType) else module])

    def _add_text(self, item: object) -> None:
        text = os.fsdecode(item) if isinstance(item, os.PathLike) else item
        is_short = isinstance(text, str) and len(text) < _LONGEST and text.isprintable()
        if is_short and any(map(str.isalnum, str(text))):  # a vocabulary holds "~" and "/" too
            # Its folder is recorded in the run, where no password may go.
            self._texts[urls.public(str(text)) if "://" in str(text) else str(text)] = None

    def _note_packages(self, modules: Iterable[str | None]) -> None:
        for package in (module.partition(".")[0] for module in modules if module):
            self.has_reader |= package in _READERS
            if not self.blind_spot and package not in _OBSERVABLE and is_library_module(package):
                self.blind_spot = package


def _exports(package: str, item: Any) -> bool:
    return getattr(sys.modules.get(package), "__dict__", {}).get(item.__name__) is item


def _holds_only_data(folder: str, root: Path) -> bool:
    """Tell whether a folder is neither among the runs, nor around the working directory."""
    try:
        path = Path(folder).resolve()
    except (OSError, ValueError):
        return False
    is_around = Path.cwd().is_relative_to(path)
    return not is_around and not path.is_relative_to(root.resolve()) and path.parts[1] != "proc"


def _walk(folder: str, root: Path) -> Iterator[tuple[str, list[str], list[str]]]:
    for place, folders, names in os.walk(folder):
        folders[:] = sorted(n for n in folders if Path(place, n).absolute() != root)
        yield place, folders, names


def _subfolders(folders: list[str], root: Path) -> Iterator[str]:
    """Yield the subfolders of these folders, two levels deep, the upper level first."""
    for _ in range(2):
        tops = (top for folder in folders for top in islice(_walk(folder, root), 1))
        folders = [str(Path(place, name)) for place, names, _ in tops for name in names]
        yield from folders


def _below(folder: str, root: Path) -> Iterator[Access]:
    for place, _, names in _walk(folder, root):
        yield "folder", place
        yield from (("named", os.path.join(place, name)) for name in names)  # noqa: PTH118


def _may_hide_texts(item: Any) -> bool:
    """Tell whether this is a collection whose items a search does not visit one by one."""
    if isinstance(item, np.ndarray):
        return item.dtype.kind in "SU"
    is_large = type(item) in (list, tuple, dict, set) and len(item) >= _MANY
    return is_large or (type(item).__module__.startswith("pandas") and hasattr(item, "iloc"))


def _texts_in(collection: Any) -> list[str]:
    items: Iterable[Any]
    if hasattr(collection, "iloc"):
        table = collection.to_frame() if collection.ndim == 1 else collection
        items = table.select_dtypes(exclude="number").to_numpy().ravel().tolist()
    elif isinstance(collection, np.ndarray):
        items = map(os.fsdecode, collection.ravel().tolist())
    else:
        first = [*islice(collection.items() if type(collection) is dict else collection, _MANY)]
        if not any(map(_is_file, _leaves(first))):  # which spares a walk through all of it
            return []
        items = _leaves([*collection.items()] if type(collection) is dict else [*collection])
    return [os.fsdecode(item) for item in items if isinstance(item, str | os.PathLike)]


def _leaves(values: Iterable[Any], depth: int = 3) -> Iterator[Any]:
    """Stop at a depth, since records may point back at what holds them."""
    for value in values:
        if (parts := children(value)) is None:
            yield value
        elif depth:
            yield from _leaves(islice(parts, _WIDEST), depth - 1)


def _is_file(item: Any) -> bool:
    is_text = isinstance(item, str | os.PathLike)
    return is_text and _looks_like_path(os.fsdecode(item)) and os.path.isfile(item)  # noqa: PTH113


def _looks_like_path(text: str) -> bool:
    """A vocabulary's "log" may be a file's name by chance, and its ".." is always a folder's."""
    return ("." in text or os.sep in text) and any(map(str.isalnum, text))
