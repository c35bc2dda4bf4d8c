"""Each example's own gradient, from an ordinary loss."""

from typing import Any

import torch
from torch import Tensor, nn

from thalweg.core import torch_compat
from thalweg.core.batches import map_leaves, sample_count, tensors
from thalweg.core.models import gradient_hooks, unwrap
from thalweg.core.objective import Loss, Objective, at_step_of
from thalweg.core.scores import Score
from thalweg.core.torch_compat import BatchNorm


def per_example_gradients(model: nn.Module, loss: Loss, batch: Any) -> dict[Tensor, Tensor]:
    """Return, for each trainable parameter, the gradients of the batch's examples, stacked.

    The loss sees each example as a batch of one, under `torch.func.vmap`. So it cannot call
    `.item()` or branch on a tensor's value.

    Example:
        >>> layer, batch = nn.Linear(3, 2), (torch.ones(5, 3), torch.zeros(5, 2))
        >>> per_example_gradients(layer, "l2_loss", batch)[layer.weight].shape
        torch.Size([5, 2, 3])
    """
    check_separable(model)
    return differentiate(model, Objective(at_step_of(model, loss), "train"), batch)[1]


def check_separable(model: nn.Module) -> None:
    """Raise if the model's gradient is not the mean of what `differentiate` would give."""
    for name, layer in unwrap(model).named_modules():
        if isinstance(layer, BatchNorm):
            raise ValueError(
                f"Layer {name!r} is a BatchNorm, which mixes the examples of a batch, so none has "
                "a gradient of its own as dpsgd needs. Use GroupNorm or LayerNorm."
            )
    for name, parameter in unwrap(model).named_parameters():
        if gradient_hooks(parameter):
            raise ValueError(
                f"Parameter {name!r} has a hook on its gradient, which is not called for each "
                "example's own gradient, as dpsgd takes it. Remove the hook."
            )


def differentiate(
    model: nn.Module, objective: Objective, batch: Any
) -> tuple[Score, dict[Tensor, Tensor]]:
    """Return the batch's score and the stacked gradients. An example of weight 0 has gradient 0."""
    count, columns = sample_count(batch), list(tensors(batch))
    if not columns or any(column.shape[:1] != (count,) for column in columns):
        raise ValueError(
            "Per-example gradients need a batch of tensors that all have one row for each "
            f"example, got the shapes {[tuple(column.shape) for column in columns]}."
        )
    scored = _Scored(model, objective)
    parameters = {name: p for name, p in scored.named_parameters() if p.requires_grad}

    def loss_of_one(weights: dict[str, Tensor], rows: list[Tensor]) -> tuple[Tensor, Any]:
        remaining = iter(rows)
        example = map_leaves(lambda x: next(remaining)[None] if isinstance(x, Tensor) else x, batch)
        values, weight = torch.func.functional_call(scored, weights, (example,))
        return values["loss"], values if weight is None else values | {"weight": weight}

    each = torch.func.vmap(
        torch.func.grad(loss_of_one, has_aux=True), in_dims=(None, 0), randomness="different"
    )
    slots = [(module, torch_compat.own_parameters(module)) for module in model.modules()]
    try:
        detached = {name: parameter.detach() for name, parameter in parameters.items()}
        gradients, values = each(detached, columns)
    except RuntimeError as error:
        error.add_note(
            "Per-example gradients run the loss under torch.func.vmap, which cannot call .item(), "
            "branch on a tensor's value (as code for attention masks often does) or run fused RNNs."
        )
        raise
    finally:
        for module, own in slots:  # torch does not give them back to a layer with two names
            torch_compat.set_parameters(module, own)
    return _weighted(values, {parameters[name]: rows for name, rows in gradients.items()})


def _weighted(
    values: dict[str, Tensor], gradients: dict[Tensor, Tensor]
) -> tuple[Score, dict[Tensor, Tensor]]:
    """Average the examples' values, waiting for the device only if they hold a "weight"."""
    count, device = len(values["loss"]), values["loss"].device
    if "weight" in values:
        weights = values.pop("weight").to(device)
        listed = weights.tolist()
    else:
        weights, listed = torch.ones(count, device=device), [1] * count
    unscored, total = weights <= 0, float(sum(listed))
    if min(listed) <= 0:
        gradients = {parameter: rows.clone() for parameter, rows in gradients.items()}
        for rows in gradients.values():
            rows[unscored] = 0
    terms = {name: rows.to(device) * weights for name, rows in values.items()}
    means = {name: rows.masked_fill(unscored, 0).sum() / total for name, rows in terms.items()}
    return Score(means, total), gradients


class _Scored(nn.Module):
    """The loss as a module, so that `functional_call` can lend the model other weights."""

    def __init__(self, model: nn.Module, objective: Objective) -> None:
        super().__init__()
        self.model, self.objective = model, objective

    def forward(self, batch: Any) -> Any:
        return self.objective.unweighted(self.model, batch)
