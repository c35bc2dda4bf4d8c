"""Callbacks. test_real_jobs.py compares one with a plain loop, also on two ranks."""

import os
import queue
import time
import uuid
from datetime import datetime, timedelta
from http import HTTPStatus
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support.jobs import Stop, StopAt, assert_same_bits, fit, loader, noisy_net, only_run, stop_at
from torch.nn.utils import prune

import thalweg as tw


class Shrink:
    def __init__(self, factor=0.5, count=0):
        self.factor, self.count = factor, count

    @torch.no_grad()
    def after_step(self, state):
        self.count += 1
        state.model[0].weight.mul_(self.factor ** (self.count % 2))

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class Watcher:
    def __init__(self):
        self.calls = []

    def after_step(self, state):
        self.calls.append(("step", state.step, state.result.step, dict(state.metrics)))

    def after_validation(self, state):
        self.calls.append(("val", state.step, state.result.step, dict(state.metrics)))


def test_callbacks_are_called_in_order_with_the_metrics_of_the_history():
    watcher = Watcher()
    run = fit(recipe=tw.Recipe(steps=3), val=loader(), val_every=2, callbacks=[watcher])

    events = [("step", 1), ("step", 2), ("val", 2), ("step", 3), ("val", 3)]
    assert [call[:3] for call in watcher.calls] == [(event, n, n) for event, n in events]
    for event, step, _, metrics in watcher.calls:
        names = [f"{'train' if event == 'step' else 'val'}/{n}" for n in ("loss", "accuracy")]
        assert metrics == {name: run.history[name][step - 1] for name in names}


def test_callbacks_run_after_the_averages_update():
    recipe = tw.Recipe(steps=1, ema=0.5)
    run, plain = fit(recipe=recipe, callbacks=[Shrink()]), fit(recipe=recipe)

    assert_same_bits(run.ema, plain.ema)
    assert_same_bits(run.model[0].weight, plain.model[0].weight / 2)


def test_stop_finishes_the_job_with_a_last_validation():
    run, again = (fit(val=loader(), callbacks=[StopAt(3)]) for _ in range(2))

    assert (run.status, run.steps_trained, again.steps_trained) == ("finished", 3, 0)
    assert np.isfinite(run.history["val/loss"]).tolist() == [False, False, True]
    assert_same_bits(again.model, fit(recipe=tw.Recipe(steps=3, lr=0.05)).model)


def test_a_run_that_a_callback_has_stopped_can_be_told_to_go_on():
    run = fit(callbacks=[StopAt(3)])
    assert_same_bits(fit(resume=run).model, fit(root="unbroken").model)


@pytest.mark.parametrize(
    "others",
    [
        list,
        lambda: [Shrink(0.6)],
        lambda: [Shrink(count=1)],
        lambda: [Shrink(), Shrink()],
        lambda: [StopAt(99)],
    ],
)
def test_other_callbacks_are_another_job(others):
    lists = [Shrink()], others(), [Shrink()]
    assert [fit(callbacks=callbacks).steps_trained for callbacks in lists] == [10, 10, 0]


class WithSetting:
    def __init__(self, setting):
        self.setting = setting

    def after_step(self, state):
        state.log_text("setting", str(self.setting))


@pytest.mark.parametrize(
    "settings",
    [
        (timedelta(minutes=2), timedelta(minutes=5)),
        (HTTPStatus.OK, HTTPStatus.GONE),
        ("10,20,30", "10,20,40"),
        ("00001111", "11110000"),
        ("2024-01-01", "2024-01-02"),
        (datetime(2024, 1, 1), datetime(2024, 1, 2)),
        (round(time.time(), -5), round(time.time(), -5) + 1e5),
    ],
    ids=range(7),
)
def test_a_setting_counts_although_it_looks_like_a_client_or_a_time(settings):
    assert [fit(callbacks=[WithSetting(one)]).steps_trained for one in settings] == [10, 10]


@pytest.mark.parametrize(
    "make",
    [
        *(time.time, time.time_ns, datetime.now, queue.Queue),
        lambda: f"samples-{datetime.now():%Y%m%d-%H%M%S.%f}",
        lambda: f"samples-a1{uuid.uuid4().hex}",
    ],
)
def test_a_time_of_the_start_a_random_id_or_a_client_does_not_count(make):
    assert [fit(callbacks=[WithSetting(make())]).steps_trained for _ in range(2)] == [10, 0]


def test_a_file_that_was_just_downloaded_counts_as_it_will_later(tmp_path):
    (vocabulary := tmp_path / "12fd25f77366fa6b.json").write_text("{}")
    fit(callbacks=[WithSetting(vocabulary)])
    os.utime(vocabulary, (0, 0))
    assert fit(callbacks=[WithSetting(vocabulary)]).steps_trained == 0


class Editing:
    def __init__(self, edit):
        self.edit = edit

    def after_step(self, state):
        if state.step == 3:
            self.edit(state.model)


@pytest.mark.parametrize(
    "edit",
    [
        lambda model: model.add_module("2", torch.nn.Linear(12, 3)),
        lambda model: prune.l1_unstructured(model[2], "weight", 0.5),
    ],
)
def test_a_callback_that_replaces_a_parameter_gets_an_error_at_that_step(edit):
    with pytest.raises(ValueError, match=r"replaced '2\.(bias|weight)' at step 3"):
        fit(callbacks=[Editing(edit)])


@pytest.mark.parametrize(
    ("edit", "name"),
    [
        (lambda model: model[2].weight.register_hook(torch.sign), "A hook of '2.weight'"),
        (lambda model: model[0].register_forward_hook(lambda *_: None), "A hook of '0'"),
        (lambda model: model.add_module("1", torch.nn.ReLU()), "The layer '1'"),
    ],
)
def test_a_hook_or_a_layer_that_a_callback_adds_is_named(edit, name, capsys):
    fit(callbacks=[Editing(edit)])
    assert f"{name} changes during training, and is not stored" in capsys.readouterr().err


def test_a_finished_job_gives_a_callback_the_state_that_it_ended_with():
    fit(callbacks=[Shrink()])
    fresh = Shrink()
    assert fit(callbacks=[fresh]).steps_trained == 0
    assert fresh.count == 10


def test_the_same_object_finds_its_run_again_as_in_a_notebook():
    callback = Shrink()
    with pytest.raises(Stop):
        fit(callbacks=[callback], checkpoint_every=3, hooks=[stop_at(5)])
    resumed, skipped = (fit(callbacks=[callback]) for _ in range(2))

    assert (resumed.steps_trained, skipped.steps_trained) == (7, 0)
    assert_same_bits(resumed.model, fit(callbacks=[Shrink()], root="unbroken").model)


def test_a_callbacks_random_draws_do_not_move_the_trainings_and_repeat_after_a_stop():
    class Drawing:
        def after_step(self, state):
            state.log_text("draw", f"{torch.rand(1).item()} {np.random.rand()}")

    def texts(run):
        return [path.read_text() for path in run.media["draw"].values()]

    unbroken = fit(noisy_net, callbacks=[Drawing()], root="unbroken")
    with pytest.raises(Stop):
        fit(noisy_net, callbacks=[Drawing()], checkpoint_every=3, hooks=[stop_at(5)])

    assert texts(fit(noisy_net, callbacks=[Drawing()])) == texts(unbroken)
    assert len(set(texts(unbroken))) == 10
    assert_same_bits(unbroken.model, fit(noisy_net).model)


def test_a_layer_that_a_callback_has_switched_to_eval_stays_so_after_a_stop():
    class FreezeNorm:
        def after_step(self, state):
            if state.step == 2:
                state.model[1].eval()

    job = {"model": noisy_net, "val": loader(), "callbacks": [FreezeNorm()]}
    with pytest.raises(Stop):
        fit(**job, checkpoint_every=3, hooks=[stop_at(5)])
    assert fit(**job).model[1].num_batches_tracked == 2


def test_an_attribute_that_changes_without_a_state_dict_is_named(capsys):
    class Counting:
        def __init__(self):
            self.count = 0

        def after_step(self, state):
            self.count += 1

    fit(callbacks=[Counting()], checkpoint_every=2)
    assert "count changes during training" in capsys.readouterr().err


def test_an_error_names_the_callback_and_the_step_and_loses_no_checkpoint():
    class Failing:
        def after_validation(self, state):
            raise KeyError("mine")

    with pytest.raises(KeyError) as caught:
        fit(val=loader(), callbacks=[Shrink(), Failing()], checkpoint_every=2)

    assert "callbacks[1].after_validation, at step 5" in caught.value.__notes__[0]
    assert only_run().status == "failed"
    assert list(only_run().path.glob("checkpoints/step-*4"))


@pytest.mark.slow
def test_callbacks_reach_the_processes_of_other_devices():
    callback = Shrink()
    run = fit(callbacks=[callback, StopAt(4)], devices=2)

    assert (run.steps_trained, callback.count) == (4, 4)
    alone = fit(callbacks=[Shrink(), StopAt(4)], root="alone")
    torch.testing.assert_close(run.model.state_dict(), alone.model.state_dict())


class Misspelt:
    def after_steps(self, state): ...


class OfLightning:
    def on_train_batch_end(self, *arguments): ...


class WithTwoArguments:
    def after_step(self, model, step): ...


@pytest.mark.parametrize(
    ("callbacks", "message"),
    [
        (Shrink(), "must be a list"),
        ([Shrink], r"Pass an instance: Shrink\(\)"),
        ([print], "A plain function goes into hooks="),
        ([Shrink(), Misspelt()], r"callbacks\[1\].*Did you mean after_step"),
        ([OfLightning()], "needs a method after_step"),
        ([WithTwoArguments()], "must take one argument"),
        ([SimpleNamespace(after_step=id, state_dict=dict)], "both state_dict and load_state_dict"),
        ([Shrink(count=object())], r"callbacks\[0\]\.state_dict\(\)"),
    ],
)
def test_a_callback_that_would_not_be_called_or_stored_is_refused(callbacks, message, tmp_path):
    with pytest.raises(TypeError, match=message):
        fit(callbacks=callbacks)
    assert not any(tmp_path.glob("runs/*"))
