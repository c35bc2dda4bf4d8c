"""Building the parts of an engine from a recipe."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from thalweg.core import models
from thalweg.core.checks import check_positive, unknown
from thalweg.core.notices import logger
from thalweg.core.objective import Objective
from thalweg.engine.activation_checkpointing import ActivationCheckpointing
from thalweg.engine.boost.dim_reduce import DimReduceOptimizer
from thalweg.engine.boost.less_bn import LessBN, less_bn
from thalweg.engine.boost.wrappers import Centralized, Lars, LarsWrapper
from thalweg.engine.combinations import check_with_several_losses
from thalweg.engine.groups import Group, assign, check_groups
from thalweg.engine.lightning import mention_ignored_methods
from thalweg.engine.optimizers import mark
from thalweg.engine.recipe import Recipe, boost_of, plain_optimizer, recipe_of
from thalweg.optim import catalogue
from thalweg.optim.decay import split_by_decay
from thalweg.optim.muon import MuonWithAdamW, hidden_matrices, is_matrix
from thalweg.optim.schedules import Schedule, constant, create_schedule, length_argument

_LOST_IN_16_BITS = {
    torch.bfloat16: "an update below about 1/256 of a weight is lost",
    torch.float16: "small updates are lost, and an optimizer's squared gradients round to 0",
}


def prepare_model(model: nn.Module, recipe: Recipe, objective: Objective) -> None:
    """Check that the model can be trained, and apply what the recipe changes in it."""
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise ValueError(
            f"{type(model).__name__} has no parameter with requires_grad=True, so there is nothing "
            "to train. Layers kept in a plain list need an nn.ModuleList."
        )
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise ValueError("The model has lazy layers. Run one batch through it first.")
    for name, parameter in models.parameters_of(model).items():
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
    check_groups(model, recipe.groups)
    if objective.children:
        factory, scaler = catalogue.factory_of(recipe.optimizer), recipe.scaler or ""
        check_with_several_losses(factory, boost, scaler)
        _check_children(model, objective.children)
    mention_ignored_methods(model, has_loss=objective.loss is not None)


def checkpointing_for(
    model: nn.Module, recipe: Recipe, objective: Objective
) -> ActivationCheckpointing | None:
    """Build the recipe's activation checkpointing, if it has any."""
    patterns = recipe.activation_checkpointing
    return ActivationCheckpointing(model, patterns, objective.rng(model)) if patterns else None


def optimizers_for(
    model: nn.Module, recipe: Recipe, params: list[Any], children: Sequence[str] = ()
) -> list[Optimizer]:
    """Build an optimizer for each `Group` among these parameters, separately for each child."""
    if dim_reduce := boost_of(recipe).dim_reduce:
        return [DimReduceOptimizer(model, dim_reduce)]
    assigned, built = assign(model, recipe.groups), []
    for child in children or [""]:
        part = _layers_of(model)[child]
        inside = set(part.parameters())
        for group in (None, *recipe.groups):
            if own := [p for p in params if p in inside and assigned.get(p) is group]:
                built.append(optimizer := _optimizer_for(model, part, recipe, group, own))
                mark(optimizer, child, group)
    return built


def schedule_for(recipe: Recipe) -> Schedule:
    """Build the recipe's schedule."""
    if dim_reduce := boost_of(recipe).dim_reduce:
        return constant(dim_reduce.alpha)
    if callable(recipe.schedule):
        return recipe.schedule
    args = dict(recipe.schedule_args)
    if length := length_argument(recipe.schedule, args):
        args[length] = _length(recipe, f"schedule={recipe.schedule!r}")
    return create_schedule(recipe.schedule, recipe.lr, args)


def next_rate(schedule: Schedule, updates: int) -> float:
    """Return the rate after these updates, or the last one of a table that ends with the run."""
    try:
        return float(schedule(updates))
    except LookupError:
        return float(schedule(updates - 1))


def peak_of(recipe: Recipe) -> float:
    """Return the rate of the schedule at which each group has its own `lr`."""
    if not callable(recipe.schedule) or all(group.lr is None for group in recipe.groups):
        return recipe.lr
    subject = "A Group's lr is its rate at the schedule's peak. Finding that of a function"
    peak = getattr(recipe.schedule, "peak", None)
    peak = peak or max(map(recipe.schedule, range(_length(recipe, subject))))
    return check_positive("The peak of a schedule that groups follow", peak)


def _length(recipe: Recipe, subject: str) -> int:
    if recipe.steps is None:
        raise ValueError(
            f"{subject} needs the run's length, and epochs={recipe.epochs} does not give it "
            "without the length of the data. Use Recipe(steps=...)."
        )
    return recipe.steps


def _optimizer_for(
    model: nn.Module, part: nn.Module, recipe: Recipe, group: Group | None, params: list[Any]
) -> Optimizer:
    """Build one optimizer, with its decay groups and wrappers, for parameters within `part`."""
    recipe, boost = recipe_of(group, recipe) if group else recipe, boost_of(recipe)
    groups: list[dict[str, Any]] = [{"params": params}]
    if recipe.decay_groups and catalogue.has_decay(recipe.optimizer):
        split = split_by_decay(params, model, recipe.no_decay)
        is_all_named = group is not None and group.weight_decay is not None and len(split) == 1
        groups = groups if is_all_named else split
    if catalogue.factory_of(recipe.optimizer) in (MuonWithAdamW, torch.optim.Muon):
        # Where a plain loop can give torch's class all of them, that is what it means.
        takes_all = recipe.optimizer is torch.optim.Muon and all(map(is_matrix, params))
        matrices = set(params) if takes_all else _for_muon(part, group, params)
        groups = [
            one | {"params": [p for p in one["params"] if (p in matrices) == uses], "muon": uses}
            for one in groups
            for uses in (True, False)
        ]
    optimizer = plain_optimizer(groups, recipe)
    if isinstance(boost.less_bn, LessBN) and boost.less_bn.centralize:
        optimizer = Centralized(optimizer, model)
    if isinstance(recipe.lars, Lars):
        optimizer = LarsWrapper(optimizer, model, recipe.lars)
    return optimizer


def _for_muon(part: nn.Module, group: Group | None, params: list[Tensor]) -> set[Tensor]:
    """Choose the hidden matrices, or else those that a group names for Muon on purpose."""
    hidden, outputs = hidden_matrices(part)
    chosen = hidden.intersection(params)
    if group and group.optimizer and (group.optimizer is torch.optim.Muon or not chosen):
        chosen, outputs = set(filter(is_matrix, params)), []
    taken = f", taking {', '.join(map(repr, outputs))} for the output layer" if outputs else ""
    others = len(params) - len(chosen)
    logger.info(f"Muon trains {len(chosen)} matrices and AdamW {others} other tensors{taken}.")
    return chosen


def _layers_of(model: nn.Module) -> dict[str, nn.Module]:
    """Return the layers by plain name, the model under "". A wrapper wins over its content."""
    layers: dict[str, nn.Module] = {}
    for name, layer in models.unwrap(model).named_modules(remove_duplicate=False):
        layers.setdefault(models.plain_name(name), layer)
    return layers


def _check_children(model: nn.Module, names: Sequence[str]) -> None:
    """Refuse a loss whose key is no trainable child, and name what no loss would train."""
    layers = _layers_of(model)
    for name in names:
        if name not in layers:
            problem = unknown("child of the model", name, [n for n in layers if n and "." not in n])
            raise ValueError(
                f"Each key of a dict of losses names the child that it trains. {problem}"
            )
        if not any(parameter.requires_grad for parameter in layers[name].parameters()):
            raise ValueError(
                f"The child {name!r} has no parameter with requires_grad=True, so its loss has "
                "nothing to train. Leave that loss out."
            )
    trained = {parameter for name in names for parameter in layers[name].parameters()}
    for name, parameter in models.parameters_of(model).items():
        if parameter.requires_grad and parameter not in trained:
            logger.warning(
                f"{name!r} is not trained, since it is in none of {', '.join(map(repr, names))}. "
                "Move it into the child whose loss should train it, or freeze it."
            )
            break
