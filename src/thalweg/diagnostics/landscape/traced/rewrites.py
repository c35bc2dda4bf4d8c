"""Rewrites that make a traced program cheaper, and keep its numbers up to rounding."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from thalweg.core import torch_compat
from thalweg.diagnostics.landscape.traced.program import Node, in_order, rewrite

CONVOLUTIONS = (torch.conv1d, torch.conv2d, torch.conv3d)
_FEW_CLASSES, _MANY_CLASSES = 32, 256
_LARGE_PRODUCT = 2**21  # multiplications
_RELUS = (F.relu, torch.relu, Tensor.relu)
_ADDS = (torch.add, Tensor.add, Tensor.__add__)
_SIGNATURES: dict[Any, dict[str, Any]] = {
    F.linear: dict.fromkeys(["input", "weight", "bias"]),
    F.batch_norm: dict.fromkeys(["input", "running_mean", "running_var", "weight", "bias"])
    | {"training": False, "momentum": 0.1, "eps": 1e-5},
    F.cross_entropy: dict.fromkeys(["input", "target", "weight", "size_average"])
    | {"ignore_index": -100, "reduce": None, "reduction": "mean", "label_smoothing": 0.0},
    F.max_pool2d: dict.fromkeys(["input", "kernel_size", "stride"])
    | {"padding": 0, "dilation": 1, "ceil_mode": False, "return_indices": False},
} | dict.fromkeys(
    CONVOLUTIONS,
    dict.fromkeys(["input", "weight", "bias"])
    | {"stride": 1, "padding": 0, "dilation": 1, "groups": 1},
)


class Rewriter:
    """Rewrites a trace, and keeps the names of the rules that applied."""

    def __init__(self, device: torch.device) -> None:
        self.applied: dict[str, None] = {}
        self._device = device
        self._derived: dict[tuple[Any, ...], Node] = {}
        self._uses: Counter[Node] = Counter()

    def __call__(self, outputs: Sequence[Any]) -> list[Any]:
        for rule in (self._fold_norm, self._pool_first, self._channels_last, _split_softmax):
            self._uses = _uses(outputs)
            outputs = rewrite(outputs, rule)
        return list(outputs)

    def _fold_norm(self, node: Node, copy: Node) -> Node:
        """A BatchNorm with running statistics only scales and shifts the layer before it."""
        if node.op is not F.batch_norm or self._only_source(node) is None:
            return copy
        layer, mean, variance, gain, shift, training, _, eps = arguments(copy)
        if training or layer.op not in (F.linear, *CONVOLUTIONS):
            return copy
        x, weight, bias, *options = arguments(layer)
        if len(x.shape) != len(weight.shape) or layer.dtype not in (torch.float32, torch.float64):
            return copy  # the norm runs along another axis, or the product would lose digits
        self.applied["folded BatchNorm"] = None
        scale = self._once(mean, _norm_scale, variance, gain, eps)
        weight = self._once(weight, scale_rows, weight, scale)
        bias = self._once(mean, _shifted, bias, mean, scale, shift)
        return copy.with_op(layer.op, x, weight, bias, *options)

    def _pool_first(self, node: Node, copy: Node) -> Node:
        """Pool without noting where the maxima were, and before a ReLU, which commutes with it."""
        if node.op is not F.max_pool2d:
            return copy
        x, kernel, stride, padding, dilation, ceil, _ = arguments(copy)
        kernel = _pair(kernel)
        tiles = _pair(stride or kernel) == kernel and _pair(dilation) == (1, 1)
        if not tiles or _pair(padding) != (0, 0) or ceil or max(kernel) > 3:
            return copy
        self.applied["pooling without indices"] = None
        pool = _tile_maxima if self._device.type == "cpu" else F.max_pool2d
        if self._only_source(node) is not None and x.op in _RELUS and x.args:
            return copy.with_op(torch.relu, copy.with_op(pool, x.args[0], kernel))
        return copy.with_op(pool, x, kernel)

    def _channels_last(self, node: Node, copy: Node) -> Node:
        """The CPU's convolutions otherwise reorder their input and their output at every call."""
        if node.op is not torch.conv2d or self._device.type != "cpu":
            return copy
        x, weight, *rest = arguments(copy)
        if len(x.shape) != 4 or node.dtype is not torch.float32:
            return copy
        self.applied["channels last"] = None
        x = x if isinstance(x, Node) else channels_last(x)
        return copy.with_op(torch.conv2d, x, self._once(weight, channels_last, weight), *rest)

    def _only_source(self, node: Node) -> Node | None:
        first = node.args[0] if node.args else None
        return first if isinstance(first, Node) and self._uses[first] == 1 else None

    def _once(self, like: Any, op: Callable[..., Tensor], *args: Any) -> Node:
        """Return one node for all the batches that derive the same thing from the weights."""
        key = (op, *(id(x) if isinstance(x, Node | Tensor) else x for x in args))
        return self._derived.setdefault(key, Node(op, args, {}, like.shape, like.dtype))


def _split_softmax(node: Node, copy: Node) -> Node:
    """Spell out a costly cross-entropy, so that the samples' own losses can share its softmax."""
    if node.op is not F.cross_entropy:
        return copy
    x, target, weight, average, ignored, reduce, reduction, smoothing = arguments(copy)
    is_usual = average is reduce is None and not smoothing and target.dtype is torch.int64
    if not (is_usual and isinstance(x, Node) and x.shape and x.shape[1:2] >= (_MANY_CLASSES,)):
        return copy
    logarithms = x.with_op(torch.log_softmax, x, 1, x.dtype)
    options = {"ignore_index": ignored, "reduction": reduction}
    return copy.with_op(F.nll_loss, logarithms, target, weight, **options)


def in_place(outputs: Sequence[Any], fresh: Sequence[Any] = (), *, sums: bool = True) -> list[Any]:
    """Let ReLUs and sums overwrite a result that nothing else needs.

    Args:
        fresh: Further calls whose results share no memory.
        sums: False under vmap, where the other term may have an axis more.
    """
    uses = _uses(outputs)
    owners = (F.linear, F.batch_norm, _tile_maxima, *CONVOLUTIONS, *_ADDS, *fresh)

    def rule(node: Node, copy: Node) -> Node:
        if node.op not in (*_RELUS, *_ADDS):
            return copy
        for index, x in enumerate(node.args):
            is_reusable = isinstance(x, Node) and uses[x] == 1 and x.op in owners
            if is_reusable and (x.shape, x.dtype) == (node.shape, node.dtype):
                if node.op in _RELUS:
                    return copy.with_op(Tensor.relu_, copy.args[0])
                if sums and len(node.args) == 2 and not node.kwargs:
                    return copy.with_op(Tensor.add_, copy.args[index], copy.args[1 - index])
        return copy

    return rewrite(outputs, rule)


def for_vmap(outputs: Sequence[Any]) -> list[Any]:
    """Spell out the usual cross-entropy, which vmap would otherwise take apart in Python."""

    def rule(node: Node, copy: Node) -> Node:
        if node.op is not F.cross_entropy:
            return copy
        x, target, weight, average, ignored, reduce, reduction, smoothing = arguments(copy)
        usual = weight is average is reduce is None and reduction != "sum" and not smoothing
        indices = isinstance(target, Tensor) and target.dtype is torch.int64 and target.ndim == 1
        if usual and indices and len(x.shape) == 2 and not (target == ignored).any():
            return copy.with_op(_cross_entropy, x, target[:, None], reduction)
        return copy

    return rewrite(outputs, rule)


def with_onednn(outputs: Sequence[Any]) -> list[Any]:
    """Leave large linear layers to oneDNN, on the CPUs on which torch's own choice is slow."""
    if (faster := torch_compat.faster_linear()) is None:
        return list(outputs)

    def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        is_plain = x.is_cpu and not torch.is_autocast_enabled("cpu")
        return faster(x, weight, bias) if is_plain else F.linear(x, weight, bias)

    def rule(node: Node, copy: Node) -> Node:
        return copy.with_op(linear, *arguments(copy)) if _is_large_linear(node) else copy

    return rewrite(outputs, rule)


def uses_onednn(outputs: Sequence[Any], device: torch.device) -> bool:
    """Tell whether `with_onednn` makes a difference."""
    is_slow = device.type == "cpu" and torch_compat.faster_linear() is not None
    return is_slow and any(map(_is_large_linear, in_order(outputs)))


def _is_large_linear(node: Node) -> bool:
    if node.op is not F.linear or node.dtype is not torch.float32:
        return False
    x, weight, bias = arguments(node)
    is_usual = len(x.shape) > 1 and len(weight.shape) == 2
    is_usual = is_usual and (bias is None or bias.shape == weight.shape[:1])
    return bool(is_usual and x.shape.numel() * weight.shape[0] >= _LARGE_PRODUCT)


def arguments(node: Node) -> list[Any]:
    """Return all of a layer's arguments in order, however they were passed."""
    defaults = _SIGNATURES[node.op]
    return list((defaults | dict(zip(defaults, node.args, strict=False)) | node.kwargs).values())


def channels_last(tensor: Tensor) -> Tensor:
    # Unlike `contiguous`, this sets the strides of a single channel too, and works under vmap.
    moved = tensor.permute(0, 2, 3, 1)
    return moved.reshape(-1).view(moved.shape).permute(0, 3, 1, 2)


def _norm_scale(variance: Tensor, gain: Tensor | None, eps: float) -> Tensor:
    scale = (variance + eps).rsqrt()
    return scale if gain is None else gain * scale


def scale_rows(weight: Tensor, scale: Tensor) -> Tensor:
    return weight * scale.view(-1, *[1] * (weight.ndim - 1))


def _shifted(bias: Tensor | None, mean: Tensor, scale: Tensor, shift: Tensor | None) -> Tensor:
    scaled = (-mean if bias is None else bias - mean) * scale
    return scaled if shift is None else scaled + shift


def _cross_entropy(logits: Tensor, labels: Tensor, reduction: str) -> Tensor:
    wide = torch.promote_types(logits.dtype, torch.float32)  # as under autocast
    if logits.shape[1] < _FEW_CLASSES:  # too few to fill a vector unit, unlike the samples
        picked = logits.T.log_softmax(0, dtype=wide).gather(0, labels.T)
    else:
        picked = logits.log_softmax(1, dtype=wide).gather(1, labels)
    return -(picked.flatten() if reduction == "none" else picked.mean())


def _tile_maxima(x: Tensor, kernel: tuple[int, ...]) -> Tensor:
    if max(kernel) == 1:
        return x.clone()
    for axis, width in zip((-2, -1), kernel, strict=True):
        x, *others = x.unfold(axis, width, width).unbind(-1)
        for other in others:
            x = torch.maximum(x, other)
    return x


def _pair(value: Any) -> tuple[int, ...]:
    return (value, value) if isinstance(value, int) else (value[0], value[-1])


def _uses(outputs: Sequence[Any]) -> Counter[Node]:
    sources = (source for node in in_order(outputs) for source in node.sources)
    return Counter([*sources, *(output for output in outputs if isinstance(output, Node))])
