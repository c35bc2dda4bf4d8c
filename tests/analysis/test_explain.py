"""`explain` on planted incidents. benchmarks/incidents.py has more, in larger models."""

import base64
import io
import math

import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from support.incidents import (
    BAD_SAMPLE,
    BAD_STEP,
    Counted,
    bad_steps,
    burst,
    fit,
    loader,
    loss,
    net,
    pairs,
    recipe,
)
from support.jobs import assert_same_bits, only_run
from support.ranks import on_ranks
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import thalweg as tw
from thalweg.runs.explanations import read_explanations
from thalweg.runs.maintenance import damage


def explained(train, own=None, model=net, loss=loss, step=None, **options):
    run = fit(train, own, model, loss, **options)
    return run, tw.explain(run, model, loss, train, step=step)


def assert_remedy_works(run, found, train, model=net, **options):
    fork = fit(train, found.remedy, model, fork=(run, found.fork_step), **options)
    assert bad_steps(run)
    assert not bad_steps(fork)
    assert not bad_steps(fit(train, found.remedy, model, **options))
    return fork


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({}, {}),
        ({}, {"num_workers": 2}),
        ({"accumulate": 2}, {"batch_size": 4}),
        ({"ema": 0.9, "groups": [tw.Group("0.*", lr=0.02, start=3)], "clip": 1.0}, {}),
        ({"spike_guard": True}, {}),
    ],
)
@pytest.mark.parametrize("label", [300.0, math.nan])
def test_a_bad_sample_is_named_and_its_step_is_passed_over(label, settings, options):
    train = loader(label, **options)
    run, found = explained(train, recipe(**settings))

    assert (found.step, found.cause, found.samples) == (BAD_STEP, "data", [BAD_SAMPLE])
    assert (found.remedy.skip_steps, found.fork_step) == ((BAD_STEP,), BAD_STEP - 1)
    assert_remedy_works(run, found, train)


def test_a_spike_whose_step_float16_has_skipped_is_explained():
    run, found = explained(loader(3e3), recipe(precision="fp16"))
    assert run.history["skipped"][BAD_STEP - 1]
    assert (found.step, found.cause, found.samples) == (BAD_STEP, "data", [BAD_SAMPLE])


def test_what_the_trial_has_reached_is_what_the_fork_gives():
    train = loader(300.0)
    run, found = explained(train)
    losses = assert_remedy_works(run, found, train).history["train/loss"]

    reached = sorted(losses[BAD_STEP + 10 : BAD_STEP + 15])[2]
    assert f"step {BAD_STEP + 15} without a bad step, at a loss of about {reached:.4g}" in str(
        found
    )


@pytest.mark.parametrize("batch_size", [8, 320])
def test_several_samples_come_worst_first_also_in_a_large_batch(batch_size):
    x, y = pairs(40 * batch_size)
    planted = [30 * batch_size + row for row in (7, 0, 4)]
    y[planted] = torch.tensor([[900.0], [-800.0], [700.0]])
    counted, train = Counted(), DataLoader(TensorDataset(x, y), batch_size)
    run = fit(train, recipe(steps=40), loss=counted)
    counted.take()

    assert {*tw.explain(run, net, counted, train).samples} == {*planted}
    assert counted.take() <= 5 + 200


@pytest.mark.slow
def test_a_sample_that_comes_back_is_passed_over_in_each_epoch():
    train = loader(300.0, shuffle=True)
    _, found = explained(train, recipe(steps=240))

    assert (found.cause, found.samples, len(found.remedy.skip_steps)) == ("data", [BAD_SAMPLE], 3)
    assert not bad_steps(fit(train, found.remedy))


@pytest.mark.slow
def test_bad_batches_in_a_row_are_passed_over_together():
    train = loader(300.0, samples=range(BAD_SAMPLE - 5, BAD_SAMPLE + 19))
    run, found = explained(train, recipe(clip=1.0))
    assert (found.cause, found.remedy.skip_steps) == ("data", (54, 55, 56))
    assert_remedy_works(run, found, train)


def test_a_huge_input_is_first_under_batch_norm_and_names_its_layer():
    def normed():
        return nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.Linear(16, 1))

    train = loader()
    train.dataset.tensors[0][BAD_SAMPLE, 1] = math.inf
    _, found = explained(train, model=normed)
    assert (found.cause, found.samples[0], found.layers[0]) == ("data", BAD_SAMPLE, "0")


def test_a_gradient_that_is_not_finite_under_a_finite_loss_names_its_sample():
    def rooted(model, batch):
        return loss(model, batch) + 0.01 * (model(batch[0]) * batch[1]).abs().sqrt().mean()

    _, found = explained(loader(0.0), loss=rooted)
    assert (found.step, found.cause, found.samples) == (BAD_STEP, "data", [BAD_SAMPLE])


def test_a_stream_gives_the_samples_place():
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(loader(300.0).dataset)

    _, found = explained(DataLoader(Stream(), 8))
    assert (found.cause, found.samples, found.remedy.skip_steps) == ("data", [BAD_SAMPLE], (54,))


@pytest.mark.slow
@pytest.mark.parametrize("groups", [[], [tw.Group("0.*", lr=1.5)]])
def test_a_burst_in_the_rate_is_the_states_fault_and_is_held_down(groups):
    counted, train = Counted(), loader()
    run = fit(train, recipe(schedule=burst, groups=groups), loss=counted)
    counted.take()
    found = tw.explain(run, net, counted, train)

    assert (found.step, found.cause, found.samples) == (52, "state", [])
    assert counted.take() <= 8 + 200
    assert "rate rose from 0.01 to 3" in found.evidence
    history = assert_remedy_works(run, found, train, loss=counted).history
    assert {*history["lr"]} == {0.01}
    assert not groups or {*history["lr/0.*"]} == {run.history["lr/0.*"][0]}


@pytest.mark.slow
def test_a_run_that_has_diverged_and_failed_gets_a_lower_rate():
    rising = {"schedule": "wsd", "schedule_args": {"warmup": 60, "decay": 0}, "lr": 0.9}
    with pytest.raises(FloatingPointError):
        fit(own=recipe(optimizer="sgd", max_skipped=3, **rising))
    found = tw.explain(only_run().path, net, loss, loader())

    assert found.cause == "state"
    assert found.remedy.lr in (0.3, 0.09)
    assert "edge of stability" in found.evidence


class Scale:
    def after_step(self, state):
        if state.step == 50:
            state.model[3].weight.data *= 30


def test_a_layer_that_has_grown_is_named_and_no_remedy_is_made_up():
    _, found = explained(loader(), callbacks=[Scale()])
    assert (found.step, found.cause, found.layers[0], found.remedy) == (51, "state", "3", None)
    assert "failed at step 51" in found.next_step


def test_a_batch_that_is_bad_only_in_this_state_is_both():
    def sensitive(model, batch, step):
        return loss(model, batch) + 50 * (step > 45) * (batch[1] == 0.123).float().mean()

    _, found = explained(loader(0.123), loss=sensitive)
    assert (found.cause, found.samples, found.remedy.skip_steps) == ("both", [BAD_SAMPLE], (54,))


@pytest.mark.slow
@pytest.mark.parametrize("factor", [1e3, math.nan])
@pytest.mark.parametrize("step", [49, 54])
def test_a_fault_that_happened_once_is_not_reproduced(factor, step):
    def once(model, batch, step, bad=step):
        return loss(model, batch) * (factor if step == bad else 1)

    run = fit(loss=once)
    found = tw.explain(run, net, loss, loader())

    assert (found.step, found.cause, found.samples, found.remedy) == (
        step,
        "not_reproduced",
        [],
        None,
    )
    assert not bad_steps(fit(fork=(run, found.fork_step)))


class Corruption:
    """Scales the last layer after a step, but only the first time that the step is made."""

    __fingerprint__ = "corruption"

    def __init__(self, step, factor):
        self.factors = {step: factor}

    def after_step(self, state):
        state.model[3].weight.data *= self.factors.pop(state.step, 1)


@pytest.mark.slow
@pytest.mark.parametrize("step", [47, 48, 50])  # step 48 has a checkpoint
def test_weights_that_were_corrupted_once_are_not_reproduced(step):
    callbacks = [Corruption(step, 30)]
    run, found = explained(loader(), callbacks=callbacks)

    assert (found.step, found.cause) == (step + 1, "not_reproduced")
    assert not bad_steps(fit(fork=(run, found.fork_step), callbacks=callbacks))


def test_a_sample_that_was_misread_once_is_not_reproduced():
    found = tw.explain(fit(loader(300.0)), net, loss, loader())
    assert found.cause == "not_reproduced"
    assert "its batches have other content" in found.evidence


@pytest.mark.parametrize(
    "changes", [{"loss": lambda *both: 2 * loss(*both)}, {"train": loader(400.0)}]
)
def test_another_job_is_refused(changes):
    job = {"model": net, "loss": loss, "train": loader(300.0)}
    with pytest.raises(tw.ReplayError, match="is the first that differs"):
        tw.explain(fit(loader(300.0)), **job | changes)


@pytest.mark.slow
def test_the_gravest_is_the_default_and_another_can_be_named():
    train = loader(300.0)
    train.dataset.tensors[1][201] = 100.0
    run, found = explained(train, recipe(clip=1.0))
    assert (found.step, tw.explain(run, net, loss, train, step=26).samples) == (BAD_STEP, [201])


@pytest.mark.slow
@pytest.mark.parametrize("sample", [3, 11, 639])
def test_the_first_and_the_last_steps_can_be_explained(sample):
    _, found = explained(loader(math.nan, samples=[sample]))
    assert (found.step, found.cause, found.samples) == (sample // 8 + 1, "data", [sample])


@pytest.mark.slow
@pytest.mark.parametrize("step", [30, 50, 53, 60])
def test_a_fork_is_explained_wherever_it_has_started(step):
    train = loader(300.0)
    fork = fit(train, recipe(lr=0.005), fork=(fit(train), step))
    found = tw.explain(fork, net, loss, train)
    assert (found.step, found.cause, found.samples) == (BAD_STEP, "data", [BAD_SAMPLE])


@pytest.mark.slow
def test_a_healthy_run_or_step_has_nothing_to_explain():
    with pytest.raises(ValueError, match="no spike and no non-finite step"):
        explained(loader())
    with pytest.raises(ValueError, match=r"step 30 stands out.*begin at 54"):
        explained(loader(300.0), step=30)


def test_it_stores_its_result_and_changes_nothing_else():
    train = loader(300.0)
    run = fit(train)
    weights = {name: tensor.clone() for name, tensor in run.model.state_dict().items()}
    before = {path: path.read_bytes() for path in run.path.rglob("*") if path.is_file()}
    found = tw.explain(run, run.model, loss, train)

    (stored,) = read_explanations(run.path, run.history).values()
    assert (stored.cause, stored.remedy.applied_to(recipe())) == ("data", found.remedy)
    assert all(path.read_bytes() == content for path, content in before.items())
    assert [path.name for path in run.path.parent.iterdir()] == [run.id]
    assert_same_bits(run.model.state_dict(), weights)
    assert (damage(run.path), fit(train).steps_trained) == ([], 0)


def test_an_image_and_a_text_are_kept_for_the_report():
    def of_images(model, batch):
        return F.mse_loss(model(batch["image"].flatten(1)[:, :4]), batch["label"])

    images = torch.rand(320, 1, 8, 8, generator=torch.Generator().manual_seed(0))
    rows = [
        {"image": one, "label": torch.ones(1), "name": f"<b>{i}"} for i, one in enumerate(images)
    ]
    rows[250] |= {"label": torch.full((1,), 300.0), "image": torch.eye(8)[None] * 255}
    run, _ = explained(DataLoader(rows, 8), recipe(steps=40), loss=of_images)

    (preview,) = read_explanations(run.path, run.history)[32].previews
    picture = Image.open(io.BytesIO(base64.b64decode(preview.image))).convert("L")
    assert list(picture.tobytes()) == (255 * torch.eye(8)).flatten().tolist()
    assert (preview.index, preview.text) == ("250", "<b>250")
    assert "64 values from 0 to 255; the value 300" in preview.caption


@pytest.mark.slow
def test_graphs_which_have_no_rows_are_loaded_one_by_one():
    from torch_geometric.data import Data
    from torch_geometric.loader import DataLoader as GraphLoader
    from torch_geometric.nn import global_mean_pool

    def pooled(model, batch):
        return F.mse_loss(global_mean_pool(model(batch.x), batch.batch), batch.y)

    x, y = loader(300.0).dataset.tensors
    graphs = [Data(x=row.expand(2 + i % 3, 4), y=y[i : i + 1]) for i, row in enumerate(x)]
    _, found = explained(GraphLoader(graphs, 8), loss=pooled)
    assert (found.cause, found.samples) == ("data", [BAD_SAMPLE])


@pytest.mark.slow
@pytest.mark.parametrize("shard", [False, True])
def test_two_ranks_find_the_same(shard):
    def on_each():
        data = explained(loader(300.0), shard=shard)[1]
        state = explained(loader(), shard=shard, callbacks=[Scale()])[1]
        return data.cause, data.samples, data.remedy.skip_steps, state.cause, state.layers[0]

    assert on_ranks(2, on_each) == [("data", [BAD_SAMPLE], (BAD_STEP,), "state", "3")] * 2


@pytest.mark.slow
def test_it_starts_as_many_ranks_as_the_run_had():
    _, found = explained(loader(300.0), devices=2)
    assert (found.cause, found.samples, found.remedy.skip_steps) == ("data", [BAD_SAMPLE], (54,))
