"""Trains a job of tests/gpu. Its first start makes an unbroken run, and is killed in a second."""

import json
import os
import signal
import sys
from itertools import count
from pathlib import Path

import torch
from gpu_models import jobs_for
from support.gpu import SMALL, fit
from support.processes import wait_until
from torch.utils.data import DataLoader, TensorDataset, default_collate

import thalweg as tw

os.environ.pop("CUBLAS_WORKSPACE_CONFIG", None)  # a user does not have to set it

case = json.loads(sys.argv[1])
device = torch.device(case["device"])
job = SMALL[case["name"]] if case["small"] else jobs_for(device)[case["name"]]
batch_size = min(job.shape[0], max(4, job.shape[0] // 8))  # since several tests share the card


def train(root, *, kill_at=None):
    fetches = count(1)

    # The kill comes from the loader, since a hook would keep the host from running ahead.
    def collate(samples):
        if next(fetches) == kill_at:
            wait_until(lambda: any(Path(root).glob("*/checkpoints/step-????????")))
            os.kill(os.getpid(), signal.SIGKILL)
        return default_collate(samples)

    collate.__fingerprint__ = "default"
    data = TensorDataset(*job.samples(5 * batch_size - case["missing"]))
    pin = device.type == "cuda"
    loader = DataLoader(data, batch_size, shuffle=True, collate_fn=collate, pin_memory=pin)
    settings = {"precision": job.precision} | case["recipe"]
    recipe = tw.Recipe(epochs=4, clip=1.0, schedule="warmup_cosine", **settings)
    return fit(job.model, loader, device, recipe, root=root, checkpoint_every=9, snapshots=0)


if not Path("unbroken").exists():
    train("unbroken")
    train("killed", kill_at=16)
print(train("killed").steps_trained)
