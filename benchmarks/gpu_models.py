"""The jobs of the GPU benchmark and the GPU tests: common models on random data.

Each has a full size, and a tiny one with the same kinds of layers.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

Batch = Sequence[Tensor]


def mlp(*widths: int) -> nn.Module:
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def conv_bn(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


class ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, *, bottleneck: bool) -> None:
        super().__init__()
        inner = outputs // 4
        plan = (
            [(inputs, inner, 1), (inner, inner, 3, stride), (inner, outputs, 1)]
            if bottleneck
            else [(inputs, outputs, 3, stride), (outputs, outputs, 3)]
        )
        layers = [layer for sizes in plan for layer in (conv_bn(*sizes), nn.ReLU(inplace=True))]
        self.branch = nn.Sequential(*layers[:-1])
        self.shortcut = nn.Identity() if inputs == outputs else conv_bn(inputs, outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return (self.branch(x) + self.shortcut(x)).relu()


def resnet(
    depths: Sequence[int], classes: int, *, width: int = 64, bottleneck: bool = False
) -> nn.Module:
    layers = [conv_bn(3, width, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    inputs = width
    for stage, depth in enumerate(depths):
        outputs = width * 2**stage * (4 if bottleneck else 1)
        for index in range(depth):
            stride = 2 if stage and not index else 1
            layers.append(ResidualBlock(inputs, outputs, stride, bottleneck=bottleneck))
            inputs = outputs
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, classes))


class Attention(nn.Module):
    def __init__(self, width: int, *, causal: bool) -> None:
        super().__init__()
        self.causal = causal
        self.in_proj = nn.Linear(width, 3 * width)
        self.out_proj = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        heads = self.in_proj(x).view(*x.shape[:2], -1, 64).transpose(1, 2)
        attended = F.scaled_dot_product_attention(*heads.chunk(3, 1), is_causal=self.causal)
        return self.out_proj(attended.transpose(1, 2).reshape(x.shape))


class Transformer(nn.Module):
    """Pre-norm layers with learned positions, and heads of 64 channels."""

    def __init__(self, length: int, width: int, depth: int, dropout: float, causal: bool) -> None:
        super().__init__()
        self.positions = nn.Parameter(0.02 * torch.randn(length, width))
        self.branches = nn.ModuleList()
        for _ in range(depth):
            feed_forward = nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
            for body in [Attention(width, causal=causal)], feed_forward:
                self.branches.append(nn.Sequential(nn.LayerNorm(width), *body, nn.Dropout(dropout)))
        self.norm = nn.LayerNorm(width)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.positions
        for branch in self.branches:
            x = x + branch(x)
        return self.norm(x)


def gpt(vocabulary: int, length: int, *, width: int, depth: int, dropout: float = 0) -> nn.Module:
    head = nn.Linear(width, vocabulary, bias=False)
    embedding = nn.Embedding(vocabulary, width)
    embedding.weight = head.weight
    return nn.Sequential(embedding, Transformer(length, width, depth, dropout, causal=True), head)


class ViT(nn.Module):
    def __init__(self, side: int, *, width: int, depth: int) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, width, 16, 16)
        self.encoder = Transformer((side // 16) ** 2, width, depth, 0, causal=False)
        self.head = nn.Linear(width, 10)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.encoder(self.patches(images).flatten(2).mT).mean(1))


class Llama(nn.Module):
    def __init__(self, vocabulary: int, *, width: int, depth: int) -> None:
        import transformers

        super().__init__()
        config = transformers.LlamaConfig(
            vocab_size=vocabulary,
            hidden_size=width,
            intermediate_size=width * 11 // 4,
            num_hidden_layers=depth,
            num_attention_heads=width // 64,
        )
        self.model = transformers.LlamaForCausalLM(config)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.model(tokens, use_cache=False).logits


class LSTM(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(width, width)
        # On CUDA this dropout draws from a generator of cuDNN's own.
        self.layers = nn.LSTM(width, width, num_layers=2, batch_first=True, dropout=0.2)
        self.head = nn.Linear(width, width)

    def forward(self, tokens: Tensor) -> Tensor:
        outputs, _ = self.layers(self.embedding(tokens))
        return self.head(outputs)


def segmenter(width: int) -> nn.Module:
    """Bilinear upsampling and a loss for each pixel may have no deterministic form on CUDA."""
    conv = partial(nn.Conv2d, kernel_size=3, padding=1)
    encoder = conv(3, width, stride=2), nn.ReLU(), conv(width, width), nn.ReLU()
    return nn.Sequential(*encoder, nn.UpsamplingBilinear2d(scale_factor=2), conv(width, 5))


def cross_entropy(model: nn.Module, batch: Batch) -> Tensor:
    inputs, targets = batch
    logits = model(inputs)
    if logits.ndim == 3:  # a class for each token
        logits, targets = logits.flatten(0, 1), targets.flatten()
    return F.cross_entropy(logits, targets)


@dataclass(frozen=True)
class Job:
    """A model, and the shape of what it reads.

    Attributes:
        shape: Of a batch of inputs.
        inputs: "features" with a class each, "tokens" with the next ones, or "pixels" with a class
            for each pixel.
        steps: How many to time: about half a second's worth on an H100.
    """

    model: Callable[[], nn.Module]
    shape: tuple[int, ...]
    classes: int
    inputs: str = "features"
    precision: str = "bf16"
    steps: int = 4

    def samples(self, count: int, seed: int = 0) -> Batch:
        """Return inputs and targets, with a relation that a model can learn."""
        shape, generator = (count, *self.shape[1:]), torch.Generator().manual_seed(seed)
        if self.inputs == "tokens":
            strides = torch.randint(1, 4, (count, shape[1] + 1), generator=generator)
            text = strides.cumsum(1) % self.classes
            return text[:, :-1].clone(), text[:, 1:].clone()
        places = shape[2:] if self.inputs == "pixels" else (1,) * (len(shape) - 2)
        targets = torch.randint(self.classes, (count, 1, *places), generator=generator)
        inputs = torch.randn(shape, generator=generator) + targets / self.classes
        return inputs, targets[:, 0] if self.inputs == "pixels" else targets.flatten()

    def batches(self, count: int, device: torch.device) -> list[Batch]:
        """Return batches on the host, pinned if they are meant for CUDA."""
        batches = [self.samples(self.shape[0], seed) for seed in range(count)]
        if device.type == "cuda":
            return [[tensor.pin_memory() for tensor in batch] for batch in batches]
        return batches


FULL = {
    "mlp": Job(partial(mlp, 784, 256, 128, 100, 10), (128, 784), 10, precision="fp32", steps=500),
    "resnet18": Job(partial(resnet, [2, 2, 2, 2], 10), (256, 3, 32, 32), 10, steps=80),
    "resnet50": Job(
        partial(resnet, [3, 4, 6, 3], 1000, bottleneck=True), (64, 3, 224, 224), 1000, steps=15
    ),
    "vit": Job(partial(ViT, 224, width=768, depth=12), (32, 3, 224, 224), 10, steps=20),
    "gpt-10m": Job(
        partial(gpt, 65, 256, width=384, depth=6, dropout=0.2), (64, 256), 65, "tokens", steps=50
    ),
    "gpt-124m": Job(
        partial(gpt, 50304, 1024, width=768, depth=12), (16, 1024), 50304, "tokens", steps=10
    ),
    "llama": Job(partial(Llama, 8192, width=512, depth=4), (8, 1024), 8192, "tokens", steps=40),
    "lstm": Job(partial(LSTM, 256), (64, 64), 256, "tokens", "fp32", steps=100),
    "segmenter": Job(partial(segmenter, 32), (32, 3, 64, 64), 5, "pixels", "fp32", steps=100),
    "gpt-1.3b": Job(
        partial(gpt, 50304, 1024, width=2048, depth=24), (8, 1024), 50304, "tokens", steps=20
    ),
}

TINY = {
    "mlp": Job(partial(mlp, 16, 32, 10), (8, 16), 10, precision="fp32"),
    "resnet18": Job(partial(resnet, [1], 10, width=8), (8, 3, 16, 16), 10),
    "resnet50": Job(partial(resnet, [1, 1], 10, width=4, bottleneck=True), (8, 3, 16, 16), 10),
    "vit": Job(partial(ViT, 32, width=64, depth=1), (4, 3, 32, 32), 10),
    "gpt-10m": Job(partial(gpt, 32, 16, width=64, depth=1, dropout=0.2), (4, 16), 32, "tokens"),
    "gpt-124m": Job(partial(gpt, 32, 16, width=128, depth=1), (4, 16), 32, "tokens"),
    "llama": Job(partial(Llama, 32, width=64, depth=1), (4, 16), 32, "tokens"),
    "lstm": Job(partial(LSTM, 16), (4, 8), 16, "tokens", "fp32"),
    "segmenter": Job(partial(segmenter, 4), (4, 3, 8, 8), 5, "pixels", "fp32"),
    "gpt-1.3b": Job(partial(gpt, 32, 16, width=64, depth=2), (4, 16), 32, "tokens"),
}


def jobs_for(device: torch.device) -> dict[str, Job]:
    return TINY if device.type == "cpu" else FULL


class _Repeated(Dataset[Batch]):
    __fingerprint__ = "batches"  # or what `on_fetch` holds would be part of the job's identity

    def __init__(self, batches: list[Batch], steps: int, on_fetch: Callable[[int], Any]) -> None:
        self.batches, self.steps, self.on_fetch = batches, steps, on_fetch

    def __len__(self) -> int:
        return self.steps

    def __getitem__(self, index: int) -> Batch:
        self.on_fetch(index)
        return self.batches[index % len(self.batches)]


def repeated(batches: list[Batch], steps: int, on_fetch: Callable[[int], Any]) -> DataLoader[Any]:
    """Return a loader that cycles through `batches`, and calls `on_fetch` with each step's index.

    This follows training where a hook will not do, since with a hook the host waits at each step.
    """
    return DataLoader(_Repeated(batches, steps, on_fetch), batch_size=None)
