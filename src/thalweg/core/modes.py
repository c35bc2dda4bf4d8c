"""Training and eval mode, switched through `train()`, which a layer may override."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from thalweg.core.models import unwrap
from thalweg.core.notices import logger


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Put `model` in eval mode, without gradients, for the length of the block."""
    with _keeping_modes(model), torch.no_grad():
        model.eval()
        yield


@contextmanager
def training(model: nn.Module) -> Iterator[None]:
    """Put `model` in training mode, except for the parts that were set apart on purpose.

    Those are a single layer in eval mode, such as a BatchNorm, and a frozen part in eval mode.
    A trainable part in eval mode was loaded that way, as pretrained models are. So was the
    frozen model that peft has wrapped.
    """
    spared, woken = [], []
    for path, parent in unwrap(model).named_modules():
        if type(parent).__module__.startswith("peft.peft_model") and not parent.base_model.training:
            continue
        for name, part in parent.named_children():
            if parent.training and not part.training:
                trainable = any(p.requires_grad for p in part.parameters())
                if trainable and any(part.children()):
                    woken.append((f"{path}.{name}".lstrip("."), part))
                else:
                    spared.append(part)
    with _keeping_modes(model):
        model.train()
        for part in spared:
            part.eval()
        if names := [repr(name) for name, part in woken if part.training]:
            logger.info(
                f"{', '.join(names)} came in eval mode, and will train in training mode. To keep a "
                "part in eval mode, freeze it or override the model's train()."
            )
        yield


def switch(module: nn.Module, mode: bool) -> None:
    """Call `module.train(mode)`. One that is only for inference may refuse, and gets eval mode."""
    try:
        module.train(mode)
    except (AssertionError, RuntimeError, ValueError):
        module.train(False)


@contextmanager
def _keeping_modes(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    try:
        yield
    finally:
        for module, mode in modes:  # parents first, since each call reaches the children
            if module.training != mode:
                module.train(mode)
                module.training = mode
