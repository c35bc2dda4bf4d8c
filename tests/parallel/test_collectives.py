"""What the ranks send in a step, and when DDP searches for unused parameters."""

import pickle
from collections import Counter
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import pytest
import torch
from support.jobs import assert_same_bits, fit, loss, mlp, noisy_net, samples
from support.ranks import on_ranks, rank
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.profiler import profile
from torch.utils.data import DataLoader, Dataset

import thalweg as tw
from thalweg.parallel.process_group import joined

STEPS = range(20, 40)  # in one epoch, and between the snapshots and the statistics


class Files(Dataset):
    """Each sample opens a file, as in an image folder, and all ranks must learn of it."""

    def __init__(self, reads):
        self.reads, (self.x, self.y) = reads, samples(400)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        if self.reads:
            Path(f"{index}.txt").read_bytes()
        return self.x[index], self.y[index]


class Idle:
    def after_step(self, state):
        pass


def sent_per_step(model=mlp, reads=False, recipe=None, **options):
    """Return how often a rank pickles, and its collectives as torch's profiler sees them."""
    watch, counts = profile(acc_events=True), {}
    with mock.patch("pickle.dumps", wraps=pickle.dumps) as dumps:

        def hook(result):
            if result.step == STEPS.start:
                watch.start()
            elif result.step == STEPS.stop:
                watch.stop()
            counts[result.step] = dumps.call_count

        recipe = tw.Recipe(steps=45, **recipe or {})
        options = {"snapshots": 0, "histograms": 2, "checkpoint_every": "1h"} | options
        fit(model, loss, DataLoader(Files(reads), 4), recipe, hooks=[hook], **options)
    names = Counter(e.name[5:] for e in watch.events() if e.name.startswith("gloo:"))
    return counts[STEPS.stop] - counts[STEPS.start], {n: c / len(STEPS) for n, c in names.items()}


@pytest.mark.slow
def test_a_healthy_step_pickles_nothing_and_makes_few_collectives():
    for index in range(400):
        Path(f"{index}.txt").write_text("")
    dpsgd = {"optimizer": "dpsgd", "optimizer_args": {"l2_norm_clip": 1, "noise_multiplier": 1}}
    jobs = {
        "ddp": {},
        "fsdp": {"shard": True},
        "files": {"reads": True},
        "batch norm": {"model": noisy_net},
        "accumulation": {"recipe": {"accumulate": 2}},
        "callback": {"callbacks": [Idle()]},
        "dpsgd": {"recipe": dpsgd},
    }

    def measure():
        return {name: sent_per_step(root=name, **job) for name, job in jobs.items()}

    for sent in on_ranks(2, measure):
        assert {name: pickles for name, (pickles, _) in sent.items()} == dict.fromkeys(jobs, 0)
        # One for the batch and one for the scores, and now and then one for the clock.
        assert 2 <= sent["ddp"][1]["all_gather"] <= 2.1
        assert sent["ddp"][1].keys() == {"all_gather", "all_reduce"}
        assert sent["ddp"][1]["all_reduce"] == 1  # the gradients, without DDP's map of used ones
        assert sent["batch norm"][1]["broadcast"] == 1
    inputs = next(Path("files").glob("*/inputs.jsonl")).read_text()
    assert all(f'"{index}.txt"' in inputs for index in range(4 * STEPS.stop))


def test_metrics_that_come_and_go_on_one_rank_are_averaged_over_the_batches_that_have_them():
    def with_metrics(model, batch):
        return {"loss": model(batch["x"]).sum(), "weight": rank() + 1} | batch["metrics"]

    def means():
        engine = tw.Engine(mlp, with_metrics, tw.Recipe(steps=9), distributed=True)
        turns = [({"a": 3.0}, {"a": 6.0}), ({}, {"b": 1.0, "a": 2.0}), ({"b": 4.0}, {})] * 2
        batches = ({"x": torch.ones(1, 6), "metrics": turn[rank()]} for turn in turns)
        return [engine.step(batch).metrics for batch in batches]

    assert on_ranks(2, means) == [[{"a": 5.0}, {"a": 2.0, "b": 1.0}, {"b": 4.0}] * 2] * 2


class Branches(nn.Module):
    """Large enough for two buckets, whose layout decides the order of three ranks' sums."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(400, 400) for _ in range(4))
        self.layers[1].weight.register_hook(lambda grad: grad * 2)

    def forward(self, x, used):
        for index in used:
            x = self.layers[index](x).tanh()
        return x.square().mean()


ALL, SOME = (3, 0, 1, 2), (3, 2)
USED = {
    "never": lambda step, batch: ALL,
    "later": lambda step, batch: SOME if step == 2 else ALL,
    "on one rank": lambda step, batch: SOME if step >= 2 and rank() == 1 else ALL,
    "in the last batch": lambda step, batch: SOME if (step, batch) == (2, 1) else ALL,
    "frozen": lambda step, batch: ALL,
}


def trained(case, *, by_torch):
    """Return the weights, and whether each step has searched."""
    torch.manual_seed(0)
    model, searches = Branches(), []
    wrapper, forward = DistributedDataParallel, DistributedDataParallel.forward

    def noting(ddp, *inputs):
        searches.append(ddp.find_unused_parameters)
        return forward(ddp, *inputs)

    with (
        mock.patch.object(wrapper, "forward", noting),
        mock.patch("thalweg.core.torch_compat.fixed_buckets", return_value=None)
        if by_torch
        else nullcontext(),
    ):
        recipe = tw.Recipe(steps=5, accumulate=2, weight_decay=0.5)
        engine = tw.Engine(model, lambda model, batch: model(*batch), recipe, distributed=True)
        torch.manual_seed(rank())
        for step in range(5):
            model.layers[0].requires_grad_(case != "frozen" or step != 2)
            engine.step(*((torch.randn(3, 400), USED[case](step, batch)) for batch in range(2)))
    return model.state_dict(), searches[1::2]


@pytest.mark.skipif(torch.__version__ < "2.11", reason="DDP always searches there")
def test_ddp_searches_only_once_a_parameter_is_unused_and_has_the_bits_of_always_searching():
    def compare():
        searches = {}
        for case in USED:
            (own, searches[case]), (expected, always) = (
                trained(case, by_torch=by_torch) for by_torch in (False, True)
            )
            assert always == [True] * 5
            assert_same_bits(own, expected)
        return searches

    expected = dict.fromkeys(USED, [False] * 3 + [True] * 2) | {"never": [False] * 5}
    assert on_ranks(3, compare) == [expected] * 3


def test_tensors_of_any_dtypes_are_copied_from_rank_zero():
    def filled(value):
        dtypes = torch.bool, torch.float64, torch.int16, torch.complex64, torch.float32
        small = [torch.full((3, 1), value).to(dtype).t() for dtype in dtypes]
        return [*small, torch.tensor(value), torch.full((2**15, 2), value).t()]

    def copied():
        joined(None).copy_from_rank_zero(tensors := filled(0 if rank() else 7))
        return tensors

    assert_same_bits(on_ranks(2, copied), [filled(7)] * 2)


def test_a_parameter_that_one_rank_leaves_unused_does_not_upset_synced_batch_norm():
    """One rank would send the last layers' bucket before BatchNorm's sums, and the other after."""

    def net():
        # The first weight fills a bucket, and BatchNorm's own would hold back the other.
        layers = nn.Linear(400, 700, bias=False), nn.BatchNorm1d(700, affine=False)
        return nn.Sequential(*layers, nn.Linear(700, 10_000), nn.Linear(10_000, 2))

    def branching(model, x):
        return (model[:3] if rank() else model)(x).square().mean()

    def weights():
        engine = tw.Engine(
            net, branching, tw.Recipe(steps=1, sync_batch_norm=True), distributed=True
        )
        assert not engine.step(torch.randn(4, 400)).skipped
        return engine.model.state_dict()

    assert_same_bits(*on_ranks(2, weights, timeout=60))
