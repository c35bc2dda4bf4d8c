import copy
import math

import pytest
import torch
from support.jobs import assert_same_bits, digit_net, digits, fit, loss, reference
from torch import nn

import thalweg as tw

REFERENCE = reference("optimizers")


def double(values):
    return torch.tensor(values, dtype=torch.float64)


NAMES = [
    "adabelief",
    "adafactor",
    "adagrad",
    "adam",
    "adamw",
    "dpsgd",
    "fromage",
    "lamb",
    "lars",
    "noisy_sgd",
    "radam",
    "rmsprop",
    "sgd",
    "sm3",
    "yogi",
]
REQUIRED = {"dpsgd": {"l2_norm_clip": 1.0, "noise_multiplier": 0.1}}


def create(name, params, lr=0.1, **args):
    return tw.optim.create(name, params, lr=lr, **REQUIRED.get(name, {}) | args)


def step(optimizer, grads, *, stacked=False):
    if hasattr(optimizer, "accumulate"):
        optimizer.accumulate({p: grad if stacked else grad[None] for p, grad in grads.items()})
    else:
        for parameter, grad in grads.items():
            parameter.grad = grad.clone()
    optimizer.step()
    assert all(p.grad is None or torch.equal(p.grad, grad) for p, grad in grads.items())


@pytest.mark.parametrize("case", REFERENCE["cases"], ids=lambda case: case["id"])
def test_the_trajectory_equals_optaxs(case):
    problem, settings = REFERENCE["problems"][case["problem"]], case["hyperparameters"]
    args = {
        name.replace("weight_decay_rate", "weight_decay"): settings[name]
        for name in case["overrides"]
        if name not in ("b1", "b2")
    }
    if {"b1", "b2"} & set(case["overrides"]):
        args["betas"] = (settings["b1"], settings["b2"])
    rates = double(settings["learning_rate"]).expand(len(problem["grads"])).tolist()
    params = {name: nn.Parameter(double(values)) for name, values in problem["params"].items()}
    optimizer = tw.optim.create(case["optimizer"].upper(), params.values(), lr=rates[0], **args)

    for rate, grads, expected in zip(rates, problem["grads"], case["expected"], strict=True):
        optimizer.param_groups[0]["lr"] = rate
        step(optimizer, {p: double(grads[name]) for name, p in params.items()}, stacked=True)
        for name, p in params.items():
            torch.testing.assert_close(p.data, double(expected[name]), rtol=0, atol=case["atol"])


def weights():
    torch.manual_seed(1)
    return [nn.Parameter(torch.randn(shape)) for shape in [(130, 129), (3,), (), (2, 3, 4), (0, 2)]]


def train(optimizer, params, steps):
    for t in steps:
        step(optimizer, {p: torch.cos(p.data * (t + 1)) for p in params})


@pytest.mark.parametrize("name", NAMES)
class TestEveryOptimizer:
    def test_groups_have_their_own_rate_under_a_torch_scheduler(self, name):
        params, before = weights(), weights()
        optimizer = create(name, [{"params": params[:2]}, {"params": params[2:], "lr": 0.5}])
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, [lambda t: 0, lambda t: 1])
        train(optimizer, params, range(2))
        scheduler.step()
        moved = [not torch.equal(*pair) for pair in zip(params, before, strict=True)]
        assert moved == [False, False, True, True, False]

    def test_the_state_dict_resumes_it_bit_for_bit(self, name):
        params = weights()
        optimizer = create(name, params, weight_decay=0.01)
        train(optimizer, params, range(4))
        twins, state = copy.deepcopy((params, optimizer.state_dict()))
        resumed = create(name, twins, weight_decay=0.01)
        resumed.load_state_dict(state)
        for pair in (optimizer, params), (resumed, twins):
            train(*pair, range(4, 8))
        assert_same_bits(twins, params)

    def test_zero_and_missing_gradients_do_no_harm(self, name):
        params = weights()
        optimizer = create(name, params)
        step(optimizer, {p: torch.zeros_like(p) for p in params[:-2]})
        assert torch.equal(params[-2], weights()[-2])
        train(optimizer, params, range(2))
        assert tw.amp.all_finite(params)

    def test_a_sparse_gradient_counts_as_its_dense_form(self, name):
        dense, sparse = weights()[0], weights()[0]
        for weight, grad in (dense, dense.data.relu()), (sparse, sparse.data.relu().to_sparse()):
            optimizer = create(name, [weight])
            if name == "dpsgd":  # which reads no `.grad`
                optimizer.accumulate({weight: grad.to_dense()[None]})
            weight.grad = grad
            optimizer.step()
        assert torch.equal(dense, sparse)

    def test_it_lowers_the_loss_on_digits_through_fit(self, name):
        rate = {"lars": 10.0, "sgd": 0.3, "noisy_sgd": 0.3, "dpsgd": 1.0, "adagrad": 0.3}
        recipe = tw.Recipe(
            epochs=2, optimizer=name, lr=rate.get(name, 0.05), optimizer_args=REQUIRED.get(name)
        )
        run = fit(digit_net, train=digits(), recipe=recipe, snapshots=0)
        assert tw.evaluate(run.model, loss, digits())["loss"] < 0.6 * math.log(10)


@pytest.mark.parametrize("name", sorted({*NAMES} - {"adamw", "lamb", "adafactor", "dpsgd"}))
def test_coupled_decay_is_added_to_the_gradient(name):
    own, by_hand = weights(), weights()
    decaying, plain = create(name, own, weight_decay=0.3), create(name, by_hand)
    for _ in range(3):
        step(decaying, {p: torch.ones_like(p) for p in own})
        step(plain, {p: 1 + 0.3 * p.data for p in by_hand})
    torch.testing.assert_close(own, by_hand, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("name", "args", "deviations"),
    [
        ("noisy_sgd", {"eta": 4.0, "gamma": 2.0}, [2, 1]),
        ("dpsgd", {"l2_norm_clip": 3.0, "noise_multiplier": 2.0}, [6 / 4, 6 / 4]),
    ],
)
def test_noise_has_the_stated_size_and_follows_from_the_seed(name, args, deviations):
    def moves(seed):
        params = [nn.Parameter(torch.zeros(20_000)) for _ in range(2)]
        optimizer = create(name, [{"params": p} for p in params], lr=1, seed=seed, **args)
        for _ in deviations:
            zeros = torch.zeros(4, 20_000) if name == "dpsgd" else torch.zeros(20_000)
            step(optimizer, dict.fromkeys(params, zeros), stacked=True)
            yield from (p.data.clone() for p in params)
            for p in params:
                p.data.zero_()

    first, again, other = (torch.stack(list(moves(seed))) for seed in (0, 0, 1))
    assert first.std(1)[::2].tolist() == pytest.approx(deviations, rel=0.02)
    assert torch.equal(first, again)
    assert (torch.cat([first, other]).corrcoef() - torch.eye(8)).abs().max() < 0.05


def test_adagrad_without_any_floor_leaves_a_zero_gradient_alone():
    weight = nn.Parameter(torch.ones(2))
    optimizer = create("adagrad", [weight], initial_accumulator_value=0, eps=0)
    step(optimizer, {weight: torch.tensor([0.0, 5.0])})
    assert weight.tolist() == pytest.approx([1, 0.9])


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("lion", {}, "Unknown optimizer 'lion'"),
        ("rmsprop", {"alpha": 0.9}, "Unknown argument of rmsprop 'alpha'"),
        ("rmsprop", {"decay": 1}, "decay must be at least 0 and below 1"),
        ("sgd", {"nesterov": True}, "without momentum"),
        ("radam", {"threshold": 3}, "at least 4"),
        ("dpsgd", {"l2_norm_clip": 1}, "dpsgd needs noise_multiplier"),
    ],
)
def test_a_bad_name_or_argument_is_refused(name, args, message):
    with pytest.raises(ValueError, match=message):
        tw.optim.create(name, weights(), lr=0.1, **args)


@pytest.mark.parametrize("name", ["sgd", "adam", "adamw"])
def test_torchs_fused_kernels_are_used(name):
    assert tw.optim.create(name, nn.Linear(2, 2).parameters(), lr=1).defaults["fused"]


def test_a_parameter_may_get_its_first_gradient_late():
    early, late = nn.Parameter(torch.zeros(1)), nn.Parameter(torch.zeros(1))
    optimizer = tw.optim.create("sgd", [early, late], lr=1, momentum=0.5)
    for parameter in (early, late):
        parameter.grad = torch.ones(1)
        optimizer.step()
    assert (early.item(), late.item()) == (-2.5, -1)


class Misleading(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(4, 3)
        self.norm_projection = nn.Linear(3, 3)
        self.scale = nn.LayerNorm((2, 3))
        self.head = nn.Linear(3, 4, bias=False)
        self.head.weight = self.table.weight
        self.positions = nn.Parameter(torch.ones(2, 3))


@pytest.mark.parametrize(
    ("settings", "decayed"),
    [
        ({}, {"norm_projection.weight", "positions"}),
        ({"no_decay": ["pos*"]}, {"norm_projection.weight"}),
        ({"decay_groups": False}, {name for name, _ in Misleading().named_parameters()}),
    ],
)
def test_decay_goes_by_type_and_rank(settings, decayed):
    model = Misleading()
    for parameter in model.parameters():
        nn.init.ones_(parameter)
    recipe = tw.Recipe(steps=1, lr=1, weight_decay=0.5, **settings)
    tw.Engine(model, lambda m, b: 0 * sum(p.sum() for p in m.parameters()), recipe).step(
        torch.ones(1)
    )
    after = {name: p.mean().item() for name, p in model.named_parameters()}
    assert after == {name: 0.5 if name in decayed else 1 for name in after}


def test_the_name_lbfgs_is_torchs_class():
    runs = [fit(recipe=tw.Recipe(steps=2, optimizer=own)) for own in ("LBFGS", torch.optim.LBFGS)]
    assert_same_bits(runs[0].model, runs[1].model)
