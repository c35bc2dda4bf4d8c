"""Mixed precision and loss scaling, for a `Recipe` or for any PyTorch loop."""

from thalweg.core.norms import all_finite
from thalweg.engine.amp.casting import MatMul
from thalweg.engine.amp.group_scaler import GroupScaler
from thalweg.engine.amp.precision import (
    MixedPrecision,
    Precision,
    default_allow_list,
    default_deny_list,
)
from thalweg.engine.amp.registry import register_scaler
from thalweg.engine.amp.scalers import DynamicScaler, Scaler, StaticScaler

__all__ = [
    "DynamicScaler",
    "GroupScaler",
    "MatMul",
    "MixedPrecision",
    "Precision",
    "Scaler",
    "StaticScaler",
    "all_finite",
    "default_allow_list",
    "default_deny_list",
    "register_scaler",
]
