"""Loss scalers by name."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from thalweg.core.checks import known_arguments, takes
from thalweg.core.registry import Registry
from thalweg.engine.amp.group_scaler import GroupScaler, initial_scales
from thalweg.engine.amp.precision import Precision, low_dtype
from thalweg.engine.amp.scalers import DynamicScaler, Scaler, StaticScaler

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


def scaler_name(name: str | None, precision: str | Precision) -> str:
    """Name the scaler that was asked for, or else the default for this precision."""
    return name or ("dynamic" if low_dtype(precision) is torch.float16 else "none")


def create_scaler(
    name: str | None, args: Mapping[str, Any], precision: str | Precision, model: nn.Module | None
) -> Scaler:
    """Build the loss scaler that a recipe describes."""
    name, args = scaler_name(name, precision), dict(args)
    if name == "dynamic" and precision == "fp16":
        args.setdefault("scale", _AUTOCAST_SCALE)
    if takes(SCALERS[name], "model"):
        args["model"] = model
    scaler = SCALERS[name](**args)
    if not isinstance(scaler, Scaler):
        raise TypeError(f"The loss scaler {name!r} must be a tw.amp.Scaler, got {scaler!r}.")
    return scaler


def check_scaler(name: str | None, args: Mapping[str, Any], precision: str | Precision) -> None:
    """Check a scaler's arguments, as far as that needs no model."""
    name = scaler_name(name, precision)
    known_arguments(f"scaler={name!r}", SCALERS[name], args, ["model"])
    if name == "group":
        initial_scales(**args)
    elif not takes(SCALERS[name], "model"):
        create_scaler(name, args, precision, None)
