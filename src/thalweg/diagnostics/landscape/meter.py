"""Readings of the loss, shared among ranks and never taken twice.

The first rank decides what to measure, and the others serve it. So they cannot disagree.
"""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from thalweg.diagnostics.landscape.gauge import Gauge, Request
from thalweg.diagnostics.landscape.journal import Journal
from thalweg.diagnostics.landscape.readings import (
    Floats,
    Reading,
    Readings,
    columns,
    relative_error,
)
from thalweg.parallel.context import DistContext

_PRECISION_CHECKS = 9
_MOST_OUTPUTS = 1000  # points whose outputs are kept


class Meter:
    """The first rank's view of all the gauges.

    Args:
        show: Takes the number of readings so far.
    """

    def __init__(
        self,
        gauge: Gauge,
        ranks: DistContext,
        journal: Journal,
        precision: str,
        show: Callable[[int], None],
    ) -> None:
        self.gauge, self._ranks, self._journal = gauge, ranks, journal
        self._precision, self._show = precision, show
        self._asked: set[str] = set()

    def at(self, points: Floats, precision: str | None = None) -> Readings:
        """Measure at points of shape (n, directions)."""
        readings = self._read(_requests(points, precision or self._precision))
        return columns([reading.values for reading in readings])

    @property
    def affordable(self) -> int:
        return self.gauge.affordable

    @property
    def is_flat(self) -> bool:
        """Whether every reading so far has the same finite loss."""
        losses = [reading.values["loss"] for reading in self._journal.readings.values()]
        return len(set(losses)) == 1 and bool(np.isfinite(losses[0]))

    def outputs_at(self, points: Floats) -> Tensor | None:
        """Return the model's outputs at measured points, if all have them."""
        rows = [reading.outputs for reading in self._read(_requests(points, self._precision))]
        present = [row for row in rows if row is not None]
        return torch.from_numpy(np.stack(present)) if len(present) == len(rows) else None

    def finish(self, outputs: Tensor, *, metrics: bool) -> Readings | None:
        """Return the loss and the metrics that rows of such outputs would give."""
        rows = self.gauge.finish(outputs, metrics=metrics)
        return None if rows is None else columns(rows)

    def of(self, waypoints: Iterable[int]) -> Readings:
        """Measure at waypoints, with their own buffers. They come before any point."""
        readings = self._read([Request(self._precision, number) for number in waypoints])
        return columns([reading.values for reading in readings])

    def precision_error(self, points: Floats) -> float | None:
        """Measure some of these points in full precision too, and return the largest error."""
        if self._precision == "fp32":
            return None
        some = points[np.linspace(0, len(points) - 1, _PRECISION_CHECKS).astype(int)]
        low, full = self.at(some)["loss"], self.at(some, "fp32")["loss"]
        return float(relative_error(low, full)[np.isfinite(full)].max(initial=0))

    def dismiss(self) -> None:
        """Let the other ranks' `serve` return."""
        self._ranks.broadcast(None)

    def _read(self, requests: Sequence[Request]) -> list[Reading]:
        keys, known = [f"{r.precision} {r.place}" for r in requests], self._journal.readings
        wanted = [
            pair for pair in dict(zip(keys, requests, strict=True)).items() if pair[0] not in known
        ]
        self._asked |= known.keys() & keys
        # The ranks meet, and wait for their devices, once for each round.
        size = self._ranks.size * (self.gauge.portion(wanted[0][1]) if wanted else 1)
        for start in range(0, len(wanted), size):
            batch = dict(wanted[start : start + size])
            readings = _together(self.gauge, self._ranks, self._ranks.broadcast([*batch.values()]))
            if len(known) >= _MOST_OUTPUTS:
                readings = [Reading(reading.values) for reading in readings]
            self._journal.add(dict(zip(batch, readings, strict=True)))
            self._asked |= batch.keys()
            self._show(len(self._asked))
        return [known[key] for key in keys]


def serve(gauge: Gauge, ranks: DistContext) -> None:
    """Take this rank's share of what the first asks for, until it is done."""
    while (requests := ranks.broadcast(None)) is not None:
        _together(gauge, ranks, requests)


def _together(gauge: Gauge, ranks: DistContext, requests: Sequence[Request]) -> list[Reading]:
    shares = ranks.gather(gauge.read(requests[ranks.rank :: ranks.size]))
    return [shares[index % ranks.size][index // ranks.size] for index in range(len(requests))]


def _requests(points: Floats, precision: str) -> list[Request]:
    return [Request(precision, tuple(point)) for point in (points + 0.0).tolist()]  # -0.0 is 0.0
