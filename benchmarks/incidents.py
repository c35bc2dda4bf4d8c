"""Plant twenty incidents in three small models, and see whether `explain` names their causes.

python benchmarks/incidents.py [--seed N] [--only WORD]
"""

import argparse
import logging
import random
import tempfile
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import thalweg as tw

STEPS, BATCH, CONTEXT = 300, 16, 32


def mlp() -> nn.Module:
    layers = nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1)
    return nn.Sequential(nn.Flatten(), *layers)


def convnet() -> nn.Module:
    first = nn.Conv2d(1, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()
    second = nn.Conv2d(8, 16, 3, stride=2), nn.ReLU(), nn.Dropout(0.1)
    return nn.Sequential(*first, *second, nn.Flatten(), nn.Linear(144, 10))


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.query_key = nn.LayerNorm(width), nn.Linear(width, 2 * width)
        self.value, self.out = nn.Linear(width, width), nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        parts = *self.query_key(normed := self.norm(x)).chunk(2, -1), self.value(normed)
        heads = (part.unflatten(-1, (4, -1)).transpose(1, 2) for part in parts)
        mixed = F.scaled_dot_product_attention(*heads, is_causal=True)
        return x + self.out(mixed.transpose(1, 2).flatten(2))


class GPT(nn.Module):
    def __init__(self, width: int = 48) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(128, width), nn.Embedding(CONTEXT, width)
        self.attention = nn.ModuleList(Attention(width) for _ in range(2))
        self.mlps = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(width), nn.Linear(width, 96), nn.GELU(), nn.Linear(96, width)
            )
            for _ in range(2)
        )
        self.head = nn.Linear(width, 128)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.tokens(tokens) + self.positions.weight[: tokens.shape[1]]
        for attention, feed_forward in zip(self.attention, self.mlps, strict=True):
            x = attention(x)
            x = x + feed_forward(x)
        return self.head(x).transpose(1, 2)


@dataclass
class Job:
    """A healthy job, until an incident is planted in it. Each sample is seen once."""

    model: Callable[[], nn.Module]
    criterion: Callable[[Tensor, Tensor], Tensor]
    x: Tensor
    y: Tensor
    lr: float
    step: int
    order: list[int]
    settings: dict[str, Any] = field(default_factory=dict)
    callbacks: list[Any] = field(default_factory=list)
    fault: Callable[[Tensor], Tensor] | None = None
    planted: list[int] = field(default_factory=list)

    def plant_in(self, count: int) -> list[int]:
        """Choose samples of the step's batch."""
        first = (self.step - 1) * BATCH + random.randrange(BATCH - count + 1)
        self.planted = self.order[first : first + count]
        return self.planted


def job_of(model: Callable[[], nn.Module]) -> Job:
    count = STEPS * BATCH
    common = {"step": random.randrange(120, 280), "order": torch.randperm(count).tolist()}
    if model is GPT:
        text = torch.tensor(
            list(" ".join(" ".join(topics.values()).split()).encode("ascii", "ignore"))
        )
        windows = text.unfold(0, CONTEXT + 1, CONTEXT)[:count]
        return Job(
            GPT, F.cross_entropy, windows[:, :-1].clone(), windows[:, 1:].clone(), 5e-3, **common
        )
    images, labels = map(torch.from_numpy, load_digits(return_X_y=True))
    rows = torch.randint(len(images), (count,))
    x = images[rows].float().view(-1, 1, 8, 8) / 16 + 0.05 * torch.randn(count, 1, 8, 8)
    if model is mlp:
        return Job(mlp, F.mse_loss, x, labels[rows, None] / 9, 3e-3, **common)
    return Job(convnet, F.cross_entropy, x, F.one_hot(labels[rows]).float(), 5e-3, **common)


def unscaled_input(job: Job) -> str:
    job.x[job.plant_in(1)] *= 255
    return "data"


def missing_value(job: Job) -> str:
    job.x[job.plant_in(1), 0, 3, 3] = torch.nan
    return "data"


def garbled_samples(job: Job) -> str:
    rows = job.plant_in(12)
    if job.model is GPT:
        job.x[rows], job.y[rows] = (torch.randint(32, (12, CONTEXT)) for _ in range(2))
    else:
        job.y[rows] = job.y[rows].roll(3, 1)
    return "data"


def label_scale(job: Job) -> str:
    rows = job.plant_in(1)
    job.y[rows] = 1000 * (job.y[rows] + 0.1)
    return "data"


def label_scale_of_a_shard(job: Job) -> str:
    job.y[job.plant_in(BATCH)] *= 100
    return "data"


def rate_burst(job: Job) -> str:
    lr, first = job.lr, job.step
    job.settings = {"schedule": lambda t: 100 * lr if first <= t < first + 5 else lr}
    return "state"


def rising_rate(job: Job) -> str:
    """Plain SGD, whose rate doubles every 8 steps from here on until the run diverges."""
    first = job.step - 60
    job.settings = {"optimizer": "sgd", "schedule": lambda t: 0.05 * 2 ** (max(t - first, 0) / 8)}
    return "state"


class Growth:
    """Makes the attention logits grow by a factor in each update, until float16 overflows."""

    def __init__(self, first: int, factor: float) -> None:
        self.first, self.factor = first, factor

    def after_step(self, state: Any) -> None:
        if state.step > self.first and not state.result.skipped:
            state.model.attention[0].query_key.weight.data *= self.factor**0.5


def growing_logits(job: Job) -> str:
    job.callbacks, job.settings = [Growth(job.step - 20, 2.0)], {"precision": "fp16"}
    return "state"


def slowly_growing_logits(job: Job) -> str:
    job.callbacks, job.settings = [Growth(job.step - 40, 1.5)], {"precision": "fp16"}
    return "state"


def flipped_exponent(job: Job) -> str:
    job.fault = lambda output: output * 2**10
    return "not_reproduced"


def one_nan(job: Job) -> str:
    job.fault = lambda output: output * torch.nan
    return "not_reproduced"


INCIDENTS = {
    mlp: (
        *(unscaled_input, missing_value, label_scale, label_scale_of_a_shard),
        *(rate_burst, rising_rate, flipped_exponent),
    ),
    convnet: (
        *(garbled_samples, missing_value, label_scale, label_scale_of_a_shard),
        *(rate_burst, rising_rate, one_nan),
    ),
    GPT: (
        *(garbled_samples, rate_burst, growing_logits, slowly_growing_logits),
        *(flipped_exponent, one_nan),
    ),
}


def try_incident(job: Job, cause: str, root: str) -> tuple[bool, str]:
    """Train, explain, and train the remedy's fork to the end."""
    faults, passes = [job.fault] if job.fault else [], [0]

    def loss(model: nn.Module, batch: list[Tensor], step: int) -> Tensor:
        output, passes[0] = model(batch[0]), passes[0] + 1
        return job.criterion(
            faults.pop()(output) if faults and step == job.step else output, batch[1]
        )

    train = DataLoader(TensorDataset(job.x, job.y), BATCH, sampler=job.order)
    rate = {} if "schedule" in job.settings else {"lr": job.lr}
    recipe = tw.Recipe(epochs=1, max_skipped=STEPS, **rate, **job.settings)
    options = {"callbacks": job.callbacks, "root": root, "progress": False}
    run = tw.fit(job.model, loss, train, recipe, **options)
    before, started = passes[0], time.perf_counter()
    try:
        found = tw.explain(run, job.model, loss, train)
    except ValueError as error:
        return False, str(error)
    seconds, spent = time.perf_counter() - started, passes[0] - before
    remedy = "no remedy"
    if found.remedy:
        fork = tw.fit(job.model, loss, train, found.remedy, fork=(run, found.fork_step), **options)
        faults_left = [f for f in tw.findings(fork) if f.kind in ("spike", "overflow")]
        remedy = (
            f"the remedy's whole fork {'has a later incident' if faults_left else 'is healthy'}"
        )
    has_sample = not job.planted or found.samples[:1] in ([one] for one in job.planted)
    detail = f"{found.cause} at step {found.step}, {spent} passes, {seconds:.1f} s; {remedy}"
    layer = f"; first layer {found.layers[0]!r}" if found.layers else ""
    return found.cause == cause and has_sample, detail + layer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="of the steps, samples and data")
    parser.add_argument("--only", default="", help="a word in the incidents' names")
    args = parser.parse_args()
    logging.getLogger("thalweg").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", "float16 on the CPU")

    verdicts = []
    for model, incidents in INCIDENTS.items():
        for incident in incidents:
            if args.only not in (name := f"{model.__name__} {incident.__name__}"):
                continue
            random.seed(f"{args.seed} {name}")
            torch.manual_seed(random.getrandbits(32))
            cause = incident(job := job_of(model))
            with tempfile.TemporaryDirectory() as root:
                is_right, detail = try_incident(job, cause, root)
            verdicts.append(is_right)
            verdict = "right" if is_right else "WRONG"
            print(f"{verdict}  {name:32} {cause} from {job.step}: {detail}", flush=True)
    print(f"{sum(verdicts)} of {len(verdicts)} are right.")


if __name__ == "__main__":
    main()
