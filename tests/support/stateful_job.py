"""The job of `stored/format-1-all-state`. Its code is part of that run's identity: do not edit it.

The run was killed after the checkpoint of step 17. All that the checkpoint holds shows later on:
the scale grows, a spike goes back to a copy from before the kill, and patience runs out.
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

import thalweg as tw

X = (torch.arange(48) * 7 % 17).reshape(12, 4) / 8 - 1
Y = X[:, :2] - X[:, 2:]


def net():
    """Has weights that are exact on any machine, and no bias for BatchNorm to cancel."""
    layers = nn.Linear(4, 3, bias=False), nn.BatchNorm1d(3), nn.Dropout(0.25), nn.Linear(3, 2)
    model = nn.Sequential(*layers)
    for parameter in model.parameters():
        parameter.data.view(-1).copy_((torch.arange(parameter.numel()) * 3 % 7 - 2) / 8)
    return model


class Samples(Dataset):
    """Has one target far off in the eighth epoch."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return X[index], Y[index] + (100 if (self.epoch, index) == (7, 0) else 0)


class CentredLoss(nn.Module):
    """The squared error against targets less their running mean."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.ones(2))
        self.register_buffer("batches", torch.zeros((), dtype=torch.int64))

    def forward(self, model, batch):
        x, y = batch
        if model.training:
            self.mean.lerp_(y.mean(0), 1 / 16)
            self.batches += 1
        return {"loss": F.mse_loss(model(x).float(), y - self.mean), "batches": self.batches + 0.0}


def fit(**options):
    recipe = tw.Recipe(
        epochs=12,
        lr=0.03,
        schedule="warmup_cosine",
        clip=1.0,
        precision="fp16",
        scaler_args={"scale": 2.0**20, "factor": 1024.0, "window": 18},
        spike_guard=tw.SpikeGuard(window=10, every=12),
        early_stopping=tw.EarlyStopping(patience=8),
        keep_best=True,
    )
    train = DataLoader(Samples(), 4, shuffle=True)
    val = DataLoader(TensorDataset(X, 4 - 4 * Y), 12)  # which training makes worse
    job = {"val": val, "name": "killed", "devices": ["cpu"], "snapshots": 0, "histograms": 0}
    return tw.fit(net, CentredLoss(), train, recipe, progress=False, **job, **options)
