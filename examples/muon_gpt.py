"""Train a small GPT with Muon and with AdamW, and count the steps of each to the same loss."""

import argparse

import numpy as np
import python_reference
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader

import thalweg as tw

CONTEXT = 64


class GPT(nn.Module):
    """Predicts the next byte. Muon gets the blocks' matrices, and AdamW all else."""

    def __init__(self, width: int = 64, depth: int = 2) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, width), nn.Embedding(CONTEXT, width)
        for table in (self.tokens, self.positions):
            nn.init.normal_(table.weight, std=0.02)
        options = {"dropout": 0.0, "activation": "gelu", "batch_first": True, "norm_first": True}
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, **options) for _ in range(depth)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))

    def forward(self, tokens: Tensor) -> Tensor:
        length = tokens.shape[1]
        mask = nn.Transformer.generate_square_subsequent_mask(length, tokens.device)
        x = self.tokens(tokens) + self.positions.weight[:length]
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return self.head(x)


def loss(model: GPT, tokens: Tensor) -> Tensor:
    return F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())


def windows(paragraphs: list[str]) -> Tensor:
    return torch.tensor(list("\n".join(paragraphs).encode())).unfold(0, CONTEXT + 1, CONTEXT)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--val-every", type=int, default=20, help="in steps")
    parser.add_argument("--rates", type=float, nargs="+", default=[1e-3, 3e-3, 1e-2, 3e-2])
    parser.add_argument("--figure", default="muon_gpt.png")
    args = parser.parse_args()

    text = python_reference.paragraphs()
    train = DataLoader(windows(text[30:]), batch_size=16, shuffle=True)
    val = DataLoader(windows(text[:30]), batch_size=64)

    def trained(optimizer: str, lr: float) -> tw.Run:
        # The rate does not decay, so the loss at a step is that of a run which ends there.
        recipe = tw.Recipe(
            steps=args.steps,
            optimizer=optimizer,
            lr=lr,
            weight_decay=0.1,
            clip=1.0,
            schedule="wsd",
            schedule_args={"warmup": 0.1, "decay": 0},
        )
        run = tw.fit(GPT, loss, train, recipe, val=val, val_every=args.val_every, name=optimizer)
        print(f"{optimizer} at {lr:g} ends at {run.summary['val/loss']:.4f}")
        return run

    # Each optimizer gets its best rate of the same grid, and must reach the worse one's last loss.
    best = {
        name: min((trained(name, lr) for lr in args.rates), key=lambda run: run.summary["val/loss"])
        for name in ("adamw", "muon")
    }
    target = max(run.summary["val/loss"] for run in best.values())
    for name, run in best.items():
        steps = run.history["step"][np.argmax(run.history["val/loss"] <= target)]
        print(f"Best of {name}: lr={run.recipe['lr']:g} reaches {target:.4f} in {steps} steps")
    tw.figures.curve(list(best.values()), "val/loss").savefig(args.figure)
