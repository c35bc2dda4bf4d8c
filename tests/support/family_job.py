"""A run with a bad sample, and its fork. Those in `tests/stored` need these settings."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import thalweg as tw

X = (torch.arange(160) * 7 % 16).reshape(40, 4) / 8 - 1
TRAIN = DataLoader(TensorDataset(X.index_fill(0, torch.tensor(29), torch.inf), X[:, :1]), 4)
RECIPE = tw.Recipe(epochs=1, lr=0.01)
OPTIONS = {"devices": ["cpu"], "snapshots": 3, "histograms": 0, "progress": False}


def net():
    """Has weights that are exact on any machine, and no code that depends on Python's version."""
    model = nn.Linear(4, 1)
    for parameter in model.parameters():
        nn.init.constant_(parameter, 0.25)
    return model


def fit(remedy):
    parent = tw.fit(net, "l2_loss", TRAIN, RECIPE, name="parent", **OPTIONS)
    recipe, fork = remedy.applied_to(RECIPE), (parent, remedy.fork_step)
    return parent, tw.fit(net, "l2_loss", TRAIN, recipe, name="fork", fork=fork, **OPTIONS)
