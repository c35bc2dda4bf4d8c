"""Kill scripts that use other libraries' data, and compare them with unbroken ones."""

import signal
from pathlib import Path

import datasets
import pytest
from safetensors.torch import load_file
from support.jobs import Stop, assert_same_bits, fit, loss, samples, stop_at
from torch.utils.data import DataLoader

SCRIPT = """
import os, sys
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset
import thalweg as tw

X = torch.randn(64, 6, generator=torch.Generator().manual_seed(0))
Y = X[:, :3].argmax(1)

def net():
    return nn.Sequential(nn.Linear(6, 8), nn.Dropout(0.2), nn.Linear(8, 3))

def loss(model, batch):
    x, y = batch.values() if isinstance(batch, dict) else batch
    return F.cross_entropy(model(x), y)
{}
def kill(result):
    if sys.argv[2:] and result.step == 12:
        os.kill(os.getpid(), int(sys.argv[2]))

if __name__ == "__main__":
    options = dict(root=sys.argv[1], hooks=[kill], checkpoint_every=5, snapshots=0, histograms=0)
    print(tw.fit(net, loss, train, tw.Recipe(epochs=2), **options).steps_trained)
"""

STREAM = """
import datasets
rows = datasets.Dataset.from_dict({"x": X.tolist(), "y": Y.tolist()})
stream = rows.to_iterable_dataset(num_shards=4).shuffle(seed=0, buffer_size=20)
train = DataLoader(stream.with_format("torch"), 8, %s)
"""
LASTING = "num_workers=2, persistent_workers=True"

TOKENIZED = """
import datasets, tokenizers, transformers
words = {word: number for number, word in enumerate(["[PAD]", "[MASK]", *"abcdef"])}
core = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "[PAD]"))
core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
tokenizer = transformers.PreTrainedTokenizerFast(
    tokenizer_object=core, pad_token="[PAD]", mask_token="[MASK]"
)
texts = [" ".join("abcdef"[i] for i in row.argsort()[: 3 + y]) for row, y in zip(X, Y)]

def tokenize(rows):
    return tokenizer(rows["text"], truncation=True, max_length=4)

rows = datasets.Dataset.from_dict({"text": texts})
rows = rows.map(tokenize, batched=True, remove_columns="text")
collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.6)
train = DataLoader(rows, 8, shuffle=True, collate_fn=collator)

def net():
    return nn.Sequential(nn.Embedding(8, 4), nn.Linear(4, 8))

def loss(model, batch):
    return F.cross_entropy(model(batch["input_ids"]).mT, batch["labels"])
"""

SPARSE = """
import scipy.sparse
class Rows(Dataset):
    def __init__(self):
        columns, starts = np.tile([5, 2, 0, 3, 1, 4], 64), np.arange(65) * 6
        self.matrix = scipy.sparse.csr_matrix((X.numpy().ravel().copy(), columns, starts))
    def __len__(self):
        return 64
    def __getitem__(self, i):
        return self.matrix[i].toarray()[0] / self.matrix.max(), Y[i]
train = DataLoader(Rows(), 8, shuffle=True)
assert not train.dataset.matrix.has_sorted_indices
"""

SPAWNED = """
NOISE = torch.Generator().manual_seed(1)
class Noisy(Dataset):
    def __init__(self):
        self.own = torch.Generator().manual_seed(2)
    def __len__(self):
        return 64
    def __getitem__(self, i):
        return X[i] + torch.randn(6, generator=NOISE) * torch.rand(1, generator=self.own), Y[i]
spawned = dict(num_workers=1, multiprocessing_context="spawn", persistent_workers=True)
train = DataLoader(Noisy(), 8, shuffle=True, **({} if sys.argv[1] == "unbroken" else spawned))
"""

JOBS = {
    "a shuffled stream": (STREAM % "", signal.SIGTERM),
    "a shuffled stream in workers": (STREAM % "num_workers=2", signal.SIGKILL),
    "a shuffled stream in lasting workers": (STREAM % LASTING, signal.SIGTERM),
    "a tokenizer and its collator": (TOKENIZED, signal.SIGKILL),
    "a matrix that sorts itself": (SPARSE, signal.SIGKILL),
    "generators in spawned workers": (SPAWNED, signal.SIGKILL),
    "generators under a fork server": (SPAWNED.replace('"spawn"', '"forkserver"'), signal.SIGKILL),
}


@pytest.mark.slow
@pytest.mark.parametrize(("source", "number"), JOBS.values(), ids=JOBS)
def test_the_script_goes_on_exactly_and_is_then_skipped(script, source, number):
    train = script(SCRIPT.replace("{}\ndef kill", f"{source}\ndef kill"))
    train.run("runs", int(number), code=143 if number == signal.SIGTERM else -number)
    # A kill may come before the checkpoint of step 10 is on the disk.
    assert train.run("runs").out in (["4\n"] if number == signal.SIGTERM else ["6\n", "11\n"])
    assert train.run("runs").out == "0\n"
    train.run("unbroken")
    (resumed,), (unbroken,) = (Path(r).glob("*/model.safetensors") for r in ("runs", "unbroken"))
    assert_same_bits(load_file(resumed), load_file(unbroken))


@pytest.mark.slow
@pytest.mark.parametrize("step", [2, 3, 8, 9, 10])
def test_a_shuffled_stream_in_workers_resumes_at_the_edges_of_an_epoch(step):
    x, y = samples(64)
    rows = datasets.Dataset.from_dict({"x": x.tolist(), "y": y.tolist()})

    def train(**options):
        stream = rows.to_iterable_dataset(num_shards=4).shuffle(seed=0, buffer_size=20)
        batches = DataLoader(stream.with_format("torch"), 8, num_workers=2)
        return fit(loss=lambda model, batch: loss(model, batch.values()), train=batches, **options)

    with pytest.raises(Stop):
        train(hooks=[stop_at(step)], checkpoint_every=1)
    resumed = train()
    assert resumed.steps_trained == 17 - step
    assert_same_bits(resumed.model, train(root="unbroken").model)
