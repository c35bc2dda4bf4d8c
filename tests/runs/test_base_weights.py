"""Tensors that do not change are stored once, and every state still comes back bit for bit."""

import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from support.jobs import flip_bit

import thalweg as tw
from thalweg.core import tensor_files
from thalweg.core.tensor_files import Reference
from thalweg.runs import content_index
from thalweg.runs.base_weights import BaseWeights
from thalweg.runs.staging import Staging
from thalweg.weights import references

DTYPES = [torch.bool, torch.int8, torch.bfloat16, torch.float16, torch.float32, torch.int64]
SHAPES = [(), (1,), (3, 1), (5, 7), (7, 5), (130, 257)]
# Few seeds, so that tensors are often equal, or equal but for their dtype or shape.
KINDS = st.tuples(st.sampled_from(DTYPES), st.sampled_from(SHAPES), st.integers(0, 1))
USES = st.sampled_from(["same", "copy", "transposed in memory", "changed", "sparse", "complex"])


def made(dtype, shape, seed):
    values = torch.randint(0, 3, shape, generator=torch.Generator().manual_seed(seed)) * seed
    return values.to(dtype)


def bits(tensor):
    tensor = tensor.to_dense()
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.flatten())
    return tensor.dtype, tensor.shape, flat.view(torch.uint8).numpy().tobytes()


def changed(tensor, at=-1):
    copy = tensor.clone()
    copy.view(-1).view(torch.uint8)[at] ^= 1
    return copy


def used(tensor, use):
    match use:
        case "copy":
            return tensor.clone()
        case "transposed in memory":
            return tensor.t().contiguous().t()
        case "changed":
            return changed(tensor)
        case "sparse":
            return tensor.float().to_sparse()
        case "complex":
            return tensor.to(torch.complex64)
    return tensor


@given(
    st.lists(KINDS, min_size=1, max_size=4),
    st.lists(st.tuples(st.integers(0, 3), USES), max_size=6),
    st.lists(st.booleans(), min_size=4, max_size=4),
)
def test_a_state_comes_back_before_and_after_the_base_is_pruned(kinds, uses, stays):
    initial = [made(*kind) for kind in kinds]
    live = [used(initial[index % len(initial)], use) for index, use in uses]
    final = {str(i): t if stays[i] else changed(t) for i, t in enumerate(initial)}
    with tempfile.TemporaryDirectory() as name:
        folder, path = Path(name), Path(name) / "snapshots" / "step-00000001.safetensors"
        (folder / "run.json").touch()
        base = BaseWeights(folder)
        base.add(initial)
        state = Staging().copy(base.refer({"nested": [(tensor, 7) for tensor in live]}))
        tensor_files.save(state, path, tied_once=True)
        for (stored, _), (_, use) in zip(state["nested"], uses, strict=True):
            assert isinstance(stored, Reference) or use in ("changed", "sparse", "complex")

        def check():
            loaded = [tensor for tensor, _ in tw.load(path)["nested"]]
            assert [*map(bits, loaded)] == [*map(bits, live)]
            for one, own in zip(loaded, live, strict=True):
                if not one.is_sparse and not one.is_complex():
                    tied = [t.data_ptr() == own.data_ptr() for t in live if not t.is_sparse]
                    assert [t is one for t in loaded if not t.is_sparse] == tied
            assert base.damage() is None

        check()
        tw.save(final, folder / "model.safetensors")
        base.prune()
        check()
        left = load_file(base.path).values() if base.path.exists() else ()
        assert not {*map(bits, left)} & {*map(bits, final.values())}
        base.restore([])
        (folder / "model.safetensors").unlink()
        check()


@pytest.mark.parametrize("on_host", [True, False])
@given(KINDS, st.integers(0, 10**6))
def test_one_changed_bit_is_never_taken_for_the_stored_tensor(on_host, kind, at):
    """Off the host, tensors are compared by sums. The CPU computes those as any device would."""
    tensor = made(*kind)
    with tempfile.TemporaryDirectory() as name, pytest.MonkeyPatch.context() as patch:
        patch.setattr(content_index, "_is_on_host", lambda tensor: on_host)
        patch.setattr(content_index, "_CHUNK", 2**15)
        base = BaseWeights(Path(name))
        base.add([tensor])
        assert isinstance(base.refer(tensor), Reference)
        other = changed(tensor, at % tensor.nbytes)
        assert base.refer(other) is other


def test_a_tensor_on_a_device_is_copied_to_the_host_only_once(monkeypatch):
    tensor, base = torch.randn(300, 300), BaseWeights(Path())
    copied, digest_of = [], content_index.digest_of
    monkeypatch.setattr(content_index, "_is_on_host", lambda tensor: False)
    monkeypatch.setattr(content_index, "digest_of", lambda t: copied.append(t) or digest_of(t))
    base.add([tensor])
    assert all(isinstance(base.refer(tensor.clone()), Reference) for _ in range(3))
    assert len(copied) == 1
    swapped = tensor.clone()
    swapped[200, :2] = tensor[200, :2].flip(0)
    assert base.refer(swapped) is swapped


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_device_tells_a_stored_tensor_from_one_with_a_changed_bit(device, dtype):
    tensor, base = made(dtype, (130, 257), 1), BaseWeights(Path())
    base.add([tensor.to(device)])
    for _ in range(2):
        assert isinstance(base.refer(tensor.to(device)), Reference)
        assert isinstance(base.refer(changed(tensor).to(device)), torch.Tensor)


def test_a_tensor_can_still_be_resized_after_it_was_stored_and_compared():
    base, tensor = BaseWeights(Path()), torch.randn(40)
    base.add([tensor])
    assert isinstance(base.refer(tensor), Reference)
    assert tensor.resize_(80).shape == (80,)


def test_zeros_of_either_sign_differ_and_nan_equals_itself():
    base, zeros, nan = BaseWeights(Path()), torch.zeros(40), torch.full([40], torch.nan)
    base.add([zeros, nan])
    zeros[-1] = -0.0
    assert base.refer(zeros) is zeros
    assert isinstance(base.refer(nan), Reference)


@given(st.integers(1, 9), st.integers(2, 4))
def test_each_ranks_rows_refer_to_the_whole_tensor(length, ranks):
    whole, each = torch.randn(length, 9000), -(-length // ranks)
    with tempfile.TemporaryDirectory() as name:
        base, path = BaseWeights(Path(name)), Path(name) / "rows.safetensors"
        base.add([whole])
        for start in range(0, length, each):
            rows = whole[start : start + each].clone()
            tensor_files.save(base.refer([rows], lambda t, s=start: t[s : s + each]), path)
            assert not load_file(path)
            assert torch.equal(tw.load(path)[0], rows)


@pytest.fixture
def referring():
    base, weight, path = BaseWeights(Path()), torch.randn(200, 200), Path("state.safetensors")
    base.add([weight])
    tensor_files.save(base.refer([weight, weight.clone()]), path)
    return path


def test_equal_tensors_that_were_not_tied_come_back_apart(referring):
    first, second = references.load(referring)
    first.zero_()
    assert second.any()
    assert references.load(referring)[0].any()


def test_a_damaged_base_never_gives_other_values(referring):
    tw.load(referring)
    flip_bit(Path("base.safetensors"))
    with pytest.raises(ValueError, match=r"state.safetensors leaves out.*missing or damaged"):
        tw.load(referring)


def test_a_newer_format_is_refused(referring):
    referring.write_bytes(referring.read_bytes().replace(rb"format\":2", rb"format\":3"))
    with pytest.raises(ValueError, match=r"has format 3.*Upgrade Thalweg"):
        tw.load(referring)
