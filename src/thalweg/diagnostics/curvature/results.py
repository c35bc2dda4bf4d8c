"""The results of the curvature functions: eigenpairs, the trace, the spectrum and stability."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from thalweg.core.checks import check_int, check_positive
from thalweg.diagnostics.result_file import SavedResult

Floats = NDArray[np.float64]


@dataclass(frozen=True, eq=False, repr=False)
class Eigenpairs:
    """Eigenvalues from one end of the Hessian's spectrum, the outermost first.

    Attributes:
        eigenvalues: Shape (k,).
        eigenvectors: One dict for each, of trainable parameter name to tensor on the CPU. They
            are orthonormal, and the entry of largest magnitude is positive.
        samples: How many samples the loss is a mean over.
    """

    eigenvalues: Floats
    eigenvectors: list[dict[str, Tensor]]
    samples: int

    def __repr__(self) -> str:
        return f"<Eigenpairs {', '.join(f'{value:.4g}' for value in self.eigenvalues)}>"


class Trace(NamedTuple):
    """An estimate of the Hessian's trace, and its standard error."""

    value: float
    error: float


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Spectrum(SavedResult):
    """The Hessian's eigenvalues: both ends, their sum and their distribution.

    Attributes:
        top: The largest, descending. The first is the sharpness.
        lowest: The lowest, ascending. A negative one is a direction that curves down.
        trace: The sum of all.
        trace_error: Its standard error.
        nodes: Ascending. With `weights`, a discrete distribution that stands in for that of all
            the eigenvalues. `density` smooths it.
        weights: The share of the eigenvalues that each node stands for. They sum to 1.
        parameters: The number of eigenvalues, which is that of the trainable parameters.
        samples: How many samples the loss is a mean over.
    """

    top: Floats
    lowest: Floats
    trace: float
    trace_error: float
    nodes: Floats
    weights: Floats
    parameters: int
    samples: int

    def density(self, *, points: int = 512, width: float | None = None) -> tuple[Floats, Floats]:
        """Return evenly spaced eigenvalues, and the density at each, which integrates to 1.

        Args:
            width: The deviation of the Gaussian that smooths it. By default 1% of the range.
        """
        low, high = min(self.lowest[0], self.nodes[0]), max(self.top[0], self.nodes[-1])
        if width is None:
            width = 0.01 * (max(high - low, 1e-3 * abs(high)) or 1.0)
        width = check_positive("width", width)
        x = np.linspace(low - 4 * width, high + 4 * width, check_int("points", points, least=2))
        bumps = np.exp(-0.5 * np.square((x[:, None] - self.nodes) / width))
        return x, bumps @ self.weights / (width * np.sqrt(2 * np.pi))

    def __repr__(self) -> str:
        return (
            f"<Spectrum from {self.lowest[0]:.4g} to {self.top[0]:.4g}, "
            f"trace {self.trace:.4g} ± {self.trace_error:.2g}>"
        )


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Stability(SavedResult):
    """How near an update is to diverging, and how noisy the gradient is.

    Attributes:
        lr: The rate of the next update. NaN where a plain gradient step was measured.
        critical_rate: The smallest rate at which that update raises the loss. 0 if it points
            uphill, as momentum can, and infinite if none was found.
        critical_sharpness: 2 / `critical_rate`.
        preconditioned_sharpness: The largest eigenvalue of the Hessian, after the optimizer's
            scaling of each weight. NaN for optimizers other than SGD, Adam and AdamW.
        edge: The edge of stability: the preconditioned sharpness above which `lr` diverges on a
            quadratic. NaN for those other optimizers, and without one.
        noise_scale: The batch size at which the gradient's noise is as large as its mean, in the
            unit of a batch's weight. Infinite if the samples cannot tell that mean from 0.
        samples: How many samples the loss is a mean over.
        note: What could not be measured as asked, and why. Empty if all could.
    """

    lr: float
    critical_rate: float
    critical_sharpness: float
    preconditioned_sharpness: float
    edge: float
    noise_scale: float
    samples: int
    note: str = ""

    def __repr__(self) -> str:
        return (
            f"<Stability: lr {self.lr:.3g}, critical rate {self.critical_rate:.3g}, preconditioned "
            f"sharpness {self.preconditioned_sharpness:.4g}, edge {self.edge:.4g}, "
            f"noise scale {self.noise_scale:.3g}>"
        )
