"""The precision that the forward pass computes in."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import nn

from thalweg.core.checks import known_name
from thalweg.core.models import device_of, is_compiled, parameters_of
from thalweg.core.notices import warn
from thalweg.core.settings import Settings
from thalweg.engine.amp.casting import FUNCTIONS, Casts

_DTYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16}
_AUTOCAST = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}
_LEVELS = ("o0", "o1", "o2", "o3")


def default_allow_list() -> list[type]:
    """Return a new list of the kinds that run in low precision at level O1."""
    return list(FUNCTIONS)


def default_deny_list() -> list[type]:
    """Return a new list of the layers that stay in float32 at level O2."""
    return [nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.LayerNorm]


@dataclass(frozen=True)
class Precision(Settings):
    """Which layers compute in low precision. Give exactly one of `level`, `allow` and `deny`.

    Parameters are stored in float32, and the model's outputs are float32.

    Args:
        level: "O0": none. "O1": those of `default_allow_list`. "O2": all but those of
            `default_deny_list`. "O3": all.
        dtype: The low precision, "float16" or "bfloat16".
        allow: Classes that run low, as in O1. A container covers its children.
        deny: Classes that stay in float32, as in O2.

    Example:
        >>> Precision("o2", dtype=torch.bfloat16)
        Precision(level='O2', dtype='bfloat16', allow=None, deny=None)
    """

    level: str | None = None
    dtype: str | torch.dtype = "float16"
    _: KW_ONLY
    allow: Sequence[type] | None = None
    deny: Sequence[type] | None = None

    def __post_init__(self) -> None:
        given = [name for name in ("level", "allow", "deny") if getattr(self, name) is not None]
        if len(given) != 1:
            raise ValueError(
                f"Precision needs exactly one of level, allow and deny, got {given or 'none'}."
            )
        self._set(dtype=known_name("dtype", str(self.dtype).removeprefix("torch."), _DTYPES))
        if self.level is not None:
            self._set(level=known_name("level", self.level, _LEVELS).upper())
        else:
            self._set(**{given[0]: _classes(given[0], getattr(self, given[0]))})
        if self.deny is not None:
            dropped = [c.__name__ for c in default_deny_list() if not issubclass(c, (*self.deny,))]
            if dropped:
                warn(
                    f"The deny list leaves out {', '.join(dropped)}, which will compute in "
                    f"{self.dtype}. To keep them in float32, extend default_deny_list()."
                )


def checked_precision(precision: object) -> str | Precision:
    """Return a `Precision`, or one of the names "fp32", "bf16" and "fp16"."""
    if isinstance(precision, Precision):
        return precision
    name = known_name("precision", precision, (*_AUTOCAST, *_LEVELS))
    return Precision(name) if name in _LEVELS else name


def low_dtype(precision: str | Precision) -> torch.dtype | None:
    """Return the dtype below float32 that is computed in, if there is one."""
    if isinstance(precision, str):
        return _AUTOCAST[precision]
    return None if precision.level == "O0" else _DTYPES[str(precision.dtype)]


class MixedPrecision:
    """A context in which `model` computes in the given precision. Make it once, enter it often.

    Args:
        precision: "fp32" changes nothing; "bf16" and "fp16" are `torch.autocast`. Or a level's
            name, or a `Precision`.

    Example:
        >>> layer = nn.Linear(2, 2)
        >>> with MixedPrecision(layer, "bf16"):
        ...     layer(torch.ones(2)).dtype
        torch.bfloat16
    """

    def __init__(self, model: nn.Module, precision: str | Precision) -> None:
        chosen = checked_precision(precision)
        self._dtype, self._device = low_dtype(chosen), device_of(model)
        self._casts = None
        self._entered: list[AbstractContextManager[Any]] = []
        if self._dtype is None:
            return
        _check_parameters(model, self._dtype, in_float32=chosen != "bf16")
        _check_device(self._device, self._dtype)
        if isinstance(chosen, Precision):
            if any(map(is_compiled, model.modules())):
                raise ValueError(
                    "Levels and lists cast each layer through hooks, which compiled code does not "
                    'run. Use precision="bf16" or "fp16", or do not compile the model.'
                )
            allow = default_allow_list() if chosen.level == "O1" else chosen.allow
            deny = default_deny_list() if chosen.level == "O2" else chosen.deny
            self._casts = Casts(model, self._dtype, allow=allow, deny=deny or ())

    def __enter__(self) -> None:
        context: AbstractContextManager[Any] = nullcontext()
        if self._casts is None and self._dtype is not None:
            context = torch.autocast(self._device.type, self._dtype)
        elif self._casts is not None and not self._entered:  # or the hooks are in place already
            context = self._casts.applied()
        context.__enter__()
        self._entered.append(context)

    def __exit__(self, *error: Any) -> None:
        self._entered.pop().__exit__(*error)

    def backward(self, loss: torch.Tensor) -> None:
        """Differentiate within the context, as layers that recompute their activations need."""
        if self._dtype is None:
            loss.backward()
            return
        with torch.autocast(self._device.type, enabled=False):  # it would lower gradients' dtypes
            loss.backward()


def _classes(name: str, entries: Any) -> tuple[type, ...]:
    listed = tuple(entries) if isinstance(entries, Iterable) else None
    if listed is None or not all(
        isinstance(entry, type) and (issubclass(entry, nn.Module) or entry in FUNCTIONS)
        for entry in listed
    ):
        raise TypeError(f"{name} must be a list of classes, such as [nn.Linear], got {entries!r}.")
    if name == "deny" and not all(issubclass(entry, nn.Module) for entry in listed):
        raise ValueError("MatMul can only be allowed. Deny the layer that multiplies instead.")
    return listed


def _check_parameters(model: nn.Module, low: torch.dtype, *, in_float32: bool) -> None:
    usable = {torch.float32} if in_float32 else {torch.float32, low}
    for name, parameter in parameters_of(model).items():
        # Autocast passes over float64, and a float16 gradient cannot hold what unscaling gives it.
        stored = parameter.requires_grad or parameter.dtype is torch.float64
        if stored and parameter.is_floating_point() and parameter.dtype not in usable:
            raise ValueError(
                f"Computing in {low} needs parameters in float32, but {name!r} is "
                f'{parameter.dtype}. Call model.float(), or use precision="fp32".'
            )


def _check_device(device: torch.device, low: torch.dtype) -> None:
    with torch.autocast(device.type, low):
        # Where torch lacks the dtype, it warns and computes in float32.
        if not torch.is_autocast_enabled(device.type):
            raise ValueError(f'{device} cannot compute in {low}. Use precision="fp32".')
    if low is torch.float16 and device.type == "cpu":
        warn("float16 on the CPU is real but can be many times slower than float32.")
    if device.type == "cuda" and torch.cuda.get_device_capability(device)[0] < 7:
        warn(f"{torch.cuda.get_device_name(device)} has no tensor cores, so {low} gains little.")
