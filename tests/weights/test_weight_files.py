import copy
import json
import random
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from support.jobs import assert_same_bits, fit, mlp, noisy_net
from torch import nn

import thalweg as tw
from thalweg.weights.files import read_weights
from thalweg.weights.series import find_checkpoints

SAVERS = {
    "w.pt": torch.save,
    "w.safetensors": lambda state, path: save_file({k: v.clone() for k, v in state.items()}, path),
    "own.safetensors": tw.save,
    "old.pt": lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
}


def read(source, model):
    weights = read_weights(source, model, "the state")
    return dict(weights.parameters | weights.buffers)


def prefixed(prefix, state):
    return {prefix + name: value for name, value in state.items()}


@pytest.mark.parametrize("name", SAVERS)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_every_format_and_dtype_gives_the_saved_bits(name, dtype):
    def network():
        return nn.Sequential(noisy_net(), nn.Linear(300, 200))  # large enough to stay mapped

    state = network().to(dtype).state_dict()
    SAVERS[name](state, name)
    assert_same_bits(read(name, network()), dict(state))


def test_views_of_one_storage_are_read_as_they_were():
    flat = torch.randn(50_000)
    state = {"weight": flat[7:40_007].view(200, 200).T, "bias": flat[-400::2]}
    torch.save(state, "views.pt")
    found = read("views.pt", nn.Linear(200, 200))
    assert_same_bits(found, state)
    found["weight"].zero_()
    assert_same_bits(read("views.pt", nn.Linear(200, 200)), state)


def test_arrays_will_do():
    state = mlp().state_dict()
    arrays = {name: tensor.numpy() for name, tensor in state.items()}
    for source in (arrays, tw.save({"model": arrays}, "arrays.safetensors")):
        assert_same_bits(read(source, mlp()), dict(state))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: prefixed("module.", state),
        lambda state: prefixed("module._orig_mod.", state),
        lambda state: {k.replace(".", "._checkpoint_wrapped_module."): v for k, v in state.items()},
        lambda state: {
            "model_state_dict": state,
            "optimizer": {"state": {0: {"m": torch.ones(1)}}},
        },
        lambda state: {"ema": noisy_net().state_dict(), "model": state, "epoch": 3},
        lambda state: {"state_dict": prefixed("backbone.", state) | {"loss.weight": torch.ones(3)}},
    ],
)
def test_the_model_is_found_inside_wrappers(wrap):
    state = dict(noisy_net().state_dict())
    torch.save(wrap(state), "w.pt")
    tw.save(wrap(state), "w.safetensors")
    for source in (wrap(state), "w.pt", "w.safetensors"):
        assert_same_bits(read(source, noisy_net()), state)


def test_the_wrapper_may_be_the_models():
    state = mlp().state_dict()
    assert_same_bits(read(state, nn.ModuleDict({"body": mlp()})), prefixed("body.", state))


def test_two_models_that_fit_alike_are_not_guessed_between():
    state = prefixed("student.", mlp().state_dict()) | prefixed("teacher.", mlp().state_dict())
    with pytest.raises(ValueError, match=r"both 'student\.' and 'teacher\.'"):
        read(state, mlp())


@pytest.mark.parametrize("kept", ["0.weight", "1.weight"])
def test_either_name_of_a_tied_weight_will_do(kept):
    model = nn.Sequential(nn.Embedding(4, 2), nn.Linear(2, 4, bias=False))
    model[1].weight = model[0].weight
    assert_same_bits(read({kept: torch.ones(4, 2)}, model), {"0.weight": torch.ones(4, 2)})


@pytest.mark.parametrize("name", ["w.pt", "w.safetensors"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"2.bias": torch.ones(5)}, r"has 'module.2.bias' with shape \(5,\).* shape \(3,\)"),
        ({"4.bias": torch.ones(3)}, "has 'module.4.bias', which the model lacks"),
        ({"2.bias": None}, "lacks the parameter '2.bias'"),
        ({"2.bias": torch.ones(3, dtype=torch.int8)}, "has 'module.2.bias' in torch.int8"),
    ],
)
def test_a_mismatch_names_the_file_and_the_key(name, change, message):
    state = {k: v for k, v in (mlp().state_dict() | change).items() if v is not None}
    SAVERS[name](prefixed("module.", state), name)
    with pytest.raises(ValueError, match=f"{name} {message}"):
        read(name, mlp())


class Payload:
    def __reduce__(self):
        return open, ("ran", "w")


@pytest.mark.parametrize("name", ["w.pt", "old.pt"])
@pytest.mark.parametrize("content", [mlp, Payload, lambda: {"0.weight": Payload()}])
def test_a_pickled_object_is_refused_with_the_way_out(name, content):
    SAVERS[name](content(), name)
    with pytest.raises(ValueError, match=r"is not a plain state dict.*model\.state_dict\(\)"):
        read(name, mlp())
    assert not Path("ran").exists()


@pytest.mark.parametrize("name", SAVERS)
@pytest.mark.parametrize("share", [0, 0.3, 0.98])
def test_a_file_that_was_cut_short_is_named(name, share):
    SAVERS[name](mlp().state_dict(), name)
    content = Path(name).read_bytes()
    Path(name).write_bytes(content[: int(share * len(content))])
    with pytest.raises(ValueError, match=f"{name} .*damaged"):
        read(name, mlp())


def test_a_file_that_is_replaced_meanwhile_is_not_mixed_with_the_old_one():
    torch.save(mlp().state_dict(), "w.pt")
    weights = read_weights("w.pt", mlp(), "")
    torch.save({"state_dict": mlp().state_dict(), "epoch": "x" * 100}, "w.pt")
    with pytest.raises(ValueError, match=r"w\.pt has changed"):
        weights.parameters["0.weight"]


@pytest.mark.parametrize(
    ("shard", "message"), [("lost.safetensors", "which is missing"), ("../w.pt", "beside it")]
)
def test_an_index_must_list_shards_beside_it(shard, message):
    Path("model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": shard}}))
    with pytest.raises((FileNotFoundError, ValueError), match=message):
        read(".", mlp())


def resident():
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="needs Linux")
@pytest.mark.parametrize("suffix", ["pt", "safetensors"])
def test_open_checkpoints_take_no_memory_even_after_they_were_read(suffix):
    model = nn.Sequential(nn.Linear(1000, 1000), nn.BatchNorm1d(1000))  # 4 MB
    for step in range(24):
        SAVERS[f"w.{suffix}"](model.state_dict(), f"{step}.{suffix}")
    before = resident()
    opened = [read_weights(path, model, "") for path in find_checkpoints(".").values()]
    assert len({float(weights.parameters["0.weight"].sum()) for weights in opened}) == 1
    assert resident() - before < 4 * 4e6


def touch(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()


@given(
    st.sets(st.integers(0, 10**7), min_size=1, max_size=6),
    st.sampled_from(["{}.pt", "resnet50_{:04}.pth", "epoch=1-step={}-loss={:.2f}.ckpt"]),
)
def test_checkpoints_come_in_the_order_of_their_steps(steps, form):
    with tempfile.TemporaryDirectory() as folder:
        paths = {step: Path(folder, form.format(step, random.random())) for step in sorted(steps)}
        touch(*paths.values(), Path(folder, "notes-1.txt"))
        for source in (folder, f"{folder}/*"):
            assert list(find_checkpoints(source).items()) == list(paths.items())


@pytest.mark.parametrize(
    ("names", "keys"),
    [
        (["epoch=2-val=0.9.ckpt", "epoch=10-val=0.1.ckpt"], [2, 10]),
        (["e2_b900.pt", "e10_b5.pt", "e10_b40.pt"], [0, 1, 2]),
        (["a.pt", "b.pt"], [0, 1]),
    ],
)
def test_without_steps_the_order_is_natural(names, keys):
    touch(*names)
    assert list(find_checkpoints(".").items()) == list(zip(keys, map(Path, names), strict=True))


@pytest.mark.parametrize(
    ("placed", "other"),
    [("step=2.ckpt", "last.ckpt"), ("step=2.ckpt", "last-v1.ckpt"), ("b4_2.pt", "b4_best.pt")],
)
def test_a_checkpoint_without_a_place_is_left_out_with_a_notice(capsys, placed, other):
    touch(*(f"logs/checkpoints/{name}" for name in (placed, other, "best/model.safetensors")))
    assert list(find_checkpoints("logs")) == [2]
    assert f"Left out {other}" in capsys.readouterr().err


def test_two_runs_are_not_mixed():
    touch("a/step-1.pt", "a/step-2.pt", "b/step-2.pt")
    with pytest.raises(ValueError, match=r"a.step-2\.pt and b.step-2\.pt both have the number 2"):
        find_checkpoints("*/*.pt")
    with pytest.raises(FileNotFoundError, match=r"no checkpoints at \*\.ckpt"):
        find_checkpoints("*.ckpt")


def test_a_runs_folder_gives_its_snapshots():
    run = fit()
    assert find_checkpoints(run.path) == run.snapshots
    last = read(run.snapshots[10], copy.deepcopy(run.model))
    assert_same_bits(last, dict(run.model.state_dict()))
