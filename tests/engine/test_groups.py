"""Parameter groups. training/test_real_jobs.py compares them with a plain loop."""

import numpy as np
import pytest
import torch
from support.jobs import assert_same_bits, fit, loader, loss, mlp, noisy_net
from torch import nn

import thalweg as tw


def engine_with(*groups, model=mlp, **settings):
    return tw.Engine(model, loss, tw.Recipe(steps=8, groups=groups, **settings))


def settings_by_name(engine, key):
    names = {parameter: name for name, parameter in engine.model.named_parameters()}
    groups = [group for optimizer in engine.optimizers for group in optimizer.param_groups]
    return {names[parameter]: group[key] for group in groups for parameter in group["params"]}


def test_the_first_match_wins_and_the_rest_follow_the_recipe():
    engine = engine_with(tw.Group("0.weight", lr=0.1), tw.Group("0.*", "2.bias", lr=0.2), lr=0.3)
    engine.step(next(iter(loader())))

    rates = {"0.weight": 0.1, "0.bias": 0.2, "2.weight": 0.3, "2.bias": 0.2}
    assert settings_by_name(engine, "lr") == rates


def test_biases_stay_without_decay_unless_they_are_the_whole_group():
    groups = tw.Group("0.*", weight_decay=0.5), tw.Group("2.bias", weight_decay=0.7)
    decays = {"0.weight": 0.5, "0.bias": 0.0, "2.weight": 0.1, "2.bias": 0.7}
    assert settings_by_name(engine_with(*groups, weight_decay=0.1), "weight_decay") == decays


def test_only_the_recipes_own_optimizer_inherits_its_arguments():
    groups = (
        tw.Group("0.weight", optimizer_args={"nesterov": True}),
        tw.Group("0.bias", optimizer=torch.optim.RMSprop),
    )
    engine = engine_with(*groups, optimizer="sgd", optimizer_args={"momentum": 0.8})

    momenta = {"0.weight": 0.8, "0.bias": 0, "2.weight": 0.8, "2.bias": 0.8}
    assert settings_by_name(engine, "momentum") == momenta
    assert engine.optimizers[1].param_groups[0]["nesterov"]


@pytest.mark.parametrize(
    "schedule",
    [
        {"lr": 0.4, "schedule": "linear", "schedule_args": {"warmup": 2}},
        {"schedule": lambda update: [0.2, 0.4, 0.4, 0.3, 0.2, 0.1][update]},
    ],
)
def test_each_groups_rate_follows_the_schedule_in_proportion_and_is_logged(schedule):
    groups = [tw.Group("0.*", lr=0.04, start=2), tw.Group("2.bias", "2.w*", weight_decay=0.1)]
    history = fit(recipe=tw.Recipe(steps=6, groups=groups, **schedule)).history

    np.testing.assert_allclose(history["lr"], [0.2, 0.4, 0.4, 0.3, 0.2, 0.1])
    np.testing.assert_allclose(history["lr/0.*"], [0, 0, 0.04, 0.03, 0.02, 0.01])
    np.testing.assert_allclose(history["lr/2.bias,2.w*"], history["lr"])
    assert "weight" not in history


def test_a_frozen_group_has_no_gradient_decay_or_moments_until_its_start():
    engine = engine_with(tw.Group("0.*", start=2), model=noisy_net, weight_decay=0.5, clip=1.0)
    first, batch = engine.model[0], next(iter(loader()))
    initial = first.weight.detach().clone()

    for _ in range(2):
        result = engine.step(batch)
        assert_same_bits(first.weight, initial)
        assert first.weight.grad is None
        assert not engine.optimizers[1].state
    assert first.weight.requires_grad
    assert result.group_lrs == {"0.*": 0}

    engine.step(batch)
    assert not torch.equal(first.weight, initial)
    assert engine.optimizers[1].state[first.weight]["step"] == 1


def test_a_tied_parameter_matches_by_its_second_name_and_is_updated_once():
    def tied():
        model = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6))
        model[2].weight = model[0].weight
        return model

    engine = engine_with(tw.Group("2.weight", lr=0.5), model=tied, optimizer="sgd")
    before = engine.model[0].weight.detach().clone()
    engine.step(next(iter(loader())))

    weight = engine.model[0].weight
    torch.testing.assert_close(weight, before - 0.5 * weight.grad)


@pytest.mark.parametrize(
    "change",
    [{"lr": 0.02}, {"start": 1}, {"weight_decay": 0.3}, {"optimizer": "sgd"}],
    ids=lambda change: next(iter(change)),
)
def test_another_setting_of_a_group_is_another_job(change):
    def train(**settings):
        return fit(recipe=tw.Recipe(steps=3, groups=[tw.Group("0.*", **{"lr": 0.01} | settings)]))

    assert [run.steps_trained for run in (train(), train(**change), train())] == [3, 3, 0]


def test_a_run_goes_on_with_another_rate_of_a_group_but_not_with_other_members():
    def train(steps, group, **options):
        return fit(recipe=tw.Recipe(steps=steps, groups=[group]), **options)

    run = train(2, tw.Group("0.*", lr=0.01))
    with pytest.raises(ValueError, match=r"cannot be continued with another .*groups"):
        train(4, tw.Group("2.*", lr=0.01), resume=run)
    rates = train(4, tw.Group("0.*", lr=0.03), resume=run).history["lr/0.*"]
    np.testing.assert_allclose(rates, [0.01, 0.01, 0.03, 0.03])


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ([tw.Group("head.*")], r"'head\.\*' matches no parameter.*0\.weight"),
        ([tw.Group("0.*", "2")], r"'2' matches no parameter.*Did you mean '2\.\*'"),
        ([tw.Group("0.*", start=2), tw.Group("*", start=4)], "start=2 or later.*train nothing"),
    ],
)
def test_groups_that_do_not_fit_the_model_are_refused_before_a_run_is_made(
    groups, message, tmp_path
):
    with pytest.raises(ValueError, match=message):
        fit(recipe=tw.Recipe(steps=2, groups=groups))
    assert not any(tmp_path.glob("runs/*"))


def test_a_start_for_what_cannot_train_is_refused():
    model = mlp()
    model[0].requires_grad_(False)
    with pytest.raises(ValueError, match="start=3 has nothing to unfreeze"):
        engine_with(tw.Group("0.*", start=3), model=model)


def test_a_group_that_earlier_ones_leave_empty_is_named(capsys):
    engine_with(tw.Group("*", lr=0.1), tw.Group("2.*", lr=0.2))
    assert "Group('2.*') has no effect" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (lambda: {"groups": [tw.Group()]}, "needs a pattern"),
        (lambda: {"groups": [tw.Group(3)]}, "patterns of names"),
        (lambda: {"groups": [tw.Group("*", lr=-1)]}, "lr.*-1"),
        (lambda: {"groups": [tw.Group("*", start=1.5)]}, "start.*1.5"),
        (lambda: {"groups": [tw.Group("*", optimizer="adamx")]}, "adamx"),
        (lambda: {"groups": [tw.Group("a", optimizer_args={"beta": 1})]}, r"Group\('a'\).*beta"),
        (lambda: {"groups": [tw.Group("a", optimizer_args={"lr": 1})]}, r"as Group\(lr="),
        (lambda: {"groups": [{"params": "*"}]}, "groups must be a list"),
        (lambda: {"groups": [tw.Group("*", optimizer="lbfgs")]}, "LBFGS cannot be combined"),
        (lambda: {"groups": [tw.Group("*")], "optimizer": "lbfgs"}, "LBFGS cannot be combined"),
        (lambda: {"groups": [tw.Group("*", lr=0.1)], "lr": 0}, "lr=0 leaves no schedule"),
    ],
)
def test_bad_settings_are_refused_when_the_recipe_is_made(settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tw.Recipe(steps=1, **settings())
