"""A small classification job, and ways to compare results."""

import json
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import thalweg as tw


def reference(name):
    return json.loads((Path(__file__).parents[1] / "reference" / f"{name}.json").read_text())


def mlp():
    return nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, 3))


def noisy_net():
    return nn.Sequential(
        nn.Linear(6, 12), nn.BatchNorm1d(12), nn.ReLU(), nn.Dropout(0.3), nn.Linear(12, 3)
    )


def loss(model, batch):
    x, y = batch
    logits = model(x)
    return {"loss": F.cross_entropy(logits, y), "accuracy": (logits.argmax(1) == y).float().mean()}


def samples(count=40, seed=0):
    x = torch.randn(count, 6, generator=torch.Generator().manual_seed(seed))
    return x, x[:, :3].argmax(1)


def loader(count=40, batch_size=8, seed=0, **options):
    return DataLoader(TensorDataset(*samples(count, seed)), batch_size, **options)


class Unsized(IterableDataset):
    def __init__(self, count=40):
        self.count = count

    def __iter__(self):
        return zip(*samples(self.count), strict=True)


def digits():
    from sklearn.datasets import load_digits

    x, y = map(torch.from_numpy, load_digits(return_X_y=True))
    return DataLoader(TensorDataset(x.float() / 16, y), 64, shuffle=True)


def digit_net():
    return nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))


class Block(nn.Module):
    def __init__(self, width, project=False):
        super().__init__()
        self.first, self.first_norm = nn.Linear(width, width), nn.BatchNorm1d(width)
        # Registered out of order, since only the order of the calls may matter.
        self.second_norm, self.second = nn.BatchNorm1d(width), nn.Linear(width, width)
        self.shortcut = (
            nn.Sequential(nn.Linear(width, width), nn.BatchNorm1d(width))
            if project
            else nn.Identity()
        )

    def forward(self, x):
        out = self.shortcut(x)
        out = out + self.second_norm(self.second(self.first_norm(self.first(x)).relu()))
        return out.relu()


def residual_net():
    stem = nn.Linear(6, 8), nn.BatchNorm1d(8)
    return nn.Sequential(*stem, Block(8), Block(8, project=True), nn.Dropout(0.1), nn.Linear(8, 3))


def fit(model=mlp, loss=loss, train=None, recipe=None, **options):
    train = loader(shuffle=True) if train is None else train
    recipe = recipe or tw.Recipe(epochs=2, lr=0.05)
    return tw.fit(model, loss, train, recipe, **{"progress": False} | options)


class Stop(Exception):
    pass


def stop_at(step):
    def hook(result):
        if result.step == step:
            raise Stop(f"at step {step}")

    return hook


class StopAt:
    """A callback that finishes the run, where the hook `stop_at` makes it fail."""

    def __init__(self, step):
        self.step = step

    def after_step(self, state):
        if state.step == self.step:
            state.stop()


def only_run(root="runs"):
    (path,) = Path(root).iterdir()
    return tw.Run.open(path)


def assert_same_bits(first, second):
    first, second = (x.state_dict() if isinstance(x, nn.Module) else x for x in (first, second))
    torch.testing.assert_close(first, second, rtol=0, atol=0, equal_nan=True)


def flip_bit(path, at=-1):
    content = bytearray(path.read_bytes())
    content[at] ^= 1
    path.write_bytes(content)
