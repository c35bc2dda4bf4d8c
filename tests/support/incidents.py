"""A regression job in which a sample, the rate or the weights can be made to go wrong."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import thalweg as tw

STEPS, BATCH = 80, 8
BAD_STEP, BAD_SAMPLE = 54, 53 * BATCH + 5


def net():
    return nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Dropout(0.05), nn.Linear(16, 1))


def loss(model, batch):
    return F.mse_loss(model(batch[0]), batch[1])


def pairs(count=STEPS * BATCH):
    x = torch.randn(count, 4, generator=torch.Generator().manual_seed(0))
    return x, x[:, :2].sum(1, keepdim=True)


def loader(label=None, batch_size=BATCH, samples=(BAD_SAMPLE,), **options):
    x, y = pairs()
    if label is not None:
        y[list(samples)] = label
    return DataLoader(TensorDataset(x, y), batch_size, **options)


def recipe(**settings):
    return tw.Recipe(
        **{"steps": STEPS} | ({} if "schedule" in settings else {"lr": 0.01}) | settings
    )


def burst(update):
    return 3.0 if 50 <= update < 53 else 0.01


def fit(train=None, own=None, model=net, loss=loss, **options):
    return tw.fit(model, loss, train or loader(), own or recipe(), progress=False, **options)


class Counted:
    """The loss, with a count of its calls that no fingerprint sees."""

    __fingerprint__ = "counted"

    def __init__(self):
        self.calls = iter(range(1, 10**9))

    def __call__(self, model, batch):
        next(self.calls)
        return loss(model, batch)

    def take(self):
        """Return the calls since this was last asked."""
        count, self.calls = next(self.calls) - 1, iter(range(1, 10**9))
        return count


def bad_steps(run):
    return [f.steps for f in tw.findings(run) if f.kind in ("spike", "overflow")]
