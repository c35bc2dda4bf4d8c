import json
import random

import numpy as np
import pytest
import torch
from support.jobs import Stop, assert_same_bits, fit, loader, noisy_net, only_run, samples, stop_at

import thalweg as tw
from thalweg.core.probes import is_probed
from thalweg.runs import maintenance


def size(model):
    return {"size": model[0].weight.norm(), "noise": torch.rand(())}


def probed_steps(run, name="size"):
    history = run.history
    return history["step"][np.isfinite(history[name])].tolist()


def test_a_probe_is_logged_after_the_first_step_its_multiples_and_the_last():
    model, norms = noisy_net(), {}
    watch = [lambda result: norms.update({result.step: model[0].weight.norm().item()})]
    run = fit(model, probes=[tw.Probe(size, every=4)], hooks=watch)
    assert probed_steps(run) == [1, 4, 8, 10]
    assert run.history["step"].tolist() == list(range(1, 11))
    assert run.history["size"][[0, 3, 7, 9]].tolist() == [norms[s] for s in (1, 4, 8, 10)]
    assert run.summary["size"] == norms[10]
    assert maintenance.damage(run.path) == []


def test_a_reckless_probe_changes_no_bit_of_the_training():
    train = loader(shuffle=True, generator=torch.Generator().manual_seed(3))

    def reckless(model):
        assert not model.training
        assert all(p.grad is None for p in model.parameters())
        model.train()
        model(next(iter(train))[0]).sum().backward()
        torch.optim.SGD(model.parameters(), lr=1.0).step()
        model[0].requires_grad_(False).eval()
        return {"draw": random.random() + np.random.rand()}

    plain = fit(noisy_net, train=train, root="plain", histograms=0, snapshots=0)
    probed = fit(noisy_net, train=train, probes=[tw.Probe(reckless, every=1)])
    assert_same_bits(probed.model, plain.model)
    assert probed.id == plain.id


@pytest.mark.parametrize("stop", [4, 8, 10])
def test_a_resumed_run_holds_each_value_once(stop):
    options = {"probes": [tw.Probe(size, every=3)], "checkpoint_every": 5}
    unbroken = fit(noisy_net, root="unbroken", **options)
    with pytest.raises(Stop):
        fit(noisy_net, hooks=[stop_at(stop)], **options)
    run = fit(noisy_net, **options)
    rows = map(json.loads, (run.path / "metrics.jsonl").read_text().splitlines())
    assert [row["step"] for row in rows if "size" in row] == [1, 3, 6, 9, 10]
    np.testing.assert_array_equal(run.history["noise"], unbroken.history["noise"])


def test_a_run_that_goes_on_for_longer_loses_the_value_of_its_old_end():
    probes = [tw.Probe(size, every=4)]
    short = fit(probes=probes)
    longer = fit(recipe=tw.Recipe(epochs=3, lr=0.05), resume=short, probes=probes)
    assert probed_steps(longer) == [1, 4, 8, 12, 15]


def test_values_reach_the_trackers():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = fit(probes=[tw.Probe(size, every=5)], trackers=[tw.trackers.TensorBoard("board")])
    (events,) = run.path.parents[1].glob("board/**/events.*")
    points = EventAccumulator(str(events)).Reload().Scalars("size")
    assert [point.step for point in points] == [1, 5, 10]
    assert points[-1].value == pytest.approx(run.summary["size"])


def test_a_finished_run_says_that_it_lacks_the_values(capsys):
    fit()
    assert fit(probes=[tw.Probe(size)]).steps_trained == 0
    assert "no values of probes" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        ({"lr": 1.0}, "keeps for its own columns"),
        ({"val/loss": 1.0}, "keeps for its own columns"),
        ({"size": 1.0}, r"probes\[0\] and probes\[1\] both return 'size'"),
        ({"two": torch.ones(2)}, "one number"),
        ({"text": "1"}, "a real number"),
        ({3: 1.0}, "must be text"),
        (1.0, "a dict of numbers"),
    ],
)
def test_a_bad_probe_stops_the_run_at_its_first_step(returned, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit(probes=[tw.Probe(size), tw.Probe(lambda model: returned)])
    assert only_run().history["step"].tolist() == [1]


def test_bad_settings_are_refused_before_anything_is_written(tmp_path):
    with pytest.raises(TypeError, match=r"probes=\[tw.Probe"):
        fit(probes=[size])
    with pytest.raises(TypeError, match="one argument"):
        tw.Probe(lambda model, batch: {})
    with pytest.raises(ValueError, match="every must"):
        tw.Probe(size, every=0)
    assert not list(tmp_path.glob("runs/*"))


def test_a_probe_works_in_a_loop_of_ones_own_and_gives_the_gradients_back():
    model = noisy_net()
    model(samples()[0]).square().sum().backward()
    gradient = model[0].weight.grad
    values = gradient.clone()

    def slope(model):
        model(samples()[0]).sum().backward()
        return {"slope": model[4].bias.grad[0]}

    assert tw.Probe(slope)(model) == {"slope": 40.0}
    assert model[0].weight.grad is gradient
    assert torch.equal(gradient, values)


def test_no_column_of_the_trainer_is_taken_for_a_probes():
    train = loader()
    train.dataset.tensors[0][8] = torch.nan
    recipe = tw.Recipe(epochs=1, precision="fp16")
    history = fit(train=train, recipe=recipe, val=loader(), probes=[tw.Probe(size)]).history
    assert {"bad_batch", "loss_scale", "val/loss"} <= history.keys()
    assert {*filter(is_probed, history)} == {"size", "noise"}
