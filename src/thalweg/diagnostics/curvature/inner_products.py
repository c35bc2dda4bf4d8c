"""Inner products of vectors with an entry for each parameter, to about their rounding error."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from thalweg.diagnostics.curvature.results import Floats

# The CPU's kernels add up in order, so in float32 the norm of 10⁸ entries is off by 1%. A GPU's add
# up as a tree, and need no blocks.
_CPU_BLOCK = 2**18


def inner_products(rows: Tensor, vector: Tensor) -> Floats:
    """Return each row's inner product with `vector`. Only these numbers leave the device."""
    return np.array(_in_blocks(torch.mv, rows, vector).tolist())


def dot(first: Tensor, second: Tensor) -> float:
    """Return the inner product of two flat vectors."""
    return float(_in_blocks(torch.dot, first, second))


def norm(vector: Tensor) -> float:
    """Return the Euclidean norm of a flat vector, also if the squares of its entries underflow."""
    square = dot(vector, vector)
    if square < len(vector) * torch.finfo(vector.dtype).tiny and (peak := vector.abs().max()):
        return float(peak) * norm(vector / peak)
    return math.sqrt(square)


def _in_blocks(product: Callable[[Tensor, Tensor], Tensor], left: Tensor, right: Tensor) -> Tensor:
    if not right.is_cpu or len(right) <= _CPU_BLOCK:
        return product(left, right)
    blocks = left.split(_CPU_BLOCK, dim=-1), right.split(_CPU_BLOCK)
    return torch.stack(list(map(product, *blocks))).sum(0)
