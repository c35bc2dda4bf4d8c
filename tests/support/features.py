"""The settings of each feature that has state."""

import torch
from torch import nn

import thalweg as tw
from support.jobs import loader, loss, mlp, residual_net
from thalweg.boost import Boost, DimReduce, Freeze

NAMES = [
    "adabelief",
    "adafactor",
    "adagrad",
    "fromage",
    "lamb",
    "lars",
    "noisy_sgd",
    "radam",
    "sm3",
    "yogi",
]
PRIVATE = {"l2_norm_clip": 1.0, "noise_multiplier": 0.5, "momentum": 0.9}
WEIGHTS = sum(p.numel() for p in residual_net().parameters())
BASIS = torch.linalg.qr(torch.randn(WEIGHTS, 9, generator=torch.Generator().manual_seed(0))).Q.T
GROUPS = {"groups": ["0", "1", "2", "3", "5"], "scale": 2.0**18}

FEATURES = {
    **{name: {"optimizer": name} for name in NAMES},
    "rmsprop": {"optimizer": "rmsprop", "optimizer_args": {"centered": True, "momentum": 0.5}},
    "factored": {"optimizer": "adafactor", "optimizer_args": {"min_dim_size_to_factor": 2}},
    "dpsgd": {"optimizer": "dpsgd", "optimizer_args": PRIVATE},
    "torch's class": {"optimizer": torch.optim.NAdam},
    "closure": {"optimizer": torch.optim.LBFGS, "optimizer_args": {"max_iter": 2}, "lr": 0.1},
    "own schedule": {"schedule": lambda update: 0.1 / (1 + update)},
    "dynamic scale": {"precision": "fp16", "scaler_args": {"scale": 2.0**17, "window": 3}},
    "static scale": {"precision": "O1", "scaler": "static"},
    "level": {"precision": "O2", "accumulate": 2, "clip": tw.Clip(0.1, by="tensor_norm")},
    "group scales": {"precision": "fp16", "scaler": "group", "scaler_args": GROUPS},
    "spike guard": {"spike_guard": tw.SpikeGuard(every=8)},
    "early stopping": {"lr": 1.0, "early_stopping": tw.EarlyStopping(patience=2, min_delta=9)},
    "best weights": {"keep_best": tw.Best("val/loss", mode="max")},
    "freezing": {"boost": Boost(grad_freeze=Freeze(plans=3, p=0.5))},
    "less-bn and lars": {"boost": Boost(less_bn=True), "lars": True, "weight_decay": 0.1},
    "groups": {"groups": [tw.Group("2.*", lr=0.01, start=20), tw.Group("5.*", optimizer="sgd")]},
    "muon and average": {"optimizer": "muon", "schedule": "wsd", "ema": 0.9},
    "recomputed": {"activation_checkpointing": ["2", "3", "4"], "precision": "bf16"},
    "dim reduce": {"boost": Boost(dim_reduce=DimReduce(BASIS))},
}


def spiking(model, batch):
    return loss(model, batch[:2])["loss"] * batch[2]


def without_batch_norm():
    return nn.Sequential(nn.Dropout(0.2), mlp())


def model_and_batches(feature):
    """Return a model that suits the feature, and 16 batches for `spiking`."""
    factors = [1.0] * 14 + [99.0 if feature == "spike guard" else 1.0, 1.0]
    batches = [(*batch, factor) for batch, factor in zip(loader(128), factors, strict=True)]
    return without_batch_norm if feature == "dpsgd" else residual_net, batches
