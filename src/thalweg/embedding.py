"""How a layer, or any array, arranges its samples: t-SNE pictures and sweeps of them."""

from thalweg.diagnostics.embedding.activation_hook import NoEmbeddingError
from thalweg.diagnostics.embedding.api import embed, sweep, tsne
from thalweg.diagnostics.embedding.features import Features, features
from thalweg.diagnostics.embedding.result import Embedding, Sweep

__all__ = [
    "Embedding",
    "Features",
    "NoEmbeddingError",
    "Sweep",
    "embed",
    "features",
    "sweep",
    "tsne",
]
