"""Running code while only a few of the large tensors that it makes are in memory.

The code runs on real tensors, so it draws the same random numbers and takes the same branches as
ever. On the meta device it would not: `trunc_normal_` reads values, and `orthogonal_` does nothing.
Each operator's call is recorded, the storages that are not in use are freed, and one that is used
again is first computed from the record.
"""

import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage, nn

from thalweg.core import torch_compat
from thalweg.core.patching import InterceptingCalls
from thalweg.engine.deferred.calls import Call, Version, View, flat, replaced

LEAST_BYTES = 2**16  # a smaller storage is never freed
_RECENT = 3  # storages that stay in memory, besides those of the present call
_MOST_RELOADS = 8  # one that is needed more often stays, or a loop would take quadratic time

_ATEN = torch.ops.aten
_OVERWRITING = {_ATEN.uniform_, _ATEN.normal_, _ATEN.fill_, _ATEN.zero_, _ATEN.copy_}
# These reach a tensor's memory without an operator.
_RAW_ACCESS = frozenset(
    {"numpy", "__array__", "__dlpack__", "tolist", "data_ptr", "const_data_ptr", "share_memory_"}
    | {"storage", "untyped_storage", "__deepcopy__", "__reduce_ex__", "__repr__", "__format__"}
    | {"apply_", "map_", "map2_"}
)
# These read the tensors in a list without an operator.
_FROM_LISTS = frozenset({"tensor", "as_tensor", "asarray", "new_tensor"})
# Under a dispatch mode these also compute singular vectors or eigenvectors, which changes the bits.
_SPECTRAL = frozenset(
    {"linalg_svdvals", "linalg_eigvals", "linalg_eigvalsh", "linalg_cond", "linalg_matrix_rank"}
    | {"linalg_matrix_norm", "linalg_norm", "nuclear_norm"}
)
_LOADED = "loads it, or copies it from a tensor that exists already"


@dataclass
class _Tracked:
    version: Version
    reloads: int = 0


class Recorder:
    """Use it within `recording`. A storage that it cannot follow simply stays in memory."""

    def __init__(self) -> None:
        self._tracked = WeakKeyDictionary[UntypedStorage, _Tracked]()
        self._recent = WeakKeyDictionary[UntypedStorage, None]()  # the oldest first
        self._causes = WeakKeyDictionary[UntypedStorage, str]()
        self._lock, self._is_busy = threading.RLock(), False
        self._stopped_by: str | None = None

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Record a block. Until `restore`, its large tensors must not be read."""
        before = threading.getprofile()

        def on_new_thread(*event: Any) -> None:
            sys.setprofile(before)
            self._stop("starts a thread")  # which torch's modes do not reach

        threading.setprofile(on_new_thread)
        try:
            with InterceptingCalls(self._call), torch_compat.intercepting(self._dispatch):
                yield
        finally:
            threading.setprofile(before)

    def source_of(self, tensor: Tensor) -> Callable[[], Tensor] | None:
        """Return a function that computes the tensor's present values, if they are on record."""
        tracked = self._tracked.get(tensor.untyped_storage())
        return View(tensor, tracked.version).compute if tracked else None

    def cause_for(self, tensor: Tensor) -> str:
        """Say what the recorded code does, such that this tensor's values are not on record."""
        unseen = f"loads it, or {self._stopped_by}" if self._stopped_by else _LOADED
        return self._causes.get(tensor.untyped_storage(), unseen)

    def restore(self) -> None:
        """Give their values back to all storages that are still referred to."""
        self._stop("has ended")

    def _stop(self, cause: str) -> None:
        with self._lock, self._busy():
            self._stopped_by = self._stopped_by or cause
            for storage in [*self._tracked]:
                self._keep(storage, cause)

    def _dispatch(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        with self._lock:
            if not self._is_busy and any(map(_holds_others, flat([*args, *kwargs.values()]))):
                self._stop("uses a sparse or nested tensor, or a subclass")
            if self._is_busy or self._stopped_by:
                return operator(*args, **kwargs)
            with self._busy():
                # In inference mode, `reshape` arrives as a view, and may copy all the same.
                if getattr(operator, "is_view", False) and not torch.is_inference_mode_enabled():
                    with self._allocated(_storages_in(args)):
                        return operator(*args, **kwargs)
                return self._record(operator, args, kwargs)

    def _record(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        given = flat([*args, *kwargs.values()])
        used = _storages_in(given)
        written = _storages_in(torch_compat.written_by(operator, args, kwargs))
        if _declares_its_writes(operator):
            obstacle = self._obstacle_in(given)
        else:
            written, obstacle = used, f"passes it to {operator}"
        blank = self._overwritten(operator, args, used)
        for storage in used:
            if storage is not blank:
                self._load(storage)
        if obstacle:
            result = self._run(operator, args, kwargs, blank)
            for storage in written:
                self._keep(storage, obstacle)
            if _declares_its_writes(operator):  # otherwise its result may be a storage from a file
                self._causes.update({s: obstacle for s in _storages_in(result) if s not in used})
        else:
            views = replaced(Tensor, lambda one: self._view_of(one, blank), (args, kwargs))
            call = Call(operator, views[0], views[1], _random_states(operator, given))
            result = self._run(operator, args, kwargs, blank)
            self._note(call, used, written, result)
        self._free_all_but([*used, *_storages_in(result)])
        return result

    def _overwritten(
        self, operator: Any, args: Sequence[Any], used: list[UntypedStorage]
    ) -> UntypedStorage | None:
        """Return the storage that a call replaces entirely, whose old values it does not need."""
        if getattr(operator, "overloadpacket", None) not in _OVERWRITING or not _is_plain(args[0]):
            return None
        tracked = self._tracked.get(storage := used[0])
        covers = tracked and args[0].is_contiguous() and args[0].nbytes == tracked.version.nbytes
        return storage if covers and used.count(storage) == 1 else None

    def _run(
        self,
        operator: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        blank: UntypedStorage | None,
    ) -> Any:
        if blank is None or len(blank):
            return operator(*args, **kwargs)
        blank.resize_(self._tracked[blank].version.nbytes)
        try:
            return operator(*args, **kwargs)
        except BaseException:  # the code may catch it, and go on with the old values
            blank.resize_(0)
            raise

    def _obstacle_in(self, given: list[Any]) -> str | None:
        """Say why a call with these arguments could not be repeated, if it could not."""
        for tensor in (one for one in given if isinstance(one, Tensor) and not one.is_meta):
            if not _is_plain(tensor):
                return "computes it from a tensor that is not a dense one on the CPU"
            storage = tensor.untyped_storage()
            if storage not in self._tracked and storage.nbytes() >= LEAST_BYTES:
                return self.cause_for(tensor)
        return None

    def _view_of(self, tensor: Tensor, blank: UntypedStorage | None) -> View | Tensor:
        if tensor.is_meta:  # as `to_empty` gets: it has no values that could change
            return tensor.detach()
        if (tracked := self._tracked.get(storage := tensor.untyped_storage())) is None:
            return View(tensor, storage.clone())
        version = tracked.version
        return View(tensor, replace(version, call=None) if storage is blank else version)

    def _note(
        self, call: Call, used: list[UntypedStorage], written: list[UntypedStorage], result: Any
    ) -> None:
        for storage in written:
            if (tracked := self._tracked.get(storage)) and tracked.version.nbytes == len(storage):
                tracked.version = replace(tracked.version, call=call)
            else:
                self._keep(storage, "resizes it")
        for place, tensor in enumerate(flat(result)):
            if not _is_plain(tensor) or (storage := tensor.untyped_storage()) in used:
                continue
            if len(storage) >= LEAST_BYTES and storage.resizable():
                call.made[place] = key = object()
                self._tracked[storage] = _Tracked(Version(key, len(storage), call))

    def _call(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Make a call of torch's Python interface, which may not lead to the usual operators."""
        name, given = getattr(function, "__name__", ""), [*args, *kwargs.values()]
        if name in _RAW_ACCESS:
            self._before_raw_access(name, args)
        elif name in _FROM_LISTS:
            self._prepare_to_read([one for one in given if isinstance(one, list | tuple)])
        elif name in _SPECTRAL or (name == "norm" and "nuc" in filter(_is_text, given)):
            self._before_raw_access(name, [kwargs.get("out")])
            self._prepare_to_read(given)
            with torch_compat.not_intercepting():
                return function(*args, **kwargs)
        return function(*args, **kwargs)

    def _before_raw_access(self, method: str, arguments: Sequence[Any]) -> None:
        with self._lock:
            if not self._is_busy:
                with self._busy():
                    for storage in _storages_in(arguments):
                        self._keep(storage, f"reaches its memory through {method}()")

    def _prepare_to_read(self, arguments: Sequence[Any]) -> None:
        with self._lock:
            if not self._is_busy:
                with self._busy():
                    for storage in (used := _storages_in(arguments)):
                        self._load(storage)
                    self._free_all_but(used)

    def _keep(self, storage: UntypedStorage, cause: str) -> None:
        """Leave a storage in memory for good, since it may change without a record."""
        self._load(storage)
        if self._tracked.pop(storage, None):
            self._causes[storage] = cause

    def _load(self, storage: UntypedStorage) -> None:
        if (tracked := self._tracked.get(storage)) and not len(storage):
            values = tracked.version.compute()
            storage.resize_(len(values))
            storage.copy_(values)
            tracked.reloads += 1

    def _free_all_but(self, used: list[UntypedStorage]) -> None:
        for storage in used:
            self._recent.pop(storage, None)
        for storage in [*self._recent][:-_RECENT]:
            del self._recent[storage]
            if (tracked := self._tracked.get(storage)) and tracked.reloads < _MOST_RELOADS:
                storage.resize_(0)
        self._recent.update({storage: None for storage in used if storage in self._tracked})

    @contextmanager
    def _allocated(self, storages: list[UntypedStorage]) -> Iterator[None]:
        """Give freed storages their size, which torch checks for a view, but no values."""
        freed = [storage for storage in storages if storage in self._tracked and not len(storage)]
        for storage in freed:
            storage.resize_(self._tracked[storage].version.nbytes)
        try:
            yield
        finally:
            for storage in freed:
                storage.resize_(0)

    @contextmanager
    def _busy(self) -> Iterator[None]:
        """Keep our own calls out of the record."""
        self._is_busy = True
        try:
            yield
        finally:
            self._is_busy = False


def _is_text(value: object) -> bool:
    return isinstance(value, str)


def _is_dense(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_cpu and value.layout is torch.strided


def _is_plain(value: Any) -> bool:
    if type(value) not in (Tensor, nn.Parameter) or not _is_dense(value):
        return False
    return not (value.is_quantized or value.is_conj() or value.is_neg())


def _holds_others(value: object) -> bool:
    """Tell a tensor whose operators may read other tensors, which no mode is shown."""
    if not isinstance(value, Tensor):
        return False
    is_wrapper = type(value).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return is_wrapper or value.is_nested or value.layout is not torch.strided


def _storages_in(values: Any) -> list[UntypedStorage]:
    return [value.untyped_storage() for value in flat(values) if _is_dense(value)]


def _declares_its_writes(operator: Any) -> bool:
    """Tell an operator whose schema is complete. Others may keep, resize or update a tensor."""
    is_torchs = getattr(operator, "namespace", None) == "aten"
    reshapes = is_torchs and torch.Tag.inplace_view in operator.tags
    return is_torchs and not reshapes and "batch_norm" not in str(operator)


def _random_states(operator: Any, given: list[Any]) -> list[tuple[torch.Generator, Tensor]]:
    generators = [one for one in given if isinstance(one, torch.Generator)]
    if not generators and torch.Tag.nondeterministic_seeded in operator.tags:
        generators = [torch.default_generator]
    return [(generator, generator.get_state()) for generator in generators]
