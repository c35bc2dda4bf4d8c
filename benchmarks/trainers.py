"""One job on Fashion-MNIST, written five ways. Each keeps its own defaults, and clips at 1."""

import logging
import os
import random
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

import thalweg as tw

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
from fashion_mnist import DEBIAN, dataset
from fashion_mnist_models import MODELS

__all__ = ["DEBIAN", "MODELS", "dataset"]  # passed on to the benchmarks

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"

Factory = Callable[[], nn.Module]


class Transformer(nn.Module):
    """A vision transformer on 16 patches."""

    def __init__(self) -> None:
        super().__init__()
        self.patches, self.positions = nn.Conv2d(1, 32, 7, 7), nn.Parameter(torch.zeros(16, 32))
        layer = nn.TransformerEncoderLayer(32, 2, 64, dropout=0.0, batch_first=True)
        self.encoder, self.head = nn.TransformerEncoder(layer, 2), nn.Linear(32, 10)

    def forward(self, images: Tensor) -> Tensor:
        tokens = self.patches(images).flatten(2).transpose(1, 2) + self.positions
        return self.head(self.encoder(tokens).mean(1))


class Augmented(Dataset[tuple[Tensor, Tensor]]):
    """Flips and shifts each image as it is loaded."""

    def __init__(self, tensors: TensorDataset) -> None:
        self.images, self.labels = tensors.tensors

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        image = self.images[index].roll(random.randint(-2, 2), -1)
        return image.flip(-1) if random.random() < 0.5 else image, self.labels[index]


def loss(model: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
    return F.cross_entropy(model(batch[0]), batch[1])


def plain(net: Factory, train: DataLoader[Any], epochs: int, *, fused: bool | None = None) -> None:
    model = net()
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
    for _ in range(epochs):
        for batch in train:
            optimizer.zero_grad()
            loss(model, batch).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()


def thalweg(
    net: Factory,
    train: DataLoader[Any],
    epochs: int,
    *,
    precision: str = "fp32",
    mlflow: str | None = None,
    compile: bool = False,
    **options: Any,
) -> None:
    recipe = tw.Recipe(epochs=epochs, clip=1.0, precision=precision, compile=compile)
    trackers = [tw.trackers.MLflow(mlflow)] if mlflow else []
    with tempfile.TemporaryDirectory() as root:
        tw.fit(net, loss, train, recipe, root=root, trackers=trackers, **options)


def lightning(net: Factory, train: DataLoader[Any], epochs: int) -> None:
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = net()

        def training_step(self, batch: Any) -> Tensor:
            return loss(self.model, batch)

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.AdamW(self.parameters())

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    with tempfile.TemporaryDirectory() as root, warnings.catch_warnings(action="ignore"):
        trainer = lightning.Trainer(
            max_epochs=epochs, gradient_clip_val=1.0, default_root_dir=root, **quiet
        )
        trainer.fit(Module(), train)


def accelerate(net: Factory, train: DataLoader[Any], epochs: int) -> None:
    from accelerate import Accelerator

    accelerator, model = Accelerator(), net()
    optimizer = torch.optim.AdamW(model.parameters())
    model, optimizer, train = accelerator.prepare(model, optimizer, train)
    for _ in range(epochs):
        for batch in train:
            optimizer.zero_grad()
            accelerator.backward(loss(model, batch))
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()


def hugging_face(net: Factory, train: DataLoader[Any], epochs: int) -> None:
    import transformers

    class Trainer(transformers.Trainer):
        def compute_loss(self, model: nn.Module, inputs: Any, **_: Any) -> Tensor:
            return loss(model, inputs["batch"])

    with tempfile.TemporaryDirectory() as root:
        arguments = transformers.TrainingArguments(
            root,
            num_train_epochs=epochs,
            per_device_train_batch_size=train.batch_size,
            learning_rate=1e-3,
            remove_unused_columns=False,
            dataloader_pin_memory=False,
            disable_tqdm=True,
            report_to="none",
        )
        trainer = Trainer(
            net(), arguments, lambda samples: {"batch": train.collate_fn(samples)}, train.dataset
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()


TRAINERS = {"Thalweg": thalweg, "Lightning": lightning, "Accelerate": accelerate}
