"""Telling the user of a `LightningModule` which of its methods are not called."""

import re

from torch import nn

from thalweg.core import dispatch, models
from thalweg.core.notices import logger, warn

_INSTEAD = {
    "training_step": "pass `loss=lambda model, batch: model.training_step(batch, 0)`, and have "
    "it return its metrics in a dict rather than call self.log",
    "configure_optimizers": "say the same in the recipe, as in `tw.Recipe(epochs=5, "
    'optimizer=torch.optim.Adam, lr=1e-3, schedule="warmup_cosine")`',
}


def mention_ignored_methods(model: nn.Module, *, has_loss: bool) -> None:
    """Name the ignored methods and what replaces them. Warn if nothing else gives the loss."""
    kind = type(models.unwrap(model))
    has_loss |= any(hasattr(kind, name) for name in dispatch.STEP_METHODS["train"])
    ignored = [name for name in _INSTEAD if _is_overridden(kind, name)]
    if ignored:
        advice = " ".join(f"For {name}, {_INSTEAD[name]}." for name in ignored)
        (logger.info if has_loss else warn)(
            f"Thalweg does not itself call {kind.__name__}'s {' and '.join(ignored)}. {advice}"
        )


def _is_overridden(kind: type, name: str) -> bool:
    origin = getattr(getattr(kind, name, None), "__module__", None)
    return origin is not None and not re.match(r"(pytorch_)?lightning\.", origin)
