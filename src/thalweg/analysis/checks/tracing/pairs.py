"""An input and a target side by side, to see whether one holds the other."""

import math
from functools import cached_property

import torch
from torch import Tensor

from thalweg.analysis.checks.tracing.influence import Influence
from thalweg.analysis.checks.tracing.predictions import Prediction

_FEWEST = 8  # entries that must agree
_AGREEMENT = 0.98  # a denoising task leaves fewer of its tokens as they are
_SURPRISE = 14  # bits by which an agreement must exceed chance


class Pair:
    """One input and one target, as tables with a row for each sample.

    Attributes:
        inputs: NaN where an entry is not given to the model.
        targets: NaN where an entry is not scored.
        columns: The columns of `targets` that are scored.
    """

    def __init__(self, influence: Influence, prediction: Prediction, index: int) -> None:
        self.influence, self.prediction, self._index = influence, prediction, index
        self.input, positions = influence.inputs[index], influence.positions
        self._columns = positions.columns(scored := prediction.scored)
        is_scored = positions.mask(scored)
        self.targets = positions.rows(positions.place(scored)).where(is_scored, math.nan)
        self.columns: list[int] = is_scored.any(0).nonzero().flatten().tolist()
        numbers, tokens = self.input.numbers, self.input.tokens
        self.has_tokens = tokens is not None and tokens.dtype != torch.uint8
        self.inputs = (
            positions.rows(positions.place(numbers))
            if tokens is None
            else positions.table(numbers, tokens)
        )

    @property
    def is_telling(self) -> bool:
        """Whether there are enough targets to tell a copy of them from chance."""
        known = self.targets if self.has_tokens else self.targets[:, self.columns[0]]
        return int((~known.isnan()).sum()) >= _FEWEST

    def influence_on(self, column: int | None) -> Tensor:
        """Return how much each input moves the outputs for a column of targets, or for all."""
        chosen = self._columns >= 0 if column is None else self._columns == column
        sizes = self.influence.on_inputs(self.prediction.scores, chosen)[self._index]
        return self.influence.positions.table(self.input.numbers, sizes, empty=0)

    def is_seen(self, column: int, source: int) -> bool:
        """Tell whether a column of inputs moves the outputs for a column of targets."""
        is_scored = ~self.targets[:, column].isnan()
        return bool(self.influence_on(column)[is_scored, source].any())

    @cached_property
    def offset(self) -> int | None:
        """How many positions later each target token stands among the inputs, if it does."""
        inputs, targets = self.inputs, self.targets
        slack, found = max(inputs.shape[1] - targets.shape[1], 0), []
        for offset in {0, 1, 2, slack, slack + 1}:
            width = max(min(inputs.shape[1] - offset, targets.shape[1]), 0)
            own, wanted = inputs[:, offset : offset + width], targets[:, :width]
            known = ~(own.isnan() | wanted.isnan())
            if (
                _bits(wanted[known]) > _SURPRISE
                and (own == wanted)[known].double().mean() > _AGREEMENT
            ):
                found.append(offset)
        return found[0] if len(found) == 1 else None

    def source_of(self, column: int) -> int | None:
        """Return a column of inputs that is this one of the targets, perhaps standardised."""
        rows = ~self.targets[:, column].isnan()
        target, inputs = self.targets[rows, column], self.inputs[rows]
        if len(target) < _FEWEST or _bits(target) < math.log2(inputs.shape[1]) + _SURPRISE:
            return None
        if len(equal := (inputs == target[:, None]).all(0).nonzero()):
            return int(equal[0])
        centred, wanted = inputs - inputs.mean(0), target - target.mean()
        correlations = wanted @ centred / (wanted.norm() * centred.norm(dim=0))
        if len(alike := (correlations.abs() > 1 - 1e-10).nonzero()) != 1:
            return None
        # A synthetic task multiplies by a round number, which a standard deviation is not.
        factor = float(wanted.norm() / centred[:, alike[0]].norm())
        return None if math.isclose(factor, float(f"{factor:.2g}"), rel_tol=1e-5) else int(alike[0])


def pairs_in(influence: Influence) -> list[Pair]:
    """Return each input with each target that is scored."""
    predictions = [one for one in influence.predictions if one.scored.any()]
    return [Pair(influence, one, at) for one in predictions for at in range(len(influence.inputs))]


def _bits(values: Tensor) -> float:
    """Return the information in some values, if they were drawn independently."""
    counts = values.unique(return_counts=True)[1].double()
    return float(-(counts * (counts / len(values)).log2()).sum())
