"""Building the parts of an engine from a recipe."""

from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from thalweg.core.checks import takes
from thalweg.core.models import parameters_of
from thalweg.core.notices import logger
from thalweg.engine.boost.dim_reduce import DimReduceOptimizer
from thalweg.engine.boost.less_bn import LessBN, less_bn
from thalweg.engine.boost.wrappers import Centralized, Lars, LarsWrapper
from thalweg.engine.recipe import Recipe, boost_of, plain_optimizer
from thalweg.optim import catalogue
from thalweg.optim.decay import split_by_decay
from thalweg.optim.schedules import SCHEDULES, Schedule, constant

_LOST_IN_16_BITS = {
    torch.bfloat16: "an update below about 1/256 of a weight is lost",
    torch.float16: "small updates are lost, and an optimizer's squared gradients round to 0",
}


def prepare_model(model: nn.Module, recipe: Recipe) -> None:
    """Check that the model can be trained, and apply what the recipe changes in it."""
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise ValueError(
            f"{type(model).__name__} has no parameter with requires_grad=True, so there is nothing "
            "to train. Layers kept in a plain list need an nn.ModuleList."
        )
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise ValueError("The model has lazy layers. Run one batch through it first.")
    for name, parameter in parameters_of(model).items():
        if parameter.requires_grad and parameter.dtype in _LOST_IN_16_BITS:
            logger.warning(
                f"{name!r} is trained in {parameter.dtype}, in which "
                f"{_LOST_IN_16_BITS[parameter.dtype]}. Keep trainable weights in float32, and "
                'compute in 16 bits with Recipe(precision="bf16") or "fp16".'
            )
            break
    boost = boost_of(recipe)
    if isinstance(boost.less_bn, LessBN):
        less_bn(model, normalized_head=boost.less_bn.normalized_head)


def optimizers_for(model: nn.Module, recipe: Recipe, params: list[Any]) -> list[Optimizer]:
    """Build the optimizers of these parameters, with their decay groups and wrappers."""
    boost = boost_of(recipe)
    if boost.dim_reduce:
        return [DimReduceOptimizer(model, boost.dim_reduce)]
    if recipe.decay_groups and catalogue.has_decay(recipe.optimizer):
        params = split_by_decay(params, model, recipe.no_decay)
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
