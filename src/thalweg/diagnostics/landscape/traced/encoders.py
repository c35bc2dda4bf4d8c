"""Recording torch's transformer encoders as single calls.

Only while no torch function mode is watching does a layer use its fused kernel, and an encoder
skip the padding and return zeros there. So a trace of their inner calls is slower, and with a
padding mask it can give other numbers.
"""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.overrides import handle_torch_function, has_torch_function

from thalweg.core import torch_compat
from thalweg.core.patching import replacing_method
from thalweg.diagnostics.landscape.traced.program import TraceError


@contextmanager
def as_single_calls(model: nn.Module, *, layers_too: bool) -> Iterator[None]:
    """Let a torch function mode see each encoder that gets a padding mask as one function.

    Args:
        layers_too: Also each layer that can be fused. Such a call cannot run under vmap.
    """

    def is_chosen(module: nn.Module) -> bool:
        if type(module) is nn.TransformerEncoderLayer:
            return layers_too and getattr(module.self_attn, "batch_first", False)
        is_encoder = isinstance(module, nn.TransformerEncoder)
        return is_encoder and getattr(module, "use_nested_tensor", False)

    chosen = [m for m in model.modules() if is_chosen(m) and "forward" not in vars(m)]
    # A hook or a layer of the user's within it may read any weight of the model.
    owners = {module: module if _is_all_torch(module) else model for module in chosen}
    # Not by a hook, which would switch the fused kernel off too.
    forwards = {m: partial(_forward, m, m.forward, owner) for m, owner in owners.items()}
    with replacing_method("forward", forwards):
        yield


def _is_all_torch(module: nn.Module) -> bool:
    parts = [*module.modules()]
    functions = (value for part in parts for value in vars(part).values() if callable(value))
    origins = (getattr(one, "__module__", None) or "" for one in (*map(type, parts), *functions))
    has_hooks = any(map(torch_compat.module_hooks, parts)) or torch_compat.global_forward_hooks()
    return not has_hooks and all(origin.partition(".")[0] == "torch" for origin in origins)


def _forward(
    module: nn.Module, forward: Callable[..., Any], owner: nn.Module, /, *args: Any, **kwargs: Any
) -> Any:
    padding = kwargs.get("src_key_padding_mask", args[2] if len(args) > 2 else None)
    if padding is None and isinstance(module, nn.TransformerEncoder):
        return forward(*args, **kwargs)
    own = [*owner.parameters(), *owner.buffers()]

    def encode(weights: list[Tensor], /, *args: Any, **kwargs: Any) -> Any:
        if has_torch_function(weights):
            return handle_torch_function(encode, weights, weights, *args, **kwargs)
        if not all(map(operator.is_, weights, own)):  # as under vmap
            raise TraceError("an encoder can only run on its own weights")
        return forward(*args, **kwargs)

    return encode(own, *args, **kwargs)
