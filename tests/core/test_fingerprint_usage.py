"""Values that no code reads are left out, and any that code may read count."""

import argparse
import copy
import dataclasses
import datetime
import functools
import json
import operator
import textwrap
import types
import uuid
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, Subset

from thalweg.core.fingerprint import Usage, fingerprint, outline_of

LIBRARIES = [argparse, copy, dataclasses, datetime, functools, json, operator, types, uuid, torch]
SCRIPT = """
@dataclasses.dataclass
class Config:
    width: int
    stamp: str

class Net({base}):
    def __init__(self):
        super().__init__({arguments})
        self.args = {args}
        {init}
    def forward(self, x):
        {forward}
{rest}
"""
NAMESPACE = "argparse.Namespace(width=8, stamp=STAMP)"
DATACLASS = "Config(8, STAMP)"
DICT = "dict(width=8, stamp=STAMP)"
NESTED = "{'net': {'width': 8, 'stamp': STAMP}}"
LOSS = "def loss(model, batch):\n    return model(batch[0]).sum()"
BLOCK = """
class Block(nn.Module):
    def __init__(self, args):
        super().__init__()
        self.settings = args
    def forward(self, x):
        return x * self.settings.width
"""
LAYERS = "self.layers = nn.ModuleList([Block(self.args)])"


def run(source, stamp):
    scope = {"__name__": "__main__", "STAMP": stamp, "nn": nn, "Path": Path, "Dataset": Dataset}
    scope |= {library.__name__: library for library in LIBRARIES}
    exec(compile(textwrap.dedent(source), "<cell>", "exec"), scope)
    return scope


def job(stamp, args="None", forward="return x", init="pass", rest="", base="nn.Module"):
    arguments = "1, 1" if base == "nn.Linear" else ""
    fields = {"args": args, "forward": forward, "init": init, "rest": f"{LOSS}\n{rest}"}
    scope = run(SCRIPT.format(base=base, arguments=arguments, **fields), stamp)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return {"model": scope["Net"](), "loss": scope["loss"]}


def digests(roots):
    known = {id(root): name for name, root in roots.items()}
    usage = Usage(roots, known)
    return [fingerprint(v, name, known=known, usage=usage).digest for name, v in roots.items()]


UNREAD = [
    (NAMESPACE, "return x"),
    (NAMESPACE, "return x * self.args.width"),
    (NAMESPACE, "args = self.args; return x * args.width"),
    (NAMESPACE, "return x * getattr(self.args, 'width', 1)"),
    (NAMESPACE, "return [x * self.args.width for _ in range(2)]"),
    (NAMESPACE, "return x if self.args is None else x * self.args.width"),
    ("types.SimpleNamespace(width=8, stamp=STAMP)", "return x * self.args.width"),
    (DATACLASS, "return x * self.args.width"),
    (DICT, "return x * self.args['width']"),
    (DICT, "return x * self.args.get('width', x)"),
    (NESTED, "return x * self.args['net']['width']"),
    (NESTED, "return x * self.args.get('net').get('width')"),
    ("STAMP",),
    ("float(STAMP)",),
    ("Path(STAMP)",),
    ("[STAMP, Path(STAMP)]",),
    ("uuid.UUID(int=int(STAMP))",),
    ("datetime.datetime(2000, 1, int(STAMP))",),
    (NAMESPACE, "return super().forward(x)", "pass", "", "nn.Sequential"),
    (NAMESPACE, "return self[0](x) * len(self)", "pass", "", "nn.Sequential"),
    (NAMESPACE, "return x", "print(vars(self.args))"),
    (NAMESPACE, "return x", "pass", "Net.created = STAMP"),
    (NAMESPACE, "return x", "pass", "Net.forward = torch.no_grad()(Net.forward)"),
    (NAMESPACE, "return x", "pass", "def loss(m, b):\n m.eval(); return m(*b, k=1)"),
    (NAMESPACE, "return x", "pass", "loss = functools.partial(lambda k, m, b: m(b) * k, 2)"),
    (NAMESPACE, "return self.block(x)", "self.block = Block(self.args)", BLOCK),
    (NAMESPACE, "return self.layers[len(x)](x)", LAYERS, BLOCK),
    (NAMESPACE, "for layer in self.layers: x = layer(x)", LAYERS, BLOCK),
    (NAMESPACE, "for i, layer in enumerate(self.layers): x = layer(x, i)", LAYERS, BLOCK),
]

READS = [
    "return self.args.stamp",
    "return getattr(self.args, 'stamp')",
    "return getattr(self.args, x)",
    "return getattr(self.args, 'sta' + x)",
    "return getattr(self.args, 'width' if x else x)",
    "return getattr(self.args, '__dict__')",
    "return getattr(self, x)",
    "return getattr(self, 'args')",
    "return vars(self.args)",
    "return self.args.__dict__",
    "return self.__dict__[x]",
    "return super().__getattribute__(x)",
    "return str(self.args)",
    "return f'{self.args}'",
    "return '%s' % self.args",
    "return x.format(self.args)",
    "return x.format(a=self)",
    "return operator.attrgetter(x)(self)",
    "return self.args",
    "return self.args == x",
    "return x in self.args",
    "return (self.args or x).__dict__",
    "return json.dumps(x if x else self.args)",
    "a = self.args; b = a; return str(b)",
    "a, b = self.args, x; return str(a)",
    "return str(a := self.args)",
    "a = self.args; return (lambda: str(a))()",
    "return [str(self.args) for _ in x]",
    "return [str(a) for a in [self.args]]",
    "self.other = self.args",
    "yield self.args",
    "return copy.copy(self)",
    "return str(self.eval())",
    "return str(self.to(x))",
    "return self.apply(x)",
    "return [str(m) for m in self.modules()]",
    "return eval(x)",
    "return locals()",
    "return type(self)(self.args)",
]
DICT_READS = [
    "return self.args['stamp']",
    "return self.args.get('stamp')",
    "return self.args[x]",
    "return self.args['sta' + x]",
    "return self.args['width' if x else x]",
    "return self.args[x if x else 'width']",
    "return self.args.get(x)",
    "return self.args.get('sta' + x)",
    "return self.args.get('{}'.format(x))",
    "return self.args.get('width' if x else x)",
    "return x(**self.args)",
    "return {**self.args}",
    "return list(self.args.values())",
    "return self.args.copy()",
    "return len(self.args)",
    "for key in self.args: x += key",
    "return [v for _, v in self.args.items()]",
    "get = self.args.get; return get(x)",
]
READ = [
    *((args, forward) for args in (NAMESPACE, DATACLASS) for forward in READS),
    *((DICT, forward) for forward in DICT_READS),
    (DATACLASS, "return dataclasses.asdict(self.args)"),
    (DATACLASS, "return self.args.text()", "pass", "Config.text = lambda self: repr(self)"),
    (DATACLASS, "return self.args.text", "pass", "Config.text = property(lambda c: c.stamp)"),
    (NESTED, "return x(**self.args['net'])"),
    (NESTED, "return x(self.args.get('net'))"),
    (NESTED, "return self.args.get('net', x)[x]"),
    (NESTED, "net = self.args['net']; return net[x]"),
    ("{0: dict(stamp=STAMP)}", "return x(self.args[0])"),
    ("[dict(stamp=STAMP)]", "return self.args[0][x]"),
    ("STAMP", "return x", "pass", "", "nn.Linear"),
    ("None", "return x", "self.config = " + NAMESPACE),
    ("torch.tensor(int(STAMP))",),
    ("[STAMP] * 1000",),
    (NAMESPACE, "return x", "self.register_forward_hook(lambda m, *_: print(m))"),
    (NAMESPACE, "return self.f()", "self.f = functools.partial(str, self.args)"),
    (NAMESPACE, "return self.f()", "self.f = lambda: str(self.args)"),
    (NAMESPACE, "return self.f()", "self.f = lambda a=self.args: str(a)"),
    (NAMESPACE, "return self.f()", "self.f = types.MethodType(lambda a: str(a), self.args)"),
    (NAMESPACE, "return self.f(x)", "self.f = self.args.__getattribute__"),
    (NAMESPACE, "return self.inner(x)", "self.inner = nn.Identity(); self.inner.a = self.args"),
    (NAMESPACE, "return self.inner(x)", "self.inner = nn.Identity(); self.inner._a = self.args"),
    (NAMESPACE, "return x", "pass", "loss = lambda model, batch: model.args.stamp"),
    (NAMESPACE, "return x", "pass", "loss = lambda model, batch: str(model.args)"),
    (NAMESPACE, "return x", "pass", "loss = lambda model, batch: json.dumps(model)"),
    (NAMESPACE, "return x", "pass", "loss = lambda *given: json.dumps(given[0])"),
    (NAMESPACE, "return x", "pass", "loss = json.dump"),
    (NAMESPACE, "return x", "pass", "Net.__getattr__ = lambda self, n: getattr(self.args, n)"),
    ("None", "return getattr(self, x)", "pass", "Net.created = STAMP"),
    ("None", "return x(self.layers[0])", LAYERS.replace("self.args", NAMESPACE), BLOCK),
    ("None", "for m in self.layers: x(m)", LAYERS.replace("self.args", NAMESPACE), BLOCK),
    ("None", "for i, m in enumerate(self.layers): x(m)", LAYERS.replace("self.args", DICT), BLOCK),
]


def name_of(case):
    return " | ".join(case)[:100]


@pytest.mark.parametrize("case", UNREAD, ids=name_of)
def test_a_value_that_nothing_reads_does_not_count(case):
    assert digests(job("1", *case)) == digests(job("2", *case))


@pytest.mark.parametrize("case", READ, ids=name_of)
def test_a_value_that_may_be_read_counts(case):
    assert digests(job("1", *case)) != digests(job("2", *case))


@pytest.mark.parametrize("case", [case for case in UNREAD if "width" in "".join(case[1:])])
def test_its_neighbour_that_is_read_still_counts(case):
    edited = (case[0].replace("8", "9"), *case[1:])
    assert digests(job("1", *case)) != digests(job("1", *edited))


DATASET = """
class Rows(Dataset):
    def __init__(self):
        self.rows = {rows}
        self.created = {created}
    def __len__(self):
        return len(self.rows)
    def __getitem__(self, i):
        return {sample}
"""


@pytest.mark.parametrize("wrap", [lambda rows: rows, lambda rows: Subset(rows, [0])])
@pytest.mark.parametrize(
    ("rows", "created", "sample", "counts"),
    [
        ("[1]", "STAMP", "self.rows[i]", False),
        ("[dict(label=STAMP)]", "0", "self.rows[i]", True),
        ("[types.SimpleNamespace(label=STAMP)]", "0", "self.rows[i]", True),
        ("dict(label=STAMP)", "0", "self.rows", True),
        ("dict(cat=STAMP)", "0", "self.rows[i]", True),
        ("dict(a=dict(label=STAMP))", "0", "self.rows['a']", True),
        ("[1]", "STAMP", "str(torch.utils.data.get_worker_info().dataset)", True),
    ],
)
def test_samples_and_tables_count_but_a_datasets_stamp_does_not(
    wrap, rows, created, sample, counts
):
    source = DATASET.format(rows=rows, created=created, sample=sample)
    first, second = (digests({"dataset": wrap(run(source, stamp)["Rows"]())}) for stamp in "12")
    assert (first != second) == counts


def test_what_only_a_worker_init_fn_reads_counts():
    def seed_worker(_):
        torch.manual_seed(torch.utils.data.get_worker_info().dataset.created)

    source = DATASET.format(rows="[1]", created="STAMP", sample="self.rows[i]")
    loaders = [DataLoader(run(source, s)["Rows"](), worker_init_fn=seed_worker) for s in (1, 2)]
    assert digests({"val": loaders[0]}) != digests({"val": loaders[1]})


def test_an_object_that_the_usage_has_not_seen_counts_whole():
    usage = Usage(job("0", NAMESPACE))
    first, second = (fingerprint(job(s, NAMESPACE)["model"], "model", usage=usage) for s in "12")
    assert first.digest != second.digest


def test_an_object_that_is_all_read_keeps_the_digest_of_format_1():
    roots = job("1", NAMESPACE, "return self.args.width, self.args.stamp")
    found = fingerprint(roots["model"], "model", usage=(usage := Usage(roots)))
    assert found.digest == fingerprint(roots["model"], "model", format_1=True).digest
    assert found.outline == outline_of(roots["model"], "model", usage=usage)
