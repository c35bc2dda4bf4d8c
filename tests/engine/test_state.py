"""The state registry, and a step with several optimizers."""

import copy
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.jobs import Stop, assert_same_bits, fit, loader, loss, mlp, samples, stop_at

import thalweg as tw
from thalweg.engine import build
from thalweg.engine.engine import Engine
from thalweg.engine.state import Scope, StateRegistry


class Counter:
    def __init__(self, start=0):
        self.count = torch.tensor(start)

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"].clone()


scopes = st.sampled_from(Scope)  # any combination of the flags


@given(st.lists(scopes, max_size=5), scopes)
def test_a_scope_saves_and_loads_its_own_parts_and_no_others(registered, asked):
    registry, parts = StateRegistry(torch.device("cpu")), [Counter() for _ in registered]
    for index, (part, scope) in enumerate(zip(parts, registered, strict=True)):
        registry.register(str(index), part, scope)
    saved, restore = copy.deepcopy(registry.state_dict(asked)), registry.backup()
    for part in parts:
        part.count += 1
    registry.load_state_dict(saved, asked)
    assert [part.count == 0 for part in parts] == [s & asked == asked for s in registered]
    for part in parts:
        part.count.fill_(1)
    restore()
    assert [part.count == 0 for part in parts] == [bool(s & Scope.FORWARD) for s in registered]


def test_only_an_optional_part_may_be_missing():
    registry = StateRegistry(torch.device("cpu"))
    registry.register("new", Counter(), Scope.OPTIONAL)
    registry.register("old", Counter())
    with pytest.raises(KeyError, match="old"):
        registry.load_state_dict({})


@pytest.fixture
def counted_loss(monkeypatch):
    """A loss that counts its calls in a part, which is registered in one place."""
    register_state = Engine._register_state

    def with_a_counter(self, *args, **kwargs):
        registry = register_state(self, *args, **kwargs)
        pytest.counter = Counter()  # out of the loss's fingerprint, which skips libraries
        registry.register("calls", pytest.counter, Scope.FORWARD | Scope.ROLLBACK)
        return registry

    def counted(model, batch):
        pytest.counter.count += 1
        return loss(model, batch)["loss"] * batch[0].abs().max().clamp(min=10) / 10

    monkeypatch.setattr(Engine, "_register_state", with_a_counter)
    monkeypatch.setattr(pytest, "counter", None, raising=False)
    return counted


def test_a_registered_part_is_resumed_and_untouched_by_the_trial_and_a_bad_step(counted_loss):
    train = loader()
    train.dataset.tensors[0][0] = math.nan  # in the first of each epoch's five batches
    with pytest.raises(Stop):
        fit(mlp, counted_loss, train, checkpoint_every=2, hooks=[stop_at(5)])
    assert fit(mlp, counted_loss, train).steps_trained == 6
    assert pytest.counter.count == 8


def test_a_registered_part_is_rolled_back(counted_loss):
    engine = tw.Engine(mlp, counted_loss, tw.Recipe(steps=20, spike_guard=tw.SpikeGuard(every=5)))
    x, y = samples()
    for _ in range(12):
        engine.step((x, y))
    assert engine.step((1e4 * x, y)).rolled_back_to == pytest.counter.count == 10


@pytest.mark.parametrize("fused", [True, False], ids=["device", "host"])
def test_a_step_drives_a_list_of_optimizers_as_a_hand_written_loop_does(monkeypatch, fused):
    def two_optimizers(model, *_):
        return [
            torch.optim.Adam(model[0].parameters(), 0.1, fused=fused),
            torch.optim.SGD(model[2].parameters(), 0.1, momentum=0.9, fused=fused),
        ]

    monkeypatch.setattr(build, "optimizers_for", two_optimizers)
    recipe, model = tw.Recipe(steps=9, lr=0.1), mlp()
    engine, by_hand = tw.Engine(copy.deepcopy(model), loss, recipe), two_optimizers(model)
    for batch in loader():
        assert engine.step((batch[0] * math.nan, batch[1])).skipped
        engine.step(batch)
        state, engine = engine.state_dict(), tw.Engine(mlp, loss, recipe)
        engine.load_state_dict(state)

        model.zero_grad()
        loss(model, batch)["loss"].backward()
        for optimizer in by_hand:
            optimizer.step()
    assert_same_bits(engine.model, model)


@pytest.mark.parametrize("name", ["optimizer", "scaler"])
def test_replacing_a_part_that_the_recipe_builds_is_refused(name):
    engine = tw.Engine(mlp, loss, tw.Recipe(steps=1))
    own = getattr(engine, name)
    with pytest.raises(AttributeError, match=rf"Recipe\({name}="):
        setattr(engine, name, copy.copy(own))
    assert getattr(engine, name) is own
