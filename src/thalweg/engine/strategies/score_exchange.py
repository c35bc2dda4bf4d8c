"""Giving every rank the scores of all, as one row of numbers from each."""

from array import array
from collections.abc import Iterator, Sequence
from itertools import chain, islice

import torch

from thalweg.core.scores import HostCopy, HostScore, Score
from thalweg.parallel.context import DistContext

_UNKNOWN = -1


class ScoreExchange:
    """Gathers scores. The metrics' names are sent only when new. All ranks call it together."""

    def __init__(self, ranks: DistContext) -> None:
        self._ranks = ranks
        self._names: list[tuple[str, ...]] = []  # the same on all ranks

    def gather(
        self, scores: Sequence[Score], most: int, extra: Sequence[float] = ()
    ) -> tuple[list[Score], list[Sequence[float]]]:
        """Return all ranks' scores as one list, and each rank's `extra` numbers.

        Args:
            most: No rank has more scores than this.
        """
        own = HostCopy(scores).scores()
        length = len(extra) + 1 + most * (2 + max(map(len, self._names), default=0))
        row = [*extra, *self._encoded(own)]
        rows = self._ranks.gather_numbers(array("d", row + [0] * (length - len(row))))
        if any(row[len(extra)] == _UNKNOWN for row in rows):
            everyone = self._ranks.gather(own)
            names = (tuple(values) for values, _ in chain(*everyone))
            self._names = [*dict.fromkeys([*self._names, *names])]
        else:
            everyone = [[*self._decoded(iter(row[len(extra) :]))] for row in rows]
        return [_as_score(*one) for one in chain(*everyone)], [row[: len(extra)] for row in rows]

    def _encoded(self, scores: list[HostScore]) -> list[float]:
        numbers: list[float] = [len(scores)]
        for values, weight in scores:
            if tuple(values) not in self._names:
                return [_UNKNOWN]
            numbers += self._names.index(tuple(values)), weight, *values.values()
        return numbers

    def _decoded(self, numbers: Iterator[float]) -> Iterator[HostScore]:
        for _ in range(int(next(numbers))):
            names, weight = self._names[int(next(numbers))], next(numbers)
            yield dict(zip(names, islice(numbers, len(names)), strict=True)), weight


def _as_score(values: dict[str, float], weight: float) -> Score:
    return Score({n: torch.tensor(v, dtype=torch.float64) for n, v in values.items()}, weight)
