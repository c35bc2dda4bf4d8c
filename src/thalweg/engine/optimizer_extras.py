"""State that another package's optimizer keeps outside its moments."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from thalweg.core.batches import clone, tensors

_NUMBERS = (bool, int, float)


class OptimizerExtras:
    """Counts and sums in an optimizer's groups and attributes, as schedule-free ones have.

    Its `state_dict` holds those that differ from the start, so settings are left to the recipe.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = getattr(optimizer, "inner", optimizer)  # of a wrapper such as LARS
        origin = type(self._optimizer).__module__
        self._is_known = origin.startswith(("torch.optim.", "thalweg."))
        self._at_first = [clone(_state_in(table)) for table in self._tables()]

    def state_dict(self) -> dict[int, dict[str, Any]]:
        changed = (
            {k: v for k, v in _state_in(table).items() if k not in first or _differs(v, first[k])}
            for table, first in zip(self._tables(), self._at_first, strict=False)
        )
        return {index: values for index, values in enumerate(changed) if values}

    def load_state_dict(self, state: Mapping[int, Mapping[str, Any]]) -> None:
        for index, (table, first) in enumerate(zip(self._tables(), self._at_first, strict=False)):
            present = _state_in(table)
            for key in present.keys() - first.keys():
                del table[key]
            for key, value in clone(first | dict(state.get(index, {}))).items():
                is_moved = isinstance(value, Tensor) and isinstance(present.get(key), Tensor)
                table[key] = value.to(present[key].device) if is_moved else value

    def strides(self, moments: Any) -> list[tuple[int, ...]]:
        """Return the layout of each tensor in `moments`, unless all are contiguous.

        A file gives tensors back contiguous, and a matrix product's last bits follow the layout.
        """
        own = [] if self._is_known else _dense(moments)
        if all(tensor.is_contiguous() for tensor in own):
            return []
        return [torch.empty_like(tensor, device="meta").stride() for tensor in own]

    def restore_types(self, loaded: Any, saved: Any, strides: Sequence[Sequence[int]]) -> None:
        """Give loaded moments their layouts back, and their dtypes, which torch has cast."""
        pairs = [] if self._is_known else [*zip(_dense(loaded), _dense(saved), strict=False)]
        for place, (tensor, value) in enumerate(pairs):
            layout = strides[place] if strides else tensor.stride()
            is_other = (tensor.dtype, tensor.stride()) != (value.dtype, tuple(layout))
            if is_other and tensor.shape == value.shape:
                own = torch.empty_strided(
                    value.shape, layout, dtype=value.dtype, device=tensor.device
                )
                tensor.data = own.copy_(value)

    def _tables(self) -> list[dict[str, Any]]:
        return [] if self._is_known else [vars(self._optimizer), *self._optimizer.param_groups]


def _dense(moments: Any) -> list[Tensor]:
    return [tensor for tensor in tensors(moments) if tensor.layout is torch.strided]


def _state_in(table: Mapping[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in table.items() if k != "lr" and isinstance(v, (*_NUMBERS, Tensor))}


def _differs(value: Any, first: Any) -> bool:
    return isinstance(value, Tensor) or isinstance(first, Tensor) or value != first
