"""Naming state that no checkpoint can hold: a loss's variables, a dataset's attributes."""

from collections.abc import Iterable, Iterator, Sequence
from types import FunctionType, MethodType
from typing import Any

from torch import nn
from torch.utils.data import Dataset

from thalweg.core.fingerprint.code import reads
from thalweg.core.fingerprint.origin import is_library_module
from thalweg.core.models import gradient_hooks
from thalweg.core.torch_compat import module_hooks
from thalweg.data.sample_caches import is_sample_cache
from thalweg.engine.attributes import mention_unstored
from thalweg.engine.change_detection import Watched

_FOR_CALLBACKS = "give the callback a state_dict and a load_state_dict"


class UnstoredState:
    """Watches such state from now on. What changes only in a DataLoader's workers is not seen.

    Attributes:
        has_dataset_changed: In this start of the run, or in an earlier one.
    """

    def __init__(
        self,
        model: nn.Module,
        losses: Iterable[object],
        dataset: object,
        callbacks: Sequence[tuple[str, object]],
    ) -> None:
        self._losses, self._dataset, self._model = [*losses], dataset, model
        self._layers_and_hooks = _layers_and_hooks(model) if callbacks else None
        self._callbacks = {name: one for name, one in callbacks if not hasattr(one, "state_dict")}
        self._at_first = {name: Watched(value) for name, value in self._values()}
        self.has_dataset_changed = False

    def mention_changes(self) -> None:
        """Give a notice for each watched value that has changed, once."""
        before = self._layers_and_hooks
        if before and (added := _layers_and_hooks(self._model).keys() - before.keys()):
            self._layers_and_hooks = None
            mention_unstored(min(added)[0], "set it up before fit, and let the callback switch it")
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


def _layers_and_hooks(model: nn.Module) -> dict[tuple[str, int], Any]:
    """Return the layers and hooks by description and `id`. Holding them keeps the ids unique."""
    found = [(f"The layer {name!r}", layer) for name, layer in model.named_modules()]
    for name, layer in model.named_modules():
        found += ((f"A hook of {name or 'model'!r}", hook) for _, hook in module_hooks(layer))
    for name, parameter in model.named_parameters():
        found += ((f"A hook of {name!r}", hook) for _, hook in gradient_hooks(parameter))
    return {(text, id(value)): value for text, value in found}


def _attributes(name: str, owner: object) -> Iterator[tuple[str, Any]]:
    if not is_library_module(type(owner).__module__):
        own = getattr(owner, "__dict__", {}).items()
        yield from ((f"{name}.{key}", v) for key, v in own if not is_sample_cache(owner, key))
