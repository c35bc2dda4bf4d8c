"""Borrowing the user's model: its modes, its buffers and its weights."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from thalweg.core import torch_compat
from thalweg.core.seeding import RNGState
from thalweg.core.torch_compat import COMPILED_CHILD, children, foreach, own_buffers

ModelSource = nn.Module | Callable[[], nn.Module]


def build(model: ModelSource, seed: int) -> nn.Module:
    """Return `model` itself, or what it builds after `torch.manual_seed(seed)`."""
    if isinstance(model, nn.Module):
        return model
    wanted = "model must be an nn.Module, or a callable without arguments that returns one"
    if not callable(model):
        raise TypeError(f"{wanted}, got {type(model).__name__}.")
    with RNGState().seeded(seed, "model"):
        torch.manual_seed(seed)
        try:
            built = model()
        except TypeError as error:
            error.add_note(f"{wanted}. To give it arguments, pass `lambda: Net(...)`.")
            raise
    if not isinstance(built, nn.Module):
        raise TypeError(f"{wanted}, but it returned {type(built).__name__}.")
    return built


def require_module(model: object) -> nn.Module:
    """Return `model`, which must be built already."""
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"model must be an nn.Module, got {model!r}. For a run's model, pass `run.model`."
        )
    return model


def device_of(model: nn.Module) -> torch.device:
    """Return the device of the first parameter or buffer, where batches belong."""
    first = next(chain(model.parameters(), model.buffers()), None)
    return torch.device("cpu") if first is None else first.device


def unwrap(model: nn.Module) -> nn.Module:
    """Return the module inside `torch.compile` and data-parallel wrappers."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap(model.module)
    return unwrap(children(model)[COMPILED_CHILD]) if COMPILED_CHILD in children(model) else model


def is_data_parallel(model: nn.Module) -> bool:
    """Tell whether the user has wrapped the model for data parallelism, compiled or not."""
    outer = children(model).get(COMPILED_CHILD, model)
    return isinstance(outer, nn.DataParallel | nn.parallel.DistributedDataParallel)


def is_compiled(module: nn.Module) -> bool:
    """Tell whether the module runs as compiled code, which hooks on its layers cannot steer."""
    is_wrapped = COMPILED_CHILD in children(module) or isinstance(module, torch.jit.ScriptModule)
    return is_wrapped or getattr(module, torch_compat.COMPILED_CALL, None) is not None


def plain_name(name: str) -> str:
    """Return the name that a tensor or layer would have if no submodule were compiled."""
    return ".".join(part for part in name.split(".") if part != COMPILED_CHILD)


def parameters_of(model: nn.Module) -> dict[str, nn.Parameter]:
    """Return the parameters under their plain names. A tied one appears once."""
    return {plain_name(name): p for name, p in unwrap(model).named_parameters()}


def optimized_by(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    """Return the optimizer's parameters, in the order in which its state dict numbers them."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def parameters_in(model: nn.Module, kinds: type | tuple[type, ...]) -> set[Tensor]:
    """Return the parameters of the layers of these kinds."""
    return {p for layer in model.modules() if isinstance(layer, kinds) for p in layer.parameters()}


def gradient_hooks(parameter: Tensor | None) -> list[tuple[str, Callable[..., Any]]]:
    """Return the hooks that a trainable parameter runs, each after the method that registers it.

    Copies and pickles of a parameter leave them behind.
    """
    if parameter is None or not parameter.requires_grad:
        return []
    kinds = torch_compat.tensor_hooks(parameter)
    return [(method, hook) for method, hooks in kinds.items() for hook in hooks.values()]


def autograd_nodes(tensors: Iterable[Tensor]) -> set[Any]:
    """Return the nodes that a backward pass from these tensors would run."""
    waiting, seen = [tensor.grad_fn for tensor in tensors], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += (earlier for earlier, _ in node.next_functions)
    return seen


def is_bias(name: str) -> bool:
    """Tell a bias by its own name, such as `bias_ih_l0`, whatever its layer is called."""
    return "bias" in name.rpartition(".")[2]


def buffers_of(model: nn.Module) -> dict[str, Tensor]:
    """Return the buffers under their plain names, also those that `state_dict` leaves out."""
    return {plain_name(name): buffer for name, buffer in unwrap(model).named_buffers()}


def weights_of(model: nn.Module) -> dict[str, Any]:
    """Return the plain model's `state_dict`. The tensors are the model's own, not copies."""
    return {plain_name(name): value for name, value in unwrap(model).state_dict().items()}


def load_weights(model: nn.Module, weights: Mapping[str, Any]) -> None:
    """Load what `weights_of` returned, into a model that is wrapped or not."""
    model = unwrap(model)
    state = model.state_dict()  # reused for its layers' version numbers, which loading consults
    names = {plain_name(name): name for name in state}
    state.clear()
    state.update({names.get(name, name): value for name, value in weights.items()})
    model.load_state_dict(state)


def load_buffers(model: nn.Module, buffers: Mapping[str, Tensor]) -> None:
    """Load what `buffers_of` returned. A cache may since have appeared or changed its shape."""
    for prefix, module in unwrap(model).named_modules():
        for key, current in own_buffers(module).items():
            saved = buffers.get(plain_name(f"{prefix}.{key}" if prefix else key))
            if saved is None:
                continue
            if current is not None and current.shape == saved.shape:
                current.detach().copy_(saved)
            else:
                device = device_of(model) if current is None else current.device
                torch_compat.set_buffers(module, {key: saved.to(device, copy=True)})


class BufferBackup:
    """Copies of buffers and extra state, to undo a forward pass that must leave no trace."""

    def __init__(self, owners: list[nn.Module]) -> None:
        self._slots = [(module, own_buffers(module)) for module in owners]
        self._buffers = [b for _, slots in self._slots for b in slots.values() if b is not None]
        self._values = _clones(self._buffers)
        self._extras = [(m, deepcopy(m.get_extra_state())) for m in owners if _has_extra_state(m)]

    @staticmethod
    def owners(*models: nn.Module) -> list[nn.Module]:
        """Return the modules that have such state; a hot loop can look them up once."""
        modules = (module for model in models for module in model.modules())
        return [module for module in modules if own_buffers(module) or _has_extra_state(module)]

    def restore(self) -> None:
        """Undo changes in place, and assignments of new tensors too."""
        for module, slots in self._slots:
            torch_compat.set_buffers(module, slots)
        for buffer, value in zip(self._buffers, self._values, strict=True):
            buffer.data.copy_(value)
        for module, extra in self._extras:
            module.set_extra_state(deepcopy(extra))


def _clones(tensors: list[Tensor]) -> list[Tensor]:
    """Copy tensors with one kernel for each dtype, rather than one for each tensor."""
    groups: dict[object, list[Tensor]] = {}
    for tensor in tensors:
        groups.setdefault((tensor.device, tensor.dtype), []).append(tensor)
    with torch.no_grad():
        copies = {key: iter(foreach.clone(group)) for key, group in groups.items()}
    return [next(copies[tensor.device, tensor.dtype]) for tensor in tensors]


def _has_extra_state(module: nn.Module) -> bool:
    kind = type(module)
    scripted = issubclass(kind, torch.jit.ScriptModule)
    return not scripted and kind.set_extra_state is not nn.Module.set_extra_state


@contextmanager
def keeping_buffers(model: nn.Module) -> Iterator[None]:
    """Give `model` its buffers back when the block ends."""
    backup = BufferBackup(BufferBackup.owners(model))
    try:
        yield
    finally:
        backup.restore()


@contextmanager
def keeping_weights(model: nn.Module) -> Iterator[None]:
    """Give `model` its parameters and buffers back when the block ends."""
    saved = [(p, p.detach().clone()) for p in model.parameters()]
    try:
        with keeping_buffers(model):
            yield
    finally:
        for parameter, value in saved:
            parameter.data.copy_(value)
