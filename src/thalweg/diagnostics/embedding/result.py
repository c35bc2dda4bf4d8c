"""Samples placed in a plane, and a sweep of such pictures."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thalweg.diagnostics.result_file import SavedResult


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Embedding(SavedResult):
    """One t-SNE picture. Nearness in it has a meaning; its axes and its long distances have none.

    Attributes:
        points: Shape (samples, 2).
        labels: Shape (samples,): numbers or text. None if there are none.
        source: What was embedded, such as "input of layer head". Empty for an array.
        trustworthiness: 1 if each point's 10 nearest in the picture are also its nearest in the
            features; about 0.5 for a random picture (Venna and Kaski, 2001).
        kl_divergence: What t-SNE minimised. Comparable only at one perplexity.
        perplexity: With `early_exaggeration` and `learning_rate`, as scikit-learn defines them.
    """

    points: NDArray[np.float32]
    labels: NDArray[Any] | None
    source: str
    trustworthiness: float
    kl_divergence: float
    perplexity: float
    early_exaggeration: float
    learning_rate: float

    @property
    def settings(self) -> str:
        """The three settings, in words."""
        return (
            f"perplexity {self.perplexity:.3g}, exaggeration {self.early_exaggeration:.3g}, "
            f"learning rate {self.learning_rate:.4g}"
        )

    def __repr__(self) -> str:
        return (
            f"<Embedding of {len(self.points)} samples, {self.settings}, "
            f"trustworthiness {self.trustworthiness:.3f}>"
        )


@dataclass(frozen=True, eq=False, repr=False)
class Sweep:
    """The same samples under many settings.

    Attributes:
        embeddings: By perplexity, then early exaggeration, then learning rate.
        left_out: The perplexities that were too large for the sample.
    """

    embeddings: tuple[Embedding, ...]
    left_out: tuple[float, ...] = ()

    @property
    def best(self) -> Embedding:
        """The most trustworthy."""
        return max(self.embeddings, key=lambda embedding: embedding.trustworthiness)

    def __repr__(self) -> str:
        return f"<Sweep of {len(self.embeddings)} settings, the best {self.best!r}>"
