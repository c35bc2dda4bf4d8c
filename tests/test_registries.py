import pytest
import torch
from support.jobs import assert_same_bits, fit, loader, loss, mlp, samples
from torch.utils.data import DataLoader

import thalweg as tw
from thalweg.core.registry import REGISTERED


@pytest.fixture(autouse=True)
def _forgetting_what_was_registered():
    before = {kind: set(entries) for kind, entries in REGISTERED.items()}
    yield
    for kind, entries in REGISTERED.items():
        for name in entries.keys() - before.get(kind, ()):
            del entries[name]


def test_an_own_optimizer_schedule_scaler_and_loss_train_by_name():
    class Counting(tw.amp.Scaler):
        def __init__(self, start):
            self.count = start

        def get_scale(self):
            return 2.0**self.count

        def update(self, finite):
            self.count += 1

    tw.optim.register("Plain", lambda params, lr: torch.optim.SGD(params, lr))
    tw.optim.register_schedule("Ramp", lambda lr, updates: lambda t: lr * (t + 1) / updates)
    tw.amp.register_scaler("Counting", Counting)
    tw.losses.register("Picked", lambda out, y: -out.gather(1, y[:, None]))
    names = {"optimizer": "plain", "schedule": "RAMP", "scaler": "counting"}
    recipe = tw.Recipe(steps=4, lr=1, scaler_args={"start": 3}, **names)

    run = fit(loss="picked", train=loader(), recipe=recipe)

    assert run.history["lr"].tolist() == [0.25, 0.5, 0.75, 1]
    assert run.history["loss_scale"].tolist() == [8, 16, 32, 64]
    assert run.summary["train/loss"] < run.history["train/loss"][0] - 1


@pytest.mark.parametrize(
    ("register", "taken"),
    [
        (tw.optim.register, "AdamW"),
        (tw.optim.register_schedule, "constant"),
        (tw.amp.register_scaler, "dynamic"),
        (tw.losses.register, "msle"),
    ],
)
def test_a_name_is_registered_once(register, taken):
    register(f"my {taken}", print)
    for name in (taken, f"MY {taken}"):
        with pytest.raises(ValueError, match="registered already"):
            register(name, print)


@pytest.mark.parametrize(
    ("factory", "arguments"),
    [
        (lambda peak, total: lambda t: peak * (t + 1) / total, {}),
        (lambda rate, /, *, length: lambda t: rate * (t + 1) / length, {}),
        (lambda rate, length, /: lambda t: rate * (t + 1) / length, {}),
        (lambda lr, shift, n: lambda t: lr * (t + shift) / n, {"shift": 1}),
        (lambda lr, steps=8: lambda t: lr * (t + 1) / steps, {"steps": 4}),
    ],
)
def test_a_schedules_arguments_may_have_any_name(factory, arguments):
    tw.optim.register_schedule("ramp", factory)
    recipe = tw.Recipe(steps=4, lr=1, schedule="ramp", schedule_args=arguments)
    assert fit(recipe=recipe).history["lr"].tolist() == [0.25, 0.5, 0.75, 1]


def test_an_own_name_wins_over_a_built_in_one_of_a_later_release():
    tw.optim.register_schedule("linear", lambda lr, updates: lambda t: lr * (1 - t / updates))
    tw.optim.register("muon", lambda params, lr: torch.optim.SGD(params, lr))
    run = fit(recipe=tw.Recipe(steps=2, lr=1, optimizer="muon", schedule="linear"))

    assert run.history["lr"].tolist() == [1, 0.5]
    plain = tw.Recipe(steps=2, optimizer=torch.optim.SGD, schedule=lambda t: 1 - t / 2)
    assert_same_bits(run.model, fit(recipe=plain).model)


SOURCE = """
import torch, thalweg as tw
tw.optim.register("mine", lambda params, lr: torch.optim.SGD(params, lr, momentum={}))
train = torch.utils.data.DataLoader([(torch.ones(1), torch.zeros(1))])
recipe = tw.Recipe(steps=2, optimizer="mine")
print(tw.fit(lambda: torch.nn.Linear(1, 1), "l2_loss", train, recipe).steps_trained)
"""


def test_the_code_behind_a_name_is_part_of_the_identity(script):
    outs = [script(SOURCE.format(momentum)).run().out for momentum in (0.5, 0.9, 0.5)]
    assert outs == ["2\n", "2\n", "0\n"]


class Parcel:
    def __init__(self, x, y):
        self.x, self.y = x, y


def test_an_own_container_is_counted_and_looked_into():
    def unpacked(model, batch):
        return loss(model, (batch.x, batch.y))

    def parcels(rows):
        return Parcel(*torch.utils.data.default_collate(rows))

    functions = (lambda parcel: [parcel.x, parcel.y]), (lambda old, things: Parcel(*things))
    tw.data.register_batch_type(Parcel, *functions)
    with pytest.raises(ValueError, match="registered already"):
        tw.data.register_batch_type(Parcel, *functions)

    recipe = tw.Recipe(epochs=1, accumulate=2)
    own = fit(
        loss=unpacked, train=DataLoader(loader(13).dataset, 8, collate_fn=parcels), recipe=recipe
    )
    assert_same_bits(own.model, fit(train=loader(13), recipe=recipe).model)
    x, y = samples()
    assert tw.Engine(mlp, unpacked, recipe).step(Parcel(x / 0, y)).phase == "input"
