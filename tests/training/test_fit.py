import copy
import math
import os
import pty
import random
import re
import subprocess
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from support.jobs import (
    Stop,
    assert_same_bits,
    fit,
    loader,
    loss,
    mlp,
    noisy_net,
    only_run,
    samples,
    stop_at,
)
from support.processes import SCRIPTS
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import thalweg as tw


def test_fit_equals_a_hand_written_loop():
    def train():
        return loader(38, shuffle=True, generator=torch.Generator().manual_seed(3))

    model = mlp()
    by_hand = copy.deepcopy(model)
    weights, biases = ([p for p in by_hand.parameters() if p.ndim == n] for n in (2, 1))
    groups = [{"params": weights}, {"params": biases, "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, weight_decay=0.1)
    batches, losses = train(), []
    for t, batch in enumerate(batch for _ in range(3) for batch in batches):
        rate = 1 / 3 + 2 / 3 * t / 3 if t < 3 else (1 + math.cos(math.pi * (t - 3) / 12)) / 2
        for group in optimizer.param_groups:
            group["lr"] = 0.05 * rate
        optimizer.zero_grad()
        losses.append(loss(by_hand, batch)["loss"])
        losses[-1].backward()
        nn.utils.clip_grad_norm_(by_hand.parameters(), 0.5)
        optimizer.step()

    recipe = tw.Recipe(epochs=3, lr=0.05, weight_decay=0.1, schedule="warmup_cosine", clip=0.5)
    run = fit(model, train=train(), recipe=recipe)

    assert run.model is model
    torch.testing.assert_close(model.state_dict(), by_hand.state_dict())
    np.testing.assert_allclose(run.history["train/loss"], [x.item() for x in losses], rtol=1e-5)


def test_validation_follows_each_epoch_and_the_last_step():
    val = loader(10, seed=1)
    run = fit(noisy_net, recipe=tw.Recipe(steps=12), val=val)
    history = run.history
    assert history["step"].tolist() == list(range(1, 13))
    assert history["epoch"].tolist() == [1] * 5 + [2] * 5 + [3] * 2
    assert history["step"][np.isfinite(history["val/loss"])].tolist() == [5, 10, 12]
    expected = loss(run.model.eval(), samples(10, seed=1))
    assert run.summary["val/loss"] == pytest.approx(expected["loss"].item())
    assert run.summary["val/accuracy"] == pytest.approx(expected["accuracy"].item())
    assert run.summary["train/loss"] == history["train/loss"][-1]


def test_validation_hooks_and_snapshots_leave_the_bits_alone():
    plain = fit(noisy_net, root="plain", snapshots=0)
    watched = fit(noisy_net, val=loader(shuffle=True), hooks=[lambda result: torch.rand(9)])
    assert watched.id == plain.id
    assert_same_bits(watched.model, plain.model)


def test_an_epochs_short_last_group_still_updates():
    results = []
    run = fit(recipe=tw.Recipe(epochs=2, accumulate=2), hooks=[results.append])
    assert [result.step for result in results] == [1, 2, 3, 4, 5, 6]
    assert run.history["epoch"].tolist() == [1, 1, 1, 2, 2, 2]


def test_the_seed_changes_the_run():
    first, second = (fit(recipe=tw.Recipe(epochs=1, seed=seed)) for seed in (0, 1))
    assert not torch.equal(first.model[0].weight, second.model[0].weight)


def test_a_finished_job_loads_its_weights_and_calls_no_hook():
    first, results = fit(noisy_net), []
    second = fit(noisy_net, hooks=[results.append])
    assert (first.steps_trained, second.steps_trained, results) == (10, 0, [])
    assert second.summary == first.summary
    assert_same_bits(second.model, first.model)


def test_a_changed_val_is_evaluated_again_without_training():
    fit(val=loader(seed=1))
    run = fit(val=loader(seed=2))
    assert run.steps_trained == 0
    assert run.summary["val/loss"] == pytest.approx(loss(run.model, samples(seed=2))["loss"].item())


def test_fit_leaves_the_callers_streams_and_settings_as_they_were():
    def observe():
        mode = torch.get_deterministic_debug_mode()
        return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1:3], mode

    before = observe()
    fit(noisy_net, val=loader())
    np.testing.assert_equal(observe(), before)


def test_a_model_loaded_in_eval_mode_trains_but_a_frozen_layer_stays_frozen():
    loaded, partly = noisy_net().eval(), noisy_net()
    partly[1].eval()
    fit(loaded)
    fit(partly)
    assert (loaded[1].num_batches_tracked, partly[1].num_batches_tracked) == (10, 0)
    assert (loaded.training, partly.training, partly[1].training) == (False, True, False)


def test_a_trainable_part_that_was_loaded_in_eval_mode_is_woken(capsys):
    model = nn.Sequential(noisy_net().eval(), nn.Sequential(nn.BatchNorm1d(3)).eval())
    model[1].requires_grad_(False)
    fit(model)
    assert (model[0][1].num_batches_tracked, model[1][0].num_batches_tracked) == (10, 0)
    assert "'0' came in eval mode" in capsys.readouterr().err


class Merging(nn.Linear):
    """Uses its adapter only in training mode, which it learns of through `train`, as LoRA does."""

    def __init__(self):
        super().__init__(6, 3)
        self.adapter, self.merged = nn.Parameter(torch.zeros(3)), False

    def train(self, mode=True):
        self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + (0 if self.merged else self.adapter)


def test_modes_are_switched_through_train():
    assert fit(Merging, val=loader()).model.adapter.abs().min() > 0


class Centring(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(3))

    def forward(self, model, batch):
        logits = model(batch[0])
        self.centre.lerp_(logits.detach().mean(0), 0.5)
        return F.cross_entropy(logits - self.centre, batch[1])


def test_a_losss_own_buffers_are_resumed_and_kept_from_validation():
    unbroken = fit(loss=Centring(), root="unbroken")
    with pytest.raises(Stop):
        fit(loss=Centring(), val=loader(), checkpoint_every=1, hooks=[stop_at(8)])
    assert_same_bits(fit(loss=Centring(), val=loader()).model, unbroken.model)


def test_parameters_outside_the_model_are_reported():
    temperature = nn.Parameter(torch.ones(()))
    with pytest.warns(UserWarning, match="1 trainable parameters outside the model"):
        fit(loss=lambda model, batch: temperature * loss(model, batch)["loss"])


def test_endless_overflow_stops_the_run_and_the_last_good_checkpoint_stays():
    def rate(update):
        return 1e30 if update == 11 else 0.01

    def deep():
        return nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 3))

    recipe = tw.Recipe(steps=99, optimizer="sgd", schedule=rate, max_skipped=20)
    with pytest.raises(FloatingPointError, match=r"20 steps in a row.*layer '1'"):
        fit(deep, recipe=recipe, checkpoint_every=5)
    run = tw.Run.open(only_run().path, deep)
    assert run.status == "failed"
    assert_same_bits(run.model, load_file(run.snapshots[10]))


def test_a_run_without_a_single_update_says_so():
    with pytest.warns(UserWarning, match="All 10 steps were skipped"):
        fit(loss=lambda model, batch: math.nan * loss(model, batch)["loss"])


def test_a_non_finite_step_is_skipped_and_recorded(capsys):
    x, y = samples()
    x[17] = math.nan
    run = fit(noisy_net, train=DataLoader(TensorDataset(x, y), 8))
    history = run.history
    assert history["step"][history["skipped"]].tolist() == [3, 8]
    assert (history["culprit"][2], history["phase"][2], history["culprit"][3]) == (
        "0",
        "input",
        None,
    )
    assert history["bad_batch"][history["skipped"]].tolist() == [2, 2]
    assert "Skipped step 3" in capsys.readouterr().err
    assert all(tensor.isfinite().all() for tensor in run.model.state_dict().values())


@pytest.mark.parametrize(
    ("error", "status"), [(Stop, "failed"), (KeyboardInterrupt, "interrupted")]
)
def test_a_stopped_run_says_so_and_opens_at_its_checkpoint(error, status):
    model, at_four = mlp(), {}

    def hook(result):
        if result.step == 4:
            at_four.update(copy.deepcopy(model.state_dict()))
        if result.step == 6:
            raise error

    with pytest.raises(error):
        fit(model, checkpoint_every=4, hooks=[hook])
    run = tw.Run.open(only_run().path, mlp)
    assert run.status == status
    assert run.summary["train/loss"] == run.history["train/loss"][5]
    assert_same_bits(run.model, at_four)


def test_a_run_opens_with_or_without_its_model():
    trained = fit(noisy_net, config={"width": 12, "data": Path("a")}, name="first try")
    assert trained.id.startswith("first-try-")
    opened = tw.Run.open(trained.path)
    assert (opened.id, opened.status, opened.steps_trained) == (trained.id, "finished", 0)
    assert (opened.config, opened.recipe["lr"]) == ({"width": 12, "data": "a"}, 0.05)
    with pytest.raises(RuntimeError, match=r"Run.open\(path, model="):
        _ = opened.model
    for model in (noisy_net, noisy_net()):
        assert_same_bits(tw.Run.open(trained.path, model).model, trained.model)
    assert_same_bits(load_file(trained.path / "model.safetensors"), trained.model)
    with pytest.raises(FileNotFoundError, match=trained.id):
        tw.Run.open("runs")


def test_a_compiled_model_is_stored_under_its_plain_names():
    model = mlp()
    model[0] = torch.compile(model[0], backend="eager")
    run = fit(torch.compile(model, backend="eager"))
    assert_same_bits(tw.Run.open(run.path, mlp).model[0].weight, model[0].weight)


@pytest.mark.parametrize("wrap", [partial(torch.compile, backend="eager"), nn.DataParallel])
def test_a_wrapped_model_resumes_a_plain_ones_run_and_the_other_way(wrap):
    unbroken = fit(root="unbroken", devices=["cpu"])
    for step, model in (4, mlp), (8, lambda: wrap(mlp())):
        with pytest.raises(Stop):
            fit(model, checkpoint_every=1, hooks=[stop_at(step)], devices=["cpu"])
    run = fit(devices=["cpu"])
    assert run.steps_trained == 3
    assert_same_bits(
        [*tw.Run.open(run.path, wrap(mlp())).model.parameters()], [*unbroken.model.parameters()]
    )


def test_a_newer_format_is_refused():
    path = fit().path / "run.json"
    path.write_text(path.read_text().replace('"format": 1', '"format": 2'))
    with pytest.raises(ValueError, match=r"format 2.*Upgrade"):
        tw.Run.open(path.parent)


def test_a_count_of_two_keeps_the_newest_checkpoints_until_the_end():
    with pytest.raises(Stop):
        fit(checkpoint_every="0.000001s", checkpoints=2, hooks=[stop_at(7)])
    folder = only_run().path / "checkpoints"
    assert sorted(path.name for path in folder.iterdir()) == ["step-00000005", "step-00000006"]
    fit(checkpoints=2)
    assert [path.name for path in folder.iterdir()] == ["step-00000010"]


def test_output_that_is_no_terminal_gets_plain_lines(capsys):
    fit(val=loader(), progress=True)
    out, err = capsys.readouterr()
    assert out == ""
    assert not {"\x1b", "\r"} & set(err)
    line = r"epoch 1/2  step 5/10  loss \S+  val/loss \S+ .* steps/s  0:00:\d\d left\n"
    assert re.search(line, err)


@pytest.mark.slow
def test_a_terminal_gets_a_bar():
    screen, terminal = pty.openpty()
    command = [sys.executable, SCRIPTS / "noisy.py", "runs", "--recipe", '{"epochs": 12}']
    env = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    with subprocess.Popen(command, stderr=terminal, stdout=subprocess.DEVNULL, env=env) as process:
        os.close(terminal)
        shown = b""
        with (
            os.fdopen(screen, "rb", buffering=0) as reader,
            suppress(OSError),
        ):  # Linux ends with EIO
            while chunk := reader.read(4096):
                shown += chunk
    assert process.returncode == 0
    text = re.sub(r"\x1b\[[\d;?]*\w", "", shown.decode())
    assert re.search(r"epoch \d+/12 [━╸╺ ]+ loss \S+  lr \S+  \S+ steps/s  \S+ left", text)


def per_sample(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1], reduction="none")


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"train": loader(0)}, ValueError, "train loader is empty: its dataset has 0 samples"),
        ({"train": loader(5, drop_last=True)}, ValueError, "drop_last=True.*batch_size=8.*has 5"),
        ({"val": loader(0)}, ValueError, "val loader is empty"),
        ({"val": [(torch.ones(2, 6),)]}, ValueError, "not enough values"),
        ({"train": loader().dataset}, TypeError, r"got TensorDataset. Wrap it: DataLoader\("),
        ({"train": tw.data.ResumableLoader(loader())}, TypeError, "the DataLoader behind it"),
        ({"train": {"a": loader(), "b": loader()}}, TypeError, "got dict. Pass a single one"),
        ({"val": [loader(), loader()]}, TypeError, "got a list of DataLoaders"),
        ({"train": loader(in_order=False)}, ValueError, "in_order=False"),
        ({"loss": per_sample}, ValueError, r"scalar, got a tensor of shape \(8,\).*\.mean\(\)"),
        ({"loss": lambda model, batch: None}, TypeError, "must be a scalar, got NoneType"),
        ({"loss": lambda model, batch: 1.0}, ValueError, r"without \.item\(\)"),
        ({"loss": lambda model, batch: {"los": 1}}, ValueError, r"\['los'\].*must be 'loss'"),
        ({"loss": nn.CrossEntropyLoss()}, TypeError, r"loss\(model, batch\).*CrossEntropyLoss"),
        ({"loss": nn.MSELoss}, TypeError, "MSELoss takes"),
        ({"loss": lambda p, t: F.mse_loss(p, t)}, AttributeError, r"as loss\(model, batch\)"),
        ({"loss": "MSE"}, ValueError, "Did you mean 'l2_loss'"),
        ({"hooks": [lambda step, loss: None]}, TypeError, "takes one argument"),
        ({"recipe": tw.Recipe(epochs=1, keep_best=True)}, ValueError, "fit needs val="),
        (
            {"recipe": tw.Recipe(epochs=1, keep_best="losss"), "val": loader()},
            ValueError,
            "Did you mean 'val/loss'",
        ),
        ({"loss": "hubber"}, ValueError, "Unknown loss 'hubber'. Did you mean 'huber_loss'"),
        ({"model": "mlp"}, TypeError, "must be an nn.Module"),
        ({"model": nn.Linear}, TypeError, "lambda: Net"),
        ({"model": nn.ReLU()}, ValueError, "nothing to train"),
        ({"recipe": {"epochs": 1}}, TypeError, "must be a Recipe"),
        ({"recipe": tw.Recipe(epochs=1, no_decay="*.wieght")}, ValueError, "matches no parameter"),
        ({"checkpoint_every": 0}, ValueError, "checkpoint_every.*got 0"),
        ({"checkpoint_every": "10 mins or so"}, ValueError, 'duration such as "30s"'),
        ({"snapshots": 2}, ValueError, "at least 3 snapshots"),
        ({"hooks": print}, TypeError, r"hooks=\[print\]"),
        ({"config": 3}, TypeError, "config must be a dict"),
        ({"name": ""}, ValueError, "name must be some text"),
        ({"devices": ["cuda:99"]}, ValueError, "no device 'cuda:99' here.*'cpu'"),
        ({"devices": ["cpu", "cuda:7"]}, ValueError, "no device .cuda:7. here. Choose from"),
        ({"devices": 10**12}, ValueError, "devices must be at most 1024"),
        ({"resume": "mlp-1"}, ValueError, "no run 'mlp-1' to resume"),
        ({"resume": 1}, TypeError, "resume must be True, False, or a run"),
        ({"root": f"{__file__}/runs"}, OSError, "Cannot write runs to .*test_fit.py/runs.*root="),
        ({"root": "/proc/runs"}, OSError, "Cannot write runs to /proc/runs"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(arguments, error, message):
    with pytest.raises(error, match=message):
        fit(**arguments)
    assert not list(Path().iterdir())
