import random
import resource
import signal
import time

import numpy as np
import pytest
import torch
from support.jobs import (
    Stop,
    assert_same_bits,
    fit,
    flip_bit,
    loss,
    mlp,
    noisy_net,
    only_run,
    samples,
    stop_at,
)
from support.ranks import on_ranks, rank
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, TensorDataset

import thalweg as tw


class Augmented(Dataset):
    def __init__(self):
        self.x, self.y = samples(37)

    def __len__(self):
        return 37

    def __getitem__(self, index):
        noise = 0.1 * torch.randn(6) + np.random.rand() * random.random()
        return self.x[index] + noise, self.y[index]


def train(root, model=noisy_net, stop=None, workers=0, shard=False, **settings):
    data = DataLoader(Augmented(), 9, shuffle=True, num_workers=workers)  # the last batch has 1
    recipe = tw.Recipe(**{"epochs": 3, "lr": 0.05, "sync_batch_norm": True} | settings)
    options = {"root": root, "shard": shard, "checkpoint_every": 1, "hooks": [stop_at(stop)]}
    try:
        run = fit(model, train=data, recipe=recipe, **options)
    except Stop:
        return None
    return tw.load(run.path / "model.safetensors"), run.history["train/loss"], run.steps_trained


def deep():
    """Several of DDP's buckets, whose order decides the last bits on three ranks."""
    return nn.Sequential(nn.Linear(6, 600), nn.Linear(600, 600), nn.Dropout(), nn.Linear(600, 3))


def wrapped():
    torch.manual_seed(0)
    return DistributedDataParallel(deep(), bucket_cap_mb=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "settings"),
    [
        (2, {"workers": 1}),
        (3, {"model": deep, "accumulate": 2, "clip": 0.5}),
        (3, {"model": wrapped}),
        (3, {"shard": True, "spike_guard": tw.SpikeGuard(every=2), "keep_best": False}),
        (4, {"boost": tw.boost.Boost(adasum=2)}),
    ],
)
def test_resume_is_bit_exact_on_the_same_ranks(size, settings):
    def first_try():
        train("broken", stop=5, **settings)
        return train("unbroken", **settings)

    unbroken = on_ranks(size, first_try)[0]
    resumed = on_ranks(size, lambda: train("broken", **settings | {"workers": 0}))[0]

    assert resumed[2] == unbroken[2] - 4
    assert_same_bits(resumed[:2], unbroken[:2])


def plain(root, stop=None, shard=False):
    x, y = samples(23)
    data = DataLoader(TensorDataset(x.double(), y), 5, shuffle=True)
    options = {"root": root, "shard": shard, "checkpoint_every": 1, "hooks": [stop_at(stop)]}
    try:
        return fit(lambda: mlp().double(), train=data, recipe=tw.Recipe(epochs=3), **options).id
    except Stop:
        return None


@pytest.mark.slow
def test_a_run_goes_on_at_other_numbers_of_ranks_and_says_so(capsys):
    on_ranks(3, lambda: plain("runs", stop=4, shard=True))
    halfway = tw.Run.open(only_run().path, lambda: mlp().double()).model  # from the shards
    on_ranks(2, lambda: plain("runs", stop=7, shard=True))
    plain("runs", stop=10)
    on_ranks(2, lambda: plain("runs", stop=13, shard=True))
    (name, *_) = on_ranks(3, lambda: plain("runs"))
    said = capsys.readouterr().err
    assert said.count("so the bits may differ") == 4
    assert "It ran on 3 sharded ranks of cpu" in said

    plain("alone", stop=4)
    expected = tw.Run.open(only_run("alone").path, lambda: mlp().double()).model
    torch.testing.assert_close(halfway.state_dict(), expected.state_dict(), rtol=0, atol=1e-12)
    assert plain("alone") == name == plain("runs")
    assert "It was trained on 1 and 2 and 3 ranks. On 1 " in capsys.readouterr().err
    weights = [tw.load(only_run(root).path / "model.safetensors") for root in ("runs", "alone")]
    torch.testing.assert_close(*weights, rtol=0, atol=1e-10)


@pytest.mark.slow
@pytest.mark.parametrize("shard", [False, True])
def test_damage_to_one_ranks_file_falls_back_to_the_checkpoint_before(shard):
    unbroken = on_ranks(2, lambda: (train("runs", stop=7, shard=shard), train("a", shard=shard)))
    flip_bit(only_run().path / "checkpoints/step-00000006/rank-00001.safetensors")

    def resume():
        if rank() == 1:
            return train("runs", shard=shard)
        with pytest.warns(UserWarning, match="rank-00001.safetensors does not match"):
            return train("runs", shard=shard)

    resumed = on_ranks(2, resume)[0]
    assert resumed[2] == 10
    assert_same_bits(resumed[0], unbroken[0][1][0])


def test_a_finished_job_is_loaded_on_every_rank_and_a_new_val_is_evaluated():
    def twice():
        first = fit(shard=True, val=[samples(4)])
        again = fit(shard=True, val=[samples(5, seed=1)])
        expected = tw.evaluate(first.model, loss, [samples(5, seed=1)], devices=1)["loss"]
        assert_same_bits(again.model, first.model)
        return again.steps_trained, again.summary["val/loss"] - expected

    assert on_ranks(2, twice) == [(0, pytest.approx(0, abs=1e-6))] * 2


def test_random_streams_differ_between_ranks_and_steps_and_repeat_from_run_to_run():
    class Noise(Dataset):
        def __len__(self):
            return 8

        def __getitem__(self, index):
            return torch.tensor([torch.rand(()), np.random.rand(), random.random()]).float()

    def drawn(workers):
        seen = []

        def noting(model, batch):
            seen.extend([*batch.flatten().tolist(), torch.rand(()).item(), random.random()])
            return model(batch).mean()

        data = DataLoader(Noise(), 4, num_workers=workers)
        fit(lambda: nn.Linear(3, 1), noting, data, tw.Recipe(epochs=2), resume=False)
        return seen[-4 * 8 :]

    first, second = on_ranks(2, lambda: (drawn(0), drawn(2)))
    assert (first[0], second[0]) == (first[1], second[1])
    assert len({*first[0], *second[0]}) == 2 * 4 * 8


def test_a_refusal_on_the_first_rank_is_raised_on_all():
    def attempt():
        run = fit()
        with pytest.raises(ValueError, match="past the end") as caught:
            fit(recipe=tw.Recipe(epochs=1, lr=0.05), resume=run)
        return str(caught.value), fit().steps_trained

    first, second = on_ranks(2, attempt)
    assert first == second


def test_a_write_that_fails_on_the_second_rank_is_raised_on_the_first():
    def fill_the_disk(result):
        if rank() == 1:
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    def attempt():
        try:
            fit(shard=True, checkpoint_every=5, hooks=[fill_the_disk])
        finally:
            time.sleep(60 * rank())  # or the first would be killed before it has spoken

    with pytest.raises(AssertionError, match="Rank 1 was writing its part"):
        on_ranks(2, attempt, timeout=50)
    assert only_run().status == "failed"
