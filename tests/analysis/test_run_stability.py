import copy
import math
import shutil
from dataclasses import asdict

import numpy as np
import pytest
from support import real_jobs
from support.jobs import Stop, assert_same_bits, fit, loader, loss, mlp, only_run, stop_at

import thalweg as tw
from thalweg.curvature import stability, stability_probe
from thalweg.diagnostics.store import DiagnosticsStore
from thalweg.reporting.charts.curves import curve_charts
from thalweg.reporting.charts.stability import describe_stability
from thalweg.reporting.run_data import RunData

DATA = list(loader(24))
MEASURES = "critical_rate", "preconditioned_sharpness", "edge", "noise_scale"


def probed(recipe=None, **options):
    return fit(recipe=recipe, probes=[stability_probe(loss, DATA, every=3)], **options)


def diagnosed(run, loss=loss, data=DATA):
    return tw.diagnose(run, loss, data, parts=["stability"])["stability"]


def assert_is_the_probes(found, run, step):
    assert found.note == ""
    expected = [run.history[name][step - 1] for name in MEASURES]
    np.testing.assert_allclose([getattr(found, name) for name in MEASURES], expected, rtol=1e-6)


def assert_is_of_the_gradient(found, model, reason, loss=loss, data=DATA):
    assert found.critical_rate == stability(model, loss, data).critical_rate
    assert math.isnan(found.edge)
    assert reason in found.note


@pytest.mark.parametrize(
    "settings",
    [
        {"schedule": "warmup_cosine", "clip": 0.1, "ema": 0.9, "precision": "fp16"},
        {"groups": [tw.Group("0.weight", lr=0.2), tw.Group("2.*", optimizer="sgd", start=4)]},
        {"optimizer": "muon"},
    ],
    ids=["schedule", "groups", "muon"],
)
def test_an_opened_run_gives_what_the_probe_saw_at_its_last_step(settings):
    run = tw.Run.open(probed(tw.Recipe(epochs=2, lr=0.05, **settings)).path, mlp)
    assert_is_the_probes(diagnosed(run), run, 10)


def test_an_unfinished_run_is_measured_at_its_checkpoint():
    with pytest.raises(Stop):
        probed(checkpoint_every=6, hooks=[stop_at(8)])
    run = tw.Run.open(only_run().path, mlp)
    assert_is_the_probes(diagnosed(run), run, 6)


@pytest.mark.parametrize("every", [5, 4])  # the last checkpoint is before validation, or after
def test_the_last_weights_and_the_plateaus_rate_count_also_where_the_best_are_kept(every):
    plateau = {"schedule": "plateau", "schedule_args": {"patience": 0, "factor": 0.5}}
    recipe = tw.Recipe(epochs=3, lr=0.05, keep_best="val/loss", **plateau)
    wrong = [(x, (y + 1) % 3) for x, y in DATA]
    run = probed(recipe, val=wrong, checkpoint_every=every)
    best = copy.deepcopy(run.model)

    found = diagnosed(run)

    assert_same_bits(run.model, best)
    assert found.lr == run.history["lr"][-1] / 2 == 0.0125
    assert found.critical_rate == pytest.approx(run.history["critical_rate"][-1], rel=0.01)


class Swap:
    def after_step(self, state):
        if state.result.step == 4:
            state.model[0].requires_grad_(True)
            state.model[2].bias.requires_grad_(False)


def half_frozen():
    model = mlp()
    model[0].requires_grad_(False)
    return model


def test_parameters_that_were_frozen_and_unfrozen_on_the_way():
    run = probed(model=half_frozen, callbacks=[Swap()])
    opened = tw.Run.open(run.path, half_frozen)

    for one in (run, opened):
        assert_is_the_probes(diagnosed(one), run, 10)
        shutil.rmtree(run.path / "diagnostics")
    assert [p.requires_grad for p in opened.model.parameters()] == [False, False, True, True]


def test_without_the_optimizer_it_measures_along_the_gradient_and_says_why(capsys):
    cleaned = fit()
    shutil.rmtree(cleaned.path / "checkpoints")
    coded = fit(recipe=tw.Recipe(steps=3, schedule=lambda update: 0.02))
    frozen = fit(recipe=tw.Recipe(steps=4))
    frozen.model[0].requires_grad_(False)

    assert_is_of_the_gradient(diagnosed(cleaned), cleaned.model, "no checkpoint")
    assert "no checkpoint" in capsys.readouterr().err
    assert_is_of_the_gradient(diagnosed(frozen), frozen.model, "does not fit")
    assert_is_of_the_gradient(diagnosed(tw.Run.open(coded.path, mlp)), coded.model, "schedule")
    assert diagnosed(coded).lr == 0.02  # the run that `fit` returned remembers its recipe


def test_a_run_of_several_losses_is_measured_along_the_gradient():
    losses = {"generator": real_jobs.generator_loss, "critic": real_jobs.critic_loss}
    run = fit(real_jobs.Pair, losses, real_jobs.train_loader(), tw.Recipe(steps=2))
    arguments = losses["critic"], real_jobs.val_batches()
    assert_is_of_the_gradient(diagnosed(run, *arguments), run.model, "dict of losses", *arguments)


def test_it_is_stored_and_outlives_the_checkpoints(capsys):
    run = fit()
    found = diagnosed(run)
    shutil.rmtree(run.path / "checkpoints")
    capsys.readouterr()

    assert asdict(diagnosed(run)) == asdict(DiagnosticsStore(run.path).stability()) == asdict(found)
    assert not capsys.readouterr().err


def test_the_report_puts_each_measure_beside_its_limit():
    run = probed()
    found = diagnosed(run)

    charts, page = curve_charts([RunData(run)]), tw.report(run).read_text("utf-8")

    names = {name: [series.name for series in chart.series] for name, chart in charts.items()}
    assert names["critical_rate"] == ["critical rate", "learning rate"]
    assert names["preconditioned_sharpness"] == ["preconditioned sharpness", "edge of stability"]
    assert "edge" not in names
    assert f"critical rate of {found.critical_rate:.3g}. The learning rate is 0.05." in page
    assert "this rate is unstable, is 760." in page
    other = fit(recipe=tw.Recipe(steps=2))
    assert ">Stability<" not in tw.report(other).read_text("utf-8")
    assert "this rate is unstable, is 760." in tw.report([run, other]).read_text("utf-8")


@pytest.mark.parametrize(
    ("rate", "noise", "words"),
    [(0.0, math.inf, "points uphill"), (math.inf, math.nan, "at no rate that was tried")],
)
def test_values_that_are_not_finite_are_put_in_words(rate, noise, words):
    values = {"critical_rate": rate, "noise_scale": noise, "lr": 0.0, "edge": math.inf}
    found = tw.curvature.Stability(
        critical_sharpness=0, preconditioned_sharpness=3, samples=8, **values
    )
    text = describe_stability(found)
    assert words in text
    assert "inf" not in text
    assert "nan" not in text
