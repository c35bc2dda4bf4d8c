"""The part "checks" of `diagnose`."""

import json
import re

import pytest
import torch
import torch.nn.functional as F
from support.checks import blobs, classify, kinds, loader, mlp, regress, seeded, values
from support.jobs import assert_same_bits
from support.ranks import on_ranks
from torch import nn

import thalweg as tw
from thalweg.runs.stored_checks import StoredChecks

RATE = "Learning rate and weight decay suit"
VAL = loader(*blobs(200, seed=1), batch_size=100)


def trained(train=None, model=mlp, loss=classify, val=VAL, fit=(), **recipe):
    train = loader(*blobs(320), batch_size=32, shuffle=True) if train is None else train
    recipe = tw.Recipe(**{"steps": 100, "lr": 0.02} | recipe)
    options = {"val": val, "progress": False, "histograms": 0, "checkpoints": 2} | dict(fit)
    return tw.fit(model, loss, train, recipe, **options), train


def diagnosed(run, train, loss=classify, data=VAL, **options):
    # With time to spare, the outcome does not depend on the machine's load.
    options = {"parts": ["checks"], "budget": "1h"} | options
    found = tw.diagnose(run, loss, data, train=train, **options)["checks"]
    assert not [reason for reason in found.untested.values() if "raised" in reason]
    return found


def test_a_sound_run_passes_and_is_left_as_it_was():
    run, train = trained()
    weights = {name: value.clone() for name, value in run.model.state_dict().items()}
    files, stream = {p: p.read_bytes() for p in run.path.rglob("*.*")}, torch.get_rng_state()

    found = diagnosed(run, train)

    assert found == []
    assert {RATE, "No wrong labels", "Labels belong to their inputs"} <= {*found.passed}
    assert_same_bits(run.model.state_dict(), weights)
    assert torch.equal(torch.get_rng_state(), stream)
    assert {path: path.read_bytes() for path in files} == files
    assert [*run.path.parent.iterdir()] == [run.path]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "kind"),
    [
        ({"lr": 1e-5}, "lr_too_low"),
        ({"lr": 30.0}, "lr_too_high"),
        ({"optimizer": "adam", "weight_decay": 10.0}, "decay_too_high"),
    ],
)
def test_a_finding_on_a_setting_quotes_a_fork_that_fit_makes_again(recipe, kind):
    data = loader(*blobs(320, apart=0.7), batch_size=32, shuffle=True)
    val = loader(*blobs(200, seed=1, apart=0.7))
    run, train = trained(data, val=val, **recipe)
    (finding,) = diagnosed(run, train, data=val)
    assert finding.kind == kind

    pattern = r"with (\w+)=(\S+) in place.* to (\S+) in (\d+) steps"
    name, value, quoted, steps = re.search(pattern, finding.evidence).groups()
    fork, _ = trained(data, val=val, **recipe | {name: float(value), "steps": int(steps)})
    last = torch.tensor(fork.history["train/loss"][-5:])
    assert float(last.median()) == pytest.approx(float(quoted), rel=0.01)


def test_a_schedule_of_the_users_is_scaled_but_an_opened_run_lacks_it():
    run, train = trained(lr=1e-3, schedule=lambda update: 1e-6)
    assert "times the schedule's rates" in diagnosed(run, train)[0].evidence

    (run.path / "diagnostics" / "checks.json").unlink()
    opened = diagnosed(tw.Run.open(run.path, model=mlp), train)
    assert "its recipe's schedule" in opened.untested[RATE]
    assert kinds(diagnosed(run, train)) == ["lr_too_low"]


@pytest.mark.many_cases
@pytest.mark.parametrize(
    "options",
    [
        {"fit": {"snapshots": 0}},
        {"schedule": "warmup_cosine", "early_stopping": tw.EarlyStopping(patience=50)},
        {"groups": [tw.Group("0.*", lr=1e-7)], "precision": "bf16", "accumulate": 2},
        {"fit": {"devices": 2}},
    ],
    ids=["no snapshots", "steered", "groups", "two ranks"],
)
def test_any_run_can_be_forked_at_another_rate(options):
    assert kinds(diagnosed(*trained(lr=1e-6, steps=40, **options))) == ["lr_too_low"]


def test_a_fork_is_judged_by_its_own_steps():
    parent, train = trained(steps=3)
    fork, _ = trained(train, lr=1e-6, steps=60, fit={"fork": (parent, 3), "checkpoints": 12})
    (finding,) = diagnosed(fork, train)
    assert 3 <= int(re.match(r"A fork at step (\d+)", finding.evidence)[1]) < 10


def test_a_rate_is_not_judged_with_another_loss_than_the_runs():
    def doubled(model, batch):
        return 2 * classify(model, batch)

    run, train = trained(lr=1e-5)
    found = diagnosed(tw.Run.open(run.path, mlp), train, doubled)
    assert (found, "not the run's" in found.untested[RATE]) == ([], True)
    assert kinds(diagnosed(run, train, doubled)) == ["lr_too_low"]  # which remembers its own


def test_learning_the_mean_of_the_targets_does_not_excuse_a_rate():
    def data(seed):
        x, y = values(320, seed)
        return loader(x, y + 30, batch_size=32)

    options = {"optimizer": "sgd", "lr": 1e-3, "groups": [tw.Group("bias", lr=0.05)]}
    run, train = trained(data(0), lambda: nn.Linear(6, 1), regress, data(1), **options)
    assert run.history["train/loss"][-1] < run.history["train/loss"][0] / 500
    assert kinds(diagnosed(run, train, regress, data(1))) == ["lr_too_low"]


def test_a_mistake_that_explains_a_poor_loss_is_named_in_place_of_the_rate():
    run, train = trained(model=lambda: nn.Sequential(mlp(), nn.Softmax(1)), lr=1e-5)
    found = diagnosed(run, train)
    assert kinds(found) == ["double_softmax"]
    assert "double_softmax" in found.untested[RATE]
    assert kinds(tw.findings(run.path))[0] == "double_softmax"


def by_hand(model, batch):
    return -(model(batch[0]).log_softmax(1) * F.one_hot(batch[1], 3)).sum(1).mean()


@pytest.mark.parametrize("loss", [classify, by_hand])
def test_wrong_labels_are_listed_by_their_index_and_shown(loss):
    (x, y), wrong = blobs(320, apart=4), torch.randperm(320, generator=seeded())[:20]
    y[wrong] = (y[wrong] + 1) % 3
    val = loader(*blobs(200, seed=1, apart=4))
    run, train = trained(loader(x, y, batch_size=32, shuffle=True), loss=loss, val=val)

    (finding,) = diagnosed(run, train, loss, val)

    assert finding.kind == "suspect_samples"
    assert sorted(finding.samples) == sorted(wrong.tolist())
    previews = StoredChecks.read(run.path).previews["suspect_samples"]
    assert [one.index for one in previews] == [str(index) for index in finding.samples[:8]]
    assert f"the value {y[finding.samples[0]]}" in previews[0].caption


def test_overlapping_classes_and_one_that_is_never_learnt_have_no_wrong_labels():
    def data(count, seed):
        x, y = blobs(count, seed, apart=0.6)
        y[::40] = 3
        return loader(x, y, batch_size=64, shuffle=True)

    run, train = trained(data(1280, 0), lambda: mlp(4), val=data(320, 1))
    assert "No wrong labels" in diagnosed(run, train).passed


def test_targets_that_the_model_contradicts_are_listed():
    x, y = values(320)
    wrong = y.abs().argsort()[-6:]
    y[wrong] *= -2
    val = loader(*values(200, seed=1))
    run, train = trained(loader(x, y, batch_size=32), lambda: mlp(1), regress, val, steps=200)
    (finding,) = diagnosed(run, train, regress, val)
    assert sorted(finding.samples) == sorted(wrong.tolist())


@pytest.mark.parametrize("seed", range(3))
def test_a_tail_that_the_model_is_still_learning_has_no_wrong_targets(seed):
    x = torch.randn(1000, 6, generator=seeded(seed))
    data = loader(x, x[:, 0].exp(), batch_size=50)
    run, train = trained(data, lambda: mlp(1), regress, None)
    assert "No wrong labels" in diagnosed(run, train, regress, data).passed


def test_labels_that_belong_to_other_inputs_are_found():
    (x, y), val = blobs(320), blobs(200, seed=1)
    val = loader(val[0], val[1].roll(1))
    run, train = trained(loader(x, y.roll(1), batch_size=32), val=val)
    assert kinds(diagnosed(run, train, data=val)) == ["misaligned_labels"]


def test_the_training_set_may_be_what_is_diagnosed():
    run, train = trained(val=None, steps=3)
    part = loader(*(tensor[:64] for tensor in train.dataset.tensors))
    for data in (train, part, list(part)):
        found = diagnosed(run, train, data=data)
        assert (found, found.untested[RATE]) == ([], "there are too few steps")
    leaky, _ = trained(train, val=part, steps=4)
    assert kinds(diagnosed(leaky, train)) == ["val_overlap"]


def test_one_loss_of_several_stands_for_all_if_the_run_remembers_them():
    def critic(model, batch):
        return model["critic"](model["actor"](batch[0]).detach()).square().mean()

    def actor(model, batch):
        return model["critic"](model["actor"](batch[0])).mean()

    def model():
        return nn.ModuleDict({"actor": mlp(6), "critic": mlp(1)})

    run, train = trained(model=model, loss={"critic": critic, "actor": actor}, steps=3)
    assert "Gradients reach all weights" in diagnosed(run, train, critic).passed
    opened = diagnosed(tw.Run.open(run.path, model), train, critic)
    assert (opened, "several losses" in opened.untested["Gradients reach all weights"]) == (
        [],
        True,
    )


def test_the_checks_are_made_once_for_the_same_inputs_and_again_if_their_file_is_damaged(capfd):
    def times_made():
        return capfd.readouterr().err.count("The checks: ")

    run, train = trained(steps=3)
    first = diagnosed(run, train)
    assert (diagnosed(run, train).passed, times_made()) == (first.passed, 1)

    diagnosed(run, loader(*blobs(64)))
    (run.path / "diagnostics" / "checks.json").write_text("{")
    diagnosed(run, loader(*blobs(64)))
    assert times_made() == 2


def test_checks_that_ran_out_of_time_are_listed_and_made_again():
    run, train = trained(lr=1e-5)
    assert diagnosed(run, train, budget=1e-9).untested[RATE] == "the budget was used up"
    assert kinds(diagnosed(run, train)) == ["lr_too_low"]


def test_a_file_from_a_later_release_is_refused():
    run, train = trained(steps=3)
    diagnosed(run, train)
    path = run.path / "diagnostics" / "checks.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 2}))
    with pytest.raises(ValueError, match="Upgrade Thalweg"):
        StoredChecks.read(run.path)


def test_train_adds_the_checks_to_any_parts():
    run, train = trained(steps=3)
    assert [*tw.diagnose(run, classify, VAL, parts=["spectrum"])] == ["spectrum"]
    assert {*tw.diagnose(run, classify, VAL, parts=["spectrum"], train=train)} == {
        "spectrum",
        "checks",
    }


@pytest.mark.slow
def test_under_several_ranks_all_get_the_findings():
    run, train = trained(model=lambda: nn.Sequential(mlp(), nn.Softmax(1)), steps=3)
    assert on_ranks(2, lambda: kinds(diagnosed(run, train))) == [["double_softmax"]] * 2


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"parts": ["checks"]}, "train="),
        ({"budget": 5}, "train="),
        ({"parts": ["cheks"]}, "checks"),
        ({"train": VAL, "budget": -1}, "budget"),
        ({"train": VAL, "planes": {"checks": None}}, "is taken"),
    ],
)
def test_a_bad_argument_is_named(options, words):
    run, _ = trained(steps=3)
    with pytest.raises(ValueError, match=words):
        tw.diagnose(run, classify, VAL, **options)
