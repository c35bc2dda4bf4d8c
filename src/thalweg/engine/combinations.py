"""Settings that cannot go together, since one of them would be ignored or would go wrong."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from thalweg.engine.boost.settings import Boost
from thalweg.optim.catalogue import Factory, has_decay, needs_closure
from thalweg.optim.layerwise import LARS, Fromage, Lamb
from thalweg.optim.noisy import DPSGD

_OF_THE_OPTIMIZER = ("optimizer", "lr", "weight_decay", "optimizer_args", "schedule", "no_decay")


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
        given.add("a loss scaler, which float16 brings")

    def refuse(subject: str, others: Iterable[str], reason: str) -> None:
        if clashes := [name for name in others if name in given]:
            raise ValueError(f"{subject} cannot be combined with {clashes[0]}: {reason}.")

    for name in ("lr", "weight_decay"):
        if name in settings.get("optimizer_args", ()):
            raise ValueError(f"Give {name} as Recipe({name}=...), not in optimizer_args.")
    if "decay_groups" in settings:
        refuse("decay_groups=False", ["no_decay"], "it adds to them, so it needs decay_groups=True")
    if callable(settings.get("schedule")):
        refuse("A schedule that is a function", ["lr"], "it returns the rate itself")
    if not has_decay(factory):
        refuse(factory.__name__, ["weight_decay", "no_decay"], "it has no weight decay")

    reworking = ["clip", "lars", "less_bn", "grad_freeze", "adasum"]
    scaling = ["a loss scaler, which float16 brings"]
    if boost.dim_reduce:
        refuse("dim_reduce", [*_OF_THE_OPTIMIZER, "clip", "lars"], "it replaces the optimizer")
    elif factory is DPSGD:
        refuse("dpsgd", [*reworking, *scaling], "it clips each example's true gradient itself")
    elif needs_closure(factory):
        refuse(factory.__name__, [*reworking, *scaling], "it evaluates the true gradient itself")
    elif factory is torch.optim.SparseAdam:
        refuse("SparseAdam", ["lars", "less_bn"], "they would make its gradients dense")
    elif factory in (LARS, Lamb, Fromage):
        refuse(factory.__name__, ["lars"], "it sets the length of each layer's step itself")
