"""timm's image classifiers."""

from functools import partial

import torch

from architectures.architecture import CLASSES, Architecture, labelled


def create(name, **settings):
    import timm

    model = timm.create_model(name, num_classes=CLASSES, drop_path_rate=0.1, **settings)
    # Many branches start at or near zero, where a fault in them would not show in the loss.
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    return model


def classifier(name, side=32, **settings):
    return Architecture(partial(create, name, **settings), labelled(3, side, side))


ARCHITECTURES = {
    # In eval mode, LeViT and TinyViT keep their attention biases in a dict.
    "levit": classifier(
        "levit_128s", 64, img_size=64, embed_dim=(16, 32), key_dim=4, depth=(1, 1), num_heads=(2, 2)
    ),
    "tiny_vit": classifier(
        "tiny_vit_5m_224",
        embed_dims=(8, 16),
        depths=(1, 1),
        num_heads=(1, 2),
        window_sizes=(2, 2),
    ),
    "vit": classifier("test_vit", img_size=32, embed_dim=16, depth=2, patch_drop_rate=0.25),
    "swin_v2": classifier(
        "swinv2_tiny_window8_256",
        img_size=32,
        window_size=4,
        embed_dim=8,
        depths=(2, 1),
        num_heads=(1, 2),
    ),
    "mambaout": classifier("test_mambaout"),
    "convnext_v2": classifier("convnextv2_atto", depths=(1, 1, 1, 1), dims=(8, 8, 16, 16)),
    "efficientnet": classifier("test_efficientnet", 64),
    "nfnet": classifier("test_nfnet"),
}
