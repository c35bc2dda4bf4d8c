"""The engine of `fit`, whose host queues steps ahead of the device."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from thalweg.core import torch_compat
from thalweg.core.batches import tensors, to_device
from thalweg.core.notices import warn
from thalweg.core.objective import Losses
from thalweg.core.scores import HostCopy, Score, weighted_means
from thalweg.core.seeding import RNGState
from thalweg.engine.alternation import not_reached
from thalweg.engine.amp.scalers import steps_at_this_scale
from thalweg.engine.attempt import Attempt, untouched_copy
from thalweg.engine.compiled.step import CompiledStep
from thalweg.engine.determinism import Determinism
from thalweg.engine.engine import Engine
from thalweg.engine.host_update import Outcome
from thalweg.engine.recipe import Recipe
from thalweg.engine.result import Overflow, StepResult
from thalweg.engine.state import ForwardSnapshot, Restore, in_turn
from thalweg.engine.strategies.sharded_model import ShardedModel
from thalweg.engine.strategies.single import parameters_behind
from thalweg.engine.trial import PassBackup, Undone, buffer_shapes
from thalweg.parallel.context import DistContext

T = TypeVar("T")

# How many steps may still be running when the host loads the next one's batches, by kind of device.
LOOKAHEAD = {"cuda": 2}


class QueuedEngine(Engine):
    """An `Engine` that seeds its own steps, and so can start them again.

    It queues steps as if all were healthy. The device makes no update from a bad one on, and the
    host, which learns of it late, queues the later ones again with the right rate and scale.

    Attributes:
        state: The registry, for the trainer's parts as well.
        undone: What the trial passes have changed in the model and the loss.
        weigher: Finds the weight of each training batch.
        average: The moving average of the weights, if the recipe asks for one.
        all_optimizers: The optimizers, as one object.
        reached_bytes: The size of the model's dense parameters that the trial pass has reached.
    """

    def __init__(
        self,
        model: nn.Module | ShardedModel,
        loss: Losses,
        recipe: Recipe,
        ranks: DistContext,
        rng: RNGState,
        determinism: Determinism,
    ) -> None:
        super().__init__(model, loss, recipe, distributed=ranks)
        self.state, self.undone, self.weigher = self._state, Undone(), self._objective.weigher
        self._whole = model.whole if isinstance(model, ShardedModel) else model
        self._note_step_in(self._whole)
        self.average, self.all_optimizers = self._average, self._optimizers
        self._step_rng, self._determinism = rng, determinism
        self.reached_bytes = 0
        self._waiting: deque[Sequence[Any]] = deque()
        self._running: deque[Attempt] = deque()
        self._writes_parameters = self._writes_attributes = False  # in place, in a trial pass
        self._changes_batches = True  # until the trial pass shows that the loss does not
        self._lookahead = 0 if self._freezer else LOOKAHEAD.get(self._device.type, 0)
        self._compiler = self._step.compiler if isinstance(self._step, CompiledStep) else None
        if self._compiler:  # a resumed run would compile again, and give up at another step
            self._compiler.on_switch = partial(determinism.note, "compile=True for only some steps")

    @property
    def is_idle(self) -> bool:
        """Whether the state is that of the last result, with no later step under way."""
        return not self._running

    def run(
        self, steps: Iterable[Sequence[Any]], wait_after: Callable[[int], bool]
    ) -> Generator[StepResult]:
        """Make a step from each group of batches, and yield the results in order.

        Args:
            wait_after: Tells the steps whose result must come before the next step is loaded.
        """
        remaining = iter(steps)
        try:
            while True:
                try:
                    batches = next(remaining)
                except BaseException as end:  # of the data, or a signal, or the loader's error
                    yield from self._results(leave=0)
                    if isinstance(end, StopIteration):
                        return
                    raise
                step = self.steps + len(self._running) + 1
                if not self._lookahead or not self._step.can_guard or step in self._skip_steps:
                    yield from self._results(leave=0)
                    self._seed(self.steps)
                    yield self.step(*batches)
                    continue
                # Several batches stay where they are, since together they may outgrow the device.
                self._waiting.append(batches if batches[1:] else to_device(batches, self._device))
                yield from self._results(leave=0 if wait_after(step) else self._lookahead)
        finally:  # after an error, a bad step that nobody has read must not stay in the buffers
            if refused := next((a for a in self._running if a.was_refused), None):
                refused.start.restore()

    def trial(self, batch: Any) -> float:
        """Return the first batch's loss, with a step's checks and some more, but change nothing."""
        if self._compiler:
            self._compiler.expect(batch)
        self._seed(0)
        children, losses, changes = self._objective.children, [], False
        for child in children or [""]:
            self._activate(1, child)
            (own,) = untouched_copy([batch], self._device) if children else [batch]
            before = _write_counts(own)
            try:
                losses.append(self._trial_of_loss(own))
            except Exception as error:
                if child:
                    error.add_note(f"This was the loss of {child!r}.")
                self._advise(error, [batch])
                raise
            changes |= _write_counts(own) != before
        self._changes_batches = changes or self._ranks.size > 1
        return sum(losses[1:], losses[0])

    def passes(self, batches: Sequence[Any]) -> Iterator[Outcome]:
        """Yield each loss's outcome as in the next step, with its gradient in place. No update."""
        self._seed(self.steps)
        for child in self._objective.children or [""]:
            with torch_compat.eagerly():  # other shapes would be compiled anew
                own = untouched_copy(batches, self._device)
                outcome = self._host.read(attempt := self._launch(own, guarded=False, child=child))
            attempt.start.restore()
            yield outcome

    def restart_point(self) -> Restore:
        """Return a function that puts the engine and the model back as they are now.

        Call this after `trial` and before the first step. It keeps a copy of every registered part
        in the CPU's memory. The function may be called any number of times, by all ranks together,
        but not while a generator of `run` is open.
        """
        return in_turn(
            [self._abandon_steps, self.state.restart_point(), self._determinism.restart_point()]
        )

    def _abandon_steps(self) -> None:
        self._waiting.clear()
        self._running.clear()
        self._note_step_in(self._whole)  # which may have been given a run's best weights
        self._step.resume()
        self._strategy.abandon()
        self.model.zero_grad()  # also of layers that no optimizer has
        self._aux_modules.zero_grad()

    def _trial_of_loss(self, batch: Any) -> float:
        ranks, determinism = self._ranks, self._determinism
        with self.preserved():
            if ranks.size == 1:
                score, external_params = self._strictly(self._trial_pass, [batch], step=0)
            else:  # they cannot start a step again, so they find out now what strict mode refuses
                with determinism.listing():
                    strict = determinism.is_strict
                    score, external_params = self._trial_pass([batch], backward=strict)
                determinism.share_causes()
                if determinism.causes:
                    determinism.relax()
        if external_params:
            warn(
                f"The loss depends on {len(external_params)} trainable parameters outside the "
                "model, which will not be trained. Make them part of the model, or call "
                "requires_grad_(False) on them."
            )
        if ranks.size == 1:
            return float(score.loss)
        return weighted_means(chain(*ranks.gather(HostCopy([score]).scores())))["loss"]

    def _trial_pass(
        self, batches: Sequence[Any], *, backward: bool = False
    ) -> tuple[Score, set[Tensor]]:
        strategy = self._strategy
        with ForwardSnapshot(self._state).revisited(), self._noting_changes():
            with strategy.computing():
                if (score := strategy.forward(batches[0])).weight > 0:
                    strategy.scaled_loss(score)
                    self._check_child_is_reached(score)
                external_params = strategy.external_params(score)
                reached = parameters_behind(score.loss) - external_params
                self.reached_bytes = sum(p.nbytes for p in reached if p.layout is torch.strided)
                if backward:
                    strategy.backward(score)
            if backward:
                strategy.discard(batches[0])
        return score.detach(), external_params

    def _check_child_is_reached(self, score: Score) -> None:
        child, active = self._objective.child, set(self._optimizers.active_parameters)
        is_checked = child and active and self._ranks.size == 1
        if is_checked and not active & parameters_behind(score.loss):
            raise not_reached(child)

    @contextmanager
    def preserved(self) -> Iterator[None]:
        """Undo what a block's passes do to parameters and attributes, in place too."""
        parameters = PassBackup(self.model, self._aux_modules)
        restore_attributes = self._attributes.deep_backup(with_tensors=True)
        try:
            with self._noting_changes():
                yield
            if parameters.written():
                self._writes_parameters = True
                self.undone.parameters |= parameters.changed()
            self._writes_attributes |= self._attributes.have_changed_in_place()
            if self._writes_parameters or self._writes_attributes:
                self._lookahead = 0  # a step's backup is too shallow to undo such a queued step
        finally:
            parameters.restore()
            restore_attributes()
            self.undone.attributes -= self._attributes.accept_setup()

    @contextmanager
    def _noting_changes(self) -> Iterator[None]:
        shapes = buffer_shapes(self.model, self._aux_modules)
        yield
        now = buffer_shapes(self.model, self._aux_modules)
        self.undone.buffers |= {place for place in now if now[place] != shapes.get(place)}
        self.undone.attributes |= self._attributes.changed_places()
        self.undone.parameters |= {f"model.{name}" for name in self._unfreezing.flipped()}

    @contextmanager
    def validating(self) -> Iterator[None]:
        """Undo what a block does to attributes and parameters.

        The validation data is no part of a job's identity, so it must not reach the weights.
        Tensors are copied only for a model whose trial pass has written in place.
        """
        with ExitStack() as undo:
            undo.callback(self._attributes.deep_backup(with_tensors=self._writes_attributes))
            if self._writes_parameters:
                undo.callback(PassBackup(self.model, self._aux_modules).restore)
            yield

    def _results(self, *, leave: int) -> Iterator[StepResult]:
        """Launch the waiting steps, and finish all but the last `leave` that are running."""
        while self._waiting or len(self._running) > leave:
            if not self._waiting or len(self._running) > steps_at_this_scale(self.scaler):
                yield self._finish_oldest()
                continue
            ahead = len(self._running)
            (reseed := partial(self._seed, self.steps + ahead))()
            try:
                attempt = self._launch(self._waiting[0], guarded=True, ahead=ahead, reseed=reseed)
            except Exception:
                # The error may come from the buffers that an earlier, bad step has left.
                if not any(attempt.was_refused for attempt in self._running):
                    self._waiting.clear()
                    yield from self._results(leave=0)
                    raise
                yield self._finish_oldest(is_overwritten=True)
            else:
                self._waiting.popleft()
                self._running.append(attempt)

    def _finish_oldest(self, *, is_overwritten: bool = False) -> StepResult:
        attempt = self._running.popleft()
        if attempt.was_refused and (self._running or is_overwritten):
            self._waiting.extendleft(later.batches for later in reversed(self._running))
            self._running.clear()
            self._resume_after(attempt)
            attempt = self._repeat(attempt)
        return self._finish(attempt)

    def _seed(self, step: int) -> None:
        """Start the random streams of a step, counted from 0."""
        self._step_rng.seed(self.recipe.seed, "step", step, *self._ranks.salt)

    def _launch(self, batches: Sequence[Any], *, ahead: int = 0, **options: Any) -> Attempt:
        launch = partial(super()._launch, ahead=ahead, **options)
        return self._strictly(launch, batches, step=self.steps + ahead)

    def _strictly(
        self, passes: Callable[[Sequence[Any]], T], batches: Sequence[Any], *, step: int
    ) -> T:
        """Run a step's passes in strict mode. If that refuses an operation, relax it and retry."""
        kept = untouched_copy(batches, self._device) if self._changes_batches else batches
        try:
            with self._determinism.strict():
                return passes(batches)
        except RuntimeError as error:
            if (operation := self._determinism.operation_behind(error)) is None:
                raise
            if self._ranks.size > 1:
                raise RuntimeError(
                    f"{operation} has no deterministic form, and the first batch did not use it, "
                    "so the ranks are in strict mode. Go on with fit(..., deterministic=False)."
                ) from error
        self._determinism.note(operation)
        self._determinism.relax()
        self._seed(step)
        return passes(kept)

    def _update(self, attempt: Attempt, outcome: Outcome) -> Overflow | None:
        with self._determinism.strict() if self._optimizers.searches else nullcontext():
            return super()._update(attempt, outcome)


def _write_counts(batch: Any) -> list[int]:
    return [torch_compat.write_count(t) for t in tensors(batch) if not t.is_inference()]
