"""Gradient freezing: on some updates, the first layers get no gradient."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, cycle, islice

from torch import Tensor, nn

from thalweg.core import models
from thalweg.core.checks import check_fraction, check_int, known_name
from thalweg.core.notices import warn
from thalweg.core.patching import requiring_grad
from thalweg.core.settings import Settings
from thalweg.core.torch_compat import BatchNorm

_BLOCK_TENSORS = 3


@dataclass(frozen=True, kw_only=True)
class Freeze(Settings):
    """Plans that freeze more and more of the model, and how often each is used.

    Args:
        plans: Plan 0 freezes nothing; plan i freezes the first i · ⌊blocks / plans⌋ blocks.
        p: The share of updates that use plan 0.
        order: "interval" draws the other plans, the milder more often. "continuous" takes a
            stretch of plan 0 and then each of the others.
        period: The order repeats after this many updates.
    """

    plans: int = 10
    p: float = 0.7
    order: str = "interval"
    period: int = 65536

    def __post_init__(self) -> None:
        self._set(
            plans=check_int("plans", self.plans, least=1),
            p=check_fraction("p", self.p),
            order=known_name("order", self.order, ("interval", "continuous")),
            period=check_int("period", self.period, least=1),
        )


class Freezer:
    """Freezes the blocks that an update's plan leaves out. The plans share one optimizer.

    Attributes:
        blocks: The trainable parameters, cut into runs of at least three tensors.
        order: The plan of each update of a period.

    Example:
        >>> model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(4)))
        >>> freezer = Freezer(model, Freeze(plans=2, p=0.5, order="continuous"))
        >>> with freezer.frozen(update=1):
        ...     [layer.weight.requires_grad for layer in model]
        [False, False, True, True]
    """

    def __init__(self, model: nn.Module, freeze: Freeze | None = None, *, seed: int = 0) -> None:
        freeze = freeze or Freeze()
        self.blocks = _blocks(model)
        self.order = list(islice(_order(freeze, seed), freeze.period))
        self._stride = len(self.blocks) // freeze.plans
        if not self._stride:
            blocks = len(self.blocks)
            warn(
                f"Gradient freezing freezes nothing: the model has {blocks} blocks, fewer than the "
                f"{freeze.plans} plans. Use Freeze(plans={blocks}) or fewer."
            )

    @contextmanager
    def frozen(self, update: int) -> Iterator[None]:
        """Enclose the forward and backward pass. Gradients must be cleared to None, not to 0."""
        plan = self.order[update % len(self.order)]
        with requiring_grad(chain(*self.blocks[: plan * self._stride]), False):
            yield


def _blocks(model: nn.Module) -> list[list[Tensor]]:
    norms = models.parameters_in(model, BatchNorm)
    blocks: list[list[Tensor]] = []
    for name, parameter in models.parameters_of(model).items():
        if not parameter.requires_grad:
            continue
        opens = parameter not in norms and not models.is_bias(name)
        if not blocks or (opens and len(blocks[-1]) >= _BLOCK_TENSORS):
            blocks.append([])
        blocks[-1].append(parameter)
    return blocks


def _order(freeze: Freeze, seed: int) -> Iterator[int]:
    others = range(1, freeze.plans)
    if not others:
        yield from cycle([0])
    if freeze.order == "continuous":
        yield from cycle([*[0] * round(freeze.p * len(others) / (1 - freeze.p)), *others])
    draws, weights = random.Random(seed), [freeze.plans - plan for plan in others]
    updates = frozen = 0
    while True:
        # Rounded, since 1 - 0.7 is a hair above 0.3.
        behind = frozen < round(updates * (1 - freeze.p), 9)
        yield draws.choices(others, weights)[0] if behind else 0
        updates, frozen = updates + 1, frozen + behind
