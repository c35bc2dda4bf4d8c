"""Building the parts of an engine from a recipe."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.optim import Optimizer

from thalweg.core.checks import check_nonnegative, known_arguments, takes
from thalweg.core.registry import Registry
from thalweg.engine.amp.group_scaler import GroupScaler, initial_scales
from thalweg.engine.amp.precision import low_dtype
from thalweg.engine.amp.scalers import DynamicScaler, Scaler, StaticScaler
from thalweg.engine.boost.dim_reduce import DimReduceOptimizer
from thalweg.engine.boost.less_bn import LessBN, less_bn
from thalweg.engine.boost.settings import Boost
from thalweg.engine.boost.wrappers import Centralized, Lars, LarsWrapper
from thalweg.optim import catalogue
from thalweg.optim.decay import decay_groups
from thalweg.optim.schedules import SCHEDULES, Schedule, constant

if TYPE_CHECKING:
    from thalweg.engine.recipe import Recipe

SCALERS: Registry[Callable[..., Scaler]] = Registry(
    "loss scaler",
    {"none": Scaler, "static": StaticScaler, "dynamic": DynamicScaler, "group": GroupScaler},
)

_AUTOCAST_SCALE = 2.0**16


def register_scaler(name: str, factory: Callable[..., Scaler]) -> None:
    """Make a `Scaler` available to `Recipe` by name.

    Args:
        factory: Takes the recipe's `scaler_args`, and the model if it has an argument `model`.
    """
    SCALERS.register(name, factory)


def prepare_model(model: nn.Module, recipe: Recipe) -> None:
    """Check that the model can be trained, and apply what the recipe changes in it."""
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise ValueError(
            f"{type(model).__name__} has no parameter with requires_grad=True, so there is nothing "
            "to train. Layers kept in a plain list need an nn.ModuleList."
        )
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise ValueError("The model has lazy layers. Run one batch through it first.")
    boost = boost_of(recipe)
    if isinstance(boost.less_bn, LessBN):
        less_bn(model, normalized_head=boost.less_bn.normalized_head)


def optimizer_for(model: nn.Module, recipe: Recipe) -> Optimizer:
    """Build the optimizer, with its decay groups and its wrappers."""
    boost = boost_of(recipe)
    if boost.dim_reduce:
        return DimReduceOptimizer(model, boost.dim_reduce)
    params: list[Any] = [p for p in model.parameters() if p.requires_grad]
    if recipe.decay_groups and has_decay(recipe):
        params = decay_groups(model, no_decay=recipe.no_decay)
    optimizer = _plain_optimizer(params, recipe)
    if isinstance(boost.less_bn, LessBN) and boost.less_bn.centralize:
        optimizer = Centralized(optimizer, model)
    if isinstance(recipe.lars, Lars):
        optimizer = LarsWrapper(optimizer, model, recipe.lars)
    return optimizer


def schedule_for(recipe: Recipe, steps: int | None) -> Schedule:
    """Build the schedule of a run of this many steps, if that is known."""
    if dim_reduce := boost_of(recipe).dim_reduce:
        return constant(dim_reduce.alpha)
    if callable(recipe.schedule):
        return recipe.schedule
    factory = SCHEDULES[recipe.schedule]
    if not takes(factory, "updates"):
        return factory(recipe.lr)
    if steps is None:
        raise ValueError(
            f"schedule={recipe.schedule!r} needs the run's length, and epochs={recipe.epochs} does "
            "not give it without the length of the data. Use Recipe(steps=...)."
        )
    return factory(recipe.lr, updates=steps)


def scaler_for(model: nn.Module | None, recipe: Recipe) -> Scaler:
    """Build the loss scaler."""
    name, args = scaler_name(recipe), dict(recipe.scaler_args)
    if name == "dynamic" and recipe.precision == "fp16":
        args.setdefault("scale", _AUTOCAST_SCALE)
    if takes(SCALERS[name], "model"):
        args["model"] = model
    scaler = SCALERS[name](**args)
    if not isinstance(scaler, Scaler):
        raise TypeError(f"The loss scaler {name!r} must be a tw.amp.Scaler, got {scaler!r}.")
    return scaler


def check_arguments(recipe: Recipe) -> None:
    """Build what needs no model, since each part knows the ranges of its own arguments best."""
    _plain_optimizer([torch.zeros(1, 1)], recipe)
    if callable(recipe.schedule):
        try:
            check_nonnegative("The schedule's rate", recipe.schedule(0))
        except TypeError as error:
            error.add_note("A schedule is a name, or a function from the update count to the rate.")
            raise
    name = scaler_name(recipe)
    known_arguments(f"scaler={name!r}", SCALERS[name], recipe.scaler_args, ["model"])
    if name == "group":
        initial_scales(**recipe.scaler_args)
    elif not takes(SCALERS[name], "model"):
        scaler_for(None, recipe)


def boost_of(recipe: Recipe) -> Boost:
    """Return the recipe's switches, all off if it has none."""
    return recipe.boost if isinstance(recipe.boost, Boost) else Boost()


def scaler_name(recipe: Recipe) -> str:
    """Name the scaler that was asked for, or that the precision brings."""
    return recipe.scaler or ("dynamic" if low_dtype(recipe.precision) is torch.float16 else "none")


def has_decay(recipe: Recipe) -> bool:
    """Tell whether the recipe's optimizer takes a weight decay."""
    factory = catalogue.factory_of(recipe.optimizer)
    return takes(factory, "weight_decay") or inspect.getfullargspec(factory).varkw is not None


def needs_closure(factory: object) -> bool:
    """Tell whether an optimizer of this class evaluates the loss itself, as L-BFGS does."""
    if not (isinstance(factory, type) and issubclass(factory, Optimizer)):
        return False
    closure = inspect.signature(factory.step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def _plain_optimizer(params: list[Any], recipe: Recipe) -> Optimizer:
    args = dict(recipe.optimizer_args)
    if recipe.weight_decay is not None:
        args["weight_decay"] = recipe.weight_decay
    if takes(catalogue.factory_of(recipe.optimizer), "seed"):
        args.setdefault("seed", recipe.seed)
    return catalogue.instantiate(recipe.optimizer, params, recipe.lr, args)
