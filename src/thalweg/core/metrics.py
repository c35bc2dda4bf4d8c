"""torchmetrics objects, for metrics such as the AUROC that are no mean over batches.

torchmetrics is never imported here: whoever holds one of its objects has imported it.
"""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from thalweg.core.batches import clone, cpu_copy, to_device
from thalweg.core.fingerprint import found_in

State = dict[str, Any]

_UPDATES = "_update_count"
_MOST_ENTRIES = 1000


def is_metric(value: object) -> bool:
    """Tell whether this is a `Metric` or a `MetricCollection`."""
    library = sys.modules.get("torchmetrics")
    return library is not None and isinstance(value, library.Metric | library.MetricCollection)


def metrics_in(value: object) -> list[Any]:
    """Find every `Metric` that `value` holds or reads."""
    library = sys.modules.get("torchmetrics")
    return found_in(value, library.Metric) if library else []


@contextmanager
def counting(metrics: list[Any], gather: Callable[[Any], list[Any]], first: bool) -> Iterator[None]:
    """Start each metric afresh, and end with all ranks' counts in the first rank's.

    One that the block does not update, such as a metric of training, gets its state back.
    """
    before = [_state_of(metric) for metric in metrics]
    for metric in metrics:
        metric.reset()
    yield
    everyone = gather([cpu_copy(_state_of(metric)) for metric in metrics]) if metrics else []
    for metric, state, *states in zip(metrics, before, *everyone, strict=True):
        if not (updated := [state for state in states if state[_UPDATES]]):
            _load(metric, state)
        elif not first:
            metric.reset()
        elif len(states) > 1:
            _load(metric, to_device(_merged(metric, updated), metric.device))


@contextmanager
def unseen(metrics: list[Any]) -> Iterator[None]:
    """Take back the updates that a block makes."""
    before = [_state_of(metric) for metric in metrics]
    try:
        yield
    finally:
        for metric, state in zip(metrics, before, strict=True):
            _load(metric, state)


def computed(returned: Mapping[str, Any], metrics: list[Any]) -> dict[str, float]:
    """Return the value of each metric by name, from the counts of this process alone."""
    for name, metric in returned.items():
        if not {*map(id, metrics_in(metric))} <= {*map(id, metrics)}:
            raise ValueError(
                f"The loss makes its metric {name!r} anew, so it would see only the last batch. "
                "Make it once, outside the loss or in the model."
            )
    syncing = [metric._to_sync for metric in metrics]
    try:
        for metric in metrics:
            metric._to_sync = False
        return dict(_flattened("", {name: metric.compute() for name, metric in returned.items()}))
    finally:
        for metric, own in zip(metrics, syncing, strict=True):
            metric._to_sync = own


def _flattened(name: str, value: Any) -> Iterator[tuple[str, float]]:
    if isinstance(value, Tensor) and value.numel() > _MOST_ENTRIES:
        raise ValueError(
            f"The metric {name!r} has {value.numel()} entries, too many for a column each. Update "
            "it in the loss without returning it, and call its compute() after evaluate."
        )
    if isinstance(value, list | tuple) or (isinstance(value, Tensor) and value.ndim):
        value = dict(enumerate(value))
    if not isinstance(value, Mapping):
        yield name, float(value)
        return
    for key, item in value.items():
        yield from _flattened(f"{name}/{key}" if name else str(key), item)


def _state_of(metric: Any) -> State:
    # Lists only grow, so their entries need no copies.
    state = {n: [*v] if isinstance(v, list) else clone(v) for n, v in metric.metric_state.items()}
    return state | {_UPDATES: metric.update_count}


def _load(metric: Any, state: State) -> None:
    for name, value in (state | {"_computed": None}).items():
        setattr(metric, name, value)


def _merged(metric: Any, states: list[State]) -> State:
    """Reduce as the metric declares. Its own `sync` needs an update on every rank."""
    merged: State = {_UPDATES: sum(state[_UPDATES] for state in states)}
    for name, reduce in metric._reductions.items():
        values = [state[name] for state in states]
        if isinstance(values[0], list):
            merged[name] = [item for items in values for item in items]
        else:
            merged[name] = reduce(torch.stack(values)) if reduce else torch.stack(values)
    return merged
