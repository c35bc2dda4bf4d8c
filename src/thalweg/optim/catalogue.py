"""Optimizers by name."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from torch import Tensor
from torch.optim import LBFGS, Optimizer

from thalweg.core.checks import check_nonnegative, known_arguments, takes
from thalweg.core.registry import Registry
from thalweg.optim import adaptive, factored, fused, layerwise, muon, noisy

Factory = Callable[..., Optimizer]

OPTIMIZERS: Registry[Factory] = Registry(
    "optimizer",
    {
        "adabelief": adaptive.AdaBelief,
        "adafactor": factored.Adafactor,
        "adagrad": fused.adagrad,
        "adam": fused.adam,
        "adamw": fused.adamw,
        "dpsgd": noisy.DPSGD,
        "fromage": layerwise.Fromage,
        "lamb": layerwise.Lamb,
        "lars": layerwise.LARS,
        "noisy_sgd": noisy.NoisySGD,
        "radam": adaptive.RAdam,
        "rmsprop": adaptive.RMSProp,
        "sgd": fused.sgd,
        "sm3": factored.SM3,
        "yogi": adaptive.Yogi,
    },
    later={"lbfgs": LBFGS, "muon": muon.MuonWithAdamW},
)


def create(
    name: str, params: Iterable[Tensor] | Iterable[dict[str, Any]], *, lr: float, **args: Any
) -> Optimizer:
    """Build an optimizer from its name, in any letter case. Most built-in ones equal optax's.

    Args:
        params: Parameters or parameter groups, as for `torch.optim`. Decay applies to them all.
        lr: Each step reads `param_groups[i]["lr"]`, so any schedule can change it.
        **args: The optimizer's own, under optax's names, but with `betas` and `weight_decay`.

    Example:
        >>> import torch
        >>> layer = torch.nn.Linear(2, 2)
        >>> create("AdamW", layer.parameters(), lr=1e-3).defaults["weight_decay"]
        0.0001
    """
    return instantiate(OPTIMIZERS.spelled(name), params, lr, args)


def register(name: str, factory: Factory) -> None:
    """Make `factory(params, lr=..., **args)` available by name, to `create` and to `Recipe`."""
    OPTIMIZERS.register(name, factory)


def checked_optimizer(
    optimizer: object, args: Mapping[str, Any] | None
) -> tuple[str | Factory, Mapping[str, Any] | None]:
    """Return a name, a class or a factory with its arguments, each in one spelling."""
    if isinstance(optimizer, partial) and not optimizer.args and isinstance(args, Mapping | None):
        return checked_optimizer(optimizer.func, optimizer.keywords | dict(args or {}))
    if isinstance(optimizer, Optimizer):
        raise TypeError("optimizer must be a name or a class, not an optimizer that is built.")
    if not callable(optimizer):
        return OPTIMIZERS.spelled(optimizer), args
    if not (takes(optimizer, "lr") or inspect.getfullargspec(optimizer).varkw):
        raise TypeError(
            f"optimizer must be a name, a torch.optim class or a factory(params, lr), but "
            f"{name_of(optimizer)} takes no lr. The recipe passes it, and sets it at each step."
        )
    return optimizer, args


def name_of(optimizer: str | Factory) -> str:
    """Return what to call an optimizer in a message."""
    return getattr(optimizer, "__name__", str(optimizer))


def factory_of(optimizer: str | Factory) -> Factory:
    """Return the class or function behind a registered name, or the class itself."""
    return OPTIMIZERS[optimizer] if isinstance(optimizer, str) else optimizer


def has_decay(optimizer: str | Factory) -> bool:
    """Tell whether the optimizer takes a weight decay."""
    factory = factory_of(optimizer)
    return takes(factory, "weight_decay") or inspect.getfullargspec(factory).varkw is not None


def needs_closure(factory: object) -> bool:
    """Tell whether an optimizer of this class evaluates the loss itself, as L-BFGS does."""
    if not (isinstance(factory, type) and issubclass(factory, Optimizer)):
        return False
    closure = inspect.signature(factory.step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def instantiate(
    optimizer: str | Factory, params: Iterable[Any], lr: float, args: Mapping[str, Any]
) -> Optimizer:
    """Check the arguments, and call the factory with a list of groups that each hold a list."""
    factory = factory_of(optimizer)
    first = next(iter(inspect.signature(factory).parameters), "params")
    known_arguments(name_of(optimizer), factory, args, (first, "lr"))
    if isinstance(params, Tensor):
        raise TypeError("params must be an iterable of tensors or of groups. Pass `[tensor]`.")
    entries = list(params)
    grouped = entries and isinstance(entries[0], dict)
    groups = [_listed(group) for group in (entries if grouped else [{"params": entries}])]
    if not any(group["params"] for group in groups):
        raise ValueError("The optimizer got no parameters. Has their generator been used up?")
    built = factory(groups, lr=check_nonnegative("lr", lr), **args)
    if not hasattr(built, "param_groups"):
        raise TypeError(f"{name_of(optimizer)} must return an optimizer, got {built!r}.")
    return built


def _listed(group: dict[str, Any]) -> dict[str, Any]:
    params = group["params"]
    return group | {"params": [params] if isinstance(params, Tensor) else list(params)}
