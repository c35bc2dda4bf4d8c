"""Levels O1 to O3: hooks that cast each layer's inputs, weights and outputs."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList
from torch.nn.utils.rnn import PackedSequence

from thalweg.core import torch_compat
from thalweg.core.batches import map_leaves, tensors
from thalweg.core.dispatch import STEP_METHODS
from thalweg.core.models import unwrap
from thalweg.core.patching import InterceptingCalls, replacing_method


class MatMul:
    """In an allow list, stands for the model's matrix and outer products, attention's included."""


_PRODUCTS = ("matmul", "mm", "bmm", "outer", "addmm", "baddbmm")
# The kinds of level O1, each with the functions that count as that kind in a layer's own code.
FUNCTIONS: dict[type, tuple[Callable[..., Any], ...]] = {
    nn.Conv1d: (F.conv1d,),
    nn.Conv2d: (F.conv2d,),
    nn.Conv3d: (F.conv3d,),
    nn.ConvTranspose1d: (F.conv_transpose1d,),
    nn.ConvTranspose2d: (F.conv_transpose2d,),
    nn.ConvTranspose3d: (F.conv_transpose3d,),
    nn.Linear: (F.linear,),
    nn.RNNCell: (),
    nn.LSTMCell: (),
    nn.GRUCell: (),
    MatMul: (
        *(getattr(owner, name) for owner in (torch, Tensor) for name in _PRODUCTS),
        Tensor.__matmul__,
        F.scaled_dot_product_attention,
        F.multi_head_attention_forward,
    ),
    nn.ReLU: (F.relu, torch.relu, Tensor.relu),
    nn.PReLU: (F.prelu,),
}
# These fail on mixed dtypes, as when a low layer brings in a float32 buffer or a child's weight.
_STRICT = {function for functions in FUNCTIONS.values() for function in functions}
_STRICT |= {torch.einsum, torch.tensordot, torch.mv, torch.dot, torch.vdot, F.bilinear}
_STRICT |= {torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu}
# A model that computes its own loss does that in float32 too.
_LOSSES = {f for name, f in vars(F).items() if re.search("_loss$|cross_entropy|kl_div", name)}


class Casts:
    """Makes each layer compute in its own dtype, and hand its result back in its caller's.

    Args:
        allow: If given, only these kinds run low. Otherwise all do, but for those in `deny`.
    """

    def __init__(
        self,
        model: nn.Module,
        low: torch.dtype,
        *,
        allow: Sequence[type] | None,
        deny: Sequence[type],
    ) -> None:
        self._low = low
        self._allowed = {f for kind in allow or () for f in FUNCTIONS.get(kind, ())}
        self._calls: list[tuple[torch.dtype, ExitStack]] = []
        model, listed = unwrap(model), tuple(deny if allow is None else allow)
        covered = {sub for m in model.modules() if isinstance(m, listed) for sub in m.modules()}
        self._root = model
        self._dtypes = {
            module: low if (module in covered) == (allow is not None) else torch.float32
            for module in model.modules()
        }
        for module in model.modules():
            if isinstance(module, ParametrizationList):  # it makes a weight, which is cast after
                self._dtypes |= dict.fromkeys(module.modules(), torch.float32)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Install the hooks for the length of the block."""
        with ExitStack() as hooks:
            for module in self._dtypes:
                hooks.enter_context(module.register_forward_pre_hook(self._enter, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(self._leave, always_call=True))
            for name in {name for names in STEP_METHODS.values() for name in names}:
                if hasattr(type(self._root), name):  # hooks do not see these calls
                    method = self._as_forward(getattr(self._root, name))
                    hooks.enter_context(replacing_method(name, {self._root: method}))
            try:
                yield
            finally:
                while self._calls:  # Ctrl-C passes the hooks by
                    self._calls.pop()[1].close()

    def _as_forward(self, method: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(method)
        def cast_method(*args: Any, **kwargs: Any) -> Any:
            args, kwargs = self._enter(self._root, args, kwargs)
            return self._leave(self._root, args, method(*args, **kwargs))

        return cast_method

    def _enter(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        dtype, undo = self._dtypes[module], ExitStack()
        if not self._calls:
            undo.enter_context(InterceptingCalls(self._call))
        self._calls.append((dtype, undo))
        # BatchNorm's kernels want weights of the dtype of the statistics, which are stored.
        if dtype is self._low and getattr(module, "running_var", None) is None:
            weights = torch_compat.own_parameters(module)
            undo.callback(torch_compat.set_parameters, module, weights)
            torch_compat.set_parameters(module, self._cast(weights, dtype))
        passed = partial(self._cast_argument, dtype=dtype)
        return passed(args), {name: passed(value) for name, value in kwargs.items()}

    def _leave(self, module: nn.Module, args: Any, output: Any) -> Any:
        if self._calls:
            self._calls.pop()[1].close()
        return self._cast(output, self._calls[-1][0] if self._calls else torch.float32)

    def _call(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        dtype = self._calls[-1][0]
        if function in _LOSSES:
            args, kwargs = self._cast((args, kwargs), torch.float32)
        lowered = _STRICT if dtype is self._low else self._allowed
        if function not in lowered or kwargs.get("inplace") or kwargs.get("out") is not None:
            return function(*args, **kwargs)
        args, kwargs = self._cast((args, kwargs), self._low)
        return self._cast(function(*args, **kwargs), dtype)

    def _cast_argument(self, value: Any, dtype: torch.dtype) -> Any:
        """Leave lists and dicts as they are, since the layer may add to them for its caller."""
        if type(value) is tuple:
            return tuple(self._cast_argument(item, dtype) for item in value)
        return value if isinstance(value, list | dict) else self._cast(value, dtype)

    def _cast(self, values: Any, dtype: torch.dtype) -> Any:
        other = self._low if dtype is torch.float32 else torch.float32
        if all(tensor.dtype is not other for tensor in tensors(values)):
            return values
        return map_leaves(partial(_cast, source=other, to=dtype), values)


def _cast(leaf: Any, source: torch.dtype, to: torch.dtype) -> Any:
    values = leaf.data if isinstance(leaf, PackedSequence) else leaf
    return leaf.to(to) if isinstance(values, Tensor) and values.dtype is source else leaf
