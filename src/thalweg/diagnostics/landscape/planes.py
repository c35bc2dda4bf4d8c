"""The ways to choose a plane. Each is a description: nothing is read until it is measured."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from torch import nn

from thalweg.core.checks import check_int, known_name
from thalweg.diagnostics.landscape.directions import NORMALIZATIONS
from thalweg.runs.run import Run
from thalweg.weights.files import Checkpoint

Model = nn.Module | Run | Checkpoint
Series = Run | str | os.PathLike[str] | Sequence[Model]


@dataclass(frozen=True, eq=False)
class PCA:
    """The top two principal axes of some snapshots, through the last of them.

    Args:
        source: A `Run`, a folder or pattern of checkpoints, or a list of files or state dicts.
        steps: Only the snapshots from the first of these steps to the second, inclusive. In a
            list, a snapshot's step is its place.
        epochs: Only those from the start of the first of these epochs (from 1) to the end of the
            second. It needs a run.

    Example:
        >>> PCA("runs/baseline", steps=(0, 500)).steps
        (0, 500)
    """

    source: Series
    _: KW_ONLY
    steps: tuple[int, int] | None = None
    epochs: tuple[int, int] | None = None

    def __post_init__(self) -> None:
        if self.steps is not None and self.epochs is not None:
            raise ValueError("Give the interval in steps or in epochs, not in both.")
        for name, least in (("steps", 0), ("epochs", 1)):
            if (interval := getattr(self, name)) is None:
                continue
            if not isinstance(interval, list | tuple) or len(interval) != 2:
                raise TypeError(f"{name} must be a pair (first, last), got {interval!r}.")
            first = check_int(f"The first of {name}", interval[0], least=least)
            last = check_int(f"The last of {name}", interval[1], least=first)
            object.__setattr__(self, name, (first, last))


@dataclass(frozen=True, eq=False)
class Shared:
    """The top two principal axes of several runs' snapshots, through the last run's last.

    Args:
        sources: Two or more of what `PCA` takes, in a list or under their names.

    Example:
        >>> list(Shared({"adam": "runs/adam", "sgd": "runs/sgd"}).sources)
        ['adam', 'sgd']
    """

    sources: Sequence[Series] | Mapping[str, Series]

    def __post_init__(self) -> None:
        if not isinstance(self.sources, list | tuple | Mapping):
            raise TypeError(f"Shared takes a list or a dict of runs, got {self.sources!r}.")
        if len(self.sources) < 2:
            raise ValueError(f"Shared needs two or more runs, got {len(self.sources)}. Use PCA.")


@dataclass(frozen=True)
class Random:
    """Two seeded Gaussian directions through the model's weights (Li et al., 2018).

    Args:
        normalization: "filter" gives each output channel's slice the norm of the weights' slice,
            "layer" does so for each tensor, and "none" leaves them as drawn.
        output_axis: Of every array, when the model is a dict of them: 0 by default, -1 for Flax.

    Example:
        >>> Random("layer").normalization
        'layer'
    """

    normalization: str = "filter"
    _: KW_ONLY
    output_axis: int | None = None

    def __post_init__(self) -> None:
        name = known_name("normalization", self.normalization, NORMALIZATIONS)
        object.__setattr__(self, "normalization", name)
        if self.output_axis is not None:
            check_int("output_axis", self.output_axis, least=-1, most=0)
            if name != "filter":
                raise ValueError(f"output_axis is for 'filter', not for {name!r}. Leave it out.")


@dataclass(frozen=True)
class Hessian:
    """The Hessian's top two unit eigenvectors at the model's weights: its sharpest directions.

    Example:
        >>> Hessian()
        Hessian()
    """


@dataclass(frozen=True, eq=False)
class Through:
    """The plane through three models (Garipov et al., 2018), with orthonormal directions.

    Each is a module, a state dict, a checkpoint or a `Run`. The first is at the origin, the second
    on the x axis, and the third above it.

    Example:
        >>> Through("a.pt", "b.pt", "c.pt").second
        'b.pt'
    """

    first: Model
    second: Model
    third: Model


@dataclass(frozen=True, eq=False)
class Directions:
    """Your own directions through the model's weights, used as they are.

    Each is a dict of parameter name to tensor. A parameter that it leaves out does not move.

    Example:
        >>> list(Directions({"bias": [1.0, 0.0]}, {"bias": [0.0, 1.0]}).u)
        ['bias']
    """

    u: Mapping[str, Any]
    v: Mapping[str, Any]


Plane = PCA | Shared | Random | Hessian | Through | Directions
Along = Plane | Series | None
