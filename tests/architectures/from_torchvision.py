"""torchvision's classifiers, a segmenter and detectors."""

from contextlib import contextmanager
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from architectures.architecture import CLASSES, Architecture, labelled

IMAGES = labelled(3, 32, 32)
ONE_SIZE = {"num_classes": CLASSES, "min_size": 32, "max_size": 48}


def classifier(kind, *arguments, **settings):
    from torchvision import models

    return getattr(models, kind)(*arguments, num_classes=CLASSES, **settings)


def segmenter():
    from torchvision.models.segmentation import LRASPP

    class Features(nn.Sequential):
        def forward(self, images):
            return {"low": (low := self[0](images)), "high": self[1](low)}

    return LRASPP(Features(block(3, 8), block(8, 8)), 8, 8, CLASSES, inter_channels=8)


def segmented_image(index):
    return torch.randn(3, 16, 16), torch.randint(CLASSES, (16, 16))


def segmentation_loss(model, batch):
    return F.cross_entropy(model(batch[0])["out"], batch[1])


def block(inputs, outputs, **settings):
    from torchvision.ops import Conv2dNormActivation

    return Conv2dNormActivation(inputs, outputs, stride=2, **settings)


def backbone(width):
    from torchvision.ops import FrozenBatchNorm2d

    layers = nn.Sequential(block(3, 8, norm_layer=FrozenBatchNorm2d), block(8, 8), block(8, width))
    layers[0].requires_grad_(False)
    layers.out_channels = width
    return layers


def anchors(sizes, ratios):
    from torchvision.models.detection.anchor_utils import AnchorGenerator

    return AnchorGenerator((sizes,), (ratios,))


def retinanet():
    from torchvision.models.detection import RetinaNet

    return RetinaNet(backbone(8), anchor_generator=anchors((12, 20), (0.5, 1.0)), **ONE_SIZE)


def fcos():
    from torchvision.models.detection import FCOS

    return FCOS(backbone(32), anchor_generator=anchors((8,), (1.0,)), **ONE_SIZE)


def annotated_image(index):
    corners, sides = torch.rand(1 + index % 3, 2) * 10, 10 + torch.rand(1 + index % 3, 2) * 10
    boxes, labels = (
        torch.cat([corners, corners + sides], 1),
        torch.randint(1, CLASSES, (len(sides),)),
    )
    return torch.rand(3, 32, 32 + index % 4 * 4), {"boxes": boxes, "labels": labels}


def unzipped(samples):
    return tuple(zip(*samples, strict=True))


@contextmanager
def returning_losses(detector):
    """A detector returns boxes in eval mode. Only its own flag changes, and not its layers'."""
    training, detector.training = detector.training, True
    try:
        yield
    finally:
        detector.training = training


def detection_loss(model, batch):
    with returning_losses(model):
        losses = model(*batch)
    return {"loss": sum(losses.values()), **losses}


def box_count(batch):
    return sum(len(target["boxes"]) for target in batch[1])


def loss_weighted_by_boxes(model, batch):
    """FCOS divides by a number of matches that it does not return, so no weight is exact."""
    return detection_loss(model, batch) | {"weight": box_count(batch)}


detector = partial(
    Architecture,
    sample=annotated_image,
    loss=detection_loss,
    loader=partial(DataLoader, collate_fn=unzipped),
)

ARCHITECTURES = {
    "shufflenet": Architecture(
        partial(classifier, "ShuffleNetV2", [1, 2, 1], [8, 8, 16, 16, 32]), IMAGES
    ),
    "densenet": Architecture(
        partial(classifier, "DenseNet", 4, (2, 2), 8, drop_rate=0.1, memory_efficient=True), IMAGES
    ),
    "vit": Architecture(partial(classifier, "VisionTransformer", 32, 8, 1, 2, 16, 32, 0.1), IMAGES),
    "swin": Architecture(
        partial(classifier, "SwinTransformer", [4, 4], 8, [2, 1], [1, 2], [4, 4]), IMAGES
    ),
    "lraspp": Architecture(segmenter, segmented_image, segmentation_loss),
    "retinanet": detector(retinanet),
    "fcos": detector(fcos, loss=loss_weighted_by_boxes, items=box_count),
}
