"""Tracing one run of a loss, to record the torch calls that depend on the weights.

Everything else is the same at every point, so its results are kept as constants. The tracer
gives up on whatever it could not repeat exactly, and never disturbs the run that it traces.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from thalweg.core.seeding import torch_state
from thalweg.core.torch_compat import is_validation, write_count
from thalweg.diagnostics.landscape.traced.program import Node, TraceError, flat, in_order

BUDGET = 2**28  # bytes that may be kept between points, beside the samples and the weights

# These tell Python about a tensor's shape or kind, which a program checks, but not its values.
_SIZES = {"__len__", "nelement", "numel", "size"}
_METADATA = {"__get__", "dim", "is_complex", "is_contiguous", "is_floating_point", "ndimension"}
_METADATA |= _SIZES
_BY_LAYOUT = {"as_strided", "as_strided_"}
_VIEWS: dict[Any, Any] = {Tensor.view: Tensor.reshape, Tensor.view_as: Tensor.reshape_as}
_READS = "it takes a value that depends on the weights into Python, by calling {}"
_BRANCHES = "it branches on a value that depends on the weights, as `if` and `assert` do"


class Tracer(TorchFunctionMode):
    """Follows `weights` through the torch calls made within a `with` block.

    Args:
        allowance: The bytes of constants that it may keep, beyond `BUDGET`.
    """

    def __init__(self, weights: Mapping[str, Tensor], device: torch.device, allowance: int) -> None:
        super().__init__()
        self._device, self._room = device, BUDGET + allowance
        self._failure: str | None = None
        # A write to one tensor outdates all that share its memory, so storages have versions.
        self._nodes, self._versions = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        self._constants: dict[int, tuple[Tensor, int]] = {}
        self._sized: set[Node] = set()  # whose size Python has learnt
        self._validations: list[list[Node]] = []  # torch.distributions' checks, for each batch
        self._weights = {id(weight) for weight in weights.values()}
        for name, weight in weights.items():
            self._follow(weight, Node(None, shape=weight.shape, dtype=weight.dtype, name=name))
        self._weight_memory = [weight.untyped_storage() for weight in weights.values()]

    def __enter__(self) -> "Tracer":
        self._validations.append([])
        super().__enter__()
        return self

    def sources_of(self, scalars: Sequence[Mapping[str, Tensor]]) -> list[dict[str, Any]]:
        """Return the node that computes each batch's scalars, or the tensor if it is a constant."""
        if self._failure is not None:
            raise TraceError(self._failure)
        sources = [{name: self._argument(x) for name, x in batch.items()} for batch in scalars]
        for batch, validations in zip(sources, self._validations, strict=True):
            # Where one fails, the NaN hands the point to the eager loss, which raises the error.
            if validations:
                loss = batch["loss"]
                guard = Node(_nan_unless, (validations,), {}, torch.Size(), torch.float32)
                batch["loss"] = Node(torch.add, (loss, guard), {}, loss.shape, loss.dtype)
        if any(write_count(tensor) != version for tensor, version in self._constants.values()):
            raise TraceError("a tensor is changed in place after its use")
        # A program checks only the shapes that it computes, so not that in `len(x[x > 0])`.
        computed = set(in_order(source for batch in sources for source in batch.values()))
        if any(node.op and node not in computed for node in self._sized):
            raise TraceError("it uses only the size of a tensor that depends on the weights")
        return sources

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        finish = self._attempt(self._start, func, args, kwargs)
        if finish is None:
            return func(*args, **kwargs)
        try:
            result = func(*args, **kwargs)
        except Exception:  # which may be caught, though at other weights the call would succeed
            self._failure = "a call that depends on the weights fails"
            raise
        self._attempt(finish, result)
        return result

    def _attempt(self, step: Callable[..., Any], *args: Any) -> Any:
        if self._failure is None:
            try:
                return step(*args)
            except (RuntimeError, TypeError) as error:  # also of exotic tensors, which lack memory
                self._failure = str(error)
        return None

    def _start(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Callable[[Any], None] | None:
        given = list(flat((args, tuple(kwargs.values()))))
        given += [end for x in given if isinstance(x, slice) for end in (x.start, x.stop, x.step)]
        tensors = [x for x in given if isinstance(x, Tensor)]
        if not any(tensor.untyped_storage() in self._versions for tensor in tensors):
            return None
        name = getattr(func, "__name__", str(func))
        if torch.is_grad_enabled() or torch.is_autocast_enabled(self._device.type):
            raise TraceError("it switches on gradients or autocast")
        if name in _BY_LAYOUT or any(isinstance(x, torch.Generator) for x in given):
            raise TraceError(f"it calls {name}")
        options = {key: self._argument(value) for key, value in kwargs.items()}
        node = Node(func, self._argument(args), options)
        versions, random = [write_count(tensor) for tensor in tensors], torch_state(self._device)

        def finish(result: Any) -> None:
            if not all(map(torch.equal, random.values(), torch_state(self._device).values())):
                raise TraceError(f"{name} draws random numbers")
            changed = [t for t, old in zip(tensors, versions, strict=True) if write_count(t) != old]
            if changed:
                self._make_pure(node, name, result, args[0] if args else None, tensors)
            elif func in _VIEWS and not any(isinstance(x, torch.dtype) for x in given):
                node.op = _VIEWS[func]  # which works in any layout
            if name in _SIZES or isinstance(result, list | tuple):  # as a shape is
                self._sized.update(node.sources)
            if any(isinstance(x, Tensor) for x in flat([result])):
                self._follow(result, node)
            elif name == "__bool__" and result and is_validation(node.args[0].op):
                self._validations[-1].append(node.args[0].args[0])
            elif name not in _METADATA:
                raise TraceError(_BRANCHES if name == "__bool__" else _READS.format(name))

        return finish

    def _make_pure(
        self, node: Node, name: str, result: Any, target: Any, tensors: list[Tensor]
    ) -> None:
        """Replace an in-place call by its out-of-place form."""
        refusal = TraceError(f"{name} works in place")
        if result is not target or target not in self._nodes or "out" in node.kwargs:
            raise refusal
        memory = target.untyped_storage()
        if any(memory is weight for weight in self._weight_memory):
            raise refusal
        if any(t.is_floating_point() and t.dtype != target.dtype for t in tensors):
            raise refusal  # the out-of-place form would promote the dtype
        out_of_place = getattr(F if node.op is getattr(F, name, None) else Tensor, name[:-1], None)
        if node.kwargs.get("inplace"):
            node.kwargs["inplace"] = False
        elif name.endswith("_") and out_of_place is not None:
            node.op = out_of_place
        else:
            raise refusal
        self._versions[memory] += 1

    def _follow(self, result: Any, node: Node) -> None:
        if isinstance(result, Tensor):
            if type(result) not in (Tensor, nn.Parameter):
                raise TraceError(f"it computes with a {type(result).__name__}")
            if id(result) in self._constants:  # as `x.to(weight)` may return x itself
                return
            if node.op is not None and id(result) in self._weights:
                return
            node.shape, node.dtype = result.shape, result.dtype
            self._nodes[result] = node, self._versions.setdefault(result.untyped_storage(), 0)
        elif isinstance(result, list | tuple):
            for index, item in enumerate(result):
                self._follow(item, Node(operator.getitem, (node, index)))
        elif result is not None:
            raise TraceError(f"a call returns a {type(result).__name__}")

    def _argument(self, value: Any) -> Any:
        if isinstance(value, list | tuple) and not isinstance(value, torch.Size):
            items = map(self._argument, value)
            return list(items) if isinstance(value, list) else tuple(items)
        if isinstance(value, slice):
            ends = self._argument((value.start, value.stop, value.step))
            if any(isinstance(end, Node) for end in ends):
                raise TraceError("a slice depends on the weights")
        if not isinstance(value, Tensor):
            return value
        storage_version = self._versions.get(value.untyped_storage())
        if storage_version is not None:
            node, known = self._nodes.get(value, (None, None))
            if known != storage_version:
                raise TraceError("a tensor is changed through another view of it")
            return node
        if id(value) not in self._constants:
            self._constants[id(value)] = value, write_count(value)
            self._room -= 0 if isinstance(value, nn.Parameter) else value.nbytes
            if self._room < 0:
                raise TraceError("its constants would take too much memory")
        return value


def _nan_unless(conditions: list[Tensor]) -> Tensor:
    holds = torch.stack([condition.all() for condition in conditions]).all()
    return torch.where(holds, 0, torch.nan)
