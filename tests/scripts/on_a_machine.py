"""A user's script on a machine with a disk of its own, alone or as one of two ranks."""

import argparse
import json
import os
import signal
import sys
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import thalweg as tw

parser = argparse.ArgumentParser()
parser.add_argument("root")
parser.add_argument("machine")
parser.add_argument("--variables", type=json.loads, default={})
parser.add_argument("--wait-at", type=int, help="for a file `go-<machine>`")
parser.add_argument("--options", type=json.loads, default={})
args = parser.parse_args()
os.environ.update(args.variables, THALWEG_CACHE=f"disk-{args.machine}")
signal.signal(signal.SIGINT, signal.default_int_handler)


def keep_to_own_disk(event, arguments):
    if event in ("open", "os.listdir", "os.scandir", "os.mkdir"):
        disks = [part for part in str(arguments[0]).split("/") if part.startswith("disk-")]
        assert disks in ([], [f"disk-{args.machine}"]), arguments


sys.addaudithook(keep_to_own_disk)


def net():
    hidden = nn.Linear(6, 12), nn.BatchNorm1d(12), nn.ReLU(), nn.Dropout(0.3)
    return nn.Sequential(*hidden, nn.Linear(12, 3))


def hook(result, at=args.wait_at, machine=args.machine):
    if result.step == at:
        Path(f"waiting-{machine}").touch()
        deadline = time.monotonic() + 100
        while not Path(f"go-{machine}").exists() and time.monotonic() < deadline:
            time.sleep(0.01)


x = torch.randn(40, 6, generator=torch.Generator().manual_seed(0))
train = DataLoader(TensorDataset(x, x[:, :3].argmax(1)), 8, shuffle=True)
run = tw.fit(
    net,
    "softmax_cross_entropy",
    train,
    tw.Recipe(epochs=4, lr=0.05),
    root=args.root,
    hooks=[hook],
    **{"checkpoint_every": 4, "snapshots": 6, "progress": False} | args.options,
)
print(run.id, run.steps_trained, run.status, run.summary["train/loss"])
