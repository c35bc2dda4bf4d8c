"""The user's loaders on several ranks: which samples make each batch."""

from contextlib import nullcontext

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.jobs import fit
from support.ranks import on_ranks, rank
from support.streams import Counting, line, squared
from torch import nn
from torch.utils import data
from torch.utils.data import DataLoader

import thalweg as tw
from thalweg.core.batches import PaddingBatch
from thalweg.data.selection import batch_source_for
from thalweg.data.sharding import BatchShard
from thalweg.parallel.launch import launch


@given(st.integers(0, 40), st.integers(1, 9), st.integers(1, 2))
def test_shares_are_consecutive_even_and_large_enough(count, size, least):
    shares = [range(count)[BatchShard(own, size, least).rows(count)] for own in range(size)]
    sizes = [len(share) for share in shares if share]
    assert [index for share in shares for index in share] == list(range(count))
    assert not sizes or max(sizes) - 1 <= min(sizes) >= min(least, count)
    assert len(sizes) == min(size, max(count // least, min(count, 1)))


def batches_of(make, epochs=2):
    """Return each epoch's batches, put together again from the ranks' shares."""

    def work(ranks):
        feed = batch_source_for(make(), seed=0, name="train", ranks=ranks)
        read = [batch for epoch in range(epochs) for batch in feed.read(epoch)]
        own = [[] if isinstance(batch, PaddingBatch) else batch.tolist() for batch in read]
        return [
            [x for share in shares for x in share]
            for shares in zip(*ranks.gather(own), strict=True)
        ]

    return launch(None, work)


class Buckets:
    def __iter__(self):
        yield from ([9, 7, 5, 3, 1], [0], [8, 2, 6, 4])


class Doubling(DataLoader):
    def __iter__(self):
        return (2 * batch + torch.randint(2, batch.shape) for batch in super().__iter__())


class Offset(data.Dataset):
    offset = 0

    def __len__(self):
        return 10

    def __getitem__(self, index):
        return index + self.offset


def set_offset(worker):
    data.get_worker_info().dataset.offset = 100


LOADERS = {
    "sampler": lambda: DataLoader(range(10), 4, sampler=[9, 1, 8, 2, 7, 3, 6, 4, 5]),
    "batch sampler": lambda: DataLoader(range(10), batch_sampler=Buckets()),
    "weighted": lambda: DataLoader(
        range(4), 5, sampler=data.WeightedRandomSampler([1, 0, 5, 2], 12)
    ),
    "collate": lambda: DataLoader(range(10), 4, True, collate_fn=lambda xs: -torch.tensor(xs)),
    "subclass": lambda: Doubling(range(10), 4, shuffle=True),
    "unbatched": lambda: DataLoader([torch.arange(4), torch.arange(1)], None),
    "workers": lambda: DataLoader(
        Offset(), 4, num_workers=1, worker_init_fn=set_offset, persistent_workers=True
    ),
    "iterable": lambda: DataLoader(Counting(), 5, drop_last=True),
    "iterable with workers": lambda: DataLoader(
        Counting(), 4, num_workers=2, persistent_workers=True
    ),
}


def test_three_ranks_read_the_batches_of_one():
    alone = {name: batches_of(make) for name, make in LOADERS.items()}
    for name in ("sampler", "batch sampler", "workers", "iterable", "iterable with workers"):
        assert alone[name] == 2 * [batch.tolist() for batch in LOADERS[name]()]
    assert (
        on_ranks(3, lambda: {name: batches_of(make) for name, make in LOADERS.items()})[0] == alone
    )


def test_a_dataset_that_shards_itself_keeps_the_global_batch(capsys):
    (batches, _) = on_ranks(2, lambda: batches_of(lambda: DataLoader(Counting(9, True), 4), 1))
    assert [sorted(batch) for batch in batches] == [[0, 1, 2, 3], [4, 5, 6, 7], [8]]
    assert capsys.readouterr().err.count("divide them among the ranks itself") == 1


class Uneven(data.IterableDataset):
    def __iter__(self):
        return iter([range(7), range(0), range(10, 13)][rank()])


@pytest.mark.parametrize("shard", [False, True])
def test_ranks_may_run_dry_at_different_times(shard):
    recipe = tw.Recipe(epochs=2, lr=0.1)
    whole = DataLoader(range(13), batch_sampler=[[0, 1, 10, 11], [2, 3, 12], [4, 5], [6]])
    alone = fit(line, squared, whole, recipe, val=whole, root="alone")

    def train():
        uneven = DataLoader(Uneven(), 6)
        run = fit(line, squared, uneven, recipe, val=uneven, shard=shard)
        return run.model.state_dict(), run.summary["val/loss"]

    for together in on_ranks(3, train):
        torch.testing.assert_close(together, (alone.model.state_dict(), alone.summary["val/loss"]))


def test_what_cannot_be_split_is_refused_before_training(tmp_path):
    class Ragged(DataLoader):
        def __iter__(self):
            return ((batch, torch.ones(1)) for batch in super().__iter__())

    def attempts():
        items = range(8)
        for train, reason in [
            (DataLoader(items, 2, sampler=data.DistributedSampler(items)), "DistributedSampler"),
            (Ragged(items, 4), "cannot be split among 2 ranks"),
            (DataLoader(Counting(by_rank=True), 1), "too small for 2 ranks"),
        ]:
            with pytest.raises(ValueError, match=reason):
                fit(line, squared, train)

    on_ranks(2, attempts)
    assert not any(tmp_path.iterdir())


def test_ranks_with_different_data_are_warned_of():
    def train():
        different = DataLoader(torch.randn(8), 4)
        if rank() > 0:
            return fit(line, squared, different).steps_trained
        with pytest.warns(UserWarning, match="ranks differ in their dataset"):
            return fit(line, squared, different).steps_trained

    assert on_ranks(2, train) == [4, 4]


def test_each_rank_collates_a_stream_with_noise_of_its_own():
    noisy = DataLoader(Counting(8), 4, collate_fn=lambda items: torch.rand(len(items)))
    batches = on_ranks(2, lambda: batches_of(lambda: noisy))[0]
    assert len({value for batch in batches for value in batch}) == 16


def test_evaluation_does_not_guess_at_data_that_differs_between_ranks():
    def attempts():
        with pytest.raises(ValueError, match="another list on each rank"):
            tw.evaluate(line(), squared, [torch.ones(2) * rank()])
        with pytest.raises(ValueError, match="DistributedSampler"):
            tw.predict(nn.Identity(), Doubling(range(5), sampler=data.DistributedSampler(range(5))))
        with (
            pytest.warns(UserWarning, match="order is not known") if rank() == 0 else nullcontext()
        ):
            return tw.predict(nn.Identity(), DataLoader(Counting(5, True), 4)).tolist()

    assert on_ranks(2, attempts) == [[0, 2, 1, 3, 4]] * 2
