"""Settings that cannot go together, since one of them would be ignored or would go wrong."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from thalweg.engine.boost.settings import Boost
from thalweg.optim.catalogue import Factory, has_decay, name_of, needs_closure
from thalweg.optim.layerwise import LARS, Fromage, Lamb
from thalweg.optim.noisy import DPSGD

_OF_THE_OPTIMIZER = (
    "optimizer",
    "lr",
    "weight_decay",
    "optimizer_args",
    "schedule",
    "no_decay",
    "groups",
)
_SCALER = "a loss scaler, which float16 brings"


def check_combinations(
    settings: Mapping[str, Any], factory: Factory, boost: Boost, scaler: str
) -> None:
    """Raise if a recipe asks for things that exclude each other.

    Args:
        settings: The recipe's fields that are not at their default.
        factory: Its optimizer's class or function.
    """
    given = set(settings)
    given |= {name for name in ("less_bn", "grad_freeze", "adasum") if getattr(boost, name)}
    if scaler != "none":
        given.add(_SCALER)

    def refuse(subject: str, others: Iterable[str], reason: str) -> None:
        if clashes := [name for name in others if name in given]:
            raise ValueError(f"{subject} cannot be combined with {clashes[0]}: {reason}.")

    for name in ("lr", "weight_decay"):
        if name in settings.get("optimizer_args", ()):
            raise ValueError(f"Give {name} as Recipe({name}=...), not in optimizer_args.")
    if "decay_groups" in settings:
        refuse("decay_groups=False", ["no_decay"], "it adds to them, so it needs decay_groups=True")
    if callable(settings.get("schedule")):
        refuse(
            "A schedule that is a function", ["lr", "schedule_args"], "it returns the rate itself"
        )
    if settings.get("lr") == 0 and any(re.fullmatch(r"groups\.\d+\.lr", name) for name in given):
        raise ValueError(
            "lr=0 leaves no schedule for the groups' rates to follow. Freeze the other parameters, "
            'or end the groups with Group("*", lr=0).'
        )
    if "groups" in given:
        check_beside_others(factory, "groups")
    if not has_decay(factory):
        refuse(name_of(factory), ["weight_decay", "no_decay"], "it has no weight decay")

    reworking = ["clip", "lars", "less_bn", "grad_freeze", "adasum", _SCALER]
    if boost.dim_reduce:
        refuse("dim_reduce", [*_OF_THE_OPTIMIZER, "clip", "lars"], "it replaces the optimizer")
    elif factory is DPSGD:
        refuse("dpsgd", ["activation_checkpointing"], "torch.func cannot recompute")
        refuse("dpsgd", reworking, "it clips each example's true gradient itself")
    elif needs_closure(factory):
        refuse(name_of(factory), reworking, "it evaluates the true gradient itself")
    elif factory is torch.optim.SparseAdam:
        refuse("SparseAdam", ["lars", "less_bn"], "they would make its gradients dense")
    elif factory in (LARS, Lamb, Fromage):
        refuse(name_of(factory), ["lars"], "it sets the length of each layer's step itself")


def check_beside_others(factory: Factory, setting: str) -> None:
    """Refuse an optimizer that must be the only one, where `setting` needs several."""
    if factory is DPSGD or needs_closure(factory):
        raise ValueError(
            f"{name_of(factory)} cannot be combined with {setting}: it works on the gradient of "
            "all parameters at once. Choose another optimizer."
        )


def check_with_several_losses(factory: Factory, boost: Boost, scaler: str) -> None:
    """Refuse the settings that count on one gradient for each step."""
    check_beside_others(factory, "a dict of losses")
    asked = {name: getattr(boost, name) for name in ("dim_reduce", "grad_freeze", "adasum")}
    for name, is_on in (asked | {"The group scaler": scaler == "group"}).items():
        if is_on:
            raise ValueError(
                f"{name} cannot be combined with a dict of losses: it needs one gradient for each "
                "step. Leave it out, or add the losses up in one function."
            )
