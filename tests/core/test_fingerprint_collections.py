"""Large collections are digested as columns, and the data has a digest of its own."""

import collections
import dataclasses
import datetime
import enum
import random
import sys
import types
from pathlib import Path, PurePosixPath

import numpy as np
import pytest
import torch

from thalweg.core.fingerprint import columns, fingerprint, generators_in, outline_of
from thalweg.core.fingerprint.walk import walk

COUNT = 1500
Pair = collections.namedtuple("Pair", "first second")
Level = enum.IntEnum("Level", "ONE TWO")


@dataclasses.dataclass
class Record:
    value: object


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    value: object


def digest(value):
    return fingerprint(value, "value").digest


def steps(value):
    return sum(1 for _ in walk(value, "value", {}))


ROWS = {
    "number": lambda n: n,
    "text": lambda n: f"\ud800{n}",
    "path": lambda n: (Path(f"{n}.png"), 0),
    "tokens": lambda n: {"ids": [0, n], "label": None},
    "enums among numbers": lambda n: [0, Level(n)],
    "key": lambda n: {f"key{n}": 0},
    "ragged": lambda n: [["a"] * n, ["a"] * (3 - n)],
    "long": lambda n: [0] * 1100 + [n],
    "set": lambda n: {"a", n},
    "date": lambda n: datetime.date(2000, 1, n),
    "scalar": lambda n: np.float32(n),
    "scalar among numbers": lambda n: [0, np.float64(n)],
    "array": lambda n: {"x": np.full(2, n)},
    "array's shape": lambda n: np.zeros((n, 2 // n)),
    "tensor": lambda n: (torch.full((2, 2), n).T, torch.tensor(0)),
    "tensor's shape": lambda n: torch.zeros(n, 2 // n),
    "tensor's dtype": lambda n: torch.zeros(1, dtype=(torch.int32, torch.float32)[n - 1]),
    "image": lambda n: torch.full((40, 40), n),
    "record": Record,
    "slots": Slotted,
    "named tuple": lambda n: Pair(0, n),
    "namespace": lambda n: types.SimpleNamespace(a=n),
    "function": lambda n: {"f": (abs, max)[n - 1]},
}


@pytest.mark.parametrize("row", ROWS.values(), ids=ROWS)
def test_every_row_counts_and_none_is_a_step_of_the_walk(row):
    def rows(place):
        return [row(2 if index == place else 1) for index in range(COUNT)]

    assert digest(rows(None)) == digest([row(1)] * COUNT)
    assert len({digest(rows(place)) for place in (None, 0, 700, COUNT - 1)}) == 4
    assert steps(rows(None)) < COUNT / 2


@pytest.mark.parametrize("row", [v for k, v in ROWS.items() if "enum" not in k])
def test_an_outline_is_the_same_with_or_without_a_digest(row):
    rows = [row(1) for _ in range(COUNT)]
    assert fingerprint(rows, "rows").outline == outline_of(rows, "rows")


@pytest.mark.parametrize("hold", [lambda v: v, lambda v: [0, v], lambda v: {"a": v}])
def test_equal_values_of_other_types_differ(hold):
    values = [1, 1.0, True, "1", b"1", [1], (1,), {1}, np.int64(1), np.array(1), torch.tensor(1)]
    values += [Path("1"), Record(1), Slotted(1), np.int64(1).tobytes(), np.ones(1), np.float64(1)]
    assert len({digest([hold(value)] * COUNT) for value in values}) == len(values)


def test_the_kind_of_collection_and_a_dicts_order_count():
    keys = [str(index) for index in range(COUNT)]
    kinds = [keys, tuple(keys), set(keys), dict.fromkeys(keys), dict.fromkeys(keys[::-1])]
    assert len(set(map(digest, kinds))) == len(kinds)


def test_the_digest_is_the_same_in_every_process_and_version():
    rows = [{"text": f"é{i}", "ids": [i, 2**70], "tags": {"a", "b"}} for i in range(COUNT)]
    words = {(sys.intern(f"word{i}"), i / 2) for i in range(COUNT)}
    assert digest([rows, words]) == (
        "sha256:70821eee3f1ee2dbe846157ecd4f8cb74af5746809c32063f8a8420c5c7c5a72"
    )


def test_paths_count_by_their_text_in_every_version():
    paths = [PurePosixPath(text) for text in ("", "/", "//", "a", "/a", "//a", "a/b", "/a/b/")]
    assert list(columns._texts(paths)) == list(map(str, paths))


def test_a_set_counts_by_its_items_and_not_by_their_order():
    numbers = [8192 * index for index in range(COUNT)]  # they collide, so insertion decides
    assert digest(set(numbers)) == digest({*reversed(numbers)}) != digest({1, *numbers[1:]})


def test_a_records_code_counts():
    def rows(scale):
        kind = type("Row", (), {"scaled": lambda self: scale})
        return [kind() for _ in range(COUNT)]

    assert digest(rows(1)) == digest(rows(1)) != digest(rows(2))


def test_generators_are_found_among_plain_rows():
    generator = random.Random(0)
    rows = [{"index": index} for index in range(COUNT)]
    rows[900] = {"index": Record([0, generator])}
    assert generators_in(rows) == [generator]


def test_rows_that_hold_each_other_count():
    def graph(last):
        nodes = [{"value": 0} for _ in range(COUNT)]
        for node in nodes:
            node["neighbours"] = nodes[:10]
        nodes[-1]["value"] = last
        return nodes

    assert digest(graph(1)) == digest(graph(1)) != digest(graph(2))


def test_an_outline_shows_that_a_large_cache_was_filled():
    cache = [None] * COUNT
    before = outline_of(cache, "cache")
    cache[:100] = range(100)
    assert outline_of(cache, "cache") != before


def test_the_content_follows_the_data_alone():
    def content(tensor=0, rows=0, small=0, words=0, function=lambda x: x):
        large = [rows] * COUNT, set(range(words, words + COUNT))
        return fingerprint([torch.tensor(tensor), *large, small, function], "value").content

    assert content() == content(small=1) == content(words=1) == content(function=lambda x: -x)
    assert len({content(), content(tensor=1), content(rows=1)}) == 3
