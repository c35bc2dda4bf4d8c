"""Checkpoints that a model converts as it loads them, compared with its own `load_state_dict`."""

import gc
import tempfile
from pathlib import Path

import pytest
import torch
from support.jobs import assert_same_bits
from torch import nn

import thalweg as tw
from thalweg.weights.files import read_weights

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm.*:FutureWarning")


def assert_read_as_loaded(state, make, wrap=lambda state: state):
    expected, model = make(), make()
    expected.load_state_dict(state)
    torch.save(wrap(state), "w.pt")
    before = {name: (p, p.clone()) for name, p in model.state_dict(keep_vars=True).items()}
    for source in ("w.pt", wrap(state)):
        found = read_weights(source, model, "").parameters
        assert_same_bits(dict(found), {n: p.detach() for n, p in expected.named_parameters()})
    for name, tensor in model.state_dict(keep_vars=True).items():
        assert torch.equal(tensor, before[name][1])
        assert tensor is before[name][0]


def normed(norm=nn.utils.parametrizations.weight_norm, bias=True):
    return nn.Sequential(norm(nn.Linear(4, 4, bias)), norm(nn.Linear(4, 4, bias)))


@pytest.mark.parametrize("bias", [True, False])  # without one, no key matches as it is
@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: state,
        lambda state: {"generator": state},
        lambda state: {"model": state, "scale": torch.ones(1)},
    ],
)
def test_the_old_keys_of_weight_norm(bias, wrap):
    old = normed(nn.utils.weight_norm, bias).state_dict()
    assert_read_as_loaded(old, lambda: normed(bias=bias), wrap)


def test_a_compiled_layer_converts_its_keys_too():
    old, model = normed(nn.utils.weight_norm).state_dict(), normed()
    model[1] = compiled = torch.compile(model[1])
    found = read_weights(old, model, "").parameters
    assert torch.equal(found["1.parametrizations.weight.original1"], old["1.weight_v"])
    assert model[1] is compiled


def test_a_parameter_that_no_hook_supplies_is_still_an_error():
    old = normed(nn.utils.weight_norm).state_dict()
    with pytest.raises(ValueError, match=r"lacks the parameter '1\.bias'"):
        read_weights({k: v for k, v in old.items() if k != "1.bias"}, normed(), "")
    with pytest.raises(ValueError, match=r"has '2\.bias', which the model lacks"):
        read_weights(old | {"2.bias": torch.ones(4)}, normed(), "")


def test_an_average_does_not_stand_in_for_weights_that_do_not_fit():
    state = normed().state_dict()
    with pytest.raises(ValueError, match=r"has 'model\.extra'"):
        read_weights({"model": state | {"extra": torch.ones(1)}, "ema": state}, normed(), "")


class Fused(nn.Module):
    """Version 1 had two matrices, and kept the gain as its logarithm."""

    _version = 2

    def __init__(self):
        super().__init__()
        self.both = nn.Linear(100, 400, bias=False)
        self.gain = nn.Parameter(torch.rand(3))
        self.conversions = 0

    def _load_from_state_dict(self, state, prefix, metadata, *others):
        if prefix + "q" in state:
            halves = [state.pop(prefix + "q"), state.pop(prefix + "k")]
            state[prefix + "both.weight"] = torch.cat(halves)
            self.conversions += 1
        if metadata.get("version", 1) < 2:
            state[prefix + "gain"] = state[prefix + "gain"].exp()
        super()._load_from_state_dict(state, prefix, metadata, *others)


def unfused():
    return {"q": torch.randn(200, 100), "k": torch.randn(200, 100), "gain": torch.randn(3)}


@pytest.mark.parametrize("version", [1, 2])
def test_a_layer_may_compute_its_weights_by_the_version_that_was_saved(version):
    old = nn.Sequential(nn.ParameterDict(unfused())).state_dict()
    old._metadata["0"]["version"] = version
    assert_read_as_loaded(old, lambda: nn.Sequential(Fused()), lambda state: {"model": state})


def test_only_computed_weights_go_to_a_temporary_file(monkeypatch):
    Path("scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(Path("scratch").absolute()))
    old = nn.ModuleList([nn.ParameterDict(unfused()), nn.utils.weight_norm(nn.Linear(200, 200))])
    model = nn.ModuleList([Fused(), nn.utils.parametrizations.weight_norm(nn.Linear(200, 200))])
    torch.save(old.state_dict(), "w.pt")
    weights = read_weights("w.pt", model, "")
    assert [path.stat().st_size for path in Path("scratch").iterdir()] == [4 * 100 * 400]
    assert model[0].conversions == 0
    del weights
    gc.collect()
    assert not list(Path("scratch").iterdir())


class Renaming(nn.Linear):
    def load_state_dict(self, state, strict=True):
        super().load_state_dict({"weight": state["kernel"].T, "bias": state["b"]}, strict)


def test_an_override_of_load_state_dict():
    assert_read_as_loaded(
        {"kernel": torch.randn(3, 3), "b": torch.randn(3)}, lambda: Renaming(3, 3)
    )


def test_a_hook_may_let_a_parameter_be_missing():
    model = nn.Linear(3, 3)
    model.register_load_state_dict_post_hook(lambda _, keys: keys.missing_keys.clear())
    expected = {"weight": torch.ones(3, 3), "bias": model.bias.detach().clone()}
    found = read_weights({"weight": torch.ones(3, 3)}, model, "").parameters
    nn.init.zeros_(model.bias)
    assert_same_bits(dict(found), expected)


def test_a_parameter_that_is_saved_under_another_name_is_missed_too():
    def rename(module, state, prefix, metadata):
        state["b"] = state.pop("bias")

    model = nn.Linear(3, 3)
    model.register_state_dict_post_hook(rename)
    with pytest.raises(ValueError, match="lacks the parameter 'bias'"):
        read_weights({"weight": torch.ones(3, 3)}, model, "")


def test_a_path_of_old_checkpoints_has_their_losses():
    def loss(model, batch):
        return nn.functional.mse_loss(model(batch[0]), batch[1])

    x, y = torch.randn(8, 4), torch.randn(8, 4)
    olds, model = [normed(nn.utils.weight_norm) for _ in range(3)], normed()
    for step, old in enumerate(olds):
        torch.save(old.state_dict(), f"step-{step}.pt")
    plane = tw.landscape(model, loss, [(x, y)], along=".", size=3, progress=False)
    expected = [loss(old, (x, y)).item() for old in olds]
    assert list(plane.path_loss) == pytest.approx(expected, rel=1e-4)
