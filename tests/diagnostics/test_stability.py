import copy
import gc
import math
import random
import weakref
from dataclasses import asdict
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import real_jobs
from support.jobs import (
    Stop,
    assert_same_bits,
    fit,
    loss,
    mlp,
    noisy_net,
    only_run,
    samples,
    stop_at,
)
from support.ranks import on_ranks
from torch import nn, optim

import thalweg as tw
from thalweg.curvature import NoCurvatureError, Stability, stability, stability_probe
from thalweg.diagnostics.curvature.critical_rate import critical_rate

X, Y = samples(24)
BATCHES = [(X[:5], Y[:5]), (X[5:], Y[5:])]  # unequal, so a mean of means would be wrong
DOUBLE = [(x.double(), y) for x, y in BATCHES]
ONE = [torch.zeros(1)]
COLUMNS = ["critical_rate", "critical_sharpness", "preconditioned_sharpness", "edge", "noise_scale"]


def bowl():
    return nn.ParameterList([torch.ones((), dtype=torch.float64) for _ in range(2)])


def quadratic(model, batch):
    return (model[0] ** 2 + 10 * model[1] ** 2) / 2


def whole_loss(model):
    return F.cross_entropy(model(X.to(model[0].weight)), Y)


def descend(model, optimizer, steps, objective=whole_loss):
    for _ in range(steps):
        optimizer.zero_grad()
        objective(model).backward()
        optimizer.step()


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def assert_is_critical(rate, model, direction):
    """The loss is lower all the way to just before this rate, and higher just after it."""

    def loss_at(share):
        moved = copy.deepcopy(model)
        weights = flat(model.parameters()) + share * rate * direction
        nn.utils.vector_to_parameters(weights, moved.parameters())
        return whole_loss(moved).item()

    assert max(map(loss_at, (0.1, 0.5, 0.98))) < loss_at(0) < loss_at(1.02)


def test_the_critical_sharpness_of_a_gradient_step_on_a_quadratic():
    found = stability(bowl(), quadratic, ONE)

    assert found.critical_sharpness == pytest.approx(1001 / 101, rel=1e-9)
    assert found.critical_rate == pytest.approx(202 / 1001, rel=1e-9)
    assert found.preconditioned_sharpness == pytest.approx(10)
    assert np.isnan([found.lr, found.edge, found.noise_scale]).all()
    assert (found.samples, found.note) == (1, "")


@pytest.mark.parametrize("root", [1e-5, 0.3, 1, 70, 1e5])
def test_the_search_finds_where_a_loss_stops_being_finite_within_its_budget(root):
    tried = []

    def rise(rate):
        tried.append(rate)
        return -rate if rate < root else math.nan

    assert critical_rate(rise, -1, 1) == pytest.approx(root, rel=0.02)
    assert len(tried) <= 20


def test_the_measures_of_a_loss_whose_squares_underflow():
    model, batches = mlp(), [(x, torch.zeros_like(y)) for x, y in BATCHES]
    expected = stability(model, loss, batches)

    found = stability(model, lambda m, batch: 1e-24 * loss(m, batch)["loss"], batches)

    assert 1e-24 * found.critical_rate == pytest.approx(expected.critical_rate, rel=0.02)
    assert found.noise_scale == pytest.approx(expected.noise_scale, rel=1e-3)


def test_a_loss_that_never_rises_and_an_update_that_points_uphill():
    falling = stability(bowl(), lambda model, batch: model[0] + model[1], ONE)
    model = bowl()
    climbing = optim.SGD(model.parameters(), 0.1, maximize=True)
    uphill = stability(model, quadratic, ONE, optimizer=climbing)
    level = stability(model, lambda model, batch: 0 * model[0], ONE)

    assert (falling.critical_rate, falling.critical_sharpness) == (math.inf, 0)
    assert (uphill.critical_rate, uphill.critical_sharpness) == (0, math.inf)
    assert level.critical_rate == math.inf


def other_package(package, name):
    return lambda params, lr: getattr(pytest.importorskip(package), name)(params, lr=lr)


OPTIMIZERS = {
    "momentum": partial(optim.SGD, momentum=0.9),
    "adamw": partial(optim.AdamW, weight_decay=0.3),
    "fused": partial(optim.Adam, fused=True),
    "rmsprop": optim.RMSprop,
    "lamb": partial(tw.optim.create, "lamb"),
    "prodigy": other_package("pytorch_optimizer", "Prodigy"),
    "schedule-free": other_package("schedulefree", "AdamWScheduleFree"),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_critical_rate_is_along_the_update_that_the_optimizer_then_makes(name):
    def after_three_steps():
        torch.manual_seed(0)
        model = mlp().double()
        optimizer = OPTIMIZERS[name](model.parameters(), lr=0.01)
        getattr(optimizer, "train", int)()
        descend(model, optimizer, 3)
        return model, optimizer

    (model, optimizer), (unmeasured, its_optimizer) = after_three_steps(), after_three_steps()
    found, before = stability(model, loss, DOUBLE, optimizer=optimizer), copy.deepcopy(model)
    descend(model, optimizer, 1)
    descend(unmeasured, its_optimizer, 1)

    direction = (flat(model.parameters()) - flat(before.parameters())) / 0.01
    assert_is_critical(found.critical_rate, before, direction)
    assert_same_bits(model, unmeasured)
    is_known = name in ("momentum", "adamw", "fused")
    assert np.isfinite([found.edge, found.preconditioned_sharpness]).tolist() == [is_known] * 2
    assert (found.lr, found.note) == (0.01, "")


@pytest.mark.parametrize("lr", [0, 1e-12, 1e-6, 100])
def test_the_critical_rate_does_not_depend_on_the_present_rate(lr):
    model = mlp()
    groups = [{"params": model[0].parameters()}, {"params": model[2].parameters(), "lr": 3}]
    optimizer = optim.Adam(groups, lr=1)
    expected = stability(model, loss, BATCHES, optimizer=optimizer)
    optim.lr_scheduler.LambdaLR(optimizer, lambda _: lr)

    found = stability(model, loss, BATCHES, optimizer=optimizer)

    assert found.critical_rate == pytest.approx(expected.critical_rate, rel=0.01)
    assert found.preconditioned_sharpness == pytest.approx(expected.preconditioned_sharpness, 1e-3)
    assert found.edge == (pytest.approx(38 / lr) if lr else math.inf)
    assert not optimizer.state


@pytest.mark.parametrize("amsgrad", [False, True])
def test_the_preconditioned_sharpness_is_that_of_the_dense_matrix(amsgrad):
    model = mlp().double()
    groups = [{"params": model[0].parameters()}, {"params": [model[2].weight], "lr": 0.03}]
    optimizer = optim.AdamW(groups, lr=0.01, betas=(0.8, 0.6), eps=1e-3, amsgrad=amsgrad)
    descend(model, optimizer, 5)
    named = dict(model.named_parameters())

    def of(vector):
        pieces = vector.split([p.numel() for p in named.values()])
        weights = {n: t.view_as(p) for (n, p), t in zip(named.items(), pieces, strict=True)}
        return F.cross_entropy(torch.func.functional_call(model, weights, X.double()), Y)

    hessian = torch.autograd.functional.hessian(of, flat(named.values()))
    found = stability(model, loss, DOUBLE, optimizer=optimizer)

    descend(model, optimizer, 1)
    key = "max_exp_avg_sq" if amsgrad else "exp_avg_sq"
    squares = flat(state[key] for state in optimizer.state.values())
    ratios = torch.tensor([1.0] * 84 + [3.0] * 36)  # and the last bias is not trained
    diagonal = ratios / ((1 - 0.8**6) * ((squares / (1 - 0.6**6)).sqrt() + 1e-3))
    expected = torch.linalg.eigvals(diagonal[:, None] * hessian[:120, :120]).real.max()
    assert found.preconditioned_sharpness == pytest.approx(expected.item(), rel=2e-3)
    assert found.edge == pytest.approx(3.6 / 0.2 / 0.01)


@pytest.mark.parametrize(
    "settings",
    [
        [{}, {}],
        [{"momentum": 0.9}] * 2,
        [{"momentum": 0.9, "nesterov": True}] * 2,
        [{"momentum": 0.5, "dampening": 0.4}] * 2,
        [{"momentum": 0.9}, {"momentum": 0.5, "nesterov": True}],
    ],
    ids=str,
)
def test_sgd_diverges_on_a_quadratic_just_when_it_is_over_the_edge(settings):
    def coupled(model, batch=None):
        return quadratic(model, batch) + 2 * model[0] * model[1]

    def built(lr):
        model = bowl()
        groups = [{"params": [p]} | own for p, own in zip(model, settings, strict=True)]
        return model, optim.SGD(groups, lr)

    model, optimizer = built(1)
    found = stability(model, coupled, ONE, optimizer=optimizer)

    for share in (0.98, 1.02):
        model, optimizer = built(share * found.edge / found.preconditioned_sharpness)
        descend(model, optimizer, 500, coupled)
        assert coupled(model) > 1e3 if share > 1 else coupled(model) < 1e-3


def test_full_batch_adam_hovers_at_38_over_its_rate():
    x = torch.linspace(-1, 1, 20)[:, None]
    batch = x, torch.cos(5 * x.acos())
    model = nn.Sequential(
        nn.Linear(1, 24), nn.Tanh(), nn.Linear(24, 24), nn.Tanh(), nn.Linear(24, 1)
    )
    engine, found = (
        tw.Engine(model, "l2_loss", tw.Recipe(steps=1500, optimizer="adam", lr=0.01)),
        [],
    )

    for step in range(1, 1501):
        engine.step(batch)
        if step > 500 and step % 50 == 0:
            found.append(stability(model, "l2_loss", [batch]))

    assert [one.edge for one in found] == pytest.approx([38 / 0.01] * 20)
    shares = [one.preconditioned_sharpness / one.edge for one in found]
    assert np.median(shares) == pytest.approx(1, abs=0.05)
    assert 0.8 < min(shares) <= max(shares) < 1.2


@pytest.mark.parametrize("sizes", [[1000] * 40, [100, 1900] * 20, [40_000]], ids=len)
def test_the_noise_scale_of_linear_regression(sizes):
    d, sigma, model = 40, 2.0, nn.Linear(40, 1, bias=False)
    x = torch.randn(40_000, d)
    y = sigma * torch.randn(40_000, 1)  # the true weights are 0
    nn.init.constant_(model.weight, 0.25)

    batches = list(zip(x.split(sizes), y.split(sizes), strict=True))
    found = stability(model, "l2_loss", batches, samples=None)

    assert found.noise_scale == pytest.approx(d + 1 + d * sigma**2 / (d * 0.25**2), rel=0.1)
    assert found.samples == 40_000


def test_the_noise_scale_follows_from_the_norms_at_two_batch_sizes():
    model = mlp().double()
    x, y = X.double(), torch.zeros_like(Y)
    batches = list(zip(x.split([4, 7, 13]), y.split([4, 7, 13]), strict=True))

    def square(batch):
        gradient = torch.autograd.grad(loss(model, batch)["loss"], [*model.parameters()])
        return flat(gradient).square().sum().item()

    small, large = sum(len(one[0]) * square(one) for one in batches) / 24, square((x, y))
    signal, noise = (24 * large - 8 * small) / (24 - 8), (small - large) / (1 / 8 - 1 / 24)
    assert stability(model, loss, batches).noise_scale == pytest.approx(noise / signal, rel=1e-9)


def test_the_noise_scale_is_infinite_where_the_gradients_cancel():
    batches = [torch.ones(1), -torch.ones(1)]
    found = stability(bowl(), lambda model, batch: model[0] * batch.sum(), batches)
    assert found.noise_scale == math.inf


def test_it_leaves_no_trace_and_calls_no_hook():
    model, calls = noisy_net(), []
    optimizer = optim.AdamW(model.parameters(), 0.01)
    optim.lr_scheduler.StepLR(optimizer, 1)
    descend(model, optimizer, 2)
    optimizer.register_step_pre_hook(lambda *_: calls.append("before"))
    optimizer.register_step_post_hook(lambda *_: calls.append("after"))
    model[1].eval()

    def state():
        grads, modes = [p.grad for p in model.parameters()], [m.training for m in model.modules()]
        moments = optimizer.state_dict()["state"]
        memory = [t.data_ptr() for own in moments.values() for t in own.values()]
        streams = torch.get_rng_state(), random.getstate()[1]
        rest = memory, optimizer.param_groups[0]["lr"], streams
        return copy.deepcopy([model.state_dict(), grads, modes, moments, *rest])

    before = state()
    first, second = (stability(model, loss, BATCHES, optimizer=optimizer) for _ in range(2))

    assert_same_bits(state(), before)
    assert asdict(first) == asdict(second)
    assert not calls


def test_an_error_within_the_search_leaves_the_weights():
    model = bowl()

    def fragile(model, batch):
        if model[0] < 0.9:
            raise Stop
        return quadratic(model, batch)

    with pytest.raises(Stop):
        stability(model, fragile, ONE)
    assert_same_bits(model, bowl())


def test_a_model_in_16_bits_and_a_sparse_optimizer():
    model = mlp().bfloat16()
    optimizer = optim.Adam(model.parameters(), 0.01)
    descend(model, optimizer, 2)
    wide = copy.deepcopy(model).float()
    its_optimizer = optim.Adam(wide.parameters(), 0.01)
    its_optimizer.load_state_dict(optimizer.state_dict())
    table = nn.Embedding.from_pretrained(torch.ones(3, 2), freeze=False, sparse=True)
    sparse = optim.SparseAdam(table.parameters())

    narrow = stability(model, loss, BATCHES, optimizer=optimizer)
    of_table = stability(table, lambda m, b: m(b).square().mean(), [Y], optimizer=sparse)

    assert asdict(narrow) == asdict(stability(wide, loss, BATCHES, optimizer=its_optimizer))
    assert of_table.critical_rate == pytest.approx(2, rel=0.01)  # each weight goes from 1 to -1


class Unsteppable(optim.SGD):
    def step(self, closure=None):
        return closure()


@pytest.mark.parametrize(
    ("factory", "reason"),
    [
        (optim.LBFGS, "LBFGS needs more than the mean gradient"),
        (partial(tw.optim.create, "dpsgd", l2_norm_clip=1, noise_multiplier=1), "DPSGD needs"),
        (Unsteppable, "A copy of Unsteppable cannot make a step"),
    ],
)
def test_an_optimizer_that_cannot_be_tried_gets_a_gradient_step(factory, reason, capsys):
    model = bowl()

    found = stability(model, quadratic, ONE, optimizer=factory(model.parameters(), lr=0.1))

    assert found.critical_sharpness == pytest.approx(1001 / 101)
    assert np.isnan([found.lr, found.edge, found.preconditioned_sharpness]).all()
    assert reason in found.note
    assert found.note in capsys.readouterr().err


def test_a_loss_without_a_second_derivative_keeps_the_other_measures():
    class Once(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x.clone())
        backward = staticmethod(torch.autograd.function.once_differentiable(lambda _, g: g))

    found = stability(bowl(), lambda m, batch: quadratic([*map(Once.apply, m)], batch), ONE)

    assert found.critical_sharpness == pytest.approx(1001 / 101)
    assert math.isnan(found.preconditioned_sharpness)
    assert "once_differentiable" in found.note


def test_bad_input_is_refused():
    model = mlp()
    with pytest.raises(TypeError, match="torch optimizer that is built, got 'adam'"):
        stability(model, loss, BATCHES, optimizer="adam")
    with pytest.raises(ValueError, match="none of the model's trainable parameters"):
        stability(model, loss, BATCHES, optimizer=optim.SGD(mlp().parameters()))
    with pytest.raises(TypeError, match=r"nn\.Module"):
        stability(mlp, loss, BATCHES)
    with pytest.raises(NoCurvatureError, match="The loss is nan"):
        stability(model, loss, [(X * math.nan, Y)])
    with pytest.raises(NoCurvatureError, match="its gradient is not"):
        stability(bowl(), lambda model, batch: (model[0] - 1).sqrt(), ONE)
    with pytest.raises(NoCurvatureError, match="weight 0"):
        stability(model, lambda m, b: loss(m, b) | {"weight": 0}, BATCHES)
    for function in (partial(stability, model), stability_probe):
        for bad in ({"samples": 0}, {"seed": -1}):
            with pytest.raises(ValueError, match=next(iter(bad))):
                function(loss, BATCHES, **bad)


def test_a_result_survives_its_file():
    found = stability(bowl(), lambda model, batch: model[0] + model[1], ONE)
    np.testing.assert_equal(asdict(Stability.load(found.save("s.safetensors"))), asdict(found))


@pytest.mark.parametrize("steps", [0, 3])
@pytest.mark.parametrize(
    "settings",
    [
        {"optimizer": "sgd", "clip": 0.05},
        {"optimizer": "muon"},
        {"optimizer": "sgd", "lars": True},
        {"groups": [tw.Group("0.weight", lr=0.2), tw.Group("2.*", optimizer="sgd")]},
        {"groups": [tw.Group("0.*", start=3)]},
        {"groups": [tw.Group("0.*", start=4)]},
    ],
    ids=["clip", "muon", "lars", "groups", "starting", "waiting"],
)
def test_an_engines_next_update_is_found_also_in_a_state_that_was_just_loaded(settings, steps):
    recipe = tw.Recipe(steps=6, lr=0.02, schedule="warmup_cosine", **settings)
    first, engine = (tw.Engine(lambda: mlp().double(), loss, recipe) for _ in range(2))
    for _ in range(steps):
        first.step((X.double(), Y))
    engine.load_state_dict(first.state_dict())

    found, before = stability(engine.model, loss, DOUBLE), copy.deepcopy(engine.model)
    result = engine.step((X.double(), Y))

    direction = (flat(engine.model.parameters()) - flat(before.parameters())) / result.lr
    assert found.lr == result.lr
    assert_is_critical(found.critical_rate, before, direction)


def test_of_several_losses_the_one_that_is_given_chooses_the_optimizer():
    losses = {"critic": real_jobs.critic_loss, "generator": real_jobs.generator_loss}
    engine = tw.Engine(real_jobs.Pair, losses, tw.Recipe(steps=2))
    model, batches = engine.model, real_jobs.val_batches()

    for own, optimizer in zip(losses.values(), engine.optimizers, strict=True):
        expected = stability(model, own, batches, optimizer=optimizer)
        assert asdict(stability(model, own, batches)) == asdict(expected)
    assert "none of those" in stability(model, partial(losses["critic"]), batches).note


def test_a_model_neither_keeps_its_engine_nor_remembers_a_finished_fit():
    engine = tw.Engine(mlp, loss, tw.Recipe(steps=2))
    model, optimizer = engine.model, weakref.ref(engine.optimizer)
    del engine
    gc.collect()

    assert optimizer() is None
    assert math.isnan(stability(model, loss, BATCHES).lr)
    assert math.isnan(stability(fit().model, loss, BATCHES).lr)


@pytest.mark.parametrize(
    "settings",
    [{}, {"precision": "fp16", "ema": 0.9, "accumulate": 2, "groups": [tw.Group("0.*", lr=0.1)]}],
    ids=["plain", "all"],
)
def test_the_probe_changes_no_bit_and_a_resumed_run_has_its_history(settings):
    recipe = tw.Recipe(steps=8, lr=0.05, schedule="warmup_cosine", **settings)
    job = partial(fit, noisy_net, recipe=recipe)
    probes = [stability_probe(loss, BATCHES, every=2)]
    plain, probed = job(root="plain"), job(root="probed", probes=probes)
    with pytest.raises(Stop):
        job(probes=probes, checkpoint_every=3, hooks=[stop_at(5)])
    resumed = job(probes=probes)

    assert_same_bits(probed.model, plain.model)
    assert_same_bits(probed.ema, plain.ema)
    assert 0 < resumed.steps_trained < 8
    history = probed.history
    for name in COLUMNS:
        assert history["step"][~np.isnan(history[name])].tolist() == [1, 2, 4, 6, 8]
        np.testing.assert_array_equal(resumed.history[name], history[name])
    assert history["edge"][3] == pytest.approx(38 / history["lr"][4])


def test_the_probe_works_where_the_schedule_ends_at_0_or_just_ends():
    job = partial(fit, probes=[stability_probe(loss, BATCHES)])
    to_zero = job(recipe=tw.Recipe(steps=2, schedule=lambda u: 0.1 - u / 20), root="zero")
    table = job(recipe=tw.Recipe(steps=2, schedule=lambda u: [0.1, 0.05][u]))

    assert (to_zero.summary["edge"], table.summary["edge"]) == (math.inf, pytest.approx(760))
    assert to_zero.summary["critical_rate"] == pytest.approx(table.summary["critical_rate"], 0.01)


def test_the_probe_gives_nan_where_the_loss_is_not_finite():
    values = stability_probe(loss, [(X * math.inf, Y)])(mlp())
    assert list(values) == COLUMNS
    assert np.isnan([*values.values()]).all()


@pytest.mark.parametrize("shard", [False, True])
def test_the_probe_on_two_ranks(shard, capfd):
    def on_rank():
        job = partial(fit, recipe=tw.Recipe(steps=4, lr=0.05), shard=shard)
        plain, probed = job(root="plain"), job(probes=[stability_probe(loss, BATCHES, every=2)])
        assert_same_bits(probed.model, plain.model)
        return tw.diagnose(probed, loss, BATCHES, parts=["stability"])["stability"]

    stored, _ = on_ranks(2, on_rank)

    run = tw.Run.open(only_run().path, mlp)
    assert capfd.readouterr().err.count("With shard=True") == shard
    assert (stored.edge, stored.note) == (pytest.approx(38 / 0.05), "")
    expected = stability(run.model, loss, BATCHES) if shard else stored
    assert run.history["critical_rate"][-1] == pytest.approx(expected.critical_rate)
    sharpness = math.nan if shard else stored.preconditioned_sharpness
    assert run.history["preconditioned_sharpness"][-1] == pytest.approx(sharpness, nan_ok=True)
