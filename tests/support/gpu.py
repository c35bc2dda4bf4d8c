"""The jobs of tests/gpu."""

from functools import partial

import pytest
from gpu_models import TINY, Job, cross_entropy, gpt
from torch import nn
from torch.utils.data import DataLoader

import thalweg as tw

# Quick to compile. The sequence spans several blocks of the fused attention kernels, since only
# then does their backward pass add in an order that can vary.
SMALL = {
    "mlp": TINY["mlp"],
    "convnet": TINY["resnet18"],
    "transformer": Job(
        partial(gpt, 32, 512, width=64, depth=1, dropout=0.1), (2, 512), 32, "tokens"
    ),
}
PRECISIONS = ["fp32", "bf16", "fp16"]

eager_and_compiled = pytest.mark.parametrize(
    "mode", [{}, {"compile": True}], ids=["eager", "compiled"]
)


def never_overflowing(precision):
    """Return a recipe's settings for this precision, with a loss scale that is low enough."""
    return {"precision": precision, "scaler_args": {"scale": 128} if precision == "fp16" else {}}


def without_dropout(job):
    """Build the model for a comparison between runs whose steps draw different random numbers."""
    model = job.model()
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    return model


def fit(model, batches, device, recipe, *, loss=cross_entropy, **options):
    """Train on a list of batches, in their order, or on a loader."""
    train = batches if isinstance(batches, DataLoader) else DataLoader(batches, batch_size=None)
    return tw.fit(model, loss, train, recipe, devices=[device], progress=False, **options)
