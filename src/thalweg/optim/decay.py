"""Which parameters weight decay should leave alone."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

from thalweg.core import torch_compat
from thalweg.core.models import parameters_in, plain_name, unwrap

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
    named = [(plain_name(n), p) for n, p in unwrap(model).named_parameters(remove_duplicate=False)]
    exempt = parameters_in(model, (nn.Embedding, nn.EmbeddingBag, *NORMALIZATIONS))
    exempt |= {p for _, p in named if p.ndim < 2}
    for pattern in no_decay:
        matched = {p for name, p in named if fnmatchcase(name, pattern)}
        if not matched:
            examples = ", ".join(name for name, _ in named[:4])
            raise ValueError(
                f"The no_decay pattern {pattern!r} matches no parameter. It must match a whole "
                f"name (such as {examples}); * stands for any text."
            )
        exempt |= matched

    groups: list[dict[str, Any]] = [
        {"params": [p for p in parameters if p not in exempt]},
        {"params": [p for p in parameters if p in exempt], "weight_decay": 0.0},
    ]
    return [group for group in groups if group["params"]]
