"""Optimizers that rework the gradient, then hand it to another."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from thalweg.core import torch_compat
from thalweg.core.checks import check_bool, check_nonnegative, check_positive
from thalweg.core.models import is_bias, parameters_in
from thalweg.core.norms import densify, gradients_of, tensor_norms
from thalweg.core.settings import Settings
from thalweg.core.thinned import NormalizedLinear
from thalweg.core.torch_compat import foreach
from thalweg.optim.base import ParamGroup, trust_ratios
from thalweg.optim.decay import NORMALIZATIONS


class _Wrapper(Optimizer, ABC):
    """Shares the inner optimizer's groups and state, and has none of its own."""

    # Or torch's GradScaler would leave unscaling and skipping to the inner, fused optimizer.
    _step_supports_amp_scaling = False

    def __init__(self, inner: Optimizer) -> None:
        self.inner = inner

    def __getattr__(self, name: str) -> Any:
        if name == "inner":  # not set yet, in a copy under way
            raise AttributeError(name)
        return getattr(self.inner, name)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def state_dict(self) -> dict[str, Any]:
        return self.inner.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.inner.load_state_dict(state_dict)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.inner.zero_grad(set_to_none)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else torch.enable_grad()(closure)()
        taken = []
        try:
            for group in self.param_groups:
                decay = (group.get("weight_decay") or 0.0) if self._takes_decay(group) else 0.0
                densify(group["params"])
                self._rework([p for p in group["params"] if p.grad is not None], decay, group)
                if decay:
                    taken.append((group, decay))
                    group["weight_decay"] = 0.0
            self.inner.step()
        finally:
            for group, decay in taken:
                group["weight_decay"] = decay
        return loss

    def _takes_decay(self, group: ParamGroup) -> bool:
        return True

    @abstractmethod
    def _rework(self, parameters: list[Tensor], decay: float, group: ParamGroup) -> None:
        """Change the gradients in place, adding the decay that the inner optimizer will not."""


class Centralized(_Wrapper):
    """Gradient centralisation (Yong et al., 2020): each filter's gradient loses its mean.

    That happens after coupled weight decay. Biases, normalisation layers, grouped convolutions and
    less-BN's head are left alone.
    """

    def __init__(self, optimizer: Optimizer, model: nn.Module) -> None:
        super().__init__(optimizer)
        self._exempt = parameters_in(model, (*NORMALIZATIONS, NormalizedLinear))
        for layer in model.modules():
            if isinstance(layer, torch_compat.Conv) and layer.groups > 1:
                self._exempt |= set(layer.parameters())

    def _takes_decay(self, group: ParamGroup) -> bool:
        decoupled = (torch.optim.AdamW, torch.optim.Adafactor)
        flagged = group.get("decoupled_weight_decay") or getattr(self, "decoupled_decay", False)
        return not (flagged or isinstance(self.inner, decoupled))

    def _rework(self, parameters: list[Tensor], decay: float, group: ParamGroup) -> None:
        for parameter, grad in zip(parameters, _decayed(parameters, decay), strict=True):
            if parameter.ndim >= 2 and parameter not in self._exempt:
                grad.sub_(grad.mean(tuple(range(1, grad.ndim)), keepdim=True))


@dataclass(frozen=True, kw_only=True)
class Lars(Settings):
    """Hand the optimizer r·(g + λw), with r = η‖w‖ / (‖g‖ + λ‖w‖ + eps), and take over its λ.

    Biases and LayerNorm pass through, without decay. This is not the optimizer "lars", whose r
    has ‖g + λw‖.

    Args:
        trust_coefficient: η.
        clip: Use min(r / lr, 1) for r, so that no layer moves faster than without LARS.
    """

    trust_coefficient: float = 0.001
    eps: float = 1e-5
    clip: bool = False

    def __post_init__(self) -> None:
        self._set(
            trust_coefficient=check_positive("trust_coefficient", self.trust_coefficient),
            eps=check_nonnegative("eps", self.eps),
            clip=check_bool("clip", self.clip),
        )


class LarsWrapper(_Wrapper):
    """Any optimizer, with each layer's gradient scaled as `Lars` describes."""

    def __init__(self, optimizer: Optimizer, model: nn.Module, lars: Lars | None = None) -> None:
        super().__init__(optimizer)
        self._lars = lars or Lars()
        self._exempt = parameters_in(model, (nn.LayerNorm,))
        self._exempt |= {p for n, p in model.named_parameters() if is_bias(n)}

    def _rework(self, parameters: list[Tensor], decay: float, group: ParamGroup) -> None:
        lars, chosen = self._lars, [p for p in parameters if p not in self._exempt]
        if not chosen:
            return
        offsets = decay * tensor_norms(chosen) + lars.eps
        norms = tensor_norms(gradients_of(chosen))
        ratios = trust_ratios(chosen, norms, lars.trust_coefficient, offsets)
        if lars.clip:
            ratios = (ratios / group["lr"]).clamp(max=1)
        foreach.mul_(_decayed(chosen, decay), ratios.unbind())


def _decayed(parameters: list[Tensor], decay: float) -> list[Tensor]:
    """Return the gradients, after adding `decay` times the weights to them."""
    grads = gradients_of(parameters)
    if decay and grads:
        foreach.add_(grads, parameters, alpha=decay)
    return grads
