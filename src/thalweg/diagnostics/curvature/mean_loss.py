"""The mean loss that `evaluate` reports, as a differentiable function of the weights."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from itertools import islice, starmap
from typing import Any

import torch
from torch import Tensor, nn

from thalweg.core import models, modes
from thalweg.core.backups import keeping_buffers
from thalweg.core.batches import to_device
from thalweg.core.checks import check_int
from thalweg.core.objective import Loss, Objective, at_step_of
from thalweg.core.scores import Score
from thalweg.core.seeding import MAX_SEED
from thalweg.data.eval_data import Data, EvalData, draw_samples
from thalweg.diagnostics.curvature.double_backward import (
    NoCurvatureError,
    NotFiniteError,
    twice_differentiable,
    upcast_halves,
)
from thalweg.diagnostics.curvature.eval_mode import Rewrite, evaluating_with_gradients
from thalweg.diagnostics.model_state import unmerged
from thalweg.diagnostics.weight_backup import borrowing_weights
from thalweg.parallel.devices import Devices, count_of, moved_to


class MeanLoss:
    """The loss of each batch, with the same noise at each pass. See `mean_loss_of`.

    Args:
        score: Computes the loss of a batch, given its position and the batch.

    Attributes:
        named: The trainable parameters.
        parameters: The same, in order.
    """

    def __init__(
        self,
        model: nn.Module,
        score: Callable[[int, Any], Score],
        batches: EvalData,
        seed: int,
        rewrite: Rewrite,
    ) -> None:
        self.model, self.batches, self.seed = model, batches, seed
        self.named = trainable_of(model)
        self.parameters = list(self.named.values())
        self.device = models.device_of(model)
        self._score, self._rewrite = score, rewrite

    @property
    def batch_count(self) -> int | None:
        """How many batches there are. None for a stream that does not say."""
        try:
            return len(self.batches.data)
        except (TypeError, ValueError, NotImplementedError):  # samplers say so with any of these
            return None

    def of_batch(self, position: int, batch: Any) -> tuple[float, Tensor]:
        """Return a batch's weight and its loss, which has a gradient unless the weight is 0."""
        score = self._score(position, batch)
        if not score.weight:
            return 0.0, score.loss
        if not math.isfinite(value := score.loss.item()):
            raise NotFiniteError(f"The loss is {value} on batch {position}: it has no curvature.")
        if not score.loss.requires_grad:
            raise NoCurvatureError(
                "The loss has no gradient with respect to the model's parameters. Compute it "
                "with torch operations, without no_grad(), detach() or item()."
            )
        return float(score.weight), score.loss

    def at(self, weights: Iterable[tuple[Tensor, Tensor]]) -> float:
        """Give these parameters these values, and return the mean loss, finite or not."""

        def write() -> None:
            for parameter, value in weights:
                models.overwrite(parameter, value)

        self._rewrite(write)
        total = weight = 0.0
        for position, batch in enumerate(self.batches):
            score = self._score(position, batch).detach()
            if own := float(score.weight):
                total, weight = total + own * score.loss.item(), weight + own
        return total / weight if weight else math.nan


@contextmanager
def mean_loss_of(
    model: nn.Module, loss: Loss, data: Data, samples: int | None, seed: int, devices: Devices
) -> Iterator[MeanLoss]:
    """Yield the loss in eval mode, then restore the model's state and the random streams."""
    model = models.unwrap(models.require_module(model))
    objective = Objective(at_step_of(model, loss), "validate")
    seed = check_int("seed", seed, least=0, most=MAX_SEED)
    if count_of(devices) > 1:
        raise ValueError(
            f"Curvature is computed on one device, got devices={devices!r}. Name one, as in "
            'devices="cuda:0".'
        )
    if samples is not None:
        data = draw_samples(data, check_int("samples", samples, least=1), seed)
    batches = EvalData(data, seed=seed)
    if not any(p.numel() for p in trainable_of(model).values()):
        raise NoCurvatureError(
            f"{type(model).__name__} has no trainable parameter, so it has no Hessian. "
            "Call model.requires_grad_() first."
        )
    aux = objective.aux_modules(model)
    everything = nn.ModuleList([model, aux])
    with (
        closing(batches),
        torch.inference_mode(False),
        unmerged(model),
        moved_to(model, devices) as device,
        (rng := objective.rng(model)).preserved(),
        modes.evaluating(aux),
        keeping_buffers(everything),
        borrowing_weights(model),  # which a layer may constrain as it runs
        twice_differentiable(everything),
    ):

        def score(position: int, batch: Any) -> Score:
            rng.seed(0, "evaluation", position)  # the noise that `evaluate` sees
            return objective(model, upcast_halves(to_device(batch, device)))

        def total(count: int | None) -> float:
            with closing(batches.read()) as each:
                scores = starmap(score, enumerate(islice(each, count)))
                return sum(one.loss.item() if one.weight else 0.0 for one in scores)

        with evaluating_with_gradients(model, total, list(trainable_of(model).values())) as rewrite:
            yield MeanLoss(model, score, batches, seed, rewrite)


def require_weight(weight: float) -> None:
    """Refuse batches whose weights add up to 0."""
    if not weight:
        raise NoCurvatureError("Every batch has the weight 0, so there is no mean loss.")


def trainable_of(model: nn.Module) -> dict[str, nn.Parameter]:
    """Return the parameters that the Hessian is taken in, by name."""
    named = models.parameters_of(model).items()
    trainable = {name: parameter for name, parameter in named if parameter.requires_grad}
    if name := next((name for name, p in trainable.items() if p.is_complex()), None):
        raise NoCurvatureError(f"{name!r} is complex. Store it as real pairs, or freeze it.")
    return trainable
