"""Each feature of real jobs against a loop in plain PyTorch, in each way of running it."""

import pytest
import torch
from support.comparing import assert_same_history
from support.jobs import Stop, assert_same_bits, stop_at
from support.ranks import on_ranks
from support.real_jobs import BATCH, CASES, STEPS, train_loader

import thalweg as tw

each_case = pytest.mark.parametrize("name", CASES)
UNSHARDABLE = ("muon", "lion", "soap", "schedule-free")  # not known to treat entries one by one


def assert_like_by_hand(name, weights, average, **options):
    wanted, wanted_average = CASES[name].by_hand(**options)
    # The loop computes the schedule's rates, and sums the parts' gradients, in another order.
    atol = 1e-6 if name == "groups" or "parts" in options else 0
    torch.testing.assert_close(dict(weights), dict(wanted), rtol=0, atol=atol)
    torch.testing.assert_close(average, wanted_average, rtol=0, atol=1e-6)


@each_case
def test_fit_gives_the_weights_of_a_hand_written_loop(name):
    run = CASES[name].fit()
    assert_like_by_hand(name, run.model.state_dict(), run.ema)


@each_case
def test_accumulating_half_batches_gives_the_same(name):
    case = CASES[name]
    run = case.fit(train_loader(BATCH // 2), case.recipe(accumulate=2))
    assert_like_by_hand(name, run.model.state_dict(), run.ema, parts=2)


@pytest.mark.parametrize("name", [name for name in CASES if name != "callback"])
def test_an_engine_gives_the_same_across_a_saved_state(name):
    case = CASES[name]
    engine = tw.Engine(case.model, case.loss, case.recipe())
    for step, batch in enumerate(train_loader(), 1):
        if step == 8:
            tw.save(engine.state_dict(), "state.safetensors")
            engine = tw.Engine(case.model, case.loss, case.recipe())
            engine.load_state_dict(tw.load("state.safetensors"))
        engine.step(batch)
        if name == "plateau" and step % 3 == 0:
            scores = tw.evaluate(engine.model, case.loss, case.options()["val"])
            engine.schedule.step(scores["loss"])
    getattr(engine.optimizer, "eval", int)()
    assert_like_by_hand(name, engine.model.state_dict(), engine.ema)


@pytest.mark.many_cases
@each_case
def test_a_stopped_run_ends_with_the_same_bits_and_is_then_skipped(name):
    case = CASES[name]
    unbroken = case.fit(root="unbroken")
    for step in (3, 7, 10):
        with pytest.raises(Stop):
            case.fit(checkpoint_every=2 if step == 3 else 3, hooks=[stop_at(step)])
    resumed, skipped = case.fit(), case.fit()

    assert (resumed.steps_trained, skipped.steps_trained) == (STEPS - 9, 0)
    for run in (resumed, skipped):
        assert_same_bits(run.model, unbroken.model)
        assert_same_bits(run.ema, unbroken.ema)
    assert_same_history(resumed, unbroken)


@each_case
def test_a_step_that_is_not_finite_leaves_no_trace(name):
    run = CASES[name].fit(train_loader(factors={5: torch.nan}))
    assert run.history["step"][run.history["skipped"]].tolist() == [5]
    assert_like_by_hand(name, run.model.state_dict(), run.ema, without={5})


@each_case
def test_a_rollback_takes_everything_back(name):
    case = CASES[name]
    guard = tw.SpikeGuard(every=6, factor=10)
    run = case.fit(train_loader(factors={16: 1e4}), case.recipe(spike_guard=guard))

    assert run.history["rolled_back_to"][15] == 12
    assert_like_by_hand(name, run.model.state_dict(), run.ema, without={13, 14, 15, 16})


@pytest.mark.many_cases
@pytest.mark.parametrize(
    ("name", "shard"),
    [*((name, False) for name in CASES), *((n, True) for n in CASES if n not in UNSHARDABLE)],
)
def test_two_ranks_give_the_same_and_resume_with_the_same_bits(name, shard):
    def train():
        case = CASES[name]
        unbroken = case.fit(shard=shard, root="unbroken")
        with pytest.raises(Stop):
            case.fit(shard=shard, checkpoint_every=6, hooks=[stop_at(8)])
        runs = unbroken, case.fit(shard=shard), case.fit(shard=shard)
        return [(run.steps_trained, run.model.state_dict(), run.ema) for run in runs]

    for unbroken, resumed, skipped in on_ranks(2, train):
        assert (unbroken[0], resumed[0], skipped[0]) == (STEPS, STEPS - 6, 0)
        assert_like_by_hand(name, *unbroken[1:], parts=2)
        assert_same_bits(resumed[1:], unbroken[1:])
        assert_same_bits(skipped[1:], unbroken[1:])


@pytest.mark.parametrize("name", UNSHARDABLE)
def test_an_optimizer_that_may_need_whole_tensors_is_not_sharded(name):
    with pytest.raises(ValueError, match="shard=True"):
        CASES[name].fit(shard=True, devices=2)
