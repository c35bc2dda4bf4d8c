"""Backups of the weights for diagnostics, which take as little memory as they can.

- Backups may be nested, and those of the same value share one copy. When a weight is
  copied with another value, the older copy leaves the device's memory.
- A frozen weight is copied only if something is about to write to it. Thalweg announces its own
  writes with `before_writing`, and sees the model's by running it within `watching_writes`.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from weakref import WeakSet, WeakValueDictionary

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from thalweg.core import models, torch_compat
from thalweg.core.backups import ModelBackup, keeping_buffers
from thalweg.core.notices import warn
from thalweg.core.tensor_files import is_dense
from thalweg.weights.bits import bit_sum, has_value
from thalweg.weights.entries import Entry, read, spill

_WORTH_SPARING = 2**20  # bytes of frozen weights in all. Fewer are cheaper to copy than to watch.


class SavedWeight:
    """A parameter's value at one time. Nothing may write to it."""

    def __init__(self, parameter: Tensor, value: Tensor) -> None:
        self._parameter = parameter  # so that no other tensor gets its id
        self._entry: Entry = value.detach().clone()

    @property
    def value(self) -> Tensor:
        return read(self._entry)

    def set_aside(self) -> None:
        """Move the value from a GPU to the host, or from the host to a temporary file."""
        with suppress(OSError):  # without room on the disk, it stays
            self._entry = spill(self.value) if self.value.is_cpu else self.value.cpu()


_newest: WeakValueDictionary[int, SavedWeight] = WeakValueDictionary()  # by the parameter's id


def saved(parameter: Tensor, value: Tensor | None = None) -> SavedWeight:
    """Return a copy of the parameter, or of this value of it. Others may share the copy."""
    value = parameter if value is None else value
    older = _newest.get(id(parameter)) if is_dense(value) else None
    if older and (older.value.device, older.value.dtype) == (value.device, value.dtype):
        if has_value(older.value, value):
            return older
        older.set_aside()
    _newest[id(parameter)] = copy = SavedWeight(parameter, value)
    return copy


class WeightBackup:
    """The values of a model's parameters. `restore` writes them back in place.

    Attributes:
        spared: The memory of each frozen parameter that is copied only if it is written.
    """

    def __init__(self, model: nn.Module) -> None:
        frozen = [p for p in model.parameters() if not p.requires_grad and is_dense(p)]
        if sum(p.nbytes for p in frozen) <= _WORTH_SPARING or not torch_compat.can_watch_writes():
            frozen = []
        self.spared: dict[Tensor, Tensor] = {p: p.data for p in frozen}
        self._saved: dict[Tensor, SavedWeight] = {
            p: saved(p) for p in model.parameters() if p in _written or p not in self.spared
        }
        self._waiting: dict[object, list[Tensor]] = {}
        for parameter in self.spared.keys() - self._saved.keys():
            self._waiting.setdefault(_storage_of(parameter), []).append(parameter)
        _open.add(self)

    def restore(self) -> None:
        """Put the values back. This may be done any number of times."""
        for parameter, memory in self.spared.items():
            parameter.data = memory
        for parameter, copy in self._saved.items():
            models.overwrite(parameter, copy.value)

    def save_within(self, storage: object) -> None:
        """Copy the spared parameters that lie in this storage."""
        for parameter in self._waiting.pop(storage, ()):
            self._saved[parameter] = saved(parameter, self.spared[parameter])
            _written[parameter] = True


_open: WeakSet[WeightBackup] = WeakSet()
# A write that has been seen once will come again unwatched, so later backups copy these at once.
_written = WeakIdKeyDictionary()


def before_writing(tensors: Iterable[Tensor]) -> None:
    """Have every backup copy those of the tensors that it has spared so far."""
    if backups := [backup for backup in _open if backup.spared]:
        for storage in map(_storage_of, filter(is_dense, tensors)):
            for backup in backups:
                backup.save_within(storage)


def is_sparing() -> bool:
    """Tell whether any backup still has to see the writes to a frozen weight."""
    return any(backup.spared for backup in _open)


@contextmanager
def watching_writes() -> Iterator[None]:
    """Call `before_writing` for each write in place within the block, which slows it down."""
    with ExitStack() as stack:
        if is_sparing():
            stack.enter_context(torch_compat.watching_writes(before_writing))
        yield


def backup_of(model: nn.Module) -> ModelBackup:
    """Return a backup of all that the model holds, with its parameters in a `WeightBackup`."""
    return ModelBackup(model, parameters=WeightBackup(model))


@contextmanager
def borrowing_weights(model: nn.Module) -> Iterator[None]:
    """Give `model` its parameters and buffers back when the block ends."""
    backup = WeightBackup(model)
    sums = {parameter: bit_sum(parameter) for parameter in backup.spared}
    try:
        with keeping_buffers(model):
            yield
    finally:
        backup.restore()
        _open.discard(backup)
        for name, parameter in models.parameters_of(model).items():
            if parameter in sums and bit_sum(parameter) != sums[parameter]:
                warn(
                    f"The model or the loss has changed the frozen parameter {name!r} in a way "
                    "that its first pass did not show, so it could not be put back. Load it again."
                )


def _storage_of(tensor: Tensor) -> object:
    return torch_compat.storage_key(tensor.untyped_storage())
