"""What the tests need to know of an architecture, and the job that they make of it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import thalweg as tw

SEED, EPOCHS, STEPS, CLASSES = 3, 2, 6, 3
ADAMW = tw.Recipe(epochs=EPOCHS, optimizer="adamw", lr=0.01, weight_decay=0.1, seed=SEED)


def cross_entropy(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def labelled(*shape):
    """Return a maker of samples that are noise of this shape, and a class."""
    return lambda index: (torch.randn(shape), index % CLASSES)


@dataclass(frozen=True)
class Architecture:
    """A model with its data and its loss.

    Attributes:
        build: Makes the model. It imports its own library, so that collecting the tests needs none.
        sample: Makes the sample of an index, and may draw from torch's global generator.
        loss: None lets a Hugging Face model compute its own.
        loader: Called like `DataLoader`.
        items: Counts what a batch's loss is a mean over. None means its samples.
        quick: It is part of `make test`.
    """

    build: Callable[[], nn.Module]
    sample: Callable[[int], Any]
    loss: Callable[[nn.Module, Any], Any] | None = cross_entropy
    loader: Callable[..., DataLoader] = DataLoader
    items: Callable[[Any], int] | None = None
    quick: bool = False

    def train_loader(self):
        """Three batches, of which the last is short."""
        return self.loader(self._samples(range(11)), batch_size=4, shuffle=True)

    def validation(self):
        """Return two batches of unequal sizes, and the weight of each in a mean."""
        samples = self._samples(range(13, 19))
        batches = list(self.loader(samples, batch_size=4))
        return batches, [int(self.items(batch)) for batch in batches] if self.items else [4, 2]

    def fit(self, recipe=ADAMW, **options):
        train, (val, _) = self.train_loader(), self.validation()
        options = {"devices": ["cpu"], "progress": False} | options
        return tw.fit(self.build, self.loss, train, recipe, val=val, **options)

    def _samples(self, indices):
        torch.manual_seed(indices.start)
        return [self.sample(index) for index in indices]
