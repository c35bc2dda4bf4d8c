"""The step of a recipe with `compile=True`."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from thalweg.core import models
from thalweg.core.notices import logger
from thalweg.engine.amp.precision import Precision
from thalweg.engine.compiled.graphed import RECORDERS, GraphedStep
from thalweg.engine.compiled.loss import LossCompiler
from thalweg.engine.recipe import Recipe, boost_of
from thalweg.engine.state import Scope
from thalweg.engine.step import Step, StepTensors
from thalweg.engine.strategies.base import Components, Strategy
from thalweg.engine.strategies.fsdp import FSDP
from thalweg.engine.strategies.per_example import PerExample


class CompiledStep(Step):
    """Runs the compiled loss, and replays a guarded step as a CUDA graph where it can."""

    def __init__(
        self, strategy: Strategy, components: Components, recipe: Recipe, *others: Any
    ) -> None:
        super().__init__(strategy, components, recipe, *others)
        self.compiler = LossCompiler(components.objective)
        components.state.register("compiler", self.compiler, Scope.OPTIONAL)
        self._accumulate = recipe.accumulate
        self._graphed = None
        if obstacle := _obstacle(strategy, components, recipe):
            self.compiler.give_up(f"it does not work with {obstacle}")
        elif models.device_of(strategy.model).type in RECORDERS:
            self._graphed = GraphedStep(strategy, components, self.compiler)
            if not self.can_guard:
                logger.info(
                    "The step is not replayed as a CUDA graph, which needs one rank, a fused "
                    "optimizer (sgd, adam or adamw, without lars), one loss and no spike guard."
                )

    def gradient(self, batches: Sequence[Any]) -> StepTensors:
        with self.compiler.applied(batches):
            return super().gradient(batches)

    def guarded(self, batches: Sequence[Any], lr: float | Tensor) -> StepTensors:
        with self.compiler.applied(batches) as is_compiled:
            is_usual = is_compiled and len(batches) == self._accumulate
            if self._graphed and is_usual:
                return self._graphed(super().guarded, batches, float(lr))
            return super().guarded(batches, lr)


def _obstacle(strategy: Strategy, components: Components, recipe: Recipe) -> str | None:
    """Name a setting that changes the model's hooks or parameters, or the loss, in a step."""
    settings = {
        "a loss that takes `step`": components.objective.takes_step,
        "a precision level": isinstance(recipe.precision, Precision),
        "the group scaler": recipe.scaler == "group",
        "grad_freeze": boost_of(recipe).grad_freeze,
        "dpsgd": isinstance(strategy, PerExample),
        "shard=True": isinstance(strategy, FSDP),
        "sync_batch_norm": recipe.sync_batch_norm and strategy.ranks.size > 1,
    }
    return next((name for name, is_on in settings.items() if is_on), None)
