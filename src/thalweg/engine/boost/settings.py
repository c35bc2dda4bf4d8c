"""Boost's levels and switches."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from thalweg.core.checks import check_bool, check_int, known_name
from thalweg.core.settings import Settings
from thalweg.engine.boost.dim_reduce import DimReduce
from thalweg.engine.boost.freezing import Freeze
from thalweg.engine.boost.less_bn import LessBN

_LEVELS = {"o0": (), "o1": ("less_bn", "grad_freeze"), "o2": ("less_bn", "grad_freeze", "adasum")}
_VALUED: dict[str, tuple[tuple[type, ...], str]] = {
    "grad_accumulation": ((int,), "a number of batches"),
    "dim_reduce": ((DimReduce,), "DimReduce(an earlier run)"),
    "loss_scale_group": ((list, tuple), "a list of submodules' names"),
}
_NODES = 2  # of Adasum, unless it is given a number


@dataclass(frozen=True)
class Boost(Settings):
    """A level, and switches that override it. None leaves a switch to the level.

    Args:
        level: "O0" enables nothing, "O1" `less_bn` and `grad_freeze`, and "O2" `adasum` too.
        adasum: How many nodes the ranks form: 2, 4, 8 and so on. True means 2. With any other
            number, or fewer ranks, it warns and gradients are averaged as usual.
        grad_accumulation: Another way to give the recipe's `accumulate`.
        dim_reduce: Replaces the optimizer, and suppresses what the level enables.
        loss_scale_group: The groups of `Recipe(scaler="group")`, which this selects.

    Example:
        >>> boost = Boost("O1", less_bn=False)
        >>> boost.less_bn, boost.grad_freeze.plans
        (False, 10)
    """

    level: str = "O0"
    _: KW_ONLY
    less_bn: bool | LessBN | None = None
    grad_freeze: bool | Freeze | None = None
    adasum: bool | int | None = None
    grad_accumulation: int | None = None
    dim_reduce: DimReduce | None = None
    loss_scale_group: Sequence[str] | None = None

    def __post_init__(self) -> None:
        level = known_name("boost level", self.level, _LEVELS)
        self._set(level=level.upper())
        self._settle_valued()
        by_level = () if self.dim_reduce else _LEVELS[level]
        for name in _LEVELS["o2"]:
            if getattr(self, name) is None:
                self._set(**{name: name in by_level})
            if getattr(self, name) and self.dim_reduce:
                raise ValueError(f"dim_reduce cannot be combined with {name}. Switch one off.")

        # One spelling for each meaning, so that equal settings are the same job.
        for name, kind in (("less_bn", LessBN), ("grad_freeze", Freeze)):
            if not isinstance(value := getattr(self, name), kind):
                self._set(**{name: kind() if check_bool(name, value) else False})
        if not isinstance(self.adasum, bool):
            nodes = check_int("adasum, the number of nodes,", self.adasum, least=1)
            self._set(adasum=True if nodes == _NODES else nodes)

    @property
    def nodes(self) -> int:
        """The number of Adasum's nodes; 0 if it is off."""
        return _NODES if self.adasum is True else int(self.adasum or 0)

    def _settle_valued(self) -> None:
        """Check the switches that no level sets, and for which True would not say enough."""
        for name, (kinds, wanted) in _VALUED.items():
            value = getattr(self, name)
            if value is None or value is False:
                self._set(**{name: None})
            elif value is True or not isinstance(value, kinds):
                raise TypeError(f"{name} must be {wanted}, got {value!r}.")
        if self.grad_accumulation is not None:
            check_int("grad_accumulation", self.grad_accumulation, least=1)
        if self.loss_scale_group is not None:
            self._set(loss_scale_group=tuple(self.loss_scale_group))
