"""The Hessian of the loss: eigenvalues, trace and density, for any model."""

from thalweg.diagnostics.curvature.double_backward import NoCurvatureError
from thalweg.diagnostics.curvature.eigenvalues import hessian_product, lowest, sharpness
from thalweg.diagnostics.curvature.probe import sharpness_probe
from thalweg.diagnostics.curvature.results import Eigenpairs, Spectrum, Trace
from thalweg.diagnostics.curvature.spectrum import spectrum, trace

__all__ = [
    "Eigenpairs",
    "NoCurvatureError",
    "Spectrum",
    "Trace",
    "hessian_product",
    "lowest",
    "sharpness",
    "sharpness_probe",
    "spectrum",
    "trace",
]
