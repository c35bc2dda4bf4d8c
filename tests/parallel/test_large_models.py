"""With `shard=True`, no rank holds all weights of a factory's model, and nothing else changes."""

import os
import shutil
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support.jobs import Stop, assert_same_bits, fit, only_run, stop_at
from support.ranks import on_ranks, rank
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.data import DataLoader

import thalweg as tw
from thalweg.core import models
from thalweg.core.lazy_tensors import is_placeholder
from thalweg.weights import references

WIDTH, TOKENS = 130, 131  # neither divides by three


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(TOKENS, WIDTH)
        self.blocks = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(5)))
        self.norm, self.gain = nn.BatchNorm1d(WIDTH), nn.Parameter(torch.ones(1))
        self.head = nn.Linear(WIDTH, TOKENS, bias=False)
        self.head.weight = self.embedding.weight
        self.blocks[0].requires_grad_(False)
        for block in self.blocks:
            nn.init.orthogonal_(block.weight)
        self.register_buffer("shift", torch.rand(TOKENS, WIDTH), persistent=False)

    def forward(self, tokens):
        hidden = self.blocks(self.embedding(tokens) + self.shift[tokens])
        return self.head(self.norm(hidden) * self.gain)


def loss(model, tokens):
    return nn.functional.cross_entropy(model(tokens), (tokens + 1) % TOKENS)


def unlike(model, tokens):
    """Validation gets worse as training succeeds, so the best weights are not the last."""
    return {"loss": (own := loss(model, tokens)), "gain": -own.detach()}


def train(root, model=Net, steps=6, **options):
    tokens = DataLoader(torch.arange(24), 12, shuffle=True)
    best = tw.Best("val/gain", mode="min")
    recipe = tw.Recipe(steps=steps, lr=0.003, ema=0.5, keep_best=best, sync_batch_norm=True)
    options = {"shard": True, "val": [torch.arange(12)], "checkpoint_every": 3} | options
    options = {"snapshots": 0, "histograms": 0} | options  # each takes many messages
    return fit(model, unlike, tokens, recipe, root=root, name="net", **options)


def instance():
    return models.build(Net, seed=0)


def stored(run):
    return {
        name: (run.path / name).read_bytes() for name in ("model.safetensors", "ema.safetensors")
    }


@pytest.mark.slow
def test_a_factory_gives_the_run_of_its_instance_and_of_one_rank(capsys):
    watched = partial(train, steps=4, histograms=2, snapshots=tw.Snapshots(count=3, steps=[2]))

    def work():
        runs = watched("factory"), watched("instance", instance()), watched("factory")
        assert all(run.model.head.weight is run.model.embedding.weight for run in runs)
        assert [run.steps_trained for run in runs] == [4, 4, 0]
        return [run.model.state_dict() for run in runs]

    everyone = on_ranks(3, work)
    assert capsys.readouterr().err.count("since the model is built already") == 1
    deferred, whole = only_run("factory"), only_run("instance")
    final, alone = load_file(whole.path / "model.safetensors"), watched("alone", shard=False)
    for weights in chain(*everyone):
        assert_same_bits(weights, final)
    assert deferred.id == whole.id == alone.id
    assert stored(deferred) == stored(whole)
    assert_same_bits(references.load(deferred.snapshots[0]), references.load(alone.snapshots[0]))
    at_best = references.load(deferred.snapshots[2])
    assert_same_bits({name: final[name] for name in at_best}, at_best)
    for name in ("embedding.weight", "blocks.3.weight", "gain"):
        for kind in ("weights", "gradients"):
            ours, theirs = (getattr(run.layers[name], kind).norm for run in (deferred, alone))
            np.testing.assert_allclose(ours, theirs, rtol=1e-3)


@pytest.mark.slow
def test_it_resumes_with_the_same_bits_and_on_other_numbers_of_ranks():
    def interrupt(root, **options):
        with pytest.raises(Stop):
            train(root, hooks=[stop_at(5)], **options)

    def on_three():
        interrupt("runs")
        if rank() == 0:
            (only_run().path / "base.safetensors").unlink()  # which the initial weights give back
            for root in ("two", "one"):
                shutil.copytree("runs", root)
        return [train(root).steps_trained for root in ("unbroken", "runs", "from one")]

    interrupt("from one", shard=False)
    assert on_ranks(3, on_three) == [[6, 3, 3]] * 3
    assert on_ranks(2, lambda: train("two").steps_trained) == [3] * 2
    assert train("one", shard=False).steps_trained == 3

    losses = (unbroken := only_run("unbroken")).history["train/loss"]
    np.testing.assert_array_equal(only_run().history["train/loss"], losses)
    for root in ("two", "one", "from one"):
        np.testing.assert_allclose(only_run(root).history["train/loss"], losses, rtol=1e-4)
    for root in ("runs", "two", "one"):  # the best weights are from before the checkpoint
        assert stored(only_run(root)) == stored(unbroken)


def test_ranks_with_disks_of_their_own_share_only_the_store(tmp_path):
    def start(job, **options):
        os.environ["THALWEG_CACHE"] = disk = str(tmp_path / f"disk-{job}-{rank()}")
        run = train(f"file://{tmp_path}/store", **options)
        assert run.path.is_relative_to(disk)
        return run.steps_trained, run.model.state_dict()

    def work():
        with pytest.raises(Stop):
            start("first", hooks=[stop_at(5)])
        return start("second"), start("third"), train("unbroken").model.state_dict()

    for (steps, resumed), (again, loaded), expected in on_ranks(2, work):
        assert (steps, again) == (3, 0)
        assert_same_bits(resumed, expected)
        assert_same_bits(loaded, expected)
    assert stored(only_run("store")) == stored(only_run("unbroken"))


def gpt2():
    import transformers  # late, since each rank imports this module

    sizes = {"n_embd": 128, "n_layer": 1, "n_head": 2, "vocab_size": TOKENS, "n_positions": 8}
    plain = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop", "bos_token_id"), 0)
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **plain, eos_token_id=0))


@pytest.mark.slow
def test_a_hugging_face_model_trains_on_started_ranks_and_is_then_an_ordinary_one():
    def next_token(model, tokens):
        return model(tokens, labels=tokens).loss

    batches = torch.arange(64).view(2, 4, 8)
    recipe = tw.Recipe(steps=2, optimizer="sgd", optimizer_args={"momentum": 0}, lr=0.1)
    run = fit(gpt2, next_token, DataLoader(batches.flatten(0, 1), 4), recipe, devices=2, shard=True)

    torch.manual_seed(0)
    optimizer = torch.optim.SGD((expected := gpt2()).parameters(), lr=recipe.lr)
    for batch in batches:
        optimizer.zero_grad()
        next_token(expected, batch).backward()
        optimizer.step()
    run.model.save_pretrained("saved")
    saved = type(expected).from_pretrained("saved")
    torch.testing.assert_close(saved.state_dict(), expected.state_dict())
    nn.init.zeros_(run.model.lm_head.weight)  # which is mapped from the run's file
    assert_same_bits(load_file(run.path / "model.safetensors"), saved.state_dict())


class Halve:
    def after_step(self, state):
        state.model.blocks[2].weight.data.mul_(0.5)


def total(model):
    return {"total": sum(float(p.detach().sum()) for p in model.parameters())}


def test_callbacks_and_probes_get_whole_weights_which_are_freed_afterwards():
    def work():
        built, freed = [], []

        def factory():
            built.append(Net())
            return built[0]

        def note(result):
            freed.append(is_placeholder(built[0].blocks[2].weight))

        options = {"callbacks": [Halve()], "probes": [tw.Probe(total, every=2)], "steps": 2}
        runs = train("a", factory, hooks=[note], **options), train("b", instance(), **options)
        return freed[-2:], *((stored(run), run.summary["total"]) for run in runs)

    for freed, deferred, whole in on_ranks(2, work):
        assert freed == [True, True]
        assert deferred == whole


@pytest.mark.slow
@pytest.mark.parametrize("parent_is_sharded", [False, True])
def test_a_fork_starts_from_its_parents_state(parent_is_sharded):
    def work():
        def short(*seen, **options):
            return train("runs", steps=3, snapshots=tw.Snapshots(count=0, steps=seen), **options)

        parent = short(0, 2, shard=parent_is_sharded)
        forks = {step: short(step, fork=(parent, step)) for step in (0, 2)}
        return parent.path, {step: fork.path for step, fork in forks.items()}

    parent, forks = on_ranks(2, work)[0]
    for step, fork in forks.items():
        ours, theirs = (tw.Run.open(path) for path in (fork, parent))
        assert_same_bits(*(references.load(run.snapshots[step]) for run in (ours, theirs)))
        np.testing.assert_allclose(ours.history["train/loss"], theirs.history["train/loss"], 1e-4)


def deep(width, depth):
    return nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(depth)))


def growth_of_the_peak():
    def peak():
        return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])

    def job(width, depth):
        rows, recipe = DataLoader(torch.ones(8, width), 4), tw.Recipe(steps=1, optimizer="sgd")
        options = {"shard": True, "root": f"runs-{width}"}
        return fit(partial(deep, width, depth), lambda m, x: m(x).sum(), rows, recipe, **options)

    job(128, 1)
    before = peak()
    job(768, 32)
    return peak() - before


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="reads Linux's /proc")
def test_no_rank_needs_memory_for_the_whole_model():
    weights = 32 * 768 * 768 * 4
    # A quarter each for the weights, their gradient, and a copy of them for the checkpoint.
    assert max(on_ranks(4, growth_of_the_peak)) < weights


def test_a_model_on_the_meta_device_is_refused():
    with torch.device("meta"):
        model = Net()
    with pytest.raises(ValueError, match=r"is on the meta device.*Pass a factory"):
        train("runs", model)


def test_a_state_dict_with_other_keys_is_refused_before_training():
    def wrapped():
        model = Net()
        model.blocks[1] = checkpoint_wrapper(model.blocks[1])
        return model

    def work():
        with pytest.raises(ValueError, match=r"state_dict renames or leaves out 'blocks\.1\."):
            train("runs", wrapped)

    on_ranks(2, work)
    assert not [*Path().glob("runs/*/run.json")]
