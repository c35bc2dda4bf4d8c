"""What loading a batch has read, and a digest of what it has made."""

import ctypes
import json
from array import array
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from xxhash import xxh3_64, xxh3_64_intdigest

from thalweg.core.access_log import Access, AccessLog
from thalweg.core.batches import children

UNKNOWN = 0  # in place of a digest that could not be taken

_DEEPEST = 4
_PLAIN = (str, bytes, int, float, complex, type(None), type(...), torch.dtype, torch.device, type)

_PLAIN_TYPES = {str, int, float, bool}

Note = tuple[int, Sequence[Access]]


class Loaded(NamedTuple):
    """A batch as it leaves the process that has loaded it."""

    batch: Any
    note: Note


class LoadObserver:
    """Observes the loading in one process, which may be a worker.

    Attributes:
        observing: The context in which the user's code loads.
    """

    def __init__(self, *, enabled: bool) -> None:
        self._log = AccessLog(libraries=True) if enabled else None
        self.observing: AbstractContextManager[None] = self._log or nullcontext()

    def loaded(self, batch: Any) -> Loaded:
        """Attach the batch's digest, and the accesses since the last batch."""
        if self._log is None:
            return Loaded(batch, (UNKNOWN, ()))
        return Loaded(batch, (batch_digest(batch), self._log.take()))


class Observations:
    """What the loading has shown on all ranks.

    Attributes:
        digest: The digest of the last batch, with every rank's shard.
        accesses: What has been read since the caller last cleared this, in order.
    """

    def __init__(self) -> None:
        self.digest = UNKNOWN
        self.accesses: dict[Access, None] = {}
        self._own_digest: int | None = None
        self._own_accesses: list[Access] = []

    def unpack(self, loaded: Loaded) -> Any:
        """Keep this rank's note, and return the batch."""
        self._own_digest = loaded.note[0]
        self.keep(loaded)
        return loaded.batch

    def keep(self, loaded: Loaded) -> None:
        """Keep only the note's accesses."""
        self._own_accesses += ((kind, name) for kind, name in loaded.note[1])  # pinning makes lists

    def outgoing(self) -> tuple[int | None, bytes]:
        """Return this rank's part of the next `receive`."""
        digest, accesses = self._own_digest, self._own_accesses
        self._own_digest, self._own_accesses = None, []
        return digest, json.dumps(accesses).encode() if accesses else b""

    def receive(self, digests: Sequence[int], messages: Sequence[bytes]) -> None:
        """Join the ranks' notes. A rank without a batch sends no digest."""
        if digests:
            self.digest = joined(digests)
        for message in messages:
            self.accesses |= dict.fromkeys(map(tuple, json.loads(message)))


def joined(digests: Sequence[int]) -> int:
    """Return one digest for several, in their order."""
    if len(digests) == 1:
        return digests[0]
    return UNKNOWN if UNKNOWN in digests else xxh3_64_intdigest(repr(list(digests)).encode())


def batch_digest(batch: Any) -> int:
    """Digest a batch's values. It is `UNKNOWN` if some are hidden, or on an accelerator."""
    digest = xxh3_64()
    return digest.intdigest() if _feed(digest, [batch], _DEEPEST) else UNKNOWN


def indices_digest(indices: Sequence[Any]) -> int:
    """Digest the dataset indices of a step's batches. It is `UNKNOWN` for a stream."""
    if indices[0] is None:
        return UNKNOWN
    try:
        return xxh3_64_intdigest(array("q", indices[0] if len(indices) == 1 else flat(indices)))
    except (TypeError, OverflowError):  # the loader makes no batches, or the keys are no numbers
        return batch_digest(flat(indices))


def flat(indices: Iterable[Any]) -> list[Any]:
    """Return the indices of several batches as one list, with numbers as Python's own."""
    plain = [
        one.tolist() if isinstance(one, Tensor | np.ndarray | np.generic) else one
        for one in indices
    ]
    return [i for one in plain for i in (flat(one) if isinstance(one, list | range) else [one])]


def _feed(digest: xxh3_64, values: Iterable[Any], depth: int) -> bool:
    for value in values:
        if isinstance(value, Tensor):
            if not _feed_tensor(digest, value):
                return False
        elif isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
            digest.update(f"{value.dtype}{value.shape}".encode() + value.tobytes())
        elif isinstance(value, _PLAIN):
            digest.update(f"{value!r},".encode(errors="backslashreplace"))
        elif type(value) in (list, tuple) and _PLAIN_TYPES.issuperset(map(type, value)):
            digest.update(ascii(value).encode())
        elif not _feed_parts(digest, value, depth):
            return False
    return True


def _feed_parts(digest: xxh3_64, value: Any, depth: int) -> bool:
    if isinstance(value, Mapping):  # whose order may be that of a set, and differ at each start
        keys = sorted(value, key=repr)
        parts: Iterable[Any] | None = [keys, *(value[key] for key in keys)]
    elif (parts := children(value)) is None:
        parts, depth = [_content(value)], depth - 1
    digest.update(b"(")
    is_whole = depth >= 0 and _feed(digest, parts or (), depth)
    digest.update(b")")
    return is_whole


def _feed_tensor(digest: xxh3_64, tensor: Tensor) -> bool:
    if not tensor.is_cpu or tensor.is_quantized:  # reading from a GPU would make the host wait
        return False
    if tensor.is_nested:
        return all(_feed_tensor(digest, part) for part in tensor.unbind())
    if tensor.layout is not torch.strided:
        entries = tensor.detach().to_sparse_coo().coalesce()
        return _feed(digest, [*entries.shape, entries.indices(), entries.values()], 0)
    dense = tensor.resolve_conj().resolve_neg().contiguous()
    digest.update(f"{dense.dtype}{dense.shape}".encode())
    if address := dense.data_ptr():
        # Not `numpy()`, which lacks some dtypes, and forbids resizing the tensor for good.
        digest.update(memoryview((ctypes.c_char * dense.nbytes).from_address(address)))
    return bool(address) or not dense.numel()


def _content(value: Any) -> Any:
    """Return what pickling would store of an object; the object itself if it hides that."""
    if isinstance(value, np.ndarray):
        return value.tolist()
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    try:
        return value.__reduce_ex__(4)[1:3]
    except Exception:
        return value
