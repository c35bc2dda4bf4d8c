"""A model's outputs, such as its logits, which are smoother across a plane than its loss is.

Interpolating them, and computing the loss from the result, needs about half as many points.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from thalweg.diagnostics.landscape.eager_loss import EagerLoss
from thalweg.diagnostics.landscape.point_results import Metrics, columns, weighted_means
from thalweg.diagnostics.landscape.traced import reuse, rewrites
from thalweg.diagnostics.landscape.traced.program import (
    Node,
    Program,
    TraceError,
    flat,
    in_order,
    mapped,
    rewrite,
)

_MOST_NUMBERS = 2**16  # that are kept for each point
# Outputs are taken through the loss at as many points as cost about ten measurements.
_COST = 15
_FEWEST_POINTS = 250
_BARE = ("loss", "weight")  # the scalars that are not metrics


class LossHead:
    """The part of a program that follows the last calls that use weights: outputs to loss.

    Attributes:
        nodes: The model's outputs, which are this part's inputs.
    """

    def __init__(self, scalars: Sequence[Any], names: list[list[str]], eager: EagerLoss) -> None:
        self._pack, self._device = eager.pack, eager.device
        everything = in_order(scalars)
        self._products = sum(map(reuse.products, everything))
        weighted = (n for n in everything if reuse.fan_in(n) or any(not s.op for s in n.sources))
        before = set(in_order(weighted))
        used = [*(s for node in everything if node not in before for s in node.sources), *scalars]
        self.nodes = [*dict.fromkeys(n for n in used if isinstance(n, Node) and n in before)]
        inputs = {
            n: replace(n.with_op(None), name=str(index)) for index, n in enumerate(self.nodes)
        }
        rest = rewrite(scalars, lambda node, copy: inputs.get(node, copy))
        rest = rewrites.for_vmap(rest)
        bare = [x for x, name in zip(rest, flat(names), strict=True) if name in _BARE]
        self._rests = {
            True: (names, Program(rest)),
            False: ([[n for n in batch if n in _BARE] for batch in names], Program(bare)),
        }
        self._sizes = [0 if node.shape is None else node.shape.numel() for node in self.nodes]

    @property
    def cheap_points(self) -> int:
        """How many points' outputs are cheap to take through the loss. 0 if too few to help."""
        floats = all(node.dtype in (torch.float32, torch.float64) for node in self.nodes)
        if not floats or not 0 < (numbers := sum(self._sizes)) <= _MOST_NUMBERS:
            return 0
        points: int = self._products // (_COST * numbers)
        return points if points >= _FEWEST_POINTS else 0

    def finish(self, rows: Tensor, *, metrics: bool) -> Metrics:
        """Return the loss, and the metrics if asked, for each row of flattened outputs."""
        names, rest = self._rests[metrics]
        rows = rows.to(self._device)
        pieces = zip(rows.split(self._sizes, dim=1), self.nodes, strict=True)
        outputs = [p.to(n.dtype).reshape(len(rows), *n.shape or ()) for p, n in pieces]
        inputs = [outputs[int(name)] for name in rest.names]
        try:
            packed = mapped(lambda _, *row: self._pack(rest(*row)), 0, rows, *inputs)
        except TraceError:  # some call has no batched form, so such a prediction is never chosen
            return {"loss": np.full(len(rows), np.nan)}
        return columns([weighted_means(names, numbers) for numbers in packed.tolist()])
