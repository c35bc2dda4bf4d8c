"""A factory's model with placeholders for its large parameters, and their initial values."""

import gc
import os
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils.weak import WeakTensorKeyDictionary

from thalweg.core import models, torch_compat
from thalweg.core.lazy_tensors import is_placeholder, make_placeholder
from thalweg.core.notices import logger
from thalweg.core.units import format_bytes
from thalweg.engine.allocator import releasing_freed_memory
from thalweg.engine.deferred.recorder import LEAST_BYTES, Recorder

_SOURCES = WeakTensorKeyDictionary()  # for each placeholder, a function that gives its values


def build_deferred(model: models.ModelSource, seed: int) -> nn.Module:
    """Return what `models.build` does, with placeholders for the large parameters that it makes.

    `initial_value` gives their values, bit for bit. A copy for another process has none.
    """
    if isinstance(model, nn.Module):
        if size := sum(p.nbytes for p in model.parameters() if _is_large(p)):
            _mention(
                f"Every rank holds {format_bytes(size)} of whole weights, since the model is built "
                "already. Pass a factory, such as `lambda: Net(config)`, and none will."
            )
        return model
    if not torch_compat.can_watch_writes():
        _mention(
            f"The model is built whole, since torch {torch.__version__} has no dispatch modes."
        )
        return models.build(model, seed)
    recorder, registered = Recorder(), set[tuple[int, str]]()
    existing = {one for one in gc.get_objects() if type(one) is nn.Parameter}
    try:
        with (
            register_module_parameter_registration_hook(
                lambda layer, name, parameter: registered.add((id(layer), name))
            ),
            releasing_freed_memory(),
            recorder.recording(),
        ):
            built = models.build(model, seed)
        _defer(built, recorder, registered, existing)
        gc.collect()  # so that no discarded layer is computed again
    finally:
        recorder.restore()  # buffers, and whatever else the factory has kept
    return built


def initial_value(parameter: Tensor) -> Tensor:
    """Return the values that the factory has given a placeholder, or else the parameter's own."""
    if not is_placeholder(parameter):
        return parameter.detach()
    if parameter not in _SOURCES:
        raise ValueError(
            "The model has no weights: an earlier fit with shard=True has built it, and did not "
            "finish. Pass a factory that builds a new model each time that it is called."
        )
    source: Callable[[], Tensor] = _SOURCES[parameter]
    return source()


def fill_placeholders(model: nn.Module) -> None:
    """Give the placeholders their initial values, in the factory's memory format."""
    for parameter in filter(is_placeholder, model.parameters()):
        parameter.data = initial_value(parameter)


def forget_initial_values(model: nn.Module) -> None:
    """Free the record of the factory's calls, and the tensors that it has loaded."""
    for parameter in model.parameters():
        _SOURCES.pop(parameter, None)


def _defer(
    model: nn.Module,
    recorder: Recorder,
    registered: set[tuple[int, str]],
    existing: set[nn.Parameter],
) -> None:
    if models.has_lazy_layers(model):
        _mention("The model is built whole, since its lazy layers need a forward pass.")
        return
    # A layer that the factory has only taken over is the user's, and is not emptied.
    taken_over = {
        parameter
        for layer in model.modules()
        for name, parameter in torch_compat.own_parameters(layer).items()
        if (id(layer), name) not in registered
    }
    whole: list[tuple[str, int, str]] = []
    large = {name: p for name, p in model.named_parameters() if _is_large(p)}
    if others := {name: p for name, p in large.items() if not _is_deferrable(p)}:
        name, first = next(iter(others.items()))
        _mention(
            f"Every rank holds {format_bytes(sum(p.nbytes for p in others.values()))} of whole "
            "weights, which are not plain floating-point parameters on the CPU. "
            f"{name!r} is a {type(first).__name__} of {first.dtype} on {first.device}."
        )
    for name, parameter in large.items():
        if name in others:
            continue
        if parameter in existing:  # also if the factory has converted it, or tied a layer to it
            whole.append((name, parameter.nbytes, "uses a parameter that exists already"))
            continue
        if (source := recorder.source_of(parameter)) is None:
            whole.append((name, parameter.nbytes, recorder.cause_for(parameter)))
            if parameter in taken_over:
                continue
            source = partial(Tensor.detach, parameter.detach())
        _SOURCES[parameter] = source
        make_placeholder(parameter)
    if whole:
        name, _, cause = max(whole, key=lambda entry: entry[1])
        _mention(
            f"{format_bytes(sum(size for _, size, _ in whole))} of parameters are held whole "
            f"before they are divided. The largest is {name!r}: the factory {cause}."
        )


def _is_large(parameter: nn.Parameter) -> bool:
    if nn.parameter.is_lazy(parameter) or parameter.is_meta or is_placeholder(parameter):
        return False
    return parameter.layout is torch.strided and parameter.nbytes >= LEAST_BYTES


def _is_deferrable(parameter: nn.Parameter) -> bool:
    return type(parameter) is nn.Parameter and parameter.is_cpu and parameter.is_floating_point()


def _mention(shortfall: str) -> None:
    is_joined = dist.is_available() and dist.is_initialized()
    if not (dist.get_rank() if is_joined else int(os.environ.get("RANK", "0"))):  # all build it
        logger.info(f"shard=True: {shortfall}")
