"""Choosing the strategy that suits a recipe and its ranks."""

from torch import nn, optim

from thalweg.core import models
from thalweg.core.checks import check_bool
from thalweg.core.settings import fields_of
from thalweg.engine.amp.precision import Precision
from thalweg.engine.boost.adasum import Nodes
from thalweg.engine.clipping import Clip
from thalweg.engine.recipe import Recipe, boost_of
from thalweg.engine.strategies.base import Components, Strategy
from thalweg.engine.strategies.ddp import DDP, UserDDP
from thalweg.engine.strategies.distributed import Distributed
from thalweg.engine.strategies.fsdp import FSDP
from thalweg.engine.strategies.per_example import PerExample
from thalweg.engine.strategies.sharded_model import ShardedModel
from thalweg.engine.strategies.single import SingleDevice
from thalweg.engine.strategies.sync_batch_norm import SyncBatchNorm
from thalweg.optim.noisy import DPSGD
from thalweg.parallel.context import ALONE, DistContext, current_context
from thalweg.parallel.process_group import joined

# These treat each entry of a tensor by itself, and so need no more than a rank's rows.
_ENTRYWISE_NAMES = ("adabelief", "adagrad", "adam", "adamw", "radam", "rmsprop", "sgd", "yogi")
_ENTRYWISE_CLASSES = (
    optim.Adadelta,
    optim.Adagrad,
    optim.Adam,
    optim.AdamW,
    optim.Adamax,
    optim.NAdam,
    optim.RAdam,
    optim.RMSprop,
    optim.SGD,
)


def ranks_for(model: nn.Module, distributed: bool | DistContext) -> DistContext:
    """Return the ranks that an engine steps with."""
    if isinstance(distributed, DistContext):
        return distributed
    is_joint = check_bool("distributed", distributed) or _is_ddp(model)
    return (current_context() or joined(None) or ALONE) if is_joint else ALONE


def strategy_for(
    model: nn.Module | ShardedModel, recipe: Recipe, components: Components, nodes: Nodes | None
) -> Strategy:
    """Build the strategy, and give every rank the weights of rank 0."""
    optimizer, ranks = components.optimizers.members[0], components.ranks
    strategy: Distributed
    if ranks.size > 1:
        _check_alike(model.whole if isinstance(model, ShardedModel) else model, recipe, ranks)
    if isinstance(model, ShardedModel):
        strategy = FSDP(model, components)
    else:
        ranks.copy_from_rank_zero([*model.parameters(), *model.buffers()])
        if isinstance(optimizer, DPSGD):
            return PerExample(model, components, optimizer)
        if ranks.size == 1:
            return SingleDevice(model, components)
        is_wrapped = models.is_data_parallel(model)
        if is_wrapped and (nodes or not _is_ddp(model)):
            raise ValueError(
                f"{'Adasum' if nodes else 'Training on several ranks'} cannot use the wrapper that "
                "the model comes in. Pass the plain model, which Thalweg wraps itself."
            )
        strategy = (UserDDP if is_wrapped else DDP)(
            model, components, nodes, recipe.sync_batch_norm
        )
    if recipe.sync_batch_norm:
        strategy.batch_norm = SyncBatchNorm(strategy.model, nodes.group if nodes else None)
        strategy.works_alone = False
    return strategy


def check_shardable(recipe: Recipe) -> None:
    """Refuse the settings that need a whole tensor, or the model's own layers, in one place."""
    entrywise, boost = (*_ENTRYWISE_NAMES, *_ENTRYWISE_CLASSES), boost_of(recipe)
    optimizers = filter(None, [recipe.optimizer, *(group.optimizer for group in recipe.groups)])
    asked = {
        **{f"optimizer={optimizer!r}": optimizer not in entrywise for optimizer in optimizers},
        "clipping by tensor_norm": isinstance(recipe.clip, Clip) and recipe.clip.by != "value",
        "lars": recipe.lars,
        "boost": boost.less_bn or boost.grad_freeze or boost.adasum or boost.dim_reduce,
        "the group scaler": recipe.scaler == "group",
        "a precision level": isinstance(recipe.precision, Precision),
    }
    if clashes := [name for name, is_on in asked.items() if is_on]:
        raise ValueError(
            f"shard=True cannot be combined with {clashes[0]}, since each rank has only some rows "
            f"of each tensor. The optimizers that work are {', '.join(_ENTRYWISE_NAMES)}."
        )


def _check_alike(model: nn.Module, recipe: Recipe, ranks: DistContext) -> None:
    """Refuse what would let the ranks' weights drift apart."""
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.max_norm is not None:
            raise ValueError(
                f"{name!r} has max_norm, so each rank would change the rows that it looks up. "
                "Normalise its output instead."
            )
    # Functions and objects are left out, since under torchrun they may hold a rank's own things.
    fields = fields_of(recipe, defaults=True).items()
    first, *others = ranks.gather(
        {n: v for n, v in fields if isinstance(v, str | float | int | None)}
    )
    for theirs in others:
        if differing := [name for name in first | theirs if first.get(name) != theirs.get(name)]:
            raise ValueError(
                f"The ranks' recipes differ in {', '.join(differing)}. Give all the same one: each "
                "rank gets random streams of its own from the one seed."
            )


def _is_ddp(model: nn.Module) -> bool:
    return any(isinstance(m, nn.parallel.DistributedDataParallel) for m in model.modules())
