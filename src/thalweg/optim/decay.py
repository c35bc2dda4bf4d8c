"""Which parameters weight decay should leave alone."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from thalweg.core import torch_compat
from thalweg.core.models import every_name_of, parameters_in
from thalweg.optim.patterns import matching

NORMALIZATIONS = (torch_compat.NormWithStatistics, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)


def decay_groups(model: nn.Module, *, no_decay: Sequence[str] = ()) -> list[dict[str, Any]]:
    """Split the trainable parameters into a group that decays and one that does not.

    Embeddings, normalisation layers and tensors of rank below 2 do not. They are told by type
    and shape, since names mislead. A tied parameter is exempt if any of its uses is.

    Args:
        no_decay: Shell patterns for the names of further parameters to exempt.
    """
    return split_by_decay([p for p in model.parameters() if p.requires_grad], model, no_decay)


def split_by_decay(
    parameters: Sequence[Tensor], model: nn.Module, no_decay: Sequence[str]
) -> list[dict[str, Any]]:
    """Return the `decay_groups` of some of the model's parameters."""
    exempt = parameters_in(model, (nn.Embedding, nn.EmbeddingBag, *NORMALIZATIONS))
    exempt |= {p for p in parameters if p.ndim < 2}
    exempt.update(matching(every_name_of(model), no_decay, "no_decay", "parameter"))
    groups: list[dict[str, Any]] = [
        {"params": [p for p in parameters if p not in exempt]},
        {"params": [p for p in parameters if p in exempt], "weight_decay": 0.0},
    ]
    return [group for group in groups if group["params"]]
