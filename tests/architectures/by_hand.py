"""Training and evaluation in plain PyTorch, as the manual describes them, without Thalweg."""

import copy
import hashlib
import random
import struct
from collections.abc import Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from architectures.architecture import EPOCHS, SEED

WITHOUT_DECAY = (
    *(nn.Embedding, nn.EmbeddingBag, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm),
    *(nn.BatchNorm1d, nn.BatchNorm2d, nn.InstanceNorm2d),
)


@dataclass
class Trained:
    model: nn.Module
    losses: list[float]
    states: list[dict]  # by step, from 0


def seed_streams(*key):
    """Seed Python, NumPy and torch from a key of docs/resume.md. Stored runs pin the hash."""
    digest = hashlib.blake2b(repr(key).encode(), digest_size=32).digest()
    for_python, for_numpy, for_torch, _ = struct.unpack("<4Q", digest)
    random.seed(for_python)
    np.random.seed(for_numpy % 2**32)
    torch.manual_seed(for_torch)


def build(architecture):
    seed_streams(SEED, "model")
    torch.manual_seed(SEED)
    model = architecture.build()
    if any(map(nn.parameter.is_lazy, model.parameters())):  # they need a dry run for their shapes
        batch = next(batches_of(architecture.train_loader(), epoch=0))
        seed_streams(SEED, "evaluation", 0)
        with torch.no_grad():
            loss_of(architecture, model.eval(), batch)
    return model


def batches_of(loader, epoch):
    seed_streams(SEED, "order", epoch)
    for position, indices in enumerate(list(loader.batch_sampler)):
        seed_streams("batch", SEED, epoch, position)
        yield loader.collate_fn([loader.dataset[index] for index in indices])


def loss_of(architecture, model, batch):
    result = model(**batch) if architecture.loss is None else architecture.loss(model, batch)
    return result["loss"] if isinstance(result, Mapping) else result


def decay_groups(model):
    exempt = {p for m in model.modules() if isinstance(m, WITHOUT_DECAY) for p in m.parameters()}
    exempt |= {p for p in model.parameters() if p.ndim < 2}
    return [
        {"params": [p for p in model.parameters() if p not in exempt]},
        {"params": [p for p in model.parameters() if p in exempt], "weight_decay": 0.0},
    ]


@contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def train(architecture, optimizer_for):
    """Train without validating, since validation must not change what a job makes."""
    loader, model = architecture.train_loader(), build(architecture).train()
    optimizer = optimizer_for(decay_groups(model))
    losses, states = [], [copy.deepcopy(model.state_dict())]
    for epoch in range(EPOCHS):
        for batch in batches_of(loader, epoch):
            seed_streams(SEED, "step", len(losses))  # counted from 0 here
            optimizer.zero_grad()
            with deterministic():
                loss = loss_of(architecture, model, batch)
                loss.backward()
            optimizer.step()
            losses.append(loss.item())
            states.append(copy.deepcopy(model.state_dict()))
    return Trained(model, losses, states)


def evaluate(architecture, state):
    """Return the validation loss of a state dict, in a new model that can have cached nothing."""
    model = build(architecture)
    model.load_state_dict(state)
    model.eval()
    batches, weights = architecture.validation()
    losses = []
    with torch.no_grad():
        for position, batch in enumerate(batches):
            seed_streams(0, "evaluation", position)
            losses.append(loss_of(architecture, model, batch).item())
    return np.average(losses, weights=weights)
