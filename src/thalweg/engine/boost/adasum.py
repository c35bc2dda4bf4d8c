"""Adasum (Maleki et al., 2021): nodes step on their own, and their steps are merged.

Parallel steps are averaged, orthogonal ones are added, and the rest falls in between.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
import torch.distributed as dist
from torch import Tensor

from thalweg.core.notices import warn
from thalweg.core.torch_compat import foreach
from thalweg.parallel.context import DistContext

_TINY = 1e-12


class Nodes:
    """Groups of consecutive ranks, each of which averages its gradients.

    Attributes:
        own: The ranks of this rank's node.
        group: Their process group.
    """

    def __init__(self, count: int, ranks: DistContext) -> None:
        self._ranks = ranks
        edges = [node * ranks.size // count for node in range(count + 1)]
        self._heads = edges[:-1]
        for start, stop in pairwise(edges):
            group = dist.new_group(list(range(start, stop)))  # every rank has to make each
            if start <= ranks.rank < stop:
                self.own, self.group = range(start, stop), group

    def step(self, weights: Sequence[Tensor], update: Callable[[], object]) -> None:
        """Let `update` move the weights, then put the merged step of all nodes in its place."""
        before = [weight.detach().clone() for weight in weights]
        update()
        steps = foreach.sub(before, [weight.detach() for weight in weights])
        self._merge_into_first(steps)
        self._ranks.copy_from_rank_zero(steps)
        for weight, old, step in zip(weights, before, steps, strict=True):
            torch.sub(old, step, out=weight.detach())

    def _merge_into_first(self, steps: Sequence[Tensor]) -> None:
        """Merge neighbours, then neighbouring pairs, and so on."""
        heads = self._heads
        while len(heads) > 1:
            for left, right in zip(heads[::2], heads[1::2], strict=True):
                for step in steps:
                    if self._ranks.rank == right:
                        dist.send(step.contiguous(), left)
                    elif self._ranks.rank == left:
                        dist.recv(other := step.new_empty(step.shape), right)
                        step.copy_(merged(step, other))
            heads = heads[::2]


def nodes_for(count: int, ranks: DistContext) -> Nodes | None:
    """Return that many nodes, or None if Adasum is off or cannot apply."""
    if count and (count == 1 or count.bit_count() > 1 or count > ranks.size):
        warn(
            f"Adasum needs 2, 4, 8 or more nodes of at least one rank each, and was asked for "
            f"{count} on {ranks.size} rank{'s' * (ranks.size > 1)}, so gradients are averaged."
        )
        return None
    return Nodes(count, ranks) if count else None


def merged(first: Tensor, second: Tensor) -> Tensor:
    """Return the sum of two steps, less half of each one's projection on the other.

    Example:
        >>> across, up = torch.eye(2)
        >>> merged(across, up), merged(across, across)
        (tensor([1., 1.]), tensor([1., 0.]))
    """
    if first.numel() == 1:
        return (first + second) / 2
    a, b = (
        step.flatten().to(torch.promote_types(step.dtype, torch.float64))
        for step in (first, second)
    )
    ab, aa, bb = (torch.vdot(x, y).real + _TINY for x, y in ((a, b), (a, a), (b, b)))
    return ((1 - ab / (2 * aa)) * a + (1 - ab / (2 * bb)) * b).view(first.shape).to(first.dtype)
