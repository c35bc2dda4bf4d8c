"""The planes that `landscape` and `landscapes` take as `along`."""

from thalweg.diagnostics.landscape.planes import PCA, Directions, Hessian, Random, Shared, Through
from thalweg.diagnostics.landscape.trajectory import NoPlaneError

__all__ = ["PCA", "Directions", "Hessian", "NoPlaneError", "Random", "Shared", "Through"]
