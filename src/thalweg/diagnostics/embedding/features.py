"""`features`: a layer's activations, as one vector for each sample."""

from collections.abc import Callable, Generator, Mapping
from contextlib import closing
from functools import partial
from types import EllipsisType
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils.data import DataLoader, RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from thalweg.core import batches, dispatch, models, modes
from thalweg.core.backups import keeping_buffers
from thalweg.core.checks import check_int
from thalweg.core.norms import widened
from thalweg.core.objective import Loss, Objective, at_step_of
from thalweg.core.seeding import MAX_SEED, generator_for
from thalweg.data.eval_data import Data, EvalData, draw_samples
from thalweg.diagnostics.embedding.activation_hook import ActivationHook, NoEmbeddingError
from thalweg.diagnostics.embedding.labels import checked_labels, labels_in
from thalweg.diagnostics.model_state import undoing_switches
from thalweg.parallel.devices import Devices, moved_to

Pool = Callable[[Tensor], Tensor]
Labels = NDArray[Any] | None

_SHUFFLING = RandomSampler, SubsetRandomSampler, WeightedRandomSampler
_WIDEST = 4093  # a prime, so that folding does not stack one place of every channel


class Features(NamedTuple):
    """Vectors of shape (samples, width), a label for each or None, and where they were taken."""

    values: NDArray[np.float32]
    labels: Labels
    source: str


def features(
    model: nn.Module,
    data: Data,
    *,
    layer: str | nn.Module | None = None,
    loss: Loss | EllipsisType = ...,
    labels: Any = None,
    pool: Pool | None = None,
    samples: int = 2048,
    seed: int = 0,
    devices: Devices = None,
) -> Features:
    """Collect a layer's outputs, in eval mode. The model and the random streams are left as found.

    Args:
        data: A DataLoader or a list of batches.
        layer: A module or its name; "" is the whole model. None takes the input of the last layer
            with parameters that the model calls.
        loss: Runs the model on a batch, as in `fit`. Without it, a dict goes to the model by name,
            and of a list or tuple the first entry does.
        labels: None looks in each batch. Or a function of the batch, or one label for each sample
            of `data`, in order.
        pool: Makes one row for each sample from the layer's first tensor. By default, tokens are
            averaged under the batch's "attention_mask" and anything else is flattened. Rows wider
            than 4,093 are projected to that, at random, which keeps distances to about 1%.
        samples: An upper bound.
        devices: Where to compute. None stays where the model is.

    Example:
        >>> model = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 3))
        >>> found = features(model, [(torch.ones(8, 4), torch.arange(8))])
        >>> found.values.shape, found.source
        ((8, 16), 'input of layer 2')
    """
    model = models.unwrap(models.require_module(model))
    samples = check_int("samples", samples, least=1)
    seed = check_int("seed", seed, least=0, most=MAX_SEED)
    if pool is not None and not callable(pool):
        raise TypeError(f"pool must be a function, such as `lambda x: x.mean(1)`, got {pool!r}.")
    hook = ActivationHook(model, layer)
    objective = Objective(_first_entry if loss is ... else at_step_of(model, loss), "validate")
    objective.weigher.is_pooled = False  # only the forward pass is of use

    rows, found = [], []
    with undoing_switches(model), moved_to(model, devices) as device:
        everything = nn.ModuleList([model, objective.aux_modules(model)])
        with (
            objective.rng(model).seeded(seed, "embedding"),
            modes.evaluating(everything),
            keeping_buffers(everything),
            closing(_labelled(data, labels, samples, seed)) as labelled,
        ):
            for batch, chosen, its_labels in labelled:
                run = partial(_run, objective, model, batch, device)
                rows.append(hook.capture(run, partial(_rows, batch, pool, hook, seed))[chosen])
                found.append(its_labels)

    if len(widths := {row.shape[1] for row in rows}) > 1:
        raise NoEmbeddingError(
            f"The {hook.source} has {min(widths)} numbers a sample in one batch and {max(widths)} "
            "in another. Pool the axis that varies, as with `pool=lambda x: x.mean(1)`."
        )
    present = [one for one in found if one is not None]
    joined = np.concatenate(present) if len(present) == len(found) else None
    return Features(torch.cat(rows).numpy(), joined, hook.source)


def _labelled(
    data: Data, labels: Any, samples: int, seed: int
) -> Generator[tuple[Any, slice | Tensor, Labels]]:
    """Yield batches, each with the rows to keep of it and their labels."""
    if labels is None or callable(labels):
        for batch in draw_samples(data, samples, seed):
            count = _count(batch)
            found = labels_in(batch, count) if labels is None else labels(batch)
            yield batch, slice(None), None if found is None else checked_labels(found, count)
        return

    if isinstance(data, DataLoader) and isinstance(data.sampler, _SHUFFLING):
        raise ValueError(
            "A list of labels cannot follow a loader that shuffles. Pass shuffle=False, or "
            "labels=lambda batch: ... to take them from each batch."
        )
    given, start = checked_labels(labels, None), 0
    wanted = np.random.default_rng(seed).permutation(len(given)) < samples
    with EvalData(data, seed=seed).once() as every_batch:
        for batch in every_batch:
            (chosen,) = wanted[start : start + _count(batch)].nonzero()
            if len(chosen):
                yield batch, torch.from_numpy(chosen), given[start + chosen]
            start += _count(batch)
    checked_labels(given, start)


def _count(batch: Any) -> int:
    if (count := batches.sample_count(batch)) is None:
        raise NoEmbeddingError(
            f"Cannot tell how many samples a batch of type {type(batch).__name__} holds. "
            "Register it with tw.data.register_batch_type."
        )
    return count


def _first_entry(model: nn.Module, batch: Any) -> float:
    has_steps = any(hasattr(model, name) for name in dispatch.STEP_METHODS["validate"])
    if isinstance(batch, list | tuple) and not isinstance(batch[0], str) and not has_steps:
        batch = batch[0]
    dispatch.call_model(model, batch, "validate")
    return 0.0


def _run(objective: Objective, model: nn.Module, batch: Any, device: torch.device) -> None:
    objective.unweighted(model, batches.to_device(batches.clone(batch), device))


def _rows(batch: Any, pool: Pool | None, hook: ActivationHook, seed: int, value: Any) -> Tensor:
    """Return a CPU copy of an activation, with one row of bounded width for each sample."""
    tensor = next((t for t in batches.tensors(value) if t.ndim), None)
    if tensor is None:
        raise NoEmbeddingError(f"The {hook.source} holds no tensor. Name another layer.")
    tensor = tensor.detach().to_dense()
    mask = batch.get("attention_mask") if isinstance(batch, Mapping) else None
    if pool is not None:
        tensor = torch.as_tensor(pool(tensor.clone()))
    elif isinstance(mask, Tensor) and tensor.ndim == 3 and mask.shape == tensor.shape[:2]:
        real = mask.to(tensor.device).bool().unsqueeze(2)
        tensor = widened(tensor).where(real, 0).sum(1) / real.sum(1).clamp(min=1)
    if tensor.shape[:1] != (count := _count(batch),):
        raise NoEmbeddingError(
            f"The {hook.source} has the shape {tuple(tensor.shape)}, but the batch's first tensor "
            f"has {count} rows, which count as its samples. Pass tw.embedding.embed a pool= that "
            "returns one row for each sample. If that tensor has time first, put one with a row "
            "for each sample before it."
        )
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    return _projected(tensor.reshape(count, -1).float(), seed).to("cpu", copy=True)


def _projected(rows: Tensor, seed: int) -> Tensor:
    """Project by a count sketch: give the columns random signs, and fold them."""
    if (width := rows.shape[1]) <= _WIDEST:
        return rows
    generator = generator_for(torch.device("cpu"), seed, "sketch")
    signs = torch.randint(2, (width,), generator=generator).to(rows.device) * 2 - 1
    return F.pad(rows * signs, (0, -width % _WIDEST)).reshape(len(rows), -1, _WIDEST).sum(1)
