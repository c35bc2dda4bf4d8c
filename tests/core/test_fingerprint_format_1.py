"""Stored runs stay findable: these digests were made by the release that wrote format 1."""

import argparse
import collections
import dataclasses
import functools
import json
import sys
from pathlib import Path, PurePosixPath

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from thalweg.core.fingerprint import fingerprint

PINNED = Path(__file__).with_name("format_1_digests.json")
Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True)
class Record:
    name: str


class Node:
    def __init__(self, name, group):
        self.name, self.group = name, group


class Files:
    def __init__(self, count):
        self.root, self.log = "data/train", "out/log.txt"
        self.names = [f"{i}.png" for i in range(count)]

    def __getitem__(self, i):
        return self.root, self.names[i]


class Vouched:
    __fingerprint__ = "v1"

    def __init__(self):
        self.hidden = (x for x in ())


def scaled(x, by=2):
    return x * by


def dispatching():
    function = functools.singledispatch(scaled)
    function.register(str, lambda x: x)
    return function


def ring():
    group, shared = set(), [1, "a"]
    group |= {Node(name, (group, shared, frozenset({Record(name)}))) for name in "abc"}
    return [shared, group]


def cyclic():
    rows = [{"index": i} for i in range(1000)]
    rows[0]["all"] = rows
    return rows


def layers():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Dropout(0.1))
    nn.init.ones_(model[0].weight), nn.init.zeros_(model[0].bias)
    return model


# No revision touches these. Those with "code" in their names hold bytecode.
KEPT = {
    "atoms": lambda: [None, True, 1, 1.0, 1j, "é\ud800", b"a", range(3), ...],
    "containers": lambda: {"a": (1, 2), 3: [[], {}], "s": {1, "b", (2, 3)}},
    "999 rows": lambda: [{"a": i, "b": str(i)} for i in range(999)],
    "shared": lambda: [[1]] * 3,
    "ordered dict": lambda: collections.OrderedDict(a=1),
    "namespace": lambda: argparse.Namespace(lr=0.1, out=PurePosixPath("a/b.txt")),
    "tensors": lambda: [torch.arange(6).view(2, 3).T, torch.ones(2, dtype=torch.bfloat16)],
    "sparse tensor": lambda: torch.eye(3).to_sparse(),
    "arrays": lambda: [np.arange(4.0), np.float32(1), np.array(["a.txt"]), np.zeros(2, "u1,f8")],
    "large array": lambda: np.arange(2**21 + 1, dtype=np.float64),
    "library functions": lambda: [torch.relu, np.sin, functools.partial(max, 1)],
    "layers": layers,
    "loader": lambda: DataLoader(TensorDataset(torch.ones(4)), 2),
    "code": lambda: scaled,
    "decorated code": lambda: [torch.no_grad()(scaled), functools.lru_cache(scaled)],
    "code of a dataset": lambda: Files(3),
    "code of records": lambda: [Record("a"), Pair(1, 2)],
    "code in a set": ring,
    "vouched code": Vouched,
}
REVISED = {
    "numbers": lambda: list(range(1000)),
    "dicts": lambda: [{"path": f"{i}.png", "x": torch.full((2,), i)} for i in range(1000)],
    "index": lambda: {f"k{i}": f"{i}.png" for i in range(1000)},
    "set": lambda: {f"{i}" for i in range(1000)},
    "cyclic": cyclic,
    "masked": lambda: np.ma.array([1, 2], mask=[0, 1]),
    "code of a large dataset": lambda: Files(1000),
    "dispatching code": dispatching,
}


def summary(found):
    paths = found.paths
    return [found.digest, len(paths.files), paths.files[:2], paths.files[-1:], paths.folders]


@pytest.mark.parametrize("name", KEPT | REVISED)
def test_format_1_gives_the_digests_and_paths_of_stored_runs(name):
    if "code" in name and sys.version_info[:2] != (3, 11):
        pytest.skip("Another Python compiles other bytecode.")
    found = fingerprint((KEPT | REVISED)[name](), "value", format_1=True)
    assert summary(found) == json.loads(PINNED.read_text())[name]


@pytest.mark.parametrize("name", KEPT)
def test_ordinary_objects_keep_their_digests(name):
    old = fingerprint(KEPT[name](), "value", format_1=True)
    assert fingerprint(KEPT[name](), "value", map_files=True).digest == old.digest
