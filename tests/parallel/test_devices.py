import threading
from types import SimpleNamespace

import pytest
import torch
from support.jobs import Stop, assert_same_bits, fit, loader, loss, mlp, noisy_net, stop_at
from torch.utils._python_dispatch import TorchDispatchMode

import thalweg as tw
from thalweg.core import norms
from thalweg.core.batches import tensors, to_device
from thalweg.core.fingerprint.bulk import LARGE, Reader
from thalweg.parallel.devices import choose_device, listed


@pytest.fixture
def two_gpus(monkeypatch):
    """What torch reports under this variable, without the hardware."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-bb22,GPU-aa11")
    uuids = ["bb22-0000", "aa11-0000"]
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda i: SimpleNamespace(uuid=uuids[i])
    )


@pytest.mark.parametrize(
    ("devices", "expected"),
    [(2, [0, 1]), ([1, "cuda:0"], [1, 0]), (["GPU-aa11", "GPU-b"], [1, 0]), ("cuda", [0])],
)
def test_devices_count_within_the_visible_ones(two_gpus, devices, expected):
    assert listed(devices) == [torch.device("cuda", index) for index in expected]


@pytest.mark.parametrize(
    ("devices", "message"),
    [
        (3, "more than this machine has"),
        (
            [0, 2],
            r"no device 2 here. Choose from 'cuda:0' \(GPU-bb22-0000\), 'cuda:1' .* within CUDA",
        ),
        (["GPU-cc"], "no device 'GPU-cc'"),
        (["GPU-"], "no device 'GPU-'"),
        ([-1], "no device -1"),
        ([0, "GPU-bb"], "names a device twice"),
        ([0, "cpu"], "mixes kinds"),
        ([], "at least 1"),
    ],
)
def test_a_device_that_is_not_there_is_refused(two_gpus, devices, message):
    with pytest.raises(ValueError, match=message):
        listed(devices)


def test_an_index_is_mapped_into_a_narrowed_list(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "6, GPU-7")
    original = "6,5,4,GPU-7"
    assert tw.parallel.map_device(3, original=original) == 1
    assert tw.parallel.map_device("cuda:3", original=original, output=str) == "cuda:1"
    assert tw.parallel.map_device(torch.device("cuda"), original=original) == 0
    assert tw.parallel.map_device("cpu", original=None) == "cpu"
    for device, message in [
        (-1, "not in the original"),
        (4, "not in the"),
        (1, "hides"),
        ("x", "must"),
    ]:
        with pytest.raises(ValueError, match=message):
            tw.parallel.map_device(device, original=original)
    with pytest.raises(TypeError, match="int or str"):
        tw.parallel.map_device(0, original=original, output=float)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    with pytest.raises(ValueError, match="CUDA_VISIBLE_DEVICES is not set"):
        tw.parallel.map_device(0, original=original)


def test_a_gpu_whose_driver_is_too_old_is_passed_over_with_a_warning(two_gpus, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert choose_device(None, mlp()) == torch.device("cuda", 0)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # though NVML counts two
    with pytest.warns(UserWarning, match="driver is too old.*the CPU is used"):
        assert fit().status == "finished"
    for devices in (2, "cuda", [1]):
        with pytest.raises(RuntimeError, match=r"driver is too old.*devices=\['cpu'"):
            fit(devices=devices)


@pytest.fixture
def mps(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    return torch.device("mps", 0)


def test_a_count_of_devices_on_a_mac_means_cpu_processes(mps, capsys):
    assert listed(1) == [mps]
    assert listed(2) == [torch.device("cpu")] * 2
    assert "devices=2 means processes on the CPU" in capsys.readouterr().err


def test_float64_is_kept_off_mps(mps):
    with_buffer = mlp()
    with_buffer.register_buffer("table", torch.ones(2, dtype=torch.complex128))
    assert choose_device(None, mlp()) == mps
    for model in (mlp().double(), with_buffer):
        assert choose_device(None, model) == torch.device("cpu")
        with pytest.raises(ValueError, match="float64, which MPS lacks"):
            choose_device("mps", model)
    with pytest.raises(TypeError, match=r"float64, which MPS lacks.*devices="):
        to_device({"y": torch.ones(2).double()}, mps)


class WithoutFloat64(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        assert all(tensor.dtype is not torch.float64 for tensor in tensors(result)), func
        return result


@pytest.mark.parametrize("by", ["global_norm", "value", "tensor_norm"])
def test_a_step_needs_no_float64_on_a_device_that_lacks_it(monkeypatch, by):
    def counted(model, batch):
        return loss(model, batch) | {"weight": (batch[1] >= 0).sum()}

    recipe = tw.Recipe(steps=1, accumulate=2, optimizer="sgd", lr=1, clip=tw.Clip(0.01, by=by))
    wide, narrow = (tw.Engine(mlp, counted, recipe) for _ in range(2))
    batches = [*loader(11)]
    wide.step(*batches)
    monkeypatch.setattr(norms, "_WITHOUT_FLOAT64", ("cpu",))
    with WithoutFloat64():
        narrow.step(*batches)
    torch.testing.assert_close(narrow.model.state_dict(), wide.model.state_dict())


def test_a_large_tensor_is_copied_from_mps_by_the_calling_thread_alone():
    threads = set()

    class OnMPS(torch.Tensor):
        device = torch.device("mps", 0)

        def cpu(self):
            threads.add(threading.current_thread())
            return self.as_subclass(torch.Tensor)

    values = torch.arange(LARGE // 4)
    assert Reader().read(values.as_subclass(OnMPS)) == Reader().read(values)
    assert threads == {threading.current_thread()}


two_real_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")


@pytest.mark.gpu
@two_real_gpus
@pytest.mark.parametrize("shard", [False, True])
def test_two_gpus_agree_with_one(shard):
    alone, together = fit(root="one", devices=1), fit(root="two", devices=2, shard=shard)
    weights = [run.model.state_dict() for run in (together, alone)]
    torch.testing.assert_close(*weights, rtol=1e-4, atol=1e-4, check_device=False)
    results = [tw.evaluate(alone.model, loss, loader(5, 2), devices=count) for count in (1, 2)]
    assert results[1] == pytest.approx(results[0])


@pytest.mark.gpu
@two_real_gpus
@pytest.mark.parametrize("settings", [{"precision": "fp16"}, {"boost": tw.boost.Boost(adasum=2)}])
def test_two_gpus_resume_exactly(settings):
    recipe = tw.Recipe(epochs=2, sync_batch_norm=True, **settings)
    options = {"recipe": recipe, "devices": 2, "checkpoint_every": 1}
    with pytest.raises(Stop):
        fit(noisy_net, hooks=[stop_at(4)], **options)
    assert_same_bits(fit(noisy_net, **options).model, fit(noisy_net, root="a", **options).model)


@pytest.mark.gpu
@two_real_gpus
def test_an_error_on_the_second_gpu_does_not_leave_the_first_waiting():
    def failing(model, batch):
        if batch[0].device.index == 1 and model[0].bias.abs().max() > 0.5:
            raise KeyError("on the second")
        return loss(model, batch)

    with pytest.raises(KeyError, match="on the second"):
        fit(mlp, failing, recipe=tw.Recipe(epochs=50, lr=0.1), devices=2)
