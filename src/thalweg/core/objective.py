"""The user's loss, in any of its forms, as one function from a batch to a `Score`."""

import dataclasses
import inspect
import numbers
import operator
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from thalweg.core import dispatch, metrics
from thalweg.core.batches import Layout, PaddingBatch, layout_of
from thalweg.core.fingerprint import found_in, generators_in
from thalweg.core.losses import LOSSES
from thalweg.core.models import device_of, unwrap
from thalweg.core.reductions import IGNORED_LABEL, Term
from thalweg.core.scores import Score
from thalweg.core.seeding import RNGState
from thalweg.core.weighing import Invoke, Weigher

Loss = Callable[..., Any] | str | None
Losses = Loss | Mapping[str, Loss]

# For the models that Thalweg trains or loads: the step of their weights, or a function for it.
_STEPS: weakref.WeakKeyDictionary[nn.Module, Callable[[], int] | int] = weakref.WeakKeyDictionary()


class Objective:
    """Calls a loss and checks what it returns.

    Args:
        loss: `loss(model, batch)`, the name of a loss, or None to ask the model.
        mode: "train", "validate" or "test": which step method to ask.
        several: Allow a dict of losses.

    Attributes:
        children: The keys of a dict of losses. Empty for a single loss.
        child: The key of the loss that is called.
        step: What a loss with a parameter `step` gets.
        invoke: Calls the user's code, as `invoke(function, *arguments)`. A compiler replaces it.
        returned_metrics: While this is a dict, it receives the torchmetrics objects that the loss
            returns. Otherwise they are reset after each call, or they would grow without end.
        weigher: Finds the weight of a batch whose loss gives none.
    """

    def __init__(self, loss: Losses, mode: str, *, several: bool = False) -> None:
        is_dict = isinstance(loss, Mapping)
        self._losses = _checked_dict(loss, several) if is_dict else {"": _checked(loss)}
        self.loss: Any = self._losses if is_dict else self._losses[""]
        self.children, self.child, self.step = [*filter(None, self._losses)], "", 0
        self._stepped = {child for child, own in self._losses.items() if _takes_step(own)}
        self.invoke: Invoke = operator.call
        self.returned_metrics: dict[str, Any] | None = None
        self.weigher = Weigher()
        self._mode = mode

    @property
    def takes_step(self) -> bool:
        """Whether any loss has a parameter `step`."""
        return bool(self._stepped)

    @property
    def losses(self) -> dict[str, Loss]:
        """Each loss by its place, which is "loss" or "loss.<child>"."""
        return {f"loss.{child}".rstrip("."): own for child, own in self._losses.items()}

    def __call__(self, model: nn.Module, batch: Any) -> Score:
        if isinstance(batch, PaddingBatch):
            return Score(self(model, batch.batch).values, 0.0)
        layout = layout_of(batch)
        values, weight, is_given = self._evaluate(model, batch, layout)
        if not is_given:
            self.weigher.note(batch, layout, weight, has_arguments=self.loss is None)
        if weight is None:
            return Score(values, _samples_in(batch, layout))
        is_number = isinstance(weight, int | float)
        return Score(values, weight if is_number else _scalar("weight", weight).detach())

    def unweighted(self, model: nn.Module, batch: Any) -> tuple[dict[str, Tensor], Tensor | None]:
        """Return the loss with its metrics, and the weight unless it is the number of samples."""
        values, weight, _ = self._evaluate(model, batch, layout_of(batch))
        return values, None if weight is None else _scalar("weight", weight)

    def rng(self, model: nn.Module) -> RNGState:
        """Return the random streams that the model and the loss can draw from."""
        return RNGState(device_of(model), generators_in((model, self.loss)))

    def aux_modules(self, model: nn.Module) -> nn.ModuleList:
        """Return the modules that the loss brings along, such as a teacher or the loss itself."""
        inside, outermost = set(model.modules()), []
        for module in found_in(self.loss, nn.Module, known={id(m): "model" for m in inside}):
            if module not in inside and model not in set(module.modules()):
                inside |= set(module.modules())
                outermost.append(module)
        return nn.ModuleList(outermost)

    def _evaluate(
        self, model: nn.Module, batch: Any, layout: Layout
    ) -> tuple[dict[str, Tensor], Any, bool]:
        """Return the values, the weight if any, and whether the loss has given that itself."""
        weigher = self.weigher
        if not weigher.observes(model, layout):
            values, weight = self._call(model, batch, self.invoke)
            if weight is None:
                weigher.check_rows(batch, layout)
            return values, weight, weight is not None
        terms: list[Term] = []
        with weigher.observing(self.invoke, layout, terms) as invoke:
            values, weight = self._call(model, batch, invoke)
        if weight is not None:
            return values, weight, True
        return values, weigher.weight(terms, layout, batch if self.loss is None else None), False

    def _call(self, model: nn.Module, batch: Any, invoke: Invoke) -> tuple[dict[str, Tensor], Any]:
        if (loss := self._losses[self.child]) is None:
            result = _scalars_of(dispatch.call_model(model, batch, self._mode, invoke))
        elif isinstance(loss, str):
            result = invoke(_named_loss, loss, LOSSES[loss], model, batch)
        else:
            loss = partial(loss, step=self.step) if self.child in self._stepped else loss
            result = invoke(loss, model, batch)
            if dataclasses.is_dataclass(result):
                result = _scalars_of(result)  # a Hugging Face output, passed on as it is

        values = dict(result) if isinstance(result, Mapping) else {"loss": result}
        if "loss" not in values:
            raise ValueError(
                f"The loss returned the keys {list(values)}, but one of them must be 'loss'."
            )
        weight = values.pop("weight", None)
        for name in [name for name, value in values.items() if metrics.is_metric(value)]:
            if self.returned_metrics is None:
                values.pop(name).reset()
            else:
                prefix = f"{self.child}/" if self.child else ""
                self.returned_metrics[f"{prefix}{name}"] = values.pop(name)
        return {str(name): _scalar(name, value) for name, value in values.items()}, weight


def note_step(model: nn.Module, step: Callable[[], int] | int) -> None:
    """Say which step the model's weights are from, or where to ask that."""
    _STEPS[unwrap(model)] = step


def step_of(model: nn.Module) -> int:
    """Return the step that the model's weights are from, for a loss that takes it."""
    if (step := _STEPS.get(unwrap(model))) is None:
        raise TypeError(
            "The loss takes `step`, but this model is not that of a run or an Engine, so its step "
            "is not known. Give it: functools.partial(loss, step=1000)."
        )
    return step() if callable(step) else step


def at_step_of(model: nn.Module, loss: Any) -> Any:
    """Return the loss, with any parameter `step` bound to the step that the weights are from."""
    if isinstance(loss, Mapping):
        return {child: at_step_of(model, own) for child, own in loss.items()}
    return partial(loss, step=step_of(model)) if _takes_step(loss) else loss


def _takes_step(loss: object) -> bool:
    """Tell a loss with a parameter `step`, after the model and the batch, that has no default."""
    function = loss.forward if isinstance(loss, nn.Module) else loss
    try:
        signature = inspect.signature(function)  # type: ignore[arg-type]
        given = signature.bind_partial(None, None).arguments
    except (TypeError, ValueError):  # a name, or a built-in without a signature
        return False
    step = signature.parameters.get("step")
    if step is None or step.default is not step.empty or "step" in given:
        return False
    if step.kind is step.POSITIONAL_ONLY:
        raise TypeError("The loss gets `step` by name, so move the / in its signature before it.")
    return True


def _checked_dict(losses: Any, is_allowed: bool) -> dict[str, Loss]:
    if not losses or not all(isinstance(k, str) and k and v is not None for k, v in losses.items()):
        raise TypeError(
            "A dict of losses maps the names of the model's children to functions, as in "
            f'{{"critic": critic_loss, "generator": generator_loss}}, got {losses!r}.'
        )
    if not is_allowed:
        first = next(iter(losses))
        raise TypeError(f"This measures a single loss. Pass one of them, such as loss[{first!r}].")
    return {child: _checked(loss, f"loss[{child!r}]") for child, loss in losses.items()}


def _checked(loss: object, name: str = "loss") -> Loss:
    if loss is None:
        return None
    if isinstance(loss, str):
        if loss.lower() in ("mse", "mse_loss") and loss.lower() not in LOSSES:  # nearest is msle
            raise ValueError(f"Unknown loss {loss!r}. Did you mean 'l2_loss', which is half of it?")
        return LOSSES.spelled(loss)
    if not callable(loss):
        raise TypeError(
            f"{name} must be a function loss(model, batch), a loss's name or None, got {loss!r}."
        )
    origin = loss if inspect.isroutine(loss) or inspect.isclass(loss) else type(loss)
    if origin.__module__ in ("torch.nn.functional", "torch.nn.modules.loss"):
        raise TypeError(
            f"The loss is called as loss(model, batch), but {origin.__name__} takes (prediction, "
            "target). Wrap it: `lambda model, batch: criterion(model(batch[0]), batch[1])`."
        )
    return loss


def _named_loss(
    name: str, criterion: Callable[..., Tensor], model: nn.Module, batch: Any
) -> Tensor | dict[str, Tensor]:
    if not isinstance(batch, list | tuple) or len(batch) != 2:
        raise TypeError(
            f"The loss {name!r} needs batches of the form (input, target), got a "
            f"{type(batch).__name__}. For other batches, pass a function loss(model, batch)."
        )
    inputs, target = batch
    prediction = model(inputs)
    if isinstance(prediction, Tensor) and prediction.dtype in (torch.float16, torch.bfloat16):
        prediction = prediction.float()  # its squares and its sum would overflow or lose digits
    losses = criterion(prediction, target)
    if name == "softmax_cross_entropy" and losses.shape == target.shape:
        scored = (target != IGNORED_LABEL).sum()
        return {"loss": losses.sum() / scored, "weight": scored}
    return losses.mean()


def _scalars_of(output: Any) -> Any:
    """Drop the logits and caches that a model returns beside its loss."""
    if not isinstance(output, Mapping) or "loss" not in output:
        return output
    return {
        name: value
        for name, value in output.items()
        if name in ("loss", "weight")
        or isinstance(value, numbers.Real)
        or metrics.is_metric(value)
        or (isinstance(value, Tensor) and value.ndim == 0)
    }


def _scalar(name: object, value: Any) -> Tensor:
    what = "The loss" if name == "loss" else f"The loss's {name!r}"
    if isinstance(value, numbers.Real | np.ndarray | np.bool_):
        value = torch.tensor(np.asarray(value, dtype=np.float64))
    if not isinstance(value, Tensor):
        raise TypeError(
            f"{what} must be a scalar, got {type(value).__name__}. Return the batch's mean loss, "
            'or a dict such as {"loss": loss, "accuracy": accuracy}.'
        )
    if value.numel() != 1:
        raise ValueError(
            f"{what} must be a scalar, got a tensor of shape {tuple(value.shape)}. "
            "Reduce it with .mean()."
        )
    return value.reshape(()) if value.ndim else value


def _samples_in(batch: Any, layout: Layout) -> int:
    if layout.samples is None:
        raise ValueError(
            f"Cannot tell how many samples a batch of type {type(batch).__name__} holds. "
            'Have the loss return {"loss": loss, "weight": number_of_samples}.'
        )
    return layout.samples
