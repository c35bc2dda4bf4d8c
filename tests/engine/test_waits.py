"""How often a healthy step would wait for a GPU, counted on the CPU."""

import warnings

import pytest
import torch
from support.jobs import loss, mlp, noisy_net, samples
from support.ranks import on_ranks
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import thalweg as tw
from thalweg.boost import Boost, Freeze
from thalweg.optim.catalogue import OPTIMIZERS

DPSGD = {"optimizer": "dpsgd", "optimizer_args": {"l2_norm_clip": 1, "noise_multiplier": 1}}


class Copies(TorchFunctionMode):
    """Has every tensor deny that it is on the CPU, and notes each one that is fetched."""

    def __init__(self, waits):
        super().__init__()
        self.waits = waits

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function == Tensor.is_cpu.__get__:
            return False
        if function in (Tensor.tolist, Tensor.cpu):
            self.waits.append(function.__name__)
        return function(*args, **kwargs or {})


class Reads(TorchDispatchMode):
    """Notes the kernels whose result, or its shape, the host needs: `item`, `bool`, a mask."""

    def __init__(self, waits):
        super().__init__()
        self.waits = waits

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*function.tags}
        if function is torch.ops.aten.index.Tensor:
            waits = any(index is not None and index.dtype is torch.bool for index in args[1])
        # DDP keeps its map of used parameters in the CPU's memory, and nothing else is in int32.
        if waits and args[0].dtype is not torch.int32:
            self.waits.append(str(function))
        return function(*args, **kwargs or {})


def waits_in(function):
    waits = []
    with Copies(waits), Reads(waits):
        function()
    return len(waits)


def waits_of_a_step(model=mlp, loss=loss, distributed=False, **settings):
    engine = tw.Engine(model, loss, tw.Recipe(steps=2, **settings), distributed=distributed)
    batches = [samples(8, seed) for seed in range(engine.recipe.accumulate)]
    engine.step(*batches)
    waits = waits_in(lambda: engine.step(*batches))
    assert engine.updates == 2
    return waits


def weighted_by_a_tensor(model, batch):
    return loss(model, batch) | {"weight": (batch[1] >= 0).sum()}


@pytest.mark.parametrize(
    "read",
    [Tensor.item, Tensor.tolist, Tensor.cpu, Tensor.nonzero, bool, float, lambda x: x[x > 0]],
)
def test_each_way_to_read_a_tensor_is_counted(read):
    assert waits_in(lambda: read(torch.ones(1))) == 1


# L-BFGS reads each loss of its search.
@pytest.mark.parametrize("name", [name for name in OPTIMIZERS if name not in ("dpsgd", "lbfgs")])
def test_each_optimizer_waits_once(name):
    assert waits_of_a_step(noisy_net, weighted_by_a_tensor, optimizer=name) == 1


@pytest.mark.parametrize(
    "settings",
    [
        {"precision": "bf16"},
        {"precision": "O2", "scaler": "static"},
        {"precision": "fp16", "scaler": "none"},
        {"precision": "fp16", "scaler": "static"},
        {"precision": "fp16", "scaler_args": {"scale": 8, "window": 1}},
        {"precision": "fp16", "scaler": "group", "scaler_args": {"groups": ["0", "2"], "scale": 8}},
        *({"clip": tw.Clip(1e-3, by=by)} for by in ("global_norm", "tensor_norm", "value")),
        {"accumulate": 3, "model": noisy_net},
        {"lars": tw.boost.Lars(clip=True), "boost": Boost(grad_freeze=Freeze(plans=1))},
        {"spike_guard": True},
        DPSGD | {"accumulate": 3},
    ],
    ids=lambda settings: "-".join(settings),
)
def test_each_setting_waits_once(settings):
    assert waits_of_a_step(**settings) == 1


def test_accumulation_does_not_wait_for_weights_that_are_tensors():
    assert waits_of_a_step(loss=weighted_by_a_tensor, accumulate=3) == 1


def test_accumulation_does_not_wait_for_weights_that_it_observes():
    def tagging(model, batch):
        logits, labels = model(batch[0].data), batch[1].data
        penalty = (logits[:, 0] * labels).sum() / labels.sum()
        return torch.nn.functional.cross_entropy(logits, labels, torch.ones(3)) + penalty

    engine = tw.Engine(mlp, tagging, tw.Recipe(steps=2, accumulate=2))
    batch = [torch.nn.utils.rnn.pack_sequence(part.split(5)) for part in samples(8)]
    engine.step(batch, batch)
    assert waits_in(lambda: engine.step(batch, batch)) == 1


@pytest.mark.parametrize("settings", [{"optimizer": "lamb"}, DPSGD], ids=["lamb", "dpsgd"])
def test_without_fused_kernels_accumulation_waits_for_each_such_weight(settings):
    assert waits_of_a_step(loss=weighted_by_a_tensor, accumulate=3, **settings) == 1 + 3


@pytest.mark.parametrize(
    "settings",
    [
        *({"optimizer": name} for name in ("sgd", "adam", "adamw", "adagrad")),
        *({"clip": tw.Clip(1e-3, by=by)} for by in ("global_norm", "tensor_norm", "value")),
        {"precision": "fp16", "scaler_args": {"scale": 8}, "schedule": "warmup_cosine"},
        {"accumulate": 3, "clip": 0.1},
    ],
    ids=str,
)
def test_the_one_read_comes_after_the_update(settings):
    class Log(list):
        def append(self, read):
            super().append((read, not torch.equal(weight, before)))

    engine = tw.Engine(noisy_net, weighted_by_a_tensor, tw.Recipe(steps=9, **settings))
    batches = [samples(8, seed) for seed in range(engine.recipe.accumulate)]
    weight, reads = engine.model[0].weight, Log()
    before = weight.detach().clone()
    with Copies(reads), Reads(reads):
        engine.step(*batches)
    assert [entry for entry in reads if entry[0] != "aten.equal.default"] == [("tolist", True)]


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_healthy_step_never_waits_for_the_gpus_whole_queue(precision):
    recipe = tw.Recipe(steps=9, clip=0.1, precision=precision)
    engine = tw.Engine(noisy_net().cuda(), weighted_by_a_tensor, recipe)
    batch = [part.cuda() for part in samples(8)]
    while engine.step(batch).skipped:
        pass
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        assert not engine.step(batch).skipped
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_several_ranks_wait_twice_and_for_each_weight_that_is_a_tensor():
    def counts():
        settings = {"distributed": True, "accumulate": 3, "sync_batch_norm": True}
        return [waits_of_a_step(noisy_net, own, **settings) for own in (loss, weighted_by_a_tensor)]

    assert on_ranks(2, counts) == [[2, 2 + 3]] * 2
