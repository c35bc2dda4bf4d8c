"""Lanczos' method with thick restarts (Wu and Simon, 2000), on the Hessian's device."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from thalweg.core.notices import warn
from thalweg.diagnostics.curvature.double_backward import require_symmetry
from thalweg.diagnostics.curvature.hessian import Hessian
from thalweg.diagnostics.curvature.inner_products import dot, inner_products, norm
from thalweg.diagnostics.curvature.results import Floats

_BASIS = 10  # vectors for one eigenpair. More save few products, and cost more to keep orthogonal.
_MOST_RESTARTS = 300
# A tolerance that is relative to the eigenvalue is out of reach for one at zero. Adding this share
# of the spectrum's scale makes it absolute there.
_FLOOR = 0.01


class RitzPairs(NamedTuple):
    """Approximate eigenvalues, outermost first, and their unit vectors as rows.

    Attributes:
        bounds: The residual that the tolerance allows each.
    """

    values: Floats
    vectors: Tensor
    bounds: Floats


def lanczos(
    hessian: Hessian, k: int, sign: int, tolerance: float, known: Tensor, attempt: int
) -> RitzPairs:
    """Find the k largest (`sign` 1) or lowest (−1) eigenpairs that one starting vector sees.

    Args:
        known: Orthonormal rows. The search stays orthogonal to them.
        attempt: Chooses the starting vector.
    """
    starts = (hessian.gaussian("start", attempt, number) for number in itertools.count())
    room = _BASIS + 2 * (k - 1)
    basis = _Basis(hessian, min(room, hessian.size - len(known)), known, starts)
    scale, restarts = 0.0, 0
    while True:
        basis.extend()
        values, rotation = np.linalg.eigh(basis.projected[: basis.count, : basis.count])
        values, rotation = values[::-sign], rotation[:, ::-sign]
        scale = max(scale, np.abs(values).max())
        sizes = np.abs(values[:k]) + _FLOOR * scale
        residuals = np.abs(basis.coupling @ rotation[:, :k])
        is_full = basis.count == len(basis.rows)
        # Not before the basis has been full, since a random vector passes for an eigenvector of
        # the bulk as long as an outlier is hidden in it.
        if (restarts or is_full) and (residuals <= tolerance * sizes).all():
            break
        if is_full:
            if (restarts := restarts + 1) > _MOST_RESTARTS:
                warn(
                    f"The eigenvalues lie too close together to reach tolerance={tolerance:.1g}, "
                    f"so the search has stopped at {(residuals / sizes).max():.1g}."
                )
                break
            # The next few too, since they hold what was learnt about the neighbours.
            kept = (k + basis.count) // 2
            basis.restart(values[:kept], rotation[:, :kept])
    return RitzPairs(values[:k].copy(), basis.combined(rotation[:, :k]), tolerance * sizes)


def _orthogonalize(vector: Tensor, *bases: Tensor) -> Floats:
    """Take from `vector` its part along these orthonormal rows. Return its overlaps with them."""
    overlaps = [np.zeros(0)]
    for rows in filter(len, bases):
        overlaps.append(inner_products(rows, vector))
        vector.addmv_(rows.T, vector.new_tensor(overlaps[-1]), alpha=-1)
    return np.concatenate(overlaps)


class _Basis:
    """Orthonormal rows Q with HQᵀ = QᵀT + rcᵀ, for a unit vector r that is orthogonal to them.

    Attributes:
        rows: Q, of which the first `count` are in use.
        projected: T.
        coupling: c.
    """

    def __init__(
        self, hessian: Hessian, room: int, known: Tensor, starts: Iterator[Tensor]
    ) -> None:
        self._hessian, self._known, self._starts = hessian, known, starts
        self.rows = known.new_empty(room, hessian.size)
        self.projected, self.coupling, self.count = np.zeros((room, room)), np.zeros(0), 0
        self._residual: tuple[Tensor, float] | None = None  # r times a length, and that length

    def extend(self) -> None:
        """Add r as a row, at the cost of one product."""
        last, rows = self.count, self.rows[: self.count + 1]
        torch.div(*(self._residual or self._random_vector()), out=rows[last])
        self._residual = None
        following = self._hessian(rows[last])
        for place in np.flatnonzero(self.coupling).tolist():
            following.sub_(rows[place], alpha=self.coupling[place])
        diagonal = dot(rows[last], following)
        following.sub_(rows[last], alpha=diagonal)
        self.projected[last, : last + 1] = *self.coupling, diagonal  # `eigh` reads this triangle

        # For a symmetric matrix these overlaps are rounding errors, which would grow if left in.
        overlaps = _orthogonalize(following, rows, self._known)
        if last == 1 and not (len(self._known) or self._hessian.is_symmetric):
            first, off = self.projected[0, 0], self.coupling[0]
            require_symmetry(off * overlaps[0], first**2 + off**2)
        length = norm(following)
        if length < np.linalg.norm(overlaps):  # so what is left is not orthogonal yet
            _orthogonalize(following, rows, self._known)
            length = norm(following)

        self.count += 1
        self.coupling = np.zeros(self.count)
        # Else the rows hold all that their start can reach, and the next is a new start.
        if length > torch.finfo(rows.dtype).eps * np.abs(self.projected).max():
            self.coupling[last], self._residual = length, (following, length)

    def restart(self, values: Floats, rotation: Floats) -> None:
        """Keep only these eigenpairs of T."""
        # In place, a few columns at a time, so that no second basis is needed.
        for columns in self.rows.split(max(self._hessian.size // len(self.rows), 2**12), dim=1):
            columns[: len(values)] = _combined(columns, rotation)
        self.count, self.coupling = len(values), self.coupling @ rotation
        self.projected[:] = 0
        self.projected[: self.count, : self.count] = np.diag(values)

    def combined(self, rotation: Floats) -> Tensor:
        """Return the vectors that these eigenvectors of T stand for."""
        self._residual = None
        return _combined(self.rows[: self.count], rotation)

    def _random_vector(self) -> tuple[Tensor, float]:
        vector = next(self._starts)
        for _ in range(2):
            _orthogonalize(vector, self.rows[: self.count], self._known)
        return vector, norm(vector)


def _combined(rows: Tensor, shares: Floats) -> Tensor:
    result = rows.new_empty(shares.shape[1], rows.shape[1])
    # Not as one matrix product, which the program may have allowed to run in TensorFloat-32.
    for row, column in zip(result, rows.new_tensor(shares.T.copy()), strict=True):
        torch.mv(rows.T, column, out=row)
    return result
