"""Less-BN: one BatchNorm for each residual block, and a normalised head."""

import copy
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

import torch
from torch import fx, nn

from thalweg.core.checks import check_bool, unknown
from thalweg.core.models import plain_name, unwrap
from thalweg.core.notices import warn
from thalweg.core.settings import Settings
from thalweg.core.thinned import thin, thinning_of
from thalweg.core.torch_compat import BatchNorm

_ADDITIONS = {operator.add, operator.iadd, torch.add, "add", "add_"}


@dataclass(frozen=True, kw_only=True)
class LessBN(Settings):
    """What makes up for the removed BatchNorms.

    Args:
        normalized_head: The last linear layer, or the one of this name, becomes a learned
            multiple of a cosine.
        centralize: The optimizer is wrapped in `Centralized`.
    """

    normalized_head: bool | str = True
    centralize: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.normalized_head, str):
            check_bool("normalized_head", self.normalized_head)
        check_bool("centralize", self.centralize)


def less_bn(model: nn.Module, *, normalized_head: bool | str = True) -> nn.Module:
    """In each residual block, keep only the main branch's last BatchNorm. Changes `model`.

    Blocks are found by tracing with `torch.fx`, whatever their classes are called: a sum of two
    branches from one tensor, of which the main one has more layers with weights. Call this before
    making the optimizer. A second call changes nothing.

    Example:
        >>> class Block(nn.Sequential):
        ...     def forward(self, x):
        ...         return x + super().forward(x)
        >>> block = Block(nn.BatchNorm1d(2), nn.Linear(2, 2), nn.BatchNorm1d(2))
        >>> [type(layer).__name__ for layer in less_bn(block, normalized_head=False)]
        ['RemovedNorm', 'Linear', 'BatchNorm1d']
    """
    if any(thinning_of(model)):
        return model
    inner = unwrap(model)
    layers = dict(inner.named_modules())
    # A copy, since tracing runs the user's code and leaves constants in the module.
    held = (value for layer in layers.values() for value in vars(layer).values())
    shared = {id(t): t for t in [*inner.parameters(), *held] if isinstance(t, torch.Tensor)}
    graphs = list(_graphs(copy.deepcopy(inner, shared), ""))
    kept, surplus = set(), set()
    for graph, prefix in graphs:
        for main, shortcut in _residuals(graph, prefix, layers):
            norms = [name for name in main if isinstance(layers[name], BatchNorm)]
            if norms:
                kept.add(norms[-1])
                surplus |= {n for n in (*main, *shortcut) if isinstance(layers[n], BatchNorm)}
    if not (removed := sorted(surplus - kept)):
        warn("Less-BN found no residual block with more than one BatchNorm, so it removes none.")

    whole = graphs[0][0] if graphs and not graphs[0][1] else None
    head = _head(normalized_head, layers, whole) if normalized_head else None
    thin(model, [plain_name(name) for name in removed], head)
    return model


def _head(wanted: bool | str, layers: dict[str, nn.Module], graph: fx.Graph | None) -> str:
    order = list(layers) if graph is None or wanted is not True else _called([*graph.nodes], "")
    linear = [plain_name(name) for name in order if name and isinstance(layers[name], nn.Linear)]
    if not linear:
        raise ValueError(
            "The model has no nn.Linear inside it to become the normalised head. "
            "Use normalized_head=False."
        )
    if isinstance(wanted, str):
        if wanted not in linear:
            raise unknown("linear layer", wanted, linear)
        return wanted
    if graph is None and len(linear) > 1:
        warn(
            f"The model cannot be traced, so less-BN takes {linear[-1]!r}, which was defined last, "
            "for its head. To choose, pass normalized_head=<the layer's name>."
        )
    return linear[-1]


class _Tracer(fx.Tracer):
    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        is_sought = isinstance(m, BatchNorm | nn.Linear)  # also a subclass of the user's
        return is_sought or super().is_leaf_module(m, module_qualified_name)


def _graphs(module: nn.Module, prefix: str) -> Iterator[tuple[fx.Graph, str]]:
    """Trace the module or, where its code defies tracing, each of its children."""
    try:
        yield _Tracer().trace(module), prefix
    except Exception:  # tracing can raise anything that the user's code can
        for name, child in module.named_children():
            if any(isinstance(layer, BatchNorm) for layer in [*child.modules()][1:]):
                yield from _graphs(child, f"{prefix}{name}.")


def _residuals(
    graph: fx.Graph, prefix: str, layers: dict[str, nn.Module]
) -> Iterator[list[list[str]]]:
    """Yield the layers of the main branch and of the shortcut, for each innermost residual sum."""
    sources: dict[fx.Node, set[fx.Node]] = {}
    sums: set[fx.Node] = set()
    for node in graph.nodes:
        inputs = node.all_input_nodes
        sources[node] = {node}.union(*(sources[earlier] for earlier in inputs))
        if node.op == "call_module" or node.target not in _ADDITIONS or len(inputs) != 2:
            continue
        left, right = (sources[earlier] for earlier in inputs)
        if left & right and not (left ^ right) & sums:
            branches = [
                _called([n for n in graph.nodes if n in own], prefix)
                for own in (left - right, right - left)
            ]
            if any(isinstance(layers[name], BatchNorm) for name in chain(*branches)):
                sums.add(node)
                yield sorted(branches, key=lambda b: -sum(hasattr(layers[n], "weight") for n in b))


def _called(nodes: list[fx.Node], prefix: str) -> list[str]:
    return [f"{prefix}{node.target}" for node in nodes if node.op == "call_module"]
