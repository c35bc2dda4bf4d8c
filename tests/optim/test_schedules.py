import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.jobs import fit, loader, loss, reference

import thalweg as tw
from thalweg.optim import WarmupCosine


def build(form, a):
    if form == "constant":
        return tw.optim.constant(a["lr"])
    if form == "preset":
        return tw.optim.warmup_cosine(a["lr"], a["total_steps"])
    steps = {name: a[name] for name in ("warmup_steps", "decay_steps")}
    if form == "total":
        rates = {"start": a["init_value"], "peak": a["peak_value"], "end": a["end_value"]}
        return WarmupCosine(**rates, **steps, includes_warmup=True)
    rates = {"start": a["start_lr"], "peak": a["max_lr"], "end": a["min_lr"]}
    return WarmupCosine(**rates, **steps, offset=a["offset"])


@pytest.mark.parametrize("case", reference("schedules")["cases"], ids=lambda case: case["id"])
def test_rates_match_the_reference(case):
    rates = list(map(build(case["form"], case["args"]), case["steps"]))
    np.testing.assert_allclose(rates, case["expected"], rtol=case["rtol"], atol=case["atol"])


@pytest.mark.parametrize(
    "options", [{"decay_steps": 0}, {"decay_steps": 5, "includes_warmup": True}]
)
def test_a_fall_of_no_length_is_refused(options):
    with pytest.raises(ValueError, match="decay_steps must be a whole number of at least"):
        WarmupCosine(peak=1, warmup_steps=5, **options)


@pytest.mark.parametrize(
    "schedule",
    [
        lambda update: (update + 1) / 10,
        WarmupCosine(peak=0.4, warmup_steps=4, decay_steps=9, offset=1),
    ],
)
def test_a_recipe_takes_any_function(schedule):
    run = fit(recipe=tw.Recipe(steps=4, schedule=schedule))
    assert run.history["lr"].tolist() == pytest.approx([0.1, 0.2, 0.3, 0.4])


def test_a_function_is_part_of_the_identity():
    def falling(rate):
        return tw.Recipe(steps=2, schedule=lambda update: rate / (1 + update))

    assert [fit(recipe=falling(rate)).steps_trained for rate in (0.1, 0.2, 0.1)] == [2, 2, 0]


def test_a_function_that_returns_no_rate_is_refused():
    with pytest.raises(ValueError, match="schedule's rate must be a finite number >= 0, got -1"):
        fit(recipe=tw.Recipe(steps=2, schedule=lambda update: -update))


@given(st.integers(1, 50), st.integers(0, 50), st.integers(0, 50), st.floats(0, 1))
def test_warmup_stable_decay_joins_its_corners_by_straight_lines(rise, rest, fall, end):
    updates = rise + rest + fall
    schedule = tw.optim.warmup_stable_decay(2.0, updates, warmup=rise, decay=fall, end=end)

    corners = [-1, rise - 1, rise + rest, updates], [0, 2, 2, end if fall else 2]
    wanted = np.interp(range(updates), *corners)
    np.testing.assert_allclose([*map(schedule, range(updates))], wanted)


def test_linear_decay_after_its_warm_up_is_that_of_transformers():
    from transformers import get_linear_schedule_with_warmup

    optimizer = torch.optim.SGD([torch.zeros(1)], 1.0)
    (theirs,) = get_linear_schedule_with_warmup(optimizer, 3, 10).lr_lambdas
    recipe = tw.Recipe(epochs=2, lr=1e-2, schedule="linear", schedule_args={"warmup": 0.3})

    wanted = [*map(theirs, [1, 2, 3, *range(3, 10)])]  # theirs starts at a rate of 0
    np.testing.assert_allclose(fit(recipe=recipe).history["lr"], 1e-2 * np.array(wanted))


def test_the_plateau_follows_its_metric_in_its_direction_down_to_the_least_rate():
    def falling(model, batch, step):
        return loss(model, batch) | {"score": -step}

    arguments = {"metric": "score", "mode": "max", "factor": 0.5, "patience": 1, "min_lr": 0.03}
    recipe = tw.Recipe(steps=8, lr=0.1, schedule="plateau", schedule_args=arguments)
    run = fit(loss=falling, recipe=recipe, val=loader(), val_every=1)
    assert run.history["lr"].tolist() == [0.1] * 3 + [0.05] * 2 + [0.03] * 3


@pytest.mark.parametrize(
    ("schedule", "arguments", "message"),
    [
        ("linear", {"warm_up": 1}, "Did you mean 'warmup'"),
        ("linear", {"warmup": 1.5}, "whole number of updates or a share below 1"),
        ("linear", {"warmup": 11}, "warm-up of 11 .* a run of 10"),
        ("wsd", {"warmup": 6, "decay": 0.5}, "warm-up of 6 and a decay of 5"),
        ("plateau", {"metric": "accuracy"}, "should rise or fall"),
        ("constant", {"warmup": 1}, "warmup"),
    ],
)
def test_arguments_that_do_not_fit_a_schedule_are_refused(schedule, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit(recipe=tw.Recipe(steps=10, schedule=schedule, schedule_args=arguments), val=loader())
