"""`check` as a whole: its arguments, what it leaves behind, and the benchmark's jobs."""

import copy
import importlib
import pickle
import pkgutil
import random

import mistake_jobs
import numpy as np
import pytest
import torch
from mistake_jobs.job import CASES
from support.checks import RECIPE, Net, blobs, checked, classify, kinds, loader, mlp
from support.jobs import assert_same_bits
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import thalweg as tw
from thalweg.analysis.checks.catalogue import RULES

for module in pkgutil.walk_packages(mistake_jobs.__path__, "mistake_jobs."):
    importlib.import_module(module.name)

NEED_A_RUN = {"suspect_samples", "misaligned_labels", "lr_too_high", "lr_too_low"}
TUNED = [c for c in CASES if "held_out" not in c.module and not NEED_A_RUN & {*c.kinds}]


@pytest.mark.many_cases
@pytest.mark.parametrize("case", TUNED, ids=lambda case: case.name)
def test_a_job_of_the_benchmark_gets_its_own_finding_and_no_other(case):
    job = case.build()
    found = checked(job.model, job.loss, job.train, job.recipe, val=job.val)
    assert kinds(found) == list(case.kinds[:1])


def test_every_check_has_passed_or_found_something_or_says_why_not():
    found = checked(lambda: nn.Sequential(mlp(), nn.Softmax(1)))
    assert {*RULES} - {*found.passed} - {*found.untested} == {"No softmax twice"}
    assert found.untested["Validation is apart from training"] == "no validation data was given"
    assert pickle.loads(pickle.dumps(found)).passed == found.passed


class Stateful(nn.Module):
    """Changes all that a pass can: statistics, a parameter, an attribute and random streams."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.BatchNorm1d(6), nn.Dropout(), mlp())
        self.gate, self.calls = nn.Parameter(torch.zeros(1)), []
        self.noise = torch.Generator().manual_seed(1)

    def forward(self, x):
        self.calls.append(random.random() + np.random.rand())
        self.body[2][0].weight.data.mul_(0.99)
        noise = torch.randn(x.shape, generator=self.noise) if self.training else 0
        return self.body(x.add_(noise)) * (1 + self.gate)


def test_it_leaves_no_trace(tmp_path):
    model, calls, data = Stateful(), 0, blobs()
    model.body[1].eval()
    model.gate.grad = torch.ones(1)
    train = loader(*data, shuffle=True, generator=torch.Generator().manual_seed(3))
    val = [next(iter(loader(*blobs(seed=1))))]

    def loss(model, batch):
        nonlocal calls
        calls += 1
        return classify(model, batch)

    def state():
        streams = torch.get_rng_state(), model.noise.get_state(), train.generator.get_state()
        gradients = [None if p.grad is None else p.grad.tolist() for p in model.parameters()]
        others = random.getstate(), np.random.get_state()[1].tolist(), calls, list(model.calls)
        modes = [module.training for module in model.modules()]
        return [one.tolist() for one in (*streams, *data)], gradients, others, modes

    weights, before = copy.deepcopy(model.state_dict()), state()
    assert checked(model, loss, train, val=val).passed
    assert state() == before
    assert_same_bits(model.state_dict(), weights)
    assert not [*tmp_path.iterdir()]


def test_a_large_frozen_part_that_the_model_writes_is_put_back():
    def forward(net, x):
        net.momentum.weight.data.mul_(0.5)
        return net.body(x).softmax(1) + 0 * net.momentum(x)[:, :3]

    model = Net(forward, body=mlp(), momentum=nn.Linear(6, 2**16).requires_grad_(False))
    weights = copy.deepcopy(model.state_dict())
    assert kinds(checked(model)) == ["double_softmax"]
    assert_same_bits(model.state_dict(), weights)


class Resuming(IterableDataset):
    def __init__(self):
        self.at, self.rows = 0, [*zip(*blobs(), strict=True)]

    def __iter__(self):
        while self.at < len(self.rows):
            self.at += 1
            yield self.rows[self.at - 1]
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


@pytest.mark.parametrize("train", [lambda: loader(*blobs(), shuffle=True, num_workers=1), None])
@pytest.mark.parametrize("model", [Stateful, lambda: nn.Sequential(nn.LazyLinear(6), mlp())])
def test_a_job_that_was_checked_is_the_same_job(model, train):
    def run(is_checked):
        torch.manual_seed(0)
        job = model(), classify, train() if train else DataLoader(Resuming(), 16), RECIPE
        if is_checked:
            checked(*job)
        return tw.fit(*job, progress=False)

    first, second = run(is_checked=False), run(is_checked=True)
    assert (second.id, second.steps_trained) == (first.id, 0)


def test_a_stream_that_can_be_read_only_once_is_left_for_fit():
    class Once(IterableDataset):
        def __init__(self):
            self.rows = zip(*blobs(), strict=True)

        def __iter__(self):
            yield from self.rows

    train = DataLoader(Once(), 16)
    assert "iterator" in checked(train=train).untested["No softmax twice"]
    assert len([*train]) == 10


def test_it_works_in_inference_mode_and_beside_a_lazy_layer_that_is_not_used():
    def model():
        return Net(lambda net, x: net.body(x), body=mlp(), spare=nn.LazyLinear(2))

    train = loader(*blobs())
    with torch.inference_mode():
        assert "Gradients reach all weights" in checked(model, train=train).passed


@pytest.mark.parametrize("precision", ["bf16", "fp16", "O2"])
def test_it_computes_in_the_recipes_precision(precision):
    recipe = tw.Recipe(steps=1, precision=precision)
    assert checked(recipe=recipe) == []
    model = Net(lambda net, x: net.body(x.half() if precision != "bf16" else x).softmax(1))
    model.body = mlp()
    assert kinds(checked(model, recipe=recipe)) == ["double_softmax"]


def test_a_compiled_model_is_watched_as_it_was_written():
    model = torch.compile(nn.Sequential(mlp(), nn.Softmax(1)), backend="eager")
    assert [(one.kind, one.layers) for one in checked(model)] == [("double_softmax", ("1",))]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_model_that_cannot_be_watched_passes_no_check_of_it():
    found = checked(torch.jit.script(nn.Sequential(mlp(), nn.Softmax(1))))
    assert (found, found.passed) == ([], [])
    assert "followed to a weight" in found.untested["No softmax twice"]


def test_an_experiment_that_raises_costs_only_its_own_checks():
    def forward(net, x):
        assert net.training, "It trains only."
        return net.body(x).softmax(1)

    found = tw.check(Net(forward, body=mlp()), classify, loader(*blobs()), RECIPE)
    assert kinds(found) == ["double_softmax"]
    assert found.untested["Samples do not mix"].endswith("AssertionError: It trains only")


def test_an_error_in_the_loss_is_raised_with_the_model_as_it_was():
    def loss(model, batch):
        model[0].weight.data.zero_()
        raise KeyError("label")

    model = mlp()
    with pytest.raises(KeyError, match="loss\\(model, batch\\)"):
        checked(model, loss)
    assert model[0].weight.any()


def test_what_a_budget_leaves_no_time_for_is_listed():
    found = checked(lambda: nn.Sequential(mlp(), nn.Softmax(1)), budget=1e-9)
    assert (found, set(found.untested.values())) == ([], {"the budget was used up"})


def test_data_that_there_was_no_time_to_read_is_listed(monkeypatch):
    monkeypatch.setattr("thalweg.analysis.check._READING", 0)
    assert checked().untested["The rest of train"] == "only 16 samples could be read in time"


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"budget": "soon"}, ValueError, "budget must be a duration"),
        ({"budget": 0}, ValueError, "budget"),
        ({"train": blobs()}, TypeError, "train must be a DataLoader"),
        ({"val": []}, ValueError, "val is an empty list"),
        ({"recipe": {"steps": 1}}, TypeError, "recipe must be a Recipe"),
        ({"loss": nn.CrossEntropyLoss()}, TypeError, "takes \\(prediction, target\\)"),
    ],
)
def test_a_bad_argument_is_named(change, error, words):
    with pytest.raises(error, match=words):
        checked(**change)
