"""Letting a model compute its own loss, through a step method or `forward`."""

import inspect
import operator
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import nn

from thalweg.core.models import is_data_parallel, unwrap
from thalweg.core.notices import warn

STEP_METHODS = {
    "train": ("train_step",),
    "validate": ("validate_step", "test_step"),
    "test": ("test_step", "validate_step"),
    "predict": ("predict_step",),
}

_WARNED: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def call_model(
    model: nn.Module, batch: Any, mode: str, invoke: Callable[..., Any] = operator.call
) -> Any:
    """Give `batch` to the mode's step method, or else to the model: by name if it is a mapping."""
    inner, name = unwrap(model), step_method(model, mode)
    function = model if name is None else getattr(inner, name)
    if not isinstance(batch, Mapping) or getattr(inner, "auto_param_call", True) is False:
        return invoke(function, batch)
    try:
        arguments = _arguments(inner.forward if name is None else function, [batch], {})
    except ValueError as error:
        raise ValueError(
            f"{error} Match the names, set auto_param_call = False on the model to get the batch "
            "whole, or pass a function loss(model, batch)."
        ) from None
    return invoke(function, **arguments)


def step_method(model: nn.Module, mode: str) -> str | None:
    """Name the method that answers in this mode. None means the model itself."""
    inner = unwrap(model)
    if not is_data_parallel(model):
        return next((name for name in STEP_METHODS[mode] if hasattr(inner, name)), None)
    if model not in _WARNED:
        _WARNED.add(model)
        for name in (names[0] for names in STEP_METHODS.values() if hasattr(inner, names[0])):
            warn(
                f"{name} is ignored, since a model that comes wrapped for data parallelism is "
                "called through its wrapper. Pass the plain model, which Thalweg wraps itself."
            )
    return None


def auto_param_call(
    fn: Callable[..., Any],
    *dicts: Mapping[str, Any],
    signature_fn: Callable[..., Any] | None = None,
    mapping: Mapping[str, str] | None = None,
) -> Any:
    """Call `fn` with those entries of the dicts that it has a parameter for.

    Other entries are dropped, unless it takes `**kwargs`; there the first of a name wins.

    Args:
        signature_fn: Has the parameters in `fn`'s place, as `forward` does for a module.
        mapping: New names for keys.

    Example:
        >>> auto_param_call(lambda x, y=1: x + y, {"a": 2, "z": 9}, mapping={"a": "x"})
        3
    """
    if signature_fn is not None and not callable(signature_fn):
        raise ValueError(f"signature_fn must be callable, got {signature_fn!r}.")
    for given in (*dicts, {} if mapping is None else mapping):
        if not isinstance(given, Mapping):
            raise TypeError(f"The inputs and mapping must be dicts, got {type(given).__name__}.")
    return fn(**_arguments(fn if signature_fn is None else signature_fn, dicts, mapping or {}))


def _arguments(
    function: Callable[..., Any], dicts: Sequence[Mapping[str, Any]], mapping: Mapping[str, str]
) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters.values()
    named = {p.name: p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    problems = [
        f"cannot take {p} by name"
        for p in parameters
        if p.kind in (p.POSITIONAL_ONLY, p.VAR_POSITIONAL)
    ]
    offered: dict[str, Any] = {}
    for key, value in (entry for given in dicts for entry in given.items()):
        name = mapping.get(key, key)
        if offered.setdefault(name, value) is not value and name in named:
            problems.append(f"is given {name!r} twice")
    problems += [
        f"needs {n!r}" for n, p in named.items() if p.default is p.empty and n not in offered
    ]
    if problems:
        raise ValueError(
            f"{getattr(function, '__qualname__', function)} {' and '.join(problems)}; the batch "
            f"has the keys {list(offered)}."
        )
    if any(p.kind is p.VAR_KEYWORD for p in parameters):
        return offered
    return {name: offered[name] for name in named if name in offered}
