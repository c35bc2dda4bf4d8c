import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.jobs import assert_same_bits, reference
from torch import nn

import thalweg as tw
from thalweg.core.norms import global_norm
from thalweg.engine.clipping import clip_on_device

REFERENCE = reference("clipping")


def double(values):
    return torch.tensor(values, dtype=torch.float64)


def alone(grads, clip):
    parameters = {name: torch.zeros_like(grad) for name, grad in grads.items()}
    for name, parameter in parameters.items():
        parameter.grad = grads[name].clone()
    clip(parameters.values())
    return {name: parameter.grad for name, parameter in parameters.items()}


def after_unscaling(grads, clip):
    model = nn.ParameterDict({name: torch.zeros_like(grad) for name, grad in grads.items()})
    recipe = tw.Recipe(steps=1, optimizer="sgd", lr=1, clip=clip, scaler="static")
    tw.Engine(model, lambda m, b: -sum((m[name] * b[name]).sum() for name in b), recipe).step(grads)
    return {name: parameter.data for name, parameter in model.items()}


@pytest.mark.parametrize("route", [alone, after_unscaling])
@pytest.mark.parametrize("case", REFERENCE["cases"], ids=lambda case: case["id"])
def test_clipping_matches_the_reference(case, route):
    grads = {name: double(values) for name, values in REFERENCE["grads"].items()}
    expected = {name: double(values) for name, values in case["expected"].items()}
    clipped = route(grads, tw.Clip(case["limit"], by=case["kind"]))
    torch.testing.assert_close(clipped, expected, rtol=case["rtol"], atol=case["atol"])


@pytest.mark.parametrize(
    ("by", "entry"), [("global_norm", 0.5), ("tensor_norm", 0.5), ("value", 1)]
)
def test_entries_whose_squares_overflow_are_clipped_too(by, entry):
    clipped = alone({"huge": torch.full((4,), 1e30)}, tw.Clip(1, by=by))
    assert clipped["huge"].tolist() == pytest.approx([entry] * 4)


def test_clamping_does_not_hide_an_overflow():
    model, recipe = nn.Linear(1, 1), tw.Recipe(steps=1, clip=tw.Clip(1, by="value"))
    engine = tw.Engine(model, lambda m, b: (m.bias - m.bias.data).sqrt().sum(), recipe)
    assert engine.step(torch.ones(1)).skipped


@given(
    seed=st.integers(0, 999),
    limit=st.floats(1e-3, 30),
    by=st.sampled_from(["global_norm", "tensor_norm", "value"]),
    dtype=st.sampled_from([torch.float32, torch.float64, torch.bfloat16]),
    halted=st.booleans(),
)
def test_clipping_on_the_device_has_the_hosts_bits_or_changes_nothing(
    seed, limit, by, dtype, halted
):
    torch.manual_seed(seed)
    weights = [torch.zeros(size, dtype=dtype) for size in (1, 7, 90)]
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    if halted:
        weights[1].grad[:2] = torch.tensor([torch.nan, torch.inf])
    grads, clip = [weight.grad.clone() for weight in weights], tw.Clip(limit, by=by)
    if not halted:
        clip(weights)
    clip_on_device(clip, grads, global_norm(grads), unless=torch.tensor(float(halted)))
    assert_same_bits(grads, [weight.grad for weight in weights])
