"""`replay`, against what a hook has seen while the run was trained."""

import copy
import json
import shutil
from pathlib import Path

import pytest
import torch
from support import incidents
from support.comparing import files_in
from support.features import FEATURES, NAMES, model_and_batches, spiking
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
    residual_net,
    samples,
    stop_at,
)
from support.processes import wait_until
from support.ranks import on_ranks
from support.real_jobs import CASES, train_loader
from torch.utils.data import DataLoader, Dataset, IterableDataset

import thalweg as tw
from thalweg.runs.maintenance import clean

RECIPE = tw.Recipe(steps=24, lr=0.05)


class Augmented(Dataset):
    """Gives each sample's index with it."""

    def __len__(self):
        return 44

    def __getitem__(self, index):
        x, y = samples(44)
        return x[index] + 0.1 * torch.randn(6), y[index], index


def first_two(model, batch):
    return loss(model, batch[:2])


def watched(make, loss, train, recipe, **options):
    """Return the run, and each step's result and weights."""
    torch.manual_seed(recipe.seed)
    model, seen = make(), {}

    def keep(result):
        seen[result.step] = result, copy.deepcopy(model.state_dict())

    run = fit(model, loss, train, recipe, hooks=[keep], **options)
    return tw.Run.open(run.path), seen


def assert_as_seen(made, seen):
    result, weights = seen[made.result.step]
    assert repr(made.result) == repr(result)
    assert_same_bits(made.model.state_dict(), weights)


@pytest.mark.slow
@pytest.mark.parametrize(("workers", "accumulate"), [(0, 1), (2, 1), (0, 4)])
def test_each_step_has_its_weights_batches_and_samples(workers, accumulate):
    train = DataLoader(Augmented(), 8, shuffle=True, num_workers=workers)
    recipe = tw.Recipe(steps=14, accumulate=accumulate, ema=0.9)
    run, seen = watched(noisy_net, first_two, train, recipe)
    before = files_in(run.path)

    for step in (1, 6, 7, 14) if workers else seen:
        made = tw.replay(run, noisy_net, first_two, train, step=step)
        assert_as_seen(made, seen)
        assert made.samples == torch.cat([batch[2] for batch in made.batches]).tolist()
        assert len(made.samples) == made.result.weight
    assert files_in(run.path) == before


@pytest.mark.many_cases
@pytest.mark.parametrize("feature", [name for name in FEATURES if name not in NAMES])
def test_a_feature_with_state_replays(feature):
    model, batches = model_and_batches(feature)
    job = model, spiking
    train, recipe = DataLoader(batches, None), tw.Recipe(steps=38, **FEATURES[feature])
    run, seen = watched(*job, train, recipe, val=batches[:2], snapshots=0)

    for step in (15, 34):
        made = tw.replay(run, *job, train, step=step, recipe=recipe, val=batches[:2])
        assert_as_seen(made, seen)
        assert made.samples == [(step - 1) % 16] or recipe.accumulate > 1


@pytest.mark.parametrize("name", ["groups", "step", "two losses", "plateau", "callback"])
def test_a_returned_run_remembers_its_recipe_validation_and_callbacks(name):
    case = CASES[name]
    options = case.options()
    run = case.fit(**options, checkpoint_every=7)
    states = [copy.deepcopy(one.state_dict()) for one in options.get("callbacks", ())]

    for step in (4, 20):
        made = tw.replay(run, case.model, case.loss, train_loader(), step=step)
    assert_same_bits(made.model, run.model)
    assert_same_bits([one.state_dict() for one in options.get("callbacks", ())], states)
    assert case.fit(**options).steps_trained == 0


@pytest.mark.many_cases
@pytest.mark.parametrize(
    "settings",
    [
        {"optimizer": torch.optim.RMSprop, "optimizer_args": {"alpha": 0.9}},
        {"groups": [tw.Group("0.*", optimizer="sgd", start=2)], "clip": tw.Clip(1, by="value")},
        {"schedule": tw.optim.WarmupCosine(peak=0.1, warmup_steps=2, decay_steps=9)},
        {"precision": "O2", "spike_guard": True, "lars": True, "skip_steps": [2]},
        FEATURES["freezing"],
    ],
)
def test_an_opened_run_needs_no_recipe_that_is_plain(settings):
    run = fit(residual_net, train=loader(), recipe=tw.Recipe(steps=14, **settings))
    made = tw.replay(run.path, residual_net, loss, loader(), step=14)
    assert_same_bits(made.model, run.model)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recipe": tw.Recipe(steps=3, schedule=lambda t: 0.1)}, "recipe's schedule.*recipe="),
        ({"recipe": tw.Recipe(steps=3, keep_best=True), "val": loader()}, "val="),
        (CASES["callback"].options() | {"recipe": tw.Recipe(steps=2)}, "callbacks="),
    ],
)
def test_an_opened_run_names_what_it_lacks(options, message):
    with pytest.raises(tw.ReplayError, match=message):
        tw.replay(fit(**options).path, mlp, loss, loader(shuffle=True), step=1)


def test_a_module_that_is_passed_keeps_its_weights_whichever_they_are():
    run, seen = watched(noisy_net, loss, loader(), RECIPE)
    trained = tw.Run.open(run.path, noisy_net).model
    before = copy.deepcopy(trained.state_dict())

    for step in (2, 17):
        assert_as_seen(tw.replay(run, trained, loss, loader(), step=step), seen)
    assert_same_bits(trained.state_dict(), before)


def test_other_initial_weights_are_named_if_the_run_has_no_snapshot():
    run = fit(train=loader(), snapshots=0)
    with pytest.raises(tw.ReplayError, match=r"step 1 .*no snapshot.*class or factory"):
        tw.replay(run, run.model, loss, loader(), step=2)


def test_a_stream_has_its_samples_numbered_in_the_epochs_order():
    class Stream(IterableDataset):
        def __iter__(self):
            return (Augmented()[index] for index in range(44))

    train = DataLoader(Stream(), 8)
    run, seen = watched(mlp, first_two, train, RECIPE)
    for step in (8, 18):
        assert_as_seen(made := tw.replay(run, mlp, first_two, train, step=step), seen)
        assert made.samples == made.batches[0][2].tolist()


def changed_sample():
    train = loader()
    train.dataset.tensors[0][17] += 1
    return train


def changed_from_13(model, batch, step):
    return loss(model, batch)["loss"] * (1 + (step >= 13))


@pytest.mark.parametrize(
    ("changes", "step", "words"),
    [
        ({"loss": changed_from_13}, 13, "its loss is"),
        ({"train": changed_sample()}, 13, "other content"),
        ({"train": loader(shuffle=True)}, 11, "other samples"),
        ({"recipe": tw.Recipe(steps=24, lr=0.04)}, 11, "its rate is 0.04, where 0.05"),
        ({"model": noisy_net}, 11, "does not fit"),
        ({"train": loader(batch_size=4)}, 11, "does not fit"),
    ],
)
def test_other_code_or_data_gets_the_first_step_that_differs(changes, step, words):
    run = fit(train=loader(), recipe=RECIPE)
    job = {"model": mlp, "loss": loss, "train": loader()} | changes
    with pytest.raises(tw.ReplayError, match=rf"step {step} .*{words}") as caught:
        tw.replay(run, **job, step=14)
    assert caught.value.step == step


@pytest.mark.parametrize(("snapshots", "step"), [(40, 11), (0, 12)])
def test_another_update_is_noticed_although_the_steps_own_numbers_agree(snapshots, step):
    run = fit(train=loader(), recipe=RECIPE, snapshots=snapshots)
    other = tw.Recipe(steps=24, lr=0.05, weight_decay=0.5)
    with pytest.raises(tw.ReplayError, match=f"step {step} "):
        tw.replay(run, mlp, loss, loader(), step=11, recipe=other)


def test_other_hardware_is_refused_unless_asked_for(capsys):
    run = fit(train=loader(), recipe=RECIPE)
    record = json.loads((run.path / "run.json").read_text())
    record["starts"][0]["device"] = "NVIDIA H100"
    (run.path / "run.json").write_text(json.dumps(record))

    with pytest.raises(tw.ReplayError, match=r"on NVIDIA H100, .*cannot match.*exact=False"):
        tw.replay(run, mlp, loss, loader(), step=14)
    assert tw.replay(run, mlp, changed_from_13, loader(), step=14, exact=False).result.step == 14
    assert "Step 13 is the first that differs" in capsys.readouterr().err


@pytest.mark.parametrize("step", [0, -1, 25])
def test_a_step_outside_the_run_gets_those_that_are_inside(step):
    with pytest.raises(tw.ReplayError, match=rf"Step {step} is not among.*from 1 to 24"):
        tw.replay(fit(recipe=RECIPE), mlp, loss, loader(shuffle=True), step=step)


def test_a_cleaned_run_says_what_is_still_possible_and_that_works():
    run = fit(train=loader(), recipe=RECIPE)
    clean(run.path, ["checkpoints"])

    with pytest.raises(tw.ReplayError, match=r"cleaned away.*Steps 1 to 5 .*resume=False"):
        tw.replay(run, mlp, loss, loader(), step=6)
    assert tw.replay(run, mlp, loss, loader(), step=5).result.loss == run.history["train/loss"][4]
    fresh = fit(train=loader(), recipe=RECIPE, resume=False)
    assert tw.replay(fresh, mlp, loss, loader(), step=6).result.loss == run.history["train/loss"][5]


def test_a_damaged_checkpoint_is_passed_over():
    run, seen = watched(mlp, loss, loader(), RECIPE)
    flip_bit(run.path / "checkpoints" / "step-00000010" / "model.safetensors")
    with pytest.warns(UserWarning, match="does not match its checksum"):
        assert_as_seen(tw.replay(run, mlp, loss, loader(), step=12), seen)


def test_a_run_that_has_failed_replays_beyond_its_last_checkpoint():
    with pytest.raises(Stop):
        fit(train=loader(), recipe=RECIPE, hooks=[stop_at(13)])
    made = tw.replay(only_run(), mlp, loss, loader(), step=13)
    assert_same_bits(made.model, fit(train=loader(), recipe=tw.Recipe(steps=13, lr=0.05)).model)


LIVE = """
import thalweg as tw
from support.jobs import fit, loader
fit(train=loader(), recipe=tw.Recipe(steps=10**6, lr=0.05), checkpoint_every=2)
"""


def test_a_run_that_is_training_replays_while_its_checkpoints_come_and_go(script):
    started = script(LIVE).start()
    try:
        wait_until(lambda: any(Path("runs").glob("*/checkpoints/step-*")))
        for _ in range(4):
            history = only_run().history
            made = tw.replay(only_run(), mlp, loss, loader(), step=history["step"][-1])
            assert made.result.loss == history["train/loss"][-1]
        assert only_run().status == "running"
    finally:
        started.process.kill()
        started.wait()


def test_a_run_without_digests_is_checked_by_its_losses():
    run, seen = watched(noisy_net, loss, loader(), RECIPE)
    for name in ("digests.bin", "samples.bin"):
        (run.path / name).unlink()

    assert_as_seen(tw.replay(run, noisy_net, loss, loader(), step=14), seen)
    with pytest.raises(tw.ReplayError, match=r"step 13 .*its loss"):
        tw.replay(run, noisy_net, loss, changed_sample(), step=14)


@pytest.mark.parametrize("step", [1, 50, 51, 150, 400])
def test_a_replay_makes_at_most_a_tenth_of_the_run_again(step, long_run):
    run, counted = long_run
    counted.take()
    tw.replay(run, incidents.net, counted, incidents.loader(), step=step)
    assert 1 < counted.take() <= 40 + 1  # and the trial pass


@pytest.fixture(scope="module")
def long_run(tmp_path_factory):
    counted, root = incidents.Counted(), tmp_path_factory.mktemp("long")
    yield incidents.fit(own=incidents.recipe(steps=400), loss=counted, root=root), counted
    shutil.rmtree(root)


@pytest.mark.slow
@pytest.mark.parametrize("shard", [False, True])
def test_two_ranks_replay_with_whole_batches(shard):
    def on_each():
        train = DataLoader(Augmented(), 8, shuffle=True)
        runs = [
            fit(noisy_net, first_two, train, tw.Recipe(steps=steps, accumulate=2), shard=shard)
            for steps in (9, 12)
        ]
        made = tw.replay(runs[1], noisy_net, first_two, train, step=9)
        return made.model.state_dict(), runs[0].model.state_dict(), made.batches, made.samples

    for weights, wanted, batches, indices in on_ranks(2, on_each):
        assert_same_bits(weights, wanted)
        assert [len(batch[0]) for batch in batches] == [8, 4]
        assert indices == torch.cat([batch[2] for batch in batches]).tolist()


@pytest.mark.slow
def test_the_ranks_of_a_run_are_started_for_it_and_another_count_is_refused():
    run = fit(noisy_net, train=loader(), devices=2)
    assert_same_bits(tw.replay(run, noisy_net, loss, loader(), step=10).model, run.model)
    with pytest.raises(tw.ReplayError, match=r"on 2 ranks of cpu.*cannot match"):
        tw.replay(run, noisy_net, loss, loader(), step=10, devices=1)
