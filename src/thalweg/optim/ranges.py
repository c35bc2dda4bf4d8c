"""The values that each hyper-parameter may take, whichever optimizer has it."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from thalweg.core.checks import (
    check_bool,
    check_fraction,
    check_int,
    check_nonnegative,
    check_positive,
)
from thalweg.core.seeding import MAX_SEED


def checked(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings of a parameter group in one spelling. Unknown keys are the user's."""
    result = {k: _RULES[k](k, v) if k in _RULES else v for k, v in settings.items()}
    if result.get("nesterov") and result.get("momentum") == 0:
        raise ValueError("nesterov=True does nothing without momentum. Give one, such as 0.9.")
    return result


def _betas(name: str, betas: Any) -> tuple[float, float]:
    if not isinstance(betas, list | tuple) or len(betas) != 2:
        raise ValueError(f"{name} must be a pair such as (0.9, 0.999), got {betas!r}.")
    return check_fraction(f"{name}[0]", betas[0]), check_fraction(f"{name}[1]", betas[1])


def _threshold(name: str, value: Any) -> float:
    if check_nonnegative(name, value) < 4:
        raise ValueError(f"{name} must be at least 4, where the rectifier is real, got {value!r}.")
    return float(value)


_RULES: dict[str, Callable[[str, Any], Any]] = {
    **dict.fromkeys(
        ("lr", "eps", "eps_root", "eta", "gamma", "noise_multiplier"), check_nonnegative
    ),
    **dict.fromkeys(("initial_accumulator_value", "initial_scale"), check_nonnegative),
    **dict.fromkeys(
        ("decay_rate", "l2_norm_clip", "min_norm", "trust_coefficient"), check_positive
    ),
    **dict.fromkeys(
        ("centered", "eps_in_sqrt", "multiply_by_parameter_scale", "nesterov"), check_bool
    ),
    "betas": _betas,
    "clipping_threshold": lambda name, value: (
        None if value is None else check_positive(name, value)
    ),
    "decay": check_fraction,
    "min_dim_size_to_factor": partial(check_int, least=1),
    "momentum": lambda name, value: 0.0 if value is None else check_fraction(name, value),
    "seed": partial(check_int, least=0, most=MAX_SEED),
    "threshold": _threshold,
    "weight_decay": lambda name, value: 0.0 if value is None else check_nonnegative(name, value),
}
