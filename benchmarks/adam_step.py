"""What calling Adam's fused kernel directly saves, as a share of an engine's step with `step()`.

It is the case for the private call in `optim/fused.py`. The two ways alternate every five steps.
"""

import argparse
import time
from statistics import median
from unittest import mock

import torch
from trainers import MODELS, loss

import thalweg as tw
from thalweg.engine import optimizers


def seconds(engine: tw.Engine, batch: tuple[torch.Tensor, torch.Tensor]) -> float:
    start = time.perf_counter()
    for _ in range(5):
        engine.step(batch)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=200)
    rounds, recipe = parser.parse_args().rounds, tw.Recipe(steps=1, clip=1.0)
    for name, net in MODELS.items():
        direct = tw.Engine(net, loss, recipe)
        with mock.patch.object(optimizers, "is_plain_adam", return_value=False):
            public = tw.Engine(net, loss, recipe)
        ratios = []
        for _ in range(rounds):
            batch = torch.rand(128, 1, 28, 28), torch.randint(10, (128,))
            ratios.append(seconds(direct, batch) / seconds(public, batch))
        print(f"{name}: {median(ratios):.3f}", flush=True)


if __name__ == "__main__":
    main()
