"""Settings that cannot go together, since one of them would be ignored or would go wrong."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

import torch

from thalweg.core.settings import fields_of
from thalweg.engine import build
from thalweg.optim.catalogue import factory_of
from thalweg.optim.layerwise import LARS, Fromage, Lamb
from thalweg.optim.noisy import DPSGD

if TYPE_CHECKING:
    from thalweg.engine.recipe import Recipe

_OF_THE_OPTIMIZER = ("optimizer", "lr", "weight_decay", "optimizer_args", "schedule", "no_decay")


def check_combinations(recipe: Recipe) -> None:
    """Raise if the recipe asks for things that exclude each other."""
    boost, factory = build.boost_of(recipe), factory_of(recipe.optimizer)
    given = set(fields_of(recipe, defaults=False))
    given |= {name for name in ("less_bn", "grad_freeze", "adasum") if getattr(boost, name)}
    if build.scaler_name(recipe) != "none":
        given.add("a loss scaler, which float16 brings")

    def refuse(subject: str, others: Iterable[str], reason: str) -> None:
        if clashes := [name for name in others if name in given]:
            raise ValueError(f"{subject} cannot be combined with {clashes[0]}: {reason}.")

    for name in ("lr", "weight_decay"):
        if name in recipe.optimizer_args:
            raise ValueError(f"Give {name} as Recipe({name}=...), not in optimizer_args.")
    if not recipe.decay_groups:
        refuse("decay_groups=False", ["no_decay"], "it adds to them, so it needs decay_groups=True")
    if callable(recipe.schedule):
        refuse("A schedule that is a function", ["lr"], "it returns the rate itself")
    if not build.has_decay(recipe):
        refuse(factory.__name__, ["weight_decay", "no_decay"], "it has no weight decay")

    reworking = ["clip", "lars", "less_bn", "grad_freeze", "adasum"]
    scaling = ["a loss scaler, which float16 brings"]
    if boost.dim_reduce:
        refuse("dim_reduce", [*_OF_THE_OPTIMIZER, "clip", "lars"], "it replaces the optimizer")
    elif factory is DPSGD:
        refuse("dpsgd", [*reworking, *scaling], "it clips each example's true gradient itself")
    elif build.needs_closure(factory):
        refuse(factory.__name__, [*reworking, *scaling], "it evaluates the true gradient itself")
    elif factory is torch.optim.SparseAdam:
        refuse("SparseAdam", ["lars", "less_bn"], "they would make its gradients dense")
    elif factory in (LARS, Lamb, Fromage):
        refuse(factory.__name__, ["lars"], "it sets the length of each layer's step itself")
