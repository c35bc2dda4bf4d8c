"""A dict of losses, a loss that takes the step, and a Lightning module's ignored methods."""

import math
from functools import partial
from itertools import islice

import numpy as np
import pytest
import torch
from support.jobs import assert_same_bits, fit, loader, loss, mlp
from support.real_jobs import Pair, critic_loss, generator_loss, train_loader, val_batches
from torch import nn

import thalweg as tw

LOSSES = {"critic": critic_loss, "generator": generator_loss}
THREE_STEPS = tw.Recipe(steps=3)


def of_real_samples(model, batch):
    return model.critic(batch[0][:, :3]).mean()


def test_each_loss_is_logged_under_its_key_and_their_sum_as_the_loss():
    run = fit(Pair, LOSSES, train_loader(), THREE_STEPS, val=val_batches())

    history = run.history
    both = history["train/critic/loss"] + history["train/generator/loss"]
    np.testing.assert_allclose(history["train/loss"], both, rtol=1e-6)
    for key, own in LOSSES.items():
        wanted = own(run.model, val_batches()[0]).item()
        assert run.summary[f"val/{key}/loss"] == pytest.approx(wanted)
    assert tw.evaluate(run.model, LOSSES, val_batches())["loss"] == run.summary["val/loss"]


def test_each_child_is_clipped_on_its_own_at_the_rate_of_its_group():
    groups = [tw.Group("critic.*", lr=3)]
    recipe = tw.Recipe(steps=1, optimizer="sgd", lr=1, clip=1e-2, groups=groups)
    engine = tw.Engine(Pair, LOSSES, recipe)
    flat = {key: getattr(engine.model, key).parameters for key in LOSSES}
    before = {key: nn.utils.parameters_to_vector(own()) for key, own in flat.items()}
    engine.step(next(iter(train_loader())))

    moves = [(nn.utils.parameters_to_vector(flat[k]()) - before[k]).norm().item() for k in LOSSES]
    assert moves == pytest.approx([3e-2, 1e-2], rel=1e-3)


def test_the_order_of_the_losses_is_part_of_the_job():
    runs = [
        fit(Pair, losses, train_loader(), THREE_STEPS)
        for losses in (LOSSES, dict(reversed(LOSSES.items())), dict(LOSSES))
    ]
    assert [run.steps_trained for run in runs] == [3, 3, 0]


def test_an_error_in_the_second_loss_takes_the_first_update_back():
    def failing(model, batch):
        raise KeyError("mine")

    engine = tw.Engine(Pair, LOSSES | {"generator": failing}, THREE_STEPS)
    before = {name: w.clone() for name, w in engine.model.state_dict().items()}
    with pytest.raises(KeyError, match="mine"):
        engine.step(next(iter(train_loader())))
    assert_same_bits(engine.model.state_dict(), before)
    assert not any(optimizer.state for optimizer in engine.optimizers)


def test_a_child_without_a_loss_is_named_and_left_alone(capsys):
    model = Pair()
    before = model.generator[0].weight.clone()
    fit(model, {"critic": critic_loss}, train_loader(), THREE_STEPS)

    assert "'generator.0.weight' is not trained" in capsys.readouterr().err
    assert_same_bits(model.generator[0].weight, before)


@pytest.mark.parametrize(
    ("losses", "settings", "message"),
    [
        ({"critc": critic_loss}, {}, "'critc'.*'critic'"),
        ({}, {}, "dict of losses maps"),
        ({"critic": 3}, {}, r"loss\['critic'\] must be a function"),
        (LOSSES | {"generator": lambda model, batch: batch[0]}, {}, "the loss of 'generator'"),
        (LOSSES | {"generator": of_real_samples}, {}, "'generator' does not depend on that child"),
        ({"critic.1": critic_loss}, {}, "'critic.1' has no parameter"),
        (LOSSES, {"optimizer": "lbfgs"}, "LBFGS cannot be combined with a dict of losses"),
    ],
)
def test_losses_that_cannot_train_are_refused_before_a_run_is_made(
    losses, settings, message, tmp_path
):
    with pytest.raises((TypeError, ValueError), match=message):
        fit(Pair, losses, train_loader(), tw.Recipe(steps=3, **settings))
    assert not any(tmp_path.glob("runs/*"))


def test_a_child_rests_in_the_steps_in_which_its_loss_has_no_weight():
    def at_even_steps(model, batch, step):
        return {"loss": 0.0, "weight": 0} if step % 2 else generator_loss(model, batch)

    engine = tw.Engine(Pair, LOSSES | {"generator": at_even_steps}, THREE_STEPS)
    for batch in islice(train_loader(), 3):
        engine.step(batch)
    assert [next(iter(own.state.values()))["step"] for own in engine.optimizers] == [3, 1]


def test_a_landscape_asks_for_one_of_the_losses():
    with pytest.raises(TypeError, match=r"such as loss\['critic'\]"):
        tw.landscape(Pair(), LOSSES, val_batches(), size=3)


def with_step(model, batch, step):
    return loss(model, batch) | {"number": step}


def test_training_and_validation_pass_the_step_also_with_accumulation():
    recipe = tw.Recipe(steps=5, accumulate=2)
    history = fit(mlp, with_step, recipe=recipe, val=loader(), val_every=2).history

    assert history["train/number"].tolist() == [1, 2, 3, 4, 5]
    np.testing.assert_equal(history["val/number"], [math.nan, 2, math.nan, 4, 5])


def test_evaluation_passes_the_step_that_the_weights_are_from():
    recipe = tw.Recipe(steps=6, keep_best=tw.Best("val/number", mode="min"))
    train = partial(fit, mlp, with_step, recipe=recipe, val=loader(), val_every=2)
    run, skipped = train(), train()
    engine = tw.Engine(mlp, with_step, THREE_STEPS)
    engine.step(next(iter(loader())))

    models = run.model, skipped.model, tw.Run.open(run.path, model=mlp).model, engine.model
    assert [tw.evaluate(model, with_step, loader())["number"] for model in models] == [2, 2, 2, 1]
    with pytest.raises(TypeError, match=r"partial\(loss, step="):
        tw.evaluate(mlp(), with_step, loader())


def test_diagnostics_pass_the_step_that_the_weights_are_from():
    def scaled(model, batch, step):
        return step * loss(model, batch)["loss"]

    run, val = fit(mlp, scaled, recipe=THREE_STEPS), loader()
    plain = tw.landscape(run.model, loss, val, size=3).loss
    np.testing.assert_allclose(tw.landscape(run.model, scaled, val, size=3).loss, 3 * plain, 1e-5)
    (sharpness,) = tw.sharpness(run.model, loss, val).eigenvalues
    spectrum = tw.diagnose(run, scaled, val, parts=["spectrum"])["spectrum"]
    assert spectrum.top[0] == pytest.approx(3 * sharpness, rel=1e-2)

    probe = tw.curvature.sharpness_probe(scaled, val, every=3)
    probed = fit(mlp, scaled, recipe=THREE_STEPS, probes=[probe], root="probed")
    assert probed.history["sharpness"][-1] == pytest.approx(3 * sharpness, rel=1e-2)


def test_a_step_with_a_default_keeps_it():
    def with_default(model, batch, step=7):
        return with_step(model, batch, step)

    assert fit(mlp, with_default, recipe=THREE_STEPS).history["train/number"].tolist() == [7] * 3


@pytest.fixture
def lightning_module():
    from lightning import LightningModule

    class Classifier(LightningModule):
        def __init__(self):
            super().__init__()
            self.net = mlp()

        def forward(self, batch):
            return loss(self.net, batch)

        def training_step(self, batch, index):
            return loss(self.net, batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    return Classifier


def test_a_lightning_modules_ignored_methods_are_named_with_lines_that_work(
    lightning_module, capsys
):
    with pytest.warns(UserWarning, match="training_step and configure_optimizers") as caught:
        tw.Engine(lightning_module, None, THREE_STEPS)
    line, recipe = str(caught[0].message).split("`")[1::2]

    run = fit(lightning_module, recipe=eval(recipe), **eval(f"dict({line})"))
    assert_same_bits(run.model.net, fit(recipe=eval(recipe)).model)
    assert capsys.readouterr().err.count("does not itself call") == 1
