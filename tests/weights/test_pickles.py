"""Files of `torch.save`, compared with what was saved."""

import argparse
import collections
import datetime
import enum
import functools
import os
import sys
import types
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from support.jobs import assert_same_bits, mlp

from thalweg.weights import pickles
from thalweg.weights.entries import OnDisk, read
from thalweg.weights.files import read_weights

FORMATS = pytest.mark.parametrize(
    "options",
    [{}, {"pickle_protocol": 5}, {"_use_new_zipfile_serialization": False}],
    ids=["usual", "protocol 5", "before 1.6"],
)


class Config(dict):
    class Nested:
        def __init__(self):
            self.width = 3


class History(list):
    pass


class Mode(enum.Enum):
    FAST = 1


class Tagged(torch.Tensor):
    pass


class Calls:
    def __init__(self, function, *arguments):
        self.reduced = function, arguments

    def __reduce__(self):
        return self.reduced


def parameters(path):
    return dict(read_weights(path, mlp(), "").parameters)


@FORMATS
def test_any_object_may_lie_beside_the_weights(options):
    config, history = Config(lr=0.1, inner=Config.Nested()), History([1.0, 2.0])
    config["root"], config.frozen, history.best = config, True, torch.ones(1)
    beside = [config, history, collections.deque([1, torch.ones(2)], 5), argparse.Namespace(a={1})]
    beside += [functools.partial(max, 1), datetime.datetime.now(datetime.UTC), os.stat_result]
    beside += [10**700, np.random.default_rng(0), collections.Counter("ab"), torch.device("cpu")]
    beside += [Path("a"), Mode.FAST, np.float64(2), np.ones(2), mlp()]
    beside += [collections.defaultdict(list, a=[1])]
    state = mlp().state_dict()
    torch.save(Config(dict(enumerate(beside)), model=state), "w.pt", **options)
    allowed = set(torch.serialization.get_safe_globals())
    assert_same_bits(parameters("w.pt"), dict(state))
    assert set(torch.serialization.get_safe_globals()) == allowed


@FORMATS
def test_nothing_that_a_file_names_is_imported_or_called(options, monkeypatch):
    Path("beside_the_weights.py").write_text("open('imported', 'w')\nclass Settings: ...")
    module = types.ModuleType("beside_the_weights")
    module.Settings = type("Settings", (), {"__module__": module.__name__})
    state = mlp().state_dict()
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, module.__name__, module)
        beside = {"a": module.Settings(), "b": Calls(os.mkdir, "made")}
        beside |= {"c": Calls(torch.save, 1, "saved"), "d": Calls(open, "opened", "w")}
        torch.save({"model": state} | beside, "w.pt", **options)
    monkeypatch.syspath_prepend(".")
    assert_same_bits(parameters("w.pt"), dict(state))
    assert sorted(path.name for path in Path().iterdir()) == ["beside_the_weights.py", "w.pt"]


@FORMATS
def test_every_kind_of_tensor_is_found_where_it_lies(options):
    base = 9 * torch.rand(4, 6)
    dtypes = "float64 float16 bfloat16 complex64 complex128 int64 int32 int16 int8 uint8 bool"
    state = {name: base.to(getattr(torch, name)) for name in dtypes.split()}
    marked = torch.nn.Parameter(base)
    marked.no_decay = True
    state |= {"parameter": torch.nn.Parameter(base), "marked": marked, "scalar": base[1, 2]}
    state |= {"subclass": base.as_subclass(Tagged), "empty": base[:0], "view": base[1:, ::2].T}
    state |= {"expanded": base[:1].expand(3, 6), "float8": base.to(torch.float8_e4m3fn)}
    if options.get("_use_new_zipfile_serialization") is False:
        del state["float8"]  # which torch cannot load from that format either
    torch.save(state, "w.pt", **options)
    found = pickles.load(Path("w.pt"))
    for name, tensor in state.items():
        assert isinstance(found[name], OnDisk)
        assert (found[name].dtype, found[name].read().tolist()) == (tensor.dtype, tensor.tolist())


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc])
def test_a_sparse_tensor_keeps_its_layout(layout):
    dense = torch.randn(4, 5).relu()
    torch.save({"graph": dense.to_sparse(layout=layout)}, "w.pt")
    found = read(pickles.load(Path("w.pt"))["graph"])
    assert found.layout is layout
    assert torch.equal(found.to_dense(), dense)


def repack(change, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile("w.pt") as old, zipfile.ZipFile("new.pt", "w", compression) as new:
        for name in reversed(old.namelist()):
            new.writestr(name, change(name, old.read(name)))
    return "new.pt"


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_an_archive_may_have_been_packed_again(compression):
    state = mlp().state_dict()
    torch.save(state, "w.pt")
    assert_same_bits(parameters(repack(lambda _, content: content, compression)), dict(state))


def test_a_tensor_is_not_read_beyond_its_storage():
    torch.save(mlp().state_dict(), "w.pt")
    cut = repack(lambda name, content: content[:-4] if name.endswith("data/1") else content)
    with pytest.raises(ValueError, match=r"new\.pt .*damaged"):
        parameters(cut)
