"""Iterable datasets, which go on from their own state or by skipping ahead."""

import multiprocessing

import pytest
import torch
from support.jobs import Stop, assert_same_bits, fit, stop_at
from support.ranks import on_ranks, rank
from support.streams import Counting, line, squared
from torch.utils.data import DataLoader

import thalweg as tw


class Resettling(Counting):
    """Its state is where it stands, and it goes back to the start at its end, with a new order."""

    position = laps = 0

    def __iter__(self):
        own = self.own()
        while self.position < len(own):
            self.position += 1
            yield self.load(own[self.position - 1] + self.laps)
        self.position, self.laps = 0, self.laps + 1

    def load(self, item):
        with open(f"loaded-{rank()}", "a") as log:  # noqa: PTH123
            print(item, file=log)
        return item + torch.rand(())

    def state_dict(self):
        return {"position": self.position, "laps": self.laps}

    def load_state_dict(self, state):
        vars(self).update(state)


class Lingering(Resettling):
    """Its state says where the next pass starts, and stays at the end after a pass."""

    start = 0

    def __iter__(self):
        self.position, self.start = self.start, 0
        for item in self.own()[self.position :]:
            self.position += 1
            yield self.load(item)

    def load_state_dict(self, state):
        self.start = state["position"]


class Stateless(Counting):
    def __iter__(self):
        return (item + torch.rand(()) for item in self.own())


def streamed(root, kind, stop=None, by_rank=False, count=11, **options):
    train = DataLoader(kind(count, by_rank), 4, **options)
    try:
        hooks = [stop_at(stop)]
        run = fit(
            line, squared, train, tw.Recipe(epochs=3), root=root, checkpoint_every=1, hooks=hooks
        )
    except Stop:
        return None
    return run.model.state_dict(), run.history["train/loss"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Resettling, Lingering, Stateless])
@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}], ids=str
)
def test_an_iterable_dataset_resumes_exactly_from_every_step(kind, options, capsys):
    unbroken = streamed("unbroken", kind, **options)
    for stop in range(2, len(unbroken[1]) + 1, 1 if not options else 2):
        streamed("broken", kind, stop, **options)
    assert_same_bits(streamed("broken", kind, **options), unbroken)
    assert ("cannot seek" in capsys.readouterr().err) == (kind is Stateless)


@pytest.mark.many_cases
@pytest.mark.parametrize("kind", [Resettling, Lingering])
@pytest.mark.parametrize("count", [11, 12])
@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "persistent_workers": True}], ids=str)
def test_a_stream_goes_on_from_an_epochs_edge_as_a_plain_loop_would(kind, count, options):
    def make():
        return DataLoader(kind(count), 3, **options)

    plain, first = make(), tw.data.ResumableLoader(make())
    expected = [[batch.floor().tolist() for batch in plain] for _ in range(3)]
    list(first), list(first)
    tw.save(first.state_dict(), "state.safetensors")
    second = tw.data.ResumableLoader(make())
    second.load_state_dict(tw.load("state.safetensors"))
    assert [batch.floor().tolist() for batch in second] == expected[2]


def test_a_dataset_with_a_state_is_not_read_again(tmp_path):
    streamed("runs", Resettling, stop=9, count=40)
    (tmp_path / "loaded-0").unlink()
    streamed("runs", Resettling, stop=9, count=40)
    loaded = [float(line) for line in (tmp_path / "loaded-0").read_text().split()]
    assert loaded == [0, 1, 2, 3, 32, 33, 34, 35]  # the first batch is tried before each start


@pytest.mark.slow
@pytest.mark.parametrize("by_rank", [False, True])
def test_streams_resume_exactly_on_three_ranks(by_rank):
    def train():
        for stop in (3, 4, 6):
            streamed("broken", Resettling, stop, by_rank)
        return [streamed(root, Resettling, None, by_rank) for root in ("broken", "unbroken")]

    assert_same_bits(*on_ranks(3, train)[0])


@pytest.mark.parametrize("dataset", [range(8), Counting(8)], ids=["indexed", "iterable"])
def test_persistent_workers_end_with_fit_even_while_its_error_is_held(dataset):
    before = set(multiprocessing.active_children())
    persistent = DataLoader(dataset, 4, num_workers=1, persistent_workers=True)
    with pytest.raises(Stop) as held:
        fit(line, squared, persistent, val=persistent, hooks=[stop_at(3)])
    assert set(multiprocessing.active_children()) <= before
    del held  # only now, since its traceback keeps the frames of `fit` alive
