"""Callbacks: the user's objects that act between steps, and may change the job."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any

from torch import nn

from thalweg.core import tensor_files
from thalweg.core.batches import cpu_copy
from thalweg.core.checks import takes_one_argument
from thalweg.engine.result import StepResult
from thalweg.engine.state import Scope, StateRegistry
from thalweg.parallel.context import DistContext
from thalweg.runs.media import MediaFiles

_EVENTS = ("after_step", "after_validation")
_STATE_METHODS = ("state_dict", "load_state_dict")


@dataclass(frozen=True)
class CallbackState:
    """What a callback is called with.

    Attributes:
        model: The model that is being trained.
        step: The step that has just been made, counted from 1.
        result: That step's `StepResult`.
        metrics: Under their names in the history: the step's, such as "train/loss", or in
            `after_validation` the validation's, such as "val/loss".
    """

    model: nn.Module
    step: int
    result: StepResult
    metrics: Mapping[str, float]
    _callbacks: "Callbacks" = field(repr=False)

    def stop(self) -> None:
        """Finish the run at this step, with a last validation."""
        self._callbacks.has_stopped = True

    def log_text(self, name: str, text: str) -> None:
        """Store text in the run, for its trackers and its report."""
        if media := self._callbacks.media:
            media.save_text(self.step, name, text)

    def log_image(self, name: str, image: object) -> None:
        """Store an image, or a batch of them as a grid, for the trackers and the report."""
        if media := self._callbacks.media:
            media.save_image(self.step, name, image)


class Callbacks:
    """Calls a job's callbacks in order. Every rank has them, and calls them with the others.

    Attributes:
        members: The user's objects.
        has_stopped: A callback has asked for the run's end, on some rank.
        media: Where text and images go. None on the other ranks, and while steps are made again.
    """

    def __init__(self, members: Sequence[Any], model: nn.Module, ranks: DistContext) -> None:
        self.members, self._model, self._ranks = members, model, ranks
        self.states = CallbackStates(members)
        self.has_stopped = False
        self.media: MediaFiles | None = None
        self._result: StepResult | None = None
        self._listeners = {
            event: [(place, getattr(one, event)) for place, one in places(members, having=event)]
            for event in _EVENTS
        }

    @property
    def follow_steps(self) -> bool:
        return bool(self._listeners["after_step"])

    @property
    def follow_validation(self) -> bool:
        return bool(self._listeners["after_validation"])

    def register(self, registry: StateRegistry) -> None:
        """Have the callbacks' state checkpointed, and rolled back with the weights."""
        if self.members:
            own = Scope.PER_RANK | Scope.OPTIONAL
            registry.register("callbacks", self.states, own | Scope.ROLLBACK)
            registry.register("callback_context", self, own)

    def after_step(
        self, result: StepResult, around: Callable[[str], AbstractContextManager[None]]
    ) -> None:
        """Call each callback's `after_step`, within `around(event)`."""
        self._result = result
        if self.follow_steps:
            self._call("after_step", train_metrics(result), around)

    def after_validation(
        self, metrics: Mapping[str, float], around: Callable[[str], AbstractContextManager[None]]
    ) -> None:
        """Call each callback's `after_validation`, unless no step has been made yet."""
        if self.follow_validation and self._result:
            self._call("after_validation", metrics, around)

    def state_dict(self) -> dict[str, Any]:
        """Return the last result, and the layers' modes, which a callback may have switched."""
        return {
            "has_stopped": self.has_stopped,
            "result": self._result and dataclasses.asdict(self._result),
            "modes": [module.training for module in self._model.modules()],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.has_stopped = state["has_stopped"]
        self._result = state["result"] and StepResult(**state["result"])
        for module, training in zip(self._model.modules(), state["modes"], strict=False):
            module.training = training

    def _call(
        self,
        event: str,
        metrics: Mapping[str, float],
        around: Callable[[str], AbstractContextManager[None]],
    ) -> None:
        assert self._result
        state = CallbackState(self._model, self._result.step, self._result, dict(metrics), self)
        with around(event):
            before = self._parameters()
            for place, method in self._listeners[event]:
                try:
                    method(state)
                except Exception as error:
                    error.add_note(f"This was {place}.{event}, at step {state.step}.")
                    raise
            if changed := before ^ self._parameters():
                raise ValueError(
                    f"A callback's {event} has added, removed or replaced {min(changed)[0]!r} at "
                    f"step {state.step}, which neither the optimizer nor a resume would follow. "
                    "Change parameters in place, as with reset_parameters() or a mask of your own."
                )
        self.has_stopped = self._ranks.any(self.has_stopped)

    def _parameters(self) -> set[tuple[str, int]]:
        return {(name, id(parameter)) for name, parameter in self._model.named_parameters()}


class CallbackStates:
    """The callbacks' `state_dict`s. Loading leaves alone a callback that has none stored."""

    def __init__(self, callbacks: Sequence[Any]) -> None:
        self._stateful = {
            f"{place} {type(one).__name__}": one
            for place, one in places(callbacks, having="state_dict")
        }

    def state_dict(self) -> dict[str, Any]:
        return {key: one.state_dict() for key, one in self._stateful.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for key, one in self._stateful.items():
            if key in state:
                one.load_state_dict(cpu_copy(state[key]))


def places(callbacks: Sequence[Any], *, having: str = "__class__") -> list[tuple[str, Any]]:
    """Return the callbacks that have this method, each after its name, such as "callbacks[0]"."""
    return [(f"callbacks[{i}]", one) for i, one in enumerate(callbacks) if hasattr(one, having)]


def train_metrics(result: StepResult) -> dict[str, float]:
    """Return a step's loss and metrics under their names in the history."""
    return {"train/loss": result.loss} | {f"train/{n}": v for n, v in result.metrics.items()}


def checked_callbacks(callbacks: object) -> list[Any]:
    """List the callbacks, and refuse one that would not be called or could not be stored."""
    if not isinstance(callbacks, Iterable) or isinstance(callbacks, str | Mapping):
        raise TypeError(f"callbacks must be a list, as in callbacks=[Mine()], got {callbacks!r}.")
    listed = list(callbacks)
    for place, one in places(listed):
        if problem := _problem_of(one):
            raise TypeError(f"{place} {problem}")
        if hasattr(one, "state_dict"):
            tensor_files.check_storable(one.state_dict(), f"{place}.state_dict()")
    return listed


def _problem_of(callback: Any) -> str | None:
    if isinstance(callback, type):
        return f"is the class {callback.__name__}. Pass an instance: {callback.__name__}()."
    name, known = type(callback).__name__, (*_EVENTS, *_STATE_METHODS)
    own = [n for n in dir(callback) if n not in known and callable(vars(type(callback)).get(n))]
    lacking = [event for event in _EVENTS if not hasattr(callback, event)]
    for method in own:
        if meant := get_close_matches(method, lacking, n=1, cutoff=0.85):
            return f"has {name}.{method}, which is never called. Did you mean {meant[0]}?"
    is_lightnings = any(method.startswith("on_") for method in dir(callback))
    if len(lacking) == len(_EVENTS) and (is_lightnings or not hasattr(callback, "state_dict")):
        hint = " A plain function goes into hooks=." if callable(callback) else ""
        return f"({name}) needs a method after_step(state) or after_validation(state).{hint}"
    for event in _EVENTS:
        if hasattr(callback, event) and not takes_one_argument(getattr(callback, event)):
            return f"has {name}.{event}, which must take one argument: the state."
    if len({hasattr(callback, method) for method in _STATE_METHODS}) > 1:
        return f"({name}) needs both state_dict and load_state_dict, or neither."
    return None
