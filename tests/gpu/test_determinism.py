import copy

import pytest
import torch
from gpu_models import cross_entropy
from support.gpu import PRECISIONS, SMALL, fit, never_overflowing, without_dropout
from support.jobs import assert_same_bits
from torch import nn

import thalweg as tw
from thalweg.runs.record import Record

pytestmark = pytest.mark.gpu


def train_by_hand(model, batches, device, precision):
    dtype = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}[precision]
    optimizer = torch.optim.AdamW(model.to(device).parameters(), weight_decay=0.1, fused=True)
    scaler = torch.amp.GradScaler(device.type, 128, enabled=precision == "fp16")
    losses = []
    torch.use_deterministic_algorithms(True)
    try:
        for batch in batches:
            optimizer.zero_grad()
            with torch.autocast(device.type, dtype, enabled=dtype is not None):
                loss = cross_entropy(model, [part.to(device) for part in batch])
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            losses.append(loss.item())
    finally:
        torch.use_deterministic_algorithms(False)
    return losses


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", SMALL)
def test_fit_has_the_bits_of_a_hand_written_loop(device, name, precision):
    model, batches = without_dropout(SMALL[name]), SMALL[name].batches(8, device)
    by_hand = copy.deepcopy(model)
    losses = train_by_hand(by_hand, batches, device, precision)

    # No step may overflow, since torch's scaler would let it change BatchNorm.
    recipe = tw.Recipe(
        epochs=1, weight_decay=0.1, decay_groups=False, **never_overflowing(precision)
    )
    run = fit(model, batches, device, recipe)
    assert run.history["train/loss"].tolist() == losses
    assert_same_bits(run.model, by_hand)


class Unpool(nn.Module):
    def forward(self, x):
        pooled, indices = nn.functional.max_pool2d(x, 2, return_indices=True)
        return nn.functional.max_unpool2d(pooled, indices, 2)


def fit_around(layer, device, **options):
    job = SMALL["convnet"]
    features = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), layer, nn.Flatten())
    width = features(job.samples(1)[0]).shape[1]
    model = nn.Sequential(features, nn.Linear(width, job.classes))
    return fit(model, job.batches(4, device), device, tw.Recipe(epochs=1), **options)


@pytest.mark.filterwarnings("ignore:.*deterministic:UserWarning")
@pytest.mark.parametrize(
    ("layer", "operation", "devices"),
    [
        (Unpool(), "max_unpool", {"cuda", "cpu"}),
        (nn.AdaptiveAvgPool2d(3), "adaptive_avg_pool2d_backward", {"cuda"}),
    ],
    ids=["forward", "backward"],
)
def test_a_run_is_exact_unless_it_names_a_nondeterministic_operation(
    device, layer, operation, devices
):
    run = fit_around(layer, device)
    assert (run.status, run.history["skipped"].any()) == ("finished", False)
    for view in run, tw.Run.open(run.path):
        if device.type in devices:
            assert not view.exact
            assert any(operation in name for name in Record.read(view.path).nondeterministic)
        else:
            assert (view.exact, Record.read(view.path).nondeterministic) == (True, [])


@pytest.mark.parametrize("options", [{}, {"deterministic": False}], ids=["default", "off"])
def test_a_run_is_exact_in_strict_mode_which_can_be_switched_off(device, options):
    modes = set()
    layer = nn.ReLU()
    layer.register_full_backward_hook(lambda *_: modes.add(torch.get_deterministic_debug_mode()))
    run = fit_around(layer, device, **options)
    assert (modes, run.exact) == (({0}, False) if options else ({2}, True))
    assert not torch.are_deterministic_algorithms_enabled()
