"""Train a small convolutional GAN on Fashion-MNIST, and keep pictures of what it generates."""

import argparse
import shutil

import torch
import torch.nn.functional as F
from fashion_mnist import DEBIAN
from torch import Tensor, nn
from torch.utils.data import DataLoader

import thalweg as tw

NOISE = 32


class GAN(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.generator = nn.Sequential(
            *(nn.Linear(NOISE, 32 * 7 * 7), nn.Unflatten(1, (32, 7, 7))),
            *(nn.BatchNorm2d(32), nn.ReLU(), nn.ConvTranspose2d(32, 16, 4, stride=2, padding=1)),
            *(nn.BatchNorm2d(16), nn.ReLU(), nn.ConvTranspose2d(16, 1, 4, stride=2, padding=1)),
            nn.Sigmoid(),
        )
        self.discriminator = nn.Sequential(
            *(nn.Conv2d(1, 16, 4, stride=2, padding=1), nn.LeakyReLU(0.2)),
            *(nn.Conv2d(16, 32, 4, stride=2, padding=1), nn.LeakyReLU(0.2)),
            *(nn.Flatten(), nn.Linear(32 * 7 * 7, 1)),
        )

    def fakes_like(self, images: Tensor) -> Tensor:
        return self.generator(torch.randn(len(images), NOISE, device=images.device))


def discriminator_loss(gan: GAN, images: Tensor) -> Tensor:
    real, fake = gan.discriminator(images), gan.discriminator(gan.fakes_like(images).detach())
    return (F.softplus(-real) + F.softplus(fake)).mean()


def generator_loss(gan: GAN, images: Tensor) -> Tensor:
    return F.softplus(-gan.discriminator(gan.fakes_like(images))).mean()


class Samples:
    """Store what the generator makes of the same noise, every so many steps."""

    def __init__(self, every: int) -> None:
        self.every = every
        self.noise = torch.randn(64, NOISE, generator=torch.Generator().manual_seed(0))

    @torch.no_grad()
    def after_step(self, state) -> None:
        if state.step % self.every == 0:
            generator = state.model.generator.eval()  # or BatchNorm would learn from these
            state.log_image("samples", generator(self.noise.to(generator[0].weight.device)))
            generator.train()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default=DEBIAN, help="the folder of IDX files")
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--figure", default="gan.png")
    args = parser.parse_args()

    images, _ = tw.data.read_mnist(args.data, "train")
    train = DataLoader(images.unsqueeze(1) / 255, batch_size=64, shuffle=True, drop_last=True)

    # Each key names the child that its loss trains, with an optimizer of its own, in this order.
    losses = {"discriminator": discriminator_loss, "generator": generator_loss}
    recipe = tw.Recipe(
        steps=args.steps, optimizer="adam", lr=1e-3, optimizer_args={"betas": (0.5, 0.999)}
    )

    run = tw.fit(GAN, losses, train, recipe, callbacks=[Samples(every=max(args.steps // 10, 1))])
    for name in losses:
        recent = run.history[f"train/{name}/loss"][-100:]
        print(f"Recent loss of the {name}: {recent.mean():.3f}")
    *_, last = run.media["samples"].values()
    shutil.copyfile(last, args.figure)
    print(f"Report: {tw.report(run)}")
