"""DimReduce: quasi-Newton steps in the few directions that an earlier run moved in.

After Li et al., "Low dimensional trajectory hypothesis is true" (2022).
"""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from thalweg.core import files, models
from thalweg.core.checks import check_fraction, check_int, check_nonnegative
from thalweg.core.settings import Settings
from thalweg.weights.files import read_weights
from thalweg.weights.subspace import principal_axes

_COMPONENTS = 32
_LEAST_CURVATURE = 1e-20


@dataclass(frozen=True, eq=False)
class DimReduce(Settings):
    """A basis, or the snapshots to take one from, and the constants of the step.

    Args:
        source: An earlier `Run` of the same model, or a list of checkpoint files or state dicts,
            at least `n_components + 1`. Or the basis itself: a matrix with a row for each
            direction, and a column for each entry of the trainable parameters.
        n_components: How many principal axes to take from the snapshots: 32.
        rho: The second step length that the line search tries, after 1.
        sigma: The share of the predicted fall in the loss that a step must achieve.
        gamma: The momentum of the part of the gradient that the basis misses.
        alpha: The rate of that part.
    """

    source: Any
    _: KW_ONLY
    n_components: int | None = None
    rho: float = 0.55
    gamma: float = 0.9
    alpha: float = 0.001
    sigma: float = 0.4

    def __post_init__(self) -> None:
        source = getattr(self.source, "snapshots", self.source)
        if isinstance(source, Tensor) and source.ndim == 2:
            if self.n_components not in (None, len(source)):
                raise ValueError(
                    f"n_components={self.n_components}, but the basis has {len(source)}."
                )
            self._set(source=source.detach().clone(), n_components=len(source))
        elif isinstance(source, list | tuple) or source is not self.source:
            listed = source.values() if isinstance(source, Mapping) else source
            asked = _COMPONENTS if self.n_components is None else self.n_components
            k = check_int("n_components", asked, least=1)
            self._set(source=_Snapshots(listed), n_components=k)
            if len(self.source) <= k:
                raise ValueError(
                    f"n_components={k} needs at least {k + 1} snapshots, got {len(self.source)}. "
                    "Lower it, or keep more in the earlier run with fit(snapshots=...)."
                )
        else:
            raise TypeError(
                "DimReduce takes a Run, a list of checkpoints or a matrix, got "
                f"{type(source).__name__}. For a run's folder, pass Run.open(path)."
            )
        self._set(
            rho=check_fraction("rho", self.rho),
            gamma=check_fraction("gamma", self.gamma),
            sigma=check_fraction("sigma", self.sigma),
            alpha=check_nonnegative("alpha", self.alpha),
        )


class _Snapshots(tuple[Any, ...]):
    """Snapshots count by their content, wherever they are kept."""

    def __fingerprint__(self) -> list[Any]:
        return [files.checksum(Path(s)) if isinstance(s, str | os.PathLike) else s for s in self]


class DimReduceOptimizer(Optimizer):
    """BFGS with a short line search within the basis, and momentum descent outside it.

    It has no learning rate. Its basis is no part of its state, so make it from the same source
    to resume.

    Example:
        >>> model = nn.Linear(2, 1, bias=False)
        >>> optimizer = DimReduceOptimizer(model, DimReduce(torch.eye(2)))
        >>> def closure():
        ...     optimizer.zero_grad()
        ...     loss = model.weight.square().sum() / 2
        ...     loss.backward()
        ...     return loss
        >>> _ = optimizer.step(closure)
        >>> bool(model.weight.any())
        False
    """

    def __init__(self, model: nn.Module, settings: DimReduce) -> None:
        trainable = {n: p for n, p in models.parameters_of(model).items() if p.requires_grad}
        if any(parameter.is_complex() for parameter in trainable.values()):
            raise ValueError("DimReduce is for real parameters, and the model has complex ones.")
        super().__init__(trainable.values(), {"lr": settings.alpha})
        self._settings = settings
        self._parameters = list(trainable.values())
        weights = _flat(self._parameters)
        basis = settings.source
        if not isinstance(basis, Tensor):
            basis = _principal_basis(basis, model, list(trainable), settings.n_components or 0)
        if basis.shape[1] != len(weights):
            raise ValueError(
                f"The basis has {basis.shape[1]} columns, but the model has {len(weights)} "
                "trainable parameters. Is it this model's?"
            )
        self._basis = basis.to(weights)
        zero = weights.new_zeros(len(basis))
        self.state[self._parameters[0]] = {
            "inverse_hessian": torch.eye(len(basis)).to(weights),
            "last_move": zero,
            "last_slope": zero,
            "momentum": torch.zeros_like(weights),
        }

    @torch.no_grad()
    def step(self, closure: Callable[[], Any], trial: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        """Make one update.

        Args:
            closure: Clears the gradients, and computes the loss and its gradient on one batch.
            trial: Computes only that loss, for the line search. By default `closure` does.
        """
        settings, basis, state = self._settings, self._basis, self.state[self._parameters[0]]
        closure = torch.enable_grad()(closure)
        loss = closure()
        start, level = _flat(self._parameters), float(loss)
        grad = _flat([torch.zeros_like(p) if p.grad is None else p.grad for p in self._parameters])
        slope = basis @ grad
        inverse = _bfgs(state["inverse_hessian"], state["last_move"], slope - state["last_slope"])
        direction = -inverse @ slope
        move, promised = direction @ basis, settings.sigma * float(slope @ direction)

        end = start
        try:
            for length in (1.0, settings.rho):
                self._write(start + length * move)
                if float((trial or closure)()) < level + length * promised:
                    end = start + length * move
                    state.update(
                        inverse_hessian=inverse, last_slope=slope, last_move=length * direction
                    )
                    break
            state["momentum"] = settings.gamma * state["momentum"] + grad - slope @ basis
            end = end - settings.alpha * state["momentum"]
        finally:
            self._write(end)
        return loss

    def _write(self, weights: Tensor) -> None:
        pieces = weights.split([parameter.numel() for parameter in self._parameters])
        for parameter, piece in zip(self._parameters, pieces, strict=True):
            parameter.copy_(piece.view(parameter.shape))


def _bfgs(inverse: Tensor, move: Tensor, change: Tensor) -> Tensor:
    """Update the inverse Hessian, if the slope's change along the last move shows curvature."""
    curvature = change @ move
    if not curvature > _LEAST_CURVATURE:
        return inverse
    shear = torch.eye(len(move)).to(move) - change.outer(move) / curvature
    return shear.T @ inverse @ shear + move.outer(move) / curvature


def _principal_basis(
    snapshots: Sequence[Any], model: nn.Module, names: list[str], k: int
) -> Tensor:
    read = (read_weights(one, model, f"snapshot {at}") for at, one in enumerate(snapshots))
    axes = principal_axes([{name: w.parameters[name] for name in names} for w in read], k).axes
    if len(axes) < k:
        raise ValueError(
            f"The snapshots span only {len(axes)} directions, not n_components={k}. Lower that."
        )
    return torch.stack([_flat(list(axis.values())) for axis in axes])


def _flat(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors])
