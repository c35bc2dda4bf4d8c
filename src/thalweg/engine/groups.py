"""Parameter groups: other settings for the parameters whose names match."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from thalweg.core import models
from thalweg.core.checks import check_int, check_nonnegative
from thalweg.core.notices import logger
from thalweg.core.settings import NO_ARGUMENTS, Arguments, Settings
from thalweg.optim.catalogue import Factory, checked_optimizer
from thalweg.optim.patterns import checked_patterns, matching


@dataclass(frozen=True, init=False)
class Group(Settings):
    """Settings for some of a model's parameters. What it leaves out follows the recipe.

    Args:
        patterns: Shell patterns for whole names, such as "head.*". The first group to match wins.
        lr: Its rate at the schedule's peak. It follows the schedule in proportion.
        optimizer: As for `Recipe`. Another one does not get the recipe's `optimizer_args`.
        weight_decay: What the recipe exempts from decay stays so, unless that is the whole group.
        optimizer_args: Added to the recipe's.
        start: It is frozen for this many steps.

    Example:
        >>> Group("body.*", "stem.*", lr=1e-5, start=100).name
        'body.*,stem.*'
    """

    patterns: Sequence[str]
    lr: float | None = None
    optimizer: str | type[Optimizer] | Factory | None = None
    weight_decay: float | None = None
    optimizer_args: Mapping[str, Any] = NO_ARGUMENTS
    start: int = 0

    def __init__(
        self,
        *patterns: str,
        lr: float | None = None,
        optimizer: str | type[Optimizer] | Factory | None = None,
        weight_decay: float | None = None,
        optimizer_args: Mapping[str, Any] | None = None,
        start: int = 0,
    ) -> None:
        if not patterns:
            raise TypeError('A Group needs a pattern of names, as in Group("head.*", lr=1e-3).')
        if optimizer is not None:
            optimizer, optimizer_args = checked_optimizer(optimizer, optimizer_args)
        numbers = {"lr": lr, "weight_decay": weight_decay}
        arguments = Arguments("optimizer_args", optimizer_args)
        for name in numbers.keys() & arguments.keys():
            raise ValueError(f"Give {name} as Group({name}=...), not in optimizer_args.")
        self._set(
            **{n: v if v is None else check_nonnegative(n, v) for n, v in numbers.items()},
            patterns=checked_patterns("A Group", patterns),
            optimizer=optimizer,
            optimizer_args=arguments,
            start=check_int("start", start, least=0),
        )

    @property
    def name(self) -> str:
        """The patterns, joined by commas. Its rate is logged as `lr/<name>`."""
        return ",".join(self.patterns)


def checked_groups(groups: object) -> tuple[Group, ...]:
    """Return a recipe's groups as a tuple."""
    listed = [groups] if isinstance(groups, Group) else groups
    if not isinstance(listed, list | tuple) or not all(type(one) is Group for one in listed):
        raise TypeError(
            f'groups must be a list, as in groups=[tw.Group("head.*", lr=1e-3)], got {groups!r}.'
        )
    return tuple(listed)


def assign(model: nn.Module, groups: Sequence[Group]) -> dict[Tensor, Group]:
    """Return the group of each parameter that has one. A tied one matches by any of its names."""
    named, assigned = models.every_name_of(model), dict[Tensor, Group]()
    for group in groups:
        for parameter in matching(named, group.patterns, "Group", "parameter"):
            assigned.setdefault(parameter, group)
    return assigned


def check_groups(model: nn.Module, groups: Sequence[Group]) -> None:
    """Refuse groups that leave nothing to train, and name those that have no effect."""
    assigned = assign(model, groups)
    for group in groups:
        own = [parameter for parameter, its in assigned.items() if its is group]
        if not own:
            logger.warning(
                f"Group({group.name!r}) has no effect: earlier groups take all it matches."
            )
        elif not any(parameter.requires_grad for parameter in own):
            problem = f"All that Group({group.name!r}) matches has requires_grad=False"
            if group.start:
                raise ValueError(
                    f"{problem}, so start={group.start} has nothing to unfreeze. Leave those "
                    "parameters trainable: the group freezes them until then."
                )
            logger.warning(f"{problem}, so it has no effect unless your code unfreezes that.")
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if first := min(assigned[p].start if p in assigned else 0 for p in trainable):
        raise ValueError(
            f"Every trainable parameter is in a Group with start={first} or later, so the first "
            "steps would train nothing. Leave some out of those groups, such as the head."
        )
