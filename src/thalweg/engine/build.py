"""Building the parts of an engine from a recipe."""

from typing import Any

from torch import nn
from torch.optim import Optimizer

from thalweg.core.checks import takes
from thalweg.engine.boost.dim_reduce import DimReduceOptimizer
from thalweg.engine.boost.less_bn import LessBN, less_bn
from thalweg.engine.boost.wrappers import Centralized, Lars, LarsWrapper
from thalweg.engine.recipe import Recipe, boost_of, plain_optimizer
from thalweg.optim import catalogue
from thalweg.optim.decay import decay_groups
from thalweg.optim.schedules import SCHEDULES, Schedule, constant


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


def optimizers_for(model: nn.Module, recipe: Recipe) -> list[Optimizer]:
    """Build the optimizers, with their decay groups and wrappers. No two share a parameter."""
    boost = boost_of(recipe)
    if boost.dim_reduce:
        return [DimReduceOptimizer(model, boost.dim_reduce)]
    params: list[Any] = [p for p in model.parameters() if p.requires_grad]
    if recipe.decay_groups and catalogue.has_decay(recipe.optimizer):
        params = decay_groups(model, no_decay=recipe.no_decay)
    optimizer = plain_optimizer(params, recipe)
    if isinstance(boost.less_bn, LessBN) and boost.less_bn.centralize:
        optimizer = Centralized(optimizer, model)
    if isinstance(recipe.lars, Lars):
        optimizer = LarsWrapper(optimizer, model, recipe.lars)
    return [optimizer]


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
