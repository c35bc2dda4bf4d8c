"""Optimizers and schedules. They work in any PyTorch loop."""

from thalweg.optim.catalogue import create, register
from thalweg.optim.decay import decay_groups
from thalweg.optim.per_example import per_example_gradients
from thalweg.optim.schedules import (
    WarmupCosine,
    constant,
    register_schedule,
    warmup_cosine,
    warmup_linear,
    warmup_stable_decay,
)

__all__ = [
    "WarmupCosine",
    "constant",
    "create",
    "decay_groups",
    "per_example_gradients",
    "register",
    "register_schedule",
    "warmup_cosine",
    "warmup_linear",
    "warmup_stable_decay",
]
