"""t-SNE (van der Maaten and Hinton, 2008) of an array or of a layer, alone or as a sweep."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict
from types import EllipsisType
from typing import Any

import joblib
import numpy as np
from numpy.typing import NDArray
from rich.console import Console
from rich.progress import track
from torch import nn

from thalweg.core.checks import check_bool, check_int, check_positive
from thalweg.core.notices import logger
from thalweg.core.objective import Loss
from thalweg.core.seeding import MAX_SEED
from thalweg.data.eval_data import Data
from thalweg.diagnostics.embedding.activation_hook import NoEmbeddingError
from thalweg.diagnostics.embedding.features import Features, Pool, features
from thalweg.diagnostics.embedding.gradient_descent import Setting, descend
from thalweg.diagnostics.embedding.labels import as_array, checked_labels
from thalweg.diagnostics.embedding.neighbours import Neighbours, Trustworthiness, initial_embedding
from thalweg.diagnostics.embedding.result import Embedding, Sweep
from thalweg.parallel.devices import Devices

PERPLEXITIES = tuple(np.linspace(10, 100, 5).tolist())
EARLY_EXAGGERATIONS = tuple(np.linspace(8, 15, 7).tolist())
LEARNING_RATES = tuple(np.linspace(100, 500, 5).tolist())

_FEWEST_SAMPLES = 5
_WORK_PER_PROCESS = 1000  # samples times settings: a worker takes as long to start as to do these


def embed(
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
) -> Embedding:
    """Show how a layer arranges the samples: `tsne` of `features`, whose arguments these are.

    Raises:
        NoEmbeddingError: There is no such picture, as for a layer whose outputs are all alike.

    Example:
        >>> import torch
        >>> model = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 3))
        >>> embedding = embed(model, [(torch.randn(30, 4), torch.arange(30) % 3)])
        >>> embedding.points.shape, embedding.source
        ((30, 2), 'input of layer 2')
    """
    found = features(
        model,
        data,
        layer=layer,
        loss=loss,
        labels=labels,
        pool=pool,
        samples=samples,
        seed=seed,
        devices=devices,
    )
    return tsne(found, seed=seed)


def tsne(
    values: Any,
    labels: Any = None,
    *,
    perplexity: float | None = None,
    early_exaggeration: float = 12.0,
    learning_rate: float | None = None,
    seed: int = 0,
) -> Embedding:
    """Place the rows of an array in a plane. The settings mean what they do in scikit-learn.

    Args:
        values: An array or tensor with a row for each sample, or what `features` returned.
        labels: A number or a text for each row.
        perplexity: At most a third of the other samples. None is 30, or that bound.
        learning_rate: None is samples / (4 · early_exaggeration), and at least 50.

    Example:
        >>> tsne(np.arange(40.0).reshape(20, 2)).trustworthiness > 0.9
        True
    """
    given = _checked(values, labels)
    count, largest = len(given.values), _largest_perplexity(given)
    perplexity = min(30, largest) if perplexity is None else _from_one("perplexity", perplexity)
    if perplexity > largest:
        raise ValueError(f"perplexity={perplexity:g} is too large: {_bound(given)}.")
    exaggeration = _from_one("early_exaggeration", early_exaggeration)
    if learning_rate is None:
        learning_rate = max(count / (4 * exaggeration), 50)
    rate = check_positive("learning_rate", learning_rate)
    (embedding,) = _embeddings(given, [Setting(float(perplexity), exaggeration, rate)], seed, 1)
    return embedding


def sweep(
    values: Any,
    labels: Any = None,
    *,
    perplexities: Iterable[float] = PERPLEXITIES,
    early_exaggerations: Iterable[float] = EARLY_EXAGGERATIONS,
    learning_rates: Iterable[float] = LEARNING_RATES,
    seed: int = 0,
    workers: int | None = None,
    progress: bool = True,
) -> Sweep:
    """Run `tsne` for every combination of the settings: by default 5 × 7 × 5.

    Perplexities that are too large for the sample are left out, with a note.

    Args:
        workers: How many processes share the settings. None is one for each core that the work
            can fill. The pictures do not depend on it.
        progress: Show a bar on a terminal.

    Example:
        >>> grid = {"perplexities": [2, 5], "early_exaggerations": [12], "learning_rates": [100]}
        >>> len(sweep(np.eye(20), **grid).embeddings)
        2
    """
    given = _checked(values, labels)
    asked = _listed("perplexities", perplexities, _from_one)
    factors = _listed("early_exaggerations", early_exaggerations, _from_one)
    rates = _listed("learning_rates", learning_rates, check_positive)
    largest = _largest_perplexity(given)
    left_out = tuple(p for p in asked if p > largest)
    grid = itertools.product([p for p in asked if p <= largest], factors, rates)
    if not (settings := [*itertools.starmap(Setting, grid)]):
        raise ValueError(f"Every one of perplexities={asked} is too large: {_bound(given)}.")
    if workers is None:
        worthwhile = len(given.values) * len(settings) // _WORK_PER_PROCESS
        workers = max(min(joblib.cpu_count(), worthwhile), 1)
    workers = min(check_int("workers", workers, least=1), len(settings))

    console = Console(stderr=True)
    hidden = not (check_bool("progress", progress) and console.is_terminal)
    if left_out:
        logger.info(
            f"Left out the perplexity {', '.join(f'{p:g}' for p in left_out)}: {_bound(given)}."
        )
    found = _embeddings(given, settings, seed, workers)
    tracked = track(found, "t-SNE", len(settings), console=console, transient=True, disable=hidden)
    return Sweep(tuple(tracked), left_out)


def _embeddings(
    given: Features, settings: Sequence[Setting], seed: int, workers: int
) -> Iterator[Embedding]:
    """Yield an embedding for each setting. Settings of one perplexity must be consecutive."""
    seed = check_int("seed", seed, least=0, most=MAX_SEED)
    values = _standardised(given.values)
    neighbours = Neighbours(values, max(setting.perplexity for setting in settings))
    start = initial_embedding(values, seed)

    def tasks() -> Iterator[Any]:
        for perplexity, alike in itertools.groupby(settings, lambda setting: setting.perplexity):
            affinities = neighbours.affinities(perplexity)
            yield from (joblib.delayed(descend)(affinities, start, setting) for setting in alike)

    results = joblib.Parallel(workers, return_as="generator", max_nbytes=None)(tasks())
    trustworthiness = Trustworthiness(values, seed)  # while the workers start
    for setting, (points, divergence) in zip(settings, results, strict=True):
        yield Embedding(
            points=points,
            labels=given.labels,
            source=given.source,
            trustworthiness=trustworthiness(points),
            kl_divergence=divergence,
            **asdict(setting),
        )


def _checked(values: Any, labels: Any) -> Features:
    given = values if isinstance(values, Features) else Features(values, None, "")
    array, what = as_array(given.values), f"The {given.source or 'array'}"
    if array.dtype.kind not in "biuf" or not array.ndim:
        raise TypeError(
            f"values must be an array of real numbers with a row for each sample, got "
            f"{type(values).__name__} of {array.dtype}. For a model, pass features(model, data)."
        )
    if len(array) < _FEWEST_SAMPLES:
        raise NoEmbeddingError(f"t-SNE needs at least {_FEWEST_SAMPLES} samples, got {len(array)}.")
    rows = array.reshape(len(array), -1)
    if bad := np.count_nonzero(~np.isfinite(rows).all(axis=1)):
        raise NoEmbeddingError(f"{what} is NaN or infinite for {bad} of {len(rows)} samples.")
    if (rows == rows[0]).all():
        raise NoEmbeddingError(f"{what} is the same for all {len(rows)} samples.")
    labels = given.labels if labels is None else labels
    return Features(
        rows, None if labels is None else checked_labels(labels, len(rows)), given.source
    )


def _standardised(rows: NDArray[Any]) -> NDArray[np.float64]:
    """Shift and scale all columns alike, which leaves t-SNE unchanged but limits rounding."""
    values = rows.astype(np.float64)
    values /= np.abs(values).max()
    values -= values.mean(axis=0)
    values /= np.abs(values).max()
    return values


def _largest_perplexity(given: Features) -> float:
    return (len(given.values) - 1) / 3


def _bound(given: Features) -> str:
    largest = int(_largest_perplexity(given) * 10) / 10
    return f"{len(given.values)} samples allow at most {largest:g}"


def _from_one(name: str, value: object) -> float:
    if (number := check_positive(name, value)) < 1:
        raise ValueError(f"{name} must be at least 1, got {value!r}.")
    return number


def _listed(name: str, values: object, check: Callable[[str, object], float]) -> list[float]:
    listed = [*values] if isinstance(values, Iterable) and not isinstance(values, str) else None
    if not listed:
        raise TypeError(f"{name} must be a list of one or more numbers, got {values!r}.")
    return sorted({check(f"Each of {name}", value) for value in listed})
