"""Building and unwrapping the user's model, and reading and loading its weights and buffers."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from thalweg.core import torch_compat
from thalweg.core.batches import clone
from thalweg.core.seeding import RNGState
from thalweg.core.torch_compat import COMPILED_CHILD, children, own_buffers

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


def every_name_of(model: nn.Module) -> dict[str, nn.Parameter]:
    """Return the parameters under their plain names. A tied one appears under each."""
    return {plain_name(n): p for n, p in unwrap(model).named_parameters(remove_duplicate=False)}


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


def is_continuous(tensor: Tensor) -> bool:
    """Tell a tensor of real or complex numbers from one of integers, which cannot move."""
    return tensor.is_floating_point() or tensor.is_complex()


def has_lazy_layers(model: nn.Module) -> bool:
    """Tell whether some layers get their shapes only in a first forward pass."""
    return any(map(nn.parameter.is_lazy, [*model.parameters(), *model.buffers()]))


def is_bias(name: str) -> bool:
    """Tell a bias by its own name, such as `bias_ih_l0`, whatever its layer is called."""
    return "bias" in name.rpartition(".")[2]


def buffers_of(model: nn.Module) -> dict[str, Tensor]:
    """Return the buffers under their plain names, also those that `state_dict` leaves out."""
    return {plain_name(name): buffer for name, buffer in unwrap(model).named_buffers()}


def weights_of(model: nn.Module) -> dict[str, Any]:
    """Return the plain model's `state_dict`. The tensors are the model's own, not copies."""
    return {plain_name(name): value for name, value in unwrap(model).state_dict().items()}


def load_weights(model: nn.Module, weights: Mapping[str, Any], *, own: bool = False) -> None:
    """Load what `weights_of` returned, into a model that is wrapped or not.

    Args:
        own: They are known to be this model's, so a tensor that it lacks is a buffer that one of
            its forward passes has registered.
    """
    model = unwrap(model)
    state = model.state_dict()  # reused for its layers' version numbers, which loading consults
    known = set(map(plain_name, state))
    for name, module, key, saved in _places(model, weights):
        buffers = own_buffers(module)
        if key not in buffers:
            if own and name not in known and not hasattr(module, key):
                module.register_buffer(key, saved.to(device_of(model), copy=True))
        elif (buffer := buffers[key]) is None or not _takes_copy(buffer, saved):
            _replace_buffer(module, key, saved, device_of(model))
    names = {plain_name(name): name for name in model.state_dict()}
    state.clear()
    # A layer may keep its extra state as it is given, and so keep the file behind that mapped.
    copied = every_name_of(model).keys() | buffers_of(model).keys()
    for name, value in weights.items():
        state[names.get(name, name)] = value if name in copied else clone(value)
    model.load_state_dict(state)


def load_buffers(model: nn.Module, buffers: Mapping[str, Tensor]) -> None:
    """Load what `buffers_of` returned. A cache may since have appeared or changed its shape."""
    for _, module, key, saved in _places(unwrap(model), buffers):
        if (current := own_buffers(module).get(key)) is not None and current.shape == saved.shape:
            overwrite(current, saved)
        elif key in own_buffers(module):
            _replace_buffer(module, key, saved, device_of(model))
        elif not hasattr(module, key):
            module.register_buffer(key, saved.to(device_of(model), copy=True), persistent=False)


def overwrite(tensor: Tensor, value: Tensor) -> None:
    """Give a tensor this value in place, also if it is sparse, expanded or has been resized."""
    if tensor.layout is not torch.strided:
        with torch.no_grad():
            tensor.copy_(value)
    elif tensor.shape != value.shape:
        tensor.data = value.to(tensor.device, copy=True)
    elif 0 in tensor.stride():
        once = tuple(slice(None if stride else 1) for stride in tensor.stride())
        tensor.data[once].copy_(value[once])
    else:
        tensor.data.copy_(value)


def _places(
    model: nn.Module, state: Mapping[str, Any]
) -> Iterator[tuple[str, nn.Module, str, Tensor]]:
    """Yield each tensor of a state after its name, and the layer and attribute that this names."""
    layers = {plain_name(name): m for name, m in model.named_modules(remove_duplicate=False)}
    for name, value in state.items():
        layer, _, key = name.rpartition(".")
        if isinstance(value, Tensor) and layer in layers:
            yield name, layers[layer], key, value


def _takes_copy(buffer: Tensor, saved: Tensor) -> bool:
    if nn.parameter.is_lazy(buffer):
        return True
    return buffer.layout is torch.strided and buffer.shape == saved.shape and all(buffer.stride())


def _replace_buffer(module: nn.Module, key: str, saved: Tensor, default: torch.device) -> None:
    current = own_buffers(module)[key]
    moved = saved.to(default, copy=True) if current is None else saved.to(current, copy=True)
    torch_compat.set_buffers(module, {key: moved})
