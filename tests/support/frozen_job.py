"""A head on frozen layers. Its run in `tests/stored` needs these weights and settings."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import thalweg as tw

X = (torch.arange(48) * 7 % 16).reshape(12, 4) / 8 - 1
TRAIN = DataLoader(TensorDataset(X, X[:, :2].argmax(1)), 4, shuffle=True)
LOSS = "softmax_cross_entropy"


def net():
    """Has weights that are exact on any machine, and no code that depends on Python's version."""
    model = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Linear(64, 2))
    for parameter in model.parameters():
        parameter.data.view(-1).copy_((torch.arange(parameter.numel()) * 3 % 7 - 3) / 16)
    model[:3].requires_grad_(False)
    return model


def fit(name, epochs=3, **options):
    recipe = tw.Recipe(epochs=epochs, lr=0.01, keep_best=True)
    job = {"val": TRAIN, "devices": ["cpu"], "snapshots": 4, "histograms": 3, "progress": False}
    return tw.fit(net, LOSS, TRAIN, recipe, name=name, **job, **options)
