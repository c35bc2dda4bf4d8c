"""Edit a real script, and see whether it finds its run."""

import copy
import functools
import hashlib
import json
import operator
import os
import shutil
import sqlite3
import time
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest
import torch
from support.jobs import Stop, assert_same_bits, fit, loader, loss, mlp, samples, stop_at
from support.processes import Script
from torch.utils.data import DataLoader, Dataset, Subset

import thalweg as tw
from thalweg.runs.record import Record

SOURCE = '''
import argparse, functools, logging, random
from random import gauss

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, default_collate

import helpers
import thalweg as tw

args = argparse.Namespace(gain=1.0, workers=0)
CONFIG = {"shift": 0.0, "verbose": False}
NOISE = 0.1
log = logging.getLogger("train")

class Net(nn.Module):
    """A network."""
    TEMPERATURE = 1.0

    def __init__(self, slope=0.1):
        super().__init__()
        self.slope = slope
        self.first, self.drop, self.last = nn.Linear(4, 8), nn.Dropout(0.1), nn.Linear(8, 2)

    def forward(self, x):
        x = self.drop(torch.relu(self.first(x * args.gain + CONFIG["shift"])))
        return self.last(helpers.squash(F.leaky_relu(x, self.slope))) / self.TEMPERATURE

def augment(x, flip=0.5):
    from late import scale
    return (-x if random.random() < flip else x) * scale() + gauss(0, NOISE)

class Points(Dataset):
    def __init__(self):
        self.x = torch.arange(64.0).reshape(16, 4) / 64
        self.tags = {"a", "b", "c"}
        self.labels = "labels.txt"
        self.folder, self.names = "extra", ["offset.txt"]
        self.options = argparse.Namespace(output="result.txt")

    def __len__(self):
        return 16

    def __getitem__(self, index):
        log.debug("fetching")
        offset = float(open(f"{self.folder}/{self.names[0]}").read())
        return augment(self.x[index] + offset), int(open(self.labels).read()[index])

def make_loss(weight):
    def loss(model, batch, smoothing):
        """The loss."""
        return weight * F.cross_entropy(model(batch[0]), batch[1], label_smoothing=smoothing)
    return loss

def collate(samples):
    return default_collate(samples)

def build():
    net = Net()
    return net

train = DataLoader(
    Points(), batch_size=4, shuffle=True, collate_fn=collate, num_workers=args.workers
)
loss = functools.partial(make_loss(1.0), smoothing=0.0)
run = tw.fit(build, loss, train, tw.Recipe(epochs=1, lr=0.01), config={"a": 1, "b": 2}, hooks=[])
print(run.steps_trained)
print(run.id, file=open('result.txt', 'a'))
'''
FILES = {
    "helpers.py": "LIMIT = 5.0\ndef squash(x):\n    return x.clamp(max=LIMIT)\n",
    "late.py": "def scale():\n    return 1.0\n",
    "labels.txt": "0101010101010101",
    "extra/offset.txt": "0.125",
}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The folder that the script leaves, before any edit."""
    folder = tmp_path_factory.mktemp("unedited")
    (folder / "extra").mkdir()
    for name, text in (FILES | {"train.py": SOURCE}).items():
        (folder / name).write_text(text)
    with chdir(folder):
        assert Script(folder / "train.py").run().out == "4\n"
    return folder


@pytest.fixture
def edited(script, trained):
    """Make an edit wherever its text occurs, and run the script again."""

    def run(old, new, name="train.py"):
        assert sum(text.count(old) for text in (*FILES.values(), SOURCE)) == 1
        shutil.copytree(trained, ".", dirs_exist_ok=True)
        for file, text in FILES.items():
            script(text.replace(old, new), file)
        return script(SOURCE.replace(old, new), name).run()

    return run


@pytest.mark.many_cases
@pytest.mark.parametrize(
    ("old", "new", "part"),
    [
        ("lr=0.01", "lr=0.02", "recipe.lr (0.01 -> 0.02)"),
        ("epochs=1", "epochs=1, clip=9", "recipe.clip (default -> 9.0)"),
        ('"a": 1', '"a": 3', "config.a (1 -> 3)"),
        ("torch.relu", "torch.sigmoid", "model"),
        ("slope=0.1", "slope=0.2", "model"),
        ("Dropout(0.1)", "Dropout(0.2)", "model"),
        ("TEMPERATURE = 1.0", "TEMPERATURE = 2.0", "model"),
        ("gain=1.0", "gain=2.0", "model"),
        ('"shift": 0.0', '"shift": 0.5', "model"),
        ("LIMIT = 5.0", "LIMIT = 6.0", "model"),
        ("clamp(max", "clamp(min", "model"),
        ("return net", "net.drop.eval(); return net", "model"),
        ("return net", "net.last.register_forward_hook(lambda m, i, o: o); return net", "model"),
        ("return net", "net.last.bias.register_hook(torch.neg); return net", "model"),
        (
            "return net",
            "net.last.bias.register_post_accumulate_grad_hook(lambda p: None); return net",
            "model",
        ),
        ("return net", "net.last.bias.penalty = 0.1; return net", "model"),
        ("return net", "net.first.requires_grad_(False); return net", "frozen parameters"),
        ("return net", "nn.init.zeros_(net.last.bias); return net", "initial weights"),
        ("make_loss(1.0)", "make_loss(2.0)", "loss"),
        ("smoothing=0.0", "smoothing=0.1", "loss"),
        ("weight * F", "weight + F", "loss"),
        ("NOISE = 0.1", "NOISE = 0.2", "dataset"),
        ("flip=0.5", "flip=0.4", "dataset"),
        ("return 1.0", "return 2.0", "dataset"),
        ("/ 64", "/ 65", "dataset"),
        ("0101010101010101", "0101010101010100", "the file labels.txt"),
        ("0.125", "0.25", "the file extra/offset.txt"),
        ("default_collate(samples)", "default_collate(samples[::-1])", "collate_fn"),
        ("shuffle=True", "shuffle=False", "sampler"),
        ("shuffle=True", "shuffle=True, generator=torch.Generator().manual_seed(1)", "sampler"),
        ("batch_size=4", "batch_size=5", "batch_size (4 -> 5)"),
        ("shuffle=True", "shuffle=True, drop_last=True", "drop_last (False -> True)"),
    ],
)
def test_a_change_makes_a_new_run_and_is_named(edited, old, new, part):
    again = edited(old, new)
    assert again.out == "4\n"
    assert f" in {part}.\n" in again.err


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("class Net", "# A comment.\n\n\nclass Net"),
        ("        x = self.drop(", "        # Why.\n        x = self.drop(\n"),
        ('"""A network."""', '"""A better docstring."""'),
        ('        """The loss."""\n', ""),
        ("workers=0", "workers=2"),
        ('"verbose": False', '"verbose": True'),
        ("hooks=[]", "hooks=[repr], checkpoint_every=3, snapshots=5, devices=1"),
        ('{"a": 1, "b": 2}', '{"b": 2, "a": 1}'),
        ("lr=0.01", "lr=0.01, optimizer='AdamW', accumulate=1"),
        ("LIMIT = 5.0", "LIMIT = 5.0\nUNUSED = 1"),
    ],
)
def test_a_harmless_edit_changes_nothing(edited, old, new):
    assert edited(old, new, name="moved.py").out == "0\n"


def test_the_first_batchs_loss_catches_what_the_fingerprint_cannot_see(monkeypatch, capsys):
    def scaled(model, batch):
        return loss(model, batch)["loss"] * float(os.environ["SCALE"])

    runs = []
    for scale in "1212":
        monkeypatch.setenv("SCALE", scale)
        runs.append(fit(loss=scaled))
    assert [run.steps_trained for run in runs] == [10, 10, 0, 0]
    assert [run.id for run in runs] == [runs[0].id, f"{runs[0].id}-2"] * 2
    assert "in the first batch's loss" in capsys.readouterr().err


def test_a_job_that_cannot_repeat_itself_still_finds_its_run():
    def clocked(model, batch):
        return loss(model, batch)["loss"] + time.perf_counter_ns() % 10**6

    fit(loss=clocked)
    with pytest.warns(UserWarning, match="randomness that Thalweg cannot seed"):
        assert fit(loss=clocked).steps_trained == 0


def test_another_depth_is_not_taken_for_freezing(capsys):
    runs = [fit(), fit(lambda: torch.nn.Linear(6, 3))]
    assert " in model, initial weights.\n" in capsys.readouterr().err
    assert "also differ in: model, initial weights." in tw.report(runs).read_text()


def test_an_unseeded_instance_is_told_the_fix():
    fit(mlp())
    with pytest.warns(UserWarning, match=r"tw.fit\(Net, ...\), or call torch.manual_seed"):
        fit(mlp())


def test_an_unseeded_instance_is_told_at_its_first_start_already(capsys):
    fit(mlp(), root="seeded")
    assert "no start will find" not in capsys.readouterr().err
    torch.seed()
    fit(mlp())
    assert "no start will find this run" in capsys.readouterr().err


def test_an_instance_for_which_nothing_was_drawn_gets_no_advice(capsys):
    model = mlp()
    torch.seed()
    fit(model)
    assert "no start will find" not in capsys.readouterr().err


def test_a_new_run_is_compared_only_with_a_related_one_and_the_latest_of_equals(capsys):
    def linear():
        return torch.nn.Linear(6, 3)

    fit()
    for name in ("b", "c", "a"):
        latest = fit(linear, "softmax_cross_entropy", loader(seed=1), name=name)
    assert "differs" not in capsys.readouterr().err.partition(f"{latest.path.parent}/c-")[0]
    fit(linear, "softmax_cross_entropy", loader(seed=2))
    assert f"differs from {latest.id} in dataset." in capsys.readouterr().err


@pytest.mark.parametrize(
    ("model", "label"),
    [
        (mlp, "mlp"),
        (functools.partial(mlp), "mlp"),
        (lambda: mlp(), "sequential"),
        (functools.partial(torch.nn.Linear, 6, 3), "linear"),
    ],
)
def test_a_run_is_named_after_its_class_or_else_its_factory(model, label):
    assert fit(model).id.partition("-")[0] == label


def test_a_run_is_found_under_another_factorys_name_and_in_a_renamed_folder():
    run = fit(lambda: mlp())
    assert fit(mlp).id == run.id
    run.path.rename("runs/best")
    assert fit(mlp).id == "best"


@pytest.mark.parametrize(
    "harm",
    [{"starts": [1]}, {"fingerprint": 3}, {"fingerprint": {"loss": 3}}, {"weights": "x"}],
    ids=str,
)
def test_a_damaged_record_stops_its_own_job_and_no_other(harm):
    path = fit().path / "run.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | harm))
    assert fit(recipe=tw.Recipe(steps=1)).steps_trained == 1
    with pytest.raises(ValueError, match=r"run\.json is damaged"):
        fit()


def test_among_many_runs_each_record_is_read_once_until_it_changes(monkeypatch):
    first, read, names = fit(name="other"), Record.read, []
    for number in range(20):
        shutil.copytree(first.path, f"runs/copy-{number}")
    monkeypatch.setattr(Record, "read", lambda folder: names.append(folder.name) or read(folder))
    fit(), fit()
    assert sorted(n for n in names if "copy" in n) == sorted(f"copy-{n}" for n in range(20))
    longer = tw.Recipe(epochs=3, lr=0.05)
    fit(recipe=longer, resume="copy-7")
    assert fit(recipe=longer).id == "copy-7"


def test_an_interrupted_cell_resumes_with_the_model_that_it_was_training():
    model = mlp()
    unbroken = fit(copy.deepcopy(model), root="unbroken")
    for step in (4, 8):
        with pytest.raises(Stop):
            fit(model, checkpoint_every=3, hooks=[stop_at(step)])
    assert fit(model).steps_trained == 4
    assert_same_bits(model, unbroken.model)


def test_a_cell_run_twice_says_that_it_starts_from_the_final_weights(capsys):
    model = mlp()
    first, second = fit(model), fit(model)
    assert second.steps_trained == 10
    assert f"holds the final weights of {first.id}" in capsys.readouterr().err


def test_code_without_a_source_file_counts():
    def cell(activation):
        namespace = {"__name__": "__main__", "torch": torch}
        source = (
            "class Net(torch.nn.Linear):\n"
            f"    def forward(self, x): return super().forward(x).{activation}()"
        )
        exec(compile(source, f"<cell {time.time_ns()}>", "exec"), namespace)
        return lambda: namespace["Net"](6, 3)

    assert [fit(cell(name)).steps_trained for name in ("relu", "tanh", "relu")] == [10, 10, 0]


class Rows(Dataset):
    def __init__(self, source):
        self.source = source
        self.x, self.y = samples()

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        if isinstance(self.source, Path):
            with self.source.open("a") as log:
                print(index, file=log)
        return self.x[index], self.y[index]


def test_an_opaque_object_is_named_and_can_be_vouched_for():
    rows = Rows(sqlite3.connect(":memory:"))
    with pytest.raises(TypeError, match=r"train.dataset.source, a sqlite3.Conn.*__fingerprint__"):
        fit(train=DataLoader(rows, 8))
    trained = []
    for rows.__fingerprint__ in ("v1", "v1", "v2"):
        trained.append(fit(train=DataLoader(rows, 8)).steps_trained)
    rows.source.close()
    assert trained == [10, 0, 10]


class Listed(Dataset):
    def __init__(self, paths, pick):
        self.paths, self.pick = paths, pick

    def __len__(self):
        return 3

    def __getitem__(self, index):
        return torch.full((6,), float(Path(self.pick(self.paths, index)).read_text())), 0


@pytest.mark.parametrize("holder", ["text array", "object array", "table"])
def test_files_count_wherever_their_paths_are_held(holder):
    import pandas as pd

    names = [f"{index}.txt" for index in range(3)]
    dataset = Listed(pd.DataFrame({"path": names}), lambda table, index: table.path[index])
    if holder != "table":
        dataset = Listed(np.array(names, object if "object" in holder else str), operator.getitem)
    trained = []
    for last in "112":
        for name, text in zip(names, f"00{last}", strict=True):
            Path(name).write_text(text)
        trained.append(fit(train=DataLoader(dataset)).steps_trained)
    assert trained == [6, 0, 6]


def test_what_a_job_did_to_its_objects_says_nothing_of_new_ones():
    def build(slope):
        return torch.nn.Sequential(mlp(), torch.nn.LeakyReLU(slope))

    torch.manual_seed(0)
    model = build(1.0)
    fit(model, hooks=[lambda result: setattr(model[1], "negative_slope", 0.999999)])
    assert fit(lambda: build(0.999999)).steps_trained == 10


def test_a_file_that_the_dataset_writes_is_not_data():
    train = DataLoader(Rows(Path("access.log")), 8)
    assert [fit(train=train).steps_trained for _ in range(3)] == [10, 0, 0]


HUGGING_FACE = """
import torch, thalweg as tw
from transformers import GPT2Config, GPT2LMHeadModel

def gpt():
    sizes = {"vocab_size": 11, "n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 6}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))

rows = [{"input_ids": row, "labels": row} for row in torch.arange(6).repeat(8, 1)]
run = tw.fit(gpt, None, torch.utils.data.DataLoader(rows, 2), tw.Recipe(epochs=2, lr=0.05))
losses = run.history["train/loss"]
tied = run.model.lm_head.weight is run.model.transformer.wte.weight
print(run.steps_trained, losses[-1] < losses[0] / 2, tied)

run.model.save_pretrained("saved")
loaded, train = GPT2LMHeadModel.from_pretrained("saved"), torch.utils.data.DataLoader(rows, 4)
print(tw.fit(loaded, None, train, tw.Recipe(steps=1), root="tuned").steps_trained)
"""


@pytest.mark.slow
def test_a_hugging_face_model_trains_as_it_is_and_finds_its_run(script):
    ends = [script(HUGGING_FACE).run_in_new_interpreter(PYTHONHASHSEED=seed) for seed in "12"]
    assert [end.out for end in ends] == ["8 True True\n1\n", "0 True True\n0\n"]
    assert "no start will find" not in ends[0].err


class Caching(Rows):
    def __getitem__(self, index):
        return self.source.setdefault(index, (self.x[index], self.y[index]))


def test_objects_that_training_has_worn_still_find_their_run():
    rows = Caching({})
    train = DataLoader(rows, 8, sampler=torch.utils.data.DistributedSampler(rows, 1, 0))
    with pytest.raises(Stop):
        fit(train=train, checkpoint_every=1, hooks=[stop_at(8)])
    assert [fit(train=train).steps_trained for _ in range(2)] == [3, 0]
    rows.y[0] = (rows.y[0] + 1) % 3
    assert fit(train=train).steps_trained == 10


class Filling(Rows):
    def __getitem__(self, index):
        self.source[index] = 1
        return self.x[index], self.y[index]


@pytest.mark.parametrize("zeros", [np.zeros, torch.zeros])
def test_a_large_cache_that_training_has_filled_still_finds_its_run(zeros):
    rows = Filling(zeros((40, 110_000)))
    assert [fit(train=DataLoader(rows, 8)).steps_trained for _ in range(2)] == [10, 0]
    rows.source[7, 7] = 2
    assert fit(train=DataLoader(rows, 8)).steps_trained == 10


@pytest.mark.parametrize("zeros", [np.zeros, torch.zeros])
def test_a_fit_hashes_large_data_once_though_val_shares_it(monkeypatch, zeros):
    hashed, sha256 = [], hashlib.sha256

    class Counting:
        def __init__(self, content=b"", **options):
            self.hash = sha256()
            self.digest, self.hexdigest = self.hash.digest, self.hash.hexdigest
            self.update(content)

        def update(self, content):
            hashed.append(len(content))
            self.hash.update(content)

    monkeypatch.setattr(hashlib, "sha256", Counting)
    rows = Rows(zeros(5_000_000))
    train, val = (DataLoader(Subset(rows, range(start, 40, 2)), 8) for start in (0, 1))
    fit(train=train, val=val, recipe=tw.Recipe(epochs=1, keep_best=True))
    assert 1 <= sum(hashed) / rows.source.nbytes < 1.1


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "capture", [torch.fx.symbolic_trace, lambda m: torch.jit.script(m)], ids=["fx", "script"]
)
def test_code_that_a_model_holds_as_data_counts(capture):
    def captured(kind):
        return lambda: capture(kind(6, 3))

    runs = [fit(captured(kind)) for kind in (Rectified, Squashed, Rectified)]
    assert [run.steps_trained for run in runs] == [10, 10, 0]
    assert not runs[1].id.endswith("-2")


class Rectified(torch.nn.Linear):
    def forward(self, x):
        return (x @ self.weight.T + self.bias).relu()


class Squashed(torch.nn.Linear):
    def forward(self, x):
        return (x @ self.weight.T + self.bias).tanh()


def test_a_library_installed_into_any_folder_counts_by_name(script):
    script("def scale():\n    return 1.0\n", "site/shipped.py")
    script("shipped.py,,\n", "site/shipped-1.dist-info/RECORD")
    source = "import sys; sys.path.append('site')\n" + SOURCE.replace("from late", "from shipped")
    for name, text in FILES.items():
        script(text, name)
    script(source).run()
    script("def scale():\n    return 2.0 / 2.0 * abs(1)\n", "site/shipped.py")
    assert script(source).run().out == "0\n"


def test_another_name_is_another_run_and_no_name_leaves_the_root():
    runs = [fit(train=loader(), name=name) for name in ("a", "../../b", "a", "b", "A")]
    assert [run.steps_trained for run in runs] == [10, 10, 0, 10, 10]
    assert {run.path.parent for run in runs} == {Path("runs").absolute()}


def test_a_name_that_the_file_system_cannot_spell_still_has_its_run(monkeypatch):
    monkeypatch.setattr("sys.getfilesystemencoding", lambda: "ascii")
    runs = [fit(name=name) for name in ("été", "ètè", "été")]
    assert [run.steps_trained for run in runs] == [10, 10, 0]
    assert all(run.id.isascii() for run in runs)
