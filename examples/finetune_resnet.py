"""Fine-tune a pretrained ResNet with group rates, gradual unfreezing and an average of weights."""

import argparse
from functools import partial

import timm
import torch.nn.functional as F
from fashion_mnist import DEBIAN, dataset, loss
from torch.utils.data import DataLoader, TensorDataset

import thalweg as tw


def enlarged(folder: str, split: str, count: int) -> TensorDataset:
    """The first images at twice their size, since a ResNet divides each side by 32."""
    images, labels = dataset(folder, split)[:count]
    return TensorDataset(F.interpolate(images, scale_factor=2, mode="bilinear"), labels)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default=DEBIAN, help="the folder of IDX files")
    parser.add_argument("--model", default="resnet18.a1_in1k", help="one of timm's ResNets")
    parser.add_argument("--images", type=int, default=4000, help="half as many are tested")
    parser.add_argument("--steps", type=int, default=250)
    parser.add_argument("--ema", type=float, default=0.95, help="the average's decay")
    parser.add_argument("--figure", default="finetune_resnet.png")
    args = parser.parse_args()

    train = DataLoader(enlarged(args.data, "train", args.images), batch_size=32, shuffle=True)
    test = DataLoader(enlarged(args.data, "test", args.images // 2), batch_size=100)
    pretrained = partial(timm.create_model, args.model, pretrained=True, in_chans=1, num_classes=10)

    # The new head learns alone at first, so that its random weights do not spoil the features.
    # The first group that matches a parameter wins.
    fifth = args.steps // 5
    groups = [
        tw.Group("fc.*", lr=3e-3),
        tw.Group("layer3.*", "layer4.*", lr=1e-3, start=fifth),
        tw.Group("*", lr=3e-4, start=2 * fifth),
    ]
    recipe = tw.Recipe(steps=args.steps, groups=groups, ema=args.ema)

    run = tw.fit(pretrained, loss, train, recipe, val=test, val_every=fifth)
    print(f"Accuracy of the weights: {run.summary['val/accuracy']:.2%}")
    print(f"Accuracy of their average: {run.summary['val/ema/accuracy']:.2%}")
    tw.figures.curve(run, "accuracy").savefig(args.figure)
