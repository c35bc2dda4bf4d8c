"""Recorded calls of torch's operators, from which a tensor's values can be computed again."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import torch
from torch import Tensor, UntypedStorage

_NUMBERS = count()


@dataclass(frozen=True)
class Version:
    """The content of a storage between two writes.

    Attributes:
        key: The same for all versions of one storage.
        call: The call that has made or last written it. None if it is uninitialised.
    """

    key: object
    nbytes: int
    call: "Call | None" = None

    def compute(self) -> UntypedStorage:
        """Repeat the calls that lead to it, and keep each storage only until its last use."""
        calls = _leading_to(self)
        last_uses = {key: call for call in calls for key in call.keys()}  # noqa: SIM118
        storages: dict[object, UntypedStorage] = {}
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for call in calls:
                call.repeat(storages)
                for key in call.keys() - {self.key}:
                    if last_uses[key] is call:
                        del storages[key]
        return storages[self.key]


class View:
    """A tensor, as a place in a version of a storage, or in a copy of a small storage."""

    def __init__(self, tensor: Tensor, source: Version | UntypedStorage) -> None:
        self.source, self._dtype = source, tensor.dtype
        self._place = tensor.storage_offset(), tensor.shape, tensor.stride()

    def compute(self) -> Tensor:
        """Return its values."""
        source = self.source
        return self.within({source.key: source.compute()} if isinstance(source, Version) else {})

    def within(self, storages: dict[object, UntypedStorage]) -> Tensor:
        """Return the tensor, given the storages so far. An uninitialised one is added to them."""
        if not isinstance(source := self.source, Version):
            storage = source.clone()  # the call may write to it
        elif source.call is None:
            storage = storages[source.key] = UntypedStorage(source.nbytes, device="cpu")
        else:
            storage = storages[source.key]
        return torch.empty(0, dtype=self._dtype, device="cpu").set_(storage, *self._place)


@dataclass(eq=False, repr=False)
class Call:
    """An operator with its arguments, and the global state that decides its result's bits.

    Attributes:
        args: With a `View` for each tensor that has values, as has `kwargs`.
        random_states: Of the generators that it draws from, before the call.
        made: The key of each storage that it has made, by the place among its results.
    """

    operator: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any]
    random_states: list[tuple[torch.Generator, Tensor]]
    made: dict[int, object] = field(default_factory=dict)
    number: int = field(default_factory=_NUMBERS.__next__)
    dtype: torch.dtype = field(default_factory=torch.get_default_dtype)
    threads: int = field(default_factory=torch.get_num_threads)

    def inputs(self) -> list[Version]:
        """Return the versions that its arguments lie in."""
        views = (one for one in flat([*self.args, *self.kwargs.values()]) if isinstance(one, View))
        return [view.source for view in views if isinstance(view.source, Version)]

    def keys(self) -> set[object]:
        """Return the keys of the storages that it reads, writes or makes."""
        return {*(version.key for version in self.inputs()), *self.made.values()}

    def repeat(self, storages: dict[object, UntypedStorage]) -> None:
        """Call it on these storages, and add those that it makes."""
        args, kwargs = replaced(View, lambda view: view.within(storages), (self.args, self.kwargs))
        with self._as_at_first():
            results = flat(self.operator(*args, **kwargs))
        storages |= {key: results[place].untyped_storage() for place, key in self.made.items()}

    @contextmanager
    def _as_at_first(self) -> Iterator[None]:
        settings: list[tuple[Callable[[Any], object], Any, Any]] = [
            (torch.set_default_dtype, torch.get_default_dtype(), self.dtype),
            *((one.set_state, one.get_state(), state) for one, state in self.random_states),
        ]
        if (threads := torch.get_num_threads()) != self.threads:  # which orders a sum's terms
            settings.append((torch.set_num_threads, threads, self.threads))
        with ExitStack() as stack:
            for assign, present, recorded in settings:
                stack.callback(assign, present)
                assign(recorded)
            yield


def flat(value: Any) -> list[Any]:
    """Return the items of an operator's nested arguments or results."""
    is_nested = isinstance(value, list | tuple)
    return [item for part in value for item in flat(part)] if is_nested else [value]


def replaced(kind: type, function: Callable[[Any], Any], value: Any) -> Any:
    """Return an operator's arguments, with `function` of each one of this kind."""
    if isinstance(value, dict):
        return {name: replaced(kind, function, item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [replaced(kind, function, item) for item in value]
    return function(value) if isinstance(value, kind) else value


def _leading_to(version: Version) -> list[Call]:
    waiting, found = [version], set[Call]()
    while waiting:
        if (call := waiting.pop().call) and call not in found:
            found.add(call)
            waiting += call.inputs()
    return sorted(found, key=lambda call: call.number)
