"""What a program need not compute afresh at each point of a plane.

Whatever depends only on weights that do not move is a constant. And a layer whose input is
constant has an output that is linear in the plane's coordinates, so three products serve every
point.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from thalweg.diagnostics.landscape.point_results import Floats
from thalweg.diagnostics.landscape.traced import rewrites
from thalweg.diagnostics.landscape.traced.program import Node, Program, in_order, rewrite
from thalweg.diagnostics.landscape.traced.tracer import BUDGET
from thalweg.diagnostics.landscape.weight_plane import CONSTANT, CURVED, LINEAR, WeightPlane

MIXTURE = ""  # the input that holds `mixture(...)`; no weight has this name
_LEAST_FAN_IN = 16  # with fewer, the product is cheaper than reading three of its results
_LAYERS = (F.linear, *rewrites.CONVOLUTIONS)
_PRODUCTS = (torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.mm, Tensor.mm)
_MOVES = (rewrites.channels_last, torch.t, Tensor.t, Tensor.transpose, Tensor.reshape)


def hoist(
    outputs: Sequence[Any], plane: WeightPlane, corners: Floats
) -> tuple[list[Any], list[str]]:
    """Return the outputs with what can be computed now filled in, and the names of the savings.

    Args:
        corners: The origin, and a point on each axis at the plane's scale.
    """
    nodes, degrees, degree = in_order(outputs), plane.degrees(), dict[Node, int]()
    for node in nodes:
        degree[node] = _degree(node, degree) if node.op else degrees[node.name]
    moving = (node for node in nodes if degree[node])
    needed = [*(s for node in moving for s in node.sources), *outputs]
    fixed = [*dict.fromkeys(n for n in needed if isinstance(n, Node) and n.op and not degree[n])]
    if any(node.shape is None for node in fixed) or (room := BUDGET - sum(map(_bytes, fixed))) < 0:
        fixed, room = [], BUDGET
    linear = []
    for node in nodes:
        if degree[node] == LINEAR and fan_in(node) >= _LEAST_FAN_IN and 3 * _bytes(node) <= room:
            linear.append(node)
            room -= 3 * _bytes(node)

    def run(wanted: list[Node], point: Floats) -> list[Tensor]:
        program = Program(wanted)
        weights = dict(zip(program.names, plane.write(point, program.names), strict=True))
        # A view of a weight that does not move, such as its transpose, needs no copy.
        steady = {w.untyped_storage() for name, w in weights.items() if not degrees[name]}
        return [
            r if r.untyped_storage() in steady else r.clone() for r in program(*weights.values())
        ]

    known: dict[Node, Any] = dict(zip(fixed, run(fixed, corners[0]), strict=True))
    share = Node(None, name=MIXTURE)
    results = [run(linear, corner) for corner in corners]
    while linear:
        node = linear.pop()
        known[node] = node.with_op(mix, share, *_basis([result.pop() for result in results]))
    savings = ["constant layers"] * any(map(fan_in, in_order(fixed)))
    savings += ["first-layer reuse"] * (len(known) > len(fixed))
    return rewrite(outputs, lambda node, copy: known.get(node, copy)), savings


def mixture(points: Floats, corners: Floats) -> Floats:
    """Return each point's share of the origin's result, and of the step to each other corner."""
    return np.column_stack([np.ones(len(points)), points / corners[1:].diagonal()])


def mix(share: Tensor, basis: Tensor, shape: torch.Size, axes: list[int]) -> Tensor:
    # Not in low precision, which would cost a copy of the basis and save nothing.
    with torch.autocast(basis.device.type, enabled=False):
        return (share.to(basis.dtype)[None] @ basis).view(shape).permute(axes)


def _basis(results: list[Tensor]) -> tuple[Tensor, torch.Size, list[int]]:
    """Lay the results out as rows, in the order of their memory."""
    order = sorted(range(results[0].ndim), key=lambda axis: -results[0].stride()[axis])
    basis = torch.stack([result.permute(order) for result in results])
    basis[1:] -= basis[0]
    return basis.view(len(results), -1), basis.shape[1:], np.argsort(order).tolist()


def _degree(node: Node, known: Mapping[Node, int]) -> int:
    def of(value: Any) -> int:
        return known[value] if isinstance(value, Node) else CONSTANT

    if not any(known[source] for source in node.sources):
        return CONSTANT
    if node.op in _LAYERS:
        x, weight, bias, *_ = rewrites.arguments(node)
        return min(max(of(x) + of(weight), of(bias)), CURVED)
    if node.op in (*_PRODUCTS, *_MOVES, rewrites.scale_rows):
        return min(sum(map(of, node.sources)), CURVED)
    return CURVED


def fan_in(node: Node) -> int:
    """Count the multiplications behind each entry of a layer's result. 0 for any other call."""
    if node.dtype not in (torch.float32, torch.float64):
        return 0  # differences of rounded results would lose too many digits
    return _inner_size(node)


def _inner_size(node: Node) -> int:
    if node.op is torch.addmm and len(node.args) == 3:  # GPT-2's layers
        return int(node.args[1].shape[-1])
    if node.op in _LAYERS:
        return math.prod(rewrites.arguments(node)[1].shape[1:])
    return int(node.args[0].shape[-1]) if node.op in _PRODUCTS and node.args else 0


def products(node: Node) -> int:
    """Estimate a call's multiplications. Attention and recurrent layers are single calls."""
    if node.shape is not None and (inner := _inner_size(node)):
        return inner * node.shape.numel()
    matrices = [s.shape for s in node.sources if not s.op and s.shape and len(s.shape) == 2]
    shapes = (getattr(x, "shape", None) for x in node.args)
    if len(matrices) < 2 or (first := next(filter(None, shapes), None)) is None:
        return 0
    return math.prod(first[:-1]) * sum(matrix.numel() for matrix in matrices)


def _bytes(node: Node) -> int:
    assert node.shape is not None
    assert node.dtype is not None
    return node.shape.numel() * node.dtype.itemsize
