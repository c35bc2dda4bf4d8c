"""The weight of a batch whose loss gives none: how many items that loss is a mean over."""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from thalweg.core import torch_compat
from thalweg.core.batches import Layout, first_rows, tensors
from thalweg.core.models import unwrap
from thalweg.core.notices import warn
from thalweg.core.patching import replacing_method
from thalweg.core.reductions import IGNORED_LABEL, Reductions, Term, observed

Invoke = Callable[..., Any]

# In eval mode these have fused kernels, which they leave unused under any torch function mode.
_FUSED = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)


class Weigher:
    """Observes the loss where a batch's rows need not be what it is a mean over.

    That is decided by the kind of model and batch, and not by sizes, since the weights of all
    batches must be in one unit.

    Attributes:
        is_pooled: Whether batches are averaged. Otherwise it matters only if a weight is 0.
    """

    def __init__(self) -> None:
        self.is_pooled = True
        self._model: nn.Module | None = None
        self._has_transformers = False
        self._fused: list[nn.Module] = []
        self._length: int | None = None
        self._first: tuple[Any, Any] | None = None
        self._warned: set[str] = set()

    @property
    def is_unusual(self) -> bool:
        """Whether the weight found for the first batch differs from its count of rows or labels."""
        if self._first is None:
            return False
        weight, plain = self._first
        return plain is None or float(weight) != float(plain)

    def note(self, batch: Any, layout: Layout, found: Any, *, has_arguments: bool) -> None:
        """Keep the first weight that was found, without reading it, for `is_unusual`."""
        weight = layout.samples if found is None else found
        if self._first is None and weight is not None:
            labels = _labels_in(self._model, batch) if has_arguments else None
            plain = first_rows(batch) if labels is None else labels
            # Three listed images are as many as the first one's channels, but only by chance.
            self._first = weight, None if layout == (3, "lists") else plain

    def observes(self, model: nn.Module, layout: Layout) -> bool:
        """Tell whether the loss has to be called through `observing`."""
        if model is not self._model:
            self._model = model
            self._has_transformers = any(map(_is_from_transformers, model.modules()))
            self._fused = [module for module in model.modules() if isinstance(module, _FUSED)]
        if self._has_transformers or layout.samples is None:
            return True
        return self.is_pooled and layout.kind in ("lists", "ragged")

    @contextmanager
    def observing(self, invoke: Invoke, layout: Layout, found: list[Term]) -> Iterator[Invoke]:
        """Yield an `invoke` that also adds the loss's terms to `found`."""
        is_eager = invoke is operator.call
        fused = [m for m in self._fused if is_eager and not m.training and "forward" not in vars(m)]
        # Not by a hook, which would switch the fused kernel off too.
        forwards = {module: partial(_unobserved, module.forward) for module in fused}
        of_lists = layout.kind == "lists" and not self._has_transformers
        with replacing_method("forward", forwards), torch_compat.criteria_seen_by_modes():
            yield partial(invoke, observed, found, of_lists)

    def weight(
        self, terms: Sequence[Term], layout: Layout, arguments: Any
    ) -> float | Tensor | None:
        """Return the count of an observed loss, or None to count the samples.

        Args:
            arguments: The batch, if the model has computed the loss from it. Its labels are counted
                if no reduction was seen, as happens with a fused kernel.
        """
        # A bare sum beside a mean is a penalty, which weighs the same under any weight.
        terms = [term for term in terms if term.divisor is not None or term.kind == "criterion"]
        if not terms:
            guess = _labels_in(self._model, arguments)
            if layout.samples is not None and (self._has_transformers or layout.kind == "ragged"):
                unit = "samples" if guess is None else "labels"
                self._warn_once(
                    f"Cannot see what the loss is a mean over, so a batch counts by its {unit}."
                )
            return guess
        main = next((term for term in terms if term.kind == "criterion"), terms[0])
        if main.divisor is None:
            self._warn_once(
                "The loss is a sum, but batches are averaged by their samples, which does not give "
                'the loss of one large batch. Take the mean, as reduction="mean" or a Hugging Face '
                'config\'s ctc_loss_reduction="mean" does.'
            )
            return None
        if main.kind == "average":
            if main.rows != layout.samples:
                self._warn_once(
                    "The loss is an average of other losses, which are not one for each sample, "
                    "so a batch counts by its samples."
                )
            return None
        if any(term.rows != main.rows and term.size != main.size for term in terms):
            self._warn_once(
                "The loss adds up means over different items, so no weight gives the loss of one "
                "large batch exactly. A batch counts by the items of the first of them."
            )
        return main.divisor

    def check_rows(self, batch: Any, layout: Layout) -> None:
        """Warn if the first tensor's rows, which are the weight, may not be the batch's samples."""
        if layout.kind == "uneven":
            if self.is_pooled and "uneven" not in self._warned:
                shapes = [tuple(tensor.shape) for tensor in tensors(batch)][:6]
                self._warn_once(
                    f"A batch's tensors differ in their first dimension, as in {shapes}, and it "
                    "counts by that of the first.",
                    key="uneven",
                )
        elif layout.kind == "rows" and type(batch) in (list, tuple):
            if self._length not in (None, len(batch)):
                self._warn_once(
                    "The batches are lists of different lengths, as if they listed their samples, "
                    "but each counts by the first dimension of its first tensor."
                )
            self._length = len(batch)

    def _warn_once(self, doubt: str, key: str | None = None) -> None:
        if self.is_pooled and (key or doubt) not in self._warned:
            self._warned.add(key or doubt)
            warn(
                f'{doubt} To set the weight yourself, have the loss return {{"loss": loss, '
                '"weight": the number of items that it is a mean over}.'
            )


def _labels_in(model: Any, batch: Any) -> Tensor | None:
    """Count the labels that a Hugging Face model usually scores. None for any other model."""
    model = unwrap(model)
    labels = batch.get("labels") if isinstance(batch, Mapping) else None
    if not _is_from_transformers(model) or not isinstance(labels, Tensor):
        return None
    generates = getattr(model, "can_generate", lambda: False)()
    is_causal = generates and not getattr(model.config, "is_encoder_decoder", False)
    if is_causal and labels.ndim > 1 and labels.shape[-1] > 1:
        labels = labels[..., 1:]  # it has nothing to predict its first token from
    return (labels != IGNORED_LABEL).sum()


def _is_from_transformers(module: nn.Module) -> bool:
    return hasattr(getattr(module, "config", None), "model_type")


def _unobserved(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with torch_compat.outside_mode(Reductions):
        return forward(*args, **kwargs)
