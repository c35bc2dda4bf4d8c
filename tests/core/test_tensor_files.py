from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from safetensors import safe_open

import thalweg as tw

PATH = Path("state.safetensors")
SHAPES = arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=3)
ARRAYS = arrays.arrays(arrays.scalar_dtypes() | arrays.unicode_string_dtypes(), SHAPES)
TENSORS = st.builds(
    lambda shape, dtype: (9 * torch.rand(shape)).to(dtype).transpose(0, -1),
    SHAPES,
    st.sampled_from([torch.bfloat16, torch.float64, torch.int32, torch.bool, torch.complex128]),
)
KEYS = st.text() | st.integers() | st.tuples(st.integers(), st.text())
LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary()
STATES = st.recursive(
    LEAVES
    | st.complex_numbers()
    | st.frozensets(st.integers(0, 3))
    | ARRAYS
    | TENSORS
    | st.floats(width=32).map(np.float32),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(KEYS, inner),
    max_leaves=12,
)


def spelled(value):
    if isinstance(value, dict):
        return type(value), [(key, spelled(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [spelled(item) for item in value]
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        return type(value), value.dtype, value.shape, repr(value.tolist())
    return repr(sorted(value) if isinstance(value, frozenset) else value)


@pytest.mark.slow
@settings(max_examples=120, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(STATES)
def test_any_state_comes_back_with_its_types(state):
    tw.save(state, PATH)
    assert spelled(tw.load(PATH)) == spelled(state)


def test_shared_memory_and_clashing_paths_are_kept_apart():
    base = torch.arange(6.0)
    state = {"a/b": base, "a": {"b": base[2:]}, "__metadata__": base, "tensor": "a/b"}
    tw.save(state, PATH)
    assert spelled(tw.load(PATH)) == spelled(state)


def test_a_negated_view_keeps_its_sign():
    imaginary = torch.tensor(1 + 2j).conj().imag
    assert tw.load(tw.save([imaginary], PATH)) == [-2]


def test_what_would_need_pickle_is_named_and_the_old_file_stays():
    tw.save([1], PATH)
    with pytest.raises(TypeError, match="model/extra, a object"):
        tw.save({"model": {"extra": object()}}, PATH)
    assert tw.load(PATH) == [1]


def test_the_file_is_as_readable_as_any_other():
    Path("other").touch()
    tw.save({}, PATH)
    assert PATH.stat().st_mode == Path("other").stat().st_mode


def test_tied_tensors_come_back_tied_and_sparse_ones_sparse():
    weight = torch.eye(2)
    state = OrderedDict(first=weight, second=weight.detach(), sparse=weight.to_sparse(), tags={1})
    loaded = tw.load(tw.save(state, PATH))
    assert loaded["first"] is loaded["second"]
    assert (type(loaded), loaded["sparse"].is_sparse, loaded["tags"]) == (OrderedDict, True, {1})
    assert torch.equal(loaded["sparse"].to_dense(), weight)


def test_loading_places_tensors_and_owns_its_memory():
    tw.save({"moments": [torch.ones(3)], "array": np.ones(2)}, PATH)
    loaded, placed = tw.load(PATH), tw.load(PATH, device="meta")
    PATH.write_bytes(bytes(PATH.stat().st_size))
    assert (loaded["moments"][0].tolist(), placed["moments"][0].is_meta) == ([1, 1, 1], True)
    with pytest.raises(ValueError, match=r"state\.safetensors is damaged"):
        tw.load(PATH)


def test_the_metadata_names_the_framework_and_equal_states_have_equal_bytes():
    state = {"format": "pt", "weight": torch.ones(2)}
    assert len({tw.save(state, PATH).read_bytes() for _ in range(40)}) == 1
    with safe_open(PATH, "pt") as file:
        assert file.metadata()["format"] == "pt"
