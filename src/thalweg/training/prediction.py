"""A model's outputs on all of the data, in its order."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from thalweg.core import dispatch, models, modes
from thalweg.core.backups import keeping_buffers
from thalweg.core.batches import PaddingBatch, cpu_copy, is_texts, map_leaves, to_device
from thalweg.core.fingerprint import generators_in
from thalweg.core.notices import warn
from thalweg.core.seeding import RNGState
from thalweg.data.eval_data import Data, EvalData
from thalweg.parallel.context import DistContext
from thalweg.parallel.devices import Devices, moved_to
from thalweg.parallel.launch import launch

Forward = Callable[[Any, Any], Any]


def predict(
    model: nn.Module, data: Data, *, forward: Forward | None = None, devices: Devices = None
) -> Any:
    """Return the model's outputs for all samples, in the data's order and on the CPU.

    The result has the structure of one batch's output, with each tensor joined along its first
    dimension. Where batches differ in another dimension, as padded ones do, there is a list with a
    tensor for each sample. The model runs as in `evaluate`.

    Args:
        data: A DataLoader or a list of batches.
        forward: `forward(model, batch)` returns a batch's outputs. None asks `predict_step`, or
            else the model, which gets the first item of a batch such as (x, y) if it cannot take
            all of it.
        devices: As for `evaluate`.

    Example:
        >>> predict(nn.ReLU(), [torch.tensor([1, -2]), torch.tensor([3])])
        tensor([1, 0, 3])
    """
    models.require_module(model)
    if forward is not None and not callable(forward):
        raise TypeError(f"forward must be a function forward(model, batch), got {forward!r}.")

    def work(ranks: DistContext) -> Any:
        eval_data, call, outputs = EvalData(data, ranks=ranks), forward or _DefaultForward(), []
        eval_data.warn_of_dropped_samples()
        with (
            moved_to(model, ranks.device) as device,
            (rng := RNGState(device, generators_in((model, forward)))).preserved(),
            modes.evaluating(model),
            keeping_buffers(model),
            eval_data.once() as batches,
        ):
            for position, batch in enumerate(batches):
                rng.seed(0, "evaluation", position, *ranks.salt)
                is_padding = isinstance(batch, PaddingBatch)
                output = call(model, to_device(batch.batch if is_padding else batch, device))
                outputs.append([] if is_padding else [cpu_copy(output)])
        if eval_data.divides_itself:
            warn(
                "The data deals its samples out to the ranks itself, so their order is not known. "
                "The outputs are by batch, then by rank: return an id with each, or pass devices=1."
            )
        rounds = zip(*ranks.gather(outputs), strict=True)
        return _joined([output for shares in rounds for share in shares for output in share])

    return launch(devices, work)


class _DefaultForward:
    """Calls the model itself, and learns from the first batch whether it takes the targets too."""

    def __init__(self) -> None:
        self._takes_all: bool | None = None

    def __call__(self, model: nn.Module, batch: Any) -> Any:
        if self._takes_all is False:
            return dispatch.call_model(model, batch[0], "predict")
        try:
            output = dispatch.call_model(model, batch, "predict")
        except (TypeError, AttributeError):
            is_pair = isinstance(batch, list | tuple) and self._takes_all is None
            if not is_pair or dispatch.step_method(model, "predict"):
                raise
            self._takes_all = False
            return self(model, batch)
        self._takes_all = True
        return output


def _joined(outputs: Sequence[Any]) -> Any:
    columns: list[list[Any]] = [[] for _ in outputs]
    for output, column in zip(outputs, columns, strict=True):
        map_leaves(column.append, _plain(output), _is_column)
    if len(set(map(len, columns))) > 1:
        raise ValueError(
            "The outputs of the batches differ in their structure, so they cannot be joined. Have "
            "forward= or predict_step return tensors with a row for each sample, or a dict of such."
        )
    remaining = (_end_to_end(parts) for parts in zip(*columns, strict=True))
    return map_leaves(lambda leaf: next(remaining), _plain(outputs[0]), _is_column)


def _plain(output: Any) -> Any:
    return dict(output) if isinstance(output, Mapping) else output


def _is_column(value: Any) -> bool:
    """Tell a list with an entry for each sample from a tuple or list of several outputs."""
    return is_texts(value) or (isinstance(value, list) and not any(map(torch.is_tensor, value)))


def _end_to_end(parts: Sequence[Any]) -> Any:
    first = parts[0]
    if isinstance(first, Tensor | np.ndarray):
        library: Any = torch if isinstance(first, Tensor) else np
        if first.ndim == 0:
            return library.stack(parts)
        if len({part.shape[1:] for part in parts}) == 1:
            return library.concatenate(parts)
    elif not _is_column(first):
        return None if first is None else list(parts)
    return [sample for part in parts for sample in part]
