"""Gradient freezing, less-BN, LARS and DimReduce, for a `Recipe` or for any PyTorch loop."""

from thalweg.engine.boost.dim_reduce import DimReduce, DimReduceOptimizer
from thalweg.engine.boost.freezing import Freeze, Freezer
from thalweg.engine.boost.less_bn import LessBN, less_bn
from thalweg.engine.boost.settings import Boost
from thalweg.engine.boost.wrappers import Centralized, Lars, LarsWrapper

__all__ = [
    "Boost",
    "Centralized",
    "DimReduce",
    "DimReduceOptimizer",
    "Freeze",
    "Freezer",
    "Lars",
    "LarsWrapper",
    "LessBN",
    "less_bn",
]
