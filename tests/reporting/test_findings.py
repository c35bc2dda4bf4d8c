"""Each finding on a run that really has the fault, and none on runs that do not."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.jobs import Stop, digit_net, digits, fit, loader, loss, mlp, only_run, samples, stop_at
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import thalweg as tw
from thalweg.runs.incidents import find_spikes


def kinds(run):
    return [finding.kind for finding in tw.findings(run)]


def the(kind, run):
    (finding,) = (finding for finding in tw.findings(run) if finding.kind == kind)
    return finding


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def with_middle(function):
    return lambda: nn.Sequential(nn.Linear(6, 12), Apply(function), nn.Linear(12, 3))


def normalised_net():
    layers = nn.Linear(64, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 10)
    return nn.Sequential(*layers)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "options"),
    [
        (digit_net, {"lr": 1e-2, "schedule": "warmup_cosine", "clip": 5.0, "spike_guard": True}),
        (normalised_net, {"lr": 0.1, "optimizer": "sgd"}),  # whose first bias has no gradient
        (digit_net, {"lr": 3e-3, "scaler": "dynamic"}),
    ],
)
def test_a_healthy_run_has_no_findings(model, options):
    pixels, labels = digits().dataset.tensors
    train = DataLoader(TensorDataset(pixels[::2], labels[::2]), 32, shuffle=True)
    val = DataLoader(TensorDataset(pixels[1::2], labels[1::2]), 512)
    run = fit(model, train=train, recipe=tw.Recipe(epochs=5, **options), val=val)
    tw.diagnose(run, loss, val, size=3, parts=["pca"])
    assert tw.findings(run) == []


def test_an_error_is_the_first_finding():
    with pytest.raises(Stop):
        fit(hooks=[stop_at(3)])
    (finding,) = tw.findings(only_run().path)
    assert (finding.kind, finding.severity) == ("failure", "problem")
    assert "after step 3" in finding.title
    assert "Stop: at step 3" in finding.evidence


def test_an_overflow_names_its_layer_and_its_steps():
    x, y = samples()
    x[17] = 1e4
    run = fit(with_middle(torch.exp), train=DataLoader(TensorDataset(x, y), 8))
    finding = the("overflow", run)
    assert (finding.layers, finding.steps) == (("1",), (3, 8))
    assert "the forward pass, at layer “1”" in finding.title
    assert "2 of 10 steps" in finding.evidence


def test_a_run_that_overflows_to_its_end_is_a_problem_however_late_that_began():
    model = nn.Linear(6, 3)

    def spoil(result):
        if result.step == 200:
            model.weight.data.fill_(math.inf)

    finding = the("overflow", fit(model, recipe=tw.Recipe(steps=210), hooks=[spoil]))
    assert (finding.severity, len(finding.steps)) == ("problem", 10)
    assert "No step after 200 has made an update." in finding.evidence


def test_bad_data_is_blamed_on_its_batch_and_not_on_a_layer():
    x, y = samples()
    x[17] = math.nan
    finding = the("overflow", fit(train=DataLoader(TensorDataset(x, y), 8)))
    assert finding.layers == ()
    assert "batch 2 (from 0) of epoch 1" in finding.evidence


def test_a_scaler_that_finds_its_level_is_no_fault_and_a_static_one_that_overflows_is():
    def scaled(scaler):
        arguments = {"scaler": scaler, "scaler_args": {"scale": 2.0**24}}
        return fit(recipe=tw.Recipe(steps=20, precision="fp16", **arguments))

    searching = scaled("dynamic")
    assert searching.history["skipped"].sum() > 3
    assert tw.findings(searching) == []
    with pytest.warns(UserWarning, match="All 20 steps were skipped"):
        assert "bf16" in the("overflow", scaled("static")).next_step


def test_a_collapsing_loss_scale_comes_with_the_layer_behind_it():
    root = with_middle(lambda x: (x * (x > 0)).sqrt())  # whose slope at 0 is infinite
    with pytest.warns(UserWarning, match="All 20 steps were skipped"):
        run = fit(root, recipe=tw.Recipe(steps=20, precision="fp16"))
    assert kinds(run) == ["overflow", "collapsing_scale"]
    assert "from 65,536 to 1 by step 17" in the("collapsing_scale", run).evidence


def mislabelled():
    """Return data whose 60th batch has wrong labels, and inputs that make the model sure."""
    x, y = samples(640)
    x[472:480], y[472:480] = 30 * x[472:480], (y[472:480] + 1) % 3
    return DataLoader(TensorDataset(x, y), 8)


def test_a_spike_is_found_at_its_step():
    run = fit(with_middle(torch.relu), train=mislabelled(), recipe=tw.Recipe(epochs=1, lr=0.01))
    assert kinds(run) == ["spike"]
    assert the("spike", run).steps == (60,)
    assert f"reached {run.history['train/loss'][59]:.4g}" in the("spike", run).evidence


def test_a_spike_that_was_rolled_back_is_found_too():
    recipe = tw.Recipe(epochs=1, lr=0.01, spike_guard=True)
    finding = the("spike", fit(with_middle(torch.relu), train=mislabelled(), recipe=recipe))
    assert finding.steps == (60,)
    assert "went back to step 40" in finding.evidence


@pytest.mark.parametrize("noise", [0.05, 0.3, 0.6])
def test_noise_is_no_spike_and_hides_none(noise):
    trend = 2.2 * np.exp(-np.arange(20_000) / 500) + 0.05
    losses = trend * np.random.default_rng(0).gamma(noise**-2, noise**2, len(trend))
    assert find_spikes(losses) == []
    losses[7000], losses[15_000:15_004] = 6, [1, 1.5, 1.2, 1]
    assert [spike.peak for spike in find_spikes(losses)] == [7000, 15_001]


def test_a_spike_that_comes_back_each_epoch_does_not_hide_itself():
    losses = np.random.default_rng(0).uniform(0.4, 0.6, 400)
    losses[25::30] = 50
    assert [spike.peak for spike in find_spikes(losses)] == [*range(25, 400, 30)]


def test_a_run_that_diverges_from_its_first_step_says_that_the_loss_rose():
    x, _ = samples()
    train = DataLoader(TensorDataset(x, x[:, :1]), 40)
    recipe = tw.Recipe(steps=60, optimizer="sgd", lr=1.5)  # above 2 / sharpness
    finding = the("no_progress", fit(nn.Linear(6, 1), "l2_loss", train, recipe))
    assert (finding.title, finding.severity) == ("The training loss rose.", "problem")


def test_labels_that_cannot_be_learned_give_no_progress():
    x, _ = samples(6400)
    train = DataLoader(TensorDataset(x, samples(6400, seed=1)[1]), 64)
    run = fit(lambda: nn.Linear(6, 3), train=train, recipe=tw.Recipe(epochs=1, lr=1e-5))
    assert the("no_progress", run).title == "The training loss did not fall."


def test_a_loss_that_creeps_back_up_is_found_though_it_ends_below_its_start():
    x, y = samples(12_800)
    wrong = torch.rand(len(y)) < torch.linspace(-0.3, 0.3, len(y))  # from the middle, ever more
    train = DataLoader(TensorDataset(x, torch.where(wrong, (y + 1) % 3, y)), 64)
    run = fit(train=train, recipe=tw.Recipe(epochs=1, lr=0.01))
    assert run.history["train/loss"][-20:].mean() < 0.95 * run.history["train/loss"][:5].mean()
    finding = the("no_progress", run)
    assert finding.title == "The training loss fell, and then rose again."
    assert 80 < finding.steps[0] < 120


def test_clipping_on_most_steps_is_found_and_its_advice_mends_it():
    finding = the("clipping", fit(recipe=tw.Recipe(steps=20, clip=0.01)))
    assert "on 20 of 20" in finding.evidence
    advised = float(finding.next_step.partition("clip=")[2].partition(",")[0])
    assert kinds(fit(recipe=tw.Recipe(steps=20, clip=advised))) == []


def dead_net():
    model = nn.Sequential(nn.Linear(6, 12), nn.ReLU(), nn.Linear(12, 3))
    nn.init.constant_(model[0].bias, -50)
    return model


def vanishing_net():
    hidden = (layer for _ in range(10) for layer in (nn.Linear(6, 6), nn.Sigmoid()))
    return nn.Sequential(*hidden, nn.Linear(6, 3))


@pytest.mark.parametrize(
    ("model", "options", "idle", "symptom"),
    [
        (with_middle(torch.Tensor.detach), {}, "0", "got no gradient"),
        (dead_net, {"weight_decay": 0.1}, "2", "exactly 0"),  # though decay moves its weights
        (vanishing_net, {"optimizer": "sgd"}, "0", "never changed by as much as"),
    ],
)
def test_layers_that_do_not_learn_are_named_with_the_cause(model, options, idle, symptom):
    finding = the("idle_layers", fit(model, recipe=tw.Recipe(steps=20, lr=0.05, **options)))
    assert idle in finding.layers
    assert "20" not in finding.layers
    assert symptom in finding.evidence


def test_a_layer_that_is_frozen_on_purpose_is_no_fault():
    model = mlp()
    model[0].requires_grad_(False)
    assert kinds(fit(model)) == []


def test_a_validation_that_is_not_finite_is_not_taken_for_health():
    x, y = samples()
    x[17] = math.nan
    assert kinds(fit(val=[(x, y)])) == ["spoilt_validation"]


def test_the_best_weights_do_not_hide_a_validation_that_went_bad():
    x, y = samples()

    def spoil(result):
        if result.step == 7:
            x[17] = math.nan

    recipe = tw.Recipe(epochs=2, keep_best=True)
    run = fit(recipe=recipe, val=[(x, y)], hooks=[spoil])
    assert math.isfinite(run.summary["val/loss"])
    assert the("spoilt_validation", run).severity == "warning"


def test_validation_data_that_is_labelled_otherwise_is_found():
    x, y = samples(seed=1)
    run = fit(train=loader(200), val=[(3 * x, (y + 1) % 3)])
    assert kinds(run) == ["spoilt_validation"]
    assert f"was {np.nanmin(run.history['val/loss']):.3g}" in tw.findings(run)[0].evidence


def test_a_run_whose_batches_all_have_no_weight_is_not_taken_for_health():
    with pytest.warns(UserWarning, match="All 10 steps were skipped"):
        run = fit(loss=lambda model, batch: loss(model, batch) | {"weight": 0})
    assert the("no_progress", run).title == "No step made an update."


def test_overfitting_names_the_best_validation():
    def noisy(seed):
        x, y = samples(48, seed)
        y[::3] = (y[::3] + 1) % 3
        return DataLoader(TensorDataset(x, y), 24)

    run = fit(train=noisy(0), val=noisy(1), recipe=tw.Recipe(epochs=30, lr=0.05))
    best = run.history["step"][np.nanargmin(run.history["val/loss"])]
    assert kinds(run) == ["overfitting"]
    assert the("overfitting", run).steps == (best,)


def test_a_loss_that_comes_back_from_a_blow_up_is_not_overfitting():
    done = [0]

    def scripted(model, batch):
        levels = (1, 900, 50, 20) if model.training else (0, 15, 20, 25)
        return 0 * model(batch[0]).sum() + levels[math.ceil(done[-1] / 5)]

    hooks = [lambda result: done.append(result.step)]
    run = fit(loss=scripted, recipe=tw.Recipe(epochs=3), val=loader(), hooks=hooks)
    assert run.history["val/loss"][4::5].tolist() == [15, 20, 25]
    assert "overfitting" not in kinds(run)


def test_a_plane_through_a_cloud_of_snapshots_is_not_to_be_trusted():
    def chase(model, batch):  # each step jumps to a fresh random point
        return F.mse_loss(model.weight[0], batch[0][0], reduction="sum") / 2

    targets = DataLoader(TensorDataset(torch.randn(20, 50)), 1)
    run = fit(
        nn.Linear(50, 1, bias=False), chase, targets, tw.Recipe(steps=20, optimizer="sgd", lr=1)
    )
    plane = tw.diagnose(run, chase, targets, size=3, parts=["pca"])["pca"]
    assert f"holds {plane.explained_variance.sum():.0%}" in the("weak_plane", run).evidence


def test_a_finding_cannot_steer_the_terminal():
    def fail(result):
        raise Stop("\x1b[2J")

    with pytest.raises(Stop):
        fit(train=loader(), hooks=[fail])
    assert "\\x1b[2J" in str(tw.findings(only_run())[0])
