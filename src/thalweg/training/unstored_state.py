"""Naming state that no checkpoint can hold: the loss's variables and the dataset's attributes."""

from collections.abc import Iterator
from types import FunctionType, MethodType
from typing import Any

from torch import nn
from torch.utils.data import Dataset

from thalweg.core.fingerprint.code import reads
from thalweg.core.fingerprint.origin import is_library_module
from thalweg.data.sample_caches import is_sample_cache
from thalweg.engine.attributes import mention_unstored
from thalweg.engine.change_detection import Watched


class UnstoredState:
    """Notes their values now. What changes only in a DataLoader's workers is not seen.

    Attributes:
        has_dataset_changed: In this start of the run, or in an earlier one.
    """

    def __init__(self, loss: object, dataset: object) -> None:
        self._loss, self._dataset = loss, dataset
        self._at_first = {name: Watched(value) for name, value in self._values()}
        self.has_dataset_changed = False

    def mention_changes(self) -> None:
        """Name each that has changed, once."""
        for name, value in self._values():
            if name in self._at_first and self._at_first[name].differs_from(value):
                del self._at_first[name]
                self.has_dataset_changed |= name.startswith("dataset.")
                mention_unstored(name)

    def _values(self) -> Iterator[tuple[str, Any]]:
        loss = self._loss
        if isinstance(loss, FunctionType) and not is_library_module(loss.__module__):
            yield from ((f"The loss's variable {n}", value) for n, value in reads(loss).items())
        elif isinstance(loss, MethodType) and not isinstance(loss.__self__, nn.Module):
            yield from _attributes("loss.__self__", loss.__self__)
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
