"""Models with unusual state, weights or optimizers train as in a hand-written loop, and resume."""

import collections

import pytest
import torch
from support.jobs import Stop, assert_same_bits, stop_at
from support.ranks import on_ranks
from support.unusual import (
    MODELS,
    Annealed,
    Growing,
    GrowingCache,
    Hooking,
    InPlace,
    Layer,
    Momentum,
    Recurrent,
    Registering,
    Sliced,
    Unfreezing,
    linear,
    mse,
    noise,
    sequences,
    two_rates,
)
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

import thalweg as tw
from thalweg.engine import queued


def fit(make, batches=None, loss=mse, optimizer="sgd", **options):
    recipe = tw.Recipe(epochs=2, optimizer=optimizer, lr=0.05, weight_decay=0.0)
    data = DataLoader(batches or sequences(), batch_size=None)
    return tw.fit(make, loss, data, recipe, progress=False, **options)


def resumed(make, batches=None, make_loss=lambda: mse, **options):
    options |= {"root": "resumed", "checkpoint_every": 1}
    with pytest.raises(Stop):
        fit(make, batches, make_loss(), hooks=[stop_at(6)], **options)
    run = fit(make, batches, make_loss(), **options)
    assert run.steps_trained == 3
    return run.model


def by_hand(make, batches=None, loss=mse, optimizer=torch.optim.SGD):
    torch.manual_seed(0)
    model = make()
    stepper = optimizer(model.parameters(), lr=0.05, weight_decay=0.0)
    for batch in (batches or sequences()) * 2:
        stepper.zero_grad()
        loss(model, batch).backward()
        stepper.step()
    return model


def assert_close(model, expected):
    torch.testing.assert_close(model.state_dict(), expected.state_dict())


@pytest.mark.many_cases
@pytest.mark.filterwarnings("ignore:.*(quant|Sparse CSR|reduce_range)")
@pytest.mark.parametrize("make", MODELS)
def test_a_model_trains_as_by_hand_and_resumes(make, capsys):
    model = fit(make).model
    assert_close(model, by_hand(make))
    assert_same_bits(resumed(make), model)
    again = fit(make)
    assert again.steps_trained == 0
    assert_same_bits(again.model, model)
    assert "not stored" not in capsys.readouterr().err


@pytest.mark.parametrize("make", [Sliced, Unfreezing])
def test_sliced_and_unfrozen_weights_train_as_by_hand_under_adamw_and_resume(make):
    model = fit(make, optimizer="adamw").model
    assert_close(model, by_hand(make, optimizer=torch.optim.AdamW))
    assert_same_bits(resumed(make, optimizer="adamw"), model)


@pytest.mark.parametrize("lookahead", [0, 2])
@pytest.mark.parametrize("bad", [0, 2])
@pytest.mark.parametrize("make", [Recurrent, GrowingCache, Registering, Unfreezing, Hooking])
def test_a_bad_step_leaves_no_trace_in_attributes_or_new_buffers(make, bad, lookahead, monkeypatch):
    monkeypatch.setitem(queued.LOOKAHEAD, "cpu", lookahead)
    good = [batch for index, batch in enumerate(sequences()) if index != bad]
    run = fit(make, sequences(bad=bad), snapshots=0, histograms=0)
    assert_close(run.model, by_hand(make, good))


class Logging(Layer):
    """Changes its containers only at lengths that no trial pass sees."""

    def prepare(self):
        self.shifts, self.gains = [], {"all": [1.0]}

    def before(self, x):
        if x.shape[1] == 2:
            self.shifts.append(1.0)
            self.gains["all"][0] *= 2
        return x * self.gains["all"][0] + sum(self.shifts)


@pytest.mark.parametrize("make", [Recurrent, Momentum, InPlace, Logging])
def test_validation_does_not_reach_the_weights(make):
    assert_close(fit(make, val=sequences((9, 2))).model, by_hand(make))


def test_a_path_has_each_snapshots_own_table():
    run = fit(Growing)
    found = tw.landscape(run.model, mse, sequences((2,)), along=run, size=3, progress=False)
    torch.manual_seed(0)
    ends = [mse(model, sequences((2,))[0]).item() for model in (Growing(), run.model)]
    assert found.path_loss[[0, -1]] == pytest.approx(ends)


def test_validation_keeps_a_cache_in_step_with_its_length():
    run = fit(GrowingCache, sequences((3, 4)), val=sequences((9,)))
    assert run.model.length == len(run.model.table) == 4


def test_the_frozen_model_that_peft_wraps_trains_with_its_dropout():
    peft = pytest.importorskip("peft")
    from transformers import GPT2Config, GPT2LMHeadModel

    def loss(model, batch):
        modes.update(module.training for module in model.modules())
        return model(input_ids=batch, labels=batch).loss

    base = GPT2LMHeadModel(GPT2Config(vocab_size=9, n_embd=4, n_layer=1, n_head=1)).eval()
    prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    modes = set()
    fit(peft.get_peft_model(base, prompt), [torch.arange(8).view(2, 4)], loss)
    assert modes == {True}


def counting_in_a_closure():
    calls = 0

    def annealed(model, batch):
        nonlocal calls
        calls += 1
        return mse(model, batch) * min(calls / 5, 1)

    return annealed


def counting_in_a_dict():
    state = {"beta": 0.0}

    def annealed(model, batch):
        state["beta"] += 0.125
        return mse(model, batch) * state["beta"]

    return annealed


def counting_in_a_global():
    source = (
        "def annealed(model, batch):\n global STEP\n STEP += 1\n return mse(model, batch) / STEP"
    )
    exec(source, namespace := {"__name__": "__main__", "STEP": 0, "mse": mse})
    return namespace["annealed"]


@pytest.mark.parametrize("make", [counting_in_a_closure, counting_in_a_dict, counting_in_a_global])
def test_the_trial_pass_is_not_counted_by_the_losss_variables(make):
    assert_same_bits(fit(linear, loss=make()).model, by_hand(linear, loss=make()))


class Smoothed(Dataset):
    """Each batch depends on all before it."""

    def __init__(self):
        self.batches, self.recent = sequences(), collections.deque(maxlen=6)

    def __len__(self):
        return len(self.batches)

    def __getitem__(self, index):
        x, y = self.batches[index]
        self.recent.append(x.mean())
        return x + sum(self.recent), y


class SmoothedStream(Smoothed, IterableDataset):
    def __iter__(self):
        return map(self.__getitem__, range(len(self)))


@pytest.mark.parametrize("dataset", [Smoothed, SmoothedStream])
@pytest.mark.parametrize("is_edited", [False, True])
def test_a_dataset_that_remembers_its_batches_is_read_again_up_to_the_position(dataset, is_edited):
    with pytest.raises(Stop):
        fit(linear, dataset(), hooks=[stop_at(7)], checkpoint_every=1)
    run = fit(linear, dataset(), (lambda model, batch: mse(model, batch)) if is_edited else mse)
    assert run.steps_trained == 2
    assert_same_bits(run.model, fit(linear, dataset(), root="unbroken").model)


def test_a_counter_in_the_loss_resumes():
    assert_close(resumed(linear, make_loss=Annealed), by_hand(linear, loss=Annealed()))


@pytest.mark.slow
@pytest.mark.parametrize("shard", [False, True])
def test_each_rank_resumes_its_own_attributes(shard):
    def train():
        data = [(x.repeat(2, 1, 1) * noise(8, 1, 1), y.repeat(2, 1)) for x, y in sequences()]
        rows = [
            *zip(
                torch.cat([x[:, :3] for x, _ in data]), torch.cat([y for _, y in data]), strict=True
            )
        ]
        recipe, loader = tw.Recipe(epochs=2), DataLoader(rows, 8)
        job = lambda: nn.Sequential(Recurrent()), mse, loader, recipe
        options = {"shard": shard, "checkpoint_every": 1, "progress": False}
        with pytest.raises(Stop):
            tw.fit(*job, hooks=[stop_at(6)], **options)
        return [tw.fit(*job, root=root, **options).model.state_dict() for root in ("runs", "once")]

    assert_same_bits(*on_ranks(2, train)[0])


def test_state_that_cannot_be_stored_is_named_once(capsys):
    class Queueing(Layer):
        def prepare(self):
            self.queue = collections.deque()

        def before(self, x):
            self.queue.append(1)
            return x

    class Counting(Dataset):
        def __init__(self):
            self.reads, self.rows = 0, sequences()

        def __len__(self):
            return len(self.rows)

        def __getitem__(self, index):
            self.reads += 1
            return self.rows[index]

    def counting_loss(model, batch):
        nonlocal calls
        calls += 1
        return mse(model, batch)

    calls = 0
    run = fit(Queueing, Counting(), counting_loss, checkpoint_every=1)
    lines = [line for line in capsys.readouterr().err.splitlines() if "not stored" in line]
    assert sorted(line.partition(" changes")[0] for line in lines) == [
        "thalweg: The loss's variable calls",
        "thalweg: dataset.reads",
        "thalweg: model.queue, a deque,",
    ]
    assert len(run.model.queue) == 8


def test_a_layer_that_ranks_cannot_start_to_train_is_named():
    def train():
        engine = tw.Engine(Unfreezing, mse, tw.Recipe(steps=3), distributed=True)
        with pytest.warns(UserWarning, match="'weight' was unfrozen.*several ranks"):
            [engine.step(batch) for batch in sequences((3, 3, 3))]

    on_ranks(2, train)


def test_a_layer_that_the_user_adds_to_the_optimizer_is_stepped_once():
    model = linear()
    model.weight.requires_grad_(False)
    engine = tw.Engine(model, mse, tw.Recipe(steps=1, optimizer="sgd", lr=0.05))
    engine.optimizer.add_param_group({"params": [model.weight.requires_grad_()]})
    before = model.weight.detach().clone()
    engine.step(sequences()[0])
    torch.testing.assert_close(model.weight, before - 0.05 * model.weight.grad)


def test_an_optimizers_own_groups_keep_their_ratio():
    tw.optim.register("two rates", two_rates)
    assert_close(fit(linear, optimizer="two rates").model, by_hand(linear, optimizer=two_rates))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_weights_train_as_by_hand_with_a_notice(dtype, capsys):
    def make():
        return nn.Sequential(nn.Linear(8, 64), nn.Linear(64, 4)).to(dtype)

    assert_same_bits(fit(make).model, by_hand(make))
    assert capsys.readouterr().err.count(f"'0.weight' is trained in {dtype}") == 1


def test_an_update_that_spoils_float16_weights_is_undone():
    engine = tw.Engine(lambda: linear().half(), mse, tw.Recipe(steps=1, optimizer="rmsprop"))
    x, y = sequences()[0]
    assert engine.step((x * 1e-4, y)).skipped
    assert tw.amp.all_finite(engine.model.parameters())
