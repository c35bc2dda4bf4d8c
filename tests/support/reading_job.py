"""The job of `stored/format-1-evidence`. Its code is part of their identity: do not edit it."""

from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader

import thalweg as tw


def write_rows():
    Path("rows").mkdir(exist_ok=True)
    for index in range(8):
        Path(f"rows/{index}.bin").write_bytes(bytes((index * 7 + n * 3) % 16 for n in range(4)))


def read_rows(indices):
    x = torch.tensor([[*Path(f"rows/{index}.bin").read_bytes()] for index in indices]) / 8 - 1
    return x, x[:, :2] - x[:, 2:]


def net():
    """Has weights that are exact on any machine."""
    model = nn.Linear(4, 2, bias=False)
    model.weight.data.view(-1).copy_((torch.arange(8) * 3 % 7 - 2) / 8)
    return model


def fit(name, **options):
    train, recipe = DataLoader(range(8), 2, collate_fn=read_rows), tw.Recipe(epochs=2, lr=0.1)
    job = {"name": name, "devices": ["cpu"], "snapshots": 0, "histograms": 0, "progress": False}
    return tw.fit(net, "l2_loss", train, recipe, **job, **options)
