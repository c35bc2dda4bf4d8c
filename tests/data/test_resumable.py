import itertools
import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.jobs import assert_same_bits, samples
from torch.utils import data
from torch.utils.data import DataLoader

from thalweg.data import ResumableLoader


class Augmented(data.Dataset):
    def __init__(self, count):
        self.count, self.rng = count, np.random.default_rng(0)

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        draws = [torch.rand(()).item(), np.random.rand(), random.random(), self.rng.random()]
        return torch.tensor([index, *draws], dtype=torch.float64)


class Rotating(data.Sampler):
    """Remembers its epochs, in a counter and in a generator of its own."""

    def __init__(self, count):
        self.count, self.passes, self.rng = count, 0, random.Random(0)

    def __iter__(self):
        self.passes += 1
        for _ in range(self.count):
            yield (self.passes + self.rng.randrange(3) + random.randrange(2)) % self.count


SAMPLERS = {
    "sequential": lambda n: {},
    "shuffled": lambda n: {"shuffle": True},
    "generator": lambda n: {"shuffle": True, "generator": torch.Generator().manual_seed(1)},
    "weighted": lambda n: {"sampler": data.WeightedRandomSampler(range(1, n + 1), n)},
    "distributed": lambda n: {"sampler": data.DistributedSampler(range(n), 1, 0)},
    "stateful": lambda n: {"sampler": Rotating(n)},
}


def make(kind, count, size, **options):
    return ResumableLoader(DataLoader(Augmented(count), size, **SAMPLERS[kind](count), **options))


def rest(loader, epochs):
    while loader.epoch < epochs:
        yield from (batch.tolist() for batch in loader)


@pytest.mark.many_cases
@pytest.mark.parametrize("kind", SAMPLERS)
@given(count=st.integers(1, 12), size=st.integers(1, 5), stop=st.integers(0, 20))
def test_a_new_loader_continues_from_any_state(kind, count, size, stop):
    first, second = make(kind, count, size), make(kind, count, size)
    head = list(itertools.islice(rest(first, 3), stop))
    second.load_state_dict(first.state_dict())
    assert head + list(rest(second, 3)) == list(rest(make(kind, count, size), 3))


@pytest.mark.many_cases
@pytest.mark.parametrize("kind", ["shuffled", "stateful"])
@pytest.mark.parametrize(
    "options",
    [{}, {"num_workers": 2}, {"num_workers": 1, "persistent_workers": True}],
    ids=["none", "two", "persistent"],
)
def test_prefetched_batches_survive_a_break_with_any_workers(kind, options):
    expected = list(rest(make(kind, 600, 2), 2))
    loader = make(kind, 600, 2, collate_fn=np.stack, **options)  # arrays leave a worker faster
    assert list(itertools.islice(rest(loader, 2), 255)) + list(rest(loader, 2)) == expected


def test_epochs_seeds_and_libraries_all_draw_differently():
    loader, other = make("shuffled", 30, 30), ResumableLoader(DataLoader(Augmented(30), 30), seed=1)
    first, second, third = (torch.cat(list(source)) for source in (loader, loader, other))
    assert sorted(first[:, 0].tolist()) == sorted(second[:, 0].tolist()) == list(range(30))
    assert not torch.equal(first[:, 0], second[:, 0])
    assert torch.cat([first, second, third])[:, 1:].unique().numel() == 90 * 4


@pytest.mark.parametrize("kind", ["generator", "distributed"])
def test_a_sampler_with_its_own_seed_keeps_the_order_of_a_plain_loop(kind):
    plain, loader = DataLoader(Augmented(9), 2, **SAMPLERS[kind](9)), make(kind, 9, 2)
    for epoch in range(3):
        if kind == "distributed":
            plain.sampler.set_epoch(epoch)
        assert_same_bits([batch[:, 0] for batch in loader], [batch[:, 0] for batch in plain])


def test_the_callers_streams_are_untouched():
    before = torch.get_rng_state(), random.getstate()
    list(make("shuffled", 9, 2))
    assert torch.equal(torch.get_rng_state(), before[0])
    assert random.getstate() == before[1]


class Normalised(data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return torch.randn(3, 224, 224).mean()


def test_a_large_reduction_has_the_same_bits_with_and_without_workers():
    torch.set_num_threads(2)
    try:
        loaders = [ResumableLoader(DataLoader(Normalised(), 8, num_workers=n)) for n in (0, 1)]
        assert_same_bits(*map(list, loaders))
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(1)


TENSORS = data.TensorDataset(*samples(12))


@pytest.mark.parametrize(
    ("dataset", "options"),
    [
        (TENSORS, {"batch_size": 5}),
        (data.Subset(data.Subset(TENSORS, [9, -1, 3, 4]), [1, 0, 3]), {"batch_size": 2}),
        (TENSORS, {"batch_sampler": [[3, 3, -1], [0]]}),
        (TENSORS, {"batch_size": None}),
        (TENSORS, {"batch_size": 5, "collate_fn": lambda rows: {"first": rows[0]}}),
    ],
)
def test_batches_are_what_the_dataloader_gives(dataset, options):
    plain = DataLoader(dataset, **options)
    assert_same_bits(list(ResumableLoader(plain)), list(plain))


@pytest.mark.slow
def test_a_worker_may_be_a_fresh_interpreter():
    spawning = DataLoader(TENSORS, 5, num_workers=1, multiprocessing_context="spawn")
    assert_same_bits(list(ResumableLoader(spawning)), list(DataLoader(TENSORS, 5)))


class Opened(data.Dataset):
    handle = None

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return self.handle


def test_a_workers_set_up_sees_the_users_dataset():
    def start(worker):
        data.get_worker_info().dataset.handle = 10 + worker

    loader = ResumableLoader(DataLoader(Opened(), num_workers=2, worker_init_fn=start))
    assert torch.cat(list(loader)).tolist() == [10, 11]


class Doubling(DataLoader):
    def __iter__(self):
        return (2 * batch for batch in super().__iter__())


def test_a_subclass_is_told_that_its_workers_will_not_persist(capsys):
    ResumableLoader(Doubling(range(4), num_workers=1, persistent_workers=True))
    assert "new workers in each epoch" in capsys.readouterr().err


def test_a_subclass_keeps_its_own_iteration():
    loader = ResumableLoader(Doubling(range(6), 2))
    loader.load_state_dict({"seed": 0, "epoch": 4, "batch": 1})
    assert torch.cat(list(loader)).tolist() == [4, 6, 8, 10]


def test_an_endless_sampler_is_drawn_lazily():
    class Endless:
        def __iter__(self):
            return itertools.cycle(range(3))

    loader = ResumableLoader(DataLoader(range(3), 2, sampler=Endless()))
    assert torch.cat(list(itertools.islice(loader, 2))).tolist() == [0, 1, 2, 0]


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_a_dataset_hears_of_each_epoch(options):
    class Ageing(Opened):
        def set_epoch(self, epoch):
            self.handle = epoch

    assert list(rest(ResumableLoader(DataLoader(Ageing(), 2, **options)), 2)) == [[0, 0], [1, 1]]


@pytest.mark.parametrize("error", [TypeError, ValueError, NotImplementedError])
def test_a_sampler_may_refuse_its_length_with_any_usual_error(error):
    class Sampler(list):
        def __len__(self):
            raise error

    loader = ResumableLoader(DataLoader(range(3), batch_sampler=Sampler([[0, 1], [2]])))
    assert [batch.tolist() for batch in loader] == [[0, 1], [2]]
