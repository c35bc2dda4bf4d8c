"""Real architectures, tiny and untrained, on which Thalweg is compared with plain PyTorch."""

from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import torch


def _let_torchvision_import():
    """Declare the two operators without which torchvision fails to import.

    PyPI's build links them to CUDA, so they do not load beside a CPU build of torch. No model here
    calls them. It must happen before transformers is imported, since that imports torchvision.
    """
    if (spec := find_spec("torchvision")) is None:
        return
    for library in Path(spec.origin).parent.glob("_C*"):
        with suppress(OSError):
            torch.ops.load_library(library)
    for name in ("nms", "qnms"):
        if not hasattr(torch.ops.torchvision, name):
            schema = "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor"
            torch.library.define(f"torchvision::{name}", schema)


_let_torchvision_import()
