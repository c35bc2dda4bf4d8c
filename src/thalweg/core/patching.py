"""Changes to the user's model, and to torch's calls, that last for a `with` block."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


@contextmanager
def requiring_grad(parameters: Iterable[Tensor], wanted: bool) -> Iterator[None]:
    """Set `requires_grad`. Parameters that have this value already are left alone."""
    flipped = [parameter for parameter in parameters if parameter.requires_grad != wanted]
    for parameter in flipped:
        parameter.requires_grad_(wanted)
    try:
        yield
    finally:
        for parameter in flipped:
            parameter.requires_grad_(not wanted)


@contextmanager
def replacing_method(name: str, methods: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """Give each module a method of its own. One that it had as an attribute is put back."""
    earlier = {module: vars(module).get(name) for module in methods}
    for module, method in methods.items():
        vars(module)[name] = method
    try:
        yield
    finally:
        for module, method_before in earlier.items():
            del vars(module)[name]
            if method_before is not None:
                vars(module)[name] = method_before


class InterceptingCalls(TorchFunctionMode):
    """Has `handle(function, args, kwargs)` make each call of torch's Python interface."""

    def __init__(self, handle: Callable[[Any, Any, dict[str, Any]], Any]) -> None:
        super().__init__()
        self._handle = handle

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._handle(func, args, kwargs or {})
