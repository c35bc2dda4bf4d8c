"""Naming state that no checkpoint can hold: a loss's variables, a dataset's attributes."""

from collections.abc import Iterable, Iterator
from types import FunctionType, MethodType
from typing import Any

from torch import nn
from torch.utils.data import Dataset

from thalweg.core.fingerprint.code import reads
from thalweg.core.fingerprint.origin import is_library_module
from thalweg.data.sample_caches import is_sample_cache
from thalweg.engine.attributes import mention_unstored
from thalweg.engine.change_detection import Watched

_FOR_CALLBACKS = "give the callback a state_dict and a load_state_dict"


class UnstoredState:
    """Notes their values now. What changes only in a DataLoader's workers is not seen.

    Attributes:
        has_dataset_changed: In this start of the run, or in an earlier one.
    """

    def __init__(
        self, losses: Iterable[object], dataset: object, callbacks: Iterable[tuple[str, object]]
    ) -> None:
        self._losses, self._dataset = [*losses], dataset
        self._callbacks = {name: one for name, one in callbacks if not hasattr(one, "state_dict")}
        self._at_first = {name: Watched(value) for name, value in self._values()}
        self.has_dataset_changed = False

    def mention_changes(self) -> None:
        """Name each that has changed, once."""
        for name, value in self._values():
            if name in self._at_first and self._at_first[name].differs_from(value):
                del self._at_first[name]
                self.has_dataset_changed |= name.startswith("dataset.")
                is_callback = name.startswith("callbacks[")
                mention_unstored(name, *[_FOR_CALLBACKS] * is_callback)

    def _values(self) -> Iterator[tuple[str, Any]]:
        for loss in self._losses:
            if isinstance(loss, FunctionType) and not is_library_module(loss.__module__):
                yield from ((f"The loss's variable {n}", v) for n, v in reads(loss).items())
            elif isinstance(loss, MethodType) and not isinstance(loss.__self__, nn.Module):
                yield from _attributes("loss.__self__", loss.__self__)
        for name, callback in self._callbacks.items():
            yield from _attributes(name, callback)
        name, dataset = "dataset", self._dataset
        # One with these methods looks after its own state.
        while not hasattr(dataset, "state_dict") and not hasattr(dataset, "set_epoch"):
            yield from _attributes(name, dataset)
            name, dataset = f"{name}.dataset", getattr(dataset, "__dict__", {}).get("dataset")
            if not isinstance(dataset, Dataset):
                return


def _attributes(name: str, owner: object) -> Iterator[tuple[str, Any]]:
    if not is_library_module(type(owner).__module__):
        own = getattr(owner, "__dict__", {}).items()
        yield from ((f"{name}.{key}", v) for key, v in own if not is_sample_cache(owner, key))
