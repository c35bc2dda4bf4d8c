"""The faults of format 1's release are named for the jobs that they touch, and for no others."""

import types
import warnings
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from compatibility_jobs import JOBS
from support import stateful_job, unusual
from support.jobs import assert_same_bits
from support.ranks import on_ranks
from support.unusual import linear, mse, noise, sequences
from torch import nn
from torch.utils.data import DataLoader

import thalweg as tw
from thalweg.core.batches import cpu_copy
from thalweg.parallel.launch import launch
from thalweg.runs.directory import RunDirectory
from thalweg.runs.record import Record, start_at
from thalweg.training.description import describe
from thalweg.training.job import Job
from thalweg.training.mended_faults import mended_faults

STORED = Path(__file__).parents[1] / "stored"
PLAIN_OPTIONS = types.SimpleNamespace(
    name=None, config={}, factory=None, hooks=(), root=Path(), fork=None
)
RESUMED = ({}, {"step": 4})
FEW_BLOCKS = "Gradient freezing freezes nothing"


def as_loader(batches):
    return (
        batches if isinstance(batches, DataLoader) else DataLoader(batches, None, collate_fn=keep)
    )


def keep(batch):
    return batch


def faults(
    make, loss=mse, train=None, recipe=None, *, val=None, run=None, starts=({},), shard=False
):
    """Return the phrases for the stored `run`, or else for a finished one with these starts."""

    def work(ranks):
        torch.manual_seed(0)
        objects = make(), loss, as_loader(train or sequences()), recipe or tw.Recipe(epochs=2)
        job = Job(*objects, val, ranks, shard=shard, deterministic=True)
        with job.running():
            record = describe(job, PLAIN_OPTIONS, {}).record
            record.status = "finished"
            record.starts = [start_at(0, "cpu") | {"ranks": ranks.size} | own for own in starts]
            if not ranks.is_rank_zero:
                return None
            directory = RunDirectory(run) if run else None
            before = cpu_copy(job.engine.state.state_dict())
            found = mended_faults(job, directory.record() if directory else record, directory)
            after = job.engine.state.state_dict()
            assert_same_bits(*([s["model"], s["random"]["torch"]] for s in (before, after)))
            return found

    return launch(None, work)


def assert_names(found, *parts):
    assert len(found) == len(parts), found
    assert all(part in phrase for part, phrase in zip(parts, found, strict=True)), found


def faults_of(job):
    options = {name: job.options[name] for name in ("val", "shard") if name in job.options}
    return faults(job.model, job.loss, job.train, job.make_recipe(), starts=RESUMED, **options)


@pytest.mark.filterwarnings(f"ignore:{FEW_BLOCKS}")
@pytest.mark.parametrize("name", [name for name, job in JOBS.items() if job.world_size == 1])
def test_a_job_that_has_the_releases_bits_has_none(name):
    assert faults_of(JOBS[name]) == []


def test_jobs_on_two_ranks_that_have_the_releases_bits_have_none():
    names = [name for name, job in JOBS.items() if job.world_size == 2]

    def ask():
        warnings.filterwarnings("ignore", FEW_BLOCKS)
        return {name: faults_of(JOBS[name]) for name in names}

    found, _ = on_ranks(2, ask)
    assert found == {name: [] for name in names}


@pytest.mark.parametrize(
    "run",
    [run for run in sorted(STORED.glob("*/*/")) if Record.read(run).evidence is None],
    ids=lambda run: run.name,
)
def test_the_stored_runs_have_none(run):
    def net():
        return nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Dropout(0.25), nn.Linear(3, 2))

    x, y = stateful_job.X, stateful_job.Y
    job = net, "softmax_cross_entropy", [(x, y.argmax(1))]
    if run.parent.name.endswith("all-state"):
        job = stateful_job.net, stateful_job.CentredLoss(), [(x, y)]
    assert faults(*job, val=job[2], run=run) == []


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize(
    "make",
    [
        unusual.Aliasing,
        unusual.Hooking,
        lambda: nn.utils.weight_norm(linear()),
        lambda: nn.utils.spectral_norm(linear()),
        lambda: nn.Sequential(nn.Linear(8, 8).requires_grad_(False), linear()),
        lambda: linear().bfloat16(),
    ],
)
def test_harmless_oddities_have_none(make):
    assert faults(make, val=sequences(), starts=RESUMED) == []


@pytest.mark.parametrize(
    ("make", "optimizer", "part"),
    [
        (lambda: linear().bfloat16(), "sgd", "16-bit weights under SGD"),
        (lambda: linear().half(), "rmsprop", "float16 weights non-finite"),
        (unusual.Sliced, "adamw", "sliced parameter"),
        (linear, unusual.two_rates, "optimizer's own groups"),
    ],
)
def test_a_fault_of_the_optimizer_is_named(make, optimizer, part):
    if callable(optimizer):
        tw.optim.register("rates of its own", optimizer)
        optimizer = "rates of its own"
    assert_names(faults(make, recipe=tw.Recipe(epochs=2, optimizer=optimizer)), part)


def test_sgd_moved_16_bit_weights_on_a_gpu():
    recipe, starts = tw.Recipe(epochs=2, optimizer="sgd"), [{"device": "NVIDIA H100"}]
    assert faults(lambda: linear().bfloat16(), recipe=recipe, starts=starts) == []


class Summing(unusual.Layer):
    def prepare(self):
        self.total = torch.zeros(8)

    def before(self, x):
        return x - self.total.add_(x.mean((0, 1)))


@pytest.mark.parametrize(
    ("make", "loss", "place"),
    [
        (Summing, mse, "model.total"),
        (unusual.Standardising, mse, "model.is_ready"),
        (unusual.Recurrent, mse, "model.hidden"),
        (unusual.InPlace, mse, "model.counts"),
        (unusual.Momentum, mse, "model.key"),
        (linear, unusual.Annealed(), "loss.calls"),
    ],
)
def test_what_the_trial_pass_changes_is_named(make, loss, place):
    assert_names(faults(make, loss), f"trial pass had changed ({place}")


def test_attributes_are_lost_only_by_a_run_that_has_resumed():
    assert_names(faults(unusual.Recurrent, starts=RESUMED), "trial pass", "out of its checkpoints")


@pytest.mark.filterwarnings("ignore:.*(quant|reduce_range)")
@pytest.mark.parametrize("make", [unusual.Registering, unusual.RegisteringCache, unusual.quantized])
def test_a_buffer_that_the_first_pass_makes_is_named(make):
    assert_names(faults(make), "trial pass", "skipped step")


def test_what_only_validation_changes_is_named():
    class Remembering(unusual.Layer):
        shift = 0.0

        def before(self, x):
            self.shift += not self.training
            return x + self.shift

    assert_names(faults(Remembering, val=sequences()), "and validation had changed (model.shift)")


def test_the_frozen_model_that_peft_wraps_is_named():
    def wrapped():
        def forward(self, x):
            return self.prompt(self.base_model(x))

        kind = types.new_class("PeftModel", (nn.Module,))
        kind.__module__, kind.forward = "peft.peft_model", forward
        model = kind()
        model.base_model, model.prompt = nn.Linear(8, 8).requires_grad_(False).eval(), linear()
        return model

    assert_names(faults(wrapped), "peft")


def images(count):
    return [([noise(3, 4 + index, 8) for index in range(count)], noise(count, 4))]


def image_loss(model, batch):
    return F.mse_loss(torch.stack([model(image).mean((0, 1)) for image in batch[0]]), batch[1])


@pytest.mark.parametrize("count", [2, 3])
def test_a_wrong_weight_matters_only_where_batches_are_averaged(count):
    job = linear, image_loss, images(count)
    assert faults(*job) == []
    assert_names(faults(*job, tw.Recipe(epochs=2, accumulate=2)), "gradient")
    assert_names(faults(*job, starts=[{"ranks": 2}]), "gradient")
    assert_names(faults(*job, val=images(count)), "validation")


def test_a_language_models_weight_was_wrong_only_under_a_function():
    transformers = pytest.importorskip("transformers")

    def make():
        config = transformers.GPT2Config(vocab_size=9, n_embd=4, n_layer=1, n_head=1)
        return transformers.GPT2LMHeadModel(config)

    ids, recipe = torch.arange(8).view(2, 4), tw.Recipe(epochs=2, accumulate=2)
    batches = [{"input_ids": ids, "labels": ids.masked_fill(ids == 7, -100)}]
    assert faults(make, None, batches, recipe, val=batches, starts=RESUMED) == []
    assert_names(faults(make, lambda model, batch: model(**batch), batches, recipe), "gradient")


def trained(model, *hooks):
    data, recipe = as_loader(sequences()), tw.Recipe(epochs=2)
    return tw.fit(model, mse, data, recipe, hooks=hooks, progress=False).path


def test_the_files_show_a_layer_that_was_unfrozen():
    def make():
        return nn.Sequential(nn.Linear(8, 8, bias=False).requires_grad_(False), linear())

    model = make()
    run = trained(model, lambda result: result.step == 2 and model.requires_grad_())
    assert_names(faults(make, run=run), "unfrozen after the start (0.weight)")
    (run / "layers.safetensors").write_bytes(b"damaged")
    assert faults(make, run=run) == []


def test_the_files_show_a_buffer_that_a_later_pass_made():
    class Late(unusual.Registering):
        def before(self, x):
            return super().before(x) if x.shape[1] == 6 else x

    assert_names(faults(Late, run=trained(Late)), "a buffer made in a pass (mean)")
