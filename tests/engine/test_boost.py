import copy
from collections import Counter

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from support.jobs import (
    Block,
    assert_same_bits,
    fit,
    loader,
    loss,
    mlp,
    reference,
    residual_net,
    samples,
)
from torch import nn

import thalweg as tw
from thalweg import boost
from thalweg.boost import Boost, DimReduce, Freeze, Freezer


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (Boost("O0"), [False, False, False]),
        (Boost("o1"), [True, True, False]),
        (Boost("O2"), [True, True, True]),
        (Boost("O2", grad_freeze=False), [True, False, True]),
        (Boost(less_bn=True), [True, False, False]),
        (Boost("O2", dim_reduce=DimReduce(torch.eye(2))), [False, False, False]),
    ],
)
def test_levels_and_their_overrides(settings, expected):
    assert [*map(bool, (settings.less_bn, settings.grad_freeze, settings.adasum))] == expected


def test_switches_reach_the_recipe_or_say_what_they_need():
    recipe = tw.Recipe(steps=1, boost=Boost(grad_accumulation=4, loss_scale_group=["0"]))
    assert (recipe.accumulate, recipe.scaler, recipe.scaler_args) == (
        4,
        "group",
        {"groups": ("0",)},
    )
    for name in ("grad_accumulation", "dim_reduce", "loss_scale_group"):
        with pytest.raises(TypeError, match=f"{name} must be"):
            Boost(**{name: True})
    with pytest.raises(ValueError, match="cannot be combined with less_bn"):
        Boost(less_bn=True, dim_reduce=DimReduce(torch.eye(2)))
    with pytest.warns(UserWarning, match="Adasum needs 2, 4, 8"):
        tw.Engine(mlp, loss, tw.Recipe(steps=1, boost=Boost(adasum=True)))


def chain(count):
    return nn.Sequential(*(nn.Linear(6, 6) for _ in range(count)))


def test_blocks_open_at_a_weight_once_they_hold_three_tensors():
    layers = (
        nn.Conv1d(1, 1, 1),
        nn.BatchNorm1d(1),
        nn.Conv1d(1, 1, 1, bias=False),
        nn.BatchNorm1d(1),
    )
    freezer = Freezer(nn.Sequential(*layers, chain(3)), Freeze(plans=2))
    assert [len(block) for block in freezer.blocks] == [4, 3, 4, 2]


def test_the_continuous_order_repeats_a_stretch_of_plan_0_and_then_each_other_plan():
    order = Freezer(chain(20), Freeze(order="continuous")).order
    assert order[:60] == ([0] * 21 + list(range(1, 10))) * 2
    assert len(order) == 65536


def test_the_interval_order_spreads_the_plans_by_their_weights_and_its_seed():
    order = Freezer(chain(20)).order
    assert [plan > 0 for plan in order[:11]] == [c == "1" for c in "01001001000"]
    counts = Counter(order)
    expected = [0.7, *(0.3 * weight / 45 for weight in range(9, 0, -1))]
    assert [counts[plan] / 65536 for plan in range(10)] == pytest.approx(expected, abs=0.003)
    assert order == Freezer(chain(20)).order != Freezer(chain(20), seed=1).order
    assert set(Freezer(chain(2), Freeze(plans=1)).order) == {0}


def test_frozen_blocks_get_no_gradient_and_no_update():
    model, freeze = chain(6), Freeze(plans=3, p=0.3, order="continuous")
    engine = tw.Engine(model, loss, tw.Recipe(steps=4, boost=Boost(grad_freeze=freeze)))
    for resting in (0, 2, 4, 0):
        before = copy.deepcopy(model)
        engine.step(samples())
        expected = [index < resting for index in range(6)]
        assert [torch.equal(a.bias, b.bias) for a, b in zip(model, before, strict=True)] == expected
        assert [layer.weight.grad is None for layer in model] == expected
    assert all(parameter.requires_grad for parameter in model.parameters())


def test_a_layer_that_the_user_freezes_later_stays_frozen():
    model, freeze = chain(4), Freeze(plans=2, p=0, order="continuous")
    engine = tw.Engine(model, loss, tw.Recipe(steps=1, boost=Boost(grad_freeze=freeze)))
    model[0].requires_grad_(False)
    engine.step(samples())
    assert [layer.weight.requires_grad for layer in model] == [False, True, True, True]


def test_a_plan_that_leaves_only_unused_layers_freezes_none():
    freeze = Freeze(plans=2, p=0, order="continuous")
    engine = tw.Engine(
        chain(4), lambda m, b: loss(m[:2], b), tw.Recipe(steps=1, boost=Boost(grad_freeze=freeze))
    )
    assert not engine.step(samples()).skipped
    assert engine.model[0].weight.grad.any()


def test_too_few_blocks_are_reported():
    with pytest.warns(UserWarning, match="has 1 blocks, fewer than the 10 plans"):
        Freezer(mlp())


def norms_of(model):
    return [name for name, layer in model.named_modules() if isinstance(layer, nn.BatchNorm1d)]


class Untraceable(nn.Module):
    def __init__(self):
        super().__init__()
        self.block, self.head = Block(4), nn.Linear(4, 2)

    def forward(self, x):
        return self.head(self.block(x) if x.sum() > 0 else x)


class OwnNorm(nn.BatchNorm1d):
    pass


class Attending(Block):
    def __init__(self):
        super().__init__(4)
        self.first_norm = OwnNorm(4)
        self.first.gain = self.first.weight * 2  # as weight norm leaves it, which cannot be copied

    def forward(self, x):
        out = self.second_norm(self.second(self.first_norm(self.first(x))))
        return x + out * (out.mean() + out.amax())


class Nested(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


@pytest.mark.parametrize(
    ("model", "kept"),
    [
        (residual_net(), ["1", "2.second_norm", "3.second_norm"]),
        (Attending(), ["second_norm"]),
        (Nested(Block(4), Block(4), nn.Linear(4, 4)), ["0.second_norm", "1.second_norm"]),
    ],
)
def test_less_bn_keeps_the_last_norm_of_each_main_branch(model, kept):
    assert norms_of(boost.less_bn(model)) == norms_of(boost.less_bn(model)) == kept


def test_an_untraceable_model_is_searched_by_parts_and_its_head_can_be_named():
    with pytest.warns(UserWarning, match="takes 'head', which was defined last"):
        assert norms_of(boost.less_bn(Untraceable())) == ["block.second_norm"]
    named = boost.less_bn(Untraceable(), normalized_head="block.first")
    assert (hasattr(named.block.first, "scale"), type(named.head)) == (True, nn.Linear)


def test_the_normalised_head_follows_its_formula():
    model = residual_net()
    weight = model[-1].weight
    head, x = boost.less_bn(model)[-1], torch.randn(3, 8) * torch.tensor([[1], [1e-3], [0]])
    assert [(name, p.numel()) for name, p in head.named_parameters()] == [
        ("weight", 24),
        ("scale", 1),
    ]
    expected = F.linear(F.normalize(x, eps=0.01), F.normalize(weight, eps=0.01))
    torch.testing.assert_close(head(x), expected)


def test_a_model_without_residual_blocks_is_reported():
    with pytest.warns(UserWarning, match="no residual block"):
        boost.less_bn(mlp())


def test_a_less_bn_run_learns_skips_and_opens_into_the_plain_class():
    recipe = tw.Recipe(epochs=30, lr=0.05, boost=Boost("O1", grad_freeze=Freeze(plans=2)))
    run, again = (fit(residual_net, recipe=recipe) for _ in range(2))
    assert again.steps_trained == 0
    assert tw.evaluate(run.model, loss, loader())["accuracy"] > 0.8
    assert_same_bits(tw.Run.open(run.path, residual_net).model, run.model)


def one_step(wrap, name="sgd", **args):
    """Return each parameter's weight, gradient and move under a wrapped optimizer."""
    model = nn.ModuleDict(
        {
            "conv": nn.Conv2d(3, 4, 2),
            "grouped": nn.Conv2d(4, 4, 2, groups=2),
            "norm": nn.LayerNorm((2, 3)),
            "zero": nn.Linear(3, 2),
        }
    ).double()
    nn.init.zeros_(model["zero"].weight)
    before = {n: (p.data.clone(), torch.randn_like(p)) for n, p in model.named_parameters()}
    optimizer = wrap(tw.optim.create(name, model.parameters(), lr=0.5, **args), model)
    torch.optim.lr_scheduler.ConstantLR(optimizer, factor=1)
    for n, parameter in model.named_parameters():
        parameter.grad = before[n][1].clone()
    optimizer.step()
    assert copy.deepcopy(optimizer).param_groups[0]["weight_decay"] == args["weight_decay"]
    return {n: (w, g, (w - model.get_parameter(n).data) / 0.5) for n, (w, g) in before.items()}


def centred(tensor):
    return tensor - tensor.flatten(1).mean(1).view(-1, *[1] * (tensor.ndim - 1))


def test_centralisation_comes_after_coupled_decay():
    for name, (w, g, move) in one_step(boost.Centralized, weight_decay=0.1).items():
        plain = g + 0.1 * w
        expected = centred(plain) if name in ("conv.weight", "zero.weight") else plain
        torch.testing.assert_close(move, expected)


def test_centralisation_leaves_decoupled_decay_to_the_optimizer():
    w, g, move = one_step(boost.Centralized, "adamw", weight_decay=0.1, eps=0)["conv.weight"]
    torch.testing.assert_close(move, centred(g).sign() + 0.1 * w)


@pytest.mark.parametrize("clip", [False, True])
def test_the_lars_wrapper_follows_its_formula(clip):
    def wrap(optimizer, model):
        return boost.LarsWrapper(optimizer, model, boost.Lars(trust_coefficient=2, clip=clip))

    for name, (w, g, move) in one_step(wrap, weight_decay=0.1).items():
        ratio = 1
        if name in ("conv.weight", "grouped.weight"):
            ratio = 2 * w.norm() / (g.norm() + 0.1 * w.norm() + 1e-5)
            ratio = min(ratio / 0.5, 1) if clip else ratio
        passes = "bias" in name or name == "norm.weight"
        torch.testing.assert_close(move, g if passes else ratio * (g + 0.1 * w))


@pytest.mark.parametrize("wrapper", [boost.Centralized, boost.LarsWrapper])
def test_a_wrapper_works_under_torchs_own_scaler(wrapper):
    model, scaler = nn.Linear(1, 1), torch.amp.GradScaler("cpu")
    optimizer, before = (
        wrapper(tw.optim.create("sgd", model.parameters(), lr=1), model),
        model.bias.item(),
    )
    for x in (1.0, torch.inf):
        optimizer.zero_grad()
        scaler.scale(model(torch.tensor([x])).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    assert model.bias.item() == pytest.approx(before - 1)


def test_boosting_preserves_lars():
    settings = {"optimizer": "sgd", "lr": 1, "lars": True, "boost": Boost(less_bn=True)}
    engine = tw.Engine(residual_net, loss, tw.Recipe(steps=1, **settings))
    weight = engine.model[0].weight
    before = weight.data.clone()
    engine.step(samples())
    move = before - weight.data
    assert 0.0005 < move.norm() / before.norm() <= 0.001
    assert move.mean(1).abs().max() < 1e-7


REDUCE = reference("dim_reduce")


@pytest.mark.parametrize("through_engine", [False, True])
@pytest.mark.parametrize("case", REDUCE["cases"], ids=lambda case: case["id"])
def test_dim_reduce_matches_the_reference(case, through_engine):
    start, h = torch.tensor(REDUCE["initial_weights"]), torch.tensor(case["h"])
    model = nn.ParameterList([start[:2].clone(), start[2:].clone()])
    constants = {name: case[name] for name in ("rho", "gamma", "alpha", "sigma")}
    settings = DimReduce(torch.tensor(REDUCE["basis"]), **constants)

    def quadratic(model, batch):
        return (h * torch.cat([*model]) ** 2).sum() / 2

    def closure():
        model.zero_grad()
        (value := quadratic(model, None)).backward()
        return value

    optimizer = boost.DimReduceOptimizer(model, settings)
    recipe = tw.Recipe(steps=6, scaler="static", boost=Boost(dim_reduce=settings))
    engine = tw.Engine(model, quadratic, recipe)
    for expected in case["expected"]:
        engine.step(h) if through_engine else optimizer.step(closure)
        np.testing.assert_allclose(torch.cat([*model]).data, expected, atol=1e-5)


def test_dim_reduce_learns_within_the_directions_of_an_earlier_run():
    earlier = fit(recipe=tw.Recipe(epochs=6, lr=0.03))
    settings = DimReduce(earlier, n_components=4, alpha=0)
    run = fit(
        train=loader(batch_size=40), recipe=tw.Recipe(steps=15, boost=Boost(dim_reduce=settings))
    )
    assert run.summary["train/loss"] < run.history["train/loss"][0] / 2

    def flat(path):
        return torch.cat([tensor.flatten() for tensor in load_file(path).values()]).double()

    rows = torch.stack([flat(path) for path in earlier.snapshots.values()])
    basis = torch.linalg.svd(rows - rows.mean(0), full_matrices=False).Vh[:4]
    move = flat(run.snapshots[15]) - flat(run.snapshots[0])
    assert (move - move @ basis.T @ basis).norm() < 1e-4 * move.norm()


def test_the_line_search_sees_the_steps_own_dropout_and_leaves_its_buffers():
    model, masks = residual_net(), []
    model[-2].register_forward_hook(lambda layer, x, y: masks.append((y == 0) & (x[0] != 0)))
    basis = torch.eye(3, sum(p.numel() for p in model.parameters())) * 1e-4
    tw.Engine(model, loss, tw.Recipe(steps=1, boost=Boost(dim_reduce=DimReduce(basis)))).step(
        samples()
    )
    assert len(masks) > 1
    assert all(torch.equal(mask, masks[0]) for mask in masks)
    assert model[1].num_batches_tracked == 1


def test_snapshots_that_give_no_basis_are_refused():
    line = [mlp().state_dict()] * 5
    with pytest.raises(ValueError, match="n_components=32 needs at least 33 snapshots, got 5"):
        DimReduce(line)
    with pytest.raises(ValueError, match="span only 0 directions"):
        boost.DimReduceOptimizer(mlp(), DimReduce(line, n_components=2))
    with pytest.raises(ValueError, match="has 2 columns, but the model has 123"):
        boost.DimReduceOptimizer(mlp(), DimReduce(torch.eye(2)))
