"""The average of the weights. test_real_jobs.py compares it with a plain loop."""

import copy

import numpy as np
import pytest
import torch
from support.jobs import (
    Stop,
    assert_same_bits,
    fit,
    flip_bit,
    loader,
    loss,
    mlp,
    noisy_net,
    only_run,
    stop_at,
)
from torch import nn

import thalweg as tw

RECIPE = tw.Recipe(steps=10, lr=0.05, ema=0.7)


def averaged_model(run, model=noisy_net):
    built = model()
    built.load_state_dict(run.ema)
    return built


def test_the_average_of_a_straight_path_has_its_closed_form():
    model = nn.Linear(1, 1, bias=False).double()
    nn.init.zeros_(model.weight)
    recipe = tw.Recipe(steps=30, optimizer="sgd", lr=1, ema=0.9)
    engine = tw.Engine(model, lambda model, batch: -model(batch).mean(), recipe)

    for t in range(1, 31):
        engine.step(torch.ones(1, 1).double())
        assert engine.ema["weight"].item() == pytest.approx(t - 9 * (1 - 0.9**t), rel=1e-12)


def test_the_average_changes_no_weight_and_holds_the_models_own_buffers():
    plain = fit(noisy_net, recipe=tw.Recipe(steps=10, lr=0.05), val=loader(seed=1))
    run = fit(noisy_net, recipe=RECIPE, val=loader(seed=1))

    assert plain.ema is None
    assert_same_bits(run.model, plain.model)
    assert run.ema.keys() == run.model.state_dict().keys()
    for name, buffer in run.model.named_buffers():
        assert_same_bits(run.ema[name], buffer)
    assert not torch.equal(run.ema["0.weight"], run.model[0].weight)


def test_small_updates_to_16_bit_weights_are_averaged_in_float32():
    model = nn.Linear(1, 1, bias=False).bfloat16()
    nn.init.ones_(model.weight)
    recipe = tw.Recipe(steps=1, optimizer="sgd", lr=1, ema=0.9999)
    engine = tw.Engine(model, lambda model, batch: -model(batch).mean(), recipe)
    engine.step(torch.ones(1, 1).bfloat16())

    assert engine.ema["weight"].item() == pytest.approx(1.0001, rel=1e-6)


def test_each_validation_set_scores_the_average_as_evaluate_and_predict_do():
    sets = {"a": loader(seed=1), "b": loader(seed=2)}
    run = fit(noisy_net, recipe=RECIPE, val=sets)
    model = averaged_model(run)

    for name, data in sets.items():
        scores = tw.evaluate(model, loss, data)
        assert scores["loss"] == run.summary[f"val/{name}/ema/loss"]
        assert scores["loss"] != run.summary[f"val/{name}/loss"]
    x, y = sets["a"].dataset.tensors
    correct = tw.predict(model, [x]).argmax(1) == y
    assert correct.float().mean().item() == pytest.approx(run.summary["val/a/ema/accuracy"])


def test_a_landscape_is_centred_on_the_average():
    val = loader(seed=1)
    run = fit(recipe=RECIPE, val=val)
    surface = tw.landscape(averaged_model(run, mlp), loss, val, size=3)
    assert surface.loss[1, 1] == pytest.approx(run.summary["val/ema/loss"], rel=1e-5)


def test_the_best_step_can_be_chosen_by_the_average_which_is_then_that_steps():
    x, y = loader(seed=1).dataset.tensors
    val = [(x, torch.where(torch.arange(40) % 2 == 0, y, (y + 1) % 3))]  # falls, and then rises
    settings = {"lr": 0.05, "ema": 0.7}
    recipe = tw.Recipe(steps=30, keep_best="val/ema/loss", **settings)
    run = fit(recipe=recipe, val=val, val_every=1)

    best = int(np.argmin(run.history["val/ema/loss"])) + 1
    assert 1 < best < 30
    assert best != np.argmin(run.history["val/loss"]) + 1
    shorter = fit(recipe=tw.Recipe(steps=best, **settings))
    assert_same_bits(run.model, shorter.model)
    assert_same_bits(tw.Run.open(run.path).ema, shorter.ema)


def test_an_unfinished_run_has_the_average_of_its_checkpoint():
    with pytest.raises(Stop):
        fit(noisy_net, recipe=RECIPE, checkpoint_every=4, hooks=[stop_at(6)])
    shorter = fit(noisy_net, recipe=tw.Recipe(steps=4, lr=0.05, ema=0.7), root="shorter")
    assert_same_bits(only_run().ema, shorter.ema)


@pytest.mark.parametrize("damage", [flip_bit, lambda path: path.unlink()])
def test_a_damaged_average_is_made_again(damage):
    run = fit(recipe=RECIPE)
    wanted = copy.deepcopy(run.ema)
    damage(run.path / "ema.safetensors")
    with pytest.warns(UserWarning, match=r"ema\.safetensors.*Making it again"):
        assert_same_bits(fit(recipe=RECIPE).ema, wanted)


def test_a_parameter_that_is_unfrozen_later_is_averaged_from_then_on():
    model, batch = mlp(), next(iter(loader()))
    model[0].requires_grad_(False)
    engine, initial = tw.Engine(model, loss, RECIPE), model[0].weight.clone()
    engine.step(batch)
    model[0].requires_grad_(True)
    engine.step(batch)

    torch.testing.assert_close(engine.ema["0.weight"], 0.7 * initial + 0.3 * model[0].weight)


def test_a_run_goes_on_with_another_decay_but_not_without_its_average():
    run = fit(recipe=RECIPE)
    with pytest.raises(ValueError, match=r"cannot be continued with another .*ema"):
        fit(recipe=tw.Recipe(steps=11, lr=0.05), resume=run)
    before = copy.deepcopy(run.ema)
    longer = fit(recipe=tw.Recipe(steps=11, lr=0.05, ema=0.5), resume=run)

    halfway = {name: (before[name] + w) / 2 for name, w in longer.model.state_dict().items()}
    torch.testing.assert_close(longer.ema, halfway)


def test_a_metric_with_the_name_of_the_averages_is_refused():
    with pytest.raises(ValueError, match="'val/ema/loss' names a metric of the loss"):
        fit(loss=lambda *both: loss(*both) | {"ema/loss": 1}, recipe=RECIPE, val=loader())


@pytest.mark.parametrize("decay", [1, 1.5, -0.1, True, "0.9", float("nan")])
def test_a_decay_that_is_no_fraction_is_refused(decay):
    with pytest.raises((TypeError, ValueError), match="ema"):
        tw.Recipe(steps=1, ema=decay)
