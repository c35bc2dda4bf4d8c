"""A job as the checks see it: passes of its loss, and summaries of its data, each made once."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from thalweg.analysis.checks.budget import Budget
from thalweg.analysis.checks.loading import Axes, Batch, Dataset
from thalweg.analysis.checks.source import Definitions, location_of
from thalweg.analysis.checks.summary import Summary, summarize
from thalweg.analysis.checks.tracing.graph import Call, Trace
from thalweg.analysis.checks.tracing.influence import Influence
from thalweg.analysis.checks.tracing.pairs import Pair, pairs_in
from thalweg.analysis.checks.tracing.positions import Positions
from thalweg.analysis.checks.tracing.predictions import Prediction, predictions_in
from thalweg.analysis.checks.tracing.recorder import record
from thalweg.core import models, modes
from thalweg.core.backups import keeping_buffers
from thalweg.core.batches import clone, to_device
from thalweg.core.objective import Losses, Objective
from thalweg.diagnostics.weight_backup import watching_writes
from thalweg.engine.amp.precision import MixedPrecision, Precision
from thalweg.runs.finding import CheckSkippedError, Finding

NO_TARGETS = "the loss holds no output against a target from the batch"
NO_VALIDATION = "no validation data was given"


@dataclass(frozen=True, kw_only=True)
class Given:
    """The user's objects and settings, which the checks of all losses share.

    Attributes:
        factory: What has built the model, if that is known.
        is_whole_loss: False for one loss of a run that has several.
        accumulate: The batches of a step.
        reading: The seconds for reading the data.
    """

    model: nn.Module
    factory: object
    loss: Losses
    is_whole_loss: bool = True
    precision: str | Precision
    accumulate: int
    train: Dataset
    val: list[Dataset]
    reading: float
    budget: Budget


class CheckedJob:
    """One of the job's losses. Its passes change the model, so the caller must back that up.

    Attributes:
        child: The name of the part that the loss trains. Empty if it is the only loss.
        batches: The first two batches of training, or the only one.
        zeros: The parameters that start at 0, and have been given noise.
        partly_read: For each dataset that there was no time for, how many samples were read.
        datasets_of: For each finding whose samples are not training's, the dataset that has them.
    """

    def __init__(self, given: Given, child: str, batches: list[Batch], zeros: set[Tensor]) -> None:
        self.given, self.model, self.child = given, given.model, child
        self.batches, self.zeros = batches, zeros
        self.partly_read: dict[str, int] = {}
        self.datasets_of: dict[Finding, Dataset] = {}
        self._objectives = {
            mode: Objective(given.loss, mode, several=True) for mode in ("train", "validate")
        }
        for objective in self._objectives.values():
            objective.child, objective.step = child, 1
        self._aux_modules = self._objectives["train"].aux_modules(self.model)
        self._rng = self._objectives["train"].rng(self.model)
        self.precision = MixedPrecision(self.model, given.precision)

    def loss(self, batch: Any) -> Tensor:
        """Return the loss of a pass in training mode that is not recorded."""
        with self._passing(True, seed=0):
            return self._loss("train", clone(to_device(batch, models.device_of(self.model))))

    def trace(
        self,
        batch: Any,
        *,
        training: bool = False,
        validating: bool = False,
        seed: int = 0,
        by: Collection[int] = (),
    ) -> Trace:
        """Record a pass. Unless `validating`, it is of the loss that trains, in either mode."""
        mode = "validate" if validating else "train"
        with self._passing(training, seed), torch.set_grad_enabled(not validating):
            trace = record(self.model, lambda own: self._loss(mode, own), batch, by)
        outputs = (value for call in trace.calls for value in call.outputs)
        weights = (value for call in trace.calls for value in call.inputs if value.is_weight)
        if not (any(weights) and any(value.is_learnt and value.places for value in outputs)):
            raise CheckSkippedError("no tensor of the batch could be followed to a weight")
        return trace

    def backward(self, loss: Tensor) -> None:
        """Differentiate a loss of a pass in training mode, as a step does."""
        with self._passing(True, seed=0):
            self.precision.backward(loss)

    @cached_property
    def training(self) -> Trace:
        """A pass in training mode, on the first batch."""
        return self.trace(self.batches[0].content, training=True)

    @cached_property
    def influence(self) -> Influence:
        """A pass in eval mode that is differentiable by the inputs."""
        trace = self.trace(self.batches[0].content, by=self.training.input_places)
        readings = [Influence(trace, axes) for axes in self._possible_axes]
        # Where the data does not say which axis has the samples, the model does.
        return min(readings, key=_crossing) if readings[1:] else readings[0]

    @cached_property
    def validation(self) -> Trace:
        """A pass as validation makes it, on the first batch of training."""
        return self.trace(self.batches[0].content, validating=True)

    @cached_property
    def pairs(self) -> list[Pair]:
        """Each input with each target of the `influence` pass."""
        return pairs_in(self.influence)

    @cached_property
    def axes(self) -> Axes:
        """The axis of the samples in each of the batch's tensors."""
        first, *others = self._possible_axes
        return [*self.influence.positions.axes] if others else first

    @cached_property
    def positions(self) -> Positions:
        """Where each entry of the batch goes in the `training` pass."""
        return Positions(self.training.batch, self.axes)

    @cached_property
    def predictions(self) -> list[Prediction]:
        """The outputs that the `training` pass compares with targets."""
        return predictions_in(self.training, self.positions)

    def require_predictions(self) -> list[Prediction]:
        """Return `predictions`, or skip the check if there are none."""
        if not self.predictions:
            raise CheckSkippedError(NO_TARGETS)
        return self.predictions

    def require_samples(self) -> None:
        """Skip a check that needs samples which are independent of each other."""
        if not self.given.train.is_collated and not self.batches[1:]:
            raise CheckSkippedError("the data is one whole, such as a graph")

    @cached_property
    def input_places(self) -> list[int]:
        """The places of the tensors that go into the model, and have a row for each sample."""
        if places := [p for p in sorted(self.training.input_places) if self.axes[p] is not None]:
            return places
        raise CheckSkippedError("the inputs cannot be divided into samples")

    @cached_property
    def train_summary(self) -> Summary:
        """A summary of the training set's inputs and targets."""
        return self.summary(self.given.train, 0.6)

    @cached_property
    def val_summaries(self) -> Mapping[str, Summary]:
        """A summary of each validation set, by its name."""
        if not (sets := self.given.val):
            raise CheckSkippedError(NO_VALIDATION)
        return {own.name: self.summary(own, 0.4 / len(sets)) for own in sets}

    def summary(self, dataset: Dataset, share: float) -> Summary:
        """Read a dataset for at most this share of the time for reading."""
        places = {*self.input_places, *(self.positions.place(p.numbers) for p in self.predictions)}
        padding = {place: self._padding(place) for place in sorted(places)}
        budget = Budget(min(share * self.given.reading, self.given.budget.left))
        if not (summary := summarize(dataset, self.axes, padding, budget)).indices:
            raise CheckSkippedError(f"the batches of {dataset.name} are unlike the first of train")
        if not summary.is_whole:
            self.partly_read[dataset.name] = len(summary.indices)
        return summary

    @cached_property
    def definitions(self) -> Definitions:
        """Where the layers are built."""
        files = (call.line.file for call in self.training.calls if call.line)
        return Definitions(self.model, self.given.factory, files)

    def at(
        self, call: Call, *, definition: bool = True, layers: tuple[str, ...] = ()
    ) -> dict[str, Any]:
        """Return the fields of a `Finding` that say where a call is.

        Args:
            definition: For a call within a library's layer, prefer the line that builds the layer.
            layers: The layers to name, in place of the one that has made the call.
        """
        name, line = self.definitions.name_of(call.module), call.line
        is_own = line is not None and line.file == _file_of(call.module)
        if definition and call.module is not None and not is_own:
            line = self.definitions.of_layer(name) or line
        return location_of(line) | {"layers": layers or ((name,) if name else ())}

    @cached_property
    def _possible_axes(self) -> list[Axes]:
        return self.given.train.possible_axes(self.batches[0])

    def _loss(self, mode: str, batch: Any) -> Tensor:
        return self._objectives[mode].unweighted(self.model, batch)[0]["loss"]

    def _padding(self, place: int) -> int:
        if self.training.batch[place].is_floating_point():
            return 0
        return int(self.positions.rows(place)[:, -1].mode().values)

    @contextmanager
    def _passing(self, training: bool, seed: int) -> Iterator[None]:
        everything = nn.ModuleList([self.model, self._aux_modules])
        with ExitStack() as stack:
            stack.enter_context(watching_writes())
            stack.enter_context(keeping_buffers(everything))
            if training:
                stack.enter_context(modes.training(self.model))
            else:
                stack.enter_context(modes.evaluating(everything))
                # cuDNN's recurrent layers cannot be differentiated in eval mode.
                stack.enter_context(torch.backends.cudnn.flags(enabled=False))
            stack.enter_context(torch.enable_grad())
            stack.enter_context(self.precision)
            self._rng.seed("check", seed)
            yield


def _crossing(influence: Influence) -> float:
    """Return the share of its outputs' gradient that goes to other samples."""
    for prediction in influence.predictions[:1]:
        samples = influence.positions.samples(prediction.scored)
        own, other = influence.between_halves(prediction.scores, samples)
        return other / (own + other or 1)
    return 1.0


def _file_of(module: nn.Module | None) -> str | None:
    code = getattr(getattr(type(module), "forward", None), "__code__", None)
    return code.co_filename if code else None
